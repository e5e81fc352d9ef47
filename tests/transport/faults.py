"""Fault injection: hooks that kill or pause a party's process at a chosen message.

The test process and the parties communicate through files in the deployment's directory.
"""

import asyncio
import os
import signal
import time
import types
from pathlib import Path

import numpy as np

from tests.deployments import wait_until
from veilsum import secagg
from veilsum.protocol import messages
from veilsum.protocol.site import Site
from veilsum.transport import queues

FAULT_FILE = Path("fault")
TRIGGERED_FILE = Path("triggered")


def set_fault(deployment, party, timing, message_index, action="kill"):
    """Make `party` "kill", "pause" or "stall" itself "before" or "after" the message `message_index` of an attempt.

    The proposal has index 0. With no dropouts allowed, step k has index k + 2. A stall is a pause during which the
    coordinator's timeouts expire at once.
    """
    _write_fault(deployment, f"{party} {timing} {message_index} {action}")


def clear_fault(deployment):
    """Remove the fault, and resume a paused party."""
    _write_fault(deployment, "none")


def wait_for_fault(deployment):
    wait_until((deployment.path.parent / TRIGGERED_FILE).exists)


def read_sent_words(deployment, site):
    """Return the first word of each masked vector that `site` has produced."""
    path = deployment.path.with_name(f"{site}.sent")
    return [int(word) for word in path.read_text().split()] if path.exists() else []


def install_hooks(party):
    if party == "coordinator":
        _hook_coordinator()
    else:
        _hook_site(party)


def _write_fault(deployment, text):
    directory = deployment.path.parent
    temporary_path = directory / "fault.tmp"
    temporary_path.write_text(text)
    temporary_path.replace(directory / FAULT_FILE)
    (directory / TRIGGERED_FILE).unlink(missing_ok=True)


def _read_fault():
    return FAULT_FILE.read_text() if FAULT_FILE.exists() else "none"


def _trigger_fault(party, timing, message_index):
    *location, action = _read_fault().split()
    if location == [party, timing, str(message_index)] and not TRIGGERED_FILE.exists():
        TRIGGERED_FILE.write_text(f"{party} {action}")
        if action == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        wait_until(lambda: not TRIGGERED_FILE.exists())


def _hook_site(party):
    original_handle_message = Site.handle_message
    message_index = 0

    def handle_message_with_faults(site, message):
        nonlocal message_index
        request = messages.decode_request(message)
        if not isinstance(request, messages.Propose | messages.Continue):
            return original_handle_message(site, message)
        message_index = 0 if isinstance(request, messages.Propose) else message_index + 1
        _trigger_fault(party, "before", message_index)
        reply = original_handle_message(site, message)
        response = messages.decode_response(reply)
        if isinstance(response, messages.Reply):
            masked_vector = secagg.extract_masked_vector(response.body, np.uint64)
            if masked_vector is not None:
                with Path(f"{party}.sent").open("a") as file:
                    print(masked_vector[0], file=file)
        _trigger_fault(party, "after", message_index)
        return reply

    Site.handle_message = handle_message_with_faults


def _get_absent_site_index():
    try:
        party, _, action = TRIGGERED_FILE.read_text().partition(" ")
    except FileNotFoundError:
        return None
    return int(party.removeprefix("s")) if action != "pause" and party != "coordinator" else None


def _hook_coordinator():
    """Also advance the coordinator's clock when it waits only for an absent site, so long timeouts take no time."""
    original_exchange_messages = queues.exchange_messages
    message_index = 0
    clock_offset = 0
    queues.time = types.SimpleNamespace(monotonic=lambda: time.monotonic() + clock_offset)

    async def exchange_messages_with_faults(slots, outgoing, stage, max_reply_bytes, timeout):
        nonlocal message_index, clock_offset
        message_index = 0 if stage == "propose" else message_index + 1
        _trigger_fault("coordinator", "before", message_index)
        exchange = asyncio.ensure_future(
            original_exchange_messages(slots, outgoing, stage, max_reply_bytes, timeout)
        )
        while not (await asyncio.wait([exchange], timeout=0.02))[0]:
            awaited_sites = [index for index, slot in enumerate(slots) if slot.message]
            if awaited_sites == [_get_absent_site_index()]:
                clock_offset += timeout
        _trigger_fault("coordinator", "after", message_index)
        return exchange.result()

    queues.exchange_messages = exchange_messages_with_faults
