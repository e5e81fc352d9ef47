"""SQL functions of numbers and text, with the bounds, categories and levels of their results.

Each builder takes and returns `Column`s, like those in `expressions`. Where SQL would raise an error, such as
for the logarithm of zero, the result is null.
"""

import itertools
import math
import re
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from veilsum.errors import QueryError
from veilsum.sql import expressions
from veilsum.sql.expressions import (
    MAX_LEVELS,
    Bounds,
    Column,
    Expr,
    Operator,
    Scalar,
    build_arithmetic,
    build_comparison,
    build_conditional,
    build_constant,
    coerce_type,
    compute_bounds,
)

MAX_EXPONENT = 700  # the natural logarithm of the largest result of EXP and POWER
MAX_MULTIPLIED_POWER = 4
MAX_TEXT_LENGTH = 10_000  # an operand of CONCAT or REPLACE is cut to this, so that no row can exhaust memory
MAX_REPLACEMENT_LENGTH = 100
MAX_WILDCARDS = 6  # Spark matches LIKE by backtracking
MAX_CAST_LEVELS = 500
LIKE_ESCAPE = "+"
ROUNDING_OFFSET = math.nextafter(0.5, 0)  # adding 0.5 would round 0.49999999999999994 up to 1

_ROUNDING_FUNCTIONS: dict[Operator, Callable[[float], int]] = {
    "floor": math.floor,
    "round_towards_zero": math.trunc,
    "round": lambda value: math.trunc(value + math.copysign(ROUNDING_OFFSET, value)),
}
_MONOTONIC_FUNCTIONS: dict[Operator, Callable[[float], float]] = {
    "ln": math.log,
    "exp": math.exp,
    "sqrt": math.sqrt,
}


def get_constant[T](column: Column, value_type: type[T], description: str) -> T:
    """Return the value of the constant `column`, or raise a QueryError that asks for `description`."""
    value = column.value.value if column.value.op == "literal" else None
    if type(value) is float and value.is_integer() and value_type is int:
        value = int(value)
    if type(value) is not value_type or (isinstance(value, int) and abs(value) >= 2**31):
        raise QueryError(f"{column.name} must be {description}.")
    return value


def list_integers(bounds: Bounds | None) -> tuple[Scalar, ...]:
    """Return the integers within `bounds`, or nothing if there are too many."""
    if bounds is None or bounds[1] - bounds[0] >= MAX_LEVELS:
        return ()
    return tuple(range(math.ceil(bounds[0]), math.floor(bounds[1]) + 1))


def build_integer_column(value: Expr, bounds: Bounds | None) -> Column:
    """Return the integer-valued expression `value`, which can be grouped by each integer within `bounds`."""
    return Column("", value, bounds, levels=list_integers(bounds))


# Numbers


def build_rounding(op: Operator, column: Column, digits: Column | None = None) -> Column:
    """Return `column` rounded to an integer, or to `digits` decimal places."""
    column = coerce_type(column, "number")
    digit_count = 0 if digits is None else get_constant(digits, int, "a constant number of decimal places")
    if abs(digit_count) > 15:
        raise QueryError(f"A number can be rounded to at most 15 decimal places, not {digit_count}.")
    if digit_count:
        factor = build_constant(10 ** abs(digit_count))
        scaled = build_arithmetic("*" if digit_count > 0 else "/", column, factor)
        return build_arithmetic("/" if digit_count > 0 else "*", build_rounding(op, scaled), factor)
    bounds = compute_bounds(list(map(_ROUNDING_FUNCTIONS[op], column.bounds or ())))
    if bounds and column.value.op == "literal":
        return build_constant(bounds[0])
    return build_integer_column(Expr(op, "number", (column.value,)), bounds)


def build_ceiling(column: Column) -> Column:
    """Return `CEIL(column)`."""
    negated = build_rounding("floor", build_arithmetic("-", build_constant(0), column))
    return build_arithmetic("-", build_constant(0), negated)


