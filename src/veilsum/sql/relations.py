"""Relational operators as a tree, which `relation_compiler` turns into SQL.

Every column of a tree has a distinct name. A relation is *private* if it scans a private table. Each of its rows
then belongs to one privacy unit, whose id is an implicit column that no operator can change or drop.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import ClassVar, Literal

import msgspec

from veilsum.sql.expressions import Expr, simplify_condition

GENERATED_PREFIX = "\0"  # starts the name of every column that the study does not declare

type RelationNode = Scan | Filter | Extend | InnerJoin | Join | GroupBy | Window | Union
type NamedExprs = tuple[tuple[str, Expr], ...]
type JoinKind = Literal["left", "full", "semi", "anti"]
type CallFunction = Literal[
    "count",
    "count_distinct",
    "sum",
    "min",
    "max",
    "row_number",
    "rank",
    "dense_rank",
    "ntile",
    "lag",
    "lead",
    "first_value",
    "last_value",
]


class Scan(msgspec.Struct, frozen=True):
    """The rows of `table`, with `prefix` before the name of each column. `fingerprint` pins a public table."""

    tag: ClassVar[str] = "scan"

    table: str
    prefix: str
    is_private: bool
    fingerprint: str = ""


class Filter(msgspec.Struct, frozen=True):
    """The rows of `input` for which every condition is true."""

    tag: ClassVar[str] = "filter"

    input: RelationNode
    conditions: tuple[Expr, ...]


class Extend(msgspec.Struct, frozen=True):
    """The rows of `input`, with further `columns`."""

    tag: ClassVar[str] = "extend"

    input: RelationNode
    columns: NamedExprs


class InnerJoin(msgspec.Struct, frozen=True):
    """Every combination of rows of `inputs` in which the private rows belong to one unit."""

    tag: ClassVar[str] = "inner_join"

    inputs: tuple[RelationNode, ...]


class Join(msgspec.Struct, frozen=True):
    """An outer, semi or anti join. Two private rows match only if they belong to one unit."""

    tag: ClassVar[str] = "join"

    kind: JoinKind
    left: RelationNode
    right: RelationNode
    conditions: tuple[Expr, ...]


class Call(msgspec.Struct, frozen=True):
    """An aggregate or window function, whose result is the column `name`.

    Attributes:
        name: The name of the result.
        function: The function.
        argument: Its argument, if it has one.
        constant: The offset of "lag" and "lead", or the bucket count of "ntile". For "sum", the steps per unit of
            the grid to which each term is rounded, and the result is in steps; 0 adds doubles, in any order, and is
            for public rows only.
    """

    tag: ClassVar[str] = "call"

    name: str
    function: CallFunction
    argument: Expr | None = None
    constant: float = 0


class GroupBy(msgspec.Struct, frozen=True):
    """One row for each value of `keys`, and for each unit if `input` is private."""

    tag: ClassVar[str] = "group_by"

    input: RelationNode
    keys: NamedExprs
    calls: tuple[Call, ...]


class SortKey(msgspec.Struct, frozen=True):
    """One term of ORDER BY."""

    tag: ClassVar[str] = "sort_key"

    value: Expr
    is_descending: bool = False
    nulls_first: bool = False


class Window(msgspec.Struct, frozen=True):
    """The rows of `input`, with `calls` over each value of `partition`, and each unit if `input` is private.

    `frame` has the offsets of the first and last row from the current one, where None is unbounded. Without it, the
    frame ends with the current row's peers.
    """

    tag: ClassVar[str] = "window"

    input: RelationNode
    calls: tuple[Call, ...]
    partition: tuple[Expr, ...] = ()
    order: tuple[SortKey, ...] = ()
    frame: tuple[int | None, int | None] | None = None


class Union(msgspec.Struct, frozen=True):
    """The rows of all `inputs`. `columns` has, for each input, its expression for each of `names`."""

    tag: ClassVar[str] = "union"

    inputs: tuple[RelationNode, ...]
    names: tuple[str, ...]
    columns: tuple[tuple[Expr, ...], ...]


def list_inputs(node: RelationNode) -> tuple[RelationNode, ...]:
    """Return the relations that `node` reads."""
    match node:
        case Scan():
            return ()
        case InnerJoin() | Union():
            return node.inputs
        case Join():
            return node.left, node.right
    return (node.input,)


def walk_nodes(node: RelationNode) -> Iterator[RelationNode]:
    """Yield `node` and its descendants, in pre-order."""
    yield node
    for child in list_inputs(node):
        yield from walk_nodes(child)


def list_scans(node: RelationNode) -> list[Scan]:
    """Return the scans in the tree of `node`."""
    return [child for child in walk_nodes(node) if isinstance(child, Scan)]


def is_private(node: RelationNode) -> bool:
    """Return whether the rows of `node` belong to privacy units."""
    return any(scan.is_private for scan in list_scans(node))


def has_column(node: RelationNode, name: str) -> bool:
    """Return whether `node` has the column `name`."""
    match node:
        case Scan():
            return name.startswith(node.prefix) if node.prefix else not name.startswith(GENERATED_PREFIX)
        case GroupBy():
            return name in dict(node.keys) or any(call.name == name for call in node.calls)
        case Union():
            return name in node.names
        case Join(kind="semi" | "anti"):
            return has_column(node.left, name)
        case Extend() if name in dict(node.columns):
            return True
        case Window() if any(call.name == name for call in node.calls):
            return True
    return any(has_column(child, name) for child in list_inputs(node))


def build_filter(node: RelationNode, conditions: Sequence[Expr]) -> RelationNode:
    """Return the rows of `node` that satisfy `conditions`."""
    return Filter(node, tuple(conditions)) if conditions else node


def split_conjuncts(conditions: Iterable[Expr]) -> list[Expr]:
    """Return conditions that are all true for the same rows as `conditions`, split at each AND.

    A term that every branch of an OR has becomes a condition of its own, so that a join can use it.
    """
    conjuncts = []
    for condition in map(simplify_condition, conditions):
        if condition.op == "and":
            conjuncts += split_conjuncts(condition.args)
            continue
        if condition.op == "or":
            first, *others = (split_conjuncts([branch]) for branch in condition.args)
            conjuncts += [term for term in first if all(term in branch for branch in others)]
        conjuncts.append(condition)
    return list(dict.fromkeys(conjuncts))


def build_conjunction(conditions: Sequence[Expr]) -> Expr | None:
    """Return the AND of `conditions`, or None if there are none."""
    if len(conditions) > 1:
        return Expr("and", "bool", tuple(conditions))
    return conditions[0] if conditions else None
