"""Every analysis is charged for one person's full contribution: each of their rows, at each of their sites.

The cost is recomputed from the plan's sensitivities and noise, without the product's accounting.
"""

import math

import pytest
from scipy import stats

from tests import studies
from tests.test_every_analysis import COLUMNS, NETWORK, RELEASES
from veilsum.aggregates.marginals import MarginalCounts
from veilsum.analyses import registry
from veilsum.noise import Laplace

SITES_PER_PERSON = 2
MAX_ROWS = 3
PRIVACY_UNIT = f'{{ column = "id", max_rows = {MAX_ROWS}, max_groups = 2 }}'
RHO_BUDGET = "rho = 9\ndelta = 1e-3"
# The study's budget and the release's cost.
ACCOUNTING_MODES = {
    "pure": ("epsilon = 9", "epsilon = 0.5"),
    "approximate": ("epsilon = 9\ndelta = 1e-3", "epsilon = 0.5\ndelta = 1e-4"),
    "concentrated": (RHO_BUDGET, "rho = 0.02"),
    "converted": (RHO_BUDGET, "epsilon = 0.5\ndelta = 1e-4"),
}
CASES = [
    (release_name, mode)
    for release_name, (release_keys, _) in RELEASES.items()
    for mode in ACCOUNTING_MODES
    # Partition selection needs a single table, and a neural network needs Gaussian noise.
    if release_name != "selection" and not ("network" in release_keys and mode == "pure")
]


def build_steps_and_charge(directory, release_name, mode):
    budget, cost = ACCOUNTING_MODES[mode]
    releases = {"first": RELEASES["logistic"][0], "it": RELEASES[release_name][0]}
    extra = "".join(f"[releases.{name}]\n{keys}\n{cost}\n" for name, keys in releases.items()) + NETWORK
    path = studies.write_study(
        directory,
        columns=COLUMNS,
        budget=budget,
        unit=PRIVACY_UNIT,
        extra=extra,
        sites=3,
        trust=f"sites_per_person = {SITES_PER_PERSON}",
    )
    config = registry.load_study_config(path)
    plan = registry.plan_without_loading_code(config, config.releases["it"].request, (), parameter_count=4)
    return plan.steps, plan.get_budget_charge(config.budget)


def compute_normalized_sensitivity(step):
    """Return one person's effect on a step's sums, in units of the noise's scale or standard deviation."""
    aggregate = step.aggregate
    # The sensitivity of a model or a marginal is that of one row. Any other covers all of a person's rows at a site.
    has_row_bound = hasattr(aggregate, "examples") and aggregate.examples.contribution_bound
    is_per_row = has_row_bound or isinstance(aggregate, MarginalCounts)
    contribution_count = SITES_PER_PERSON * (MAX_ROWS if is_per_row else 1)
    if isinstance(step.noise, Laplace):
        return float(contribution_count * aggregate.l1_sensitivity / step.noise.scale)
    return contribution_count * math.sqrt(aggregate.l2_sensitivity_squared / step.noise.variance)


@pytest.mark.parametrize(("release_name", "mode"), CASES)
def test_charge_equals_cost_of_noise(tmp_path, release_name, mode):
    steps, charge = build_steps_and_charge(tmp_path, release_name, mode)
    sensitivities = [compute_normalized_sensitivity(step) for step in steps]
    (noise_type,) = {type(step.noise) for step in steps}
    epsilon = float(charge.epsilon)
    mu = math.hypot(*sensitivities)
    if charge.rho:
        cost_ratio = mu**2 / 2 / float(charge.rho)
    elif noise_type is Laplace:
        cost_ratio = sum(sensitivities) / epsilon
    else:
        first_tail, second_tail = stats.norm.sf([epsilon / mu - mu / 2, epsilon / mu + mu / 2])
        cost_ratio = (first_tail - math.exp(epsilon) * second_tail) / float(charge.delta)
    assert 0.99 <= cost_ratio <= 1 + 1e-12
