"""Validate a study against its data, for its owner. Diagnostics are exact and not private; nothing is charged."""

import difflib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Literal, NoReturn

import msgspec
from msgspec.structs import replace

from veilsum.aggregates.contribution_bounds import RowBound
from veilsum.aggregates.neural.datasets import is_example_file, load_example_file
from veilsum.analyses.neural.validation import validate_declared_labels
from veilsum.config.schema import (
    UNIT_ID_COLUMN,
    DataSource,
    PrivacyUnit,
    ReadOptions,
    SiteConfig,
    SourceColumn,
    StudyConfig,
)
from veilsum.config.sites import resolve_data_source
from veilsum.config.validation import format_toml_key, format_toml_value
from veilsum.data import cell_advice, loader, row_counts
from veilsum.data.dataset import Table
from veilsum.data.headers import is_person_id_header
from veilsum.data.load_errors import MAX_QUOTED_LENGTH
from veilsum.data.row_counts import build_condition
from veilsum.errors import DataError, Error, InputError, suggest_name
from veilsum.onboarding import data_profile
from veilsum.onboarding.data_profile import ValueCounts
from veilsum.protocol import dependencies, readiness
from veilsum.protocol.coordinator import Coordinator
from veilsum.sql.expressions import Bounds, Column, Expr, Scalar, normalize_name, normalize_text
from veilsum.study import backends

MAX_EXAMPLES = 5
MAX_UNDECLARED_VALUES = 20  # The number of undeclared values that are compared with the declared ones.
MIN_SPIKE_COUNT = 5
WARNING_FRACTION = 0.05  # Clipping or bounding that affects more than this is a warning.
COMMON_MISSING_CODES = ("?", "-", "--", ".", "unknown", "none", "missing")


class Diagnostic(msgspec.Struct, frozen=True):
    """One finding of `veilsum check`. Its field names are keys of the JSON output.

    Attributes:
        level: An error prevents releases; a warning may distort them.
        subject: A column, a release, "table" or "study".
        kind: What was found.
        count: The number of rows or people affected.
        share: The affected fraction of the rows; of the people for "people over …"; of the total for "total lost".
        detail: Examples or limits.
        fix: A suggested change to the study file.
        site: The site whose data it concerns.
    """

    level: Literal["note", "warning", "error"]
    subject: str
    kind: str
    count: int | None = None
    share: float | None = None
    detail: str = ""
    fix: str = ""
    site: str | None = None


def check_study(config: StudyConfig, site: str | None = None, data: str | None = None) -> list[Diagnostic]:
    """Check the data of `site` or of every site, then the declared releases. `data` replaces the table's path."""
    sources = _select_sources(config, site, data)
    if config.deployment is None:
        backends.create_backend(config)  # Raises if the protocol cannot meet [trust].
    diagnostics = []
    sites_by_name: dict[str | None, SiteConfig] = {
        site_config.name: site_config for site_config in config.sites
    }
    for site_name, source in sources.items():
        site_diagnostics = _check_source(config, source, sites_by_name.get(site_name))
        diagnostics += [replace(diagnostic, site=site_name) for diagnostic in site_diagnostics]
    if len(sources) > 1 and all(diagnostic.kind != "cannot load" for diagnostic in diagnostics):
        try:
            readiness.validate_site_filters(config, list(sources.values()), [None] * len(sources))
        except DataError as error:
            diagnostics.append(Diagnostic("error", "study", "overlap", detail=str(error)))
    return [*diagnostics, *_check_releases(config)]


def _select_sources(config: StudyConfig, site: str | None, data: str | None) -> dict[str | None, DataSource]:
    """Return the sources to check by site name. The key of a single table is None."""
    site_sources = {site_config.name: site_config.source for site_config in config.sites}
    if site is not None and site not in site_sources:
        raise InputError(
            f"The study has no site {site!r:.60}. {suggest_name(site, site_sources) or 'Leave --site out.'}"
        )
    if site is None and site_sources and (data is not None or config.deployment):
        raise InputError(
            f"Check one site's table, with --site NAME --data FILE. {suggest_name('', site_sources)}"
        )
    selected: dict[str | None, DataSource] = {
        name: source for name, source in site_sources.items() if site in (None, name)
    }
    sources = {}
    for name, source in (selected or {None: config.source}).items():
        sources[name] = resolve_data_source(source, data, Path.cwd())
        if sources[name].path is None and sources[name].url is None:
            owner = f" for {name!r}" if name else ""
            raise InputError(f"The study names no data{owner}. Pass --data FILE.")
    return sources


# Loading


