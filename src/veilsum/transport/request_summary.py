"""What a site's owner is shown about a request. The site derives it from the request and its own study file."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from veilsum.accounting import PrivacyCost
from veilsum.accounting.joint import JointAllocation
from veilsum.config import overrides
from veilsum.config.requests import Release
from veilsum.config.schema import StudyConfig
from veilsum.ledger import Ledger
from veilsum.plan import Plan
from veilsum.protocol import authorization
from veilsum.protocol.executor import build_charge
from veilsum.sql.expressions import Expr
from veilsum.sql.relations import Extend, Scan, has_column

MAX_LISTED_NAMES = 12


class RequestSummary(msgspec.Struct, frozen=True, kw_only=True):
    """A request as its site planned it. The request database stores this form.

    Attributes:
        question: The request's keys, without its cost.
        columns: The declared columns that the plan reads. In a study with [tables], each is "table.column".
        tables: In such a study, the main table and the others that it reads.
        cost: The guarantee of the release by itself.
        budget_charge: The amount that it takes from the budget.
        value_count: The number of sums that the site sends, over all steps.
        allocation: The joint charge in which the release has a share. `budget_charge` is then the whole charge.
    """

    analyst: str
    name: str | None
    why: str
    question: dict[str, Any]
    is_declared: bool
    columns: list[str]
    cost: PrivacyCost
    budget_charge: PrivacyCost
    bounds: tuple[str, ...]
    mechanism: str
    trust: str
    guarantee: str
    is_simulated: bool
    step_count: int
    value_count: int
    allocation: JointAllocation | None = None
    tables: list[str] = []


class RequestImpact(msgspec.Struct, frozen=True):
    """What a request would take from a site's budget now, and what would be left. `note` explains a shared charge."""

    charge: PrivacyCost
    remaining: PrivacyCost
    fits_budget: bool
    note: str


def compute_impact(config: StudyConfig, ledger: Ledger, summary: RequestSummary) -> RequestImpact:
    """Return the effect on `ledger` of running the request of `summary` next."""
    charge = summary.budget_charge
    note = ""
    if summary.allocation and summary.name:
        is_paid = summary.allocation in ledger.list_allocations()
        note = describe_joint_charge(summary.allocation, summary.name, is_paid)
        if is_paid:
            charge = PrivacyCost()
    budget = config.budget.get_spendable()
    spent = ledger.get_spent() + charge
    return RequestImpact(charge, budget.subtract(spent), spent.fits_within(budget), note)


def describe_joint_charge(allocation: JointAllocation, name: str, is_paid: bool) -> str:
    """Explain the cost of the release `name`. `is_paid` means that another release already made the charge."""
    share = f"This release uses {allocation.describe_share(name)}"
    other_names = [f"“{other_name}”" for other_name in allocation.shares if other_name != name]
    if not other_names:
        return f"{share}."
    if len(other_names) > MAX_LISTED_NAMES:
        other_names[MAX_LISTED_NAMES:] = [f"{len(other_names) - MAX_LISTED_NAMES} more"]
    share += f", which it shares with {', '.join(other_names)}."
    if is_paid:
        return f"{share} That charge is already paid, so it takes nothing more."
    return f"{share} The first of them to run takes the whole charge, even if the others are never approved."


def summarize_request(config: StudyConfig, release: Release, plan: Plan) -> RequestSummary:
    """Return the summary of running `plan` as the signed `release`."""
    charge = build_charge(overrides.apply_trust_override(config, release.request), release, plan)
    # A request can read columns that it does not name, such as all features by default.
    column_names = set(charge.request_record.columns)
    for step, _ in itertools.groupby(plan.steps):
        for table, name in _find_read_columns(step.aggregate, config.source.name):
            is_main_table = table == config.source.name
            column_names.update(
                [name] if is_main_table else [f"[tables.{table}]", f"[tables.{table}] {name}"]
            )
    tables = [name for name in config.tables if f"[tables.{name}]" in column_names]
    table_columns = [
        (table, name)
        for table in tables
        for name in config.tables[table].declarations
        if f"[tables.{table}] {name}" in column_names
    ]
    main_prefix = f"{config.source.name}." if config.tables else ""
    return RequestSummary(
        analyst=charge.analyst or "",
        name=release.name,
        why=release.why,
        question=encode_question(release),
        is_declared=authorization.is_declared(config, release),
        tables=[config.source.name, *tables] if config.tables else [],
        columns=[
            *(main_prefix + name for name in config.declarations if name in column_names),
            *(f"{table}.{name}" for table, name in table_columns),
        ],
        cost=charge.cost,
        budget_charge=charge.budget_charge,
        bounds=charge.bounds,
        mechanism=charge.mechanism,
        trust=charge.trust,
        guarantee=charge.guarantee,
        is_simulated=charge.simulated,
        step_count=len(plan.steps),
        allocation=plan.allocation,
        value_count=sum(step.aggregate.output_size for step in plan.steps),
    )


def encode_question(release: Release) -> dict[str, Any]:
    """Return the keys of the request in `release` as JSON values, without its cost."""
    question: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(release.request))
    question.pop("cost", None)
    return question


def format_question(question: Mapping[str, Any]) -> str:
    """Return the SQL of `question`, or else its analysis, followed by its other keys."""
    arguments = dict(question)
    analysis = arguments.pop("analysis", "")
    parts = [arguments.pop("sql", analysis).strip()]
    parts += [f"{key}: {format_argument(value)}" for key, value in arguments.items()]
    return "; ".join(parts)


def format_argument(value: object) -> str:
    """Return the value of a request's key as text."""
    if isinstance(value, list):
        return ", ".join(map(format_argument, value))
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def _find_read_columns(aggregate: object, main_table: str) -> Iterator[tuple[str, str]]:
    """Yield the table and the name of each column that an expression in `aggregate` depends on."""
    names: set[str] = set()
    scans: set[Scan] = set()
    definitions: list[tuple[str, Expr]] = []
    pending_values = [aggregate]
    while pending_values:
        match value := pending_values.pop():
            case Expr(op="column"):
                names.add(str(value.value))
            case Scan():
                scans.add(value)
            case Extend():  # it also defines columns that nothing reads
                definitions += value.columns
                pending_values.append(value.input)
            case msgspec.Struct():
                pending_values += msgspec.structs.astuple(value)
            case tuple() | list():
                pending_values += value
        if not pending_values:
            pending_values += [expression for name, expression in definitions if name in names]
            definitions = [(name, expression) for name, expression in definitions if name not in names]
    for scan in scans or [Scan(main_table, "", is_private=True)]:
        yield from ((scan.table, name.removeprefix(scan.prefix)) for name in names if has_column(scan, name))
