"""Features and labeled examples, the queries that fetch them as a matrix, and exact arithmetic on them.

A numeric feature has one *term*. A categorical feature has one indicator term for each group, including the null group.
Arrays hold one example in each column.

Claim: the queries give each matrix row from one table row. Under a `RowBound`, the matrix has at most `max_rows` rows
of each privacy unit.
"""

from dataclasses import dataclass
from typing import ClassVar

import msgspec
import numpy as np
from sqlglot import exp

from veilsum.aggregates import contribution_bounds
from veilsum.aggregates.contribution_bounds import POSITION_NAME, UNIT_ID_NAME, RowBound
from veilsum.aggregates.grouping import Grouping
from veilsum.aggregates.row_batches import MatrixColumns, build_matrix_columns, get_matrix_column_name
from veilsum.plan import Float64Array, Int64Array, SqlTable
from veilsum.sql import builder as sql
from veilsum.sql.builder import EngineQuery, Relation, SelectBuilder
from veilsum.sql.compiler import Dialect, ExpressionCompiler
from veilsum.sql.expressions import Expr

MAX_FACTOR = 2.0**21  # of any factor in a product, so that 2^11 products of two factors sum to at most 2^53


class NumericFeature(msgspec.Struct, frozen=True):
    """A numeric feature, clipped to [low, high]."""

    tag: ClassVar[str] = "numeric_feature"

    value: Expr
    low: float
    high: float


Feature = NumericFeature | Grouping


class LabeledExamples(msgspec.Struct, frozen=True):
    """The rows that satisfy `where`, as features and a target, which is a class or a number.

    Attributes:
        contribution_bound: Samples each privacy unit's rows. The plan pays for each row.
        products: The terms of interactions, as in `terms.TermLayout`.
        auxiliary: A Poisson model's exposure, or a Cox model's time and strata. Like the target, none may be null.
        drops_incomplete: Whether training skips the rows that have a null feature.
    """

    tag: ClassVar[str] = "examples"

    features: tuple[Feature, ...]
    target: Feature
    where: Expr | None = None
    contribution_bound: RowBound | None = None
    products: tuple[tuple[int, int], ...] = ()
    auxiliary: tuple[Feature, ...] = ()
    drops_incomplete: bool = False

    @property
    def inputs(self) -> tuple[Expr | Grouping, ...]:
        """The matrix columns to fetch: one for each feature, one for each auxiliary column, then the target."""
        return tuple(map(get_feature_input, (*self.features, *self.auxiliary, self.target)))

    @property
    def row_condition(self) -> Expr:
        """The condition that a row must meet to be an example."""
        condition = build_labeled_condition(self.where, self.target)
        for feature in self.auxiliary:
            condition = build_labeled_condition(condition, feature)
        return condition

    @property
    def class_count(self) -> int:
        """The number of classes. With a numeric target, all rows are in one class."""
        return 1 if isinstance(self.target, NumericFeature) else self.target.group_count - 1

    @property
    def score_count(self) -> int:
        """The number of linear scores: one for each class, except that two classes need only the second's."""
        return 1 if self.class_count == 2 else self.class_count


@dataclass(frozen=True)
class MatrixQuery:
    """The `columns` of the rows that satisfy `where`, in the table's order, sampled to `contribution_bound`."""

    columns: MatrixColumns
    where: Expr | None = None
    contribution_bound: RowBound | None = None

    def validate_table(self, table: SqlTable) -> None:
        """Raise if `table` cannot run the query. This reads no row."""
        table.require_row_access()
        table.prepare_query(self, self._build_query)

    def fetch_matrix(self, table: SqlTable) -> Float64Array:
        """Return a matrix with one row for each selected row of `table`."""
        table.require_row_access()
        result = table.run_query(self, self._build_query)
        matrix = np.empty((len(result[POSITION_NAME]), len(self.columns)))
        for index in range(len(self.columns)):
            matrix[:, index] = result[get_matrix_column_name(index)]
        return matrix

    def _build_query(self, relation: Relation, dialect: Dialect) -> EngineQuery:
        row_number = sql.build_alias(exp.Window(this=exp.RowNumber(), over="OVER"), POSITION_NAME)
        builder = SelectBuilder(sql.build_select([exp.Star(), row_number], relation.source))
        compiler = ExpressionCompiler(builder, relation.columns)
        position = sql.build_column(POSITION_NAME)
        columns = [position, *build_matrix_columns(compiler, self.columns)]
        bound = self.contribution_bound
        if bound:
            columns.append(sql.build_alias(compiler.compile_value(bound.privacy_unit_id), UNIT_ID_NAME))
        where = compiler.compile_condition(
            relation.where, self.where, contribution_bounds.build_bound_condition(bound)
        )
        tree = builder.build_select(columns, where)
        if bound:
            tree = contribution_bounds.sample_unit_rows(tree, bound.max_rows, dialect)
        return EngineQuery(tree.order_by(position, copy=False), builder.lookups)


