"""The in-process engine: DuckDB, its SQL dialect, and a cache of prepared statements.

DuckDB is configured never to download an extension, write to the terminal or spill to a shared directory.
"""

import datetime
import functools
import os
import re
import threading
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
from numpy.typing import NDArray
from sqlglot import exp

from veilsum.aggregates.row_batches import choose_batch_rows, convert_record_batch
from veilsum.data.files import FileFingerprint
from veilsum.data.temp_directory import TempDirectory
from veilsum.errors import DataError, Error, InputError, QueryError
from veilsum.plan import Float64Array
from veilsum.sql import builder as sql
from veilsum.sql.builder import LOOKUP_KEY, LOOKUP_VALUE, EngineQuery, LookupTable, Node, SelectBuilder
from veilsum.sql.compiler import Dialect
from veilsum.sql.expressions import normalize_text

MAX_CACHED_STATEMENTS = 32  # for each dataset
NORMALIZE_FUNCTION = "normalize_text"  # the name of `normalize_text` in SQL
DEFAULT_PERFECT_HASH_BITS = 12  # DuckDB's default
MAX_PERFECT_HASH_BYTES = 96 * 2**20  # for each thread's array
SUM_STATE_BYTES = 24  # for one SUM in that array
DUCKDB_SETTINGS: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "allow_community_extensions": False,
    "python_enable_replacements": False,
    "enable_external_file_cache": False,
    "preserve_insertion_order": True,
    # Filter pushdown inlines every bound value into the filter, which can take exponential time.
    "disabled_optimizers": "filter_pushdown",
}
# Latin, Greek and Cyrillic characters that NFC preserves and every Unicode version lowercases identically.
STABLE_CHARACTERS = (
    " -~\xdf-\xf6\xf8-\xff\xc0-\xd6\xd8-\u012f\u0131-\u017f\u0218-\u021b\u1ea0-\u1ef9\u2010-\u2027"
    "\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03ce\u0400-\u045f"
)
ZONE_NAME = "(?i)^(.*[0-9]:[0-9]{2}[0-9.]*(?: ?[ap]m)? *)[a-z][a-z0-9_/+-]*"  # group 1 precedes the name
TOO_DEEP_MESSAGE = "The expression is nested too deeply. Simplify it."
COMPILE_FAILURE_MESSAGE = "DuckDB cannot compile the query. Simplify it, or split it into several queries."
READ_FAILURE_MESSAGE = (
    "The table cannot be read. Check that its files are intact, and that memory and disk space suffice."
)

type Connection = duckdb.DuckDBPyConnection
type ColumnArrays = Mapping[str, NDArray[Any]]


