"""Significance level and coverage of a trial's analyses, at five sites. In a null case, `rejected` is the level."""

from collections.abc import Iterator

import numpy as np

from benchmarks.clinical_trials import (
    TrialRunner,
    simulate_crossing_hazards,
    simulate_mann_whitney,
    simulate_survival,
    simulate_treatment_effect,
)
from benchmarks.harness import Row

TRIAL_COUNT = 400
EPSILONS = (0.25, 1)
CASES = {
    "treatment effect, 12,000 rows, risk 9%, null": (simulate_treatment_effect, 12_000, 0.09, 1),
    "treatment effect, 8,000 rows, 1:3 allocation, risk 1%, ratio 2": (
        simulate_treatment_effect,
        8000,
        0.01,
        2,
        0.25,
    ),
    "Mann–Whitney, 100 and 300, skewed, null": (simulate_mann_whitney, (100, 300), 0),
    "Mann–Whitney, 2,000 and 3,000, skewed, one SD apart": (simulate_mann_whitney, (2000, 3000), 1),
    "survival, 6,000 and 6,000, 2% events, null": (simulate_survival, (6000, 6000), (0.003, 0.003)),
    "survival, 1,500 and 1,000, ratio 1.7": (simulate_survival, (1500, 1000), (0.1, 0.17)),
}


def run() -> Iterator[Row]:
    exact_ratio = simulate_crossing_hazards(TrialRunner(1, 1e9))["mean ratio"]
    for epsilon in EPSILONS:
        runner = TrialRunner(TRIAL_COUNT, epsilon, site_count=5, rng=np.random.default_rng(0))
        for job, (simulate, *design) in CASES.items():
            measurement = ", ".join(f"{name} {rate:.1%}" for name, rate in simulate(runner, *design).items())
            yield Row(f"{job}; ε = {epsilon}", measurement, "")
        ratio = simulate_crossing_hazards(runner)["mean ratio"]
        yield Row(
            f"crossing hazards; ε = {epsilon}", f"mean ratio {ratio:.3f}", f"with no noise, {exact_ratio:.3f}"
        )
