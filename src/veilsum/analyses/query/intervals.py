"""Carries confidence intervals through expressions of noisy values, as further expressions.

An expression is evaluated at the ends of its operands' intervals. To first order, the result covers at least as
often as they do, however their errors are correlated. An infinite end means that the interval is unbounded.
"""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from veilsum.errors import QueryError
from veilsum.sql.expressions import Expr, Operator, build_literal

MAX_CORNER_OPERANDS = 3  # with more noisy operands, each is varied alone
MAX_INTERVAL_NODES = 200_000


class Interval(NamedTuple):
    """The 95% interval of a noisy number, as expressions of its row.

    Attributes:
        low: The lower end.
        high: The upper end.
        mostly_noise: Whether noise dominates the value. It is a number, so that aggregates can carry it.
        is_independent: Whether the errors of different rows are independent.
    """

    low: Expr
    high: Expr
    mostly_noise: Expr
    is_independent: bool = True

    @property
    def parts(self) -> tuple[Expr, Expr, Expr]:
        return self.low, self.high, self.mostly_noise

    @classmethod
    def from_ends(cls, value: Expr, low: Expr, high: Expr, *, is_independent: bool) -> Interval:
        """Return the interval that is marked if it is wider than the magnitude of `value`."""
        is_wide = Expr(">", "bool", (build_number("-", high, low), build_number("abs", value)))
        return cls(low, high, build_number("number", is_wide), is_independent)


def build_number(op: Operator, *operands: Expr) -> Expr:
    """Return the numeric expression `op(*operands)`."""
    return Expr(op, "number", operands)


def derive_interval(value: Expr, intervals: Mapping[Expr, Interval]) -> Interval | None:
    """Return the interval of `value`, or None unless it is a number that reads one of the columns in `intervals`."""
    if value in intervals:
        return intervals[value]
    operands = _list_noisy_operands(value, intervals)
    if value.kind != "number" or not operands:
        return None
    low, high = _compute_range(value, intervals)
    for node in dict.fromkeys(value.walk()):
        # The ends do not bound a function that has a pole or a minimum at zero, if zero lies between them.
        argument = node.args[-1] if node.op in ("/", "abs") else node.args[0] if node.op == "power" else None
        if argument is None or not _list_noisy_operands(argument, intervals):
            continue
        argument_low, argument_high = _compute_range(argument, intervals)
        zero = build_literal(0)
        excludes_zero = Expr(
            "or", "bool", (Expr(">", "bool", (argument_low, zero)), Expr("<", "bool", (argument_high, zero)))
        )
        at_zero = Expr("literal", "number") if node.op == "/" else value.substitute({argument: zero})
        low = build_number("case", excludes_zero, low, build_number("least", low, at_zero))
        high = build_number("case", excludes_zero, high, build_number("greatest", high, at_zero))
        _check_size(low)
    _check_size(low)
    is_independent = all(intervals[operand].is_independent for operand in operands)
    low, high = _fill_end(value, low, -math.inf), _fill_end(value, high, math.inf)
    return Interval.from_ends(value, low, high, is_independent=is_independent)


def _list_noisy_operands(value: Expr, intervals: Mapping[Expr, Interval]) -> list[Expr]:
    return list(dict.fromkeys(node for node in value.walk() if node.op == "column" and node in intervals))


def _compute_range(value: Expr, intervals: Mapping[Expr, Interval]) -> tuple[Expr, Expr]:
    """Return the least and greatest of `value` at the ends of its operands' intervals. They are null if any is."""
    operands = _list_noisy_operands(value, intervals)
    ends = [intervals[operand][:2] for operand in operands]
    if len(operands) <= MAX_CORNER_OPERANDS:
        corners = [
            value.substitute(dict(zip(operands, corner, strict=True))) for corner in itertools.product(*ends)
        ]
        return build_number("least", value, *corners), build_number("greatest", value, *corners)
    variations = [
        [value.substitute({operand: end}) for end in pair]
        for operand, pair in zip(operands, ends, strict=True)
    ]
    return _add_changes(value, "least", variations), _add_changes(value, "greatest", variations)


def _add_changes(value: Expr, op: Operator, variations: Sequence[Sequence[Expr]]) -> Expr:
    changes = [build_number("-", build_number(op, value, *pair), value) for pair in variations]
    return functools.reduce(functools.partial(build_number, "+"), changes, value)


def _fill_end(value: Expr, end: Expr, infinity: float) -> Expr:
    """Return `end`, which is null if `value` is, and otherwise `infinity` where it is undefined."""
    is_null = Expr("is_null", "bool", (value,))
    return build_number(
        "case", is_null, Expr("literal", "number"), build_number("coalesce", end, build_literal(infinity))
    )


def _check_size(value: Expr) -> None:
    if next(itertools.islice(value.walk(), MAX_INTERVAL_NODES, None), None) is not None:
        raise QueryError(
            "An expression of noisy values is too long to carry its interval. Return its parts as columns."
        )
