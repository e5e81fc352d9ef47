"""Translates GROUP BY and aggregate functions.

Over different people's rows, they are a measurement. Within each person, and over public or noisy rows, they are an
ordinary operator.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import msgspec
from sqlglot import exp

from veilsum.analyses.query.calls import CallBuilder
from veilsum.analyses.query.measurements import MeasurementBuilder
from veilsum.analyses.query.scopes import Scope
from veilsum.analyses.query.views import UNIT_KEY, Field, View
from veilsum.errors import QueryError
from veilsum.sql import expressions
from veilsum.sql.expressions import Column, Expr, build_constant, build_literal
from veilsum.sql.parser import Node, format_node, reject_node, require_only_arguments
from veilsum.sql.relations import GroupBy, SortKey

MAX_GROUPINGS = 16
MAX_GROUPING_SETS = 16

type _GroupingSet = frozenset[int]  # indices of GROUP BY expressions


class GroupedScope(Scope):
    """The rows after GROUP BY, in which an expression can read only its keys and aggregates.

    Attributes:
        keys: The column of each GROUP BY expression.
        is_measured: Whether the groups are a measurement.
        prefers_aliases: Whether an alias hides a column that is only part of a key, as in DuckDB's HAVING.
    """

    def __init__(
        self,
        scope: Scope,
        view: View,
        groups: Sequence[Column],
        results: dict[int, Column],
        subquery_indices: dict[Node, int],
        *,
        is_measured: bool,
    ) -> None:
        """The fields of `view` are the keys. `results` has the column of each aggregate, by the id of its node.

        `subquery_indices` has the index in `groups` of each expression that has a subquery.
        """
        super().__init__(scope.translation, view, scope.outer, scope.translate_subquery)
        self.aliases = scope.aliases
        self.windows = scope.windows
        self.keys = [field.column for field in view.fields]
        self.is_measured = is_measured
        self.prefers_aliases = False
        self._input = scope
        self._groups = groups
        self._results = results
        self._subquery_indices = subquery_indices

    def has_name(self, node: exp.Column) -> bool:
        return self._input.has_name(node)

    def resolve_node(self, node: Node) -> Column | None:
        if id(node) in self._results:
            return self._results[id(node)]
        if self._subquery_indices and (index := self._subquery_indices.get(node.unnest())) is not None:
            return self.keys[index]
        if isinstance(node, exp.Func | exp.Binary) and (key := self._find_key(node)):
            hides_key = self.prefers_aliases and any(
                not self._find_key(column) and self.find_alias(column) for column in node.find_all(exp.Column)
            )
            return None if hides_key else key
        return super().resolve_node(node)

    def resolve_name(self, node: exp.Column) -> Column:
        if column := self._find_key(node) or self.find_alias(node):
            return column
        column = self._input.resolve_name(node)
        if not self.has_name(node):  # it belongs to the outer query
            return column
        if self.is_measured and not self.prefers_aliases and node.find_ancestor(exp.Order) is None:
            raise QueryError(
                f"{column.name} is a raw column, which is never released unless you GROUP BY it. Or aggregate it."
            )
        raise QueryError(
            f"{format_node(node)} is not in the result of GROUP BY, which is all that SELECT, HAVING and ORDER BY "
            "can see. Use an aggregate of it, or add it to GROUP BY."
        )

    def _find_key(self, node: Node) -> Column | None:
        if node.find(exp.Select, exp.AggFunc, exp.Window) or not all(
            map(self.has_name, node.find_all(exp.Column))
        ):
            return None
        try:
            index = find_group_index(self._input.convert(node), self._groups)
        except QueryError:
            return None
        return None if index is None else self.keys[index]


def list_aggregates(node: Node) -> Iterator[Node]:
    """Yield the aggregate calls in the expression `node` in written order, except in subqueries and windows' own."""
    pending = [node]
    while pending:
        node = pending.pop()
        children = list(node.iter_expressions())
        if isinstance(node, exp.Window):
            function = node.this.this if isinstance(node.this, exp.Filter) else node.this
            children = [
                *function.iter_expressions(),
                *(child for child in children if child is not node.this),
            ]
        elif isinstance(node, exp.AggFunc | exp.Filter | exp.WithinGroup):
            yield node
            continue
        if not isinstance(node, exp.Query):
            pending += reversed(children)


def resolve_position(position: exp.Literal, outputs: Sequence[Node]) -> Node:
    """Return the expression at the one-based `position` in the SELECT list `outputs`."""
    if position.is_string or position.this not in map(str, range(1, len(outputs) + 1)):
        reject_node(position, f"Give a column, or one of the positions from 1 to {len(outputs)}.")
    expression: Node = outputs[int(position.this) - 1].unalias()
    return expression


def find_group_index(column: Column, groups: Sequence[Column]) -> int | None:
    """Return the index of the element of `groups` that has the same expression and bins as `column`, if any."""
    return next(
        (
            index
            for index, group in enumerate(groups)
            if (group.value, group.bins) == (column.value, column.bins)
        ),
        None,
    )


