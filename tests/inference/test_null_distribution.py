import math

import numpy as np
import pytest
from scipy import stats

from veilsum.inference.intervals import NullDistribution


@pytest.mark.parametrize("p_value", [0.5, 0.05, 1e-3, 1e-9])
def test_tail_of_one_laplace_draw_is_exact(p_value):
    distribution = NullDistribution(1, np.ones(1), kurtosis=3)
    statistic = math.log(p_value) ** 2 / 2
    assert distribution.compute_p_value(statistic) == pytest.approx(p_value, rel=0.01, abs=0)


def test_tail_of_several_draws_matches_simulation():
    rng = np.random.default_rng(1)
    leverages = np.array([0.9, 0.9, 0.5, 0.1])
    noise = stats.laplace.rvs(scale=0.5**0.5, size=(200_000, 4), random_state=rng)
    squares = (noise * leverages**0.5 + rng.normal(size=noise.shape) * (1 - leverages) ** 0.5) ** 2
    distribution = NullDistribution(4, leverages, kurtosis=3)
    for p_value in (0.05, 0.01):
        statistic = np.quantile(squares.sum(axis=1), 1 - p_value)
        assert distribution.compute_p_value(statistic) == pytest.approx(p_value, rel=0.12)
