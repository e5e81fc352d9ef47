"""Turns aggregates over different people into measurements, and their results into columns of a noisy table."""

from collections.abc import Sequence
from dataclasses import replace

import msgspec
from sqlglot import exp

from veilsum.analyses.query import group_inference
from veilsum.analyses.query.calls import CallBuilder, is_row_count, restrict_column, split_filter
from veilsum.analyses.query.intervals import Interval
from veilsum.analyses.query.parser import (
    ESTIMATE_COLUMNS,
    IS_EMPTY_COLUMN,
    KEY_COLUMN,
    POSITION_COLUMN,
    RANK_COLUMN,
    SUPPORTED_AGGREGATES_HINT,
    AggregateCall,
    AggregateFunction,
    Measurement,
)
from veilsum.analyses.query.scopes import Scope
from veilsum.analyses.query.views import UNIT_KEY, Field, Translation, View
from veilsum.errors import QueryError
from veilsum.sql import expressions, functions, relations
from veilsum.sql.builder import UNIT_TABLE
from veilsum.sql.expressions import (
    Bounds,
    Column,
    Expr,
    build_arithmetic,
    build_constant,
    build_literal,
    normalize_name,
)
from veilsum.sql.parser import Node, check_size, format_node, reject_node, require_only_arguments
from veilsum.sql.relation_compiler import UNIT_TEXT_COLUMN
from veilsum.sql.relations import GENERATED_PREFIX, Call, GroupBy, Join, Scan, SortKey, Window

MAX_MEASUREMENTS = 32

_FUNCTIONS_BY_NODE_TYPE: dict[type[Node], AggregateFunction] = {
    exp.Count: "count",
    exp.Sum: "sum",
    exp.Avg: "avg",
    exp.Variance: "variance",
    exp.VariancePop: "var_pop",
    exp.Stddev: "stddev",
    exp.StddevSamp: "stddev",
    exp.StddevPop: "stddev_pop",
    exp.Median: "quantile",
    exp.Quantile: "quantile",
}


class _NoisyTable:
    """The calls of one measurement so far, as columns of its noisy table."""

    def __init__(self, translation: Translation) -> None:
        self.calls: list[AggregateCall] = []
        self.columns: list[Column] = []
        self._translation = translation
        self._prefix = translation.create_prefix()

    def add_call(self, call: AggregateCall) -> Column:
        """Return the result of `call`, which is measured only once however often it is added."""
        index = next(
            (index for index, other in enumerate(self.calls) if other.is_equivalent(call)), len(self.calls)
        )
        if index == len(self.calls):
            value, low, high, mostly_noise = (self._get_column(f"{name}{index}") for name in ESTIMATE_COLUMNS)
            self._translation.intervals[value] = Interval(low, high, mostly_noise)
            self.calls.append(call)
            self.columns.append(
                Column(
                    call.name,
                    value,
                    call.column.bounds if call.column and call.function in ("avg", "quantile") else None,
                )
            )
        return msgspec.structs.replace(self.columns[index], name=call.name)

    def measure_rows(self, view: View, groups: Sequence[Column]) -> View:
        """Add the measurement of the rows of `view`, and return its noisy table, whose fields are its keys."""
        translation = self._translation
        if len(translation.measurements) == MAX_MEASUREMENTS:
            raise QueryError(
                f"The query aggregates people over {MAX_MEASUREMENTS} times. Split it into several queries."
            )
        where = relations.build_conjunction([*view.filters, *view.conditions])
        values = [
            *(group.value for group in groups),
            *(call.column.value for call in self.calls if call.column),
        ]
        names = {name for value in (*values, *view.conditions) for name in value.get_column_names()}
        is_plain = view.relation == Scan(UNIT_TABLE, "", is_private=True) and not any(
            name.startswith(GENERATED_PREFIX) or name == UNIT_TEXT_COLUMN for name in names
        )
        columns = [*(field.column for field in view.fields), *groups]
        translation.measurements.append(
            Measurement(
                table=self._prefix,
                calls=tuple(self.calls),
                groups=tuple(groups),
                where=where and check_size(Column("", where)).value,
                columns={str(index): column for index, column in enumerate(columns)},
                relation=None if is_plain else view.rows,
                max_rows=view.max_rows,
                constant_count=0 if is_plain else len(translation.constants),
            )
        )
        return View(
            Scan(self._prefix, self._prefix, is_private=False),
            tuple(Field(group.name, self._build_key(index, group)) for index, group in enumerate(groups)),
            order=(SortKey(self._get_column(POSITION_COLUMN)),),
            is_empty=Expr("=", "bool", (self._get_column(IS_EMPTY_COLUMN), build_literal(1)))
            if groups
            else None,
            is_single_row=not groups,
        )

    def _build_key(self, index: int, group: Column) -> Column:
        value_type = "text" if group.bins else group.value.kind
        value = Expr(
            "column",
            value_type,
            value=f"{self._prefix}{KEY_COLUMN}{index}",
            case_sensitive=group.value.case_sensitive,
        )
        self._translation.key_labels[value] = group.labels
        if group.labels and value_type == "text":  # so that a comparison with any other label is an error
            value = expressions.build_declared(value, group.labels)
        if group.bins:
            self._translation.sort_values[value] = self._get_column(f"{RANK_COLUMN}{index}")
        return Column(group.name, value, None if group.bins else group.bounds, group.dates, group.labels)

    def _get_column(self, name: str) -> Expr:
        return Expr("column", "number", value=self._prefix + name)


