"""Logistic regression through the public calls. The noise is real, so each tolerance is many standard deviations."""

import json

import msgspec
import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression

from benchmarks import tasks
from benchmarks.logistic import train_logistic
from tests import studies
from veilsum.config.fitted_model import FittedClassifier

BOUNDS = {"age": (0, 120), "cost": (0, 1e5), "level": (-50, 50)}


def generate_task(row_count, class_count=2, bounds=BOUNDS):
    """Return correlated and skewed features, well inside their bounds, and classes that follow a logistic model."""
    rng = np.random.default_rng(0)
    age_score, cost_score, level_score = rng.normal(size=(3, row_count))
    kind = rng.choice(["a", "b", "c"], row_count, p=[0.6, 0.3, 0.1])
    cost = np.exp(0.4 * age_score + 0.5 * cost_score)
    coefficients = np.array([[0, 1, -0.5], [0, -1, 0.5], [0, 0.5, 1], [0, 1, -1]])[:, :class_count]
    scores = np.column_stack([age_score, cost, level_score, kind == "b"]) @ coefficients
    labels = (scores + rng.gumbel(size=scores.shape)).argmax(axis=1)
    columns = {
        "age": 60 + 10 * age_score,
        "cost": 1000 * cost,
        "level": level_score - 7,
        "kind": kind,
        "y": labels,
    }
    return tasks.Task(pd.DataFrame(columns), bounds)


def measure_auc_loss(task, epsilon, delta, split_count, site_count=0, average=np.median):
    """Return scikit-learn's test AUC minus that of the private model, averaged over the splits."""
    losses = []
    for train, test in task.generate_splits(split_count):
        model, _ = train_logistic(task, train, epsilon=epsilon, delta=delta, site_count=site_count)
        baseline_auc = tasks.compute_auc(test, task.predict_baseline(train, test))
        losses.append(baseline_auc - tasks.compute_auc(test, model.predict_proba(test)))
    return average(losses)


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize("delta", [0, 1e-7])
def test_large_epsilon_gives_maximum_likelihood_estimate(class_count, delta):
    task = generate_task(4000, class_count)
    model, _ = train_logistic(task, task.frame, epsilon=1e6, delta=delta)
    design = pd.get_dummies(task.frame[task.features], drop_first=True, dtype=float)
    stddevs = design.std().to_numpy()
    design = (design - design.mean()) / stddevs
    oracle = LogisticRegression(alpha=1e-9, tol=1e-10).fit(design, task.frame.y)
    assert model.terms_ == ["age", "cost", "level", "kind = a", "kind = b", "kind = c", "kind = null"]
    reference_coded = np.hstack([model.coef_[:, :3], model.coef_[:, 4:6] - model.coef_[:, 3:4]])
    assert np.abs(reference_coded * stddevs - oracle.coef_).max() < 0.02
    assert np.abs(model.predict_proba(task.frame) - oracle.predict_proba(design)).mean() < 0.003
    assert not model.notes


@pytest.mark.parametrize("delta", [0, 1e-7])
def test_auc_approaches_scikit_learn_as_epsilon_grows(delta):
    task = tasks.load_breast_cancer()
    losses = [
        measure_auc_loss(task, epsilon, delta, split_count)
        for epsilon, split_count in ((1, 5), (10, 3), (1e6, 1))
    ]
    assert measure_auc_loss(task, 0.1, delta, split_count=5, average=np.mean) > losses[1]
    assert np.all(np.array(losses) < [0.2, 0.05, 0.003])


@pytest.mark.parametrize("bounds_factor", [1, 10, 100])
def test_auc_is_insensitive_to_loose_bounds(bounds_factor):
    bounds = {name: (low * bounds_factor, high * bounds_factor) for name, (low, high) in BOUNDS.items()}
    assert measure_auc_loss(generate_task(20_000, bounds=bounds), 0.8, 1e-7, split_count=5) < 0.01


def test_probabilities_are_calibrated_for_rare_class():
    task = generate_task(60_000)
    frame = task.frame[(task.frame.y == 0) | (task.frame.index % 10 == 0)]
    assert frame.y.mean() < 0.06
    models = [train_logistic(task, frame, epsilon=1, delta=1e-7)[0] for _ in range(5)]
    probabilities = np.mean([model.predict_proba(frame)[:, 1] for model in models], axis=0)
    for quintile in np.array_split(np.argsort(probabilities), 5):
        assert probabilities[quintile].mean() == pytest.approx(
            frame.y.iloc[quintile].mean(), rel=0.2, abs=0.011
        )


