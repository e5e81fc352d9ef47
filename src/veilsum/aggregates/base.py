"""What implementations of `plan.Aggregate` share: base classes, and the SQL that quantizes a real value.

Claim: for any cell, the quantized value lies between two integers that depend only on public bounds. It is clamped
to those integers immediately before it is floored, so no floating-point error can take it outside them.
"""

import math
from typing import NamedTuple, Self

import msgspec
import numpy as np
from sqlglot import exp

from veilsum.errors import ProtocolError, QueryError
from veilsum.noise import Laplace
from veilsum.plan import (
    MAX_UNITS,
    BoundedValues,
    Dataset,
    EvaluationContext,
    Float64Array,
    Int64Array,
    NoisyAggregate,
    SelectedKeys,
    SqlTable,
)
from veilsum.sql import builder as sql
from veilsum.sql.builder import EngineQuery, Node, Relation, SelectBuilder
from veilsum.sql.compiler import Dialect

GROUP_COLUMN = "cell"  # the result column that identifies a group


class SparseSums(NamedTuple):
    """The sums of the groups that occur in a table."""

    indices: Int64Array  # sorted flat group indices
    sums: Int64Array  # one row of elements for each index


class BaseAggregate(msgspec.Struct, frozen=True):
    """An unsampled sum with one contribution for each privacy unit. `plan.Aggregate` documents the members.

    The sensitivities have no default: each subclass declares its own.
    """

    @property
    def output_size(self) -> int:
        raise NotImplementedError

    @property
    def parameter_count(self) -> int:
        return 0

    @property
    def contributions_per_unit(self) -> int:
        return 1

    @property
    def sampling_rate(self) -> float:
        return 1.0

    @property
    def spends_delta(self) -> bool:
        return False

    @property
    def is_selection(self) -> bool:
        return False

    def get_mechanism_name(self, distribution: str) -> str:
        return distribution

    def apply_selected_keys(self, selected_keys: SelectedKeys) -> Self:
        return self

    def compute_sums(
        self, dataset: Dataset, parameters: Float64Array, context: EvaluationContext
    ) -> Int64Array:
        raise NotImplementedError

    def compute_bounded_values(
        self, dataset: Dataset, parameters: Float64Array, context: EvaluationContext
    ) -> BoundedValues:
        return self.compute_sums(dataset, parameters, context)


class SqlAggregate(BaseAggregate, frozen=True):
    """An aggregate that one SQL query computes."""

    def build_query(self, relation: Relation, dialect: Dialect) -> EngineQuery:
        """Return a query with one row for each group that occurs: `GROUP_COLUMN`, then the group's elements."""
        raise NotImplementedError

    def validate_dataset(self, dataset: Dataset, context: EvaluationContext) -> None:
        dataset.as_table().prepare_query(self, self.build_query)

    def compute_sums(
        self, dataset: Dataset, parameters: Float64Array, context: EvaluationContext
    ) -> Int64Array:
        indices, sums = self.compute_sparse_sums(dataset.as_table())
        dense_sums = np.zeros(self.output_size, np.int64)
        dense_sums.reshape(-1, sums.shape[1])[indices] = sums
        return dense_sums

    def compute_sparse_sums(self, table: SqlTable) -> SparseSums:
        """Return the exact sums of the groups that occur in `table`."""
        columns = table.run_query(self, self.build_query)
        indices = np.asarray(columns[GROUP_COLUMN], np.int64)
        element_names = map(get_element_column, range(len(columns) - 1))
        sums = np.column_stack([np.asarray(columns[name], np.int64) for name in element_names])
        order = np.argsort(indices)
        return SparseSums(indices[order], sums[order])


class SelectionAggregate(BaseAggregate, frozen=True):
    """An aggregate whose sums are the input of a selection mechanism, and never leave the data owner."""

    @property
    def is_selection(self) -> bool:
        return True

    def compute_sums(
        self, dataset: Dataset, parameters: Float64Array, context: EvaluationContext
    ) -> Int64Array:
        raise ProtocolError(
            "This step is a private selection, which runs on one table only, not across sites."
        )

    def run_selection(
        self,
        dataset: Dataset,
        parameters: Float64Array,
        context: EvaluationContext,
        noise: Laplace,
        row_multiplier: int,
    ) -> NoisyAggregate:
        """Return the private selection. Each row counts `row_multiplier` times, which is 1 except in simulations."""
        raise NotImplementedError

    def get_selected_keys(self, result: NoisyAggregate) -> SelectedKeys:
        """Return the group keys that `result` makes public for later steps."""
        return {}


def get_element_column(index: int) -> str:
    """Return the name of the result column that holds element `index` of each group."""
    return f"c{index}"


QUANTIZATION_LEVELS = 2**24  # the approximate number of integer steps in one privacy unit's bound
MAX_TABLE_ROWS = MAX_UNITS
MAX_ROW_CONTRIBUTION = 2**31 - 1  # so that no sum over MAX_TABLE_ROWS rows overflows 64 bits


def check_row_contribution(max_contribution: int) -> None:
    """Raise `QueryError` if rows that add up to `max_contribution` each could overflow a sum."""
    if not 0 <= max_contribution <= MAX_ROW_CONTRIBUTION:
        raise QueryError(
            f"A row may add at most {MAX_ROW_CONTRIBUTION} quantization steps to a sum, not {max_contribution}. "
            "Use a coarser grid."
        )


def build_quantized_value(
    builder: SelectBuilder,
    value: Node,
    *,
    bounds: tuple[float, float],
    origin: float,
    scale_factor: float,
    integer_range: tuple[int, int],
) -> Node:
    """Return floor((clip(value, *bounds) − origin) × scale_factor + ½), clamped to `integer_range`; 0 for null.

    Rounding is monotonic, so clamping to the rounded bounds afterwards is equivalent to clipping beforehand.
    """
    min_integer, max_integer = integer_range
    rounded_bounds = (math.floor((bound - origin) * scale_factor + 0.5) for bound in bounds)
    low, high = (min(max(bound, min_integer), max_integer) for bound in rounded_bounds)
    shifted = sql.build_binary(exp.Sub, value, sql.build_double(origin)) if origin else value
    scaled = sql.build_binary(exp.Mul, shifted, sql.build_double(scale_factor))
    plus_half = builder.bind_value(sql.build_binary(exp.Add, scaled, sql.build_double(0.5)))
    return sql.build_cast(sql.build_call("FLOOR", build_clamp(plus_half, low, high)), "BIGINT")


def build_clamp(value: Node, low: float, high: float) -> Node:
    """Return `value` clamped to [low, high], or 0 for null. CASE is faster than LEAST and GREATEST."""
    low_node = sql.build_double(low)
    high_node = sql.build_double(high)
    branches = [
        (exp.Between(this=value, low=low_node, high=high_node), value),
        (sql.build_binary(exp.GT, value, high_node), high_node),
        (sql.build_binary(exp.LT, value, low_node), low_node),
    ]
    return sql.build_case(branches, sql.build_double(0))
