"""Row-wise expressions as a typed tree, and the propagation of bounds and categories through them.

`Operator` is the allow-list. Every operator is total: no cell can make it raise. Numbers are doubles. Null
propagates as in SQL, and a result that is not a number (x / 0, ∞ − ∞) is null, so no expression ever evaluates to NaN.

Each `build_*` function type-checks its operands and returns a `Column`: the new expression with the bounds or
categories that follow from theirs.
"""

import datetime
import functools
import itertools
import math
import operator
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Annotated, ClassVar, Literal

import msgspec
from msgspec.structs import replace

from veilsum.errors import QueryError, suggest_name

HALF_WIDTH_CHARACTERS = "".join(map(chr, range(0x21, 0x7F)))
FULL_WIDTH_CHARACTERS = "".join(map(chr, range(0xFF01, 0xFF5F)))
WHITESPACE_CHARACTERS = "".join(filter(str.isspace, map(chr, range(0x3001))))  # what str.strip removes
# Longer text with a non-baseline character is not normalised, because SQL takes quadratic time to do so.
MAX_NORMALIZED_LENGTH = 1000
MAX_UNDECLARED_OPTIONS = 10
MAX_PERIODS = 100_000
MAX_LEVELS = 10_000  # the most groups that are inferred for a function's result
TYPE_DESCRIPTIONS = {"number": "a number", "text": "text", "bool": "true or false", "date": "a date"}

_TO_HALF_WIDTH = str.maketrans(FULL_WIDTH_CHARACTERS, HALF_WIDTH_CHARACTERS)
_LITERAL_HINTS = {"date": " Write a date in quotes: '2024-12-31'.", "text": " Text goes in 'single quotes'."}
DAYS_PER_PERIOD = {"day": 1, "week": 7}
MONTHS_PER_PERIOD = {"month": 1, "quarter": 3, "year": 12}
_ARITHMETIC_FUNCTIONS: dict[str, Callable[[float, float], float]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
}

ValueType = Literal["number", "text", "bool", "date"]
Scalar = bool | int | float | str | datetime.date
Bounds = tuple[float, float]

Operator = Literal[
    "column",  # the source column named `value`, as loaded
    "literal",  # `value`, or null
    "declared",  # args[0] where it is one of `options`, else null
    "in",  # whether args[0] is one of `options`; null if it is null
    "is_null",
    "not",
    "and",  # of two or more
    "or",  # of two or more
    "=",
    "<>",
    "<",  # the four orderings compare numbers, dates, or text by its bytes
    "<=",
    ">",
    ">=",
    "+",
    "-",
    "*",
    "/",
    "abs",
    "least",  # of two or more; null if any is
    "greatest",  # of two or more; null if any is
    "coalesce",  # of two or more
    "case",  # condition, result, condition, result, …, default
    "number",  # a Boolean as 0 or 1
    "truncate",  # the first day of the date's `value`: "day", "week" (from Monday), "month", "quarter" or "year"
    "floor",
    "round",  # halves away from zero
    "round_towards_zero",
    "ln",
    "exp",
    "sqrt",
    "power",
    "like",  # whether args[0] matches the pattern options[0]
    "substring",  # `options` has the other arguments of this and the next four functions
    "right",
    "split_part",
    "replace",
    "position",
    "length",
    "concat",  # of two or more; null if any is
    "parse_number",  # text as a number, or null
    "extract",  # the date's field `value`
    "day_number",  # the days since 1970-01-01
    "from_day_number",
    "month_start",  # the first day of the month with the number 12 × year + month − 1
]


