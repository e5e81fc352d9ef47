"""Any aggregate of a table, over the result of joins, subqueries and windows instead.

Claim: the sensitivities are those of the inner aggregate. It bounds each privacy unit's rows, and
`sql.relation_compiler` ensures that no unit changes another's. That holds for any constants and group keys, so the
coordinator may send them as parameters.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, ClassVar, Self, cast

import msgspec
from msgspec.structs import replace
from sqlglot import exp

from veilsum.aggregates import prefix_selection
from veilsum.aggregates.base import BaseAggregate, SelectionAggregate
from veilsum.aggregates.row_batches import BlockSplitter, PartitionBuilder, RowBatches, StreamingTable
from veilsum.errors import QueryError
from veilsum.noise import Laplace
from veilsum.plan import (
    Aggregate,
    BoundedValues,
    Dataset,
    EvaluationContext,
    Float64Array,
    Int64Array,
    NoisyAggregate,
    QueryBuilder,
    QueryColumns,
    SelectedKeys,
)
from veilsum.sql import builder as sql
from veilsum.sql.builder import EngineQuery, Relation
from veilsum.sql.compiler import Dialect
from veilsum.sql.expressions import Expr
from veilsum.sql.relation_compiler import UNIT_COLUMN, RelationCompiler
from veilsum.sql.relations import GENERATED_PREFIX, Extend, Filter, RelationNode, Scan, is_private, walk_nodes

MATERIALIZED_NAME = "relation_rows"
MAX_SHORTCUT_DEPTH = 100  # of a syntax tree
CONSTANT_PREFIX = f"{GENERATED_PREFIX}constant"


def get_constant_name(index: int) -> str:
    """Return the column name under which expressions read the constant at `index`."""
    return f"{CONSTANT_PREFIX}{index}"


class RelationalAggregate(BaseAggregate, frozen=True):
    """`aggregate` over the rows of `relation`.

    The parameters are the constants, then the encoded keys, and then those of `aggregate`.

    Attributes:
        aggregate: The aggregate.
        relation: Its rows.
        constant_count: The number of earlier noisy values that expressions may read.
        key_columns: The grouping expressions whose keys the coordinator sends.
        key_count: The number of keys for each of `key_columns`.
    """

    tag: ClassVar[str] = "relational"

    aggregate: Aggregate
    relation: RelationNode
    constant_count: int = 0
    key_columns: tuple[Expr, ...] = ()
    key_count: int = 0

    @property
    def output_size(self) -> int:
        return self._sized_aggregate.output_size

    @property
    def parameter_count(self) -> int:
        return self._own_parameter_count + self._sized_aggregate.parameter_count

    @property
    def l1_sensitivity(self) -> int:
        return self.aggregate.l1_sensitivity

    @property
    def l2_sensitivity_squared(self) -> int:
        return self.aggregate.l2_sensitivity_squared

    @property
    def contributions_per_unit(self) -> int:
        return self.aggregate.contributions_per_unit

    @property
    def sampling_rate(self) -> float:
        return self.aggregate.sampling_rate

    @property
    def spends_delta(self) -> bool:
        return self.aggregate.spends_delta

    @property
    def row_condition(self) -> Expr | None:
        return None  # the inner condition reads the columns of `relation`

    def get_mechanism_name(self, distribution: str) -> str:
        return self.aggregate.get_mechanism_name(distribution)

    def apply_selected_keys(self, selected_keys: SelectedKeys) -> Self:
        return replace(self, aggregate=self.aggregate.apply_selected_keys(selected_keys))

    def validate_dataset(self, dataset: Dataset, context: EvaluationContext) -> None:
        table, inner_context = self._derive_table(dataset, (0.0,) * self.constant_count, context)
        self._sized_aggregate.validate_dataset(table, inner_context)

    def compute_sums(
        self, dataset: Dataset, parameters: Float64Array, context: EvaluationContext
    ) -> Int64Array:
        aggregate, arguments = self._bind_parameters(dataset, parameters, context)
        return aggregate.compute_sums(*arguments)

    def compute_bounded_values(
        self, dataset: Dataset, parameters: Float64Array, context: EvaluationContext
    ) -> BoundedValues:
        aggregate, arguments = self._bind_parameters(dataset, parameters, context)
        return aggregate.compute_bounded_values(*arguments)

    @property
    def _own_parameter_count(self) -> int:
        return self.constant_count + len(self.key_columns) * self.key_count * prefix_selection.WORDS_PER_KEY

    @property
    def _sized_aggregate(self) -> Aggregate:
        """`aggregate` with `key_count` placeholders as the keys of each of `key_columns`."""
        keys = {
            column: (prefix_selection.PLACEHOLDER_KEYS[column.kind],) * self.key_count
            for column in self.key_columns
        }
        return self.aggregate.apply_selected_keys(keys) if keys else self.aggregate

    def _bind_parameters(
        self, dataset: Dataset, parameters: Float64Array, context: EvaluationContext
    ) -> tuple[Aggregate, tuple[Dataset, Float64Array, EvaluationContext]]:
        """Return the inner aggregate with its keys, and the arguments of its methods."""
        aggregate = self.aggregate
        if self.key_columns:
            words = parameters[self.constant_count : self._own_parameter_count].reshape(
                len(self.key_columns), -1
            )
            aggregate = aggregate.apply_selected_keys(
                {
                    column: prefix_selection.unpack_keys(row, column.kind)
                    for column, row in zip(self.key_columns, words, strict=True)
                }
            )
        table, inner_context = self._derive_table(
            dataset, tuple(parameters[: self.constant_count].tolist()), context
        )
        return aggregate, (table, parameters[self._own_parameter_count :], inner_context)

    def _derive_table(
        self, dataset: Dataset, constants: tuple[float, ...], context: EvaluationContext
    ) -> tuple[_DerivedTable, EvaluationContext]:
        """Return the rows of `relation`, with a context of their own, since aggregates cache by their own fields."""
        if not is_private(self.relation):
            raise QueryError("An aggregate with noise needs a private table.")
        table = _DerivedTable(cast(StreamingTable, dataset.as_table()), self, constants)
        key = self.relation, repr(constants)
        return table, context.get_cached(key, lambda: EvaluationContext(context.networks), slot=self.tag)


class RelationalSelection(RelationalAggregate, SelectionAggregate, frozen=True):
    """A `RelationalAggregate` whose inner aggregate is a selection."""

    tag: ClassVar[str] = "relational_selection"

    def run_selection(
        self,
        dataset: Dataset,
        parameters: Float64Array,
        context: EvaluationContext,
        noise: Laplace,
        row_multiplier: int,
    ) -> NoisyAggregate:
        aggregate, arguments = self._bind_parameters(dataset, parameters, context)
        return cast(SelectionAggregate, aggregate).run_selection(*arguments, noise, row_multiplier)

    def get_selected_keys(self, result: NoisyAggregate) -> SelectedKeys:
        return cast(SelectionAggregate, self.aggregate).get_selected_keys(result)


def wrap_aggregate(
    aggregate: Aggregate,
    relation: RelationNode,
    constant_count: int = 0,
    key_columns: tuple[Expr, ...] = (),
    key_count: int = 0,
) -> RelationalAggregate:
    """Return `aggregate` over the rows of `relation`. The other parameters are those of `RelationalAggregate`."""
    wrapper_type = RelationalSelection if aggregate.is_selection else RelationalAggregate
    return wrapper_type(aggregate, relation, constant_count, key_columns, key_count)


class _DerivedTable:
    """The rows of a relation as a `Dataset` and `StreamingTable`. Each query runs in the engine of `base`."""

    def __init__(
        self, base: StreamingTable, wrapper: RelationalAggregate, constants: tuple[float, ...]
    ) -> None:
        self._base = base
        self._node = wrapper.relation
        self._aggregate = wrapper.aggregate
        self._constants = constants
        self.relation = Relation(sql.build_table(MATERIALIZED_NAME), {})  # only its unknown row count is read

    def as_table(self) -> Self:
        return self

    def prepare_query(self, cache_key: object, build_query: QueryBuilder) -> None:
        self._base.prepare_query(*self._wrap_query(cache_key, build_query))

    def run_query(self, cache_key: object, build_query: QueryBuilder) -> QueryColumns:
        return self._base.run_query(*self._wrap_query(cache_key, build_query))

    def prepare_batches(self, cache_key: object, build_query: QueryBuilder) -> None:
        self._base.prepare_batches(*self._wrap_query(cache_key, build_query))

    def open_batches[B](
        self,
        cache_key: object,
        build_query: QueryBuilder,
        split_blocks: BlockSplitter[B],
        build_partition: PartitionBuilder | None = None,
    ) -> RowBatches[B]:
        # Reading by partition would compute the relation once for each.
        return self._base.open_batches(*self._wrap_query(cache_key, build_query), split_blocks)

    def require_row_access(self) -> None:
        self._base.require_row_access()

    def _wrap_query(self, cache_key: object, build_query: QueryBuilder) -> tuple[object, QueryBuilder]:
        return (self._node, self._constants, cache_key), functools.partial(self._build_query, build_query)

    def _build_query(self, build_query: QueryBuilder, base: Relation, dialect: Dialect) -> EngineQuery:
        constants = {get_constant_name(index): value for index, value in enumerate(self._constants)}
        compiler = RelationCompiler(lambda scan: base.get_table(scan.table), dialect, constants)
        columns = [
            node
            for expression in _list_expressions(self._aggregate)
            for node in expression.walk()
            if node.op == "column" and node.value != UNIT_COLUMN
        ]
        relation = compiler.compile_relation(self._node, columns)
        # `max_unit_rows` depends on the rows, so it must not decide whether a query fails. The query without it is
        # always built, and is replaced only if it is far from every engine's limit on nesting.
        query = self._apply_aggregate(build_query, dataclasses.replace(relation, max_unit_rows=None), dialect)
        if relation.max_unit_rows is not None and _compute_depth(query.tree) <= MAX_SHORTCUT_DEPTH:
            query = self._apply_aggregate(build_query, relation, dialect)
        return EngineQuery(query.tree, {**compiler.lookups, **query.lookups})

    def _apply_aggregate(
        self, build_query: QueryBuilder, relation: Relation, dialect: Dialect
    ) -> EngineQuery:
        # A contribution bound scans its rows twice, so DuckDB stores those that are costly to compute.
        is_cheap = all(isinstance(node, Scan | Filter | Extend) for node in walk_nodes(self._node))
        if dialect.is_remote or is_cheap or UNIT_COLUMN not in relation.columns:
            return build_query(relation, dialect)
        query = build_query(dataclasses.replace(relation, source=sql.build_table(MATERIALIZED_NAME)), dialect)
        cte = exp.CTE(
            this=relation.source,
            alias=exp.TableAlias(this=exp.to_identifier(MATERIALIZED_NAME)),
            materialized=True,
        )
        query.tree.set("with_", exp.With(expressions=[cte]))
        return query


def _compute_depth(tree: exp.Expr) -> int:
    """Return the number of levels of `tree`, whose nodes may be shared."""
    depth, level = 0, {id(tree): tree}
    while level:
        depth, level = (
            depth + 1,
            {id(child): child for node in level.values() for child in node.iter_expressions()},
        )
    return depth


def _list_expressions(value: Any) -> Iterator[Expr]:
    """Yield the expressions among the fields of an aggregate, at any depth."""
    if isinstance(value, Expr):
        yield value
    elif isinstance(value, msgspec.Struct | tuple | list):
        for item in msgspec.structs.astuple(value) if isinstance(value, msgspec.Struct) else value:
            if not isinstance(item, float | int | str):
                yield from _list_expressions(item)
