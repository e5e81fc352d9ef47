"""Plan a survival analysis, and estimate each group's Kaplan–Meier curve and the area under it.

Times lie on a public grid, and each row is in one cell of one group. An event counts at the end of its step, so the
curve is the proportion that survives each grid time. A censored row counts at the nearest grid time: on average it is
at risk for half of its last step, as in a life table. Times on the grid do not move. Censored rows have one cell for
each half of a step, so that the number still followed at each grid time is known too.

The pointwise confidence band adds two errors in quadrature, separately on each side. Sampling error uses Greenwood's
variance on the log(−log) scale, and noise uses the delta method over every cell. Once the risk set is within the
noise, the band states only that survival cannot increase.
"""

import functools
import math
from collections.abc import Callable
from typing import Annotated, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from veilsum.aggregates.grouped import GroupedSums
from veilsum.aggregates.grouping import Grouping
from veilsum.analyses.base import Label, get_max_contributions
from veilsum.analyses.clinical import (
    CategoricalFactor,
    Confidence,
    StoredClinicalAnswer,
    build_clinical_context,
    build_count_aggregate,
    check_distinct_columns,
    check_stored_estimates,
    check_stored_shape,
    describe_binary_column,
    describe_clustering,
    estimate_noisy_count,
    get_binary_column,
    get_bounded_column,
    get_categorical_column,
    plan_single_step,
)
from veilsum.analyses.survival.log_rank import (
    estimate_hazard_ratios,
    run_log_rank_test,
    run_proportional_hazards_test,
)
from veilsum.analyses.survival.risk_table import RiskTable
from veilsum.config.fitted_model import NoisyCount
from veilsum.config.requests import Request
from veilsum.config.schema import StudyConfig
from veilsum.errors import QueryError
from veilsum.inference.equations import CellNoise
from veilsum.inference.intervals import (
    CONFIDENCE,
    Estimate,
    EstimateArray,
    FiniteFloat,
    HypothesisTestOutcome,
    compute_critical_value,
    compute_normal_critical_value,
)
from veilsum.inference.moments import NoisyCells
from veilsum.inference.ranks import compute_suffix_sums, fit_nonincreasing
from veilsum.plan import Float64Array, Plan, StepRunner
from veilsum.sql.expressions import (
    Column,
    build_arithmetic,
    build_comparison,
    build_conditional,
    build_constant,
    build_extremum,
    build_predicate,
    coerce_type,
    find_column,
    format_number,
)

MAX_GROUPS = 50
MAX_STEPS = 5_000
MAX_POINTS = 50_000
DEFAULT_MAX_STEPS = 20

_MIN_RISK_SET_STDDEVS = 2.0  # A risk set must exceed its noise by this factor for its step to be estimated.
# Just above that of a cumulative hazard estimated from one event, which is the largest.
_MAX_RELATIVE_ERROR = 1.05
# Events exactly at a grid time get their own cells from this ε, or with these steps, on which most whole numbers lie.
# If both kinds of cell have events, that doubles the noise variance.
_MIN_EPSILON_FOR_GRID_EVENTS = 4
_STEPS_WITH_GRID_EVENTS = (1, 2)
_TOLERANCE = 1e-12


class SurvivalRequest(Request, frozen=True, tag="survival"):
    """A request for Kaplan–Meier curves at every `step` up to `until`, compared with the group `reference`."""

    time: str
    event: str
    by: str | None = None
    step: float | None = None
    until: float | None = None
    reference: Label | None = None
    where: str | None = None
    horizon: float | None = None  # The end of the restricted mean, if it is before the end of the grid.
    confidence: Confidence = CONFIDENCE


