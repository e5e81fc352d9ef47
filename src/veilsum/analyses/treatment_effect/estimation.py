"""Mantel–Haenszel contrasts of two arms, from noisy 2 × 2 tables.

Cells are shaped (strata, arms, outcomes): the treated arm then the reference, and events then non-events. In one
stratum they are a, b, c, d, with arm sizes n₁ and n₀ and total n. Each contrast solves a linear estimating equation:

    risk difference δ:  Σ (a·n₀ − c·n₁ − δ·n₁·n₀) / n
    risk ratio φ:       Σ (a·n₀ − φ·c·n₁) / n
    odds ratio ψ:       Σ (a·d − ψ·b·c) / n

Every product is of cells with independent noise, so negative cells leave the scores unbiased. Their sampling
variances, as functions of the contrast, are those of Sato (1989, 1990). With one stratum, the estimates are the crude
ones. With no effect, all three scores are that of the Cochran–Mantel–Haenszel test.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from veilsum.analyses.clinical import (
    CategoricalFactor,
    Confidence,
    StoredClinicalAnswer,
    check_stored_estimates,
    check_stored_shape,
    estimate_noisy_count,
)
from veilsum.config.fitted_model import NoisyCount
from veilsum.inference.equations import (
    CellNoise,
    EstimatingEquation,
    build_proportion_equation,
    run_homogeneity_test,
)
from veilsum.inference.intervals import Estimate, HypothesisTestOutcome
from veilsum.plan import Float64Array

CONTRASTS = ("risk_difference", "risk_ratio", "odds_ratio")

# A stratum's size is a divisor, so it is raised to this many standard deviations of its noise.
_MIN_SIZE_STDDEVS = 4.0
# An arm must exceed its noise by this factor for its level to count in a test of homogeneity.
_MIN_ARM_STDDEVS = 2.0


class StoredArm(msgspec.Struct, frozen=True):
    """One arm's counts, whose intervals cover noise only, and its risk. The noisy counts are not rounded or clipped."""

    events: Estimate
    size: Estimate
    risk: Estimate
    noisy_events: NoisyCount
    noisy_size: NoisyCount

    def __post_init__(self) -> None:
        check_stored_estimates((self.events, self.size, self.risk))


class StoredComparison(msgspec.Struct, frozen=True):
    """The treated and the reference arm in one set of rows, their contrasts, and the test of no effect."""

    arms: tuple[StoredArm, StoredArm]
    risk_difference: Estimate
    risk_ratio: Estimate
    odds_ratio: Estimate
    test: HypothesisTestOutcome

    def __post_init__(self) -> None:
        check_stored_estimates((self.risk_difference, self.risk_ratio, self.odds_ratio))


class StoredBreakdown(msgspec.Struct, frozen=True):
    """The comparison at each level of a column. `tests` has, for each of `CONTRASTS`, the test that it is constant."""

    factor: CategoricalFactor
    levels: tuple[StoredComparison, ...]
    tests: tuple[HypothesisTestOutcome, HypothesisTestOutcome, HypothesisTestOutcome]

    def __post_init__(self) -> None:
        check_stored_shape(len(self.levels) == len(self.factor.labels))


class StoredTreatmentEffect(StoredClinicalAnswer, frozen=True, tag="treatment_effect"):
    """A treatment effect, as a ledger stores it. `treatment` has the treated arm, then the reference."""

    outcome: str
    treatment: CategoricalFactor
    overall: StoredComparison
    strata: StoredBreakdown | None
    subgroups: tuple[StoredBreakdown, ...]
    confidence: Confidence

    def __post_init__(self) -> None:
        check_stored_shape(len(self.treatment.labels) == 2)


