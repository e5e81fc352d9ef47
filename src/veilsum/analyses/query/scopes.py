"""Resolves the names, subqueries and window functions in the expressions of one SELECT.

A subquery becomes a join to the rows of its outer query, and a window function becomes a further column.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, NoReturn

import msgspec
from sqlglot import exp

from veilsum.aggregates.relational import get_constant_name
from veilsum.analyses.query import joins
from veilsum.analyses.query.calls import MAX_OFFSET, CallBuilder, restrict_column
from veilsum.analyses.query.views import Constant, Field, Translation, View
from veilsum.errors import QueryError, suggest_name
from veilsum.results.table import INTERVAL_SUFFIXES
from veilsum.sql import expressions, functions, relations
from veilsum.sql.expressions import Column, Expr, build_constant, build_literal, normalize_name
from veilsum.sql.parser import Node, convert_expression, format_node, reject_node, require_only_arguments
from veilsum.sql.relations import GroupBy, InnerJoin, Join, JoinKind, SortKey, Window

# Translates a subquery, whose expressions may read the columns of the given scope.
type SubqueryTranslator = Callable[[Node, Scope], View]


class Correlation(NamedTuple):
    """The rows of a subquery, apart from the conditions that read its outer query.

    Attributes:
        view: The rows.
        keys: The expressions whose values select the rows that belong to one row of the outer query.
        build_conditions: Given columns with the values of `keys`, returns the conditions on the outer query.
    """

    view: View
    keys: list[Expr]
    build_conditions: Callable[[Sequence[Expr]], list[Expr]]


class _ExistenceTest(NamedTuple):
    """EXISTS or IN over the rows of `view`. For IN, `pairs` has each left operand with its column of `view`."""

    view: View
    pairs: list[tuple[Column, Column]]

    @property
    def equalities(self) -> list[Expr]:
        """The conditions under which a row of `view` matches."""
        return [expressions.build_comparison("=", *pair).value for pair in self.pairs]


class Scope:
    """The rows that the expressions of a SELECT see.

    Attributes:
        view: The rows. Subqueries and window functions add columns to its relation.
        outer: The scope of the enclosing query, if this one is in an expression.
        aliases: The expressions of the SELECT list, by normalized alias.
        windows: The definitions in the WINDOW clause, by normalized name.
    """

    def __init__(
        self,
        translation: Translation,
        view: View,
        outer: Scope | None,
        translate_subquery: SubqueryTranslator,
    ) -> None:
        self.translation = translation
        self.view = view
        self.outer = outer
        self.translate_subquery = translate_subquery
        self.aliases: dict[str, Node] = {}
        self.windows: dict[str, Node] = {}
        self._converted: dict[int, tuple[Node, Column]] = {}  # by node id; the node keeps its id in use
        self._open_aliases: set[str] = set()

    def convert(self, node: Node, *, clip: bool = False) -> Column:
        """Convert the expression `node`. `clip` is as for `convert_expression`."""
        # Published queries, such as TPC-H's, list values that the data lacks.
        warnings = self.translation.warnings if self.translation.config.tables else None
        return convert_expression(node, {}, clip=clip, resolve=self.resolve_node, warnings=warnings)

    def convert_condition(self, node: Node) -> Expr:
        """Convert the Boolean expression `node`."""
        return expressions.coerce_type(self.convert(node), "bool").value

    def apply_filter(self, node: Node) -> None:
        """Keep the rows that satisfy `node`. Terms with a subquery come last, so that they see fewer rows."""
        for term in sorted(list_terms(node), key=lambda term: term.find(exp.Select) is not None):
            is_negated = isinstance(term, exp.Not)
            test = term.this.unnest() if is_negated else term
            if _is_existence_test(test):
                self._apply_existence_test(test, is_negated=is_negated)
            else:
                condition = self.convert_condition(term)
                self.view = self.view.add_conditions([condition])

    def convert_sort_keys(self, term: Node, column: Column) -> list[SortKey]:
        """Return the keys for the ORDER BY `term`, whose value is `column`."""
        require_only_arguments(term, ("this", "desc", "nulls_first"))
        value = self.translation.sort_values.get(column.value, column.value)
        keys = [SortKey(value, bool(term.args.get("desc")), bool(term.args.get("nulls_first")))]
        # SQL would not return a group that is empty, so one that appears to be sorts last.
        if self.view.is_empty and any(node in self.translation.intervals for node in value.walk()):
            keys.insert(0, SortKey(self.view.is_empty))
        return keys

    def find_field(self, node: exp.Column) -> Field | None:
        """Return the field of this scope that `node` names, if any."""
        name, table = normalize_name(node.name), normalize_name(node.table)
        fields = [
            field
            for field in self.view.fields
            if normalize_name(field.name) == name and (field.table == table if table else not field.is_hidden)
        ]
        if table and not fields:  # a column may have a dot in its name, as R writes: body.mass
            return self.find_field(exp.column(f"{node.table}.{node.name}", quoted=True))
        if len(fields) > 1:
            options = " or ".join(f"{field.table}.{field.name}" for field in fields[:3])
            raise QueryError(f"{format_node(node)} is ambiguous. Write {options}.")
        return fields[0] if fields else None

    def find_alias(self, node: Node) -> Column | None:
        """Return the output that `node` names, or the end of its interval for a name such as n_low."""
        if not isinstance(node, exp.Column) or node.table:
            return None
        name = normalize_name(node.name)
        for index, suffix in enumerate(INTERVAL_SUFFIXES):
            alias = name.removesuffix(suffix)
            if name.endswith(suffix) and alias in self.aliases and alias not in self._open_aliases:
                self._open_aliases.add(alias)
                try:
                    column = self._convert_once(self.aliases[alias], self.convert)
                finally:
                    self._open_aliases.remove(alias)
                if not suffix:
                    return msgspec.structs.replace(column, name=node.name)
                if interval := self.translation.derive_interval(column.value):
                    return Column(node.name, interval.parts[index - 1])
        return None

    def resolve_node(self, node: Node) -> Column | None:
        """Convert `node` if its meaning depends on this scope."""
        if isinstance(node, exp.Column):
            return self.resolve_name(node)
        if isinstance(node, exp.Window):
            return self._convert_once(node, self._convert_window)
        if _is_existence_test(node):
            return self._convert_once(node, self._convert_existence_test)
        if isinstance(node, exp.Subquery):
            return self._convert_once(node, self._convert_scalar_subquery)
        return None

    def resolve_name(self, node: exp.Column) -> Column:
        """Return the column, the alias or the outer query's column that `node` names."""
        if not isinstance(node.this, exp.Identifier):
            reject_node(node, "Name a declared column.")
        if field := self.find_field(node):
            return field.column
        if column := self.find_alias(node):
            return column
        scope = self.outer
        while scope:
            if scope.has_name(node):
                return scope.resolve_name(node)
            scope = scope.outer
        if node.db:
            reject_node(node, 'Name a declared column. Put a name that has several dots in "quotes".')
        tables = {field.table for field in self.view.fields}
        if node.table and normalize_name(node.table) not in tables:
            reject_node(node, f"No table in FROM has that name. {suggest_name(node.table, tables)}")
        hint = " Text goes in 'single quotes'." if node.this.quoted else ""
        names = [
            field.name
            for field in self.view.fields
            if field.table == normalize_name(node.table) or not node.table
        ]
        raise QueryError(
            f"The study declares no column {node.name!r:.60}. {suggest_name(node.name, names)}{hint}"
        )

    def has_name(self, node: exp.Column) -> bool:
        """Return whether `node` names a column of this scope's FROM clause."""
        return self.find_field(node) is not None

    def separate_correlation(self, view: View) -> Correlation:
        """Separate the conditions of `view`, which has rows of this scope, that read the outer query."""
        if all(map(view.can_evaluate, view.conditions)):
            return Correlation(view, [], lambda _: [])
        assert self.outer is not None
        conditions = relations.split_conjuncts(view.conditions)
        correlated = [condition for condition in conditions if not view.can_evaluate(condition)]
        inner = replace(view, conditions=tuple(filter(view.can_evaluate, conditions)))
        outer = self.outer.view
        if not all(view.can_evaluate(node) or outer.can_evaluate(node) for node in _list_columns(correlated)):
            _reject_distant_correlation()
        if view.is_private:
            self.outer.require_own_rows(view, correlated)
        pairs = [
            (key, value)
            for key, value in joins.list_equalities(correlated)
            if view.can_evaluate(key) and outer.can_evaluate(value)
        ]
        if len(pairs) == len(correlated):
            return Correlation(
                inner,
                [key for key, _ in pairs],
                lambda keys: [
                    Expr("=", "bool", (key, pair[1])) for key, pair in zip(keys, pairs, strict=True)
                ],
            )

        # Other conditions are evaluated for each distinct combination of the outer query's values.
        values = [node for node in _list_columns(correlated) if not view.can_evaluate(node)]
        copies = [self.translation.create_copy(Column("", value))[0] for value in values]
        outer_rows = relations.build_filter(
            outer.relation, list(filter(outer.can_evaluate, outer.conditions))
        )
        combinations = GroupBy(
            outer_rows,
            tuple((str(copy.value), value) for copy, value in zip(copies, values, strict=True)),
            (),
        )
        replacements = dict(zip(values, copies, strict=True))
        inner = replace(inner, relation=InnerJoin((inner.relation, combinations)))
        return Correlation(
            inner.add_conditions(condition.substitute(replacements) for condition in correlated),
            copies,
            lambda keys: [
                functions.build_is_not_distinct(Column("", key), Column("", value)).value
                for key, value in zip(keys, values, strict=True)
            ],
        )

    def require_own_rows(self, subquery: View, conditions: Sequence[Expr]) -> None:
        """Raise QueryError unless `conditions` match each row of this scope with its own unit's rows of `subquery`."""
        if not self.view.is_private:
            raise QueryError(
                "A subquery matches public rows with everyone's rows, so one person could change the result "
                "without limit. Join the private table, and GROUP BY the public one."
            )
        joins.require_same_unit(self.translation, [self.view, subquery], conditions)

    def limit_rows(self, view: View, offset: int, count: int | None) -> View:
        """Return `count` rows of `view` after the first `offset`, for each row of the outer query."""
        if view.is_single_row and not offset and count != 0:
            return view
        correlation = self.separate_correlation(view)
        if view.is_private and not correlation.keys:
            reject_person_rows("LIMIT picks some people's rows over others'")
        numbered, number = self.translation.number_rows(correlation.view, correlation.keys)
        conditions = [
            Expr(">", "bool", (number, build_literal(offset))),
            *correlation.build_conditions(correlation.keys),
        ]
        if count is not None:
            conditions.append(Expr("<=", "bool", (number, build_literal(offset + count))))
        is_single_row = view.is_single_row or count in (0, 1)
        return replace(
            numbered.add_conditions(conditions), is_single_row=is_single_row, order=(SortKey(number),)
        )

    def create_constant(self, view: View, column: Column, text: str) -> Column:
        """Return `column` of the noisy `view`, which has at most one row, as a constant of later measurements."""
        if column.value.kind != "number":
            raise QueryError(
                f"{text} is not a number, so private rows cannot be compared with it. Run it first, and "
                "write its result into the query."
            )
        name = get_constant_name(len(self.translation.constants))
        self.translation.constants.append(Constant(view.rows, column.value, text))
        return Column(text, Expr("column", "number", value=name), column.bounds)

    def _convert_once(self, node: Node, convert: Callable[[Node], Column]) -> Column:
        if id(node) not in self._converted:
            column = convert(node)
            self._converted[id(node)] = (
                node,
                msgspec.structs.replace(column, name=column.name or format_node(node)),
            )
        return self._converted[id(node)][1]

    def _join_subquery(self, kind: JoinKind, subquery: View) -> None:
        """Join `subquery`, whose conditions may read this scope's rows."""
        if self.view.is_private and subquery.is_noisy:
            reject_noisy_join()
        if subquery.is_private:
            self.require_own_rows(subquery, subquery.conditions)
        columns = _list_columns(subquery.conditions)
        if not all(self.view.can_evaluate(node) or subquery.can_evaluate(node) for node in columns):
            _reject_distant_correlation()
        self.view = replace(
            self.view, relation=Join(kind, self.view.relation, subquery.relation, subquery.conditions)
        )

    def _translate_existence_test(self, node: Node, *, allows_tuple: bool = False) -> _ExistenceTest:
        require_only_arguments(node, ("this", "query"))
        is_exists = isinstance(node, exp.Exists)
        operand_nodes = [] if is_exists else [node.this]
        if not is_exists and isinstance(node.this, exp.Tuple):
            if not allows_tuple or not node.this.expressions:
                reject_node(
                    node, "IN compares several columns only as a term of WHERE, with no NOT. Use EXISTS."
                )
            operand_nodes = node.this.expressions
        operands = list(map(self.convert, operand_nodes))
        view = self.translate_subquery(node.this if is_exists else node.args["query"], self)
        if view.is_empty:
            view = view.add_conditions([Expr("not", "bool", (view.is_empty,))])
        if operands and len(operands) != len(view.visible_fields):
            reject_node(node, f"Its subquery must have {len(operands)} column(s).")
        values = [field.column for field in view.visible_fields]
        return _ExistenceTest(view, list(zip(operands, values, strict=False)))

    def _apply_existence_test(self, node: Node, *, is_negated: bool) -> None:
        test = self._translate_existence_test(node, allows_tuple=not is_negated)
        if _is_aggregate_row(test.view):
            conditions = [self._test_aggregate_row(test).value]
        else:
            self._join_subquery("anti" if is_negated else "semi", test.view.add_conditions(test.equalities))
            conditions = [self._build_unknown_condition(test)] if is_negated and test.pairs else []
        self.view = self.view.add_conditions(
            Expr("not", "bool", (condition,)) if is_negated else condition for condition in conditions
        )

    def _convert_existence_test(self, node: Node) -> Column:
        test = self._translate_existence_test(node)
        if _is_aggregate_row(test.view):
            return self._test_aggregate_row(test)
        (count,) = self._join_counts(test.view.add_conditions(test.equalities), [build_constant(1)])
        exists = expressions.build_comparison(">", count, build_constant(0))
        if not test.pairs:
            return exists
        return expressions.build_conditional(
            [build_constant(True), expressions.NULL, build_constant(False)],
            [exists.value, self._build_unknown_condition(test)],
        )

    def _build_unknown_condition(self, test: _ExistenceTest) -> Expr:
        """Return the condition under which IN is null, and not false, if no row of its subquery matches."""
        ((operand, value),) = test.pairs
        is_null = Expr("is_null", "bool", (operand.value,))
        key_class = self.translation.get_key_class(operand.value)
        if test.view.is_private and key_class and key_class == self.translation.get_key_class(value.value):
            return is_null  # a row with a null key may be another person's, so it must have no effect
        if not test.view.can_evaluate(value.value):
            raise QueryError(
                "The SELECT list of a subquery after IN cannot read the outer query. Use EXISTS."
            )
        row_count, value_count = self._join_counts(test.view, [build_constant(1), value])
        has_rows = expressions.build_comparison(">", row_count, build_constant(0)).value
        has_nulls = expressions.build_comparison(">", row_count, value_count).value
        return Expr("or", "bool", (has_nulls, Expr("and", "bool", (is_null, has_rows))))

    def _join_counts(self, view: View, columns: Sequence[Column]) -> list[Column]:
        """Return, for each row of this scope, the number of non-null values of `columns` in the subquery `view`."""
        correlation = Scope(self.translation, view, self, self.translate_subquery).separate_correlation(view)
        builder = CallBuilder(self.translation, correlation.view)
        counts = list(map(builder.add_count, columns))
        keys = [self.translation.create_copy(Column("", key))[0] for key in correlation.keys]
        named_keys = tuple((str(key.value), value) for key, value in zip(keys, correlation.keys, strict=True))
        grouped = View(GroupBy(correlation.view.rows, named_keys, tuple(builder.calls)), ())
        self._join_correlated(grouped.add_conditions(correlation.build_conditions(keys)))
        return counts

    def _test_aggregate_row(self, test: _ExistenceTest) -> Column:
        """Return the result of `test`, whose subquery is an aggregate with no GROUP BY."""
        having = self._join_aggregate_row(test.view)
        result = Column("", relations.build_conjunction(test.equalities) or build_literal(True))
        return expressions.build_conditional([result, build_constant(False)], [having]) if having else result

    def _join_aggregate_row(self, view: View) -> Expr | None:
        """Left-join the aggregate `view`, which has no GROUP BY, and return its HAVING condition.

        It has a row even for no input, which the join fills with nulls. HAVING must therefore follow the join.
        """
        assert isinstance(view.relation, GroupBy)
        key_names = dict(view.relation.keys).keys()
        correlated = tuple(term for term in view.conditions if key_names & term.get_column_names())
        having = [term for term in view.conditions if term not in correlated]
        self._join_correlated(replace(view, conditions=correlated))
        if not all(map(self.view.can_evaluate, having)):
            _reject_distant_correlation()
        return relations.build_conjunction(having)

    def _convert_scalar_subquery(self, node: Node) -> Column:
        view = self.translate_subquery(node, self)
        column = _get_only_column(view, node)
        if (
            not view.is_single_row
        ):  # SQL would raise an error for several rows, which would depend on the data
            if view.is_private:
                self.require_own_rows(view, view.conditions)
            view = Scope(self.translation, view, self, self.translate_subquery).limit_rows(view, 0, 1)
        if view.is_noisy and self.view.is_private:
            if not all(map(view.can_evaluate, view.conditions)):
                reject_noisy_join()
            return self.create_constant(view, column, format_node(node))
        if _is_aggregate_row(view):
            column = restrict_column(column, self._join_aggregate_row(view))
        else:
            if not view.can_evaluate(column.value):
                reject_node(node, "Its result may read the outer query only beside an aggregate.")
            stored = self.translation.store_fields(replace(view, conditions=()))
            view, column = stored.add_conditions(view.conditions), _get_only_column(stored, node)
            self._join_correlated(view)
        for value, interval in self.translation.intervals.items():
            if view.can_evaluate(value):  # every outer row gets the same error
                self.translation.intervals[value] = interval._replace(is_independent=False)
        return msgspec.structs.replace(column, name="", nullable=True)

    def _join_correlated(self, view: View) -> None:
        """Left-join `view`, which has at most one row for each row of this scope."""
        is_decorrelated = any(
            condition.op == "coalesce" and not view.can_evaluate(condition) for condition in view.conditions
        )
        if (
            is_decorrelated and view.is_private and self.view.is_private
        ):  # `separate_correlation` has checked its keys
            self.view = replace(
                self.view, relation=Join("left", self.view.relation, view.relation, view.conditions)
            )
        else:
            self._join_subquery("left", view)

    def _convert_window(self, node: Node) -> Column:
        require_only_arguments(node, ("this", "partition_by", "order", "spec", "alias", "over"))
        clauses = dict(node.args)
        if node.alias:
            if normalize_name(node.alias) not in self.windows:
                reject_node(node, f"The WINDOW clause does not define {node.alias!r:.60}.")
            clauses = self.windows[normalize_name(node.alias)].args | {
                key: value for key, value in clauses.items() if value
            }
        partition = tuple(self.convert(term).value for term in clauses.get("partition_by") or ())
        terms = clauses["order"].expressions if clauses.get("order") else ()
        order = tuple(key for term in terms for key in self.convert_sort_keys(term, self.convert(term.this)))
        if self.view.is_private and not any(map(self.translation.get_key_class, partition)):
            self.translation.reject_mixed_units(
                f"{format_node(node)} reads the rows of different people",
                "Add {id} to its PARTITION BY, or apply it to the result of a GROUP BY.",
            )
        builder = CallBuilder(self.translation, self.view, is_window=True)
        column = builder.convert_call(node.this, self.convert)
        if not all(map(self.view.can_evaluate, self.view.conditions)):
            reject_node(node, "A correlated subquery cannot have a window function. Move it to a CTE.")
        frame = _parse_frame(clauses.get("spec"))
        if isinstance(
            node.this, exp.Rank | exp.DenseRank
        ):  # they ignore a frame, which would break their ties
            frame = None
        elif isinstance(node.this, exp.LastValue) and frame is None and not order:  # all rows are peers
            frame = (None, None)
        window = Window(self.view.rows, tuple(builder.calls), partition, order, frame)
        self.view = replace(
            self.view, relation=window, conditions=(), filters=(*self.view.filters, *self.view.conditions)
        )
        return column


