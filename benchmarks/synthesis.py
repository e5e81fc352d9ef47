"""The accuracy, speed and memory of synthesis at five sites, with ε = 1 and δ = 1e-9, beside AIM on one table.

dpmm needs Python 3.11. To include its AIM, set VEILSUM_AIM_PYTHON to an interpreter that has dpmm 0.1.9.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

import veilsum
from benchmarks import synthesis_tables as tables
from benchmarks.harness import BENCHMARK_DIRECTORY, PUBLIC_DATA_DIRECTORY, Row

DATA_DIRECTORY = PUBLIC_DATA_DIRECTORY / "data"


def score_rows(
    table: tables.Table, real: pd.DataFrame, test: pd.DataFrame, synthetic: pd.DataFrame
) -> list[float]:
    """Return the three distances, the AUC and the retained dependence of encoded rows."""
    distances = [tables.compute_mean_distance(real, synthetic, order) for order in (1, 2, 3)]
    auc = tables.compute_auc(synthetic, test, table.target)
    return [*distances, auc, tables.compute_retained_dependence(real, synthetic)]


def format_scores(scores: list[float]) -> str:
    return "TV {:.4f} / {:.4f} / {:.4f}, AUC {:.3f}, dependence {:.0%}".format(*scores)


def measure_accuracy(
    task: str, table: tables.Table, repeats: int, *, declares_bins: bool = False, names_target: bool = False
) -> Row:
    """Return the mean scores of `repeats` releases, beside those of real rows whose columns are shuffled apart."""
    train, test = table.split_rows()
    real, test = table.encode_rows(train), table.encode_rows(test)
    scores = []
    with tempfile.TemporaryDirectory() as directory:
        study = veilsum.Study.load(table.write_study(Path(directory), train, declares_bins=declares_bins))
        for _ in range(repeats):
            start = time.process_time()
            result = study.synthesize(epsilon=1, delta=1e-9, target=table.target if names_target else None)
            frame = result.to_pandas()
            seconds = time.process_time() - start
            scores.append([*score_rows(table, real, test, table.encode_rows(frame)), seconds])
    *mean_scores, seconds = np.mean(scores, axis=0)
    independent = real.apply(np.random.default_rng(0).permutation)
    return Row(
        f"{task}; {len(real):,} × {real.shape[1]}, mean of {repeats}",
        f"{format_scores(mean_scores)}, {seconds:.1f} s",
        f"independent columns: TV2 {tables.compute_mean_distance(real, independent, 2):.4f}; "
        f"real rows: AUC {tables.compute_auc(real, test, table.target):.3f}",
    )


def run_script(python: str, script_name: str, *arguments: object) -> dict:
    """Return the resource usage that a script in peers/ reports."""
    command = [python, BENCHMARK_DIRECTORY / "peers" / script_name, *map(str, arguments)]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return json.loads(output.splitlines()[-1])


def measure_speed(adult: tables.Table) -> Iterator[Row]:
    """Time loading, fitting and writing 39,073 rows in a fresh process, for Adult, for ten times Adult, and for AIM."""
    train, test = adult.split_rows()
    usages = {}
    for copy_count in (1, 10):
        with tempfile.TemporaryDirectory() as directory:
            path = adult.write_study(Path(directory), pd.concat([train] * copy_count), declares_bins=True)
            usage = run_script(sys.executable, "veilsum_synthesis.py", path, path.with_name("out.parquet"))
        usages[copy_count] = usage
        yield Row(f"Adult × {copy_count}", f"{usage['cpu']:.1f} CPU s, {usage['megabytes']:.0f} MB")
    if python := os.environ.get("VEILSUM_AIM_PYTHON"):
        real = adult.encode_rows(train)
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "rows.csv")
            real.to_csv(path, index=False)
            usage = run_script(python, "dpmm_aim.py", path)
            scores = score_rows(adult, real, adult.encode_rows(test), pd.read_csv(path)[real.columns])
        yield Row(
            "Adult against AIM",
            f"{usages[1]['cpu']:.1f} CPU s",
            f"{usage['cpu']:.0f} CPU s, {usage['megabytes']:.0f} MB, {format_scores(scores)}",
            f"{usage['cpu'] / usages[1]['cpu']:.0f}x",
        )


def measure_adult(adult: tables.Table) -> Iterator[Row]:
    yield measure_accuracy("Adult, bins declared", adult, 6, declares_bins=True)
    yield measure_accuracy(
        "Adult, bins declared, target named", adult, 3, declares_bins=True, names_target=True
    )
    yield measure_accuracy("Adult, only bounds declared", adult, 3)


def measure_other_tables(adult: tables.Table) -> Iterator[Row]:
    small_adult = adult._replace(frame=adult.frame.sample(3125, random_state=0))
    yield measure_accuracy("Adult, a sample", small_adult, 5, declares_bins=True)
    yield measure_accuracy("METABRIC", tables.load_metabric(DATA_DIRECTORY), 5)
    yield measure_accuracy("heart", tables.load_heart(DATA_DIRECTORY), 5)
    yield measure_accuracy("PUMS", tables.load_pums(DATA_DIRECTORY), 5)
    yield measure_accuracy("stroke trial", tables.load_stroke_trial(DATA_DIRECTORY), 2)
    yield measure_accuracy("generated", tables.generate_wide_table(), 1)


def run() -> Iterator[Row]:
    adult = tables.load_adult(DATA_DIRECTORY)
    yield from measure_adult(adult)
    yield from measure_other_tables(adult)
    yield from measure_speed(adult)
