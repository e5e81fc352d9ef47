"""Ties the rows of a study's other private tables to privacy units, by following their foreign keys.

Claim: after loading, each row of each table has exactly one unit: that of the row it refers to. Loading stops if a
key repeats, if a row refers to no row, or if two of a row's keys lead to different units.
Assumption: in a database, whose rows may change after loading, the keys stay unique.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace

from sqlglot import exp

from veilsum.aggregates.contribution_bounds import build_has_id_condition
from veilsum.config.schema import UNIT_ID_COLUMN, DataSource, ForeignKey, RelatedSource
from veilsum.data.dataset import QueryEngine
from veilsum.data.unit_ids import UNIT_ID
from veilsum.errors import DataError, mark_private
from veilsum.sql import builder as sql
from veilsum.sql.builder import (
    LOOKUP_KEY,
    LOOKUP_VALUE,
    EngineQuery,
    Node,
    Relation,
    RelationColumn,
    SelectBuilder,
)
from veilsum.sql.compiler import ExpressionCompiler
from veilsum.sql.expressions import Expr

_UNIT_NAME = "linked_unit"
_FAULT_NAME = (
    "key_fault"  # 0, or the number from 1 of a foreign key that has no match, negated if it disagrees
)
_MATCH_NAME = "is_matched"
_COUNT_NAME = "row_count"


def link_tables(
    engine: QueryEngine,
    source: DataSource,
    relations: Mapping[str, Relation],
    store_rows: Callable[[exp.Select], Node] = lambda rows: rows,
) -> dict[str, Relation]:
    """Return the tables of `source.related`, each with its unit ids as the column `UNIT_ID_COLUMN`.

    Args:
        engine: The engine that holds every table.
        source: The main table's source.
        relations: Every private table as loaded, by name. The main table's `where` also selects the others' rows.
        store_rows: Stores the result of a query, if the engine can, and returns the source that scans it.
    """
    linked = {source.name: relations[source.name]}
    validated_keys = set()
    for related in source.related:
        for key in related.foreign_keys:
            if (key.table, key.parent_column) not in validated_keys:
                validated_keys.add((key.table, key.parent_column))
                _validate_unique_key(
                    engine, linked[key.table], key, _build_key(related, key, key.parent_column)
                )
        relation = relations[related.name]
        rows = store_rows(_join_parents(relation, related, linked))
        _validate_references(engine, Relation(rows, relation.columns), related)
        columns = {**relation.columns, UNIT_ID_COLUMN: RelationColumn(_UNIT_NAME)}
        key_names = tuple(key.column for key in related.foreign_keys)
        linked[related.name] = Relation(
            rows, columns, build_has_id_condition(UNIT_ID), foreign_keys=key_names
        )
    return {related.name: linked[related.name] for related in source.related}


def measure_unit_rows(engine: QueryEngine, name: str, relation: Relation) -> Relation:
    """Return the linked table `name` with its `max_unit_rows`. Its rows must never change."""

    def build_query() -> EngineQuery:
        counts = {_COUNT_NAME: sql.build_call("COUNT", exp.Star())}
        by_unit = sql.build_grouped_select(
            SelectBuilder(relation.source), {_UNIT_NAME: sql.build_column(_UNIT_NAME)}, counts
        )
        largest = {_COUNT_NAME: sql.build_call("MAX", sql.build_column(_COUNT_NAME))}
        return EngineQuery(sql.build_grouped_select(SelectBuilder(by_unit), {}, largest), {})

    return replace(
        relation,
        max_unit_rows=max(
            engine.run_query(("unit rows", name), build_query)[_COUNT_NAME].tolist(), default=None
        ),
    )


def _build_key(related: RelatedSource, key: ForeignKey, name: str) -> Expr:
    """Return the column `name`, which is at either end of `key` and so has its type."""
    value_type = next(column.kind for column in related.source.columns if column.name == key.column)
    return Expr("column", value_type, value=name)


def _join_parents(relation: Relation, related: RelatedSource, linked: Mapping[str, Relation]) -> exp.Select:
    """Return the stored columns of `relation` and each row's unit, which is null if a filter excludes the unit."""
    builder = SelectBuilder(relation.source)
    compiler = ExpressionCompiler(builder, relation.columns)
    units = []
    faults = []
    for number, key in enumerate(related.foreign_keys, 1):
        parents = _select_units(linked[key.table], _build_key(related, key, key.parent_column))
        value = compiler.compile_value(_build_key(related, key, key.column))
        unit, is_matched = builder.join_on_key(value, parents, (LOOKUP_VALUE, _MATCH_NAME))
        units.append(unit)
        is_missing = sql.build_is_null(is_matched)
        if number > 1:  # only the first key is required
            is_missing = sql.build_binary(exp.And, is_missing, sql.build_is_not_null(value))
            disagrees = sql.build_binary(
                exp.And, is_matched, sql.build_binary(exp.NullSafeNEQ, unit, units[0])
            )
            faults.append((disagrees, sql.build_integer(-number)))
        faults.append((is_missing, sql.build_integer(number)))
    fault = builder.bind_value(sql.build_case(faults, sql.build_integer(0)))
    unit_id = sql.build_case([(sql.build_binary(exp.EQ, fault, sql.build_integer(0)), units[0])], exp.Null())
    stored = [sql.build_column(column.identifier) for column in relation.columns.values()]
    return builder.build_select(
        [*stored, sql.build_alias(unit_id, _UNIT_NAME), sql.build_alias(fault, _FAULT_NAME)]
    )


