"""A site refuses each invalid message from a coordinator, or reveals nothing. Each refusal's reason is checked."""

from decimal import Decimal

import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from msgspec.structs import replace

from tests import deployments, studies
from tests.deployments import COUNT_SQL
from tests.protocol.malicious_coordinator import (
    COLLECT,
    CONFIRM,
    EPSILON,
    HELLO,
    INTRODUCE,
    MODEL_RELEASE,
    QUERY_RELEASE,
    UNMASK,
    MaliciousCoordinator,
)
from veilsum import secagg
from veilsum.accounting import PrivacyCost
from veilsum.analyses import registry
from veilsum.config import identity
from veilsum.protocol import authorization, messages
from veilsum.secagg import messages as secagg_messages
from veilsum.transport import credentials


def create_coordinator(directory, dropouts=0, **options):
    path = deployments.write_deployment(directory, sites=4, trust=f"dropouts = {dropouts}", **options)
    return MaliciousCoordinator(path)


def run_signed_release(coordinator, release=QUERY_RELEASE, *, until=None):
    """Sign `release`, and run it honestly up to the round `until`, or to the end."""
    return coordinator.begin_release(coordinator.sign_release(release)).run_until(until)


def assert_release_refused(coordinator, release, reason_pattern):
    coordinator.begin_release(release)
    coordinator.assert_refused(0, coordinator.get_honest_message(0), reason_pattern)


def replace_cost(release, *amounts):
    return replace(release, request=replace(release.request, cost=PrivacyCost(*map(Decimal, amounts))))


@pytest.mark.parametrize("dropouts", [0, 1])
def test_honest_coordinator_receives_every_step(tmp_path, dropouts):
    coordinator = run_signed_release(create_coordinator(tmp_path, dropouts), MODEL_RELEASE)
    assert len(coordinator.totals) == len(coordinator.plan.steps) > 3
    assert all(np.abs(total).max() < 2**32 for total in coordinator.totals)
    assert coordinator.get_spent_epsilons() == [EPSILON] * 4


def test_additional_site_is_refused(tmp_path):
    coordinator = create_coordinator(tmp_path)
    sybil_key = credentials.get_public_key(Ed25519PrivateKey.generate())
    studies.replace_in_file(
        coordinator.path, "[budget]", f'[sites.s9]\nkey = "ed25519:{sybil_key.hex()}"\n[budget]'
    )
    run_signed_release(coordinator, until=HELLO)
    altered_digests = identity.compute_config_digests(registry.load_study_config(coordinator.path))
    proposal = replace(coordinator.build_proposal(coordinator.outgoing[0]), config_digests=altered_digests)
    coordinator.assert_refused(0, proposal, r"differs in \[sites\]")
    message = coordinator.run_until(INTRODUCE).get_honest_message(0)
    coordinator.assert_refused(
        0, replace(message, adverts=message.adverts | {4: message.adverts[1]}), "other sites than"
    )


def test_impersonated_site_is_refused(tmp_path):
    coordinator = run_signed_release(create_coordinator(tmp_path), until=HELLO)
    sybil_key = Ed25519PrivateKey.generate()
    roster = secagg.Roster((*coordinator.roster.identities[:3], credentials.get_public_key(sybil_key)), 1, 0)
    context = messages.compute_context_digest(
        coordinator.config_digests, coordinator.release, coordinator.plan_digest
    )
    context = messages.compute_attempt_context(context, coordinator.build_proposal(b""))
    sybil = secagg.SecAggClient(roster, 3, sybil_key, context, None)
    advert = secagg_messages.unpack_message(
        sybil.handle_message(coordinator.outgoing[3]), secagg_messages.Advert
    )
    message = coordinator.run_until(INTRODUCE).get_honest_message(0)
    forged = replace(
        message, nonces=message.nonces[:-16] + advert.nonce, adverts=message.adverts | {3: advert}
    )
    coordinator.assert_refused(0, forged, "channel key")


