"""Parse [tables]: private tables that foreign keys tie to the privacy unit, public tables, and named queries.

The table that has the unit's ids is the study's main table, which `StudyConfig.columns` and `source` describe.
"""

import contextlib
import graphlib
import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec.structs import replace

from veilsum.config import sites
from veilsum.config.columns import check_column_separators, parse_declarations, resolve_columns
from veilsum.config.schema import (
    DEFAULT_TABLE,
    MAX_CONTRIBUTION_BOUND,
    ColumnDeclaration,
    DataSource,
    ForeignKey,
    PublicTable,
    ReadOptions,
    RelatedSource,
    TableConfig,
)
from veilsum.config.sites import TomlTable
from veilsum.config.validation import check_name, convert_table, error_context
from veilsum.errors import StudyError, suggest_name
from veilsum.sql.expressions import TYPE_DESCRIPTIONS, normalize_name
from veilsum.sql.parser import parse_sql

MAX_TABLES = 200

type _Declarations = dict[str, ColumnDeclaration]


class _TableEntry(msgspec.Struct):
    data: str | None = None
    columns: TomlTable = {}
    read: TomlTable = {}
    foreign_key: dict[str, str] = {}
    max_rows: Annotated[int, msgspec.Meta(ge=1, le=MAX_CONTRIBUTION_BOUND)] | None = None
    public: bool = False
    sha256: str | None = None
    sql: str | None = None

    @property
    def is_private(self) -> bool:
        return not self.public and self.sql is None


