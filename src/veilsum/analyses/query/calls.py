"""Aggregate and window functions that need no noise: over one person's rows, public rows or noisy results."""

import math
from collections.abc import Callable

import msgspec
from sqlglot import exp

from veilsum.analyses.query.intervals import Interval, build_number
from veilsum.analyses.query.views import Translation, View
from veilsum.sql import expressions, functions, relations
from veilsum.sql.expressions import Column, Expr, build_constant, build_literal, coerce_type
from veilsum.sql.parser import Node, reject_node, require_only_arguments
from veilsum.sql.relations import Call, CallFunction, InnerJoin, Join, Union

DEFAULT_SUM_SCALE = 1e6  # grid steps per unit, for a sum of values with no bounds
MAX_OFFSET = 1_000_000

_SELECTING_FUNCTIONS: dict[type[Node], CallFunction] = {
    exp.Min: "min",
    exp.Max: "max",
    exp.LogicalAnd: "min",
    exp.LogicalOr: "max",
    exp.FirstValue: "first_value",
    exp.LastValue: "last_value",
    exp.Lag: "lag",
    exp.Lead: "lead",
}
_RANKING_FUNCTIONS: dict[type[Node], CallFunction] = {
    exp.RowNumber: "row_number",
    exp.Rank: "rank",
    exp.DenseRank: "dense_rank",
    exp.Ntile: "ntile",
}
_WINDOW_ONLY_FUNCTIONS: tuple[type[Node], ...] = (
    exp.FirstValue,
    exp.LastValue,
    exp.Lag,
    exp.Lead,
    *_RANKING_FUNCTIONS,
)

type Converter = Callable[[Node], Column]


def split_filter(node: Node, convert: Converter) -> tuple[Node, Expr | None]:
    """Return the aggregate `node` without its FILTER, and the condition of that FILTER or of COUNT_IF."""
    conditions = []
    if isinstance(node, exp.Filter):
        conditions.append(node.expression.this)
        node = node.this
    if isinstance(node, exp.CountIf):
        conditions.append(node.this)
        node = exp.Count(this=exp.Star())
    return node, relations.build_conjunction(
        [coerce_type(convert(term), "bool").value for term in conditions]
    )


def restrict_column(column: Column, condition: Expr | None) -> Column:
    """Return `column` where `condition` is true, and null elsewhere."""
    if condition is None:
        return column
    return msgspec.structs.replace(
        column, value=expressions.build_conditional([column, expressions.NULL], [condition]).value
    )


def is_row_count(node: Node) -> bool:
    """Return whether the aggregate `node` is COUNT(*), or COUNT of a constant."""
    if not isinstance(node, exp.Count) or not isinstance(node.this, exp.Star | exp.Literal):
        return False
    require_only_arguments(node.this, ("this", "is_string"))
    return True