@pytest.mark.parametrize(
    ("round_index", "field", "reason"),
    [(INTRODUCE, "adverts", "channel key"), (COLLECT, "offers", "mask key")],
)
def test_swapped_peer_key_is_refused(tmp_path, round_index, field, reason):
    coordinator = run_signed_release(create_coordinator(tmp_path, dropouts=1), until=round_index)
    message = coordinator.get_honest_message(0)
    peers = getattr(message, field)
    swapped_peers = peers | {1: replace(peers[1], key=peers[2].key)}
    coordinator.assert_refused(0, replace(message, **{field: swapped_peers}), reason)


def test_replayed_and_reordered_messages_are_refused(tmp_path):
    coordinator = run_signed_release(create_coordinator(tmp_path, dropouts=1), until=HELLO)
    recorded_messages = []
    while coordinator.outgoing:
        recorded_messages.append(coordinator.get_honest_message(0))
        coordinator.run_round()
    coordinator.assert_refused(0, messages.Close(b"not an answer"), "malformed")
    coordinator.assert_refused(0, recorded_messages[COLLECT], "No release is in progress")
    replay_reasons = {INTRODUCE: "fresh nonce", COLLECT: "mask key", UNMASK: "survivor list"}
    for round_index in range(INTRODUCE, UNMASK + 1):
        for recorded_index in range(UNMASK + 1):
            if recorded_index == round_index == CONFIRM:
                continue  # a survivor list does not identify its attempt, so this equals the honest message
            run_signed_release(coordinator, until=round_index)
            reason = replay_reasons[round_index] if recorded_index == round_index else "out of turn"
            coordinator.assert_refused(0, recorded_messages[recorded_index], reason)


def test_inconsistent_survivor_lists_are_refused(tmp_path):
    coordinator = run_signed_release(create_coordinator(tmp_path, dropouts=1), until=CONFIRM)
    responses = coordinator.run_round(
        lambda site_index, message: secagg_messages.Confirm((3,)) if site_index == 0 else message
    )
    assert all(isinstance(response, messages.Reply) for response in responses.values())
    message = coordinator.get_honest_message(1)
    coordinator.assert_refused(0, replace(message, sealed_shares={}), "survivor list")
    coordinator.assert_refused(
        1, replace(message, signatures={1: message.signatures[1]}), "too few signatures"
    )


def test_too_many_reported_dropouts_are_refused(tmp_path):
    coordinator = run_signed_release(create_coordinator(tmp_path, dropouts=1), until=CONFIRM)
    coordinator.assert_refused(0, secagg_messages.Confirm((2, 3)), "more sites than may drop out")


@pytest.mark.parametrize("dropouts", [0, 1])
def test_inconsistent_parameters_reveal_no_total(tmp_path, dropouts):
    coordinator = run_signed_release(create_coordinator(tmp_path, dropouts), MODEL_RELEASE, until=COLLECT)
    other_parameters = np.zeros(coordinator.plan.steps[0].aggregate.parameter_count).tobytes()
    assert other_parameters
    coordinator.run_round(
        lambda site_index, message: (
            replace(message, parameters=other_parameters) if site_index == 0 else message
        )
    )
    if dropouts:
        coordinator.run_round()
        assert all(isinstance(response, messages.Refusal) for response in coordinator.run_round().values())
        assert coordinator.totals == []
    else:
        assert np.median(np.abs(coordinator.totals[0].astype(float))) > 2**48


def test_site_never_reveals_both_shares_of_one_peer(tmp_path):
    coordinator = run_signed_release(create_coordinator(tmp_path, dropouts=1), until=UNMASK)
    assert isinstance(coordinator.send_message(0, coordinator.get_honest_message(0)), messages.Reply)
    coordinator.assert_refused(0, secagg_messages.Confirm((3,)), "out of turn")
    run_signed_release(coordinator, until=COLLECT).run_round(dropped_sites=[3])
    message = coordinator.run_until(UNMASK).get_honest_message(0)
    sealed_shares = message.sealed_shares | {3: message.sealed_shares[1]}
    coordinator.assert_refused(0, replace(message, sealed_shares=sealed_shares), "other sites than")


