"""Grouped counts, sums and moments: their sensitivities, and the SQL that enforces them.

Claim: for any cell, a row falls in exactly one group and adds to each block of that group a vector of integers with
an L1 norm of at most the block's `max_contribution`. Only a `SumBlock` has negative elements. Under a contribution
bound, all of a privacy unit's rows together stay within the aggregate's sensitivities. Scaling applies to one row, or
to one unit's sum in one group, and never to a sum over several units.
"""

import math
from collections.abc import Mapping, Sequence
from typing import ClassVar, NamedTuple, Self

import msgspec
import numpy as np
from msgspec.structs import replace
from sqlglot import exp

from veilsum.aggregates import contribution_bounds
from veilsum.aggregates.base import (
    GROUP_COLUMN,
    SparseSums,
    SqlAggregate,
    build_quantized_value,
    check_row_contribution,
    get_element_column,
)
from veilsum.aggregates.contribution_bounds import (
    UNIT_ID,
    UNIT_ID_NAME,
    RowBound,
    SumBound,
    build_integer_sum,
)
from veilsum.aggregates.grouping import (
    Grid,
    Grouping,
    build_flat_index,
    build_group_key,
    convert_key_to_index,
    count_groups,
    flatten_indices,
)
from veilsum.errors import QueryError
from veilsum.plan import Int64Array, SelectedKeys, SqlTable
from veilsum.sql import builder as sql
from veilsum.sql.builder import EngineQuery, Node, Relation, SelectBuilder
from veilsum.sql.compiler import Dialect, ExpressionCompiler
from veilsum.sql.expressions import Expr

# Rounding a privacy unit's rows one by one may lose at most 1/ROW_ROUNDING_RATIO of its bound from an element.
ROW_ROUNDING_RATIO = 2**16
# Counting by sorting fetches every row. A larger table is summed in the engine, which can spill to disk.
MAX_SORTED_ROWS = 2**24

# A block's integers for one row, by name. Its elements are linear in these, so either may be summed first.
type BlockTerms = Mapping[str, Node]


class CountBlock(msgspec.Struct, frozen=True):
    """One element: `max_contribution` for each row where `value` is not null, or for every row if `value` is None."""

    tag: ClassVar[str] = "count"

    max_contribution: int
    value: Expr | None = None

    @property
    def element_count(self) -> int:
        return 1

    def build_terms(self, compiler: ExpressionCompiler) -> BlockTerms:
        """Return one row's terms."""
        check_row_contribution(self.max_contribution)
        if self.value is None:
            return {"non_null": _build_one()}
        return {"non_null": _build_non_null_indicator(_bind_expression(compiler, self.value))}

    def build_elements(self, terms: BlockTerms) -> list[Node]:
        """Return the elements, from one row's `terms` or from their sums."""
        return [sql.build_binary(exp.Mul, terms["non_null"], sql.build_integer(self.max_contribution))]


class SumBlock(msgspec.Struct, frozen=True):
    """One element: round(clip(x, low, high) × scale_factor), clamped to ±`max_contribution`, or 0 if x is null."""

    tag: ClassVar[str] = "sum"

    value: Expr
    low: float
    high: float
    scale_factor: float

    @property
    def max_contribution(self) -> int:
        return math.ceil(max(abs(self.low), abs(self.high)) * self.scale_factor)

    @property
    def element_count(self) -> int:
        return 1

    def build_terms(self, compiler: ExpressionCompiler) -> BlockTerms:
        """Return one row's terms."""
        check_row_contribution(self.max_contribution)
        quantized = build_quantized_value(
            compiler.builder,
            _bind_expression(compiler, self.value),
            bounds=(self.low, self.high),
            origin=0.0,
            scale_factor=self.scale_factor,
            integer_range=(-self.max_contribution, self.max_contribution),
        )
        return {"quantized": compiler.builder.bind_value(quantized)}

    def build_elements(self, terms: BlockTerms) -> list[Node]:
        """Return the elements, from one row's `terms` or from their sums."""
        return [terms["quantized"]]


