"""Significance level, coverage and power of the clinical analyses. In a null case, `rejected` is the level."""

from collections.abc import Iterator

import numpy as np

from benchmarks.clinical_trials import (
    TrialRunner,
    simulate_chi_square,
    simulate_proportion_test,
    simulate_survival,
    simulate_t_test,
    simulate_table1,
)
from benchmarks.harness import Row

TRIAL_COUNT = 1000
SETTINGS = {
    "ε = 0.2": TrialRunner(TRIAL_COUNT, 0.2),
    "ε = 1": TrialRunner(TRIAL_COUNT, 1),
    "ε = 0.5, 5 sites": TrialRunner(TRIAL_COUNT, 0.5, site_count=5),
}
NO_NOISE = TrialRunner(TRIAL_COUNT, 1e9)
CASES = {
    "chi-square, 2 × 2, 100 rows, null": (simulate_chi_square, 100, np.outer([0.5, 0.5], [0.5, 0.5])),
    "chi-square, 2 × 2, 300 rows, unbalanced, null": (
        simulate_chi_square,
        300,
        np.outer([0.9, 0.1], [0.8, 0.2]),
    ),
    "chi-square, 3 × 4, 400 rows, an empty level, null": (
        simulate_chi_square,
        400,
        np.outer([0.7, 0.25, 0.05], [0.6, 0.3, 0.1, 0]),
    ),
    "chi-square, 2 × 4, 20,000 rows, null": (
        simulate_chi_square,
        20_000,
        np.outer([0.8, 0.2], [0.4, 0.3, 0.2, 0.1]),
    ),
    "chi-square, 2 × 2, 1,000 rows, 45% and 55%": (
        simulate_chi_square,
        1000,
        np.array([[9, 11], [11, 9]]) / 40,
    ),
    "t test, 30 and 30, null": (simulate_t_test, (30, 30), [(2, 5), (2, 5)]),
    "t test, 50 and 2,000, skewed, unequal SDs, null": (simulate_t_test, (50, 2000), [(1, 9), (10, 90)]),
    "t test, 300 and 300, loose bounds, null": (simulate_t_test, (300, 300), [(100, 100), (100, 100)]),
    "t test, 5,000 and 5,000, null": (simulate_t_test, (5000, 5000), [(2, 5), (2, 5)]),
    "t test, 500 and 500, a quarter of an SD apart": (simulate_t_test, (500, 500), [(2, 5), (2.28, 4.72)]),
    "proportions, 40 and 40, null": (simulate_proportion_test, (40, 40), (0.3, 0.3)),
    "proportions, 100 and 3,000, rare, null": (simulate_proportion_test, (100, 3000), (0.05, 0.05)),
    "proportions, 500 and 500, 30% and 40%": (simulate_proportion_test, (500, 500), (0.3, 0.4)),
    "survival, 60 and 60, null": (simulate_survival, (60, 60), (0.12, 0.12)),
    "survival, 80 and 2,000, null": (simulate_survival, (2000, 80), (0.12, 0.12)),
    "survival, 4 groups of 200 to 700, null": (simulate_survival, (700, 475, 220, 200), (0.1,) * 4),
    "survival, 500 and 500, ratio 1.5": (simulate_survival, (500, 500), (0.1, 0.15)),
    "survival, 10,000 and 10,000, ratio 2": (simulate_survival, (10_000, 10_000), (0.1, 0.2)),
    "Table 1, groups of 60, 400 and 3,000": (simulate_table1, (60, 400, 3000), (0.7, 0.25, 0.05)),
}


def run() -> Iterator[Row]:
    for job, (simulate, *design) in CASES.items():
        noiseless_rejection_rate = simulate(NO_NOISE, *design).get("rejected")
        baseline = (
            ""
            if noiseless_rejection_rate is None
            else f"with no noise, rejected {noiseless_rejection_rate:.1%}"
        )
        for setting, runner in SETTINGS.items():
            measurement = ", ".join(f"{name} {rate:.1%}" for name, rate in simulate(runner, *design).items())
            yield Row(f"{job}; {setting}", measurement, baseline)
