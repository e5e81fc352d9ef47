"""A deployed site: the protocol's `Site`, with its owner's approvals, its audit log, and reloading.

Claim: under manual approval, no row is read for a release and nothing is charged for it unless the owner approved that
request and has not declined it since. `Site` calls `_review_release` before it does either. Assumption: only the owner
can write the request database.
"""

import contextlib
import datetime
import logging
import os
import time
from pathlib import Path
from typing import Any

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from msgspec.structs import replace

from veilsum.config import identity
from veilsum.config.requests import Release, SignedAuthorization, validate_release
from veilsum.config.schema import DataSource, SiteConfig, StudyConfig
from veilsum.config.sites import resolve_data_source
from veilsum.errors import DataError, Error, InputError, LedgerError, PartyError, ProtocolError, StudyError
from veilsum.ledger import Ledger, LedgerEntry
from veilsum.plan import Plan
from veilsum.protocol import authorization, messages
from veilsum.protocol.session import build_roster
from veilsum.protocol.site import Site
from veilsum.transport import api, control, credentials
from veilsum.transport.reloading import ReloadingDataset, StudyFile
from veilsum.transport.request_store import AuditEvent, Outcome, QueuedRequest, RequestStore, SiteHealth
from veilsum.transport.request_summary import encode_question, format_question, summarize_request

# The audit log holds at most this many characters of a signed question, and of each part of an unsigned request.
MAX_QUESTION_LENGTH = 100_000
MAX_UNSIGNED_TEXT_LENGTH = 500

_STUDY_FILE_REFUSAL = "Its study file has changed and cannot be used. Its owner can see why."

logger = logging.getLogger("veilsum")


class _ApprovalPending(PartyError):
    refusal_kind = "pending"


class _ApprovalDeclined(PartyError):
    refusal_kind = "declined"