class Expr(msgspec.Struct, frozen=True, omit_defaults=True):
    """A node of an expression tree.

    Attributes:
        op: The operator.
        kind: The type of the result.
        args: The operands.
        value: The operator's constant, if it has one. Text keeps its declared spelling; engines normalise it.
        options: The constants of "declared", "in" and the functions of text.
        case_sensitive: Whether a text result keeps its letter case. Operands that are compared must agree in it.
    """

    tag: ClassVar[str] = "expression"

    op: Operator
    kind: ValueType
    args: tuple[Expr, ...] = ()
    value: Scalar | None = None
    options: tuple[Scalar, ...] = ()
    case_sensitive: bool = False

    def walk(self) -> Iterator[Expr]:
        """Yield this node and its descendants, in pre-order."""
        yield self
        for arg in self.args:
            yield from arg.walk()

    def get_column_names(self) -> set[str]:
        """Return the names of the source columns that this expression reads."""
        return {str(node.value) for node in self.walk() if node.op == "column"}

    def substitute(self, replacements: Mapping[Expr, Expr]) -> Expr:
        """Return this expression with each outermost subexpression that is in `replacements` replaced."""
        if self in replacements:
            return replacements[self]
        return (
            replace(self, args=tuple(arg.substitute(replacements) for arg in self.args))
            if self.args
            else self
        )


type _TailMagnitude = Annotated[float, msgspec.Meta(ge=0, le=1e40)]


class ClippedTail(msgspec.Struct, frozen=True):
    """The values that may lie beyond one end of a found range: their number, and their mean distance from it."""

    row_count: _TailMagnitude
    mean_excess: _TailMagnitude


type ClippedTails = tuple[ClippedTail, ClippedTail]  # Below and above the range.


class Column(msgspec.Struct, frozen=True):
    """An expression with its public domain: a declared or derived column, or an intermediate result.

    Attributes:
        name: Its name, or its SQL text for error messages.
        value: The unclipped expression over source columns. An undeclared category evaluates to null.
        bounds: The clamping bounds of a number.
        dates: The first and last day of a date.
        values: Its categories.
        bins: The bin edges that group a number.
        max_total: The bound on one privacy unit's total.
        nullable: False if the declaration excludes null, so that it has no null group.
        label: Its heading in reports, if it differs from `name`.
        clipped_tails: What `bounds` may clip, if they are a found range.
        levels: The groups of a number that has no categories, such as the possible results of FLOOR.
    """

    name: str
    value: Expr
    bounds: Bounds | None = None
    dates: tuple[datetime.date, datetime.date] | None = None
    values: tuple[Scalar, ...] = ()
    bins: tuple[float, ...] = ()
    max_total: float | None = None
    nullable: bool = True
    label: str | None = None
    clipped_tails: ClippedTails | None = None
    levels: tuple[Scalar, ...] = ()

    @property
    def labels(self) -> tuple[Scalar, ...]:
        """The labels of its groups, except the null group: its categories, or bins such as "[20, 40)"."""
        bin_labels = [
            f"[{format_number(low)}, {format_number(high)})" for low, high in itertools.pairwise(self.bins)
        ]
        if not bin_labels:
            return self.values
        bin_labels[-1] = bin_labels[-1].removesuffix(")") + "]"
        return tuple(bin_labels)


NULL = Column("NULL", Expr("literal", "number"))


# Values and names


def get_value_type(value: Scalar) -> ValueType:
    """Return the expression type of the Python `value`."""
    if isinstance(value, bool):
        return "bool"
    if isinstance(value, str):
        return "text"
    return "date" if isinstance(value, datetime.date) else "number"


def normalize_name(text: str) -> str:
    """Return the key by which a column name is matched, ignoring case and surrounding whitespace."""
    return text.strip().lower()


def normalize_text(text: str, case_sensitive: bool = False) -> str:
    """Return the key by which a header or category is matched.

    It ignores surrounding whitespace, character width, Unicode composition and the difference between a space and a
    no-break space. Unless `case_sensitive` is true it also ignores case, and final sigma becomes σ, because Python
    lowercases Σ according to its position in a word.
    """
    key = text.translate(_TO_HALF_WIDTH).strip()
    if not case_sensitive:
        key = key.lower().replace("ς", "σ")
    # The tables with which a remote engine composes non-baseline characters cover only lowercase text.
    if (len(key) <= MAX_NORMALIZED_LENGTH and not case_sensitive) or all(map(is_baseline_character, key)):
        key = unicodedata.normalize("NFC", key)
    return key.replace("\xa0", " ")


