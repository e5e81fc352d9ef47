"""The tables on which synthesis is measured, and the metrics that compare synthetic with real rows."""

import itertools
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import train_test_split

SITE_COUNT = 5
MAX_SCORED_MARGINALS = 500  # of each order; a table with more is scored on a fixed sample

ADULT_NAMES = [
    "age",
    "workclass",
    "fnlwgt",
    "education",
    "education_num",
    "marital_status",
    "occupation",
    "relationship",
    "race",
    "sex",
    "capital_gain",
    "capital_loss",
    "hours",
    "country",
    "income",
]
# Each list has the bounds at its ends.
ADULT_EDGES = {
    "age": [17, *range(20, 85, 5), 90],
    "fnlwgt": [*range(0, 500_000, 50_000), 1_500_000],
    "education_num": list(range(1, 18)),
    "capital_gain": [0, 1, 2000, 3000, 4000, 5000, 7000, 10_000, 15_000, 20_000, 50_000, 100_000],
    "capital_loss": [0, 1, 1000, 1500, 1750, 2000, 2250, 2500, 5000],
    "hours": [1, 10, 20, 30, 35, 40, 41, 46, 51, 61, 71, 99],
}


class Table(NamedTuple):
    """Real rows with a binary `target`. Columns with `edges` are numeric and are scored on those bins."""

    frame: pd.DataFrame
    edges: dict[str, list[float]]
    target: str

    def split_rows(self) -> list[pd.DataFrame]:
        """Return the stratified 80% that a synthesizer sees, and the rest."""
        return train_test_split(self.frame, test_size=0.2, stratify=self.frame[self.target], random_state=0)

    def list_values(self, name: str) -> list:
        return sorted(self.frame[name].dropna().unique().tolist())

    def write_study(self, directory: Path, rows: pd.DataFrame, *, declares_bins: bool = False) -> Path:
        """Write a study of `rows` at five sites. Numbers declare their bins if requested, or else only their bounds."""
        lines = ['name = "bench"', 'unit = "row"', "[budget]", "epsilon = 1e6", "delta = 0.1", "[columns]"]
        for name in self.frame:
            if name not in self.edges:
                declaration = f"values = {json.dumps(self.list_values(name))}"
            elif declares_bins:
                declaration = f"bins = {json.dumps(self.edges[name])}"
            else:
                declaration = f"min = {self.edges[name][0]}, max = {self.edges[name][-1]}"
            lines.append(f"{json.dumps(name)} = {{ {declaration} }}")
        lines += ["[trust]", "sites_per_person = 1"]
        for index in range(SITE_COUNT):
            rows.iloc[index::SITE_COUNT].to_parquet(directory / f"s{index}.parquet", index=False)
            lines += [f"[sites.s{index}]", f'data = "s{index}.parquet"']
        path = directory / "study.toml"
        path.write_text("\n".join(lines), encoding="utf-8")
        return path

    def encode_rows(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Return the index of each cell's bin or category. Null is the last."""
        codes = {}
        for name in self.frame:
            if name in self.edges:
                values = rows[name].astype(float)
                bins = np.digitize(values, self.edges[name][1:-1])
                codes[name] = np.where(values.isna(), len(self.edges[name]) - 1, bins)
            else:
                categories = pd.Index(self.list_values(name))
                codes[name] = categories.get_indexer(rows[name]) % (len(categories) + 1)
        return pd.DataFrame(codes)


def compute_mean_distance(real: pd.DataFrame, synthetic: pd.DataFrame, order: int) -> float:
    """Return the mean total-variation distance over the marginals of `order` encoded columns."""
    codes = np.vstack([real, synthetic]).T.copy()
    weights = np.repeat([1 / len(real), -1 / len(synthetic)], [len(real), len(synthetic)])
    sizes = codes.max(axis=1) + 1
    marginals = np.array(list(itertools.combinations(range(len(codes)), order)))
    distances = [
        np.abs(np.bincount(np.ravel_multi_index(codes[indices], sizes[indices]), weights)).sum() / 2
        for indices in np.random.default_rng(0).permutation(marginals)[:MAX_SCORED_MARGINALS]
    ]
    return float(np.mean(distances))


def compute_retained_dependence(real: pd.DataFrame, synthetic: pd.DataFrame) -> float:
    """Return the synthetic rows' distance from independence over the real rows', in the ten most dependent pairs."""

    def compute_dependence(rows: pd.DataFrame, pair: tuple[str, str]) -> float:
        first, second = (rows[name].to_numpy() for name in pair)
        shape = (first.max() + 1, second.max() + 1)
        table = np.bincount(first * shape[1] + second, minlength=shape[0] * shape[1]).reshape(shape) / len(
            rows
        )
        return float(np.abs(table - np.outer(table.sum(axis=1), table.sum(axis=0))).sum())

    dependences = {pair: compute_dependence(real, pair) for pair in itertools.combinations(real, 2)}
    strongest = sorted(dependences, key=dependences.get)[-10:]
    return float(np.mean([compute_dependence(synthetic, pair) / dependences[pair] for pair in strongest]))


def compute_auc(train: pd.DataFrame, test: pd.DataFrame, target: str) -> float:
    """Return the AUC on `test` of gradient boosting that is trained on the encoded rows `train`."""
    model = HistGradientBoostingClassifier(random_state=0).fit(train.drop(columns=target), train[target])
    return float(roc_auc_score(test[target], model.predict_proba(test.drop(columns=target))[:, 1]))


def load_adult(data_directory: Path) -> Table:
    options = {"names": ADULT_NAMES, "skipinitialspace": True, "comment": "|"}
    tables = [
        pd.read_csv(data_directory / "adult" / name, **options) for name in ("adult.data", "adult.test")
    ]
    frame = pd.concat(tables, ignore_index=True)
    return Table(frame.assign(income=frame.income.str.rstrip(".")), ADULT_EDGES, "income")


def load_heart(data_directory: Path) -> Table:
    names = [
        "age",
        "sex",
        "cp",
        "trestbps",
        "chol",
        "fbs",
        "restecg",
        "thalach",
        "exang",
        "oldpeak",
        "slope",
        "ca",
        "thal",
        "num",
    ]
    paths = sorted((data_directory / "heart").glob("processed.*.data"))
    frame = pd.concat([pd.read_csv(path, names=names, na_values="?") for path in paths], ignore_index=True)
    frame = frame.assign(num=frame.num > 0, chol=frame.chol.replace(0, np.nan))
    bounds = {
        "age": (20, 90),
        "trestbps": (80, 220),
        "chol": (0, 600),
        "thalach": (60, 220),
        "oldpeak": (-3, 7),
    }
    return _build_table(frame, bounds, "num")


def load_metabric(data_directory: Path) -> Table:
    """Load the 29 columns that are neither ids nor constant."""
    frame = pd.read_csv(data_directory / "metabric/brca_metabric_clinical_data.tsv", sep="\t")
    constant_names = ["Study ID", "Number of Samples Per Patient", "Sample Type", "Cancer Type"]
    frame = frame.drop(columns=["Patient ID", "Sample ID", *constant_names])
    frame["ER Status"] = frame["ER Status"] == "Positive"
    bounds = {
        "Age at Diagnosis": (20, 100),
        "Lymph nodes examined positive": (0, 50),
        "Mutation Count": (0, 100),
        "Nottingham prognostic index": (1, 8),
        "Overall Survival (Months)": (0, 360),
        "Tumor Size": (0, 200),
    }
    return _build_table(frame, bounds, "ER Status")


def load_stroke_trial(data_directory: Path) -> Table:
    """Load the trial with its hospital number, which has hundreds of values."""
    frame = pd.read_csv(data_directory / "ist/ist.csv")
    return _build_table(
        frame, {"RDELAY": (0, 48), "AGE": (16, 100), "RSBP": (60, 300), "TD": (0, 1000)}, "ID14"
    )


def load_pums(data_directory: Path) -> Table:
    frame = pd.read_csv(data_directory / "pums/PUMS.csv")
    return _build_table(frame, {"age": (0, 100), "income": (0, 500_000)}, "married")


def generate_wide_table(row_count: int = 50_000, column_count: int = 100) -> Table:
    """Generate numeric, binary and categorical columns. Each is correlated with a random earlier one."""
    rng = np.random.default_rng(0)
    latents = rng.standard_normal((column_count, row_count))
    for index in range(1, column_count):
        correlation = rng.uniform(0.2, 0.9)
        latents[index] = (
            correlation * latents[rng.integers(index)] + (1 - correlation**2) ** 0.5 * latents[index]
        )
    columns = {}
    bounds = {}
    for index, latent in enumerate(latents):
        name = f"x{index}"
        if index % 3 == 0:
            columns[name] = latent > rng.uniform(-1, 1)
        elif index % 3 == 1:
            columns[name] = (50 + 10 * latent).clip(0).round(1)
            bounds[name] = (0, 200)
        else:
            columns[name] = rng.permutation(list("abcdef"))[np.digitize(latent, [-1.2, -0.6, 0, 0.6, 1.2])]
    return _build_table(pd.DataFrame(columns), bounds, "x0")


def _build_table(frame: pd.DataFrame, bounds: dict[str, tuple[float, float]], target: str) -> Table:
    """Score each number on its quintiles, which no synthesizer is told."""
    edges = {
        name: [low, *np.unique(frame[name].quantile([0.2, 0.4, 0.6, 0.8])).tolist(), high]
        for name, (low, high) in bounds.items()
    }
    return Table(frame, edges, target)