class BernsteinBlock(msgspec.Struct, frozen=True):
    """Moments in the Bernstein basis, so that one bound pays for a count, a sum and a mean together.

    With M = `max_contribution` and v = round((clip(x, low, high) − low) × scale_factor) clamped to [0, M], the
    elements are (v, M − v) (Kulesza, Suresh and Wang 2023).

    With `has_squares`, the bound also pays for a variance. The elements are then the degree-2 basis
    (w, 2(v − w), M − 2v + w) with w = round(v² / M). None is negative, and they add up to M.

    If x is null, all those elements are 0. With `counts_nulls`, one more element is then M.
    """

    tag: ClassVar[str] = "bernstein_moments"

    value: Expr
    low: float
    high: float
    scale_factor: float
    counts_nulls: bool = False
    has_squares: bool = False

    @property
    def max_contribution(self) -> int:
        return math.ceil((self.high - self.low) * self.scale_factor)

    @property
    def element_count(self) -> int:
        return 2 + int(self.has_squares) + int(self.counts_nulls)

    def build_terms(self, compiler: ExpressionCompiler) -> BlockTerms:
        """Return one row's terms."""
        check_row_contribution(self.max_contribution)
        builder = compiler.builder
        value = _bind_expression(compiler, self.value)
        quantized = build_quantized_value(
            builder,
            value,
            bounds=(self.low, self.high),
            origin=self.low,
            scale_factor=self.scale_factor,
            integer_range=(0, self.max_contribution),
        )
        terms = {"non_null": _build_non_null_indicator(value), "quantized": builder.bind_value(quantized)}
        if self.has_squares:
            terms["square"] = builder.bind_value(self._build_square(terms["quantized"]))
        if self.counts_nulls:
            terms["row_count"] = _build_one()
        return terms

    def build_elements(self, terms: BlockTerms) -> list[Node]:
        """Return the elements, from one row's `terms` or from their sums."""
        bound = sql.build_integer(self.max_contribution)
        non_null_weight = sql.build_binary(exp.Mul, terms["non_null"], bound)
        complement = sql.build_binary(exp.Sub, non_null_weight, terms["quantized"])
        if self.has_squares:
            cross_term = sql.build_binary(exp.Sub, terms["quantized"], terms["square"])
            elements = [
                terms["square"],
                sql.build_binary(exp.Add, cross_term, cross_term),
                sql.build_binary(exp.Sub, complement, cross_term),
            ]
        else:
            elements = [terms["quantized"], complement]
        if self.counts_nulls:
            row_weight = sql.build_binary(exp.Mul, terms["row_count"], bound)
            elements.append(sql.build_binary(exp.Sub, row_weight, non_null_weight))
        return elements

    def _build_square(self, quantized: Node) -> Node:
        """Return w = round(v² / M).

        v²/M lies between the integers max(0, 2v − M) and v. The floating-point error is far below ½, so w does too.
        """
        value = sql.build_cast(quantized, "DOUBLE")
        square = sql.build_binary(exp.Mul, value, value)
        ratio = sql.build_binary(exp.Div, square, sql.build_double(max(self.max_contribution, 1)))
        plus_half = sql.build_binary(exp.Add, ratio, sql.build_double(0.5))
        return sql.build_cast(sql.build_call("FLOOR", plus_half), "BIGINT")


Block = CountBlock | SumBlock | BernsteinBlock


class GroupedSums(SqlAggregate, frozen=True):
    """The sums of `blocks` over the rows that satisfy `where`.

    The output has the shape (each grouping's group count, …, the elements of all blocks), flattened in C order.
    """

    tag: ClassVar[str] = "grouped_sums"

    blocks: tuple[Block, ...]
    groupings: tuple[Grouping | Grid, ...] = ()
    where: Expr | None = None
    contribution_bound: RowBound | SumBound | None = None  # applies to the rows that satisfy `where`

    @property
    def group_count(self) -> int:
        return count_groups(self.groupings)

    @property
    def output_size(self) -> int:
        return self.group_count * sum(block.element_count for block in self.blocks)

    @property
    def l1_sensitivity(self) -> int:
        return sum(self._block_sensitivities)

    @property
    def l2_sensitivity_squared(self) -> int:
        return sum(sensitivity**2 for sensitivity in self._block_sensitivities)

    @property
    def row_condition(self) -> Expr | None:
        return self.where

    @property
    def _block_sensitivities(self) -> list[int]:
        """The L1 sensitivity of each block, which also bounds its L2 sensitivity."""
        bound = self.contribution_bound
        if isinstance(bound, SumBound):
            return [bound.max_total for _ in self.blocks]
        max_rows = bound.max_rows if bound else 1
        return [block.max_contribution * max_rows for block in self.blocks]

    def apply_selected_keys(self, selected_keys: SelectedKeys) -> Self:
        groupings = tuple(grouping.apply_selected_keys(selected_keys) for grouping in self.groupings)
        return replace(self, groupings=groupings)

    def build_query(self, relation: Relation, dialect: Dialect) -> EngineQuery:
        if _can_count_by_sorting(self, relation):
            return _build_point_query(self, relation)
        return _build_sums_query(self, relation, dialect)

    def compute_sparse_sums(self, table: SqlTable) -> SparseSums:
        if not _can_count_by_sorting(self, table.relation):
            return super().compute_sparse_sums(table)
        columns = table.run_query(self, self.build_query)
        return _count_sorted_points(self, np.asarray(columns[GROUP_COLUMN], np.int64))


class _PartialSums(NamedTuple):
    """A query with one or more rows for each group, and the bounded elements that each row adds to its group."""

    builder: SelectBuilder
    elements: list[Node]


