"""The noise in a result, measured through the public API and compared with the ledger's charge.

Each query has thousands of identical groups, so one release is thousands of trials. The tolerances are over six
standard errors, and far below the effect of a wrong share or scale.
"""

import math

import numpy as np
import pytest
from scipy import optimize, stats

from tests import studies

GROUP_COUNT = 20_000
ROWS_PER_GROUP = 20
COLUMNS = f"g = {{ values = {list(range(GROUP_COUNT))} }}\nx = {{ min = -100, max = 50 }}\ny = {{ min = -1, max = 1 }}"
EMPTY_ROWS = {"g": [], "x": [], "y": []}
# The study's options, and the noise variance relative to central trust.
TRUST_CASES = [
    pytest.param({}, 1, id="central"),
    pytest.param({"sites": 3, "trust": 'model = "local"'}, 3, id="local"),
    pytest.param({"sites": 5}, 5 / 4, id="distributed"),
    pytest.param({"sites": 5, "trust": "colluders = 2\ndropouts = 1"}, 5 / 2, id="colluders and dropouts"),
    pytest.param(studies.TRUST_MODELS["enclave"], 1, id="enclave"),
    pytest.param({"sites": 3, "trust": "sites_per_person = 2"}, 4 * 3 / 2, id="two sites per person"),
]
LAYERED = {"sites": 3, "trust": 'model = "layered"\nfallback_epsilon = 1.5', "extra": studies.SIMULATED}


def get_estimates(result, name):
    """Return the estimates of column `name`, and the lower and upper ends of their confidence intervals."""
    return np.array(
        [[row[name + suffix] for suffix in ("", "_low", "_high")] for row in result.rows[:GROUP_COUNT]]
    ).T


def assert_variance_and_coverage(result, name, true_value, variance):
    estimates, low, high = get_estimates(result, name)
    assert np.mean((estimates - true_value) ** 2) == pytest.approx(variance, rel=0.11)
    assert 0.939 < np.mean((low <= true_value) & (true_value <= high)) < 0.965


@pytest.mark.parametrize(
    ("study_options", "variance_factor"),
    [*TRUST_CASES, pytest.param(LAYERED, 1 + 1.5 / 1.5**2, id="layered")],
)
def test_laplace_noise_has_expected_variance(tmp_path, study_options, variance_factor):
    study = studies.load_study(
        tmp_path, rows=EMPTY_ROWS, columns=COLUMNS, budget="epsilon = 1\ndelta = 1e-6", **study_options
    )
    result = study.query("SELECT SUM(x) AS x, SUM(y) AS y FROM data GROUP BY g", 0.5, 1e-6)
    assert_variance_and_coverage(result, "x", 0, variance_factor * 2 * (2 * 100 / 0.5) ** 2)
    assert_variance_and_coverage(result, "y", 0, variance_factor * 2 * (2 * 1 / 0.5) ** 2)
    assert (result.epsilon, result.delta, study.spent.delta) == (0.5, 0, 0)


@pytest.mark.parametrize(("study_options", "variance_factor"), TRUST_CASES)
def test_gaussian_noise_is_used_when_smaller(tmp_path, study_options, variance_factor):
    def compute_excess_delta(sigma):
        return stats.norm.cdf(0.5 / sigma - sigma) - math.e * stats.norm.cdf(-0.5 / sigma - sigma) - 1e-3

    study = studies.load_study(
        tmp_path, rows=EMPTY_ROWS, columns=COLUMNS, budget="epsilon = 1\ndelta = 1e-3", **study_options
    )
    sums = ", ".join(f"SUM({multiplier} * y) AS y{multiplier}" for multiplier in range(1, 5))
    result = study.query(f"SELECT {sums} FROM data GROUP BY g", 1, 1e-3)
    assert_variance_and_coverage(
        result, "y1", 0, variance_factor * 4 * optimize.brentq(compute_excess_delta, 0.1, 100) ** 2
    )
    assert (result.delta, study.remaining.delta) == (1e-3, 0)


@pytest.mark.parametrize(("study_options", "variance_factor"), [TRUST_CASES[0], TRUST_CASES[2]])
def test_count_sum_and_mean_share_one_epsilon(tmp_path, study_options, variance_factor):
    rows = {
        "g": list(range(GROUP_COUNT)) * ROWS_PER_GROUP,
        "x": [-25] * GROUP_COUNT * ROWS_PER_GROUP,
        "y": [0] * GROUP_COUNT * ROWS_PER_GROUP,
    }
    study = studies.load_study(tmp_path, rows=rows, columns=COLUMNS, **study_options)
    result = study.query("SELECT COUNT(*) AS n, SUM(x) AS s, AVG(x) AS m FROM data GROUP BY g", 1)
    assert study.spent.epsilon == 1
    assert_variance_and_coverage(result, "n", ROWS_PER_GROUP, variance_factor * 6 + 1 / 12)
    assert_variance_and_coverage(result, "s", -25 * ROWS_PER_GROUP, variance_factor * 2 * (100**2 + 50**2))
    result = study.query("SELECT AVG(x) AS m FROM data GROUP BY g", 20)
    assert_variance_and_coverage(result, "m", -25, variance_factor * (150 / ROWS_PER_GROUP / 20) ** 2)
    estimates, *_ = get_estimates(study.query("SELECT COUNT(*) AS n FROM data GROUP BY g", 1), "n")
    assert np.mean((estimates - ROWS_PER_GROUP) ** 2) == pytest.approx(
        variance_factor * stats.dlaplace(1).var(), rel=0.11
    )
