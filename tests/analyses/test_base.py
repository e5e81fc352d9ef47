"""The choice between Laplace and Gaussian noise."""

import pytest

from veilsum.accounting import PrivacyCost
from veilsum.aggregates.base import QUANTIZATION_LEVELS
from veilsum.aggregates.grouped import CountBlock, GroupedSums
from veilsum.analyses.base import choose_plan, uses_gaussian_noise

COUNT = GroupedSums((CountBlock(QUANTIZATION_LEVELS),))
# The analytic Gaussian mechanism has σ = 3.73 here, so the variances of k equal steps are 13.9·k and, for Laplace
# noise, 2·k². Gaussian noise is smaller from k = 7.
COST = PrivacyCost.from_amounts(1, 1e-5)


def choose_count_plan(weights, cost=COST, **options):
    steps = [(COUNT, weight) for weight in weights]
    return choose_plan(lambda _: steps, cost, 1, [], sites_per_person=1, **options)


@pytest.mark.parametrize(("step_count", "expected"), [(1, False), (6, False), (7, True), (100, True)])
def test_noise_with_smaller_variance_is_chosen(step_count, expected):
    assert uses_gaussian_noise(choose_count_plan([1] * step_count)) == expected


def test_pure_epsilon_never_gets_gaussian_noise():
    assert not uses_gaussian_noise(choose_count_plan([1] * 100, PrivacyCost.from_amounts(1)))


def test_only_selected_steps_are_scored():
    assert not uses_gaussian_noise(choose_count_plan([1, 9]))
    assert uses_gaussian_noise(choose_count_plan([1, 9], select_steps=lambda steps: steps[:1]))


def test_score_does_not_depend_on_quantization():
    coarse_count = GroupedSums((CountBlock(1),))

    def build_steps(is_gaussian):
        return [(COUNT if is_gaussian else coarse_count, 1)] * 100

    assert uses_gaussian_noise(choose_plan(build_steps, COST, 1, [], sites_per_person=1))
