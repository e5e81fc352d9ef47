"""Exact counts of a loaded table's rows, for its owner. They are not private, and work on every engine."""

from collections.abc import Iterable, Sequence

from sqlglot import exp

from veilsum.aggregates.contribution_bounds import RowBound, build_integer_sum
from veilsum.aggregates.grouped import CountBlock, GroupedSums
from veilsum.data.dataset import Table
from veilsum.sql import builder as sql
from veilsum.sql.builder import EngineQuery, Relation, SelectBuilder
from veilsum.sql.compiler import Dialect, ExpressionCompiler
from veilsum.sql.expressions import Column, Expr, Operator, Scalar, build_literal


def build_condition(op: Operator, *operands: Expr | Scalar) -> Expr:
    """Return the Boolean expression `op(*operands)`, in which Python values become literals."""
    args = tuple(operand if isinstance(operand, Expr) else build_literal(operand) for operand in operands)
    return Expr(op, "bool", args)


def build_is_present(value: Expr) -> Expr:
    return build_condition("not", build_condition("is_null", value))


def get_unfiltered_value(column: Column) -> Expr:
    """Return the value of `column` before undeclared categories become null."""
    return column.value.args[0] if column.value.op == "declared" else column.value


def build_is_undeclared(column: Column) -> Expr:
    is_present = build_is_present(get_unfiltered_value(column))
    return build_condition("and", build_condition("is_null", column.value), is_present)


def select_categorical_columns(columns: Iterable[Column]) -> list[Column]:
    """Return the `columns` that declare `values`."""
    return [column for column in columns if column.value.op == "declared"]


def count_rows(table: Table, row_bound: RowBound | None = None) -> int:
    """Return the number of rows, after `row_bound` if it is given."""
    return int(table.compute_sums(GroupedSums((CountBlock(1),), contribution_bound=row_bound))[0])


def count_matching_rows(table: Table, conditions: Sequence[Expr]) -> list[int]:
    """Return the number of rows that meet each of `conditions`, in one scan."""
    if not conditions:
        return []
    null = Expr("literal", "number")
    blocks = tuple(
        CountBlock(1, Expr("case", "number", (condition, build_literal(1.0), null)))
        for condition in conditions
    )
    return [int(count) for count in table.compute_sums(GroupedSums(blocks))]


def count_undeclared_rows(table: Table, columns: Iterable[Column]) -> dict[str, int]:
    """Return the number of rows with an undeclared value, by the name of each of `columns` that has any."""
    categorical_columns = select_categorical_columns(columns)
    counts = count_matching_rows(table, [build_is_undeclared(column) for column in categorical_columns])
    return {column.name: count for column, count in zip(categorical_columns, counts, strict=True) if count}


def has_matching_row(table: Table, conditions: Sequence[Expr]) -> bool:
    """Return whether one row meets all `conditions`. The scan stops at the first such row."""

    def build_query(relation: Relation, _dialect: Dialect) -> EngineQuery:
        builder = SelectBuilder(relation.source)
        where = ExpressionCompiler(builder, relation.columns).compile_condition(relation.where, *conditions)
        tree = builder.build_select([sql.build_alias(sql.build_integer(1), "is_match")], where)
        return EngineQuery(tree.limit(1, copy=False), builder.lookups)

    return len(table.run_query(("matching row", conditions), build_query)["is_match"]) > 0


def count_repeated_rows(table: Table, value: Expr) -> int:
    """Return the number of rows whose non-null `value` also occurs in an earlier row."""

    def build_query(relation: Relation, _dialect: Dialect) -> EngineQuery:
        rows = SelectBuilder(relation.source)
        compiler = ExpressionCompiler(rows, relation.columns)
        where = compiler.compile_condition(relation.where, build_is_present(value))
        count = sql.build_binary(exp.Sub, sql.build_call("COUNT", exp.Star()), sql.build_integer(1))
        keys = {"group_key": compiler.compile_value(value)}
        groups = SelectBuilder(sql.build_grouped_select(rows, keys, {"repeat_count": count}, where))
        total = {"total": build_integer_sum(sql.build_column("repeat_count"))}
        return EngineQuery(sql.build_grouped_select(groups, {}, total), rows.lookups)

    return int(sum(table.run_query(("repeated rows", value), build_query)["total"]))


def count_max_filter_matches(table: Table, filters: Sequence[Expr], unit_id: Expr | None) -> int:
    """Return the highest number of `filters` that select one row or, with a `unit_id`, any row of one privacy unit."""

    def build_query(relation: Relation, _dialect: Dialect) -> EngineQuery:
        rows = SelectBuilder(relation.source)
        compiler = ExpressionCompiler(rows, relation.columns)
        indicators = [
            sql.build_case([(compiler.compile_value(condition), sql.build_integer(1))], sql.build_integer(0))
            for condition in filters
        ]
        where = compiler.compile_condition(relation.where)
        keys = {}
        if unit_id is not None:
            keys["unit_id"] = compiler.compile_value(unit_id)
            indicators = [sql.build_call("MAX", indicator) for indicator in indicators]
        match_count = sql.combine_terms(exp.Add, indicators)
        units = SelectBuilder(
            sql.build_grouped_select(rows, keys, {"match_count": match_count}, where)
            if keys
            else rows.build_select([sql.build_alias(match_count, "match_count")], where)
        )
        maximum = {"maximum": sql.build_call("MAX", sql.build_column("match_count"))}
        return EngineQuery(sql.build_grouped_select(units, {}, maximum), rows.lookups)

    return int(max(table.run_query(("filter matches", filters, unit_id), build_query)["maximum"], default=0))
