"""Preview a study from its file alone: its threat model, and the predicted error of each release.

No private data is read and no ledger is opened.
"""

import math
import numbers
import os
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec
lazy from matplotlib.figure import Figure

from veilsum.accounting import Amount, PrivacyCost
from veilsum.analyses import registry
from veilsum.config.overrides import apply_trust_override
from veilsum.config.requests import Release, Request
from veilsum.config.schema import StudyConfig
from veilsum.config.sites import MAX_SITES
from veilsum.config.validation import error_context
from veilsum.errors import InputError, suggest_name
from veilsum.plan import MAX_UNITS, Plan
from veilsum.results.base import cost_to_dict
from veilsum.results.render import escape_text
from veilsum.results.table import ResultTable
from veilsum.secagg.messages import check_thresholds
from veilsum.simulation.accuracy import (
    DEFAULT_FALLBACK_FACTOR,
    AccuracyRequirement,
    ErrorPredictor,
    PredictedError,
)
from veilsum.simulation.assumptions import AssumedValues
from veilsum.simulation.forecast import (
    MAX_WIDTH_RATIO,
    PrecisionForecast,
    describe_remedy,
    forecast_release,
    plan_ahead,
    state_cost,
)
from veilsum.simulation.population import Population
from veilsum.simulation.synthetic_rows import ASSUMPTIONS
from veilsum.threats.model import (
    THREAT_HEADINGS,
    Mitigation,
    ThreatModel,
    Weakness,
    build_threat_model,
    draw_data_flow,
    get_trust_configuration,
    group_by_configuration,
)
from veilsum.threats.precision_tables import format_precision, format_precision_summary
from veilsum.threats.text import (
    INDENT,
    Section,
    format_definitions,
    format_magnitude,
    format_paragraphs,
    format_table,
    join_sections,
    wrap_text,
)
from veilsum.threats.warnings import find_weaknesses
lazy from veilsum.simulation.plots import plot_error_curves, save_figure

DEFAULT_SITE_COUNT = 5
MAX_LISTED_ESTIMATES = 5
COST_SYMBOLS = {"rho": "ρ", "epsilon": "ε", "delta": "δ"}
JOINT_NOTE = (
    "The releases with a share are accounted together, as one charge. That costs less than the sum of what each would "
    "cost by itself."
)
REAL_ROWS_WARNING = (
    "The predictions come from the study's own data, so they are NOT private, and neither is any choice that is based "
    "on them. Use synthetic or public rows."
)
NO_ROWS_NOTE = (
    "No synthetic row contributed to an estimate. If the release has a filter, omit it and pass the number of rows "
    "that it will keep. With partition selection, each group needs enough rows to pass the threshold."
)

type ErrorTargets = float | Mapping[str, float]
"""A mean absolute error for all estimates, or one for each named estimate."""


@dataclass(frozen=True)
class ReleaseForecast:
    """The cost and predicted error of one release.

    Attributes:
        name: The name of the release.
        trust: The trust model that it will use.
        cost: Its "epsilon", "delta" and, if applicable, "rho".
        bounds: Descriptions of the clipping and contribution bounds that it will apply.
        errors: The predicted error of each estimate under each trust model.
        needed: The cost or row count that each target error requires.
        precision: Its share of the budget, and the width of its intervals and the power of its tests.
        note: The reason why `errors` is empty, if a row count was given.
    """

    name: str
    trust: str
    cost: dict[str, float]
    bounds: list[str]
    precision: PrecisionForecast
    errors: list[PredictedError] = field(default_factory=list)
    needed: list[AccuracyRequirement] = field(default_factory=list)
    note: str | None = None
    predictor: ErrorPredictor | None = field(default=None, repr=False, compare=False)

    @property
    def symbol(self) -> str:
        """The symbol of the cost: "ε" or "ρ"."""
        return "ε" if self.cost["epsilon"] else "ρ"

    def to_dict(self) -> dict[str, Any]:
        """Return the forecast as JSON-compatible data."""
        fields = {
            name: value
            for name, value in vars(self).items()
            if name not in ("cost", "precision", "predictor")
        }
        return dict(msgspec.to_builtins(msgspec.structs.asdict(self.precision) | fields | self.cost))


