"""Latency of each analysis through Python, the command line and the network, on synthetic CSV files of three sizes.

Times are wall-clock. Python uses an already loaded study of one table. The command line starts a new process, so its
time includes loading; its peak memory is also reported. The network uses five running site processes over TLS on
loopback.
"""

import contextlib
import functools
import json
import os
import sqlite3
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import duckdb

import veilsum
from benchmarks.harness import Row, measure_wall_seconds
from veilsum.cli.demo import SITE_NAMES
from veilsum.cli.demo.deployment import start_deployment
from veilsum.results.base import ReleaseResult
from veilsum.study.study import submit_release

ROW_COUNTS = (2_000, 100_000, 1_000_000)
STUDY_HEADER = 'name = "bench"\nunit = "row"\n'
STUDY_TABLES = """
[budget]
epsilon = 1e6
delta = 0.01
[columns]
age = { min = 18, max = 100 }
cost = { min = 0, max = 1e5 }
months = { min = 0, max = 120 }
died = { values = [0, 1] }
ward = { values = ["a", "b", "c", "d"] }
"""
TRAINING_KEYS = {"features": ["age", "months", "ward"], "delta": 1e-7}
RELEASES = {
    "count and mean": {"sql": "SELECT ward, COUNT(*), AVG(age) FROM data GROUP BY ward"},
    "median": {"sql": "SELECT ward, MEDIAN(cost) FROM data GROUP BY ward"},
    "find a range": {"find": "range", "column": "cost"},
    "Table 1": {"analysis": "table1", "columns": ["age", "cost", "died"], "by": "ward"},
    "chi-square": {"analysis": "chi_square", "first": "ward", "second": "died"},
    "t test": {"analysis": "t_test", "column": "age", "by": "died"},
    "survival": {"analysis": "survival", "time": "months", "event": "died", "by": "ward"},
    "linear": {"model": "linear", "target": "cost", **TRAINING_KEYS},
    "logistic": {"model": "logistic", "target": "died", **TRAINING_KEYS},
}
VEILSUM_COMMAND = [sys.executable, "-m", "veilsum"]


def run() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as directory:
        yield from measure_startup(Path(directory))
    for row_count in ROW_COUNTS:
        with tempfile.TemporaryDirectory() as directory:
            yield from measure_releases(Path(directory), row_count)
            yield from measure_other_commands(Path(directory), row_count)


def measure_startup(directory: Path) -> Iterator[Row]:
    yield Row("import veilsum", measure_command([sys.executable, "-c", "import veilsum"], 5))
    yield Row("veilsum --help", measure_command([*VEILSUM_COMMAND, "--help"], 5))
    write_rows(directory / "all.csv", ROW_COUNTS[0])
    path = write_study(directory)
    sql = RELEASES["count and mean"]["sql"]
    study = veilsum.Study.load(path)
    for charge_count in ("a few", "100,000"):
        warm_timing = f"warm {measure_wall_seconds(lambda: study.query(sql, 0.1), 51) * 1000:.1f} ms"
        command_timing = measure_command([*VEILSUM_COMMAND, "query", path, sql, "--epsilon", "0.1"], 5)
        yield Row(
            f"small query, {charge_count} charges in the ledger", f"{warm_timing}; command {command_timing}"
        )
        with contextlib.closing(sqlite3.connect(directory / "bench.ledger")) as ledger, ledger:
            ledger.execute(
                "WITH RECURSIVE copies(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM copies WHERE n < 100000) "
                "INSERT INTO charges (date, charge, terms, spent, answer) "
                "SELECT date, charge, terms, spent, answer FROM copies, charges WHERE number = 1"
            )
    yield Row("veilsum demo", measure_command([*VEILSUM_COMMAND, "demo", "--out", directory / "demo"], 1))