def build_modulo(dividend: Column, divisor: Column) -> Column:
    """Return `dividend % divisor`, which has the sign of `dividend`."""
    quotient = build_rounding("round_towards_zero", build_arithmetic("/", dividend, divisor))
    remainder = build_arithmetic("-", dividend, build_arithmetic("*", divisor, quotient))
    if remainder.value.op == "literal" or divisor.bounds is None:
        return replace(remainder, levels=())
    limit = max(map(abs, divisor.bounds))
    low = 0.0 if dividend.bounds and dividend.bounds[0] >= 0 else -limit
    levels = tuple(level for level in list_integers((low, limit)) if level not in (limit, -limit))
    return Column("", remainder.value, (low, limit), levels=levels)


def build_sign(column: Column) -> Column:
    """Return `SIGN(column)`."""
    conditions = [build_comparison(op, column, build_constant(0)).value for op in ("<", "=", ">")]
    return build_conditional([*map(build_constant, (-1, 0, 1)), expressions.NULL], conditions)


def build_monotonic(op: Operator, column: Column) -> Column:
    """Return `LN`, `EXP` or `SQRT` of `column`."""
    column = coerce_type(column, "number")
    limits = column.bounds or ()
    try:
        bounds = compute_bounds(
            [_MONOTONIC_FUNCTIONS[op](max(limit, 0) if op == "sqrt" else limit) for limit in limits]
        )
    except ValueError, OverflowError:
        bounds = None
    return Column("", Expr(op, "number", (column.value,)), bounds and _round_bounds(bounds))


def build_logarithm(first: Column, second: Column | None = None) -> Column:
    """Return `LOG(first)` to base 10, or `LOG(first, second)`, whose base is `first`."""
    base, column = (build_constant(10), first) if second is None else (first, second)
    return build_arithmetic("/", build_monotonic("ln", column), build_monotonic("ln", base))


def build_power(base: Column, exponent: Column) -> Column:
    """Return `POWER(base, exponent)`."""
    base = coerce_type(base, "number")
    exponent = coerce_type(exponent, "number")
    power = exponent.bounds[0] if exponent.bounds and exponent.value.op == "literal" else 0
    if power in range(1, MAX_MULTIPLIED_POWER + 1):  # multiplication gives the same result in every engine
        result = base = expressions.build_absolute(base) if power in (2, 4) else base
        for _ in range(1, int(power)):
            result = build_arithmetic("*", result, base)
        return replace(result, name="")
    bounds = None
    if base.bounds and exponent.bounds and base.bounds[0] >= 0:
        try:
            bounds = compute_bounds(
                [*itertools.starmap(math.pow, itertools.product(base.bounds, exponent.bounds))]
            )
        except ValueError, OverflowError:
            bounds = None
    return Column("", Expr("power", "number", (base.value, exponent.value)), bounds and _round_bounds(bounds))


def build_null_if(column: Column, other: Column) -> Column:
    """Return `NULLIF(column, other)`."""
    return build_conditional([expressions.NULL, column], [build_comparison("=", column, other).value])


def build_is_not_distinct(left: Column, right: Column) -> Column:
    """Return `left IS NOT DISTINCT FROM right`."""
    both_null = Expr("and", "bool", tuple(Expr("is_null", "bool", (side.value,)) for side in (left, right)))
    if expressions.is_null(left) or expressions.is_null(right):
        return expressions.build_predicate("and", *both_null.args)
    return expressions.build_predicate("coalesce", build_comparison("=", left, right).value, both_null)


def _round_bounds(bounds: Bounds) -> Bounds:
    """Round to 12 digits, so that parties with different math libraries derive the same plan."""
    return float(f"{bounds[0]:.12g}"), float(f"{bounds[1]:.12g}")


# Casts


def build_number_cast(column: Column) -> Column:
    """Return `column` as a number. Text that is not a plain decimal number becomes null."""
    if column.value.kind != "text":
        return coerce_type(column, "number")
    texts = [str(value).strip() for value in column.values]
    numbers = [float(text) for text in texts if re.fullmatch(r"-?([0-9]+\.?[0-9]*|\.[0-9]+)", text)]
    if numbers and column.value.op == "literal":
        return build_constant(numbers[0])
    value = Expr("parse_number", "number", (column.value,))
    return Column("", value, compute_bounds(numbers), levels=expressions.merge_levels(numbers))