class MeasurementBuilder:
    """Converts the aggregates of one SELECT over `scope`. If `is_additive`, only sums and counts are measured."""

    def __init__(self, scope: Scope, groups: Sequence[Column], *, is_additive: bool) -> None:
        self._scope = scope
        self._translation = scope.translation
        self._groups = list(groups)
        self._is_additive = is_additive
        self._table = _NoisyTable(scope.translation)
        self._distinct_counts: list[tuple[Column, Expr]] = []  # each argument, with the column of its count

    @property
    def measured_columns(self) -> list[Column]:
        """The columns that the results of `convert_call` read."""
        return self._table.columns

    def convert_call(self, node: Node) -> Column:
        """Return the noisy result of the aggregate `node`."""
        text = format_node(node)
        alias = node.parent.alias if isinstance(node.parent, exp.Alias) else ""
        node, condition = split_filter(node, self._scope.convert)
        node = _convert_percentile(node)
        if isinstance(node, exp.Corr | exp.CovarPop | exp.CovarSamp):
            return self._convert_covariance(node, condition, text)
        if isinstance(node, exp.Min | exp.Max):
            level = 0.01 if isinstance(node, exp.Min) else 0.99
            reject_node(
                node, f"It is one person's value. Use QUANTILE(x, {level}), or find the column's range."
            )
        if type(node) not in _FUNCTIONS_BY_NODE_TYPE:
            reject_node(node, SUPPORTED_AGGREGATES_HINT)
        require_only_arguments(node, ("this", "big_int", "quantile"))
        function = _FUNCTIONS_BY_NODE_TYPE[type(node)]
        argument = node.this
        if function == "count" and isinstance(argument, exp.Distinct) and len(argument.expressions) == 1:
            return self._convert_distinct_count(argument.expressions[0], condition, alias, text)
        if argument is None or isinstance(argument, exp.Distinct):
            reject_node(node, "An aggregate takes one value. COUNT also takes * or DISTINCT with one value.")
        if is_row_count(node):
            column = restrict_column(build_constant(1), condition) if condition else None
            return self._add_call(AggregateCall(alias or (text if condition else "count"), function, column))
        column = (
            self._scope.convert(argument) if function == "count" else self._convert_bounded(argument, text)
        )
        level = 0.5
        prefix: str = "median" if isinstance(node, exp.Median) else function
        if isinstance(node, exp.Quantile):
            level = self._parse_quantile_level(node)
            prefix = f"q{100 * level:g}"
        name = f"{prefix}_{column.name}" if isinstance(argument, exp.Column) and not condition else text
        return self._add_call(
            AggregateCall(alias or name, function, restrict_column(column, condition), level)
        )

    def finish(self) -> View:
        """Add the measurements, and return their noisy table, whose fields are the keys."""
        rows = self._scope.view
        groups = [group_inference.infer_groups(self._translation, rows, group) for group in self._groups]
        views = []
        if not self._table.calls and not self._distinct_counts:
            self._table.add_call(
                AggregateCall("count", "people" if self._translation.config.privacy_unit else "count")
            )
        if self._table.calls:
            views.append(self._table.measure_rows(rows, groups))
        views += [self._count_categories(groups, *distinct_count) for distinct_count in self._distinct_counts]
        view = views[0]
        for other in views[1:]:
            pairs = zip(view.fields, other.fields, strict=True)
            conditions = tuple(
                functions.build_is_not_distinct(left.column, right.column).value for left, right in pairs
            )
            view = replace(view, relation=Join("left", view.relation, other.relation, conditions))
        return view

    def _add_call(self, call: AggregateCall) -> Column:
        if not self._is_additive or call.function in ("count", "sum"):
            return self._table.add_call(call)
        if call.function != "avg" or call.column is None:
            raise QueryError(
                f"The subtotals of {call.name} do not follow from its groups. Write each grouping set as a SELECT, "
                "and combine them with UNION ALL."
            )
        total = self._table.add_call(
            AggregateCall(f"sum for {call.name}", "sum", msgspec.structs.replace(call.column, max_total=None))
        )
        count = self._table.add_call(AggregateCall(f"count for {call.name}", "count", call.column))
        mean = expressions.build_clipped(
            Column("", build_arithmetic("/", total, count).value, call.column.bounds)
        )
        return msgspec.structs.replace(mean, name=call.name)

    def _convert_bounded(self, argument: Node, text: str) -> Column:
        column = expressions.coerce_type(self._scope.convert(argument, clip=True), "number")
        if column.bounds is None:
            bounds = _find_implied_bounds(column.value, self._scope.view.conditions)
            column = msgspec.structs.replace(column, bounds=bounds)
        if column.bounds is None:
            raise QueryError(
                f"{text} has no bounds, so its sensitivity is unlimited. Declare min and max for its columns, or use "
                "a range from `veilsum find`; and divide only by values that cannot be zero. Or clip the value "
                "yourself, with LEAST(GREATEST(x, low), high)."
            )
        return column

    def _parse_quantile_level(self, node: exp.Quantile) -> float:
        argument = node.args.get("quantile")
        level = self._scope.convert(argument).value.value if isinstance(argument, exp.Literal) else None
        if not isinstance(level, int | float) or not 0 <= level <= 1:
            reject_node(node, "The second argument of QUANTILE is a number from 0 to 1.")
        return float(level)

    def _convert_covariance(self, node: Node, condition: Expr | None, text: str) -> Column:
        """Return a covariance or a correlation, from moments about the midpoints of the bounds."""
        require_only_arguments(node, ("this", "expression"))
        if node.expression is None:
            reject_node(node, "It takes two values.")
        pair = [
            expressions.build_clipped(self._convert_bounded(argument, text))
            for argument in (node.this, node.expression)
        ]
        has_values = [Expr("not", "bool", (Expr("is_null", "bool", (column.value,)),)) for column in pair]
        is_complete = relations.build_conjunction([*has_values, *([condition] if condition else [])])
        first, second = (
            msgspec.structs.replace(
                build_arithmetic("-", column, build_constant(sum(column.bounds or ()) / 2)),
                name=f"centred {column.name}",
            )
            for column in pair
        )
        product = msgspec.structs.replace(
            build_arithmetic("*", first, second), name=f"{first.name} × {second.name}"
        )

        def add_call(function: AggregateFunction, column: Column) -> Column:
            return self._add_call(
                AggregateCall(
                    f"{function} of {column.name}", function, check_size(restrict_column(column, is_complete))
                )
            )

        means = build_arithmetic("*", add_call("avg", first), add_call("avg", second))
        result = build_arithmetic("-", add_call("avg", product), means)
        if isinstance(node, exp.Corr):
            scale = build_arithmetic("*", add_call("stddev_pop", first), add_call("stddev_pop", second))
            result = expressions.build_clipped(
                Column("", build_arithmetic("/", result, scale).value, (-1.0, 1.0))
            )
        elif isinstance(node, exp.CovarSamp):
            count = expressions.build_extremum("greatest", [add_call("count", first), build_constant(2)])
            result = build_arithmetic(
                "*", result, build_arithmetic("/", count, build_arithmetic("-", count, build_constant(1)))
            )
        return msgspec.structs.replace(result, name=text)

    def _convert_distinct_count(
        self, argument: Node, condition: Expr | None, alias: str, text: str
    ) -> Column:
        unit = self._translation.config.privacy_unit
        function: AggregateFunction = "people" if unit else "count"
        key_class: str | None
        # "unit" is the privacy unit, or the row, unless a column has that name.
        if (
            isinstance(argument, exp.Column)
            and normalize_name(argument.name) == "unit"
            and (unit or not self._scope.has_name(argument))
        ):
            column, key_class = build_constant(1), UNIT_KEY
            is_every_row = True
        else:
            column = self._scope.convert(argument)
            key_class = self._find_key_class(column.value)
            is_every_row = isinstance(self._scope.view.relation, Scan) and isinstance(argument, exp.Column)
        column = restrict_column(column, condition)
        if key_class == UNIT_KEY:
            name = "people" if isinstance(argument, exp.Column) and not condition else text
            return self._add_call(
                AggregateCall(alias or name, function, None if is_every_row and not condition else column)
            )
        if self._is_additive:
            raise QueryError(f"The subtotals of {text} do not follow from its groups. Use UNION ALL.")
        if key_class:
            return self._add_call(AggregateCall(alias or text, "count", self._select_first_rows(column)))
        count = self._translation.create_column("number")
        self._distinct_counts.append((msgspec.structs.replace(column, bins=()), count))
        return Column(alias or text, count)

    def _find_key_class(self, value: Expr) -> str | None:
        """Return the key that `value` holds, where it is not null."""
        if value.op != "case":
            return self._translation.get_key_class(value)
        results = [
            result
            for result in (*value.args[1::2], value.args[-1])
            if result != Expr("literal", result.kind, case_sensitive=result.case_sensitive)
        ]
        key_classes = set(map(self._find_key_class, results))
        return key_classes.pop() if len(key_classes) == 1 else None

    def _select_first_rows(self, key: Column) -> Column:
        """Return `key` in one of its rows in each group, and null in the others. Each key belongs to one person."""
        if any(group.bins for group in self._groups):
            raise QueryError(
                f"COUNT(DISTINCT {key.name}) cannot be grouped by bins. Write the bins with CASE."
            )
        view = self._scope.view
        number = self._translation.create_column("number")
        partition = (key.value, *(group.value for group in self._groups))
        window = Window(view.rows, (Call(str(number.value), "row_number"),), partition)
        self._scope.view = replace(
            view, relation=window, conditions=(), filters=(*view.filters, *view.conditions)
        )
        return restrict_column(key, Expr("=", "bool", (number, build_literal(1))))

    def _count_categories(self, groups: Sequence[Column], category: Column, count: Expr) -> View:
        """Return the keys of `groups`, with the number of values of `category` that appear to occur as `count`."""
        translation = self._translation
        category = group_inference.infer_groups(translation, self._scope.view, category)
        table = _NoisyTable(translation)
        table.add_call(AggregateCall(f"rows by {category.name}", "count"))
        cells = table.measure_rows(self._scope.view, [*groups, category])
        *keys, value = (field.column for field in cells.fields)
        builder = CallBuilder(translation, cells)
        assert cells.is_empty is not None
        is_present = restrict_column(value, Expr("not", "bool", (cells.is_empty,)))
        builder.calls.append(Call(str(count.value), "count", is_present.value))
        high = builder.add_call("count", value.value) if category.values else build_literal(float("inf"))
        translation.intervals[count] = Interval(count, high, build_literal(0), is_independent=False)
        translation.warnings.append(
            f"COUNT(DISTINCT {category.name}) leaves out values that are too rare to tell from noise."
        )
        copies = list(map(translation.create_copy, keys))
        for key, (_, copy) in zip(keys, copies, strict=True):
            if key.value in translation.sort_values:
                translation.sort_values[copy.value] = builder.add_call(
                    "min", translation.sort_values[key.value]
                )
        position = builder.add_call("min", cells.order[0].value)
        definitions = tuple(
            (str(reference.value), key.value) for key, (reference, _) in zip(keys, copies, strict=True)
        )
        return View(
            GroupBy(cells.relation, definitions, tuple(builder.calls)),
            tuple(Field(copy.name, copy) for _, copy in copies),
            order=(SortKey(position),),
            is_empty=Expr("=", "bool", (count, build_literal(0))) if groups else None,
            is_single_row=not groups,
        )