class StoredCurve(msgspec.Struct, frozen=True):
    """The estimates of one group.

    Attributes:
        survival: The survival probability at each time.
        at_risk: The rows still followed at each time. Without `noisy_size`, those at risk in the step that ends then.
        events: The total number of events.
        median: The median survival time and its confidence limits. Each is None if it is not reached.
        hazard_ratio: The hazard ratio, or None for the reference group.
        noisy_size: The number of rows, not rounded or clipped. This and the next two are None in answers of 0.1.0.
        restricted_mean: The area under the curve up to the horizon.
        restricted_mean_difference: That area minus the reference group's, or None for the reference group.
    """

    survival: tuple[Estimate, ...]
    at_risk: tuple[Estimate, ...]
    events: Estimate
    median: tuple[FiniteFloat | None, FiniteFloat | None, FiniteFloat | None]
    hazard_ratio: Estimate | None
    noisy_size: NoisyCount | None = None
    restricted_mean: Estimate | None = None
    restricted_mean_difference: Estimate | None = None

    def __post_init__(self) -> None:
        check_stored_estimates((*self.survival, *self.at_risk, self.events))
        comparisons = (self.hazard_ratio, self.restricted_mean, self.restricted_mean_difference)
        check_stored_estimates(filter(None, comparisons))


class StoredSurvivalCurves(StoredClinicalAnswer, frozen=True, tag="survival"):
    """A survival analysis, as a ledger stores it. `test` is the log-rank test, or None if there is one curve."""

    time: str
    by: CategoricalFactor | None
    times: Annotated[tuple[FiniteFloat, ...], msgspec.Meta(min_length=2)]
    curves: tuple[StoredCurve, ...]
    test: HypothesisTestOutcome | None
    proportional_hazards_test: HypothesisTestOutcome | None = None
    horizon: FiniteFloat | None = None  # Of the restricted means.
    confidence: Confidence = CONFIDENCE

    def __post_init__(self) -> None:
        check_stored_shape(len(self.curves) == (len(self.by.labels) if self.by else 1))
        check_stored_shape(
            all(len(curve.survival) == len(curve.at_risk) == len(self.times) for curve in self.curves)
        )
        check_stored_shape(
            all((curve.restricted_mean is None) == (self.horizon is None) for curve in self.curves)
        )
        if sum(curve.hazard_ratio is None for curve in self.curves) != 1:
            raise ValueError("it does not have exactly one reference group")


class _SurvivalDesign(NamedTuple):
    """The public inputs of the estimator."""

    time_name: str
    by: CategoricalFactor | None
    reference_index: int
    times: tuple[float, ...]
    horizon_index: int
    separates_grid_events: bool
    sums: GroupedSums
    cluster_size: int
    confidence: float
    notes: tuple[str, ...]


def plan_survival(
    config: StudyConfig, request: SurvivalRequest
) -> tuple[Plan, Callable[[StepRunner], StoredSurvivalCurves]]:
    """Return the plan of a survival analysis and its estimator."""
    time = coerce_type(find_column(config.columns, request.time), "number")
    event = get_binary_column(config, request.event)
    group_columns = [] if request.by is None else [get_categorical_column(config, request.by, MAX_GROUPS)]
    check_distinct_columns(time, find_column(config.columns, request.event), *group_columns)
    by = CategoricalFactor.from_column(group_columns[0]) if group_columns else None
    reference_index = 0
    if request.reference is not None:
        if by is None:
            raise QueryError("reference names a group, so it needs by.")
        reference_index = by.find_level_index(request.reference)
    times = _build_time_grid(config, request, group_count=len(by.labels) if by else 1)

    context = build_clinical_context(config, group_columns, request.where)
    where = build_predicate("not", build_predicate("is_null", event.value).value).value
    where = build_predicate("and", where, build_comparison(">=", time, build_constant(0.0)).value).value
    if context.where:
        where = build_predicate("and", context.where, where).value
    horizon_index = _find_horizon_index(times, request.horizon)
    separates_grid_events = (
        request.cost.effective_epsilon >= _MIN_EPSILON_FOR_GRID_EVENTS or times[1] in _STEPS_WITH_GRID_EVENTS
    )
    grouping = _build_time_grouping(time, event, times, separates_grid_events)
    plan, sums = plan_single_step(
        config,
        request.cost,
        msgspec.structs.replace(context, where=where),
        lambda noise_context: build_count_aggregate(noise_context, grouping),
        [
            f"{time.name} in steps of {format_number(times[1])}, censored at {format_number(times[-1])}",
            f"rows with a negative {time.name} left out",
        ],
    )
    notes = describe_binary_column(find_column(config.columns, request.event))
    design = _SurvivalDesign(
        time_name=time.name,
        by=by,
        reference_index=reference_index,
        times=times,
        horizon_index=horizon_index,
        separates_grid_events=separates_grid_events,
        sums=sums,
        cluster_size=get_max_contributions(config),
        confidence=request.confidence,
        notes=notes,
    )
    return plan, functools.partial(_estimate_survival, design)


