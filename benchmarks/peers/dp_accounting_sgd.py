"""Print dp-accounting's ε for DP-SGD.

With no argument: a typical case, and its CPU seconds. With `grid`: the rows of tests/accounting/sgd_oracle.json,
each (σ, rate, steps, δ, contributions, ε by loss distributions, ε by Rényi divergence at integer orders).
"""

import itertools
import json
import sys
import time

import dp_accounting as dp
from scipy import stats

RDP_ORDERS = [*range(2, 33), 40, 48, 64, 80, 96, 128, 192, 256, 512, 1024]
SINGLE_CONTRIBUTION_CASES = [
    *itertools.product([0.7, 1.1, 4.0], [0.001, 0.01, 0.25], [1, 30, 1000], [1e-5, 1e-8], [1]),
    (1.1, 0.01, 10_000, 1e-5, 1),
    (0.5, 0.0001, 100_000, 1e-6, 1),
    (0.3, 0.05, 100, 1e-5, 1),
    (30.0, 0.9, 200, 1e-7, 1),
]
MULTI_CONTRIBUTION_CASES = [
    (2.0, 0.01, 1000, 1e-6, 2),
    (4.0, 0.05, 200, 1e-5, 3),
    (8.0, 0.02, 500, 1e-7, 8),
    (3.0, 0.5, 4, 1e-5, 4),
]


def build_event(sigma, rate, steps, contributions):
    if contributions == 1:
        return dp.SelfComposedDpEvent(dp.PoissonSampledDpEvent(rate, dp.GaussianDpEvent(sigma)), steps)
    means = list(range(contributions + 1))
    probabilities = stats.binom.pmf(means, contributions, rate).tolist()
    return dp.SelfComposedDpEvent(dp.dp_event.MixtureOfGaussiansDpEvent(sigma, means, probabilities), steps)


def compute_pld_epsilon(sigma, rate, steps, delta, contributions, spacing=1e-4):
    accountant = dp.pld.PLDAccountant(value_discretization_interval=spacing)
    return accountant.compose(build_event(sigma, rate, steps, contributions)).get_epsilon(delta)


def build_row(sigma, rate, steps, delta, contributions):
    """Use a grid that is a fraction of one step's loss, so its rounding error is far below the tests' tolerance."""
    spacing = min(rate / sigma / 50, 5e-4)
    rdp_epsilon = None
    if contributions == 1:
        rdp_epsilon = (
            dp.rdp.RdpAccountant(RDP_ORDERS).compose(build_event(sigma, rate, steps, 1)).get_epsilon(delta)
        )
    pld_epsilon = compute_pld_epsilon(
        sigma, rate, steps, delta, contributions, max(spacing, 2e-5 if sigma < 2 else 0)
    )
    return [sigma, rate, steps, delta, contributions, pld_epsilon, rdp_epsilon]


if sys.argv[1:] == ["grid"]:
    print(
        "[\n"
        + ",\n".join(
            json.dumps(build_row(*case)) for case in SINGLE_CONTRIBUTION_CASES + MULTI_CONTRIBUTION_CASES
        )
        + "\n]"
    )
else:
    durations = []
    for _ in range(3):
        start = time.process_time()
        epsilon = compute_pld_epsilon(1.1, 0.01, 10_000, 1e-5, 1)
        durations.append(time.process_time() - start)
    print(json.dumps({"epsilon": epsilon, "seconds": min(durations)}))
