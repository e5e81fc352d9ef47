"""A private GROUP BY on 1M rows in DuckDB, PostgreSQL and Spark, compared with a plain one in the same engine."""

import contextlib
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import veilsum
from benchmarks.harness import Row, isolate_spending_record
from tests.data.engines import servers

ROW_COUNT = 10**6
GROUP_COUNT = 1000
UNIT_COUNT = 10**5
SQL = "SELECT shop, COUNT(*) AS n, SUM(cost) AS total, AVG(cost) AS mean FROM data GROUP BY shop"
UNITS = {"by row": '"row"', "by person": '{ column = "id", max_rows = 16 }'}
STUDY = f"""[budget]\nepsilon = 100\n[columns]
cost = {{ min = 0, max = 100 }}\nshop = {{ values = {list(range(GROUP_COUNT))} }}"""


def run() -> Iterator[Row]:
    generator = np.random.default_rng(0)
    ids, shops = (generator.integers(count, size=ROW_COUNT) for count in (UNIT_COUNT, GROUP_COUNT))
    rows = pa.table({"id": ids, "shop": shops, "cost": generator.exponential(20, ROW_COUNT)})
    with tempfile.TemporaryDirectory() as name:
        path = Path(name, "rows.parquet")
        pq.write_table(rows, path)
        duckdb.read_parquet(str(path)).create_view("data")
        yield from _compare_with_plain_query("DuckDB", path.parent, path, lambda: duckdb.sql(SQL).fetchall())
        with servers.run_postgres() as server:
            types = {"id": "int8", "shop": "int8", "cost": "float8"}
            url = server.create_table("data", types, zip(*rows.to_pydict().values(), strict=True))
            yield from _compare_with_plain_query(
                "PostgreSQL", path.parent, url, lambda: server.execute_sql(SQL)
            )
        with servers.run_spark(jvm_options="") as session:
            frame = session.read.parquet(str(path))
            frame.createTempView("data")
            yield from _compare_with_plain_query(
                "Spark", path.parent, frame, lambda: session.sql(SQL).collect()
            )


def _compare_with_plain_query(
    engine: str, directory: Path, data: object, run_plain_query: Callable[[], object]
) -> Iterator[Row]:
    plain_seconds = _measure_cpu_seconds(run_plain_query)
    for label, unit in UNITS.items():
        study_path = directory / f"{engine}-{label.split()[1]}.toml"
        study_path.write_text(f'name = "{study_path.stem}"\nunit = {unit}\n{STUDY}')
        with isolate_spending_record():
            private_seconds = _measure_cpu_seconds(
                lambda study_path=study_path: veilsum.Study.load(study_path, data).query(SQL, epsilon=1)
            )
        job = f"{engine}, 1M rows, {GROUP_COUNT:,} groups, {label}, loading included"
        yield Row(
            job,
            f"{private_seconds:.2f} CPU s",
            f"plain GROUP BY {plain_seconds:.2f} CPU s",
            f"{private_seconds / plain_seconds:.1f}x its time",
        )


def _measure_cpu_seconds(function: Callable[[], object], repeats: int = 4) -> float:
    """Return the minimum CPU time of `function` over `repeats` runs, including child processes."""
    times = []
    for _ in range(repeats):
        start = _get_cpu_seconds()
        function()
        time.sleep(0.2)  # for a PostgreSQL backend to end
        times.append(_get_cpu_seconds() - start)
    return min(times)


def _get_cpu_seconds() -> float:
    """Return the CPU time of this process and its descendants, including reaped children. Linux only."""
    stats = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            stats[int(path.parent.name)] = path.read_text().rpartition(")")[2].split()
    process_ids = [os.getpid()]
    for parent in process_ids:
        process_ids += [pid for pid, fields in stats.items() if int(fields[1]) == parent]
    return sum(int(ticks) for pid in process_ids for ticks in stats[pid][11:15]) / os.sysconf("SC_CLK_TCK")
