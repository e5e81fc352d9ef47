"""The study's stored tables as views, with the keys that tie their rows to people."""

from collections.abc import Sequence

from veilsum.analyses.query.views import UNIT_KEY, Field, Translation, View, build_fields
from veilsum.config.schema import StudyConfig
from veilsum.sql.builder import UNIT_TABLE, Relation
from veilsum.sql.expressions import Column, Expr, normalize_name
from veilsum.sql.relation_compiler import UNIT_TEXT_COLUMN
from veilsum.sql.relations import InnerJoin, Scan
lazy from veilsum.data import public_tables


def scan_table(translation: Translation, name: str) -> View:
    """Return a new scan of the stored table `name`."""
    config = translation.config
    if name == config.source.name:
        return _scan_main_table(translation)
    table = config.tables[name]
    prefix = translation.create_prefix()
    if table.public:
        loaded = public_tables.load_public_table(table.public)
        # A derived column hides a column of the file that has its name.
        derived_names = {
            key for key, declaration in table.declarations.items() if declaration.sql is not None
        }
        declared = {
            key: column if key in derived_names else _apply_declaration(loaded.columns.get(key), column)
            for key, column in table.columns.items()
        }
        fields = build_fields(loaded.columns | declared, prefix)
        unique_names = loaded.unique_names - derived_names
        unique = frozenset(field.column.value for field in fields if field.name in unique_names)
        return View(
            Scan(name, prefix, is_private=False, fingerprint=table.public.sha256), fields, unique=unique
        )
    fields = build_fields(table.columns, prefix)
    _register_keys(translation, name, fields)
    return View(Scan(name, prefix, is_private=True), fields, max_rows=table.max_rows or translation.max_rows)


def scan_single_row() -> View:
    """Return one public row with no columns, as for a SELECT with no FROM."""
    return View(InnerJoin(()), (), is_single_row=True)


def get_public_table(config: StudyConfig, scan: Scan) -> Relation:
    """Return the rows of the public table that `scan` reads."""
    table = config.tables[scan.table].public
    assert table is not None
    return public_tables.load_public_table(table).relation


def _scan_main_table(translation: Translation) -> View:
    config = translation.config
    prefix = translation.create_prefix()
    if not translation.has_plain_scan:  # so that a query of this table alone needs no relation
        translation.has_plain_scan, prefix = True, ""
    fields = build_fields(config.columns, prefix)
    _register_keys(translation, config.source.name, fields)
    max_rows = translation.max_rows
    if unit := config.privacy_unit:
        if normalize_name(unit.column) not in map(normalize_name, config.columns):
            value = Expr("column", "text", value=prefix + UNIT_TEXT_COLUMN, case_sensitive=True)
            translation.key_classes[value] = UNIT_KEY
            fields += (Field(unit.column, Column(unit.column, value)),)
        # Loading checks that a key to which other tables refer is unique.
        if any(
            key.table == config.source.name
            and normalize_name(key.parent_column) == normalize_name(unit.column)
            for table in config.tables.values()
            for key in table.foreign_keys
        ):
            max_rows = 1
            translation.unit_attributes.update(*(field.column.value.get_column_names() for field in fields))
    return View(Scan(UNIT_TABLE, prefix, is_private=True), fields, max_rows=max_rows)


def _register_keys(translation: Translation, table_name: str, fields: Sequence[Field]) -> None:
    for field in fields:
        if key_class := _find_key_class(translation.config, table_name, field.name):
            value = field.column.value
            translation.key_classes[value.args[0] if value.op == "declared" else value] = key_class


def _find_key_class(config: StudyConfig, table_name: str, column_name: str) -> str | None:
    """Return the key that a column holds: that of the column it refers to, or its own if others refer to it."""
    unit = config.privacy_unit
    if table_name == config.source.name:
        if unit and normalize_name(column_name) == normalize_name(unit.column):
            return UNIT_KEY
    elif key := next(
        (key for key in config.tables[table_name].foreign_keys if key.column == column_name), None
    ):
        return _find_key_class(config, key.table, key.parent_column)
    is_referenced = any(
        (key.table, key.parent_column) == (table_name, column_name)
        for table in config.tables.values()
        for key in table.foreign_keys
    )
    return f"{table_name}.{column_name}" if is_referenced else None


def _apply_declaration(inferred: Column | None, declared: Column) -> Column:
    """Return the `declared` column of a public table, with the `inferred` domain unless it states one."""
    has_domain = declared.bounds or declared.dates or declared.values or declared.bins
    return declared if has_domain or inferred is None else inferred
