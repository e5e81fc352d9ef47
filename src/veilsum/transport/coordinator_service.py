"""A deployed coordinator: it serves the analysts' requests, and runs their releases over the sites' message slots.

`handle_request` runs in the server's thread pool, and `run_next_job` in the main thread.
"""

import contextlib
import datetime
import functools
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Protocol

from msgspec.structs import replace

from veilsum.analyses.neural.storage import read_weights_page
from veilsum.config import identity, requests
from veilsum.config.requests import Release
from veilsum.config.schema import StudyConfig
from veilsum.errors import BudgetExceeded, Error, PartyError, ProtocolError, ReleaseInterrupted, StudyError
from veilsum.ledger import Ledger, LedgerEntry
from veilsum.protocol import authorization, messages, receipts, recovery
from veilsum.protocol.coordinator import Coordinator
from veilsum.protocol.session import MultiSiteSession, Stage, build_roster
from veilsum.transport import api, control, preflight
from veilsum.transport.api import Finding
from veilsum.transport.jobs import JOB_LIFETIME, JobOutcome, JobQueue, ReleaseJob
from veilsum.transport.process import describe_exception
from veilsum.transport.reloading import StudyFile

RESULT_WAIT_SECONDS = 0.5
DECISION_POLL_SECONDS = 0.5
MAX_RETRY_DELAY_SECONDS = 60
# These exchanges delay an HTTP response or another release, so they do not wait for the whole `timeout`.
CONTROL_TIMEOUT_SECONDS = 2
READINESS_TIMEOUT_SECONDS = 10

logger = logging.getLogger("veilsum")


class TimedTransport(Protocol):
    """A `Transport` whose timeout can be lowered for one exchange."""

    def __call__(
        self, outgoing: dict[int, bytes], stage: Stage, max_reply_bytes: int, /, max_timeout: float = ...
    ) -> dict[int, bytes]: ...


class _Backend:
    """The objects that depend on one version of the study file."""

    def __init__(self, config: StudyConfig, transport: TimedTransport) -> None:
        self.config = config
        self.config_digests = identity.compute_config_digests(config)
        self.receipt_store = receipts.ReceiptStore(config, transport)
        self._open_session = functools.partial(MultiSiteSession, transport, build_roster(config))
        self.coordinator = Coordinator(config, self._open_session)

    def with_declarations(self, releases: Mapping[str, Release]) -> Coordinator:
        """Return a coordinator for which `releases` are the declared ones. Each site checks them against its own."""
        validated_releases = {
            name: requests.validate_release(replace(release, name=name)) for name, release in releases.items()
        }
        return Coordinator(replace(self.config, releases=validated_releases), self._open_session)


