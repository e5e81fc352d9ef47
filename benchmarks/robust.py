"""The AUC of plain and robust training when one of fifteen sites sends poisoned gradients."""

import contextlib
from collections.abc import Iterator
from unittest import mock

import numpy as np

from benchmarks import tasks
from benchmarks.harness import PUBLIC_DATA_DIRECTORY, Row
from veilsum.aggregates.regression import Statistic
from veilsum.protocol.executor import PlanExecution

TRAINING_OPTIONS = {
    "plain": {},
    "trimmed of 3": {"robust": True},
    "median of 5": {"robust": "median", "groups": 5},
}


@contextlib.contextmanager
def poison_site(site_name: str) -> Iterator[None]:
    """Make the site `site_name` multiply its share by −30 in every gradient step."""
    compute_honest_share = PlanExecution.compute_noisy_share

    def compute_poisoned_share(self: PlanExecution, step_index: int, parameters: np.ndarray) -> np.ndarray:
        share = compute_honest_share(self, step_index, parameters)
        is_gradient_step = parameters[0] == Statistic.GRADIENT
        if is_gradient_step and self._ledger.path.name.endswith(f".{site_name}.ledger"):
            return (share.view(np.int64) * -30).view(np.uint64)
        return share

    with mock.patch.object(PlanExecution, "compute_noisy_share", compute_poisoned_share):
        yield


def compare_methods(name: str, task: tasks.Task, epsilon: float, split_count: int) -> Iterator[Row]:
    aucs = {(method, is_attacked): [] for method in TRAINING_OPTIONS for is_attacked in (False, True)}
    for train, test in task.generate_splits(split_count):
        with task.open_study(train, site_count=15) as study:
            for method, is_attacked in aucs:
                with poison_site("s7") if is_attacked else contextlib.nullcontext():
                    model = study.train(
                        "logistic",
                        target="y",
                        features=task.features,
                        epsilon=epsilon,
                        delta=1e-7,
                        **TRAINING_OPTIONS[method],
                    )
                aucs[method, is_attacked].append(tasks.compute_auc(test, model.predict_proba(test)))
    baseline_auc = np.mean(aucs["plain", False])
    for method in TRAINING_OPTIONS:
        attacked_auc = np.mean(aucs[method, True])
        clean_auc = np.mean(aucs[method, False])
        yield Row(
            f"{name}, 15 sites, ε = {epsilon}, {method}",
            f"AUC {attacked_auc:.4f} poisoned, {clean_auc:.4f} not",
            f"plain, clean {baseline_auc:.4f}",
            f"{baseline_auc - attacked_auc:.4f} lost",
        )


def run() -> Iterator[Row]:
    data_directory = PUBLIC_DATA_DIRECTORY / "data"
    if data_directory.is_dir():
        yield from compare_methods("Adult", tasks.load_adult(data_directory), 0.8, 2)
        yield from compare_methods("METABRIC", tasks.load_metabric(data_directory), 0.8, 5)
        yield from compare_methods("METABRIC", tasks.load_metabric(data_directory), 3, 5)
