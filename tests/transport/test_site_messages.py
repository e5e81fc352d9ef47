"""Fuzz the messages between the coordinator and a site, in memory."""

from hypothesis import given, settings
from hypothesis import strategies as st

from tests import deployments
from tests.protocol.malicious_coordinator import (
    COLLECT,
    CONFIRM,
    HELLO,
    INTRODUCE,
    MODEL_RELEASE,
    UNMASK,
    MaliciousCoordinator,
)
from tests.transport.fuzzing import mutate_messages
from veilsum.protocol import messages

FRAME_HEADER_BYTES = 8


def test_site_answers_fuzzed_messages_and_charges_only_in_collect_round(tmp_path):
    coordinator = MaliciousCoordinator(deployments.write_deployment(tmp_path, sites=4, trust="dropouts = 1"))

    @settings(max_examples=100)
    @given(st.data())
    def check_message(data):
        round_index = data.draw(st.sampled_from([HELLO, HELLO, HELLO, INTRODUCE, COLLECT, CONFIRM, UNMASK]))
        coordinator.begin_release(coordinator.sign_release(MODEL_RELEASE)).run_until(round_index)
        honest_body = coordinator.outgoing[0]
        if round_index == HELLO:
            message = data.draw(
                mutate_messages(coordinator.build_proposal(honest_body), messages.Close(b"{}"))
            )
        else:
            payload = data.draw(mutate_messages(coordinator.get_honest_message(0)))
            message = messages.encode_message(messages.Continue(honest_body[:FRAME_HEADER_BYTES] + payload))
        spent_before = coordinator.get_spent_epsilons()
        response = messages.decode_response(coordinator.sites[0].handle_message(message))
        assert isinstance(response, messages.SiteResponse)
        assert round_index == COLLECT or coordinator.get_spent_epsilons() == spent_before

    check_message()


@given(mutate_messages(messages.Reply(b"body"), messages.Refusal("budget", "why")))
def test_fuzzed_site_replies_decode_to_response_or_none(message):
    assert isinstance(messages.decode_response(message), messages.SiteResponse | None)
