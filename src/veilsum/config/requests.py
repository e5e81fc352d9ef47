"""The base class of requests, and the release that carries a request between parties.

Only requests and numbers travel between parties, never code. Each analysis defines its own request type, except for
the bounds search, whose answers change the configuration and so are defined here.
"""

from collections.abc import Mapping
from typing import Annotated, Literal

import msgspec

from veilsum.accounting import PrivacyCost
from veilsum.accounting.joint import JointAllocation
from veilsum.config.fitted_model import FittedModel
from veilsum.config.validation import convert_table
from veilsum.errors import QueryError, StudyError, suggest_name
from veilsum.sql.expressions import ClippedTails

MAX_NAME_LENGTH = 200
MAX_PURPOSE_LENGTH = 10_000
MAX_WEIGHT = 1000.0

TrustModel = Literal["central", "local", "distributed", "enclave", "layered"]


class Request(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, tag_field="analysis"):
    """The base class of requests. A subclass's tag and fields are its name and keys in a study file.

    Ledgers store requests, so a new field needs a default, and an existing default must not change.
    """

    cost: PrivacyCost  # the maximum that the analyst will pay; zero if the release shares the budget
    using: Annotated[tuple[str, ...], msgspec.Meta(max_length=1000)] = ()  # releases whose bounds apply
    trust: TrustModel | None = None  # None selects the study's trust model
    table: str | None = None  # an entry of [tables] to read instead of the main table
    weight: Annotated[float, msgspec.Meta(ge=1e-3, le=MAX_WEIGHT)] = 1.0  # of its share, if `is_joint`

    @property
    def is_joint(self) -> bool:
        """Whether the request states no cost, and so takes a share of a joint charge."""
        return not (self.cost.epsilon or self.cost.rho)

    @classmethod
    def get_tag(cls) -> str:
        """Return the value of `analysis` that selects this request type."""
        return str(cls.__struct_config__.tag)

    def get_network_name(self) -> str | None:
        """Return the name under [networks] that the request refers to, if any."""
        return None


class TrainingRequest(Request, frozen=True, kw_only=True):
    """A request that trains a model by iterative optimization."""

    robust: bool | Literal["median", "trimmed"] = False  # how to combine groups of sites; True means trimmed
    groups: Annotated[int, msgspec.Meta(ge=3, le=1000)] | None = None


class BoundsRequest(Request, frozen=True, tag="find"):
    """A private search for a column's range, or for a contribution bound that few people exceed."""

    find: Literal["range", "max_rows", "max_groups", "max_total"]
    column: str | None = None  # required except for max_rows
    where: str | None = None


class BoundsEstimate(msgspec.Struct, frozen=True, omit_defaults=True, tag="found", tag_field="analysis"):
    """The answer to a `BoundsRequest`. Any values are safe to plan with, since noise is calibrated to them."""

    ranges: dict[str, tuple[float, float]] = {}
    max_totals: dict[str, float] = {}
    max_rows: int | None = None
    max_groups: int | None = None
    notes: tuple[str, ...] = ()
    clipped_tails: dict[str, ClippedTails] = {}  # for the columns in `ranges`

    def get_unit_bounds(self) -> dict[str, int]:
        """Return the contribution bounds that are set, by field name of `PrivacyUnit`."""
        bounds = {"max_rows": self.max_rows, "max_groups": self.max_groups}
        return {key: bound for key, bound in bounds.items() if bound is not None}


class SignedAuthorization(msgspec.Struct, frozen=True):
    """An analyst's signature that authorizes one attempt at a release."""

    id: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{32}\Z")]
    analyst: str
    signature: bytes


class Release[R: Request = Request](msgspec.Struct, frozen=True):
    """A request with its name, authorization and dependencies. To decode one, set `R` to `AnyRequest`."""

    request: R
    name: str | None = None  # a named release is made once
    why: str = ""
    authorization: SignedAuthorization | None = None
    found_bounds: tuple[BoundsEstimate, ...] = ()  # the answers of the releases in `request.using`
    model: FittedModel | None = None  # the answer of the release that an evaluation names
    allocation: JointAllocation | None = (
        None  # if `request.is_joint`; unsigned, since each site derives it too
    )


