"""Shared benchmark utilities: result rows, timers, and virtual environments for the libraries compared with."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

BENCHMARK_DIRECTORY = Path(__file__).resolve().parent
PUBLIC_DATA_DIRECTORY = Path(
    os.environ.get("VEILSUM_PUBLIC_DATA") or BENCHMARK_DIRECTORY.parents[1] / "shared"
)
NO_TELEMETRY = {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}


class Row(NamedTuple):
    """One line of output: the task, veilsum's measurement, the baseline's measurement, and their ratio."""

    task: str
    measurement: str
    baseline: str = ""
    ratio: str = ""


def measure_cpu_seconds(function: Callable[[], object], repeats: int = 5) -> float:
    """Return the minimum CPU time of `repeats` calls of `function`, summed over all threads."""
    durations = []
    for _ in range(repeats):
        start = time.process_time()
        function()
        durations.append(time.process_time() - start)
    return min(durations)


def measure_wall_seconds(function: Callable[[], object], repeats: int) -> float:
    """Return the median wall-clock time of `repeats` calls of `function`."""
    durations = []
    for _ in range(repeats):
        start = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start)
    return statistics.median(durations)


@contextlib.contextmanager
def isolate_spending_record() -> Iterator[None]:
    """Use an empty spending record, so that a new ledger may spend on the same data again."""
    with tempfile.TemporaryDirectory() as directory, mock.patch.dict(os.environ, VEILSUM_STATE_DIR=directory):
        yield


def ensure_peer_environment(name: str, requirements: Sequence[str]) -> Path:
    """Return the interpreter of the virtual environment `name`, creating it if `requirements` are not installed.

    Each peer library has its own environment because their version pins conflict.
    """
    directory = BENCHMARK_DIRECTORY / ".peers" / name
    python = directory / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    requirements_path = directory / "requirements.txt"
    if not requirements_path.exists() or requirements_path.read_text().split("\n") != list(requirements):
        subprocess.run([sys.executable, "-m", "venv", "--clear", directory], check=True)
        subprocess.run([python, "-m", "pip", "install", "-q", *requirements], check=True, stdout=sys.stderr)
        requirements_path.write_text("\n".join(requirements))
    return python


def run_peer(name: str, requirements: Sequence[str], script: Path, *arguments: object) -> Any:
    """Run `script` in the virtual environment `name`, and return its last line of output parsed as JSON."""
    command = [ensure_peer_environment(name, requirements), script, *map(str, arguments)]
    process = subprocess.run(
        command, check=True, stdout=subprocess.PIPE, text=True, env=os.environ | NO_TELEMETRY
    )
    return json.loads(process.stdout.splitlines()[-1])
