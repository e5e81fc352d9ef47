"""The coordinator's queue of releases. One runs at a time, and one that is waiting blocks no other.

A job stays on disk until its analyst has the outcome, so it survives a restart, and asking again attaches to it.
"""

import concurrent.futures
import contextlib
import datetime
import logging
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec.structs import replace

from veilsum.analyses.registry import AnyRequest
from veilsum.config.identity import RequestRecord
from veilsum.config.requests import Release
from veilsum.config.schema import StudyConfig
from veilsum.errors import PartyError
from veilsum.transport import api

MAX_PENDING_JOBS = 64
MAX_WAITING_JOBS = 256
JOB_LIFETIME = datetime.timedelta(days=30)
SHUTDOWN_GRACE_SECONDS = 2

logger = logging.getLogger("veilsum")

type JobOutcome = api.ReleaseDone | api.RequestFailed


class _StoredJob(msgspec.Struct, frozen=True):
    submission: api.SubmitRelease
    submitted_at: datetime.datetime
    awaiting_approval: tuple[str, ...]
    is_answered: bool


class ReleaseJob:
    """A queued, waiting, running or finished release.

    Attributes:
        has_waited: Whether it was interrupted, restored or queued for approval. If so, it waits for absent sites.
        is_answered: Whether it has an answer, so that it must not run again even if the ledger is reset.
        due_at: When to run or check it next, on the monotonic clock.
    """

    def __init__(self, submission: api.SubmitRelease, submitted_at: datetime.datetime) -> None:
        assert submission.release.authorization is not None
        self.submission = submission
        self.submitted_at = submitted_at
        self.release: Release[AnyRequest] = submission.release
        self.authorization = submission.release.authorization
        self.attached_ids = {self.authorization.id}
        self.client_ids = {submission.client_id}
        self.progress = api.ReleaseRunning(completed_steps=0, step_count=1)
        self.outcome = concurrent.futures.Future[JobOutcome]()
        self.delivered = threading.Event()  # set once an analyst has been sent the outcome
        self.has_waited = False
        self.is_answered = False
        self.due_at = time.monotonic()
        self.retry_count = 0
        self.unqueued_sites: set[str] = set()  # those that did not know the request when last asked

    def update_progress(self, _: Release, completed_steps: int, step_count: int) -> None:
        """Record progress. It ends a wait only once a step has completed, because a retry may fail again."""
        if completed_steps > self.progress.completed_steps:
            self.progress = api.ReleaseRunning(completed_steps, step_count)
        else:
            self.progress = replace(self.progress, step_count=max(step_count, self.progress.completed_steps))

    def can_attach(self, config: StudyConfig, submission: api.SubmitRelease) -> bool:
        """Return whether `submission` asks again for this release."""
        release = submission.release
        assert release.authorization is not None
        if self.outcome.done() and (
            self.delivered.is_set() or isinstance(self.outcome.result(), api.RequestFailed)
        ):
            return False
        if release.name != self.release.name or submission.config_digests != self.submission.config_digests:
            return False
        if release.name is None and (
            release.authorization.analyst != self.authorization.analyst
            or submission.client_id in self.client_ids
        ):
            return False
        if (release.found_bounds, release.model) != (self.release.found_bounds, self.release.model):
            return False
        record = RequestRecord.from_request(config, release.request)
        return record.find_difference(RequestRecord.from_request(config, self.release.request)) is None