def normalize_fragment(text: str, case_sensitive: bool = False) -> str:
    """Return `text` as it would appear within normalized text, so with its surrounding spaces."""
    return normalize_text(f"|{text}|", case_sensitive)[1:-1]


def normalize_value(value: Scalar, case_sensitive: bool = False) -> Scalar:
    """Return the key by which a category of any type is matched."""
    return normalize_text(value, case_sensitive) if isinstance(value, str) else value


def is_baseline_character(character: str) -> bool:
    """Return whether every engine normalises `character` alike.

    That holds if Unicode 3.2 assigns it, in the Basic Multilingual Plane. NUL is excluded because DuckDB's
    normalisation truncates text there.
    """
    return "\0" < character <= "\uffff" and unicodedata.ucd_3_2_0.category(character) not in ("Cn", "Cs")


def format_number(value: float) -> str:
    """Return the shortest exact text of `value`, without a trailing ".0"."""
    return repr(value).removesuffix(".0")


def parse_date(text: str) -> datetime.date:
    """Parse an ISO 8601 date, or raise QueryError."""
    try:
        return datetime.date.fromisoformat(text.strip())
    except ValueError:
        raise QueryError(f"{text[:40]!r} is not a date. Write it as '2024-12-31'.") from None


def find_column(columns: Mapping[str, Column], name: str, hint: str = "") -> Column:
    """Return the column `name`, matched as by `normalize_name`, or raise a QueryError that ends with `hint`."""
    if name in columns:
        return columns[name]
    key = normalize_name(name)
    for declared_name, column in columns.items():
        if normalize_name(declared_name) == key:
            return column
    raise QueryError(f"The study declares no column {name!r:.60}. {suggest_name(name, columns)}{hint}")


def compute_bounds(values: Sequence[Scalar]) -> Bounds | None:
    """Return the bounds of the numbers among `values`, or None if there are none or any is not finite."""
    return _compute_hull(list_numbers(values))


def list_numbers(values: Sequence[Scalar]) -> list[float]:
    """Return the numbers among `values`."""
    return [float(value) for value in values if isinstance(value, int | float)]


def merge_levels(numbers: Iterable[float]) -> tuple[Scalar, ...]:
    """Return the distinct finite `numbers` in order, with integers as `int`."""
    finite = sorted(set(filter(math.isfinite, numbers)))
    return tuple(int(number) if number.is_integer() and abs(number) < 2**53 else number for number in finite)


# Constants and type coercion


def build_literal(value: Scalar) -> Expr:
    """Return the expression for the constant `value`."""
    return Expr("literal", get_value_type(value), value=value)


def build_constant(value: Scalar) -> Column:
    """Return the constant `value` as a column whose domain is that value."""
    bounds = (float(value), float(value)) if isinstance(value, int | float) else None
    return Column(repr(value), build_literal(value), bounds, values=(value,))


def is_null(column: Column) -> bool:
    """Return whether `column` is the constant NULL."""
    return column.value.op == "literal" and column.value.value is None


def coerce_type(column: Column, target_type: ValueType) -> Column:
    """Convert `column` to `target_type` if the conversion is unambiguous, or raise QueryError."""
    source_type = column.value.kind
    if source_type == target_type:
        return column
    if is_null(column):
        return Column(column.name, Expr("literal", target_type))
    if source_type == "bool" and target_type == "number":
        return Column(column.name, Expr("number", "number", (column.value,)), (0.0, 1.0), values=(0, 1))
    constant = column.value.value if column.value.op == "literal" else None
    if target_type == "bool" and constant in (0, 1):
        return build_constant(bool(constant))
    if target_type == "date" and isinstance(constant, str):
        return build_constant(parse_date(constant))
    raise QueryError(
        f"{column.name} is {TYPE_DESCRIPTIONS[source_type]}, but {TYPE_DESCRIPTIONS[target_type]} is needed there."
        f"{_LITERAL_HINTS.get(target_type, '')}"
    )


