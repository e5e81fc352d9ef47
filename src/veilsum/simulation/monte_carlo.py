"""Repeat a release on synthetic rows, and collect the error of each estimate.

The release's real plan and estimator run unchanged. Only the noise is simulated: it has the distribution that
`trust.build_noisy_aggregate` reports, and is drawn for all sites at once from a seeded generator. The rows are not
private, so no budget is charged.

Counts, sums, means and variances depend on one step, so their trials are vectorized: each trial is one more group.
Other estimates run one trial at a time under a CPU time limit, and are flagged as approximate.
"""

import contextlib
import datetime
import itertools
import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from veilsum import trust
from veilsum.accounting import PrivacyCost
from veilsum.aggregates.grouped import CountBlock, GroupedSums
from veilsum.analyses import registry
from veilsum.analyses.query.measurement_plan import AggregatePlan
from veilsum.analyses.query.parser import QueryRequest
from veilsum.analyses.query.planner import QueryPlan, build_query_plan
from veilsum.analyses.regression.design_matrix import get_feature_inputs
from veilsum.analyses.regression.evaluation import EvaluationRequest
from veilsum.analyses.regression.prediction import compute_predictions
from veilsum.config.fitted_model import FittedClassifier, FittedModel
from veilsum.config.overrides import (
    apply_found_bounds,
    apply_trust_override,
    get_site_groups,
    list_placeholder_bounds,
    restrict_to_group,
)
from veilsum.config.requests import Release, Request, TrainingRequest
from veilsum.config.schema import StudyConfig
from veilsum.errors import InputError
from veilsum.ledger import LedgerEntry, ReleaseOutcome
from veilsum.noise import Laplace
from veilsum.plan import Aggregate, Float64Array, NoisyAggregate, Plan, Step, StepRunner
from veilsum.protocol.executor import AggregateEvaluator, StepExecutor, build_charge
from veilsum.results.base import ReleaseResult, Result
from veilsum.simulation.population import Population, SimulatedRows

VECTORIZED_TRIAL_COUNT = 30_000  # Across all groups. This estimates an RMSE to about 1%.
MIN_SEQUENTIAL_TRIALS = 3
MAX_SEQUENTIAL_TRIALS = 300
SEQUENTIAL_CPU_SECONDS = 0.2
PREDICTION_ROW_COUNT = 200
NOISELESS_EPSILON = Decimal(10**6)  # A result at this ε serves as the true value.

_NEGLIGIBLE_NOISE = Laplace(Fraction(1, 1000))
_MAX_POISSON_SCALE = 1e4  # Above this scale, the Poisson step makes no measurable difference.
_NO_PARAMETERS = np.empty(0)


@dataclass(frozen=True)
class ErrorSample:
    """The errors of one estimate, over all trials and groups.

    Attributes:
        errors: Each estimate minus its true value.
        half_widths: The half-widths of the confidence intervals. A model's predictions have none.
        noise_dominated_fraction: The fraction of the estimates that were flagged as mostly noise.
        is_approximate: Whether the sample comes from few trials.
    """

    errors: Float64Array
    half_widths: Float64Array
    noise_dominated_fraction: float
    is_approximate: bool

    @property
    def mean_absolute_error(self) -> float:
        return float(np.abs(self.errors).mean())


class TrialEstimate(NamedTuple):
    """One value in the result of one trial."""

    value: float
    half_width: float
    is_noise_dominated: bool


type TrialEstimates = dict[tuple[str, object], TrialEstimate]
"""The estimates of one trial, by the estimate's name and a key that identifies the row."""


