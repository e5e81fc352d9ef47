"""Significance level, coverage and power under substantial noise.

Each threshold is five standard errors from the expected rate.
"""

import numpy as np
import pytest

from benchmarks.clinical_trials import (
    TrialRunner,
    simulate_chi_square,
    simulate_crossing_hazards,
    simulate_proportion_test,
    simulate_survival,
    simulate_t_test,
    simulate_table1,
)

LOCAL_NOISE = {"epsilon": 0.5, "site_count": 6, "is_local": True}


@pytest.mark.parametrize("noise", [{"epsilon": 0.2}, LOCAL_NOISE], ids=["central", "local"])
def test_chi_square_has_nominal_level(noise):
    rates = simulate_chi_square(TrialRunner(1000, **noise), 300, np.outer([0.7, 0.3], [0.5, 0.3, 0.2]))
    assert 0.012 < rates["rejected"] < 0.09


@pytest.mark.parametrize(
    ("simulate", "design"),
    [(simulate_t_test, ((300, 600), [(2, 5), (2, 3)])), (simulate_proportion_test, ((150, 300), (0.2, 0.6)))],
    ids=["means", "proportions"],
)
def test_two_sample_tests_have_coverage_and_power(simulate, design):
    rates = simulate(TrialRunner(500, **LOCAL_NOISE), *design)
    assert min(rates["difference covered"], rates["group covered"]) > 0.895
    assert rates["rejected"] > 0.7


def test_survival_tests_have_nominal_level():
    rates = simulate_survival(TrialRunner(300, 0.2), (900, 400), (0.12, 0.12))
    assert max(rates["rejected"], rates["proportional hazards rejected"]) < 0.12


def test_hazard_ratio_of_crossing_hazards_does_not_depend_on_epsilon():
    """Weighting late steps by their noise would lower the log ratio by about 0.2."""
    exact, noisy = (
        simulate_crossing_hazards(runner)
        for runner in (TrialRunner(1, 1e9), TrialRunner(150, 0.3, site_count=5))
    )
    assert np.log(noisy["mean ratio"] / exact["mean ratio"]) == pytest.approx(0, abs=0.07)
    assert noisy["proportional hazards rejected"] > 0.9


def test_survival_estimates_are_covered_and_unbiased():
    rates = simulate_survival(TrialRunner(400, 0.3, site_count=3), (1500, 1000), (0.1, 0.17))
    assert min(rates["ratio covered"], rates["band covered"], rates["median covered"]) > 0.885
    assert rates["restricted mean covered"] > 0.885
    assert abs(rates["bias at midpoint"]) < 0.008
    assert rates["rejected"] > 0.85


def test_table1_intervals_have_coverage():
    rates = simulate_table1(TrialRunner(400, 0.3), (200, 1000), (0.7, 0.25, 0.05))
    assert min(rates.values()) > 0.88
