"""The encode, shuffle, analyze pipeline (Bittau et al. 2017), with its keys and replay protection.

    sender      encrypted record                                             unencrypted record
    device      seal(shuffler, seal(analyser, payload) + payload if crowd)   id + payload
    shuffler    seal(analyser, payload)                                      new id + payload

Records are sealed with HPKE (RFC 9180: X25519, HKDF-SHA256, AES-128-GCM), bound to one role in one survey. A sealed
record starts with an ephemeral public key, whose first bytes serve as its id. A local survey has no shuffler, and
neither it nor a dry run is encrypted.

Claim: the analyser learns only the multiset of payloads in a batch, so `accounting.shuffle` bounds its privacy loss.
Assumption: the shuffler does not collude with the analyser, and the batch holds `devices` honest reports.
"""

import base64
import contextlib
import datetime
import os
import threading
from collections import Counter
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from cryptography.exceptions import InvalidTag, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hpke, serialization
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from numpy.typing import NDArray

from veilsum.config import key_files
from veilsum.errors import InputError, LedgerError
from veilsum.ledger import storage
from veilsum.noise import Laplace, csprng
from veilsum.plan import Int64Array
from veilsum.survey.config import PUBLIC_KEY_PREFIX, SurveyConfig, parse_recipient_key
from veilsum.survey.frequency_oracles import RandomizedResponse
from veilsum.survey.randomizer import BoolArray, ByteArray, Randomizer
from veilsum.survey.reports import (
    ID_BYTES,
    ReportIds,
    ReportInput,
    Reports,
    ReportStage,
    allocate_records,
    describe_left_out,
    drop_duplicates,
    get_record_ids,
    has_duplicate_ids,
    parse_records,
)

SEAL_OVERHEAD_BYTES = 48  # a 32-byte ephemeral public key before the ciphertext, and a 16-byte tag after it
CROWD_NOISE = Laplace(Fraction(2))
CROWD_MARGIN = 8  # CROWD_NOISE exceeds this in about one draw in 100

_HPKE_SUITE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_128_GCM)
_CHUNK_ELEMENTS = 2**19  # small enough for the working arrays to stay in the CPU cache
_WITHHELD_BYTE = 255
_SHUFFLER_POLICY = '"shuffler"'  # stored in the ledger's `terms` column
_IDS_PER_ROW = 2**20

type RecipientRole = Literal["shuffler", "analyser"]


class ReportSums(NamedTuple):
    """The analyser's summary of a set of reports."""

    sums: NDArray[Any]  # from `Randomizer.sum_payloads`
    report_count: int  # includes `withheld_count`
    withheld_count: int  # reports that the shuffler withheld because of `crowd`
    left_out: dict[str, int]


class ReplayStore:
    """The ids of the reports that a shuffler has forwarded, in the ledger at `path`, or in memory if it is None.

    A report that went into two batches could be identified as their intersection, and neither batch would hide it.
    """

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._lock = threading.Lock()
        self._batches_by_survey: dict[bytes, list[ReportIds]] = {}

    @contextlib.contextmanager
    def lock_batches(self, fingerprint: bytes) -> Iterator[list[ReportIds]]:
        """Yield the ids of each earlier batch of a survey. Batches appended to the list are stored on exit."""
        if self._path is None:
            with self._lock:
                yield self._batches_by_survey.setdefault(fingerprint, [])
            return
        with storage.open_for_writing(self._path) as connection:
            if connection.execute("SELECT 1 FROM charges WHERE terms != ?", (_SHUFFLER_POLICY,)).fetchone():
                raise LedgerError(f"{self._path} is not a shuffler's ledger. Rename the key file.")
            rows = connection.execute("SELECT answer FROM charges WHERE charge = ?", (fingerprint.hex(),))
            batches = [np.frombuffer(base64.b64decode(encoded_ids), "<u8") for (encoded_ids,) in rows]
            stored_count = len(batches)
            yield batches
            today = datetime.datetime.now(datetime.UTC).date().isoformat()
            connection.executemany(
                "INSERT INTO charges (date, charge, terms, spent, answer) VALUES (?, ?, ?, '{}', ?)",
                (
                    (today, fingerprint.hex(), _SHUFFLER_POLICY, encoded_ids)
                    for ids in batches[stored_count:]
                    for encoded_ids in _encode_id_rows(ids)
                ),
            )


