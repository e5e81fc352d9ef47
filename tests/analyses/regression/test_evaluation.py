"""Evaluation metrics: against scikit-learn and statsmodels without noise, and their coverage with noise."""

import msgspec
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from scipy.special import expit
from scipy.stats import binomtest
from sklearn import metrics
from statsmodels.duration.survfunc import SurvfuncRight
from statsmodels.miscmodels.ordinal_model import OrderedModel

import veilsum
from benchmarks import evaluation as simulation
from benchmarks import tasks
from tests import neighbours, studies
from veilsum.analyses import registry
from veilsum.analyses.regression.evaluation import EvaluationResult
from veilsum.study.study import submit_release

RELEASES = """
[releases.risk]
model = "logistic"
target = "kind"
features = ["age"]
where = "free < 4"
epsilon = 1e6
[releases.check]
analysis = "evaluation"
model = "risk"
where = "free >= 4"
epsilon = 1e6
"""
ROWS = {**studies.ROWS, "age": [30, 50, 35, 31, 55, 60], "kind": ["a", "b", "a", "a", "b", "a"]}


def train_and_evaluate(task, model_type, target, features):
    """Train on two folds, and return the model, its noiseless evaluation on the third fold, and that fold's rows."""
    frame = task.frame.assign(fold=task.frame.index % 3)
    with task._replace(frame=frame).open_study(frame) as study:
        model = study.train(
            model_type, target=target, features=features, where="fold > 0", epsilon=3, delta=1e-7
        )
        evaluation = study.evaluate(model, where="fold = 0", epsilon=1e8)
    return model, evaluation, frame[frame.fold == 0].dropna(subset=target)


def evaluate_exactly(name, **keys):
    """Return the noiseless evaluation of a model of the benchmark, its test rows and their scores."""
    model = simulation.MODELS[name]
    frame = pd.DataFrame(simulation.generate_rows(name, 1500, np.random.default_rng(0)))
    table = simulation.build_study_table() | {
        "columns": {column: simulation.COLUMNS[column] for column in frame}
    }
    study = veilsum.Study.from_dict(table, frame, directory=None)
    keys |= {"analysis": "evaluation", "model": msgspec.to_builtins(model), "epsilon": 1e9}
    return submit_release(study, EvaluationResult, keys), frame, model.intercepts[0] + 1.25 * frame.x


def assert_slope_matches(evaluation, fit, index):
    (row,) = (row for row in evaluation.rows if row["metric"] == "calibration_slope")
    stderr = np.asarray(fit.bse)[index]
    assert row["value"] == pytest.approx(np.asarray(fit.params)[index], abs=0.2 * stderr)
    # These limits invert a score test with a sandwich variance, and the oracle's are Wald's.
    limits = np.asarray(fit.conf_int())[index]
    assert [row["value_low"], row["value_high"]] == pytest.approx(limits, abs=0.5 * stderr)


def test_logistic_slope_and_curves_match_oracles():
    evaluation, frame, scores = evaluate_exactly("logistic")
    assert_slope_matches(evaluation, sm.Logit(frame.died, sm.add_constant(scores)).fit(disp=0), 1)
    risks = expit(scores)
    for point in evaluation.roc_curve:
        expected = (risks > point["threshold"]).groupby(frame.died).mean().tolist()
        assert [point["false_positive_rate"], point["true_positive_rate"]] == pytest.approx(
            expected, abs=0.003
        )
    assert len(evaluation.calibration) == 10
    for entry in evaluation.calibration:
        is_in_bin = (entry["predicted_from"] < risks) & (risks <= entry["predicted_to"])
        expected = risks[is_in_bin].mean(), frame.died[is_in_bin].mean()
        assert (entry["predicted"], entry["observed"]) == pytest.approx(expected, abs=0.001)
    assert [chart.name for chart in evaluation.build_charts()] == ["roc", "calibration"]


def test_ordinal_metrics_match_oracles():
    evaluation, frame, scores = evaluate_exactly("ordinal")
    fit = OrderedModel(frame.grade, scores.to_frame(), distr="logit").fit(method="bfgs", disp=0)
    assert_slope_matches(evaluation, fit, 0)
    errors = [(frame.grade > index) - expit(scores - cut) for index, cut in enumerate(simulation.THRESHOLDS)]
    assert evaluation.metrics["ranked_probability_score"] == pytest.approx(
        np.mean(np.square(errors)), abs=1e-4
    )
    concordance = np.greater.outer(*[scores.to_numpy()] * 2)[
        np.greater.outer(*[frame.grade.to_numpy()] * 2)
    ].mean()
    assert evaluation.metrics["concordance"] == pytest.approx(concordance, abs=0.001)