@dataclass(frozen=True, repr=False)
class StudyPreview:
    """The threat model of a study and the predicted errors of its releases.

    Attributes:
        study: The name of the study.
        budget: The total budget.
        planned: The combined cost of the releases, including any that have already been made.
        threat_model: Who is protected from whom, with warnings.
        rows: The row count for which errors were predicted, or None if they were not.
        releases: The forecast of each release.
        assumptions: Paragraphs that state what the predictions assume.
    """

    study: str
    budget: dict[str, float]
    planned: dict[str, float]
    threat_model: ThreatModel
    rows: int | None
    releases: list[ReleaseForecast]
    assumptions: list[str]

    @property
    def errors(self) -> list[dict[str, Any]]:
        """One flat record for each release, estimate and trust model, as `--format csv` prints."""
        return [
            {"release": forecast.name, "chosen": error.trust == forecast.trust}
            | {name: value for name, value in msgspec.structs.asdict(error).items() if name != "spread"}
            for forecast in self.releases
            for error in forecast.errors
        ]

    def to_dict(self) -> dict[str, Any]:
        """Return the data that `veilsum plan --format json` prints."""
        releases = [forecast.to_dict() for forecast in self.releases]
        return dict(msgspec.to_builtins(vars(self) | {"releases": releases}))

    def plot(self, path: str | os.PathLike[str] | None = None) -> Figure:
        """Plot the distribution of each estimate's error, from a quarter of its cost to four times its cost.

        Args:
            path: A .png, .svg or .pdf file to save the figure to.

        Returns:
            The Matplotlib figure.

        Raises:
            InputError: If no error was predicted, or `path` cannot be written.
        """
        curves = [
            forecast.predictor.compute_error_curve(forecast.name)
            for forecast in self.releases
            if forecast.predictor and not forecast.note
        ]
        if not curves or self.rows is None:
            raise InputError(
                "There is no predicted error to plot. Pass rows, and declare a release or pass sql."
            )
        figure = plot_error_curves(curves, self.rows)
        if path is not None:
            save_figure(figure, path)
        return figure

    def __repr__(self) -> str:
        return join_sections(format_preview_sections(self))


def plan(
    path: str | os.PathLike[str],
    rows: int | None = None,
    *,
    sql: str | None = None,
    epsilon: Amount | None = None,
    delta: Amount = 0,
    rho: Amount | None = None,
    trust: str | None = None,
    target: ErrorTargets | None = None,
    sites: int | None = None,
    assume: AssumedValues | None = None,
    data: str | os.PathLike[str] | None = None,
    max_ratio: float = MAX_WIDTH_RATIO,
) -> StudyPreview:
    """Describe a study's threat model and predict the error of its releases, without its data and at no cost.

    Args:
        path: The study file.
        rows: A rough public estimate of the row count across all sites. Errors are predicted only if it or `data`
            is given.
        sql: A query to preview instead of the declared releases.
        epsilon: The ε of `sql`.
        delta: The δ of `sql`.
        rho: The ρ of `sql`, instead of `epsilon`.
        trust: A trust model for `sql`, instead of the study's.
        target: A mean absolute error for which to find the required cost or row count. A mapping gives one for each
            named estimate.
        sites: The number of sites to split a single-table study across when comparing trust models. The default is 5.
        assume: Assumed rates, means and effects, such as `{"died": 0.1, "died~arm": 0.8}`. See docs/planning.md.
        data: A file of synthetic or public rows to predict from, instead of `assume`. `rows` defaults to its row count.
        max_ratio: A release is starved if its intervals are more than this many times as wide as without privacy.

    Returns:
        The threat model and the forecast of each release.

    Raises:
        InputError: If the study file, the query or an argument is invalid.
    """
    config = registry.load_study_config(validate_path(path))
    if config.sites:
        with error_context("[trust]"):
            check_thresholds(len(config.sites), config.trust.colluders, config.trust.dropouts)
    row_count = None if rows is None else validate_count("rows", rows, 1, MAX_UNITS)
    population = Population(config, assume, None if data is None else validate_path(data))
    if row_count is None and population.data:
        row_count = population.count_rows(config)
    if not isinstance(max_ratio, numbers.Real) or not 1.01 <= max_ratio <= 100:
        raise InputError(f"max_ratio is {max_ratio!r:.40}, but must be a number from 1.01 to 100.")
    if row_count is None and (target is not None or sites is not None or assume):
        raise InputError(
            "target, sites and assume need a row count. Pass rows too, as a rough public estimate."
        )
    site_count = _resolve_site_count(config, sites)
    _validate_target_values(target)
    if sql is not None:
        arguments = {"sql": sql, "epsilon": epsilon, "delta": delta, "rho": rho, "trust": trust}
        releases: Mapping[str, Release] = {"query": registry.build_release(None, arguments)}
    elif (epsilon, rho, trust) != (None, None, None) or str(delta) != "0":
        raise InputError("epsilon, delta, rho and trust apply only to a query to preview. Pass its sql too.")
    else:
        releases = config.releases

    requests = {name: release.request for name, release in releases.items()}
    plans = {name: plan_ahead(config, release) for name, release in releases.items()}
    forecasts = []
    for name, request in requests.items():
        precision = forecast_release(config, name, request, plans[name], row_count, population, max_ratio)
        forecast = _describe_release(config, request, plans[name], precision)
        if row_count is not None and not precision.note:
            predictor = ErrorPredictor(config, state_cost(request, plans[name]), row_count, population)
            forecast = _add_predictions(forecast, predictor, site_count, target)
        forecasts.append(forecast)
    _validate_target_names(target, forecasts)

    charges = [
        item.get_budget_charge(config.budget) for item in plans.values() if item and not item.allocation
    ]
    charges += [item.allocation.cost for item in plans.values() if item and item.allocation][:1]
    total_cost = sum(charges, PrivacyCost())
    configurations = group_by_configuration(
        config, [(name, get_trust_configuration(config, request)) for name, request in requests.items()]
    )
    weaknesses = find_weaknesses(config, configurations, row_count)
    weaknesses += _find_plan_weaknesses(config, total_cost, forecasts)
    if population.data and _is_study_data(config, population.data):
        weaknesses.append(Weakness("real rows", REAL_ROWS_WARNING))
    return StudyPreview(
        study=config.name,
        budget=cost_to_dict(config.budget.get_spendable().with_implied_epsilon(config.budget)),
        planned=cost_to_dict(total_cost.with_implied_epsilon(config.budget)),
        threat_model=build_threat_model(config, configurations, weaknesses),
        rows=row_count,
        releases=forecasts,
        assumptions=[]
        if row_count is None
        else _list_assumptions(config, requests, site_count, assume, population.data),
    )


