"""The hybrid model (Avent et al. 2017): each person chooses a trusted curator, the shuffler or local noise.

The curator discovers the common answers of those who trust it. The others are surveyed on that list, and all the
estimates are blended.

Claim: each person has the guarantee of their own group, and the groups' costs do not add. Changing one answer moves
one unit between two of the curator's counts, so their L1 sensitivity is 2. Assumption: each person is in one group.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
lazy from scipy import special

from veilsum.accounting import Amount, PrivacyCost
from veilsum.aggregates.privacy_units import PartitionSelection, select_partitions
from veilsum.errors import InputError
from veilsum.inference.intervals import NORMAL_CRITICAL_VALUE
from veilsum.noise import Laplace
from veilsum.plan import Float64Array
from veilsum.sql.expressions import Expr
from veilsum.survey.config import build_survey_config
from veilsum.survey.domains import (
    MAX_VALUES,
    AnswerValue,
    CategoricalDomain,
    canonicalize_answer,
    to_answer_sequence,
    to_hashable_answers,
)
from veilsum.survey.estimation import CountStatistics, SurveyEstimate, build_count_columns
from veilsum.survey.randomizer import MAX_EFFECTIVE_EPSILON

_HISTOGRAM_SENSITIVITY = 2
_HOMOGENEITY_SIGNIFICANCE = 1e-3
_REWEIGHTING_ITERATIONS = 3  # the weights converge almost immediately


def curate(
    answers: Any,
    epsilon: Amount,
    delta: Amount = 0,
    *,
    values: Iterable[AnswerValue] | None = None,
    other: bool = False,
    most: int = 1000,
    consistent: bool = False,
) -> SurveyEstimate:
    """Count the raw answers of those who trust the curator, with discrete Laplace noise of scale 2/ε.

    No ledger is charged, so each call spends its ε again.

    Args:
        answers: A list, array or data frame column, with one answer for each person.
        epsilon: The ε of the guarantee.
        delta: The δ of partition selection. It is required without `values`, and unused with them.
        values: The values to count. By default the common answers are discovered, and the rest are counted as None.
            Discovered text is returned in lower case, because a particular spelling might be one person's.
        other: Whether to count answers outside `values` as None, instead of rejecting them.
        most: The maximum number of values to discover.
        consistent: Whether to return non-negative integer counts that sum to the number of answers.

    Returns:
        The noisy counts.

    Raises:
        InputError: An argument is invalid, there are no answers, or an answer is outside `values`.
    """
    cost = PrivacyCost.from_amounts(epsilon, delta)
    answer_sequence = to_answer_sequence(answers)
    answer_count = len(answer_sequence)
    if answer_count == 0:
        raise InputError(
            "There are no answers to count. If nobody opted in, survey a list of values instead."
        )
    noise = Laplace(_HISTOGRAM_SENSITIVITY / Fraction(min(cost.epsilon, MAX_EFFECTIVE_EPSILON)))
    if values is None:
        statistics = _discover_values(answer_sequence, cost, noise, most)
    else:
        cost = PrivacyCost(cost.epsilon)
        domain = build_survey_config({"values": values, "other": other, "epsilon": epsilon}).domain
        assert isinstance(domain, CategoricalDomain)
        exact_counts = np.bincount(domain.encode_answers(answer_sequence), minlength=len(domain.labels))
        noisy_counts = exact_counts + noise.draw_samples(exact_counts.size)
        statistics = _build_laplace_counts(domain.labels, noisy_counts, noise, np.ones(exact_counts.size))

    notes: tuple[str, ...] = ()
    if statistics.labels == (None,):
        notes = ("No answer was common enough to show. More people must opt in.",)
    return SurveyEstimate(
        columns=build_count_columns(statistics, answer_count, consistent),
        reports=answer_count,
        left_out={},
        cost=cost,
        mechanism="a curator's discrete Laplace",
        guarantee=f"Each answer is protected at {cost} from everyone except the curator, who sees it.",
        notes=notes,
        count_statistics=statistics,
    )


def blend(*estimates: SurveyEstimate, alike: bool = True, consistent: bool = False) -> SurveyEstimate:
    """Combine the counts of disjoint groups into counts for everyone.

    Args:
        *estimates: One estimate for each group, all of the same values in the same order.
        alike: Whether the groups have the same distribution of answers, as if people were assigned at random. Their
            shares are then weighted by inverse variance. Otherwise their counts are added, which is noisier but makes
            no assumption.
        consistent: Whether to return non-negative integer counts that sum to the number of people.

    Returns:
        The combined counts.

    Raises:
        InputError: The estimates are not counts of the same values, or one is passed twice.
    """
    groups = [
        estimate.count_statistics
        for estimate in estimates
        if isinstance(estimate, SurveyEstimate) and estimate.count_statistics is not None
    ]
    label_lists = {tuple(map(canonicalize_answer, group.labels)) for group in groups}
    if len(groups) < len(estimates) or len(label_lists) != 1:
        raise InputError(
            "blend needs estimates of the same values, in the same order. Survey the other groups with "
            "Survey(values=curated.values, other=True, …)."
        )
    if len({id(group) for group in groups}) < len(groups):
        raise InputError("blend received the same estimate twice. Each person must be in exactly one group.")

    group_sizes = np.array([[float(estimate.reports)] for estimate in estimates])
    report_count = int(group_sizes.sum())
    notes = [note for estimate in estimates for note in estimate.notes]
    if alike:
        statistics, homogeneity_note = _pool_counts(groups, group_sizes)
        notes.insert(0, homogeneity_note)
    else:
        statistics = _add_counts(groups)
    left_out = sum((Counter(estimate.left_out) for estimate in estimates), Counter[str]())
    guarantees = [
        f"Group {number}, of {estimate.reports:,}: {estimate.guarantee}"
        for number, estimate in enumerate(estimates, 1)
    ]
    return SurveyEstimate(
        columns=build_count_columns(statistics, report_count, consistent),
        reports=report_count,
        left_out=dict(left_out),
        cost=PrivacyCost(
            max(estimate.cost.epsilon for estimate in estimates),
            max(estimate.cost.delta for estimate in estimates),
        ),
        mechanism=f"a {'blend' if alike else 'sum'} of {len(estimates)} groups",
        guarantee=" ".join(guarantees),
        notes=tuple(notes),
        count_statistics=statistics,
    )


def _discover_values(
    answers: Sequence[Any], cost: PrivacyCost, noise: Laplace, max_values: int
) -> CountStatistics:
    """Run partition selection on `answers`, and count the unselected ones as None.

    Changing an answer is a removal and an addition at (ε/2, δ′) each, which is (ε, (1 + e^(ε/2)) δ′) in total.
    """
    if not cost.delta:
        raise InputError(
            "Discovering the common answers needs a delta, such as 1e-7. Set one, or pass values."
        )
    is_integer = isinstance(max_values, int | np.integer) and not isinstance(max_values, bool)
    if not (is_integer and 1 <= max_values <= MAX_VALUES):
        raise InputError(f"most must be an integer from 1 to {MAX_VALUES:,}, not {max_values!r:.60}.")

    count_by_value = Counter[Any]()
    for answer, count in Counter(to_hashable_answers(answers)).items():
        count_by_value[canonicalize_answer(answer)] += count
    candidates = sorted(count_by_value.keys() - {None, ""}, key=lambda value: (isinstance(value, str), value))
    exact_counts = np.array([count_by_value[value] for value in candidates], np.int64)

    selection_delta = float(cost.delta) / (1 + math.exp(1 / noise.scale))
    selection = PartitionSelection(
        Expr("column", "text", value="answer"), selection_delta, int(max_values), max_contribution=1
    )
    selected = select_partitions(selection, noise, candidates, exact_counts)
    descending = np.argsort(-selected.values, kind="stable")
    labels: list[Any] = [*(selected.keys[index] for index in descending), None]
    noisy_counts = np.append(selected.values[descending], len(answers) - selected.values.sum())
    draw_counts = np.append(np.ones(descending.size), descending.size)
    return _build_laplace_counts(labels, noisy_counts, noise, draw_counts)


def _build_laplace_counts(
    labels: Sequence[AnswerValue | None], noisy_counts: Any, noise: Laplace, draw_counts: Float64Array
) -> CountStatistics:
    """Return the statistics of `noisy_counts`, each of which contains `draw_counts` samples of `noise`."""
    # One Laplace sample exceeds ln(20) scales with probability 1/20. A sum has lighter tails for its variance.
    half_width = np.sqrt(draw_counts) * float(noise.scale) * math.log(20) + 0.5
    variances = draw_counts * noise.get_share_variance()
    return CountStatistics(tuple(labels), np.asarray(noisy_counts, np.float64), variances, 0.0, half_width)


def _add_counts(groups: Sequence[CountStatistics]) -> CountStatistics:
    counts = np.sum([group.counts for group in groups], axis=0)
    half_width = np.linalg.norm([group.half_width for group in groups], axis=0)
    return CountStatistics(
        groups[0].labels, counts, np.square(half_width / NORMAL_CRITICAL_VALUE), 0.0, half_width
    )


def _pool_counts(groups: Sequence[CountStatistics], group_sizes: Float64Array) -> tuple[CountStatistics, str]:
    """Return the inverse-variance weighted counts, and a note on whether the groups appear homogeneous.

    `group_sizes` is a column vector. A group's share f has its noise variance plus the sampling variance f(1 − f)/n.
    """
    total_size = group_sizes.sum()
    shares = np.array([group.counts for group in groups]) / group_sizes
    base_variances = np.array([group.base_variance for group in groups]) / group_sizes**2
    variance_slopes = np.array([[group.variance_slope] for group in groups]) / group_sizes
    pooled_shares = np.full(shares.shape[1], 0.5)
    for _ in range(_REWEIGHTING_ITERATIONS):
        assumed_shares = np.clip(pooled_shares, 1 / (total_size + 1), total_size / (total_size + 1))
        bernoulli_variances = assumed_shares * (1 - assumed_shares)
        noise_variances = np.maximum(base_variances + variance_slopes * assumed_shares, 0)
        weights = 1 / (noise_variances + bernoulli_variances / group_sizes)
        pooled_shares = (weights * shares).sum(axis=0) / weights.sum(axis=0)

    # The target is the count among these very people, so the sampling variance of the whole population is removed.
    variances = np.maximum(1 / weights.sum(axis=0) - bernoulli_variances / total_size, 0) * total_size**2
    half_width = NORMAL_CRITICAL_VALUE * np.sqrt(variances) + 0.5
    statistics = CountStatistics(groups[0].labels, pooled_shares * total_size, variances, 0.0, half_width)

    # Cochran's Q for each value, with a Bonferroni correction.
    q_statistics = (weights * (shares - pooled_shares) ** 2).sum(axis=0)
    if len(groups) > 1:
        adjusted_p_value = special.chdtrc(len(groups) - 1, q_statistics.max()) * q_statistics.size
        if adjusted_p_value < _HOMOGENEITY_SIGNIFICANCE:
            return statistics, "The groups differ significantly, so this is biased. Blend with alike=False."
    return (
        statistics,
        "This assumes that the groups are alike: how people answer is independent of whom they trust.",
    )