def test_poisson_metrics_match_oracles():
    evaluation, frame, scores = evaluate_exactly("poisson")
    model = sm.GLM(frame.amount, sm.add_constant(scores), sm.families.Poisson(), exposure=frame.time)
    assert evaluation.metrics["calibration_slope"] == pytest.approx(model.fit().params.iloc[1], abs=0.01)
    expected = np.exp(scores) * frame.time
    ratio = frame.amount.sum() / expected.sum()
    assert evaluation.metrics["observed_over_expected"] == pytest.approx(ratio, rel=0.002)
    error = metrics.mean_absolute_error(frame.amount, expected)
    assert evaluation.metrics["mean_absolute_error"] == pytest.approx(error, rel=0.002)
    entry = evaluation.calibration[4]
    rows = frame[np.exp(scores).between(entry["predicted_from"], entry["predicted_to"])]
    assert entry["observed"] == pytest.approx(rows.amount.sum() / rows.time.sum(), rel=0.002)


def test_cox_metrics_match_oracles():
    evaluation, frame, scores = evaluate_exactly("cox", horizon=1.5)
    assert_slope_matches(evaluation, sm.PHReg(frame.time, scores.to_frame(), frame.died).fit(), 0)
    times, is_event, scores = frame.time.to_numpy(), frame.died.to_numpy() == 1, scores.to_numpy()
    is_concordant = (scores[:, None] > scores)[is_event[:, None] & (times[:, None] < times)]
    assert evaluation.metrics["concordance"] == pytest.approx(is_concordant.mean(), abs=0.001)
    censoring = SurvfuncRight(times, ~is_event)
    uncensored = np.interp(np.minimum(times, 1.5), censoring.surv_times, censoring.surv_prob)
    weights = (is_event | (times > 1.5)) / uncensored
    risks = -np.expm1(-0.45 * np.exp(scores))
    expected = {
        "auc": metrics.roc_auc_score(times <= 1.5, risks, sample_weight=weights),
        "brier_score": metrics.brier_score_loss(times <= 1.5, risks, sample_weight=weights),
    }
    assert {name: evaluation.metrics[name] for name in expected} == pytest.approx(expected, abs=0.001)
    assert "by time = 1.5" in repr(evaluation)


@pytest.mark.parametrize(("name", "message"), [("cox", "at most 4"), ("logistic", "only to a Cox")])
def test_invalid_horizon_is_rejected(name, message):
    with pytest.raises(veilsum.QueryError, match=message):
        evaluate_exactly(name, horizon=5)


@pytest.mark.parametrize("dataset", ["heart", "metabric"])
def test_classification_metrics_match_scikit_learn(shared, dataset):
    is_binary = dataset == "heart"
    task = (
        tasks.load_heart(shared / "data", complete=False)
        if is_binary
        else tasks.load_metabric(shared / "data")
    )
    model, evaluation, test = train_and_evaluate(task, "logistic", "y", task.features)
    probabilities = model.predict_proba(test)
    is_correct = model.predict(test) == test.y
    residuals = test.y - probabilities[:, 1] if is_binary else is_correct - probabilities.max(axis=1)
    expected = {
        "auc": tasks.compute_auc(test, probabilities),
        "accuracy": is_correct.mean(),
        "calibration_gap": np.mean(residuals),
        "brier_score": metrics.brier_score_loss(test.y, probabilities),
    }
    assert {name: evaluation.metrics[name] for name in expected} == pytest.approx(expected, abs=0.001)

    wilson_interval = binomtest(is_correct.sum(), len(test)).proportion_ci(method="wilson")
    accuracy_row = evaluation.rows[1]
    assert (accuracy_row["value_low"], accuracy_row["value_high"]) == pytest.approx(wilson_interval, abs=1e-4)

    calibration_errors = []
    for entry in evaluation.calibration:
        predicted = probabilities[:, model.classes_.tolist().index(entry["class"])]
        is_in_bin = (entry["predicted_from"] < predicted) & (predicted <= entry["predicted_to"])
        calibration_errors.append(abs(np.mean(test.y[is_in_bin] == entry["class"]) - entry["observed"]))
    assert np.nanmedian(calibration_errors) < 0.01


def test_regression_metrics_match_scikit_learn(shared):
    task = tasks.load_heart(shared / "data", complete=False).widen_bounds()
    model, evaluation, test = train_and_evaluate(task, "linear", "x3", ["x0", "x2", "x6"])
    predictions = model.predict(test)
    assert evaluation.metrics["rmse"] == pytest.approx(
        metrics.root_mean_squared_error(test.x3, predictions), rel=1e-3
    )
    assert evaluation.metrics["r2"] == pytest.approx(metrics.r2_score(test.x3, predictions), abs=1e-3)
    assert evaluation.metrics["mean_error"] == pytest.approx(np.mean(test.x3 - predictions), abs=0.02)


@pytest.mark.parametrize("name", ["logistic", "linear", "poisson", "ordinal", "cox"])
def test_interval_coverage_and_width(name):
    true_metrics = simulation.compute_population_metrics(name, 60_000)
    for coverage, width in simulation.simulate_evaluation(name, 4000, 0.5, 30, true_metrics).values():
        assert coverage > 0.75
        assert width < (1.5 if name in ("linear", "poisson") else 0.3)


