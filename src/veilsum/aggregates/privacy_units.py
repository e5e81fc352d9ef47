"""Counts of privacy units: by public group, by private key (partition selection) and by size of contribution.

Claim: a privacy unit counts at most once in a group, however many rows it has, and in at most `max_groups` groups.
In a `ContributionHistogram` it counts in exactly one bin.
"""

import math
from collections.abc import Callable
from typing import ClassVar, Literal, Self

import numpy as np
from msgspec.structs import replace
from sqlglot import exp

from veilsum.aggregates import base, contribution_bounds
from veilsum.aggregates.base import GROUP_COLUMN, SelectionAggregate, SqlAggregate, get_element_column
from veilsum.aggregates.contribution_bounds import (
    KEY_CODE,
    KEY_CODE_NAME,
    KEY_HASH_NAME,
    UNIT_ID_NAME,
    build_integer_sum,
    build_row_count,
)
from veilsum.aggregates.grouping import Grouping, build_flat_index, count_groups
from veilsum.noise import Laplace
from veilsum.plan import (
    BoundedValues,
    Dataset,
    EvaluationContext,
    Float64Array,
    Int64Array,
    NoisyAggregate,
    SelectedKeys,
    SqlTable,
)
from veilsum.sql import builder as sql
from veilsum.sql.builder import LOOKUP_KEY, LOOKUP_VALUE, EngineQuery, Node, Relation, SelectBuilder
from veilsum.sql.compiler import Dialect, ExpressionCompiler
from veilsum.sql.expressions import Expr, Scalar, ValueType
from veilsum.sql.function_compiler import restrict_to_calendar

KEY_DTYPES = {"number": "float64", "text": "object", "bool": "bool", "date": "datetime64[D]"}

_UNIT_COUNT_NAME = "unit_count"
_UNIT_COUNT = sql.build_column(_UNIT_COUNT_NAME)
_GROUP = sql.build_column(GROUP_COLUMN)
_RAW_KEY = sql.build_column(LOOKUP_KEY)

type KeyConverter = Callable[[SelectBuilder, Node], Node]


class _UnitCount(SqlAggregate, frozen=True, kw_only=True):
    """Each privacy unit adds `max_contribution` to at most `max_groups` of the groups in which it has a row.

    A unit in more groups keeps exactly `max_groups`, sampled pseudorandomly from its own rows and id. Without a
    `privacy_unit_id`, each row is a unit.
    """

    max_contribution: int
    privacy_unit_id: Expr | None = None
    max_groups: int = 1
    where: Expr | None = None

    @property
    def l1_sensitivity(self) -> int:
        return self.max_groups * self.max_contribution

    @property
    def l2_sensitivity_squared(self) -> int:
        return self.max_groups * self.max_contribution**2

    @property
    def row_condition(self) -> Expr | None:
        return self.where

    def _count_units(
        self,
        compiler: ExpressionCompiler,
        raw_key: Node,
        convert_key: KeyConverter,
        group_type: ValueType,
        where: Node | None,
        dialect: Dialect,
    ) -> EngineQuery:
        """Return the weighted count of units in each group.

        A row's group is `convert_key` of its `raw_key`. A null group is excluded before sampling, so it does not
        use up one of a unit's `max_groups`.
        """
        builder = compiler.builder
        raw_key = builder.bind_value(raw_key)
        count = {_UNIT_COUNT_NAME: build_row_count()}
        by_raw_key = SelectBuilder(
            sql.build_grouped_select(builder, {LOOKUP_KEY: raw_key}, count, where), builder.lookups
        )
        group = by_raw_key.bind_value(convert_key(by_raw_key, _RAW_KEY))
        keys = by_raw_key.build_select(
            [_RAW_KEY, sql.build_alias(group, GROUP_COLUMN), _UNIT_COUNT], sql.build_is_not_null(group)
        )
        if self.privacy_unit_id is None:
            return _build_scaled_counts(SelectBuilder(keys, builder.lookups), self.max_contribution)

        coded_keys = _add_key_codes(keys, group_type, dialect)
        # The dialect's equality matches a stored null, which may be recoded as a value.
        code, key_hash = builder.join_on_key(
            raw_key, coded_keys, (KEY_CODE_NAME, KEY_HASH_NAME), dialect.key_equality
        )
        unit_id = compiler.compile_value(self.privacy_unit_id)
        # Ids are slow to read, so rows without one are dropped only here. Their keys get codes but no count.
        conditions = [sql.build_is_not_null(code), sql.build_is_not_null(unit_id)]
        if where is not None:
            conditions.append(where)
        columns = [
            sql.build_alias(unit_id, UNIT_ID_NAME),
            sql.build_alias(code, KEY_CODE_NAME),
            sql.build_alias(key_hash, KEY_HASH_NAME),
        ]
        unit_keys = builder.build_select(columns, sql.combine_terms(exp.And, conditions))
        sampled_keys = SelectBuilder(
            contribution_bounds.sample_unit_keys(unit_keys, self.max_groups, dialect)
        )

        by_code = SelectBuilder(sql.build_grouped_select(sampled_keys, {KEY_CODE_NAME: KEY_CODE}, count))
        groups_by_code = sql.build_grouped_select(
            SelectBuilder(coded_keys), {LOOKUP_KEY: KEY_CODE, LOOKUP_VALUE: _GROUP}, {}
        )
        (decoded_group,) = by_code.join_on_key(KEY_CODE, groups_by_code)
        counts = by_code.build_select([sql.build_alias(decoded_group, GROUP_COLUMN), _UNIT_COUNT])
        return _build_scaled_counts(SelectBuilder(counts, builder.lookups), self.max_contribution)


