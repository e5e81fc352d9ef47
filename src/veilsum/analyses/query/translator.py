"""Translates a statement into views and measurements. A construct that it does not handle is rejected by name."""

import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import msgspec
from sqlglot import exp

from veilsum.analyses.query import aggregation, catalog, joins
from veilsum.analyses.query.aggregation import GroupedScope
from veilsum.analyses.query.parser import SUPPORTED_AGGREGATES_HINT
from veilsum.analyses.query.scopes import Scope, list_terms, reject_noisy_join, reject_person_rows
from veilsum.analyses.query.views import UNIT_KEY, Field, Translation, View
from veilsum.config.columns import declare_column, resolve_columns
from veilsum.config.schema import DEFAULT_TABLE, ColumnDeclaration
from veilsum.config.validation import get_encoded_fields
from veilsum.errors import InputError, QueryError, suggest_name
from veilsum.sql import expressions, functions, relations
from veilsum.sql.expressions import Expr, normalize_name
from veilsum.sql.parser import Node, parse_sql, reject_node, require_only_arguments
from veilsum.sql.relations import GroupBy, Join, JoinKind

MAX_OUTPUTS = 500
MAX_SELECTS = 200
MAX_QUERY_DEPTH = 24  # of subqueries, with CTEs and named queries expanded

_SELECT_CLAUSES = (
    "expressions",
    "from_",
    "joins",
    "where",
    "group",
    "having",
    "qualify",
    "windows",
    "distinct",
)
_QUERY_CLAUSES = ("with_", "order", "limit", "offset")


@dataclass
class _CommonTable:
    """A CTE, with the CTEs that it can see. A noisy one is translated once, so that it is measured once."""

    node: exp.CTE
    visible: Mapping[str, _CommonTable]
    noisy_view: View | None = None


