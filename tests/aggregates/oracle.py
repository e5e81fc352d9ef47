"""Reference implementations of expressions and SQL aggregates, in plain Python, one row at a time."""

import bisect
import datetime
import math
import operator
import re
import unicodedata
from collections import defaultdict
from fractions import Fraction

from veilsum.aggregates.contribution_bounds import RowBound
from veilsum.aggregates.grouped import BernsteinBlock, CountBlock, SumBlock
from veilsum.aggregates.grouping import Grid
from veilsum.sql.expressions import normalize_name
from veilsum.sql.functions import LIKE_ESCAPE, MAX_EXPONENT, MAX_TEXT_LENGTH

EPOCH_ORDINAL = datetime.date(1970, 1, 1).toordinal()


def round_half_away_from_zero(value):
    return math.copysign(math.floor(abs(Fraction(value)) + Fraction(1, 2)), value)


def compute_power(base, exponent):
    """Return the power, or None if it is not real or its logarithm exceeds `MAX_EXPONENT` in magnitude."""
    if base == 0:
        return 0.0**exponent if exponent >= 0 else None
    is_real = base > 0 or (exponent.is_integer() and abs(exponent) <= 2**53)
    return base**exponent if is_real and abs(exponent * math.log(abs(base))) <= MAX_EXPONENT else None


def match_like_pattern(text, pattern):
    tokens = re.findall(f"{re.escape(LIKE_ESCAPE)}.|.", pattern, re.DOTALL)
    regex = "".join({"%": ".*", "_": "."}.get(token, re.escape(token[-1])) for token in tokens)
    return bool(re.fullmatch(regex, text, re.DOTALL))


def parse_number(text):
    return float(text) if len(text) <= 40 and re.fullmatch(r"-?([0-9]+\.?[0-9]*|\.[0-9]+)", text) else None


def extract_date_field(date, field):
    fields = {
        "quarter": (date.month + 2) // 3,
        "week": date.isocalendar().week,
        "doy": date.timetuple().tm_yday,
    }
    return float(fields[field] if field in fields else getattr(date, field))


def convert_day_number(day_number):
    ordinal = day_number + EPOCH_ORDINAL
    return datetime.date.fromordinal(int(ordinal)) if 1 <= ordinal <= datetime.date.max.toordinal() else None


def convert_month_number(month_number):
    if not 1 <= month_number / 12 < 10_000:
        return None
    year, month_index = divmod(int(month_number), 12)
    return datetime.date(year, month_index + 1, 1)


# Each function receives the operands, followed by the expression's `options`.
NULL_PROPAGATING_OPERATORS = {
    "not": operator.not_,
    "=": operator.eq,
    "<>": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": lambda dividend, divisor: None if divisor == 0 else dividend / divisor,
    "abs": abs,
    "least": min,
    "greatest": max,
    "number": float,
    "floor": lambda value: value if math.isinf(value) else float(math.floor(value)),
    "round": lambda value: value if math.isinf(value) else round_half_away_from_zero(value),
    "round_towards_zero": lambda value: value if math.isinf(value) else float(math.trunc(value)),
    "ln": lambda value: math.log(value) if value > 0 else None,
    "exp": lambda value: math.exp(value) if abs(value) <= MAX_EXPONENT else None,
    "sqrt": lambda value: math.sqrt(value) if value >= 0 else None,
    "power": compute_power,
    "like": match_like_pattern,
    "substring": lambda text, start, length: text[start - 1 :][:length].strip(),
    "right": lambda text, length: text[-length:].strip(),
    "split_part": lambda text, delimiter, position: "".join(
        text.split(delimiter)[position - 1 : position]
    ).strip(),
    "replace": lambda text, old, new: text[:MAX_TEXT_LENGTH].replace(old, new).strip(),
    "position": lambda text, fragment: text.find(fragment) + 1.0,
    "length": lambda text: float(len(text)),
    "concat": lambda *texts: "".join(text[:MAX_TEXT_LENGTH] for text in texts).strip(),
    "parse_number": parse_number,
    "day_number": lambda date: float(date.toordinal() - EPOCH_ORDINAL),
    "from_day_number": convert_day_number,
    "month_start": convert_month_number,
}


def normalize_cell(value):
    """Return text in the form in which it is compared, and None for NaN."""
    if isinstance(value, str):
        half_width = (unicodedata.normalize("NFKC", char) if "！" <= char <= "～" else char for char in value)
        return normalize_name("".join(half_width))
    return None if value != value else value


def evaluate_expression(expr, row):
    if expr.op == "column":
        return normalize_cell(row[expr.value])
    if expr.op == "literal":
        return normalize_cell(expr.value)
    args = [evaluate_expression(arg, row) for arg in expr.args]
    if expr.op in NULL_PROPAGATING_OPERATORS:
        return (
            None
            if None in args
            else normalize_cell(NULL_PROPAGATING_OPERATORS[expr.op](*args, *expr.options))
        )
    if expr.op in ("and", "or"):
        return _evaluate_connective(args, dominant_value=expr.op == "or")
    if expr.op == "truncate":
        return args[0] and truncate_date(args[0], expr.value)
    if expr.op == "extract":
        return args[0] and extract_date_field(args[0], expr.value)
    if expr.op == "case":
        return next((args[index + 1] for index in range(0, len(args) - 1, 2) if args[index]), args[-1])
    is_member = args[0] in [normalize_cell(option) for option in expr.options]
    return {
        "is_null": args[0] is None,
        "coalesce": next((arg for arg in args if arg is not None), None),
        "declared": args[0] if is_member else None,
        "in": None if args[0] is None else is_member,
    }[expr.op]


