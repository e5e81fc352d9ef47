"""Predict a release's error under each trust model and at other costs, and find what a target error requires.

The fields of the structs are keys in the JSON output.
"""

import functools
import math
from collections.abc import Callable
from decimal import Decimal

import msgspec
import numpy as np
from msgspec.structs import replace

from veilsum.analyses.neural.planner import NeuralRequest
from veilsum.analyses.synthesis.planner import SynthesisRequest
from veilsum.config.requests import BoundsRequest, Request
from veilsum.config.schema import SiteConfig, StudyConfig, TrustConfig, TrustModel
from veilsum.config.sites import MULTI_SITE_TRUST_MODELS
from veilsum.errors import InputError
from veilsum.plan import MAX_UNITS
from veilsum.simulation.monte_carlo import ErrorSample, MonteCarloRunner, Simulation
from veilsum.simulation.population import Population

COMPARED_TRUST_MODELS: tuple[TrustModel, ...] = ("central", *MULTI_SITE_TRUST_MODELS)
DEFAULT_FALLBACK_FACTOR = 4  # Times the budget's ε, for a study that sets no fallback_epsilon.
COST_FACTORS = (0.25, 0.5, 1, 2, 4)
ERROR_QUANTILES = (0.025, 0.25, 0.75, 0.975)

_COST_SEARCH_RANGE = (1e-5, 1e4)
_SEARCH_STEP_FACTOR = 8


class PredictedError(msgspec.Struct, frozen=True):
    """The predicted error of one estimate under one trust model.

    Attributes:
        estimate: The name of the estimate.
        trust: The name of the trust model.
        cost: The release's ε, or its ρ if it is stated in ρ.
        mae: The mean absolute error.
        rmse: The root mean square error.
        interval: The median half-width of the 95% confidence interval that will be released, if it has one.
        spread: The quantiles of the error at `ERROR_QUANTILES`.
        mostly_noise: Whether the estimate will usually be flagged as mostly noise.
        rough: Whether the prediction comes from few trials, and depends more on the data.
    """

    estimate: str
    trust: str
    cost: float
    mae: float
    rmse: float
    interval: float | None
    spread: list[float]
    mostly_noise: bool
    rough: bool


class ErrorCurve(msgspec.Struct, frozen=True):
    """A release's errors at several costs. `symbol` is "ε" or "ρ", and `chosen` is the release's actual cost."""

    release: str
    symbol: str
    chosen: float
    errors: list[PredictedError]


class AccuracyRequirement(msgspec.Struct, frozen=True):
    """The cost, or alternatively the row count, that gives an MAE of at most `target`. None means that none does."""

    estimate: str
    target: float
    cost: float | None
    rows: int | None


class ErrorPredictor:
    """Predict the errors of `request`, which must state its cost, on `row_count` rows of `population`."""

    def __init__(
        self, config: StudyConfig, request: Request, row_count: int, population: Population | None = None
    ) -> None:
        self._simulate = functools.lru_cache(maxsize=2)(
            lambda count: Simulation(config, request, count, population or Population(config))
        )
        self._get_runner = functools.lru_cache(maxsize=2)(
            lambda count: MonteCarloRunner(self._simulate(count))
        )
        self._row_count = row_count
        self._config = self._simulate(row_count).config
        self._request = self._simulate(row_count).request

    def compare_trust_models(self, site_count: int) -> list[PredictedError]:
        """Return the errors under each trust model that supports the request.

        A single-table study is treated as if its rows were split across `site_count` sites.
        """
        errors = []
        for model in COMPARED_TRUST_MODELS:
            try:
                errors += self._predict_errors(
                    _apply_trust_model(self._config, model, site_count), self._request
                )
            except InputError:
                if model == self._config.trust.model:
                    raise
        return errors

    def compute_error_curve(self, release_name: str, *, include_approximate: bool = True) -> ErrorCurve:
        """Return the errors at the request's cost times each of `COST_FACTORS`."""
        errors = []
        for factor in COST_FACTORS:
            errors += self._predict_errors(
                self._config, _scale_cost(self._request, factor), include_approximate
            )
        symbol = "ε" if self._request.cost.epsilon else "ρ"
        return ErrorCurve(release_name, symbol, _get_cost_amount(self._request), errors)

    def find_requirement(self, predicted: PredictedError, target_mae: float) -> AccuracyRequirement:
        """Return the smallest cost, and the smallest row count, at which the estimate reaches `target_mae`."""

        def meets_target(request: Request, row_count: float) -> bool:
            runner = self._get_runner(round(row_count))
            samples = runner.sample_errors(self._config, request, include_approximate=predicted.rough)
            return (
                predicted.estimate in samples
                and samples[predicted.estimate].mean_absolute_error <= target_mae
            )

        def is_enough_cost(cost: float) -> bool:
            return meets_target(_scale_cost(self._request, cost / predicted.cost), self._row_count)

        def is_enough_rows(row_count: float) -> bool:
            return meets_target(self._request, row_count)

        bisection_count = 3 if predicted.rough else 8
        min_cost = find_minimum(is_enough_cost, predicted.cost, _COST_SEARCH_RANGE, bisection_count)
        min_rows = None
        # The error of a count or a sum does not depend on the row count, so rule that case out with one run.
        if is_enough_rows(MAX_UNITS):
            min_rows = find_minimum(is_enough_rows, self._row_count, (1, MAX_UNITS), bisection_count)
        return AccuracyRequirement(
            estimate=predicted.estimate,
            target=target_mae,
            cost=round_up(min_cost) if min_cost else None,
            rows=math.ceil(round_up(min_rows)) if min_rows else None,
        )

    def _predict_errors(
        self, config: StudyConfig, request: Request, include_approximate: bool = True
    ) -> list[PredictedError]:
        runner = self._get_runner(self._row_count)
        samples = runner.sample_errors(config, request, include_approximate=include_approximate)
        cost = _get_cost_amount(request)
        return [_summarize_errors(name, config.trust.model, cost, sample) for name, sample in samples.items()]


