"""The report file format: a sequence of blocks, each a header followed by records of one size.

The header holds "VSRP", the format version, the stage, ten bytes of the survey's fingerprint and the record count. A
record starts with a random id, which distinguishes a duplicate from another report with the same payload.

Functions that drop records add their number to the counter `left_out`, under the reason.
"""

import enum
import struct
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import overload

import numpy as np
from numpy.typing import NDArray

from veilsum.errors import InputError
from veilsum.noise import csprng
from veilsum.survey.randomizer import ByteArray

REPORT_FORMAT_VERSION = 1
ID_BYTES = 8

_ID_CHUNK_SIZE = 2**15
_MAGIC = b"VSRP"
_HEADER = struct.Struct("<4sBB10sI")
_COUNT_BYTES = 4  # the last field of the header

type ReportIds = NDArray[np.uint64]


class ReportStage(enum.IntEnum):
    SENT = 0  # by a device
    SHUFFLED = 1


_WRONG_STAGE_REASONS: dict[int, str] = {
    ReportStage.SENT: "not shuffled",
    ReportStage.SHUFFLED: "already shuffled",
}


class Reports(Sequence[bytes]):
    """The reports of one survey. Each item is what one device sends, and `bytes(reports)` is a file of them all.

    Attributes:
        left_out: The number of reports that the shuffler dropped, by reason.
    """

    def __init__(
        self, fingerprint: bytes, stage: ReportStage, records: ByteArray, left_out: Counter[str] | None = None
    ) -> None:
        self._fingerprint = fingerprint
        self._stage = stage
        self._records = records
        self.left_out: dict[str, int] = dict(+left_out) if left_out else {}  # unary plus drops zero counts

    def __len__(self) -> int:
        return len(self._records)

    @overload
    def __getitem__(self, index: int) -> bytes: ...
    @overload
    def __getitem__(self, index: slice) -> Reports: ...
    def __getitem__(self, index: int | slice) -> bytes | Reports:
        if isinstance(index, slice):
            return Reports(self._fingerprint, self._stage, self._records[index])
        return self._pack_header(1) + bytes(self._records[index])

    def __add__(self, others: Iterable[bytes]) -> list[bytes]:
        return [*self, *others]

    def __radd__(self, others: Iterable[bytes]) -> list[bytes]:
        return [*others, *self]

    def __bytes__(self) -> bytes:
        return self._pack_header(len(self)) + self._records.tobytes()

    def __repr__(self) -> str:
        return f"<{len(self):,} {self._stage.name.lower()} reports of {self._records.shape[1]} bytes>"

    def _pack_header(self, record_count: int) -> bytes:
        return _HEADER.pack(_MAGIC, REPORT_FORMAT_VERSION, self._stage, self._fingerprint, record_count)


type ReportInput = Reports | bytes | Iterable[Reports | bytes]


def allocate_records(record_count: int, payload_size: int) -> ByteArray:
    """Return records with new random ids and uninitialized payloads."""
    records = np.empty((record_count, ID_BYTES + payload_size), np.uint8)
    ids = get_record_ids(records)
    for start in range(0, record_count, _ID_CHUNK_SIZE):
        ids[start : start + _ID_CHUNK_SIZE] = csprng.draw_uint64(min(_ID_CHUNK_SIZE, record_count - start))
    return records


def get_record_ids(records: ByteArray) -> ReportIds:
    """Return a writable view of the id of each record."""
    return records[:, :ID_BYTES].view("<u8")[:, 0]


def has_duplicate_ids(records: ByteArray) -> bool:
    sorted_ids = np.sort(get_record_ids(records))
    return bool((sorted_ids[1:] == sorted_ids[:-1]).any())


def drop_duplicates(records: ByteArray, left_out: Counter[str]) -> ByteArray:
    """Return the first record with each id, in the original order."""
    if not has_duplicate_ids(records):
        return records
    _, first_indices = np.unique(get_record_ids(records), return_index=True)
    left_out["duplicate"] += len(records) - len(first_indices)
    return records[np.sort(first_indices)]


