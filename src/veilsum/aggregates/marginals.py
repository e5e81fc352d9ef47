"""Weighted one-way and two-way marginals, which the coordinator chooses at each step.

The parameters map each variable's cells to groups, and list the marginals. Each marginal has an integer weight w and
its own range of the output. With e the indicator vector of a row's group, the row adds

- w·e to a histogram, with an L1 norm of w and a squared L2 norm of w²;
- w·(k·e − 1) ⊗ (l·e′ − 1) to a centered pair of k × l groups, with an L1 norm of 4w(k − 1)(l − 1) and a squared L2
  norm of w²·k(k − 1)·l(l − 1). Centering spends nothing on the pair's own one-way marginals, which saves 3/4 of the
  cost of two binary variables;
- w·e ⊗ e′ to an uncentered pair, which is better under Laplace noise, with the norms of a histogram.

Claim: for any cells and any parameters, a row adds an integer vector that depends only on that row and on the
parameters, with a norm of at most MAX_CONTRIBUTION: L2 if `is_gaussian`, otherwise L1. The ranges are disjoint, so
the norms above add up. They are added in exact integers, and a marginal that would exceed the bound or the output is
left out. No cell or parameter causes an error.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from veilsum.aggregates.base import BaseAggregate
from veilsum.aggregates.contribution_bounds import RowBound
from veilsum.aggregates.features import MatrixQuery, clip_finite, to_group_indices
from veilsum.aggregates.grouping import Grouping
from veilsum.plan import MAX_CONTRIBUTION, Dataset, EvaluationContext, Float64Array, Int64Array
from veilsum.sql.expressions import Expr

MAX_EDGES = 255  # of one number or date
NUMERIC_CELL_COUNT = MAX_EDGES + 2  # the intervals before, between and after the edges, then null
MAX_DECIMAL_PLACES = 3
DECIMAL_CELL_COUNT = MAX_DECIMAL_PLACES + 3  # from 0 to MAX_DECIMAL_PLACES, then more, then null


class Marginal(NamedTuple):
    """The pair of the variables at two indices, or the histogram of one variable if the indices are equal."""

    first: int
    second: int
    weight: int


class Partition(NamedTuple):
    """The cells of one variable, and their groups.

    Attributes:
        edges: For a number or date, the sorted values at which a new cell starts.
        histogram_groups: The group of each cell in the variable's histogram. The last cell is null.
        pair_groups: The group of each cell in the variable's pairs.
    """

    edges: Float64Array
    histogram_groups: Int64Array
    pair_groups: Int64Array


class MarginalCounts(BaseAggregate, frozen=True):
    """Up to `max_marginals` marginals with up to `max_cells` cells in all. Its sensitivities bound one row.

    The variables are `columns`, then the decimal places of each column at `decimal_indices`. A `Grouping` has one cell
    for each of its groups. An expression is a number, or a date as days since 1970.
    """

    tag: ClassVar[str] = "marginal_counts"

    columns: tuple[Grouping | Expr, ...]
    decimal_indices: tuple[int, ...]
    where: Expr | None
    contribution_bound: RowBound | None  # samples each privacy unit's rows; the plan pays for each row
    max_marginals: int
    max_cells: int
    is_gaussian: bool

    @property
    def output_size(self) -> int:
        return self.max_cells

    @property
    def parameter_count(self) -> int:
        return sum(self._parameter_sizes)

    @property
    def l1_sensitivity(self) -> int:
        # By the Cauchy–Schwarz inequality, an L2 bound implies this L1 bound.
        return MAX_CONTRIBUTION * (math.isqrt(self.max_cells) + 1 if self.is_gaussian else 1)

    @property
    def l2_sensitivity_squared(self) -> int:
        return MAX_CONTRIBUTION**2

    @property
    def contributions_per_unit(self) -> int:
        return self.contribution_bound.max_rows if self.contribution_bound else 1

    @property
    def row_condition(self) -> Expr | None:
        return self.where

    @property
    def norm_limit(self) -> int:
        """The bound on the total of `compute_norm` over a step's marginals."""
        return self.l2_sensitivity_squared if self.is_gaussian else self.l1_sensitivity

    def compute_norm(self, weight: int, shape: Sequence[int]) -> int:
        """Return what a row adds to a marginal of `shape`: its squared L2 norm if `is_gaussian`, else its L1 norm."""
        if not self.is_gaussian:
            return weight
        return weight**2 * (math.prod(size * (size - 1) for size in shape) if len(shape) == 2 else 1)

    def encode_parameters(
        self, partitions: Sequence[Partition], marginals: Sequence[Marginal]
    ) -> Float64Array:
        """Return the parameters that request `marginals`, given one of `partitions` for each variable."""
        parts: list[NDArray[Any]] = []
        for index, (edges, *all_groups) in enumerate(partitions):
            edge_count, cell_count = self._parameter_sizes[3 * index : 3 * index + 2]
            parts.append(np.pad(edges, (0, edge_count - len(edges)), constant_values=np.inf))
            # The padding edges separate infinity from the last interval, so their cells join that interval's group.
            parts += [
                np.insert(groups, -1, [groups[-2]] * (cell_count - len(groups))) for groups in all_groups
            ]
        parts += [np.ravel(marginals), np.zeros(3 * (self.max_marginals - len(marginals)))]
        return np.concatenate(parts, dtype=np.float64)

    def validate_dataset(self, dataset: Dataset, context: EvaluationContext) -> None:
        self._query.validate_table(dataset.as_table())

    def compute_sums(
        self, dataset: Dataset, parameters: Float64Array, context: EvaluationContext
    ) -> Int64Array:
        matrix = context.get_cached(self._query, lambda: self._query.fetch_matrix(dataset.as_table()))
        partitions, marginals = self._decode_parameters(parameters)
        histogram_groups = []
        pair_groups = []
        for cells, partition in zip(self._compute_cells(matrix, partitions), partitions, strict=True):
            histogram_groups.append(_RowGroups.from_cells(cells, partition.histogram_groups))
            pair_groups.append(_RowGroups.from_cells(cells, partition.pair_groups))

        sums = np.zeros(self.output_size, np.int64)
        offset = 0
        total_norm = 0
        for first, second, weight in marginals:
            axes = [histogram_groups[first]] if first == second else [pair_groups[first], pair_groups[second]]
            shape = [axis.group_count for axis in axes]
            size = math.prod(shape)
            norm = self.compute_norm(weight, shape)
            if not norm or total_norm + norm > self.norm_limit or offset + size > self.output_size:
                continue
            counts = _count_rows(axes)
            if self.is_gaussian and len(axes) == 2:
                counts = _center_counts(counts)
            sums[offset : offset + size] = weight * counts.ravel()
            offset += size
            total_norm += norm
        return sums

    @property
    def _query(self) -> MatrixQuery:
        return MatrixQuery(self.columns, self.where, self.contribution_bound)

    @property
    def _parameter_sizes(self) -> list[int]:
        """The lengths of the three parts of each variable's `Partition`, then that of the marginals."""
        sizes = []
        for column in self.columns:
            if isinstance(column, Grouping):
                sizes += [0, column.group_count, column.group_count]
            else:
                sizes += [MAX_EDGES, NUMERIC_CELL_COUNT, NUMERIC_CELL_COUNT]
        sizes += [0, DECIMAL_CELL_COUNT, DECIMAL_CELL_COUNT] * len(self.decimal_indices)
        return [*sizes, 3 * self.max_marginals]

    def _decode_parameters(self, parameters: Float64Array) -> tuple[list[Partition], Iterable[Marginal]]:
        """Invert `encode_parameters`. Each invalid number is replaced by a valid one."""
        *parts, marginal_part = np.split(parameters, np.cumsum(self._parameter_sizes)[:-1])
        partitions = []
        for start in range(0, len(parts), 3):
            edges, *all_groups = parts[start : start + 3]
            partitions.append(
                Partition(
                    np.sort(np.where(np.isnan(edges), np.inf, edges)),
                    *(_clip_to_integers(groups, len(groups) - 1) for groups in all_groups),
                )
            )
        table = marginal_part.reshape(-1, 3)
        firsts, seconds = _clip_to_integers(table[:, :2].T, len(partitions) - 1).tolist()
        weights = _clip_to_integers(table[:, 2], MAX_CONTRIBUTION).tolist()
        return partitions, map(Marginal, firsts, seconds, weights, strict=True)

    def _compute_cells(self, matrix: Float64Array, partitions: Sequence[Partition]) -> Iterator[Int64Array]:
        """Yield the cell of each row, for one variable at a time."""
        for column, values, partition in zip(self.columns, matrix.T, partitions, strict=False):
            if isinstance(column, Grouping):
                yield to_group_indices(values, column)
            else:
                intervals = np.searchsorted(partition.edges, values, side="right")
                yield np.where(np.isnan(values), NUMERIC_CELL_COUNT - 1, intervals)
        for index in self.decimal_indices:
            yield _count_decimal_places(matrix[:, index])


