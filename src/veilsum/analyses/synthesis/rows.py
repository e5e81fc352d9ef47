"""Draw a table from a stored model, and write it to a file. This is post-processing, so it costs nothing."""

import json
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from duckdb import Error as DuckDBError
from numpy.typing import NDArray
from sqlglot import exp

from veilsum.aggregates.grouping import Grouping
from veilsum.analyses.synthesis.columns import get_numeric_range
from veilsum.analyses.synthesis.model import draw_bins
from veilsum.analyses.synthesis.stored import StoredColumn, StoredSynthesis
from veilsum.config.columns import resolve_columns
from veilsum.config.schema import DataSource, SourceColumn
from veilsum.data import loader
from veilsum.data.duckdb import format_sql, open_connection, register_table
from veilsum.plan import Float64Array, Int64Array
from veilsum.sql import builder as sql
from veilsum.sql.expressions import Column

CHUNK_ROWS = 2**16

# Null is masked. The dtype is bool, int64, float64, datetime64[D], or object for text.
type ColumnArray = np.ma.MaskedArray[Any, Any]


def draw_table(answer: StoredSynthesis, row_count: int, sample_index: int) -> dict[str, ColumnArray]:
    """Return `row_count` rows of the output columns. The same arguments give the same rows."""
    columns, source_columns = resolve_columns(answer.declarations)
    conditionals = [conditional.to_conditional(answer.columns) for conditional in answer.conditionals]
    bin_probabilities = [
        np.bincount(stored.bins, stored.probabilities).astype(np.float64) for stored in answer.columns
    ]
    rng = np.random.default_rng([1, sample_index])  # a different stream from that of the fit
    chunks: dict[str, list[ColumnArray]] = {stored.name: [] for stored in answer.columns}
    for start in range(0, row_count, CHUNK_ROWS):
        all_bins = draw_bins(conditionals, bin_probabilities, min(CHUNK_ROWS, row_count - start), rng)
        for stored, bins in zip(answer.columns, all_bins, strict=True):
            cells = _draw_cells(stored, bins, rng)
            chunks[stored.name].append(_draw_values(stored, columns[stored.name], cells, rng))
    table = {name: np.ma.concatenate(chunks.pop(name)) for name in list(chunks)}
    derived_columns = [columns[name] for name in answer.output_names if name not in table]
    if derived_columns:
        table |= _compute_derived_columns(table, source_columns, derived_columns)
    return {name: table[name] for name in answer.output_names}


def write_parquet(table: Mapping[str, ColumnArray], path: Path, attributes: Mapping[str, object]) -> None:
    """Write `table` to `path`, with `attributes` as the metadata that pandas reads into `attrs`.

    Raises:
        OSError: The file cannot be written.
    """
    arrays = {}
    projections = []
    for index, (name, values) in enumerate(table.items()):
        is_date = values.dtype.kind == "M"
        arrays[f"value{index}"] = values.data.astype("datetime64[s]") if is_date else values.data
        arrays[f"is_null{index}"] = np.ma.getmaskarray(values)
        value = sql.build_column(f"value{index}")
        if values.dtype.kind in "MO":
            value = sql.build_cast(value, "DATE" if is_date else "TEXT")
        value = sql.build_case([(sql.build_column(f"is_null{index}"), exp.Null())], value)
        projections.append(exp.alias_(value, name, quoted=True))
    query = format_sql(sql.build_select(projections, sql.build_table("synthetic_arrays")))
    metadata = format_sql(sql.build_string(json.dumps(attributes)))
    # Without DuckDB's temporary file, the path may be one that the caller has created.
    options = (
        f"FORMAT parquet, USE_TMP_FILE false, KV_METADATA {{synthetic: 'true', PANDAS_ATTRS: {metadata}}}"
    )
    with closing(open_connection()) as connection, register_table(connection, "synthetic_arrays", arrays):
        try:
            connection.execute(f"COPY ({query}) TO $path ({options})", {"path": str(path.resolve())})
        except DuckDBError as error:
            raise OSError(str(error)) from None


