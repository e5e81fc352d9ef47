import numpy as np
import pytest
from statsmodels.stats.proportion import proportion_confint

from veilsum.inference.intervals import Estimate, NoisyCounts

INDICATOR = np.array([1.0, 0])


@pytest.mark.parametrize(("successes", "failures"), [(0, 20), (1, 2), (30, 70), (500, 0), (10**6, 10**7)])
def test_proportion_without_noise_has_wilson_interval(successes, failures):
    counts = NoisyCounts(np.array([successes, failures], float), variance=0, cluster_size=1)
    estimate = counts.estimate_mean(INDICATOR)
    expected = proportion_confint(successes, successes + failures, method="wilson")
    assert (estimate.low, estimate.high) == pytest.approx(expected, abs=1e-9)
    assert not estimate.mostly_noise


@pytest.mark.parametrize(("cells", "value"), [([3.0, 1], 0.75), ([3.0, -4], 0.5)])
def test_denominator_within_noise_gives_whole_range(cells, value):
    counts = NoisyCounts(np.array(cells), variance=100, cluster_size=1)
    assert counts.estimate_mean(INDICATOR) == Estimate(value, 0, 1, mostly_noise=True)
