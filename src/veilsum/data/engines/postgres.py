"""A table or view in PostgreSQL, and PostgreSQL's SQL dialect.

Each statement runs on its own connection, in a read-only transaction.

PostgreSQL raises an error where a double overflows or underflows to zero, so arithmetic is rewritten to IEEE 754's.
Claim: no operands make a rewritten operator raise an error. Each operator first tests, on operands scaled exactly
by powers of two, whether the result would be infinite or zero. If so, it multiplies by ∞ or 0, which preserves the
sign, NaN and null. The results are those of IEEE 754, except that a product within one part in 2^53 above 2^−1075
is 0 instead of 2^−1074. Every test is itself total, because PostgreSQL evaluates constant subexpressions even in
a branch that is not taken.
"""

import functools
import itertools
import math
import os
import ssl
import urllib.parse
from collections.abc import Buffer, Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import certifi
import numpy as np
import psycopg
import sqlglot
from psycopg.conninfo import conninfo_to_dict
from sqlglot import exp

from veilsum.aggregates.row_batches import choose_batch_rows
from veilsum.data.batches import get_raw_column_name
from veilsum.data.engines.remote import (
    RemoteColumn,
    RemoteDialect,
    RemoteResult,
    RemoteTable,
    inline_lookups,
    translate_load_errors,
)
from veilsum.errors import DataError
from veilsum.plan import Float64Array
from veilsum.sql import builder as sql
from veilsum.sql.builder import LOOKUP_KEY, LOOKUP_VALUE, EngineQuery, Node, SelectBuilder

LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")
# `allow` and `prefer` are excluded, because they silently fall back to plain text.
SSL_MODES = ("verify-full", "verify-ca", "require", "disable")
CONNECT_TIMEOUT_SECONDS = 20
URL_HINT = "Write postgresql://user@host:5432/database?table=schema.name"
SESSION_SETTINGS = {
    "standard_conforming_strings": "on",  # a backslash in a literal is an ordinary character
    "extra_float_digits": "3",  # floats are formatted in their shortest exact form
    "DateStyle": "ISO",
    "TimeZone": "UTC",
    "enable_nestloop": "off",  # the planner cannot estimate the size of an inlined lookup table
    "jit": "off",  # compiling long expressions takes longer than evaluating them
}
CAPABILITY_QUERY = """SELECT current_setting('server_encoding') = 'UTF8'
    AND current_setting('server_version_num')::int >= 140000
    AND EXISTS (SELECT FROM pg_catalog.pg_collation WHERE collname = 'und-x-icu')"""
# A statement sees one snapshot of an ordinary table. A view, a row security policy or a foreign table may return
# different rows for each scan.
TABLE_QUERY = """SELECT nspname, relname, relkind IN ('r', 'm') AND NOT relhassubclass AND NOT relrowsecurity
    FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = relnamespace WHERE c.oid = to_regclass(%s)"""
COLUMNS_QUERY = """SELECT attname, CASE base.typtype WHEN 'e' THEN 'text' ELSE base.typname END
    FROM pg_catalog.pg_attribute
    JOIN pg_catalog.pg_type declared ON declared.oid = atttypid
    JOIN pg_catalog.pg_type base ON base.oid = COALESCE(NULLIF(declared.typbasetype, 0), declared.oid)
    WHERE attrelid = to_regclass(%s) AND attnum > 0 AND NOT attisdropped ORDER BY attnum"""
COPY_HEADER = b"PGCOPY\n\xff\r\n\0" + bytes(8)  # the signature, no flags and no header extension
MATERIALIZED_TABLE = "materialized_rows"
STORAGE_TYPES = {
    **dict.fromkeys(("int2", "int4", "int8"), "BIGINT"),
    **dict.fromkeys(("text", "varchar", "bpchar", "name", "citext", "uuid"), "VARCHAR"),
    **dict.fromkeys(("timestamp", "timestamptz"), "TIMESTAMP"),
    "float4": "FLOAT",
    "float8": "DOUBLE",
    "numeric": "DECIMAL",
    "bool": "BOOLEAN",
    "date": "DATE",
}
OVERFLOW_THRESHOLD = 2**1024 - 2**970  # the smallest number that rounds to ∞
UNDERFLOW_RECIPROCAL = 2**1075  # the reciprocal of the largest number that rounds to 0
YEAR_MONTH_DAY = "^(?!0000)[0-9]{4}-(0?[1-9]|1[0-2])-[0-9]{1,2}$"
REDUCTION_TEMPLATE = """(WITH RECURSIVE reduction(prefix, suffix) AS (
    SELECT CAST('' AS TEXT) COLLATE "C", (:text) COLLATE "C"
    UNION ALL
    SELECT :step, SUBSTR(suffix, 2)
    FROM (SELECT prefix, suffix, LEFT(suffix, 1) AS codepoint FROM reduction WHERE suffix <> '') AS remaining
) SELECT prefix FROM reduction WHERE suffix = '')"""
# PostgreSQL's text cannot contain NUL. Normalized text contains no capital letter, so this matches no cell.
NUL_REPLACEMENT = "Z"


