"""Observe and test the noise that remains for the strongest adversary that a trust model allows.

The adversary knows everyone else's rows, subtracts the colluders' noise shares, and makes the maximum number of sites
drop out. The real trust code draws the noise, but the number of remaining sites is computed here, so that an error in
the code under test cannot hide itself.

The tests check that the observed noise is independent, and that its scale is large enough for the claimed ε.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple, cast

import numpy as np
from msgspec.structs import replace

from veilsum import trust
from veilsum.accounting import PrivacyCost, sgd_epsilon
from veilsum.aggregates import privacy_units
from veilsum.aggregates.privacy_units import PartitionSelection
from veilsum.aggregates.quantiles import ExponentialQuantiles
from veilsum.audit import statistics
from veilsum.audit.sensitivity import get_planned_sensitivity
from veilsum.audit.target import AuditTarget
from veilsum.config.overrides import apply_trust_override, get_site_groups, restrict_to_group
from veilsum.config.schema import StudyConfig
from veilsum.noise import Gaussian, Laplace
from veilsum.plan import Aggregate, Dataset, Float64Array, Int64Array, Plan, Step
from veilsum.protocol.executor import AggregateEvaluator, PlanExecution

FALLBACK_VIEW_NAME = "enclave broken"

# The amount of noise that is retained for the reuse test.
MAX_KEPT_ELEMENTS = 2**12
MAX_KEPT_PARTIES = 8

# The limits of `observe_executions`.
TARGET_DRAW_COUNT = 400
MAX_RUNS = 100
MAX_STEP_EXECUTIONS = 1000


@dataclass(frozen=True)
class AdversaryView:
    """The noise that one adversary cannot subtract, and the guarantee that is claimed against it.

    Attributes:
        name: The trust model, or `FALLBACK_VIEW_NAME`.
        config: The study as the release's data owners see it.
        plan: The release's plan.
        claim: The claimed cost. It has an ε even if the budget is in ρ.
        honest_site_count: The number of data owners whose noise remains.
        has_enclave_noise: Whether an enclave's noise remains.
    """

    name: str
    config: StudyConfig
    plan: Plan
    claim: PrivacyCost
    honest_site_count: int
    has_enclave_noise: bool


class NoiseObservation(NamedTuple):
    """The noise of one execution of `step`. `party_noise` has the first elements of the first parties, a row each."""

    step: Step
    total_noise: Float64Array
    party_noise: Int64Array


type ObservedRuns = list[list[NoiseObservation]]
"""For each run of a plan, the observations of its steps."""


class _TrialAggregate(NamedTuple):
    """The attributes of an aggregate that the trust code reads, with one output element for each trial."""

    output_size: int
    l1_sensitivity: int
    l2_sensitivity_squared: int


class _ContributionAccumulator:
    """Add the data owners' noisy contributions to one step, and separate the noise from the exact sums."""

    def __init__(self, size: int) -> None:
        self._noisy_total: trust.RingArray = np.zeros(size, np.uint64)
        self._exact_total = np.zeros(size, np.int64)
        self._party_noise: list[Int64Array] = []

    def add_contribution(self, contribution: trust.RingArray, exact_sums: Int64Array) -> None:
        self._noisy_total += contribution
        self._exact_total += exact_sums
        if len(self._party_noise) < MAX_KEPT_PARTIES:
            self._party_noise.append(
                contribution[:MAX_KEPT_ELEMENTS].view(np.int64) - exact_sums[:MAX_KEPT_ELEMENTS]
            )

    def extract_noise(self, view: AdversaryView, step: Step) -> NoiseObservation:
        total = self._noisy_total
        if view.has_enclave_noise:
            total = trust.add_enclave_noise(step, total.copy())
        enclave_noise = (total - self._noisy_total)[:MAX_KEPT_ELEMENTS].view(np.int64)
        total_noise = (total.view(np.int64) - self._exact_total).astype(np.float64)
        return NoiseObservation(step, total_noise, np.array([*self._party_noise, enclave_noise]))


