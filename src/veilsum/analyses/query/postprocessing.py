"""Computes a query's result from its noisy tables, in DuckDB. It sees only noisy values, so it has no privacy cost."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from veilsum.analyses.query import catalog
from veilsum.analyses.query.intervals import Interval
from veilsum.analyses.query.parser import (
    ESTIMATE_COLUMNS,
    IS_EMPTY_COLUMN,
    KEY_COLUMN,
    POSITION_COLUMN,
    RANK_COLUMN,
    Measurement,
)
from veilsum.analyses.query.views import Translation, View
from veilsum.errors import QueryError
from veilsum.results.table import INTERVAL_SUFFIXES
from veilsum.sql.builder import Relation, normalize_scalar
from veilsum.sql.expressions import Column, Expr, ValueType, normalize_name
from veilsum.sql.relations import RelationNode, Scan, Window, walk_nodes
lazy from veilsum.data import public_tables


class NoisyTable(NamedTuple):
    """The result of a measurement. `columns` has the names in `parser`, with None for null."""

    columns: dict[str, list[Any]]
    notes: list[str]


class _Output(NamedTuple):
    name: str
    column: Column
    interval: Interval | None


class PostProcessing:
    """The part of a query that is applied to its noisy tables. It raises any error now, before the charge.

    Attributes:
        constants: The scalar subqueries that measurements read.
        warnings: Notes for the result.
    """

    def __init__(self, translation: Translation, view: View) -> None:
        self.constants = translation.constants
        self.warnings = translation.warnings
        self._config = translation.config
        self._measurements = {measurement.table: measurement for measurement in translation.measurements}
        self._outputs = _list_outputs(translation, view)
        self._rows = view.rows
        self._expressions = [
            value for output in self._outputs for value in (output.column.value, *(output.interval or ())[:3])
        ]
        self._constant_queries = [
            self._compile_query(constant.rows, [constant.value]) for constant in self.constants
        ]
        self._query = None
        if not _is_whole_table(translation, view):
            numbered, position = translation.number_rows(view)
            self._query = self._compile_query(numbered.rows, [position, *self._expressions])

    @property
    def has_only_measured_columns(self) -> bool:
        """Whether each estimate is an aggregate call, under that call's name."""
        names = {call.name for measurement in self._measurements.values() for call in measurement.calls}
        return all(
            output.name in names and output.column.value.op == "column"
            for output in self._outputs
            if output.interval
        )

    @property
    def estimate_names(self) -> list[str]:
        """The names of the result's columns that have intervals."""
        return [output.name for output in self._outputs if output.interval]

    @property
    def omits_groups(self) -> bool:
        """Whether the result may lack rows of a noisy table, as after HAVING or LIMIT."""
        return not all(isinstance(node, Scan | Window) for node in walk_nodes(self._rows))

    def find_key_names(self, group_count: int) -> dict[int, str]:
        """Return, by index, the name of the column that shows each GROUP BY key of a sole measurement as it is."""
        names = {}
        for output in self._outputs:
            value = output.column.value
            value = value.args[0] if value.op == "declared" else value
            for index in range(group_count):
                if value.op == "column" and str(value.value).endswith(f"{KEY_COLUMN}{index}"):
                    names[index] = output.name
        return names

    def evaluate_constant(self, index: int, tables: Mapping[str, NoisyTable]) -> float | None:
        """Return the value of the constant at `index`, given the `tables` of the earlier measurements."""
        (values,) = self._constant_queries[index].run(self._normalize_keys(tables))
        return values[0] if values else None

    def compute_columns(
        self, tables: Mapping[str, NoisyTable]
    ) -> tuple[dict[str, list[Any]], dict[str, list[int]]]:
        """Return the columns of the result, and for each estimate the rows in which noise dominates it."""
        if self._query is None:
            assert isinstance(self._rows, Scan)
            stored = tables[self._rows.table].columns
            results = [
                stored[name.removeprefix(self._rows.prefix)]
                for value in self._expressions
                for name in value.get_column_names()
            ]
        else:
            positions, *unordered = self._query.run(self._normalize_keys(tables))
            order = np.argsort(positions).tolist()
            results = [[values[index] for index in order] for values in unordered]
        remaining = iter(results)
        columns = {}
        mostly_noise = {}
        for output in self._outputs:
            if output.interval is None:
                values = next(remaining)
                columns[output.name] = (
                    values if self._query is None else _restore_labels(output.column, values)
                )
                continue
            estimates = [next(remaining) for _ in INTERVAL_SUFFIXES]
            if self._query is not None:
                estimates = _convert_numbers(estimates)
            columns |= {
                output.name + suffix: values
                for suffix, values in zip(INTERVAL_SUFFIXES, estimates, strict=True)
            }
            mostly_noise[output.name] = [
                index for index, is_marked in enumerate(next(remaining)) if is_marked
            ]
        return columns, mostly_noise

    def _compile_query(self, rows: RelationNode, expressions: Sequence[Expr]) -> public_tables.PublicQuery:
        def get_table(scan: Scan) -> Relation | public_tables.ColumnTypes:
            if scan.table in self._measurements:
                return _list_column_types(self._measurements[scan.table])
            return catalog.get_public_table(self._config, scan)

        query = public_tables.PublicQuery(rows, expressions, get_table)
        query.validate()
        return query

    def _normalize_keys(self, tables: Mapping[str, NoisyTable]) -> dict[str, dict[str, list[Any]]]:
        """Return the columns of `tables`, with each label as the value by which it is compared."""
        normalized = {name: dict(table.columns) for name, table in tables.items()}
        for name, columns in normalized.items():
            for index, group in enumerate(self._measurements[name].groups):
                labels = columns[f"{KEY_COLUMN}{index}"]
                keys = {
                    label: normalize_scalar(label, group.value.case_sensitive)
                    for label in set(labels) - {None}
                }
                columns[f"{KEY_COLUMN}{index}"] = list(map(keys.get, labels))
        return normalized


