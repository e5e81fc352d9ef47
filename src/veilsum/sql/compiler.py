"""Compiles expression trees to SQL, and defines the `Dialect` interface for what differs between engines.

Each operator keeps the meaning that `veilsum.sql.expressions` gives it.

Claim: no cell value makes a compiled expression raise an error or evaluate to NaN.
Assumptions: the engine's doubles follow IEEE 754 and overflow to infinity, and converted columns contain no NaN
and only normalized text.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Protocol

from sqlglot import exp

from veilsum.errors import QueryError
from veilsum.sql import builder as sql
from veilsum.sql import function_compiler as functions
from veilsum.sql.builder import Node, RelationColumn, SelectBuilder
from veilsum.sql.expressions import Expr, Scalar, get_value_type, normalize_fragment
from veilsum.sql.function_compiler import restrict_to_calendar

MAX_INLINE_VALUES = 32  # a longer list of values becomes a lookup table
# An engine plans a join for each lookup table, and DuckDB for each IN list too. Hundreds of joins exhaust memory.
MAX_INLINE_LISTS = 16
MAX_JOINED_OPERANDS = 16
MASK_BITS = 63  # of a non-negative BIGINT
DATE_PERIODS = ("day", "week", "month", "quarter", "year")
ARITHMETIC_NODES: dict[str, type[exp.Binary]] = {"+": exp.Add, "-": exp.Sub, "*": exp.Mul, "/": exp.Div}
CONNECTIVE_NODES: dict[str, type[exp.Binary]] = {"and": exp.And, "or": exp.Or}
COMPARISON_NODES: dict[str, type[exp.Binary]] = {
    "=": exp.EQ,
    "<>": exp.NEQ,
    "<": exp.LT,
    "<=": exp.LTE,
    ">": exp.GT,
    ">=": exp.GTE,
}


class Dialect(Protocol):
    """The capabilities and SQL functions in which engines differ. Every engine computes the same results.

    Attributes:
        name: The engine's name, for messages.
        is_remote: Whether the rows stay in an external engine, from which only sums are fetched.
        preserves_row_order: Whether filters, and windows with an empty OVER clause, keep their input's order.
        groups_raw_cells: Whether to group by raw cells and then convert each distinct cell once.
        key_equality: The operator that joins on group keys. It is null-safe if `groups_raw_cells` is true,
            because a raw null may be recoded to a value.
    """

    name: str
    is_remote: bool
    preserves_row_order: bool
    groups_raw_cells: bool
    key_equality: type[exp.Binary]

    def divide_integers(self, dividend: Node, divisor: Node) -> Node:
        """Return the exact quotient, rounded towards zero. Its type depends on the engine."""
        ...

    def parse_hex_word(self, digits: Node) -> Node:
        """Return the BIGINT value of eight hexadecimal `digits`."""
        ...

    def is_short_integer(self, value: Node, max_digits: int) -> Node:
        """Return whether `value`, an integer or text, is written as 1 to `max_digits` ASCII digits."""
        ...

    def collate_bytewise(self, text: Node) -> Node:
        """Return `text` with a collation that sorts by bytes, whatever the engine's locale."""
        ...


@dataclass
class _MembershipMask:
    """A joined lookup table that serves up to `MASK_BITS` lists. Bit i of a key's mask is set if list i has the key."""

    masks_by_key: dict[Scalar, int]
    row_mask: Node  # the mask of a row's value, or null
    list_count: int = 0

    def add_list(self, keys: Iterable[Scalar]) -> Node:
        """Add the list of normalized `keys`, and return whether it has a row's value."""
        bit = 1 << self.list_count
        self.list_count += 1
        for key in keys:
            self.masks_by_key[key] = self.masks_by_key.get(key, 0) | bit
        zero = sql.build_integer(0)
        mask = sql.build_call("COALESCE", self.row_mask, zero)
        return sql.build_binary(exp.NEQ, sql.build_binary(exp.BitwiseAnd, mask, sql.build_integer(bit)), zero)