def _check_source(config: StudyConfig, source: DataSource, site: SiteConfig | None) -> Iterator[Diagnostic]:
    """Load `source` and check each column. A column with invalid cells does not prevent checking the others."""
    try:
        if is_example_file(source.path):  # Examples have no columns to check.
            validate_declared_labels(config, load_example_file(source.path))
            return
        invalid_names: set[str] = set()
        try:
            table = loader.load_dataset(source)
        except DataError as error:
            invalid_cells = data_profile.count_invalid_cells(source)
            yield Diagnostic("error", "table", "cannot load", detail=str(error))
            yield from (
                _describe_invalid_cells(column, source.read, counts)
                for column, counts in invalid_cells.items()
            )
            invalid_names = {column.name for column in invalid_cells}
            if not invalid_names or (source.where and source.where.get_column_names() & invalid_names):
                return
            # Text always loads, so redeclare the invalid columns as text.
            source_columns = tuple(
                SourceColumn(column.name, "text", column.source) if column in invalid_cells else column
                for column in source.columns
            )
            source = replace(source, columns=source_columns)
            table = loader.load_dataset(source)
        columns = [
            column
            for column in config.columns.values()
            if not column.value.get_column_names() & {*invalid_names, *config.built_in_columns}
        ]
        yield from _check_table(table, source, config.privacy_unit, columns)
        yield from _check_related_tables(config, table, source)
        if config.privacy_unit is None:
            yield from _check_repeated_ids(table, source)
    except DataError as error:
        yield Diagnostic("error", "table", "cannot load", detail=str(error))
        return
    if site is not None:
        try:
            readiness.validate_site_dataset(site, columns, table)
            readiness.validate_related_tables(config, site, table)
        except DataError as error:
            yield Diagnostic("error", "table", "not ready", detail=str(error))


def _check_related_tables(config: StudyConfig, main_table: Table, source: DataSource) -> Iterator[Diagnostic]:
    """Check the other private tables as the main one is, under names such as visits.cost."""
    for related in source.related:
        table = config.tables[related.name]
        unit = config.privacy_unit and replace(
            config.privacy_unit, max_rows=table.max_rows or config.privacy_unit.max_rows
        )
        rows = main_table.get_related_table(related.name)
        for diagnostic in _check_table(rows, related.source, unit, list(table.columns.values())):
            yield replace(diagnostic, subject=f"{related.name}.{diagnostic.subject}".removesuffix(".table"))


def _describe_invalid_cells(column: SourceColumn, options: ReadOptions, counts: ValueCounts) -> Diagnostic:
    detail = f"{_format_examples(dict(counts.counts_by_text.most_common()))}; see {counts.location}"
    texts = sorted({text.strip() for text in counts.counts_by_text})
    # A cell with a digit is a value in another notation, and must not be discarded as missing.
    may_be_codes = len(texts) <= MAX_EXAMPLES and not any(map(str.isdigit, "".join(texts)))
    if may_be_codes and column.nullable and not any(map(cell_advice.LIMIT_PATTERN.search, texts)):
        fix = f"If they mean missing, add missing = {format_toml_value(texts)}"
    else:
        # A limit's advice comes first, so that no one lists it under `missing` with the other cells.
        text = next(
            filter(cell_advice.LIMIT_PATTERN.search, texts), counts.counts_by_text.most_common(1)[0][0]
        )
        advice = cell_advice.explain_invalid_cell(column, options, text)
        fix = f"{text[:MAX_QUOTED_LENGTH]!r} {advice.cause}. {advice.fix}"
    return Diagnostic("error", column.name, "unreadable", counts.count, detail=detail, fix=fix)


def _check_table(
    table: Table, source: DataSource, unit: PrivacyUnit | None, columns: list[Column]
) -> Iterator[Diagnostic]:
    row_count = row_counts.count_rows(table)
    yield Diagnostic("note" if row_count else "warning", "table", "rows", row_count)
    if not row_count:
        return
    unit_count = row_count
    if unit:
        unit_count, row_bound_diagnostics = _check_row_bound(table, unit, row_count)
        yield from row_bound_diagnostics
    undeclared = _check_undeclared_values(table, source, columns, row_count)
    source_names = {column.name for column in source.columns}
    for column in columns:
        diagnostics = list(_check_values(table, column, row_count))
        if column.name in undeclared:
            diagnostics.append(undeclared[column.name])
        if column.value.op == "column":
            diagnostics += _find_value_spikes(table, column, row_count)
        if unit and column.labels and column.name in source_names and unit_count < row_count:
            diagnostics += _check_unit_attribute(table, unit, column, unit_count)
        if unit:
            diagnostics += _check_column_contribution_bounds(table, unit, column, unit_count)
        yield from diagnostics or [Diagnostic("note", column.name, "clean")]


