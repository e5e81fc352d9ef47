"""Checkpoints, with which an estimator whose state is large resumes without replaying every step."""

from collections.abc import Callable
from pathlib import Path

from veilsum.plan import StepRunner


class Checkpointer:
    """Stores an estimator's state. This base class stores nothing, as in a simulation."""

    def restore(self) -> tuple[int, Path] | None:
        """Return the number of completed steps and the file of the last checkpoint, if the release has one.

        Call it before the first step. The next step that the estimator runs is then the one after the checkpoint. On
        a single table, this call also turns off the journalling of totals, so a release resumes from its checkpoint.
        """
        return None

    def save(self, write: Callable[[Path], None]) -> None:
        """Call `write` with a path for the state after the steps so far, and delete those steps from the journal."""


def get_checkpointer(run_step: StepRunner) -> Checkpointer:
    """Return the checkpointer of the release that `run_step` belongs to."""
    return run_step if isinstance(run_step, Checkpointer) else Checkpointer()