def _compute_derived_columns(
    table: Mapping[str, ColumnArray], source_columns: Sequence[SourceColumn], columns: Sequence[Column]
) -> dict[str, ColumnArray]:
    """Evaluate `columns` on `table`, in the engine that evaluates them on real rows."""
    input_names = set().union(*(column.value.get_column_names() for column in columns))
    inputs = tuple(column for column in source_columns if column.name in input_names)
    source = DataSource(None, inputs, keeps_blank_rows=True)
    dataset = loader.load_dataset(source, {column.name: table[column.name].tolist() for column in inputs})
    matrix = dataset.fetch_matrix(
        [Grouping.from_column(column) if column.values else column.value for column in columns]
    )
    derived = {}
    for column, values in zip(columns, matrix.T, strict=True):
        if column.values:
            derived[column.name] = _build_categories(column, values.astype(np.int64))
        else:
            is_null = np.isnan(values)
            values = np.where(is_null, 0, values)
            is_integer = bool(((np.abs(values) < 2**53) & (values == np.rint(values))).all())
            derived[column.name] = _build_numbers(column, values, is_null, is_integer=is_integer)
    return derived


def _draw_cells(stored: StoredColumn, row_bins: Int64Array, rng: np.random.Generator) -> Int64Array:
    """Return a cell within each row's bin, by systematic sampling in a random order."""
    cell_bins = np.array(stored.bins)
    probabilities = np.array(stored.probabilities)
    row_cells = np.empty_like(row_bins)
    for bin_index in range(stored.bin_count):
        cells = np.flatnonzero(cell_bins == bin_index)
        row_indices = rng.permutation(np.flatnonzero(row_bins == bin_index))
        cumulative = np.cumsum(probabilities[cells])
        levels = (np.arange(len(row_indices)) + rng.random()) / max(len(row_indices), 1)
        row_cells[row_indices] = cells[
            np.searchsorted(cumulative[:-1], levels * cumulative[-1], side="right")
        ]
    return row_cells


def _draw_values(
    stored: StoredColumn, column: Column, cells: Int64Array, rng: np.random.Generator
) -> ColumnArray:
    """Return each cell's category, or a uniform value within its interval."""
    if column.values:
        return _build_categories(column, cells)
    is_null = cells == len(stored.bins) - 1
    cells = np.where(is_null, 0, cells)
    edges = np.array(stored.edges)
    starts = edges[cells]
    ends = edges[cells + 1]
    if stored.decimal_places is None:
        values = np.minimum(starts + rng.random(len(cells)) * (ends - starts), np.nextafter(ends, -np.inf))
        values[np.abs(values) < 1e-99] = 0  # the cell that holds only zero has a tiny width
    else:
        factor = 10.0**stored.decimal_places
        step_counts = np.rint((ends - starts) * factor)
        values = (np.rint(starts * factor) + np.floor(rng.random(len(cells)) * step_counts)) / factor
    values = np.clip(values, *get_numeric_range(column))
    return _build_numbers(column, values, is_null, is_integer=stored.decimal_places == 0)


def _build_numbers(
    column: Column, values: Float64Array, is_null: NDArray[np.bool_], *, is_integer: bool
) -> ColumnArray:
    """Return `values` as numbers, or as dates if `column` is a date."""
    if column.value.kind == "date":
        return np.ma.masked_array(values.astype(np.int64).astype("datetime64[D]"), is_null)
    return np.ma.masked_array(values.astype(np.int64) if is_integer else values, is_null)


def _build_categories(column: Column, indices: Int64Array) -> ColumnArray:
    """Return the declared values at `indices`. The index after the last value is null."""
    dtypes: dict[str, Any] = {"text": object, "date": "datetime64[D]", "bool": bool, "number": np.float64}
    dtype = dtypes[column.value.kind]
    if dtype is np.float64 and all(isinstance(value, int) and abs(value) < 2**63 for value in column.values):
        dtype = np.int64
    is_null = indices == len(column.values)
    return np.ma.masked_array(np.array(column.values, dtype)[np.where(is_null, 0, indices)], is_null)