def unify_types(columns: Sequence[Column]) -> list[Column]:
    """Convert `columns` to a common type. Constants determine the type only if all are constants."""
    deciding_columns = [column for column in columns if column.value.op != "literal"]
    if not deciding_columns:
        deciding_columns = [column for column in columns if not is_null(column)]
    types = [column.value.kind for column in deciding_columns]
    common_type: ValueType = "number" if not types or set(types) == {"number", "bool"} else types[0]
    columns = [coerce_type(column, common_type) for column in columns]
    if any(column.value.case_sensitive for column in columns):
        return [preserve_case(column) for column in columns]
    return columns


def preserve_case(column: Column) -> Column:
    """Return the text `column` as case-sensitive, or raise QueryError if it reads a case-insensitive column."""
    value = _build_case_sensitive(column.value)
    if value is column.value or value.op not in ("case", "coalesce"):
        return replace(column, value=value)
    # Constants that differ only in case were merged into one category.
    return replace(column, value=value, values=column.values and merge_categories(_list_results(value), True))


def build_declared(value: Expr, categories: tuple[Scalar, ...]) -> Expr:
    """Return the expression that is `value` where that is one of `categories`, and null elsewhere."""
    return Expr("declared", value.kind, (value,), options=categories, case_sensitive=value.case_sensitive)


# Predicates


def build_predicate(op: Operator, *args: Expr, options: tuple[Scalar, ...] = ()) -> Column:
    """Return the Boolean column `op(*args)`. The caller has type-checked `args`."""
    return Column("", Expr(op, "bool", args, options=options), (0.0, 1.0), values=(False, True))


def build_comparison(op: Operator, left: Column, right: Column) -> Column:
    """Return `left op right`, for an equality or ordering operator."""
    if is_null(left) or is_null(right):
        raise QueryError("A comparison with NULL is never true. Write IS NULL or IS NOT NULL.")
    left, right = unify_types([left, right])
    if op in ("=", "<>"):
        _check_value_is_declared(left, right)
        _check_value_is_declared(right, left)
    elif left.value.kind == "bool":
        left = coerce_type(left, "number")
        right = coerce_type(right, "number")
    return build_predicate(op, left.value, right.value)


def build_membership_test(
    column: Column, options: Sequence[Column], warnings: list[str] | None = None
) -> Column:
    """Return `column IN (options)`.

    An undeclared category is an error, unless `warnings` is given to report it and another option is declared.
    """
    if any(option.value.op != "literal" for option in options):
        equalities = [build_comparison("=", column, option).value for option in options]
        return build_predicate("or", *equalities, build_literal(False))
    values = []
    errors = []
    for option in options:
        if not is_null(option):
            option = coerce_type(option, column.value.kind)
        if option.value.value is None:
            raise QueryError("NULL in the list of IN matches no row. Write IS NULL.")
        try:
            _check_value_is_declared(column, option)
        except QueryError as error:
            errors.append(error)
            if warnings is None or len(errors) in (len(options), MAX_UNDECLARED_OPTIONS):
                raise errors[0] from None
            warnings.append(f"{option.name} is not a declared value of {column.name}, so it matches no row.")
        else:
            values.append(option.value.value)
    return build_predicate("in", column.value, options=tuple(values))


# Functions, with interval arithmetic on their bounds


def build_arithmetic(op: Operator, left: Column, right: Column) -> Column:
    """Return `left op right`, for + - * or /. Operations on two constants are evaluated."""
    left = coerce_type(left, "number")
    right = coerce_type(right, "number")
    bounds = None
    if left.bounds and right.bounds:
        may_divide_by_zero = op == "/" and right.bounds[0] <= 0 <= right.bounds[1]
        if not may_divide_by_zero:
            corners = itertools.product(left.bounds, right.bounds)
            bounds = _compute_hull(list(itertools.starmap(_ARITHMETIC_FUNCTIONS[op], corners)))
    if bounds and left.value.op == right.value.op == "literal":
        return build_constant(bounds[0])
    levels: tuple[Scalar, ...] = ()
    operand_levels = [operand.values or operand.levels for operand in (left, right)]
    if bounds and math.prod(map(len, operand_levels)) <= MAX_LEVELS:
        pairs = itertools.product(*map(list_numbers, operand_levels))
        levels = merge_levels(itertools.starmap(_ARITHMETIC_FUNCTIONS[op], pairs))
    return Column("", Expr(op, "number", (left.value, right.value)), bounds, levels=levels)