def _list_outputs(translation: Translation, view: View) -> list[_Output]:
    outputs = [
        _Output(field.name, field.column, translation.derive_interval(field.column.value))
        for field in view.visible_fields
    ]
    names = [
        output.name + suffix
        for output in outputs
        for suffix in INTERVAL_SUFFIXES[: 3 if output.interval else 1]
    ]
    for name, count in Counter(map(normalize_name, names)).items():
        if count > 1:
            raise QueryError(f"Two columns of the result would be named {name!r}. Rename one with AS.")
    return outputs


def _is_whole_table(translation: Translation, view: View) -> bool:
    """Return whether `view` only selects columns of one noisy table, and so needs no query."""

    def is_stored(column: Column) -> bool:
        value = column.value.args[0] if column.value.op == "declared" else column.value
        return value.op == "column" and column.values == translation.key_labels.get(value, column.values)

    return (
        isinstance(view.rows, Scan)
        and len(view.order) == 1
        and all(is_stored(field.column) for field in view.visible_fields)
    )


def _list_column_types(measurement: Measurement) -> dict[str, ValueType]:
    types: dict[str, ValueType] = {POSITION_COLUMN: "number", IS_EMPTY_COLUMN: "number"}
    for index, group in enumerate(measurement.groups):
        types |= {
            f"{KEY_COLUMN}{index}": "text" if group.bins else group.value.kind,
            f"{RANK_COLUMN}{index}": "number",
        }
    return types | {
        f"{name}{index}": "number" for index in range(len(measurement.calls)) for name in ESTIMATE_COLUMNS
    }


def _restore_labels(column: Column, values: list[Any]) -> list[Any]:
    """Return the normalized `values` of `column` as they were declared."""
    if column.value.kind == "number":
        (values,) = _convert_numbers([values])
    labels = {normalize_scalar(label, column.value.case_sensitive): label for label in column.values}
    return [labels.get(value, value) for value in values]


def _convert_numbers(columns: list[list[Any]]) -> list[list[Any]]:
    """Return `columns` with None for an infinity, and as integers if all their numbers are."""
    finite = [
        [value if value is not None and math.isfinite(value) else None for value in values]
        for values in columns
    ]
    if all(
        value is None or (value.is_integer() and abs(value) < 2**53) for values in finite for value in values
    ):
        return [[value if value is None else int(value) for value in values] for values in finite]
    return finite
