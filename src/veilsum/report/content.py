"""Collect the content of a privacy report. All of it comes from the study file or the ledger."""

import contextlib
import datetime
import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

import veilsum
from veilsum.accounting import PrivacyCost
from veilsum.accounting.joint import JointAllocation
from veilsum.analyses import registry
from veilsum.analyses.query.parser import QueryRequest
from veilsum.analyses.table1 import Table1
from veilsum.config.identity import RequestRecord
from veilsum.config.overrides import apply_found_bounds
from veilsum.config.requests import Request
from veilsum.config.schema import StudyConfig
from veilsum.errors import Error, InputError, suggest_name
from veilsum.ledger import Charge, Ledger, LedgerEntry, ReleaseOutcome
from veilsum.plan import MAX_UNITS, Plan
from veilsum.report.release_counts import CombinedCount, combine_answers, plan_query_structure
from veilsum.results.base import ReleaseResult, cost_to_dict, entry_to_dict, summarize_budget
from veilsum.results.labels import Labels
from veilsum.simulation.accuracy import ErrorCurve, ErrorPredictor
from veilsum.simulation.forecast import PrecisionForecast, forecast_release, plan_ahead, state_cost
from veilsum.simulation.population import Population
from veilsum.simulation.synthetic_rows import ASSUMPTIONS
from veilsum.threats.model import (
    PUBLIC_INFORMATION,
    ThreatModel,
    Weakness,
    build_threat_model,
    get_recorded_configuration,
    get_trust_configuration,
    group_by_configuration,
    has_guarantee_changed,
    lacks_colluder_count,
)
from veilsum.threats.warnings import INEFFECTIVE_EPSILON, find_weaknesses

MAX_PREDICTED_RELEASES = 6
MAX_FORECAST_RELEASES = 30
MAX_ENTRIES_SEARCHED_FOR_COUNT = 100
MAX_LISTED_TITLES = 10
DEFAULT_ROW_COUNT = 1_000

# The sentences of `SpendingHistory.describe`, which end a recorded guarantee.
_HISTORY_PATTERN = re.compile(
    "(With the earlier|The studies have|No spending is recorded|The ledger was reset).*"
)

COMBINATION_NOTE = (
    "A count that several releases estimate, such as the size of a group, is their inverse-variance weighted mean, "
    "adjusted so that parts add up to totals. Releases are combined only if their counts agree within the noise. Each "
    "effect comes from its own release, so it can differ slightly from one that is recomputed from the counts."
)
SUBSET_NOTE = (
    "This analysis counts other records than the rest, because it leaves out missing values or the data changed "
    "between releases."
)


@dataclass(frozen=True)
class ReportEntry:
    """A ledger entry, and its result if it has a readable one.

    Attributes:
        result: The result to show. Its counts are combined with those of other releases.
        stored_result: The result as it was released.
        is_subset: Whether it counts clearly other rows than another release with the same filter.
    """

    ledger_entry: LedgerEntry
    result: ReleaseResult | None
    stored_result: ReleaseResult | None
    is_subset: bool = False

    @property
    def charge(self) -> Charge:
        return self.ledger_entry.charge

    @property
    def title(self) -> str:
        return self.charge.name or f"query {self.ledger_entry.number}"

    @property
    def status(self) -> str:
        if self.result is not None:
            return "released"
        return "unreadable" if self.ledger_entry.answer else "unfinished"

    def format_cost(self) -> str:
        """Return the release's own cost, or its share of a joint charge."""
        return _format_cost(self.charge.name, self.charge.cost, self.charge.allocation)

    def to_dict(self) -> dict[str, Any]:
        """Return the charge without its stored answer, which for a neural network contains the weights."""
        fields = entry_to_dict(replace(self.ledger_entry, answer=None))
        del fields["answer"]
        return fields | {"status": self.status}


@dataclass(frozen=True)
class Question:
    """A release that was charged or is declared. `cost` is its own cost, or its share of a joint charge."""

    title: str
    request: Request
    purpose: str
    cost: str
    is_pending: bool
    column_names: Sequence[str]


class AccuracyTradeoff(msgspec.Struct, frozen=True):
    """The predicted errors of the study's queries at several costs. The fields are keys in the JSON output.

    Attributes:
        rows: The number of synthetic rows.
        source: Where that number came from.
        spreads: The errors of each query.
        assumptions: Paragraphs that state what the predictions assume.
    """

    rows: int
    source: str
    spreads: list[ErrorCurve]
    assumptions: tuple[str, ...] = ASSUMPTIONS