def _format_examples(counts: Mapping[Scalar, int] | Mapping[str, int]) -> str:
    examples = [
        f"{format_toml_value(value[:60] if isinstance(value, str) else value)} ({count:,})"
        for value, count in counts.items()
    ]
    if len(examples) > MAX_EXAMPLES:
        examples[MAX_EXAMPLES:] = ["…"]
    return ", ".join(examples)


# Missing and out-of-range values


def _check_values(table: Table, column: Column, row_count: int) -> Iterator[Diagnostic]:
    conditions = {("missing", ""): build_condition("is_null", row_counts.get_unfiltered_value(column))}
    conditions |= _build_range_conditions(column)
    counts = row_counts.count_matching_rows(table, list(conditions.values()))
    for (kind, detail), count in zip(conditions, counts, strict=True):
        if count:
            share = count / row_count
            distorts_results = count == row_count or (kind != "missing" and share > WARNING_FRACTION)
            yield Diagnostic(
                "warning" if distorts_results else "note", column.name, kind, count, share, detail
            )


def _build_range_conditions(column: Column) -> dict[tuple[str, str], Expr]:
    """Return a condition for each way in which `column` can be out of range, by diagnostic kind and detail."""
    conditions = {}
    bounds = _get_clipping_bounds(column)
    are_implied_by_bins = bool(column.bins) and bounds == (column.bins[0], column.bins[-1])
    if bounds and not are_implied_by_bins:
        low, high = bounds
        conditions["clipped below", f"under {format_toml_value(low)}"] = build_condition(
            "<", column.value, low
        )
        conditions["clipped above", f"over {format_toml_value(high)}"] = build_condition(
            ">", column.value, high
        )
    for kind, edges in (("outside bins", column.bins), ("outside dates", column.dates)):
        if edges:
            detail = f"not from {format_toml_value(edges[0])} to {format_toml_value(edges[-1])}"
            is_below = build_condition("<", column.value, edges[0])
            is_above = build_condition(">", column.value, edges[-1])
            conditions[kind, detail] = build_condition("or", is_below, is_above)
    return conditions


def _find_value_spikes(table: Table, column: Column, row_count: int) -> Iterator[Diagnostic]:
    """Find values on or beyond a bound with far more rows than their neighbours, which suggests a missing code."""
    bounds = _get_clipping_bounds(column)
    if bounds is None:
        return
    low, high = bounds
    radius = max((high - low) / 10, 1)
    # The ends of a short scale, such as a grade from 1 to 3, are ordinary values.
    includes_bounds = high - low > 10
    is_extreme = build_condition(
        "or",
        build_condition("<=" if includes_bounds else "<", column.value, low),
        build_condition(">=" if includes_bounds else ">", column.value, high),
    )
    for value, count in data_profile.find_most_common_values(
        table, column.value, is_extreme, MAX_EXAMPLES
    ).items():
        if count < MIN_SPIKE_COUNT or not isinstance(value, float):
            continue
        is_near = build_condition(
            "and",
            build_condition(">=", column.value, value - radius),
            build_condition("<=", column.value, value + radius),
        )
        neighbor_count = row_counts.count_matching_rows(table, [is_near])[0] - count
        if count > 4 * neighbor_count:
            position = "on" if value in bounds else "beyond"
            detail = f"{format_toml_value(value)} is {position} a bound, with few values near it"
            fix = f"If it means missing, add missing = {format_toml_value([value])}"
            yield Diagnostic("warning", column.name, "pile", count, count / row_count, detail, fix)


def _get_clipping_bounds(column: Column) -> Bounds | None:
    """Return the bounds to which `column` is clipped. A numeric category is not clipped."""
    return column.bounds if column.value.kind == "number" and not column.values else None


# Undeclared categories


def _check_undeclared_values(
    table: Table, source: DataSource, columns: list[Column], row_count: int
) -> dict[str, Diagnostic]:
    """Return a diagnostic for each categorical column that has undeclared values, by column name."""
    counts = row_counts.count_undeclared_rows(table, columns)
    affected = [(column, counts[column.name]) for column in columns if column.name in counts]
    common_values = {
        column.name: data_profile.find_most_common_values(
            table,
            row_counts.get_unfiltered_value(column),
            row_counts.build_is_undeclared(column),
            MAX_UNDECLARED_VALUES,
        )
        for column, _ in affected
    }
    raw_texts = data_profile.find_raw_texts(
        source, {name: _select_texts(values) for name, values in common_values.items()}
    )
    source_names = {column.name for column in source.columns}
    diagnostics = {}
    for column, count in affected:
        spellings = raw_texts.get(column.name, {})
        examples = {
            spellings.get(str(value), value): rows for value, rows in common_values[column.name].items()
        }
        settings = _suggest_settings(column, _select_texts(examples)) if column.name in source_names else []
        fix = f"If that is what they mean, add {', '.join(settings)}" if settings else ""
        diagnostics[column.name] = Diagnostic(
            "warning", column.name, "undeclared", count, count / row_count, _format_examples(examples), fix
        )
    return diagnostics


