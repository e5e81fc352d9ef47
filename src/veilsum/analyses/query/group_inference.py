"""Finds public groups for a GROUP BY expression, from its function, the query's conditions and the public tables."""

import datetime
import functools
from collections.abc import Sequence

from msgspec.structs import replace

from veilsum.analyses.query import catalog
from veilsum.analyses.query.joins import list_equalities
from veilsum.analyses.query.views import Translation, View
from veilsum.sql import expressions, relations
from veilsum.sql.builder import normalize_scalar
from veilsum.sql.expressions import Column, Expr, Scalar
from veilsum.sql.relations import Extend, GroupBy, InnerJoin, Join, RelationNode
lazy from veilsum.data import public_tables

MAX_FOLLOWED_ROWS = 100_000  # of a public table whose conditions restrict the groups of another

_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<=", "=": "="}


def infer_groups(translation: Translation, view: View, column: Column) -> Column:
    """Return `column` with the values that it can take in the rows of `view`, if they are public."""
    if column.bins:
        return column
    conditions = relations.split_conjuncts([*view.filters, *view.conditions])
    if restricted := _find_public_values(translation, view, column, conditions):
        return restricted
    if column.values:
        return column
    if column.dates:
        return replace(column, values=expressions.list_period_starts("day", *column.dates))
    for condition in conditions:
        if condition.op == "in" and condition.args[0] == column.value:
            return replace(
                column, values=expressions.merge_categories(condition.options, column.value.case_sensitive)
            )
    for key, value in list_equalities(conditions):
        if key == column.value and value.op == "literal" and value.value is not None:
            return replace(column, values=(value.value,))
    return _restrict_periods(replace(column, values=column.levels), conditions)


def _restrict_periods(column: Column, conditions: Sequence[Expr]) -> Column:
    """Return `column` with the years or periods that `conditions` allow, if it is those of a date."""
    value = column.value
    is_year = value.op == "extract" and value.value == "year"
    if not is_year and value.op != "truncate":
        return column
    first, last = _find_date_range(value.args[0], conditions)
    if first is None or last is None or first > last:
        if not is_year:
            return column
        years = range(first.year if first else 0, last.year + 1 if last else 10_000)
        return replace(column, values=tuple(year for year in column.values if year in years) or column.values)
    if is_year:
        return replace(column, values=tuple(range(first.year, last.year + 1)), nullable=False)
    return replace(column, values=expressions.list_period_starts(str(value.value), first, last))


def _find_date_range(
    date: Expr, conditions: Sequence[Expr]
) -> tuple[datetime.date | None, datetime.date | None]:
    """Return the first and last day that `conditions` allow for `date`, with None for no limit."""
    firsts, lasts = [], []
    for condition in conditions:
        if condition.op not in _MIRRORED or date not in condition.args:
            continue
        op, limit = (
            (condition.op, condition.args[1])
            if condition.args[0] == date
            else (_MIRRORED[condition.op], condition.args[0])
        )
        if limit.op == "literal" and isinstance(limit.value, datetime.date):
            day = limit.value.toordinal()
            if op in (">", ">=", "="):
                firsts.append(min(day + (op == ">"), datetime.date.max.toordinal()))
            if op in ("<", "<=", "="):
                lasts.append(max(day - (op == "<"), 1))
    return (
        datetime.date.fromordinal(max(firsts)) if firsts else None,
        datetime.date.fromordinal(min(lasts)) if lasts else None,
    )


def _find_public_values(
    translation: Translation, view: View, column: Column, conditions: Sequence[Expr]
) -> Column | None:
    """Return `column` with its values in the public rows that satisfy `conditions`, if it reads one public table."""
    node = view.relation
    while isinstance(node, Extend) or (isinstance(node, Join) and node.kind != "full"):
        node = node.input if isinstance(node, Extend) else node.left
    pending = (
        [child for child in node.inputs if not relations.is_private(child)]
        if isinstance(node, InnerJoin)
        else []
    )
    joined = [child for child in pending if _reads_only([child], column.value)][:1]
    if not joined:
        return None

    def is_connected(child: RelationNode) -> bool:
        sizes = [
            catalog.get_public_table(translation.config, scan).row_count or 0
            for scan in relations.list_scans(child)
        ]
        return (
            child not in joined
            and max(sizes) <= MAX_FOLLOWED_ROWS
            and any(
                _reads_only([child], key) and _reads_only(joined, value)
                for key, value in list_equalities(conditions)
            )
        )

    while child := next(filter(is_connected, pending), None):
        joined.append(child)
    rows = relations.build_filter(
        InnerJoin(tuple(joined)), [term for term in conditions if _reads_only(joined, term)]
    )
    key = translation.create_column(column.value.kind, column.value.case_sensitive)
    distinct = GroupBy(rows, ((str(key.value), column.value),), ())
    (found,) = public_tables.PublicQuery(
        distinct, [key], functools.partial(catalog.get_public_table, translation.config)
    ).run()
    keys = set(found) - {None}
    if not 0 < len(keys) <= public_tables.MAX_CATEGORIES:
        return None
    values: tuple[Scalar, ...] = tuple(
        value for value in column.values if normalize_scalar(value, key.case_sensitive) in keys
    )
    if not column.values:
        values = expressions.merge_levels(keys) if key.kind == "number" else tuple(sorted(keys))
    return (
        replace(column, values=values, nullable=None in found or len(values) < len(keys)) if values else None
    )


def _reads_only(nodes: Sequence[RelationNode], value: Expr) -> bool:
    """Return whether `value` reads a column of `nodes`, and no other."""
    names = value.get_column_names()
    return bool(names) and all(any(relations.has_column(node, name) for node in nodes) for name in names)