def get_feature_input(feature: Feature) -> Expr | Grouping:
    """Return the matrix column that a table evaluates for `feature`."""
    return feature.value if isinstance(feature, NumericFeature) else feature


def get_term_count(feature: Feature) -> int:
    """Return the number of terms that `feature` adds to the design row."""
    return 1 if isinstance(feature, NumericFeature) else feature.group_count


def build_labeled_condition(where: Expr | None, target: Feature) -> Expr:
    """Return the condition that a row satisfies `where` and has a non-null `target`."""
    has_target = Expr("not", "bool", (Expr("is_null", "bool", (target.value,)),))
    return has_target if where is None else Expr("and", "bool", (where, has_target))


def clip_finite(values: Float64Array, low: float, high: float) -> Float64Array:
    """Return `values` clipped to [low, high], with NaN treated as 0."""
    return np.clip(np.where(np.isnan(values), 0.0, values), low, high)


def round_in_place(values: Float64Array) -> Float64Array:
    """Round `values`, which has no NaN, to the nearest integers within ±MAX_FACTOR, and return it."""
    return np.clip(np.rint(values, out=values), -MAX_FACTOR, MAX_FACTOR, out=values)


def compute_norm_powers(values: Float64Array, norm: int) -> Float64Array:
    """Return each column's L1 norm or squared L2 norm. The result is exact for integers within ±MAX_FACTOR."""
    powers: Float64Array = np.abs(values).sum(axis=0) if norm == 1 else np.einsum("ij,ij->j", values, values)
    return powers


def compute_norms(norm_powers: Float64Array, norm: int) -> Float64Array:
    """Return the norms for `norm_powers`, raised to at least 1 so that they can be divisors."""
    return np.maximum(norm_powers if norm == 1 else np.sqrt(norm_powers), 1.0)


def to_group_indices(values: Float64Array, grouping: Grouping) -> Int64Array:
    """Return `values` as group indices. Any value outside their range becomes the null group."""
    null_group = grouping.group_count - 1
    return np.where((values >= 0) & (values < null_group), values, null_group).astype(np.int64)


def to_class_indices(values: Float64Array, target: Feature) -> Int64Array:
    """Return `values` as class indices. A null target gets the index after the last class."""
    if isinstance(target, NumericFeature):
        return np.isnan(values).astype(np.int64)
    return to_group_indices(values, target)


def scale_to_unit_interval(values: Float64Array, feature: NumericFeature) -> Float64Array:
    """Return `values` clipped to `feature`'s bounds and scaled to [0, 1]. NaN, which means null, is preserved."""
    scaled: Float64Array = np.clip(values, feature.low, feature.high)
    scaled -= feature.low
    scaled /= feature.high - feature.low
    return scaled


def fetch_matrix_with_units(
    table: SqlTable, columns: MatrixColumns, where: Expr | None, privacy_unit_id: Expr
) -> tuple[Float64Array, Int64Array]:
    """Return the rows that satisfy `where`, in no fixed order, and for each an integer that identifies its unit."""

    def build_query(relation: Relation, _dialect: Dialect) -> EngineQuery:
        builder = SelectBuilder(relation.source)
        compiler = ExpressionCompiler(builder, relation.columns)
        matrix_columns = build_matrix_columns(compiler, columns)
        by_unit = exp.Order(expressions=[compiler.compile_value(privacy_unit_id)])
        unit_rank = exp.Window(this=sql.build_call("DENSE_RANK"), order=by_unit, over="OVER")
        condition = compiler.compile_condition(
            relation.where, where, contribution_bounds.build_has_id_condition(privacy_unit_id)
        )
        tree = builder.build_select([*matrix_columns, sql.build_alias(unit_rank, UNIT_ID_NAME)], condition)
        return EngineQuery(tree, builder.lookups)

    table.require_row_access()
    result = table.run_query(("matrix_with_units", list(columns), where, privacy_unit_id), build_query)
    names = map(get_matrix_column_name, range(len(columns)))
    matrix = np.column_stack([np.asarray(result[name], np.float64) for name in names])
    return matrix, np.asarray(result[UNIT_ID_NAME], np.int64)
