"""SQLite as an oracle for queries on the default test study."""

import contextlib
import sqlite3

from tests.studies import ROWS

# `age` and `gain` are unclipped, as conditions see them. Aggregates see `clipped_age` and `clipped_gain`.
_CREATE_VIEW = """
CREATE VIEW data AS SELECT age, gain, free,
    max(20, min(100, age)) AS clipped_age, max(-50, min(10, gain)) AS clipped_gain,
    CASE WHEN trim(lower(kind)) IN ('a', 'b') THEN trim(lower(kind)) END AS kind,
    CASE WHEN grade IN (1, 2, 3) THEN grade END AS grade, age >= 65 AS old FROM raw
"""


def query_sqlite(sql):
    with contextlib.closing(sqlite3.connect(":memory:")) as connection:
        connection.execute(f"CREATE TABLE raw ({', '.join(ROWS)})")
        connection.executemany("INSERT INTO raw VALUES (?, ?, ?, ?, ?)", zip(*ROWS.values(), strict=True))
        connection.execute(_CREATE_VIEW)
        return connection.execute(sql).fetchall()
