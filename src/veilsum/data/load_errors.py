"""Error messages for data that cannot be loaded. They may quote a cell, so they are for the data owner only."""

import importlib.util
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import duckdb

from veilsum.aggregates.base import MAX_TABLE_ROWS
from veilsum.config.schema import DataSource, ReadOptions, SourceColumn
from veilsum.data.batches import RowLocation, SourceBatch
from veilsum.errors import DataError, describe_missing_extra, mark_private

MAX_TITLE_LINES = 5  # an error within this many leading lines may be caused by a title
MAX_QUOTED_LENGTH = 60  # characters of a cell in a message


@dataclass(frozen=True)
class InvalidCell:
    """A cell that cannot be converted to the type of the declared column at `column_index`."""

    column_index: int
    text: str


@contextmanager
def translate_scan_errors(batch: SourceBatch, source: DataSource) -> Iterator[None]:
    """Convert a DuckDB error from scanning `batch` to a `DataError` that names the cause."""
    try:
        yield
    except (duckdb.Error, UnicodeError) as error:
        raise DataError(_describe_scan_error(error, batch, source.read)) from None


def select_invalid_cell(column_indices: Iterable[int], texts: Iterable[str | None]) -> InvalidCell | None:
    """Return the first invalid cell, given for each of `column_indices` an invalid text or None."""
    cells = zip(column_indices, texts, strict=True)
    return next((InvalidCell(index, text) for index, text in cells if text is not None), None)


def require_extra(feature: str, module_name: str, extra: str) -> None:
    """Raise `DataError` unless `module_name`, which `feature` needs and `extra` installs, can be imported."""
    if importlib.util.find_spec(module_name) is None:
        raise DataError(describe_missing_extra(feature, extra))


def check_row_limit(row_count: int) -> None:
    if row_count > MAX_TABLE_ROWS:
        raise DataError(
            f"The table has over {MAX_TABLE_ROWS:,} rows, which could overflow its sums. Use fewer rows."
        )


def format_column_location(label: str, column: SourceColumn, location: RowLocation | None = None) -> str:
    """Return a message prefix such as "visits.csv, line 7, column 'age'"."""
    prefix = label if location is None else f"{label}, {location}"
    return f"{prefix}, column {column.source!r}"


def _describe_scan_error(error: Exception, batch: SourceBatch, options: ReadOptions) -> str:
    if row := batch.find_scan_error():
        return f"{batch.label}, {row.location}: {row.description}{format_title_hint(row.location, options)}"
    cause = mark_private(repr(str(error).splitlines()[0][:300]))
    return f"{batch.label} cannot be loaded: {cause}. Check that it is complete and undamaged."


def format_title_hint(location: RowLocation | None, options: ReadOptions) -> str:
    """Suggest `skip` for an error near the top of a file in which no header line marks the start of the rows."""
    if options.header is None or location is None or location.number > (options.skip or 0) + MAX_TITLE_LINES:
        return ""
    return f" If that {location.unit} is a title or a heading, set skip = {location.number} under [read]."