def _select_texts(values: Iterable[Scalar]) -> list[str]:
    return [value for value in values if isinstance(value, str)]


def _suggest_settings(column: Column, texts: list[str]) -> list[str]:
    """Return `recode` and `missing` settings that would account for the undeclared `texts`."""
    declared_values = {normalize_text(str(value)): value for value in column.values}
    # Case-sensitive categories can share a key, and then the closest one is ambiguous.
    key_counts = Counter(normalize_text(str(value)) for value in column.values)
    missing_codes = []
    recode_entries = []
    for text in texts:
        if normalize_text(text) in COMMON_MISSING_CODES:
            missing_codes.append(text)
        elif (match := _find_close_match(normalize_text(text), declared_values)) and key_counts[match] == 1:
            recode_entries.append(f"{format_toml_key(text)} = {format_toml_value(declared_values[match])}")
    settings = []
    if recode_entries:
        settings.append(f"recode = {{ {', '.join(recode_entries)} }}")
    if missing_codes:
        settings.append(f"missing = {format_toml_value(missing_codes)}")
    return settings


def _find_close_match(text: str, declared_texts: Iterable[str]) -> str | None:
    """Return the declared text of which `text` is a likely typo.

    Labels that differ in a digit or in their first letter, as "female" and "male" do, are different categories.
    """
    digits = list(filter(str.isdigit, text))
    candidates = [
        declared
        for declared in declared_texts
        if declared[:1] == text[:1] and list(filter(str.isdigit, declared)) == digits
    ]
    matches = difflib.get_close_matches(text[:100], candidates, n=1, cutoff=0.8)
    return matches[0] if matches else None


# Contribution bounds


def _check_repeated_ids(table: Table, source: DataSource) -> Iterator[Diagnostic]:
    """Find repeats in each column that is named like a person's id, which show that a row is not a person."""
    loaded_keys = {normalize_name(column.source) for column in source.columns}
    headers = data_profile.list_headers(source)
    header_counts = Counter(map(normalize_name, headers))
    for column in source.columns:
        if _is_id_header(column.name) or _is_id_header(column.source):
            yield from _describe_repeats(table, column, column.name)
    for header in filter(_is_id_header, headers):
        key = normalize_name(header)
        if key not in loaded_keys and header_counts[key] == 1:
            column = SourceColumn(UNIT_ID_COLUMN, "text", header)
            try:
                id_table = loader.load_dataset(replace(source, columns=(*source.columns, column)))
            except DataError as error:  # no release reads this column
                yield Diagnostic("warning", header, "unreadable", detail=str(error))
            else:
                yield from _describe_repeats(id_table, column, header)


def _is_id_header(header: str) -> bool:
    """A bare "id" may number the rows, but then it has no repeats."""
    return is_person_id_header(header) or normalize_name(header) == "id"


def _describe_repeats(table: Table, column: SourceColumn, subject: str) -> Iterator[Diagnostic]:
    if count := row_counts.count_repeated_rows(table, Expr("column", column.kind, value=column.name)):
        detail = 'rows repeat an earlier id, but unit = "row" protects only one row'
        fix = (
            f"If it identifies a person, set unit = {{ column = {format_toml_value(subject)}, max_rows = … }}"
        )
        yield Diagnostic(
            "warning", subject, "repeated ids", count, count / row_counts.count_rows(table), detail, fix
        )


def _check_row_bound(table: Table, unit: PrivacyUnit, row_count: int) -> tuple[int, list[Diagnostic]]:
    """Return the number of people, and diagnostics on the effect of `max_rows`."""
    unit_count, count_over = data_profile.count_units(table, unit)
    diagnostics = [Diagnostic("note", "table", "people", unit_count)]
    if count_over:
        lost_rows = row_count - row_counts.count_rows(table, RowBound(unit.id_expression, unit.max_rows))
        diagnostics += [
            Diagnostic(
                "note",
                "table",
                "people over max_rows",
                count_over,
                count_over / unit_count,
                f"more than {unit.max_rows:,}",
            ),
            _describe_loss(
                "table",
                "rows over max_rows",
                lost_rows,
                lost_rows / row_count,
                "counts are low by this much",
                "max_rows",
            ),
        ]
    return unit_count, diagnostics


