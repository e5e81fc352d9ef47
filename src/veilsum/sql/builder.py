"""Builders of sqlglot syntax trees, from single literals to layered SELECT statements.

Values enter SQL only as literals, and user-supplied names never become identifiers. Nodes are shared between
trees rather than copied, so a tree must be copied before it is edited in place.
"""

import datetime
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sqlglot import exp

from veilsum.errors import QueryError
from veilsum.sql.expressions import Expr, Scalar, ValueType, normalize_text

SQL_TYPES: dict[ValueType, str] = {"number": "DOUBLE", "text": "TEXT", "bool": "BOOLEAN", "date": "DATE"}
UNIT_TABLE = ""  # stands for the table that has the privacy unit ids, whatever its name
LOOKUP_KEY = "lookup_key"
LOOKUP_VALUE = "lookup_value"

type Node = exp.Expr
# A public mapping, which the engine provides as a table with the columns LOOKUP_KEY and LOOKUP_VALUE.
type LookupTable = Mapping[Any, Scalar]


class SelectBuilder:
    """A SELECT under construction, with named intermediate values and joined lookup tables.

    SQL has no local variables, and repeating a subtree at each nesting level grows exponentially. Each bound
    value therefore becomes a column of a subquery, one layer above the values that it depends on.

    Attributes:
        lookups: The lookup tables that the query needs, by table name. Nested builders share one dictionary.
    """

    def __init__(
        self, source: Node, lookups: dict[str, LookupTable] | None = None, lookup_prefix: str = "lookup"
    ) -> None:
        self._lookup_prefix = lookup_prefix
        self.lookups = {} if lookups is None else lookups
        self._source = source
        self._depth_by_name: dict[str, int] = {}
        self._columns_by_depth: defaultdict[int, list[Node]] = defaultdict(list)
        self._joins_by_depth: defaultdict[int, list[exp.Join]] = defaultdict(list)

    def bind_value(self, value: Node) -> Node:
        """Return a column reference that evaluates to `value` and is cheap to repeat."""
        if isinstance(value, exp.Column):
            return value
        identifier = f"v{len(self._depth_by_name)}"
        depth = self._compute_depth(value)
        self._depth_by_name[identifier] = depth
        self._columns_by_depth[depth].append(build_alias(value, identifier))
        return build_column(identifier)

    def join_lookup(self, key: Node, lookup: LookupTable) -> Node:
        """Return `lookup[key]`, or null. A mapping's keys are distinct, so the join never duplicates a row."""
        table_name = f"{self._lookup_prefix}{len(self.lookups)}"
        self.lookups[table_name] = lookup
        return self.join_on_key(key, build_table(table_name))[0]

    def join_on_key(
        self,
        key: Node,
        source: Node,
        column_names: Sequence[str] = (LOOKUP_VALUE,),
        equality: type[exp.Binary] = exp.EQ,
    ) -> list[Node]:
        """Left-join `source` on `key`, and return references to its `column_names`.

        `source` must have a column named `LOOKUP_KEY` whose values are distinct under `equality`.
        """
        suffix = len(self._depth_by_name)
        aliases = {name: f"{name}{suffix}" for name in (LOOKUP_KEY, *column_names)}
        columns = [build_alias(build_column(name), alias) for name, alias in aliases.items()]
        table_alias = exp.TableAlias(this=exp.to_identifier(f"joined{suffix}"))
        subquery = exp.Subquery(this=build_select(columns, source), alias=table_alias)
        depth = self._compute_depth(key)
        self._depth_by_name |= dict.fromkeys(aliases.values(), depth)
        condition = build_binary(equality, key, build_column(aliases[LOOKUP_KEY]))
        self._joins_by_depth[depth].append(exp.Join(this=subquery, side="LEFT", on=condition))
        return [build_column(aliases[name]) for name in column_names]

    def build_select(self, columns: Iterable[Node], where: Node | None = None) -> exp.Select:
        """Return a SELECT of `columns` over the source, the bound values and the joins."""
        source = self._source
        for depth in sorted({*self._columns_by_depth, *self._joins_by_depth}):
            source = build_select([exp.Star(), *self._columns_by_depth[depth]], source)
            source.set("joins", list(self._joins_by_depth[depth]))
        return build_select(columns, source, where)

    def _compute_depth(self, value: Node) -> int:
        depths = (self._depth_by_name.get(column.name, 0) for column in value.find_all(exp.Column))
        return 1 + max(depths, default=0)