def list_terms(node: Node) -> list[Node]:
    """Return the operands that AND combines into `node`."""
    node = node.unnest() if isinstance(node, exp.Paren) and not isinstance(node.this, exp.Subquery) else node
    return list(node.flatten()) if isinstance(node, exp.And) else [node]


def reject_person_rows(problem: str) -> NoReturn:
    """Raise the error for a query whose result would have a row for each person."""
    raise QueryError(
        f"{problem}, which would reveal individuals. Aggregate over people: for the largest values, use "
        "SELECT QUANTILE(x, 0.99) FROM (…), or GROUP BY a category and then ORDER BY and LIMIT."
    )


def reject_noisy_join() -> NoReturn:
    """Raise the error for private rows that are matched with a noisy table."""
    raise QueryError(
        "Private rows can be compared with one noisy number, but not joined to a noisy table. Run the subquery "
        "first, and write its results into the query with CASE or IN."
    )


def _reject_distant_correlation() -> NoReturn:
    raise QueryError("A subquery may read only the query directly around it. Join the tables instead.")


def _is_aggregate_row(view: View) -> bool:
    return view.is_single_row and isinstance(view.relation, GroupBy)


def _is_existence_test(node: Node) -> bool:
    return isinstance(node, exp.Exists) or (isinstance(node, exp.In) and bool(node.args.get("query")))


