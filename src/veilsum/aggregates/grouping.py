"""Public groups, and the SQL that computes the index of a row's group.

Claim: for any cell, the index is exactly one integer from 0 to `group_count` − 1.
"""

import math
from collections.abc import Sequence
from typing import ClassVar, Self

import msgspec
from msgspec.structs import replace
from sqlglot import exp

from veilsum.aggregates.base import build_quantized_value
from veilsum.errors import QueryError
from veilsum.plan import SelectedKeys
from veilsum.sql import builder as sql
from veilsum.sql.builder import Node, SelectBuilder
from veilsum.sql.compiler import MAX_INLINE_VALUES, ExpressionCompiler, reject_mixed_types
from veilsum.sql.expressions import Column, Expr, Scalar

MAX_GROUPS = 2**52  # so that every index is exact as a double
MAX_INLINE_BINS = 8 * MAX_INLINE_VALUES  # more bins are searched through lookup tables


class Grouping(msgspec.Struct, frozen=True):
    """One group for each of `values` or for each bin of `edges`, then a last group for every other row.

    Bin i holds edges[i] ≤ x < edges[i + 1]. The last bin also holds its upper edge.
    """

    tag: ClassVar[str] = "grouping"

    value: Expr
    values: tuple[Scalar, ...] = ()
    edges: tuple[float, ...] = ()
    uses_selected_keys: bool = False  # `values` come from a partition selection earlier in the release

    @classmethod
    def from_column(cls, column: Column) -> Self:
        """Return the grouping by `column`'s declared values or bins, or by selected keys if it has neither."""
        value = column.value
        if value.op == "declared" and not column.bins:
            # An undeclared value falls in the last group anyway, so it does not have to be made null first.
            value = value.args[0]
        return cls(value, column.values, column.bins, uses_selected_keys=not (column.values or column.bins))

    @property
    def group_count(self) -> int:
        return len(self.edges) or len(self.values) + 1

    @property
    def raw_column_name(self) -> str | None:
        """The stored column whose unconverted cell determines the group, if there is one."""
        expression = self._lookup_expression
        if self.edges or expression.op != "column":
            return None
        return str(expression.value)

    def apply_selected_keys(self, selected_keys: SelectedKeys) -> Self:
        """Return the grouping with its selected keys as `values`, if it uses them."""
        return replace(self, values=selected_keys[self.value]) if self.uses_selected_keys else self

    def build_row_index(self, compiler: ExpressionCompiler) -> Node:
        """Return the index of a row's group."""
        return self.build_value_index(compiler.builder, compiler.compile_value(self._lookup_expression))

    def build_value_index(self, builder: SelectBuilder, value: Node) -> Node:
        """Return the index of the group that holds `value`."""
        reject_mixed_types([self.value], self.values or self.edges)
        value = builder.bind_value(value)
        last_group = sql.build_integer(self.group_count - 1)
        if self.edges:
            in_range = sql.build_binary(
                exp.And,
                sql.build_binary(exp.GTE, value, sql.build_double(self.edges[0])),
                sql.build_binary(exp.LTE, value, sql.build_double(self.edges[-1])),
            )
            return sql.build_case([(in_range, _build_bin_index(builder, value, self.edges))], last_group)
        case_sensitive = self.value.case_sensitive
        indices = sql.build_index_lookup(self.values, case_sensitive)
        if len(indices) > MAX_INLINE_VALUES:
            return sql.build_call("COALESCE", builder.join_lookup(value, indices), last_group)
        branches = [
            (sql.build_binary(exp.EQ, value, sql.build_scalar(key, case_sensitive)), sql.build_integer(index))
            for key, index in indices.items()
        ]
        return sql.build_case(branches, last_group)

    @property
    def _lookup_expression(self) -> Expr:
        """`value`, without a check for declared values that the last group makes redundant."""
        is_redundant = self.value.op == "declared" and not self.edges and self.value.options == self.values
        return self.value.args[0] if is_redundant else self.value


