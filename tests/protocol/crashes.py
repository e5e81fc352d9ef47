"""A deployment in one process, whose parties lose their memory at chosen messages and keep only their files."""

import functools

from tests import deployments, studies
from tests.protocol.malicious_coordinator import MaliciousCoordinator
from veilsum import attestation
from veilsum.ledger import Ledger
from veilsum.protocol import messages
from veilsum.protocol.coordinator import Coordinator
from veilsum.protocol.enclave import Enclave
from veilsum.protocol.session import MultiSiteSession
from veilsum.protocol.site import Site

# The arguments of `write_deployment` that select each trust model.
DEPLOYMENTS = {
    "local": {"trust": 'model = "local"'},
    "distributed": {},
    "distributed with dropouts": {"sites": 4, "trust": "dropouts = 1"},
    "enclave": {"trust": 'model = "enclave"', "enclave": studies.SIMULATED},
    "layered with dropouts": {
        "sites": 4,
        "trust": 'model = "layered"\nfallback_epsilon = 400\ndropouts = 1',
        "enclave": studies.SIMULATED,
    },
}


class Killed(BaseException):
    """Ends the coordinator's process."""


class CrashingDeployment(MaliciousCoordinator):
    """Runs the real coordinator. `deliver(party_index, message)` can be replaced, to lose or alter messages."""

    def __init__(self, directory, budget="epsilon = 100", **options):
        super().__init__(deployments.write_deployment(directory, budget=budget, **options))
        self.enclave_index = len(self.sites)
        self.is_coordinator_alive = True
        if self.config.enclave:
            self.restart_party(self.enclave_index)

    def restart_party(self, party_index):
        if party_index == self.enclave_index:
            self.enclave = Enclave(self.config, self.roster, attestation.Attester(self.config.enclave.policy))
            return
        self.sites[party_index].close()  # as the operating system would
        key = self.load_key(f"s{party_index}")
        self.sites[party_index] = Site(
            self.config, self.roster, key, self._loaders[party_index], self.ledgers[party_index]
        )

    def handle_message(self, party_index, message):
        party = self.enclave if party_index == self.enclave_index else self.sites[party_index]
        return party.handle_message(message)

    deliver = handle_message

    def transport(self, outgoing, stage, max_reply_bytes):
        if not self.is_coordinator_alive:
            return {}
        replies = {index: self.deliver(index, message) for index, message in outgoing.items()}
        return {index: reply for index, reply in replies.items() if reply is not None}

    def kill_coordinator(self):
        self.is_coordinator_alive = False
        raise Killed

    def make_release(self, release, progress=None):
        """Start a new coordinator, and ask it for `release`, under a new authorization unless it has one."""
        self.is_coordinator_alive = True
        coordinator = Coordinator(
            self.config, functools.partial(MultiSiteSession, self.transport, self.roster)
        )
        return coordinator.make_release(
            release if release.authorization else self.sign_release(release), progress
        )

    def list_all_entries(self):
        """Return the entries of the coordinator's ledger, followed by those of each site's."""
        return [ledger.list_entries() for ledger in (Ledger.from_config(self.config), *self.ledgers)]

    def is_request(self, party_index, message, request_type):
        return party_index != self.enclave_index and isinstance(
            messages.decode_request(message), request_type
        )
