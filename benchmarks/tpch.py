"""TPC-H at scale factor 1 with the customer as the privacy unit: each query's time and error, beside plain DuckDB.

Both sides have the tables in memory, and loading is not timed. `tpchgen-cli` generates the tables, and the queries
are read from sql/tpch.sql among the public data sets. Set TPCH_DIRECTORY to reuse generated Parquet files.
"""

import datetime
import os
import re
import statistics
import subprocess
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import duckdb

import veilsum
from benchmarks.harness import PUBLIC_DATA_DIRECTORY, Row, ensure_peer_environment, measure_cpu_seconds

QUERY_NUMBERS = (1, 4, 5, 6, 7, 8, 9, 12, 13, 14, 19, 21, 22)
REFUSED_NUMBERS = (3, 10, 18)
PUBLIC_TABLES = ("nation", "region", "part", "supplier", "partsupp")
TRIAL_COUNT = 3

_KEY = {"type": "number"}
_DATE = {"min": datetime.date(1992, 1, 1), "max": datetime.date(1998, 12, 31)}
PRIVATE_TABLES: dict[str, dict[str, Any]] = {
    "customer": {
        "columns": {
            **dict.fromkeys(("c_custkey", "c_nationkey"), _KEY),
            **{name: {"type": "text"} for name in ("c_name", "c_phone", "c_address", "c_comment")},
            "c_acctbal": {"min": -1000, "max": 10_000},
            "c_mktsegment": {"values": ["AUTOMOBILE", "BUILDING", "FURNITURE", "HOUSEHOLD", "MACHINERY"]},
        }
    },
    "orders": {
        "foreign_key": {"o_custkey": "customer.c_custkey"},
        "max_rows": 50,
        "columns": {
            **dict.fromkeys(("o_orderkey", "o_shippriority"), _KEY),
            "o_orderdate": _DATE,
            "o_totalprice": {"min": 0, "max": 600_000},
            "o_comment": {"type": "text"},
            "o_orderstatus": {"values": ["F", "O", "P"]},
            "o_orderpriority": {"values": ["1-URGENT", "2-HIGH", "3-MEDIUM", "4-NOT SPECIFIED", "5-LOW"]},
        },
    },
    "lineitem": {
        "foreign_key": {"l_orderkey": "orders.o_orderkey"},
        "columns": {
            **dict.fromkeys(("l_partkey", "l_suppkey"), _KEY),
            **dict.fromkeys(("l_shipdate", "l_commitdate", "l_receiptdate"), _DATE),
            "l_quantity": {"min": 0, "max": 50},
            "l_extendedprice": {"min": 0, "max": 105_000},
            "l_discount": {"min": 0, "max": 0.1},
            "l_tax": {"min": 0, "max": 0.08},
            "l_returnflag": {"values": ["A", "N", "R"]},
            "l_linestatus": {"values": ["F", "O"]},
            "l_shipmode": {"values": ["AIR", "FOB", "MAIL", "RAIL", "REG AIR", "SHIP", "TRUCK"]},
            "l_shipinstruct": {"values": ["COLLECT COD", "DELIVER IN PERSON", "NONE", "TAKE BACK RETURN"]},
        },
    },
}


def run() -> Iterator[Row]:
    os.environ.setdefault("VEILSUM_MEMORY", "6GB")  # plain DuckDB also has room for the tables
    with tempfile.TemporaryDirectory() as temporary:
        directory = Path(os.environ.get("TPCH_DIRECTORY") or _generate_tables(Path(temporary)))
        study = create_study(directory)
        oracle = duckdb.connect()
        for name in (*PRIVATE_TABLES, *PUBLIC_TABLES):
            oracle.read_parquet(str(directory / f"{name}.parquet")).create(name)
        queries = read_queries()
        ratios = []
        for number in QUERY_NUMBERS:
            sql = queries[number]
            expected = oracle.execute(sql).fetchall()
            exact_error = _measure_error(study.query(sql, epsilon=1e9), expected)
            results = []
            seconds = measure_cpu_seconds(partial(_append_result, results, study, sql), TRIAL_COUNT)
            baseline = measure_cpu_seconds(lambda sql=sql: oracle.execute(sql).fetchall(), TRIAL_COUNT)
            error = statistics.median(_measure_error(result, expected) for result in results)
            ratios.append(seconds / baseline)
            measurement = f"{seconds:.3f} CPU s; error {error:.2%} at ε = 1, {exact_error:.1e} at ε = 1e9"
            yield Row(
                f"Q{number}", measurement, f"DuckDB: {baseline:.3f} CPU s", f"{ratios[-1]:.2f}x its time"
            )
        yield Row("geometric mean", "", "", f"{statistics.geometric_mean(ratios):.2f}x its time")
        for number in REFUSED_NUMBERS:
            try:
                study.query(queries[number], epsilon=1, delta=1e-9)
            except veilsum.QueryError as refusal:
                yield Row(f"Q{number}", f"refused: {str(refusal).partition('. ')[0]}")


def read_queries() -> dict[int, str]:
    """Return the TPC-H queries by number."""
    text = (PUBLIC_DATA_DIRECTORY / "sql" / "tpch.sql").read_text("utf-8")
    return {int(number): sql for number, sql in re.findall(r"^-- Q(\d+)\n(.*)", text, re.MULTILINE)}


def create_study(directory: Path) -> veilsum.Study:
    """Return the study of the Parquet files in `directory`, with its ledger in memory."""
    tables = PRIVATE_TABLES | {name: {"public": True} for name in PUBLIC_TABLES}
    config = {
        "name": "tpch",
        "unit": {"table": "customer", "column": "c_custkey", "max_rows": 250},
        "budget": {"epsilon": 1e12, "delta": 1e-3},
        "tables": {
            name: table | {"data": str(directory / f"{name}.parquet")} for name, table in tables.items()
        },
    }
    return veilsum.Study.from_dict(config, directory=None)


def _generate_tables(directory: Path) -> Path:
    python = ensure_peer_environment("tpchgen", ["tpchgen-cli"])
    subprocess.run(
        [python.with_name("tpchgen-cli"), "parquet", "-s", "1", "--output-dir", directory], check=True
    )
    return directory


def _append_result(results: list[Any], study: veilsum.Study, sql: str) -> None:
    results.append(study.query(sql, epsilon=1))


def _measure_error(result: Any, expected: list[tuple[Any, ...]]) -> float:
    """Return the median relative error of the estimates in the `expected` rows. An absent row has an error of 1."""
    names = [name for name in result.columns if name in (*result.keys, *result.estimates)]
    rows_by_key = {tuple(str(row[name]) for name in result.keys): row for row in result.rows}
    errors = []
    for values in expected:
        exact = dict(zip(names, values, strict=True))
        row = rows_by_key.get(tuple(str(exact[name]) for name in result.keys), {})
        errors += [abs((row.get(name) or 0) / float(exact[name]) - 1) for name in result.estimates]
    return statistics.median(errors)