class ExpressionCompiler:
    """Compiles expressions over `columns` into `builder`, converting each stored column at most once."""

    def __init__(self, builder: SelectBuilder, columns: Mapping[str, RelationColumn]) -> None:
        self.builder = builder
        self._columns = columns
        self._converted_columns: dict[str, Node] = {}
        self._bound_values: dict[Expr, Node] = {}
        self._inline_list_count = 0
        self._masks_by_operand: dict[Expr, _MembershipMask] = {}

    def compile_value(self, expression: Expr) -> Node:
        """Return the SQL for `expression`. Where arithmetic yields NaN, the value is null."""
        if expression.op == "column":
            return self._convert_column(str(expression.value))
        if expression.op == "literal":
            if expression.value is None:
                return sql.build_null(expression.kind)
            return sql.build_scalar(expression.value, expression.case_sensitive)
        if expression.op in ("declared", "least", "greatest"):
            # Each reference to a column repeats its categories or its clipping, which are computed only once.
            if expression not in self._bound_values:
                self._bound_values[expression] = self.builder.bind_value(self._compile_operator(expression))
            return self._bound_values[expression]
        if expression.op in ARITHMETIC_NODES:
            result = self.builder.bind_value(self._compile_arithmetic(expression))
            return sql.build_case([(sql.build_is_nan(result), exp.Null())], result)
        return self._compile_operator(expression)

    def compile_condition(self, *conditions: Expr | None) -> Node | None:
        """Return the conjunction of the `conditions` that are not None, or None if there are none."""
        terms = [self.compile_value(condition) for condition in conditions if condition is not None]
        return sql.combine_terms(exp.And, terms) if terms else None

    def get_groupable_column(self, name: str) -> RelationColumn:
        """Return the column `name` unconverted if it is safe to group by its raw cells, and otherwise converted.

        An engine keeps an arbitrary one of a group's equal keys. If equal raw cells could convert to different
        values, one row would determine the value of the whole group.
        """
        column = self._get_column(name)
        return column if column.is_groupable else RelationColumn(self._convert_column(name).name)

    def _get_column(self, name: str) -> RelationColumn:
        if name not in self._columns:
            raise QueryError(f"Column {name!r} was not loaded. Declare it under [columns].")
        return self._columns[name]

    def _convert_column(self, name: str) -> Node:
        if name not in self._converted_columns:
            column = self._get_column(name)
            value = column.convert(self.builder, sql.build_column(column.identifier))
            self._converted_columns[name] = self.builder.bind_value(value)
        return self._converted_columns[name]

    def _compile_arithmetic(self, expression: Expr) -> Node:
        """Return a value that may be NaN. NaN propagates like null, so only the outermost result is checked."""
        if expression.op not in ARITHMETIC_NODES:
            return self.compile_value(expression)
        left, right = map(self._compile_arithmetic, expression.args)
        if expression.op == "/":
            right = sql.build_call("NULLIF", self.builder.bind_value(right), sql.build_double(0))
        return sql.build_binary(ARITHMETIC_NODES[expression.op], left, right)

    def _compile_operator(self, expression: Expr) -> Node:
        operator = expression.op
        if operator == "concat":
            return functions.compile_concatenation(list(map(self._compile_fragment, expression.args)))
        operands = [self.compile_value(argument) for argument in expression.args]
        if operator in functions.TEXT_OPERATORS:
            return functions.compile_text_operator(self.builder, expression, operands[0])
        _check_operand_types(expression)
        if operator in functions.NUMBER_OPERATORS:
            return functions.compile_number_operator(self.builder, expression, operands)
        if operator in functions.DATE_OPERATORS:
            return functions.compile_date_operator(self.builder, expression, operands[0])
        if operator in COMPARISON_NODES:
            return sql.build_binary(COMPARISON_NODES[operator], *operands)
        if operator in CONNECTIVE_NODES:
            return sql.combine_terms(CONNECTIVE_NODES[operator], operands)
        if operator in ("least", "greatest"):
            return _build_extremum(operator.upper(), list(map(self.builder.bind_value, operands)))
        if operator in ("in", "declared"):
            value = self.builder.bind_value(operands[0])
            is_member = self._compile_membership(expression, value)
            return is_member if operator == "in" else sql.build_case([(is_member, value)], exp.Null())
        if operator == "truncate" and expression.value in DATE_PERIODS:
            date = restrict_to_calendar(self.builder.bind_value(operands[0]))
            period = sql.build_string(str(expression.value))
            truncated = sql.build_call("DATE_TRUNC", period, sql.build_cast(date, "TIMESTAMP"))
            return sql.build_cast(truncated, "DATE")
        return _build_simple_operator(operator, operands)

    def _compile_fragment(self, expression: Expr) -> Node:
        """Return an operand of a concatenation. A constant keeps its surrounding spaces."""
        if expression.op == "literal" and isinstance(expression.value, str):
            return sql.build_string(normalize_fragment(expression.value, expression.case_sensitive))
        return self.compile_value(expression)

    def _compile_membership(self, expression: Expr, value: Node) -> Node:
        """Return whether `value`, the compiled operand of `expression`, is one of its `options`."""
        operand = expression.args[0]
        options = expression.options
        case_sensitive = operand.case_sensitive
        if not options or (len(options) <= MAX_INLINE_VALUES and self._inline_list_count < MAX_INLINE_LISTS):
            self._inline_list_count += 1
            return sql.build_in(value, options, case_sensitive)
        mask = self._masks_by_operand.get(operand)
        # The length of the SQL limits an IN list, but declared categories can be too many to compare one by one.
        can_inline = expression.op == "in" or len(options) <= MAX_INLINE_VALUES
        if mask is None and can_inline and len(self._masks_by_operand) >= MAX_JOINED_OPERANDS:
            constants = [sql.build_scalar(option, case_sensitive) for option in options]
            equalities = [sql.build_binary(exp.EQ, value, constant) for constant in constants]
            return sql.combine_terms(exp.Or, equalities)
        if mask is None or mask.list_count == MASK_BITS:
            masks_by_key: dict[Scalar, int] = {}
            mask = _MembershipMask(masks_by_key, self.builder.join_lookup(value, masks_by_key))
            self._masks_by_operand[operand] = mask
        is_member = mask.add_list(sql.normalize_scalar(option, case_sensitive) for option in options)
        return sql.build_case([(sql.build_is_null(value), exp.Null())], is_member)


