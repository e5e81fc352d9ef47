import math

import numpy as np
import pytest
from scipy import special, stats

from veilsum.accounting.shuffle import calibrate_local_epsilon, compute_shuffled_delta, shuffled_epsilon
from veilsum.errors import InputError

# By local ε and report count, at δ = 1e-6: the bound of Feldman, McMillan and Talwar, and an ε that ternary randomized
# response attains.
REFERENCE_EPSILONS = {
    (1, 10**4): (0.05301, 0.03800),
    (1, 10**5): (0.01528, 0.01092),
    (1, 10**6): (0.00433, 0.00308),
    (2, 10**4): (0.15505, 0.10766),
    (2, 10**5): (0.04503, 0.03123),
    (2, 10**6): (0.01296, 0.00895),
    (4, 10**4): (0.60091, 0.40663),
    (4, 10**5): (0.16977, 0.11702),
    (4, 10**6): (0.04931, 0.03395),
    (6, 10**4): (5.72101, 1.46817),
    (6, 10**5): (0.52418, 0.35653),
    (6, 10**6): (0.14929, 0.10291),
}


def compute_attained_delta(local_epsilon, epsilon, domain_size, answer_counts):
    """Return the exact δ of the report counts of the first three values, given the other devices' `answer_counts`."""
    true_probability, other_probability = np.array([math.exp(local_epsilon), 1]) / (
        math.exp(local_epsilon) + domain_size - 1
    )
    axis_count = min(domain_size, 3)

    def add_report(distribution, answer):
        probabilities = [
            true_probability if axis == answer else other_probability for axis in range(axis_count)
        ]
        shifted = sum(
            probability * np.roll(distribution, 1, axis) for axis, probability in enumerate(probabilities)
        )
        return (1 - sum(probabilities)) * distribution + shifted

    distribution = np.zeros([sum(answer_counts) + 2] * axis_count)
    distribution.flat[0] = 1
    for answer in np.repeat(range(len(answer_counts)), answer_counts):
        distribution = add_report(distribution, answer)
    return np.maximum(add_report(distribution, 0) - math.exp(epsilon) * add_report(distribution, 1), 0).sum()


@pytest.mark.parametrize(("local_epsilon", "report_count"), REFERENCE_EPSILONS)
def test_both_bounds_are_slightly_above_reference(local_epsilon, report_count):
    general_bound, attained = REFERENCE_EPSILONS[local_epsilon, report_count]
    epsilon = shuffled_epsilon(local_epsilon=local_epsilon, reports=report_count, delta=1e-6)
    assert general_bound <= epsilon <= 1.02 * general_bound
    assert attained <= shuffled_epsilon(local_epsilon, report_count, 1e-6, values=3) <= 1.02 * attained


def test_blanket_bound_holds_where_variation_ratio_bound_fails():
    assert 0.8835 <= shuffled_epsilon(2, 100, 1e-6, values=10) <= 0.9


@pytest.mark.parametrize(
    ("domain_size", "answer_counts"),
    [
        *((2, counts) for counts in [(0, 0), (39, 0), (0, 39), (20, 19)]),
        *((3, counts) for counts in [(0, 0, 1), (0, 0, 29), (9, 10, 10)]),
        *((domain_size, (0, 0, 29)) for domain_size in (4, 10, 1000)),
        (10, (0, 29, 0)),
    ],
)
def test_bounds_are_never_below_attained_delta(domain_size, answer_counts):
    report_count = sum(answer_counts) + 1
    for local_epsilon, fraction in [(0.3, 0.1), (1, 0.2), (1, 0.6), (3, 0.3), (3, 0.9), (6, 0.5)]:
        epsilon = local_epsilon * fraction
        attained = compute_attained_delta(local_epsilon, epsilon, domain_size, answer_counts) - 1e-15
        assert compute_shuffled_delta(local_epsilon, report_count, epsilon, domain_size) >= attained
        assert compute_shuffled_delta(local_epsilon, report_count, epsilon) >= attained


@pytest.mark.parametrize(
    ("local_epsilon", "report_count", "epsilon"), [(1, 2000, 0.1), (3, 2000, 0.7), (1, 2000, 0.35)]
)
def test_general_bound_matches_its_definition(local_epsilon, report_count, epsilon):
    p = special.expit(local_epsilon)
    exact_delta = 0
    for clone_count in range(report_count):
        pmf = stats.binom.pmf(np.arange(clone_count + 1), clone_count, 0.5)
        shifted = np.append(0, pmf)
        unshifted = np.append(pmf, 0)
        excess = p * shifted + (1 - p) * unshifted - math.exp(epsilon) * ((1 - p) * shifted + p * unshifted)
        clone_probability = stats.binom.pmf(clone_count, report_count - 1, math.exp(-local_epsilon))
        exact_delta += clone_probability * np.maximum(excess, 0).sum()
    assert exact_delta <= compute_shuffled_delta(local_epsilon, report_count, epsilon) <= 1.25 * exact_delta


@pytest.mark.parametrize("domain_size", [None, 2, 16])
@pytest.mark.parametrize(
    ("epsilon", "report_count", "delta"), [(1, 10**6, 1e-6), (0.1, 500, 1e-9), (3, 10**10, 1e-30)]
)
def test_calibrated_local_epsilon_is_valid_and_tight(epsilon, report_count, delta, domain_size):
    local_epsilon = float(calibrate_local_epsilon(epsilon, report_count, delta, domain_size))
    assert compute_shuffled_delta(local_epsilon, report_count, epsilon, domain_size) <= delta
    assert compute_shuffled_delta(local_epsilon * 1.02, report_count, epsilon, domain_size) > delta


def test_report_count_accepts_integer_value_of_any_type():
    assert shuffled_epsilon(4, 1e5, 1e-6) == shuffled_epsilon(4, np.int32(100_000), 1e-6) == 0.17


def test_central_epsilon_never_exceeds_local_epsilon():
    assert shuffled_epsilon(2, 1, 1e-9) == 2
    assert shuffled_epsilon(1000, 10**6, 1e-9) == 1000
    assert calibrate_local_epsilon(2, 1, 1e-9) == 2


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("local_epsilon", value) for value in (math.nan, -1)),
        *(("delta", value) for value in (0, 1)),
        *(("reports", value) for value in (0, 1.5, math.nan, True, 10**11)),
        ("values", 1),
    ],
)
def test_invalid_argument_is_named_in_error(name, value):
    with pytest.raises(InputError, match=name.removeprefix("local_")):
        shuffled_epsilon(**{"local_epsilon": 1, "reports": 100, "delta": 1e-6, name: value})