class Translator:
    """Translates the queries of one statement. `default_table` is what the name `data` stands for."""

    def __init__(self, translation: Translation, default_table: str | None = None) -> None:
        self._translation = translation
        self._default_table = default_table
        self._select_count = 0
        self._depth = 0

    def translate_statement(self, text: str) -> View:
        """Return the noisy result of the statement `text`."""
        statement = parse_sql(text, statement=True)
        view = self._translate_query(statement, None, {}, is_result=True)
        if view.is_private:
            if statement.is_star and isinstance(view.relation, relations.Scan):
                raise QueryError(
                    f"SELECT * is not supported: raw rows are never released. {SUPPORTED_AGGREGATES_HINT}"
                )
            if any(isinstance(node, GroupBy) for node in relations.walk_nodes(view.relation)):
                reject_person_rows("The result has rows for each person")
            raise QueryError(
                f"{view.visible_fields[0].name} is a raw column, which is never released unless you GROUP BY it. "
                f"{SUPPORTED_AGGREGATES_HINT}"
            )
        if not view.is_noisy:
            raise QueryError(
                "The query reads only public tables, so it has nothing to release. Run it on their files."
            )
        return view

    def translate_table(self, written_name: str) -> View:
        """Return a new scan of a table of the study, which may be a named query."""
        config = self._translation.config
        names = {normalize_name(name): name for name in (config.source.name, *config.tables)}
        key = normalize_name(written_name)
        if key == DEFAULT_TABLE and self._default_table is not None:
            key = normalize_name(self._default_table)
        name = names.get(key, config.source.name if key == DEFAULT_TABLE else None)
        if name is None:
            hint = (
                suggest_name(written_name, names.values())
                if config.tables
                else "The study's table is named data."
            )
            raise QueryError(f"The table {written_name!r:.60} is not supported. {hint}")
        if name == config.source.name or config.tables[name].sql is None:
            return catalog.scan_table(self._translation, name)
        return self._translate_named_query(name)

    def _translate_named_query(self, name: str) -> View:
        table = self._translation.config.tables[name]
        default_table, self._default_table = self._default_table, None
        try:
            view = self._translate_query(parse_sql(table.sql or "", statement=True), None, {})
            if table.declarations:
                view = _apply_declarations(view, table.declarations)
        except InputError as error:
            raise QueryError(
                str(error) if str(error).startswith("[tables.") else f"[tables.{name}]: {error}"
            ) from None
        self._default_table = default_table
        return replace(view, max_rows=table.max_rows or view.max_rows)

    def _translate_query(
        self, node: Node, outer: Scope | None, tables: Mapping[str, _CommonTable], *, is_result: bool = False
    ) -> View:
        self._select_count += 1
        self._depth += 1
        if self._select_count > MAX_SELECTS or self._depth > MAX_QUERY_DEPTH:
            raise QueryError(
                f"The query has over {MAX_SELECTS} subqueries or nests them over {MAX_QUERY_DEPTH} deep, or a named "
                "query reads itself. Simplify it."
            )
        if with_clause := node.args.get("with_"):
            require_only_arguments(with_clause, ("expressions",))
            for cte in with_clause.expressions:
                require_only_arguments(cte, ("this", "alias", "materialized"))
                tables = {**tables, normalize_name(cte.alias): _CommonTable(cte, tables)}
        if isinstance(node, exp.Select):
            view = self._translate_select(node, outer, tables, is_result=is_result)
        else:
            if isinstance(node, exp.Subquery | exp.Paren):
                require_only_arguments(node, ("this", "alias", *_QUERY_CLAUSES))
                view = self._translate_query(node.this, outer, tables, is_result=is_result)
            elif isinstance(node, exp.SetOperation):
                view = self._translate_set_operation(node, tables)
            else:
                reject_node(node, "A query reads SELECT … FROM data.")
            scope = self._create_scope(view, outer, tables)
            outputs = [exp.column(field.name, quoted=True) for field in view.visible_fields]
            view = _apply_limit(scope, node, _apply_order(scope, node, outputs, view.visible_fields))
        self._depth -= 1
        return view

    def _create_scope(self, view: View, outer: Scope | None, tables: Mapping[str, _CommonTable]) -> Scope:
        return Scope(self._translation, view, outer, functools.partial(self._translate_query, tables=tables))

    def _translate_set_operation(self, node: exp.SetOperation, tables: Mapping[str, _CommonTable]) -> View:
        require_only_arguments(node, ("this", "expression", "distinct", *_QUERY_CLAUSES))
        operands = [node.expression]
        first = node.this
        while (
            type(first) is type(node) is exp.Union
            and first.args.get("distinct") == node.args.get("distinct")
            and not any(map(first.args.get, (*_QUERY_CLAUSES, "by_name")))
        ):
            operands.insert(0, first.expression)
            first = first.this
        views = [self._translate_query(operand, None, tables) for operand in (first, *operands)]
        if len({view.is_private for view in views}) > 1:
            raise QueryError(
                f"{node.key.upper()} combines people's rows with other rows. Aggregate every SELECT, or none."
            )
        if views[0].is_private and self._translation.config.privacy_unit is None:
            self._translation.reject_mixed_units(f"{node.key.upper()} could repeat a row", "")
        if isinstance(node, exp.Union):
            view = self._translation.build_union(views)
            return _select_distinct(self._translation, view) if node.args.get("distinct") else view
        left, right = _select_distinct(self._translation, views[0]), views[1]
        if not node.args.get("distinct") or len(left.visible_fields) != len(right.visible_fields):
            reject_node(node, "It takes no ALL, and each SELECT must have the same number of columns.")
        conditions = [
            expressions.build_comparison("=", first.column, second.column).value
            if self._translation.get_key_class(first.column.value)
            else functions.build_is_not_distinct(first.column, second.column).value
            for first, second in zip(left.visible_fields, right.visible_fields, strict=True)
        ]
        if left.is_private:
            joins.require_same_unit(self._translation, [left, right], conditions)
        kind: JoinKind = "semi" if isinstance(node, exp.Intersect) else "anti"
        return replace(
            left, relation=Join(kind, left.relation, _drop_empty_groups(right).rows, tuple(conditions))
        )

    def _translate_select(
        self, select: exp.Select, outer: Scope | None, tables: Mapping[str, _CommonTable], *, is_result: bool
    ) -> View:
        require_only_arguments(select, (*_SELECT_CLAUSES, *_QUERY_CLAUSES))
        if distinct := select.args.get("distinct"):
            require_only_arguments(distinct, ("on",))
        scope, join_builder = self._translate_from(select, outer, tables)
        outputs = _expand_stars(select, scope.view)
        scope.aliases = {
            normalize_name(node.alias): node.unalias() for node in reversed(outputs) if node.alias
        }
        scope.windows = {normalize_name(window.name): window for window in select.args.get("windows") or ()}
        if where := select.args.get("where"):
            scope.apply_filter(where.this)
        scope.view = join_builder.finish(scope.view)

        clauses = [*outputs, *filter(None, map(select.args.get, ("having", "qualify", "order")))]
        aggregates = [node for clause in clauses for node in aggregation.list_aggregates(clause)]
        if max(len(outputs) * is_result, len(aggregates)) > MAX_OUTPUTS:
            raise QueryError(f"The query has over {MAX_OUTPUTS} columns. Split it into several queries.")
        lists_groups = (
            distinct is not None
            and not distinct.args.get("on")
            and scope.view.is_private
            and not aggregates
            and not select.args.get("group")
            and not any(
                self._translation.get_key_class(scope.convert(node.unalias()).value) for node in outputs
            )
        )
        group_by = exp.Group(all=True) if lists_groups else select.args.get("group")
        if join_builder.drops_public_rows:
            _require_inner_join_semantics(scope, select, aggregates)
        is_correlated_aggregate = False  # whether the outer join must supply its row for no input
        if aggregates or group_by or select.args.get("having"):
            scope = aggregation.group_rows(scope, group_by, outputs, aggregates)
            is_correlated_aggregate = scope.view.is_single_row and bool(scope.view.conditions)
            _apply_having(scope, select, has_aggregates=bool(aggregates))

        fields = [_convert_output(scope, node) for node in outputs]
        qualifications = []
        if qualify := select.args.get("qualify"):
            qualifications.append(scope.convert_condition(qualify.this))
        distinct_keys = [
            scope.convert(
                aggregation.resolve_position(node, outputs) if isinstance(node, exp.Literal) else node
            ).value
            for node in (distinct.args["on"].expressions if distinct and distinct.args.get("on") else ())
        ]
        view = _apply_order(scope, select, outputs, fields).add_conditions(qualifications)
        if is_result and isinstance(scope, GroupedScope) and scope.is_measured and not distinct:
            fields = [*_list_omitted_keys(scope, fields), *fields]
        if is_correlated_aggregate and not isinstance(view.relation, GroupBy):
            raise QueryError(
                "A correlated aggregate cannot be combined with a subquery or window in its own SELECT or HAVING. "
                "Move that to the outer query, as in (SELECT COUNT(*) …) + (SELECT …)."
            )
        view = replace(view, fields=tuple(fields))
        if distinct:
            view = _select_distinct(self._translation, view, distinct_keys)
        return _apply_limit(scope, select, view)

    def _translate_from(
        self, select: exp.Select, outer: Scope | None, tables: Mapping[str, _CommonTable]
    ) -> tuple[Scope, joins.JoinBuilder]:
        """Return the scope of the FROM clause of `select`."""
        clause = select.args.get("from_")
        join_nodes: list[Node] = list(select.args.get("joins") or ())
        views = (
            [self._translate_table_reference(node.this, tables) for node in (clause, *join_nodes)]
            if clause
            else [catalog.scan_single_row()]
        )
        has_subquery = any(node.find(exp.Select) for node in select.expressions)
        if not clause and (join_nodes or (self._depth == 1 and not has_subquery)):
            raise QueryError("The query needs FROM data: that is the name of the study's table.")
        aliases = [view.fields[0].table for view in views if view.fields and view.fields[0].table]
        if repeated := [alias for alias, count in Counter(aliases).items() if count > 1]:
            raise QueryError(f"FROM has two tables named {repeated[0]!r:.60}. Give one an alias.")
        scope = self._create_scope(views[0], outer, tables)
        if any(view.is_private for view in views):
            views = [_convert_to_constants(scope, view) if view.is_noisy else view for view in views]
        builder = joins.JoinBuilder(self._translation, views[0])
        for node, view in zip(join_nodes, views[1:], strict=True):
            self._add_join(scope, builder, node, view)
        scope.view = builder.view
        return scope, builder

    def _translate_table_reference(self, node: Node, tables: Mapping[str, _CommonTable]) -> View:
        if isinstance(node, exp.Subquery):
            view = self._translate_query(node, None, tables)
        elif not isinstance(node, exp.Table) or not isinstance(node.this, exp.Identifier):
            reject_node(node, "FROM takes a table of the study, or a subquery.")
        else:
            require_only_arguments(node, ("this", "alias", "db"))  # a study has one schema, under any name
            if not node.db and (common := tables.get(normalize_name(node.name))):
                view = self._translate_common_table(common)
            else:
                view = self.translate_table(node.name)
        alias = normalize_name(node.alias or (node.name if isinstance(node, exp.Table) else ""))
        return _rename_fields(view, node.alias_column_names, alias)

    def _translate_common_table(self, table: _CommonTable) -> View:
        if table.noisy_view:
            return self._translation.build_union([table.noisy_view])  # for columns with new names
        view = _rename_fields(
            self._translate_query(table.node.this, None, table.visible), table.node.alias_column_names, ""
        )
        if view.is_noisy:
            table.noisy_view = view
        return view

    def _add_join(self, scope: Scope, builder: joins.JoinBuilder, node: Node, right: View) -> None:
        require_only_arguments(node, ("this", "on", "side", "kind", "using", "method"))
        side = str(node.args.get("side") or "").upper()
        if str(node.args.get("kind") or "").upper() not in ("", "INNER", "OUTER", "CROSS") or str(
            node.args.get("method") or ""
        ).upper() not in ("", "NATURAL"):
            reject_node(node, "Use INNER, LEFT, RIGHT, FULL or CROSS JOIN, or EXISTS.")
        if (on := node.args.get("on")) and on.find(exp.Select, exp.Window):
            reject_node(on, "Move the subquery or window function from ON to WHERE or to a CTE.")
        left = builder.close_view() if side in ("RIGHT", "FULL") else builder.view
        if side in ("LEFT", "FULL"):
            right = self._translation.store_fields(right)
        scope.view = replace(left, fields=(*left.fields, *right.fields))
        conditions = [scope.convert_condition(term) for term in list_terms(on)] if on else []
        shared_names = [identifier.name for identifier in node.args.get("using") or ()]
        if node.args.get("method"):
            right_names = {normalize_name(field.name) for field in right.visible_fields}
            shared_names = [
                field.name for field in left.visible_fields if normalize_name(field.name) in right_names
            ]
        shared_fields = []
        for name in shared_names:
            pair = [
                self._create_scope(view, None, {}).resolve_name(exp.column(name, quoted=True))
                for view in (left, right)
            ]
            conditions.append(expressions.build_comparison("=", *pair).value)
            column = {
                "RIGHT": pair[1],
                "FULL": msgspec.structs.replace(expressions.build_conditional(pair), name=name),
            }.get(side, pair[0])
            shared_fields.append(Field(pair[0].name, column))
        if side:
            builder.add_outer_join(
                "full" if side == "FULL" else "left", left, right, conditions, is_reversed=side == "RIGHT"
            )
        else:
            builder.add_inner_join(right, conditions)
        hidden = set(map(normalize_name, shared_names))
        fields = [
            field._replace(is_hidden=field.is_hidden or normalize_name(field.name) in hidden)
            for field in builder.view.fields
        ]
        builder.view = replace(builder.view, fields=(*shared_fields, *fields))


