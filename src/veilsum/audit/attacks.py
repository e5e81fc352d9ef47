"""Attack a release: membership inference on its noisy totals, and tests of the steps that do more than add noise.

Noise is independent between elements, so a membership trial needs only one element per step, shifted by the full norm
that the canary reached. For Gaussian noise that is a rotation, and for Laplace noise it leaves the pure ε unchanged.

The demonstrations show what the protection prevents: each attack runs on exact sums, then on the adversary's view.
They use a synthetic clinic under the study's own trust model, and each may spend the whole budget.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from veilsum.accounting import PrivacyCost
from veilsum.accounting.budget import MIN_EPSILON, MIN_RHO
from veilsum.aggregates import privacy_units, quantiles
from veilsum.aggregates.neural.updates import NeuralAggregate
from veilsum.aggregates.privacy_units import PartitionSelection
from veilsum.aggregates.quantiles import ExponentialQuantiles, GridWeights
from veilsum.aggregates.regression import RegressionStep, Statistic, StepParameters
from veilsum.analyses.query.parser import QueryRequest
from veilsum.analyses.regression.requests import LogisticRequest
from veilsum.audit import statistics
from veilsum.audit.adversary import (
    FALLBACK_VIEW_NAME,
    AdversaryView,
    NoiseMagnitudes,
    ObservedRuns,
    get_noise_scale,
    list_adversary_views,
    observe_noise,
)
from veilsum.audit.datasets import BASELINE_UNIT_COUNT, SyntheticRow, generate_baseline_rows, load_rows
from veilsum.audit.report import Demonstration, ReleaseAudit
from veilsum.audit.sensitivity import UNBOUNDED_SENSITIVITY, EmpiricalSensitivity
from veilsum.audit.target import build_target
from veilsum.config.columns import resolve_columns
from veilsum.config.requests import Release, Request
from veilsum.config.schema import ColumnDeclaration, DataSource, StudyConfig
from veilsum.noise import Gaussian, Laplace, csprng
from veilsum.plan import Float64Array, Int64Array, Step
from veilsum.protocol.executor import AggregateEvaluator

# Trial and draw counts apply to each of the two neighboring datasets.
MIN_TRIALS = 1000
MAX_TRIALS = 100_000
MAX_DRAWS = 8_000_000
LAPLACE_SHARE_COST = 25  # Drawing a share of Laplace noise takes as long as this many other draws.
MAX_KEPT_STEPS = 64

QUANTILE_TRIALS = 6000
SINGLETON_COUNT = 200_000
SAMPLING_TRIALS = 5


@dataclass(frozen=True)
class MembershipTrials:
    """The outcome of a membership inference attack.

    Attributes:
        absent_scores: The log-likelihood ratio of each trial without the canary.
        present_scores: The log-likelihood ratio of each trial with the canary.
        exact_shifts: The canary's total change to the sums in each trial, before noise.
        magnitudes: The noise that was observed at each step.
        runs: Noise for the reuse test, as one run for each dataset.
    """

    absent_scores: Float64Array
    present_scores: Float64Array
    exact_shifts: Float64Array
    magnitudes: dict[Step, NoiseMagnitudes]
    runs: ObservedRuns

    @property
    def accuracy(self) -> float:
        return float(np.mean(self.present_scores > 0) + np.mean(self.absent_scores <= 0)) / 2

    @property
    def noiseless_accuracy(self) -> float:
        return float(np.mean(self.exact_shifts > 0) + 1) / 2


def run_membership_attack(view: AdversaryView, sensitivity: EmpiricalSensitivity) -> MembershipTrials:
    """Score many trials with and without the canary by their likelihood ratio."""
    # Under `local`, the adversary sees each of a person's sites separately. Otherwise their changes add up.
    sites_per_person = view.config.trust.sites_per_person
    is_local = view.config.trust.model == "local"
    totals_per_step = sites_per_person if is_local else 1
    sites_per_total = 1 if is_local else sites_per_person
    steps, trial_count = _choose_attacked_steps(view, totals_per_step)

    scores = np.zeros((2, trial_count))
    exact_shifts = np.zeros(trial_count)
    magnitudes: defaultdict[Step, NoiseMagnitudes] = defaultdict(NoiseMagnitudes)
    runs: ObservedRuns = [[], []]
    for step in steps:
        full_shift = min(math.floor(sites_per_total * sensitivity.norms[step]), int(UNBOUNDED_SENSITIVITY))
        contribution_count = sites_per_total * step.aggregate.contributions_per_unit
        canary_shifts = _sample_shifts(step, full_shift, contribution_count, trial_count)
        exact_shifts += canary_shifts
        for dataset_index, shifts in enumerate((np.zeros(trial_count, np.int64), canary_shifts)):
            observation = observe_noise(view, step, shifts)
            noisy_values = shifts + observation.total_noise
            scores[dataset_index] += _compute_log_likelihood_ratio(
                step, noisy_values, full_shift, contribution_count
            )
            magnitudes[step].add_observation(observation)
            if len(runs[dataset_index]) < MAX_KEPT_STEPS:
                runs[dataset_index].append(observation._replace(total_noise=np.empty(0)))
    return MembershipTrials(scores[0], scores[1], exact_shifts, dict(magnitudes), runs)


def bound_quantile_epsilon(
    aggregate: ExponentialQuantiles, noise: Laplace, canary_weight: int, alpha: float
) -> float:
    """Return a lower bound on the ε of one step of the exponential mechanism.

    Each level's target rank falls in the middle of a small cluster, with a long empty interval below it and a shorter
    one above. The canary lies below all clusters, which makes every lower interval more likely to be selected.
    """
    ungrouped = replace(aggregate, groupings=())
    levels = sorted(set(aggregate.levels))
    cluster_weight = min(canary_weight, aggregate.l1_sensitivity)
    (points, weights), cluster_points = _build_adversarial_histogram(ungrouped, noise, levels, cluster_weight)
    parameters = np.concatenate([[1, 0, aggregate.grid.max_index], np.zeros(ungrouped.output_size)])
    thresholds = np.array([cluster_points[levels.index(level)] for level in aggregate.levels])
    trial_count = max(QUANTILE_TRIALS // len(levels), 100)

    def count_lower_selections(point_weights: Int64Array) -> Float64Array:
        selections = [
            quantiles.select_quantiles(ungrouped, noise, (points, point_weights), parameters)[::2]
            for _ in range(trial_count)
        ]
        counts: Float64Array = np.sum(np.array(selections) < thresholds, axis=1, dtype=np.float64)
        return counts

    weights_with_canary = weights.copy()
    weights_with_canary[0] += canary_weight
    absent_scores = count_lower_selections(weights)
    present_scores = count_lower_selections(weights_with_canary)
    return statistics.bound_epsilon_from_scores(absent_scores, present_scores, 0, alpha)


def selects_singletons_too_often(
    aggregate: PartitionSelection, noise: Laplace, delta: float, alpha: float
) -> bool:
    """Return whether keys that belong to a single person are selected more often than `delta` allows."""
    counts = np.full(SINGLETON_COUNT, aggregate.max_contribution, np.int64)
    unlimited = replace(aggregate, max_keys=SINGLETON_COUNT)
    total = privacy_units.select_partitions(unlimited, noise, list(range(SINGLETON_COUNT)), counts)
    return statistics.exceeds_rate(len(total.keys), SINGLETON_COUNT, delta / aggregate.max_groups, alpha)


def samples_too_often(
    aggregate: NeuralAggregate, baseline_evaluator: AggregateEvaluator, weights: Float64Array, alpha: float
) -> bool:
    """Return whether a training step includes more of the baseline people than its sampling rate allows."""
    # The last element of the sums counts the sampled units.
    sampled_count = sum(
        int(baseline_evaluator.compute_sums(aggregate, weights)[-1]) // aggregate.count_weight
        for _ in range(SAMPLING_TRIALS)
    )
    offered_count = SAMPLING_TRIALS * BASELINE_UNIT_COUNT
    return statistics.exceeds_rate(
        min(sampled_count, offered_count), offered_count, aggregate.sampling_rate, alpha
    )


def _choose_attacked_steps(view: AdversaryView, totals_per_step: int) -> tuple[list[Step], int]:
    """Return the steps to attack, repeated for each total that the adversary sees, and a trial count."""
    draw_cost = view.honest_site_count
    if view.honest_site_count > 1 and not isinstance(view.plan.steps[0].noise, Gaussian):
        draw_cost *= LAPLACE_SHARE_COST
    max_steps = max(MAX_DRAWS // (MIN_TRIALS * draw_cost * totals_per_step), 1)
    additive_steps = [
        step for step in view.plan.steps[:max_steps] if not isinstance(step.aggregate, ExponentialQuantiles)
    ]
    steps = additive_steps * totals_per_step
    affordable_trials = MAX_DRAWS // max(draw_cost * len(steps), 1)
    return steps, min(max(affordable_trials, MIN_TRIALS), MAX_TRIALS)


def _sample_shifts(step: Step, full_shift: int, contribution_count: int, trial_count: int) -> Int64Array:
    """Return the canary's change to the sum in each trial. Each of its contributions is sampled independently."""
    sampling_rate = step.aggregate.sampling_rate
    if sampling_rate == 1:
        return np.full(trial_count, full_shift, np.int64)
    sampled_trials = csprng.draw_poisson_sample(contribution_count * trial_count, sampling_rate) % trial_count
    return np.bincount(sampled_trials, minlength=trial_count) * (full_shift // contribution_count)


def _compute_log_likelihood_ratio(
    step: Step, noisy_values: Float64Array, full_shift: int, contribution_count: int
) -> Float64Array:
    scale = get_noise_scale(step)
    if not isinstance(step.noise, Gaussian):
        return np.clip(2 * noisy_values - full_shift, -full_shift, full_shift) / scale
    sampling_rate = step.aggregate.sampling_rate
    if sampling_rate == 1:
        return full_shift * (noisy_values - full_shift / 2) / scale**2
    shift = full_shift // contribution_count
    sampled_ratio = shift * (noisy_values - shift / 2) / scale**2
    mixture_ratio: Float64Array = np.logaddexp(
        math.log1p(-sampling_rate), math.log(sampling_rate) + sampled_ratio
    )
    return contribution_count * mixture_ratio


def _build_adversarial_histogram(
    aggregate: ExponentialQuantiles, noise: Laplace, levels: list[float], cluster_weight: int
) -> tuple[GridWeights, list[int]]:
    """Return the histogram for `bound_quantile_epsilon`, and the grid point of each level's cluster."""
    total_weight = min(math.ceil(1000 * len(levels) * max(float(noise.scale), cluster_weight)), 2**58)
    edges = np.linspace(0, aggregate.grid.max_index, len(levels) + 1)
    cluster_points = (edges[:-1] + 0.75 * np.diff(edges)).astype(np.int64)
    points = np.append(
        np.column_stack([edges[:-1].astype(np.int64), cluster_points]), aggregate.grid.max_index
    )
    ranks = [int(level * total_weight) + side * cluster_weight for level in levels for side in (-1, 1)]
    cumulative_weights = np.maximum.accumulate(np.clip([*ranks, total_weight], 0, total_weight))
    return (points, np.diff(cumulative_weights, prepend=0)[:, None]), cluster_points.tolist()


DEMONSTRATION_TRIALS = 2000
RECONSTRUCTION_TOLERANCE = 0.01  # As a fraction of a column's range.

FEATURE_BOUNDS = {"age": (20, 100), "weight": (40, 160), "pressure": (80, 200), "glucose": (50, 250)}
PATIENT: SyntheticRow = {"ill": True, "age": 67, "weight": 82, "pressure": 151, "glucose": 128}


def build_clinic_config(config: StudyConfig) -> StudyConfig:
    """Return `config` with the columns of the synthetic clinic, one row per person, and no releases."""
    declarations = {
        name: ColumnDeclaration(min=low, max=high) for name, (low, high) in FEATURE_BOUNDS.items()
    }
    declarations["ill"] = ColumnDeclaration(values=(False, True))
    columns, source_columns = resolve_columns(declarations)
    return replace(
        config,
        privacy_unit=None,
        declarations=declarations,
        columns=columns,
        source=DataSource(None, source_columns),
        releases={},
    )


def demonstrate_differencing(config: StudyConfig) -> Demonstration:
    """Infer one patient's status from two counts of ill patients, of which one excludes that patient's unique age."""
    config = build_clinic_config(config)
    if config.budget.rho:
        cost = PrivacyCost(rho=max(config.budget.rho / 2, MIN_RHO))
    else:
        cost = PrivacyCost(max(config.budget.epsilon / 2, MIN_EPSILON))
    views = [
        _build_view(config, QueryRequest(sql=f"SELECT COUNT(*) FROM data WHERE {condition}", cost=cost))
        for condition in ("ill", f"ill AND age <> {PATIENT['age']}")
    ]
    baseline_rows = generate_baseline_rows(config)
    is_correct = []
    for is_ill in (False, True):
        evaluator = AggregateEvaluator(
            load_rows(config.source.columns, [*baseline_rows, PATIENT | {"ill": is_ill}])
        )
        with_patient, without_patient = (_draw_counts(view, evaluator) for view in views)
        is_correct.append((with_patient - without_patient > 0.5) == is_ill)
    accuracies = np.mean(is_correct, axis=0)
    exact_example, noisy_example = (
        f"{with_patient[index]:,.0f} ill, {without_patient[index]:,.0f} without one patient"
        for index in (0, 1)
    )
    return Demonstration(
        attack="differencing",
        goal="infer one patient's status",
        unprotected=accuracies[0].item(),
        protected=accuracies[1:].mean().item(),
        chance=0.5,
        example_unprotected=exact_example,
        example_protected=noisy_example,
    )


def demonstrate_membership(verdicts: Sequence[ReleaseAudit]) -> Demonstration | None:
    """Return the most accurate membership inference among `verdicts`, or None if none succeeds even without noise."""
    candidates = [
        Demonstration(
            attack="membership",
            goal=f"detect a canary in {verdict.release!r}",
            unprotected=verdict.guessed_unprotected,
            protected=verdict.guessed,
            chance=0.5,
        )
        for verdict in verdicts
        if verdict.view != FALLBACK_VIEW_NAME
        and verdict.guessed
        and verdict.guessed_unprotected
        and verdict.guessed_unprotected > 0.5
    ]
    return max(candidates, key=lambda demonstration: demonstration.protected, default=None)


def demonstrate_reconstruction(config: StudyConfig) -> Demonstration:
    """Reconstruct the record of a site's only patient from its logistic regression gradient.

    The gradient is a multiple of (1, features), so dividing by its first element recovers the features.
    """
    config = build_clinic_config(config)
    cost = PrivacyCost(rho=config.budget.rho) if config.budget.rho else config.budget
    view = _build_view(config, LogisticRequest(target="ill", features=tuple(FEATURE_BOUNDS), cost=cost))
    step = view.plan.steps[-1]
    assert isinstance(step.aggregate, RegressionStep)
    feature_count = len(FEATURE_BOUNDS)
    no_imputation = np.zeros(step.aggregate.layout.imputation_size)
    identity_transform = np.concatenate(
        [no_imputation, np.zeros(feature_count), np.ones(feature_count), np.eye(feature_count + 1).ravel()]
    )
    parameters = step.aggregate.encode_parameters(
        StepParameters(Statistic.GRADIENT, radius=1, transform=identity_transform)
    )
    evaluator = AggregateEvaluator(load_rows(config.source.columns, [PATIENT]))
    totals = _draw_totals(view, step, evaluator.compute_sums(step.aggregate, parameters))
    gradients = totals[:, : feature_count + 1]

    low, high = np.array(list(FEATURE_BOUNDS.values())).T
    divisors = np.where(gradients[:, :1], gradients[:, :1], 1)
    records = low + (high - low) * np.clip(gradients[:, 1:] / divisors, 0, 1)
    true_record = np.array([PATIENT[name] for name in FEATURE_BOUNDS])
    is_close = np.abs(records - true_record) <= RECONSTRUCTION_TOLERANCE * (high - low)
    return Demonstration(
        attack="gradient",
        goal=f"recover a record's values to {RECONSTRUCTION_TOLERANCE:.0%}",
        unprotected=is_close[0].mean().item(),
        protected=is_close[1:].mean().item(),
        chance=2 * RECONSTRUCTION_TOLERANCE,
        example_unprotected=_format_record(records[0]),
        example_protected=_format_record(records[1]),
    )


def _build_view(config: StudyConfig, request: Request) -> AdversaryView:
    return list_adversary_views(build_target(config, Release(request)))[0]


def _draw_totals(view: AdversaryView, step: Step, exact_sums: Int64Array) -> Float64Array:
    """Return a matrix whose first row is `exact_sums`, and whose other rows are independent noisy totals."""
    trial_count = max(DEMONSTRATION_TRIALS // max(view.honest_site_count // 20, 1), 100)
    repeated_sums = np.tile(exact_sums, trial_count)
    noisy_sums = repeated_sums + observe_noise(view, step, repeated_sums).total_noise
    return np.vstack([exact_sums, noisy_sums.reshape(trial_count, -1)])


def _draw_counts(view: AdversaryView, evaluator: AggregateEvaluator) -> Float64Array:
    """Return the exact result of a count query, followed by its noisy result in each trial."""
    step = view.plan.steps[0]
    totals = _draw_totals(view, step, evaluator.compute_sums(step.aggregate, np.zeros(0)))
    return totals[:, 0] / step.aggregate.l1_sensitivity


def _format_record(values: Float64Array) -> str:
    return ", ".join(f"{name} {value:.0f}" for name, value in zip(FEATURE_BOUNDS, values, strict=True))
