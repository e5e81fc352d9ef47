"""A release that j of a person's k sites join costs at most j/k of its charge (docs/privacy.md)."""

import math

import mpmath
import numpy as np
import pytest
from scipy import stats

from tests import studies
from tests.accounting.oracles import compute_exact_gaussian_delta, compute_exact_step_deltas
from tests.test_every_analysis import COLUMNS, NETWORK, RELEASES
from veilsum import trust
from veilsum.accounting import gaussian_sigma, sgd_epsilon, sgd_noise_multiplier
from veilsum.accounting.gaussian import calibrate_multisite_sigma, partition_site_counts
from veilsum.aggregates.marginals import MarginalCounts
from veilsum.analyses import registry
from veilsum.errors import InputError

TRAINING = 'model = "torch"\nnetwork = "net"\ninput_shape = [2]\nsample_rate = 0.001\nsteps = 1000'
AVERAGING = 'model = "fedavg"\nnetwork = "net"\ninput_shape = [2]\nsample_rate = 0.001\nrounds = 1000'
# Here ε < Δ²/2σ², and every planner prefers Gaussian noise to Laplace noise.
LARGE_DELTA = "epsilon = 0.01\ndelta = 0.5"


def build_plan(directory, release, cost, sites_per_person, max_rows=1, fallback_epsilon=None):
    """Return the configuration and the plan of one release that spends the whole budget."""
    trust_settings = f"sites_per_person = {sites_per_person}\n"
    if fallback_epsilon:
        trust_settings += f'model = "layered"\nfallback_epsilon = {fallback_epsilon}\n{studies.SIMULATED}'
    releases = {"first": RELEASES["logistic"][0], "tested": release}
    path = studies.write_study(
        directory,
        sites=4,
        columns=COLUMNS,
        unit=f'{{ column = "id", max_rows = {max_rows}, max_groups = 2 }}',
        budget=cost,
        trust=trust_settings,
        extra="".join(f"[releases.{name}]\n{keys}\n{cost}\n" for name, keys in releases.items()) + NETWORK,
    )
    config = registry.load_study_config(path)
    return config, registry.plan_without_loading_code(
        config, config.releases["tested"].request, (), parameter_count=4
    )


def add_site_noise(config, plan, steps):
    for step in steps:
        trust.add_noise(config, plan, step, np.zeros(step.aggregate.output_size, np.int64))


def compute_delta_lower_bound(sigma, sample_rate, step_count, contributions, epsilon):
    """Return the maximum of P(S) − e^ε Q(S) over the events S = {some step's output exceeds a threshold}."""
    thresholds = np.linspace(sigma, contributions + 10 * sigma, 2000)
    shifts = np.arange(contributions + 1)
    weights = stats.binom.pmf(shifts, contributions, sample_rate)
    tails = [weights @ stats.norm.sf(thresholds, shifts[:, None], sigma), stats.norm.sf(thresholds, 0, sigma)]
    with_person, without_person = -np.expm1(step_count * np.log1p(-np.array(tails)))
    return (with_person - math.exp(epsilon) * without_person).max()


def assert_sampled_costs_are_proportional(sigma, sites_per_person, contributions_per_site):
    """Assert the bound for ε = 3, δ = 1e-6, a sample rate of 0.001 and 1,000 steps."""
    ratios = []
    for site_count in range(1, sites_per_person + 1):
        fraction = site_count / sites_per_person
        contributions = site_count * contributions_per_site
        assert compute_delta_lower_bound(sigma, 0.001, 1000, contributions, 3 * fraction) <= 1e-6 * fraction
        ratios.append(sgd_epsilon(sigma, 0.001, 1000, 1e-6 * fraction, contributions) / (3 * fraction))
    assert 0.99 < max(ratios) <= 1


def assert_gaussian_costs_are_proportional(sigma, epsilon, delta, sites_per_person, tolerance=1e-4):
    """Assert that `sigma` meets the bound for every site count, and violates it if reduced by `tolerance`."""
    with mpmath.workdps(80):
        fractions = [mpmath.mpf(count) / sites_per_person for count in range(1, sites_per_person + 1)]
        assert all(compute_exact_gaussian_delta(sigma / t, epsilon * t) <= delta * t for t in fractions)
        reduced_sigma = sigma * (1 - tolerance)
        assert any(
            compute_exact_gaussian_delta(reduced_sigma / t, epsilon * t) > delta * t for t in fractions
        )


def compute_joint_sigma(steps, variances, sites_per_person, max_rows):
    """Return the σ of the composed Gaussian mechanism, at sensitivity 1 for all of a person's sites."""
    aggregate = steps[0].aggregate
    has_row_bound = hasattr(aggregate, "examples") and aggregate.examples.contribution_bound
    is_per_row = has_row_bound or isinstance(aggregate, MarginalCounts)
    contributions = sites_per_person * (max_rows if is_per_row else 1)
    precision = sum(
        step.aggregate.l2_sensitivity_squared / variance
        for step, variance in zip(steps, variances, strict=True)
    )
    return 1 / (contributions * math.sqrt(precision))


def test_calibrating_only_for_all_sites_overspends_at_one_site():
    sigma = sgd_noise_multiplier(3, 0.001, 1000, 1e-6, contributions=2)
    assert sgd_epsilon(sigma, 0.001, 1000, 5e-7) == pytest.approx(1.93, abs=0.005)
    assert compute_delta_lower_bound(sigma, 0.001, 1000, 1, 1.5) > 5e-7