class _RowGroups(NamedTuple):
    """The group of each row. `group_count` comes from the parameters, never from the rows."""

    indices: NDArray[np.integer[Any]]
    group_count: int

    @classmethod
    def from_cells(cls, cells: Int64Array, groups: Int64Array) -> _RowGroups:
        max_group = int(groups.max())
        return cls(groups.astype(np.min_scalar_type(max_group))[cells], max_group + 1)


def _clip_to_integers(values: Float64Array, maximum: int) -> Int64Array:
    return clip_finite(values, 0, maximum).astype(np.int64)


def _count_rows(axes: Sequence[_RowGroups]) -> Int64Array:
    """Return the contingency table of one or two `axes`."""
    flat_indices = axes[0].indices.astype(np.int64)
    for axis in axes[1:]:
        flat_indices *= axis.group_count
        flat_indices += axis.indices
    shape = [axis.group_count for axis in axes]
    return np.bincount(flat_indices, minlength=math.prod(shape)).reshape(shape)


def _center_counts(counts: Int64Array) -> Int64Array:
    """Return the sum over the counted rows of (k·e − 1) ⊗ (l·e′ − 1), where k × l is the shape of `counts`."""
    for axis, size in enumerate(counts.shape):
        counts = size * counts - counts.sum(axis=axis, keepdims=True)
    return counts


def _count_decimal_places(values: Float64Array) -> Int64Array:
    """Return the fewest decimal places that write each value, as one of DECIMAL_CELL_COUNT cells."""
    cells = np.full(len(values), MAX_DECIMAL_PLACES + 1)
    with np.errstate(all="ignore"):
        for decimal_places in reversed(range(MAX_DECIMAL_PLACES + 1)):
            cells[np.round(values, decimal_places) == values] = decimal_places
    cells[np.isnan(values)] = DECIMAL_CELL_COUNT - 1
    return cells