class NoiseSimulator:
    """Compute noisy totals on simulated `rows`, which represent `row_count` rows."""

    def __init__(self, rows: SimulatedRows, row_count: int) -> None:
        self._row_multiplier = row_count / rows.row_count
        self.table = rows.tables[0]
        self._evaluators = [AggregateEvaluator(table) for table in rows.tables]
        self._cached_sums: dict[Aggregate, Float64Array] = {}
        self.reset_seed()

    @contextlib.contextmanager
    def scale_rows(self, factor: float) -> Iterator[None]:
        """Represent `factor` times as many rows within the context."""
        original_multiplier = self._row_multiplier
        self._row_multiplier *= factor
        try:
            yield
        finally:
            self._row_multiplier = original_multiplier

    def reset_seed(self) -> None:
        """Restart the noise sequence. Common random numbers reduce the variance of a comparison between settings."""
        self._rng = np.random.default_rng(0)

    def compute_exact_sums(
        self, aggregate: Aggregate, parameters: Float64Array = _NO_PARAMETERS
    ) -> Float64Array:
        """Return the sums of `aggregate` without noise, scaled to the full row count."""
        if aggregate.parameter_count or aggregate not in self._cached_sums:
            sums = [evaluator.compute_sums(aggregate, parameters) for evaluator in self._evaluators]
            self._cached_sums[aggregate] = np.sum(sums, axis=0, dtype=np.float64)
        return self._cached_sums[aggregate] * self._row_multiplier

    def add_noise(
        self, config: StudyConfig, plan: Plan, step: Step, exact_sums: Float64Array
    ) -> NoisyAggregate:
        """Return `exact_sums` with the noise that the trust model of `config` adds if no site drops out."""
        site_count = len(config.sites) or 1
        template = trust.build_noisy_aggregate(config, plan, step, np.empty(0, np.uint64), site_count)
        return replace(template, values=exact_sums + self._draw_noise(template, exact_sums.size))

    def create_step_runner(
        self, config: StudyConfig, request: Request, plan: Plan, *, has_noise: bool = True
    ) -> StepRunner:
        """Return a function that runs the steps of `plan` in order, for one trial.

        Without `has_noise`, each total has its expected value, but still states the variance of its noise.
        """
        if len(self._evaluators) > 1 and any(step.aggregate.is_selection for step in plan.steps):
            raise InputError("A selection cannot be simulated on rows that are divided among sites.")

        def compute_expected_total(step: Step, parameters: Float64Array) -> NoisyAggregate:
            exact_sums = self.compute_exact_sums(step.aggregate, parameters)
            return replace(self.add_noise(config, plan, step, exact_sums), values=exact_sums)

        def compute_total(step: Step, parameters: Float64Array) -> NoisyAggregate:
            exact_sums = self.compute_exact_sums(step.aggregate, parameters)
            if not (isinstance(request, TrainingRequest) and request.robust):
                return self.add_noise(config, plan, step, exact_sums)
            group_totals = [
                self.add_noise(
                    restrict_to_group(config, group), plan, step, exact_sums * len(group) / len(config.sites)
                )
                for group in get_site_groups(config, request)
            ]
            return trust.aggregate_robustly(group_totals, median=request.robust == "median")

        executor = StepExecutor(
            self._evaluators[0],
            compute_total if has_noise else compute_expected_total,
            max(1, round(self._row_multiplier)),
        )
        steps = iter(plan.steps)
        return lambda parameters: executor.run_step(next(steps), parameters)

    def _draw_noise(self, template: NoisyAggregate, size: int) -> Float64Array:
        if not isinstance(template.noise, Laplace):
            return self._rng.normal(0, math.sqrt(template.variance), size)
        # A sum of Laplace shares is a difference of two negative binomials, each a Poisson with a gamma mean.
        gamma_scale = 1 / math.expm1(min(1 / float(template.noise.scale), 700))
        means = self._rng.gamma(template.draw_count / template.share_count, gamma_scale, (2, size))
        counts = self._rng.poisson(means) if gamma_scale < _MAX_POISSON_SCALE else means
        return np.asarray(counts[0] - counts[1], np.float64)


class Simulation:
    """One release on simulated rows that represent `row_count` rows. `request` must state its cost.

    Attributes:
        config: The study, with the release's trust model and placeholders for its found bounds.
        request: The request without those overrides. An evaluation has its model, fitted without noise.
        simulator: The source of its totals.
    """

    def __init__(self, config: StudyConfig, request: Request, row_count: int, population: Population) -> None:
        self.config, self.request = _resolve_overrides(config, request)
        requests = [self.request]
        if isinstance(request, EvaluationRequest) and isinstance(request.model, str):
            training_request = config.releases[request.model].request
            self.config = apply_found_bounds(self.config, list_placeholder_bounds(config, training_request))
            requests.append(remove_noise(_resolve_overrides(config, training_request)[1]))
        rows = population.load_rows(self.config, requests, row_count)
        self.config = rows.config
        self.simulator = NoiseSimulator(rows, row_count)
        if len(requests) > 1:
            plan, estimator = registry.plan_release(self.config, requests[1])
            model = estimator(self.simulator.create_step_runner(self.config, requests[1], plan))
            self.request = replace(self.request, model=model)

    def generate_answers(
        self, request: Request, config: StudyConfig, *, has_noise: bool
    ) -> Iterator[tuple[Any, ReleaseResult]]:
        """Yield the stored answer and the result of `request` in one trial after another."""
        plan, estimator = registry.plan_release(config, request)
        entry = LedgerEntry(
            0, datetime.datetime.now(datetime.UTC), build_charge(config, Release(request), plan)
        )
        while True:
            answer = estimator(self.simulator.create_step_runner(config, request, plan, has_noise=has_noise))
            outcome = ReleaseOutcome(replace(entry, answer=msgspec.json.encode(answer)), replayed=False)
            yield answer, registry.build_result(outcome, config)

    def generate_results(self, request: Request, *, has_noise: bool) -> Iterator[ReleaseResult]:
        """Yield the result of `request` under the release's own trust model, in one trial after another."""
        return (result for _, result in self.generate_answers(request, self.config, has_noise=has_noise))


