"""A small relational database of patients, as a study and as plain DuckDB tables."""

import datetime
import math
import random

import duckdb
import pyarrow as pa
import pytest

import veilsum

FIRST_DAY = datetime.date(2020, 1, 1)
LAST_DAY = datetime.date(2022, 12, 31)
CODES = ["J45.0", "J45.9", "E11", "I10"]
CLINICS = (
    "clinic_id,clinic,region,beds\n1,Harbour,North,120\n2,Hill,North,45\n3,Mill,South,80\n4,Unused,West,10\n"
)
EXACT = {"epsilon": 1e9}


def generate_tables(patient_count=60, seed=0):
    """Return the rows of the private tables. Patients have up to five visits, and visits up to two tests."""
    generator = random.Random(seed)
    tables = {"patients": [], "visits": [], "labs": []}
    for patient_id in range(1, patient_count + 1):
        tables["patients"].append(
            {
                "id": patient_id,
                "sex": generator.choice(["F", "M", None]),
                "age": generator.choice([*range(20, 90), None]),
                "born": datetime.date(1940, 1, 1) + datetime.timedelta(generator.randrange(20_000)),
                "postcode": generator.choice(["AB1 2", "AB2 7", "CD1 1"]),
            }
        )
        for _ in range(generator.randrange(6)):
            visit_id = len(tables["visits"]) + 1
            tables["visits"].append(
                {
                    "visit_id": visit_id,
                    "patient_id": patient_id,
                    "clinic_id": generator.randint(1, 3),
                    "day": FIRST_DAY + datetime.timedelta(generator.randrange(1096)),
                    "code": generator.choice(CODES),
                    "cost": generator.choice([*range(10, 200, 7), None]),
                }
            )
            for _ in range(generator.randrange(3)):
                tables["labs"].append({"visit_id": visit_id, "crp": generator.randrange(4, 400) / 4})
    return tables


def build_config(directory, **overrides):
    """Write the public table to `directory`, and return the keys of the study file."""
    (directory / "clinics.csv").write_text(CLINICS)
    return {
        "name": "clinic",
        "unit": {"table": "patients", "column": "id", "max_rows": 50},
        "budget": {"epsilon": 1e12, "delta": 1e-3},
        "tables": {
            "patients": {
                "columns": {
                    "id": {"type": "number"},
                    "sex": {"values": ["F", "M"]},
                    "age": {"min": 0, "max": 100},
                    "born": {"min": datetime.date(1940, 1, 1), "max": datetime.date(1999, 12, 31)},
                    "postcode": {"type": "text"},
                }
            },
            "visits": {
                "foreign_key": {"patient_id": "patients.id", "clinic_id": "clinics.clinic_id"},
                "columns": {
                    "visit_id": {"type": "number"},
                    "clinic_id": {"type": "number"},
                    "day": {"min": FIRST_DAY, "max": LAST_DAY},
                    "code": {"values": CODES},
                    "cost": {"min": 0, "max": 200},
                },
            },
            "labs": {
                "foreign_key": {"visit_id": "visits.visit_id"},
                "columns": {"crp": {"min": 1, "max": 100}},
            },
            "clinics": {"data": str(directory / "clinics.csv"), "public": True},
        },
    } | overrides


def convert_to_frames(tables):
    """Return `tables` as Arrow tables."""
    return {name: pa.Table.from_pylist(rows) for name, rows in tables.items()}


def create_study(directory, tables, config=None):
    """Return the study of `tables`, with its ledger in memory."""
    return veilsum.Study.from_dict(
        config or build_config(directory), data=convert_to_frames(tables), directory=None
    )


def create_oracle(directory, tables):
    """Return a DuckDB connection with the same tables."""
    connection = duckdb.connect()
    for name, frame in convert_to_frames(tables).items():
        connection.register(name, frame)
    connection.read_csv(str(directory / "clinics.csv")).create("clinics")
    return connection


def assert_matches_oracle(result, oracle, sql):
    """Assert that `result` has each row of `sql` in DuckDB, and that its other rows are empty groups."""
    cursor = oracle.execute(sql)
    names = [name for name in result.columns if not name.endswith(("_low", "_high"))][
        -len(cursor.description) :
    ]
    remaining = [[row[name] for name in names] for row in result.rows]
    for expected in cursor.fetchall():
        matches = [row for row in remaining if all(map(_is_close, row, expected, strict=True))]
        assert matches, (expected, remaining)
        remaining.remove(matches[0])
    estimate_indices = [index for index, name in enumerate(names) if name in result.estimates]
    assert estimate_indices or not remaining
    for row in remaining:
        assert all(row[index] is None or abs(row[index]) < 0.01 for index in estimate_indices), row


def _is_close(actual, expected):
    if isinstance(expected, datetime.date):
        return actual == expected.isoformat()[:10]
    if isinstance(expected, str):
        return str(actual).lower() == expected.lower()
    if expected is None or actual is None or isinstance(actual, str) or math.isnan(expected):
        return expected is None and (actual is None or actual == pytest.approx(0, abs=0.01))
    return actual == pytest.approx(float(expected), rel=1e-4, abs=0.01)