def group_rows(
    scope: Scope, clause: Node | None, outputs: Sequence[Node], nodes: Sequence[Node]
) -> GroupedScope:
    """Apply the GROUP BY `clause` of the SELECT list `outputs`, and compute the aggregates `nodes`."""
    groups, grouping_sets, subquery_indices = _parse_group_by(scope, clause, outputs)
    translation = scope.translation
    is_correlated = not all(map(scope.view.can_evaluate, scope.view.conditions))
    is_measured = (
        scope.view.is_private
        and not is_correlated
        and not any(translation.get_key_class(group.value) for group in groups)
    )
    calls = [node for node in nodes if not isinstance(node, exp.Grouping)]
    has_subtotals = grouping_sets != [frozenset(range(len(groups)))]
    if has_subtotals and (is_correlated or (scope.view.is_private and not is_measured)):
        raise QueryError("ROLLUP, CUBE and GROUPING SETS cannot have a person's key. Group by categories.")
    if is_measured:
        builder = MeasurementBuilder(scope, groups, is_additive=has_subtotals)
        columns = list(map(builder.convert_call, calls))
        view = builder.finish()
        if has_subtotals:
            views = [_sum_groups(scope, view, indices, builder.measured_columns) for indices in grouping_sets]
            view, totals = _unite_grouping_sets(scope, views, grouping_sets, len(groups))
            replacements = {
                old.value: new.value for old, new in zip(builder.measured_columns, totals, strict=False)
            }
            columns = [
                msgspec.structs.replace(column, value=column.value.substitute(replacements))
                for column in columns
            ]
            flags = totals[len(builder.measured_columns) :]
    else:
        views = [_group_exactly(scope, groups, indices, calls) for indices in grouping_sets]
        view = replace(views[0], fields=views[0].fields[: len(groups)])
        columns = [field.column for field in views[0].fields[len(groups) :]]
        if has_subtotals:
            view, totals = _unite_grouping_sets(scope, views, grouping_sets, len(groups))
            columns, flags = totals[: len(calls)], totals[len(calls) :]
    if not has_subtotals:
        flags = [build_constant(0)] * len(groups)
    results = {
        id(node): msgspec.structs.replace(column, name=column.name or format_node(node))
        for node, column in zip(calls, columns, strict=True)
    }
    results |= {
        id(node): _convert_grouping(scope, node, groups, flags)
        for node in nodes
        if isinstance(node, exp.Grouping)
    }
    return GroupedScope(scope, view, groups, results, subquery_indices, is_measured=is_measured)


def _parse_group_by(
    scope: Scope, clause: Node | None, outputs: Sequence[Node]
) -> tuple[list[Column], list[_GroupingSet], dict[Node, int]]:
    groups: list[Column] = []
    subquery_indices: dict[
        Node, int
    ] = {}  # each conversion of a subquery gives new columns, so its text is compared

    def find_indices(node: Node) -> _GroupingSet:
        if isinstance(node, exp.Tuple):
            return frozenset().union(*map(find_indices, node.expressions))
        node = resolve_position(node, outputs) if isinstance(node, exp.Literal) else node
        column = scope.convert(node)
        if (index := find_group_index(column, groups)) is None:
            index = len(groups)
            groups.append(column)
        if len(groups) > MAX_GROUPINGS:
            raise QueryError(f"GROUP BY takes at most {MAX_GROUPINGS} columns. Use fewer.")
        if (definition := _expand_alias(scope, node)).find(exp.Select):
            subquery_indices[definition.unnest()] = index
        return frozenset([index])

    nodes = []
    if clause is not None:
        require_only_arguments(clause, ("expressions", "all"))
        nodes = list(clause.expressions)
        if clause.args.get("all"):
            nodes += [
                node.unalias() for node in outputs if not any(list_aggregates(node)) and node.find(exp.Column)
            ]
    grouping_sets: list[_GroupingSet] = [frozenset()]
    for node in nodes:
        grouping_sets = [
            old | new
            for old, new in itertools.product(grouping_sets, _list_grouping_sets(node, find_indices))
        ]
        if not 0 < len(grouping_sets) <= MAX_GROUPING_SETS:
            raise QueryError(f"GROUP BY may have from 1 to {MAX_GROUPING_SETS} grouping sets.")
    return groups, grouping_sets, subquery_indices


def _expand_alias(scope: Scope, node: Node) -> Node:
    """Return the expression of the SELECT list that `node` names, or else `node`."""
    is_alias = isinstance(node, exp.Column) and not node.table and not scope.has_name(node)
    return scope.aliases.get(expressions.normalize_name(node.name), node) if is_alias else node