type RequestTypes = Mapping[str, type[Request]]  # by tag


def parse_release(
    name: str | None,
    arguments: Mapping[str, object],
    request_types: RequestTypes,
    *,
    is_declared: bool = False,
) -> Release:
    """Build a release from its table in a study file or from a call's `arguments`, which have the same keys.

    Only a release that `is_declared` in a study file may leave out its cost.
    """
    fields = dict(arguments)
    purpose = fields.pop("why", "")
    _check_name_and_purpose(name, purpose)
    request_type = _pop_request_type(fields, request_types)
    known_keys = {
        *request_type.__struct_encode_fields__,
        "epsilon",
        "delta",
        "rho",
        "why",
        "model",
        "analysis",
    }
    known_keys.remove("cost")
    for key in fields:
        if key not in known_keys:
            raise QueryError(f"The key {key!r:.60} is unknown. {suggest_name(key, sorted(known_keys))}")
    fields["cost"] = _pop_cost(fields, is_declared)
    if isinstance(fields.get("using"), str):
        fields["using"] = [fields["using"]]
    try:
        return Release(convert_table(fields, request_type), name, str(purpose))
    except StudyError as error:
        raise QueryError(str(error)) from None


def validate_release(release: Release) -> Release:
    """Apply the checks of `parse_release` to a `release` that another party sent, and return it."""
    cost = release.request.cost
    epsilon = None if cost.epsilon.is_zero() else cost.epsilon
    rho = None if cost.rho.is_zero() else cost.rho
    # Compare representations: a zero with an extreme exponent would propagate to the ledger's total.
    expected = (
        PrivacyCost()
        if epsilon is None and rho is None
        else PrivacyCost.from_amounts(epsilon, cost.delta, rho)
    )
    if repr(expected) != repr(cost):
        raise QueryError("A cost of zero must be written as 0.")
    _check_name_and_purpose(release.name, release.why)
    return release


def _pop_cost(fields: dict[str, object], is_declared: bool) -> PrivacyCost:
    """Remove the cost's keys from `fields`. The cost of a declared release that has none of them is zero."""
    epsilon = fields.pop("epsilon", None)
    delta = fields.pop("delta", 0)
    rho = fields.pop("rho", None)
    if is_declared and epsilon is None and rho is None:
        if delta:
            raise QueryError(
                "It states delta but no epsilon. Remove delta to share the budget by weight, or state both."
            )
        return PrivacyCost()
    cost = PrivacyCost.from_amounts(epsilon, delta, rho)
    if "weight" in fields:
        raise QueryError(
            "weight applies only to a declared release that states no epsilon or rho. Remove one of them."
        )
    return cost


def _pop_request_type(fields: dict[str, object], request_types: RequestTypes) -> type[Request]:
    """Remove the key that selects the request type from `fields`. It is `analysis`, or its synonym `model`."""
    key = "analysis" if "analysis" in fields else "model"
    if key not in fields:
        return request_types["find" if "find" in fields else "sql"]
    tag = str(fields.pop(key))
    if tag not in request_types:
        raise QueryError(f"There is no {key} {tag!r:.40}. {suggest_name(tag, request_types)}")
    return request_types[tag]


def _check_name_and_purpose(name: object, purpose: object) -> None:
    if name is not None:
        _check_text("A release's name", name, 1, MAX_NAME_LENGTH)
    _check_text("why", purpose, 0, MAX_PURPOSE_LENGTH)


def _check_text(label: str, text: object, min_length: int, max_length: int) -> None:
    is_valid = (
        isinstance(text, str)
        and min_length <= len(text) <= max_length
        # A lone surrogate, as in a wrongly encoded command-line argument, cannot be stored.
        and not any("\ud800" <= character <= "\udfff" for character in text)
    )
    if not is_valid:
        raise QueryError(f"{label} must be text of {min_length} to {max_length:,} characters.")