def _select_units(parent: Relation, key: Expr) -> exp.Select:
    """Return each row's `key` and unit. A row that `parent.where` excludes has a null unit."""
    compiler = ExpressionCompiler(SelectBuilder(parent.source), parent.columns)
    unit_id = compiler.compile_value(UNIT_ID)
    if (where := compiler.compile_condition(parent.where)) is not None:
        unit_id = sql.build_case([(where, unit_id)], exp.Null())
    columns = {LOOKUP_KEY: compiler.compile_value(key), LOOKUP_VALUE: unit_id, _MATCH_NAME: exp.true()}
    if compiler.builder.lookups:
        raise DataError(
            "With several tables, a site's where may list at most 32 values. Use a column that names the site."
        )
    return compiler.builder.build_select([sql.build_alias(value, name) for name, value in columns.items()])


def _validate_unique_key(engine: QueryEngine, parent: Relation, key: ForeignKey, column: Expr) -> None:
    def build_query() -> EngineQuery:
        compiler = ExpressionCompiler(SelectBuilder(parent.source), parent.columns)
        value = compiler.builder.bind_value(compiler.compile_value(column))
        counts = {_COUNT_NAME: sql.build_call("COUNT", exp.Star())}
        by_key = sql.build_grouped_select(
            compiler.builder, {LOOKUP_KEY: value}, counts, sql.build_is_not_null(value)
        )
        is_repeated = sql.build_binary(exp.GT, sql.build_column(_COUNT_NAME), sql.build_integer(1))
        return EngineQuery(sql.build_select([sql.build_column(LOOKUP_KEY)], by_key, is_repeated).limit(1), {})

    if repeated := engine.run_query(("unique", key), build_query)[LOOKUP_KEY].tolist():
        advice = {
            "text": " If keys differ only in letter case, declare both columns with case_sensitive = true.",
            "number": ' If keys have over 15 digits, declare both columns with type = "text".',
        }
        raise DataError(
            f"Table {key.table!r}, column {key.parent_column!r}: the key {_format_key(repeated[0])} is in several "
            f"rows, but a foreign key must refer to one.{advice.get(column.kind, '')}"
        )


def _validate_references(engine: QueryEngine, relation: Relation, related: RelatedSource) -> None:
    def build_query() -> EngineQuery:
        compiler = ExpressionCompiler(SelectBuilder(relation.source), relation.columns)
        fault = sql.build_column(_FAULT_NAME)
        aggregates = {_COUNT_NAME: sql.build_call("COUNT", exp.Star())}
        for number, key in enumerate(related.foreign_keys, 1):
            text = sql.build_cast(compiler.compile_value(_build_key(related, key, key.column)), "TEXT")
            aggregates[f"example{number}"] = sql.build_call(
                "COALESCE", sql.build_call("MIN", text), sql.build_string("")
            )
        has_fault = sql.build_binary(exp.NEQ, fault, sql.build_integer(0))
        return EngineQuery(
            sql.build_grouped_select(compiler.builder, {_FAULT_NAME: fault}, aggregates, has_fault), {}
        )

    columns = engine.run_query(("references", related.name), build_query)
    if not len(columns[_FAULT_NAME]):
        return
    fault = int(columns[_FAULT_NAME][0])
    key = related.foreign_keys[abs(fault) - 1]
    location = f"Table {related.name!r}, column {key.column!r}: {mark_private(f'{columns[_COUNT_NAME][0]:,}')} row(s)"
    if fault < 0:
        raise DataError(
            f"{location} lead to another person than {related.foreign_keys[0].column!r} does. A row can belong to "
            "only one person: keep that person's key in foreign_key."
        )
    example = columns[f"example{fault}"][0]
    cause = (
        f"match no {key.parent_column!r} in {key.table!r}, such as {_format_key(example)}"
        if example
        else "have no key"
    )
    raise DataError(
        f"{location} {cause}, so they belong to nobody. Load both tables from the same export, and declare any other "
        "spelling of a key with recode or type."
    )


def _format_key(key: object) -> str:
    return mark_private(repr(str(key).removesuffix(".0")[:60]))
