"""Compare the errors that `veilsum plan` predicts with those of real releases on heights drawn from N(165, 8²)."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import veilsum
from benchmarks.harness import Row
from veilsum import threats

TRIAL_COUNT = 4000
MAX_TABLE_ROWS = 500_000
SITE_COUNT = 5
SIMULATED_ENCLAVE = '[enclave]\nplatform = "simulated"\n'
EXTRA_TRUST_SETTINGS = {
    "central": "",
    "local": "",
    "distributed": "",
    "enclave": SIMULATED_ENCLAVE,
    "layered": f"fallback_epsilon = 400\n{SIMULATED_ENCLAVE}",
}


def run() -> Iterator[Row]:
    for row_count in (2000, 50):
        for trust_model in EXTRA_TRUST_SETTINGS:
            with tempfile.TemporaryDirectory() as directory:
                yield from _compare_errors(Path(directory) / "study.toml", trust_model, row_count)


def _compare_errors(path: Path, trust_model: str, row_count: int) -> Iterator[Row]:
    """Treat each group of a release as one trial, with its own sample of `row_count` heights."""
    group_count = min(TRIAL_COUNT, MAX_TABLE_ROWS // row_count)
    heights = np.random.default_rng(0).normal(165, 8, (group_count, row_count)).clip(140, 190)
    study = _create_study(path, trust_model, heights)
    true_values = {
        "COUNT(*)": row_count,
        "SUM(height)": heights.sum(axis=1),
        "AVG(height)": heights.mean(axis=1),
    }
    for call, true_value in true_values.items():
        preview = threats.plan(path, row_count, sql=f"SELECT {call} AS v FROM data", epsilon=1)
        (predicted,) = (row for row in preview.errors if row["chosen"])
        sql = f"SELECT g, {call} AS v FROM data GROUP BY g"
        # The last row is the null group.
        estimates = [study.query(sql, 1).columns["v"][:-1] for _ in range(TRIAL_COUNT // group_count)]
        errors = np.array(estimates) - true_value
        mae = np.abs(errors).mean()
        rmse = np.sqrt(np.square(errors).mean())
        yield Row(
            f"{call}, {row_count:,} rows, {trust_model}, ε = 1: MAE and RMSE",
            f"{predicted['mae']:.3g} and {predicted['rmse']:.3g}",
            f"measured: {mae:.3g} and {rmse:.3g}",
            f"{predicted['mae'] / mae:.2f} and {predicted['rmse'] / rmse:.2f}",
        )


def _create_study(path: Path, trust_model: str, heights: np.ndarray) -> veilsum.Study:
    """Write a study file to `path`, and load it with one group for each row of `heights`."""
    text = 'name = "heights"\nunit = "row"\n[budget]\nepsilon = 100\n[columns]\nheight = { min = 140, max = 190 }\n'
    text += f"g = {{ values = {list(range(len(heights)))} }}\n"
    frame = {"height": heights.ravel(), "g": np.indices(heights.shape)[0].ravel()}
    if trust_model == "central":
        path.write_text(text, encoding="utf-8")
        return veilsum.Study.load(path, frame)
    text += "".join(f"[sites.s{index}]\n" for index in range(SITE_COUNT))
    text += f'[trust]\nmodel = "{trust_model}"\nsites_per_person = 1\n{EXTRA_TRUST_SETTINGS[trust_model]}'
    path.write_text(text, encoding="utf-8")
    frames_by_site = {
        f"s{index}": {name: values[index::SITE_COUNT] for name, values in frame.items()}
        for index in range(SITE_COUNT)
    }
    return veilsum.Study.load(path, frames_by_site)
