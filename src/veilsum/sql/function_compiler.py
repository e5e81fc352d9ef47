"""Compiles the operators behind SQL's functions of numbers, text and dates, in a form that every engine accepts.

Claim: no operand makes a compiled operator raise an error or evaluate to NaN. A function that is partial receives
null outside its domain. The test is inside the call, because PostgreSQL evaluates a constant call even in a branch
that is not taken.
"""

import datetime
import math

from sqlglot import exp

from veilsum.sql import builder as sql
from veilsum.sql.builder import Node, SelectBuilder
from veilsum.sql.dates import EPOCH
from veilsum.sql.expressions import WHITESPACE_CHARACTERS, Expr
from veilsum.sql.functions import LIKE_ESCAPE, MAX_EXPONENT, MAX_TEXT_LENGTH, ROUNDING_OFFSET

MAX_FRACTIONAL = 2.0**52  # every larger double is an integer
MAX_NUMBER_LENGTH = 40  # characters of text that is cast to a number
DIGITS = "0123456789"

_DOMAINS = {"ln": (5e-324, math.inf), "sqrt": (0.0, math.inf), "exp": (-MAX_EXPONENT, MAX_EXPONENT)}
_TEXT_FUNCTIONS = {"substring": "SUBSTR", "right": "RIGHT", "split_part": "SPLIT_PART", "replace": "REPLACE"}
_DAY_NUMBERS = ((datetime.date.min - EPOCH).days, (datetime.date.max - EPOCH).days)

NUMBER_OPERATORS = frozenset(("floor", "round", "round_towards_zero", "power", *_DOMAINS))
TEXT_OPERATORS = frozenset(("like", "length", "position", "parse_number", *_TEXT_FUNCTIONS))
DATE_OPERATORS = frozenset(("extract", "day_number", "from_day_number", "month_start"))


def compile_number_operator(builder: SelectBuilder, expression: Expr, operands: list[Node]) -> Node:
    """Return the SQL for `expression`, whose operator is in `NUMBER_OPERATORS`."""
    value, *others = map(builder.bind_value, operands)
    if expression.op == "power":
        return _build_power(builder, value, others[0])
    if expression.op in _DOMAINS:
        result = sql.build_call(expression.op.upper(), _restrict_range(value, *_DOMAINS[expression.op]))
        return sql.build_cast(result, "DOUBLE")
    magnitude = sql.build_call("ABS", value)
    if expression.op == "floor":
        rounded = _build_floor(value)
    else:
        offset = sql.build_double(ROUNDING_OFFSET if expression.op == "round" else 0)
        whole = builder.bind_value(_build_floor(sql.build_binary(exp.Add, magnitude, offset)))
        is_negative = sql.build_binary(exp.LT, value, sql.build_double(0))
        rounded = sql.build_case(
            [(is_negative, sql.build_binary(exp.Sub, sql.build_double(0), whole))], whole
        )
    return sql.build_case(
        [(sql.build_binary(exp.LT, magnitude, sql.build_double(MAX_FRACTIONAL)), rounded)], value
    )


def compile_text_operator(builder: SelectBuilder, expression: Expr, text: Node) -> Node:
    """Return the SQL for `expression`, whose operator is in `TEXT_OPERATORS`."""
    constants = [
        sql.build_integer(option) if isinstance(option, int) else sql.build_string(str(option))
        for option in expression.options
    ]
    match expression.op:
        case "like":
            test: Node = exp.Like(this=text, expression=constants[0])
            # Without an ESCAPE clause, only some engines treat a backslash as one.
            if {LIKE_ESCAPE, "\\"} & set(str(expression.options[0])):
                test = exp.Escape(this=test, expression=sql.build_string(LIKE_ESCAPE))
            return exp.Paren(this=test)
        case "length":
            return sql.build_cast(sql.build_call("LENGTH", text), "DOUBLE")
        case "position":
            return sql.build_cast(sql.build_call("POSITION", exp.In(this=constants[0], field=text)), "DOUBLE")
        case "parse_number":
            return _build_number_parser(builder.bind_value(text))
        case "replace":
            text = _truncate_text(text)
    return _trim_whitespace(sql.build_call(_TEXT_FUNCTIONS[expression.op], text, *constants))


def compile_concatenation(operands: list[Node]) -> Node:
    """Return `operands` joined. It is null if any is."""
    return _trim_whitespace(sql.combine_terms(exp.DPipe, list(map(_truncate_text, operands))))


