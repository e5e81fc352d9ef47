"""The width and coverage of the regression models' intervals across five sites, and the speed of a fit."""

import time
from collections.abc import Iterator

import numpy as np
import pandas as pd
import statsmodels.api as sm

import veilsum
from benchmarks.harness import PUBLIC_DATA_DIRECTORY, Row
from benchmarks.model_runner import ModelRunner
from benchmarks.model_scenarios import OUTCOME_COLUMNS, Scenario, load_real_scenarios, simulate_scenario


def measure_intervals(name: str, scenario: Scenario, epsilon: float, trial_count: int, **keys: object) -> Row:
    """Fit new samples from the scenario's population. Widths are medians, over those of statsmodels' pooled fit."""
    pooled = scenario.fit_pooled().drop(index="intercept", errors="ignore")
    truth = pd.Series(scenario.true_coefficients or pooled.coefficient)[pooled.index].to_numpy()
    runner = ModelRunner(scenario.columns, **scenario.keys | keys, epsilon=epsilon, delta=1e-7)
    rng = np.random.default_rng(0)
    intervals = []
    for _ in range(trial_count):
        rows = scenario.draw_rows(rng)
        effects = {effect.term: effect for effect in runner.fit(rows, rng).effects}
        intervals.append([effects[term].interval or (-np.inf, np.inf) for term in pooled.index])
    lows, highs = np.moveaxis(intervals, 2, 0)
    pooled_widths = 3.92 * pooled.stderr.to_numpy() * np.sqrt(len(scenario.frame) / len(rows))
    widths = np.median(highs - lows, axis=0) / pooled_widths
    coverage = np.mean((lows <= truth) & (truth <= highs), axis=0)
    return Row(
        f"{name}, ε = {epsilon}{', treatment named' if keys else ''}",
        f"width {widths[0]:.2f} for the first term, {np.median(widths):.2f} median, {widths.max():.2f} worst",
        f"{coverage.mean():.1%} covered, worst term {coverage.min():.0%}",
    )


def measure_speed(family: str, row_count: int = 10**6) -> Row:
    """Compare the least CPU time of two private fits, after loading, with that of two plain ones."""
    scenario = simulate_scenario(family, row_count)
    frame = scenario.frame
    config = {
        "name": "speed",
        "unit": "row",
        "budget": {"epsilon": 99, "delta": 0.1},
        "columns": scenario.columns,
    }
    study = veilsum.Study.from_dict(config, frame, directory=None)
    study.query("SELECT COUNT(*) FROM data", 1)
    keys = {key: value for key, value in scenario.keys.items() if key != "model"}
    x = sm.add_constant(
        pd.get_dummies(frame[keys["features"]], columns=["stage"], drop_first=True, dtype=float)
    )
    plain_fits = {
        "logistic": lambda: sm.Logit(frame.y, x).fit(disp=0),
        "linear": lambda: sm.OLS(frame.y, x).fit(),
        "poisson": lambda: sm.Poisson(frame.y, x, exposure=frame.years).fit(disp=0),
    }
    seconds = []
    for trial in range(2):
        start = time.process_time()
        study.train(family, **keys, epsilon=1 + trial / 100, delta=1e-7)
        middle = time.process_time()
        plain_fits[family]().conf_int()
        seconds.append((middle - start, time.process_time() - middle))
    private_seconds, plain_seconds = np.min(seconds, axis=0)
    return Row(
        f"{family}, {row_count:,} rows", f"{private_seconds:.2f} s", f"statsmodels {plain_seconds:.2f} s"
    )


def run(trial_count: int = 40) -> Iterator[Row]:
    for family in OUTCOME_COLUMNS:
        yield measure_intervals(f"{family}, 8,000 rows", simulate_scenario(family, 8000), 1, trial_count)
        hard = simulate_scenario(family, 8000, is_skewed=True, is_rare=True)
        for epsilon in (0.25, 1):
            yield measure_intervals(f"{family}, skewed and rare", hard, epsilon, trial_count)
    data_directory = PUBLIC_DATA_DIRECTORY / "data"
    if data_directory.is_dir():
        scenarios = load_real_scenarios(data_directory)
        for name, scenario in scenarios.items():
            yield measure_intervals(name, scenario, 1, trial_count)
        for keys in ({}, {"treatment": "RXASP"}):
            yield measure_intervals("IST, logistic", scenarios["IST, logistic"], 0.25, trial_count, **keys)
    for family in ("logistic", "linear", "poisson"):
        yield measure_speed(family)