class DuckDBDialect(Dialect):
    """DuckDB's implementation of `Dialect` and `CellDialect`."""

    name = "DuckDB"
    is_remote = False
    preserves_row_order = True
    groups_raw_cells = True
    key_equality = exp.NullSafeEQ

    def divide_integers(self, dividend: Node, divisor: Node) -> Node:
        return sql.build_call("divide", dividend, divisor)

    def parse_hex_word(self, digits: Node) -> Node:
        return sql.build_cast(sql.build_call("CONCAT", sql.build_string("0x"), digits), "BIGINT")

    def is_short_integer(self, value: Node, max_digits: int) -> Node:
        # An integer column gets a range test, which avoids formatting each value.
        is_integer = sql.build_binary(exp.NEQ, sql.build_call("typeof", value), sql.build_string("VARCHAR"))
        is_in_range = exp.Between(
            this=sql.build_cast(value, "BIGINT"),
            low=sql.build_integer(0),
            high=sql.build_integer(10**max_digits - 1),
        )
        is_digits = self.match_pattern(sql.build_cast(value, "TEXT"), f"^[0-9]{{1,{max_digits}}}$")
        return sql.build_case([(is_integer, is_in_range)], is_digits)

    def collate_bytewise(self, text: Node) -> Node:
        return text

    def cast_to_text(self, cell: Node, storage_type: str) -> Node:
        if storage_type == "BLOB":
            return sql.build_call("decode", cell)
        if storage_type == "TIMESTAMP WITH TIME ZONE":  # in UTC, whatever the local time zone
            cell = sql.build_call("make_timestamp", sql.build_call("epoch_us", cell))
        return sql.build_cast(cell, "TEXT")

    def match_pattern(self, text: Node, pattern: str) -> Node:
        return sql.build_text_call("regexp_matches", text, pattern)

    def extract_group(self, text: Node, pattern: str, group: int) -> Node:
        return sql.build_call("regexp_extract", text, sql.build_string(pattern), sql.build_integer(group))

    def trim_characters(self, text: Node, characters: str) -> Node:
        return sql.build_text_call("regexp_replace", text, f"^[{characters}]+|[{characters}]+$", "", "g")

    def normalize_unicode(self, text: Node, case_sensitive: bool = False) -> Node:
        # Only text with a character outside STABLE_CHARACTERS goes to Python, which holds the GIL.
        is_unstable = self.match_pattern(text, f"[^{STABLE_CHARACTERS}]")
        slow_path = is_unstable, sql.build_call(NORMALIZE_FUNCTION, text, sql.build_scalar(case_sensitive))
        key = sql.build_text_call("TRIM", text, " ")
        if not case_sensitive:
            key = sql.build_text_call("REPLACE", sql.build_call("LOWER", key), "ς", "σ")
        return sql.build_case([slow_path], key)

    def parse_double(self, builder: SelectBuilder, text: Node) -> Node:
        # DuckDB's cast would accept 2020_01 and +-1.
        has_underscore = sql.build_text_call("contains", text, "_")
        has_two_signs = sql.build_text_call("contains", text, "+-")
        is_invalid = sql.build_binary(exp.Or, has_underscore, has_two_signs)
        return sql.build_case([(is_invalid, exp.Null())], sql.build_try_cast(text, "DOUBLE"))

    def parse_iso_date(self, builder: SelectBuilder, text: Node) -> Node:
        return sql.build_try_cast(text, "DATE")

    def parse_formatted_date(self, builder: SelectBuilder, text: Node, date_format: str) -> Node:
        # DuckDB would convert the time to another zone, so the zone becomes a literal in `text` and the format.
        if "%z" in date_format:
            sign_count = len(re.findall("(?<!%)[+-]", date_format.partition("%z")[0]))
            offset = f"^((?:[^+-]*[+-]){{{sign_count}}}[^+-]*)[+-][0-9]{{2}}(?::?[0-9]{{2}})?"
            text = sql.build_text_call("regexp_replace", text, offset, r"\1|")
        if "%Z" in date_format:
            text = sql.build_text_call("regexp_replace", text, ZONE_NAME, r"\1|")
        date_format = re.sub("%[zZ]", "|", date_format)
        return sql.build_try_cast(sql.build_text_call("try_strptime", text, date_format), "DATE")


DUCKDB_DIALECT = DuckDBDialect()


@dataclass(frozen=True)
class _CompiledStatement:
    name: str  # of the prepared statement
    text: str
    lookups: Mapping[str, LookupTable]
    perfect_hash_bits: int


class DuckDBEngine:
    """Runs one dataset's queries on `connection`. Thread-safe.

    DuckDB's messages may quote a row, so no DuckDB error is raised, or chained as another error's context.
    `fingerprints` are those of the files that each query scans; a query fails if one has changed.
    """

    dialect = DUCKDB_DIALECT

    def __init__(
        self, connection: Connection, row_count: int, fingerprints: Sequence[FileFingerprint] = ()
    ) -> None:
        self._connection = connection
        self._row_count = row_count
        self._fingerprints = fingerprints
        self._lock = threading.Lock()
        self._compiled_by_key: dict[str, _CompiledStatement] = {}
        self._prepared_by_name: dict[str, _CompiledStatement] = {}

    def run_query(self, cache_key: object, build_query: Callable[[], EngineQuery]) -> ColumnArrays:
        with self._lock:
            columns = self._fetch_columns(self._ensure_prepared(cache_key, build_query))
            self._check_files()
        if columns is None:
            raise Error(READ_FAILURE_MESSAGE)
        return columns

    def prepare_query(self, cache_key: object, build_query: Callable[[], EngineQuery]) -> None:
        with self._lock:
            self._ensure_prepared(cache_key, build_query)

    def stream_blocks(
        self, cache_key: object, build_query: Callable[[], EngineQuery]
    ) -> Generator[Float64Array]:
        """Yield the rows of a query of non-null doubles, in blocks shaped (columns, rows). Close it after use."""
        with self._lock:
            statement = self._ensure_prepared(cache_key, build_query)
            try:
                relation = self._connection.sql(statement.text)  # EXECUTE would materialize the result
                with relation.to_arrow_reader(choose_batch_rows(len(relation.columns))) as reader:
                    yield from map(convert_record_batch, reader)
            except duckdb.Error, OSError, ValueError:  # Arrow raises the last two in place of DuckDB's errors
                has_failed = True
            else:
                has_failed = False
            self._check_files()
        if has_failed:
            raise Error(READ_FAILURE_MESSAGE)

    def _ensure_prepared(
        self, cache_key: object, build_query: Callable[[], EngineQuery]
    ) -> _CompiledStatement:
        with translate_recursion_error():
            key = repr(cache_key)  # unlike ==, this distinguishes True from 1
            if key not in self._compiled_by_key:
                self._compiled_by_key[key] = _compile_statement(
                    build_query(), self._allocate_name(), self._row_count
                )
        statement = self._compiled_by_key[key]
        self._check_files()
        restore_temp_directory()
        if self._prepared_by_name.get(statement.name) is not statement:
            self._prepare_statement(statement)
        return statement

    def _allocate_name(self) -> str:
        """Return an unused statement name, evicting the oldest statement if the cache is full."""
        used_names = {statement.name for statement in self._compiled_by_key.values()}
        for index in range(MAX_CACHED_STATEMENTS):
            if (name := f"statement{index}") not in used_names:
                return name
        oldest_key = next(iter(self._compiled_by_key))
        return self._compiled_by_key.pop(oldest_key).name

    def _prepare_statement(self, statement: _CompiledStatement) -> None:
        self._prepared_by_name.pop(statement.name, None)
        try:
            for name, lookup in statement.lookups.items():
                _create_lookup_table(self._connection, name, lookup)
            self._execute_sql(statement, f"PREPARE {statement.name} AS {statement.text}")
        except (duckdb.Error, UnicodeError) as error:
            failure = _translate_prepare_error(error)
        else:
            self._prepared_by_name[statement.name] = statement
            return
        # Raised outside the handler, so that DuckDB's error is not its context.
        raise failure

    def _fetch_columns(self, statement: _CompiledStatement) -> ColumnArrays | None:
        """Execute the prepared `statement` and return its columns, or None if DuckDB fails."""
        for is_retry in (False, True):
            if is_retry:
                restore_temp_directory()
            try:
                return self._execute_sql(statement, f"EXECUTE {statement.name}").fetchnumpy()
            except duckdb.IOException:  # the temporary directory may have been deleted during the statement
                continue
            except duckdb.Error, UnicodeError:
                break
        return None

    def _execute_sql(self, statement: _CompiledStatement, command: str) -> Connection:
        # The setting is needed for EXECUTE too, because DuckDB may plan a prepared statement again.
        self._connection.execute(f"SET SESSION perfect_ht_threshold = {statement.perfect_hash_bits}")
        return self._connection.execute(command)

    def _check_files(self) -> None:
        for fingerprint in self._fingerprints:
            if not fingerprint.is_current():
                raise DataError(f"{fingerprint.path} changed after it was loaded. Load the study again.")


