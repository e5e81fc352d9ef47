"""Compare the interval widths and power that `veilsum plan` predicts with those of real releases.

Widths: each estimate of examples/stroke_trial, as the median over real runs of its width over the noiseless one. It is
predicted from the outcomes' rates alone, from those and the covariates' distributions, and from the public rows.
Power: the rejection rate of real releases, each on a fresh sample with a known effect.
"""

import tomllib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

import veilsum
from benchmarks.harness import BENCHMARK_DIRECTORY, PUBLIC_DATA_DIRECTORY, Row
from veilsum.analyses import registry
from veilsum.simulation.forecast import forecast_study
from veilsum.simulation.population import Population
from veilsum.simulation.precision import summarize_result

STUDY_PATH = BENCHMARK_DIRECTORY.parent / "examples/stroke_trial/study.toml"
DATA_PATH = PUBLIC_DATA_DIRECTORY / "data/ist/ist.csv"
RUN_COUNT = 5
ROW_COUNT = 12_812
OUTCOME_RATES = {"dead14": 0.1, "died": 0.24, "poor_outcome": 0.68}
COVARIATES = {
    "age": 72,
    "age.sd": 11,
    "pressure": 160,
    "pressure.sd": 27,
    "consciousness": 0.24,
    "fibrillation": 0.18,
    "dead14~consciousness": 5,
    "died~consciousness": 3.5,
    "poor_outcome~consciousness": 7,
}

POWER_TRIAL_COUNT = 150
POWER_ROW_COUNT = 2000
ODDS_RATIO = 1.5
POWER_RELEASES = {
    "proportion test": {"analysis": "proportion_test", "column": "y", "by": "arm"},
    "chi-square test": {"analysis": "chi_square", "first": "arm", "second": "y"},
    "treatment effect": {"analysis": "treatment_effect", "outcome": "y", "treatment": "arm"},
    "Mann–Whitney test": {"analysis": "mann_whitney", "column": "y", "by": "arm"},
    "adjusted logistic": {"model": "logistic", "target": "y", "features": ["arm", "x"], "treatment": "arm"},
}


def run() -> Iterator[Row]:
    yield from compare_widths()
    yield from compare_power()


def compare_widths() -> Iterator[Row]:
    table = tomllib.loads(STUDY_PATH.read_text(encoding="utf-8"))
    table["sites"] = {name: site | {"data": str(DATA_PATH)} for name, site in table["sites"].items()}
    config = registry.build_study_config(table, None)
    pooled_widths = _measure_half_widths(table | {"budget": {"epsilon": 1e7}})
    runs = defaultdict(list)
    for _ in range(RUN_COUNT):
        for key, half_width in _measure_half_widths(table).items():
            runs[key].append(half_width)
    populations = {
        "outcome rates": Population(config, OUTCOME_RATES),
        "rates and covariates": Population(config, OUTCOME_RATES | COVARIATES),
        "the public rows": Population(config, data=DATA_PATH),
    }
    for source, population in populations.items():
        all_errors = []
        for forecast in forecast_study(config, ROW_COUNT, population, max_ratio=None):
            estimates = [
                item for item in forecast.estimates if item.width_ratio and runs[forecast.name, item.label]
            ]
            real_ratios = {
                item.label: np.median(runs[forecast.name, item.label])
                / pooled_widths[forecast.name, item.label]
                for item in estimates
            }
            errors = [item.width_ratio / real_ratios[item.label] for item in estimates]
            all_errors += errors
            real_ratio = np.median([real_ratios[item.label] for item in estimates if item.is_primary])
            yield Row(
                f"{forecast.name}, from {source}: width over the non-private one",
                f"{forecast.width_ratio or np.inf:.2f}",
                f"measured: {real_ratio:.2f}",
                f"{min(errors):.2f} to {max(errors):.2f} over {len(errors)} estimates",
            )
        close_count = np.count_nonzero(np.abs(np.subtract(all_errors, 1)) <= 0.2)
        yield Row(f"Estimates within 20%, from {source}", f"{close_count} of {len(all_errors)}")


def compare_power() -> Iterator[Row]:
    rng = np.random.default_rng(0)
    arms = np.arange(POWER_ROW_COUNT) % 2
    risks = special.expit(special.logit(0.25) + np.log(ODDS_RATIO) * (arms - 0.5))
    for name, release in POWER_RELEASES.items():
        table = {
            "name": "power",
            "unit": "row",
            "budget": {"epsilon": 0.25 if "model" in release else 0.1, "delta": 1e-6},
            "columns": {"arm": {"values": [0, 1]}, "y": {"values": [0, 1]}, "x": {"min": -3, "max": 3}},
            "releases": {"test": release},
        }
        config = registry.build_study_config(table, None)
        population = Population(config, {"y": risks.mean(), "y~arm": ODDS_RATIO})
        (forecast,) = forecast_study(config, POWER_ROW_COUNT, population, max_ratio=None)
        predicted = next(test for test in forecast.tests if test.is_assumed)
        rejection_count = 0
        for _ in range(POWER_TRIAL_COUNT):
            outcomes = (rng.random(POWER_ROW_COUNT) < risks).astype(int)
            frame = pd.DataFrame({"arm": arms, "y": outcomes, "x": rng.normal(size=POWER_ROW_COUNT)})
            result = _run_study(table, frame)["test"]
            test = summarize_result(result, config.releases["test"].request).tests.get(predicted.label)
            rejection_count += bool(test and test.noncentrality > special.chdtri(test.df, 0.05))
        rate = rejection_count / POWER_TRIAL_COUNT
        yield Row(
            f"Power of the {name} ({predicted.non_private_power:.0%} without privacy)",
            f"{predicted.power:.0%}",
            f"measured: {rate:.0%} of {POWER_TRIAL_COUNT}",
            f"{predicted.power / rate:.2f}",
        )


def _run_study(table: Mapping[str, Any], frame: pd.DataFrame | None = None) -> dict[str, Any]:
    """Run a new study with its ledgers in memory, which is acceptable only because the rows are public."""
    return veilsum.Study.from_dict(table, data=frame, directory=None).run()


def _measure_half_widths(table: Mapping[str, Any]) -> dict[tuple[str, str], float]:
    releases = registry.build_study_config(table, None).releases
    return {
        (name, label): interval.half_width
        for name, result in _run_study(table).items()
        for label, interval in summarize_result(result, releases[name].request).intervals.items()
    }
