"""A budget in ρ: its conversion to ε, and what each release is charged."""

import json
import math
from decimal import Decimal

import numpy as np
import pytest
from scipy import optimize, stats

from tests import studies
from veilsum import BudgetExceeded, LedgerError, QueryError, Study, StudyError
from veilsum.accounting.budget import convert_rho_to_epsilon

BUDGET = "rho = 0.05\ndelta = 1e-6"


def compute_gaussian_epsilon(rho, delta):
    """Return the exact ε of a Gaussian mechanism, which is a lower bound on any valid conversion."""
    mu = math.sqrt(2 * rho)

    def compute_excess_delta(epsilon):
        first_term = stats.norm.cdf(mu / 2 - epsilon / mu)
        second_term = math.exp(epsilon + stats.norm.logcdf(-mu / 2 - epsilon / mu))
        return first_term - second_term - delta

    return optimize.brentq(compute_excess_delta, 0, rho + 20 * mu)


@pytest.mark.parametrize("rho", ["1e-6", "0.001", "0.05", "1", "100"])
@pytest.mark.parametrize("delta", ["1e-5", "1e-7", "1e-20"])
def test_conversion_lies_between_exact_and_classic_bounds(rho, delta):
    epsilon = float(convert_rho_to_epsilon(Decimal(rho), Decimal(delta)))
    rho = float(rho)
    delta = float(delta)
    assert compute_gaussian_epsilon(rho, delta) <= epsilon < rho + 2 * math.sqrt(rho * math.log(1 / delta))


def test_total_epsilon_grows_with_square_root_of_query_count(tmp_path):
    study = studies.load_study(tmp_path, budget="rho = 0.02\ndelta = 1e-6")
    for _ in range(100):
        study.count(epsilon=0.02)
    assert (study.spent.rho, study.remaining.rho, study.remaining.epsilon) == (Decimal("0.02"), 0, 0)
    assert 0.85 < study.spent.epsilon < 1
    with pytest.raises(BudgetExceeded):
        study.count(epsilon=0.001)


def test_charge_matches_added_noise(tmp_path):
    columns = f"g = {{ values = {list(range(20_000))} }}\nx = {{ min = -1, max = 1 }}"
    study = studies.load_study(
        tmp_path, rows={"g": [], "x": []}, columns=columns, budget="rho = 9\ndelta = 1e-6", sites=2
    )
    noise = study.sum("x", by="g", rho=0.01).columns["sum"]
    assert study.spent.rho == Decimal("0.01")
    assert np.mean(np.square(noise)) == pytest.approx(2 / (2 * 0.01), rel=0.07)
    sums = ", ".join(f"SUM({factor} * x) AS x{factor}" for factor in range(1, 5))
    noise = study.query(f"SELECT {sums} FROM data GROUP BY g", 1, 1e-3).columns["x1"]
    assert np.mean(np.square(noise)) == pytest.approx(2 * 4 / (2 * study.charges[1]["rho"]), rel=0.07)
    assert compute_gaussian_epsilon(study.charges[1]["rho"], 1e-3) == pytest.approx(1, rel=1e-4)
    assert study.remaining.delta == Decimal("5e-7")


def test_partition_selection_spends_separate_half_of_delta(tmp_path):
    path = studies.write_study(tmp_path, budget=BUDGET)
    study = Study.load(path)
    study.count(by="free", epsilon=0.1, delta=3e-7)
    with pytest.raises(BudgetExceeded):
        study.count(by="free", rho=0.001, delta=3e-7)
    study.train("logistic", target="kind", features=["age"], rho=0.005)
    summary = json.loads(studies.run_command("budget", path, "--format", "json").stdout)
    assert [(summary[key]["rho"], summary[key]["delta"]) for key in ("total", "spent", "remaining")] == [
        (0.05, 1e-6),
        (0.01, 8e-7),
        (0.04, 2e-7),
    ]
    assert compute_gaussian_epsilon(0.05, 5e-7) < summary["total"]["epsilon"] < 1.6
    assert "ρ" in studies.run_command("budget", path).stdout


def test_epsilon_and_rho_budgets_cannot_be_mixed(tmp_path):
    with pytest.raises(StudyError, match="needs a delta"):
        studies.load_study(tmp_path, budget="rho = 0.05")
    with pytest.raises(QueryError, match="state epsilon"):
        studies.load_study(tmp_path).count(rho=0.01)
    path = studies.write_study(tmp_path, budget=BUDGET)
    Study.load(path).count(rho=0.01)
    studies.replace_in_file(path, "rho = 0.05", "epsilon = 0.01")
    with pytest.raises(LedgerError, match="between epsilon and rho"):
        Study.load(path)
