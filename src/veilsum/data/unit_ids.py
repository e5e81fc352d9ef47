"""Converts and validates privacy unit ids. Every contribution bound relies on ids that distinguish the units.

An id keeps its letter case and leading zeros. An id that rounding may have merged with others converts to null.

Loading rejects a row with no id rather than pooling such rows, because its unit could then contribute twice. It
also rejects ids that differ only in case or leading zeros, because either interpretation can break a bound. If
they were merged, two units could share one bound, and adding one would change the other's contribution. If they
were kept apart, one unit could have two bounds.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from sqlglot import exp

from veilsum.aggregates.contribution_bounds import build_has_id_condition, build_integer_sum
from veilsum.config.schema import UNIT_ID_COLUMN, DataSource, SourceColumn
from veilsum.data import normalization
from veilsum.data.dataset import QueryEngine
from veilsum.data.load_errors import format_column_location
from veilsum.data.normalization import CellDialect
from veilsum.errors import DataError, mark_private
from veilsum.sql import builder as sql
from veilsum.sql.builder import EngineQuery, Node, Relation, SelectBuilder
from veilsum.sql.compiler import ExpressionCompiler
from veilsum.sql.expressions import Expr, Scalar

UNIT_ID = Expr("column", "text", value=UNIT_ID_COLUMN)
INTEGER_ID_TYPES = re.compile(r"U?(TINYINT|SMALLINT|INTEGER)|BIGINT")
EXACT_INTEGER_LIMITS = {"FLOAT": 2**24, "DOUBLE": 2**53}
FAST_CAST_TYPES = ("BIGINT", "TEXT")  # casts that may reproduce every id, fastest first
EXPORT_ADVICE = "Export ids from their source as text or integers (in R, set options(scipen = 999) first)"

# The patterns match normalized text. Their character classes are ASCII, so no engine's Unicode tables affect them.
# Scientific notation with a plus sign or a decimal mark, which a hexadecimal id such as 12e45678 never has.
SCIENTIFIC = r"^[+-]?([0-9]+e\+|([0-9]+[.,][0-9]*|[.,][0-9]+)e[+-]?)[0-9]+$"
# A float of 9e15 (about 2^53) or more in fixed notation.
LARGE_FLOAT = r"^[+-]?(9[0-9]{15}|[1-9][0-9]{16,})[.,]0+$"
# Scientific notation below 1e11 that includes the units digit, as numpy.savetxt writes: 1.2300e+02.
FULL_PRECISION = "^-?[0-9][.,]({})$".format(
    "|".join(rf"[0-9]{{{exponent},}}e\+{exponent:02}" for exponent in range(11))
)
# R writes an exact integer in scientific notation if that is shorter: 1e+05, 1.1e+07. "%g" rounds to the same text.
R_NOTATION = r"^-?[1-9](e\+(0[5-9]|10)|{})$".format(
    "|".join(rf"[.,][0-9]{{0,{exponent - 7}}}[1-9]e\+{exponent:02}" for exponent in range(7, 11))
)
# Either a hexadecimal id, or a number from a writer that omits the exponent's sign.
UNSIGNED_EXPONENT = "^[+-]?[0-9]+e[0-9]{1,3}$"
HEXADECIMAL = "^[0-9]*[a-f][0-9a-f]*$"
FULL_INTEGER = "^-?[1-9][0-9]*$"
# The highest bit of a length bitmask, which is then exact as a double. It never counts as evidence.
UNMATCHED_BIT = 52

type _IdSummary = Mapping[str, Any]  # the one row of a validation query, or empty if it has none


def has_integer_ids(column: SourceColumn, storage_type: str) -> bool:
    """Return whether `column` contains ids that can stay integers, which is faster than converting them to text."""
    return column.is_unit_id and not column.recode and bool(INTEGER_ID_TYPES.fullmatch(storage_type))


def convert_integer_id(cell: Node, missing_codes: Iterable[float]) -> Node:
    codes = [
        sql.build_integer(int(code)) for code in missing_codes if code.is_integer() and abs(code) < 2**63
    ]
    if not codes:
        return cell
    return sql.build_case([(exp.In(this=cell, expressions=codes), exp.Null())], cell)


def convert_text_id(dialect: CellDialect, text: Node, decimal_mark: str) -> Node:
    """Drop a zero fraction (7.0 is 7), because a program may write integers as floats if one is missing."""
    integer_part = dialect.extract_group(text, f"^(-?[0-9]+)[{decimal_mark}]0+$", 1)
    return sql.build_call("COALESCE", sql.build_text_call("NULLIF", integer_part, ""), text)


def build_recode_branches(normalized_texts: Sequence[Node], column: SourceColumn) -> list[tuple[Node, Node]]:
    """Return CASE branches that compare each of a cell's `normalized_texts` with the recode keys of `column`.

    Keys match only as text. As doubles, long ids would also match their neighbors.
    """
    return [
        (sql.build_in(text, [key]), sql.build_string(_format_id(replacement)))
        for text in normalized_texts
        for key, replacement in column.recode
    ]


def build_is_rounded(dialect: CellDialect, cell: Node, storage_type: str, normalized_text: Node) -> Node:
    """Return whether `cell` alone shows that digits may be lost. Validation checks `R_NOTATION` against other ids."""
    if storage_type in EXACT_INTEGER_LIMITS:
        limit = sql.build_double(EXACT_INTEGER_LIMITS[storage_type])
        return sql.build_binary(exp.GTE, sql.build_call("ABS", cell), limit)
    is_r_notation = dialect.match_pattern(normalized_text, R_NOTATION)
    if storage_type == "VARCHAR":
        # R writes a lowercase e. A spreadsheet's 1E+05 is rounded to the column's width.
        is_r_notation = sql.build_binary(exp.And, is_r_notation, dialect.match_pattern(cell, "e"))
    may_be_exact = sql.build_binary(
        exp.Or, is_r_notation, dialect.match_pattern(normalized_text, FULL_PRECISION)
    )
    is_float = dialect.match_pattern(normalized_text, f"{SCIENTIFIC}|{LARGE_FLOAT}")
    return sql.build_case([(is_float, sql.build_not(may_be_exact))], exp.false())


def validate_static_unit_ids(
    label: str, engine: QueryEngine, relation: Relation, source: DataSource, text_dialect: CellDialect | None
) -> Relation:
    """Validate the ids of rows that cannot change, and return the relation to query.

    If a cast reproduces every id, the result uses it instead of the slower conversion. `label` names the table
    in messages. `text_dialect` is the dialect of `engine`, or None if the ids are integers.
    """
    summary = _validate_unit_ids(label, engine, relation, source, text_dialect, FAST_CAST_TYPES)
    cast_type = next((name for name in FAST_CAST_TYPES if summary.get(_get_mismatch_name(name)) == 0), None)
    if cast_type is None:
        return relation
    id_column = replace(
        relation.columns[UNIT_ID_COLUMN], convert=lambda _builder, cell: sql.build_try_cast(cell, cast_type)
    )
    return replace(relation, columns={**relation.columns, UNIT_ID_COLUMN: id_column})


def validate_live_unit_ids(
    label: str, engine: QueryEngine, relation: Relation, source: DataSource, text_dialect: CellDialect | None
) -> Relation:
    """Validate the ids of rows that may change, and return a relation that excludes later rows with no id.

    The parameters are those of `validate_static_unit_ids`.
    """
    _validate_unit_ids(label, engine, relation, source, text_dialect, cast_types=())
    if UNIT_ID_COLUMN not in relation.columns:
        return relation
    where = build_has_id_condition(UNIT_ID)
    if relation.where is not None and where is not None:
        where = Expr("and", "bool", (relation.where, where))
    return replace(relation, where=where)


def _validate_unit_ids(
    label: str,
    engine: QueryEngine,
    relation: Relation,
    source: DataSource,
    text_dialect: CellDialect | None,
    cast_types: Sequence[str],
) -> _IdSummary:
    column = next((column for column in source.columns if column.is_unit_id), None)
    if column is None:
        return {}

    def build_query() -> EngineQuery:
        if text_dialect is None:
            return _build_integer_id_query(relation)
        return _build_text_id_query(relation, text_dialect, cast_types)

    summary = {
        name: values[0] for name, values in engine.run_query("ids", build_query).items() if len(values)
    }
    location = format_column_location(label, column)
    if missing_count := summary.get("missing_count"):
        raise DataError(
            f"{location}: {mark_private(f'{missing_count:,}')} of its rows cannot be given to a person. The id is "
            "empty, or a missing code such as NA, or a long number that was rounded, such as 1E+11 or 1.23457E+17. "
            f"{EXPORT_ADVICE}. A site can exclude rows that belong to nobody with where."
        )
    if _has_ambiguous_notation(summary):
        raise DataError(
            f"{location}: an id is in scientific notation, like 1e+05 or 1E11, and no id of the same length "
            f"shows that all its digits were kept, so it may stand for several people. {EXPORT_ADVICE}. "
            "If the ids are not numbers, add a prefix such as 'id' to every id."
        )
    if similar_ids := summary.get("similar_ids"):
        raise DataError(
            f"{location}: the ids {mark_private(repr(similar_ids[:200]))} differ only in letter case, leading zeros, "
            "scientific notation or Unicode form, so they may or may not be one person. If such ids are one person, "
            "spell each in one way. If they are different people, as with base64, write every id in hexadecimal "
            "with a prefix: 'id' + id.encode().hex() in Python."
        )
    return summary


def _build_integer_id_query(relation: Relation) -> EngineQuery:
    """Return a query for `missing_count`, the number of rows with no id."""
    builder = SelectBuilder(relation.source)
    compiler = ExpressionCompiler(builder, relation.columns)
    where = compiler.compile_condition(relation.where, Expr("is_null", "bool", (UNIT_ID,)))
    tree = sql.build_grouped_select(
        builder, {}, {"missing_count": sql.build_call("COUNT", exp.Star())}, where
    )
    return EngineQuery(tree, builder.lookups)


def _build_text_id_query(relation: Relation, dialect: CellDialect, cast_types: Sequence[str]) -> EngineQuery:
    """Return a query that groups the rows by raw cell, then by normalized id, and then into one summary row.

    The row has `missing_count`, an example of `similar_ids`, the notation bitmasks, and for each of `cast_types`
    the number of distinct cells whose id the cast does not reproduce.
    """
    id_column = relation.columns[UNIT_ID_COLUMN]
    rows = SelectBuilder(relation.source)
    where = ExpressionCompiler(rows, relation.columns).compile_condition(relation.where)
    keys = {"raw_id": sql.build_column(id_column.identifier)}
    row_counts = {"row_count": sql.build_call("COUNT", exp.Star())}
    by_cell = SelectBuilder(sql.build_grouped_select(rows, keys, row_counts, where))

    raw_id = sql.build_column("raw_id")
    unit_id = by_cell.bind_value(id_column.convert(by_cell, raw_id))
    missing_branch = sql.build_is_null(unit_id), sql.build_column("row_count")
    counts = {"missing_count": sql.build_case([missing_branch], sql.build_integer(0))}
    counts |= {_get_mismatch_name(name): _build_cast_mismatch(raw_id, unit_id, name) for name in cast_types}
    aggregates = {"min_id": sql.build_call("MIN", unit_id), "max_id": sql.build_call("MAX", unit_id)}
    aggregates |= {name: build_integer_sum(count) for name, count in counts.items()}
    keys = {"normalized_id": _normalize_id(dialect, by_cell, unit_id)}
    by_id = SelectBuilder(sql.build_grouped_select(by_cell, keys, aggregates))

    min_id = sql.build_column("min_id")
    max_id = sql.build_column("max_id")
    # Match the patterns after grouping, where no optimizer can inline the id's conversion into each of them.
    bitmasks = _build_notation_bitmasks(dialect, by_id, min_id, sql.build_column("normalized_id"))
    pair = sql.build_call("CONCAT", min_id, sql.build_string(" and "), max_id)
    similar_ids = sql.build_case([(sql.build_binary(exp.NEQ, min_id, max_id), pair)], sql.build_string(""))
    summary = {name: build_integer_sum(sql.build_column(name)) for name in counts}
    summary |= {name: sql.build_call("BIT_OR", bitmask) for name, bitmask in bitmasks.items()}
    summary["similar_ids"] = sql.build_call("MAX", similar_ids)
    return EngineQuery(sql.build_grouped_select(by_id, {}, summary), rows.lookups)


def _get_mismatch_name(cast_type: str) -> str:
    return f"{cast_type.lower()}_mismatch_count"


def _build_cast_mismatch(raw_id: Node, unit_id: Node, cast_type: str) -> Node:
    """Return 0 if casting `raw_id` to `cast_type` reproduces `unit_id`, and otherwise 1."""
    cast_id = sql.build_cast(sql.build_try_cast(raw_id, cast_type), "TEXT")
    is_equal = sql.build_binary(exp.EQ, cast_id, unit_id)
    return sql.build_case([(is_equal, sql.build_integer(0))], sql.build_integer(1))


def _normalize_id(dialect: CellDialect, builder: SelectBuilder, unit_id: Node) -> Node:
    """Return the key that ids share if they may denote one unit: normalized, in fixed notation, no leading zeros."""
    text = builder.bind_value(normalization.build_normalized_text(unit_id, dialect))
    is_scientific = dialect.match_pattern(text, f"{R_NOTATION}|{FULL_PRECISION}")
    scientific = sql.build_case([(is_scientific, sql.build_text_call("REPLACE", text, ",", "."))], exp.Null())
    number = dialect.parse_double(builder, builder.bind_value(scientific))
    fixed = sql.build_call("COALESCE", sql.build_cast(sql.build_cast(number, "BIGINT"), "TEXT"), text)
    return builder.bind_value(sql.build_text_call("REGEXP_REPLACE", fixed, "^0+", ""))


def _build_notation_bitmasks(
    dialect: CellDialect, builder: SelectBuilder, unit_id: Node, normalized_id: Node
) -> dict[str, Node]:
    """Return bitmasks in which bit n marks an id of length n. `_has_ambiguous_notation` reads their OR."""
    text = builder.bind_value(normalization.normalize_for_ascii_match(unit_id, dialect))
    digit_count = sql.build_call("LENGTH", sql.build_text_call("REPLACE", normalized_id, "-", ""))
    length = sql.build_call("LENGTH", text)
    has_exponent = dialect.match_pattern(text, UNSIGNED_EXPONENT)
    is_hexadecimal = sql.build_binary(
        exp.And, dialect.match_pattern(text, HEXADECIMAL), sql.build_not(has_exponent)
    )
    # No hexadecimal id has a sign.
    has_sign = dialect.match_pattern(text, "^[+-]")
    exponent_bit = sql.build_case([(has_sign, sql.build_integer(UNMATCHED_BIT))], length)
    return {
        "r_digit_counts": _build_bitmask(dialect.match_pattern(text, R_NOTATION), digit_count),
        "integer_digit_counts": _build_bitmask(dialect.match_pattern(text, FULL_INTEGER), digit_count),
        "exponent_lengths": _build_bitmask(has_exponent, exponent_bit),
        "hexadecimal_lengths": _build_bitmask(is_hexadecimal, length),
    }


def _build_bitmask(condition: Node, bit_index: Node) -> Node:
    """Return 1 << `bit_index` if `condition` holds, else 0. POWER is the same in every engine; a shift is not."""
    exponent = sql.build_call("LEAST", bit_index, sql.build_integer(UNMATCHED_BIT))
    bit = sql.build_cast(sql.build_call("POWER", sql.build_double(2), exponent), "BIGINT")
    return sql.build_case([(condition, bit)], sql.build_integer(0))


def _has_ambiguous_notation(summary: _IdSummary) -> bool:
    """Return whether an id may be a rounded number, and no id of the same length shows that it is exact.

    A writer that rounds 100001 to 1e+05 writes no six-digit id in full, and a numeric column has no id like 1a11.
    """
    pairs = (("r_digit_counts", "integer_digit_counts"), ("exponent_lengths", "hexadecimal_lengths"))
    return any(
        int(summary.get(ambiguous) or 0) & ~(int(summary.get(evidence) or 0) % 2**UNMATCHED_BIT)
        for ambiguous, evidence in pairs
    )


def _format_id(value: Scalar) -> str:
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value).strip()
