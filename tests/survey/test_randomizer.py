"""The privacy loss of the bytes that a device sends, and the exactness of the sampling routines."""

import math
from decimal import Decimal
from fractions import Fraction

import mpmath
import numpy as np
import pytest
from scipy import stats

from veilsum.noise import csprng
from veilsum.survey import Survey
from veilsum.survey.randomizer import compute_truth_probability, sample_bernoulli

HEADER_BYTES = 20
ID_BYTES = 8
REPORT_COUNT = 200_000

# The arguments of each survey, and the two answers that are easiest to distinguish.
WORST_CASES = {
    "boolean": ({"values": [False, True]}, False, True),
    "response": ({"values": range(5), "method": "response"}, 0, 4),
    "unary": ({"values": range(5), "method": "unary"}, 0, 4),
    "hadamard": ({"values": range(4), "method": "hadamard"}, 0, 3),
    "undeclared": ({"values": range(3), "other": True}, 1, 999),
    "number": ({"bounds": (0, 10)}, -1e300, math.inf),
    "two numbers": ({"bounds": [(0, 1), (0, 1)]}, [0, 0], [1, 1]),
    "vector": ({"size": 2, "norm": 1}, [1e300, 0], [-1, 0]),
}


def sample_records(survey, answer):
    """Return the header and the records of many reports of `answer`."""
    content = bytes(survey.randomize(np.array([answer]).repeat(REPORT_COUNT, axis=0)))
    return content[:HEADER_BYTES], np.frombuffer(content[HEADER_BYTES:], np.uint8).reshape(REPORT_COUNT, -1)


def compute_epsilon_lower_bound(first_payloads, second_payloads):
    """Return a Clopper-Pearson lower bound on ε that fails with probability below 1e-8.

    One half of each sample selects the events, and the other half measures their probabilities.
    """
    byte_weights = 256 ** np.arange(first_payloads.shape[1])
    integers = np.concatenate([first_payloads, second_payloads]).astype(np.int64) @ byte_weights
    outcomes, outcome_indices = np.unique(integers, return_inverse=True)
    first_train, first_test, second_train, second_test = (
        np.bincount(half, minlength=outcomes.size) for half in np.split(outcome_indices, 4)
    )
    # The events are the single outcomes, and the prefixes of the outcomes in order of likelihood ratio.
    by_ratio = np.argsort((second_train + 1) / (first_train + 1))
    first_hits = np.append(first_test[by_ratio].cumsum(), first_test)
    second_hits = np.append(second_test[by_ratio].cumsum(), second_test)
    trial_count = REPORT_COUNT // 2
    alpha = 1e-8 / (2 * first_hits.size)
    is_observed = first_hits > 0
    first_hits = first_hits[is_observed]
    second_hits = np.minimum(second_hits[is_observed], trial_count - 1)
    first_lower = stats.beta.ppf(alpha, first_hits, trial_count - first_hits + 1)
    second_upper = stats.beta.isf(alpha, second_hits + 1, trial_count - second_hits)
    return np.log(first_lower / second_upper).max()


@pytest.mark.parametrize("case", WORST_CASES)
def test_empirical_privacy_loss_is_just_below_epsilon(case):
    arguments, first_answer, second_answer = WORST_CASES[case]
    survey = Survey(epsilon=1, **arguments)
    first_header, first_records = sample_records(survey, first_answer)
    second_header, second_records = sample_records(survey, second_answer)
    assert first_header == second_header
    assert first_records.shape == second_records.shape
    first_payloads = first_records[:, ID_BYTES:]
    second_payloads = second_records[:, ID_BYTES:]
    assert 0.8 < compute_epsilon_lower_bound(first_payloads, second_payloads) <= 1
    assert 0.8 < compute_epsilon_lower_bound(second_payloads, first_payloads) <= 1
    for byte_index in range(ID_BYTES):
        assert stats.chisquare(np.bincount(first_records[:, byte_index], minlength=256)).pvalue > 1e-9


def test_coordinates_reported_together_share_epsilon():
    survey = Survey(bounds=[(0, 1)] * 2, epsilon=5)
    _, first_records = sample_records(survey, [0, 0])
    _, second_records = sample_records(survey, [1, 1])
    assert (
        4
        < compute_epsilon_lower_bound(first_records[:, ID_BYTES:] // 8, second_records[:, ID_BYTES:] // 8)
        <= 5
    )


@pytest.mark.parametrize("epsilon", ["1e-6", "0.1", "1", "9.36", "60", "1e12"])
@pytest.mark.parametrize("favored_fraction", [Fraction(1, 2), Fraction(3, 1024)], ids=str)
def test_likelihood_ratio_is_just_below_exp_epsilon(epsilon, favored_fraction):
    truth_probability = compute_truth_probability(Decimal(epsilon), favored_fraction)
    ratio = 1 + truth_probability / ((1 - truth_probability) * favored_fraction)
    with mpmath.workdps(80):
        privacy_loss = mpmath.log(mpmath.mpf(ratio.numerator) / ratio.denominator)
        assert 0 < min(mpmath.mpf(epsilon), 60) - privacy_loss < 1e-27


@pytest.mark.parametrize("numerator", [0, 1, 255, 256, 21845, 65535, 65536])
def test_bernoulli_sampler_is_exact_over_all_16_bit_inputs(monkeypatch, numerator):
    all_bytes_as_bits = np.unpackbits(np.arange(256, dtype=np.uint8)[None], axis=0)
    random_blocks = (np.packbits(all_bytes_as_bits.repeat(count, axis=1)).tobytes() for count in (256, 1))
    monkeypatch.setattr(csprng, "draw_bytes", lambda _: next(random_blocks))
    assert sample_bernoulli(Fraction(numerator, 65536), 65536).sum() == numerator