class Key:
    """The private key of a shuffler or an analyser.

    A shuffler must remember the reports that it has forwarded for as long as it can decrypt them. It stores their ids
    in FILE.ledger beside a key file, and otherwise in this object.

    Attributes:
        public: The public key, as the `shuffler` or `analyser` argument of `Survey` expects it.
    """

    def __init__(self, private_key: X25519PrivateKey, path: Path | None) -> None:
        self._private_key = private_key
        self.public: str = PUBLIC_KEY_PREFIX + private_key.public_key().public_bytes_raw().hex()
        self._replay_store = ReplayStore(None if path is None else Path(f"{path.resolve()}.ledger"))

    @classmethod
    def generate(cls, path: str | os.PathLike[str] | None = None) -> Self:
        """Generate a new key.

        Args:
            path: A new file to write the key to. By default, the key exists only in memory.

        Returns:
            The key.

        Raises:
            InputError: `path` exists or cannot be written.
        """
        private_key = X25519PrivateKey.generate()
        if path is None:
            return cls(private_key, None)
        pem = private_key.private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
        key_files.write_key_file(Path(path), pem)
        return cls(private_key, Path(path))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a key that `generate` or `veilsum survey keygen` wrote.

        Args:
            path: The key file.

        Returns:
            The key.

        Raises:
            InputError: The file cannot be read, is readable by other users, or holds no survey key.
        """
        pem = key_files.read_key_file(Path(path))
        with contextlib.suppress(ValueError, TypeError, UnsupportedAlgorithm):
            private_key = serialization.load_pem_private_key(pem, password=None)
            if isinstance(private_key, X25519PrivateKey):
                return cls(private_key, Path(path))
        raise InputError(f"{path} is not a survey key. Generate one with `veilsum survey keygen`.")

    def __repr__(self) -> str:
        return f"<Key for {self.public}>"


def create_reports(config: SurveyConfig, answers: Any) -> Reports:
    """Run the devices' step: randomize each of `answers`, and seal it if the survey has keys."""
    description = config.description
    randomizer = config.randomizer
    encoded_answers = config.domain.encode_answers(answers)
    records = allocate_records(len(encoded_answers), randomizer.payload_size)
    payloads = records[:, ID_BYTES:]
    for chunk in _split_into_chunks(len(encoded_answers), randomizer):
        _view_rows_as_items(payloads)[chunk] = _view_rows_as_items(
            randomizer.randomize(encoded_answers[chunk])
        )
    if description.shuffler and description.analyser:
        plaintexts = _seal_records(payloads, description.analyser, "analyser", config.fingerprint)
        if description.crowd:
            plaintexts = np.hstack([plaintexts, payloads])
        records = _seal_records(plaintexts, description.shuffler, "shuffler", config.fingerprint)
    return Reports(config.fingerprint, ReportStage.SENT, records)


def shuffle_reports(config: SurveyConfig, reports: ReportInput, key: Key | None) -> Reports:
    """Run the shuffler's step: return one batch of the valid, new `reports`, in a uniformly random order."""
    if not config.is_shuffled:
        raise InputError(
            "This survey is local, so pass its reports directly to estimate. For a shuffled survey, set devices."
        )
    left_out = Counter[str]()
    records = _parse_stage_records(config, reports, ReportStage.SENT, left_out)
    if config.description.shuffler:
        key = _require_key(key, config.description.shuffler, "shuffler")
        records, visible_payloads = _collect_sealed_batch(config, records, key, left_out)
    else:
        records, visible_payloads = _collect_unsealed_batch(config, records, left_out)

    if config.description.crowd and isinstance(config.randomizer, RandomizedResponse):
        values = config.randomizer.decode_payloads(visible_payloads)
        is_withheld = _find_below_threshold(values, config.description.crowd)
        # A marker record preserves the report count, on which every estimate depends.
        records[is_withheld] = allocate_records(int(is_withheld.sum()), records.shape[1] - ID_BYTES)
        records[is_withheld, ID_BYTES:] = _WITHHELD_BYTE
    return Reports(
        config.fingerprint, ReportStage.SHUFFLED, records[sample_permutation(len(records))], left_out
    )