class CallBuilder:
    """Collects the calls of one GROUP BY or window over the rows of `view`, and carries their intervals."""

    def __init__(self, translation: Translation, view: View, *, is_window: bool = False) -> None:
        self.calls: list[Call] = []
        self._translation = translation
        self._view = view
        self._is_window = is_window
        # A group that cannot be told from empty is not a row, but its noise belongs in a sum.
        self._is_present = view.is_empty and Expr("not", "bool", (view.is_empty,))

    def convert_call(self, node: Node, convert: Converter) -> Column:
        """Return the result of the function `node`, whose arguments `convert` converts."""
        node, condition = split_filter(node, convert)
        require_only_arguments(node, ("this", "big_int", "offset", "default"))
        if isinstance(node, _WINDOW_ONLY_FUNCTIONS) and (condition or not self._is_window):
            reject_node(node, "It needs OVER, and takes no FILTER.")
        if type(node) in _RANKING_FUNCTIONS:
            return self._add_ranking(node, convert)
        if is_row_count(node):
            return self.add_count(restrict_column(build_constant(1), condition))
        if not isinstance(node, (exp.Count, exp.Sum, exp.Avg, *_SELECTING_FUNCTIONS)) or node.this is None:
            reject_node(
                node, "Within a person, or over results, use COUNT, SUM, AVG, MIN, MAX, BOOL_OR or BOOL_AND."
            )
        if isinstance(node.this, exp.Distinct):
            if not isinstance(node, exp.Count) or self._is_window or len(node.this.expressions) != 1:
                reject_node(node, "DISTINCT goes in COUNT, with one value and no OVER.")
            return self.add_count(
                restrict_column(convert(node.this.expressions[0]), condition), "count_distinct"
            )
        column = restrict_column(convert(node.this), condition)
        if isinstance(node, exp.Count):
            return self.add_count(column)
        if isinstance(node, exp.Sum):
            return self.add_sum(column)
        if isinstance(node, exp.Avg):
            total = self.add_sum(restrict_column(column, self._is_present))
            mean = expressions.build_arithmetic("/", total, self.add_count(column))
            return Column("", mean.value, coerce_type(column, "number").bounds)
        return self._add_selection(node, column, convert)

    def add_call(self, function: CallFunction, argument: Expr | None = None, constant: float = 0) -> Expr:
        """Return the column that holds the result of a new call."""
        has_argument_type = argument is not None and not function.startswith("count")
        result = self._translation.create_column("number")
        if argument and has_argument_type:
            result = msgspec.structs.replace(argument, op="column", args=(), value=result.value, options=())
        self.calls.append(Call(str(result.value), function, argument, constant))
        return result

    def add_count(self, column: Column, function: CallFunction = "count") -> Column:
        """Return the number of rows in which `column` is not null."""
        column = restrict_column(column, self._is_present)
        # A correlated subquery is an outer join, which gives null for an outer row with no match.
        count = build_number("coalesce", self.add_call(function, column.value), build_literal(0))
        return functions.build_integer_column(
            count, (0.0, float(self._view.max_rows)) if self._view.is_private else None
        )

    def add_sum(self, column: Column) -> Column:
        """Return the sum of `column`."""
        column = coerce_type(column, "number")
        if self._view.is_noisy:
            return Column("", self._add_noisy_sum(column.value))
        # On this grid, terms far beyond the bounds still fit, and a sum of decimals is exact.
        magnitude = max(map(abs, column.bounds or (0,)))
        scale_factor = (
            10.0 ** min(12 - math.ceil(math.log10(magnitude)), 100) if magnitude else DEFAULT_SUM_SCALE
        )
        total = build_number(
            "/", self.add_call("sum", column.value, scale_factor), build_literal(scale_factor)
        )
        if column.bounds is None or not self._view.is_private:
            return Column("", total)
        limit = column.max_total or math.inf
        low, high = (bound * self._view.max_rows for bound in column.bounds)
        bounds = max(min(low, 0.0), -limit), min(max(high, 0.0), limit)
        levels = column.values or column.levels
        is_integer = bool(levels) and all(isinstance(level, int) for level in levels)
        return functions.build_integer_column(total, bounds) if is_integer else Column("", total, bounds)

    def _add_noisy_sum(self, value: Expr) -> Expr:
        total = self.add_call("sum", value)
        if (interval := self._translation.derive_interval(value)) is None:
            return total
        low, high = (self.add_call("sum", end) for end in interval[:2])
        repeats_rows = any(
            isinstance(node, InnerJoin | Join | Union) for node in relations.walk_nodes(self._view.relation)
        )
        is_independent = interval.is_independent and not repeats_rows
        if is_independent:  # errors add in quadrature
            radius = build_number(
                "greatest", build_number("-", value, interval.low), build_number("-", interval.high, value)
            )
            margin = build_number("sqrt", self.add_call("sum", build_number("*", radius, radius)))
            low = build_number("greatest", low, build_number("-", total, margin))
            high = build_number("least", high, build_number("+", total, margin))
        self._translation.intervals[total] = Interval.from_ends(
            total, low, high, is_independent=is_independent and not self._is_window
        )
        return total

    def _add_ranking(self, node: Node, convert: Converter) -> Column:
        if isinstance(node, exp.Ntile):
            bucket_count = _get_offset(node.this, convert, minimum=1)
            return functions.build_integer_column(
                self.add_call("ntile", None, bucket_count), (1.0, float(bucket_count))
            )
        require_only_arguments(node, ())
        bounds = (1.0, float(self._view.max_rows)) if self._view.is_private else None
        return functions.build_integer_column(self.add_call(_RANKING_FUNCTIONS[type(node)]), bounds)

    def _add_selection(self, node: Node, column: Column, convert: Converter) -> Column:
        """Return a function whose result is one of the values of `column`."""
        function = _SELECTING_FUNCTIONS[type(node)]
        offset = (
            _get_offset(node.args.get("offset"), convert, minimum=0) if function in ("lag", "lead") else 0
        )
        if function in ("min", "max"):
            column = restrict_column(column, self._is_present)
        is_boolean = column.value.kind == "bool"
        argument = (
            coerce_type(column, "number").value if is_boolean else column.value
        )  # PostgreSQL has no MAX of booleans
        value = self.add_call(function, argument, offset)
        if interval := self._translation.derive_interval(argument):
            low, high = (self.add_call(function, end, offset) for end in interval[:2])
            self._translation.intervals[value] = Interval.from_ends(value, low, high, is_independent=False)
        if key_class := self._translation.get_key_class(argument):
            self._translation.key_classes[value] = key_class
        if is_boolean:
            value = Expr("=", "bool", (value, build_literal(1)))
        result = msgspec.structs.replace(column, name="", value=value, nullable=True, max_total=None)
        if default := node.args.get("default"):
            is_outside = Expr("is_null", "bool", (self.add_call(function, build_literal(1), offset),))
            return expressions.build_conditional([convert(default), result], [is_outside])
        return result


def _get_offset(node: Node | None, convert: Converter, minimum: int) -> int:
    if node is None:
        return 1
    offset = functions.get_constant(convert(node), int, "a constant integer")
    if not minimum <= offset <= MAX_OFFSET:
        reject_node(node, f"Give an integer from {minimum} to {MAX_OFFSET:,}.")
    return offset
