"""`veilsum demo`: a five-site study on public data, beside the non-private results that only a demo may show."""

import contextlib
import csv
import importlib.resources
import itertools
import os
import statistics
import textwrap
from collections.abc import Callable, Generator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from veilsum import report, secagg
from veilsum.analyses.registry import load_study_config
from veilsum.analyses.regression.model import Model
from veilsum.cli import output
from veilsum.errors import BudgetExceeded, InputError
from veilsum.plan import Float64Array
from veilsum.protocol import messages
from veilsum.protocol.coordinator import Backend
from veilsum.results.base import Result
from veilsum.results.render import escape_text, render_text
from veilsum.results.table import NOISE_HEADING, Cell, ResultTable, format_estimate_cells
from veilsum.study import Study, backends
lazy from veilsum.cli.demo.console import run_console_demo
lazy from veilsum.cli.demo.deployment import start_deployment

SITE_NAMES = ("north", "south", "east", "west", "centre")
OBSERVED_SITE = SITE_NAMES[0]
LINE_WIDTH = 88
PURPOSE = (
    "Five sites describe their breast tumours and train a model that tells malignant from benign, without pooling "
    "their rows. This is a demonstration on public data, and the split into sites is artificial."
)

type TrafficReporter = Callable[[], str]
"""Describes what the coordinator has received from `OBSERVED_SITE`."""


class PatientTable(NamedTuple):
    """Tumour measurements, with a row of `values` and a `diagnosis` for each patient."""

    headers: list[str]
    values: Float64Array
    diagnosis: NDArray[np.str_]

    def select_rows(self, rows: NDArray[np.intp] | slice) -> PatientTable:
        return PatientTable(self.headers, self.values[rows], self.diagnosis[rows])

    def select_site(self, site_name: str) -> PatientTable:
        return self.select_rows(slice(SITE_NAMES.index(site_name), None, len(SITE_NAMES)))

    def to_columns(self) -> dict[str, Float64Array]:
        return dict(zip(self.headers, self.values.T, strict=True))

    def compute_auc(self, malignancy_scores: Float64Array) -> float:
        return float(roc_auc_score(self.diagnosis == "malignant", malignancy_scores))


def run_demo(output_directory: Path, network: bool, console: bool = False) -> None:
    """Write the study to `output_directory`, run it as a deployment or a dry run, and print each stage.

    With `console`, leave a deployment running instead, with a request that awaits approval.
    """
    patients, test_patients = load_train_test_split()
    study_path = write_demo_study(output_directory, patients)
    if console:
        run_console_demo(study_path, OBSERVED_SITE)
        return
    open_backend = _open_deployment if network else _open_dry_run
    with open_backend(study_path) as (backend, describe_traffic), output.show_release_progress() as progress:
        study = Study(load_study_config(study_path), backend, progress)
        summary, classifier = study.run().values()
        assert isinstance(summary, Result)
        assert isinstance(classifier, Model)
        output.print_heading(
            f"Five sites, {len(patients.values)} real breast tumours, a total budget of {study.total}"
        )
        print("The rows are scikit-learn's breast-cancer table; the split into sites is artificial.")
        print(textwrap.fill(summary.guarantee, LINE_WIDTH))
        row_count = len(patients.select_site(OBSERVED_SITE).values)
        output.print_heading(
            f"1. What the coordinator receives from {OBSERVED_SITE}, in place of its {row_count} rows",
            gap=True,
        )
        print(describe_traffic())
        print("Its sums carry a share of the noise, under masks that cancel only in the total.")
        _print_statistics(summary, patients)
        _print_model_scores(classifier, patients, test_patients)
        _print_budget_refusal(study)
    # The deployment has stopped, but each site's ledger holds the same charges and answers as the coordinator's.
    ledger_site = OBSERVED_SITE if network else None
    report_path = study_path.with_name("report.html")
    report.write(study_path, report_path, purpose=PURPOSE, site=ledger_site)
    relative_path = escape_text(os.path.relpath(study_path))
    site_option = f" --site {ledger_site}" if ledger_site else ""
    print(f"\nThe report for an ethics board: {escape_text(os.path.relpath(report_path))}")
    print(f"Edit {relative_path}, or try: veilsum budget {relative_path}{site_option}")


def load_train_test_split() -> tuple[PatientTable, PatientTable]:
    """Return the sites' patients and the held-out fifth. The split is deterministic."""
    dataset = load_breast_cancer()
    feature_mask = np.char.startswith(dataset.feature_names, "worst")
    patients = PatientTable(
        dataset.feature_names[feature_mask].tolist(),
        dataset.data[:, feature_mask],
        dataset.target_names[dataset.target],
    )
    train_indices, test_indices = train_test_split(
        np.arange(len(dataset.data)), test_size=0.2, stratify=dataset.target, random_state=0
    )
    return patients.select_rows(train_indices), patients.select_rows(test_indices)


def compute_non_private_auc(patients: PatientTable, test_patients: PatientTable) -> float:
    """Return the AUC on `test_patients` of an ordinary logistic regression fitted to `patients`."""
    model = make_pipeline(StandardScaler(), LogisticRegression())
    model.fit(patients.values, patients.diagnosis == "malignant")
    return test_patients.compute_auc(model.predict_proba(test_patients.values)[:, 1])


