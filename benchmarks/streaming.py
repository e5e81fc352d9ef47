"""Peak memory of a logistic regression with five features on 5M rows, each in a new process, loading included."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import duckdb

from benchmarks.harness import Row, isolate_spending_record

ROW_COUNT = 5_000_000
FEATURES = "abcde"
PERSON_UNIT = '{ column = "id", max_rows = 3 }'
CASES = {
    "Parquet": ("rows.parquet", '"row"'),
    "CSV": ("rows.csv", '"row"'),
    "Parquet, three rows for each person": ("rows.parquet", PERSON_UNIT),
}
PROGRAM = f"""
import re, sys, time, pathlib, veilsum
veilsum.Study.load(sys.argv[1]).train("logistic", target="y", features={list(FEATURES)}, epsilon=1, delta=1e-7)
print(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1], time.process_time())
"""


def run() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        features = ", ".join(f"round(random(), 4) AS {feature}" for feature in FEATURES)
        rows = duckdb.sql(
            f"SELECT range // 3 AS id, {features}, (random() < a)::INT AS y FROM range({ROW_COUNT})"
        )
        rows.write_parquet(str(directory / "rows.parquet"))
        rows.write_csv(str(directory / "rows.csv"))
        for label, (file_name, unit) in CASES.items():
            yield Row(
                f"logistic regression, 5M rows, {label}", measure_training(directory / file_name, unit), ""
            )


def measure_training(data_path: Path, unit: str) -> str:
    """Return the peak resident memory and the CPU time of a process that trains on `data_path`. Linux only."""
    columns = "".join(f"{feature} = {{ min = 0, max = 1 }}\n" for feature in FEATURES)
    with tempfile.TemporaryDirectory() as name, isolate_spending_record():
        study_path = Path(name, "study.toml")
        study_path.write_text(
            f'name = "streaming"\nunit = {unit}\ndata = "{data_path}"\n[budget]\nepsilon = 1\ndelta = 1e-7\n'
            f"[columns]\ny = {{ values = [0, 1] }}\n{columns}"
        )
        command = [sys.executable, "-c", PROGRAM, study_path]
        kibibytes, seconds = subprocess.check_output(command, text=True).split()
    return f"{int(kibibytes) * 1024 / 1e6:.0f} MB, {float(seconds):.0f} CPU s"
