"""Conversion and validation of privacy unit ids."""

import uuid

import msgspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.aggregates.columns import make_column_reference, make_source_column
from tests.data.helpers import ID_COLUMN, build_unit_count
from veilsum.config.schema import DataSource, ReadOptions
from veilsum.data import local_tables
from veilsum.data.loader import load_dataset
from veilsum.errors import DataError
from veilsum.sql.expressions import Expr

UNIT_WEIGHT = 720  # divisible by every row count of a unit in these tests
LARGE_ID = 2**60


def count_units(path=None, frame=None, columns=(), where=None, id_column=ID_COLUMN, **read_options):
    table = load_dataset(DataSource(path, (*columns, id_column), ReadOptions(**read_options), where), frame)
    return table.compute_sums(build_unit_count(UNIT_WEIGHT))[0] / UNIT_WEIGHT


def test_padding_and_zero_fraction_do_not_distinguish_ids(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text(f",ID\n1,Ann\n2, Ann \n3,7\n4,7.0\n5,08\n6,{LARGE_ID}\n7,{LARGE_ID + 1}\n")
    assert count_units(path) == 5
    assert count_units(path, columns=[make_source_column("id", "text")]) == 5


@pytest.mark.parametrize("min_scanned_bytes", [0, 2**30])
@pytest.mark.parametrize(
    "ids",
    [
        [LARGE_ID, LARGE_ID, LARGE_ID + 1],
        [7.0, 7.0, 7.5],
        ["a", "a ", "b"],
        ["7", "7", "-8"],
        ["7", "7.0", "+7"],
        [7.0, 7.0, 8.0],
        ["A", "A", "b"],
        [2**63, 2**63, 1],
    ],
)
def test_typed_ids_identify_the_same_units_in_every_format(tmp_path, monkeypatch, ids, min_scanned_bytes):
    monkeypatch.setattr(local_tables, "MIN_SCANNED_PARQUET_BYTES", min_scanned_bytes)
    cells = np.array(ids, np.uint64 if ids[0] == 2**63 else None)
    pq.write_table(pa.table({"id": cells}), tmp_path / "a.parquet")
    assert (
        count_units(tmp_path / "a.parquet")
        == count_units(frame={"id": cells})
        == count_units(frame={"id": ids})
        == 2
    )


def test_id_matches_across_files_with_different_storage_types(tmp_path):
    pq.write_table(pa.table({"id": [7, 8]}), tmp_path / "a.parquet")
    (tmp_path / "b.csv").write_text("id\n7.0\nx\n")
    pq.write_table(pa.table({"id": [8, 9]}), tmp_path / "c.parquet")
    assert count_units(tmp_path / "*") == 4


@pytest.mark.parametrize(
    "ids",
    [
        ["a", " "],
        ["a", "NA"],
        ["a", "1.23457E+17"],
        [1, -9],
        [1.0, np.nan],
        [1.0, 2.0**53],
        pd.array([1, None]),
    ],
)
def test_row_without_a_usable_id_is_rejected(tmp_path, ids):
    frame = pd.DataFrame({"id": ids, "x": [1, 2]})
    frame.to_parquet(tmp_path / "a.parquet")
    is_first_row = Expr("=", "bool", (make_column_reference("x"), Expr("literal", "number", value=1.0)))
    for arguments in ({"frame": frame}, {"path": tmp_path / "a.parquet"}):
        with pytest.raises(DataError, match=r"column 'id': '.*' cannot be given to a person"):
            count_units(**arguments, missing=(-9,))
        assert (
            count_units(**arguments, columns=[make_source_column("x")], where=is_first_row, missing=(-9,))
            == 1
        )


def test_unnamed_column_does_not_match_the_id_column():
    with pytest.raises(DataError, match=r"no column 'id'.*`column` of the unit"):
        count_units(frame={"": [1, 2]})


@pytest.mark.parametrize("min_scanned_bytes", [0, 2**30])
@pytest.mark.parametrize(
    "pair", [("aB3", "Ab3"), ("7", "007"), ("7.0", " 07"), ("é", "e\u0301"), ("Ｐ１", "p1"), ("0", "00")]
)
def test_ids_with_the_same_normalized_form_are_rejected(tmp_path, monkeypatch, pair, min_scanned_bytes):
    monkeypatch.setattr(local_tables, "MIN_SCANNED_PARQUET_BYTES", min_scanned_bytes)
    pq.write_table(pa.table({"id": [*pair, "z"], "x": [1, 2, 1]}), path := tmp_path / "a.parquet")
    with pytest.raises(DataError, match=r"column 'id': the ids .* differ only in letter case.*hex") as raised:
        count_units(path)
    assert pair[1].strip() in str(raised.value)
    assert pair[1].strip() not in raised.value.redacted_message.partition("column")[2]
    is_first_row = Expr("=", "bool", (make_column_reference("x"), Expr("literal", "number", value=1.0)))
    assert count_units(path, columns=[make_source_column("x")], where=is_first_row) == 2
    assert count_units(frame={"id": ["id" + unit_id.encode().hex() for unit_id in pair]}) == 2


def test_leading_zeros_lost_in_one_file_are_rejected(tmp_path):
    pq.write_table(pa.table({"id": [7]}), tmp_path / "a.parquet")
    (tmp_path / "b.csv").write_text("id\n007\n")
    with pytest.raises(DataError, match="'007 and 7'"):
        count_units(tmp_path / "*")


def test_uuid_binary_date_and_boolean_ids_load(tmp_path, monkeypatch):
    monkeypatch.setattr(local_tables, "MIN_SCANNED_PARQUET_BYTES", 0)
    uuids = pa.array([uuid.UUID(int=number).bytes for number in (1, 1, 2)], pa.uuid())
    for cells in (
        uuids,
        [b"a", b"a", "é".encode()],
        np.array([1, 1, 2], "datetime64[D]"),
        [True, True, False],
    ):
        pq.write_table(pa.table({"id": cells}), tmp_path / "a.parquet")
        assert count_units(tmp_path / "a.parquet") == 2


@pytest.mark.parametrize(
    ("cells", "recode", "unit_count"),
    [
        (["Old", "Ann", "Bo"], {"old": "Ann"}, 2),
        (["E\u0301", "Ann", "Bo"], {"é": "Ann"}, 2),
        (["\u3000ＯＬＤ", "Ann", "öld"], {"old": "Ann"}, 2),
        (["007", "7", "NA"], {"007": 7.0, "NA": "x"}, 2),
        (["8.0", "8", "7"], {"8": 7.0}, 1),
        ([LARGE_ID, LARGE_ID + 1, 7], {str(LARGE_ID): 7.0}, 2),
    ],
)
def test_recode_applies_to_ids(cells, recode, unit_count):
    id_column = msgspec.structs.replace(ID_COLUMN, recode=tuple(recode.items()))
    assert count_units(frame={"id": np.array(cells)}, id_column=id_column) == unit_count


@pytest.mark.parametrize(
    ("cells", "code"),
    [([1, -9], -9.0), (["a", "Unknown"], "unknown"), (["a", "Ｘ"], "x"), (["a", "E\u0301"], "é")],
)
def test_missing_code_of_the_id_column_is_rejected(cells, code):
    with pytest.raises(DataError, match="1 of its rows"):
        count_units(
            frame={"id": np.array(cells)}, id_column=msgspec.structs.replace(ID_COLUMN, missing=(code,))
        )


ROUNDED_IDS = ["1E+11", "1e+11", "1.00001E+11", "1,00001E+11", "1.00E+11", "1E+011", "1.23457E+017", "-1E+11"]
ROUNDED_IDS += ["1E+100", "100E+9", "1.0E11", "1.2345679E17", "1.23E+08", "1E+05", "1.23457e+06", " 1E+11 "]
ROUNDED_IDS += ["１Ｅ＋１１", "9007199254740992.0", "123456789012345680,00"]
ROUNDED_IDS += ["12.3E10", "1.E11", ".1E12", "12,3E10", "1.2E0011", "1.2E-5"]
AMBIGUOUS_IDS = [
    ["1e+05"],
    ["1e+06", "999999"],
    ["1e+05", "0000007"],
    ["1.1e+07", "100001"],
    ["1E11", "2E11", "7"],
    *([cell] for cell in ("1E10", "1E9", "1E5", "123E9", "10E10", "1E011", "+1E11")),
    ["1E11", "test"],
    ["1E11", "abc", "abcde"],
    ["1E11", "1234"],
    ["1E9", "1E11", "1a11"],
    ["-1E11", "1a11", "1a111"],
    ["1" * 60 + "E9", "a" * 70],
    ["1e+05", "99999999"],
    ["1e+10", "999999999999"],
    ["1e+05", "1e+06", "1000001"],
]
EXACT_IDS = [
    ["12e45678", "12e45679", "1e234567", "1" * 39 + "a", "1" * 38 + "e1", "f" * 64],
    ["12E4", "12A4", "12B7", "0e11"],
    ["1e11", "1a11"],
    ["99999", "1e+05", "100001", "2e+05"],
    ["1,1e+07", "1e+06", "1000001", "11000001"],
    ["1.000000000000000000e+00", "1.234567000000000000e+06"],
    ["100000000000", "100000000001", "123456789012345678", "8999999999999999.0"],
]


def write_ids(directory, ids):
    path = directory / "ids.csv"
    pd.DataFrame({"id": ids, "x": 1}).to_csv(path, index=False)
    return path


@pytest.mark.parametrize("rounded_id", ROUNDED_IDS)
def test_rounded_id_is_rejected_even_beside_exact_ids(tmp_path, rounded_id):
    with pytest.raises(DataError, match=r"2 of its rows cannot be given to a person.*as text or integers"):
        count_units(write_ids(tmp_path, [rounded_id, rounded_id, "123456789012345678", "a1"]))


@pytest.mark.parametrize("ids", AMBIGUOUS_IDS)
def test_scientific_id_is_rejected_unless_another_id_shows_it_is_exact(tmp_path, ids):
    with pytest.raises(DataError, match=r"scientific notation.*scipen"):
        count_units(write_ids(tmp_path, ids))


@pytest.mark.parametrize("ids", EXACT_IDS)
def test_exact_ids_that_resemble_rounded_ids_load(tmp_path, ids):
    assert count_units(write_ids(tmp_path, ids * 2)) == len(ids)


@pytest.mark.parametrize("token", ["1E+11", "1.00001E+11", "1e11", "1e+05", "-1.5e3", "10e-1", "1e999"])
def test_json_id_with_an_exponent_is_rejected(tmp_path, token):
    path = tmp_path / "ids.jsonl"
    path.write_text(f'{{"id": {token}}}\n' * 2 + '{"id": 100001}\n{"id": 100000000001}\n')
    with pytest.raises(DataError, match=r"2 of its rows cannot be given to a person.*as text or integers"):
        count_units(path)


def test_json_exponent_outside_the_id_column_loads(tmp_path):
    path = tmp_path / "ids.jsonl"
    path.write_text('{"id": 7, "x": 1E0}\n{"id": 7.0, "x": 1}\n{"id": 8, "x": 10e-1}\n{"id": 9, "x": 2e0}\n')
    is_one = Expr("=", "bool", (make_column_reference("x"), Expr("literal", "number", value=1.0)))
    assert count_units(path, columns=[make_source_column("x")], where=is_one) == 2


@pytest.mark.parametrize("ids", [["1e+05", "100000"], ["7.000e+00", "7"]])
def test_one_id_in_two_notations_is_rejected(tmp_path, ids):
    with pytest.raises(DataError, match="differ only in"):
        count_units(write_ids(tmp_path, ids))


def test_rounded_id_is_rejected_in_parquet_scanned_in_place(tmp_path, monkeypatch):
    monkeypatch.setattr(local_tables, "MIN_SCANNED_PARQUET_BYTES", 0)
    for cells in (["1E+11"], ["1e+05"], [2.0**53 + 2], np.float32([2**24 + 2])):
        pq.write_table(pa.table({"id": cells}), tmp_path / "a.parquet")
        with pytest.raises(DataError, match="as text or integers"):
            count_units(tmp_path / "a.parquet")


@pytest.mark.parametrize(("dtype", "limit"), [(np.float32, 2**24), (np.float64, 2**53)])
def test_float_ids_in_a_frame_load_only_below_the_exact_integer_limit(dtype, limit):
    assert count_units(frame={"id": np.array([1e6, 1.2e6, limit - 1], dtype)}) == 3
    with pytest.raises(DataError, match="2 of its rows cannot be given to a person"):
        count_units(frame={"id": np.array([limit, limit + 2], dtype)})
