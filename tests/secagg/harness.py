"""An in-memory server and its clients. A test can pause at any round and substitute any party's messages."""

from contextlib import suppress

import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from veilsum.errors import ProtocolError
from veilsum.secagg import Roster, SecAggClient, SecAggServer, messages

VECTOR_SIZE = 16
# The rounds of a two-step release with dropouts allowed. Without dropouts, the steps are rounds 2 and 3.
ROUNDS = range(8)
HELLO, INTRODUCE, COLLECT, CONFIRM, UNMASK, COLLECT_2, CONFIRM_2, UNMASK_2 = ROUNDS
REQUEST_TYPES = messages.Hello | messages.Introduce | messages.Collect | messages.Confirm | messages.Unmask


def get_identity(site):
    return Ed25519PrivateKey.from_private_bytes(site.to_bytes(32, "big"))


def build_roster(site_count, colluders=1, dropouts=0):
    identities = tuple(get_identity(site).public_key().public_bytes_raw() for site in range(site_count))
    return Roster(identities, colluders, dropouts)


def get_input_vector(site, step, dtype=np.uint64):
    return np.random.default_rng([site, step]).integers(0, np.iinfo(dtype).max, VECTOR_SIZE, dtype)


def compute_expected_sum(sites, step, dtype=np.uint64):
    """Add the inputs as Python integers, independently of the ring arithmetic under test."""
    columns = zip(*(get_input_vector(site, step, dtype).tolist() for site in sites), strict=True)
    return [sum(column) % (int(np.iinfo(dtype).max) + 1) for column in columns]


class ProtocolHarness:
    """One release. `requests` holds the server's pending requests by site, or None after the last round."""

    def __init__(
        self, site_count=5, colluders=1, dropouts=1, context=b"release", dtype=np.uint64, step_count=2
    ):
        self.roster = build_roster(site_count, colluders, dropouts)
        self.dtype = dtype
        self.context = context
        self.input_calls = {site: [] for site in range(site_count)}
        self.clients = {site: self.create_client(site) for site in range(site_count)}
        self.server = SecAggServer(self.roster, context)
        self.sums = []
        self.round_index = 0
        self._rounds = self._run_release(step_count)
        self.requests = next(self._rounds)

    def create_client(self, site, get_input=None):
        def record_input_call(step, parameters):
            self.input_calls[site].append((step, parameters))
            return get_input_vector(site, step, self.dtype)

        return SecAggClient(
            self.roster, site, get_identity(site), self.context, get_input or record_input_call
        )

    def collect_replies(self, dropped=()):
        return {
            site: self.clients[site].handle_message(request)
            for site, request in self.requests.items()
            if site not in dropped
        }

    def deliver_replies(self, replies):
        self.round_index += 1
        self.requests = None
        with suppress(StopIteration):
            self.requests = self._rounds.send(replies)
        return self

    def run_round(self, dropped=()):
        return self.deliver_replies(self.collect_replies(dropped))

    def run_until(self, round_index):
        while self.requests is not None and self.round_index != round_index:
            self.run_round()
        return self

    def run_to_end(self):
        return self.run_until(None)

    def decode_request(self, site):
        return messages.unpack_message(self.requests[site], REQUEST_TYPES)

    def unseal_reply(self, site, reply, message_type):
        """Decrypt `reply` with the server's channel. The server cannot continue with `site` afterwards."""
        message, _ = self.server._unseal_reply(site, reply, message_type)
        return message

    def assert_rejects(self, site, message, expected_message):
        """Assert that `site` rejects `message`, reads no data, and then rejects the honest request too."""
        previous_calls = list(self.input_calls[site])
        encoded = message if isinstance(message, bytes) else messages.pack_message(message)
        with pytest.raises(ProtocolError, match=expected_message):
            self.clients[site].handle_message(encoded)
        with pytest.raises(ProtocolError, match="earlier error"):
            self.clients[site].handle_message(self.requests[site])
        assert self.input_calls[site] == previous_calls

    def _run_release(self, step_count):
        yield from self.server.open_session()
        for step in range(step_count):
            # Steps 0 and 1 have the same parameters, so that only the step index distinguishes them.
            parameters = b"weights %d" % (step // 2)
            self.sums.append((yield from self.server.sum_step(parameters, VECTOR_SIZE, self.dtype)))
