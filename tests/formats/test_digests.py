"""Digests and message tags depend on explicit encodings, not on Python names or message text."""

import inspect
import sys
from fractions import Fraction
from typing import ClassVar, get_args

import msgspec
import pytest
from msgspec.structs import replace

from veilsum.accounting import PrivacyCost
from veilsum.aggregates.contribution_bounds import RowBound
from veilsum.aggregates.grouped import BernsteinBlock, CountBlock, GroupedSums
from veilsum.aggregates.grouping import Grouping
from veilsum.analyses.query.parser import QueryRequest
from veilsum.config import identity
from veilsum.config.requests import Release
from veilsum.noise import Gaussian, Laplace
from veilsum.plan import Plan, Step
from veilsum.protocol import messages
from veilsum.sql.expressions import Expr
from veilsum.transport import api

COST = PrivacyCost.from_amounts(1)
AGE = Expr("column", "number", value="age")
BLOCKS = (CountBlock(16), BernsteinBlock(AGE, 0.0, 100.0, 2.5))
AGGREGATE = GroupedSums(BLOCKS, (Grouping(AGE, (1, 2)),), None, RowBound(AGE, 3))
NOISE = Laplace(Fraction(1000, 3))
SQL = "SELECT COUNT(*) FROM data"


def compute_steps_digest(aggregate=AGGREGATE, noise=NOISE, step_count=1):
    return messages.compute_plan_digest(Plan((Step(aggregate, noise),) * step_count, COST, COST, ())).hex()


def test_plan_digest_is_pinned():
    assert compute_steps_digest() == "2dd9dea8329152135108771ee7818e8618fc6c42e498eabffa91c269bd6029a5"


def test_plan_digest_ignores_class_and_field_names():
    class RenamedCount(msgspec.Struct, frozen=True):
        tag: ClassVar[str] = "count"
        first: int
        second: None = None

    assert messages._encode_plan_value(RenamedCount(16)) == messages._encode_plan_value(CountBlock(16))


def test_plan_digest_ignores_mechanism_description(monkeypatch):
    expected = compute_steps_digest()
    monkeypatch.setattr(Step, "describe_mechanism", lambda _: "reworded")
    assert compute_steps_digest() == expected


@pytest.mark.parametrize(
    "change",
    [
        {"noise": Laplace(Fraction(1001, 3))},
        {"noise": Gaussian(Fraction(2**20))},
        {"step_count": 2},
        {"aggregate": replace(AGGREGATE, where=AGE)},
        {"aggregate": GroupedSums(BLOCKS, (Grouping(AGE, (1, 3)),), None, RowBound(AGE, 3))},
        {"aggregate": GroupedSums(BLOCKS, (Grouping(AGE, (1, 2)),), None, RowBound(AGE, 4))},
    ],
)
def test_plan_digest_covers_aggregate_noise_and_step_count(change):
    assert compute_steps_digest(**change) != compute_steps_digest()


def list_subclasses(base):
    return [cls for child in base.__subclasses__() for cls in (child, *list_subclasses(child))]


def test_plan_value_tags_are_unique():
    """A subclass that inherited its parent's tag could give a different plan the same digest."""
    tagged_types = {
        value
        for module_name, module in sys.modules.copy().items()
        if module_name.startswith(("veilsum.aggregates.", "veilsum.noise.", "veilsum.sql."))
        for value in module.__dict__.values()
        if inspect.isclass(value) and issubclass(value, msgspec.Struct) and hasattr(value, "tag")
    }
    tags = [tagged_type.tag for tagged_type in tagged_types]
    assert {"grouped_sums", "stride_histogram", "regression_step", "joint_moments", "client_updates"} <= set(
        tags
    )
    assert len(set(tags)) == len(tags)


def test_new_optional_field_keeps_request_identity():
    class ExtendedQuery(QueryRequest, frozen=True, tag="sql"):
        method: str = "default"
        threshold: float = 0.5

    original = QueryRequest(SQL, cost=COST)
    extended = ExtendedQuery(SQL, threshold=float("0.5"), cost=COST)
    for request in (original, extended):
        assert (
            messages.compute_context_digest({}, Release(request), b"").hex()
            == "f6d0989fb7171c322af9aef597a1bcc172d721671b8b680edc0f6fe6c7ddcd04"
        )
    assert identity.RequestRecord(extended, {}).find_difference(identity.RequestRecord(original, {})) is None
    changed = replace(extended, threshold=0.6)
    assert (
        identity.RequestRecord(changed, {}).find_difference(identity.RequestRecord(original, {}))
        == "threshold"
    )


@pytest.mark.parametrize(
    ("union", "expected"),
    [
        (
            messages.SiteRequest | messages.SiteResponse,
            "get_state get_entries get_receipts propose continue close reply refusal",
        ),
        (
            api.AnalystRequest,
            "submit_release get_stored_release get_entry check_releases get_ledger_page get_status "
            "run_preflight recover_entries get_weights",
        ),
        (messages.EnclaveRequest, "begin_release run_step site_replies close"),
        (messages.EnclaveResponse, "forward_to_sites enclave_output missing_sites refusal"),
        (
            api.AnalystResponse,
            "release_progress release_completed ledger_page status preflight_report recovery_done weights_page error",
        ),
    ],
)
def test_message_tags_are_pinned(union, expected):
    assert {message_type.__struct_config__.tag for message_type in get_args(union)} == set(expected.split())
