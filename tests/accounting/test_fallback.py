import math

import numpy as np

from tests import studies
from tests.test_every_analysis import NETWORK
from veilsum import trust
from veilsum.accounting import sgd_epsilon
from veilsum.analyses import registry

RELEASE = """
[releases.net]
model = "torch"
network = "net"
input_shape = [2]
sample_rate = 0.01
steps = 500
epsilon = 0.5
delta = 1e-6
"""


def test_sampled_fallback_covers_all_examples_of_a_person(tmp_path, drawn_variances):
    """A person has four rows at each of two sites. The release spends half the budget, so half the fallback too."""
    path = studies.write_study(
        tmp_path,
        sites=3,
        unit='{ column = "id", max_rows = 4 }',
        budget="epsilon = 1\ndelta = 1e-6",
        trust=f'model = "layered"\nfallback_epsilon = 4\nsites_per_person = 2\n{studies.SIMULATED}',
        extra=NETWORK + RELEASE,
    )
    config = registry.load_study_config(path)
    plan = registry.plan_without_loading_code(config, config.releases["net"].request, (), parameter_count=4)
    step = plan.steps[0]
    trust.add_noise(config, plan, step, np.zeros(step.aggregate.output_size, np.int64))
    noise_multiplier = math.sqrt(drawn_variances[0] / step.aggregate.l2_sensitivity_squared)
    assert 1.99 < sgd_epsilon(noise_multiplier, 0.01, 500, 1e-6, contributions=8) <= 2