class MonteCarloRunner:
    """Sample the errors of one request, at any cost and under any trust model.

    Each `config` must already include the request's trust model and estimated bounds.
    """

    def __init__(self, simulation: Simulation) -> None:
        self._simulation = simulation
        self._simulator = simulation.simulator
        self._true_estimates: TrialEstimates | None = None

    def sample_errors(
        self, config: StudyConfig, request: Request, *, include_approximate: bool = True
    ) -> dict[str, ErrorSample]:
        """Return the errors of each estimate by name. Without `include_approximate`, run only vectorized trials."""
        self._simulator.reset_seed()
        samples: dict[str, ErrorSample] = {}
        is_complete = False
        if isinstance(request, QueryRequest):
            samples, is_complete = self._run_vectorized_trials(config, build_query_plan(config, request))
        if is_complete or not include_approximate:
            return samples
        return self._run_sequential_trials(config, request) | samples

    def _run_vectorized_trials(
        self, config: StudyConfig, query_plan: QueryPlan
    ) -> tuple[dict[str, ErrorSample], bool]:
        """Return the errors of the single-step estimates, and whether the query has no others."""
        measurement_plan = query_plan.plain_measurement
        if measurement_plan is None or measurement_plan.selections:
            return {}, False
        context = measurement_plan.context
        group_sizes = self._simulator.compute_exact_sums(
            GroupedSums((CountBlock(1),), context.groupings, context.where)
        )
        nonempty_groups = np.flatnonzero(group_sizes)
        if not nonempty_groups.size:
            return {}, True
        trial_groups = np.resize(nonempty_groups, max(VECTORIZED_TRIAL_COUNT, nonempty_groups.size))

        samples: dict[str, ErrorSample] = {}
        remaining_steps = iter(query_plan.plan.steps)
        for aggregate_plan in measurement_plan.aggregate_plans:
            step, *later_steps = itertools.islice(remaining_steps, len(aggregate_plan.subplan.steps))
            if later_steps or aggregate_plan.calls[0].function == "quantile":
                continue
            sums_by_group = self._simulator.compute_exact_sums(step.aggregate).reshape(group_sizes.size, -1)
            exact_sums = sums_by_group[trial_groups].ravel()
            noisy_total = self._simulator.add_noise(config, query_plan.plan, step, exact_sums)
            samples |= _compute_errors(aggregate_plan, exact_sums, noisy_total, trial_groups.size)
        output_names = query_plan.postprocessing.estimate_names
        output_samples = {name: samples[name] for name in output_names if name in samples}
        return output_samples, samples.keys() >= set(output_names)

    def _run_sequential_trials(self, config: StudyConfig, request: Request) -> dict[str, ErrorSample]:
        if self._true_estimates is None:
            self._true_estimates = next(self._generate_trials(config, remove_noise(request)))
            self._simulator.reset_seed()
        observations: defaultdict[str, list[tuple[float, float, bool]]] = defaultdict(list)
        deadline = time.process_time() + SEQUENTIAL_CPU_SECONDS
        for trial_count, estimates in enumerate(self._generate_trials(config, request), 1):
            for (name, row_key), estimate in estimates.items():
                truth = self._true_estimates.get((name, row_key))
                # An estimate that is flagged as mostly noise even without noise belongs to an empty group.
                if truth and not truth.is_noise_dominated:
                    error = estimate.value - truth.value
                    observations[name].append((error, estimate.half_width, estimate.is_noise_dominated))
            if trial_count >= MAX_SEQUENTIAL_TRIALS:
                break
            if trial_count >= MIN_SEQUENTIAL_TRIALS and time.process_time() > deadline:
                break

        samples = {}
        for name, rows in observations.items():
            errors, half_widths, noise_flags = np.array(rows).T
            finite_widths = half_widths[np.isfinite(half_widths)]
            samples[name] = ErrorSample(errors, finite_widths, float(noise_flags.mean()), is_approximate=True)
        return samples

    def _generate_trials(self, config: StudyConfig, request: Request) -> Iterator[TrialEstimates]:
        null_substitutes = _build_null_substitutes(config, request)
        for answer, result in self._simulation.generate_answers(request, config, has_noise=True):
            if isinstance(answer, FittedModel):
                yield self._compute_model_predictions(config, answer)
            elif isinstance(result, Result):
                yield _extract_estimates(result, null_substitutes, is_query=isinstance(request, QueryRequest))
            else:
                yield {}

    def _compute_model_predictions(self, config: StudyConfig, model: FittedModel) -> TrialEstimates:
        """Return predictions for some rows. Unlike the coefficients, they all have the same scale."""
        features = self._simulator.table.fetch_matrix(get_feature_inputs(config.columns, model.features))
        predictions = compute_predictions(model, features[:PREDICTION_ROW_COUNT])
        name = "predicted probability" if isinstance(model, FittedClassifier) else f"predicted {model.target}"
        return {
            (name, index): TrialEstimate(value, np.nan, False) for index, value in enumerate(predictions.flat)
        }