def test_repeated_skipped_and_extra_steps_are_refused(tmp_path):
    coordinator = run_signed_release(create_coordinator(tmp_path), MODEL_RELEASE, until=COLLECT)
    first_step = coordinator.get_honest_message(0)
    coordinator.run_round()
    coordinator.assert_refused(0, first_step, "step 0 when step 1 was due")
    coordinator.assert_refused(1, replace(first_step, step=2), "step 2 when step 1 was due")
    only_step = run_signed_release(coordinator, until=COLLECT).get_honest_message(0)
    coordinator.run_until().assert_refused(
        0, replace(only_step, step=1), "step_index=1; expected no more steps"
    )


def test_parameters_of_wrong_length_are_refused(tmp_path):
    coordinator = run_signed_release(create_coordinator(tmp_path), MODEL_RELEASE, until=COLLECT)
    message = coordinator.get_honest_message(0)
    coordinator.assert_refused(
        0, replace(message, parameters=message.parameters + bytes(8)), r"takes \d+ parameters"
    )
    coordinator.assert_refused(1, replace(message, parameters=message.parameters[:-1]), "64-bit floats")
    assert coordinator.get_spent_epsilons() == [0] * 4


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e308, -1e-320])
def test_extreme_parameters_neither_fail_nor_exceed_sensitivity(tmp_path, value):
    coordinator = create_coordinator(tmp_path)
    release = coordinator.sign_release(replace_cost(MODEL_RELEASE, "1e11"))
    coordinator.begin_release(release, lambda aggregate: np.full(aggregate.parameter_count, value).tobytes())
    coordinator.run_until()
    assert len(coordinator.totals) == len(coordinator.plan.steps)
    for total, step in zip(coordinator.totals, coordinator.plan.steps, strict=True):
        assert np.abs(total.astype(float)).sum() <= 6.01 * step.aggregate.l1_sensitivity


@pytest.mark.parametrize("restart", [False, True])
def test_falsely_reported_failure_yields_no_new_total(tmp_path, restart):
    coordinator = run_signed_release(create_coordinator(tmp_path))
    coordinator.send_message(0, messages.Close(None))
    if restart:
        coordinator.restart_sites()
    first_totals = coordinator.totals
    np.testing.assert_array_equal(
        coordinator.begin_release(coordinator.release).run_until().totals, first_totals
    )
    coordinator.begin_release(coordinator.release, release_id="1" * 32)
    coordinator.assert_refused(0, coordinator.get_honest_message(0), "authorization was already charged")
    run_signed_release(coordinator)
    assert coordinator.get_spent_epsilons() == [2 * EPSILON] * 4


@pytest.mark.parametrize(
    ("same_authorization", "reason"), [(True, "valid for one release"), (False, "is left")]
)
def test_two_processes_of_one_site_cannot_double_spend(tmp_path, same_authorization, reason):
    first = create_coordinator(tmp_path, budget=f"epsilon = {EPSILON * (3 if same_authorization else 1.5)}")
    second = MaliciousCoordinator(first.path)
    release = first.sign_release()
    second_release = release if same_authorization else first.sign_release()
    second.begin_release(second_release, release_id="1" * 32).run_until(COLLECT)
    first.begin_release(release).run_until()
    second.assert_refused(0, second.get_honest_message(0), reason)