def _find_implied_bounds(value: Expr, conditions: Sequence[Expr]) -> Bounds | None:
    """Return the range to which `conditions` limit `value` by comparing it with constants, if they do."""
    lows: list[float] = []
    highs: list[float] = []
    for term in relations.split_conjuncts(conditions):
        if term.op in ("<", "<=", ">", ">=") and value in term.args:
            is_left_operand = term.args[0] == value
            other = term.args[is_left_operand]
            if other.op == "literal" and isinstance(other.value, int | float):
                (highs if term.op.startswith("<") == is_left_operand else lows).append(float(other.value))
    return (max(lows), min(highs)) if lows and highs and max(lows) < min(highs) else None


def _convert_percentile(node: Node) -> Node:
    """Return `node`, with PERCENTILE_CONT(q) WITHIN GROUP (ORDER BY x) as QUANTILE(x, q)."""
    if not isinstance(node, exp.WithinGroup):
        return node
    terms = node.expression.expressions
    if (
        not isinstance(node.this, exp.PercentileCont | exp.PercentileDisc)
        or len(terms) != 1
        or terms[0].args.get("desc")
    ):
        reject_node(node, "Write PERCENTILE_CONT(q) WITHIN GROUP (ORDER BY x), in ascending order.")
    return exp.Quantile(this=terms[0].this, quantile=node.this.this)
