"""The coordinator's journal of noisy totals, which it replays into the estimator when a release resumes.

Estimators are deterministic, so a replayed one asks for the same parameters and reaches the state that it had. If it
asks for others, the release stops: the journalled total does not answer them.

On a single table, a large total is not journalled, nor any total of an estimator that keeps checkpoints. Such a total
exists only in the data holder's process until a checkpoint or the answer commits it, so one that is lost with the
process was never released, and its step is run again. A dry run with in-memory ledgers has nowhere to put large totals,
and so cannot resume a release that has them.
"""

import datetime
import hashlib
from collections.abc import Callable
from pathlib import Path

import msgspec
import numpy as np

from veilsum.errors import LedgerError
from veilsum.ledger import storage
from veilsum.ledger.checkpoints import Checkpointer
from veilsum.ledger.journal import STEP_KEY_PREFIX
from veilsum.plan import Float64Array, NoisyAggregate, Plan
from veilsum.protocol.resumption import ReleaseClaim, UnresumableError
from veilsum.protocol.session import Session

LARGE_TOTAL_ELEMENTS = 2**17

_CHECKPOINT_KEY = "checkpoint"


class _StoredTotal(msgspec.Struct, frozen=True):
    """A `NoisyAggregate` without its noise, which is the step's, and with the digest of the step's parameters."""

    parameters_digest: bytes
    values: bytes
    share_count: int
    draw_count: int
    keys: list[bool | int | float | str | tuple[datetime.date]]  # the tuple tells a date from text


class _StoredCheckpoint(msgspec.Struct, frozen=True):
    step_count: int
    slot: int


class JournalledRun(Checkpointer):
    """The `StepRunner` of a release. It answers each step from the journal if it can, and from `session` otherwise.

    Attributes:
        is_resumable: False once the journal lacks a total that sites will not provide again.
    """

    def __init__(
        self,
        claim: ReleaseClaim,
        session: Session,
        plan: Plan,
        is_single_table: bool,
        report_progress: Callable[[int], None],
    ) -> None:
        self._journal = claim.journal
        self._session = session
        self._plan = plan
        self._is_single_table = is_single_table
        self._report_progress = report_progress
        self._next_step_index = 0
        self._is_replaying = claim.is_resumed
        self._is_journalling = True
        self.is_resumable = True
        encoded = self._journal.read_value(_CHECKPOINT_KEY)
        self._checkpoint = msgspec.msgpack.decode(encoded, type=_StoredCheckpoint) if encoded else None

    def __call__(self, parameters: Float64Array) -> NoisyAggregate:
        step_index = self._next_step_index
        total = self._replay_step(step_index, parameters) if self._is_replaying else None
        if total is None:
            self._is_replaying = False
            total = self._session.run_step(step_index, parameters)
            self._write_total(step_index, parameters, total)
        self._next_step_index += 1
        self._report_progress(step_index + 1)
        return total

    def restore(self) -> tuple[int, Path] | None:
        assert self._next_step_index == 0
        self._is_journalling = not self._is_single_table
        if self._checkpoint is None:
            return None
        self._next_step_index = self._checkpoint.step_count
        return self._checkpoint.step_count, self._journal.get_checkpoint_path(self._checkpoint.slot)

    def save(self, write: Callable[[Path], None]) -> None:
        # Deleting the journalled steps would lose those that are still to be replayed.
        if not self._journal.is_on_disk or self._journal.read_value(_get_step_key(self._next_step_index)):
            return
        slot = 1 - self._checkpoint.slot if self._checkpoint else 0
        path = self._journal.get_checkpoint_path(slot)
        try:
            write(path)
            storage.sync_file(path)
        except OSError as error:
            raise LedgerError(
                f"The checkpoint {path} cannot be written: {error.strerror}. Free some space, and ask again to resume."
            ) from None
        self._checkpoint = _StoredCheckpoint(self._next_step_index, slot)
        self._journal.write_values(
            {_CHECKPOINT_KEY: msgspec.msgpack.encode(self._checkpoint)}, delete_steps=True
        )
        self._journal.get_checkpoint_path(1 - slot).unlink(missing_ok=True)

    def _replay_step(self, step_index: int, parameters: Float64Array) -> NoisyAggregate | None:
        encoded = self._journal.read_value(_get_step_key(step_index))
        if encoded is None and step_index >= (self._checkpoint.step_count if self._checkpoint else 0):
            return None
        stored = msgspec.msgpack.decode(encoded, type=_StoredTotal) if encoded else None
        if stored is None or stored.parameters_digest != _hash_parameters(parameters):
            raise UnresumableError(
                f"The estimator chose other parameters for step {step_index} than before the interruption. To resume "
                "the release, use the machine and the versions of veilsum, NumPy and SciPy that began it."
            )
        total = NoisyAggregate(
            np.frombuffer(stored.values, "<f8").astype(np.float64),
            self._plan.steps[step_index].noise,
            stored.share_count,
            stored.draw_count,
            tuple(key[0] if isinstance(key, tuple) else key for key in stored.keys),
        )
        self._session.skip_step(step_index, total)
        return total

    def _write_total(self, step_index: int, parameters: Float64Array, total: NoisyAggregate) -> None:
        may_skip = self._is_single_table or not self._journal.is_on_disk
        if self._is_journalling and may_skip and len(total.values) > LARGE_TOTAL_ELEMENTS:
            self._is_journalling = False  # for later steps too, which depend on this total
            self.is_resumable = self._is_single_table
        if not self._is_journalling:
            return
        stored = _StoredTotal(
            _hash_parameters(parameters),
            np.asarray(total.values, "<f8").tobytes(),
            int(total.share_count),
            int(total.draw_count),
            [(key,) if isinstance(key, datetime.date) else key for key in total.keys],
        )
        self._journal.write_values({_get_step_key(step_index): msgspec.msgpack.encode(stored)})


def _get_step_key(step_index: int) -> str:
    return f"{STEP_KEY_PREFIX}{step_index}"


def _hash_parameters(parameters: Float64Array) -> bytes:
    return hashlib.sha256(np.ascontiguousarray(parameters).tobytes()).digest()