def _check_unit_attribute(
    table: Table, unit: PrivacyUnit, column: Column, unit_count: int
) -> Iterator[Diagnostic]:
    """Find a category that nearly every person has in exactly one row, as in an export of repeated forms."""
    is_present = row_counts.build_is_present(row_counts.get_unfiltered_value(column))
    present_count, missing_count = row_counts.count_matching_rows(
        table, [is_present, build_condition("not", is_present)]
    )
    is_nearly_complete = (1 - WARNING_FRACTION) * unit_count <= present_count <= unit_count
    if is_nearly_complete and data_profile.count_matching_units(table, unit, is_present) == present_count:
        detail = "rows are in the null group, because each person has a value in only one row"
        fix = "If it describes the person, add per_unit = true"
        share = missing_count / (present_count + missing_count)
        yield Diagnostic("warning", column.name, "once per person", missing_count, share, detail, fix)


def _check_column_contribution_bounds(
    table: Table, unit: PrivacyUnit, column: Column, unit_count: int
) -> Iterator[Diagnostic]:
    can_exceed_max_groups = (
        len(column.labels) >= unit.max_groups if column.labels else column.value.kind == "text"
    )
    if can_exceed_max_groups and (count := data_profile.count_units_over_max_groups(table, unit, column)):
        detail = f"in more than {unit.max_groups:,} of its groups"
        yield Diagnostic("note", column.name, "people over max_groups", count, count / unit_count, detail)
    bounds = _get_clipping_bounds(column)
    if bounds is None or column.bins:
        return
    if column.max_total:
        count = data_profile.count_units_over_max_total(table, unit, column, bounds, column.max_total)
        if count:
            detail = f"more than {format_toml_value(column.max_total)}"
            yield Diagnostic("note", column.name, "people over max_total", count, count / unit_count, detail)
    if share := data_profile.compute_lost_fraction(table, unit, column, bounds):
        bound_name = "max_total" if column.max_total else "max_rows"
        yield _describe_loss(
            column.name, "total lost", None, share, f"to {bound_name}, after clipping", bound_name
        )


def _describe_loss(
    subject: str, kind: str, count: int | None, share: float, detail: str, bound_name: str
) -> Diagnostic:
    """Describe the `share` of the rows, or of a column's total if `count` is None, that a bound removes."""
    if abs(share) <= WARNING_FRACTION:
        return Diagnostic("note", subject, kind, count, share, detail)
    alternative = ", or give the column a max_total" if count is None and bound_name == "max_rows" else ""
    fix = f'Raise {bound_name}{alternative}. A release with find = "{bound_name}" chooses one privately'
    return Diagnostic("warning", subject, kind, count, share, detail, fix)


# Declared releases


def _check_releases(config: StudyConfig) -> Iterator[Diagnostic]:
    """Check each release with only its dependencies, so that one error hides no other; then the valid ones together."""
    valid_names: set[str] = set()
    for name in config.releases:
        error = _find_release_error(config, {name} | (_find_dependencies(config, name) & valid_names))
        if error:
            yield Diagnostic("error", name, "release", detail=error.removeprefix(f"[releases.{name}]: "))
        else:
            valid_names.add(name)
            yield Diagnostic("note", name, "release", detail="valid")
    if error := _find_release_error(config, valid_names):
        yield Diagnostic("error", "study", "budget", detail=error)
    else:
        detail = "the valid releases fit what is left" if config.releases else "no release is declared"
        yield Diagnostic("note", "study", "budget", detail=detail)


def _find_dependencies(config: StudyConfig, name: str) -> set[str]:
    """Return `name` and the releases that it uses or evaluates, directly or indirectly."""
    names = {name}
    for other_name, release in reversed(config.releases.items()):
        if other_name in names:
            names.update(dependencies.list_dependency_names(release.request))
    return names


def _find_release_error(config: StudyConfig, names: set[str]) -> str | None:
    """Return the message with which `veilsum run` would refuse the releases `names`, if it would."""
    releases = {name: release for name, release in config.releases.items() if name in names}
    try:
        Coordinator(replace(config, releases=releases), _reject_session).check_declared_releases()
    except Error as error:
        return str(error)
    return None


def _reject_session(*_: object) -> NoReturn:
    raise AssertionError("Checking a study must not open a session.")
