"""Choose the columns that synthesis models, and those that it recomputes from them. This uses public facts only."""

import datetime
from collections.abc import Mapping
from typing import NamedTuple

from msgspec.structs import replace

from veilsum.config.columns import (
    MAX_MAGNITUDE,
    MIN_RANGE,
    list_column_nodes,
    select_required_declarations,
    sort_by_dependency,
)
from veilsum.config.schema import ColumnDeclaration, StudyConfig
from veilsum.errors import QueryError
from veilsum.sql.dates import EPOCH
from veilsum.sql.expressions import Column, find_column, normalize_name

MAX_COLUMNS = 300
MAX_CATEGORIES = 10_000


class ColumnSelection(NamedTuple):
    """The columns of a synthetic table.

    Attributes:
        output_names: The columns of the output, in order.
        modeled: The columns that are measured and drawn. They may include sources that are not in the output.
        declarations: The declarations of the synthetic table, in which only the recomputed columns have `sql`.
        target_indices: The indices in `modeled` of the target, or of the columns from which it is recomputed.
        omitted_names: The study's columns that were not named, and cannot be synthesized.
    """

    output_names: tuple[str, ...]
    modeled: tuple[Column, ...]
    declarations: dict[str, ColumnDeclaration]
    target_indices: tuple[int, ...]
    omitted_names: tuple[str, ...]


def select_columns(config: StudyConfig, names: tuple[str, ...] | None, target: str | None) -> ColumnSelection:
    """Return the selection that outputs `names` and `target`. If `names` is None, it outputs every possible column."""
    sources_by_name = _find_sources(config)
    named = [find_column(config.columns, name).name for name in (*(names or ()), *filter(None, [target]))]
    for name in named:
        if not sources_by_name[name]:
            raise QueryError(
                f"The column {name!r} cannot be synthesized. It needs min and max, or at most "
                f"{MAX_CATEGORIES:,} values, and must not be the privacy unit's id."
            )
    default_names = [name for name in config.columns if name not in config.built_in_columns or name in named]
    available_names = [name for name in default_names if sources_by_name[name]]
    output_names = tuple(available_names if names is None else dict.fromkeys(named))
    modeled_names = {source for name in output_names for source in sources_by_name[name]}
    if not 0 < len(modeled_names) <= MAX_COLUMNS:
        raise QueryError(
            f"Synthesis needs from 1 to {MAX_COLUMNS} columns with min and max or with values, but has "
            f"{len(modeled_names):,}. List them in columns."
        )
    modeled = tuple(column for name, column in config.columns.items() if name in modeled_names)

    declarations = {
        name: _declare_modeled_column(config.columns[name])
        if name in modeled_names
        else replace(declaration, type=config.columns[name].value.kind)
        for name, declaration in config.declarations.items()
        if sources_by_name[name] and sources_by_name[name] <= modeled_names
    }
    target_sources = sources_by_name[named[-1]] if target else set()
    return ColumnSelection(
        output_names=output_names,
        modeled=modeled,
        declarations=select_required_declarations(declarations, output_names),
        target_indices=tuple(index for index, column in enumerate(modeled) if column.name in target_sources),
        omitted_names=tuple(name for name in config.columns if names is None and not sources_by_name[name]),
    )


def get_numeric_range(column: Column) -> tuple[float, float]:
    """Return the bounds of a number, or those of a date as days since `EPOCH`."""
    if column.dates:
        first, last = (float((date - EPOCH).days) for date in column.dates)
        return first, last
    assert column.bounds is not None
    return column.bounds


def to_date(day_number: float) -> datetime.date:
    """Return the date that is `day_number` days after `EPOCH`."""
    return EPOCH + datetime.timedelta(day_number)


def _find_sources(config: StudyConfig) -> Mapping[str, set[str]]:
    """Return the modeled columns from which each column is computed. The set is empty if it cannot be synthesized.

    A derived column is modeled itself only if one of its inputs cannot be synthesized.
    """
    unit_key = normalize_name(config.privacy_unit.column) if config.privacy_unit else None
    sources_by_name: dict[str, set[str]] = {}
    for name in sort_by_dependency(config.declarations):
        column = config.columns[name]
        expression_sql = config.declarations[name].sql
        input_names = [node.name for node in list_column_nodes(expression_sql)] if expression_sql else []
        inputs = [sources_by_name[find_column(config.columns, input_name).name] for input_name in input_names]
        if inputs and all(inputs) and (column.values or column.value.kind != "text"):
            sources_by_name[name] = set().union(*inputs)
        elif normalize_name(name) != unit_key and _has_domain(column):
            sources_by_name[name] = {name}
        else:
            sources_by_name[name] = set()
    return sources_by_name


def _has_domain(column: Column) -> bool:
    if column.values:
        return len(column.values) <= MAX_CATEGORIES
    if column.bounds and column.value.kind == "number":
        low, high = column.bounds
        return high - low >= MIN_RANGE and max(-low, high) <= MAX_MAGNITUDE
    return bool(column.dates)


def _declare_modeled_column(column: Column) -> ColumnDeclaration:
    """Return the declaration of `column` in a table that stores it under its name, with no special notation."""
    low, high = (None, None) if column.values else column.dates or get_numeric_range(column)
    return ColumnDeclaration(
        min=low,
        max=high,
        values=column.values or None,
        bins=column.bins or None,
        type=column.value.kind,
        case_sensitive=column.value.case_sensitive,
        label=column.label,
    )