@pytest.mark.parametrize("name", ["poisson", "ordinal", "cox"])
@pytest.mark.parametrize("epsilon", [1e-3, 3, 1e11])
def test_degenerate_rows_give_storable_answers(name, epsilon):
    rng = np.random.default_rng(0)
    rows = simulation.generate_rows(name, 50, rng)
    for indices in ([], [0], [1] * 50):
        answer = simulation.evaluate_rows(
            name, {key: row[indices] for key, row in rows.items()}, epsilon, rng
        )
        assert registry.decode_answer(msgspec.json.encode(answer)) == answer


@pytest.mark.parametrize(
    "keys",
    [
        'model = "poisson"\ntarget = "age"\nexposure = "grade"',
        'model = "ordinal"\ntarget = "grade"',
        'model = "cox"\ntime = "age"\nevent = "old"\nstrata = "grade"',
    ],
    ids=["poisson", "ordinal", "cox"],
)
def test_sensitivity_holds_for_any_cells_and_parameters(tmp_path, keys):
    extra = f'[releases.model]\n{keys}\nfeatures = ["gain", "kind", "gain:kind"]\nepsilon = 1'
    unit = '{ column = "id", max_rows = 2 }'
    config = registry.load_study_config(studies.write_study(tmp_path, extra=extra, unit=unit))
    request = registry.build_release(None, {"analysis": "evaluation", "model": "model", "epsilon": 1}).request

    @settings(max_examples=6, phases=[Phase.generate])
    @given(data=st.data())
    def check_sensitivity(data):
        neighbours.check_sensitivity(config, request, data)

    check_sensitivity()


@pytest.mark.parametrize("trust", studies.TRUST_MODELS.values(), ids=studies.TRUST_MODELS)
def test_declared_evaluation_runs_after_its_model_and_is_replayed(tmp_path, trust):
    study = studies.load_study(tmp_path, rows=ROWS, extra=RELEASES, **trust)
    with pytest.raises(veilsum.QueryError, match="not been made yet"):
        study.evaluate("risk", epsilon=1)
    evaluation = study.run()["check"]
    assert (evaluation.metrics["auc"], evaluation.metrics["accuracy"]) == pytest.approx(
        (0.5, 2 / 3), abs=0.01
    )
    assert study.evaluate("risk", where="free >= 4", epsilon=1e6, name="check").replayed
    assert study.spent.epsilon == 2e6
    assert "calibration" in evaluation.to_dict()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('model = "risk"', 'model = "riks"', "Did you mean 'risk'"),
        (
            "[releases.risk]",
            '[releases.early]\nanalysis = "evaluation"\nmodel = "risk"\nepsilon = 1\n[releases.risk]',
            "declared later",
        ),
    ],
)
def test_run_with_invalid_evaluation_charges_nothing(tmp_path, old, new, message):
    study = studies.load_study(tmp_path, extra=RELEASES.replace(old, new))
    with pytest.raises(veilsum.StudyError, match=message):
        study.run()
    assert not study.charges


def test_model_from_another_study_requires_matching_categories(tmp_path):
    model = studies.load_study(tmp_path).train(
        "logistic", target="kind", features=["grade", "age"], epsilon=5
    )
    for old, new in (('["a", "b"]', '["b", "a"]'), ("[1, 2, 3]", "[1, 3, 2]")):
        reordered_study = studies.load_study(tmp_path, columns=studies.COLUMNS.replace(old, new))
        with pytest.raises(veilsum.QueryError, match="same order"):
            reordered_study.evaluate(model, epsilon=1)
        assert not reordered_study.charges
    matching_study = studies.load_study(
        tmp_path,
        rows=studies.ROWS | {"id": range(6)},
        unit='{ column = "id", max_rows = 2 }',
        budget="rho = 1\ndelta = 1e-6",
        sites=3,
    )
    assert len(pd.DataFrame(matching_study.evaluate(model, rho=0.5, name="once").rows)) == 5
    assert matching_study.evaluate(model, rho=0.5, name="once").replayed


@pytest.mark.parametrize(("model_type", "target"), [("logistic", "band"), ("linear", "gain")])
@pytest.mark.parametrize("where", ["age > 1000", "age = 30", None])
def test_empty_and_tiny_tables_give_metrics_within_range(tmp_path, model_type, target, where):
    study = studies.load_study(tmp_path)
    model = study.train(model_type, target=target, features=["grade"], epsilon=1e6)
    for epsilon in (1e-3, 1e11):
        evaluation = study.evaluate(model, where=where, epsilon=epsilon)
        assert all(
            -60 <= row["value_low"] <= row["value"] <= row["value_high"] <= 60 for row in evaluation.rows
        )
        assert "interval" in str(evaluation)
