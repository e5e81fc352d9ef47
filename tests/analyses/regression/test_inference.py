"""Every family's coefficients and intervals: against statsmodels without noise, and against the true values with it."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy.stats import norm

import veilsum
from benchmarks.model_runner import ModelRunner
from benchmarks.model_scenarios import OUTCOME_COLUMNS, simulate_scenario
from veilsum import InputError, QueryError
from veilsum.plan import NoisyAggregate

for_every_family = pytest.mark.parametrize("family", OUTCOME_COLUMNS)


def open_study(columns, frame, unit="row"):
    config = {"name": "models", "unit": unit, "budget": {"epsilon": 1e12, "delta": 0.5}, "columns": columns}
    return veilsum.Study.from_dict(config, frame, directory=None)


def train_without_noise(scenario, **keys):
    keys = scenario.keys | keys
    return open_study(scenario.columns, scenario.frame).train(keys.pop("model"), **keys, epsilon=1e7)


def measure_intervals(scenario, trial_count, **keys):
    """Return the coefficient and the ends of its interval, shaped (3, trials, terms). The noise is seeded."""
    runner = ModelRunner(scenario.columns, **scenario.keys | keys)
    rng = np.random.default_rng(0)
    trials = []
    for _ in range(trial_count):
        effects = {effect.term: effect for effect in runner.fit(scenario.draw_rows(rng), rng).effects}
        trials.append(
            [
                (effects[term].coefficient, *(effects[term].interval or (-np.inf, np.inf)))
                for term in scenario.true_coefficients
            ]
        )
    return np.moveaxis(trials, 2, 0)


@for_every_family
def test_large_epsilon_matches_statsmodels_and_survives_a_model_file(family, tmp_path):
    scenario = simulate_scenario(family, 1500)
    model = train_without_noise(scenario)
    pooled = scenario.fit_pooled()
    table = model.to_pandas().set_index("term").loc[pooled.index]
    assert ((table.coefficient - pooled.coefficient) / pooled.stderr).abs().max() < 0.1
    stderrs = (table.coefficient_high - table.coefficient_low) / 3.92
    assert stderrs.to_numpy() == pytest.approx(pooled.stderr.to_numpy(), rel=0.1)
    assert table.p_value.to_numpy() == pytest.approx(
        2 * norm.sf(table.coefficient.abs() / stderrs), abs=0.003
    )
    assert model.n == 1500
    assert model.events == (scenario.frame.y.sum() if family in ("logistic", "poisson", "cox") else None)
    assert "n = 1,500" in str(model)

    model.save(tmp_path / "model.json")
    loaded = veilsum.Model.load(tmp_path / "model.json")
    assert loaded.rows == model.rows
    assert np.array_equal(loaded.predict(scenario.frame), model.predict(scenario.frame))
    if family == "poisson":
        assert model.predict(scenario.frame).sum() == pytest.approx(scenario.frame.y.sum(), rel=0.005)
    if family == "ordinal":
        proportions = np.bincount(scenario.frame.y) / 1500
        assert model.predict_proba(scenario.frame).mean(axis=0) == pytest.approx(proportions, abs=0.005)


def test_stratified_cox_model_matches_statsmodels_and_predicts_survival():
    scenario = simulate_scenario("cox", 1200)
    scenario = scenario._replace(keys=scenario.keys | {"features": ["arm", "age"], "strata": "stage"})
    model = train_without_noise(scenario)
    pooled = scenario.fit_pooled()
    assert [row["hazard_ratio"] for row in model.rows] == pytest.approx(
        np.exp(pooled.coefficient).tolist(), rel=0.01
    )
    frame = scenario.frame
    # Nobody is censored before 12 months.
    predicted = pd.Series(model.predict_survival(frame, [12])[:, 0]).groupby(frame.stage).mean()
    assert predicted.tolist() == pytest.approx(
        (frame.months > 12).groupby(frame.stage).mean().tolist(), abs=0.015
    )
    with pytest.raises(InputError, match="within the bounds of months"):
        model.predict_survival(frame, [121])


@pytest.mark.parametrize(
    ("features", "formula"),
    [
        (["arm", "age", "arm:age"], "C(arm) * age"),
        (["arm", "arm:stage"], "C(arm) + C(arm):C(stage)"),
        (["arm:stage"], "C(arm):C(stage)"),
        (["age", "age:marker"], "age + age:marker"),
        (["age:stage"], "age:C(stage)"),
    ],
)
def test_interactions_span_the_same_model_as_a_formula(features, formula):
    scenario = simulate_scenario("linear", 800)
    model = train_without_noise(
        scenario, features=features, reference={"arm": 1} if "arm" in features else None
    )
    oracle = smf.ols(f"y ~ {formula}", scenario.frame).fit()
    assert len(model.rows) == len(oracle.params)
    assert model.predict(scenario.frame) == pytest.approx(oracle.fittedvalues.to_numpy(), abs=0.01)
    assert not model.prediction_only


def test_reference_and_confidence_level_match_statsmodels():
    scenario = simulate_scenario("linear", 800)
    model = train_without_noise(scenario, features=["stage", "age"], reference={"STAGE": "2"}, confidence=0.8)
    oracle = smf.ols("y ~ C(stage, Treatment(2)) + age", scenario.frame).fit(cov_type="HC1", use_t=True)
    table = model.to_pandas()
    assert table.term.tolist() == ["intercept", "stage = 0", "stage = 1", "age"]
    limits = table[["coefficient_low", "coefficient_high"]].to_numpy()
    assert np.abs((limits - oracle.conf_int(0.2).to_numpy()) / oracle.bse.to_numpy()[:, None]).max() < 0.05
    assert "80% confidence interval" in model.table()


def test_variance_is_clustered_by_person():
    scenario = simulate_scenario("linear", 1600)
    ids = np.arange(1600) // 4
    frame = scenario.frame.assign(
        id=ids, arm=ids % 2, y=scenario.frame.y + np.random.default_rng(1).normal(size=400)[ids]
    )
    study = open_study(scenario.columns, frame, {"column": "id", "max_rows": 4})
    table = study.train("linear", target="y", features=["arm", "age"], epsilon=1e8).to_pandas()
    oracle = smf.ols("y ~ arm + age", frame).fit(cov_type="cluster", cov_kwds={"groups": ids})
    stderrs = (table.coefficient_high - table.coefficient_low) / 3.92
    assert stderrs.to_numpy() == pytest.approx(oracle.bse.to_numpy(), rel=0.03)


@pytest.mark.parametrize("is_category", [False, True])
def test_missing_feature_leaves_correlated_coefficient_unbiased(is_category):
    rng = np.random.default_rng(0)
    x, z = rng.multivariate_normal([0, 0], [[1, 0.7], [0.7, 1]], 10_000).T
    z = 1.0 * (z > 0) if is_category else z
    frame = pd.DataFrame(
        {"x": x, "z": np.where(rng.random(10_000) < 0.3, np.nan, z), "y": x + z + rng.normal(size=10_000)}
    )
    bounds = {"min": -10, "max": 10}
    study = open_study({"x": bounds, "y": bounds, "z": {"values": [0, 1]} if is_category else bounds}, frame)
    imputed, dropped = (
        study.train("linear", target="y", features=["x", "z"], missing=missing, epsilon=1e7)
        for missing in ("impute", "drop")
    )
    assert (imputed.n, dropped.n) == (10_000, frame.z.count())
    assert [imputed.rows[1]["coefficient"], dropped.rows[1]["coefficient"]] == pytest.approx([1, 1], abs=0.04)
    assert "imputed by regression" in str(imputed)
    assert "were dropped" in str(dropped)
    # Predictions impute too, so they follow x through z.
    slope = np.diff(imputed.predict({"x": [0, 1], "z": [None, None]}))[0]
    assert slope == pytest.approx(np.polyfit(x, frame.y, 1)[0], abs=0.04)


@for_every_family
def test_noisy_intervals_cover_and_are_nearly_as_narrow_as_pooled_ones(family):
    scenario = simulate_scenario(family, 8000)
    _, lows, highs = measure_intervals(scenario, 8, epsilon=1, delta=1e-7)
    truth = np.array(list(scenario.true_coefficients.values()))
    assert np.mean((lows <= truth) & (truth <= highs)) > 0.8
    _, exact_lows, exact_highs = measure_intervals(scenario, 1, epsilon=10, delta=1e-7)
    assert 1.03 < np.median((highs - lows) / (exact_highs - exact_lows)) < 1.6


def test_named_treatment_gets_a_narrower_interval():
    scenario = simulate_scenario("logistic", 8000)
    plain, favoured = (
        np.median(
            np.diff(
                measure_intervals(scenario, 5, epsilon=0.25, delta=1e-7, treatment=name)[1:, :, 0], axis=0
            )
        )
        for name in (None, "arm")
    )
    assert favoured < 0.85 * plain


@pytest.mark.parametrize("family", ["logistic", "ordinal"])
def test_categorical_model_is_fitted_from_one_table(family):
    scenario = simulate_scenario(family, 4000)
    scenario = scenario._replace(keys=scenario.keys | {"features": ["arm", "stage"]})
    runner = ModelRunner(scenario.columns, **scenario.keys, epsilon=0.5)
    assert len(runner.plan.steps) == 1
    pooled = scenario.fit_pooled()
    noisy = {effect.term: effect for effect in runner.fit(scenario.frame, np.random.default_rng(0)).effects}
    assert 1 < np.diff(noisy["arm = 1"].interval)[0] / 3.92 / pooled.stderr["arm = 1"] < 1.15
    table = train_without_noise(scenario).to_pandas().set_index("term").loc[pooled.index]
    assert ((table.coefficient - pooled.coefficient) / pooled.stderr).abs().max() < 0.05


def test_collinear_features_have_unbounded_intervals():
    scenario = simulate_scenario("logistic", 1000)
    columns = scenario.columns | {"marker": scenario.columns["age"]}
    runner = ModelRunner(columns, **scenario.keys, epsilon=1e7)
    frame = scenario.frame.assign(marker=scenario.frame.age)
    for seed in range(8):
        fitted = runner.fit(frame, np.random.default_rng(seed))
        assert [effect.term for effect in fitted.effects if not effect.interval] == ["age", "marker"]


@for_every_family
def test_model_of_few_rows_is_for_prediction_only(family):
    scenario = simulate_scenario(family, 60)
    keys = dict(scenario.keys)
    model = open_study(scenario.columns, scenario.frame).train(
        keys.pop("model"), **keys, epsilon=0.2, delta=1e-7
    )
    assert model.prediction_only
    assert "for prediction only" in str(model)
    assert "unbounded" not in str(model)
    assert np.isfinite(model.predict(scenario.frame)).all()


@for_every_family
@pytest.mark.parametrize("epsilon", [1, 1e3])
def test_empty_tables_and_impossible_totals_give_a_finite_model(family, epsilon):
    scenario = simulate_scenario(family, 1)
    runner = ModelRunner(scenario.columns, **scenario.keys, epsilon=epsilon)
    rng = np.random.default_rng(0)
    for magnitude in (0, 1e9, 1e18):
        totals = (
            NoisyAggregate(rng.normal(size=step.aggregate.output_size) * magnitude, step.noise)
            for step in runner.plan.steps
        )
        assert np.isfinite(runner.estimator(lambda _, totals=totals: next(totals)).intercepts).all()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"features": ["arm:age:stage"]}, "two different columns"),
        ({"features": ["arm:age", "age:arm"]}, "listed twice"),
        ({"features": ["months"]}, "is the time"),
        ({"strata": "stage"}, "is the strata"),
        ({"event": "age"}, "must be true or false"),
        ({"treatment": "y"}, "not in `features`"),
        ({"reference": {"age": 1}}, "not a categorical feature"),
        ({"reference": {"arm": 7}}, "not a group of arm"),
        ({"missing": "mean"}, "missing"),
        ({"confidence": 95}, "confidence"),
        ({"target": "y"}, "'target' is unknown"),
    ],
)
def test_invalid_request_is_rejected_without_charge(keys, message):
    scenario = simulate_scenario("cox", 10)
    study = open_study(scenario.columns, scenario.frame)
    keys = scenario.keys | keys
    with pytest.raises(QueryError, match=message):
        study.train(keys.pop("model"), **keys, epsilon=1)
    assert not study.charges


@pytest.mark.parametrize("features", [["kind"], ["kind", "x"]], ids=["table", "iterative"])
@pytest.mark.parametrize(
    ("nullable", "missing", "has_null_term"),
    [(True, "impute", True), (False, "impute", False), (True, "drop", False)],
)
def test_null_term_requires_a_feature_that_can_be_null(features, nullable, missing, has_null_term):
    columns = {
        "kind": {"values": ["a", "b"], "nullable": nullable},
        "x": {"min": 0, "max": 1},
        "y": {"values": [0, 1]},
    }
    runner = ModelRunner(columns, model="logistic", target="y", features=features, missing=missing, epsilon=1)
    # Every element, including each null count, is far above the noise.
    totals = (
        NoisyAggregate(np.full(step.aggregate.output_size, 1e3 * step.aggregate.l1_sensitivity), step.noise)
        for step in runner.plan.steps
    )
    terms = [effect.term for effect in runner.estimator(lambda _: next(totals)).effects]
    assert ("kind = null" in terms) == has_null_term
