"""Measure the CPU time of an audit, and how close its bounds come to the claimed ε."""

import importlib.resources
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Row
from veilsum import audit

COUNT_STUDY = """
name = "count"
unit = "row"
budget = { epsilon = 1 }
columns = { age = { min = 20, max = 100 } }
releases.count = { sql = "SELECT COUNT(*) FROM data", epsilon = 1 }
"""


def run() -> Iterator[Row]:
    demo_study = (
        importlib.resources.files("veilsum.cli.demo").joinpath("study.toml").read_text(encoding="utf-8")
    )
    for name, study_text in (("a count", COUNT_STUDY), ("the demo", demo_study)):
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "study.toml")
            path.write_text(study_text, encoding="utf-8")
            start_time = time.process_time()
            report = audit.run(path)
            yield Row(f"audit {name}", f"{time.process_time() - start_time:.1f} CPU s")
        for verdict in report.verdicts:
            bounds = f"attack ≥ {verdict.lower_bound:.3f}, noise {verdict.noise_epsilon:.3f}"
            yield Row(f"ε of {verdict.release}, claimed {verdict.epsilon:g}", f"{bounds}: {verdict.status}")
