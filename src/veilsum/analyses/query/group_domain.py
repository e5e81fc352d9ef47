"""Find the groups that can have rows, from the WHERE condition and the public column domains alone.

A *variable* is a source column, or a subexpression that this module does not evaluate, such as arithmetic. Variables
are compared with constants only, so those constants, their neighbours and null represent all of a variable's values.
WHERE and GROUP BY are evaluated on every combination of these test values. Variables are treated as independent,
which can keep an impossible group but never excludes a possible one.

Values are encoded as doubles: a date as its day number, text as a code, and null as NaN.
"""

import datetime
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from veilsum.aggregates.grouping import Grouping
from veilsum.plan import Float64Array
from veilsum.sql.expressions import Column, Expr, Scalar, normalize_text

# The limit on combinations of test values times expression nodes. Above it, the groups are not restricted.
MAX_EVALUATION_COST = 50_000_000
MAX_COMBINATIONS = 4_000_000

_COMPARISONS: dict[str, np.ufunc] = {
    "=": np.equal,
    "<>": np.not_equal,
    "<": np.less,
    "<=": np.less_equal,
    ">": np.greater,
    ">=": np.greater_equal,
}
_EVALUATED_OPERATORS = {
    "literal",
    "declared",
    "in",
    "is_null",
    "not",
    "and",
    "or",
    "coalesce",
    "case",
    "number",
}
_MONTHS_PER_PERIOD = {"month": 1, "quarter": 3, "year": 12}
_EPOCH = datetime.date(1970, 1, 1)


class GroupDomain(NamedTuple):
    """The groups of a query.

    Attributes:
        columns: The GROUP BY columns, without the values and outer bins that WHERE rules out.
        labels: The labels of each of `columns`, without the null group.
        is_possible: Whether each group can have rows. It has an axis for each of `columns`, whose last index is the
            null group. An axis has length 1 if its keys come from partition selection.
    """

    columns: tuple[Column, ...]
    labels: tuple[tuple[Scalar, ...], ...]
    is_possible: NDArray[np.bool_]


def find_group_domain(
    groups: Sequence[Column], where: Expr | None, declared_columns: Mapping[str, Column]
) -> GroupDomain:
    """Return the groups of `groups` in which a row that satisfies `where` can fall."""
    non_null_columns = [column for column in declared_columns.values() if not column.nullable]
    conditions = [where] if where else []
    group_variables = {variable for group in groups for variable in _list_variables(group.value)}
    conditions += [
        Expr("not", "bool", (Expr("is_null", "bool", (column.value,)),))
        for column in non_null_columns
        if group_variables.intersection(_list_variables(column.value))
    ]
    condition = Expr("and", "bool", tuple(conditions))

    columns, labels, axis_masks = [], [], []
    for group in groups:
        axis_mask = _find_possible_groups([group], condition)
        if group.labels and any(_shares_categories(group, column) for column in non_null_columns):
            axis_mask[-1] = False
        column, indices = _restrict_column(group, axis_mask)
        columns.append(column)
        all_labels = group.labels
        labels.append(tuple(all_labels[index] for index in indices))
        axis_masks.append(axis_mask[[*indices, -1]])
    if math.prod(map(len, axis_masks)) > MAX_COMBINATIONS:
        # The planner rejects a query of this size, so the mask is not allocated.
        return GroupDomain(tuple(columns), tuple(labels), np.ones((1,) * len(groups), bool))
    is_possible = _find_possible_groups(columns, condition)
    for axis_mask in np.meshgrid(*axis_masks, indexing="ij", sparse=True):
        is_possible &= axis_mask
    return GroupDomain(tuple(columns), tuple(labels), is_possible)


def _shares_categories(group: Column, column: Column) -> bool:
    """Return whether `group` has the categories of `column`.

    Bins and periods do not qualify: their null group also holds the rows that are outside the declared range.
    """
    return group.value == column.value and not group.bins and not column.bins


def _restrict_column(group: Column, is_possible: NDArray[np.bool_]) -> tuple[Column, Sequence[int]]:
    """Return `group` without its impossible values or outer bins, and the indices of the labels that remain."""
    if not group.labels:
        return group, []
    # A column with no labels would need partition selection, so at least one remains.
    indices: list[int] = np.flatnonzero(is_possible[:-1]).tolist() or [0]
    if group.bins:
        bins = group.bins[indices[0] : indices[-1] + 2]
        return msgspec.structs.replace(group, bins=bins), range(indices[0], indices[-1] + 1)
    return msgspec.structs.replace(group, values=tuple(group.values[index] for index in indices)), indices


