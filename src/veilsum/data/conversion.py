"""Builds the SQL that converts one raw cell to one value, applying recodings and missing-value codes.

Claim: a cell's value depends on no other cell, so adding a row changes no other row. A typed cell is converted
as the text that a CSV file would contain for it; some storage types take an equivalent fast path.
"""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import msgspec
from sqlglot import exp

from veilsum.config.schema import ReadOptions, SourceColumn
from veilsum.data import normalization, unit_ids
from veilsum.data.batches import get_raw_column_name
from veilsum.data.duckdb import DUCKDB_DIALECT, format_sql, open_connection
from veilsum.data.normalization import CellDialect
from veilsum.data.notation import NumberNotation, get_number_notation
from veilsum.errors import DataError
from veilsum.sql import builder as sql
from veilsum.sql.builder import Node, RelationColumn, SelectBuilder
from veilsum.sql.expressions import Scalar, get_value_type, normalize_text, normalize_value

DEFAULT_MISSING_CODES = ("", "NA", "N/A", "#N/A", "NaN", "NULL")
SAS_MISSING_CODE = "."  # not in a text column, where it may be a value
XPT_ZERO_RANGE = (5.39e-79, 5.4e-79)  # pandas reads a zero in a SAS transport file as 2^−260
NUMBER_PATTERN = re.compile(r"[+-]?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[+-]?[0-9]+)?|inf|infinity)")
# Storage types whose cast to DOUBLE equals their text parsed as a double. A FLOAT's 0.1 would become 0.10000000149.
EXACT_DOUBLE_TYPES = re.compile(r"U?(TINY|SMALL|BIG)INT|U?INTEGER|DOUBLE|DECIMAL\((\d|1[0-5]),\d+\)")
NATIVE_TYPES = {
    "bool": ("BOOLEAN",),
    "date": ("DATE", "TIMESTAMP", "TIMESTAMP_NS", "TIMESTAMP_MS", "TIMESTAMP_S"),
}
# Storage types whose equal cells are identical. In others, 0.0 equals −0.0, 1.5 equals 1.50, or a month 30 days.
GROUPABLE_TYPES = re.compile(r"U?(TINY|SMALL|BIG)INT|U?INTEGER|VARCHAR|BOOLEAN|DATE")

type CaseBranches = list[tuple[Node, Node]]


@dataclass(frozen=True)
class CodeTable:
    """The replacement for each coded cell of a column, where None means null.

    Attributes:
        by_text: Replacements by normalized text, which take precedence.
        by_number: Replacements by numeric value.
        missing_values: The dates and booleans that mean null.
    """

    by_text: dict[str, Scalar | None]
    by_number: dict[float, Scalar | None]
    missing_values: list[Scalar]


@dataclass(frozen=True)
class CellConversion:
    """The parts of the CASE expression that converts a cell.

    Attributes:
        branches: Conditions and results, of which the first match gives the value.
        default: The value if no branch matches and the cell is valid.
        raw_text: The cell as written.
        is_invalid: If no branch matches, whether the cell cannot be converted. None if every cell can be.
    """

    branches: CaseBranches
    default: Node
    raw_text: Node
    is_invalid: Node | None = None

    def build_value(self, if_invalid: Node) -> Node:
        """Return the converted value, or `if_invalid` for an invalid cell."""
        if self.is_invalid is None:
            return sql.build_case(self.branches, self.default)
        return sql.build_case([*self.branches, (self.is_invalid, if_invalid)], self.default)

    def build_invalid_text(self) -> Node | None:
        """Return the text of an invalid cell and null for a valid one, or None if every cell is valid."""
        if self.is_invalid is None:
            return None
        valid_branches: CaseBranches = [(condition, exp.Null()) for condition, _ in self.branches]
        return sql.build_case([*valid_branches, (self.is_invalid, self.raw_text)], exp.Null())