@dataclass(frozen=True)
class ReportData:
    """The content of a privacy report.

    Attributes:
        site_name: The site whose ledger was read, or None for the study's own ledger.
        budget: The "total", "spent" and "remaining" budget.
        pending_names: The declared releases that have not been made.
        unprotected_notes: Sentences about releases that had almost no protection.
        combined_counts: The totals and group sizes that several releases estimate.
        row_count: The number of rows that was given for predictions, if any.
        assumption_text: Those assumptions, as they were given.
        population: The rows that those predictions assume.
    """

    config: StudyConfig
    date: datetime.date
    purpose: str
    site_name: str | None
    budget: dict[str, PrivacyCost]
    threat_model: ThreatModel
    entries: list[ReportEntry]
    pending_names: list[str]
    unprotected_notes: list[str]
    combined_counts: list[CombinedCount]
    row_count: int | None
    population: Population
    assumption_text: str

    @functools.cached_property
    def labels(self) -> Labels:
        return Labels.from_config(self.config)

    @property
    def history_note(self) -> str:
        """Sentences about spending on the same data that this study's ledger does not hold, if there was any."""
        matches = (_HISTORY_PATTERN.search(entry.charge.guarantee) for entry in reversed(self.entries))
        recorded_note = next((match[0] for match in matches if match), "")
        if not self.entries:  # An application has no charge that could have recorded the history.
            history = Ledger.from_config(self.config, self.site_name).read_history()
            recorded_note = history.describe(self.config.budget)
        # A study can be added to previous_studies after the last charge.
        unrecorded_names = [
            f"“{name}”" for name in self.config.previous_studies if f"{name!r:.70}" not in recorded_note
        ]
        if not unrecorded_names:
            return recorded_note
        return (
            f"{recorded_note} The same data was used by {', '.join(unrecorded_names)}, whose spending adds to the ε "
            "and δ that are stated here."
        ).lstrip()

    @functools.cached_property
    def assumed_rows(self) -> tuple[int, str]:
        """The row count from which errors are predicted, and where it came from."""
        if self.row_count:
            return self.row_count, "as given"
        if row_count := _find_released_row_count(self.config, self.entries):
            return row_count, "from a released count"
        return DEFAULT_ROW_COUNT, "as an example"

    @functools.cached_property
    def accuracy(self) -> AccuracyTradeoff | None:
        return _predict_accuracy_tradeoff(self)

    @functools.cached_property
    def plans(self) -> dict[str, Plan]:
        """The plan of each declared release that is pending or draws on a joint charge."""
        charged = [entry.charge.allocation for entry in self.entries if entry.charge.allocation]
        distinct = [
            allocation for index, allocation in enumerate(charged) if allocation not in charged[:index]
        ]
        plans = {}
        for name, release in self.config.releases.items():
            # The report should still list a release that is invalid, or that the budget cannot pay for.
            with contextlib.suppress(Error):
                is_required = release.request.is_joint or name in self.pending_names[:MAX_FORECAST_RELEASES]
                if is_required and not release.request.get_network_name():
                    plans[name] = plan_ahead(self.config, release, distinct)
        return {name: plan for name, plan in plans.items() if plan}

    @functools.cached_property
    def forecasts(self) -> list[PrecisionForecast]:
        """The expected precision of the pending releases."""
        forecasts = []
        for name in self.pending_names[:MAX_FORECAST_RELEASES]:
            request = self.config.releases[name].request
            try:
                forecast = forecast_release(
                    self.config,
                    name,
                    request,
                    self.plans.get(name),
                    self.assumed_rows[0],
                    self.population,
                    None,
                )
            except InputError as error:
                forecast = PrecisionForecast(name, None, None, note=str(error))
            forecasts.append(forecast)
        return forecasts

    @property
    def joint_costs(self) -> list[PrivacyCost]:
        """The cost of each joint charge, whether it was made or is planned."""
        allocations = [
            *(entry.charge.allocation for entry in self.entries),
            *(plan.allocation for plan in self.plans.values()),
        ]
        return [
            each.cost for index, each in enumerate(allocations) if each and each not in allocations[:index]
        ]

    @functools.cached_property
    def questions(self) -> list[Question]:
        """The charged releases, then the pending ones."""
        questions = {}
        for entry in self.entries:
            record = entry.charge.request_record
            cost = entry.format_cost()
            questions[entry.title] = Question(
                entry.title, record.request, entry.charge.why, cost, False, [*record.columns]
            )
        for name in self.pending_names:
            release = self.config.releases[name]
            column_names = list(RequestRecord.from_request(self.config, release.request).columns)
            cost = _format_cost(
                name, release.request.cost, self.plans[name].allocation if name in self.plans else None
            )
            questions[name] = Question(name, release.request, release.why, cost, True, column_names)
        return list(questions.values())

    def select_released_entries(self, names: Sequence[str] | None) -> list[ReportEntry]:
        """Return the entries of the releases `names`. The default is all with a result, declared ones first."""
        entries = {entry.title: entry for entry in self.entries if entry.result is not None}
        if names is None:
            names = [name for name in {**self.config.releases, **entries} if name in entries]
        for name in (names := [names] if isinstance(names, str) else names):
            if name not in entries:
                raise InputError(f"No result is named {name!r:.60}. {suggest_name(str(name), entries)}")
        return [entries[name] for name in dict.fromkeys(names)]

    @property
    def release_purposes(self) -> dict[str, str]:
        """The stated purpose of each charged or pending release, by title."""
        purposes = {entry.title: entry.charge.why for entry in self.entries}
        return purposes | {name: self.config.releases[name].why for name in self.pending_names}

    def to_dict(self) -> dict[str, Any]:
        """Return the report as JSON-compatible data."""
        config = self.config
        fields = {
            "format": "veilsum report",
            "version": 1,
            "veilsum": veilsum.__version__,
            "study": config.name,
            "date": self.date,
            "purpose": self.purpose,
            "reasons": self.release_purposes,
            "unit": config.unit,
            "sites": [site.name for site in config.sites],
            "sites_per_person": config.trust.sites_per_person,
            "ledger_of": self.site_name,
            "budget": {
                name: cost_to_dict(cost, bool(config.budget.rho)) for name, cost in self.budget.items()
            },
            "threat_model": self.threat_model,
            "ethics": config.ethics,
            "releases": [
                entry.stored_result.to_dict() for entry in self.entries if entry.stored_result is not None
            ],
            "combined_counts": self.combined_counts,
            "pending": self.pending_names,
            "unprotected": self.unprotected_notes,
            "public": PUBLIC_INFORMATION,
            "precision": self.accuracy,
            "forecasts": self.forecasts,
            "ledger": [entry.to_dict() for entry in self.entries],
        }
        return dict(msgspec.json.decode(msgspec.json.encode(fields)))


