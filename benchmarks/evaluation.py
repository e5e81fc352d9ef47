"""Coverage of the intervals of a model's evaluation, with new test rows each time and the noise of five sites.

Each model is miscalibrated: its score is 1.25 times the true one, and too high by 0.2.
"""

import functools
from collections.abc import Iterator

import msgspec
import numpy as np
from scipy.special import expit

from benchmarks.harness import Row
from benchmarks.model_runner import split_batches
from veilsum.analyses import registry
from veilsum.config.fitted_model import (
    FittedClassifier,
    FittedCox,
    FittedOrdinal,
    FittedPoisson,
    FittedRegressor,
    ModelTerm,
)
from veilsum.plan import EvaluationContext, NoisyAggregate

SITE_COUNT = 5
TRIAL_COUNT = 300
POPULATION_SIZE = 400_000
HORIZON = 1.0
THRESHOLDS = (-1.0, 0.5, 2.0)
COLUMNS = {
    "x": {"min": -9, "max": 9},
    "time": {"min": 0, "max": 4},
    "died": {"values": [0, 1]},
    "grade": {"values": [0, 1, 2, 3]},
    "amount": {"min": 0, "max": 200},
}


def _build_predictor(intercept: float) -> dict:
    terms = (ModelTerm("x", "x", (1.25,), (-9, 9)),)
    return {"features": ("x",), "intercepts": (intercept + 0.2,), "terms": terms}


MODELS = {
    "logistic": FittedClassifier(target="died", classes=(0, 1), **_build_predictor(-1)),
    "rare logistic": FittedClassifier(target="died", classes=(0, 1), **_build_predictor(-4.5)),
    "linear": FittedRegressor(target="amount", bounds=(0, 200), centre=20, **_build_predictor(20)),
    "poisson": FittedPoisson(
        target="amount",
        bounds=(0, 200),
        centre=0.9,
        exposure="time",
        exposure_bounds=(0, 4),
        **_build_predictor(-0.5),
    ),
    "ordinal": FittedOrdinal(
        target="grade", classes=(0, 1, 2, 3), thresholds=THRESHOLDS, **_build_predictor(0)
    ),
    "cox": FittedCox(target="died", time="time", times=(0, 4), baselines=((0, 1.2),), **_build_predictor(0)),
}


def generate_rows(name: str, row_count: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Return the feature, any time or exposure, and the target of `MODELS[name]`. The feature is skewed."""
    model = MODELS[name]
    x = (rng.gamma(6, size=row_count) - 6) / (4 if name == "poisson" else 2.5)
    scores = x + model.intercepts[0] - 0.2
    if name == "poisson":
        exposures = rng.uniform(0.5, 2, row_count)
        counts = rng.poisson(exposures * np.exp(scores) * rng.gamma(4, 0.25, row_count))
        return {"x": x, "time": exposures, "amount": counts}
    if name == "cox":
        event_times = rng.exponential(size=row_count) / (0.3 * np.exp(scores))
        censoring_times = np.minimum(rng.uniform(0, 6, row_count), 3)
        times = np.minimum(event_times, censoring_times)
        return {"x": x, "time": times, "died": (event_times < censoring_times) * 1}
    if name == "linear":
        return {"x": x, "amount": scores + rng.normal(size=row_count)}
    if name == "ordinal":
        return {"x": x, "grade": np.searchsorted(THRESHOLDS, scores + rng.logistic(size=row_count))}
    return {"x": x, "died": (rng.random(row_count) < expit(scores)) * 1}


def build_study_table() -> dict:
    return {"name": "evaluation", "unit": "row", "budget": {"epsilon": 1e12}, "columns": COLUMNS}


def evaluate_rows(name: str, rows: dict[str, np.ndarray], epsilon: float, rng: np.random.Generator):
    """Return the stored evaluation of `MODELS[name]`, from the real plan and estimator with noise from `rng`."""
    plan, estimator = _plan_evaluation(name, epsilon)
    batches = split_batches(np.array(list(rows.values()), float))
    remaining_steps = iter(plan.steps)

    def run_step(parameters: np.ndarray) -> NoisyAggregate:
        step = next(remaining_steps)
        sums = step.aggregate.compute_sums(batches, parameters, EvaluationContext())
        shape = SITE_COUNT / (SITE_COUNT - 1)
        noise = np.subtract(*rng.gamma(shape, float(step.noise.scale), (2, len(sums))))
        return NoisyAggregate(sums + noise, step.noise, SITE_COUNT - 1, SITE_COUNT)

    return estimator(run_step)


@functools.cache
def compute_population_metrics(name: str, row_count: int = POPULATION_SIZE) -> dict[str, float]:
    rng = np.random.default_rng(1)
    answer = evaluate_rows(name, generate_rows(name, row_count, rng), 1e9, rng)
    return {metric: estimate.value for metric, estimate in answer.metrics.items()}


def simulate_evaluation(
    name: str, row_count: int, epsilon: float, trial_count: int, true_metrics: dict[str, float]
) -> dict[str, tuple[float, float]]:
    """Return the coverage and the median width of each metric's interval."""
    rng = np.random.default_rng(0)
    answers = [
        evaluate_rows(name, generate_rows(name, row_count, rng), epsilon, rng) for _ in range(trial_count)
    ]
    rates = {}
    for metric, true_value in true_metrics.items():
        _, low, high, _ = np.array([answer.metrics[metric] for answer in answers]).T
        rates[metric] = (
            float(np.mean((low <= true_value) & (true_value <= high))),
            float(np.median(high - low)),
        )
    return rates


def run() -> Iterator[Row]:
    for name in MODELS:
        for epsilon in (0.25, 1):
            rates = simulate_evaluation(name, 4000, epsilon, TRIAL_COUNT, compute_population_metrics(name))
            measurement = ", ".join(
                f"{metric} {coverage:.1%} (width {width:.2g})" for metric, (coverage, width) in rates.items()
            )
            yield Row(f"{name}, 4,000 rows, ε = {epsilon}", measurement, "")


@functools.cache
def _plan_evaluation(name: str, epsilon: float):
    keys = {"analysis": "evaluation", "model": msgspec.to_builtins(MODELS[name]), "epsilon": epsilon}
    if name == "cox":
        keys["horizon"] = HORIZON
    config = registry.build_study_config(build_study_table(), None)
    return registry.plan_release(config, registry.build_release(None, keys).request)