@dataclass(frozen=True)
class CellConverter:
    """Converts the cells of `column`, whose type in the engine has the DuckDB name `storage_type`."""

    dialect: CellDialect
    column: SourceColumn
    options: ReadOptions
    storage_type: str

    def convert_cell(self, builder: SelectBuilder, cell: Node) -> CellConversion:
        """Return the conversion of `cell`, binding intermediate values in `builder`.

        Unless the column is nullable, a missing or undeclared value is invalid too.
        """
        column = self.column
        conversion = self._convert_nullable_cell(builder, cell)
        if column.nullable:
            return conversion
        value = builder.bind_value(conversion.build_value(exp.Null()))
        if not column.per_unit:
            conditions = [sql.build_is_null(value)]
        else:  # another row of the privacy unit may have the value
            invalid_text = conversion.build_invalid_text()
            conditions = [exp.false() if invalid_text is None else sql.build_is_not_null(invalid_text)]
        if column.values:
            conditions.append(sql.build_not(sql.build_in(value, column.values, column.case_sensitive)))
        raw_text = sql.build_call("COALESCE", self._format_cell(cell), sql.build_string(""))
        return CellConversion([], value, raw_text, sql.combine_terms(exp.Or, conditions))

    def _convert_nullable_cell(self, builder: SelectBuilder, cell: Node) -> CellConversion:
        column = self.column
        if column.case_sensitive:
            return self._convert_case_sensitive(builder, cell)
        if self.has_integer_ids:
            return CellConversion([], unit_ids.convert_integer_id(cell, self._codes.by_number), cell)
        if column.kind == "number" and EXACT_DOUBLE_TYPES.fullmatch(self.storage_type):
            return self._convert_exact_number(sql.build_cast(cell, "DOUBLE"))
        has_codes = column.recode or column.missing or self.options.missing
        if self.storage_type in NATIVE_TYPES.get(column.kind, ()) and not has_codes:
            return CellConversion([], sql.build_try_cast(cell, sql.SQL_TYPES[column.kind]), cell)
        raw_text = builder.bind_value(self._format_cell(cell))
        text = self._normalize_text(sql.build_call("COALESCE", raw_text, sql.build_string("")))
        if column.kind == "number":
            return self._convert_number(builder, raw_text, text)
        text = builder.bind_value(text)
        if column.is_unit_id:
            return self._convert_id(builder, cell, raw_text, text)
        if column.kind == "text":
            return self._convert_text(builder, raw_text, text)
        return self._convert_boolean_or_date(builder, raw_text, text)

    def convert_or_null(self, builder: SelectBuilder, cell: Node) -> Node:
        """Return the value of `cell`, or null if it is invalid."""
        return self._convert_nullable_cell(builder, cell).build_value(exp.Null())

    def convert_or_raise(self, builder: SelectBuilder, cell: Node) -> Node:
        """Return the value of `cell`. An invalid cell makes the query fail. For DuckDB only."""
        return self.convert_cell(builder, cell).build_value(
            sql.build_call("error", sql.build_string("invalid cell"))
        )

    @property
    def has_integer_ids(self) -> bool:
        return unit_ids.has_integer_ids(self.column, self.storage_type)

    @property
    def can_fail(self) -> bool:
        """Whether some cell could make `convert_or_raise` fail."""
        conversion = self.convert_cell(SelectBuilder(sql.build_table("any")), sql.build_column("any"))
        return self.storage_type == "BLOB" or conversion.is_invalid is not None

    @cached_property
    def _codes(self) -> CodeTable:
        return build_code_table(self.column, self.options)

    @cached_property
    def _notation(self) -> NumberNotation:
        is_text = self.storage_type == "VARCHAR"
        return get_number_notation(self.column, self.options) if is_text else NumberNotation()

    @property
    def _decimal_mark(self) -> str:
        return self._notation.decimal_mark

    def _format_cell(self, cell: Node) -> Node:
        """Return the text that a CSV file would contain for `cell`."""
        if self.storage_type == "VARCHAR":
            return cell
        text = self.dialect.cast_to_text(cell, self.storage_type)
        if self.storage_type.startswith(("FLOAT", "DOUBLE", "DECIMAL")) and self.column.kind != "number":
            is_zero = sql.build_binary(exp.EQ, cell, sql.build_integer(0))  # also −0.0
            without_zero_fraction = sql.build_text_call("REGEXP_REPLACE", text, r"\.0+$", "")
            text = sql.build_case([(is_zero, sql.build_string("0"))], without_zero_fraction)
        if self.storage_type in ("FLOAT", "DOUBLE"):
            text = sql.build_case([(sql.build_is_nan(cell), sql.build_string(""))], text)
        return text

    def _normalize_text(self, text: Node) -> Node:
        """Normalize `text`, with the Unicode tables only if it is a value itself or can match a non-ASCII key.

        A privacy unit id keeps its own text. Avoiding the tables matters most for it, because a remote engine
        converts the id in every query.
        """
        keys = [*self._codes.by_text, *(normalize_text(key) for key, _ in self.column.recode)]
        is_text_value = self.column.kind == "text" and not self.column.is_unit_id
        if is_text_value or not all(map(str.isascii, keys)):
            return normalization.build_normalized_text(text, self.dialect)
        return normalization.normalize_for_ascii_match(text, self.dialect)

    def _parse_number(self, builder: SelectBuilder, text: Node) -> Node:
        return normalization.parse_number(self.dialect, builder, text, self._decimal_mark)

    def _match_numeric_codes(self, number: Node) -> CaseBranches:
        by_number = self._codes.by_number
        branches = _build_code_branches(number, by_number)
        has_zero = self.column.kind == "number" or (0 in by_number and not self.column.is_unit_id)
        if has_zero and self.storage_type in ("VARCHAR", "DOUBLE"):
            is_xpt_zero = normalization.build_between(number, *XPT_ZERO_RANGE)
            branches.append((is_xpt_zero, _build_replacement(by_number.get(0, 0.0))))
        return branches

    def _convert_exact_number(self, number: Node) -> CellConversion:
        empty_replacement = self._codes.by_text[""]
        branches = self._match_numeric_codes(number)
        if self.storage_type == "DOUBLE":
            branches.append((sql.build_is_nan(number), _build_replacement(empty_replacement)))
        if empty_replacement is not None:
            branches.append((sql.build_is_null(number), _build_replacement(empty_replacement)))
        return CellConversion(branches, number, number)

    def _convert_number(self, builder: SelectBuilder, raw_text: Node, text: Node) -> CellConversion:
        # Normalization is slow, so it is evaluated only for the few cells that do not parse as written.
        if self._notation.is_plain:
            raw_number = self._parse_number(builder, raw_text)
        else:
            plain_text = normalization.strip_notation(self.dialect, raw_text, self._notation)
            raw_number = self.dialect.parse_double(builder, builder.bind_value(plain_text))
        raw_number = builder.bind_value(raw_number)
        is_parsed = sql.build_not(sql.build_is_nan(raw_number))
        text = builder.bind_value(sql.build_case([(is_parsed, exp.Null())], text))
        normalized_number = self._parse_number(builder, normalization.replace_minus_sign(text))
        number = builder.bind_value(sql.build_case([(is_parsed, raw_number)], normalized_number))
        boolean_codes: dict[str, Scalar | None] = {"true": 1.0, "false": 0.0}
        branches = [
            *self._match_numeric_codes(number),
            (sql.build_not(sql.build_is_nan(number)), number),
            *_build_code_branches(text, boolean_codes | self._codes.by_text),
        ]
        return CellConversion(branches, exp.Null(), raw_text, sql.build_is_null(number))

    def _convert_text(self, builder: SelectBuilder, raw_text: Node, text: Node) -> CellConversion:
        default = sql.build_case(_build_integral_category_branches(text, self.column), text)
        return CellConversion(self._match_text_codes(builder, text), default, raw_text)

    def _convert_case_sensitive(self, builder: SelectBuilder, cell: Node) -> CellConversion:
        """Match the column's own codes and categories in exact case. Shared missing-value codes match in any case."""
        column = self.column
        caseless_column = msgspec.structs.replace(
            column,
            case_sensitive=False,
            values=tuple(value for value in column.values if not _has_letter_case(value)),
            missing=tuple(code for code in column.missing if not _has_letter_case(code)),
            recode=tuple(entry for entry in column.recode if not _has_letter_case(entry[0])),
        )
        caseless_converter = CellConverter(self.dialect, caseless_column, self.options, self.storage_type)
        fallback = caseless_converter._convert_nullable_cell(builder, cell)
        raw_text = sql.build_call("COALESCE", self._format_cell(cell), sql.build_string(""))
        text = builder.bind_value(normalization.build_normalized_text(raw_text, self.dialect, True))
        codes: list[tuple[str, Scalar | None]] = [
            *((code, None) for code in column.missing if isinstance(code, str) and _has_letter_case(code)),
            *(
                (value, value)
                for value in column.values
                if isinstance(value, str) and normalize_text(value) in self._codes.by_text
            ),
            *column.recode,
        ]
        replacements = {normalize_text(key, True): value for key, value in codes}
        branches = _build_code_branches(text, replacements, True)
        if column.kind != "text":
            branches += fallback.branches
            return CellConversion(branches, fallback.default, fallback.raw_text, fallback.is_invalid)
        if self._codes.by_number:
            number = builder.bind_value(self._parse_number(builder, text))
            branches += _build_code_branches(number, self._codes.by_number, True)
        branches.append((sql.build_is_null(fallback.build_value(exp.Null())), exp.Null()))
        default = sql.build_case(_build_integral_category_branches(text, column), text)
        return CellConversion(branches, default, fallback.raw_text)

    def _convert_id(self, builder: SelectBuilder, cell: Node, raw_text: Node, text: Node) -> CellConversion:
        trimmed = builder.bind_value(normalization.trim_whitespace(raw_text, self.dialect))
        branches: CaseBranches = []
        if self.column.recode:
            integer_text = builder.bind_value(
                unit_ids.convert_text_id(self.dialect, text, self._decimal_mark)
            )
            branches += unit_ids.build_recode_branches([text, integer_text], self.column)
        branches += self._match_text_codes(builder, text)
        branches.append((unit_ids.build_is_rounded(self.dialect, cell, self.storage_type, text), exp.Null()))
        default = unit_ids.convert_text_id(self.dialect, trimmed, self._decimal_mark)
        return CellConversion(branches, default, raw_text)

    def _match_text_codes(self, builder: SelectBuilder, text: Node) -> CaseBranches:
        branches = _build_code_branches(text, self._codes.by_text)
        if self._codes.by_number:
            number = builder.bind_value(self._parse_number(builder, text))
            branches += self._match_numeric_codes(number)
        return branches

    def _convert_boolean_or_date(self, builder: SelectBuilder, raw_text: Node, text: Node) -> CellConversion:
        if self.column.kind == "bool":
            number = builder.bind_value(self._parse_number(builder, text))
            branches = _build_code_branches(text, self._codes.by_text)
            branches += _build_code_branches(number, self._codes.by_number)
            value = normalization.parse_boolean(text, number)
        else:
            branches = self._match_text_codes(builder, text)
            is_typed = self.storage_type.startswith(("DATE", "TIMESTAMP"))
            column = msgspec.structs.replace(self.column, formats=()) if is_typed else self.column
            value = normalization.parse_date(
                self.dialect, builder, raw_text, text, column, self._decimal_mark
            )
        value = builder.bind_value(value)
        branches += _build_code_branches(value, dict.fromkeys(self._codes.missing_values))
        return CellConversion(branches, value, raw_text, sql.build_is_null(value))


