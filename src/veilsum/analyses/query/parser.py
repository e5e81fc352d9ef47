"""A query's request, and the measurements that it consists of."""

from collections.abc import Mapping
from typing import Literal

import msgspec

from veilsum.config.requests import Request
from veilsum.sql.expressions import Column, Expr
from veilsum.sql.relations import RelationNode

# "people" is COUNT(DISTINCT unit).
type AggregateFunction = Literal[
    "count", "people", "sum", "avg", "variance", "var_pop", "stddev", "stddev_pop", "quantile"
]

SUPPORTED_AGGREGATES_HINT = "Use COUNT, SUM, AVG, VARIANCE, STDDEV, MEDIAN or QUANTILE."


class QueryRequest(Request, frozen=True, tag="sql"):
    """A SQL query. With `interval="total"`, its confidence intervals include sampling error."""

    sql: str
    interval: Literal["noise", "total"] = "noise"


class AggregateCall(msgspec.Struct, frozen=True):
    """One aggregate function over people.

    Attributes:
        name: Its alias, or else its default name.
        function: The statistic to estimate.
        column: Its argument, or None for a count of all rows or privacy units.
        level: The level of a quantile.
    """

    name: str
    function: AggregateFunction
    column: Column | None = None
    level: float = 0.5

    def is_equivalent(self, other: AggregateCall) -> bool:
        """Return whether `other` differs from this call in at most its name."""
        return (self.function, self.column, self.level) == (other.function, other.column, other.level)


class Measurement(msgspec.Struct, frozen=True):
    """Aggregates over people by group, which become one noisy table.

    Attributes:
        table: The name of the noisy table.
        calls: The aggregates.
        groups: The GROUP BY expressions. One that has no values or bins needs partition selection.
        where: The condition that the rows satisfy, if any.
        columns: The columns whose declarations limit the groups that can have rows.
        relation: The rows, with `where` applied, or None if they are those of the main table that satisfy it.
        max_rows: The bound on one privacy unit's rows.
        constant_count: The number of earlier noisy values that expressions may read.
    """

    table: str
    calls: tuple[AggregateCall, ...]
    groups: tuple[Column, ...]
    where: Expr | None
    columns: Mapping[str, Column]
    relation: RelationNode | None
    max_rows: int
    constant_count: int


# The columns of a noisy table. All but the first two are followed by the index of a group or a call.
POSITION_COLUMN = "position"
IS_EMPTY_COLUMN = "is_empty"  # whether the group cannot be told from empty
KEY_COLUMN = "key"
RANK_COLUMN = "rank"  # the position of a key among its column's labels
ESTIMATE_COLUMNS = ("value", "low", "high", "mostly_noise")
