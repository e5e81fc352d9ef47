"""Find the counts in each kind of stored answer, and return copies of the answers that have the combined counts.

Only counts, and the percentages that follow from them, are replaced. The ledger's answers never change.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, get_args

import msgspec
import numpy as np
from msgspec.structs import replace

from veilsum.analyses import registry
from veilsum.analyses.base import Label, get_max_contributions, get_stored_labels, parse_filter
from veilsum.analyses.clinical import CategoricalFactor, normalize_label
from veilsum.analyses.hypothesis_tests import StoredChiSquareTest, StoredTwoSampleTest
from veilsum.analyses.mann_whitney import StoredMannWhitneyTest
from veilsum.analyses.query.parser import QueryRequest
from veilsum.analyses.query.planner import QueryPlan, build_query_plan
from veilsum.analyses.query.table_selection import select_table
from veilsum.analyses.survival.kaplan_meier import StoredSurvivalCurves
from veilsum.analyses.table1.estimator import StoredTable1, Table1Row
from veilsum.analyses.treatment_effect.estimation import StoredArm, StoredComparison, StoredTreatmentEffect
from veilsum.config.fitted_model import FittedClassifier, FittedCox, FittedModel
from veilsum.config.identity import RequestRecord
from veilsum.config.requests import Request
from veilsum.config.schema import StudyConfig
from veilsum.errors import InputError
from veilsum.inference.intervals import CONFIDENCE, NORMAL_CRITICAL_VALUE, Estimate
from veilsum.ledger import LedgerEntry
from veilsum.report.combination import TOTAL, Cell, Measurement, ReleaseCounts, combine_counts
from veilsum.results.base import TOTAL_INTERVAL, StoredTable
from veilsum.results.counts import compute_detection_limit
from veilsum.results.table import INTERVAL_SUFFIXES
from veilsum.sql.expressions import normalize_name

MAX_COMBINED_CELLS = 20_000  # In the two-way table of one release.

_BINARY_LEVELS = ("0", "1")
_EVENT = _BINARY_LEVELS[1]

type _Counts = Mapping[Cell, Estimate]


class CombinedCount(msgspec.Struct, frozen=True):
    """A count that several releases estimate, with its 95% noise interval. The fields are keys in the JSON output.

    Attributes:
        group: The level of each column that selects the rows. It is empty for all rows.
        where: The filter of the releases, if they have one.
        releases: The numbers in the ledger of the releases that were combined.
    """

    group: dict[str, str | None]
    count: float
    count_low: float
    count_high: float
    where: str | None
    releases: list[int]


class CombinedAnswers(NamedTuple):
    """The outcome of combining a ledger's answers.

    Attributes:
        entries: By number, copies of the entries whose answers now have combined counts.
        counts: The combined totals and group sizes.
        subset_numbers: The numbers of the entries that count clearly other rows than the first release that has the
            same filter, usually because they leave out missing values.
    """

    entries: dict[int, LedgerEntry]
    counts: list[CombinedCount]
    subset_numbers: set[int]


class _CountSource(NamedTuple):
    """The counts in one answer, and the function that returns the answer with other values for them."""

    tables: list[tuple[str, ...]]
    cells: dict[Cell, Measurement]
    substitute: Callable[[_Counts], msgspec.Struct]
    is_complete: bool = False
    outcome: str | None = None


def combine_answers(config: StudyConfig, entries: Iterable[LedgerEntry]) -> CombinedAnswers:
    """Combine the counts of `entries`, which must have readable answers."""
    sources_by_rows: dict[Hashable, list[tuple[LedgerEntry, _CountSource]]] = defaultdict(list)
    for entry in entries:
        try:
            if found := _find_source(config, entry):
                sources_by_rows[found[0]].append((entry, found[1]))
        except InputError:  # The request names a column that the study no longer has.
            continue
    combined = CombinedAnswers({}, [], set())
    for members in sources_by_rows.values():
        if len(members) > 1:
            _combine_members(config, members, combined)
    return combined


def plan_query_structure(config: StudyConfig, request: QueryRequest) -> QueryPlan:
    """Return a plan that shows what `request` measures. Its noise is arbitrary, as a joint release has no cost."""
    return build_query_plan(config, replace(request, cost=config.budget.get_spendable()))


def _combine_members(
    config: StudyConfig, members: Sequence[tuple[LedgerEntry, _CountSource]], combined: CombinedAnswers
) -> None:
    """Combine releases that have the same filter, and add the outcome to `combined`."""
    releases = [
        ReleaseCounts(source.tables, source.cells, source.is_complete, source.outcome)
        for _, source in members
    ]
    columns = {column for release in releases for table in release.tables for column in table}
    levels = {column: _list_levels(config, column) for column in columns}
    for cluster_index, (indices, counts) in enumerate(combine_counts(releases, levels)):
        cluster = [members[index] for index in indices]
        numbers = [entry.number for entry, _ in cluster]
        if cluster_index:
            combined.subset_numbers.update(numbers)
        if len(cluster) == 1:
            continue
        for entry, source in cluster:
            combined.entries[entry.number] = replace(
                entry, answer=msgspec.json.encode(source.substitute(counts))
            )
        where = getattr(cluster[0][0].charge.request_record.request, "where", None)
        combined.counts.extend(
            CombinedCount(dict(cell), *estimate[:3], where, numbers)
            for cell, estimate in counts.items()
            if len(cell) <= 1
        )


def _find_source(config: StudyConfig, entry: LedgerEntry) -> tuple[Hashable, _CountSource] | None:
    """Return a key that is equal for releases of the same rows, and the counts of `entry`, if it has any."""
    record = entry.charge.request_record
    request = record.request
    if request.table or RequestRecord.from_request(config, request).find_difference(record):
        return None
    answer = registry.decode_answer(entry.answer or b"")
    main_config, _ = select_table(config, None)
    cluster_size = get_max_contributions(main_config)
    if isinstance(request, QueryRequest):
        query_plan = plan_query_structure(config, request)
        measurement = query_plan.measurements[0].measurement
        # A named query can read the main table under a max_rows of its own.
        if main_config.privacy_unit and measurement.max_rows != main_config.privacy_unit.max_rows:
            return None
        condition = measurement.where
        source = _read_query(config, query_plan, answer, cluster_size)
    else:
        read_counts = _COUNT_READERS.get(type(answer))
        if read_counts is None:
            return None
        condition = parse_filter(getattr(request, "where", None), config.columns)
        source = read_counts(answer, request, cluster_size)
    if source is None or not _is_well_formed(config, source):
        return None
    if not any(declaration.nullable for declaration in record.columns.values()):
        source = source._replace(is_complete=True)
    unit_bounds = [sorted(found.get_unit_bounds().items()) for found in entry.charge.found_bounds]
    return (condition, str(list(filter(None, unit_bounds)))), source


def _is_well_formed(config: StudyConfig, source: _CountSource) -> bool:
    """Return whether `source` has plausible counts of declared levels. A coordinator may have forged it."""
    levels = {column: {*_list_levels(config, column), None} for table in source.tables for column in table}
    return (
        all(len(set(table)) == len(table) for table in source.tables)
        and all(
            np.prod([len(levels[column]) for column in table]) <= MAX_COMBINED_CELLS
            for table in source.tables
        )
        and all(level in levels[column] for cell in source.cells for column, level in cell)
        and all(abs(value) < 2**50 and 0 <= variance < 2**100 for value, variance in source.cells.values())
    )


def _format_level(label: Label | None) -> str | None:
    """Return text that is the same for 1, 1.0 and true, because analyses store a binary outcome in all three ways."""
    if label is None:
        return None
    return normalize_label(int(label) if isinstance(label, bool) else label)


def _list_levels(config: StudyConfig, name: str) -> Sequence[str | None]:
    """Return the levels of a column. One that has no declared levels is a binary outcome."""
    labels = get_stored_labels(config.columns[name]) if name in config.columns else ()
    return [_format_level(label) for label in labels] or _BINARY_LEVELS


def _build_cell(column: str, label: Label | None) -> Cell:
    return frozenset({(column, _format_level(label))})


def _list_group_cells(by: CategoricalFactor | None) -> list[Cell]:
    return [_build_cell(by.name, label) for label in by.labels] if by else []


def _infer_measurement(estimate: Estimate, cluster_size: int = 0) -> Measurement:
    """Recover the noise variance of a count from its interval. If that includes sampling error, give `cluster_size`."""
    value, low, high, _ = estimate
    margin = min(abs((high - low) / 2 if low > 0 else high - value), 2**50)
    if not cluster_size:
        return Measurement(value, (margin / NORMAL_CRITICAL_VALUE) ** 2)
    # The interval is rounded, so this is an upper bound.
    variance = ((margin + 1) / NORMAL_CRITICAL_VALUE) ** 2 - cluster_size * value
    return Measurement(value, max(variance, 1))


def _look_up(counts: _Counts, cells: Iterable[Cell], defaults: Iterable[Estimate]) -> tuple[Estimate, ...]:
    return tuple(map(counts.get, cells, defaults, strict=True))


def _shift_estimate(estimate: Estimate, value: float, max_value: float) -> Estimate:
    """Return `estimate` with its interval moved to `value`, within 0 and `max_value`."""
    low = max(value + (estimate.low - estimate.value), 0)
    high = min(value + (estimate.high - estimate.value), max_value)
    return estimate._replace(value=value, low=min(low, value), high=max(high, value))


# Table 1


def _read_table1(answer: StoredTable1, _: Request, cluster_size: int) -> _CountSource | None:
    groups = [TOTAL, *_list_group_cells(answer.by)]
    by = (answer.by.name,) if answer.by else ()
    categorical_names = dict.fromkeys(
        row.variable for row in answer.rows if row.variable and row.level is not None
    )
    if answer.counts_are_consistent or not answer.includes_sampling_error:
        cluster_size = 0

    cells_by_row = [_list_row_cells(row, groups, categorical_names) for row in answer.rows]
    cells: dict[Cell, Measurement] = {}
    for row, row_cells in zip(answer.rows, cells_by_row, strict=True):
        measurements = [_infer_measurement(estimate, cluster_size) for estimate in row.estimates]
        is_detected = any(each.value for each in measurements) and (
            answer.counts_are_consistent or _exceeds_noise(measurements[0])
        )
        if row.statistic in ("n", "count") or (row.statistic == "missing" and is_detected):
            cells.update(zip(row_cells, measurements, strict=False))

    def substitute(counts: _Counts) -> StoredTable1:
        rows = []
        for row, row_cells in zip(answer.rows, cells_by_row, strict=True):
            # A cell of missing values has no combined count if no release detected any.
            defaults = [
                each._replace(value=0, low=0) if row.statistic == "missing" else each
                for each in row.estimates
            ]
            rows.append(replace(row, estimates=_look_up(counts, row_cells, defaults)) if row_cells else row)
        return replace(answer, rows=tuple(_update_percents(rows)), counts_are_consistent=True)

    return _CountSource(
        [by, *((*by, name) for name in categorical_names)], cells, substitute, is_complete=True
    )


def _list_row_cells(row: Table1Row, groups: list[Cell], categorical_names: Collection[str]) -> list[Cell]:
    """Return the cell that each estimate of `row` counts, or an empty list if it has no counts to combine."""
    if row.statistic == "n":
        return groups
    if (
        row.variable is None
        or row.variable not in categorical_names
        or row.statistic not in ("count", "missing")
    ):
        return []
    return [group | _build_cell(row.variable, row.level) for group in groups]


def _update_percents(rows: Sequence[Table1Row]) -> Iterator[Table1Row]:
    """Yield `rows`, with each row of percentages computed from the counts in the row before it."""
    totals: dict[tuple[str | None, int], float] = defaultdict(float)
    for row in rows:
        for index, estimate in enumerate(row.estimates if row.statistic == "count" else ()):
            totals[row.variable, index] += estimate.value
    yield rows[0]
    for previous, row in itertools.pairwise(rows):
        percents = list(row.estimates)
        for index, count in enumerate(previous.estimates):
            if (previous.statistic, row.statistic) == ("count", "percent") and (
                total := totals[row.variable, index]
            ):
                percents[index] = _shift_estimate(percents[index], 100 * count.value / total, 100)
        yield replace(row, estimates=tuple(percents))


def _exceeds_noise(measurement: Measurement) -> bool:
    return measurement.value > compute_detection_limit(measurement.variance)


# Queries


def _read_query(
    config: StudyConfig, query_plan: QueryPlan, answer: object, cluster_size: int
) -> _CountSource | None:
    """Read the first COUNT(*) of a query that shows up to two declared columns as its groups."""
    plan = query_plan.plain_measurement
    if plan is None or query_plan.postprocessing.omits_groups or not isinstance(answer, StoredTable):
        return None
    query = plan.measurement
    count_names = [call.name for call in query.calls if call.function == "count" and call.column is None]
    key_names = query_plan.postprocessing.find_key_names(len(query.groups))
    if (
        not count_names
        or not len(key_names) == len(query.groups) <= 2
        or not all(group.labels and config.columns.get(group.name) == group for group in query.groups)
        or count_names[0] not in answer.mostly_noise
        or not set(key_names.values()) <= answer.columns.keys()
    ):
        return None
    names = [count_names[0] + suffix for suffix in INTERVAL_SUFFIXES]
    rows = list(zip(*(answer.columns[name] for name in names), strict=True))
    if not all(isinstance(value, int | float) for row in rows for value in row):
        return None
    row_cells = [
        TOTAL.union(
            *(
                _build_cell(query.groups[key].name, answer.columns[name][index])
                for key, name in key_names.items()
            )
        )
        for index in range(len(rows))
    ]
    sampling_cluster_size = cluster_size if answer.interval == TOTAL_INTERVAL else 0
    cells = {}
    for cell, row in zip(row_cells, rows, strict=True):
        measurement = _infer_measurement(Estimate(*row), sampling_cluster_size)
        if all(level is not None for _, level in cell) or _exceeds_noise(measurement):
            cells[cell] = measurement

    def substitute(counts: _Counts) -> StoredTable:
        estimates = []
        for cell, row in zip(row_cells, rows, strict=True):
            combined = counts.get(cell, Estimate(*row) if cell in cells else Estimate(0, 0, row[2]))
            estimates.append(
                _shift_estimate(Estimate(*row), combined.value, np.inf) if sampling_cluster_size else combined
            )
        columns = {
            name: [round(estimate[index]) for estimate in estimates] for index, name in enumerate(names)
        }
        return replace(answer, columns=answer.columns | columns)

    return _CountSource([tuple(group.name for group in query.groups)], cells, substitute, is_complete=True)


# Hypothesis tests


def _read_chi_square(answer: StoredChiSquareTest, _: Request, cluster_size: int) -> _CountSource:
    pairs = list(itertools.product(_list_group_cells(answer.first), _list_group_cells(answer.second)))
    cells = {}
    for (first, second), count in zip(pairs, answer.counts, strict=True):
        variance = answer.cell_variance
        if variance is None:
            variance = _infer_measurement(count, cluster_size).variance
        cells[first | second] = Measurement(count.value, variance)

    def substitute(counts: _Counts) -> StoredChiSquareTest:
        return replace(
            answer, counts=_look_up(counts, (first | second for first, second in pairs), answer.counts)
        )

    return _CountSource([(answer.first.name, answer.second.name)], cells, substitute)


def _read_two_samples(answer: StoredTwoSampleTest, _: Request, cluster_size: int) -> _CountSource:
    groups = _list_group_cells(answer.by)
    cells = {
        group: _infer_measurement(size, cluster_size)
        if answer.size_variance is None
        else Measurement(size.value, answer.size_variance)
        for group, size in zip(groups, answer.sizes, strict=True)
    }
    return _CountSource(
        [(answer.by.name,)],
        cells,
        lambda counts: replace(answer, sizes=_look_up(counts, groups, answer.sizes)),
    )


def _read_mann_whitney(answer: StoredMannWhitneyTest, *_: object) -> _CountSource | None:
    if answer.confidence != CONFIDENCE:  # The variances are inferred from 95% intervals.
        return None
    groups = _list_group_cells(answer.by)
    cells = dict(zip(groups, map(_infer_measurement, answer.sizes), strict=True))
    return _CountSource(
        [(answer.by.name,)],
        cells,
        lambda counts: replace(answer, sizes=_look_up(counts, groups, answer.sizes)),
    )


# Survival curves


def _read_survival(answer: StoredSurvivalCurves, request: Request, cluster_size: int) -> _CountSource:
    groups = _list_group_cells(answer.by) or [TOTAL]
    cells = {}
    outcome = _name_timed_event(answer.time, getattr(request, "event", ""), answer.times[-1])
    non_event, event = (_build_cell(outcome, level) for level in _BINARY_LEVELS)
    for group, curve in zip(groups, answer.curves, strict=True):
        if size := curve.noisy_size:
            cells[group] = Measurement(size.value, size.variance)
            # About half of a curve's cells count events.
            cells[group | event] = Measurement(curve.events.value, size.variance / 2)
            cells[group | non_event] = Measurement(size.value - curve.events.value, size.variance / 2)
        else:
            cells[group] = _infer_measurement(curve.at_risk[0], cluster_size)

    def substitute(counts: _Counts) -> StoredSurvivalCurves:
        curves = []
        for group, curve in zip(groups, answer.curves, strict=True):
            size = counts.get(group, curve.at_risk[0])
            at_risk = _adjust_at_risk(curve.at_risk, size)
            curves.append(replace(curve, at_risk=at_risk, events=counts.get(group | event, curve.events)))
        return replace(answer, curves=tuple(curves))

    return _CountSource(
        [(answer.by.name, outcome) if answer.by else (outcome,)], cells, substitute, outcome=outcome
    )


def _name_timed_event(time: str, event: str, last_time: float) -> str:
    """Return a name for the binary outcome of an event by `last_time`, which curves and Cox models both count."""
    return f"{normalize_name(event)} by {normalize_name(time)} = {last_time:.12g}"


def _adjust_at_risk(at_risk: Sequence[Estimate], size: Estimate) -> tuple[Estimate, ...]:
    """Scale `at_risk` to start at `size`, which keeps it in agreement with the curve."""
    values = np.array([estimate.value for estimate in at_risk], float)
    values = np.clip(np.rint(values * size.value / max(values[0], 1)), 0, size.value)
    return size, *(
        _shift_estimate(*pair, np.inf) for pair in zip(at_risk[1:], values[1:].tolist(), strict=True)
    )


# Treatment effects


def _read_treatment_effect(answer: StoredTreatmentEffect, *_: object) -> _CountSource:
    arms = _list_group_cells(answer.treatment)
    non_event, event = (_build_cell(answer.outcome, level) for level in _BINARY_LEVELS)
    breakdowns = [breakdown for breakdown in (answer.strata, *answer.subgroups) if breakdown]
    comparisons = {TOTAL: answer.overall}
    for breakdown in breakdowns:
        comparisons.update(zip(_list_group_cells(breakdown.factor), breakdown.levels, strict=True))
    cells = {}
    for level, comparison in comparisons.items():
        for arm, stored in zip(arms, comparison.arms, strict=True):
            size, events = stored.noisy_size, stored.noisy_events
            cells[arm | level] = Measurement(size.value, size.variance)
            cells[arm | level | event] = Measurement(events.value, events.variance)
            cells[arm | level | non_event] = Measurement(
                size.value - events.value, abs(size.variance - events.variance)
            )

    def substitute(counts: _Counts) -> StoredTreatmentEffect:
        def substitute_arm(cell: Cell, stored: StoredArm) -> StoredArm:
            size, events = counts.get(cell, stored.size), counts.get(cell | event, stored.events)
            risk = (
                _shift_estimate(stored.risk, min(events.value / size.value, 1), 1)
                if size.value
                else stored.risk
            )
            return replace(stored, size=size, events=events, risk=risk)

        def substitute_arms(level: Cell) -> StoredComparison:
            comparison = comparisons[level]
            return replace(
                comparison,
                arms=tuple(map(substitute_arm, (arm | level for arm in arms), comparison.arms, strict=True)),
            )

        fitted = [
            replace(each, levels=tuple(map(substitute_arms, _list_group_cells(each.factor))))
            for each in breakdowns
        ]
        strata = fitted.pop(0) if answer.strata else None
        return replace(answer, overall=substitute_arms(TOTAL), strata=strata, subgroups=tuple(fitted))

    tables = [(answer.treatment.name, breakdown.factor.name, answer.outcome) for breakdown in breakdowns]
    return _CountSource(
        [(answer.treatment.name, answer.outcome), *tables], cells, substitute, outcome=answer.outcome
    )


# Models


def _read_model(answer: FittedModel, *_: object) -> _CountSource | None:
    fields = {"row_count": TOTAL}
    outcome = answer.target
    if isinstance(answer, FittedCox):
        outcome = _name_timed_event(answer.time, answer.target, answer.times[-1])
        fields["event_count"] = _build_cell(outcome, _EVENT)
    elif isinstance(answer, FittedClassifier) and len(answer.classes) == 2:
        fields["event_count"] = _build_cell(answer.target, answer.classes[1])
    stored = {name: count for name in fields if (count := getattr(answer, name))}
    if "row_count" not in stored:
        return None

    def substitute(counts: _Counts) -> FittedModel:
        changes = {
            name: replace(count, value=combined.value, variance=_infer_measurement(combined).variance)
            for name, count in stored.items()
            if (combined := counts.get(fields[name]))
        }
        return replace(answer, **changes)

    cells = {fields[name]: Measurement(count.value, count.variance) for name, count in stored.items()}
    return _CountSource([(outcome,) if "event_count" in stored else ()], cells, substitute, outcome=outcome)


_COUNT_READERS: dict[type, Callable[[Any, Request, int], _CountSource | None]] = {
    StoredTable1: _read_table1,
    StoredChiSquareTest: _read_chi_square,
    StoredTwoSampleTest: _read_two_samples,
    StoredMannWhitneyTest: _read_mann_whitney,
    StoredSurvivalCurves: _read_survival,
    StoredTreatmentEffect: _read_treatment_effect,
    **dict.fromkeys(get_args(FittedModel), _read_model),
}