def build_text_cast(column: Column) -> Column:
    """Return `column` as text. Engines format numbers differently, so its values must be listed."""
    if column.value.kind == "text" or expressions.is_null(column):
        return coerce_type(column, "text")
    values = column.values or column.levels
    if not 0 < len(values) <= MAX_CAST_LEVELS:
        raise QueryError(
            f"{column.name} can become text only if it has at most {MAX_CAST_LEVELS} declared values. "
            "Declare it as text in the study file."
        )
    texts = [build_constant(str(value).lower().removesuffix(".0")) for value in values]
    if column.value.op == "literal":
        return texts[0]
    conditions = [build_comparison("=", column, build_constant(value)).value for value in values]
    return build_conditional([*texts, expressions.NULL], conditions)


def build_date_text(date: Column, pattern: Column) -> Column:
    """Return `date` as text in the format `pattern`, or null if it is in no period of its declared range."""
    text_format = get_constant(pattern, str, "a constant format")
    for spelling, code in (("yyyy", "%Y"), ("mm", "%m"), ("dd", "%d")):
        text_format = re.sub(spelling, code, text_format, flags=re.IGNORECASE)
    if not re.fullmatch(r"(%[Ymd]|[-/. ]){1,8}", text_format):
        raise QueryError(
            f"The date format {text_format!r:.40} may have only %Y, %m, %d and separators, as in '%Y-%m'."
        )
    unit = "day" if "%d" in text_format else "month" if "%m" in text_format else "year"
    period = expressions.build_date_truncation(unit, coerce_type(date, "date"))
    if not 0 < len(period.values) <= MAX_CAST_LEVELS:
        raise QueryError(
            f"{date.name} can become text only if its min and max span at most {MAX_CAST_LEVELS} {unit}s. "
            "Use DATE_TRUNC or EXTRACT."
        )
    conditions = [build_comparison("=", period, build_constant(start)).value for start in period.values]
    texts = [build_constant(format(start, text_format)) for start in period.values]
    return build_conditional([*texts, expressions.NULL], conditions)


# Text


def build_like(column: Column, pattern: Column, escape: str = "") -> Column:
    """Return `column LIKE pattern`. In the stored pattern, `LIKE_ESCAPE` precedes each literal % and _."""
    text = get_constant(pattern, str, "a constant pattern")
    tokens = re.findall(f"{re.escape(escape)}.|." if escape else ".", text, re.DOTALL)
    return _build_match(
        column, [token if token in ("%", "_") else _escape_like(token[-1]) for token in tokens]
    )


def build_search(column: Column, fragment: Column, *, prefix: str, suffix: str) -> Column:
    """Return whether `column` matches the constant `fragment` between the wildcards `prefix` and `suffix`."""
    return _build_match(column, [prefix, _escape_like(get_constant(fragment, str, "constant text")), suffix])


def build_substring(column: Column, start: Column, length: Column | None = None) -> Column:
    """Return `SUBSTRING(column, start, length)`."""
    first = get_constant(start, int, "a constant position from 1")
    count = 2**30 if length is None else get_constant(length, int, "a constant length")
    if not 1 <= first <= 2**29 or not 0 <= count <= 2**30:
        raise QueryError(
            "SUBSTRING takes a position from 1 and a length from 0. For the end of a text, use RIGHT."
        )
    return _build_text_function("substring", column, (first, count), lambda text: text[first - 1 :][:count])


def build_right(column: Column, length: Column) -> Column:
    """Return `RIGHT(column, length)`."""
    count = get_constant(length, int, "a constant length")
    if count < 1:
        raise QueryError(f"RIGHT takes a length from 1, not {count}.")
    return _build_text_function("right", column, (count,), lambda text: text[-count:])


def build_split_part(column: Column, delimiter: Column, position: Column) -> Column:
    """Return `SPLIT_PART(column, delimiter, position)`."""
    separator = _get_fragment(delimiter, column)
    number = get_constant(position, int, "a constant position from 1")
    if number < 1 or not separator:
        raise QueryError("SPLIT_PART takes a delimiter that is not empty, and a position from 1.")
    pattern = _compile_fragment(separator, column)
    return _build_text_function(
        "split_part",
        column,
        (separator, number),
        lambda text: "".join(pattern.split(text)[number - 1 : number]),
    )