def _list_grouping_sets(node: Node, find_indices: Callable[[Node], _GroupingSet]) -> list[_GroupingSet]:
    """Return the grouping sets of one term of GROUP BY, or more than `MAX_GROUPING_SETS` of them."""
    if not isinstance(node, exp.Rollup | exp.Cube | exp.GroupingSets):
        return [find_indices(node)]
    members = list(map(find_indices, node.expressions[: MAX_GROUPING_SETS + 1]))
    if isinstance(node, exp.GroupingSets):
        return members
    sizes = range(len(members), -1, -1)
    if isinstance(node, exp.Rollup):
        return [frozenset().union(*members[:size]) for size in sizes]
    subsets = (subset for size in sizes for subset in itertools.combinations(members, size))
    return [frozenset().union(*subset) for subset in itertools.islice(subsets, MAX_GROUPING_SETS + 1)]


def _group_exactly(
    scope: Scope, groups: Sequence[Column], indices: _GroupingSet, nodes: Sequence[Node]
) -> View:
    """Return a view whose fields are `groups`, null unless in `indices`, and then the aggregates `nodes`."""
    builder = CallBuilder(scope.translation, scope.view)
    columns = [builder.convert_call(node, scope.convert) for node in nodes]
    return _build_group_by(scope, scope.view, groups, indices, builder, columns)


def _sum_groups(scope: Scope, view: View, indices: _GroupingSet, columns: Sequence[Column]) -> View:
    """Return a view whose fields are the keys of the measured `view`, null unless in `indices`, and `columns`' sums."""
    if len(indices) == len(view.fields):
        return replace(view, fields=(*view.fields, *(Field(column.name, column) for column in columns)))
    builder = CallBuilder(scope.translation, view)
    return _build_group_by(
        scope,
        view,
        [field.column for field in view.fields],
        indices,
        builder,
        list(map(builder.add_sum, columns)),
    )


def _build_group_by(
    scope: Scope,
    view: View,
    groups: Sequence[Column],
    indices: _GroupingSet,
    builder: CallBuilder,
    columns: Sequence[Column],
) -> View:
    translation = scope.translation
    correlation = scope.separate_correlation(view)
    definitions = []
    keys = []
    order = []
    for index, group in enumerate(groups):
        if index not in indices:
            keys.append(Column(group.name, Expr("literal", group.value.kind)))
            continue
        reference, key = translation.create_copy(group)
        definitions.append((str(reference.value), group.value))
        keys.append(key)
        if group.value in translation.sort_values:
            translation.sort_values[key.value] = builder.add_call("min", translation.sort_values[group.value])
        order.append(SortKey(translation.sort_values.get(key.value, reference)))
    outer_keys = [translation.create_copy(Column("", key))[0] for key in correlation.keys]
    definitions += [(str(key.value), value) for key, value in zip(outer_keys, correlation.keys, strict=True)]
    is_empty = None
    if view.is_empty and indices:
        all_empty = builder.add_call("min", Expr("number", "number", (view.is_empty,)))
        is_empty = Expr("=", "bool", (all_empty, build_literal(1)))
    other_keys = [
        groups[index].value for index in indices if translation.get_key_class(groups[index].value) != UNIT_KEY
    ]
    is_per_unit = len(other_keys) < len(indices) and all(
        key.get_column_names() <= translation.unit_attributes for key in other_keys
    )
    if is_per_unit:
        translation.unit_attributes.update(dict(definitions), (call.name for call in builder.calls))
    return View(
        GroupBy(correlation.view.rows, tuple(definitions), tuple(builder.calls)),
        tuple(Field(column.name, column) for column in (*keys, *columns)),
        tuple(correlation.build_conditions(outer_keys)),
        max_rows=1 if is_per_unit else view.max_rows,
        unique=frozenset([keys[min(indices)].value] if len(definitions) == len(indices) == 1 else []),
        order=tuple(order),
        is_empty=is_empty,
        is_single_row=not indices,
    )


def _unite_grouping_sets(
    scope: Scope, views: Sequence[View], grouping_sets: Sequence[_GroupingSet], key_count: int
) -> tuple[View, list[Column]]:
    """Return the union of `views` with only its keys, and its other columns followed by each key's GROUPING flag."""
    flagged = [
        replace(
            view,
            fields=(
                *view.fields,
                *(Field("", build_constant(int(index not in indices))) for index in range(key_count)),
            ),
        )
        for view, indices in zip(views, grouping_sets, strict=True)
    ]
    union = scope.translation.build_union(flagged)
    return replace(union, fields=union.fields[:key_count]), [
        field.column for field in union.fields[key_count:]
    ]


def _convert_grouping(scope: Scope, node: Node, groups: Sequence[Column], flags: Sequence[Column]) -> Column:
    """Return GROUPING(…), which has one bit for each argument that a row is not grouped by."""
    result = build_constant(0)
    for argument in node.expressions[:MAX_GROUPINGS]:
        if (index := find_group_index(scope.convert(argument), groups)) is None:
            reject_node(node, "Its arguments must be in GROUP BY.")
        doubled = expressions.build_arithmetic("*", result, build_constant(2))
        result = expressions.build_arithmetic("+", doubled, flags[index])
    return msgspec.structs.replace(result, name=format_node(node))