def build_relation_column(
    column_index: int, storage_type: str, convert: Callable[[SelectBuilder, Node], Node]
) -> RelationColumn:
    """Return the raw column at `column_index`, whose cells each query converts with `convert`."""
    is_groupable = bool(GROUPABLE_TYPES.fullmatch(storage_type))
    return RelationColumn(get_raw_column_name(column_index), convert, is_groupable)


def build_invalid_texts(builder: SelectBuilder, converters: Iterable[CellConverter]) -> dict[int, Node]:
    """Return `CellConversion.build_invalid_text` for each raw column that can be invalid, by column index."""
    invalid_texts = {}
    for column_index, converter in enumerate(converters):
        conversion = converter.convert_cell(builder, sql.build_column(get_raw_column_name(column_index)))
        if (invalid_text := conversion.build_invalid_text()) is not None:
            invalid_texts[column_index] = invalid_text
    return invalid_texts


def is_valid_text(column: SourceColumn, options: ReadOptions, text: str) -> bool:
    """Return whether a cell that contains `text` can be loaded."""
    cell = sql.build_alias(sql.build_string(text), get_raw_column_name(0))
    builder = SelectBuilder(exp.Select(expressions=[cell]))
    invalid_texts = build_invalid_texts(builder, [CellConverter(DUCKDB_DIALECT, column, options, "VARCHAR")])
    query = builder.build_select([invalid_texts.get(0, exp.Null())])
    with open_connection() as connection:
        return connection.execute(format_sql(query)).fetchall() == [(None,)]