class DistinctUnitCount(_UnitCount, frozen=True):
    """The number of privacy units in each public group, in C order."""

    tag: ClassVar[str] = "distinct_unit_count"

    groupings: tuple[Grouping, ...] = ()

    @property
    def output_size(self) -> int:
        return count_groups(self.groupings)

    def apply_selected_keys(self, selected_keys: SelectedKeys) -> Self:
        groupings = tuple(grouping.apply_selected_keys(selected_keys) for grouping in self.groupings)
        return replace(self, groupings=groupings)

    def build_query(self, relation: Relation, dialect: Dialect) -> EngineQuery:
        compiler = ExpressionCompiler(SelectBuilder(relation.source), relation.columns)
        index = build_flat_index(compiler, self.groupings)
        where = compiler.compile_condition(relation.where, self.where)
        return self._count_units(compiler, index, lambda _builder, key: key, "number", where, dialect)


class PartitionSelection(SelectionAggregate, _UnitCount, frozen=True):
    """The number of privacy units for each non-null key that `value` takes, on a single table.

    Which keys occur is private, so `select_partitions` releases only those whose noisy count reaches a threshold,
    and of those at most the `max_keys` largest.
    """

    tag: ClassVar[str] = "partition_selection"

    value: Expr
    delta: float  # the allowed probability of releasing any key that only one privacy unit has
    max_keys: int

    @property
    def output_size(self) -> int:
        return 0  # no key is public in advance

    @property
    def spends_delta(self) -> bool:
        return True

    def get_mechanism_name(self, distribution: str) -> str:
        return f"partition selection by a threshold on {distribution}"

    def build_query(self, relation: Relation, dialect: Dialect) -> EngineQuery:
        compiler = ExpressionCompiler(SelectBuilder(relation.source), relation.columns)
        # Grouping by the stored cell converts each distinct spelling once, instead of each row.
        if self.value.op == "column" and dialect.groups_raw_cells:
            column = compiler.get_groupable_column(str(self.value.value))
            raw_key = sql.build_column(column.identifier)
        else:
            column = None
            raw_key = compiler.compile_value(self.value)

        def convert_key(builder: SelectBuilder, key: Node) -> Node:
            value = builder.bind_value(column.convert(builder, key) if column else key)
            return _build_releasable_key(value, self.value.kind)

        where = compiler.compile_condition(relation.where, self.where)
        return self._count_units(compiler, raw_key, convert_key, self.value.kind, where, dialect)

    def count_units_by_key(self, table: SqlTable) -> tuple[list[Scalar], Int64Array]:
        """Return the sorted keys and their exact weighted counts. Text is normalized and numbers are finite."""
        columns = table.run_query(self, self.build_query)
        keys = np.asarray(columns[GROUP_COLUMN], KEY_DTYPES[self.value.kind])
        counts = np.asarray(columns[get_element_column(0)], np.int64)
        order = np.argsort(keys)
        return keys[order].tolist(), counts[order]

    def compute_bounded_values(
        self, dataset: Dataset, parameters: Float64Array, context: EvaluationContext
    ) -> BoundedValues:
        keys, counts = self.count_units_by_key(dataset.as_table())
        return dict(zip(keys, counts.tolist(), strict=True))

    def run_selection(
        self,
        dataset: Dataset,
        parameters: Float64Array,
        context: EvaluationContext,
        noise: Laplace,
        row_multiplier: int,
    ) -> NoisyAggregate:
        keys, counts = self.count_units_by_key(dataset.as_table())
        return select_partitions(self, noise, keys, counts * row_multiplier)

    def get_selected_keys(self, result: NoisyAggregate) -> SelectedKeys:
        return {self.value: result.keys}