def _rename_fields(view: View, names: Sequence[str], table: str) -> View:
    """Return the visible fields of `view` under the alias `table`, with `names` for the first of them."""
    fields = view.visible_fields
    if len(names) > len(fields):
        raise QueryError(f"An alias lists {len(names)} columns, but its table has {len(fields)}.")
    all_names = [*names, *(field.name for field in fields[len(names) :])]
    return replace(
        view,
        fields=tuple(
            Field(name, msgspec.structs.replace(field.column, name=name), table)
            for name, field in zip(all_names, fields, strict=True)
        ),
    )


def _apply_declarations(view: View, declarations: Mapping[str, ColumnDeclaration]) -> View:
    """Return `view` with the bounds, values and derived columns in `declarations`."""
    fields = {normalize_name(field.name): field for field in reversed(view.visible_fields)}
    merged = {field.name: declare_column(field.column) for field in view.visible_fields}
    for name, declaration in declarations.items():
        field = fields.get(normalize_name(name))
        if field is None and declaration.sql is None:
            raise QueryError(f"Its query has no column {name!r:.60}. {suggest_name(name, merged)}")
        stated = get_encoded_fields(declaration, omit_defaults=True)
        inferred = merged[field.name] if field else declaration
        if stated.keys() & {"min", "max", "values"}:
            inferred = ColumnDeclaration(type=inferred.type, case_sensitive=inferred.case_sensitive)
        merged[field.name if field else name] = msgspec.structs.replace(inferred, **stated)
    declared_keys = set(map(normalize_name, declarations))
    new_fields = []
    for name, column in resolve_columns(merged)[0].items():
        if normalize_name(name) in declared_keys:
            sources = {
                node: fields[normalize_name(str(node.value))].column.value
                for node in column.value.walk()
                if node.op == "column"
            }
            column = msgspec.structs.replace(column, value=column.value.substitute(sources))
        else:
            column = fields[normalize_name(name)].column
        new_fields.append(Field(name, column))
    return replace(view, fields=tuple(new_fields))