def remove_noise(request: Request) -> Request:
    """Return `request` at a cost whose noise is negligible."""
    return replace(request, cost=PrivacyCost(NOISELESS_EPSILON, request.cost.delta))


def _resolve_overrides(config: StudyConfig, request: Request) -> tuple[StudyConfig, Request]:
    """Move the trust model of `request`, and placeholders for its estimated bounds, into `config`."""
    resolved = apply_found_bounds(
        apply_trust_override(config, request), list_placeholder_bounds(config, request)
    )
    return resolved, replace(request, trust=None, using=())


def _compute_errors(
    aggregate_plan: AggregatePlan, exact_sums: Float64Array, noisy_total: NoisyAggregate, group_count: int
) -> dict[str, ErrorSample]:
    exact_total = NoisyAggregate(exact_sums, _NEGLIGIBLE_NOISE)
    truths = aggregate_plan.subplan.estimate(lambda _: exact_total, group_count)
    estimates = aggregate_plan.subplan.estimate(lambda _: noisy_total, group_count)
    return {
        call.name: ErrorSample(
            errors=np.asarray(estimate.value - truth.value, np.float64),
            half_widths=(estimate.high - estimate.low) / 2,
            noise_dominated_fraction=float(estimate.mostly_noise.mean()),
            is_approximate=False,
        )
        for call, truth, estimate in zip(aggregate_plan.calls, truths, estimates, strict=True)
    }


def _build_null_substitutes(config: StudyConfig, request: Request) -> dict[str, TrialEstimate]:
    """Return the middle of each estimate's feasible range, by name. Omitting null trials would understate the error."""
    if not isinstance(request, QueryRequest):
        return {}
    substitutes = {}
    plans = build_query_plan(config, request).measurements
    for call in (call for plan in plans for call in plan.measurement.calls):
        if call.column and call.column.bounds:
            low, high = call.column.bounds
            if call.function not in ("avg", "quantile"):
                low, high = 0, ((high - low) / 2) ** (1 if call.function.startswith("stddev") else 2)
            substitutes[call.name] = TrialEstimate(
                (low + high) / 2, (high - low) / 2, is_noise_dominated=True
            )
    return substitutes


def _extract_estimates(
    result: Result, null_substitutes: Mapping[str, TrialEstimate], *, is_query: bool
) -> TrialEstimates:
    estimates: TrialEstimates = {}
    key_counts: Counter[object] = (
        Counter()
    )  # Keys can repeat, because a query need not select its grouping columns.
    noise_dominated_rows = {name: set(indices) for name, indices in result.mostly_noise.items()}
    for row_index, row in enumerate(result.rows):
        key = tuple(row[name] for name in result.keys)
        key_counts[key] += 1
        if not is_query and row.get("statistic") == "missing":  # Synthetic rows have no missing values.
            continue
        for name in result.estimates:
            if row[name] is None:
                if name in null_substitutes:
                    estimates[name, (key, key_counts[key])] = null_substitutes[name]
                continue
            low, high = row[f"{name}_low"], row[f"{name}_high"]
            label = _get_statistic_name(row) if name in ("value", "estimate") and not is_query else name
            estimates[label, (key, key_counts[key])] = TrialEstimate(
                value=row[name],
                half_width=math.inf if low is None or high is None else (high - low) / 2,
                is_noise_dominated=row_index in noise_dominated_rows.get(name, ()),
            )
    return estimates


def _get_statistic_name(row: Mapping[str, Any]) -> str:
    """Return the name of a row of Table 1 or an evaluation, whose single column of values mixes scales."""
    return " ".join(str(row[key]) for key in ("variable", "statistic", "metric", "measure") if row.get(key))