@dataclass(frozen=True)
class RelationColumn:
    """A stored column of a relation.

    Attributes:
        identifier: The column's name in SQL.
        convert: Builds the expression that converts a raw cell to its value.
        is_groupable: Whether raw cells that compare equal always convert to equal values.
    """

    identifier: str
    convert: Callable[[SelectBuilder, Node], Node] = lambda _builder, cell: cell
    is_groupable: bool = True


@dataclass(frozen=True)
class Relation:
    """A set of rows in an engine.

    Attributes:
        source: The table or subquery to scan.
        columns: The stored columns, by their names in the study.
        where: The filter that selects the dataset's rows from `source`.
        row_count: The number of rows before `where`, if known. It may only choose between equivalent queries.
        max_unit_rows: An upper bound on any privacy unit's rows, if known. It too may only choose between
            equivalent queries.
        foreign_keys: The names of the columns in which each value belongs to one privacy unit.
        lookups: The lookup tables that `source` reads.
        tables: Returns each of the study's other tables, by name.
    """

    source: Node
    columns: Mapping[str, RelationColumn]
    where: Expr | None = None
    row_count: int | None = None
    max_unit_rows: int | None = None
    foreign_keys: tuple[str, ...] = ()
    lookups: Mapping[str, LookupTable] = field(default_factory=dict)
    tables: Mapping[str, Callable[[], Relation]] = field(default_factory=dict)

    def get_table(self, name: str) -> Relation:
        """Return the table `name` of the same engine. `UNIT_TABLE` is this one."""
        if name == UNIT_TABLE:
            return self
        if name not in self.tables:
            raise QueryError(f"The table {name!r} was not loaded. Declare it under [tables].")
        return self.tables[name]()


@dataclass(frozen=True)
class EngineQuery:
    """A complete SELECT and the lookup tables that it refers to."""

    tree: exp.Select
    lookups: Mapping[str, LookupTable]


def build_column(identifier: str) -> Node:
    return exp.Column(this=exp.to_identifier(identifier))


def build_alias(value: Node, identifier: str) -> Node:
    return exp.Alias(this=value, alias=exp.to_identifier(identifier))


def build_table(identifier: str) -> Node:
    return exp.Table(this=exp.to_identifier(identifier))


def build_call(function: str, *arguments: Node) -> Node:
    """Return a call that sqlglot does not transpile, so `function` has the engine's own meaning."""
    return exp.Anonymous(this=function, expressions=list(arguments))


def build_text_call(function: str, text: Node, *literals: str) -> Node:
    """Return a call whose arguments are `text` and then the string `literals`."""
    return build_call(function, text, *map(build_string, literals))


def build_cast(value: Node, type_name: str) -> Node:
    return exp.Cast(this=value, to=exp.DataType(this=exp.DataType.Type[type_name]))


def build_try_cast(value: Node, type_name: str) -> Node:
    """Return a cast that yields null on failure. PostgreSQL has none, and gets a plain CAST."""
    # Without `safe`, sqlglot would also write a plain CAST for Spark.
    return exp.TryCast(this=value, to=exp.DataType(this=exp.DataType.Type[type_name]), safe=True)


def build_string(text: str) -> Node:
    if "\0" not in text:
        return exp.Literal.string(text)
    nul = build_call("CHR", build_integer(0))  # a literal NUL would terminate the statement
    return build_call("CONCAT_WS", nul, *map(build_string, text.split("\0")))


def build_integer(value: int) -> Node:
    return exp.Literal.number(value)


def build_double(value: float) -> Node:
    """Return a double cast from text, because engines parse a bare 0.1 as a decimal and may round it twice."""
    return build_cast(build_string(repr(float(value))), "DOUBLE")


