"""Compare the error of layered.toml and split.toml with that of the `enclave` and `distributed` trust models.

The data is Breast Cancer Wisconsin (Diagnostic), by Wolberg, Street and Mangasarian (UCI, CC BY 4.0), split among
five simulated hospitals. Each trial starts a new ledger, which is acceptable only because the data is public.

    python examples/layers/run.py [TRIALS]
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from sklearn.datasets import load_breast_cancer
from sklearn.metrics import roc_auc_score

import veilsum

EXAMPLE_DIRECTORY = Path(__file__).parent
TRIAL_COUNT = int(sys.argv[1]) if len(sys.argv) > 1 else 30
SITE_NAMES = ("north", "south", "east", "west", "centre")

dataset = load_breast_cancer()
columns = dict(zip(dataset.feature_names.tolist(), dataset.data.T, strict=True))
columns["diagnosis"] = dataset.target_names[dataset.target]
permutation = np.random.default_rng(0).permutation(len(dataset.data))
test_indices = permutation[:114]
train_indices = permutation[114:]


def select_rows(indices):
    return {name: cells[indices] for name, cells in columns.items()}


data_by_site = {
    name: select_rows(train_indices[index :: len(SITE_NAMES)]) for index, name in enumerate(SITE_NAMES)
}
radius = columns["worst radius"]
is_malignant = columns["diagnosis"] == "malignant"
true_means = [radius[train_indices][is_malignant[train_indices] == label].mean() for label in (False, True)]


def run_trial(study_toml):
    """Run the study, and return the model's test AUC and the mean squared error of the two mean radii."""
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "study.toml").write_text(study_toml, encoding="utf-8")
        releases = veilsum.Study.load(Path(directory, "study.toml"), data_by_site).run()
    auc = roc_auc_score(
        is_malignant[test_indices], releases["classifier"].predict_proba(select_rows(test_indices))[:, 1]
    )
    means = [row["radius"] for row in releases["sizes"].rows[:2]]
    return auc, np.mean(np.subtract(means, true_means) ** 2)


layered_toml = (EXAMPLE_DIRECTORY / "layered.toml").read_text(encoding="utf-8")
split_toml = (EXAMPLE_DIRECTORY / "split.toml").read_text(encoding="utf-8")
enclave_toml = split_toml.replace('trust = "local"\n', "")
configurations = {
    "four layers": layered_toml,
    "model local, statistics in the enclave": split_toml,
    "all in the enclave": enclave_toml,
    "all distributed": enclave_toml.replace('model = "enclave"', 'model = "distributed"'),
}
print(f"The enclave is simulated. Means of {TRIAL_COUNT} trials, with standard errors.")
print(f"{'':40}{'model AUC, ε = 0.2':22}RMSE of mean radius, ε = 0.6")
for name, study_toml in configurations.items():
    results = np.array([run_trial(study_toml) for _ in range(TRIAL_COUNT)])
    auc, mse = results.mean(axis=0)
    auc_standard_error, mse_standard_error = results.std(axis=0) / TRIAL_COUNT**0.5
    rmse = mse**0.5
    rmse_standard_error = mse_standard_error / 2 / rmse  # Delta method.
    print(f"{name:40}{auc:.3f} ± {auc_standard_error:<14.3f}{rmse:.3f} ± {rmse_standard_error:.3f}")