def truncate_date(date, period):
    if period == "day":
        return date
    if period == "week":
        return date - datetime.timedelta(date.weekday())
    months = {"month": 1, "quarter": 3, "year": 12}[period]
    return date.replace(month=date.month - (date.month - 1) % months, day=1)


def compute_group_index(grouping, row):
    value = evaluate_expression(grouping.value, row)
    last_group = grouping.group_count - 1
    if isinstance(grouping, Grid):
        block = BernsteinBlock(grouping.value, grouping.low, grouping.high, grouping.scale_factor)
        return last_group if value is None else compute_contribution(block, row)[0]
    edges = grouping.edges
    if edges and value is not None and edges[0] <= value <= edges[-1]:
        return min(bisect.bisect_right(edges, value), len(edges) - 1) - 1
    values = [normalize_cell(option) for option in grouping.values]
    return values.index(value) if value in values else last_group


def compute_contribution(block, row):
    """Return the elements that `row` adds to `block`."""
    bound = block.max_contribution
    value = 1 if block.value is None else evaluate_expression(block.value, row)
    if value is None:
        elements = [0] * block.element_count
        if isinstance(block, BernsteinBlock) and block.counts_nulls:
            elements[-1] = bound
        return elements
    if isinstance(block, CountBlock):
        return [bound]
    clipped = min(max(value, block.low), block.high)
    if isinstance(block, SumBlock):
        return [min(max(math.floor(clipped * block.scale_factor + 0.5), -bound), bound)]
    quantized = min(max(math.floor((clipped - block.low) * block.scale_factor + 0.5), 0), bound)
    if block.has_squares:
        square = math.floor(quantized * quantized / bound + 0.5)
        elements = [square, 2 * (quantized - square), bound - 2 * quantized + square]
    else:
        elements = [quantized, bound - quantized]
    return [*elements, 0] if block.counts_nulls else elements


def compute_flat_index(groupings, row):
    index = 0
    for grouping in groupings:
        index = index * grouping.group_count + compute_group_index(grouping, row)
    return index


def filter_rows(where, rows):
    return [row for row in rows if where is None or evaluate_expression(where, row)]


def compute_sums(aggregate, rows):
    """Return the sums of a `GroupedSums`, ignoring its contribution bound."""
    sums = [0] * aggregate.output_size
    for row in filter_rows(aggregate.where, rows):
        elements = [element for block in aggregate.blocks for element in compute_contribution(block, row)]
        start = compute_flat_index(aggregate.groupings, row) * len(elements)
        for index, element in enumerate(elements, start):
            sums[index] += element
    return sums


def group_rows_by_unit(privacy_unit_id, where, rows):
    """Return each privacy unit's rows. Without a `privacy_unit_id`, each row is a unit."""
    rows_by_unit = defaultdict(list)
    for index, row in enumerate(filter_rows(where, rows)):
        unit_id = index if privacy_unit_id is None else evaluate_expression(privacy_unit_id, row)
        rows_by_unit[unit_id].append(row)
    return [unit_rows for unit_id, unit_rows in rows_by_unit.items() if unit_id is not None]


def compute_bounded_sums(aggregate, unit_rows):
    """Return one privacy unit's sums under the contribution bound, as exact fractions."""
    sums = compute_sums(aggregate, unit_rows)
    bound = aggregate.contribution_bound
    if isinstance(bound, RowBound):
        limit = bound.max_rows
        unit_total = len(filter_rows(aggregate.where, unit_rows))
    else:
        limit = bound.max_total
        unit_total = sum(map(abs, sums))
    if unit_total <= limit:
        return sums
    return [Fraction(element * limit, unit_total) for element in sums]


def list_unit_keys(aggregate, unit_rows):
    """Return the keys that one privacy unit could count towards in a partition selection."""
    keys = {evaluate_expression(aggregate.value, row) for row in filter_rows(aggregate.where, unit_rows)}
    return keys - {None, math.inf, -math.inf}


def compute_contribution_histogram(aggregate, rows):
    sums = [0] * aggregate.output_size
    for unit_rows in group_rows_by_unit(aggregate.privacy_unit_id, aggregate.where, rows):
        index = bisect.bisect_left(aggregate.edges, _compute_unit_statistic(aggregate, unit_rows))
        sums[index] += aggregate.max_contribution
    return sums


def _evaluate_connective(args, dominant_value):
    """Evaluate AND (dominated by False) or OR (dominated by True) in three-valued logic."""
    if dominant_value in args:
        return dominant_value
    return None if None in args else not dominant_value


def _compute_unit_statistic(aggregate, unit_rows):
    if aggregate.statistic == "rows":
        return len(unit_rows)
    values = [value for row in unit_rows if (value := evaluate_expression(aggregate.value, row)) is not None]
    if aggregate.statistic == "values":
        return len(set(values))
    magnitudes = [abs(min(max(value, aggregate.low), aggregate.high)) for value in values]
    return sum(math.ceil(magnitude / aggregate.resolution) for magnitude in magnitudes) * aggregate.resolution