def format_preview_sections(preview: StudyPreview) -> Iterator[Section]:
    """Yield the sections of the terminal output. Warnings come last, so that they stay on the screen."""
    threat_model = preview.threat_model
    yield f"Who is protected in the study {preview.study!r}", format_paragraphs(threat_model.protected)
    yield "What ε means", format_paragraphs(threat_model.meaning)
    for mitigation in threat_model.defences:
        title = f"Threat model: {mitigation.title}"
        if len(threat_model.defences) > 1:
            title += f", for {', '.join(mitigation.releases)}"
        yield escape_text(title), _format_mitigation(mitigation)
    yield "Not covered", format_definitions(threat_model.not_covered.items())
    title = f"Releases: {_format_cost(preview.planned)}, of a budget of {_format_cost(preview.budget)}"
    yield title, _format_releases(preview)
    if preview.rows is not None and preview.releases:
        yield f"Assumptions about the {preview.rows:,} rows", format_paragraphs(preview.assumptions)
        for forecast in preview.releases:
            title = f"Predicted error of {forecast.name}, at {_format_cost(forecast.cost)}"
            yield escape_text(title), _format_forecast(forecast)
        for forecast in preview.releases:
            if forecast.precision.estimates or forecast.precision.tests:
                title = f"Precision of {forecast.name}, under the {forecast.trust} trust model"
                yield escape_text(title), format_precision(forecast.precision)
        yield (
            "Precision of each release",
            format_precision_summary([item.precision for item in preview.releases]),
        )
    warnings = format_definitions((weakness.kind, weakness.text) for weakness in threat_model.weaknesses)
    yield "Warnings", warnings or wrap_text("None were found in the study file.")


