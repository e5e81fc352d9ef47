"""The accuracy and speed of private logistic regression, measured through the public calls."""

import time
from collections.abc import Iterator

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

import veilsum
from benchmarks import tasks
from benchmarks.harness import PUBLIC_DATA_DIRECTORY, Row
lazy from benchmarks.peers.opacus_logistic import train_with_opacus

# Epochs, batch size and learning rate.
OPACUS_SETTINGS = [(1, 256, 2), (2, 512, 3), (4, 512, 2), (8, 1024, 3), (16, 1024, 2)]
AUC_TOLERANCE = 0.0005


def train_logistic(
    task: tasks.Task, train: pd.DataFrame, *, epsilon: float, delta: float, site_count: int = 0
) -> tuple[veilsum.Model, float]:
    """Return a model, and the CPU seconds that all parties together spent training it."""
    with task.open_study(train, site_count) as study:
        study.query("SELECT COUNT(*) FROM data", 1)  # Load the tables before timing.
        start = time.process_time()
        model = study.train("logistic", target="y", features=task.features, epsilon=epsilon, delta=delta)
        return model, time.process_time() - start


def measure_auc(
    name: str, task: tasks.Task, site_count: int = 5, epsilon: float = 0.8, delta: float = 1e-7
) -> Row:
    splits = 3 * list(task.generate_splits(15)) if len(task.frame) < 10_000 else task.generate_splits(3)
    results = []
    for train, test in splits:
        model, seconds = train_logistic(task, train, epsilon=epsilon, delta=delta, site_count=site_count)
        private_auc = tasks.compute_auc(test, model.predict_proba(test))
        pooled_auc = tasks.compute_auc(test, task.predict_baseline(train, test))
        results.append((private_auc, pooled_auc, seconds))
    private_auc, pooled_auc, seconds = np.mean(results, axis=0)
    return Row(
        f"{name}, {site_count} sites, ε = {epsilon}, δ = {delta}",
        f"AUC {private_auc:.4f} in {seconds:.2f} s",
        f"pooled {pooled_auc:.4f}",
        f"{pooled_auc - private_auc:.4f} lost",
    )


def measure_accuracy(name: str, task: tasks.Task) -> Row:
    results = []
    for train, test in task.generate_splits(45):
        model, _ = train_logistic(task, train, epsilon=0.8, delta=1e-5)
        pooled_predictions = model.classes_[task.predict_baseline(train, test).argmax(axis=1)]
        results.append((np.mean(model.predict(test) == test.y), np.mean(pooled_predictions == test.y)))
    private_accuracy, pooled_accuracy = np.mean(results, axis=0)
    return Row(
        f"{name}, one table, ε = 0.8, δ = 1e-05",
        f"accuracy {private_accuracy:.4f}",
        f"pooled {pooled_accuracy:.4f}",
    )


def compare_with_opacus(task: tasks.Task, epsilon: float = 0.8, delta: float = 1e-7) -> Iterator[Row]:
    """Train Opacus for more and more epochs until it matches veilsum's AUC.

    Opacus gets features standardized at no privacy cost, and its best batch size and learning rate. The ratio counts
    only its training steps.
    """
    train, test = next(task.generate_splits(1))
    fits = [train_logistic(task, train, epsilon=epsilon, delta=delta) for _ in range(5)]
    auc = np.mean([tasks.compute_auc(test, model.predict_proba(test)) for model, _ in fits])
    median_seconds = np.median([seconds for _, seconds in fits])
    design = task.build_design_matrix(train)
    for epochs, batch_size, learning_rate in OPACUS_SETTINGS:
        weights, setup_seconds, training_seconds = train_with_opacus(
            design.loc[train.index].to_numpy(),
            train.y.to_numpy(),
            epochs,
            batch_size,
            learning_rate,
            epsilon,
            delta,
        )
        opacus_auc = roc_auc_score(test.y, design.loc[test.index] @ weights)
        yield Row(
            f"Adult, one table, ε = {epsilon}; Opacus for {epochs} epochs",
            f"AUC {auc:.4f} in {median_seconds:.2f} s",
            f"AUC {opacus_auc:.4f} in {training_seconds:.2f} s, after {setup_seconds:.2f} s of set-up",
            f"{training_seconds / median_seconds:.1f}x",
        )
        if opacus_auc >= auc - AUC_TOLERANCE:
            return


def run() -> Iterator[Row]:
    breast_cancer = tasks.load_breast_cancer()
    yield measure_accuracy("breast cancer", breast_cancer)
    yield measure_auc("breast cancer", breast_cancer, epsilon=0.6)
    yield measure_auc("breast cancer, loose bounds", breast_cancer.widen_bounds())
    yield measure_auc("wine", tasks.load_wine())
    yield measure_auc("diabetes", tasks.load_diabetes())
    data_directory = PUBLIC_DATA_DIRECTORY / "data"
    if not data_directory.is_dir():
        return
    metabric = tasks.load_metabric(data_directory)
    yield measure_auc("METABRIC", metabric)
    yield measure_auc("METABRIC, loose bounds", metabric.widen_bounds())
    yield measure_auc("heart, complete rows", tasks.load_heart(data_directory, complete=True), site_count=4)
    yield measure_auc("heart, all rows", tasks.load_heart(data_directory, complete=False), site_count=4)
    adult = tasks.load_adult(data_directory)
    yield measure_auc("Adult", adult)
    yield measure_auc("Adult, loose bounds", adult.widen_bounds())
    yield measure_auc("Adult", adult, delta=0)
    yield from compare_with_opacus(adult)