def collect_report_data(
    config: StudyConfig,
    ledger_entries: Sequence[LedgerEntry],
    purpose: str,
    row_count: int | None,
    site_name: str | None,
    assume: Mapping[str, float] | None = None,
    data_path: Path | None = None,
) -> ReportData:
    """Return the content of the report on `ledger_entries`."""
    results = {entry.number: _decode_result(config, entry) for entry in ledger_entries}
    combined = combine_answers(
        config, (entry for entry in ledger_entries if results[entry.number] is not None)
    )
    entries = []
    for entry in ledger_entries:
        stored = results[entry.number]
        result = (
            _decode_result(config, combined.entries[entry.number])
            if entry.number in combined.entries
            else None
        )
        is_subset = entry.number in combined.subset_numbers
        entries.append(ReportEntry(entry, stored if result is None else result, stored, is_subset))
    answered_names = {entry.charge.name for entry in ledger_entries if entry.answer}
    pending_names = [name for name in config.releases if name not in answered_names]
    spent = sum((entry.charge.budget_charge for entry in entries), PrivacyCost())

    # Lowering the budget below the amount already spent does not improve the guarantee.
    overspend = spent.subtract(config.budget.get_spendable())
    effective_config = replace(config, budget=config.budget + overspend)
    releases = [
        (entry.title, get_recorded_configuration(effective_config, entry.charge)) for entry in entries
    ]
    for name in pending_names:
        releases.append((name, get_trust_configuration(effective_config, config.releases[name].request)))
    configurations = group_by_configuration(effective_config, releases)
    weaknesses = find_weaknesses(effective_config, configurations, row_count)
    weaknesses += _find_ledger_weaknesses(config, entries, spent)

    return ReportData(
        config=config,
        date=datetime.datetime.now(datetime.UTC).date(),
        purpose=purpose or config.ethics.purpose,
        site_name=site_name,
        budget=summarize_budget(config.budget, spent),
        threat_model=build_threat_model(effective_config, configurations, weaknesses),
        entries=entries,
        pending_names=pending_names,
        unprotected_notes=list(_list_unprotected(entries)),
        combined_counts=combined.counts,
        row_count=row_count,
        population=Population(config, assume, data_path),
        assumption_text=f"rows like those of {data_path.name}"
        if data_path
        else ", ".join(f"{key} = {value:g}" for key, value in (assume or {}).items()),
    )


def _format_cost(name: str | None, cost: PrivacyCost, allocation: JointAllocation | None) -> str:
    if allocation and name in allocation.shares:
        return f"{allocation.shares[name].fraction * 100:.3g}%"
    return str(cost) if cost.epsilon or cost.rho else "a share by weight"