def _build_time_grid(config: StudyConfig, request: SurvivalRequest, group_count: int) -> tuple[float, ...]:
    """Return the multiples of the step from 0 to the first that reaches `until`."""
    until = request.until
    if until is None:
        _, (_, until) = get_bounded_column(config, request.time)
    step = request.step
    for name, value in (("until, or else the time's max,", until), ("step", step)):
        if value is not None and not 1e-30 <= value <= 1e30:
            raise QueryError(f"{name} must be a number above 0, not {value!r}.")
    if step is None:
        power_of_ten = 10.0 ** math.floor(math.log10(until / DEFAULT_MAX_STEPS))
        candidates = (multiplier * power_of_ten for multiplier in (1, 2, 5, 10))
        step = next(
            candidate for candidate in candidates if candidate * DEFAULT_MAX_STEPS >= until * (1 - 1e-9)
        )
    step_count = math.ceil(until / step * (1 - 1e-9))
    max_step_count = min(MAX_STEPS, MAX_POINTS // group_count)
    if step_count > max_step_count:
        raise QueryError(
            f"A step of {format_number(step)} up to {format_number(until)} makes over {max_step_count:,} steps, and "
            "each adds noise. Use a longer step or an earlier until."
        )
    return tuple(float(f"{index * step:.12g}") for index in range(step_count + 1))


def _find_horizon_index(times: tuple[float, ...], horizon: float | None) -> int:
    if horizon is None:
        return len(times) - 1
    for index, time in enumerate(times[1:], start=1):
        if math.isclose(time, horizon):
            return index
    raise QueryError(
        f"horizon = {horizon!r} must be a multiple of the step, {format_number(times[1])}, up to "
        f"{format_number(times[-1])}. Change horizon, step or until."
    )


def _build_time_grouping(
    time: Column, event: Column, times: tuple[float, ...], separates_grid_events: bool
) -> Grouping:
    """Return the grouping into the cells of events, then those of censored rows, whose times are shifted past the grid.

    Events have a cell for each step, which includes its end. With `separates_grid_events`, that end is a second cell.
    Censored rows have a cell from each grid time through the middle of the next step, and one for the rest of it.
    """
    step = times[1]
    tolerance = step * 1e-9  # Keeps a time such as 3 × 0.1 on its own grid point.
    shift = times[-1] + step
    last_time = build_constant(times[-1])
    is_observed = build_predicate("and", event.value, build_comparison("<=", time, last_time).value)
    censoring_time = build_arithmetic("+", build_extremum("least", [time, last_time]), build_constant(shift))
    shifted_time = build_conditional([time, censoring_time], [is_observed.value])
    event_offsets = (-tolerance, tolerance) if separates_grid_events else (tolerance,)
    censoring_offsets = (tolerance - step / 2, -tolerance)
    edges = (
        0.0,
        *(grid_time + offset for grid_time in times[1:] for offset in event_offsets),
        *(shift + grid_time + offset for grid_time in times[1:] for offset in censoring_offsets),
        shift + times[-1] + step,
    )
    return Grouping(shifted_time.value, edges=edges)


def _estimate_survival(design: _SurvivalDesign, run_step: StepRunner) -> StoredSurvivalCurves:
    cells = NoisyCells.from_aggregate(run_step(np.empty(0)), design.sums, design.cluster_size)
    counts = cells.values[:-1, :-1] if design.by else cells.values[None, :-1]  # Drop the null groups.
    step_count = len(design.times) - 1
    cells_per_event = 1 + design.separates_grid_events
    event_cells = counts[:, : cells_per_event * step_count].reshape(len(counts), step_count, -1)
    censoring_cells = counts[:, cells_per_event * step_count :]
    is_used = _find_used_event_cells(event_cells, cells.noise)
    event_cells = event_cells * is_used
    used_count = int(is_used.sum())
    # Rows are scaled to the effective sample size, at which they can be treated as independent.
    events = event_cells.sum(axis=2) / design.cluster_size
    censored = (censoring_cells[:, 1::2] + censoring_cells[:, 2::2]) / design.cluster_size
    noise = cells.to_effective_rows().noise
    risks = RiskTable(
        events, compute_suffix_sums(events + censored), noise.sum_cells(used_count), noise.sum_cells(2)
    )

    hazard_ratios: list[Estimate | None] = [None]
    test = proportional_hazards_test = None
    if risks.group_count > 1:
        hazard_ratios = estimate_hazard_ratios(risks, design.reference_index, design.confidence)
        test = run_log_rank_test(risks)
        proportional_hazards_test = run_proportional_hazards_test(risks)
    survival_curves = [
        _estimate_survival_curve(risks, index, design.confidence) for index in range(len(counts))
    ]
    areas = [
        _measure_area(
            design, risks, index, survival, _compute_grid_fractions(event_cells[index], cells.noise)
        )
        for index, survival in enumerate(survival_curves)
    ]
    curves = []
    for index, (survival, area) in enumerate(zip(survival_curves, areas, strict=True)):
        event_noise = cells.noise.sum_cells(used_count * step_count)
        noisy_events = NoisyCount(float(event_cells[index].sum()), event_noise.variance)
        noisy_size = NoisyCount(
            noisy_events.value + float(censoring_cells[index].sum()),
            noisy_events.variance + cells.variance * censoring_cells.shape[1],
        )
        difference = area.subtract(areas[design.reference_index]).estimate(design.confidence)
        curves.append(
            StoredCurve(
                survival=survival.to_estimates(),
                at_risk=_estimate_at_risk(
                    event_cells[index], censoring_cells[index], cells.noise, design.confidence
                ),
                events=estimate_noisy_count(noisy_events, event_noise.kurtosis, design.confidence),
                median=_estimate_median(np.array(design.times), survival),
                hazard_ratio=hazard_ratios[index],
                noisy_size=noisy_size,
                restricted_mean=area.estimate(design.confidence),
                restricted_mean_difference=None if index == design.reference_index else difference,
            )
        )
    return StoredSurvivalCurves(
        time=design.time_name,
        by=design.by,
        times=design.times,
        curves=tuple(curves),
        test=test,
        proportional_hazards_test=proportional_hazards_test,
        horizon=design.times[design.horizon_index],
        confidence=design.confidence,
        notes=(*design.notes, *describe_clustering(design.cluster_size)),
    )


def _find_used_event_cells(event_cells: Float64Array, noise: CellNoise) -> NDArray[np.bool_]:
    """Return which kinds of event cell to use. One is dropped if it is only noise and the other clearly is not."""
    z_scores = event_cells.sum(axis=(0, 1)) / math.sqrt(
        noise.variance * event_cells[..., 0].size + _TOLERANCE
    )
    is_used: NDArray[np.bool_] = (z_scores > 2.5) | (z_scores.max() < 6)
    return is_used


def _count_observed_steps(risks: RiskTable, group_index: int) -> int:
    """Return the number of steps before one group's risk set is within the noise."""
    exceeds_noise = risks.at_risk[group_index] > _MIN_RISK_SET_STDDEVS * risks.at_risk_stddev + 0.5
    return int(np.cumprod(exceeds_noise).sum())


def _estimate_survival_curve(risks: RiskTable, group_index: int, confidence: float) -> EstimateArray:
    """Estimate one group's survival probability at time 0 and after each step."""
    observed_steps = _count_observed_steps(risks, group_index)
    value, low, high = np.ones((3, risks.step_count + 1))
    mostly_noise = np.zeros(risks.step_count + 1, bool)
    if observed_steps:
        observed = slice(1, observed_steps + 1)
        estimates = _estimate_product_limit(risks, group_index, observed_steps, confidence)
        value[observed], low[observed], high[observed], mostly_noise[observed] = estimates[:4]
    extrapolated = slice(observed_steps + 1, None)
    step_survival = _extrapolate_step_survival(risks, group_index)[observed_steps:]
    value[extrapolated] = value[observed_steps] * step_survival.cumprod()
    low[extrapolated] = 0
    high[extrapolated] = high[observed_steps]
    mostly_noise[extrapolated] = risks.at_risk_stddev[0] > 0.1
    return EstimateArray(value, low, high, mostly_noise)


def _extrapolate_step_survival(risks: RiskTable, group_index: int) -> Float64Array:
    """Return the probability of surviving each step, for steps whose own events are within the noise.

    A flat curve would suggest a cure, so the group's mean hazard continues for as long as anyone appears at risk.
    """
    at_risk = fit_nonincreasing(risks.at_risk[group_index])
    noise_stddev = risks.at_risk_stddev[0]
    event_count = max(risks.events[group_index].sum(), 0) + noise_stddev / 4
    exposure = at_risk.sum() + noise_stddev * len(at_risk) / 2 + _TOLERANCE
    return np.where(at_risk > 0.5, 1 - min(event_count / exposure, 0.5), 1.0)


def _get_step_counts(risks: RiskTable, group_index: int, step_count: int) -> tuple[Float64Array, ...]:
    """Return the unconstrained survival probabilities, the risk sets and their survivors, over `step_count` steps."""
    events = risks.events[group_index, :step_count]
    at_risk = risks.at_risk[group_index, :step_count]
    raw_survival = np.cumprod(np.maximum(1 - events / at_risk, 0), dtype=np.float64)
    # Derivatives are evaluated at a point where each step has survivors, as far as the noise allows that.
    survivors = np.maximum(at_risk - events, risks.at_risk_stddev[:step_count] / 2 + _TOLERANCE)
    return raw_survival, at_risk, survivors


def _estimate_product_limit(
    risks: RiskTable, group_index: int, step_count: int, confidence: float
) -> EstimateArray:
    """Return the Kaplan–Meier estimate and its band over the first `step_count` steps."""
    raw_survival, at_risk, survivors = _get_step_counts(risks, group_index, step_count)
    survival = np.minimum(fit_nonincreasing(raw_survival), 1)
    greenwood_sums = np.cumsum(1 / survivors - 1 / at_risk)
    log_noise_stddev, kurtosis = _compute_log_survival_noise(greenwood_sums, survivors, risks)
    critical_value = compute_normal_critical_value(confidence)
    lower_margin, upper_margin = _compute_sampling_margins(
        survival, greenwood_sums, log_noise_stddev, at_risk[0], critical_value
    )

    noise_stddev = np.minimum(np.cumprod(survivors / at_risk), 1) * log_noise_stddev
    sampling_variance = (lower_margin / critical_value) ** 2
    noise_fraction = noise_stddev**2 / (noise_stddev**2 + sampling_variance + _TOLERANCE)
    noise_margin = noise_stddev * compute_critical_value(kurtosis * noise_fraction**2, confidence)
    low = np.clip(fit_nonincreasing(raw_survival - np.hypot(lower_margin, noise_margin)), 0, 1)
    high = np.minimum(
        fit_nonincreasing(np.minimum(raw_survival, 1) + np.hypot(upper_margin, noise_margin)), 1
    )
    mostly_noise = noise_margin > np.maximum(lower_margin, 1 / 8)
    return EstimateArray(survival, np.minimum(low, survival), np.maximum(high, survival), mostly_noise)


def _compute_log_survival_noise(
    greenwood_sums: Float64Array, survivors: Float64Array, risks: RiskTable
) -> tuple[Float64Array, Float64Array]:
    """Return the standard deviation and excess kurtosis of the noise in log S after each step.

    A row in any cell raises log S by Greenwood's sum up to its own step or the current step, whichever is earlier.
    An event up to the current step also lowers it by 1/survivors.
    """
    later_step_counts = risks.step_count - 1 - np.arange(len(survivors))

    def sum_cumulants(power: int, event_cumulant: float, censoring_cumulant: float) -> Float64Array:
        own_terms = censoring_cumulant * greenwood_sums**power
        own_terms += event_cumulant * (greenwood_sums - 1 / survivors) ** power
        later_terms = later_step_counts * (event_cumulant + censoring_cumulant) * greenwood_sums**power
        return np.cumsum(own_terms) + later_terms

    noises = risks.event_noise, risks.censoring_noise
    variance = sum_cumulants(2, *(noise.variance for noise in noises))
    fourth_cumulant = sum_cumulants(4, *(noise.kurtosis * noise.variance**2 for noise in noises))
    return np.sqrt(variance), fourth_cumulant / (variance**2 + 1e-300)


def _compute_sampling_margins(
    survival: Float64Array,
    greenwood_sums: Float64Array,
    log_noise_stddev: Float64Array,
    sample_size: float,
    critical_value: float,
) -> tuple[Float64Array, Float64Array]:
    """Return the distances from `survival` to the limits of its log(−log) band.

    Noise may hide events, so the band is at least as wide as those events would make it.
    """
    cumulative_hazard = np.maximum(-np.log(np.maximum(survival, _TOLERANCE)), log_noise_stddev) + _TOLERANCE
    variance = np.maximum(greenwood_sums, cumulative_hazard / sample_size)
    relative_error = np.minimum(np.sqrt(variance) / cumulative_hazard, _MAX_RELATIVE_ERROR)
    hazard_factor = np.exp(critical_value * relative_error)
    lower_margin = survival * -np.expm1(cumulative_hazard * (1 - hazard_factor))
    upper_margin = survival * np.expm1(cumulative_hazard * (1 - 1 / hazard_factor))
    return lower_margin, upper_margin


def _estimate_median(
    times: Float64Array, survival: EstimateArray
) -> tuple[float | None, float | None, float | None]:
    """Return the median, interpolated within its step, and limits that span the steps where the band crosses 1/2."""
    index, low_index, high_index = (
        int((curve > 0.5 + 1e-12).sum()) for curve in (survival.value, survival.low, survival.high)
    )
    median = None
    if index < len(times):
        endpoints = [index, index - 1]  # In increasing order of survival.
        median = float(np.interp(0.5, survival.value[endpoints], times[endpoints]))
    high = float(times[high_index]) if high_index < len(times) else None
    return median, float(times[low_index - 1]), high


def _estimate_at_risk(
    event_cells: Float64Array, censoring_cells: Float64Array, noise: CellNoise, confidence: float
) -> tuple[Estimate, ...]:
    """Estimate the number of one group's rows that are followed to each grid time, with intervals for noise only."""

    def sum_later_cells(events: Float64Array, censored: Float64Array) -> Float64Array:
        totals: Float64Array = (
            np.append(compute_suffix_sums(events.sum(axis=1)), 0) + compute_suffix_sums(censored)[::2]
        )
        totals[1:] += events[:, 1:].sum(axis=1)  # The events exactly at each time, if they have cells.
        return totals

    totals = sum_later_cells(event_cells, censoring_cells)
    cell_counts = sum_later_cells(np.ones_like(event_cells), np.ones_like(censoring_cells))
    margins = compute_critical_value(noise.kurtosis / cell_counts, confidence) * np.sqrt(
        noise.variance * cell_counts
    )
    value = np.rint(fit_nonincreasing(totals))
    low, high = np.maximum(np.rint([totals - margins, totals + margins]), 0)
    return EstimateArray(value, low, high, margins > np.maximum(value, 1) / 2).to_estimates()


# Restricted mean survival


class _Area(NamedTuple):
    """The area under a curve, or a difference of two.

    Attributes:
        value: The estimate.
        sampling_variance: The variance of the part over which the risk set exceeds the noise, due to sampling.
        noise_variance: The same, due to noise.
        extrapolation: The most by which extrapolating the other part can have raised and lowered `value`.
        bounds: The range of feasible values.
    """

    value: float
    sampling_variance: float
    noise_variance: float
    extrapolation: tuple[float, float]
    bounds: tuple[float, float]

    def subtract(self, other: _Area) -> _Area:
        return _Area(
            self.value - other.value,
            self.sampling_variance + other.sampling_variance,
            self.noise_variance + other.noise_variance,
            (self.extrapolation[0] + other.extrapolation[1], self.extrapolation[1] + other.extrapolation[0]),
            (-self.bounds[1], self.bounds[1]),
        )

    def estimate(self, confidence: float) -> Estimate:
        critical_value = compute_normal_critical_value(confidence)
        margin = critical_value * math.sqrt(self.sampling_variance + self.noise_variance)
        limits = self.value - margin - self.extrapolation[0], self.value + margin + self.extrapolation[1]
        value, low, high = np.clip([self.value, *limits], *self.bounds).tolist()
        sampling_width = 2 * critical_value * math.sqrt(self.sampling_variance)
        is_noisy = self.noise_variance > _TOLERANCE * self.bounds[1] ** 2
        return Estimate(
            value, low, high, is_noisy and high - low > max(2 * sampling_width, self.bounds[1] / 8)
        )


def _compute_grid_fractions(event_cells: Float64Array, noise: CellNoise) -> Float64Array:
    """Return the fraction of each step's events that are known to be exactly at its end."""
    event_counts = np.maximum(event_cells.sum(axis=1), math.sqrt(noise.variance) + _TOLERANCE)
    fractions: Float64Array = np.clip(event_cells[:, 1:].sum(axis=1) / event_counts, -1, 1)
    return fractions


def _measure_area(
    design: _SurvivalDesign,
    risks: RiskTable,
    group_index: int,
    survival: EstimateArray,
    grid_fractions: Float64Array,
) -> _Area:
    """Return one group's restricted mean survival time. Other events than `grid_fractions` are spread over their step.

    The area changes with the log survival of each step by the area after it, which gives both variances by the
    delta method.
    """
    step = design.times[1]
    horizon_index = design.horizon_index
    start_weights = (1 + grid_fractions[:horizon_index]) / 2
    weights = step * (np.append(start_weights, 0) + np.append(0, 1 - start_weights))  # Of each grid time.
    observed_steps = min(_count_observed_steps(risks, group_index), horizon_index)
    raw_survival, at_risk, survivors = _get_step_counts(risks, group_index, observed_steps)
    curve = np.concatenate([[1], raw_survival, survival.value[observed_steps + 1 : horizon_index + 1]])
    later_areas = compute_suffix_sums(weights * curve)[1 : observed_steps + 1]

    greenwood_terms = 1 / survivors - 1 / at_risk
    derivatives = np.zeros(risks.step_count)  # With respect to each step's censored rows.
    derivatives[:observed_steps] = later_areas * greenwood_terms
    derivatives = np.cumsum(derivatives)
    noise_variance = risks.censoring_noise.variance * float(derivatives @ derivatives)
    derivatives[:observed_steps] -= later_areas / survivors
    noise_variance += risks.event_noise.variance * float(derivatives @ derivatives)

    extrapolated = slice(observed_steps + 1, horizon_index + 1)
    extrapolated_area = float(weights[extrapolated] @ curve[extrapolated])
    max_area = float(weights[extrapolated].sum() * min(survival.value[observed_steps], 1))
    return _Area(
        value=float(weights @ curve),
        sampling_variance=max(float(later_areas**2 @ greenwood_terms), 0),
        noise_variance=noise_variance,
        extrapolation=(extrapolated_area, max(max_area - extrapolated_area, 0)),
        bounds=(0, design.times[horizon_index]),
    )