def _find_possible_groups(groups: Sequence[Column], condition: Expr) -> NDArray[np.bool_]:
    """Return whether each group of the cross product of `groups` can have a row that satisfies `condition`."""
    shape = [Grouping.from_column(group).group_count for group in groups]
    listed_groups = [group for group in groups if group.labels]
    if not condition.args or not listed_groups:
        return np.ones(shape, bool)
    evaluator = _Evaluator()
    test_values = evaluator.choose_test_values(listed_groups, condition)
    combination_count = math.prod(map(len, test_values.values()))
    node_count = sum(1 for root in (condition, *(group.value for group in groups)) for _ in root.walk())
    if combination_count > min(MAX_COMBINATIONS, MAX_EVALUATION_COST // node_count) or len(test_values) > 16:
        return np.ones(shape, bool)
    grids = np.meshgrid(*test_values.values(), indexing="ij", sparse=True)
    evaluator.variables.update(zip(test_values, grids, strict=True))
    is_selected, *indices = np.broadcast_arrays(
        evaluator.can_equal(condition, target=True), *map(evaluator.find_group_indices, groups)
    )
    is_possible = np.zeros(shape, bool)
    is_possible[tuple(index[is_selected] for index in indices)] = True
    return is_possible


def _is_variable(expression: Expr) -> bool:
    if expression.op in _COMPARISONS:
        if expression.args[0].kind == "text" and expression.op not in ("=", "<>"):
            return True  # The codes of text have no order.
        return all(argument.op != "literal" for argument in expression.args)
    if expression.op == "truncate":
        return expression.args[0].op != "column"
    return expression.op not in _EVALUATED_OPERATORS


def _list_variables(expression: Expr) -> Iterator[Expr]:
    if _is_variable(expression):
        yield expression
    else:
        for argument in expression.args:
            yield from _list_variables(argument)


def _list_predicates(condition: Expr) -> Iterator[Expr]:
    """Yield the operands that AND, OR and NOT combine into `condition`."""
    if condition.op in ("and", "or", "not"):
        for argument in condition.args:
            yield from _list_predicates(argument)
    else:
        yield condition


def _compute_period_starts(days: Float64Array, unit: str, offset: int = 0) -> Float64Array:
    """Return the first day of the period that is `offset` periods after the one that contains each of `days`."""
    if unit == "day":
        return days + offset
    if unit == "week":
        return days - (days + 3) % 7 + 7 * offset  # Day 0 is a Thursday.
    length = _MONTHS_PER_PERIOD[unit]
    months = (
        np.nan_to_num(days).astype(np.int64).astype("datetime64[D]").astype("datetime64[M]").astype(np.int64)
    )
    starts = (months - months % length + offset * length).astype("datetime64[M]").astype("datetime64[D]")
    return np.where(np.isnan(days), np.nan, starts.astype(np.int64))


class _Evaluator:
    """Evaluates expressions on arrays of test values, which `variables` holds."""

    def __init__(self) -> None:
        self.variables: dict[Expr, Float64Array] = {}
        self._text_codes: dict[str, int] = {}

    def choose_test_values(self, groups: Sequence[Column], condition: Expr) -> dict[Expr, Float64Array]:
        """Return the test values of each variable of `groups`."""
        constants: dict[Expr, list[Scalar]] = {
            variable: [] for group in groups for variable in _list_variables(group.value)
        }
        roots = [(group.value, group.bins or group.values) for group in groups]
        roots += [(predicate, ()) for predicate in _list_predicates(condition)]
        units = set()
        for root, keys in roots:
            nodes = list(root.walk())
            units |= {str(node.value) for node in nodes if node.op == "truncate"}
            literals = [node.value for node in nodes if node.op == "literal" and node.value is not None]
            for variable in constants.keys() & set(_list_variables(root)):
                constants[variable] += [
                    *keys,
                    *literals,
                    *(option for node in nodes for option in node.options),
                ]

        test_values = {}
        for variable, values in constants.items():
            points: NDArray[Any] = self._encode_values([0, *dict.fromkeys(values)], variable)
            if variable.kind == "bool":
                points = np.array([0.0, 1.0])
            elif variable.kind == "text":
                points = np.append(points, -1)  # No constant has the code -1.
            elif variable.kind == "date":
                points = self._encode_values(
                    [_EPOCH, *(day for day in values if isinstance(day, datetime.date))], variable
                )
                starts = [_compute_period_starts(points, unit, offset) for unit in units for offset in (0, 1)]
                points = np.add.outer(np.concatenate([points, *starts]), [-1, 0, 1])
            else:
                points = np.array([np.nextafter(points, -np.inf), points, np.nextafter(points, np.inf)])
            test_values[variable] = np.append(np.unique(points), np.nan)
        return test_values

    def can_equal(self, condition: Expr, *, target: bool) -> Any:
        """Return whether `condition` equals `target` for some values of the variables that have no test values."""
        if condition.op == "not":
            return self.can_equal(condition.args[0], target=not target)
        if condition.op in ("and", "or"):
            combine = np.logical_and if (condition.op == "and") == target else np.logical_or
            return functools.reduce(
                combine, (self.can_equal(operand, target=target) for operand in condition.args)
            )
        if all(variable in self.variables for variable in _list_variables(condition)):
            return self._evaluate_expression(condition) == target
        return np.True_

    def find_group_indices(self, group: Column) -> Any:
        """Return the index of the group of each combination of test values, as `Grouping` assigns it."""
        if not group.labels:
            return np.intp(0)
        values = self._evaluate_expression(group.value)
        if group.bins:
            bin_count = len(group.bins) - 1
            indices = np.minimum(np.searchsorted(group.bins, values, side="right") - 1, bin_count - 1)
            return np.where((values >= group.bins[0]) & (values <= group.bins[-1]), indices, bin_count)
        keys, first_indices = np.unique(self._encode_values(group.values, group.value), return_index=True)
        positions = np.minimum(np.searchsorted(keys, values), len(keys) - 1)
        return np.where(keys[positions] == values, first_indices[positions], len(group.values))

    def _encode_values(self, values: Sequence[Scalar | None], expression: Expr) -> Float64Array:
        """Encode `values` of `expression`, which determines whether text is case-sensitive."""

        def encode_value(value: Scalar | None) -> float | None:
            if isinstance(value, str):
                return self._text_codes.setdefault(
                    normalize_text(value, expression.case_sensitive), len(self._text_codes)
                )
            return (value - _EPOCH).days if isinstance(value, datetime.date) else value

        return np.array(list(map(encode_value, values)), np.float64)

    def _evaluate_expression(self, expression: Expr) -> Any:
        if _is_variable(expression):
            return self.variables[expression]
        if expression.op == "literal":
            return self._encode_values([expression.value], expression)[0]
        return self._apply_operator(expression, list(map(self._evaluate_expression, expression.args)))

    def _apply_operator(self, expression: Expr, arguments: list[Any]) -> Any:
        operand = arguments[0]
        match expression.op:
            case "number":
                return operand
            case "not":
                return 1 - operand
            case "is_null":
                return np.isnan(operand).astype(np.float64)
            case "truncate":
                return _compute_period_starts(operand, str(expression.value))
            case "declared":
                return np.where(
                    np.isin(operand, self._encode_values(expression.options, expression)), operand, np.nan
                )
            case "in":
                is_member = np.isin(operand, self._encode_values(expression.options, expression.args[0]))
                return np.where(np.isnan(operand), np.nan, is_member)
            case "and" | "or":
                # In three-valued logic, null lies between false and true.
                combine: np.ufunc = np.minimum if expression.op == "and" else np.maximum
                truth = combine.reduce(np.nan_to_num(np.broadcast_arrays(*arguments), nan=0.5))
                return np.where(truth == 0.5, np.nan, truth)
            case "coalesce":
                return functools.reduce(lambda left, right: np.where(np.isnan(left), right, left), arguments)
            case "case":
                return np.select([value == 1 for value in arguments[:-1:2]], arguments[1::2], arguments[-1])
        is_null = np.isnan(operand) | np.isnan(arguments[1])
        return np.where(is_null, np.nan, _COMPARISONS[expression.op](*arguments))