def _convert_to_constants(scope: Scope, view: View) -> View:
    """Return the noisy `view`, which must have one row, as a public row of constants."""
    if not view.is_single_row:
        reject_noisy_join()
    fields = [
        field._replace(column=scope.create_constant(view, field.column, field.name)) for field in view.fields
    ]
    return replace(catalog.scan_single_row(), fields=tuple(fields))


def _expand_stars(select: exp.Select, view: View) -> list[Node]:
    """Return the SELECT list, with a column for each field in place of * and table.*."""
    outputs: list[Node] = []
    for node in select.expressions:
        star = node.this if isinstance(node, exp.Column) else node
        if not isinstance(star, exp.Star):
            outputs.append(node)
            continue
        require_only_arguments(star, ())
        table = normalize_name(node.table) if isinstance(node, exp.Column) else ""
        fields = [field for field in view.fields if (field.table == table if table else not field.is_hidden)]
        if not fields:
            reject_node(node, "No table in FROM has such columns.")
        outputs += [exp.column(field.name, field.table or None, quoted=True) for field in fields]
    if not outputs:
        raise QueryError(f"The query has nothing to release. {SUPPORTED_AGGREGATES_HINT}")
    return outputs


def _convert_output(scope: Scope, node: Node) -> Field:
    column = scope.convert(node.unalias())
    name = node.alias or column.name
    return Field(name, msgspec.structs.replace(column, name=name))