class TableLayout:
    """The tables of one study file.

    Attributes:
        unit_table: The name of the main table.
        data: The main table's `data`.
        read: Its own [read] keys.
        declarations: Its columns, with the keys that other tables refer to.
        tables: The other tables, by name.
    """

    def __init__(
        self, tables: TomlTable, main_table: TomlTable | None, unit: str | TomlTable, directory: Path
    ) -> None:
        """`main_table` has the top-level `data` and `columns`, if the file has either or has no [tables]."""
        self._directory = directory
        self._entries = _parse_entries(tables, main_table)
        self.unit_table = self._find_unit_table(unit)
        if self._entries[self.unit_table].max_rows is not None:
            raise StudyError(
                f"[tables.{self.unit_table}] has the privacy unit, so it takes no max_rows. Set max_rows in unit."
            )
        self._declarations: dict[str, _Declarations] = {}
        for name, entry in self._entries.items():
            with error_context(f"[tables.{name}]") if name in tables else contextlib.nullcontext():
                self._declarations[name] = parse_declarations(entry.columns)
        self._foreign_keys: dict[str, tuple[ForeignKey, ...]] = {}
        for name, entry in self._entries.items():
            with error_context(f"[tables.{name}] foreign_key"):
                keys = [self._parse_foreign_key(name, *item) for item in entry.foreign_key.items()]
            self._foreign_keys[name] = tuple(filter(None, keys))
        self._related_names = self._sort_related_tables(has_unit_column=unit != "row")
        self.data = self._entries[self.unit_table].data
        self.read = self._entries[self.unit_table].read
        self.declarations = self._declarations[self.unit_table]
        self.tables: dict[str, TableConfig] = {}
        for name in self._entries:
            if name != self.unit_table:
                with error_context(f"[tables.{name}]"):
                    self.tables[name] = self._build_table(name)

    def attach_sources(self, source: DataSource, read: TomlTable, site_table: object = None) -> DataSource:
        """Return the main table's `source` with the other tables. `read` is the study's [read] table."""
        site = site_table if isinstance(site_table, dict) else {}
        related = []
        for name in self._related_names:
            with error_context(f"table {name!r}"):
                related.append(
                    RelatedSource(name, self._build_source(name, read, site), self._foreign_keys[name])
                )
        public_tables = tuple(table.public for table in self.tables.values() if table.public)
        return replace(source, name=self.unit_table, related=tuple(related), public_tables=public_tables)

    def select_main_table(self, site_table: object) -> object:
        """Return the keys of an entry of [sites] that describe the main table."""
        if (not self.tables and self.unit_table == DEFAULT_TABLE) or not isinstance(site_table, dict):
            return site_table
        locations = self._get_site_locations(site_table)
        other_keys = {
            normalize_name(column) for name in self._related_names for column in self._declarations[name]
        }
        other_keys -= set(map(normalize_name, self.declarations))
        overrides = site_table.get("columns", {})
        if isinstance(overrides, dict):
            overrides = {
                name: value for name, value in overrides.items() if normalize_name(name) not in other_keys
            }
        allowed = site_table.get("allow_undeclared", ())
        if isinstance(allowed, list):
            allowed = [name for name in allowed if normalize_name(str(name)) not in other_keys]
        return site_table | {
            "allow_undeclared": allowed,
            "data": locations.get(self.unit_table, self.data),
            "columns": overrides,
        }

    def find_related_columns(self, names: Iterable[str]) -> list[str]:
        """Return the columns of the other private tables that `names` lists, as they are declared."""
        keys = set(map(normalize_name, names))
        columns = (column for name in self._related_names for column in self._declarations[name])
        return [column for column in columns if normalize_name(column) in keys]

    def _get_site_locations(self, site_table: TomlTable) -> dict[str, str]:
        data = site_table.get("data") or {}
        if isinstance(data, str) and not self._related_names:
            return {self.unit_table: data}
        if not isinstance(data, dict) or not all(isinstance(location, str) for location in data.values()):
            example = ", ".join(
                f'{name} = "{name}.csv"' for name in (self.unit_table, *self._related_names[:1])
            )
            raise StudyError(f"The study has several tables, so give data by name: data = {{ {example} }}.")
        private_names = [self.unit_table, *self._related_names]
        return {_find_name(name, private_names, "private table"): location for name, location in data.items()}

    def _find_unit_table(self, unit: str | TomlTable) -> str:
        private_names = [name for name, entry in self._entries.items() if entry.is_private]
        with error_context("unit"):
            if isinstance(unit, dict) and "table" in unit:
                return _find_name(str(unit["table"]), private_names, "private table")
            roots = [name for name in private_names if not self._entries[name].foreign_key] or private_names
            if len(roots) != 1:
                raise StudyError(
                    'Name the table that has one id for each person: { table = "…", column = "…", max_rows = … }.'
                )
        return roots[0]

    def _parse_foreign_key(self, name: str, column: str, target: str) -> ForeignKey | None:
        """Declare both columns of a key if necessary. Return None if the key refers to a public table."""
        written_table, _, parent_column = target.partition(".")
        if not parent_column:
            raise StudyError(f'{target!r:.60} must name a table and its key, such as "patients.id".')
        parent = _find_name(
            written_table, [key for key, entry in self._entries.items() if entry.sql is None], "table"
        )
        if self._entries[parent].public:
            return None
        if not self._entries[name].is_private:
            raise StudyError("A public table cannot refer to a private one. Remove public = true.")
        ends = [(self._declarations[name], column), (self._declarations[parent], parent_column)]
        names = [
            next((key for key in declared if normalize_name(key) == normalize_name(text)), text)
            for declared, text in ends
        ]
        stated = [declared[key] for (declared, _), key in zip(ends, names, strict=True) if key in declared]
        if any(declaration.sql is not None for declaration in stated):
            raise StudyError(f"{column!r} and {target!r} must be columns of the data, not derived with sql.")
        types = [resolve_columns({"key": declaration})[0]["key"].value.kind for declaration in stated]
        is_case_sensitive = [declaration.case_sensitive for declaration in stated]
        if len(set(types)) > 1 or len(set(is_case_sensitive)) > 1:
            raise StudyError(
                f"{column!r} is {TYPE_DESCRIPTIONS[types[0]]} and {target!r} is {TYPE_DESCRIPTIONS[types[1]]}. "
                "Declare both with the same type and case_sensitive."
            )
        default = ColumnDeclaration(type=types[0] if types else "text", case_sensitive=any(is_case_sensitive))
        for (declared, _), key in zip(ends, names, strict=True):
            declared.setdefault(key, default)
        return ForeignKey(names[0], parent, names[1])

    def _sort_related_tables(self, *, has_unit_column: bool) -> list[str]:
        """Return the private tables other than the main one, each after the tables that it refers to."""
        parents = {
            name: [key.table for key in self._foreign_keys[name]]
            for name, entry in self._entries.items()
            if entry.is_private
        }
        for name, tables in parents.items():
            with error_context(f"[tables.{name}]"):
                if name == self.unit_table and tables:
                    raise StudyError(
                        f"It has the privacy unit, so its rows cannot also belong to {tables[0]!r}. "
                        "Remove foreign_key, or make that table the unit's."
                    )
                if name != self.unit_table and not tables:
                    raise StudyError(
                        f'Nothing ties its rows to a person. Add foreign_key = {{ column = "{self.unit_table}.key" }}, '
                        "or public = true if it describes nobody."
                    )
                if tables and not has_unit_column:
                    raise StudyError(
                        f"Its rows belong to people, so the unit needs their ids: "
                        f'unit = {{ table = "{self.unit_table}", column = "…", max_rows = … }}.'
                    )
        try:
            return [
                name for name in graphlib.TopologicalSorter(parents).static_order() if name != self.unit_table
            ]
        except graphlib.CycleError as error:
            raise StudyError(
                f"The foreign keys of [tables] form a cycle ({' → '.join(error.args[1])}). Remove one."
            ) from None

    def _build_table(self, name: str) -> TableConfig:
        entry = self._entries[name]
        declarations = self._declarations[name]
        if entry.sql is not None:
            parse_sql(entry.sql, statement=True)
            return TableConfig(declarations, {}, max_rows=entry.max_rows, sql=entry.sql)
        if any(declaration.per_unit for declaration in declarations.values()):
            raise StudyError(
                f"per_unit applies only to the table {self.unit_table!r}. Join that table instead."
            )
        columns, source_columns = resolve_columns(declarations) if declarations else ({}, ())
        public = None
        if entry.public:
            path, sha256 = _pin_public_file(entry, self._directory)
            public = PublicTable(
                name, path, sha256, source_columns, sites.parse_read_options(entry.read, ReadOptions())
            )
        return TableConfig(declarations, columns, self._foreign_keys[name], entry.max_rows, public=public)

    def _build_source(self, name: str, read: TomlTable, site_table: TomlTable) -> DataSource:
        entry = self._entries[name]
        own_keys = set(map(normalize_name, self._declarations[name]))
        overrides = {
            key: value
            for key, value in site_table.get("columns", {}).items()
            if normalize_name(key) in own_keys
        }
        _, columns = resolve_columns(sites.override_notation(self._declarations[name], overrides, None))
        options = sites.parse_read_options(read | entry.read | site_table.get("read", {}), ReadOptions())
        check_column_separators(columns, options)
        location = self._get_site_locations(site_table).get(name, entry.data)
        return sites.resolve_data_source(DataSource(None, columns, options), location, self._directory)