def sum_reports(config: SurveyConfig, reports: ReportInput, key: Key | None) -> ReportSums:
    """Run the analyser's step: decrypt `reports` if the survey has keys, and sum the valid, distinct ones."""
    description = config.description
    analyser_key = _require_key(key, description.analyser, "analyser") if description.analyser else None
    left_out = Counter[str]()
    stage = ReportStage.SHUFFLED if config.is_shuffled else ReportStage.SENT
    records = _parse_stage_records(config, reports, stage, left_out)
    withheld_count = 0
    if description.crowd:
        is_withheld = (records[:, ID_BYTES:] == _WITHHELD_BYTE).all(axis=1)
        withheld_count = len(drop_duplicates(records[is_withheld], left_out))
        records = records[~is_withheld]
    if analyser_key:
        records = _unseal_records(records, analyser_key, "analyser", config.fingerprint, left_out)
    if has_duplicate_ids(records):
        # Drop invalid records first, so that a corrupted copy cannot displace the original.
        records = drop_duplicates(_drop_invalid(config.randomizer, records, ID_BYTES, left_out), left_out)
    sums, valid_count = _sum_valid_payloads(config.randomizer, records[:, ID_BYTES:])
    left_out["out of domain"] += len(records) - valid_count
    return ReportSums(sums, valid_count + withheld_count, withheld_count, dict(+left_out))


def sample_permutation(size: int) -> Int64Array:
    """Return a uniformly random permutation: the sort order of random words, which are redrawn if any two tie."""
    while True:
        words = csprng.draw_uint64(size)
        permutation = np.argsort(words)
        if np.diff(words[permutation]).all():
            return permutation


def _collect_sealed_batch(
    config: SurveyConfig, records: ByteArray, key: Key, left_out: Counter[str]
) -> tuple[ByteArray, ByteArray]:
    """Remove the outer seals, and record the batch as forwarded.

    Return the inner sealed records and the payloads that the shuffler can see, which are empty without `crowd`.
    """
    records = _unseal_records(records, key, "shuffler", config.fingerprint, left_out)
    inner_size = SEAL_OVERHEAD_BYTES + config.randomizer.payload_size
    if config.description.crowd:
        records = _drop_invalid(config.randomizer, records, inner_size, left_out)
    records = drop_duplicates(records, left_out)
    with key._replay_store.lock_batches(config.fingerprint) as batches:
        forwarded_ids = np.concatenate([np.empty(0, np.uint64), *batches])
        is_replayed = np.isin(get_record_ids(records), forwarded_ids)
        left_out["in an earlier batch"] += int(is_replayed.sum())
        records = records[~is_replayed]
        _check_batch_size(config, len(records), left_out)
        batches.append(get_record_ids(records).copy())
    return records[:, :inner_size], records[:, inner_size:]


def _collect_unsealed_batch(
    config: SurveyConfig, records: ByteArray, left_out: Counter[str]
) -> tuple[ByteArray, ByteArray]:
    """Return the valid, distinct records of a dry run under new ids, and their payloads."""
    records = drop_duplicates(_drop_invalid(config.randomizer, records, ID_BYTES, left_out), left_out)
    _check_batch_size(config, len(records), left_out)
    payloads = records[:, ID_BYTES:]
    relabeled_records = allocate_records(len(records), config.randomizer.payload_size)
    relabeled_records[:, ID_BYTES:] = payloads
    return relabeled_records, payloads


def _check_batch_size(config: SurveyConfig, report_count: int, left_out: Counter[str]) -> None:
    min_report_count = config.description.batch or 0
    if report_count < min_report_count:
        message = (
            f"The shuffler has {report_count:,} valid reports, but the survey requires a batch of "
            f"{min_report_count:,}. Nothing was forwarded: shuffle them again when more have arrived."
        )
        raise InputError(f"{message} {describe_left_out(left_out)}".strip())


def _find_below_threshold(values: NDArray[Any], threshold: int) -> BoolArray:
    """Return whether the noisy frequency of each of `values` is below `threshold`.

    This reads only the histogram of the randomized values, so it is post-processing of the shuffled batch.
    """
    _, value_indices, frequencies = np.unique(values, return_inverse=True, return_counts=True)
    return (frequencies + CROWD_NOISE.draw_samples(frequencies.size) < threshold)[value_indices]


def _parse_stage_records(
    config: SurveyConfig, reports: ReportInput, stage: ReportStage, left_out: Counter[str]
) -> ByteArray:
    description = config.description
    payload_size = config.randomizer.payload_size
    record_size = (SEAL_OVERHEAD_BYTES if description.analyser else ID_BYTES) + payload_size
    if description.shuffler and stage == ReportStage.SENT:
        record_size += SEAL_OVERHEAD_BYTES
        if description.crowd:
            record_size += payload_size
    return parse_records(reports, config.fingerprint, stage, record_size, left_out)


