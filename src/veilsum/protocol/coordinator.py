"""The coordinator: it replays a stored release, or plans it, runs or resumes its estimator and records the answer."""

import contextlib
import logging
import threading
from collections.abc import Callable, Collection
from typing import Protocol

import msgspec

from veilsum.accounting import PrivacyCost
from veilsum.analyses import joint, registry
from veilsum.config import overrides
from veilsum.config.identity import RequestRecord
from veilsum.config.requests import BoundsEstimate, BoundsRequest, Release
from veilsum.config.schema import StudyConfig
from veilsum.config.validation import error_context
from veilsum.errors import LedgerError, PartyError, QueryError
from veilsum.ledger import Ledger, LedgerEntry, ReleaseOutcome, rows, storage
from veilsum.ledger.journal import JournalInUseError
from veilsum.plan import Plan
from veilsum.protocol import dependencies
from veilsum.protocol.executor import build_charge
from veilsum.protocol.replay import JournalledRun
from veilsum.protocol.resumption import ReleaseClaim, UnresumableError, compute_fingerprint
from veilsum.protocol.session import LedgerRecovered, Session

log = logging.getLogger("veilsum")

type SessionFactory = Callable[[StudyConfig, ReleaseClaim, Release, Plan], Session]

# Called with the release, the number of completed steps and the number of planned steps.
type ProgressCallback = Callable[[Release, int, int], None]


class Backend(Protocol):
    """The target of an analyst's requests: a coordinator in this process, or the client of a remote one."""

    def make_release(self, release: Release, progress: ProgressCallback | None = None) -> ReleaseOutcome:
        """Make `release`, resume it if it was interrupted, or replay it if its name already has an answer."""
        ...

    def check_declared_releases(self) -> None:
        """Raise unless all declared releases can be made. Nothing is charged."""
        ...

    def get_spent(self) -> PrivacyCost:
        """Return the total of all charges."""
        ...

    def list_entries(self, after: int = 0, limit: int = -1) -> list[LedgerEntry]:
        """Return up to `limit` ledger entries with numbers above `after`. A negative `limit` returns all."""
        ...


