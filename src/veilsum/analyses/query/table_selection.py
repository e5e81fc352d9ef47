"""Lets any analysis read any private table of the study, or a named query, in place of the main table."""

from msgspec.structs import replace

from veilsum.aggregates.relational import wrap_aggregate
from veilsum.analyses.query.measurement_plan import apply_row_bound
from veilsum.analyses.query.translator import Translator
from veilsum.analyses.query.views import Translation
from veilsum.config.columns import declare_column, resolve_columns
from veilsum.config.schema import StudyConfig
from veilsum.errors import QueryError
from veilsum.plan import Plan, Step
from veilsum.sql.expressions import normalize_name
from veilsum.sql.relations import GENERATED_PREFIX, Extend, RelationNode


def select_table(config: StudyConfig, name: str | None) -> tuple[StudyConfig, RelationNode | None]:
    """Return `config` with the columns of the table `name`, and that table's rows unless it is the main table."""
    if name is None and not config.tables:
        return config, None
    translation = Translation(config, has_plain_scan=True)
    view = Translator(translation).translate_table(name or config.source.name)
    if name is None or normalize_name(name) == normalize_name(config.source.name):
        return apply_row_bound(config, view.max_rows), None
    if translation.measurements or not view.is_private:
        raise QueryError(
            f"The table {name!r:.60} is public or has aggregates over people, so only SQL can read it. Give a table "
            "whose rows each belong to one person."
        )
    fields = {normalize_name(field.name): field for field in reversed(view.visible_fields)}
    columns = {
        field.name: field.column
        for field in reversed(fields.values())
        if field.name.strip() and GENERATED_PREFIX not in field.name
    }
    declarations = {column_name: declare_column(column) for column_name, column in columns.items()}
    selected = replace(
        apply_row_bound(config, view.max_rows),
        declarations=declarations,
        columns=resolve_columns(declarations)[0],
        tables={},
    )
    return selected, Extend(
        view.rows, tuple((column_name, column.value) for column_name, column in columns.items())
    )


def apply_relation(plan: Plan, relation: RelationNode | None) -> Plan:
    """Return `plan` with each step over the rows of `relation`, if there is one."""
    if relation is None:
        return plan
    return replace(
        plan, steps=tuple(Step(wrap_aggregate(step.aggregate, relation), step.noise) for step in plan.steps)
    )
