"""PostgreSQL and Spark read declared notations as DuckDB does."""

import msgspec
import pyarrow as pa
import pytest

from tests.aggregates.columns import make_column_reference
from tests.data.helpers import count_by_category
from tests.data.notation_cases import DAY, INVALID_CASES, VALID_CASES, make_column, make_date_column
from veilsum.errors import DataError

pytestmark = pytest.mark.xdist_group("engines")


@pytest.mark.parametrize(
    ("column", "cells", "expected"),
    [*VALID_CASES, (make_date_column("excel"), [44722.75, None], [DAY, None])],
)
def test_declared_notation_gives_exact_values(engine, column, cells, expected):
    table = engine.load_table({"v": cells}, (column,))
    categories = tuple(dict.fromkeys(value for value in expected if value is not None))
    counts = count_by_category(table, make_column_reference("v", column.kind), categories)
    assert counts == [expected.count(value) for value in (*categories, None)]


@pytest.mark.parametrize(("column", "cell", "message"), INVALID_CASES)
def test_invalid_cell_stops_the_load(engine, column, cell, message):
    with pytest.raises(DataError, match=message):
        engine.load_table({"v": pa.array([cell, cell], pa.string())}, (column,))


def test_possible_thousands_separator_is_ambiguous(engine):
    data = engine.store_table({"v": ["48,000", "39500"]})
    with pytest.raises(DataError, match="'48,000' is ambiguous"):
        engine.open_table(data, (make_column(),), decimal=",")
    table = engine.open_table(data, (msgspec.structs.replace(make_column(), decimal=","),))
    assert count_by_category(table, make_column_reference("v"), (48, 39500)) == [1, 1, 0]