class PostgresDialect(RemoteDialect):
    """PostgreSQL's SQL. It has no TRY_CAST, so every cast is guarded by a test of its input."""

    name = "PostgreSQL"

    def parse_hex_word(self, digits: Node) -> Node:
        bit_string_type = exp.DataType(this=exp.DataType.Type.BIT, expressions=[sql.build_integer(32)])
        bits = exp.Cast(this=sql.build_call("CONCAT", sql.build_string("x"), digits), to=bit_string_type)
        return sql.build_cast(bits, "BIGINT")

    def collate_bytewise(self, text: Node) -> Node:
        return _build_collate(text, "C")

    def cast_to_text(self, cell: Node, storage_type: str) -> Node:
        return self.collate_bytewise(super().cast_to_text(cell, storage_type))

    def match_pattern(self, text: Node, pattern: str) -> Node:
        return sql.build_binary(exp.RegexpLike, text, sql.build_string(pattern))

    def extract_group(self, text: Node, pattern: str, group: int) -> Node:
        groups = exp.Paren(this=sql.build_text_call("REGEXP_MATCH", text, pattern))
        return exp.Bracket(this=groups, expressions=[sql.build_integer(group)], offset=1)

    def lowercase_baseline(self, text: Node) -> Node:
        return self.collate_bytewise(sql.build_call("LOWER", _build_collate(text, "und-x-icu")))

    def normalize_baseline(self, text: Node) -> Node:
        return sql.build_call("NORMALIZE", text)

    def bind_variable(self, name: str, value: Node, body: Node) -> Node:
        binding = exp.Select(expressions=[sql.build_alias(value, name)])
        return exp.Subquery(this=sql.build_select([body], binding))

    def reduce_characters(self, text: Node, step: Node) -> Node:
        tree = _parse_reduction().copy()
        arguments = {"text": text, "step": step}
        for placeholder in list(tree.find_all(exp.Placeholder)):
            placeholder.replace(arguments[placeholder.name])
        return tree

    def parse_decimal(self, builder: SelectBuilder, text: Node) -> Node:
        exact = builder.bind_value(sql.build_cast(text, "DECIMAL"))
        nearest = sql.build_cast(text, "DOUBLE")
        magnitude = sql.build_call("ABS", exact)
        is_moderate = exp.Between(
            this=magnitude, low=exp.Literal.number("1e-99"), high=exp.Literal.number("1e99")
        )
        scaled = sql.build_binary(exp.Mul, magnitude, sql.build_integer(UNDERFLOW_RECIPROCAL))
        branches = [
            (is_moderate, nearest),  # most cells skip the comparisons with long constants
            (
                sql.build_binary(exp.GTE, exact, sql.build_integer(OVERFLOW_THRESHOLD)),
                sql.build_double(math.inf),
            ),
            (
                sql.build_binary(exp.LTE, exact, sql.build_integer(-OVERFLOW_THRESHOLD)),
                sql.build_double(-math.inf),
            ),
            (sql.build_binary(exp.LTE, scaled, sql.build_integer(1)), sql.build_double(0)),
        ]
        return sql.build_case(branches, nearest)

    def parse_iso_date(self, builder: SelectBuilder, text: Node) -> Node:
        # Add the days to the first of the month, and check that the result has the same day of the month.
        text = builder.bind_value(text)
        text = builder.bind_value(
            sql.build_case([(self.match_pattern(text, YEAR_MONTH_DAY), text)], exp.Null())
        )
        year, month, day = (
            sql.build_cast(
                sql.build_call("SPLIT_PART", text, sql.build_string("-"), sql.build_integer(field)), "INT"
            )
            for field in (1, 2, 3)
        )
        month_start = sql.build_call("MAKE_DATE", year, month, sql.build_integer(1))
        offset = sql.build_binary(exp.Sub, day, sql.build_integer(1))
        date = builder.bind_value(sql.build_binary(exp.Add, month_start, offset))
        is_valid = sql.build_binary(exp.EQ, sql.build_call("DATE_PART", sql.build_string("day"), date), day)
        return sql.build_case([(is_valid, date)], exp.Null())