def _drop_invalid(
    randomizer: Randomizer, records: ByteArray, payload_offset: int, left_out: Counter[str]
) -> ByteArray:
    """Return the records whose bytes from `payload_offset` are a payload that an honest device could have sent."""
    is_valid = np.empty(len(records), np.bool_)
    for chunk in _split_into_chunks(len(records), randomizer):
        is_valid[chunk] = randomizer.is_valid(records[chunk, payload_offset:].copy())
    left_out["out of domain"] += len(records) - int(is_valid.sum())
    return records if is_valid.all() else records[is_valid]


def _sum_valid_payloads(randomizer: Randomizer, payloads: ByteArray) -> tuple[NDArray[Any], int]:
    """Return the sums of the valid `payloads`, and their number."""
    sums = randomizer.sum_payloads(payloads[:0])
    valid_count = 0
    for chunk in _split_into_chunks(len(payloads), randomizer):
        chunk_payloads = _view_rows_as_items(payloads[chunk]).copy()[:, None].view(np.uint8)
        is_valid = randomizer.is_valid(chunk_payloads)
        if not is_valid.all():
            chunk_payloads = chunk_payloads[is_valid]
        sums = sums + randomizer.sum_payloads(chunk_payloads)
        valid_count += len(chunk_payloads)
    return sums, valid_count


def _split_into_chunks(report_count: int, randomizer: Randomizer) -> list[slice]:
    chunk_size = max(1, _CHUNK_ELEMENTS // randomizer.elements_per_report)
    return [slice(start, start + chunk_size) for start in range(0, report_count, chunk_size)]


def _view_rows_as_items(rows: ByteArray) -> NDArray[Any]:
    """View each row as one array item, which NumPy copies many times faster than a few bytes at a stride."""
    row_size = rows.shape[1]
    return rows.view(f"u{row_size}" if row_size in (1, 2, 4, 8) else f"V{row_size}")[:, 0]


def _require_key(key: object, public_key: str, role: RecipientRole) -> Key:
    if not isinstance(key, Key) or key.public != public_key:
        raise InputError(
            f"This step needs the {role}'s key, whose public key is {public_key}. Pass --key (key= in Python)."
        )
    return key


def _seal_records(
    plaintexts: ByteArray, public_key: str, role: RecipientRole, fingerprint: bytes
) -> ByteArray:
    recipient = parse_recipient_key(public_key)
    info = _build_hpke_info(role, fingerprint)
    sealed = b"".join(
        _HPKE_SUITE.encrypt(plaintext.tobytes(), recipient, info=info) for plaintext in plaintexts
    )
    return np.frombuffer(sealed, np.uint8).reshape(-1, plaintexts.shape[1] + SEAL_OVERHEAD_BYTES)


def _unseal_records(
    records: ByteArray, key: Key, role: RecipientRole, fingerprint: bytes, left_out: Counter[str]
) -> ByteArray:
    """Return the plaintext of each record that decrypts, as a record that starts with an id.

    For the analyser, the seal's id is prepended. The shuffler's plaintexts already start with the inner seal's id.
    """
    info = _build_hpke_info(role, fingerprint)
    prefix_size = ID_BYTES if role == "analyser" else 0
    plaintexts = bytearray()
    for record in map(np.ndarray.tobytes, records):
        try:
            plaintexts += record[:prefix_size] + _HPKE_SUITE.decrypt(record, key._private_key, info=info)
        except InvalidTag, ValueError:
            left_out["malformed"] += 1
    return np.frombuffer(plaintexts, np.uint8).reshape(
        -1, prefix_size + records.shape[1] - SEAL_OVERHEAD_BYTES
    )


def _build_hpke_info(role: RecipientRole, fingerprint: bytes) -> bytes:
    return b"veilsum survey 1 " + role.encode() + b" " + fingerprint


def _encode_id_rows(ids: ReportIds) -> Iterator[str]:
    """Yield `ids` as base64 chunks. They are sorted, so that the ledger does not record the order of arrival."""
    sorted_ids = np.sort(ids).astype("<u8")
    for start in range(0, ids.size, _IDS_PER_ROW):
        yield base64.b64encode(sorted_ids[start : start + _IDS_PER_ROW].tobytes()).decode()