def build_replace(column: Column, old: Column, new: Column) -> Column:
    """Return `REPLACE(column, old, new)`."""
    old_text, new_text = _get_fragment(old, column), _get_fragment(new, column)
    if not old_text or len(new_text) > MAX_REPLACEMENT_LENGTH:
        raise QueryError(
            f"REPLACE takes text that is not empty, and a replacement of at most {MAX_REPLACEMENT_LENGTH} characters."
        )
    pattern = _compile_fragment(old_text, column)
    return _build_text_function(
        "replace",
        column,
        (old_text, new_text),
        lambda text: pattern.sub(lambda _: str(new.value.value), text),
    )


def build_concatenation(columns: Sequence[Column], *, skips_nulls: bool) -> Column:
    """Return `columns` joined, as by CONCAT if `skips_nulls` and otherwise as by ||."""
    texts = expressions.unify_types(list(map(build_text_cast, columns)))
    if skips_nulls:
        texts = [
            text
            if text.value.op == "literal" and text.values
            else build_conditional([text, build_constant("")])
            for text in texts
        ]
    value = Expr(
        "concat", "text", tuple(text.value for text in texts), case_sensitive=texts[0].value.case_sensitive
    )
    if math.prod(len(text.values) for text in texts) > MAX_LEVELS:
        return Column("", value)
    combinations = itertools.product(*(text.values for text in texts))
    return _build_categorical_text(value, ["".join(map(str, parts)) for parts in combinations])


def build_letter_case(column: Column, convert: Callable[[str], str]) -> Column:
    """Return `UPPER(column)` or `LOWER(column)`. Text is compared without case, so only its labels change."""
    column = coerce_type(column, "text")
    if column.value.case_sensitive:
        raise QueryError(f"{column.name} is case_sensitive, so its letter case cannot be changed. Use CASE.")
    return Column("", column.value, values=tuple(convert(str(value)) for value in column.values))


def build_length(column: Column) -> Column:
    """Return `LENGTH(column)`, in characters."""
    column = coerce_type(column, "text")
    lengths = [len(expressions.normalize_text(str(value))) for value in column.values]
    return build_integer_column(Expr("length", "number", (column.value,)), compute_bounds(lengths))


def build_position(column: Column, fragment: Column) -> Column:
    """Return the position of the constant `fragment` in `column` from 1, or 0 if it is absent."""
    column = coerce_type(column, "text")
    value = Expr("position", "number", (column.value,), options=(_get_fragment(fragment, column),))
    max_length = build_length(column).bounds
    return build_integer_column(value, max_length and (0.0, max_length[1]))


def _escape_like(text: str) -> str:
    return re.sub(f"[%_{LIKE_ESCAPE}]", rf"{LIKE_ESCAPE}\g<0>", text)


def _build_match(column: Column, tokens: Sequence[str]) -> Column:
    if tokens.count("%") > MAX_WILDCARDS:
        raise QueryError(
            f"A LIKE pattern may have at most {MAX_WILDCARDS} % signs. Combine several with AND."
        )
    column = coerce_type(column, "text")
    # Normalization would turn a full-width wildcard or escape into a real one.
    text = re.sub("[％＿＋]", rf"{LIKE_ESCAPE}\g<0>", "".join(tokens))
    pattern = expressions.normalize_fragment(text, column.value.case_sensitive)
    return expressions.build_predicate("like", column.value, options=(pattern,))


def _get_fragment(fragment: Column, column: Column) -> str:
    """Return the constant `fragment` as it would appear within the normalized text of `column`."""
    return expressions.normalize_fragment(
        get_constant(fragment, str, "constant text"), column.value.case_sensitive
    )


def _compile_fragment(fragment: str, column: Column) -> re.Pattern[str]:
    return re.compile(re.escape(fragment), re.NOFLAG if column.value.case_sensitive else re.IGNORECASE)


def _build_text_function(
    op: Operator, column: Column, options: tuple[Scalar, ...], function: Callable[[str], str]
) -> Column:
    """Return the operator `op` of `column`. `function` is the same operation, for the labels of its categories."""
    column = coerce_type(column, "text")
    value = Expr(op, "text", (column.value,), options=options, case_sensitive=column.value.case_sensitive)
    return _build_categorical_text(value, [function(str(label).strip()) for label in column.values])


def _build_categorical_text(value: Expr, labels: Sequence[str]) -> Column:
    categories = expressions.merge_categories(filter(None, map(str.strip, labels)), value.case_sensitive)
    return Column(
        "", expressions.build_declared(value, categories) if categories else value, values=categories
    )