class _DuckDBInstance:
    """An in-memory DuckDB instance and the directory that it spills to."""

    def __init__(self) -> None:
        self.temp_directory = TempDirectory()
        self._lock = threading.Lock()
        self._checked_version = self._get_directory_version()
        memory_limit = os.environ.get("VEILSUM_MEMORY") or f"{max(768, 192 * (os.cpu_count() or 1))}MiB"
        settings = {"memory_limit": memory_limit, "temp_directory": str(self.temp_directory.stable_path)}
        try:
            self.connection = duckdb.connect(config=DUCKDB_SETTINGS | settings)
        except duckdb.Error as error:
            raise InputError(
                f"DuckDB cannot start ({error}). VEILSUM_MEMORY, if set, must be like 2GB."
            ) from None
        self.connection.create_function(NORMALIZE_FUNCTION, normalize_text)

    def restore_temp_directory(self) -> None:
        """Restore the directory, and create an empty file in place of each deleted spill file.

        DuckDB keeps its spill files open, so their contents survive deletion. But it deletes each file after
        reading the last block, and if the name is missing, the statement fails and that block is lost.
        """
        with self._lock:
            self.temp_directory.restore_if_deleted()
            version = self._get_directory_version()
            if version == self._checked_version:
                return
            with self.connection.cursor() as cursor:
                spill_files = cursor.execute("SELECT path FROM duckdb_temporary_files()").fetchall()
            for (name,) in spill_files:
                if name.endswith(".tmp"):  # a .block file is reopened by name, so it cannot be replaced
                    Path(name).touch(mode=0o600)
            self._checked_version = version

    def _get_directory_version(self) -> tuple[int, int]:
        status = self.temp_directory.stable_path.stat()
        return status.st_ino, status.st_mtime_ns


def open_connection() -> Connection:
    """Return a new connection. Its temporary tables are private, and are dropped when it closes."""
    restore_temp_directory()
    connection = _get_instance(os.getpid()).connection.cursor()
    connection.execute("SET enable_progress_bar = false")
    return connection


def get_temp_directory() -> Path:
    """Return this process's owner-only temporary directory. The path may change if it is deleted."""
    restore_temp_directory()
    return _get_instance(os.getpid()).temp_directory.path


def get_memory_usage() -> int:
    """Return the bytes that this process's tables and running queries occupy."""
    with open_connection() as connection:
        return int(connection.execute("SELECT SUM(memory_usage_bytes) FROM duckdb_memory()").fetchall()[0][0])


