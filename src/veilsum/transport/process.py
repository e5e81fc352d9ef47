"""Signal handling and exception logging for the long-running processes: coordinator, site and enclave."""

import contextlib
import logging
import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

logger = logging.getLogger("veilsum")


class _StopRequested(BaseException):
    """Raised by the signal handler to leave the block of `handle_stop_signals`."""


@contextlib.contextmanager
def handle_stop_signals(is_busy: Callable[[], bool]) -> Iterator[threading.Event]:
    """Yield an event that SIGTERM or SIGINT sets.

    The first signal also interrupts the block, unless `is_busy()` is true. A second signal always interrupts it.
    """
    stop_event = threading.Event()

    def handle_signal(*_: object) -> None:
        is_repeated = stop_event.is_set()
        # Set the event even when raising, because Python discards an exception that is raised inside a finalizer.
        stop_event.set()
        if is_repeated or not is_busy():
            raise _StopRequested

    previous_handlers = {
        signal_number: signal.signal(signal_number, handle_signal)
        for signal_number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        with contextlib.suppress(_StopRequested):
            yield stop_event
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
    if stop_event.is_set():
        logger.info("Stopped.")


def describe_exception(error: BaseException) -> str:
    """Return the type and source location of `error`. Its message is omitted, because it could contain data."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}"