class PostgresTable:
    """The `RemoteTable` at a `postgresql://` URL."""

    dialect = PostgresDialect()

    def __init__(self, url: str) -> None:
        with translate_load_errors("The PostgreSQL URL"):
            name, self._settings = parse_url(url)
        self.label = f"PostgreSQL table {name!r}"
        with translate_load_errors(self.label), self._open_connection() as connection:
            if connection.execute(CAPABILITY_QUERY).fetchone() != (True,):
                raise DataError(f"{self.label} needs PostgreSQL 14 or later, with ICU, and a UTF8 database.")
            catalog_entry = connection.execute(TABLE_QUERY, [name]).fetchone()
            self._columns = [
                RemoteColumn(header, STORAGE_TYPES.get(native_type, str(native_type)))
                for header, native_type in connection.execute(COLUMNS_QUERY, [name]).fetchall()
            ]
        if catalog_entry is None:
            raise DataError(
                f'{self.label} does not exist. Check `data`; a name with capitals needs "quotes".'
            )
        schema_name, table_name, has_repeatable_scans = catalog_entry
        self._table = exp.Table(db=_quote_identifier(schema_name), this=_quote_identifier(table_name))
        self._has_repeatable_scans = has_repeatable_scans

    def list_columns(self) -> list[RemoteColumn]:
        return self._columns

    def select_columns(self, indices: Sequence[int]) -> Node:
        columns = [
            sql.build_alias(
                _cast_to_storage_type(self._columns[table_index]), get_raw_column_name(column_index)
            )
            for column_index, table_index in enumerate(indices)
        ]
        return sql.build_select(columns, self._table)

    def attach_tables(self, tables: Sequence[RemoteTable]) -> None:
        for table in tables:
            if not isinstance(table, PostgresTable) or table._settings != self._settings:
                raise DataError(
                    f"{table.label} and {self.label} must be in one database, with the same URL apart from table."
                )
            self._has_repeatable_scans &= table._has_repeatable_scans

    def format_statement(self, query: EngineQuery) -> str:
        inline_lookups(_replace_nul(query), _build_json_records)
        tree = query.tree
        for cast in list(
            tree.find_all(exp.TryCast)
        ):  # only of typed cells, on which a plain cast cannot fail
            cast.replace(exp.Cast(**cast.args | {"safe": None}))
        make_arithmetic_total(tree)
        if not self._has_repeatable_scans:
            _materialize_scans(tree)
        for clause in list(tree.find_all(exp.From)):
            if isinstance(clause.this, exp.Subquery) and isinstance(subquery := clause.this.this, exp.Select):
                add_optimization_fence(subquery)
        return tree.sql(dialect="postgres", copy=False)

    def validate_statement(self, statement: str) -> None:
        self.execute_statement(f"EXPLAIN (COSTS OFF) {statement}")  # unlike PREPARE, this checks privileges

    def execute_statement(self, statement: str) -> RemoteResult:
        with self._open_session() as connection:
            cursor = connection.execute(statement, binary=True)  # binary mode also permits only one statement
            return RemoteResult([column.name for column in cursor.description or ()], cursor.fetchall())

    def stream_statement(self, statement: str) -> Generator[Float64Array]:
        with (
            self._open_session() as connection,
            connection.cursor() as cursor,
            cursor.copy(f"COPY ({statement}) TO STDOUT (FORMAT BINARY)") as copy,
        ):
            yield from _parse_binary_copy(copy, len(cursor.description or ()))

    @contextmanager
    def _open_session(self) -> Iterator[psycopg.Connection]:
        with self._open_connection() as connection:
            for setting in SESSION_SETTINGS.items():
                connection.execute("SELECT set_config(%s, %s, true)", setting)
            yield connection

    def _open_connection(self) -> psycopg.Connection:
        try:
            connection = psycopg.connect(client_encoding="UTF8", application_name="veilsum", **self._settings)
        except psycopg.OperationalError as error:  # no row has been read, so the cause may be logged
            cause = " ".join(str(error).split())[:400]
            raise DataError(
                f"{self.label} cannot be reached: {cause!r}. Check `data`, and the password in PGPASSWORD."
            ) from None
        connection.read_only = True
        return connection


