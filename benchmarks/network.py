"""Wall time of a deployment on loopback: a coordinator and five sites, each a process, over TLS.

A model's plan has fewer than 100 steps. So each party starts through `run_party`, which makes it `STEP_COUNT` steps, as
many as the same training took at `BASELINE_COMMIT`. The steps are real ones, with noise, masks, journals and ledgers,
and their number is read back from the ledger.

That commit, which has no journal, runs the same training. The two deployments take turns, so that both
meet the same load. That needs Linux, git, and a clone that has the commit.
"""

import contextlib
import io
import os
import re
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

import veilsum
from benchmarks.harness import BENCHMARK_DIRECTORY, Row, measure_wall_seconds
from veilsum import cli
from veilsum.analyses.regression import training
from veilsum.cli.demo import SITE_NAMES
from veilsum.cli.demo.deployment import start_deployment
from veilsum.plan import Aggregate, WeightedAggregates

BASELINE_COMMIT = "7acfb57"
COMPARISON_ROUNDS = 5
STEP_COUNT = 106
ROW_COUNT = 10_000
FEATURES = [f"x{index}" for index in range(30)]

# Runs in either source tree. For each line of its input, it prints the wall and CPU seconds of one training.
_TIMING_SCRIPT = """
import contextlib, os, pathlib, sys, time
from benchmarks import network

def read_cpu_seconds():
    ticks = 0
    for path in pathlib.Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            fields = path.read_text().rpartition(")")[2].split()
            if int(fields[1]) == os.getpid():
                ticks += int(fields[11]) + int(fields[12])
    return ticks / os.sysconf("SC_CLK_TCK")

with network._open_deployed_study(int(sys.argv[1])) as study:
    for _ in sys.stdin:
        start, cpu_start = time.perf_counter(), read_cpu_seconds()
        study.train("logistic", target="y", features=network.FEATURES, epsilon=200, delta=1e-7)
        seconds, cpu_seconds = time.perf_counter() - start, read_cpu_seconds() - cpu_start
        assert network._count_steps(study.charges[-1]["mechanism"]) == int(sys.argv[2])
        print(seconds, cpu_seconds, flush=True)
"""


def run() -> Iterator[Row]:
    for dropouts in (0, 1):
        with _open_deployed_study(dropouts) as study:
            yield from _measure_releases(study, f"five site processes, dropouts = {dropouts}")
        yield from compare_with_baseline(dropouts)
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, "-m", "veilsum", "demo", "--network"]
        seconds = measure_wall_seconds(
            partial(subprocess.run, command, cwd=directory, check=True, capture_output=True), 1
        )
        yield Row("veilsum demo --network", f"{seconds:.1f} s")


def compare_with_baseline(dropouts: int) -> Iterator[Row]:
    """Yield the median wall and CPU time of the training, here and at `BASELINE_COMMIT`."""
    label = f"training in {STEP_COUNT} steps against {BASELINE_COMMIT}, dropouts = {dropouts}"
    root = BENCHMARK_DIRECTORY.parent
    archive = subprocess.run(
        ["git", "archive", BASELINE_COMMIT, "src", "benchmarks"], cwd=root, capture_output=True
    )
    if archive.returncode:
        yield Row(label, "skipped: this clone lacks the commit")
        return
    with contextlib.ExitStack() as stack:
        baseline_root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
            tar.extractall(baseline_root, filter="data")
        processes = []
        for tree in (root, baseline_root):
            process = subprocess.Popen(
                [sys.executable, "-c", _TIMING_SCRIPT, str(dropouts), str(STEP_COUNT)],
                cwd=tree,
                env=os.environ | {"PYTHONPATH": str(tree / "src")},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            processes.append(stack.enter_context(process))
            _time_training(process)  # warms it up
        medians = np.median([list(map(_time_training, processes)) for _ in range(COMPARISON_ROUNDS)], axis=0)
    for clock, (seconds, baseline_seconds) in zip(("wall", "CPU of all parties"), medians.T, strict=True):
        ratio = seconds / baseline_seconds
        yield Row(f"{label}, {clock}", f"{seconds:.2f} s", f"{baseline_seconds:.2f} s", f"{ratio:.2f}")


def _time_training(process: subprocess.Popen[str]) -> list[float]:
    assert process.stdin and process.stdout
    print(file=process.stdin, flush=True)
    return [float(seconds) for seconds in process.stdout.readline().split()]


def run_party() -> None:
    """Run the CLI with `STEP_COUNT` steps in a model's plan. This is the entry point of each party's process."""

    def plan_steps(step: Aggregate, *_: object, **__: object) -> WeightedAggregates:
        stages = [(60, 0.4), (STEP_COUNT - 60, 0.6)]
        return [(step, fraction / count) for count, fraction in stages for _ in range(count)]

    training._plan_steps = plan_steps
    cli.main()


def _measure_releases(study: veilsum.Study, label: str) -> Iterator[Row]:
    query_seconds = measure_wall_seconds(lambda: study.query("SELECT COUNT(*), AVG(x0) FROM data", 1), 21)
    yield Row(f"warm small query, {label}", f"{query_seconds * 1000:.0f} ms")
    training_seconds = measure_wall_seconds(
        lambda: study.train("logistic", target="y", features=FEATURES, epsilon=200, delta=1e-7), 3
    )
    step_count = _count_steps(study.charges[-1]["mechanism"])
    if step_count < STEP_COUNT:
        raise RuntimeError(f"Training took {step_count} steps; expected at least {STEP_COUNT}.")
    yield Row(
        f"training in {step_count} steps, {ROW_COUNT:,} rows × {len(FEATURES)}, {label}",
        f"{training_seconds:.2f} s",
    )


def _count_steps(mechanism: str) -> int:
    """Return the number of steps in a charge's `mechanism` text."""
    matches = [re.match(r"(\d+) steps of", part) for part in mechanism.split("; ")]
    return sum(int(match[1]) if match else 1 for match in matches)


@contextlib.contextmanager
def _open_deployed_study(dropouts: int) -> Iterator[veilsum.Study]:
    party_script = f"import sys; sys.path.insert(0, {str(BENCHMARK_DIRECTORY.parent)!r})\n"
    party_script += "from benchmarks.network import run_party; run_party()"
    with tempfile.TemporaryDirectory() as directory:
        path = _write_study(Path(directory), dropouts)
        with start_deployment(path, [sys.executable, "-c", party_script]):
            yield veilsum.Study.load(path, key=path.with_name("analyst.key"))


def _write_study(directory: Path, dropouts: int) -> Path:
    rng = np.random.default_rng(0)
    features = rng.normal(size=(ROW_COUNT, len(FEATURES)))
    labels = features[:, :5].sum(axis=1) + rng.logistic(size=ROW_COUNT) > 0
    table = np.column_stack([features, labels])
    header = ",".join([*FEATURES, "y"])

    text = 'name = "bench"\nunit = "row"\n[budget]\nepsilon = 1e6\ndelta = 0.01\n'
    text += f"[trust]\nsites_per_person = 1\ndropouts = {dropouts}\n[columns]\ny = {{ values = [0, 1] }}\n"
    text += "".join(f"{name} = {{ min = -4, max = 4 }}\n" for name in FEATURES)
    for site_index, site in enumerate(SITE_NAMES):
        site_rows = table[site_index :: len(SITE_NAMES)]
        np.savetxt(directory / f"{site}.csv", site_rows, "%.4g", ",", header=header, comments="")
        text += f'[sites.{site}]\ndata = "{site}.csv"\n'
    path = directory / "study.toml"
    path.write_text(text, encoding="utf-8")
    return path