def measure_releases(directory: Path, row_count: int) -> Iterator[Row]:
    write_rows(directory / "all.csv", row_count)
    deployment_directory = directory / "sites"
    deployment_directory.mkdir()
    for site in SITE_NAMES:
        write_rows(deployment_directory / f"{site}.csv", row_count // len(SITE_NAMES))
    sites_toml = "".join(f'[sites.{site}]\ndata = "{site}.csv"\n' for site in SITE_NAMES)
    (deployment_directory / "study.toml").write_text(
        f"{STUDY_HEADER}{STUDY_TABLES}[trust]\nsites_per_person = 1\n{sites_toml}", encoding="utf-8"
    )
    local_study = veilsum.Study.load(write_study(directory))
    with start_deployment(deployment_directory / "study.toml"):
        deployed_study = veilsum.Study.load(
            deployment_directory / "study.toml", key=deployment_directory / "analyst.key"
        )
        for name, keys in RELEASES.items():
            submit = functools.partial(submit_release, result_type=ReleaseResult, keys={"epsilon": 1, **keys})
            python_ms = 1000 * measure_wall_seconds(functools.partial(submit, local_study), 3)
            network_ms = 1000 * measure_wall_seconds(functools.partial(submit, deployed_study), 3)
            release_toml = "".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items())
            study_path = write_study(directory, f'[releases."{name}"]\nepsilon = 1\n{release_toml}')
            command_timing = measure_command([*VEILSUM_COMMAND, "run", study_path], 1)
            timings = f"Python {python_ms:,.0f} ms; command {command_timing}; network {network_ms:,.0f} ms"
            yield Row(f"{name}, {row_count:,} rows", timings)


def measure_other_commands(directory: Path, row_count: int) -> Iterator[Row]:
    """Time the remaining commands on the study and the logistic model that `measure_releases` wrote."""
    study_path = directory / "study.toml"
    data_path = directory / "all.csv"
    survey_path = directory / "survey.toml"
    reports_path = directory / "reports"
    survey_path.write_text('values = ["a", "b", "c", "d"]\nepsilon = 1\n', encoding="utf-8")
    arguments_by_task = {
        "check": ["check", study_path],
        "plan": ["plan", study_path, "--rows", str(row_count)],
        "evaluate": ["evaluate", study_path, "logistic", "--epsilon", "1"],
        "predict, as CSV": ["predict", directory / "bench.logistic.model.json", data_path, "--format", "csv"],
        "report": ["report", study_path, "--out", directory / "report.html"],
        "survey randomize": [
            "survey",
            "randomize",
            survey_path,
            data_path,
            "--column",
            "ward",
            "--out",
            reports_path,
        ],
        "survey estimate": ["survey", "estimate", survey_path, reports_path],
    }
    for name, arguments in arguments_by_task.items():
        yield Row(
            f"{name}, {row_count:,} rows", f"command {measure_command([*VEILSUM_COMMAND, *arguments], 1)}"
        )


def write_rows(path: Path, row_count: int) -> None:
    with duckdb.connect() as connection:
        connection.sql(
            "SELECT age, round(exp(6 + 4 * random()) + 20 * age, 2) AS cost, "
            "round(120 * random(), 1) AS months, (random() < age / 150)::INT AS died, "
            "chr(97 + floor(4 * random() * random())::INT) AS ward "
            f"FROM (SELECT floor(18 + 70 * random()) AS age FROM range({row_count}))"
        ).write_csv(str(path))


def write_study(directory: Path, releases: str = "") -> Path:
    (directory / "study.toml").write_text(
        f'{STUDY_HEADER}data = "all.csv"\n{STUDY_TABLES}{releases}', encoding="utf-8"
    )
    return directory / "study.toml"


def measure_command(command: list, repeats: int) -> str:
    """Run `command` `repeats` times, and return the time and peak memory of the median run as text.

    A small wrapper process starts the command, because a child's peak memory includes its parent's.
    """
    wrapper_script = (
        "import resource, subprocess, sys, time; start = time.perf_counter(); "
        "subprocess.run(sys.argv[1:], check=True, capture_output=True); "
        "print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    outputs = [
        subprocess.check_output([sys.executable, "-c", wrapper_script, *command], env=environment)
        for _ in range(repeats)
    ]
    seconds, peak_rss = sorted(tuple(map(float, line.split())) for line in outputs)[repeats // 2]
    return f"{seconds:.2f} s, {peak_rss / (1e6 if sys.platform == 'darwin' else 1e3):.0f} MB"
