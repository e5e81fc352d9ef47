"""A site's message handler. It trusts nothing from the coordinator, and derives each plan from its own study file."""

import logging
from collections.abc import Callable

import numpy as np
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from veilsum import secagg, trust
from veilsum.aggregates.neural.updates import get_wire_types
from veilsum.analyses import joint, registry
from veilsum.config import identity, overrides
from veilsum.config.overrides import SiteGroup
from veilsum.config.requests import Release
from veilsum.config.schema import StudyConfig
from veilsum.errors import DataError, Error, ProtocolError
from veilsum.ledger import Ledger, storage
from veilsum.ledger.journal import Journal
from veilsum.plan import Float64Array, Plan
from veilsum.protocol import authorization, dependencies, messages, recovery
from veilsum.protocol.aggregation import select_group_roster
from veilsum.protocol.executor import DatasetLoader, PlanExecution, build_charge
from veilsum.protocol.resumption import ReleaseClaim, ShareJournal, compute_fingerprint
from veilsum.protocol.sealing import EnclaveChannel

log = logging.getLogger("veilsum")

# These limit the size of the answer that a coordinator can make a site store.
_ANSWER_OVERHEAD_BYTES = 2**20
_ANSWER_BYTES_PER_ELEMENT = 2**10
_MAX_ANSWER_KEY = "max answer bytes"

# Called with a valid release, its plan, and whether this site has already paid for it. It raises to refuse.
type ReleaseReview = Callable[[Release, Plan, bool], None]


class _Contributor:
    """Provides a site's input to each step of one attempt, through its journal."""

    def __init__(
        self,
        execution: PlanExecution,
        plan: Plan,
        shares: ShareJournal,
        first_step: int,
        group: SiteGroup,
        model_parameters: Float64Array,
        channel: EnclaveChannel | None,
    ) -> None:
        self._execution = execution
        self._plan = plan
        self._shares = shares
        self._first_step = first_step
        self._group = group
        self._model_parameters = model_parameters
        self._channel = channel

    def get_share(self, step_offset: int, encoded_parameters: bytes) -> trust.RingArray:
        """Return the site's noisy share for a step, whose parameters must begin with those of the release's model."""
        step_index = self._first_step + step_offset
        self._execution.skip_to_step(step_index)
        parameter_dtype, ring_dtype = get_wire_types(self._plan.steps[step_index].aggregate)
        if len(encoded_parameters) % parameter_dtype.itemsize:
            raise ProtocolError(f"A step's parameters must be {8 * parameter_dtype.itemsize}-bit floats.")
        parameters = np.frombuffer(encoded_parameters, parameter_dtype)
        if not np.array_equal(parameters[: len(self._model_parameters)], self._model_parameters):
            raise ProtocolError(f"The parameters of step {step_index} differ from the model in the release.")
        return self._shares.get_share(
            step_index,
            (encoded_parameters, self._channel.noise_digest if self._channel else b""),
            lambda: self._execution.compute_noisy_share(step_index, parameters).astype(
                ring_dtype, copy=False
            ),
        )

    def record_survivors(self, absent_members: tuple[int, ...]) -> None:
        self._shares.record_survivors(tuple(self._group[member] for member in absent_members))


