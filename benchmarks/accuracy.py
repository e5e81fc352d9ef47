"""RMSE and confidence interval coverage of a private mean, through the public API."""

import math
from collections.abc import Iterator

import numpy as np

from benchmarks.harness import Row
from benchmarks.studies import open_temporary_study

TRIAL_COUNT = 4000
ROW_COUNT = 2000


def run() -> Iterator[Row]:
    # Each group is an independent trial: the groups are disjoint, so each gets the full ε.
    values = np.random.default_rng(0).normal(165, 8, ROW_COUNT).clip(140, 190)
    data = {"trial": np.repeat(np.arange(TRIAL_COUNT), ROW_COUNT), "x": np.tile(values, TRIAL_COUNT)}
    columns = f"x = {{ min = 140, max = 190 }}\ntrial = {{ values = {list(range(TRIAL_COUNT))} }}"
    for site_count, noise_factor in ((0, 1.0), (5, math.sqrt(5 / 4))):
        with open_temporary_study(columns, data, site_count) as benchmark_study:
            sql = "SELECT AVG(x) AS x FROM data GROUP BY trial"
            rows = [row for _ in range(10) for row in benchmark_study.query(sql, 1).rows[:TRIAL_COUNT]]
        rmse = math.sqrt(np.mean([(row["x"] - values.mean()) ** 2 for row in rows]))
        coverage = np.mean([row["x_low"] <= values.mean() <= row["x_high"] for row in rows])
        setting = f"{site_count} sites" if site_count else "one table"
        task = f"mean of 2,000, ε = 1, {setting}"
        yield Row(task, f"RMSE {rmse:.4f}, coverage {coverage:.1%}", f"theory {0.025 * noise_factor:.4f}")
