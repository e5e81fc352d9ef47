"""Derive the configuration of one release: its found bounds, its trust model and its groups of sites.

Every party derives these from its own study file and the release. Found bounds come from the coordinator, so they pass
the same validation as declared bounds. Noise is calibrated to them, so ε holds for any values. They also determine what
a release measures, so `protocol.dependencies` authenticates them.
"""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from veilsum.config.columns import resolve_columns
from veilsum.config.requests import BoundsEstimate, BoundsRequest, Request, TrainingRequest
from veilsum.config.schema import MAX_CONTRIBUTION_BOUND, ColumnDeclaration, PrivacyUnit, StudyConfig
from veilsum.config.sites import resolve_trust_model, validate_trust
from veilsum.errors import QueryError
from veilsum.sql.expressions import Column, find_column, normalize_name

NO_RANGE = (0.0, 0.0)  # the answer of a range search that finds nothing in a column without bounds
DEFAULT_GROUP_COUNT = 3  # for robust training

type SiteGroup = tuple[int, ...]  # site indices


def apply_found_bounds(config: StudyConfig, found_bounds: Sequence[BoundsEstimate]) -> StudyConfig:
    """Return `config` with the ranges and contribution bounds in `found_bounds`. Later estimates take precedence."""
    if not found_bounds:
        return config
    privacy_unit = config.privacy_unit
    for estimate in found_bounds:
        _check_ranges(config, estimate)
        privacy_unit = _apply_unit_bounds(privacy_unit, estimate)
    declarations, columns = _resolve_with_bounds(config.declarations, found_bounds)
    tables = dict(config.tables)
    for name, table in config.tables.items():
        if table.foreign_keys:  # a found range applies to its column name in every private table
            table_declarations, table_columns = _resolve_with_bounds(table.declarations, found_bounds)
            tables[name] = replace(table, declarations=table_declarations, columns=table_columns)
    return replace(
        config, privacy_unit=privacy_unit, declarations=declarations, columns=columns, tables=tables
    )


def _resolve_with_bounds(
    declarations: Mapping[str, ColumnDeclaration], found_bounds: Sequence[BoundsEstimate]
) -> tuple[dict[str, ColumnDeclaration], dict[str, Column]]:
    overridden = override_declarations(declarations, found_bounds)
    columns, _ = resolve_columns(overridden)
    for estimate in found_bounds:
        for name in estimate.ranges.keys() & columns.keys():
            columns[name] = replace(columns[name], clipped_tails=estimate.clipped_tails.get(name))
    return overridden, columns


def override_declarations(
    declarations: Mapping[str, ColumnDeclaration], found_bounds: Sequence[BoundsEstimate]
) -> dict[str, ColumnDeclaration]:
    """Return `declarations` with the ranges and `max_total` values in `found_bounds`."""
    overridden = dict(declarations)
    for estimate in found_bounds:
        for name, (low, high) in estimate.ranges.items():
            if name in overridden:
                overridden[name] = replace(overridden[name], min=low, max=high)
        for name, max_total in estimate.max_totals.items():
            if name in overridden:
                overridden[name] = replace(overridden[name], max_total=max_total)
    return overridden


def build_placeholder_bounds(config: StudyConfig, request: BoundsRequest) -> BoundsEstimate:
    """Return a possible answer to `request`, with which dependent releases can be checked before any charge."""
    if request.find not in ("range", "max_total"):
        return BoundsEstimate()
    tables = {normalize_name(name): table.columns for name, table in config.tables.items()}
    columns = tables.get(normalize_name(request.table or ""), config.columns)
    if not columns:  # a named query, whose columns only planning knows
        return BoundsEstimate()
    column = find_column(columns, request.column or "")
    low, high = column.bounds or (1.0, 2.0)
    if request.find == "range":
        return BoundsEstimate(ranges={column.name: (low, high)})
    return BoundsEstimate(max_totals={column.name: max(abs(low), abs(high))})


def list_placeholder_bounds(config: StudyConfig, request: Request) -> list[BoundsEstimate]:
    """Return placeholder bounds for each declared bounds search in `request.using`."""
    used_requests = [config.releases[name].request for name in request.using if name in config.releases]
    return [
        build_placeholder_bounds(config, used) for used in used_requests if isinstance(used, BoundsRequest)
    ]


def apply_trust_override(config: StudyConfig, request: Request) -> StudyConfig:
    """Return `config` with the trust model `request.trust`, if that is set."""
    if request.trust is None:
        return config
    model = resolve_trust_model(request.trust, len(config.sites))
    return replace(config, trust=validate_trust(replace(config.trust, model=model), config.enclave))


def get_site_groups(config: StudyConfig, request: Request) -> list[SiteGroup]:
    """Return the groups of sites that are summed together. There is one group unless training is robust.

    Sites are assigned round-robin in order of name, so the coordinator cannot influence the groups.
    """
    group_count = _get_group_count(config, request) if isinstance(request, TrainingRequest) else 1
    return [tuple(range(first_index, len(config.sites), group_count)) for first_index in range(group_count)]


def restrict_to_group(config: StudyConfig, group: SiteGroup) -> StudyConfig:
    """Return `config` with only the sites in `group`, so that the group's own sum carries the full noise."""
    return replace(config, sites=tuple(config.sites[site_index] for site_index in group))


def _check_ranges(config: StudyConfig, estimate: BoundsEstimate) -> None:
    for name, bounds in estimate.ranges.items():
        if bounds == NO_RANGE and (column := find_column(config.columns, name)).bounds != NO_RANGE:
            raise QueryError(
                f"The release named in using had too few values to find the range of {column.name}. "
                "Declare min and max, or find the range at a higher cost under a new name."
            )


def _apply_unit_bounds(privacy_unit: PrivacyUnit | None, estimate: BoundsEstimate) -> PrivacyUnit | None:
    unit_bounds = estimate.get_unit_bounds()
    if not unit_bounds and not estimate.max_totals:
        return privacy_unit
    if privacy_unit is None or not all(
        1 <= bound <= MAX_CONTRIBUTION_BOUND for bound in unit_bounds.values()
    ):
        raise QueryError(
            "A contribution bound from a release in using does not fit this study's unit. Find it again."
        )
    return replace(privacy_unit, **unit_bounds)


def _get_group_count(config: StudyConfig, request: TrainingRequest) -> int:
    if not request.robust:
        if request.groups is not None:
            raise QueryError("groups is for robust training. Add robust = true, or remove groups.")
        return 1
    if not config.sites:
        raise QueryError(
            "Robust training compares groups of sites, and one table has no sites. Remove robust."
        )
    group_count = request.groups or DEFAULT_GROUP_COUNT
    min_site_count = group_count * (config.trust.colluders + 2 * config.trust.dropouts + 1)
    if len(config.sites) < min_site_count:
        raise QueryError(
            f"Robust training in {group_count} groups needs {min_site_count} sites (colluders + 2 × dropouts + 1 in "
            f"each), and there are {len(config.sites)}. Use fewer groups (at least 3), or remove robust. Under "
            "local, colluders = 0 is safe and allows groups of one."
        )
    return group_count