def reject_mixed_types(expressions: Iterable[Expr], values: Iterable[Scalar] = ()) -> None:
    """Raise `QueryError` if `expressions` and `values` combine text with another type.

    An engine would cast the text to the other type, and the rows would determine whether that cast fails.
    """
    value_types = {expression.kind for expression in expressions} | set(map(get_value_type, values))
    if "text" in value_types and len(value_types) > 1:
        other_type = min(value_types - {"text"})
        raise QueryError(f"Text cannot be mixed with a {other_type}. Use values of one type.")


def _check_operand_types(expression: Expr) -> None:
    operands = expression.args
    if expression.op == "case":  # only the results must share a type
        operands = (*operands[1::2], operands[-1])
    reject_mixed_types(operands, expression.options)


def _build_extremum(function: str, operands: list[Node]) -> Node:
    """Return LEAST or GREATEST, but null if any operand is null. The engines' own functions skip nulls."""
    has_null = sql.combine_terms(exp.Or, [sql.build_is_null(operand) for operand in operands])
    return sql.build_case([(has_null, exp.Null())], sql.build_call(function, *operands))


def _build_simple_operator(operator: str, operands: list[Node]) -> Node:
    match operator:
        case "is_null":
            return sql.build_is_null(operands[0])
        case "not":
            return sql.build_not(operands[0])
        case "abs" | "coalesce":
            return sql.build_call(operator.upper(), *operands)
        case "case":
            return sql.build_case(zip(operands[:-1:2], operands[1::2], strict=True), operands[-1])
        case "number":
            return sql.build_cast(sql.build_cast(operands[0], "INT"), "DOUBLE")
    raise QueryError(f"The operator {operator!r} is not allowed.")
