"""Partition selection across sites, as bounded sums: the counts of the next byte after each candidate prefix.

No site may list its keys, so the coordinator grows a trie one byte at a time (Zhu et al. 2020), keeping the
prefixes whose noisy counts are high.

Claim: a privacy unit supports at most `max_groups` keys, and each key adds to at most one element, whatever the
candidates. The sums are ordinary noisy aggregates, so the threshold affects only accuracy.
"""

import datetime
import hashlib
import math
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from veilsum.aggregates.base import BaseAggregate
from veilsum.aggregates.privacy_units import PartitionSelection
from veilsum.plan import Dataset, EvaluationContext, Float64Array, Int64Array
from veilsum.sql.expressions import Expr, Scalar, ValueType, format_number

MAX_KEY_BYTES = 30
MAX_CANDIDATES = 1024
END_SYMBOL = 0  # follows the last byte of a key; a key that contains NUL is never selected
SYMBOL_COUNT = 256
WORD_BYTES = 6  # a double holds this many exactly
WORDS_PER_KEY = MAX_KEY_BYTES // WORD_BYTES
PLACEHOLDER_KEYS: dict[ValueType, Scalar] = {
    "text": "",
    "number": math.inf,
    "date": datetime.date.min,
    "bool": False,
}


class PrefixCounts(BaseAggregate, frozen=True):
    """For each candidate prefix and each symbol, the weighted count of the keys that continue with that symbol.

    The parameters are the length of the prefixes, and then `MAX_CANDIDATES` results of `hash_prefix`. With a negative
    length, the sums are instead a histogram of the keys' lengths.

    Attributes:
        keys: Counts the units of each key. Only its contribution bound is used, and not its threshold.
    """

    tag: ClassVar[str] = "prefix_counts"

    keys: PartitionSelection

    @property
    def output_size(self) -> int:
        return MAX_CANDIDATES * SYMBOL_COUNT

    @property
    def parameter_count(self) -> int:
        return 1 + MAX_CANDIDATES

    @property
    def l1_sensitivity(self) -> int:
        return self.keys.l1_sensitivity

    @property
    def l2_sensitivity_squared(self) -> int:
        return self.keys.l1_sensitivity**2  # all of a unit's keys may share a prefix

    @property
    def row_condition(self) -> Expr | None:
        return self.keys.where

    def validate_dataset(self, dataset: Dataset, context: EvaluationContext) -> None:
        self.keys.validate_dataset(dataset, context)

    def compute_sums(
        self, dataset: Dataset, parameters: Float64Array, context: EvaluationContext
    ) -> Int64Array:
        counts = context.get_cached(self, lambda: self._count_encoded_keys(dataset))
        length, *hashes = parameters.tolist()
        sums = np.zeros(self.output_size, np.int64)
        if not 0 <= length <= MAX_KEY_BYTES:
            for key, count in counts:
                sums[len(key)] += count
            return sums
        offset = int(length)
        indices = {candidate: index for index, candidate in enumerate(hashes)}
        for key, count in counts:
            if len(key) >= offset and (index := indices.get(hash_prefix(key[:offset]))) is not None:
                sums[index * SYMBOL_COUNT + (key[offset] if offset < len(key) else END_SYMBOL)] += count
        return sums

    def _count_encoded_keys(self, dataset: Dataset) -> list[tuple[bytes, int]]:
        keys, counts = self.keys.count_units_by_key(dataset.as_table())
        pairs = zip(map(encode_key, keys), counts.tolist(), strict=True)
        return [
            (key, count) for key, count in pairs if 0 < len(key) <= MAX_KEY_BYTES and END_SYMBOL not in key
        ]


def hash_prefix(prefix: bytes) -> float:
    """Return the parameter that stands for the candidate `prefix`. It is never negative."""
    return float(int.from_bytes(hashlib.blake2b(prefix, digest_size=WORD_BYTES).digest()))


def encode_key(key: Scalar) -> bytes:
    """Return `key` as UTF-8 text."""
    return (format_number(key) if isinstance(key, float) else str(key)).encode(errors="replace")


def decode_key(encoded: bytes, value_type: ValueType) -> Scalar | None:
    """Return the key that `encode_key` turns into `encoded`, or None if there is none."""
    try:
        text = encoded.decode()
        if value_type == "text":
            return text or None
        key = datetime.date.fromisoformat(text) if value_type == "date" else float(text)
    except ValueError:
        return None
    is_finite = not isinstance(key, float) or math.isfinite(key)
    return key if is_finite and encode_key(key) == encoded else None


def pack_keys(keys: Sequence[Scalar], key_count: int) -> Float64Array:
    """Return `keys` as parameters, padded to `key_count` keys."""
    content = b"".join(encode_key(key).ljust(MAX_KEY_BYTES, b"\0") for key in keys).ljust(
        key_count * MAX_KEY_BYTES, b"\0"
    )
    starts = range(0, len(content), WORD_BYTES)
    return np.array([int.from_bytes(content[start : start + WORD_BYTES]) for start in starts], np.float64)


def unpack_keys(words: Float64Array, value_type: ValueType) -> tuple[Scalar, ...]:
    """Return one key for every `WORDS_PER_KEY` of `words`, whatever their values. Padding becomes a placeholder."""
    integers = np.clip(np.nan_to_num(words), 0, 2 ** (8 * WORD_BYTES) - 1).astype(np.int64).tolist()
    content = b"".join(integer.to_bytes(WORD_BYTES) for integer in integers)
    keys = (
        decode_key(content[start : start + MAX_KEY_BYTES].partition(b"\0")[0], value_type)
        for start in range(0, len(content), MAX_KEY_BYTES)
    )
    return tuple(PLACEHOLDER_KEYS[value_type] if key is None else key for key in keys)
