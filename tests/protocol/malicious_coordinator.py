"""A mock coordinator that can stop at any round and send any message to a deployment's sites, in memory."""

import contextlib
import re

import numpy as np
from msgspec.structs import replace

from tests.deployments import COUNT_SQL
from veilsum import Error, secagg
from veilsum.analyses import registry
from veilsum.config import identity, requests
from veilsum.ledger import Ledger
from veilsum.protocol import authorization, executor, messages
from veilsum.protocol.session import build_roster
from veilsum.protocol.site import Site
from veilsum.secagg import messages as secagg_messages
from veilsum.transport import credentials

HELLO, INTRODUCE, COLLECT, CONFIRM, UNMASK = range(5)  # the rounds of a release with one step
EPSILON = 10**6
QUERY_RELEASE = registry.build_release(None, {"sql": COUNT_SQL, "epsilon": EPSILON})
MODEL_RELEASE = registry.build_release(
    None, {"model": "logistic", "target": "kind", "features": ["age"], "epsilon": EPSILON}
)

ServerMessage = (
    secagg_messages.Hello
    | secagg_messages.Introduce
    | secagg_messages.Collect
    | secagg_messages.Confirm
    | secagg_messages.Unmask
)


def encode_default_parameters(aggregate):
    return np.ones(aggregate.parameter_count).tobytes()


class MaliciousCoordinator:
    """`outgoing` holds the bytes that an honest coordinator would send in the current round, by site index."""

    def __init__(self, path):
        self.path = path
        self.config = registry.load_study_config(path)
        self.config_digests = identity.compute_config_digests(self.config)
        self.roster = build_roster(self.config)
        self.ledgers = [Ledger.from_config(self.config, site.name) for site in self.config.sites]
        self._loaders = [
            executor.create_dataset_loader(
                replace(site.source, path=path.with_name(f"{site.name}.csv")), None
            )
            for site in self.config.sites
        ]
        self.sites = []
        self.restart_sites()

    def load_key(self, party_name):
        return credentials.load_identity_key(self.path.with_name(f"{party_name}.key"))

    def restart_sites(self):
        for site in self.sites:
            site.close()
        self.sites = [
            Site(self.config, self.roster, self.load_key(site.name), loader, ledger)
            for site, loader, ledger in zip(self.config.sites, self._loaders, self.ledgers, strict=True)
        ]

    def sign_release(self, release=QUERY_RELEASE):
        """Return `release` with the authorization of an honest analyst."""
        return authorization.sign_release(release, self.config_digests, "ana", self.load_key("analyst"))

    def begin_release(
        self,
        release,
        encode_parameters=encode_default_parameters,
        receipts=None,
        release_id=None,
        first_step=0,
    ):
        """Prepare to run `release`. `encode_parameters` maps each step's aggregate to its parameter bytes."""
        self.release = release
        self.receipts = receipts or {}
        self.release_id = release_id or (release.authorization.id if release.authorization else "0" * 32)
        self.first_step = first_step
        self.round_index = HELLO
        self.totals = []
        self.plan_digest = b""
        with contextlib.suppress(Error):
            requests.validate_release(release)
            self.plan_digest = messages.compute_plan_digest(self._build_plan())
        context = messages.compute_context_digest(self.config_digests, release, self.plan_digest)
        context = messages.compute_attempt_context(context, self.build_proposal(b""))
        self.server = secagg.SecAggServer(self.roster, context)
        self._rounds = self._generate_rounds(encode_parameters)
        self.outgoing = next(self._rounds)
        return self

    def build_proposal(self, body):
        """Return the honest proposal for the current release."""
        return messages.Propose(
            messages.VERSION,
            self.config_digests,
            self.release,
            self.plan_digest,
            body,
            self.receipts,
            self.release_id,
            self.first_step,
        )

    def get_honest_message(self, site_index):
        """Return the decoded secure aggregation message of the current round."""
        return secagg_messages.unpack_message(self.outgoing[site_index], ServerMessage)

    def send_message(self, site_index, message):
        """Send a protocol or secure aggregation message, and return the site's response."""
        if isinstance(message, secagg_messages.SecAggMessage):
            body = secagg_messages.pack_message(message)
            message = self.build_proposal(body) if self.round_index == HELLO else messages.Continue(body)
        return messages.decode_response(
            self.sites[site_index].handle_message(messages.encode_message(message))
        )

    def run_round(self, tamper=lambda site_index, message: message, dropped_sites=()):
        """Run one round with the messages that `tamper` returns, and return the responses by site index."""
        responses = {
            site_index: self.send_message(site_index, tamper(site_index, self.get_honest_message(site_index)))
            for site_index in self.outgoing
            if site_index not in dropped_sites
        }
        bodies = {
            site_index: response.body
            for site_index, response in responses.items()
            if isinstance(response, messages.Reply)
        }
        self.round_index += 1
        self.outgoing = {}
        with contextlib.suppress(StopIteration, secagg.AggregationAbortedError):
            self.outgoing = self._rounds.send(bodies)
        return responses

    def run_until(self, round_index=None):
        """Run honestly until `round_index` is the next round, or to the end."""
        while self.outgoing and self.round_index != round_index:
            assert all(isinstance(response, messages.Reply) for response in self.run_round().values())
        return self

    def get_spent_epsilons(self):
        return [ledger.get_spent().epsilon for ledger in self.ledgers]

    def assert_refused(self, site_index, message, reason_pattern):
        """Assert that the site refuses `message`, charges nothing for it, and ends its attempt."""
        spent_before = self.get_spent_epsilons()
        response = self.send_message(site_index, message)
        assert isinstance(response, messages.Refusal), response
        assert re.search(reason_pattern, response.reason), response.reason
        assert not self.sites[site_index].is_busy
        assert self.get_spent_epsilons() == spent_before

    def _build_plan(self):
        return registry.plan_release(self.config, self.release.request, self.release.found_bounds)[0]

    def _generate_rounds(self, encode_parameters):
        yield from self.server.open_session()
        self.plan = self._build_plan()
        for step in self.plan.steps[self.first_step :]:
            aggregate = step.aggregate
            secure_sum = yield from self.server.sum_step(
                encode_parameters(aggregate), aggregate.output_size, np.uint64
            )
            self.totals.append(secure_sum.vector.view(np.int64))