def compile_date_operator(builder: SelectBuilder, expression: Expr, operand: Node) -> Node:
    """Return the SQL for `expression`, whose operator is in `DATE_OPERATORS`."""
    value = builder.bind_value(operand)
    match expression.op:
        case "extract":
            field = sql.build_string(str(expression.value))
            return sql.build_cast(sql.build_call("DATE_PART", field, restrict_to_calendar(value)), "DOUBLE")
        case "day_number":
            difference = sql.build_binary(exp.Sub, restrict_to_calendar(value), sql.build_scalar(EPOCH))
            return sql.build_cast(sql.build_cast(difference, "INT"), "DOUBLE")  # an interval in Spark
        case "from_day_number":
            days = sql.build_cast(_restrict_range(value, *_DAY_NUMBERS), "INT")
            return sql.build_binary(exp.Add, sql.build_scalar(EPOCH), days)
    month_number = builder.bind_value(sql.build_cast(_restrict_range(value, 12, 12 * 10_000 - 1), "INT"))
    month_index = sql.build_binary(exp.Mod, month_number, sql.build_integer(12))
    year = sql.build_binary(exp.Div, sql.build_cast(month_number, "DOUBLE"), sql.build_double(12))
    month = sql.build_binary(exp.Add, month_index, sql.build_integer(1))
    return sql.build_call("MAKE_DATE", sql.build_cast(_build_floor(year), "INT"), month, sql.build_integer(1))


def restrict_to_calendar(date: Node) -> Node:
    """Return `date`, or null outside the years 1 to 9999.

    A typed column can contain such dates, and date functions can raise an error on them.
    """
    min_date = sql.build_scalar(datetime.date.min)
    max_date = sql.build_scalar(datetime.date.max)
    return sql.build_case([(exp.Between(this=date, low=min_date, high=max_date), date)], exp.Null())


def _restrict_range(value: Node, low: float, high: float) -> Node:
    is_within = exp.Between(this=value, low=sql.build_double(low), high=sql.build_double(high))
    return sql.build_case([(is_within, value)], sql.build_null("number"))


def _build_floor(value: Node) -> Node:
    """Return FLOOR, or null for a large `value`. Spark's FLOOR returns a BIGINT, which could overflow."""
    limit = 2 * MAX_FRACTIONAL
    return sql.build_cast(sql.build_call("FLOOR", _restrict_range(value, -limit, limit)), "DOUBLE")


def _build_power(builder: SelectBuilder, base: Node, exponent: Node) -> Node:
    zero = sql.build_double(0)
    logarithm = sql.build_call("LN", _restrict_range(sql.build_call("ABS", base), *_DOMAINS["ln"]))
    magnitude = sql.build_call(
        "ABS", sql.build_binary(exp.Mul, exponent, sql.build_cast(logarithm, "DOUBLE"))
    )
    # Every engine orders NaN above all numbers, so it fails this test.
    is_moderate = sql.build_binary(exp.LTE, magnitude, sql.build_double(MAX_EXPONENT))
    is_integer = sql.build_binary(exp.EQ, exponent, _build_floor(exponent))
    is_real = sql.build_binary(exp.Or, sql.build_binary(exp.GT, base, zero), is_integer)
    is_zero_power = sql.build_binary(
        exp.And, sql.build_binary(exp.EQ, base, zero), sql.build_binary(exp.GTE, exponent, zero)
    )
    is_defined = sql.build_binary(exp.Or, sql.build_binary(exp.And, is_moderate, is_real), is_zero_power)
    valid_base = builder.bind_value(sql.build_case([(is_defined, base)], sql.build_null("number")))
    return sql.build_cast(sql.build_call("POWER", valid_base, exponent), "DOUBLE")


def _build_number_parser(text: Node) -> Node:
    """Return `text` as a double if it is a plain decimal number. Only the functions of every engine are used."""
    symbols = sql.build_text_call("TRANSLATE", text, DIGITS, "")
    later_characters = sql.build_call("SUBSTR", text, sql.build_integer(2))
    conditions = [
        sql.build_in(symbols, ["", ".", "-", "-."]),
        sql.build_binary(exp.NEQ, symbols, text),
        sql.build_not(exp.Like(this=later_characters, expression=sql.build_string("%-%"))),
        sql.build_binary(exp.LTE, sql.build_call("LENGTH", text), sql.build_integer(MAX_NUMBER_LENGTH)),
    ]
    return sql.build_cast(
        sql.build_case([(sql.combine_terms(exp.And, conditions), text)], exp.Null()), "DOUBLE"
    )


def _trim_whitespace(text: Node) -> Node:
    """Return `text` stripped as by `str.strip`. The characters that TRIM removes by default depend on the engine."""
    return exp.Trim(this=text, expression=sql.build_string(WHITESPACE_CHARACTERS), position="BOTH")


def _truncate_text(text: Node) -> Node:
    return sql.build_call("SUBSTR", text, sql.build_integer(1), sql.build_integer(MAX_TEXT_LENGTH))
