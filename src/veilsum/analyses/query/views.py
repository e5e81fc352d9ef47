"""What the translation of a statement builds: a `View` for each table or subquery, and the state that they share."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, NoReturn

import msgspec

from veilsum.aggregates.relational import CONSTANT_PREFIX
from veilsum.analyses.query.intervals import Interval, derive_interval
from veilsum.analyses.query.parser import Measurement
from veilsum.config.schema import StudyConfig
from veilsum.errors import QueryError
from veilsum.sql import expressions, relations
from veilsum.sql.expressions import Column, Expr, Scalar, ValueType, build_literal
from veilsum.sql.relations import GENERATED_PREFIX, Call, Extend, RelationNode, SortKey, Union, Window

UNIT_KEY = "unit"  # the key class of the privacy unit's id
MAX_SCANS = 64


class Field(NamedTuple):
    """A column as SQL sees it, under `name` and the alias `table`. SELECT * omits it if it `is_hidden`."""

    name: str
    column: Column
    table: str = ""
    is_hidden: bool = False


@dataclass(frozen=True)
class View:
    """The result of a table reference or a query: `fields` over the rows of `relation` that satisfy `conditions`.

    Attributes:
        relation: The operators.
        fields: The output columns, as expressions of the relation's columns.
        conditions: Filters that are not yet in `relation`. In a subquery, they may read the outer query's columns.
        max_rows: The bound on a privacy unit's rows, if the rows are private.
        filters: Conditions that `relation` already applies, which limit its groups.
        unique: The expressions in which no value repeats, if the rows are public.
        order: The order of the rows, if they are not private.
        is_empty: Whether a row is a group that cannot be told from empty, if it may be.
        is_single_row: Whether there is at most one row for each row of the outer query.
    """

    relation: RelationNode
    fields: tuple[Field, ...]
    conditions: tuple[Expr, ...] = ()
    max_rows: int = 1
    filters: tuple[Expr, ...] = ()
    unique: frozenset[Expr] = frozenset()
    order: tuple[SortKey, ...] = ()
    is_empty: Expr | None = None
    is_single_row: bool = False

    @property
    def rows(self) -> RelationNode:
        """`relation` with `conditions` applied."""
        return relations.build_filter(self.relation, self.conditions)

    @property
    def is_private(self) -> bool:
        """Whether the rows belong to privacy units."""
        return relations.is_private(self.relation)

    @property
    def is_noisy(self) -> bool:
        """Whether the rows come from a measurement."""
        return any(scan.table.startswith(GENERATED_PREFIX) for scan in relations.list_scans(self.relation))

    @property
    def visible_fields(self) -> list[Field]:
        """The fields that SELECT * lists."""
        return [field for field in self.fields if not field.is_hidden]

    def can_evaluate(self, value: Expr) -> bool:
        """Return whether `value` reads only columns of `relation`, and constants."""
        return all(
            relations.has_column(self.relation, name) or name.startswith(CONSTANT_PREFIX)
            for name in value.get_column_names()
        )

    def add_conditions(self, conditions: Iterable[Expr]) -> View:
        """Return the view with only the rows that also satisfy `conditions`."""
        return replace(self, conditions=(*self.conditions, *conditions))


class Constant(NamedTuple):
    """A noisy number that later measurements read: `value` in the first row of `rows`. `text` is its SQL."""

    rows: RelationNode
    value: Expr
    text: str


@dataclass
class Translation:
    """The state of translating one statement.

    Attributes:
        config: The study.
        key_classes: For each key column, the key that it holds. Rows with equal values of one key have one unit.
        unit_attributes: The names of the columns that have one value for each privacy unit.
        intervals: The interval of each noisy column.
        sort_values: For each column of bin labels, the number by which it sorts.
        key_labels: The declared spelling of the values of each key of a noisy table.
        measurements: The measurements, in the order in which they must run.
        constants: The results of scalar subqueries over people.
        warnings: Notes for the result.
        has_plain_scan: Whether a scan already has the main table's own column names.
    """

    config: StudyConfig
    key_classes: dict[Expr, str] = field(default_factory=dict)
    unit_attributes: set[str] = field(default_factory=set)
    intervals: dict[Expr, Interval] = field(default_factory=dict)
    sort_values: dict[Expr, Expr] = field(default_factory=dict)
    key_labels: dict[Expr, tuple[Scalar, ...]] = field(default_factory=dict)
    measurements: list[Measurement] = field(default_factory=list)
    constants: list[Constant] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    has_plain_scan: bool = False
    _numbers: itertools.count[int] = field(default_factory=itertools.count)
    _scan_count: int = 0

    @property
    def max_rows(self) -> int:
        """The study's bound on a privacy unit's rows."""
        return self.config.privacy_unit.max_rows if self.config.privacy_unit else 1

    def create_name(self) -> str:
        """Return a new name for a column or a noisy table."""
        return f"{GENERATED_PREFIX}{next(self._numbers)}"

    def create_column(self, value_type: ValueType, case_sensitive: bool = False) -> Expr:
        """Return a reference to a new column."""
        return Expr("column", value_type, value=self.create_name(), case_sensitive=case_sensitive)

    def create_prefix(self) -> str:
        """Return the prefix of a new scan."""
        self._scan_count += 1
        if self._scan_count > MAX_SCANS:
            raise QueryError(f"The query reads tables over {MAX_SCANS} times. Split it into several queries.")
        return f"{self.create_name()}."

    def create_copy(self, column: Column) -> tuple[Expr, Column]:
        """Return a reference to a new column that holds the value of `column`, and `column` as that reference."""
        reference = self.create_column(column.value.kind, column.value.case_sensitive)
        value = (
            expressions.build_declared(reference, column.value.options)
            if column.value.op == "declared"
            else reference
        )
        if key_class := self.get_key_class(column.value):
            self.key_classes[value] = self.key_classes[reference] = key_class
        return reference, msgspec.structs.replace(column, value=value)

    def get_key_class(self, value: Expr) -> str | None:
        """Return the key that `value` holds, if any."""
        if value.op in ("coalesce", "declared") and value not in self.key_classes:
            classes = set(map(self.get_key_class, value.args))
            return classes.pop() if len(classes) == 1 else None
        return self.key_classes.get(value)

    def derive_interval(self, value: Expr) -> Interval | None:
        """Return the interval of `value`, if it is a noisy number."""
        return derive_interval(value, self.intervals) if self.intervals else None

    def reject_mixed_units(self, problem: str, rewrite: str) -> NoReturn:
        """Raise the error for a construct that combines people's rows. In `rewrite`, {id} is the unit's column."""
        unit = self.config.privacy_unit
        if unit is None:
            raise QueryError(
                f"{problem}, and each row is a privacy unit. Only an aggregate may combine people. If a person has "
                "several rows, make the person the unit."
            )
        raise QueryError(
            f"{problem}. Only an aggregate may combine people. {rewrite.replace('{id}', unit.column)}"
        )

    def store_fields(self, view: View) -> View:
        """Return `view` with its conditions applied and each field as a column, as on the null side of a join."""
        fields = []
        definitions: list[tuple[str, Expr]] = []
        for old_field in view.fields:
            column = old_field.column
            if column.value.op != "column":
                interval = self.derive_interval(column.value)
                reference, stored = self.create_copy(column)
                definitions.append((str(reference.value), column.value))
                if interval:
                    parts = [self.create_column("number") for _ in range(3)]
                    definitions += [
                        (str(part.value), value) for part, value in zip(parts, interval.parts, strict=True)
                    ]
                    self.intervals[reference] = Interval(
                        parts[0], parts[1], parts[2], interval.is_independent
                    )
                if column.value in self.sort_values:
                    self.sort_values[stored.value] = self.sort_values[column.value]
                column = stored
            fields.append(old_field._replace(column=msgspec.structs.replace(column, nullable=True)))
        return replace(
            view,
            relation=Extend(view.rows, tuple(definitions)),
            fields=tuple(fields),
            conditions=(),
            filters=(),
        )

    def number_rows(self, view: View, partition: Sequence[Expr] = ()) -> tuple[View, Expr]:
        """Return `view` with the number of each row in its order and partition, from 1, and that number."""
        number = self.create_column("number")
        window = Window(view.rows, (Call(str(number.value), "row_number"),), tuple(partition), view.order)
        return replace(view, relation=window, conditions=()), number

    def build_union(self, views: Sequence[View]) -> View:
        """Return the rows of all `views`, whose visible fields match by position."""
        if len({len(view.visible_fields) for view in views}) > 1:
            raise QueryError("Each SELECT of a UNION must have the same number of columns.")
        branches: list[list[Expr]] = [[] for _ in views]
        names: list[str] = []

        def add_column(values: Iterable[Expr]) -> Expr:
            for branch, value in zip(branches, values, strict=True):
                branch.append(value)
            reference = self.create_column(branches[0][-1].kind, branches[0][-1].case_sensitive)
            names.append(str(reference.value))
            return reference

        fields = [
            Field(
                same_position[0].name,
                self._unite_columns([field.column for field in same_position], add_column),
            )
            for same_position in zip(*(view.visible_fields for view in views), strict=True)
        ]
        is_empty = None
        order: tuple[SortKey, ...] = ()
        if not views[0].is_private:
            is_empty = add_column(view.is_empty or build_literal(False) for view in views)
            views, numbers = zip(*map(self.number_rows, views), strict=True)
            order = SortKey(add_column(map(build_literal, range(len(views))))), SortKey(add_column(numbers))
        union = Union(tuple(view.rows for view in views), tuple(names), tuple(map(tuple, branches)))
        return View(
            union,
            tuple(fields),
            max_rows=sum(view.max_rows for view in views),
            order=order,
            is_empty=is_empty,
        )

    def _unite_columns(
        self, columns: Sequence[Column], add_column: Callable[[Iterable[Expr]], Expr]
    ) -> Column:
        columns = expressions.unify_types(columns)
        values = [column.value for column in columns]
        reference = add_column(values)
        present = [column for column in columns if not expressions.is_null(column)] or columns
        key_classes = {self.get_key_class(column.value) for column in columns}
        if len(key_classes) == 1 and (key_class := key_classes.pop()):
            self.key_classes[reference] = key_class
        intervals = list(map(self.derive_interval, values))
        if any(intervals):
            filled = [
                interval or Interval(value, value, build_literal(0))
                for interval, value in zip(intervals, values, strict=True)
            ]
            low, high, mostly_noise = (
                add_column(interval.parts[index] for interval in filled) for index in range(3)
            )
            self.intervals[reference] = Interval(low, high, mostly_noise, is_independent=False)
        if all(column.value in self.sort_values for column in present):
            self.sort_values[reference] = add_column(
                self.sort_values.get(value, expressions.NULL.value) for value in values
            )
        domain = expressions.build_conditional(columns)
        dates = [date for column in present for date in column.dates or (None,)]
        return msgspec.structs.replace(
            domain,
            name=columns[0].name,
            value=reference,
            dates=None if None in dates else (min(filter(None, dates)), max(filter(None, dates))),
            bins=present[0].bins if len({column.bins for column in present}) == 1 else (),
        )


def rename_columns(value: Expr, prefix: str) -> Expr:
    """Return `value` as an expression of the scan whose columns have `prefix`."""
    if not prefix:
        return value
    columns = {node for node in value.walk() if node.op == "column"}
    return value.substitute(
        {column: msgspec.structs.replace(column, value=f"{prefix}{column.value}") for column in columns}
    )


def build_fields(columns: Mapping[str, Column], prefix: str) -> tuple[Field, ...]:
    """Return the fields of a scan with `prefix` of a table with `columns`."""
    return tuple(
        Field(name, msgspec.structs.replace(column, value=rename_columns(column.value, prefix)))
        for name, column in columns.items()
    )