def list_adversary_views(target: AuditTarget) -> list[AdversaryView]:
    """Return the view of the release's trust model, followed under `layered` by that of a compromised enclave."""
    request = target.release.request
    plan = target.plan
    config = apply_trust_override(target.config, request)
    config = restrict_to_group(config, get_site_groups(config, request)[0])
    claim = plan.cost.with_implied_epsilon(config.budget)
    honest_site_count = 1
    if config.trust.model in ("distributed", "layered"):
        honest_site_count = len(config.sites) - config.trust.colluders - config.trust.dropouts
    main_view = AdversaryView(
        config.trust.model, config, plan, claim, honest_site_count, config.trust.uses_enclave
    )

    fallback_cost = trust.compute_fallback_cost(config, plan)
    if fallback_cost is None or config.trust.model != "layered":
        return [main_view]
    if config.trust.fallback_epsilon and not config.budget.rho:
        # The fallback guarantee of a joint plan is stated only for all of its releases together.
        promised_epsilon = (
            plan.get_budget_charge(config.budget).epsilon
            * config.trust.fallback_epsilon
            / config.budget.epsilon
        )
        fallback_cost = replace(fallback_cost, epsilon=min(fallback_cost.epsilon, promised_epsilon))
    fallback_claim = fallback_cost.with_implied_epsilon(config.budget)
    return [
        main_view,
        AdversaryView(FALLBACK_VIEW_NAME, config, plan, fallback_claim, honest_site_count, False),
    ]


def get_noise_scale(step: Step) -> float:
    """Return the planned Laplace scale or Gaussian σ of `step`."""
    return math.sqrt(step.noise.variance) if isinstance(step.noise, Gaussian) else float(step.noise.scale)


def observe_noise(view: AdversaryView, step: Step, exact_values: Int64Array) -> NoiseObservation:
    """Run one trial for each element of `exact_values`, which gets the noise that one element of `step` would get."""
    aggregate = step.aggregate
    if isinstance(aggregate, PartitionSelection) and isinstance(step.noise, Laplace):
        noise = _observe_selection_noise(aggregate, step.noise, exact_values)
        return NoiseObservation(step, noise, noise[None, :MAX_KEPT_ELEMENTS].astype(np.int64))
    trial_aggregate = _TrialAggregate(
        len(exact_values), aggregate.l1_sensitivity, aggregate.l2_sensitivity_squared
    )
    trial_step = Step(cast(Aggregate, trial_aggregate), step.noise)
    accumulator = _ContributionAccumulator(len(exact_values))
    for site_index in range(view.honest_site_count):
        site_values = exact_values if site_index == 0 else np.zeros_like(exact_values)
        contribution = trust.add_noise(view.config, view.plan, trial_step, site_values.copy())
        accumulator.add_contribution(contribution, site_values)
    return accumulator.extract_noise(view, trial_step)._replace(step=step)