def explain_unpredictable(config: StudyConfig, request: Request) -> str | None:
    """Return why the error of `request` cannot be predicted, or None if it can."""
    if isinstance(request, NeuralRequest):
        return "A neural network's accuracy depends on its architecture and data. Try it on public or synthetic data."
    if isinstance(request, BoundsRequest):
        return "This release selects a range or a contribution bound, so it has no error to predict."
    if isinstance(request, SynthesisRequest):
        return "The accuracy of synthetic rows depends on the data. Their quality report gives it, at no further cost."
    if config.tables:
        return "Errors are not predicted for a study with several tables, whose joins depend on the data."
    for name in request.using:
        dependency = config.releases[name].request if name in config.releases else None
        if not isinstance(dependency, BoundsRequest) or not _has_placeholder(config, dependency):
            return f"The error depends on the bounds that {name!r} finds. To predict it, declare approximate bounds."
    return None


def _has_placeholder(config: StudyConfig, request: BoundsRequest) -> bool:
    """Return whether the study declares a value that can substitute for the result of `request`."""
    if request.find != "range":
        return True
    column_name = (request.column or "").lower()
    return all(column.bounds for name, column in config.columns.items() if name.lower() == column_name)


def _apply_trust_model(config: StudyConfig, model: TrustModel, site_count: int) -> StudyConfig:
    if model == "central":
        return replace(config, sites=(), trust=TrustConfig(sites_per_person=config.trust.sites_per_person))
    if not config.sites:
        sites = tuple(SiteConfig(str(index), config.source) for index in range(site_count))
        config = replace(config, sites=sites, trust=TrustConfig(colluders=1))
    total_budget = config.budget.get_spendable().with_implied_epsilon(config.budget)
    fallback_epsilon = config.trust.fallback_epsilon or DEFAULT_FALLBACK_FACTOR * total_budget.epsilon
    return replace(config, trust=replace(config.trust, model=model, fallback_epsilon=fallback_epsilon))


def _get_cost_amount(request: Request) -> float:
    return float(request.cost.epsilon or request.cost.rho)


def _scale_cost(request: Request, factor: float) -> Request:
    return replace(request, cost=request.cost.scale_privacy_loss(Decimal(f"{factor:.6g}")))


def _summarize_errors(name: str, trust_model: str, cost: float, sample: ErrorSample) -> PredictedError:
    return PredictedError(
        estimate=name,
        trust=trust_model,
        cost=cost,
        mae=sample.mean_absolute_error,
        rmse=float(np.sqrt(np.square(sample.errors).mean())),
        interval=float(np.median(sample.half_widths)) if sample.half_widths.size else None,
        spread=np.quantile(sample.errors, ERROR_QUANTILES).tolist(),
        mostly_noise=sample.noise_dominated_fraction > 0.5,
        rough=sample.is_approximate,
    )


def find_minimum(
    is_enough: Callable[[float], bool], start: float, search_range: tuple[float, float], bisection_count: int
) -> float | None:
    """Return about the smallest value in `search_range` that satisfies the monotone `is_enough`, or None.

    The search steps geometrically from `start` until it brackets the threshold, then bisects the logarithm.
    """
    minimum, maximum = search_range
    if is_enough(start):
        high = start
        while (low := max(high / _SEARCH_STEP_FACTOR, minimum)) < high and is_enough(low):
            high = low
        if low >= high:
            return high
    else:
        low = start
        while (high := min(low * _SEARCH_STEP_FACTOR, maximum)) > low and not is_enough(high):
            low = high
        if high <= low:
            return None
    for _ in range(bisection_count):
        middle = math.sqrt(low * high)
        if is_enough(middle):
            high = middle
        else:
            low = middle
    return high


def round_up(value: float) -> float:
    """Round `value` up to two significant digits."""
    unit = 10.0 ** (math.floor(math.log10(value)) - 1)
    return float(f"{math.ceil(value / unit - 1e-9) * unit:.2g}")