def test_forged_and_altered_authorizations_are_refused(tmp_path):
    coordinator = create_coordinator(tmp_path)
    digests = coordinator.config_digests
    site_key = coordinator.load_key("s1")
    analyst_key = coordinator.load_key("analyst")
    assert_release_refused(coordinator, QUERY_RELEASE, "not signed")
    assert_release_refused(
        coordinator, authorization.sign_release(QUERY_RELEASE, digests, "s1", site_key), "not signed"
    )
    valid = coordinator.sign_release()
    for invalid in (
        authorization.sign_release(QUERY_RELEASE, digests, "ana", site_key),
        authorization.sign_release(QUERY_RELEASE, digests | {"name": b"another study"}, "ana", analyst_key),
        replace(valid, request=replace(valid.request, sql=f"{COUNT_SQL} WHERE age = 30")),
        replace_cost(valid, 2 * EPSILON),
        replace(valid, name="other"),
        replace(valid, why="other"),
        replace(valid, authorization=replace(valid.authorization, id="0" * 32)),
        replace(valid, authorization=replace(valid.authorization, signature=b"")),
    ):
        assert_release_refused(coordinator, invalid, "signature does not match")


def test_signed_undeclared_release_is_refused(tmp_path):
    declaration = f'[releases.n]\nsql = "{COUNT_SQL}"\nepsilon = {EPSILON}'
    coordinator = create_coordinator(tmp_path, interactive=False, extra=declaration)
    declared = replace(QUERY_RELEASE, name="n")
    filtered = registry.build_release("n", {"sql": f"{COUNT_SQL} WHERE age = 30", "epsilon": EPSILON})
    for release in (
        QUERY_RELEASE,
        replace(QUERY_RELEASE, name="m"),
        filtered,
        replace_cost(declared, 2 * EPSILON),
    ):
        assert_release_refused(coordinator, coordinator.sign_release(release), "does not declare")
    assert len(run_signed_release(coordinator, declared).totals) == 1


@pytest.mark.parametrize("cost", ["-1", "0", "NaN", "sNaN", "Inf", "1e-999999999", "1 -1e-9", "1 NaN", "1 1"])
def test_signed_invalid_cost_is_refused(tmp_path, cost):
    coordinator = create_coordinator(tmp_path)
    release = coordinator.sign_release(replace_cost(QUERY_RELEASE, *cost.split()))
    assert_release_refused(coordinator, release, "^(epsilon|delta) .*must|^State epsilon|states no cost")


def test_zero_cost_with_extreme_exponent_is_refused(tmp_path):
    coordinator = create_coordinator(tmp_path)
    release = coordinator.sign_release(replace_cost(QUERY_RELEASE, 1, 0, "0E-500"))
    assert_release_refused(coordinator, release, "written as 0")


def test_release_beyond_budget_is_refused(tmp_path):
    coordinator = create_coordinator(tmp_path, budget=f"epsilon = {2.5 * EPSILON}")
    for _ in range(2):
        run_signed_release(coordinator).restart_sites()
    assert_release_refused(coordinator, coordinator.sign_release(), "is left")
    assert_release_refused(
        coordinator, coordinator.sign_release(replace_cost(QUERY_RELEASE, 3 * EPSILON)), "is left"
    )
    assert coordinator.get_spent_epsilons() == [2 * EPSILON] * 4


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"version": 2}, "version 3, but the coordinator uses version 2"),
        ({"plan_digest": bytes(32)}, "different plan"),
    ],
)
def test_proposal_with_other_version_or_plan_is_refused(tmp_path, changes, reason):
    coordinator = run_signed_release(create_coordinator(tmp_path), until=HELLO)
    assert coordinator.round_index == HELLO
    coordinator.assert_refused(
        0, replace(coordinator.build_proposal(coordinator.outgoing[0]), **changes), reason
    )


def test_oversized_answer_is_refused(tmp_path):
    coordinator = run_signed_release(create_coordinator(tmp_path))
    answer = b'{"analysis": "found", "notes": ["' + b"x" * 2**21 + b'"]}'
    coordinator.assert_refused(0, messages.Close(answer), "too long")
