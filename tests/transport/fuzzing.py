"""A Hypothesis strategy for fuzzing: valid messages in which some bytes or one field are mutated."""

import msgspec
from hypothesis import strategies as st

# MessagePack headers that declare billions of items, very deep nesting, and invalid UTF-8.
_MALICIOUS_ENCODINGS = [
    b"\xdd\xff\xff\xff\xff",
    b"\xdf\xff\xff\xff\xff",
    b"\xc6\xff\xff\xff\xff",
    b"\x91" * 5000,
    b"\xa1\xff",
]
_EDGE_CASE_STRINGS = [
    "NaN",
    "sNaN",
    "-1",
    "1e999999999",
    "1e-999999999",
    "",
    "\0",
    "'",
    "logistic",
    "x" * 20_000,
]
_LEAVES = st.one_of(
    st.none(),
    st.integers(-(2**63), 2**64 - 1),
    st.floats(),
    st.binary(),
    st.text(),
    st.sampled_from(_EDGE_CASE_STRINGS),
)
_VALUES = _LEAVES | st.lists(_LEAVES, max_size=3) | st.sampled_from(_MALICIOUS_ENCODINGS).map(msgspec.Raw)


@st.composite
def mutate_messages(draw, *seed_messages):
    """Draw the encoding of one of `seed_messages`, with a byte range or one field replaced."""
    encoded = msgspec.msgpack.encode(draw(st.sampled_from(seed_messages)))
    if draw(st.integers(0, 2)) == 0:
        start = draw(st.integers(0, len(encoded)))
        length = draw(st.sampled_from([0, 1, 4, len(encoded)]))
        replacement = draw(st.binary(max_size=8) | st.sampled_from(_MALICIOUS_ENCODINGS))
        return encoded[:start] + replacement + encoded[start + length :]
    tree = msgspec.msgpack.decode(encoded)
    fields = list(_iterate_fields(tree))
    container, key = fields[draw(st.integers(0, len(fields) - 1))]
    container[key] = draw(_VALUES)
    return msgspec.msgpack.encode(tree)


def _iterate_fields(tree):
    """Yield the container and the key of every value nested in `tree`."""
    if isinstance(tree, dict | list):
        for key in tree if isinstance(tree, dict) else range(len(tree)):
            yield tree, key
            yield from _iterate_fields(tree[key])