def build_code_table(column: SourceColumn, options: ReadOptions) -> CodeTable:
    """Return the codes of `column`. A recoding overrides a declared category, which overrides a missing code."""
    missing_codes = [*DEFAULT_MISSING_CODES, *options.missing, *column.missing]
    if column.kind != "text":
        missing_codes.append(SAS_MISSING_CODE)
    notation = get_number_notation(column, options)
    by_text: dict[str, Scalar | None] = {
        normalize_text(code): None for code in missing_codes if isinstance(code, str)
    }
    by_number: dict[float, Scalar | None] = dict.fromkeys(_parse_numeric_codes(missing_codes, notation))
    if column.kind == "number":
        by_number = {code: None for code in by_number if code not in column.values}
    recode = () if column.is_unit_id else column.recode  # see `unit_ids.build_recode_branches`
    if not column.case_sensitive:
        _check_recode_ignores_case(column.name, recode)
    for key, value in recode:
        by_number |= dict.fromkeys(_parse_numeric_codes([key], notation), value)
    if column.kind == "text":
        # A category that a code would otherwise match maps to itself.
        for category in (normalize_text(str(value)) for value in column.values):
            if category in by_text or (
                by_number and by_number.keys() & _parse_numeric_codes([category], notation)
            ):
                by_text[category] = category
    by_text |= {normalize_text(key): value for key, value in recode}
    missing_values: list[Scalar] = []
    if column.kind in ("date", "bool"):
        missing_values = [code for code in column.missing if get_value_type(code) == column.kind]
    return CodeTable(by_text, by_number, missing_values)


