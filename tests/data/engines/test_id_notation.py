"""PostgreSQL and Spark accept and reject the same ids as DuckDB."""

import numpy as np
import pytest

from tests.data.helpers import ID_COLUMN, build_unit_count
from tests.data.test_unit_ids import EXACT_IDS, ROUNDED_IDS
from veilsum.errors import DataError

pytestmark = pytest.mark.xdist_group("engines")


def test_rounded_ids_are_rejected(engine):
    with pytest.raises(DataError, match=f": {len(ROUNDED_IDS)} of its rows cannot be given to a person"):
        engine.load_table({"id": ROUNDED_IDS}, (ID_COLUMN,))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_float_id_columns_are_rejected(engine, dtype):
    with pytest.raises(DataError, match="Cast it to text or an integer"):
        engine.load_table({"id": np.array([1, 2**53], dtype)}, (ID_COLUMN,))


@pytest.mark.parametrize("ids", [["1e+05", "99999", "99999999"], ["1E9", "1E11", "1a11"], ["1E11", "test"]])
def test_ambiguous_ids_are_rejected(engine, ids):
    with pytest.raises(DataError, match="is in scientific notation"):
        engine.load_table({"id": ids}, (ID_COLUMN,))


def test_exact_ids_load(engine):
    ids = [unit_id for id_list in EXACT_IDS for unit_id in id_list]
    assert engine.load_table({"id": ids * 2}, (ID_COLUMN,)).compute_sums(build_unit_count(2)).tolist() == [
        2 * len(ids)
    ]