class ArmTables(NamedTuple):
    """A noisy 2 × 2 table for each stratum.

    Attributes:
        cells: The counts, shaped (strata, arms, outcomes).
        noise: The noise in each cell.
        cluster_size: The most rows that one person has. It multiplies the sampling variances.
    """

    cells: Float64Array
    noise: CellNoise
    cluster_size: int

    def compare_arms(self, confidence: float) -> StoredComparison:
        """Estimate both arms and each contrast."""
        equations = self.build_equations()
        difference, risk_ratio, odds_ratio = (equation.estimate(confidence) for equation in equations)
        arms = self._estimate_arm(0, confidence), self._estimate_arm(1, confidence)
        test = equations[-1].test_value(1, self._compute_null_variance())
        return StoredComparison(arms, difference, risk_ratio, odds_ratio, test)

    def has_both_arms(self) -> bool:
        """Return whether each arm appears to have rows."""
        stddev = math.sqrt(2 * len(self.cells) * self.noise.variance)
        return bool((self.cells.sum(axis=(0, 2)) > 0.5 + _MIN_ARM_STDDEVS * stddev).all())

    def build_equations(self) -> tuple[EstimatingEquation, EstimatingEquation, EstimatingEquation]:
        """Return the equation of each of `CONTRASTS`."""
        a, b, c, d = self.cells.reshape(-1, 4).T
        n1 = a + b
        n0 = c + d
        weights = self._compute_weights()
        zeros = np.zeros_like(weights)
        variances = self._compute_sampling_variances()

        def build_equation(
            index: int, numerator: Sequence[Float64Array], denominator: Sequence[Float64Array]
        ) -> EstimatingEquation:
            """Each term lists its value, and then its derivatives with respect to a, b, c and d."""
            constant, linear = variances[index] * self.cluster_size
            return EstimatingEquation(
                float(numerator[0] @ weights),
                float(denominator[0] @ weights),
                (float(constant), float(linear), 0),
                np.array(numerator[1:]) * weights,
                np.array(denominator[1:]) * weights,
                self.noise,
            )

        difference = build_equation(0, (a * d - b * c, d, -c, -b, a), (n1 * n0, n0, n0, n1, n1))
        return (
            difference._replace(low=-1.0, high=1.0),
            build_equation(1, (a * n0, n0, zeros, a, a), (c * n1, c, c, n1, zeros)),
            build_equation(2, (a * d, d, zeros, zeros, a), (b * c, zeros, c, b, zeros)),
        )

    def _compute_weights(self) -> Float64Array:
        """Return 1/n for each stratum, or less if noise hides n."""
        min_size = max(_MIN_SIZE_STDDEVS * math.sqrt(4 * self.noise.variance), 1)
        weights: Float64Array = 1 / np.maximum(self.cells.sum(axis=(1, 2)), min_size)
        return weights

    def _get_feasible_cells(self) -> Float64Array:
        """Return a, b, c and d in each stratum with no negative count, and the same totals over strata if possible."""
        cells = self.cells.reshape(-1, 4)
        clipped = np.maximum(cells, 0)
        feasible: Float64Array = clipped * np.maximum(cells.sum(axis=0), 0) / (clipped.sum(axis=0) + 1e-300)
        return feasible.T

    def _compute_sampling_variances(self) -> Float64Array:
        """Return, for each of `CONTRASTS`, the constant and the linear coefficient of its score's variance."""
        a, b, c, d = self._get_feasible_cells()
        n1 = a + b
        n0 = c + d
        n = np.maximum(n1 + n0, 1)
        squared_weights = self._compute_weights() ** 2
        # With no events, the variance of a difference would be 0. One more row with an event bounds it instead.
        min_constant = float((n1 * n0) @ squared_weights / len(n))
        difference_constant = (n * (a * d + b * c) / 2) @ squared_weights
        difference_linear = (n1**2 * c - n0**2 * a + n1 * n0 * (n0 - n1) / 2) @ squared_weights
        return np.array(
            [
                [max(difference_constant, min_constant), difference_linear],
                [0, (n1 * n0 * (a + c) - a * c * n) @ squared_weights],
                [0, ((b + c + 1) * a * d + (a + d + 1) * b * c) @ squared_weights],
            ]
        )

    def _compute_null_variance(self) -> float:
        """Return the hypergeometric variance of Σ (a·d − b·c) / n."""
        a, b, c, d = self._get_feasible_cells()
        margins = (a + b) * (c + d) * (a + c) * (b + d)
        variances = margins / np.maximum(a + b + c + d - 1, 1) * self._compute_weights() ** 2
        return self.cluster_size * float(variances.sum())

    def _estimate_arm(self, arm_index: int, confidence: float) -> StoredArm:
        events, non_events = self.cells[:, arm_index].sum(axis=0).tolist()
        noise = self.noise.sum_cells(len(self.cells))
        noisy_events = NoisyCount(events, noise.variance)
        noisy_size = NoisyCount(events + non_events, 2 * noise.variance)
        return StoredArm(
            events=estimate_noisy_count(noisy_events, noise.kurtosis, confidence),
            size=estimate_noisy_count(noisy_size, noise.kurtosis / 2, confidence),
            risk=build_proportion_equation(events, non_events, noise, self.cluster_size).estimate(confidence),
            noisy_events=noisy_events,
            noisy_size=noisy_size,
        )


def compare_levels(
    factor: CategoricalFactor, levels: Sequence[ArmTables], contrast_noise: CellNoise, confidence: float
) -> StoredBreakdown:
    """Compare the arms at each level of `factor`, and test whether each contrast is the same at all levels.

    `contrast_noise` is the noise in each cell that would give differences between levels their variance if it were
    independent between levels.
    """
    equations = [
        level._replace(noise=contrast_noise).build_equations() for level in levels if level.has_both_arms()
    ]
    difference_test, risk_ratio_test, odds_ratio_test = (
        run_homogeneity_test([level_equations[index] for level_equations in equations])
        for index in range(len(CONTRASTS))
    )
    comparisons = tuple(level.compare_arms(confidence) for level in levels)
    return StoredBreakdown(factor, comparisons, (difference_test, risk_ratio_test, odds_ratio_test))