class ContributionHistogram(SqlAggregate, frozen=True):
    """A histogram of a statistic of each privacy unit, from which a contribution bound can be chosen.

    A unit adds `max_contribution` to the bin i with edges[i − 1] < statistic ≤ edges[i]. The first and last bins are
    open-ended. The statistic is one of:

    - "rows": the unit's row count.
    - "values": its number of distinct non-null values of `value`.
    - "total": its sum of |clip(value, low, high)|, with each row rounded up to a multiple of `resolution`.
    """

    tag: ClassVar[str] = "contribution_histogram"

    privacy_unit_id: Expr
    statistic: Literal["rows", "values", "total"]
    edges: tuple[float, ...]
    max_contribution: int
    value: Expr | None = None
    low: float = 0.0
    high: float = 0.0
    resolution: float = 1.0
    where: Expr | None = None

    @property
    def output_size(self) -> int:
        return len(self.edges) + 1

    @property
    def l1_sensitivity(self) -> int:
        return self.max_contribution

    @property
    def l2_sensitivity_squared(self) -> int:
        return self.max_contribution**2

    @property
    def row_condition(self) -> Expr | None:
        return self.where

    def build_query(self, relation: Relation, dialect: Dialect) -> EngineQuery:
        builder = SelectBuilder(relation.source)
        compiler = ExpressionCompiler(builder, relation.columns)
        unit_id = compiler.compile_value(self.privacy_unit_id)
        statistic = self._build_statistic(compiler)
        where = compiler.compile_condition(
            relation.where, self.where, contribution_bounds.build_has_id_condition(self.privacy_unit_id)
        )
        by_unit = SelectBuilder(
            sql.build_grouped_select(builder, {UNIT_ID_NAME: unit_id}, {"statistic": statistic}, where),
            builder.lookups,
        )
        # A grouping's bins include their lower edges and these include their upper edges, so everything is negated.
        negated_edges = (-math.inf, *(-edge for edge in reversed(self.edges)), math.inf)
        negated_bins = Grouping(Expr("literal", "number"), edges=negated_edges)
        negated_statistic = sql.build_binary(exp.Sub, sql.build_double(0), sql.build_column("statistic"))
        reversed_index = negated_bins.build_value_index(by_unit, negated_statistic)
        index = by_unit.bind_value(
            sql.build_binary(exp.Sub, sql.build_integer(len(self.edges)), reversed_index)
        )
        counts = sql.build_grouped_select(
            by_unit, {GROUP_COLUMN: index}, {_UNIT_COUNT_NAME: build_row_count()}
        )
        return _build_scaled_counts(SelectBuilder(counts, by_unit.lookups), self.max_contribution)

    def _build_statistic(self, compiler: ExpressionCompiler) -> Node:
        """Return the statistic of one unit's rows. A total is summed in integers, so it is independent of order."""
        if self.statistic == "rows" or self.value is None:
            return sql.build_cast(build_row_count(), "DOUBLE")
        value = compiler.builder.bind_value(compiler.compile_value(self.value))
        if self.statistic == "values":
            return sql.build_cast(sql.build_call("COUNT", exp.Distinct(expressions=[value])), "DOUBLE")
        base.check_row_contribution(math.ceil(max(abs(self.low), abs(self.high)) / self.resolution))
        resolution = sql.build_double(self.resolution)
        magnitude = sql.build_call("ABS", base.build_clamp(value, self.low, self.high))
        quantized = sql.build_call("CEIL", sql.build_binary(exp.Div, magnitude, resolution))
        total = build_integer_sum(sql.build_cast(quantized, "BIGINT"))
        return sql.build_binary(exp.Mul, sql.build_cast(total, "DOUBLE"), resolution)