def _list_columns(conditions: Sequence[Expr]) -> list[Expr]:
    return list(
        dict.fromkeys(node for condition in conditions for node in condition.walk() if node.op == "column")
    )


def _get_only_column(view: View, node: Node) -> Column:
    if len(view.visible_fields) != 1:
        reject_node(node, "Its subquery must have one column.")
    return view.visible_fields[0].column


def _parse_frame(spec: Node | None) -> tuple[int | None, int | None] | None:
    if spec is None:
        return None
    require_only_arguments(spec, ("kind", "start", "start_side", "end", "end_side"))
    offsets: list[int | None] = []
    for key in ("start", "end"):
        bound = spec.args.get(key) or "CURRENT ROW"
        sign = -1 if str(spec.args.get(f"{key}_side")).upper() == "PRECEDING" else 1
        if (
            isinstance(bound, exp.Literal)
            and bound.this.isdecimal()
            and len(bound.this) < len(str(MAX_OFFSET))
        ):
            offsets.append(sign * int(bound.this))
        elif bound == "CURRENT ROW" or (bound == "UNBOUNDED" and (sign < 0) == (key == "start")):
            offsets.append(None if bound == "UNBOUNDED" else 0)
        else:
            reject_node(spec, "A frame is bounded by a number of rows, CURRENT ROW or UNBOUNDED.")
    start, end = offsets
    is_rows = str(spec.args.get("kind")).upper() == "ROWS"
    if (not is_rows and (start is not None or end)) or (
        start is not None and end is not None and start > end
    ):
        reject_node(spec, "Use ROWS, with a start that is not after the end.")
    return None if not is_rows and end == 0 else (start, end)