class CoordinatorService:
    """The coordinator of `study_file`. `get_site_statuses` returns the state of each worker by name, in index order.

    Attributes:
        outcome_counts: The number of releases by outcome since the start.
    """

    def __init__(
        self,
        study_file: StudyFile,
        transport: TimedTransport,
        get_site_statuses: Callable[[], dict[str, api.SiteStatus]],
    ) -> None:
        self._study_file = study_file
        self._transport = transport
        self._get_site_statuses = get_site_statuses
        self._backend = _Backend(study_file.config, transport)
        self._site_names = [site.name for site in study_file.config.sites]
        self._jobs = JobQueue(study_file.config.directory / f"{study_file.config.name}.jobs")
        self._transport_lock = threading.Lock()  # a worker's slot holds one message at a time
        self._online_workers: set[str] = set()
        self.outcome_counts: Counter[str] = Counter()

    def get_status(self) -> api.DeploymentStatus:
        pending_releases = [
            api.PendingRelease(job.release.name, job.authorization.analyst, job.progress)
            for job in self._jobs.list_pending()
        ]
        return api.DeploymentStatus(
            self._get_site_statuses(), pending_releases, self._backend.coordinator.get_spent()
        )

    def handle_request(self, request: api.AnalystRequest) -> api.AnalystResponse:
        """Return the reply to `request`. For a release that takes longer than a short wait, return its progress."""
        match request:
            case api.GetStatus():
                return self.get_status()
            case api.GetLedgerPage():
                return self._build_page(self._read_page_entries(request))
            case api.GetEntry():
                entry = self._backend.coordinator.get_entry(request.name)
                return self._build_page([entry] if entry else [])
            case api.GetWeights():
                return api.WeightsPage(
                    read_weights_page(self._backend.config, request.sha256, request.offset)
                )
            case api.RunPreflight():
                return self._run_preflight(request)
            case api.RecoverEntries():
                return self._recover_entries()
            case api.CheckReleases():
                backend = self._get_matching_backend(request.config_digests)
                backend.with_declarations(request.releases).check_declared_releases()
                return self._build_page([])
            case api.GetStoredRelease():
                return self._find_stored_release(request)
            case api.SubmitRelease():
                job = self._submit_release(request)
                return self._wait_for_job(job) if request.is_waiting else job.progress

    def run_next_job(self, timeout: float) -> None:
        """Run or check the next release, if one is due within `timeout` seconds."""
        self._handle_reconnections()
        job = self._jobs.take_due_job(timeout)
        if job is None:
            return
        with self._transport_lock:
            try:
                outcome = self._advance_job(job)
            except Error as error:
                logger.warning("Could not release %a: %a", _get_label(job), str(error))
                outcome = api.RequestFailed.from_error(error)
            except Exception as error:  # noqa: BLE001 - invalid sums from one site must not crash the coordinator
                logger.error("Releasing %a failed with %s.", _get_label(job), describe_exception(error))
                outcome = api.RequestFailed.from_error(
                    PartyError(
                        "The coordinator had an internal error. `veilsum budget` shows whether the release was charged."
                    )
                )
            if isinstance(outcome, api.RequestFailed):
                report = control.ReportFailure(job.submission.config_digests, job.release, outcome.reason)
                self._ask_sites(report, self._list_online_sites(), CONTROL_TIMEOUT_SECONDS)
        if outcome is not None:
            self.outcome_counts[_get_outcome_label(outcome)] += 1
            self._jobs.finish(job, outcome)

    def mark_delivered(self, request: api.AnalystRequest) -> None:
        """Record that the outcome of the submission `request` is being sent to an analyst who is still connected."""
        assert isinstance(request, api.SubmitRelease) and request.release.authorization is not None
        if job := self._jobs.find_job(request.release.authorization.id):
            self._jobs.mark_delivered(job)

    def wait_for_last_delivery(self) -> None:
        self._jobs.wait_for_last_delivery()

    # Releases

    def _find_stored_release(self, request: api.GetStoredRelease) -> api.ReleaseDone | api.LedgerPage:
        coordinator = self._get_matching_backend(request.config_digests).coordinator
        if entry := coordinator.find_stored_entry(requests.validate_release(request.release)):
            return api.ReleaseDone(entry, replayed=True, receipts=self._get_receipts([entry]))
        return self._build_page([])

    def _submit_release(self, submission: api.SubmitRelease) -> ReleaseJob:
        release = requests.validate_release(submission.release)
        # A job that is waiting keeps its analyst attached while the study file is being edited.
        authorization.check_signature(self._study_file.config, submission.config_digests, release)
        assert release.authorization is not None
        if job := self._jobs.find_job(release.authorization.id):
            return job
        return self._jobs.submit(self._get_matching_backend(submission.config_digests).config, submission)

    def _wait_for_job(self, job: ReleaseJob) -> api.AnalystResponse:
        try:
            return job.outcome.result(RESULT_WAIT_SECONDS)
        except TimeoutError:
            return job.progress

    def _advance_job(self, job: ReleaseJob) -> JobOutcome | None:
        """Return the outcome of `job`, or postpone it and return None."""
        if datetime.datetime.now(datetime.UTC) - job.submitted_at > JOB_LIFETIME:
            raise PartyError(f"The release did not finish within {JOB_LIFETIME.days} days. Submit it again.")
        if job.is_answered and not self._has_answer(job):
            raise PartyError(
                "The coordinator's ledger no longer has this release's answer. Submit the request again."
            )
        if job.has_waited and self._postpone_if_blocked(job):
            return None
        backend = self._get_matching_backend(job.submission.config_digests)
        coordinator = backend.coordinator
        if declarations := job.submission.declarations:
            coordinator = backend.with_declarations(declarations)
        try:
            outcome = coordinator.make_release(job.release, job.update_progress)
        except PartyError as error:
            self._postpone_or_raise(job, error)
            return None
        unconfirmed_names = backend.receipt_store.list_unconfirmed([outcome.entry])
        backend.receipt_store.collect_receipts(unconfirmed_names, "propose")
        action = "Replayed" if outcome.replayed else "Released"
        logger.info("%s %a as charge %d.", action, _get_label(job), outcome.entry.number)
        return api.ReleaseDone(
            outcome.entry, outcome.replayed, backend.receipt_store.read_receipts([outcome.entry])
        )

    def _postpone_if_blocked(self, job: ReleaseJob) -> bool:
        """Postpone `job` if it awaits an owner or too many sites are offline, and return whether it was postponed."""
        online_sites = self._list_online_sites()
        if job.progress.awaiting_approval:
            responses = self._ask_sites(
                control.GetDecision(job.authorization.id), online_sites, CONTROL_TIMEOUT_SECONDS
            )
            states = {
                name: reply.state for name, reply in responses.items() if isinstance(reply, control.Decision)
            }
            # A site that was offline at the proposal needs a new one, so that its owner sees the request too.
            unqueued_sites = {
                name for name, state in states.items() if state == "unknown"
            } - job.unqueued_sites
            job.unqueued_sites |= unqueued_sites
            if "declined" in states.values() or unqueued_sites:
                return False
            awaited_sites = tuple(
                name
                for name in self._site_names
                if states.get(name) == "pending"
                or (name not in states and name in job.progress.awaiting_approval)
            )
            if awaited_sites:
                delay = DECISION_POLL_SECONDS * max(1, len(self._jobs.list_pending()) / 8)
                self._jobs.postpone(job, delay, awaiting_approval=awaited_sites)
                return True
            job.progress = replace(job.progress, awaiting_approval=())
        offline_sites = [name for name in self._site_names if name not in online_sites]
        if len(offline_sites) <= self._backend.config.trust.dropouts or self._has_answer(job):
            return False
        interruption = f"There is no connection from {api.format_site_names(offline_sites)}."
        self._jobs.postpone(job, DECISION_POLL_SECONDS, interruption=interruption)
        return True

    def _has_answer(self, job: ReleaseJob) -> bool:
        entry = Ledger.from_config(self._backend.config).get_authorized_entry(job.authorization.id)
        return entry is not None and entry.answer is not None

    def _postpone_or_raise(self, job: ReleaseJob, error: PartyError) -> None:
        """Postpone `job` if only approvals or absent parties caused `error`. Otherwise raise."""
        refusals: Mapping[str, messages.Refusal] = getattr(error, "refusals", {})
        refusal_kinds = {refusal.kind for refusal in refusals.values()}
        # A site that joins a resumed release for the first time can refuse it after the others have paid.
        is_charged = isinstance(error, ReleaseInterrupted)
        if "declined" in refusal_kinds:
            raise api.RequestDeclined(str(error) if is_charged else _describe_final_refusals(refusals))
        if refusal_kinds > {"pending"} and not is_charged:
            raise PartyError(_describe_final_refusals(refusals))
        if refusal_kinds == {"pending"}:
            if not job.progress.awaiting_approval:
                logger.info("%a awaits approval at %s.", _get_label(job), api.format_site_names(refusals))
            self._jobs.postpone(job, DECISION_POLL_SECONDS, awaiting_approval=tuple(refusals))
        elif isinstance(error, ReleaseInterrupted) and error.is_transient:
            if str(error) != job.progress.interruption:
                logger.warning("%a was interrupted, and will resume: %a", _get_label(job), str(error))
            delay = min(DECISION_POLL_SECONDS * 2 ** min(job.retry_count, 10), MAX_RETRY_DELAY_SECONDS)
            job.retry_count += 1
            self._jobs.postpone(job, delay, interruption=str(error))
        else:
            raise error

    # Recovery and preflight

    def _handle_reconnections(self) -> None:
        """When a worker connects, import what only the sites have recorded, and retry the interrupted releases."""
        online_workers = {name for name, status in self._get_site_statuses().items() if status.online}
        has_new_worker = bool(online_workers - self._online_workers)
        self._online_workers = online_workers
        if not has_new_worker:
            return
        for job in self._jobs.list_pending():
            job.due_at = min(job.due_at, time.monotonic())
        if len(set(self._site_names) - online_workers) <= self._backend.config.trust.dropouts:
            try:
                self._recover_entries()
            except Error as error:
                logger.warning("The ledger could not be compared with the sites': %a", str(error))

    def _recover_entries(self) -> api.RecoveryDone:
        with self._acquire_transport(READINESS_TIMEOUT_SECONDS) as is_acquired:
            if not is_acquired:
                raise PartyError("A release is running. Retry when it has finished.")
            transport = functools.partial(self._transport, max_timeout=READINESS_TIMEOUT_SECONDS)
            imported_count = recovery.synchronize_sites(
                transport, self._get_backend().config, "propose"
            ).imported_count
        if imported_count:
            logger.info("Recovered %d ledger entries from the sites.", imported_count)
        return api.RecoveryDone(imported_count)

    def _run_preflight(self, request: api.RunPreflight) -> api.PreflightReport:
        findings = list(self._check_coordinator(request))
        backend = self._backend
        releases = [
            release for name, release in request.releases.items() if not backend.coordinator.get_entry(name)
        ]
        reports = None
        with self._acquire_transport(CONTROL_TIMEOUT_SECONDS) as is_acquired:
            if is_acquired:
                message = control.GetReadiness(backend.config_digests, releases)
                responses = self._ask_sites(message, self._list_online_sites(), READINESS_TIMEOUT_SECONDS)
                reports = {
                    name: reply
                    for name, reply in responses.items()
                    if isinstance(reply, control.SiteReadiness)
                }
        if reports is None:
            detail = "A release is running, so only the sites' connections were checked."
            findings.append(Finding(preflight.COORDINATOR, "connection", "warning", detail))
        status = self.get_status()
        is_prepaid = preflight.has_prepaid_release(Ledger.from_config(backend.config))
        findings.append(
            preflight.check_budget(backend.config, preflight.COORDINATOR, status.spent, is_prepaid)
        )
        findings += preflight.check_sites(backend.config, status, reports, is_prepaid)
        return api.PreflightReport(status, findings)

    def _check_coordinator(self, request: api.RunPreflight) -> Iterator[Finding]:
        party = preflight.COORDINATOR
        yield Finding(party, "version", "ok", api.get_package_version())
        checks: dict[api.CheckName, Callable[[], object]] = {
            "study file": lambda: self._get_matching_backend(request.config_digests),
            "ledger": lambda: Ledger.from_config(self._backend.config).check_writable(),
            "releases": lambda: self._backend.with_declarations(request.releases).check_declared_releases(),
        }
        for check, run_check in checks.items():
            try:
                run_check()
            except Error as error:
                yield Finding(
                    party, "budget" if isinstance(error, BudgetExceeded) else check, "error", str(error)
                )
            else:
                yield Finding(party, check, "ok")

    # Shared state

    def _get_backend(self) -> _Backend:
        try:
            config = self._study_file.get_current_config()
        except StudyError as error:
            raise PartyError(
                f"The coordinator's study file has changed and cannot be used. {error}"
            ) from None
        backend = self._backend
        if config is not backend.config:
            backend = _Backend(config, self._transport)
            self._backend = backend
        return backend

    def _get_matching_backend(self, config_digests: dict[str, bytes]) -> _Backend:
        backend = self._get_backend()
        authorization.check_config_digests(backend.config_digests, config_digests, "The coordinator's")
        return backend

    @contextlib.contextmanager
    def _acquire_transport(self, timeout: float) -> Iterator[bool]:
        """Yield whether the message slots became free within `timeout` seconds, and hold them if so."""
        is_acquired = self._transport_lock.acquire(timeout=timeout)
        try:
            yield is_acquired
        finally:
            if is_acquired:
                self._transport_lock.release()

    def _list_online_sites(self) -> list[str]:
        statuses = self._get_site_statuses()
        return [name for name in self._site_names if statuses[name].online]

    def _ask_sites(
        self, request: control.ControlRequest, site_names: Iterable[str], timeout: float
    ) -> dict[str, control.ControlResponse | None]:
        """Send `request` to `site_names`, and return the responses that arrive in time, by site name."""
        recipients = set(site_names)
        indices = [index for index, name in enumerate(self._site_names) if name in recipients]
        outgoing = dict.fromkeys(indices, messages.encode_message(request))
        replies = self._transport(outgoing, "propose", control.MAX_REPLY_BYTES, max_timeout=timeout)
        return {self._site_names[index]: control.decode_response(reply) for index, reply in replies.items()}

    # Ledger pages

    def _build_page(self, entries: list[LedgerEntry]) -> api.LedgerPage:
        return api.LedgerPage(self._backend.coordinator.get_spent(), entries, self._get_receipts(entries))

    def _get_receipts(self, entries: list[LedgerEntry]) -> receipts.ReceiptsByName:
        """Return the receipts for `entries`, first requesting missing ones unless a release is running."""
        receipt_store = self._backend.receipt_store
        if unconfirmed_names := receipt_store.list_unconfirmed(entries):
            with self._acquire_transport(RESULT_WAIT_SECONDS) as is_acquired:
                if is_acquired:
                    # An HTTP request is waiting, so use the stage with the shortest timeout.
                    receipt_store.collect_receipts(unconfirmed_names, "close")
        return receipt_store.read_receipts(entries)

    def _read_page_entries(self, request: api.GetLedgerPage) -> list[LedgerEntry]:
        """Return the requested entries, truncated so that the page is well below the message size limit."""
        if not (0 <= request.after < 2**62 and request.limit >= 0):
            raise ProtocolError(
                f"Invalid ledger page: after={request.after}, limit={request.limit}. Both must be non-negative, and "
                "after must be below 2^62."
            )
        entries: list[LedgerEntry] = []
        answer_bytes = 0
        for entry in self._backend.coordinator.list_entries(
            request.after, min(request.limit, api.MAX_PAGE_ENTRIES)
        ):
            answer_bytes += len(entry.answer or b"")
            if entries and answer_bytes > api.MAX_MESSAGE_BYTES // 8:
                break
            entries.append(entry)
        return entries


def _describe_final_refusals(refusals: Mapping[str, messages.Refusal]) -> str:
    """Describe an uncharged release's `refusals`, without those of the sites that only await their owners."""
    names_by_reason: dict[str, list[str]] = {}
    for name, refusal in refusals.items():
        if refusal.kind != "pending":
            names_by_reason.setdefault(refusal.reason[: 2 * control.MAX_REASON_LENGTH], []).append(name)
    sentences = [
        f"{api.format_site_names(names)} refused. {reason}" for reason, names in names_by_reason.items()
    ]
    return " ".join([*(sentence[0].upper() + sentence[1:] for sentence in sentences), "Nothing was charged."])


def _get_label(job: ReleaseJob) -> str:
    return job.release.name or "a query"


def _get_outcome_label(outcome: JobOutcome) -> str:
    if isinstance(outcome, api.ReleaseDone):
        return "replayed" if outcome.replayed else "released"
    return "declined" if outcome.kind == "declined" else "failed"