def parse_records(
    reports: ReportInput, fingerprint: bytes, stage: ReportStage, record_size: int, left_out: Counter[str]
) -> ByteArray:
    """Return every record in `reports` for this survey and `stage`. Anything else is counted, and is never fatal."""
    items = [reports] if isinstance(reports, Reports | bytes | bytearray | memoryview) else reports
    if isinstance(items, str) or not isinstance(items, Iterable):
        raise InputError("reports must be the result of randomize or shuffle, bytes, or a list of those.")
    header_prefix = _HEADER.pack(_MAGIC, REPORT_FORMAT_VERSION, stage, fingerprint, 0)[:-_COUNT_BYTES]
    record_arrays = []
    parsed_bytes = bytearray()
    for item in items:
        if isinstance(item, Reports) and item._pack_header(0).startswith(header_prefix):
            record_arrays.append(item._records)
        elif isinstance(item, Reports | bytes | bytearray | memoryview):
            for block in _iterate_blocks(bytes(item), header_prefix, record_size, left_out):
                parsed_bytes += block
        else:
            left_out["malformed"] += 1
    if parsed_bytes or not record_arrays:
        record_arrays.append(np.frombuffer(parsed_bytes, np.uint8).reshape(-1, record_size))
    return record_arrays[0] if len(record_arrays) == 1 else np.concatenate(record_arrays)


def describe_left_out(left_out: Mapping[str, int]) -> str:
    """Return a sentence that lists the dropped reports by reason, or an empty string if there are none."""
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in left_out.items() if count)
    return f"Reports left out: {reasons}." if reasons else ""


def _iterate_blocks(
    content: bytes, header_prefix: bytes, record_size: int, left_out: Counter[str]
) -> Iterator[memoryview]:
    """Yield the records of each block that starts with `header_prefix`. After corruption, resume at the next header."""
    if not content:
        left_out["malformed"] += 1
    block_start = 0
    while block_start < len(content):
        records_start = block_start + _HEADER.size
        header = content[block_start:records_start]
        declared_count = int.from_bytes(header[-_COUNT_BYTES:], "little")
        if len(header) == _HEADER.size and header.startswith(header_prefix):
            block_end = records_start + declared_count * record_size
            record_count = declared_count
            # An intact block is never searched, or a device could truncate it by sending a header as its payload.
            if block_end != len(content) and not content.startswith(_MAGIC, block_end):
                left_out["malformed"] += 1
                block_end = _find_marker(content, header_prefix, records_start)
                record_count = min(declared_count, (block_end - records_start) // record_size)
                if block_start == 0 and block_end == len(content) and record_count == 1:
                    return  # one device's report, with the wrong length
            yield memoryview(content)[records_start : records_start + record_count * record_size]
        else:
            block_end = _find_marker(content, _MAGIC, block_start + 1)
            reason = _classify_header(header, header_prefix)
            if reason == "malformed":
                left_out[reason] += 1
            else:
                left_out[reason] += max(1, min(declared_count, (block_end - records_start) // ID_BYTES))
        block_start = block_end


def _find_marker(content: bytes, marker: bytes, start: int) -> int:
    """Return the index of the next `marker` from `start`, or the length of `content` if there is none."""
    index = content.find(marker, start)
    return len(content) if index < 0 else index


def _classify_header(header: bytes, expected_prefix: bytes) -> str:
    """Return the reason why `header` does not start with `expected_prefix`."""
    if len(header) < _HEADER.size or not header.startswith(_MAGIC):
        return "malformed"
    _, version, stage, fingerprint, _ = _HEADER.unpack(header)
    if version != REPORT_FORMAT_VERSION:
        return "in another format"
    if not expected_prefix.endswith(fingerprint):
        return "for another survey"
    return _WRONG_STAGE_REASONS.get(stage, "malformed")