def write_demo_study(requested_directory: Path, patients: PatientTable) -> Path:
    """Write the study file and each site's CSV file, and return the study file's path."""
    directory = _create_output_directory(requested_directory)
    for site_name in SITE_NAMES:
        site_patients = patients.select_site(site_name)
        with (directory / f"{site_name}.csv").open("w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file)
            writer.writerow(["diagnosis", *site_patients.headers])
            for diagnosis, values in zip(site_patients.diagnosis, site_patients.values.tolist(), strict=True):
                writer.writerow([diagnosis, *values])
    study_path = directory / "study.toml"
    study_path.write_bytes(importlib.resources.files(__name__).joinpath("study.toml").read_bytes())
    return study_path


def _create_output_directory(requested_directory: Path) -> Path:
    """Create `requested_directory`, or a numbered one if it is not empty, so that no edit or ledger is overwritten."""
    numbered_directories = (
        Path(f"{requested_directory.resolve()}-{number}") for number in itertools.count(2)
    )
    candidates = itertools.chain([requested_directory], numbered_directories)
    try:
        directory = next(
            path for path in candidates if not path.exists() or (path.is_dir() and not any(path.iterdir()))
        )
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"The demo cannot write {requested_directory}: {error.strerror}. Choose a directory with --out."
        ) from None
    return directory


@contextlib.contextmanager
def _open_dry_run(study_path: Path) -> Generator[tuple[Backend, TrafficReporter]]:
    replies: list[bytes] = []

    def intercept_site(site_name: str, handler: backends.Handler) -> backends.Handler:
        def record_reply(message: bytes) -> bytes | None:
            reply = handler(message)
            replies.append(reply or b"")
            return reply

        return record_reply if site_name == OBSERVED_SITE else handler

    backend = backends.create_backend(load_study_config(study_path), interceptor=intercept_site)
    yield backend, lambda: _format_masked_sample(replies)


@contextlib.contextmanager
def _open_deployment(study_path: Path) -> Generator[tuple[Backend, TrafficReporter]]:
    with start_deployment(study_path) as client:

        def describe_traffic() -> str:
            byte_count = client.get_status().sites[OBSERVED_SITE].received_bytes
            return f"{byte_count:,} bytes over TLS on loopback. The coordinator and each site are separate processes."

        yield client, describe_traffic


def _format_masked_sample(replies: list[bytes]) -> str:
    """Return the first four elements of the first masked vector in `replies`, in hexadecimal."""
    responses = map(messages.decode_response, replies)
    vectors = (
        secagg.extract_masked_vector(response.body, np.uint64)
        for response in responses
        if isinstance(response, messages.Reply)
    )
    first_vector = next(vector for vector in vectors if vector is not None)
    return " ".join(f"{element:016x}" for element in first_vector[:4].tolist()) + " …"


def _print_statistics(summary: Result, patients: PatientTable) -> None:
    output.print_heading(
        f"2. Statistics, for ε = {summary.epsilon} (95% intervals, {summary.interval})", gap=True
    )
    rows = []
    for index, row in enumerate(summary.rows):
        if row["diagnosis"] is None:
            continue
        radii = patients.to_columns()["worst radius"][patients.diagnosis == row["diagnosis"]]
        cells: list[Cell] = [row["diagnosis"]]
        for name, true_value in {"n": str(len(radii)), "radius": f"{radii.mean():.1f}"}.items():
            noise_dominated = index in summary.mostly_noise.get(name, ())
            cells += format_estimate_cells(
                row[name], row[f"{name}_low"], row[f"{name}_high"], noise_dominated=noise_dominated
            )
            cells.append(true_value)
        rows.append(cells)
    header = ["diagnosis", "patients", NOISE_HEADING, "true", "mean radius", NOISE_HEADING, "true"]
    print(render_text([ResultTable(header, rows, numeric_columns=(1, 3, 4, 6))]))


def _print_model_scores(classifier: Model, patients: PatientTable, test_patients: PatientTable) -> None:
    output.print_heading(
        f"3. A model, for ε = {classifier.epsilon}: AUC on {len(test_patients.values)} held-out tumours",
        gap=True,
    )
    site_aucs = [compute_non_private_auc(patients.select_site(name), test_patients) for name in SITE_NAMES]
    private_scores = classifier.predict_proba(test_patients.to_columns())[:, 1]
    print(f"{statistics.fmean(site_aucs):.3f}  one site alone, no privacy (mean of five)")
    print(f"{test_patients.compute_auc(private_scores):.3f}  five sites together, private")
    print(f"{compute_non_private_auc(patients, test_patients):.3f}  all rows pooled, no privacy")


def _print_budget_refusal(study: Study) -> None:
    sql = "SELECT COUNT(*) FROM data WHERE radius > 30"
    output.print_heading(f"4. One more query: {sql}", gap=True)
    try:
        print(study.query(sql, epsilon=0.1))
    except BudgetExceeded as error:
        print(textwrap.fill(f"Refused: {error}", LINE_WIDTH))