class JobQueue:
    """The jobs by authorization id, with a file for each in `directory`. It is thread-safe.

    The files are not synced. The ledgers hold every charge, so a lost file only means that the analyst asks again.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._jobs: dict[str, ReleaseJob] = {}
        self._condition = threading.Condition()
        self._last_finished_job: ReleaseJob | None = None
        for stored in sorted(self._read_jobs(), key=lambda stored: stored.submitted_at):
            job = ReleaseJob(stored.submission, stored.submitted_at)
            job.progress = replace(job.progress, awaiting_approval=stored.awaiting_approval)
            job.has_waited = True
            job.is_answered = stored.is_answered
            self._jobs[job.authorization.id] = job

    def list_pending(self) -> list[ReleaseJob]:
        """Return the jobs that are queued, waiting or running."""
        with self._condition:
            return [job for job in self._jobs.values() if not job.outcome.done()]

    def find_job(self, authorization_id: str) -> ReleaseJob | None:
        """Return the job to which `authorization_id` is attached, if any."""
        with self._condition:
            return next((job for job in self._jobs.values() if authorization_id in job.attached_ids), None)

    def submit(self, config: StudyConfig, submission: api.SubmitRelease) -> ReleaseJob:
        """Return the job for the signed `submission`: its own, an equivalent one that is under way, or a new one."""
        assert submission.release.authorization is not None
        authorization_id = submission.release.authorization.id
        with self._condition:
            if job := self.find_job(authorization_id):
                return job
            if job := next((job for job in self._jobs.values() if job.can_attach(config, submission)), None):
                job.attached_ids.add(authorization_id)
                job.client_ids.add(submission.client_id)
                job.due_at = time.monotonic()
                job.retry_count = 0
            else:
                self._check_capacity()
                job = ReleaseJob(submission, datetime.datetime.now(datetime.UTC))
                self._jobs[authorization_id] = job
                self._write_job(job)
            self._condition.notify()
            return job

    def take_due_job(self, timeout: float) -> ReleaseJob | None:
        """Return the job that has been due longest, if one is due within `timeout` seconds."""

        def find_due_job() -> ReleaseJob | None:
            job = min(self.list_pending(), key=lambda job: job.due_at, default=None)
            return job if job and job.due_at <= time.monotonic() else None

        with self._condition:
            return self._condition.wait_for(find_due_job, timeout)

    def postpone(
        self,
        job: ReleaseJob,
        delay: float,
        *,
        awaiting_approval: tuple[str, ...] = (),
        interruption: str = "",
    ) -> None:
        """Make `job` due again in `delay` seconds, and record what it waits for."""
        previous_progress = job.progress
        job.progress = replace(job.progress, awaiting_approval=awaiting_approval, interruption=interruption)
        job.has_waited = True
        job.due_at = time.monotonic() + delay
        if awaiting_approval != previous_progress.awaiting_approval:
            self._write_job(job)

    def finish(self, job: ReleaseJob, outcome: JobOutcome) -> None:
        # The ledger replays a named release, so only an unnamed one needs its job to be found again.
        if isinstance(outcome, api.RequestFailed) or job.release.name is not None:
            self._delete_file(job)
        else:
            job.is_answered = True
            self._write_job(job)
        job.outcome.set_result(outcome)
        self._last_finished_job = job

    def mark_delivered(self, job: ReleaseJob) -> None:
        self._delete_file(job)
        job.delivered.set()

    def wait_for_last_delivery(self) -> None:
        """Before shutdown, wait briefly for the analyst to fetch the outcome of the last release."""
        if self._last_finished_job:
            self._last_finished_job.delivered.wait(SHUTDOWN_GRACE_SECONDS)

    def _check_capacity(self) -> None:
        """Raise PartyError if the queue is full, and discard old finished jobs. The ledger records every charge."""
        pending_jobs = self.list_pending()
        waiting_count = sum(job.has_waited for job in pending_jobs)
        if len(pending_jobs) - waiting_count >= MAX_PENDING_JOBS or waiting_count >= MAX_WAITING_JOBS:
            raise PartyError(
                f"The coordinator's queue is full, with {len(pending_jobs)} releases. Nothing was charged. Retry later."
            )
        finished_jobs = [job for job in self._jobs.values() if job.outcome.done()]
        delivered_jobs = [job for job in finished_jobs if job.delivered.is_set()]
        undelivered_jobs = [job for job in finished_jobs if not job.delivered.is_set()]
        for job in delivered_jobs[:-MAX_PENDING_JOBS] + undelivered_jobs[:-MAX_WAITING_JOBS]:
            self._delete_file(job)
            del self._jobs[job.authorization.id]

    def _read_jobs(self) -> Iterator[_StoredJob]:
        for path in self._directory.glob("*.job"):
            with _log_file_errors(path):
                stored = msgspec.msgpack.decode(path.read_bytes(), type=_StoredJob)
                if datetime.datetime.now(datetime.UTC) - stored.submitted_at < JOB_LIFETIME:
                    yield stored
                else:
                    path.unlink()

    def _write_job(self, job: ReleaseJob) -> None:
        path = self._get_path(job)
        with _log_file_errors(path):
            self._directory.mkdir(mode=0o700, exist_ok=True)
            temporary_path = path.with_suffix(".tmp")
            stored = _StoredJob(
                job.submission, job.submitted_at, job.progress.awaiting_approval, job.is_answered
            )
            temporary_path.write_bytes(msgspec.msgpack.encode(stored))
            temporary_path.replace(path)

    def _delete_file(self, job: ReleaseJob) -> None:
        with _log_file_errors(self._get_path(job)):
            self._get_path(job).unlink(missing_ok=True)

    def _get_path(self, job: ReleaseJob) -> Path:
        return self._directory / f"{job.authorization.id}.job"


@contextlib.contextmanager
def _log_file_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, msgspec.DecodeError) as error:
        logger.warning("The job file %s cannot be used (%s).", path, type(error).__name__)
