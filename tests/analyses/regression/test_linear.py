"""Linear regression: its accuracy, its plan and degenerate inputs."""

import numpy as np
import pytest

from tests import studies
from veilsum import InputError, QueryError


def generate_rows(row_count):
    """Return the columns, and each row's true mean target. The residuals have a standard deviation of 6."""
    rng = np.random.default_rng(0)
    age_score, cost_score = rng.normal(size=(2, row_count))
    kind = rng.choice(["a", "b"], row_count)
    true_means = 120 + 8 * age_score + 5 * (kind == "b") - 4 * np.exp(cost_score / 2)
    rows = {
        "age": 60 + 10 * age_score,
        "cost": 100 * np.exp(cost_score / 2),
        "kind": kind,
        "y": true_means + 6 * rng.normal(size=row_count),
    }
    return rows, true_means


def declare_columns(bounds_factor=1):
    return f"""age = {{ min = 0, max = {120 * bounds_factor} }}
cost = {{ min = 0, max = {1000 * bounds_factor} }}
kind = {{ values = ["a", "b"] }}
y = {{ min = 0, max = {250 * bounds_factor} }}"""


def measure_rmse(study, rows, true_means, **cost):
    """Return the median over five fits of the predictions' RMSE against `true_means`."""
    fits = [study.train("linear", target="y", features=["age", "cost", "kind"], **cost) for _ in range(5)]
    return np.median([np.sqrt(np.mean((model.predict(rows) - true_means) ** 2)) for model in fits])


@pytest.mark.parametrize(("bounds_factor", "delta"), [(1, 0), (1, 1e-7), (10, 1e-7)])
def test_predictions_are_accurate_with_loose_bounds(tmp_path, bounds_factor, delta):
    rows, true_means = generate_rows(10_000)
    study = studies.load_study(
        tmp_path, rows=rows, columns=declare_columns(bounds_factor), budget="epsilon = 100\ndelta = 1e-5"
    )
    assert measure_rmse(study, rows, true_means, epsilon=1, delta=delta) < 1


def test_person_level_fit_across_sites_with_rho_budget(tmp_path):
    rows, true_means = generate_rows(3000)
    unit_ids = np.arange(3000) // 6 * 3 + np.arange(3000) % 3  # Each person has two rows, at the same site.
    study = studies.load_study(
        tmp_path,
        rows=rows | {"id": unit_ids},
        columns=declare_columns(),
        unit='{ column = "id", max_rows = 2 }',
        budget="rho = 100\ndelta = 1e-6",
        sites=3,
    )
    assert measure_rmse(study, rows, true_means, rho=1) < 1.5
    assert study.spent.rho == 5


@pytest.mark.parametrize("target", ["kind", "free"])
def test_target_without_range_is_rejected(tmp_path, target):
    study = studies.load_study(tmp_path)
    with pytest.raises(QueryError, match="not a number with a range"):
        study.train("linear", target=target, features=["age"], epsilon=1)
    assert not study.charges


@pytest.mark.parametrize("where", ["age > 1000", "age = 30", None])
@pytest.mark.parametrize("features", [["gain"], ["grade", "gain", "band"]])
def test_empty_constant_and_tiny_tables_give_predictions_within_bounds(tmp_path, where, features):
    study = studies.load_study(tmp_path)
    for epsilon in (1e-3, 5, 1e11):
        model = study.train("linear", target="age", features=features, where=where, epsilon=epsilon)
        assert np.all(np.abs(model.predict(studies.ROWS) - 60) <= 40)
    with pytest.raises(InputError, match="no probabilities"):
        model.predict_proba(studies.ROWS)
