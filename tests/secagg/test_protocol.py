"""Honest parties, some of which drop out."""

import math
import pickle

import numpy as np
import pytest

from tests.secagg.harness import (
    COLLECT,
    COLLECT_2,
    ROUNDS,
    VECTOR_SIZE,
    ProtocolHarness,
    compute_expected_sum,
    get_identity,
    get_input_vector,
)
from veilsum.errors import BudgetExceeded, InputError, ProtocolError
from veilsum.secagg import AggregationAbortedError, SecAggClient, SecAggServer, extract_masked_vector


def assert_sums_match(harness, dropout_rounds):
    """Assert that each step's sum includes exactly the sites that replied to its Collect."""
    for step, collect_round in enumerate([COLLECT, COLLECT_2]):
        sites = tuple(site for site in harness.clients if dropout_rounds.get(site, math.inf) > collect_round)
        assert harness.sums[step].vector.tolist() == compute_expected_sum(sites, step)
        assert harness.sums[step].sites == sites


@pytest.mark.parametrize("dtype", [np.uint32, np.uint64])
@pytest.mark.parametrize(
    ("site_count", "colluders", "dropouts"),
    [(1, 0, 0), (2, 1, 0), (3, 0, 1), (5, 1, 1), (24, 1, 0), (24, 2, 2)],
)
def test_every_step_returns_exact_sum(site_count, colluders, dropouts, dtype):
    harness = ProtocolHarness(site_count, colluders, dropouts, dtype=dtype).run_to_end()
    sites = tuple(range(site_count))
    assert len(harness.sums) == 2
    for step, secure_sum in enumerate(harness.sums):
        assert secure_sum.vector.tolist() == compute_expected_sum(sites, step, dtype)
        assert secure_sum.vector.dtype == dtype
        assert secure_sum.sites == sites
    assert all(calls == [(0, b"weights 0"), (1, b"weights 0")] for calls in harness.input_calls.values())


@pytest.mark.parametrize("dropouts", [0, 1])
def test_each_step_receives_its_own_parameters(dropouts):
    harness = ProtocolHarness(dropouts=dropouts, step_count=3).run_to_end()
    assert harness.input_calls[0][1:] == [(1, b"weights 0"), (2, b"weights 1")]


def test_step_takes_one_round_without_dropouts():
    assert ProtocolHarness(dropouts=0, step_count=100).run_to_end().round_index == 2 + 100


@pytest.mark.parametrize("dropouts", [0, 1])
def test_opening_session_reads_no_data(dropouts):
    assert not any(ProtocolHarness(dropouts=dropouts).run_until(COLLECT).input_calls.values())


@pytest.mark.parametrize("second_round", ROUNDS)
@pytest.mark.parametrize("first_round", ROUNDS)
def test_two_sites_may_drop_out_at_any_rounds(first_round, second_round):
    harness = ProtocolHarness(6, 1, 2)
    dropout_rounds = {0: first_round, 3: second_round}
    for round_index in ROUNDS:
        assert all(dropout_rounds.get(site, math.inf) >= round_index for site in harness.requests)
        harness.run_round(dropped=[site for site in dropout_rounds if dropout_rounds[site] == round_index])
    assert_sums_match(harness, dropout_rounds)


@pytest.mark.parametrize("round_index", ROUNDS)
def test_sparse_graph_tolerates_dropout_of_adjacent_witnesses(round_index):
    harness = ProtocolHarness(24, 1, 3)
    assert not harness.roster.is_complete
    harness.run_until(round_index).run_round(dropped=[0, 1, 2]).run_to_end()
    assert_sums_match(harness, dict.fromkeys([0, 1, 2], round_index))


