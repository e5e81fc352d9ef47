"""`grouping` with ten times the rows and people, under the same memory limit. It needs about 10 GB of disk."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.grouping import ROW_COUNT, UNIT_SETTINGS, measure_fastest, run_veilsum, write_parquet
from benchmarks.harness import Row


def run() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as directory:
        small_path = write_parquet(Path(directory), ROW_COUNT)
        large_path = write_parquet(Path(directory), 10 * ROW_COUNT)
        for unit_name in UNIT_SETTINGS:
            small_usage = measure_fastest(partial(run_veilsum, small_path, unit_name))
            large_usage = run_veilsum(large_path, unit_name)
            ratio = f"{large_usage.cpu / small_usage.cpu:.1f}x the time"
            yield Row(f"100M rows, by {unit_name}", str(large_usage), f"10M rows: {small_usage}", ratio)