@pytest.mark.parametrize(
    ("release", "sites_per_person", "max_rows", "contributions_per_site"),
    [(TRAINING, 2, 1, 1), (TRAINING, 3, 2, 2), (AVERAGING, 2, 5, 1)],
    ids=["dp_sgd", "dp_sgd_with_two_rows", "federated_averaging"],
)
def test_sampled_plan_covers_every_site_count(
    tmp_path, release, sites_per_person, max_rows, contributions_per_site
):
    _, plan = build_plan(tmp_path, release, "epsilon = 3\ndelta = 1e-6", sites_per_person, max_rows)
    step = plan.steps[0]
    sigma = math.sqrt(step.noise.variance / step.aggregate.l2_sensitivity_squared)
    assert_sampled_costs_are_proportional(sigma, sites_per_person, contributions_per_site)


def test_sampled_fallback_covers_every_site_count(tmp_path, drawn_variances):
    config, plan = build_plan(tmp_path, TRAINING, "epsilon = 0.25\ndelta = 1e-6", 2, fallback_epsilon=3)
    add_site_noise(config, plan, plan.steps[:1])
    (variance,) = drawn_variances
    assert_sampled_costs_are_proportional(
        math.sqrt(variance / plan.steps[0].aggregate.l2_sensitivity_squared), 2, 1
    )


@pytest.mark.parametrize(("sample_rate", "sites_per_person"), [(0.01, 4), (0.001, 8)])
def test_single_step_against_exact_delta(sample_rate, sites_per_person):
    sigma = sgd_noise_multiplier(4, sample_rate, 1, 1e-6, sites_per_person, sites_per_person=sites_per_person)
    with mpmath.workdps(30):
        for site_count in range(1, sites_per_person + 1):
            fraction = site_count / sites_per_person
            assert (
                max(compute_exact_step_deltas(sigma, sample_rate, site_count, 4 * fraction))
                <= 1e-6 * fraction
            )


def test_ranges_cover_every_site_count_with_little_extra_noise():
    sigma = sgd_noise_multiplier(3, 0.001, 1000, 1e-6, 100, sites_per_person=100)
    for site_count in range(1, 101):
        fraction = site_count / 100
        assert sgd_epsilon(sigma, 0.001, 1000, 1e-6 * fraction, site_count) <= 3 * fraction
    assert sigma < 1.04 * sgd_noise_multiplier(3, 0.001, 1000, 1e-6, 100)


@pytest.mark.parametrize("name", [name for name in RELEASES if name != "selection"])
@pytest.mark.parametrize("sites_per_person", [1, 3])
def test_unsampled_plan_with_large_delta_covers_every_site_count(tmp_path, name, sites_per_person):
    _, plan = build_plan(tmp_path, RELEASES[name][0], LARGE_DELTA, sites_per_person, max_rows=2)
    variances = [step.noise.variance for step in plan.steps]
    sigma = compute_joint_sigma(plan.steps, variances, sites_per_person, 2)
    assert_gaussian_costs_are_proportional(sigma, 0.01, 0.5, sites_per_person)


def test_unsampled_fallback_covers_every_site_count(tmp_path, drawn_variances):
    config, plan = build_plan(tmp_path, RELEASES["moments"][0], LARGE_DELTA, 3, fallback_epsilon=0.2)
    add_site_noise(config, plan, plan.steps)
    assert_gaussian_costs_are_proportional(
        compute_joint_sigma(plan.steps, drawn_variances, 3, 1), 0.2, 0.5, 3
    )


@pytest.mark.parametrize("epsilon", [1e-6, 0.01, 1, 8, 1e4])
@pytest.mark.parametrize("delta", [1e-30, 1e-6, 1e-3, 0.1, 0.5, 0.999])
def test_gaussian_sigma_against_exact_delta(epsilon, delta):
    assert calibrate_multisite_sigma(epsilon, delta, 1) == gaussian_sigma(epsilon, delta)
    for sites_per_person, tolerance in [(2, 1e-4), (7, 1e-4), (100, 0.04)]:
        sigma = calibrate_multisite_sigma(epsilon, delta, sites_per_person)
        assert_gaussian_costs_are_proportional(sigma, epsilon, delta, sites_per_person, tolerance)


@pytest.mark.parametrize("sites_per_person", [1, 2, 32, 33, 1000, 100_000])
def test_partition_covers_every_site_count_in_logarithmically_many_ranges(sites_per_person):
    ranges = partition_site_counts(sites_per_person)
    covered = sorted(count for low, high in ranges for count in range(low, high + 1))
    assert covered == list(range(1, sites_per_person + 1))
    assert len(ranges) <= 32 * (1 + math.log(sites_per_person))
    assert all(low / high > 31 / 32 for low, high in ranges)


@pytest.mark.parametrize("sites_per_person", [0, 2, 1.5])
def test_invalid_sites_per_person_is_rejected(sites_per_person):
    with pytest.raises(InputError, match="sites_per_person"):
        sgd_noise_multiplier(1, 0.1, 10, 1e-6, contributions=3, sites_per_person=sites_per_person)
