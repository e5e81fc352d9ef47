"""The roster's thresholds and masking graph, and the wire format."""

from itertools import combinations, product

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse import csr_array
from scipy.sparse.csgraph import maximum_flow

from veilsum.errors import InputError, ProtocolError
from veilsum.secagg import Roster, check_thresholds, crypto, extract_masked_vector, messages

MESSAGE_TYPES = messages.SecAggMessage.__subclasses__()
SCALARS = (
    st.none()
    | st.integers(-1, 2**64 - 1)
    | st.text(max_size=3)
    | st.sampled_from([0, 16, 32, 52, 64]).map(bytes)
)
VALUES = st.recursive(SCALARS, lambda items: st.lists(items) | st.dictionaries(SCALARS, items), max_leaves=6)


def build_roster(site_count, colluders, dropouts):
    return Roster(tuple(site.to_bytes(32, "big") for site in range(site_count)), colluders, dropouts)


def are_thresholds_secure(site_count, colluders, dropouts):
    return 2 * (site_count - dropouts) > site_count + colluders and site_count - colluders - dropouts >= 1


def count_disjoint_paths(roster, source, sink):
    """Return the size of the smallest set of sites that separates `source` from `sink` (Menger's theorem)."""
    site_count = roster.size
    capacities = np.zeros((2 * site_count, 2 * site_count), np.int32)
    for site in range(site_count):
        capacities[site, site_count + site] = 1
        capacities[site_count + site, roster.get_neighbors(site)] = site_count
    return maximum_flow(csr_array(capacities), site_count + source, sink).flow_value


def test_exactly_the_secure_thresholds_are_accepted():
    for thresholds in product(range(9), repeat=3):
        if are_thresholds_secure(*thresholds):
            check_thresholds(*thresholds)
        else:
            with pytest.raises(InputError, match="Add sites"):
                check_thresholds(*thresholds)


@pytest.mark.parametrize(
    "thresholds", [(5, -1, 0), (5, 1, -1), (5, 1.0, 0), (5, True, 0), (5, "1", 0), (10**7, 1, 0)]
)
def test_invalid_thresholds_are_rejected(thresholds):
    with pytest.raises(InputError):
        check_thresholds(*thresholds)


@pytest.mark.parametrize(
    ("identities", "expected_message"), [((bytes(32),) * 2, "same key"), ((bytes(32), b"x"), "32 bytes")]
)
def test_duplicate_or_truncated_key_is_rejected(identities, expected_message):
    with pytest.raises(InputError, match=expected_message):
        Roster(identities, 1, 0)


def test_derived_thresholds_hold_for_worst_case_placement():
    for site_count, colluders, dropouts in product([*range(1, 48), 100], range(0, 45, 3), range(24)):
        if are_thresholds_secure(site_count, colluders, dropouts):
            roster = build_roster(site_count, colluders, dropouts)
            assert len(roster.get_neighbors(0)) == len(roster.get_neighbors(site_count - 1)) == roster.degree
            assert roster.is_complete or roster.degree > colluders + dropouts
            assert colluders < roster.threshold <= roster.degree + 1 - dropouts
            assert 2 * roster.quorum - len(roster.witnesses) > colluders
            assert roster.quorum <= len(roster.witnesses) - dropouts <= site_count - dropouts


def test_small_roster_uses_complete_graph_and_large_roster_sparse_graph():
    roster = build_roster(21, 1, 6)
    assert (roster.is_complete, roster.threshold, roster.quorum) == (True, 15, 15)
    assert build_roster(1100, 1, 0).degree == 20


@pytest.mark.parametrize(
    ("site_count", "colluders", "dropouts"), [(23, 1, 0), (50, 10, 10), (61, 11, 10), (60, 30, 0)]
)
def test_colluders_and_dropouts_cannot_disconnect_graph(site_count, colluders, dropouts):
    roster = build_roster(site_count, colluders, dropouts)
    for site, peer in combinations(range(site_count), 2):
        assert (site in roster.get_neighbors(peer)) == (peer in roster.get_neighbors(site))
    non_neighbors = set(range(1, site_count)) - set(roster.get_neighbors(0))
    assert min(count_disjoint_paths(roster, 0, site) for site in non_neighbors) > colluders + dropouts


@settings(max_examples=200)
@given(st.sampled_from(MESSAGE_TYPES), st.lists(VALUES, max_size=4), st.binary(max_size=40))
def test_decoders_raise_only_protocol_errors(message_type, fields, random_bytes):
    tagged_frame = messages.build_frame(msgspec.msgpack.encode([message_type.__struct_config__.tag, *fields]))
    for data in (random_bytes, messages.build_frame(random_bytes), tagged_frame):
        assert extract_masked_vector(data, np.uint32) is None
        try:
            assert isinstance(messages.unpack_message(data, message_type), message_type)
        except ProtocolError as error:
            assert "message" in str(error)


@pytest.mark.parametrize(
    "body",
    [b"\x91" * 100_000, b"\x92\xa7confirm\xdd\xff\xff\xff\xff", b"\x93\xa7confirm\x90" + b"\x91" * 100_000],
    ids=["deep nesting", "declares 4G items", "deeply nested extra field"],
)
def test_resource_exhausting_body_is_rejected(body):
    with pytest.raises(ProtocolError):
        messages.unpack_message(messages.build_frame(body), messages.Confirm)


def test_version_and_size_are_checked(monkeypatch):
    with pytest.raises(ProtocolError, match="version 2"):
        messages.parse_frame(b"\x02" + messages.pack_message(messages.Confirm(()))[1:])
    frame = messages.build_frame(bytes(100))
    monkeypatch.setattr(messages, "MAX_MESSAGE_BYTES", 100)
    with pytest.raises(ProtocolError, match="exceeds the limit"):
        messages.parse_frame(frame)
    with pytest.raises(InputError, match="exceeds the limit"):
        messages.build_frame(bytes(100))


def test_wire_format_matches_documentation():
    assert messages.pack_message(messages.Confirm((3,))) == b"\x01\0\0\0\0\0\0\0\x92\xa7confirm\x91\x03"
    frame = messages.build_vector_frame(np.frombuffer(b"word", "<u4"), 4, lambda _: b"body")
    assert frame == b"\x01\0\0\0\x04\0\0\0wordbody"
    statement = crypto.encode_survivors_statement(b"v", (3,))
    assert statement == b"\x93\xbaveilsum/secagg/1/survivors\xc4\x01v\x91\x03"
