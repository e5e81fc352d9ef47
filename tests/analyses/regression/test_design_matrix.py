"""Validation of a model's columns, and calibration of its plan."""

import math

import pytest

from tests import studies
from veilsum.accounting import PrivacyCost, gaussian_sigma
from veilsum.analyses import registry
from veilsum.analyses.regression.requests import LogisticRequest
from veilsum.analyses.regression.training import plan_regression
from veilsum.errors import QueryError
from veilsum.noise import Gaussian, Laplace

COLUMNS = f"""{studies.COLUMNS}
city = {{ type = "text", source = "kind" }}
seen = {{ type = "date", min = 2020-01-01, max = 2024-12-31 }}
one = {{ values = ["a"], source = "kind" }}
many = {{ values = {list(range(500))}, source = "grade" }}
"""


def build_logistic_plan(directory, epsilon, delta, **study_options):
    config = registry.load_study_config(studies.write_study(directory, **study_options))
    cost = PrivacyCost.from_amounts(epsilon, delta)
    plan, _ = plan_regression(
        config, LogisticRequest(target="kind", features=("age", "gain", "grade"), cost=cost)
    )
    return plan


@pytest.mark.parametrize(
    ("target", "features", "message"),
    [
        ("kind", ["agee"], "Did you mean 'age'"),
        ("kinds", ["age"], "Did you mean 'kind'"),
        ("kind", [], "features"),
        ("kind", ["age", "AGE"], "'age' is listed twice"),
        ("kind", ["age", "kind"], "'kind' is the target"),
        ("kind", ["free"], "'free' has no range"),
        ("kind", ["city"], "Declare its `values`"),
        ("kind", ["seen"], "'seen' is a date"),
        ("kind", ["many:grade"], "the maximum is 1,280"),
        ("age", ["kind"], "but declares 0"),
        ("one", ["age"], "but declares 1"),
        ("many", ["age"], "but declares 500"),
    ],
)
def test_invalid_columns_are_rejected_without_charge(tmp_path, target, features, message):
    study = studies.load_study(tmp_path, columns=COLUMNS)
    with pytest.raises(QueryError, match=message):
        study.train("logistic", target=target, features=features, epsilon=1)
    assert not study.charges


@pytest.mark.parametrize("sites_per_person", [1, 2])
def test_steps_compose_to_charged_cost(tmp_path, sites_per_person):
    options = {"sites": 3, "trust": f"sites_per_person = {sites_per_person}"}
    laplace_plan = build_logistic_plan(tmp_path, 0.5, 0, **options)
    epsilons = [
        sites_per_person * step.aggregate.l1_sensitivity / step.noise.scale for step in laplace_plan.steps
    ]
    assert sum(epsilons) == 0.5
    assert laplace_plan.cost == PrivacyCost.from_amounts(0.5)
    assert "age clipped to [20, 100]" in laplace_plan.bound_descriptions

    gaussian_plan = build_logistic_plan(tmp_path, 0.5, 1e-7, **options)
    precision = sum(
        sites_per_person**2 * step.aggregate.l2_sensitivity_squared / step.noise.variance
        for step in gaussian_plan.steps
    )
    assert 1 / math.sqrt(precision) == pytest.approx(gaussian_sigma(0.5, 1e-7))
    assert gaussian_plan.cost == PrivacyCost.from_amounts(0.5, 1e-7)


def test_delta_is_charged_only_if_gaussian_noise_is_smaller(tmp_path):
    small_epsilon_plan = build_logistic_plan(tmp_path, 1, 1e-7)
    large_epsilon_plan = build_logistic_plan(tmp_path, 1e6, 1e-7)
    assert {type(step.noise) for step in small_epsilon_plan.steps} == {Gaussian}
    assert {type(step.noise) for step in large_epsilon_plan.steps} == {Laplace}
    assert large_epsilon_plan.cost.delta == 0