class Site:
    """Takes part in one release at a time.

    Args:
        config: The site's own study.
        roster: The pinned sites.
        private_key: The site's key.
        load_dataset: Returns its data.
        ledger: Its ledger.
        review: Called before the site loads data or writes anything for a proposal.
        allow_undeclared: Whether to accept releases that the study does not declare, as for `check_authorization`.
    """

    def __init__(
        self,
        config: StudyConfig,
        roster: secagg.Roster,
        private_key: Ed25519PrivateKey,
        load_dataset: DatasetLoader,
        ledger: Ledger,
        review: ReleaseReview | None = None,
        allow_undeclared: bool = False,
    ) -> None:
        self._config = config
        self._roster = roster
        self._private_key = private_key
        self._load_dataset = load_dataset
        self._ledger = ledger
        self._review = review
        self._allow_undeclared = allow_undeclared
        self._index = roster.identities.index(private_key.public_key().public_bytes_raw())
        self._config_digests = identity.compute_config_digests(config)
        self._verifier = dependencies.DependencyVerifier(config, roster, private_key, ledger)
        # These two are set between an accepted proposal and the end of its attempt.
        self._claim: ReleaseClaim | None = None
        self._continue_attempt: Callable[[bytes], bytes] | None = None

    @property
    def is_busy(self) -> bool:
        """Whether stopping now would interrupt a release."""
        return self._claim is not None

    def close(self) -> None:
        """End the current attempt, if there is one. Its journal stays, so that the release can be resumed."""
        claim = self._claim
        self._claim = None
        self._continue_attempt = None
        if claim is not None:
            claim.journal.close()

    def handle_message(self, message: bytes) -> bytes:
        """Return the encoded response to `message`. A refusal ends the current attempt."""
        try:
            with storage.reuse_connections():
                return messages.encode_message(self._handle_request(messages.decode_request(message)))
        except Error as error:
            self.close()
            log.warning(
                "Refused: %a", error.redacted_message if isinstance(error, DataError) else f"{error!s:.900}"
            )
            return messages.encode_message(messages.build_refusal(error))
        except BaseException:
            self.close()
            raise

    def _handle_request(self, request: messages.SiteRequest) -> messages.Reply:
        match request:
            case messages.GetReceipts():
                receipts = [self._verifier.sign_receipt(name) for name in request.names]
                return messages.Reply(messages.encode_message(receipts))
            case messages.GetEntries():
                return messages.Reply(
                    messages.encode_message(recovery.read_entries_page(self._ledger, request.after))
                )
            case messages.GetState():
                self.close()
                return messages.Reply(messages.encode_message(self._read_state(request)))
            case messages.Close():
                self._close_release(request)
                return messages.Reply()
            case messages.Propose():
                self.close()
                self._begin_attempt(request)
        if self._claim is None or self._continue_attempt is None:
            raise messages.NoAttemptError("No release is in progress. The site may have been restarted.")
        was_charged = self._claim.entry is not None
        body = self._continue_attempt(request.body)
        if was_charged or self._claim.entry is None:
            return messages.Reply(body)
        return messages.Reply(body, recovery.sign_spending(self._config, self._ledger, self._private_key))

    def _read_state(self, request: messages.GetState) -> messages.SiteState:
        ledger = self._ledger
        statement = recovery.check_statement(self._config, ledger, self._private_key, request.statement)
        ledger.delete_stale_journals(request.unanswered_ids)
        open_ids = [entry.release_id for entry in ledger.list_unfinished_entries() if entry.release_id]
        last_step = None
        if request.release_id is not None and request.release_id in open_ids:
            with ledger.open_journal(request.release_id) as journal:
                last_step = ShareJournal(journal).last_step
        return messages.SiteState(
            step_index=last_step.index if last_step else None,
            absent=last_step.absent if last_step else None,
            open_ids=open_ids[-messages.MAX_LISTED_RELEASES :],
            answered_ids=ledger.select_answered_ids(request.unanswered_ids),
            last_release_id=ledger.get_last_shared_id(),
            statement=statement,
            history=ledger.read_history(),
        )

    def _begin_attempt(self, proposal: messages.Propose) -> None:
        config, plan, context = authorization.accept_proposal(
            self._config, self._config_digests, proposal, allow_undeclared=self._allow_undeclared
        )
        context = messages.compute_attempt_context(context, proposal)
        release = proposal.release
        if release.allocation or release.request.is_joint:
            joint.check_allocation(self._config, release, self._ledger.list_allocations())
        group = next(
            group for group in overrides.get_site_groups(config, release.request) if self._index in group
        )
        group_config = overrides.restrict_to_group(config, group)
        self._verifier.check_release(release, proposal.receipts)
        claim = self._claim_release(proposal, config, group_config, plan)
        shares = ShareJournal(claim.journal)
        shares.check_step_index(proposal.first_step)

        execution = PlanExecution(
            group_config, release, plan, self._load_dataset(), self._ledger, claim.ensure_charged
        )
        if not claim.is_resumed:
            max_output_size = max(step.aggregate.output_size for step in plan.steps)
            max_answer_bytes = _ANSWER_OVERHEAD_BYTES + _ANSWER_BYTES_PER_ELEMENT * max_output_size
            claim.journal.check_space(8 * max_output_size)
            claim.journal.write_values({_MAX_ANSWER_KEY: max_answer_bytes.to_bytes(8)})
        action = "Resuming" if claim.is_resumed else "Taking part in"
        log.info("%s %a, at a cost of %s.", action, release.name or "a query", plan.cost)

        channel = None
        if config.trust.uses_enclave:
            assert config.enclave is not None
            channel = EnclaveChannel(config.enclave.policy, self._index, context, shares.get_enclave_seed())
        model_parameters = dependencies.get_model_parameters(release)
        contributor = _Contributor(
            execution, plan, shares, proposal.first_step, group, model_parameters, channel
        )
        client = secagg.SecAggClient(
            select_group_roster(self._roster, group),
            group.index(self._index),
            self._private_key,
            context,
            contributor.get_share,
            contributor.record_survivors,
        )
        self._continue_attempt = (
            channel.wrap_handler(client.handle_message) if channel else client.handle_message
        )

    def _claim_release(
        self, proposal: messages.Propose, config: StudyConfig, group_config: StudyConfig, plan: Plan
    ) -> ReleaseClaim:
        """Claim the proposed release. Raise unless it was charged before, or a charge could be recorded now."""
        ledger = self._ledger
        release = proposal.release
        release_id = messages.get_release_id(proposal)
        if release.name is not None and ledger.get_answered_entry(release.name):
            raise ProtocolError(f"Its ledger shows that {release.name!r} was already made. Use a new name.")
        authorized_entry = release.authorization and ledger.get_authorized_entry(release.authorization.id)
        if authorized_entry and not (
            authorized_entry.release_id == release_id and authorized_entry.is_resumable
        ):
            raise ProtocolError(
                "Its ledger shows that this authorization was already charged. Submit the request again."
            )
        charge = build_charge(group_config, release, plan)
        is_charged = ledger.get_entry_by_release_id(release_id) is not None
        if not is_charged:
            ledger.check_charges([charge])
        if self._review and not is_charged:
            self._review(release, plan, False)
        ledger.check_writable()
        claim = ReleaseClaim(ledger, release_id, charge, compute_fingerprint(config, release, plan))
        self._claim = claim
        if claim.is_resumed:
            claim.resume(holds_data=True)
            if self._review:
                self._review(release, plan, True)
        return claim

    def _close_release(self, request: messages.Close) -> None:
        """End the attempt. Record the answer that the coordinator reports for a charged release, or its abandonment."""
        claim = self._claim
        release_id = request.release_id or (claim.release_id if claim else None)
        if claim is None or claim.release_id != release_id:
            self.close()
            claim = None
        if release_id is None:
            return
        entry = self._ledger.get_entry_by_release_id(release_id)
        if entry is None:
            is_over = request.is_uncharged or bool(request.answer)
            is_over = is_over and (claim is not None or self._ledger.has_journal(release_id))
        else:
            is_over = entry.is_resumable and bool(request.answer or request.is_abandoned)
        if is_over:
            with claim.journal if claim else self._ledger.open_journal(release_id) as journal:
                if entry and request.answer:
                    _check_answer(request.answer, journal)
                    self._ledger.record_answer(entry, request.answer)
                elif entry:
                    self._ledger.abandon_entry(entry)
                journal.delete()
        self.close()


def _check_answer(answer: bytes, journal: Journal) -> None:
    max_answer_bytes = int.from_bytes(journal.read_value(_MAX_ANSWER_KEY) or b"") or _ANSWER_OVERHEAD_BYTES
    if len(answer) > max_answer_bytes:
        raise ProtocolError(
            f"The reported answer is too long to store: {len(answer):,} bytes, with a limit of {max_answer_bytes:,}."
        )
    try:
        registry.decode_answer(answer)
    except ValueError, RecursionError:
        raise ProtocolError("The reported answer is malformed.") from None
