"""The tables of `tests.aggregates.strategies`, loaded."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.aggregates.strategies import (
    COLUMNS,
    ID_COLUMN,
    PERSON_ROWS,
    ROWS,
    ROWS_BY_UNIT,
    to_frame,
    to_person_frame,
)
from veilsum.config.schema import DataSource
from veilsum.data import loader, local_tables


def load_scanned_parquet(directory, frame, columns, row_group_size):
    """Return a table whose rows stay in a Parquet file, which is scanned for each query."""
    path = directory / "rows.parquet"
    pq.write_table(pa.table(frame), path, row_group_size=row_group_size)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(local_tables, "MIN_SCANNED_PARQUET_BYTES", 0)
        return loader.load_dataset(DataSource(path, columns))


def load_person_rows(rows):
    return loader.load_dataset(DataSource(None, (*COLUMNS, ID_COLUMN)), to_person_frame(rows))


@pytest.fixture(scope="module")
def table():
    return loader.load_dataset(DataSource(None, COLUMNS), to_frame(ROWS))


@pytest.fixture(scope="module")
def scanned_table(tmp_path_factory):
    return load_scanned_parquet(tmp_path_factory.mktemp("rows"), to_frame(ROWS), COLUMNS, row_group_size=50)


@pytest.fixture(scope="module")
def full_tables(tmp_path_factory):
    """All of PERSON_ROWS twice: copied into the engine, and scanned from a file in reverse order."""
    scanned = load_scanned_parquet(
        tmp_path_factory.mktemp("people"),
        to_person_frame(PERSON_ROWS[::-1]),
        (*COLUMNS, ID_COLUMN),
        row_group_size=10,
    )
    return load_person_rows(PERSON_ROWS), scanned


@pytest.fixture(scope="module")
def unit_tables():
    """One table for each privacy unit of ROWS_BY_UNIT."""
    return [load_person_rows(unit_rows) for unit_rows in ROWS_BY_UNIT]