def _parse_entries(tables: TomlTable, main_table: TomlTable | None) -> dict[str, _TableEntry]:
    if len(tables) > MAX_TABLES:
        raise StudyError(f"[tables] may list at most {MAX_TABLES} tables, not {len(tables):,}.")
    entries = {} if main_table is None else {DEFAULT_TABLE: convert_table(main_table, _TableEntry)}
    for name, table in tables.items():
        with error_context(f"[tables.{name}]"):
            check_name(name)
            if normalize_name(name) in map(normalize_name, entries):
                raise StudyError("Another table has this name; names are case-insensitive. Rename one.")
            entry = entries[name] = convert_table(table, _TableEntry)
            if entry.sql is not None and (keys := sorted(table.keys() - {"sql", "columns", "max_rows"})):
                raise StudyError(f"A table with sql is computed from other tables. Remove {keys[0]}.")
            if entry.sha256 is not None and not entry.public:
                raise StudyError(
                    "sha256 pins a public table. The hash of a private one would reveal its rows: remove it."
                )
    return entries


def _pin_public_file(entry: _TableEntry, directory: Path) -> tuple[Path, str]:
    """Return the path and the SHA-256 hash of a public table's file."""
    path = sites.resolve_data_source(DataSource(None, ()), entry.data, directory).path
    if path is None:
        raise StudyError("A public table is one file, of which every party has a copy. Set data to its path.")
    try:
        with path.open("rb") as file:
            sha256 = hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise StudyError(
            f"{path} cannot be read: {error.strerror}. Every party needs a copy of a public table."
        ) from None
    if entry.sha256 is not None and entry.sha256.lower() != sha256:
        raise StudyError(f"{path} has the SHA-256 hash {sha256}, not the one in sha256. Get the agreed file.")
    return path, sha256


def _find_name(text: str, names: list[str], description: str) -> str:
    for name in names:
        if normalize_name(name) == normalize_name(text):
            return name
    raise StudyError(f"There is no {description} {text!r:.60}. {suggest_name(text, names)}")
