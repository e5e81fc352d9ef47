"""The built-in column `site`, whose value in each row is the name of the site that holds the row.

To requests and derived columns it is a declared categorical column. No site reads it from its table. In a site's
`where`, the name still refers to a header, so that one table can be divided among sites by a column named site.
"""

from collections.abc import Collection, Mapping

from msgspec.structs import replace

from veilsum.config.columns import infer_filter_declarations
from veilsum.config.schema import SITE_COLUMN, ColumnDeclaration, DataSource, PrivacyUnit
from veilsum.errors import StudyError
from veilsum.sql.expressions import Expr, normalize_name, normalize_text

_HEADER_COLUMN = "site (in where)"  # the name under which a filter's header named site is loaded


def declare_site_column(
    site_names: Collection[str],
    declarations: Mapping[str, ColumnDeclaration],
    privacy_unit: PrivacyUnit | None,
) -> dict[str, ColumnDeclaration]:
    """Return the declaration of the built-in column by name, or nothing if the study has no such column."""
    used_names = [*declarations, *([privacy_unit.column] if privacy_unit else [])]
    if not site_names or not declarations or SITE_COLUMN in map(normalize_name, used_names):
        return {}
    if len(set(map(normalize_text, site_names)) - {""}) < len(site_names):  # [sites] reports these names
        return {}
    return {SITE_COLUMN: ColumnDeclaration(values=tuple(sorted(site_names)), nullable=False)}


def redeclare_for_filter(
    declarations: Mapping[str, ColumnDeclaration], where: str | None, overridden_names: Collection[str]
) -> dict[str, ColumnDeclaration]:
    """Return `declarations` as they apply to a site's filter `where`.

    `overridden_names` are the keys of the site's own `columns` table.
    """
    if SITE_COLUMN in map(normalize_name, overridden_names):
        raise StudyError(
            "columns.site: the built-in column site is not read from the table. To read it, declare it under "
            "[columns]."
        )
    return {**declarations, SITE_COLUMN: _find_header_declaration(where) or ColumnDeclaration(type="text")}


def assign_site_name(source: DataSource, site_name: str, where: str | None) -> DataSource:
    """Return `source` with `site_name` as the value of the built-in column. `where` is the text of its filter."""
    if _find_header_declaration(where) is None:
        columns = tuple(column for column in source.columns if column.name != SITE_COLUMN)
        return replace(source, columns=columns, site_name=site_name)
    columns = tuple(
        replace(column, name=_HEADER_COLUMN) if column.name == SITE_COLUMN else column
        for column in source.columns
    )
    row_filter = source.where and _rename_site_column(source.where)
    return replace(source, columns=columns, where=row_filter, site_name=site_name)


def _find_header_declaration(where: str | None) -> ColumnDeclaration | None:
    """Return the inferred declaration of the header named site, if the filter `where` refers to it."""
    inferred = {} if where is None else infer_filter_declarations(where, {})
    return next((inferred[name] for name in inferred if normalize_name(name) == SITE_COLUMN), None)


def _rename_site_column(expression: Expr) -> Expr:
    if expression.op == "column" and expression.value == SITE_COLUMN:
        return replace(expression, value=_HEADER_COLUMN)
    return replace(expression, args=tuple(map(_rename_site_column, expression.args)))