class Grid(msgspec.Struct, frozen=True):
    """One group for each point round((clip(x, low, high) − low) × scale_factor), then a last group for null."""

    tag: ClassVar[str] = "grid"

    value: Expr
    low: float
    high: float
    scale_factor: float

    @property
    def max_index(self) -> int:
        """The index of the highest point."""
        return math.ceil((self.high - self.low) * self.scale_factor)

    @property
    def group_count(self) -> int:
        return self.max_index + 2

    def apply_selected_keys(self, selected_keys: SelectedKeys) -> Self:
        """Return the grid unchanged, because its points are public."""
        return self

    def build_row_index(self, compiler: ExpressionCompiler) -> Node:
        """Return the index of a row's point."""
        value = compiler.builder.bind_value(compiler.compile_value(self.value))
        point = build_quantized_value(
            compiler.builder,
            value,
            bounds=(self.low, self.high),
            origin=self.low,
            scale_factor=self.scale_factor,
            integer_range=(0, self.max_index),
        )
        return sql.build_case([(sql.build_is_null(value), sql.build_integer(self.group_count - 1))], point)


def count_groups(groupings: Sequence[Grouping | Grid]) -> int:
    """Return the number of groups in the cross product of `groupings`."""
    return math.prod(grouping.group_count for grouping in groupings)


def build_flat_index(compiler: ExpressionCompiler, groupings: Sequence[Grouping | Grid]) -> Node:
    """Return the index of a row's group in the cross product of `groupings`, in C order."""
    return flatten_indices(groupings, [grouping.build_row_index(compiler) for grouping in groupings])


def flatten_indices(groupings: Sequence[Grouping | Grid], indices: Sequence[Node]) -> Node:
    """Combine one index for each of `groupings` into one flat index, in C order."""
    group_count = count_groups(groupings)
    if group_count > MAX_GROUPS:
        raise QueryError(
            f"There may be at most {MAX_GROUPS:,} groups, not {group_count:,}. Group by fewer columns."
        )
    flat_index = sql.build_cast(sql.build_integer(0), "BIGINT")
    for grouping, index in zip(groupings, indices, strict=True):
        offset = sql.build_binary(exp.Mul, flat_index, sql.build_integer(grouping.group_count))
        flat_index = sql.build_binary(exp.Add, offset, index)
    return flat_index


def build_group_key(compiler: ExpressionCompiler, grouping: Grouping | Grid) -> Node:
    """Return a cheap key that determines a row's group: the stored cell if that suffices, or else the index."""
    if isinstance(grouping, Grid) or grouping.raw_column_name is None:
        return grouping.build_row_index(compiler)
    return sql.build_column(compiler.get_groupable_column(grouping.raw_column_name).identifier)


def convert_key_to_index(
    compiler: ExpressionCompiler, builder: SelectBuilder, grouping: Grouping | Grid, key: Node
) -> Node:
    """Return the group index for a `key` from `build_group_key`, computed in `builder`."""
    if isinstance(grouping, Grid) or grouping.raw_column_name is None:
        return key
    value = compiler.get_groupable_column(grouping.raw_column_name).convert(builder, key)
    return grouping.build_value_index(builder, value)


def _build_bin_index(builder: SelectBuilder, value: Node, edges: Sequence[float]) -> Node:
    """Return the index of the bin that holds `value`, which lies within the outer `edges`."""
    bins = range(len(edges) - 1)
    if len(bins) <= MAX_INLINE_BINS:
        return _build_inline_search(value, edges, bins)
    return _build_lookup_search(builder, value, edges)


def _build_inline_search(value: Node, edges: Sequence[float], bins: range) -> Node:
    """Return a binary search over `bins` as nested CASE expressions."""
    middle = len(bins) // 2
    if not middle:
        return sql.build_integer(bins.start)
    is_below = sql.build_binary(exp.LT, value, sql.build_double(edges[bins[middle]]))
    lower_half = _build_inline_search(value, edges, bins[:middle])
    upper_half = _build_inline_search(value, edges, bins[middle:])
    return sql.build_case([(is_below, lower_half)], upper_half)


def _build_lookup_search(builder: SelectBuilder, value: Node, edges: Sequence[float]) -> Node:
    """Return a binary search that sets one bit of the index at a time, with a lookup table of edges for each bit."""
    bin_count = len(edges) - 1
    index = sql.build_integer(0)
    for bit in reversed(range((bin_count - 1).bit_length())):
        stride = 2**bit
        next_edges = {
            middle - stride: float(edges[middle]) for middle in range(stride, bin_count, 2 * stride)
        }
        is_above = sql.build_binary(exp.GTE, value, builder.join_lookup(index, next_edges))
        increment = sql.build_case([(is_above, sql.build_integer(stride))], sql.build_integer(0))
        index = builder.bind_value(sql.build_binary(exp.Add, index, increment))
    return index
