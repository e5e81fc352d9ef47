"""The plans and estimators of the clinical analyses."""

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import neighbours, studies
from veilsum.analyses import registry
from veilsum.noise import Gaussian, Laplace
from veilsum.plan import NoisyAggregate

ARGUMENTS = {
    "table1": {"columns": ["age", "grade", "band"], "by": "kind", "where": "free > 0"},
    "chi_square": {"first": "kind", "second": "band"},
    "t_test": {"column": "gain", "by": "grade", "groups": [3, 1]},
    "proportion_test": {"column": "kind", "by": "old", "value": "b"},
    "survival": {"time": "age", "event": "old", "by": "grade", "step": 10},
    "mann_whitney": {"column": "gain", "by": "band", "groups": ["[20, 40)", "[60, 100]"]},
    "treatment_effect": {"outcome": "old", "treatment": "kind", "strata": "band", "subgroups": ["grade"]},
}
PERSON_UNIT = '{ column = "id", max_rows = 2 }'


@pytest.fixture(scope="module")
def configs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("clinical")
    options_by_name = {"row": {}, "person": {"unit": PERSON_UNIT}, "rho": {"budget": "rho = 1\ndelta = 1e-6"}}
    return {
        name: registry.load_study_config(studies.write_study(directory, **study_options))
        for name, study_options in options_by_name.items()
    }


def build_request(analysis, **overrides):
    return registry.build_release(None, {"analysis": analysis, **ARGUMENTS[analysis], **overrides}).request


@pytest.mark.parametrize("unit", ["row", "person"])
@pytest.mark.parametrize("analysis", ARGUMENTS)
@settings(max_examples=6)
@given(data=st.data())
def test_sensitivity_holds_for_neighboring_datasets(configs, unit, analysis, data):
    neighbours.check_sensitivity(configs[unit], build_request(analysis, epsilon=1), data)


@pytest.mark.parametrize("analysis", ["chi_square", "t_test", "proportion_test", "survival"])
def test_single_step_gets_whole_cost_and_smaller_noise(configs, analysis):
    (step,) = registry.plan_release(configs["row"], build_request(analysis, epsilon=0.5, delta=1e-6))[0].steps
    assert step.noise == Laplace(2 * step.aggregate.l1_sensitivity)
    (step,) = registry.plan_release(configs["rho"], build_request(analysis, rho=0.125))[0].steps
    assert step.noise == Gaussian(4 * step.aggregate.l2_sensitivity_squared)


@pytest.mark.parametrize("analysis", ARGUMENTS)
@settings(max_examples=60)
@given(
    epsilon=st.sampled_from([1e-3, 0.3, 3, 30, 1e9]),
    cell_values=st.lists(st.sampled_from([0, 0, 0, 1, 2, 40, 10**4, 10**8]), min_size=1, max_size=40),
    seed=st.integers(0, 2**30),
)
def test_any_noisy_aggregates_give_storable_answer(configs, analysis, epsilon, cell_values, seed):
    """The budget is already charged when the estimator runs, so it must never fail."""
    options = {"quartiles": False} if analysis == "table1" else {}
    plan, estimator = registry.plan_release(
        configs["row"], build_request(analysis, epsilon=epsilon, **options)
    )
    rng = np.random.default_rng(seed)
    steps = iter(plan.steps)

    def run_step(_):
        step = next(steps)
        noise = np.rint(rng.laplace(0, float(step.noise.scale), step.aggregate.output_size))
        return NoisyAggregate(
            rng.choice(cell_values, step.aggregate.output_size) * float(step.aggregate.l1_sensitivity)
            + noise,
            step.noise,
        )

    answer = estimator(run_step)
    assert msgspec.json.decode(msgspec.json.encode(answer), type=registry.StoredAnswer) == answer
    for curve in answer.curves if analysis == "survival" else ():
        band = np.array([(estimate.low, estimate.value, estimate.high) for estimate in curve.survival])
        assert (band[0] == 1).all()
        assert (band >= 0).all()
        assert (np.diff(band, axis=0) <= 0).all()