def _decode_result(config: StudyConfig, entry: LedgerEntry) -> ReleaseResult | None:
    """Return None for an invalid answer. A site stores whatever the coordinator sent, and must still list it."""
    if not entry.answer:
        return None
    try:
        return registry.build_result(ReleaseOutcome(entry, replayed=False), config)
    except msgspec.DecodeError, Error:
        return None


def _find_ledger_weaknesses(
    config: StudyConfig, entries: Sequence[ReportEntry], spent: PrivacyCost
) -> Iterator[Weakness]:
    explanation = (
        "The threat tables use the current settings. The guarantee listed with each release is the one that applied "
        "when it was made."
    )
    if changed := [entry for entry in entries if has_guarantee_changed(config, entry.charge)]:
        text = f"The study's trust settings have changed since it released {_format_titles(changed)}."
        yield Weakness("changed settings", f"{text} {explanation}")
    if unrecorded := [entry for entry in entries if lacks_colluder_count(entry.charge)]:
        text = f"The ledger does not record the value of colluders for {_format_titles(unrecorded)}."
        yield Weakness("unrecorded settings", f"{text} {explanation}")
    if not spent.fits_within(config.budget.get_spendable()):
        text = "The budget was lowered below the amount already spent. The guarantee that holds is the amount spent."
        yield Weakness("over budget", text)


def _list_unprotected(entries: Sequence[ReportEntry]) -> Iterator[str]:
    if weak := [entry for entry in entries if entry.charge.cost.epsilon > INEFFECTIVE_EPSILON]:
        yield f"ε is above {INEFFECTIVE_EPSILON} in {_format_titles(weak)}, so the noise gives almost no protection."
    if exposed := [entry for entry in entries if entry.charge.simulated and not entry.charge.fallback]:
        yield f"The operator of the simulated enclave could read the exact sums of {_format_titles(exposed)}."


def _format_titles(entries: Sequence[ReportEntry]) -> str:
    text = ", ".join(f"“{entry.title}”" for entry in entries[:MAX_LISTED_TITLES])
    if len(entries) > MAX_LISTED_TITLES:
        text += f" and {len(entries) - MAX_LISTED_TITLES:,} more"
    return text


def _predict_accuracy_tradeoff(data: ReportData) -> AccuracyTradeoff | None:
    """Predict the errors of the first few queries' counts, sums and means, or return None if there are none."""
    config = data.config
    releases = [
        (entry.title, entry.charge.request_record.request, entry.charge.found_bounds)
        for entry in data.entries
        if entry.result is not None
    ]
    releases += [(name, config.releases[name].request, ()) for name in data.pending_names]
    queries = [
        (title, request, found_bounds)
        for title, request, found_bounds in releases
        if isinstance(request, QueryRequest) and len(request.using) == len(found_bounds)
    ]
    row_count, source = data.assumed_rows
    curves = []
    for title, request, found_bounds in queries[:MAX_PREDICTED_RELEASES]:
        stated_request = state_cost(request, data.plans.get(title)) if request.is_joint else request
        if stated_request.is_joint:
            continue
        # A past request may name a column or a trust model that the study no longer has.
        with contextlib.suppress(InputError):
            predictor = ErrorPredictor(
                apply_found_bounds(config, found_bounds), replace(stated_request, using=()), row_count
            )
            curve = predictor.compute_error_curve(title, include_approximate=False)
            if curve.errors:
                curves.append(curve)
    return AccuracyTradeoff(row_count, source, curves) if curves else None


def _find_released_row_count(config: StudyConfig, entries: Sequence[ReportEntry]) -> int | None:
    """Return the total of the first released COUNT(*) or Table 1 that includes every row, if there is one."""
    for entry in entries[:MAX_ENTRIES_SEARCHED_FOR_COUNT]:
        request = entry.charge.request_record.request
        if isinstance(entry.result, Table1) and not getattr(request, "where", None):
            return min(max(int(entry.result.rows[0]["value"]), 0), MAX_UNITS)
        if entry.result is None or not isinstance(request, QueryRequest):
            continue
        try:
            query_plan = plan_query_structure(config, request)
        except InputError:
            continue
        plan = query_plan.plain_measurement
        if (
            plan is None
            or plan.measurement.where
            or plan.selections
            or query_plan.postprocessing.omits_groups
        ):
            continue
        for call in plan.measurement.calls:
            if call.function == "count" and call.column is None:
                return min(sum(row.get(call.name, 0) for row in entry.result.rows), MAX_UNITS)
    return None
