"""Decides at load whether a site may start. No request affects the decision, and nothing is charged before it."""

from collections import defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from veilsum.analyses.neural.validation import validate_declared_labels
from veilsum.config.schema import DataSource, SiteConfig, SourceColumn, StudyConfig
from veilsum.config.validation import format_toml_key, format_toml_value
from veilsum.data import loader, row_counts
from veilsum.data.dataset import Table
from veilsum.errors import DataError
from veilsum.plan import Dataset
from veilsum.protocol.executor import DatasetLoader, create_dataset_loader
from veilsum.sql.expressions import Column, Expr

MAX_LISTED_SITES = 5


def create_site_loader(
    config: StudyConfig, site: SiteConfig, source: DataSource, frame: object | None = None
) -> DatasetLoader:
    """Return a function that loads the dataset of `site` once, and raises `DataError` unless the site is ready."""
    columns = list(config.columns.values())

    def validate_dataset(dataset: Dataset) -> None:
        validate_site_dataset(site, columns, dataset)
        validate_related_tables(config, site, dataset)
        validate_declared_labels(config, dataset)

    return create_dataset_loader(source, frame, validate_dataset)


def validate_site_dataset(site: SiteConfig, columns: Sequence[Column], dataset: Dataset) -> None:
    """Raise `DataError` if `site` would contribute no row, or only nulls to a categorical column that has values."""
    if not isinstance(dataset, Table):
        return
    section = f"sites.{format_toml_key(site.name)}"
    categorical_columns = [
        column
        for column in row_counts.select_categorical_columns(columns)
        if column.name not in site.allow_undeclared
    ]
    is_declared = [row_counts.build_is_present(column.value) for column in categorical_columns]
    if row_counts.has_matching_row(dataset, is_declared):
        return
    if not row_counts.has_matching_row(dataset, []):
        if site.allow_empty:
            return
        raise DataError(
            f"The table has no rows{' that match where' if site.source.where else ''}. Correct the site's data "
            f"or where, or confirm it with allow_empty = true under [{section}]."
        )
    undeclared_counts = row_counts.count_undeclared_rows(dataset, categorical_columns)
    declared_counts = row_counts.count_matching_rows(dataset, is_declared)
    names = [
        column.name
        for column, declared_count in zip(categorical_columns, declared_counts, strict=True)
        if column.name in undeclared_counts and not declared_count
    ]
    if names:
        raise DataError(
            f"No value of {', '.join(map(repr, names))} is among its declared values, so every row would be in "
            f"the null group. `veilsum check` lists the values: map them with recode under [{section}.columns]. "
            "If they are other categories, confirm it with "
            f"allow_undeclared = {format_toml_value([*site.allow_undeclared, *names])} under [{section}]."
        )


def validate_related_tables(config: StudyConfig, site: SiteConfig, dataset: Dataset) -> None:
    """Apply `validate_site_dataset` to each private table of `site` other than the main one."""
    for related in site.source.related:
        assert isinstance(dataset, Table)
        table = dataset.get_related_table(related.name)
        try:
            validate_site_dataset(site, list(config.tables[related.name].columns.values()), table)
        except DataError as error:
            raise DataError(f"Table {related.name!r}: {error}") from None


def validate_site_filters(
    config: StudyConfig, sources: Sequence[DataSource], frames: Sequence[object | None]
) -> None:
    """Raise `DataError` if filters on a shared table put one privacy unit at more than `sites_per_person` sites.

    `sources` and `frames` are parallel to `config.sites`. Only a dry run holds every site's rows.
    """
    indices_by_table: defaultdict[object, list[int]] = defaultdict(list)
    for index, (source, frame) in enumerate(zip(sources, frames, strict=True)):
        if source.where is not None:
            location = source.path.resolve() if source.path else source.url
            indices_by_table[(location, source.read.sheet) if frame is None else id(frame)].append(index)
    unit = config.privacy_unit
    for indices in indices_by_table.values():
        if len(indices) <= config.trust.sites_per_person:
            continue
        source, filters = _merge_sources([sources[index] for index in indices])
        table = loader.load_dataset(source, frames[indices[0]])
        site_count = row_counts.count_max_filter_matches(table, filters, unit.id_expression if unit else None)
        if site_count > config.trust.sites_per_person:
            names = [repr(config.sites[index].name) for index in indices]
            if len(names) > MAX_LISTED_SITES:
                names[MAX_LISTED_SITES:] = ["…"]
            raise DataError(
                f"The where filters of the sites {', '.join(names)} overlap: they put one "
                f"{'person' if unit else 'row'} at more sites than sites_per_person = "
                f"{config.trust.sites_per_person} allows. Make the filters disjoint, or raise sites_per_person."
            )


def _merge_sources(sources: Sequence[DataSource]) -> tuple[DataSource, list[Expr]]:
    """Return one source for the rows that any of `sources` selects, and their filters over its columns.

    Sites may convert one header differently, so each distinct rule that a filter reads becomes its own column.
    """
    columns = list(sources[0].columns)
    names_by_column: dict[SourceColumn, str] = {column: column.name for column in columns}

    def rename_columns(expression: Expr, source: DataSource) -> Expr:
        if expression.op != "column":
            return replace(expression, args=tuple(rename_columns(arg, source) for arg in expression.args))
        column = next(column for column in source.columns if column.name == expression.value)
        if column not in names_by_column:
            # No declared name is blank, so this one is unique.
            names_by_column[column] = " " * len(columns)
            columns.append(replace(column, name=names_by_column[column]))
        return replace(expression, value=names_by_column[column])

    filters = [rename_columns(source.where, source) for source in sources if source.where is not None]
    return replace(sources[0], columns=tuple(columns), where=_build_disjunction(filters)), filters


def _build_disjunction(conditions: Sequence[Expr]) -> Expr:
    """Return the OR of `conditions` as a balanced tree."""
    if len(conditions) == 1:
        return conditions[0]
    middle = len(conditions) // 2
    halves = conditions[:middle], conditions[middle:]
    return row_counts.build_condition("or", *map(_build_disjunction, halves))