class SiteService:
    """Handles the coordinator's messages for the site that owns `private_key`.

    Args:
        study_file: The site's copy of the study file.
        private_key: The site's identity key.
        data: A path or URL that overrides the site's `data` setting.
        approval: The approval mode. None keeps that of the last start, so that a restart cannot disable approval.
        default_approval: The approval mode of a first start.

    Raises:
        InputError: The key is not listed, or the data cannot be loaded.
        LedgerError: The ledger or the request database cannot be written.
    """

    def __init__(
        self,
        study_file: StudyFile,
        private_key: Ed25519PrivateKey,
        data: str | None,
        approval: control.ApprovalMode | None,
        default_approval: control.ApprovalMode = "automatic",
    ) -> None:
        self._study_file = study_file
        self._private_key = private_key
        self._data = data
        self._working_directory = Path.cwd()
        self._config = study_file.config
        site_config, source = self._resolve_site(self._config)
        self.name = site_config.name
        self._dataset = ReloadingDataset()
        self._dataset.refresh(self._config, site_config, source)
        if self._dataset.error:
            # A service manager writes this message to a log, so it must not contain cell values.
            raise DataError(self._dataset.error.redacted_message)
        self.ledger = self._open_ledger(self._config)
        self.ledger.check_writable()
        self.store = RequestStore(self._config, self.name)
        self.approval = approval or self.store.get_approval_mode() or default_approval
        self._site = self._create_site(self._config)
        self._health = SiteHealth(
            process_id=os.getpid(),
            version=api.get_package_version(),
            started_at=datetime.datetime.now(datetime.UTC),
        )
        self._proposal: messages.Propose | None = None  # of the attempt in progress
        self._is_revocable = False  # whether that attempt was accepted and has not been charged
        self._last_release_message_at = time.monotonic()

    @property
    def is_busy(self) -> bool:
        """Whether stopping now would interrupt a release.

        A site is not notified when it is dropped from a release, so a release with no recent message counts as over.
        """
        timeout = api.require_deployment(self._config).timeout
        return self._site.is_busy and time.monotonic() - self._last_release_message_at < 2 * timeout

    def handle_message(self, message: bytes) -> bytes:
        """Return the encoded response to `message`."""
        try:
            request = control.decode_request(message)
            match request:
                case control.GetDecision():
                    return messages.encode_message(self._get_decision(request.authorization_id))
                case control.GetReadiness():
                    return messages.encode_message(self._check_readiness(request))
                case control.ReportFailure():
                    self._record_failure(request)
                    return messages.encode_message(messages.Reply())
                case _:
                    return self._handle_release_message(request, message)
        except Error as error:
            logger.warning("Refused: %a", f"{error!s:.600}")
            return messages.encode_message(messages.build_refusal(error))

    def handle_idle(self, connection_error: str | None) -> None:
        """Pick up changed files, and record the site's health. `connection_error` is None while connected."""
        if not self.is_busy:
            with contextlib.suppress(StudyError):
                self._refresh_data(self._study_file.get_current_config())
        self._record_health(is_connected=connection_error is None, connection_error=connection_error or "")

    def close(self) -> None:
        self._site.close()

    # Releases

    def _handle_release_message(self, request: messages.SiteRequest, message: bytes) -> bytes:
        self._last_release_message_at = time.monotonic()
        if isinstance(request, messages.Propose):
            self._site.close()
            self._proposal = request
            self._is_revocable = False
        try:
            if isinstance(request, messages.Propose):
                self._apply_current_files()
            elif isinstance(request, messages.Continue):
                self._check_not_revoked()
        except Error as error:
            self._site.close()
            reply = messages.encode_message(messages.build_refusal(error))
        else:
            reply = self._site.handle_message(message)
        self._last_release_message_at = time.monotonic()
        if self._proposal and not self._site.is_busy:
            self._record_attempt_end(self._proposal, messages.decode_response(reply))
            self._proposal = None
        elif isinstance(request, messages.Close) and request.release_id and request.answer:
            self._record_late_answer(request.release_id)
        return reply

    def _review_release(self, release: Release, plan: Plan, is_charged: bool) -> None:
        """Raise unless the valid `release` may run. `is_charged` means that it resumes a release that was paid for."""
        assert release.authorization is not None
        if is_charged:
            self.store.record_event(self._build_event(release, "accepted", "It resumes, at no further cost."))
            return
        request = self.store.find_request(release.authorization.id)
        if self.approval == "manual":
            summary = summarize_request(self._config, release, plan)
            digest = identity.compute_digest(
                [
                    identity.compute_config_digests(self._config),
                    identity.encode_release(release),
                    summary.analyst,
                    summary.budget_charge,
                    summary.allocation,
                    messages.compute_plan_digest(plan),
                ]
            )
            request = self.store.queue_request(release.authorization.id, digest, summary)
            if request.state == "pending":
                raise _ApprovalPending(f"Request {request.id} awaits its owner's approval.")
        elif request and request.state == "pending":
            request = self.store.decide_request(request.id, "approved", "By automatic approval.")
        if request:
            self._check_not_closed(request)
        self._is_revocable = True
        self.store.record_event(replace(self._build_event(release, "accepted", ""), cost=plan.cost))

    def _check_not_closed(self, request: QueuedRequest) -> None:
        if request.state == "declined":
            self.store.mark_reported(request.id)
            reason = f": {request.reason!r}" if request.reason else ""
            raise _ApprovalDeclined(f"Its owner declined the request{reason}.")
        if request.state in ("withdrawn", "expired"):
            raise _ApprovalDeclined(f"The request is {request.state}. Submit it again.")

    def _check_not_revoked(self) -> None:
        """Raise if the owner has declined the uncharged attempt, or edited the study file, since its proposal.

        A coordinator can hold an attempt open for any time.
        """
        if not self._is_revocable or self._proposal is None:
            return
        assert self._proposal.release.authorization is not None
        authorization_id = self._proposal.release.authorization.id
        if self.ledger.get_authorized_entry(authorization_id):
            self._is_revocable = False
            return
        if request := self.store.find_request(authorization_id):
            self._check_not_closed(request)
        with contextlib.suppress(StudyError):
            if self._study_file.get_current_config() is self._config:
                return
        # The coordinator handles this like a restart: it proposes the release again.
        raise messages.NoAttemptError("Its study file changed after the proposal.")

    def _get_decision(self, authorization_id: str) -> control.Decision:
        if self.approval == "automatic":
            return control.Decision("approved")
        request = self.store.find_request(authorization_id)
        if request is None:
            return control.Decision("unknown")
        if request.state == "pending":
            return control.Decision("pending")
        return control.Decision("approved" if request.state in ("approved", "charged") else "declined")

    # The audit log

    def _record_attempt_end(self, proposal: messages.Propose, response: messages.SiteResponse | None) -> None:
        """Log how the attempt ended. The request database logs the owner's decisions itself."""
        refusal = response if isinstance(response, messages.Refusal) else None
        if refusal and refusal.kind in ("pending", "declined"):
            return
        try:
            event = self._build_untrusted_event(proposal.config_digests, proposal.release, "refused", "")
            entry = (
                self.ledger.get_authorized_entry(event.authorization_id) if event.authorization_id else None
            )
            if refusal:
                self.store.record_event(replace(event, detail=refusal.reason))
            elif entry:
                outcome: Outcome = "released" if entry.answer else "interrupted"
                detail = _describe_charge(entry)
                self.store.record_event(
                    replace(event, outcome=outcome, detail=detail, cost=entry.charge.cost)
                )
        except LedgerError as error:
            logger.error("The audit log lacks the end of a request. %a", str(error))

    def _record_late_answer(self, release_id: str) -> None:
        """Log the answer of a release whose attempt this site left before it closed."""
        entry = self.ledger.get_entry_by_release_id(release_id)
        if entry and entry.answer and entry.charge.authorization_id:
            charge = entry.charge
            signer = SignedAuthorization(entry.charge.authorization_id, charge.analyst or "", b"")
            release = Release(charge.request_record.request, charge.name, charge.why, signer)
            event = self._build_event(release, "released", _describe_charge(entry))
            self.store.record_event(replace(event, cost=charge.cost))

    def _record_failure(self, report: control.ReportFailure) -> None:
        detail = f"The coordinator reports: {report.reason:.{control.MAX_REASON_LENGTH}}"
        event = self._build_untrusted_event(report.config_digests, report.release, "refused", detail)
        if event.authorization_id:
            self.store.record_failure(event)
        else:
            self.store.record_event(event)

    def _build_untrusted_event(
        self, config_digests: dict[str, bytes], release: Release, outcome: Outcome, detail: str
    ) -> AuditEvent:
        """Return the event for a `release` that may be forged. It names the analyst only if they signed it."""
        try:
            authorization.check_signature(self._study_file.config, config_digests, validate_release(release))
        except Error:
            return AuditEvent(
                outcome=outcome,
                analyst=None,
                name=release.name and release.name[:MAX_UNSIGNED_TEXT_LENGTH],
                question=format_question(encode_question(release))[:MAX_UNSIGNED_TEXT_LENGTH],
                why=release.why[:MAX_UNSIGNED_TEXT_LENGTH],
                cost=None,
                detail=detail,
            )
        return self._build_event(release, outcome, detail)

    def _build_event(self, release: Release, outcome: Outcome, detail: str) -> AuditEvent:
        assert release.authorization is not None
        return AuditEvent(
            outcome=outcome,
            analyst=release.authorization.analyst,
            name=release.name,
            question=format_question(encode_question(release))[:MAX_QUESTION_LENGTH],
            why=release.why,
            cost=None if release.request.is_joint else release.request.cost,
            detail=detail,
            authorization_id=release.authorization.id,
        )

    # Readiness and reloading

    def _check_readiness(self, request: control.GetReadiness) -> control.SiteReadiness:
        readiness = control.SiteReadiness(api.get_package_version(), self.approval, None, {})
        problems = readiness.problems
        config = self._study_file.config
        try:
            config = self._study_file.get_current_config()
            self._refresh_data(config)
            authorization.check_config_digests(
                identity.compute_config_digests(config), request.config_digests, "Its"
            )
        except StudyError:
            problems["study file"] = _STUDY_FILE_REFUSAL
        except ProtocolError as error:
            problems["study file"] = str(error)
        if self._dataset.error:
            problems["data"] = messages.build_refusal(self._dataset.error).reason
        try:
            ledger = self._open_ledger(config)
            ledger.check_writable()
            self.store.set_approval_mode(self.approval)  # shows that the audit log can be written
            readiness = replace(readiness, spent=ledger.get_spent())
        except Error as error:
            problems["ledger"] = str(error)
        if self.approval == "automatic" and not api.require_deployment(config).interactive:
            names = [
                f"{release.name!r:.60}"
                for release in request.releases
                if not authorization.is_declared(config, release)
            ]
            if names:
                problems["releases"] = (
                    f"Its study file lacks or differs in {', '.join(names[:10])} under [releases]."
                )
        self._record_health()
        return readiness

    def _apply_current_files(self) -> None:
        """Make the next attempt use the current study file and data."""
        try:
            config = self._study_file.get_current_config()
            self._refresh_data(config)
        except StudyError:
            raise ProtocolError(_STUDY_FILE_REFUSAL) from None
        finally:
            self._record_health()
        if config is not self._config:
            self.ledger = self._open_ledger(config)
            self.store = RequestStore(config, self.name)
            self._site = self._create_site(config)
            self._config = config  # last, so that the next proposal retries after an error

    def _create_site(self, config: StudyConfig) -> Site:
        return Site(
            config,
            build_roster(config),
            self._private_key,
            self._dataset.get_dataset,
            self.ledger,
            review=self._review_release,
            allow_undeclared=self.approval == "manual",
        )

    def _refresh_data(self, config: StudyConfig) -> None:
        self._dataset.refresh(config, *self._resolve_site(config))

    def _open_ledger(self, config: StudyConfig) -> Ledger:
        return Ledger.from_config(
            config, self.name, sources=self._resolve_site(config)[1].list_private_sources()
        )

    def _resolve_site(self, config: StudyConfig) -> tuple[SiteConfig, DataSource]:
        public_key = credentials.get_public_key(self._private_key)
        site_config = next((site for site in config.sites if site.key == public_key), None)
        if site_config is None:
            raise InputError(
                "The study lists no site with this key. Add its line under [sites] in every copy."
            )
        source = resolve_data_source(site_config.source, self._data, self._working_directory)
        if source.path is None and source.url is None:
            raise StudyError(f"Site {site_config.name!r} has no data. Pass --data.")
        return site_config, source

    def _record_health(self, **changes: Any) -> None:
        """Store the site's health for the console, if it has changed."""
        loaded_at = self._dataset.loaded_at
        health = replace(
            self._health,
            data_loaded_at=datetime.datetime.fromtimestamp(loaded_at, datetime.UTC) if loaded_at else None,
            data_error=self._dataset.error.redacted_message if self._dataset.error else "",
            study_error="",
            **changes,
        )
        try:
            _, source = self._resolve_site(self._study_file.get_current_config())
            health = replace(health, data=source.url or str(source.path))
        except StudyError as error:
            health = replace(health, study_error=str(error))
        if health != self._health:
            with contextlib.suppress(LedgerError):  # the next proposal is refused for the same cause
                self.store.set_health(health)
                self._health = health


def _describe_charge(entry: LedgerEntry) -> str:
    return f"Charge {entry.number} in the ledger."