def _check_recode_ignores_case(column_name: str, recode: Iterable[tuple[str, Scalar]]) -> None:
    """Reject keys that differ only in case and have different replacements, because one would match both cells.

    This is checked when loading, so that a study file with such keys can still replay its stored results.
    """
    entries_by_key: dict[str, tuple[str, Scalar]] = {}
    for text, value in recode:
        first_text, first_value = entries_by_key.setdefault(normalize_text(text), (text, value))
        differs_in_case = normalize_text(text, case_sensitive=True) != normalize_text(
            first_text, case_sensitive=True
        )
        if differs_in_case and normalize_value(value) != normalize_value(first_value):
            raise DataError(
                f"The recode keys {first_text!r} and {text!r} of {column_name!r} differ only in case. "
                "If they have different meanings, add case_sensitive = true. Otherwise keep one."
            )


def _parse_numeric_codes(codes: Iterable[Scalar], notation: NumberNotation) -> list[float]:
    """Return the values of those `codes` that are numbers, or text that parses as a number."""
    numbers = []
    for code in codes:
        if isinstance(code, str):
            text = normalize_text(code).replace(notation.decimal_mark, ".")
            if (number := notation.parse_number(code)) is not None:
                numbers.append(number)
            elif NUMBER_PATTERN.fullmatch(text):
                numbers.append(float(text))
        elif isinstance(code, int | float) and not isinstance(code, bool) and not math.isnan(code):
            numbers.append(float(code))
    return numbers


def _has_letter_case(value: Scalar) -> bool:
    return isinstance(value, str) and value.lower() != value.upper()


def _build_code_branches(
    value: Node, replacements: Mapping[Any, Scalar | None], case_sensitive: bool = False
) -> CaseBranches:
    """Return one branch for each distinct replacement, which matches if `value` is among its codes."""
    codes_by_replacement: dict[Scalar | None, list[Scalar]] = {}
    for code, replacement in replacements.items():
        codes_by_replacement.setdefault(replacement, []).append(code)
    return [
        (sql.build_in(value, codes, case_sensitive), _build_replacement(replacement, case_sensitive))
        for replacement, codes in codes_by_replacement.items()
    ]


def _build_replacement(value: Scalar | None, case_sensitive: bool = False) -> Node:
    return exp.Null() if value is None else sql.build_scalar(value, case_sensitive)


def _build_integral_category_branches(text: Node, column: SourceColumn) -> CaseBranches:
    """Return the branch that maps "2", the text of a typed 2.0, to a category declared as "2.0"."""
    categories = {normalize_text(str(value)) for value in column.values}
    integers = {category.removesuffix(".0") for category in categories if re.fullmatch(r"-?\d+\.0", category)}
    undeclared_integers = sorted(integers - categories)
    if not undeclared_integers:
        return []
    return [(sql.build_in(text, undeclared_integers), sql.build_text_call("CONCAT", text, ".0"))]