def parse_url(url: str) -> tuple[str, dict[str, Any]]:
    """Return the table name in `url`, and libpq's connection settings."""
    server, _, query = url.partition("://")[2].partition("?")
    pairs = urllib.parse.parse_qsl(query, keep_blank_values=True)
    options = dict(pairs)
    if not options.get("table") or len(options) < len(pairs) or options.keys() - {"table", "sslmode"}:
        raise DataError(
            f"The URL in `data` must set table once, and may set only sslmode besides. {URL_HINT}"
        )
    settings = conninfo_to_dict(f"postgresql://{server}")
    if "PGCONNECT_TIMEOUT" not in os.environ:
        settings["connect_timeout"] = CONNECT_TIMEOUT_SECONDS
    return options["table"], settings | _get_tls_settings(settings.get("host"), options.get("sslmode"))


def _get_tls_settings(host: object, ssl_mode: str | None) -> dict[str, str]:
    """Return TLS settings that only the URL's `ssl_mode` can weaken. libpq ignores them on a Unix socket."""
    may_be_redirected = "PGHOSTADDR" in os.environ or "PGSERVICE" in os.environ
    if ssl_mode is None and host in LOOPBACK_HOSTS and not may_be_redirected:
        return {}
    if ssl_mode not in (None, *SSL_MODES):
        raise DataError(
            f"sslmode={ssl_mode!r:.40} may not protect the connection. Choose from {', '.join(SSL_MODES)}."
        )
    settings = {"sslmode": ssl_mode or "verify-full"}
    has_root_certificate = "PGSSLROOTCERT" in os.environ or (_get_libpq_directory() / "root.crt").exists()
    if settings["sslmode"] == "verify-full" and not has_root_certificate:
        # libpq's "system" is a directory fixed when OpenSSL was built, which is absent with psycopg-binary.
        settings["sslrootcert"] = ssl.get_default_verify_paths().cafile or certifi.where()
    return settings


def _get_libpq_directory() -> Path:
    if os.name == "nt":
        return Path(os.environ.get("APPDATA", Path.home()), "postgresql")
    return Path.home() / ".postgresql"


def _parse_binary_copy(messages: Iterable[Buffer], column_count: int) -> Iterator[Float64Array]:
    """Yield blocks shaped (columns, rows) from the output of a binary COPY of non-null doubles."""
    field_type = np.dtype([("length", ">i4"), ("value", ">f8")])
    row_type = np.dtype([("field_count", ">i2"), ("fields", field_type, (column_count,))])
    pending = b""
    header_size = len(COPY_HEADER)
    for group in itertools.batched(
        messages, choose_batch_rows(column_count), strict=False
    ):  # one for each row
        pending = b"".join([pending, *group])
        if not pending.startswith(COPY_HEADER[:header_size]):
            raise ValueError("The header of the COPY is unknown.")
        rows = np.frombuffer(
            pending, row_type, (len(pending) - header_size) // row_type.itemsize, header_size
        )
        if (rows["fields"]["length"] != field_type["value"].itemsize).any():
            raise ValueError("A field of the COPY is not a double.")
        yield np.ascontiguousarray(rows["fields"]["value"].T, np.float64)
        pending = pending[header_size + rows.nbytes :]
        header_size = 0


def _cast_to_storage_type(column: RemoteColumn) -> Node:
    """Return `column` as its storage type. Text compares by bytes, whatever the column's collation."""
    cell = exp.Column(this=_quote_identifier(column.header))
    if column.storage_type == "VARCHAR":
        return _build_collate(sql.build_cast(cell, "TEXT"), "C")
    if column.storage_type in ("BIGINT", "BOOLEAN"):
        return sql.build_cast(cell, column.storage_type)
    return cell


def _quote_identifier(name: str) -> exp.Identifier:
    return exp.Identifier(this=name, quoted=True)


def _build_collate(text: Node, collation: str) -> Node:
    return sql.build_binary(exp.Collate, text, _quote_identifier(collation))


def _build_json_records(json_array: Node) -> Node:
    columns = [
        exp.ColumnDef(this=_quote_identifier(name), kind=exp.DataType.build("text"))
        for name in (LOOKUP_KEY, LOOKUP_VALUE)
    ]
    alias = exp.TableAlias(this=_quote_identifier("records"), columns=columns)
    return exp.Table(this=sql.build_call("JSON_TO_RECORDSET", json_array), alias=alias)