def build_absolute(column: Column) -> Column:
    """Return `ABS(column)`."""
    column = coerce_type(column, "number")
    bounds = None
    if column.bounds:
        low, high = column.bounds
        bounds = (max(0.0, low, -high), max(abs(low), abs(high)))
    return Column("", Expr("abs", "number", (column.value,)), bounds)


def build_extremum(op: Operator, columns: Sequence[Column]) -> Column:
    """Return `LEAST(columns)` or `GREATEST(columns)`."""
    operands = [coerce_type(column, "number") for column in columns]
    extremum = min if op == "least" else max
    operand_bounds = [operand.bounds or _get_one_sided_bounds(operand.value) for operand in operands]
    low = extremum(low for low, _ in operand_bounds)
    high = extremum(high for _, high in operand_bounds)
    return Column(
        "", Expr(op, "number", tuple(operand.value for operand in operands)), _compute_hull([low, high])
    )


def build_clipped(column: Column) -> Column:
    """Return `column` clipped to its bounds, if it is a bounded number without categories."""
    if column.bounds is None or column.value.kind != "number" or column.values:
        return column
    low, high = map(build_constant, column.bounds)
    return build_extremum("least", [build_extremum("greatest", [column, low]), high])


def build_conditional(results: Sequence[Column], conditions: Sequence[Expr] | None = None) -> Column:
    """Return a CASE whose ELSE is the last of `results`, or `COALESCE(results)` if `conditions` is None."""
    results = unify_types(results)
    result_values = [result.value for result in results]
    result_type = result_values[-1].kind
    case_sensitive = result_values[-1].case_sensitive
    if conditions is None:
        value = Expr("coalesce", result_type, tuple(result_values), case_sensitive=case_sensitive)
    else:
        *branch_values, default_value = result_values
        branches = itertools.chain.from_iterable(
            zip(map(simplify_condition, conditions), branch_values, strict=True)
        )
        value = Expr("case", result_type, (*branches, default_value), case_sensitive=case_sensitive)
    non_null_results = [result for result in results if not is_null(result)]
    bounds = _compute_hull([bound for result in non_null_results for bound in result.bounds or (math.inf,)])
    if not all(result.values for result in non_null_results):
        level_lists = [result.values or result.levels for result in non_null_results]
        has_levels = all(level_lists) and sum(map(len, level_lists)) <= MAX_LEVELS
        levels = merge_levels(list_numbers([*itertools.chain(*level_lists)])) if has_levels else ()
        return Column("", value, bounds, levels=levels)
    category_lists = dict.fromkeys(result.values for result in non_null_results)
    categories = list(itertools.chain.from_iterable(category_lists))
    column = Column("", value, bounds, values=merge_categories(categories, case_sensitive))
    reads_case = any(node.case_sensitive for condition in conditions or () for node in condition.walk())
    if reads_case and len(merge_categories(categories, True)) > len(column.values):
        return preserve_case(column)  # as in CASE WHEN genotype = 'Bb' THEN 'Bb' ELSE 'bb' END
    return column


def build_date_truncation(unit: str, column: Column) -> Column:
    """Return `DATE_TRUNC(unit, column)`. Its categories are the periods of the column's declared range."""
    units = DAYS_PER_PERIOD | MONTHS_PER_PERIOD
    if unit not in units:
        raise QueryError(f"DATE_TRUNC has no unit {unit!r:.40}. {suggest_name(unit, units)}")
    value = Expr("truncate", "date", (column.value,), value=unit)
    return Column("", value, values=list_period_starts(unit, *column.dates) if column.dates else ())


