"""COUNT, SUM and AVG of Parquet rows in 1,000 groups, including loading, with each library in a fresh process.

`python -m benchmarks grouping` needs about 5 GB of memory, for OpenDP. `grouping_large` repeats it with 100M rows.
"""

import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import duckdb
import numpy as np

from benchmarks import studies
from benchmarks.harness import BENCHMARK_DIRECTORY, Row, isolate_spending_record, run_peer

ROW_COUNT = 10**7
GROUP_COUNT = 1000
PEER_DIRECTORY = BENCHMARK_DIRECTORY / "peers"


class UnitSettings(NamedTuple):
    """The parts of the study file and request that depend on the privacy unit."""

    unit: str
    group_column: str
    delta: float


UNIT_SETTINGS = {
    "row": UnitSettings('"row"', f"{{ values = {list(range(GROUP_COUNT))} }}", 0),
    "person": UnitSettings('{ column = "uid", max_rows = 8, max_groups = 4 }', '{ type = "number" }', 1e-7),
}


class ResourceUsage(NamedTuple):
    """What peers/usage.py reports for one process."""

    cpu: float
    wall: float
    megabytes: float
    groups: int

    def __str__(self) -> str:
        return f"{self.cpu:.2f} CPU s ({self.wall:.2f} s), {self.megabytes:,.0f} MB, {self.groups:,} groups"


def run() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as directory:
        data_path = write_parquet(Path(directory), ROW_COUNT)
        by_row = measure_fastest(partial(run_veilsum, data_path, "row"))
        by_person = measure_fastest(partial(run_veilsum, data_path, "person"))
        baseline = measure_fastest(partial(_run_script, "duckdb_grouping.py", data_path))
        ratio = f"{by_row.cpu / baseline.cpu:.2f}x its time"
        yield Row("10M rows, by row", str(by_row), f"plain DuckDB: {baseline}", ratio)
        opendp_by_row = measure_fastest(partial(_run_opendp, data_path, "row"))
        yield _compare_with_opendp("10M rows, by row", by_row, opendp_by_row)
        yield _compare_with_opendp(
            "10M rows, 1M people, private keys", by_person, _run_opendp(data_path, "person")
        )
    yield measure_partition_selection()


def write_parquet(directory: Path, row_count: int) -> Path:
    """Write rows with uniformly random people and groups. A person has ten rows on average."""
    path = directory / f"{row_count}.parquet"
    with duckdb.connect() as connection:
        connection.sql(
            f"SELECT floor(random() * {row_count // 10})::BIGINT AS uid, "
            f"floor(random() * {GROUP_COUNT})::BIGINT AS g, random() * 100 AS v FROM range({row_count})"
        ).write_parquet(str(path))
    return path


def run_veilsum(data_path: Path, unit_name: str) -> ResourceUsage:
    """Run the query in a fresh process, with a new ledger."""
    settings = UNIT_SETTINGS[unit_name]
    with tempfile.TemporaryDirectory() as directory, isolate_spending_record():
        study_path = Path(directory, "study.toml")
        study_path.write_text(
            f'name = "bench"\nunit = {settings.unit}\ndata = {json.dumps(str(data_path))}\n'
            "[budget]\nepsilon = 1\ndelta = 1e-7\n"
            f"[columns]\ng = {settings.group_column}\nv = {{ min = 0, max = 100 }}\n"
        )
        return _run_script("veilsum_grouping.py", study_path, settings.delta)


def measure_fastest(measure: Callable[[], ResourceUsage], repeats: int = 3) -> ResourceUsage:
    """Return the run with the least CPU time."""
    return min(measure() for _ in range(repeats))


def measure_partition_selection(person_count: int = 10_000, trial_count: int = 300) -> Row:
    """Compare the number of Zipf-distributed keys that veilsum and PyDP release."""
    zipf_weights = 1 / np.arange(1, GROUP_COUNT + 1)
    keys = np.random.default_rng(0).choice(GROUP_COUNT, person_count, p=zipf_weights / zipf_weights.sum())
    key_counts = json.dumps(np.unique(keys, return_counts=True)[1].tolist())
    pydp_counts = run_peer(
        "pydp", ["python-dp==1.1.5"], PEER_DIRECTORY / "pydp_keys.py", key_counts, trial_count
    )

    frame = {"uid": np.arange(person_count), "g": keys}
    sql = "SELECT g, COUNT(DISTINCT uid) FROM data GROUP BY g"
    with studies.open_temporary_study(
        'g = { type = "number" }', frame, unit='{ column = "uid", max_rows = 1 }'
    ) as study:
        veilsum_counts = [len(study.query(sql, epsilon=1, delta=1e-7).rows) for _ in range(trial_count)]
    return Row(
        "groups that survive of 1,000 Zipf keys, 10,000 people, ε = 1, δ = 1e-7",
        _format_mean(veilsum_counts),
        f"PyDP 1.1.5, Laplace: {_format_mean(pydp_counts)}",
        f"{sum(veilsum_counts) / sum(pydp_counts):.3f}x",
    )


def _run_script(script_name: str, *arguments: object) -> ResourceUsage:
    output = subprocess.check_output([sys.executable, PEER_DIRECTORY / script_name, *map(str, arguments)])
    return ResourceUsage(**json.loads(output))


def _run_opendp(data_path: Path, unit_name: str) -> ResourceUsage:
    script = PEER_DIRECTORY / "opendp_grouping.py"
    return ResourceUsage(**run_peer("opendp", ["opendp[polars]==0.17.*"], script, data_path, unit_name))


def _compare_with_opendp(label: str, veilsum_usage: ResourceUsage, opendp_usage: ResourceUsage) -> Row:
    speedup = opendp_usage.cpu / veilsum_usage.cpu
    return Row(label, str(veilsum_usage), f"OpenDP 0.17: {opendp_usage}", f"{speedup:.1f}x faster")


def _format_mean(values: list[int]) -> str:
    """Return the mean and its standard error."""
    return f"{statistics.mean(values):.1f} ± {statistics.stdev(values) / len(values) ** 0.5:.1f}"