def _replace_nul(query: EngineQuery) -> EngineQuery:
    """Replace NUL with `NUL_REPLACEMENT`: in place in the tree of `query`, and in a copy of its lookup tables."""
    for call in list(query.tree.find_all(exp.Anonymous)):
        if call.name == "CHR":
            call.replace(sql.build_string(NUL_REPLACEMENT))
    lookups = {
        name: {
            key.replace("\0", NUL_REPLACEMENT) if isinstance(key, str) else key: value
            for key, value in lookup.items()
        }
        for name, lookup in query.lookups.items()
    }
    return EngineQuery(query.tree, lookups)


def _materialize_scans(tree: exp.Select) -> None:
    """If `tree` scans a table more than once, make every scan of it read one materialized copy."""
    scans_by_text: dict[str, list[exp.Select]] = {}
    for table in tree.find_all(exp.Table):
        if table.db and (scan := table.parent_select):
            scans_by_text.setdefault(scan.sql(), []).append(scan)
    for index, scans in enumerate(scans_by_text.values()):
        if len(scans) > 1:
            name = f"{MATERIALIZED_TABLE}{index}"
            tree.with_(name, scans[0].copy(), materialized=True, copy=False)
            for scan in scans:
                scan.replace(sql.build_select([exp.Star()], sql.build_table(name)))


@functools.cache
def _parse_reduction() -> Node:
    """Parse `REDUCTION_TEMPLATE` with its columns as variables, so that `SelectBuilder` sees only the table's."""
    tree = sqlglot.parse_one(REDUCTION_TEMPLATE, dialect="postgres")
    return tree.transform(lambda node: exp.var(node.name) if isinstance(node, exp.Column) else node)


# In the templates, `a` and `b` are the operands, `pN` is 2^N, `mN` is 2^−N, and `below_one` is the largest double
# below 1.
_NAMED_CONSTANTS = {"inf": math.inf, "below_one": math.nextafter(1, 0)}
_SAFE_OPERANDS = "ABS(a) BETWEEN m500 AND p500 AND ABS(b) BETWEEN m500 AND p500"
_HALVED_SUM = "(CASE WHEN ABS(a) < 1 THEN 0 ELSE a * m1 END {0} CASE WHEN ABS(b) < 1 THEN 0 ELSE b * m1 END)"
_SUM_TEMPLATE = f"""CASE WHEN ABS(a) < p500 AND ABS(b) < p500 THEN a {{0}} b
    WHEN ABS({_HALVED_SUM}) >= p1023 THEN {_HALVED_SUM} * inf ELSE a {{0}} b END"""
TOTAL_OPERATOR_TEMPLATES: dict[type[Node], str] = {
    exp.Add: _SUM_TEMPLATE.format("+"),
    exp.Sub: _SUM_TEMPLATE.format("-"),
    exp.Mul: f"""CASE WHEN {_SAFE_OPERANDS} THEN a * b
        WHEN (GREATEST(ABS(a), 1) * m512) * (GREATEST(ABS(b), 1) * m512) >= 1 THEN a * inf * b
        WHEN (LEAST(ABS(a), ABS(b), m500) * p1000) * (LEAST(GREATEST(ABS(a), ABS(b)), 1) * p100) <= p25
        THEN a * 0 * b ELSE a * b END""",
    exp.Div: f"""CASE WHEN {_SAFE_OPERANDS} THEN a / NULLIF(b, 0) WHEN b = 0 THEN NULL
        WHEN ABS(b) < 1 AND ABS(a) >= LEAST(ABS(b), below_one) * p512 * p512 THEN a * inf * b
        WHEN ABS(a) < m51 AND LEAST(ABS(a), m51 * below_one) * p575 * p500 <= ABS(b) THEN a * 0 / NULLIF(b, 0)
        ELSE a / NULLIF(b, 0) END""",
}
_TYPE_PRESERVING_FUNCTIONS = frozenset(
    ("ABS", "COALESCE", "NULLIF", "LEAST", "GREATEST", "FLOOR", "CEIL", "SUM", "MIN", "MAX", "TRUNC")
)

type ColumnTypes = Mapping[str, exp.DType | None]  # only DOUBLE and BOOLEAN matter; None is unknown