def restore_temp_directory() -> None:
    """Recover from deletion of the temporary directory or its files. Call it before a statement that may spill."""
    try:
        _get_instance(os.getpid()).restore_temp_directory()
    except OSError as error:
        raise Error(
            f"Cannot create the temporary directory ({error}). Set TMPDIR to a writable directory with free space."
        ) from None


def format_sql(tree: Node) -> str:
    """Return `tree` as generic SQL, which DuckDB accepts for every tree that veilsum builds.

    Importing sqlglot's DuckDB dialect would take as long as a small query.
    """
    return tree.sql(copy=False)


@contextmanager
def register_table(connection: Connection, name: str, arrays: ColumnArrays) -> Iterator[None]:
    """Make `arrays` available to `connection` as the table `name` within the context."""
    connection.register(name, dict(arrays))
    try:
        yield
    finally:
        connection.unregister(name)


@contextmanager
def disable_optimizer(connection: Connection) -> Iterator[None]:
    """Disable the optimizer, for a statement on so few rows that planning takes longer than execution."""
    connection.execute("PRAGMA disable_optimizer")
    try:
        yield
    finally:
        connection.execute("PRAGMA enable_optimizer")


@contextmanager
def translate_recursion_error() -> Iterator[None]:
    """Convert a `RecursionError` from building or formatting a query to `QueryError`."""
    try:
        yield
    except RecursionError:
        raise QueryError(TOO_DEEP_MESSAGE) from None


def choose_perfect_hash_bits(tree: Node, row_count: int) -> int:
    """Return the widest range of integer keys, in bits, that `tree` may group in an array instead of a hash table.

    For keys such as serial ids, an array takes a third of the time. Each thread fills its own array, which cannot
    spill to disk, so its size is limited relative to both `row_count` and memory.
    """
    max_entries = row_count // (2 * (os.cpu_count() or 1))
    if max_entries <= 2**DEFAULT_PERFECT_HASH_BITS:
        return DEFAULT_PERFECT_HASH_BITS
    aggregate_counts = [
        len(group.parent.expressions) - len(group.expressions)
        for group in tree.find_all(exp.Group)
        if group.parent
    ]
    entry_bytes = SUM_STATE_BYTES * max([1, *aggregate_counts])
    entry_count = min(max_entries, MAX_PERFECT_HASH_BYTES // entry_bytes)
    return max(entry_count.bit_length() - 1, DEFAULT_PERFECT_HASH_BITS)


def _translate_prepare_error(error: Exception) -> Error:
    """Return the error for a statement that cannot be prepared. Preparing reads file metadata, but no row."""
    if "max_expression_depth" in str(error):
        return QueryError(TOO_DEEP_MESSAGE)
    if isinstance(error, duckdb.ParserException | duckdb.BinderException | duckdb.CatalogException):
        return QueryError(COMPILE_FAILURE_MESSAGE)
    return Error(READ_FAILURE_MESSAGE)


def _compile_statement(query: EngineQuery, name: str, row_count: int) -> _CompiledStatement:
    """Format `query` with its own lookup tables, so that preparing it does not invalidate another statement."""
    text = format_sql(query.tree)
    if query.lookups:
        aliases = ", ".join(f"{alias} AS NOT MATERIALIZED (FROM {name}_{alias})" for alias in query.lookups)
        text = f"WITH {aliases}{',' if query.tree.ctes else ''} {text.removeprefix('WITH ')}"
    lookups = {f"{name}_{alias}": lookup for alias, lookup in query.lookups.items()}
    return _CompiledStatement(name, text, lookups, choose_perfect_hash_bits(query.tree, row_count))


def _create_lookup_table(connection: Connection, name: str, lookup: LookupTable) -> None:
    """Create or replace the temporary table `name` with the contents of `lookup`."""
    first_key = next(iter(lookup))
    if isinstance(first_key, str | datetime.date):
        keys = np.array([str(key) for key in lookup], object)
    else:
        keys = np.array(list(lookup))
    key_column = f"CAST({LOOKUP_KEY} AS DATE)" if isinstance(first_key, datetime.date) else LOOKUP_KEY
    with register_table(
        connection, "lookup_arrays", {LOOKUP_KEY: keys, LOOKUP_VALUE: np.array([*lookup.values()])}
    ):
        connection.execute(
            f"CREATE OR REPLACE TEMP TABLE {name} AS "
            f"SELECT {key_column} AS {LOOKUP_KEY}, {LOOKUP_VALUE} FROM lookup_arrays"
        )


@functools.cache
def _get_instance(pid: int) -> _DuckDBInstance:
    """Return the instance of process `pid`. Starting one costs more than a small load, and none survives a fork."""
    return _DuckDBInstance()