def _apply_having(scope: GroupedScope, select: exp.Select, *, has_aggregates: bool) -> None:
    if having := select.args.get("having"):
        scope.prefers_aliases = True
        scope.apply_filter(having.this)
        scope.prefers_aliases = False
    if scope.is_measured and not has_aggregates:  # the query asks which groups occur
        scope.view = _drop_empty_groups(scope.view)


def _drop_empty_groups(view: View) -> View:
    if view.is_empty is None:
        return view
    return replace(view.add_conditions([Expr("not", "bool", (view.is_empty,))]), is_empty=None)


def _list_omitted_keys(scope: GroupedScope, fields: Sequence[Field]) -> list[Field]:
    """Return the keys that `fields` do not read. Each row of a result must identify its group."""
    names = {name for field in fields for name in field.column.value.get_column_names()}
    return [Field(key.name, key) for key in scope.keys if not key.value.get_column_names() <= names]


def _select_distinct(translation: Translation, view: View, on: Sequence[Expr] = ()) -> View:
    """Return the first row for each distinct value of `on`, or else of the fields of `view`."""
    keys = on or [field.column.value for field in view.visible_fields]
    key_classes = list(map(translation.get_key_class, keys))
    if view.is_private and not any(key_classes):
        translation.reject_mixed_units(
            "DISTINCT or UNION compares the rows of different people", "Select {id} too, or use UNION ALL."
        )
    view = _drop_empty_groups(view)
    correlated = tuple(condition for condition in view.conditions if not view.can_evaluate(condition))
    if correlated and on:
        raise QueryError("A correlated subquery cannot have DISTINCT ON. Move it to a CTE.")
    if correlated:  # it is in EXISTS, IN or a scalar subquery, where repeated rows make no difference
        return view
    view, number = translation.number_rows(view, keys)
    view = view.add_conditions([Expr("=", "bool", (number, expressions.build_literal(1)))])
    return replace(view, max_rows=1) if key_classes == [UNIT_KEY] else view


