"""Answers of earlier releases that a release depends on: the bounds in `using` and an evaluated model.

The analyst attaches their values to the release before signing it. A site accepts a value only if it equals the
answer in its own ledger or, if its ledger has none, if more than `colluders` sites signed a receipt for it. So at
least one honest site recorded the value when the earlier release closed, and no participating honest site recorded
another. This does not prove that the coordinator derived the value from the noisy totals: see docs/protocol.md.
"""

from collections.abc import Callable, Mapping

import numpy as np
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from msgspec.structs import replace

from veilsum import secagg
from veilsum.analyses import registry
from veilsum.analyses.regression.evaluation import EvaluationRequest, flatten_model
from veilsum.config import identity, overrides
from veilsum.config.fitted_model import FittedModel
from veilsum.config.requests import BoundsEstimate, BoundsRequest, Release, Request
from veilsum.config.schema import StudyConfig
from veilsum.errors import ProtocolError, QueryError
from veilsum.ledger import Ledger, LedgerEntry
from veilsum.plan import Float64Array
from veilsum.protocol import authorization

MAX_NOTES_LENGTH = 2**12

type Dependency = BoundsEstimate | FittedModel

# Returns the answered ledger entry of the release with the given name, if there is one.
type EntryLookup = Callable[[str], LedgerEntry | None]


def get_model_name(request: Request) -> str | None:
    """Return the name of the release whose model `request` evaluates, if it gives the model by name."""
    if isinstance(request, EvaluationRequest) and isinstance(request.model, str):
        return request.model
    return None


def list_dependency_names(request: Request) -> list[str]:
    """Return the names of the releases that `request` depends on: `using`, then the evaluated model."""
    model_name = get_model_name(request)
    return list(request.using) if model_name is None else [*request.using, model_name]


def attach_found_bounds(
    release: Release, get_entry: EntryLookup, placeholder_bounds: Mapping[str, BoundsEstimate]
) -> Release:
    """Set `release.found_bounds` from stored answers, or from `placeholder_bounds` if there is none yet."""
    found_bounds = []
    for name in release.request.using:
        entry = get_entry(name)
        answer = decode_dependency(entry) if entry else placeholder_bounds.get(name)
        if not isinstance(answer, BoundsEstimate):
            raise QueryError(
                f"using names {name!r:.60}, but no earlier release of that name found a range or a contribution bound."
            )
        found_bounds.append(answer)
    return replace(release, found_bounds=tuple(found_bounds))


def attach_values(config: StudyConfig, release: Release, get_entry: EntryLookup) -> Release:
    """Set `release.found_bounds` and `release.model` from stored answers."""
    release = attach_found_bounds(release, get_entry, {})
    model_name = get_model_name(release.request)
    if model_name is None:
        return release
    # Raises if the study declares no model under `model_name`.
    trial_cost = config.budget.get_spendable() if release.request.is_joint else release.request.cost
    registry.plan_release(config, replace(release.request, cost=trial_cost), release.found_bounds)
    model = decode_dependency(get_entry(model_name))
    if not isinstance(model, FittedModel):
        raise QueryError(f"The model {model_name!r} has not been made yet. Run the study first.")
    return replace(release, model=model)


def inline_model(release: Release) -> Request:
    """Return the request with `release.model` substituted for the name of the evaluated model."""
    if isinstance(release.request, EvaluationRequest) and release.model is not None:
        return replace(release.request, model=release.model)
    return release.request


def get_model_parameters(release: Release) -> Float64Array:
    """Return the required prefix of each step's parameters. It is empty unless `release` is an evaluation."""
    request = inline_model(release)
    if isinstance(request, EvaluationRequest) and not isinstance(request.model, str):
        return np.array(flatten_model(request.model))
    return np.empty(0)


