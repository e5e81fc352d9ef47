"""Classification tasks on public tables. The baseline is non-private scikit-learn on the pooled rows."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn import datasets
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import train_test_split

from benchmarks.studies import open_temporary_study


class Task(NamedTuple):
    """A table with the target in the column "y". Columns with `bounds` are numeric, and the others categorical."""

    frame: pd.DataFrame
    bounds: dict[str, tuple[float, float]]

    @property
    def features(self) -> list[str]:
        return [name for name in self.frame if name != "y"]

    def list_categories(self, name: str) -> list:
        return sorted(self.frame[name].dropna().unique().tolist())

    def declare_columns(self) -> str:
        """Return the [columns] table of a study file."""
        lines = [f"{name} = {{ min = {low}, max = {high} }}" for name, (low, high) in self.bounds.items()]
        for name in self.frame:
            if name not in self.bounds:
                lines.append(f"{name} = {{ values = {json.dumps(self.list_categories(name))} }}")
        return "\n".join(lines)

    def open_study(self, rows: pd.DataFrame, site_count: int = 0):
        """Return a context manager for a temporary study over `rows`."""
        return open_temporary_study(
            self.declare_columns(), {name: rows[name].to_numpy() for name in rows}, site_count
        )

    def generate_splits(self, split_count: int) -> Iterator[list[pd.DataFrame]]:
        """Yield stratified pairs of training and test rows."""
        for seed in range(split_count):
            yield train_test_split(self.frame, test_size=0.2, stratify=self.frame.y, random_state=seed)

    def widen_bounds(self) -> Task:
        """Return the task with each range 3 to 10 times as wide."""
        factors = np.random.default_rng(0).uniform(3, 10, len(self.bounds))
        bounds = {
            name: (low, low + (high - low) * factor)
            for (name, (low, high)), factor in zip(self.bounds.items(), factors, strict=True)
        }
        return self._replace(bounds=bounds)

    def build_design_matrix(self, train: pd.DataFrame) -> pd.DataFrame:
        """Encode all rows. Numbers are clipped, then standardized and imputed with the statistics of `train`."""
        categorical = [name for name in self.features if name not in self.bounds]
        design = pd.get_dummies(self.frame[self.features], columns=categorical, dummy_na=True, dtype=float)
        for name, bounds in self.bounds.items():
            clipped = design[name].clip(*bounds)
            training_values = clipped[train.index]
            design[name] = ((clipped - training_values.mean()) / (training_values.std() or 1)).fillna(0)
        return design

    def predict_baseline(self, train: pd.DataFrame, test: pd.DataFrame) -> np.ndarray:
        """Return scikit-learn's class probabilities for `test`."""
        design = self.build_design_matrix(train)
        model = LogisticRegression(max_iter=1000).fit(design.loc[train.index], train.y)
        return model.predict_proba(design.loc[test.index])


def compute_auc(test: pd.DataFrame, probabilities: np.ndarray) -> float:
    """Return the AUC, or with several classes the mean of the one-vs-rest AUCs."""
    scores = probabilities[:, 1] if probabilities.shape[1] == 2 else probabilities
    return float(roc_auc_score(test.y, scores, multi_class="ovr"))


def load_metabric(data_directory: Path) -> Task:
    table = pd.read_csv(data_directory / "metabric/brca_metabric_clinical_data.tsv", sep="\t")
    target = "Pam50 + Claudin-low subtype"
    table = table[table[target].isin(["LumA", "LumB", "Her2", "Basal"])]
    bounds = {
        "Age at Diagnosis": (20, 100),
        "Neoplasm Histologic Grade": (1, 3),
        "Tumor Size": (0, 100),
        "Lymph nodes examined positive": (0, 20),
    }
    return _build_task(table, table[target], bounds, ["ER Status", "PR Status", "HER2 Status", "Cellularity"])


def load_heart(data_directory: Path, *, complete: bool) -> Task:
    """Load the rows that have all ten features if `complete`, or else all rows, with a cholesterol of 0 as missing."""
    paths = sorted((data_directory / "heart").glob("processed.*.data"))
    table = pd.concat([pd.read_csv(path, header=None, na_values="?") for path in paths], ignore_index=True)
    table = table.dropna(subset=list(range(10))) if complete else table.replace({4: {0: np.nan}})
    bounds = {0: (20, 90), 3: (80, 220), 4: (0, 600), 7: (60, 220), 9: (-3, 7)}
    return _build_task(table, table[13] > 0, bounds, [1, 2, 5, 6, 8])


def load_adult(data_directory: Path) -> Task:
    options = {"header": None, "skipinitialspace": True, "na_values": "?", "comment": "|"}
    tables = [
        pd.read_csv(data_directory / "adult" / name, **options) for name in ("adult.data", "adult.test")
    ]
    table = pd.concat(tables, ignore_index=True)
    bounds = {0: (17, 90), 4: (1, 16), 10: (0, 20_000), 11: (0, 5000), 12: (1, 99)}
    return _build_task(table, table[14].str.startswith(">"), bounds, [1, 5, 6, 7, 8, 9])


def load_breast_cancer() -> Task:
    dataset = datasets.load_breast_cancer(as_frame=True)
    return _build_numeric_task(dataset.data, dataset.target)


def load_wine() -> Task:
    dataset = datasets.load_wine(as_frame=True)
    return _build_numeric_task(dataset.data, dataset.target)


def load_diabetes() -> Task:
    """Load the task of predicting whether the disease progressed more than the median."""
    dataset = datasets.load_diabetes(as_frame=True, scaled=False)
    return _build_numeric_task(dataset.data, dataset.target > dataset.target.median())


def _build_task(table: pd.DataFrame, target: pd.Series, bounds: dict, categorical: list) -> Task:
    """Select the columns in `bounds` and then those in `categorical`, and rename them x0, x1, …"""
    names = {source: f"x{index}" for index, source in enumerate([*bounds, *categorical])}
    frame = table[list(names)].rename(columns=names).assign(y=target).reset_index(drop=True)
    return Task(frame, {names[source]: column_bounds for source, column_bounds in bounds.items()})


def _build_numeric_task(table: pd.DataFrame, target: pd.Series) -> Task:
    """Bound each column by 0 and by its maximum, rounded up to one significant digit."""
    units = 10 ** np.floor(np.log10(table.max()))
    upper_bounds = np.ceil(table.max() / units) * units
    return _build_task(table, target, {name: (0, high) for name, high in upper_bounds.items()}, [])