@pytest.mark.parametrize(
    ("dropouts", "round_index"), [*((1, index) for index in ROUNDS), *((0, index) for index in range(4))]
)
def test_excess_dropout_aborts_permanently(dropouts, round_index):
    harness = ProtocolHarness(dropouts=dropouts).run_until(round_index)
    dropped = (1, 4)[: dropouts + 1]
    with pytest.raises(AggregationAbortedError, match=f"{len(dropped)} of 5 sites") as error_info:
        harness.run_round(dropped)
    assert error_info.value.missing == pickle.loads(pickle.dumps(error_info.value)).missing == dropped
    with pytest.raises(InputError, match="new release"):
        next(harness.server.sum_step(b"", VECTOR_SIZE, np.uint64))


def test_dropouts_accumulate_over_release():
    harness = ProtocolHarness().run_round(dropped=[2]).run_until(COLLECT_2)
    with pytest.raises(AggregationAbortedError) as error_info:
        harness.run_round(dropped=[0])
    assert error_info.value.missing == (0, 2)


@pytest.mark.parametrize("dropouts", [0, 1])
def test_no_mask_element_is_reused(dropouts):
    mask_elements = []
    for _release in range(2):
        harness = ProtocolHarness(dropouts=dropouts)
        while harness.requests:
            replies = harness.collect_replies()
            for site, reply in replies.items():
                masked_vector = extract_masked_vector(reply, np.uint64)
                if masked_vector is not None:
                    mask_elements += (masked_vector - get_input_vector(site, len(harness.sums))).tolist()
            harness.deliver_replies(replies)
    assert len({0, *mask_elements}) == 1 + 2 * 2 * 5 * VECTOR_SIZE


def test_late_site_stays_masked_when_its_key_is_reconstructed():
    """The server has the late vector and removes every pairwise mask, but the self mask remains."""
    harness = ProtocolHarness().run_until(COLLECT)
    replies = harness.collect_replies()
    late_vector = extract_masked_vector(replies.pop(4), np.uint64)
    masked_sum = sum(extract_masked_vector(reply, np.uint64) for reply in replies.values()) + late_vector
    assert not (masked_sum == np.array(compute_expected_sum(range(5), 0), np.uint64)).any()
    harness.deliver_replies(replies).run_to_end()
    assert harness.sums[0].vector.tolist() == compute_expected_sum(range(4), 0)


def test_mask_keys_are_fresh_at_each_step():
    harness = ProtocolHarness()
    first_key = harness.run_until(COLLECT).decode_request(0).offers[1].key
    assert harness.run_until(COLLECT_2).decode_request(0).offers[1].key != first_key


@pytest.mark.parametrize("dropouts", [0, 1])
def test_input_provider_error_terminates_client(dropouts):
    def raise_budget_error(step, parameters):
        raise BudgetExceeded("spent")

    harness = ProtocolHarness(dropouts=dropouts)
    harness.clients[0] = harness.create_client(0, raise_budget_error)
    harness.run_until(COLLECT)
    with pytest.raises(BudgetExceeded):
        harness.clients[0].handle_message(harness.requests[0])
    with pytest.raises(ProtocolError, match="earlier error"):
        harness.clients[0].handle_message(harness.requests[0])


def test_strided_big_endian_input_is_summed_and_not_modified():
    harness = ProtocolHarness(step_count=1)
    vector = np.repeat(get_input_vector(0, 0), 2).astype(">u8")[::2]
    harness.clients[0] = harness.create_client(0, lambda step, parameters: vector)
    assert harness.run_to_end().sums[0].vector.tolist() == compute_expected_sum(range(5), 0)
    assert (vector == get_input_vector(0, 0)).all()


def test_api_misuse_raises_input_error():
    harness = ProtocolHarness()
    with pytest.raises(InputError, match="not the key of site 1"):
        SecAggClient(harness.roster, 1, get_identity(0), b"", get_input_vector)
    with pytest.raises(InputError, match="not open"):
        next(SecAggServer(harness.roster, b"").sum_step(b"", 1, np.uint64))
    with pytest.raises(InputError, match="already open"):
        next(harness.run_to_end().server.open_session())
    with pytest.raises(InputError, match="uint32 or uint64"):
        next(harness.server.sum_step(b"", 1, np.float64))