def _build_sums_query(aggregate: GroupedSums, relation: Relation, dialect: Dialect) -> EngineQuery:
    compiler = ExpressionCompiler(SelectBuilder(relation.source), relation.columns)
    bound = aggregate.contribution_bound
    where = compiler.compile_condition(
        relation.where, aggregate.where, contribution_bounds.build_bound_condition(bound)
    )
    # A bound that no unit exceeds changes no integer.
    if bound is None or (
        isinstance(bound, RowBound) and (relation.max_unit_rows or math.inf) <= bound.max_rows
    ):
        partial = _build_unbounded_sums(aggregate, compiler, where)
    elif isinstance(bound, RowBound):
        partial = _build_row_bounded_sums(aggregate, bound, compiler, where, dialect)
    else:
        partial = _build_sum_bounded_sums(aggregate, bound, compiler, where)
    sums = {
        get_element_column(index): build_integer_sum(element)
        for index, element in enumerate(partial.elements)
    }
    tree = sql.build_grouped_select(partial.builder, {GROUP_COLUMN: sql.build_column(GROUP_COLUMN)}, sums)
    return EngineQuery(tree, partial.builder.lookups)


def _build_unbounded_sums(
    aggregate: GroupedSums, compiler: ExpressionCompiler, where: Node | None
) -> _PartialSums:
    """Sum the terms of each block, for a table whose rows need no contribution bound."""
    all_terms: dict[str, Node] = {}
    elements = []
    for block_index, block in enumerate(aggregate.blocks):
        term_sums = {}
        for name, term in block.build_terms(compiler).items():
            column_name = f"{name}{block_index}"
            all_terms[column_name] = term
            term_sums[name] = sql.build_column(column_name)
        elements += block.build_elements(term_sums)
    return _PartialSums(_sum_by_group(compiler, aggregate.groupings, {}, all_terms, where), elements)