def build_null(value_type: ValueType) -> Node:
    return build_cast(exp.Null(), SQL_TYPES[value_type])


def build_scalar(value: Scalar, case_sensitive: bool = False) -> Node:
    """Return `value` as a constant in the form that engines compare: text is normalized, and NaN is null."""
    if isinstance(value, bool):
        return exp.Boolean(this=value)
    if isinstance(value, str):
        return build_string(normalize_text(value, case_sensitive))
    if isinstance(value, datetime.date):
        return build_cast(build_string(value.isoformat()), "DATE")
    return build_null("number") if math.isnan(value) else build_double(value)


def build_binary(operator: type[exp.Binary], left: Node, right: Node) -> Node:
    return exp.Paren(this=operator(this=left, expression=right))


def combine_terms(operator: type[exp.Binary], terms: Sequence[Node]) -> Node:
    """Combine one or more `terms` with AND or OR, in a balanced tree so that long lists do not nest deeply."""
    middle = len(terms) // 2
    if middle == 0:
        return terms[0]
    left = combine_terms(operator, terms[:middle])
    right = combine_terms(operator, terms[middle:])
    return build_binary(operator, left, right)


def build_not(condition: Node) -> Node:
    return exp.Paren(this=exp.Not(this=condition))


def build_is_null(value: Node) -> Node:
    return build_binary(exp.Is, value, exp.Null())


def build_is_not_null(value: Node) -> Node:
    return build_not(build_is_null(value))


def build_is_nan(value: Node) -> Node:
    """Return a test for NaN, which equals itself in DuckDB, Spark and PostgreSQL."""
    return build_binary(exp.EQ, value, build_double(math.nan))


def build_in(value: Node, options: Iterable[Scalar], case_sensitive: bool = False) -> Node:
    """Return `value IN (options)`. With no `options`, it is false, or null if `value` is null."""
    constants = [build_scalar(option, case_sensitive) for option in options]
    if not constants:
        return build_binary(exp.NEQ, value, value)
    return exp.Paren(this=exp.In(this=value, expressions=constants))


def build_case(branches: Iterable[tuple[Node, Node]], default: Node) -> Node:
    """Return a CASE over (condition, result) `branches`, or just `default` if there are none."""
    clauses = [exp.If(this=condition, true=result) for condition, result in branches]
    return exp.Case(ifs=clauses, default=default) if clauses else default


def build_select(columns: Iterable[Node], source: Node, where: Node | None = None) -> exp.Select:
    if isinstance(source, exp.Select):
        source = exp.Subquery(this=source, alias=exp.TableAlias(this=exp.to_identifier("t")))
    where_clause = None if where is None else exp.Where(this=where)
    return exp.Select(expressions=list(columns), from_=exp.From(this=source), where=where_clause)


def build_grouped_select(
    builder: SelectBuilder, keys: dict[str, Node], aggregates: dict[str, Node], where: Node | None = None
) -> exp.Select:
    """Return a SELECT of `aggregates` grouped by `keys`. Empty input yields no row, even with no `keys`."""
    columns = [build_alias(value, name) for name, value in (keys | aggregates).items()]
    tree = builder.build_select(columns, where)
    if not keys:
        has_rows = build_binary(exp.GT, build_call("COUNT", exp.Star()), build_integer(0))
        return tree.having(has_rows, copy=False)
    return tree.group_by(*(build_integer(index + 1) for index in range(len(keys))), copy=False)


def normalize_scalar(value: Scalar, case_sensitive: bool = False) -> Scalar:
    """Return `value` in the form that engines compare: normalized text, a float, a boolean or a date."""
    if isinstance(value, str):
        return normalize_text(value, case_sensitive)
    return value if isinstance(value, bool | datetime.date) else float(value)


def build_index_lookup(values: Sequence[Scalar], case_sensitive: bool = False) -> dict[Scalar, int]:
    """Map each of the normalized `values` to the index of its first occurrence."""
    return {normalize_scalar(values[index], case_sensitive): index for index in reversed(range(len(values)))}
