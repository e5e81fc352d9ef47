"""The coordinator's message slots, one for each worker. A worker is a site or the enclave.

`MessageSlot` and `exchange_messages` run only on the server's event loop.
"""

import asyncio
import secrets
import time
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from veilsum.protocol.session import Stage
from veilsum.transport import api

# This exceeds the client's maximum backoff delay, so that a worker that is reconnecting is still waited for.
RECONNECT_GRACE_SECONDS = 8
CLOSE_TIMEOUT_SECONDS = 2
MAX_POLL_GAP_SECONDS = 2

DUPLICATE_PROBE_SECONDS = 3
DUPLICATE_REPORT_SECONDS = 600

_LIVENESS_CHECK_SECONDS = 0.25
_PROBE_INTERVAL_SECONDS = 0.05


class WorkerInstance(NamedTuple):
    """One process of a worker, as of its latest poll."""

    id: str
    host: str
    is_connected: Callable[[], bool]  # whether the connection of that poll is still open


class PendingMessage(NamedTuple):
    """A message that awaits a worker's reply."""

    id: str
    body: bytes
    max_reply_bytes: int
    reply: asyncio.Future[bytes]


class MessageSlot:
    """Holds one message until its worker replies, so that a lost poll response loses nothing.

    A worker that has not polled for `grace_seconds` is assumed to be offline.
    """

    def __init__(self, grace_seconds: float) -> None:
        self.message: PendingMessage | None = None
        self._grace_seconds = grace_seconds
        self._created_at = time.monotonic()
        self._message_posted = asyncio.Event()
        self._is_delivered = False
        self._open_poll_count = 0
        self._last_seen_at: float | None = None
        self._was_disconnected = False
        self._received_bytes = 0
        self._instance: WorkerInstance | None = None
        self._claim_count = 0
        self._probe_started = asyncio.Event()
        self._duplicate = ""
        self._duplicate_seen_at = 0.0

    @property
    def instance_id(self) -> str | None:
        """The id of the process that receives this slot's messages."""
        return self._instance.id if self._instance else None

    @property
    def is_reply_expected(self) -> bool:
        """Whether the worker is active, or was seen within the grace period."""
        last_seen_at = self._last_seen_at or self._created_at
        return self._is_active or time.monotonic() - last_seen_at < self._grace_seconds

    @property
    def _is_active(self) -> bool:
        """Whether the worker is polling or is handling its message."""
        return self._open_poll_count > 0 or self._is_delivered

    def get_status(self) -> api.SiteStatus:
        if self._last_seen_at is None:
            return api.SiteStatus(online=False, silent_seconds=None, received_bytes=0)
        silent_seconds = 0.0 if self._open_poll_count else time.monotonic() - self._last_seen_at
        is_between_polls = silent_seconds < MAX_POLL_GAP_SECONDS and not self._was_disconnected
        is_connected = self._instance is not None and self._instance.is_connected()
        is_duplicate_recent = time.monotonic() - self._duplicate_seen_at < DUPLICATE_REPORT_SECONDS
        return api.SiteStatus(
            online=is_connected and (self._is_active or is_between_polls),
            silent_seconds=round(silent_seconds, 1),
            received_bytes=self._received_bytes,
            duplicate=self._duplicate if is_duplicate_recent else "",
        )

    async def claim(self, instance: WorkerInstance) -> Literal["claimed", "busy", "duplicate"]:
        """Direct this slot's messages to `instance`, unless another process of the worker is alive.

        A restart and a second copy both appear as a new id. To tell them apart, the earlier process's poll is ended.
        If it polls again, it is alive. If it is silent because it is handling a message, the result is "busy".
        """
        holder = self._instance
        if holder is not None and holder.id != instance.id:
            claim_count = self._claim_count
            deadline = time.monotonic() + DUPLICATE_PROBE_SECONDS
            self._probe_started.set()
            try:
                while self._claim_count == claim_count and holder.is_connected():
                    if time.monotonic() > deadline:
                        if self._is_delivered:
                            return "busy"
                        break
                    await asyncio.sleep(_PROBE_INTERVAL_SECONDS)
            finally:
                self._probe_started.clear()
            if self._claim_count != claim_count and self.instance_id != instance.id:
                self._duplicate = (
                    f"The process at {holder.host} was kept, and the one at {instance.host} was rejected."
                )
                self._duplicate_seen_at = time.monotonic()
                return "duplicate"
            self._is_delivered = False
        self._instance = instance
        self._claim_count += 1
        return "claimed"

    def post_message(self, body: bytes, max_reply_bytes: int) -> asyncio.Future[bytes]:
        """Store `body` under a new random id, and return a future for the worker's reply."""
        reply: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()
        self.message = PendingMessage(secrets.token_hex(8), body, max_reply_bytes, reply)
        self._message_posted.set()
        return reply

    def find_message(self, message_id: str) -> PendingMessage | None:
        """Return the pending message if its id is `message_id`."""
        if self.message is not None and self.message.id == message_id:
            return self.message
        return None

    def accept_reply(self, message_id: str, reply: bytes) -> None:
        """Complete the message `message_id` with `reply`. A reply to any other message is ignored."""
        if message := self.find_message(message_id):
            self._received_bytes += len(reply)
            message.reply.set_result(reply)
            self.clear()

    def clear(self) -> None:
        self.message = None
        self._is_delivered = False
        self._message_posted.clear()

    async def wait_for_message(
        self, timeout: float, *interruptions: asyncio.Future[Any]
    ) -> PendingMessage | None:
        """Return the pending message, or None if `timeout` seconds pass or one of `interruptions` completes."""
        self._open_poll_count += 1
        self._last_seen_at = time.monotonic()
        posted = asyncio.ensure_future(self._message_posted.wait())
        probed = asyncio.ensure_future(self._probe_started.wait())
        try:
            await asyncio.wait(
                [posted, probed, *interruptions], timeout=timeout, return_when=asyncio.FIRST_COMPLETED
            )
        finally:
            posted.cancel()
            probed.cancel()
            self._open_poll_count -= 1
            self._last_seen_at = time.monotonic()
        self._was_disconnected = any(interruption.done() for interruption in interruptions)
        if self._was_disconnected:
            return None
        self._is_delivered = self.message is not None
        return self.message


async def exchange_messages(
    slots: list[MessageSlot], outgoing: dict[int, bytes], stage: Stage, max_reply_bytes: int, timeout: float
) -> dict[int, bytes]:
    """Post `outgoing` by worker index, and return the replies that arrive within `timeout` seconds.

    Only the stage "step" waits for a worker that appears to be offline.
    """
    replies = {index: slots[index].post_message(body, max_reply_bytes) for index, body in outgoing.items()}
    if stage == "close":
        timeout = min(timeout, CLOSE_TIMEOUT_SECONDS)
    deadline = time.monotonic() + timeout
    while (remaining_seconds := deadline - time.monotonic()) > 0:
        awaited_replies = [
            reply
            for index, reply in replies.items()
            if not reply.done() and (stage == "step" or slots[index].is_reply_expected)
        ]
        if not awaited_replies:
            break
        await asyncio.wait(awaited_replies, timeout=min(remaining_seconds, _LIVENESS_CHECK_SECONDS))
    for index in outgoing:
        slots[index].clear()
    return {index: reply.result() for index, reply in replies.items() if reply.done()}