def _build_row_bounded_sums(
    aggregate: GroupedSums,
    bound: RowBound,
    compiler: ExpressionCompiler,
    where: Node | None,
    dialect: Dialect,
) -> _PartialSums:
    """Weight each row by min(1, max_rows / its privacy unit's row count).

    Rows are scaled one by one, which is fast. A large unit, with so many rows that their rounding errors would be
    noticeable, has its rows summed first and scaled afterwards.
    """
    builder = compiler.builder
    max_rows = bound.max_rows
    row_bounds = [block.max_contribution for block in aggregate.blocks]
    contribution_bounds.check_unit_contribution(max(row_bounds) * max_rows)

    unit_id = compiler.compile_value(bound.privacy_unit_id)
    # Null for a unit within the bound, which makes both CASE expressions below take their default.
    row_count = contribution_bounds.join_excess_totals(
        builder, unit_id, where, sql.build_integer(1), max_rows
    )
    large_unit_threshold = sql.build_integer(min(row_bounds) * max_rows // ROW_ROUNDING_RATIO)
    is_large_unit = builder.bind_value(sql.build_binary(exp.GT, row_count, large_unit_threshold))
    row_divisor = builder.bind_value(
        sql.build_case([(sql.build_not(is_large_unit), row_count)], sql.build_integer(max_rows))
    )
    large_unit_keys = {
        UNIT_ID_NAME: sql.build_case([(is_large_unit, unit_id)], exp.Null()),
        "unit_rows": sql.build_case([(is_large_unit, row_count)], exp.Null()),
    }

    row_elements = [
        element for block in aggregate.blocks for element in block.build_elements(block.build_terms(compiler))
    ]
    terms = {
        f"scaled{index}": contribution_bounds.scale_row_to_bound(element, max_rows, row_divisor, dialect)
        for index, element in enumerate(row_elements)
    }
    elements = [
        contribution_bounds.scale_to_bound(sql.build_column(name), max_rows, sql.build_column("unit_rows"))
        for name in terms
    ]
    return _PartialSums(_sum_by_group(compiler, aggregate.groupings, large_unit_keys, terms, where), elements)


def _build_sum_bounded_sums(
    aggregate: GroupedSums, bound: SumBound, compiler: ExpressionCompiler, where: Node | None
) -> _PartialSums:
    """Scale each privacy unit's group sums down to an L1 norm of `max_total`.

    Only a unit whose rows' absolute values add up to more than the bound can exceed it, so only such units are
    summed separately.
    """
    if len(aggregate.blocks) != 1 or not isinstance(aggregate.blocks[0], SumBlock):
        raise QueryError("max_total applies to one SUM alone. Bound the person's rows with max_rows instead.")
    contribution_bounds.check_unit_contribution(bound.max_total)

    unit_id = compiler.compile_value(bound.privacy_unit_id)
    (quantized,) = aggregate.blocks[0].build_elements(aggregate.blocks[0].build_terms(compiler))
    excess_total = contribution_bounds.join_excess_totals(
        compiler.builder, unit_id, where, sql.build_call("ABS", quantized), bound.max_total
    )
    excess_unit_keys = {
        UNIT_ID_NAME: sql.build_case([(sql.build_is_null(excess_total), exp.Null())], unit_id)
    }
    by_group = _sum_by_group(compiler, aggregate.groupings, excess_unit_keys, {"group_sum": quantized}, where)

    group_sum = sql.build_column("group_sum")
    magnitude = sql.build_case([(sql.build_is_null(UNIT_ID), exp.Null())], sql.build_call("ABS", group_sum))
    unit_norm = by_group.bind_value(contribution_bounds.build_unit_window(sql.build_call("SUM", magnitude)))
    return _PartialSums(by_group, [contribution_bounds.scale_to_bound(group_sum, bound.max_total, unit_norm)])


def _sum_by_group(
    compiler: ExpressionCompiler,
    groupings: Sequence[Grouping | Grid],
    extra_keys: Mapping[str, Node],
    terms: Mapping[str, Node],
    where: Node | None,
) -> SelectBuilder:
    """Return the sums of `terms` for each group and each value of `extra_keys`.

    Rows are summed by raw key first, so that each distinct key is converted and looked up only once.
    """
    builder = compiler.builder
    keys = {
        f"key{index}": builder.bind_value(build_group_key(compiler, grouping))
        for index, grouping in enumerate(groupings)
    }
    key_columns = [sql.build_column(name) for name in keys]
    keys |= {name: builder.bind_value(value) for name, value in extra_keys.items()}
    key_sums = {name: build_integer_sum(term) for name, term in terms.items()}
    by_key = SelectBuilder(sql.build_grouped_select(builder, keys, key_sums, where), builder.lookups)

    indices = [
        convert_key_to_index(compiler, by_key, grouping, key)
        for grouping, key in zip(groupings, key_columns, strict=True)
    ]
    group_keys = {GROUP_COLUMN: by_key.bind_value(flatten_indices(groupings, indices))}
    group_keys |= {name: sql.build_column(name) for name in extra_keys}
    group_sums = {name: build_integer_sum(sql.build_column(name)) for name in terms}
    return SelectBuilder(sql.build_grouped_select(by_key, group_keys, group_sums), by_key.lookups)


def _can_count_by_sorting(aggregate: GroupedSums, relation: Relation) -> bool:
    """Return whether `aggregate` is an unbounded count on a grid, over few enough local rows to fetch.

    On the fine grids of quantiles, nearly every row has its own point, so sorting is faster than hashing. It gives
    the same integers as `_build_sums_query`.
    """
    grid = aggregate.groupings[-1] if aggregate.groupings else None
    return (
        isinstance(grid, Grid)
        and aggregate.blocks == (CountBlock(aggregate.blocks[0].max_contribution, grid.value),)
        and aggregate.contribution_bound is None
        and relation.row_count is not None
        and relation.row_count <= MAX_SORTED_ROWS
    )


def _build_point_query(aggregate: GroupedSums, relation: Relation) -> EngineQuery:
    """Return a query for the flat group index of each row."""
    check_row_contribution(aggregate.blocks[0].max_contribution)
    compiler = ExpressionCompiler(SelectBuilder(relation.source), relation.columns)
    index = build_flat_index(compiler, aggregate.groupings)
    where = compiler.compile_condition(relation.where, aggregate.where)
    tree = compiler.builder.build_select([sql.build_alias(index, GROUP_COLUMN)], where)
    return EngineQuery(tree, compiler.builder.lookups)


def _count_sorted_points(aggregate: GroupedSums, row_indices: Int64Array) -> SparseSums:
    """Return the weight of each distinct value of `row_indices`, which is sorted in place."""
    row_indices.sort()
    is_boundary = np.ones(len(row_indices) + 1, bool)
    np.not_equal(row_indices[1:], row_indices[:-1], out=is_boundary[1:-1])
    indices = row_indices[is_boundary[:-1]]
    weights = np.diff(np.flatnonzero(is_boundary))
    weights *= aggregate.blocks[0].max_contribution
    point_count = aggregate.groupings[-1].group_count
    is_null_point = indices % point_count == point_count - 1
    weights[is_null_point] = 0
    return SparseSums(indices, weights[:, None])


def _bind_expression(compiler: ExpressionCompiler, expression: Expr) -> Node:
    return compiler.builder.bind_value(compiler.compile_value(expression))


def _build_one() -> Node:
    return sql.build_cast(sql.build_integer(1), "BIGINT")


def _build_non_null_indicator(value: Node) -> Node:
    return sql.build_case([(sql.build_is_null(value), sql.build_integer(0))], _build_one())
