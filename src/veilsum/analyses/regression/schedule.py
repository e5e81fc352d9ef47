"""The steps of a fit, as a budget from which the estimator buys measurements. This is post-processing.

Every step has the same aggregate, so the estimator decides what to measure once it has seen the noisy row count. It
can repeat a measurement to average its noise, which costs a site no further computation.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from veilsum.aggregates.regression import MAX_ROW_SUM, RegressionStep, StepParameters
from veilsum.noise import Laplace
from veilsum.plan import Float64Array, NoisyAggregate, Plan, StepRunner


class Measurement(NamedTuple):
    """Noisy sums, and the standard deviation of the noise in each."""

    values: Float64Array
    stddev: float


class NoisyMatrix(NamedTuple):
    """A symmetric matrix of means over the rows, and the standard error of an off-diagonal element."""

    values: Float64Array
    stderr: float


class StepSchedule:
    """The remaining steps of a plan. A *fraction* is a share of the release's cost: of ρ, or of a pure ε."""

    def __init__(self, plan: Plan, run_step: StepRunner) -> None:
        aggregate = plan.steps[0].aggregate
        assert isinstance(aggregate, RegressionStep)
        self.aggregate = aggregate
        self._noises = [step.noise for step in plan.steps]
        self._run_step = run_step
        costs = [
            1 / (noise.scale if isinstance(noise, Laplace) else noise.variance) for noise in self._noises
        ]
        total_cost = sum(costs)
        self._fractions = [float(cost / total_cost) for cost in costs]
        self._next_index = 0
        self._stddevs: list[float] = []

    @property
    def remaining_count(self) -> int:
        return len(self._fractions) - self._next_index

    @property
    def remaining_fraction(self) -> float:
        return sum(self._fractions[self._next_index :])

    @property
    def last_fraction(self) -> float:
        """The fraction of the last step, which no other exceeds by much."""
        return self._fractions[-1]

    def measure(self, parameters: StepParameters, fraction: float = 0, *, reserve: int = 0) -> Measurement:
        """Average the steps whose total is nearest to `fraction`: at least one, and otherwise leaving `reserve`."""
        encoded = self.aggregate.encode_parameters(parameters)
        totals = []
        for index in range(self._next_index, self._next_index + self._count_steps(fraction, reserve)):
            total = self._run_step(encoded)
            self._stddevs = self._stddevs or self._predict_step_stddevs(total)
            self._next_index = index + 1
            totals.append(Measurement(total.values, math.sqrt(total.variance + 1e-6)))
        return average_measurements(totals)

    def measure_matrix(
        self, parameters: StepParameters, width: int, row_bound: float, row_count: float, fraction: float = 0
    ) -> NoisyMatrix:
        """Measure a sum of outer products, of which one row's has a norm of at most `row_bound`. One step is left."""
        total = self.measure(parameters, fraction, reserve=1)
        diagonal_weight, off_diagonal_weight = self.aggregate.element_weights
        unit = row_bound / row_count / MAX_ROW_SUM
        rows, columns = np.triu_indices(width)
        triangle = total.values[: len(rows)] * np.where(
            rows == columns, 1, diagonal_weight / off_diagonal_weight
        )
        matrix = np.zeros((width, width))
        matrix[rows, columns] = triangle
        matrix[columns, rows] = triangle
        stderr = (total.stddev * diagonal_weight / off_diagonal_weight + 1) * unit
        # A mean far beyond the bound comes from a faulty site, and would break later computations.
        max_magnitude = 10 * (row_bound * self.aggregate.contributions_per_unit + stderr)
        return NoisyMatrix(np.clip(matrix * unit, -max_magnitude, max_magnitude), stderr)

    def predict_noise(self, fraction: float = 0) -> float:
        """Return the noise in a sum that `measure` would give for `fraction`, as a multiple of one row's bound."""
        stddevs = self._stddevs[self._next_index :][: self._count_steps(fraction, 0)] or self._stddevs[-1:]
        return math.pow(math.fsum(stddev**-2 for stddev in stddevs), -0.5) / MAX_ROW_SUM

    def predict_matrix_noise(self, fraction: float = 0) -> float:
        """Return `predict_noise` for an off-diagonal element of an outer product."""
        diagonal_weight, off_diagonal_weight = self.aggregate.element_weights
        return self.predict_noise(fraction) * diagonal_weight / off_diagonal_weight

    def choose_matrix_fraction(self, target_noise: float, max_fraction: float) -> float:
        """Return about the least fraction for which `predict_matrix_noise` is `target_noise`, up to `max_fraction`."""
        return max_fraction * min(self.predict_matrix_noise(max_fraction) / target_noise, 1) ** 2

    def _count_steps(self, fraction: float, reserve: int) -> int:
        fractions = np.array(self._fractions[self._next_index :])
        count = int(np.searchsorted(np.cumsum(fractions) - fractions / 2, fraction))
        return max(min(count, self.remaining_count - reserve), 1)

    def _predict_step_stddevs(self, first_total: NoisyAggregate) -> list[float]:
        """The sites add the same number of noise shares in every step."""
        return [math.sqrt(replace(first_total, noise=noise).variance + 1e-6) for noise in self._noises]


def average_measurements(measurements: Sequence[Measurement]) -> Measurement:
    """Return the inverse-variance weighted mean of `measurements`."""
    precisions = np.array([measurement.stddev for measurement in measurements]) ** -2
    values = np.average([measurement.values for measurement in measurements], axis=0, weights=precisions)
    return Measurement(values, float(precisions.sum() ** -0.5))