def _apply_order(scope: Scope, query: Node, outputs: Sequence[Node], fields: Sequence[Field]) -> View:
    """Return the rows of `scope` in the order of `query`, whose SELECT list `outputs` has the columns `fields`."""
    keys = []
    columns = {normalize_name(field.name): field.column for field in reversed(fields)}
    for term in query.args["order"].expressions if query.args.get("order") else ():
        node = term.this.unnest() if isinstance(term.this, exp.Paren) else term.this
        if isinstance(node, exp.Literal):
            aggregation.resolve_position(node, outputs)
            column = fields[int(node.this) - 1].column
        elif isinstance(node, exp.Column) and not node.table and normalize_name(node.name) in columns:
            column = columns[normalize_name(node.name)]  # an alias hides a column only as a whole term
        else:
            column = scope.convert(node)
        keys += scope.convert_sort_keys(term, column)
    return replace(scope.view, order=(*keys, *scope.view.order))


def _apply_limit(scope: Scope, query: Node, view: View) -> View:
    count = _parse_row_count(query.args.get("limit"))
    offset = _parse_row_count(query.args.get("offset"))
    return view if count is None and offset is None else scope.limit_rows(view, offset or 0, count)


def _parse_row_count(clause: Node | None) -> int | None:
    """Return the argument of a LIMIT, FETCH or OFFSET `clause`, or None if there is no clause."""
    if clause is None:
        return None
    argument = clause.args.get("count" if isinstance(clause, exp.Fetch) else "expression")
    if not isinstance(argument, exp.Literal) or not (argument.this.isdecimal() and len(argument.this) < 12):
        reject_node(clause, "LIMIT and OFFSET take a non-negative integer.")
    require_only_arguments(clause, ("expression", "count", "direction", "limit_options"))
    if options := clause.args.get("limit_options"):
        require_only_arguments(options, ("rows",))
    return int(argument.this)


def _require_inner_join_semantics(scope: Scope, select: exp.Select, aggregates: Sequence[Node]) -> None:
    """Raise QueryError unless public rows with no private match would add nothing to `aggregates`."""

    def is_private_column(node: Node) -> bool:
        if not isinstance(node, exp.Column):
            return False
        value = scope.convert(node).value
        return not any(
            relations.has_column(child, name) for child in public_inputs for name in value.get_column_names()
        )

    public_inputs = [
        child
        for node in relations.walk_nodes(scope.view.relation)
        if isinstance(node, relations.InnerJoin | Join)
        for child in relations.list_inputs(node)
        if not relations.is_private(child)
    ]
    where = select.args.get("where")
    arguments = [
        node.this.expressions[0] if isinstance(node.this, exp.Distinct) else node.this for node in aggregates
    ]
    if (
        not arguments
        or not all(map(is_private_column, arguments))
        or (where and where.find(exp.Is, exp.Coalesce, exp.NullSafeEQ, exp.NullSafeNEQ))
    ):
        raise QueryError(
            "An outer join from a public table lists the public rows that nobody has, which one person could change. "
            "Aggregate only columns of the private table, as in COUNT(id), or use JOIN: a result has every public "
            "group anyway."
        )
