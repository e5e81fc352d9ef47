"""Compiles a tree of relational operators to one SELECT, and keeps each privacy unit's rows apart.

Claim: for any tree, the rows that carry a unit's id are a function of that unit's rows in the private tables, the
public tables and the constants. Adding or removing a unit therefore changes no other unit's rows, and a
contribution bound on the result holds. By induction over the operators:

- `Filter` and `Extend` evaluate total, row-wise expressions.
- A join of private relations also requires equal unit ids. No row is kept or dropped for lack of a private match,
  unless it is private too.
- `GroupBy` and `Window` also partition by unit id. A sum adds integers, and a window breaks ties by all its columns,
  so neither depends on the order of the rows, which other units could change.
- A `Union` is wholly private or wholly public.

This module alone enforces the claim. The code that builds trees refuses a query whose meaning these rules would
change, and a fault there gives a wrong answer but no leak. One exception: if each row is a unit, there is no id, and
the builder must ensure that a join with public tables repeats no row.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, NoReturn

from sqlglot import exp

from veilsum.errors import QueryError
from veilsum.sql import builder as sql
from veilsum.sql import relations
from veilsum.sql.builder import LookupTable, Node, Relation, RelationColumn, SelectBuilder
from veilsum.sql.compiler import Dialect, ExpressionCompiler
from veilsum.sql.expressions import Expr
from veilsum.sql.relations import (
    GENERATED_PREFIX,
    Call,
    Extend,
    Filter,
    GroupBy,
    InnerJoin,
    Join,
    RelationNode,
    Scan,
    SortKey,
    Union,
    Window,
    has_column,
)

UNIT_COLUMN = ""  # `schema.UNIT_ID_COLUMN`
UNIT_TEXT_COLUMN = "\1unit"  # after a scan's prefix, the name under which expressions read the unit id
MAX_OPERATORS = 400
MAX_INLINE_NODES = 2_000  # in a condition that reads both sides of an outer join or EXISTS
MAX_SUM_TERM = 9e17  # in grid steps; it fits in DECIMAL(18, 0)

_ORDER_DEPENDENT_FUNCTIONS = ("row_number", "ntile", "lag", "lead", "first_value", "last_value")
_JOIN_ARGUMENTS = {
    "left": {"side": "LEFT"},
    "full": {"side": "FULL"},
    "semi": {"kind": "SEMI"},
    "anti": {"kind": "ANTI"},
}

# The columns that an operator must return, as expressions of the operator "column". They are in a fixed order.
type _Columns = Sequence[Expr]


class _Rows(NamedTuple):
    """A compiled operator. `unit` is the identifier of its unit ids, if it has them."""

    source: exp.Select | exp.Subquery
    unit: str | None
    is_private: bool


class RelationCompiler:
    """Compiles trees over the `tables` of one engine. Expressions may read the `constants` as columns.

    Attributes:
        lookups: The lookup tables that the compiled relations need.
    """

    def __init__(
        self,
        get_table: Callable[[Scan], Relation],
        dialect: Dialect,
        constants: Mapping[str, float] | None = None,
    ) -> None:
        self.lookups: dict[str, LookupTable] = {}
        self._get_table = get_table
        self._dialect = dialect
        self._constants = dict(constants or {})
        self._columns: dict[str, RelationColumn] = {
            name: _build_constant_column(value) for name, value in self._constants.items()
        }
        self._foreign_keys: set[str] = set()
        self._counter = itertools.count()
        self._operator_count = 0

    def compile_relation(self, node: RelationNode, expressions: Iterable[Expr]) -> Relation:
        """Return the rows of `node`, with the unit id and the columns that `expressions` read."""
        rows = self._compile(node, self._list_columns(expressions), [])
        unit = {} if rows.unit is None else {UNIT_COLUMN: RelationColumn(rows.unit)}
        while isinstance(node, Filter | Extend | Window) or (
            isinstance(node, Join) and node.kind in ("semi", "anti")
        ):
            node = relations.list_inputs(node)[0]  # these operators add no row
        max_unit_rows = self._get_table(node).max_unit_rows if isinstance(node, Scan) else None
        return Relation(rows.source, self._columns | unit, max_unit_rows=max_unit_rows)

    def _compile(self, node: RelationNode, columns: _Columns, filters: Sequence[Expr]) -> _Rows:
        """Return `columns` of the rows of `node` that satisfy `filters`, each applied as early as possible."""
        self._operator_count += 1
        if self._operator_count > MAX_OPERATORS:
            raise QueryError(
                f"The query needs over {MAX_OPERATORS} operators. Use fewer tables and subqueries."
            )
        match node:
            case Scan():
                return self._compile_scan(node, columns, filters)
            case Filter():
                return self._compile(
                    node.input, columns, relations.split_conjuncts([*node.conditions, *filters])
                )
            case InnerJoin():
                return self._compile_inner_join(node, columns, filters)
        preserved = node.input if isinstance(node, Extend) else None
        if isinstance(node, Join) and node.kind != "full":
            preserved = node.left
        early = [term for term in filters if preserved and self._can_evaluate(preserved, term)]
        late = [term for term in filters if term not in early]
        needed = self._list_columns([*columns, *late])
        rows = self._compile_operator(node, needed, early)
        return self._select_columns(rows, columns, late) if late else rows

    def _compile_operator(
        self, node: Extend | Join | GroupBy | Window | Union, columns: _Columns, input_filters: Sequence[Expr]
    ) -> _Rows:
        match node:
            case Extend():
                return self._compile_extend(node, columns, input_filters)
            case Join():
                return self._compile_join(node, columns, input_filters)
            case GroupBy():
                return self._compile_group_by(node, columns)
            case Window():
                return self._compile_window(node, columns)
        return self._compile_union(node, columns)

    def _compile_scan(self, node: Scan, columns: _Columns, filters: Sequence[Expr]) -> _Rows:
        table = self._get_table(node)
        self.lookups |= table.lookups
        self._foreign_keys.update(node.prefix + name for name in table.foreign_keys)
        builder = self._create_builder(table.source)
        stored = ExpressionCompiler(builder, table.columns)
        has_unit = node.is_private and UNIT_COLUMN in table.columns
        unit_id = stored.compile_value(Expr("column", "text", value=UNIT_COLUMN)) if has_unit else None

        def convert_column(column: Expr, _builder: SelectBuilder, _cell: Node) -> Node:
            name = str(column.value).removeprefix(node.prefix)
            if name in (UNIT_COLUMN, UNIT_TEXT_COLUMN):
                # The stored type of an id depends on the other units' ids, so expressions see only its text.
                return sql.build_cast(stored.compile_value(Expr("column", "text", value=UNIT_COLUMN)), "TEXT")
            value = stored.compile_value(Expr("column", column.kind, value=name))
            return sql.build_cast(value, "DOUBLE") if column.kind == "number" else value

        converted = {
            str(column.value): RelationColumn("", functools.partial(convert_column, column))
            for column in self._list_columns([*columns, *filters])
        }
        compiler = ExpressionCompiler(builder, self._columns | converted)
        conditions = [stored.compile_condition(table.where), compiler.compile_condition(*filters)]
        terms = [condition for condition in conditions if condition is not None]
        values = {self._get_identifier(column): compiler.compile_value(column) for column in columns}
        unit = None
        if unit_id is not None:
            unit = self._create_name("u")
            values[unit] = unit_id
        where = sql.combine_terms(exp.And, terms) if terms else None
        return _Rows(builder.build_select(self._build_aliases(values), where), unit, node.is_private)

    def _compile_extend(self, node: Extend, columns: _Columns, filters: Sequence[Expr]) -> _Rows:
        definitions = dict(node.columns)
        values = [definitions.get(str(column.value), column) for column in columns]
        rows = self._compile(node.input, self._list_columns(values), filters)
        return self._select_columns(rows, columns, values=values)

    def _compile_inner_join(self, node: InnerJoin, columns: _Columns, filters: Sequence[Expr]) -> _Rows:
        if not node.inputs:
            return self._select_columns(
                _Rows(exp.Select(expressions=self._build_aliases({})), None, False), columns, filters
            )
        inputs = list(node.inputs)
        input_filters: list[list[Expr]] = [[] for _ in inputs]
        equalities: list[tuple[dict[int, Expr], Expr]] = []
        late = []
        for term in filters:
            sides = (
                {self._find_input(inputs, operand): operand for operand in term.args}
                if term.op == "="
                else {}
            )
            if (index := self._find_input(inputs, term)) is not None:
                input_filters[index].append(term)
            elif len(sides) == 2 and None not in sides:
                keys = {
                    index: self._store_in_input(inputs, index, operand)
                    for index, operand in sides.items()
                    if index is not None
                }
                equalities.append((keys, Expr("=", "bool", tuple(keys.values()))))
            else:
                late.append(term)
                for index, child in enumerate(inputs):
                    input_filters[index] += self._list_implied_conditions(child, term)
        needed = self._list_columns([*columns, *late, *(term for _, term in equalities)])
        compiled = [
            self._compile(child, _select_own_columns(child, needed), terms)
            for child, terms in zip(inputs, input_filters, strict=True)
        ]

        order = _order_inputs(compiled, [set(keys) for keys, _ in equalities])
        first = compiled[order[0]]
        joins = []
        for position, index in enumerate(order[1:], 1):
            joined = order[:position]
            edges = [
                (keys, term)
                for keys, term in equalities
                if index in keys and keys.keys() - {index} <= {*joined}
            ]
            conditions = [self._compile_inline(term) for _, term in edges]
            if compiled[index].is_private:
                # All private inputs that are already joined have one unit, so any of them serves.
                neighbors = [compiled[other] for keys, _ in edges for other in keys if other != index]
                neighbor = next((rows for rows in neighbors if rows.is_private), first)
                same_unit = _build_unit_equality(neighbor, compiled[index])
                if any(self._is_key_join(keys, compiled) for keys, _ in edges):
                    # As a second join key, it would make DuckDB misjudge the join's size and choose a slow order.
                    same_unit = sql.build_call("COALESCE", same_unit, exp.false())
                conditions.append(same_unit)
            joins.append(self._build_join(compiled[index], conditions))
        product = sql.build_select([exp.Star()], first.source)
        product.set("joins", joins)
        return self._select_columns(first._replace(source=product), columns, late)

    def _is_key_join(self, keys: Mapping[int, Expr], inputs: Sequence[_Rows]) -> bool:
        """Return whether the equality of `keys`, by index of `inputs`, joins private rows on a foreign key."""
        return all(inputs[index].is_private for index in keys) and any(
            key.value in self._foreign_keys for key in keys.values()
        )

    def _compile_join(self, node: Join, columns: _Columns, left_filters: Sequence[Expr]) -> _Rows:
        inputs = [node.left, node.right]
        right_filters = []
        conditions = []
        for term in relations.split_conjuncts(node.conditions):
            if node.kind != "full" and self._can_evaluate(node.right, term):
                right_filters.append(term)
            else:
                conditions.append(self._store_operands(inputs, term))
        needed = self._list_columns([*columns, *conditions])
        left = self._compile(inputs[0], _select_own_columns(inputs[0], needed), left_filters)
        right = self._compile(inputs[1], _select_own_columns(inputs[1], needed), right_filters)
        if left.is_private != right.is_private and (right.is_private or node.kind == "full"):
            _reject_mixed_units("Whether a public row has a private match depends on everyone")
        terms = list(map(self._compile_inline, conditions))
        if right.is_private:
            terms.append(_build_unit_equality(left, right))
        values = {self._get_identifier(column): self._compile_inline(column) for column in columns}
        unit = left.unit
        if left.unit is not None:
            unit = self._create_name("u")
            units = [sql.build_column(name) for name in (left.unit, right.unit) if name]
            values[unit] = sql.build_call("COALESCE", *units) if node.kind == "full" else units[0]
        select = sql.build_select(self._build_aliases(values), left.source)
        select.set("joins", [self._build_join(right, terms, _JOIN_ARGUMENTS[node.kind])])
        return _Rows(select, unit, left.is_private)

    def _compile_group_by(self, node: GroupBy, columns: _Columns) -> _Rows:
        names = {column.value for column in columns}
        calls = [call for call in node.calls if call.name in names]
        arguments = [*dict(node.keys).values(), *(call.argument for call in calls if call.argument)]
        rows = self._compile(node.input, self._list_columns(arguments), [])
        compiler = self._create_compiler(rows.source)
        keys = {
            self._get_identifier(Expr("column", value.kind, value=name)): compiler.builder.bind_value(
                compiler.compile_value(value)
            )
            for name, value in node.keys
        }
        if rows.is_private:
            keys[_get_unit(rows)] = sql.build_column(_get_unit(rows))
        values = {
            self._get_identifier(Expr("column", "number", value=call.name)): self._compile_call(
                compiler, call, rows
            )
            for call in calls
        }
        values[self._create_name("n")] = sql.build_call(
            "COUNT", exp.Star()
        )  # with no key, this gives one row
        select = compiler.builder.build_select(self._build_aliases(keys | values))
        if keys:
            select = select.group_by(
                *(sql.build_integer(index + 1) for index in range(len(keys))), copy=False
            )
        return rows._replace(source=select)

    def _compile_window(self, node: Window, columns: _Columns) -> _Rows:
        calls = {
            call.name: call for call in node.calls if any(column.value == call.name for column in columns)
        }
        kept = [column for column in columns if column.value not in calls]
        if not calls:
            return self._compile(node.input, kept, [])
        arguments = [call.argument for call in calls.values() if call.argument]
        needed = self._list_columns([*kept, *arguments, *node.partition, *(key.value for key in node.order)])
        rows = self._compile(node.input, needed, [])
        compiler = self._create_compiler(rows.source)
        partition = [compiler.builder.bind_value(compiler.compile_value(value)) for value in node.partition]
        if rows.is_private:
            partition.append(sql.build_column(_get_unit(rows)))
        order = list(node.order)
        if node.frame or any(call.function in _ORDER_DEPENDENT_FUNCTIONS for call in calls.values()):
            # Rows that still tie are identical, so their order has no effect.
            order += map(SortKey, needed or [Expr("literal", "number", value=0)])
        sort_terms = [term for key in order for term in self._compile_sort_key(compiler, key)]

        def build_window(function: Node) -> Node:
            return exp.Window(
                this=function,
                partition_by=list(partition),
                order=exp.Order(expressions=list(sort_terms)) if sort_terms else None,
                spec=node.frame and _build_frame(*node.frame),
                over="OVER",
            )

        values = {
            self._get_identifier(column): self._compile_call(compiler, calls[name], rows, build_window)
            if (name := str(column.value)) in calls
            else compiler.compile_value(column)
            for column in columns
        }
        return self._finish_select(rows, compiler.builder, values, None)

    def _compile_union(self, node: Union, columns: _Columns) -> _Rows:
        indices = [node.names.index(str(column.value)) for column in columns]
        selects: list[exp.Query] = []
        branches = []
        for child, all_values in zip(node.inputs, node.columns, strict=True):
            values = [all_values[index] for index in indices]
            rows = self._select_columns(
                self._compile(child, self._list_columns(values), []), columns, values=values
            )
            if rows.is_private:
                _get_unit(rows)  # a row that appears twice must have an id
            branches.append(rows)
            selects.append(rows.source)
        if len({rows.is_private for rows in branches}) > 1:
            _reject_mixed_units("A UNION of private and public rows has rows that belong to nobody")
        # Columns match by position, and take the names of the first branch.
        union = functools.reduce(
            lambda left, right: exp.Union(this=left, expression=right, distinct=False), selects
        )
        source = exp.Subquery(
            this=union, alias=exp.TableAlias(this=exp.to_identifier(self._create_name("j")))
        )
        return self._select_columns(branches[0]._replace(source=source), columns)

    def _compile_call(
        self,
        compiler: ExpressionCompiler,
        call: Call,
        rows: _Rows,
        wrap: Callable[[Node], Node] = lambda function: function,
    ) -> Node:
        """Return the result of `call`. `wrap` makes the function a window function."""
        arguments = (
            [compiler.builder.bind_value(compiler.compile_value(call.argument))] if call.argument else []
        )
        match call.function:
            case "sum":
                return _build_sum(compiler.builder, arguments[0], call.constant, rows.is_private, wrap)
            case "count" if not arguments:
                function = sql.build_call("COUNT", exp.Star())
            case "count_distinct":
                function = sql.build_call("COUNT", exp.Distinct(expressions=arguments))
            case "lag" | "lead" | "ntile":
                function = sql.build_call(
                    call.function.upper(), *arguments, sql.build_integer(int(call.constant))
                )
            case (
                "count" | "min" | "max" | "row_number" | "rank" | "dense_rank" | "first_value" | "last_value"
            ):
                function = sql.build_call(call.function.upper(), *arguments)
        is_number = (
            call.argument is None or call.argument.kind == "number" or call.function.startswith("count")
        )
        return sql.build_cast(wrap(function), "DOUBLE") if is_number else wrap(function)

    def _compile_sort_key(self, compiler: ExpressionCompiler, key: SortKey) -> list[Node]:
        """Return two terms, of which the first orders nulls. Engines differ in where they put them."""
        value = compiler.builder.bind_value(compiler.compile_value(key.value))
        collated = self._dialect.collate_bytewise(value) if key.value.kind == "text" else value
        return [
            exp.Ordered(this=sql.build_is_null(value), desc=key.nulls_first, nulls_first=False),
            exp.Ordered(this=collated, desc=key.is_descending, nulls_first=False),
        ]

    def _compile_inline(self, expression: Expr) -> Node:
        return ExpressionCompiler(_InlineBuilder(exp.Null()), self._columns).compile_value(expression)

    def _select_columns(
        self,
        rows: _Rows,
        columns: _Columns,
        filters: Sequence[Expr] = (),
        values: Sequence[Expr] | None = None,
    ) -> _Rows:
        """Return the `rows` that satisfy `filters`, with `values` under the names of `columns`."""
        compiler = self._create_compiler(rows.source)
        nodes = {
            self._get_identifier(column): compiler.compile_value(value)
            for column, value in zip(columns, columns if values is None else values, strict=True)
        }
        return self._finish_select(rows, compiler.builder, nodes, compiler.compile_condition(*filters))

    def _finish_select(
        self, rows: _Rows, builder: SelectBuilder, values: dict[str, Node], where: Node | None
    ) -> _Rows:
        unit = {} if rows.unit is None else {rows.unit: sql.build_column(rows.unit)}
        return rows._replace(source=builder.build_select(self._build_aliases(values | unit), where))

    def _build_aliases(self, values: Mapping[str, Node]) -> list[Node]:
        values = values or {self._create_name("n"): exp.true()}  # a SELECT needs at least one column
        return [sql.build_alias(value, identifier) for identifier, value in values.items()]

    def _build_join(
        self, rows: _Rows, conditions: Sequence[Node], arguments: Mapping[str, str] | None = None
    ) -> exp.Join:
        alias = exp.TableAlias(this=exp.to_identifier(self._create_name("j")))
        condition = sql.combine_terms(exp.And, conditions) if conditions else exp.true()
        return exp.Join(this=exp.Subquery(this=rows.source, alias=alias), on=condition, **arguments or {})

    def _store_operands(self, inputs: list[RelationNode], expression: Expr) -> Expr:
        """Return `expression` with each largest part that reads only one of `inputs` as a column of that input."""
        if not self._list_columns([expression]):
            return expression
        if (index := self._find_input(inputs, expression)) is not None:
            return self._store_in_input(inputs, index, expression)
        return expression.substitute(
            {operand: self._store_operands(inputs, operand) for operand in expression.args}
        )

    def _store_in_input(self, inputs: list[RelationNode], index: int, expression: Expr) -> Expr:
        """Return a column whose value is `expression`, after adding it to `inputs[index]` if necessary."""
        if expression.op == "column":
            return expression
        name = self._create_name(f"{GENERATED_PREFIX}operand")
        inputs[index] = Extend(inputs[index], ((name, expression),))
        return Expr("column", expression.kind, value=name, case_sensitive=expression.case_sensitive)

    def _list_implied_conditions(self, node: RelationNode, condition: Expr) -> list[Expr]:
        """Return a condition on `node` alone that the OR `condition` implies, if there is one."""
        branches = [
            relations.build_conjunction(
                [term for term in relations.split_conjuncts([branch]) if self._can_evaluate(node, term)]
            )
            for branch in (condition.args if condition.op == "or" else ())
        ]
        return [Expr("or", "bool", tuple(filter(None, branches)))] if branches and all(branches) else []

    def _find_input(self, inputs: Sequence[RelationNode], expression: Expr) -> int | None:
        return next(
            (index for index, node in enumerate(inputs) if self._can_evaluate(node, expression)), None
        )

    def _can_evaluate(self, node: RelationNode, expression: Expr) -> bool:
        return all(has_column(node, name) for name in expression.get_column_names() - self._constants.keys())

    def _list_columns(self, expressions: Iterable[Expr]) -> list[Expr]:
        """Return the distinct columns that `expressions` read, except constants."""
        columns = {
            node.value: node
            for expression in expressions
            for node in expression.walk()
            if node.op == "column" and node.value not in self._constants
        }
        return list(columns.values())

    def _get_identifier(self, column: Expr) -> str:
        name = str(column.value)
        if name not in self._columns:
            self._columns[name] = RelationColumn(self._create_name("r"))
        return self._columns[name].identifier

    def _create_name(self, prefix: str) -> str:
        return f"{prefix}{next(self._counter)}"

    def _create_builder(self, source: Node) -> SelectBuilder:
        return SelectBuilder(source, self.lookups, lookup_prefix="relation_lookup")

    def _create_compiler(self, source: Node) -> ExpressionCompiler:
        return ExpressionCompiler(self._create_builder(source), self._columns)


class _InlineBuilder(SelectBuilder):
    """Repeats values instead of naming them, for the condition of a join, which has no subquery of its own."""

    def bind_value(self, value: Node) -> Node:
        if next(itertools.islice(value.walk(), MAX_INLINE_NODES, None), None) is not None:
            self._reject_condition()
        return value

    def join_lookup(self, key: Node, lookup: LookupTable) -> Node:
        self._reject_condition()

    def _reject_condition(self) -> NoReturn:
        raise QueryError(
            "A condition that reads both sides of an outer join or EXISTS is too long. Simplify it."
        )


def _build_constant_column(value: float) -> RelationColumn:
    return RelationColumn("", lambda _builder, _cell: sql.build_scalar(value), is_groupable=False)


def _select_own_columns(node: RelationNode, columns: _Columns) -> list[Expr]:
    return [column for column in columns if has_column(node, str(column.value))]


def _order_inputs(inputs: Sequence[_Rows], edges: Sequence[set[int]]) -> list[int]:
    """Return the indices of `inputs`: a private one first, and then those that an equality connects to earlier ones."""
    order = [next((index for index, rows in enumerate(inputs) if rows.is_private), 0)]
    while remaining := [index for index in range(len(inputs)) if index not in order]:
        connected = (index for index in remaining if any({index, other} in edges for other in order))
        order.append(next(connected, remaining[0]))
    return order


def _get_unit(rows: _Rows) -> str:
    if rows.unit is None:
        _reject_mixed_units("Each row is a privacy unit, so rows cannot be combined")
    return rows.unit


def _build_unit_equality(left: _Rows, right: _Rows) -> Node:
    return sql.build_binary(exp.EQ, sql.build_column(_get_unit(left)), sql.build_column(_get_unit(right)))


def _reject_mixed_units(cause: str) -> NoReturn:
    raise QueryError(f"{cause}. Below its last aggregate, a query must keep each person's rows apart.")


def _build_frame(start: int | None, end: int | None) -> exp.WindowSpec:
    arguments: dict[str, object] = {"kind": "ROWS"}
    for key, offset, unbounded_side in (("start", start, "PRECEDING"), ("end", end, "FOLLOWING")):
        if offset is None:
            arguments |= {key: "UNBOUNDED", f"{key}_side": unbounded_side}
        elif offset:
            arguments |= {
                key: sql.build_integer(abs(offset)),
                f"{key}_side": "PRECEDING" if offset < 0 else "FOLLOWING",
            }
        else:
            arguments[key] = "CURRENT ROW"
    return exp.WindowSpec(**arguments)


def _build_sum(
    builder: SelectBuilder, value: Node, scale_factor: float, is_private: bool, wrap: Callable[[Node], Node]
) -> Node:
    """Return the sum of `value` in steps of 1 / `scale_factor`, or the sum of the doubles if that is 0."""
    if not scale_factor:
        if is_private:
            _reject_mixed_units("A sum of doubles depends on the order of all rows")
        return sql.build_call("NULLIF", wrap(sql.build_call("SUM", value)), sql.build_double(float("nan")))
    scaled = sql.build_binary(exp.Mul, value, sql.build_double(scale_factor))
    plus_half = builder.bind_value(sql.build_binary(exp.Add, scaled, sql.build_double(0.5)))
    limit = sql.build_double(MAX_SUM_TERM)
    clamped = sql.build_call(
        "GREATEST", sql.build_call("LEAST", plus_half, limit), sql.build_double(-MAX_SUM_TERM)
    )
    steps = sql.build_cast(sql.build_call("FLOOR", clamped), "BIGINT")
    # A sum of BIGINT could overflow in Spark.
    term = exp.Cast(this=steps, to=exp.DataType.build("DECIMAL(18, 0)"))
    total = wrap(sql.build_call("SUM", sql.build_case([(sql.build_is_not_null(value), term)], exp.Null())))
    return sql.build_cast(total, "DOUBLE")