def validate_path(path: object) -> Path:
    """Return `path` as a `Path`, or raise `InputError` if it has another type."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"Expected the path of a file, but received a {type(path).__name__}.")
    return Path(path)


def validate_count(name: str, value: object, minimum: int, maximum: int) -> int:
    """Return the argument `name` as an `int`, or raise `InputError` unless it is an integer within the limits."""
    if (
        isinstance(value, bool)
        or not isinstance(value, numbers.Integral)
        or not minimum <= int(value) <= maximum
    ):
        raise InputError(f"{name} is {value!r:.40}, but must be an integer from {minimum} to {maximum:,}.")
    return int(value)


def _resolve_site_count(config: StudyConfig, sites: int | None) -> int:
    if sites is None:
        return DEFAULT_SITE_COUNT
    site_count = validate_count("sites", sites, 2, MAX_SITES)
    if config.sites:
        raise InputError(
            "sites applies only to a single-table study, but this study declares [sites]. Omit it."
        )
    return site_count


def _validate_target_values(target: ErrorTargets | None) -> None:
    if target is None:
        return
    for value in target.values() if isinstance(target, Mapping) else [target]:
        if not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
            raise InputError(f"target is {value!r:.40}, but must be a mean absolute error above 0.")


def _validate_target_names(target: ErrorTargets | None, forecasts: Sequence[ReleaseForecast]) -> None:
    if not isinstance(target, Mapping):
        return
    known_names = list(dict.fromkeys(error.estimate for forecast in forecasts for error in forecast.errors))
    for name in target:
        if name not in known_names:
            raise InputError(
                f"target is invalid: there is no estimate {name!r:.60}. {suggest_name(str(name), known_names)}"
            )


def _is_study_data(config: StudyConfig, path: Path) -> bool:
    sources = [config.source, *(site.source for site in config.sites)]
    return any(source.path and source.path.resolve() == path.resolve() for source in sources)


def _describe_release(
    config: StudyConfig, request: Request, release_plan: Plan | None, precision: PrecisionForecast
) -> ReleaseForecast:
    return ReleaseForecast(
        name=precision.name,
        precision=precision,
        note=precision.note,
        trust=apply_trust_override(config, request).trust.model,
        cost=cost_to_dict(release_plan.cost if release_plan else request.cost),
        bounds=list(release_plan.bound_descriptions) if release_plan and not request.using else [],
    )


def _add_predictions(
    forecast: ReleaseForecast, predictor: ErrorPredictor, site_count: int, target: ErrorTargets | None
) -> ReleaseForecast:
    errors = predictor.compare_trust_models(site_count)
    chosen_errors = [error for error in errors if error.trust == forecast.trust]
    requirements = []
    for error in chosen_errors:
        target_mae = target.get(error.estimate) if isinstance(target, Mapping) else target
        if target_mae is not None:
            requirements.append(predictor.find_requirement(error, float(target_mae)))
    note = None if chosen_errors else NO_ROWS_NOTE
    return replace(forecast, errors=errors, needed=requirements, note=note, predictor=predictor)


def _find_plan_weaknesses(
    config: StudyConfig, total_cost: PrivacyCost, forecasts: Sequence[ReleaseForecast]
) -> Iterator[Weakness]:
    budget = config.budget.get_spendable()
    if not total_cost.fits_within(budget):
        yield Weakness(
            "over budget",
            f"The releases need {total_cost}, but the budget is {budget}. They will be refused.",
        )
    for forecast in forecasts:
        names = [
            error.estimate
            for error in forecast.errors
            if error.trust == forecast.trust and error.mostly_noise
        ]
        if len(names) > MAX_LISTED_ESTIMATES:
            names = [*names[:MAX_LISTED_ESTIMATES], "…"]
        if names:
            text = (
                f"In {forecast.name}, noise will dominate {', '.join(names)}. Use fewer groups or a larger ε."
            )
            yield Weakness("mostly noise", text)
        if forecast.precision.remedy:
            yield Weakness("starved", describe_remedy(forecast.precision))


def _list_assumptions(
    config: StudyConfig,
    requests: Mapping[str, Request],
    site_count: int,
    assume: AssumedValues | None,
    data: Path | None,
) -> list[str]:
    if config.sites:
        comparison = "the central model pools the rows of all sites"
    else:
        comparison = f"the table is split across {site_count} sites with 1 colluder"
    if not config.trust.fallback_epsilon:
        comparison += f", and layered has a fallback_epsilon of {DEFAULT_FALLBACK_FACTOR} times the budget"
    row_assumptions, error_assumptions = ASSUMPTIONS
    if data:
        row_assumptions = f"The rows are distributed as those in {data.name}, with the same effects."
    elif assume:
        stated = ", ".join(f"{key} = {value:g}" for key, value in assume.items())
        row_assumptions = f"Assumed: {stated}. {row_assumptions}"
    assumptions = [
        row_assumptions,
        error_assumptions,
        f"In the comparison of trust models, {comparison}.",
        "MAE is the mean absolute error, and RMSE is the root mean square error. The interval is the confidence "
        "interval that will be released. For hypothesis tests, survival curves and Table 1, it includes sampling "
        "error.",
    ]
    if any(request.using for request in requests.values()):
        assumptions.append("Declared bounds substitute for those that earlier releases will estimate.")
    return assumptions


def _format_cost(cost: Mapping[str, float]) -> str:
    parts = [f"{symbol} = {cost[name]:g}" for name, symbol in COST_SYMBOLS.items() if cost.get(name)]
    return ", ".join(parts).replace("e-0", "e-") or "ε = 0"


def _describe_cost(forecast: ReleaseForecast) -> str:
    cost = _format_cost(forecast.cost)
    share = forecast.precision.share
    return f"{100 * share:.3g}% of the joint charge (by itself, {cost})" if share else cost


def _format_mitigation(mitigation: Mitigation) -> str:
    blocks = [textwrap.indent(draw_data_flow(mitigation.flow), INDENT)]
    for number, threat in enumerate(mitigation.threats, 1):
        definitions = zip(map(str.lower, THREAT_HEADINGS), threat.cells, strict=True)
        blocks.append(f"{INDENT}[{number}] {threat.leak}\n{format_definitions(definitions, INDENT * 3)}")
    return "\n\n".join(blocks)


def _format_releases(preview: StudyPreview) -> str:
    if not preview.releases:
        return wrap_text(
            "No release is declared. Add [releases.NAME], or preview a query with --sql and --epsilon."
        )
    rows = [[forecast.name, _describe_cost(forecast), forecast.trust] for forecast in preview.releases]
    text = format_table(ResultTable(["release", "cost", "trust"], rows))
    if any(forecast.precision.share for forecast in preview.releases):
        text += "\n\n" + wrap_text(JOINT_NOTE)
    if preview.rows is None:
        text += "\n\n" + wrap_text("To predict the error of each release, add --rows N.")
    return text


def _format_forecast(forecast: ReleaseForecast) -> str:
    if forecast.note:
        return wrap_text(forecast.note)
    rows = []
    names = list(dict.fromkeys(error.estimate for error in forecast.errors))
    is_abridged = len(names) > MAX_LISTED_ESTIMATES and all(error.rough for error in forecast.errors)
    for name in names[:MAX_LISTED_ESTIMATES] if is_abridged else names:
        estimate_errors = [error for error in forecast.errors if error.estimate == name]
        for index, error in enumerate(estimate_errors):
            rows.append([name if index == 0 else "", *_format_error_cells(error, forecast.trust)])
    header = ["estimate", "trust", "MAE", "RMSE", "95% interval", ""]
    notes = [_format_requirement(requirement, forecast.symbol) for requirement in forecast.needed]
    if is_abridged:
        notes.append(f"{len(names) - MAX_LISTED_ESTIMATES:,} more estimates are listed by --format csv.")
    if any(error.rough for error in forecast.errors):
        notes.append(
            "Figures marked ≈ are approximate: they come from few trials, and depend more on the data."
        )
    return "\n".join(
        [format_table(ResultTable(header, rows, numeric_columns=(2, 3, 4))), *map(wrap_text, notes)]
    )


def _format_error_cells(error: PredictedError, chosen_model: str) -> list[str]:
    prefix = "≈" if error.rough else ""
    interval = "" if error.interval is None else f"±{format_magnitude(error.interval)}"
    remarks = []
    if error.trust == chosen_model:
        remarks.append("◀ this study")
    if error.mostly_noise:
        remarks.append("mostly noise")
    mae = prefix + format_magnitude(error.mae)
    rmse = prefix + format_magnitude(error.rmse)
    return [error.trust, mae, rmse, interval, ", ".join(remarks)]


def _format_requirement(requirement: AccuracyRequirement, symbol: str) -> str:
    goal = f"For an MAE of {requirement.target:g} in {requirement.estimate}:"
    cost = (
        f"{symbol} = {requirement.cost:g} with this row count"
        if requirement.cost
        else f"no {symbol} is enough"
    )
    if requirement.rows is None:
        return f"{goal} {cost}; no number of rows is enough at this {symbol}."
    rows = "any number of rows" if requirement.rows == 1 else f"{requirement.rows:,} rows"
    return f"{goal} {cost}, or {rows} at this {symbol}."