class Coordinator:
    """A `Backend` that runs one release at a time, in sessions that `open_session` creates.

    Pass `ledger` if this process holds the data, so that the ledger knows its sources.
    """

    def __init__(
        self, config: StudyConfig, open_session: SessionFactory, ledger: Ledger | None = None
    ) -> None:
        self._config = config
        self._open_session = open_session
        self._session_lock = threading.Lock()
        self._ledger = ledger or Ledger.from_config(config)
        self._ledger.check_policy()

    def make_release(self, release: Release, progress: ProgressCallback | None = None) -> ReleaseOutcome:
        with storage.reuse_connections():
            with contextlib.suppress(LedgerRecovered):
                return self._make_release(release, progress)
            return self._make_release(release, progress)

    def check_declared_releases(self) -> None:
        charges = []
        placeholder_bounds: dict[str, BoundsEstimate] = {}
        preceding_names: set[str] = set()
        for name, release in self._config.releases.items():
            with error_context(f"[releases.{name}]"):
                is_paid = self.find_stored_entry(release) or self._list_unfinished_entries(release)
            if not is_paid:
                release = self._attach_allocation(release)  # its errors name their own release
                with error_context(f"[releases.{name}]"):
                    plan, _ = self._plan_release(
                        dependencies.attach_found_bounds(release, self.get_entry, placeholder_bounds)
                    )
                    config = overrides.apply_trust_override(self._config, release.request)
                    charges.append(build_charge(config, release, plan))
                    self._check_model_precedes(release, preceding_names)
            preceding_names.add(name)
            if isinstance(release.request, BoundsRequest):
                placeholder_bounds[name] = overrides.build_placeholder_bounds(self._config, release.request)
        if charges:
            self._ledger.check_charges(charges)

    def get_spent(self) -> PrivacyCost:
        return self._ledger.get_spent()

    def list_entries(self, after: int = 0, limit: int = -1) -> list[LedgerEntry]:
        return self._ledger.list_entries(after, limit)

    def get_entry(self, name: str) -> LedgerEntry | None:
        """Return the answered entry of the release `name`, if there is one."""
        return self._ledger.get_answered_entry(name)

    def find_stored_entry(self, release: Release) -> LedgerEntry | None:
        """Return the entry that answered the named `release`, if there is one.

        Raise QueryError if the ledger or the study file has a different request under that name.
        """
        if release.name is None:
            return None
        record = RequestRecord.from_request(self._config, release.request)
        entry = self._ledger.get_answered_entry(release.name)
        if entry and (difference := record.find_difference(entry.charge.request_record)):
            raise QueryError(
                f"The release {release.name!r} was made on {entry.date:%Y-%m-%d} with a different {difference}. "
                "Undo the change, or give the new request a new name."
            )
        if declared_release := self._config.releases.get(release.name):
            declared_record = RequestRecord.from_request(self._config, declared_release.request)
            if difference := record.find_difference(declared_record):
                raise QueryError(
                    f"The study declares {release.name!r} with a different {difference}. Use a new name."
                )
        return entry

    def _make_release(self, release: Release, progress: ProgressCallback | None) -> ReleaseOutcome:
        # The analyst's client repeats a request until it receives the outcome.
        authorization = release.authorization
        authorized_entry = self._ledger.get_authorized_entry(authorization.id) if authorization else None
        if authorized_entry and authorized_entry.answer is not None:
            return ReleaseOutcome(authorized_entry, replayed=False)
        if authorized_entry and not authorized_entry.is_resumable:
            raise PartyError(
                "The release was abandoned part-way, and its charge stands. Submit the request again."
            )
        if entry := self.find_stored_entry(release):
            return ReleaseOutcome(entry, replayed=True)

        release = self._attach_allocation(dependencies.attach_values(self._config, release, self.get_entry))
        model_name = dependencies.get_model_name(release.request)
        if model_name is not None:
            # Raises if the model's declaration has changed since it was trained.
            self.find_stored_entry(self._config.releases[model_name])
        plan, estimator = self._plan_release(release)
        name_lock = contextlib.nullcontext() if release.name is None else self._ledger.lock_named_release()
        with name_lock, self._session_lock:
            if entry := self.find_stored_entry(release):  # another process made it in the meantime
                return ReleaseOutcome(entry, replayed=True)
            with self._claim_release(release, plan, authorized_entry) as claim:
                try:
                    entry = self._run_plan(claim, release, plan, estimator, progress)
                except UnresumableError as error:
                    assert claim.entry is not None
                    command = self._ledger.format_command(self._config, "abandon", str(claim.entry.number))
                    raise LedgerError(
                        f"{error} Or give it up with {command}: its charge stands, and asking again is a new release."
                    ) from None
            # Only now is the ledger known to be complete. A restored one may lack the charge that a journal resumes.
            self._ledger.delete_stale_journals()
            return ReleaseOutcome(entry, replayed=False)

    def _attach_allocation(self, release: Release) -> Release:
        charged = self._ledger.list_allocations() if release.request.is_joint else ()
        return joint.attach_allocation(self._config, release, charged)

    def _list_unfinished_entries(self, release: Release) -> list[LedgerEntry]:
        """Return the entries of running or interrupted releases that have the name and request of `release`."""
        entries = [
            entry for entry in self._ledger.list_unfinished_entries() if entry.charge.name == release.name
        ]
        return [
            entry
            for entry in entries
            if not RequestRecord.from_request(self._config, release.request).find_difference(
                entry.charge.request_record
            )
        ]

    def _claim_release(
        self, release: Release, plan: Plan, authorized_entry: LedgerEntry | None
    ) -> ReleaseClaim:
        """Return a claim on an interrupted release that is the same as `release`, or else on a new one."""
        config = overrides.apply_trust_override(self._config, release.request)
        charge = build_charge(config, release, plan)
        fingerprint = compute_fingerprint(config, release, plan)
        for entry in [authorized_entry] if authorized_entry else self._list_unfinished_entries(release):
            assert entry.release_id is not None
            self._ledger.check_budget(PrivacyCost())  # raises if the ledger is a copy, or is behind
            try:
                claim = ReleaseClaim(self._ledger, entry.release_id, charge, fingerprint)
            except JournalInUseError:
                if authorized_entry or release.name:
                    raise
                continue  # unnamed releases that run at the same time are separate
            if claim.entry and claim.entry.is_resumable:
                return claim
            claim.close()
        self._ledger.check_charges([charge])
        release_id = release.authorization.id if release.authorization else rows.create_id()
        return ReleaseClaim(self._ledger, release_id, charge, fingerprint)

    def _plan_release(self, release: Release) -> tuple[Plan, registry.Estimator]:
        request = dependencies.inline_model(release)
        plan, estimator = joint.plan_release(self._config, msgspec.structs.replace(release, request=request))
        # A cost above the whole budget is a mistake, even if the plan would not use all of it.
        if not self._config.budget.rho and not request.cost.fits_within(self._config.budget):
            self._ledger.check_budget(request.cost)
        return plan, estimator

    def _check_model_precedes(self, release: Release, preceding_names: Collection[str]) -> None:
        model_name = dependencies.get_model_name(release.request)
        if model_name is not None and model_name not in preceding_names and not self.get_entry(model_name):
            raise QueryError(
                f"It evaluates {model_name!r}, which is declared later. Move it below that release."
            )

    def _run_plan(
        self,
        claim: ReleaseClaim,
        release: Release,
        plan: Plan,
        estimator: registry.Estimator,
        progress: ProgressCallback | None,
    ) -> LedgerEntry:
        """Run `estimator` over the journalled totals and then in a new session. Return the entry with its answer."""

        def report_progress(completed_steps: int) -> None:
            if progress:
                progress(release, completed_steps, len(plan.steps))

        is_single_table = not self._config.sites
        if claim.is_resumed:
            claim.resume(holds_data=is_single_table)
        report_progress(0)
        session = self._open_session(self._config, claim, release, plan)
        run_step = JournalledRun(claim, session, plan, is_single_table, report_progress)
        recorded_answer = None
        try:
            answer = estimator(run_step)
            answer = msgspec.structs.replace(answer, notes=answer.notes + session.notes)
            entry = claim.record_answer(msgspec.json.encode(answer))
            recorded_answer = entry.answer
        except KeyboardInterrupt, MemoryError:
            if claim.entry and run_step.is_resumable:
                log.warning("The release was interrupted. Ask again to resume it at no further cost.")
            raise
        finally:
            session.close(recorded_answer)
            if recorded_answer is None and claim.entry and not run_step.is_resumable:
                self._ledger.abandon_entry(claim.entry)
        return entry