class DependencyVerifier:
    """Checks the dependencies of a release against one site's ledger, and signs that site's receipts."""

    def __init__(
        self, config: StudyConfig, roster: secagg.Roster, private_key: Ed25519PrivateKey, ledger: Ledger
    ) -> None:
        self._config = config
        self._roster = roster
        self._private_key = private_key
        self._ledger = ledger

    def sign_receipt(self, name: str) -> bytes | None:
        """Sign the value recorded for the release `name`. Return None if the ledger has no valid one."""
        entry = self._ledger.get_answered_entry(name)
        value = self._read_value(entry) if entry else None
        if value is None:
            return None
        return self._private_key.sign(_build_statement(self._config, self._roster, name, value))

    def check_release(self, release: Release, receipts: Mapping[str, Mapping[int, bytes]]) -> None:
        """Raise ProtocolError unless the ledger or `receipts` confirm `release.found_bounds` and `release.model`."""
        for name, estimate in zip(release.request.using, release.found_bounds, strict=True):
            self._check_value(name, estimate, receipts.get(name, {}))
        model_name = get_model_name(release.request)
        if model_name is not None and release.model is not None:
            self._check_value(model_name, release.model, receipts.get(model_name, {}))
        elif model_name is not None or release.model is not None:
            raise ProtocolError("release.model must be set if and only if the request names a model.")

    def _check_value(self, name: str, value: Dependency, signatures: Mapping[int, bytes]) -> None:
        if entry := self._ledger.get_answered_entry(name):
            recorded_value = self._read_value(entry)
            if recorded_value is None:
                raise ProtocolError(
                    f"The answer recorded for {name!r:.60} does not match that release's request. "
                    "Make that release again under a new name."
                )
            if value != recorded_value:
                raise ProtocolError(
                    f"The values sent for {name!r:.60} differ from the answer in its ledger (charge "
                    f"{entry.number}). Compare the coordinator's ledger with this site's."
                )
            return
        receipt_count = count_receipts(self._config, self._roster, name, value, signatures)
        if receipt_count <= self._roster.colluders:
            raise ProtocolError(
                f"Its ledger has no answer for {name!r:.60}, and it received {receipt_count} valid receipts "
                f"from other sites; expected at least {self._roster.colluders + 1} (colluders + 1). Start the "
                "sites that took part in that release, or make it again under a new name."
            )

    def _read_value(self, entry: LedgerEntry) -> Dependency | None:
        """Return the recorded value, unless it is a bounds estimate that sets anything beyond its request."""
        value = decode_dependency(entry)
        if not isinstance(value, BoundsEstimate):
            return value
        request = entry.charge.request_record.request
        if not isinstance(request, BoundsRequest) or len("".join(value.notes)) > MAX_NOTES_LENGTH:
            return None
        placeholder = overrides.build_placeholder_bounds(self._config, request)
        is_expected = (
            value.ranges.keys() == placeholder.ranges.keys()
            and value.max_totals.keys() == placeholder.max_totals.keys()
            and value.get_unit_bounds().keys() == {request.find} & {"max_rows", "max_groups"}
        )
        return value if is_expected else None


def count_receipts(
    config: StudyConfig, roster: secagg.Roster, name: str, value: Dependency, signatures: Mapping[int, bytes]
) -> int:
    """Return the number of sites whose entry in `signatures` is a valid receipt for `name` and `value`."""
    statement = _build_statement(config, roster, name, value)
    return sum(
        authorization.verify_signature(public_key, signatures[site_index], statement)
        for site_index, public_key in enumerate(roster.identities)
        if site_index in signatures
    )


def decode_dependency(entry: LedgerEntry | None) -> Dependency | None:
    """Return the entry's bounds estimate, or its model without the fields that an evaluation does not read."""
    if entry is None or entry.answer is None:
        return None
    answer = registry.decode_answer(entry.answer)
    if isinstance(answer, FittedModel):
        return replace(answer, effects=(), notes=())
    return answer if isinstance(answer, BoundsEstimate) else None


def _build_statement(config: StudyConfig, roster: secagg.Roster, name: str, value: Dependency) -> bytes:
    """Return the bytes that a receipt signs. They omit the config digests, so adding a release keeps receipts valid."""
    return b"veilsum receipt 1\0" + identity.compute_digest([config.name, roster.identities, name, value])