def test_auc_loss_on_metabric_across_five_sites(shared):
    assert (
        measure_auc_loss(tasks.load_metabric(shared / "data"), 0.8, 1e-7, split_count=11, site_count=5) < 0.03
    )


def test_auc_loss_when_hessian_is_barely_measurable(shared):
    assert measure_auc_loss(tasks.load_metabric(shared / "data"), 4, 1e-7, split_count=5) < 0.015


def test_rows_with_null_features_are_used(shared):
    task = tasks.load_heart(shared / "data", complete=False)
    assert task.frame.isna().any(axis=1).sum() > 250
    model, _ = train_logistic(task, task.frame, epsilon=1e6, delta=0)
    assert model.n == len(task.frame)
    baseline_auc = tasks.compute_auc(task.frame, task.predict_baseline(task.frame, task.frame))
    assert tasks.compute_auc(task.frame, model.predict_proba(task.frame)) > baseline_auc - 0.005


def test_null_targets_and_filtered_rows_are_skipped(tmp_path):
    rows = {
        "x": [0, 1] * 400,
        "y": ["n", "p"] * 100 + [None, "other"] * 100 + ["p", "n"] * 200,
        "keep": [1] * 400 + [0] * 400,
    }
    columns = 'x = { min = 0, max = 1 }\ny = { values = ["p", "n"] }\nkeep = { values = [0, 1] }'
    study = studies.load_study(tmp_path, rows=rows, columns=columns)
    model = study.train("logistic", target="Y", features=["X"], where="keep = 1", epsilon=1e6)
    assert model.classes_.tolist() == ["p", "n"]
    assert model.predict_proba({"x": [1, 0]}) == pytest.approx(np.eye(2), abs=0.05)


def test_stored_coefficients_reproduce_predictions():
    task = generate_task(2000, class_count=3)
    model, _ = train_logistic(task, task.frame, epsilon=5, delta=1e-7)
    stored = json.loads(json.dumps(model.to_dict()["model"]))
    assert json.loads(msgspec.json.encode(msgspec.convert(stored, FittedClassifier))) == stored
    assert (stored["analysis"], stored["version"], stored["classes"]) == ("logistic", 2, [0, 1, 2])
    terms = {term["name"]: term for term in stored["terms"]}
    row = {"age": [500], "cost": [1000], "level": [-np.inf], "kind": ["b"]}
    term_values = {"age": 120, "cost": 1000, "level": -50, "kind = b": 1}
    scores = stored["intercepts"] + sum(
        np.multiply(terms[name]["coefficients"], value) for name, value in term_values.items()
    )
    assert np.log(model.predict_proba(row)[0]) == pytest.approx(np.log(softmax(scores)))


@pytest.mark.parametrize("trust", studies.TRUST_MODELS.values(), ids=studies.TRUST_MODELS)
@pytest.mark.parametrize("delta", [0, 1e-7])
def test_model_of_few_rows_is_marked_noise_dominated(tmp_path, trust, delta):
    study = studies.load_study(tmp_path, budget="epsilon = 1\ndelta = 1e-6", **trust)
    features = ["age", "gain", "grade", "old"]
    models = [
        study.train("logistic", target="band", features=features, epsilon=0.1, delta=delta) for _ in range(7)
    ]
    assert sum("mostly noise" in note for model in models for note in model.notes) >= 3
    assert models[0].predict_proba(studies.ROWS).sum(axis=1) == pytest.approx(np.ones(6))


@pytest.mark.parametrize("where", ["age > 1000", "age = 30", "kind = 'a'", None])
@pytest.mark.parametrize("features", [["age"], ["grade"], ["age", "gain", "band"]])
def test_empty_constant_and_separable_tables_give_finite_coefficients(tmp_path, where, features):
    study = studies.load_study(tmp_path)
    for epsilon in (1e-3, 5, 1e11):
        model = study.train("logistic", target="kind", features=features, where=where, epsilon=epsilon)
        assert np.isfinite(model.coef_).all()
        assert model.predict_proba(studies.ROWS).sum(axis=1) == pytest.approx(np.ones(6))
