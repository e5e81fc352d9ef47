"""Combines the tables of a FROM clause, and refuses a join whose conditions would match different people's rows."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from veilsum.analyses.query.views import Translation, View
from veilsum.errors import QueryError
from veilsum.sql import relations
from veilsum.sql.expressions import Expr
from veilsum.sql.relations import InnerJoin, Join, JoinKind


class _Part(NamedTuple):
    """A table of a FROM clause. If it is on the null side of a join, `conditions` are those of its ON."""

    view: View
    conditions: tuple[Expr, ...] | None = None


class JoinBuilder:
    """The tables of one FROM clause so far.

    Attributes:
        view: Their join.
        drops_public_rows: Whether an outer join lost the public rows that have no private match.
    """

    def __init__(self, translation: Translation, view: View) -> None:
        self.view = view
        self.drops_public_rows = False
        self._translation = translation
        self._parts = [_Part(view)]

    def add_inner_join(self, right: View, conditions: Sequence[Expr]) -> None:
        """Join `right` on `conditions`."""
        left = self.view
        inputs = [
            node
            for view in (left, right)
            for node in (view.relation.inputs if isinstance(view.relation, InnerJoin) else [view.relation])
        ]
        self.view = _combine_views(left, right, InnerJoin(tuple(inputs))).add_conditions(
            [*right.conditions, *conditions]
        )
        self._parts.append(_Part(right))

    def close_view(self) -> View:
        """Return the join so far, ready for the null side of an outer join."""
        return self._translation.store_fields(self.finish(self.view))

    def add_outer_join(
        self, kind: JoinKind, left: View, right: View, conditions: Sequence[Expr], *, is_reversed: bool
    ) -> None:
        """Replace the join so far, `left`, with its outer join to `right`. If `is_reversed`, it is a RIGHT JOIN."""
        preserved, other = (right, left) if is_reversed else (left, right)
        if kind == "full":  # even two single rows can give two
            self._parts = [_Part(replace(preserved, unique=frozenset(), is_single_row=False))]
        elif is_reversed:
            self._parts = [_Part(preserved)]
        if kind == "full" and left.is_private != right.is_private:
            raise QueryError(
                "A FULL JOIN of a public and a private table lists the public rows that nobody has. Use a LEFT JOIN "
                "from the private table."
            )
        if other.is_private and not preserved.is_private:
            self.drops_public_rows = True
            self.view = preserved
            # A public row that fails ON keeps its group, so group inference must not see those conditions.
            public_terms = list(filter(preserved.can_evaluate, conditions))
            self.add_inner_join(other, [term for term in conditions if term not in public_terms])
            self.view = replace(self.view, relation=relations.build_filter(self.view.relation, public_terms))
        else:
            if other.is_private:
                require_same_unit(self._translation, [preserved, other], conditions)
            self.view = _combine_views(
                preserved, other, Join(kind, preserved.relation, other.relation, tuple(conditions))
            )
            self._parts.append(_Part(other, tuple(conditions) if kind == "left" else ()))
        self.view = replace(self.view, fields=(*left.fields, *right.fields))

    def finish(self, view: View) -> View:
        """Return `view`, which is the join with all its conditions, with its bound on a privacy unit's rows."""
        private_parts = [part for part in self._parts if part.view.is_private]
        if len(self._parts) == 1 or not private_parts:
            return view
        inner_views = [part.view for part in private_parts if part.conditions is None]
        require_same_unit(self._translation, inner_views, view.conditions)
        max_rows = max(part.view.max_rows for part in private_parts)
        if not self._matches_one_public_row(view.conditions):
            if self._translation.config.privacy_unit is None:
                raise QueryError(
                    "The join could repeat a row, and each row is a privacy unit. Join each public table on a column "
                    "whose values are unique, or use EXISTS."
                )
            max_rows = max(max_rows, self._translation.max_rows)
        return replace(view, max_rows=max_rows)

    def _matches_one_public_row(self, conditions: Sequence[Expr]) -> bool:
        """Return whether the private rows determine one row of each public table."""
        known = [part.view for part in self._parts if part.view.is_private]
        pending = [part for part in self._parts if not part.view.is_private]

        def is_determined(part: _Part) -> bool:
            return part.view.is_single_row or any(
                key in part.view.unique
                and all(
                    any(relations.has_column(view.relation, name) for view in known)
                    for name in value.get_column_names()
                )
                for key, value in list_equalities(conditions if part.conditions is None else part.conditions)
            )

        while part := next(filter(is_determined, pending), None):
            pending.remove(part)
            known.append(part.view)
        return not pending


def list_equalities(conditions: Iterable[Expr]) -> list[tuple[Expr, Expr]]:
    """Return the operands of each equality that `conditions` require, in both orders."""
    pairs = [condition.args for condition in relations.split_conjuncts(conditions) if condition.op == "="]
    return [(first, second) for left, right in pairs for first, second in ((left, right), (right, left))]


def require_same_unit(translation: Translation, views: Sequence[View], conditions: Iterable[Expr]) -> None:
    """Raise QueryError unless `conditions` imply that the rows of all the private `views` have one privacy unit."""
    equalities = [
        (left, right)
        for left, right in list_equalities(conditions)
        if translation.get_key_class(left)
        and translation.get_key_class(left) == translation.get_key_class(right)
    ]
    connected, pending = list(views[:1]), list(views[1:])
    keys: set[Expr] = set()  # the key columns that are known to lead to the unit of views[0]
    while pending:
        new_keys = {
            right
            for left, right in equalities
            if left in keys or any(view.can_evaluate(left) for view in connected)
        } - keys
        if not new_keys:
            translation.reject_mixed_units(
                "A join or subquery matches the rows of different people",
                "Also require equal {id}, or equal values of a foreign key. To compare with everyone, use a scalar "
                "subquery such as (SELECT AVG(x) FROM …).",
            )
        keys |= new_keys
        connected += [view for view in pending if any(map(view.can_evaluate, keys))]
        pending = [view for view in pending if view not in connected]


def _combine_views(left: View, right: View, relation: InnerJoin | Join) -> View:
    """Return `relation` with the fields of both views, and the conditions of `left`."""
    return View(
        relation,
        (*left.fields, *right.fields),
        left.conditions,
        max(left.max_rows, right.max_rows),
        order=(*left.order, *right.order),
        is_empty=right.is_empty if left.is_single_row else left.is_empty or right.is_empty,
        is_single_row=left.is_single_row and right.is_single_row and isinstance(relation, InnerJoin),
    )