def make_arithmetic_total(tree: Node) -> ColumnTypes:
    """Rewrite the floating-point arithmetic of the query `tree` in place, and return the types of its columns."""
    if isinstance(tree, exp.Subquery):
        return make_arithmetic_total(tree.this)
    if isinstance(tree, exp.Union):
        return {**make_arithmetic_total(tree.expression), **make_arithmetic_total(tree.this)}
    if not isinstance(tree, exp.Select):
        return {}
    input_types: dict[str, exp.DType | None] = {}
    joins = tree.args.get("joins") or ()
    for clause in filter(None, (tree.args.get("from_"), *joins)):
        input_types |= make_arithmetic_total(clause.this)
    for join in joins:
        _rewrite_arithmetic(join.args["on"], input_types)
    for clause in tree.iter_expressions():
        if isinstance(clause, exp.Where | exp.Having | exp.Order):
            _rewrite_arithmetic(clause, input_types)
    output_types = {
        column.alias_or_name: _rewrite_arithmetic(column, input_types) for column in list(tree.expressions)
    }
    return input_types | output_types if tree.is_star else output_types


def add_optimization_fence(select: exp.Select) -> exp.Select:
    """Add OFFSET 0 to `select`. Merging it into its parent would inline each bound value, growing exponentially."""
    return select.offset(sql.build_integer(0), copy=False)


def _rewrite_arithmetic(node: Node, column_types: ColumnTypes) -> exp.DType | None:
    """Rewrite the expression `node` in place, and return its type."""
    child_types = [_rewrite_arithmetic(child, column_types) for child in list(node.iter_expressions())]
    if isinstance(node, exp.Cast) and node.is_type("double") and exp.DType.BOOLEAN in child_types:
        node.set("this", sql.build_cast(node.this, "INT"))  # PostgreSQL has no cast from boolean to double
    template = TOTAL_OPERATOR_TEMPLATES.get(type(node))
    if template and (exp.DType.DOUBLE in child_types or isinstance(node, exp.Div)):
        node.replace(_build_total_operator(template, node.this, node.expression))
        return exp.DType.DOUBLE
    return _infer_type(node, child_types, column_types)


def _infer_type(
    node: Node, child_types: list[exp.DType | None], column_types: ColumnTypes
) -> exp.DType | None:
    if isinstance(node, exp.Cast):
        return exp.DType(node.to.this)
    if isinstance(node, exp.Column):
        return column_types.get(node.name)
    if isinstance(node, exp.Predicate | exp.Connector | exp.Not | exp.Boolean):
        return exp.DType.BOOLEAN
    if isinstance(node, exp.If):
        return child_types[-1]
    if isinstance(node, exp.Window):
        return child_types[0]
    preserves_type = isinstance(node, exp.Anonymous) and node.name.upper() in _TYPE_PRESERVING_FUNCTIONS
    if preserves_type or isinstance(node, exp.Case | exp.Unary | exp.Alias):
        return next(filter(None, child_types), None)
    return None


def _build_total_operator(template: str, left: Node, right: Node) -> Node:
    operands = {"a": sql.build_cast(left, "DOUBLE"), "b": sql.build_cast(right, "DOUBLE")}
    if not any(operand.find(exp.Case, exp.Var) for operand in operands.values()):
        return _fill_template(template, lambda name: operands[name].copy())
    # Bind the operands in a subquery, because repeating them at each level would grow exponentially.
    bindings = exp.Select(expressions=[sql.build_alias(operand, name) for name, operand in operands.items()])
    result = _fill_template(template, sql.build_column)
    subquery = exp.Subquery(this=sql.build_select([result], add_optimization_fence(bindings)))
    # Format it now. As a tree, a long sum would be too deep to format.
    return exp.Var(this=subquery.sql(dialect="postgres", copy=False))


def _fill_template(template: str, build_operand: Callable[[str], Node]) -> Node:
    tree = _parse_template(template).copy()
    for column in list(tree.find_all(exp.Column)):
        is_operand = column.name in ("a", "b")
        column.replace(build_operand(column.name) if is_operand else _build_template_constant(column.name))
    return tree


@functools.cache
def _parse_template(template: str) -> Node:
    return sqlglot.parse_one(template, read="postgres")


def _build_template_constant(name: str) -> Node:
    if name in _NAMED_CONSTANTS:
        return sql.build_double(_NAMED_CONSTANTS[name])
    exponent = int(name[1:])
    return sql.build_double(2.0 ** (exponent if name.startswith("p") else -exponent))
