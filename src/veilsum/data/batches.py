"""The interface between readers and the loader: a batch of unconverted rows that DuckDB can scan."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Literal

from veilsum.data.duckdb import ColumnArrays, Connection, register_table
from veilsum.sql.builder import Node

ARRAYS_TABLE = "batch_arrays"  # the table name under which a batch's arrays are registered

type RowUnit = Literal["line", "row"]


@dataclass(frozen=True)
class RowLocation:
    """The number of a line in a text file, or of a row in a sheet or data frame, counting from 1."""

    unit: RowUnit
    number: int

    def __str__(self) -> str:
        return f"{self.unit} {self.number}"


@dataclass(frozen=True)
class MalformedRow:
    """A row that a scan cannot parse. `description` gives the cause and the fix."""

    location: RowLocation
    description: str


@dataclass(frozen=True)
class SourceBatch:
    """Rows of one file or data frame, with their cells not yet converted.

    Attributes:
        label: The name of the file or data frame, for messages.
        source: A query with the column `get_raw_column_name(i)` for the i-th declared column.
        types: The DuckDB storage type of each of those columns.
        arrays: The in-memory columns that `source` reads, if any.
        find_row: Given a column index and a cell's text, returns the first row that contains it, if known.
        find_scan_error: Returns the malformed row that made a scan fail, if there is one.
        has_ambiguous_decimal_mark: Whether a point in a number may be a thousands separator.
        is_small: Whether the batch is known to have few rows.
    """

    label: str
    source: Node
    types: Sequence[str]
    arrays: ColumnArrays = field(default_factory=dict)
    find_row: Callable[[int, str], RowLocation | None] = lambda _column_index, _text: None
    find_scan_error: Callable[[], MalformedRow | None] = lambda: None
    has_ambiguous_decimal_mark: bool = False
    is_small: bool = False

    def register_arrays(self, connection: Connection) -> AbstractContextManager[None]:
        """Return a context within which `connection` can scan `source`."""
        return register_table(connection, ARRAYS_TABLE, self.arrays) if self.arrays else nullcontext()

    def locate_cell(self, column_index: int, text: str) -> str | None:
        """Return the result of `find_row` as text for a message, such as "line 7"."""
        location = self.find_row(column_index, text)
        return None if location is None else str(location)


def get_raw_column_name(column_index: int) -> str:
    """Return the SQL identifier of the declared column at `column_index`."""
    return f"c{column_index}"
