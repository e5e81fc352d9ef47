"""The error of quantiles, variances and means with estimated bounds, and the running time of a median."""

import math
import tempfile
from collections.abc import Iterator
from pathlib import Path

import duckdb
import numpy as np

import veilsum
from benchmarks.harness import Row, measure_cpu_seconds
from benchmarks.studies import open_temporary_study

ROWS_PER_SAMPLE = 2000
SAMPLE_COUNT = 1000
RANGE_TRIAL_COUNT = 100
TIMING_ROW_COUNT = 10_000_000
STATISTICS = {
    "median": ("MEDIAN(x)", lambda x: np.median(x, axis=1)),
    "90th percentile": ("QUANTILE(x, 0.9)", lambda x: np.quantile(x, 0.9, axis=1)),
    "99th percentile": ("QUANTILE(x, 0.99)", lambda x: np.quantile(x, 0.99, axis=1)),
    "variance": ("VARIANCE(x)", lambda x: np.var(x, axis=1, ddof=1)),
}


def run() -> Iterator[Row]:
    samples = np.random.default_rng(0).normal(165, 8, (SAMPLE_COUNT, ROWS_PER_SAMPLE))
    for site_count in (0, 5):
        yield from _measure_errors(samples.clip(140, 190), site_count)
        yield _measure_mean_with_estimated_range(samples[0], site_count)
    yield from _measure_median_times()


def _describe_setting(site_count: int) -> str:
    return f"ε = 1, {f'{site_count} sites' if site_count else 'one table'}"


def _format_rmse(errors: object) -> str:
    return f"RMSE {math.sqrt(np.mean(np.square(errors))):.3f}"


def _measure_errors(samples: np.ndarray, site_count: int) -> Iterator[Row]:
    # Each group is an independent trial with its own sample. Groups are disjoint, so each gets the whole ε.
    frame = {"trial": np.repeat(np.arange(SAMPLE_COUNT), ROWS_PER_SAMPLE), "x": samples.ravel()}
    columns = f"x = {{ min = 140, max = 190 }}\ntrial = {{ values = {list(range(SAMPLE_COUNT))} }}"
    with open_temporary_study(columns, frame, site_count) as loaded_study:
        for name, (call, compute_exact) in STATISTICS.items():
            sql = f"SELECT {call} AS x FROM data GROUP BY trial"
            truth = np.tile(compute_exact(samples), 3)
            rows = [row for _ in range(3) for row in loaded_study.query(sql, 1).rows[:SAMPLE_COUNT]]
            value, low, high = (np.array([row[key] for row in rows]) for key in ("x", "x_low", "x_high"))
            coverage = np.mean((low <= truth) & (truth <= high))
            width = np.median(high - low)
            measurement = f"{_format_rmse(value - truth)}, coverage {coverage:.1%}, width {width:.2f}"
            yield Row(f"{name} of 2,000, {_describe_setting(site_count)}", measurement)


def _measure_mean_with_estimated_range(values: np.ndarray, site_count: int) -> Row:
    estimated_range_errors = []
    loose_bounds_errors = []
    with open_temporary_study("x = { min = 0, max = 1000 }", {"x": values}, site_count) as loaded_study:
        for trial in range(RANGE_TRIAL_COUNT):
            finding = loaded_study.find("range", "x", epsilon=0.3, name=f"range {trial}")
            estimated_range_errors.append(
                loaded_study.mean("x", epsilon=0.7, using=finding).rows[0]["mean"] - values.mean()
            )
            loose_bounds_errors.append(loaded_study.mean("x", epsilon=1).rows[0]["mean"] - values.mean())
    job = f"range (0.3) then mean (0.7) of 2,000, bounds 0 to 1,000, {_describe_setting(site_count)}"
    return Row(
        job, _format_rmse(estimated_range_errors), f"without the range: {_format_rmse(loose_bounds_errors)}"
    )


def _measure_median_times() -> Iterator[Row]:
    """Measure CPU time from a Parquet file, loading included. Nearly all values differ, which is the slow case."""
    with tempfile.TemporaryDirectory() as directory:
        data_path = Path(directory, "data.parquet")
        study_path = Path(directory, "study.toml")
        select_list = "i % 1000 AS g, 140 + 25 * (random() + random()) AS x"
        duckdb.sql(f"SELECT {select_list} FROM range({TIMING_ROW_COUNT}) AS t(i)").write_parquet(
            str(data_path)
        )
        study_path.write_text(
            'name = "bench"\nunit = "row"\ndata = "data.parquet"\n[budget]\nepsilon = 1e9\n[columns]\n'
            f"x = {{ min = 140, max = 190 }}\ng = {{ values = {list(range(1000))} }}\n",
            encoding="utf-8",
        )
        for job_suffix, clause in (("", ""), (", 1,000 groups", " GROUP BY g")):
            yield _measure_query_time(
                f"median of 10M rows{job_suffix}",
                study_path,
                data_path,
                f"SELECT MEDIAN(x) FROM data{clause}",
            )


def _measure_query_time(job: str, study_path: Path, data_path: Path, sql: str) -> Row:
    veilsum_seconds = measure_cpu_seconds(lambda: veilsum.Study.load(study_path).query(sql, 1), 2)
    duckdb_seconds = measure_cpu_seconds(
        lambda: duckdb.read_parquet(str(data_path)).query("data", sql).fetchall(), 2
    )
    return Row(
        job,
        f"{veilsum_seconds:.2f} CPU s",
        f"DuckDB, not private: {duckdb_seconds:.2f} CPU s",
        f"{veilsum_seconds / duckdb_seconds:.1f}× its time",
    )