def list_period_starts(unit: str, first: datetime.date, last: datetime.date) -> tuple[datetime.date, ...]:
    """Return the first day of each period that overlaps the range from `first` to `last`."""
    if unit in DAYS_PER_PERIOD:
        length = DAYS_PER_PERIOD[unit]
        start = first.toordinal() - (first.toordinal() - 1) % length  # Ordinal 1 is a Monday.
        period_starts = range(start, last.toordinal() + 1, length)
    else:
        length = MONTHS_PER_PERIOD[unit]
        first_month, last_month = (12 * date.year + date.month - 1 for date in (first, last))
        period_starts = range(first_month - first_month % length, last_month + 1, length)
    if len(period_starts) > MAX_PERIODS:
        raise QueryError(f"The declared dates span over {MAX_PERIODS:,} {unit}s. Use a longer period.")
    if unit in DAYS_PER_PERIOD:
        return tuple(map(datetime.date.fromordinal, period_starts))
    return tuple(datetime.date(month // 12, month % 12 + 1, 1) for month in period_starts)


def _check_value_is_declared(column: Column, operand: Column) -> None:
    """Reject a comparison with an undeclared category, which would match no row and waste budget."""
    value = operand.value.value
    if column.value.op != "declared" or operand.value.op != "literal" or value is None:
        return
    case_sensitive = column.value.case_sensitive
    if normalize_value(value, case_sensitive) not in _get_category_keys(column.values, case_sensitive):
        hint = suggest_name(str(value), map(str, column.values))
        raise QueryError(f"{value!r:.60} is not a declared value of {column.name}. {hint}")


@functools.lru_cache(maxsize=16)  # a query may compare one column with thousands of constants
def _get_category_keys(categories: tuple[Scalar, ...], case_sensitive: bool) -> frozenset[Scalar]:
    return frozenset(normalize_value(category, case_sensitive) for category in categories)


def simplify_condition(condition: Expr) -> Expr:
    """Return a condition that is true for the same rows, though it may be false where `condition` is null.

    A value that equals a declared category is declared, so each branch of a CASE need not list all the categories.
    """
    if condition.op in ("and", "or"):
        return replace(condition, args=tuple(map(simplify_condition, condition.args)))
    tests_constants = condition.op == "in" or (condition.op == "=" and condition.args[1].op == "literal")
    if tests_constants and condition.args[0].op == "declared":
        return replace(condition, args=(condition.args[0].args[0], *condition.args[1:]))
    return condition


def merge_categories(categories: Iterable[Scalar], case_sensitive: bool) -> tuple[Scalar, ...]:
    return tuple({normalize_value(category, case_sensitive): category for category in categories}.values())


def _is_result_operand(value: Expr, index: int) -> bool:
    """Return whether the operand at `index` is a possible result of the text `value`, and not a condition."""
    return value.op != "case" or index % 2 == 1 or index == len(value.args) - 1


def _list_results(value: Expr) -> list[Scalar]:
    """Return the constants and declared categories to which the text `value` may evaluate."""
    if value.op == "literal":
        return [] if value.value is None else [value.value]
    operands = (arg for index, arg in enumerate(value.args) if _is_result_operand(value, index))
    return [*value.options] or [result for operand in operands for result in _list_results(operand)]


def _build_case_sensitive(value: Expr) -> Expr:
    if value.case_sensitive:
        return value
    if value.op == "column":
        raise QueryError(
            f"{value.value} ignores letter case, so it cannot be combined with case-sensitive text. "
            "Declare it with case_sensitive = true."
        )
    args = tuple(
        _build_case_sensitive(arg) if _is_result_operand(value, index) else arg
        for index, arg in enumerate(value.args)
    )
    return replace(value, args=args, case_sensitive=True)


def _get_one_sided_bounds(value: Expr) -> Bounds:
    """Return bounds that may be infinite. GREATEST(x, 140) has only a lower bound, which an outer LEAST completes."""
    constants = [
        float(arg.value) for arg in value.args if arg.op == "literal" and isinstance(arg.value, int | float)
    ]
    low = max(constants, default=-math.inf) if value.op == "greatest" else -math.inf
    high = min(constants, default=math.inf) if value.op == "least" else math.inf
    return low, high


def _compute_hull(points: Sequence[float]) -> Bounds | None:
    """Return the smallest interval that contains `points`, or None if there are none or any is not finite."""
    if not points or not all(map(math.isfinite, points)):
        return None
    return min(points), max(points)