def observe_executions(
    target: AuditTarget, view: AdversaryView, dataset: Dataset, step_parameters: Sequence[Float64Array]
) -> ObservedRuns:
    """Run the plan at its real size through the executor, and return the noise that leaves the data owners.

    Every site holds `dataset`, whose exact sums must be deterministic. Selection steps run but are not observed.
    """
    step_parameters = step_parameters[: max(MAX_STEP_EXECUTIONS // view.honest_site_count, 2)]
    steps = target.plan.steps[: len(step_parameters)]
    evaluator = AggregateEvaluator(dataset, view.config.networks)
    exact_sums = {
        index: evaluator.compute_sums(step.aggregate, step_parameters[index])
        for index, step in enumerate(steps)
        if not step.aggregate.is_selection
    }
    draws_per_run = sum(map(len, exact_sums.values()))
    if not draws_per_run:
        return []
    affordable_runs = MAX_STEP_EXECUTIONS // (view.honest_site_count * len(steps))
    run_count = (
        2
        if target.is_neural
        else max(min(TARGET_DRAW_COUNT // draws_per_run + 2, MAX_RUNS, affordable_runs), 2)
    )

    runs: ObservedRuns = []
    for _ in range(run_count):
        executions = [target.start_execution(view.config, dataset) for _ in range(view.honest_site_count)]
        observations = []
        for index, parameters in enumerate(step_parameters):
            if index in exact_sums:
                observations.append(_observe_step(view, executions, index, parameters, exact_sums[index]))
            else:
                executions[0].compute_noisy_total(
                    index, parameters
                )  # Only a single table can run a selection.
        runs.append(observations)
    return runs


def _observe_step(
    view: AdversaryView,
    executions: Sequence[PlanExecution],
    step_index: int,
    parameters: Float64Array,
    exact_sums: Int64Array,
) -> NoiseObservation:
    step = view.plan.steps[step_index]
    if not view.config.sites:
        total = executions[0].compute_noisy_total(step_index, parameters)
        noise = (total.values - exact_sums)[:MAX_KEPT_ELEMENTS]
        return NoiseObservation(step, noise, noise[None].astype(np.int64))
    accumulator = _ContributionAccumulator(len(exact_sums))
    for execution in executions:
        accumulator.add_contribution(execution.compute_noisy_share(step_index, parameters), exact_sums)
    observation = accumulator.extract_noise(view, step)
    return observation._replace(total_noise=observation.total_noise[:MAX_KEPT_ELEMENTS])


def _observe_selection_noise(
    aggregate: PartitionSelection, noise: Laplace, exact_values: Int64Array
) -> Float64Array:
    """Return the noise on counts that are so far above the threshold that every key is selected."""
    key_count = len(exact_values)
    threshold = privacy_units.compute_selection_threshold(aggregate, noise)
    counts = exact_values + threshold + math.ceil(60 * Fraction(noise.scale))
    total = privacy_units.select_partitions(
        replace(aggregate, max_keys=key_count), noise, list(range(key_count)), counts
    )
    selected_indices = np.array(total.keys, np.intp)
    observed_noise = np.zeros(key_count)
    observed_noise[selected_indices] = total.values - counts[selected_indices]
    return observed_noise


FLOAT_TOLERANCE = 1 + 1e-6
SAMPLED_TOLERANCE = 1.01  # Allows for the discretization in the accountant for sampled steps.

type NoisePairs = Iterable[tuple[Int64Array, Int64Array]]


@dataclass
class NoiseMagnitudes:
    """The sum of |z| over Laplace draws z, or of z² over Gaussian draws, and the number of draws."""

    total: float = 0.0
    draw_count: int = 0

    def add_observation(self, observation: NoiseObservation) -> None:
        magnitudes = np.abs(observation.total_noise)
        if isinstance(observation.step.noise, Gaussian):
            # One extra grid step makes a discrete draw at least as large as the continuous one that it represents.
            magnitudes = (magnitudes + 1) ** 2
        self.total += float(np.sum(magnitudes))
        self.draw_count += len(magnitudes)


def detect_noise_reuse(runs: ObservedRuns, alpha: float) -> list[str]:
    """Return the dimensions along which the noise is correlated: "calls", "steps", "parties" or "elements".

    Correct draws are independent and symmetric, so adjacent draws along any dimension agree in sign like fair coins.
    """
    noise_by_run = [[observation.party_noise for observation in run] for run in runs]
    matrices = list(itertools.chain.from_iterable(noise_by_run))
    pairs_by_dimension: dict[str, NoisePairs] = {
        "calls": (
            pair
            for first_run, second_run in itertools.pairwise(noise_by_run)
            for pair in zip(first_run, second_run, strict=True)
        ),
        "steps": (pair for run in noise_by_run for pair in itertools.pairwise(run)),
        "parties": ((matrix[:-1], matrix[1:]) for matrix in matrices),
        "elements": ((matrix[:, :-1], matrix[:, 1:]) for matrix in matrices),
    }
    alpha_per_test = alpha / len(pairs_by_dimension)
    return [
        name for name, pairs in pairs_by_dimension.items() if _are_signs_correlated(pairs, alpha_per_test)
    ]


def bound_noise_scales(
    step_counts: Counter[Step],
    trial_magnitudes: Mapping[Step, NoiseMagnitudes],
    runs: ObservedRuns,
    alpha: float,
) -> dict[Step, float]:
    """Return an upper confidence bound on each step's scale or σ, assuming that its noise has the planned distribution.

    Args:
        step_counts: The steps of the plan.
        trial_magnitudes: The noise that was observed in the membership attack.
        runs: The noise that was observed in complete executions. These give few draws per step, so they are also
            pooled across steps, which is valid because a trust model scales all steps by the same factor.
        alpha: The maximum probability that any bound is wrong.
    """
    is_gaussian = isinstance(next(iter(step_counts)).noise, Gaussian)
    alpha_per_bound = alpha / (2 * len(step_counts) + 1)
    execution_magnitudes: defaultdict[Step, NoiseMagnitudes] = defaultdict(NoiseMagnitudes)
    for observation in itertools.chain.from_iterable(runs):
        execution_magnitudes[observation.step].add_observation(observation)
    max_scale_factor = _bound_scale_factor(execution_magnitudes, is_gaussian, alpha_per_bound)

    bound_scale = statistics.bound_gaussian_sigma if is_gaussian else statistics.bound_discrete_laplace_scale
    scales = {}
    for step in step_counts:
        samples = [source[step] for source in (trial_magnitudes, execution_magnitudes) if step in source]
        bounds = [bound_scale(sample.total, sample.draw_count, alpha_per_bound) for sample in samples]
        # The exponential mechanism has no observable noise. It keeps its planned scale here and has its own attack.
        factor = 1 if isinstance(step.aggregate, ExponentialQuantiles) else max_scale_factor
        scales[step] = min([*bounds, get_noise_scale(step) * factor])
    return scales


def compute_shifts(view: AdversaryView, scales: Mapping[Step, float]) -> dict[Step, float]:
    """Return the planned sensitivity of each step, for a person at all of their sites, in units of its scale."""
    return {
        step: view.config.trust.sites_per_person * get_planned_sensitivity(step) / scale / FLOAT_TOLERANCE
        for step, scale in scales.items()
    }


def convert_shift_to_epsilon(squared_shift: float, budget: PrivacyCost) -> float:
    """Return the ε that a budget in ρ states for steps whose squared shifts add up to `squared_shift`."""
    return float(PrivacyCost(rho=Decimal(squared_shift / 2)).with_implied_epsilon(budget).epsilon)


def describe_excess_epsilon(claimed_epsilon: float, lower_bound: float, noise_epsilon: float) -> list[str]:
    """Return a violation for each of `lower_bound` and `noise_epsilon` that exceeds `claimed_epsilon`."""
    claim = f"above the claimed ε = {claimed_epsilon:g}."
    violations = []
    if lower_bound > claimed_epsilon:
        violations.append(f"An attack shows ε ≥ {lower_bound:.3g}, {claim}")
    if noise_epsilon > claimed_epsilon:
        violations.append(f"The noise scale is too small: it implies ε = {noise_epsilon:.3g}, {claim}")
    return violations


def compute_noise_epsilon(
    view: AdversaryView, step_counts: Counter[Step], shifts: Mapping[Step, float]
) -> float:
    """Return the ε of a person who reaches the planned sensitivity of every step, given the steps' `shifts`."""
    sites_per_person = view.config.trust.sites_per_person
    squared_shift = sum(count * shifts[step] ** 2 for step, count in step_counts.items())
    if view.claim.rho:
        return convert_shift_to_epsilon(squared_shift, view.config.budget)
    first_step = view.plan.steps[0]
    if not isinstance(first_step.noise, Gaussian):
        return sum(count * shifts[step] for step, count in step_counts.items())
    sampling_rate = first_step.aggregate.sampling_rate
    if sampling_rate < 1 and squared_shift:
        contribution_count = sites_per_person * first_step.aggregate.contributions_per_unit
        noise_multiplier = min(max(SAMPLED_TOLERANCE * contribution_count / shifts[first_step], 1e-9), 1e12)
        return sgd_epsilon(
            noise_multiplier, sampling_rate, step_counts.total(), view.claim.delta, contribution_count
        )
    return statistics.compute_gaussian_epsilon(math.sqrt(squared_shift), float(view.claim.delta))


def _are_signs_correlated(pairs: NoisePairs, alpha: float) -> bool:
    same_count = 0
    opposite_count = 0
    for first, second in pairs:
        row_count, column_count = np.minimum(first.shape, second.shape)
        products = np.sign(first[:row_count, :column_count]) * np.sign(second[:row_count, :column_count])
        same_count += int(np.sum(products > 0))
        opposite_count += int(np.sum(products < 0))
    return statistics.exceeds_rate(
        max(same_count, opposite_count), same_count + opposite_count, 0.5, alpha / 2
    )


def _bound_scale_factor(magnitudes: Mapping[Step, NoiseMagnitudes], is_gaussian: bool, alpha: float) -> float:
    """Return an upper bound on the ratio of the actual to the planned noise scale, pooled over all steps."""
    draw_count = sum(sample.draw_count for sample in magnitudes.values())
    if is_gaussian:
        total = sum(sample.total / get_noise_scale(step) ** 2 for step, sample in magnitudes.items())
        return statistics.bound_gaussian_sigma(total, draw_count, alpha)
    # One extra grid step per draw makes a discrete Laplace draw at least as large as a continuous one.
    total = sum(
        (sample.total + sample.draw_count) / get_noise_scale(step) for step, sample in magnitudes.items()
    )
    return statistics.bound_laplace_scale(total, draw_count, alpha)