def compute_selection_threshold(aggregate: PartitionSelection, noise: Laplace) -> int:
    """Return a noisy count that one privacy unit's key reaches with probability at most delta / max_groups.

    With α = e^(−1/scale), P(noise ≥ t) = αᵗ / (1 + α). The extra factor and the extra step exceed the floating-point
    error.
    """
    scale = float(noise.scale)
    margin = scale * math.log(aggregate.max_groups / (aggregate.delta * (1 + math.exp(-1 / scale))))
    return aggregate.max_contribution + max(0, math.ceil(margin * (1 + 1e-12))) + 1


def select_partitions(
    aggregate: PartitionSelection, noise: Laplace, keys: list[Scalar], counts: Int64Array
) -> NoisyAggregate:
    """Return the keys whose noisy counts reach the threshold, with those noisy counts.

    Claim: this is (ε, δ)-DP, where ε is that of `noise`. For keys that other privacy units also have, it is the
    Laplace mechanism followed by post-processing. A key that only the added unit has is absent from the neighbouring
    table. There are at most `max_groups` such keys, and each reaches the threshold with probability at most
    δ / max_groups.

    Assumption: `keys` is sorted, so that its order reveals nothing about the rows.
    """
    noisy_counts = counts + noise.draw_samples(len(keys))
    above_threshold = np.flatnonzero(noisy_counts >= compute_selection_threshold(aggregate, noise))
    largest_first = np.argsort(-noisy_counts[above_threshold], kind="stable")
    selected = np.sort(above_threshold[largest_first[: aggregate.max_keys]])
    selected_keys = tuple(keys[index] for index in selected)
    return NoisyAggregate(noisy_counts[selected].astype(np.float64), noise, keys=selected_keys)


def _add_key_codes(keys: exp.Select, group_type: ValueType, dialect: Dialect) -> exp.Select:
    """Add each group's hash, and its rank as a code. Other units' keys change the codes but never their order."""
    sort_key = dialect.collate_bytewise(_GROUP) if group_type == "text" else _GROUP
    rank = exp.Window(this=sql.build_call("DENSE_RANK"), order=exp.Order(expressions=[sort_key]), over="OVER")
    code = sql.build_binary(exp.Sub, rank, sql.build_integer(1))
    builder = SelectBuilder(keys)
    key_hash = contribution_bounds.build_key_hash(builder, _GROUP, group_type, dialect)
    return builder.build_select(
        [_RAW_KEY, _GROUP, sql.build_alias(code, KEY_CODE_NAME), sql.build_alias(key_hash, KEY_HASH_NAME)]
    )


def _build_scaled_counts(counts: SelectBuilder, max_contribution: int) -> EngineQuery:
    """Return the final query: each group's unit count, multiplied by `max_contribution`."""
    base.check_row_contribution(max_contribution)
    total = sql.build_binary(exp.Mul, build_integer_sum(_UNIT_COUNT), sql.build_integer(max_contribution))
    tree = sql.build_grouped_select(counts, {GROUP_COLUMN: _GROUP}, {get_element_column(0): total})
    return EngineQuery(tree, counts.lookups)


def _build_releasable_key(value: Node, value_type: ValueType) -> Node:
    """Return `value`, or null if a result cannot represent it.

    −0.0 becomes 0.0, because otherwise one row could determine how a key is formatted.
    """
    if value_type == "number":
        zero = sql.build_double(0)
        is_zero = sql.build_binary(exp.EQ, value, zero)
        is_finite = sql.build_binary(exp.LT, sql.build_call("ABS", value), sql.build_double(math.inf))
        return sql.build_case([(is_zero, zero), (is_finite, value)], exp.Null())
    return restrict_to_calendar(value) if value_type == "date" else value
