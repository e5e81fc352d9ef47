"""The stored form of a trained network: a ledger's answer and, for large weights, a safetensors file beside the ledger.

A file is named after its SHA-256, which the answer holds, so a damaged or substituted file is detected.
"""

import hashlib
import math
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray
lazy from safetensors import SafetensorError
lazy from safetensors.numpy import load as decode_tensors
lazy from safetensors.numpy import save as encode_tensors

from veilsum.aggregates.neural.factories import require_torch_extra
from veilsum.config.schema import StudyConfig
from veilsum.errors import LedgerError, ProtocolError
from veilsum.ledger.storage import sync_file

MAX_INLINE_WEIGHTS = 2**17
PAGE_BYTES = 32 * 2**20  # of a file that an analyst downloads
MAX_FILE_BYTES = 2**31
SHA256_PATTERN = r"^[0-9a-f]{64}\Z"

type PositiveCount = Annotated[int, msgspec.Meta(ge=1, le=2**32)]
type Float32Array = NDArray[np.float32]
type WeightShapes = dict[str, tuple[int, ...]]


class StoredNetwork(msgspec.Struct, frozen=True, tag="network", tag_field="analysis"):
    """A trained network, as a ledger stores it. It contains no code, buffers or frozen weights.

    Attributes:
        shapes: The shape of each trainable parameter, by name.
        weights: Their values as little-endian float32, in the order of `shapes`. It is empty if they are in a file.
        weights_sha256: The hash of that file. This and `loss` are None in version 1.
    """

    shapes: dict[str, Annotated[tuple[PositiveCount, ...], msgspec.Meta(max_length=16)]]
    weights: bytes
    steps: PositiveCount
    sample_rate: float
    noise_multiplier: float
    notes: tuple[str, ...] = ()
    version: Literal[1, 2] = 1
    weights_sha256: Annotated[str, msgspec.Meta(pattern=SHA256_PATTERN)] | None = None
    loss: Annotated[str, msgspec.Meta(max_length=100)] | None = None

    def __post_init__(self) -> None:
        if len(self.weights) != (0 if self.weights_sha256 else 4 * self.weight_count):
            raise ValueError("the size of its weights does not match their shapes")
        if not np.isfinite(np.frombuffer(self.weights, "<f4")).all():
            raise ValueError("its weights are not finite")

    @property
    def weight_count(self) -> int:
        return sum(math.prod(shape) for shape in self.shapes.values())


def get_weights_directory(config: StudyConfig) -> Path:
    return config.directory / f"{config.name}.weights"


def get_weights_path(config: StudyConfig, sha256: str) -> Path:
    return get_weights_directory(config) / f"{sha256}.safetensors"


def check_weights_writable(config: StudyConfig, weight_count: int) -> None:
    """Raise `LedgerError` if `store_weights` would have no directory to write to."""
    if weight_count <= MAX_INLINE_WEIGHTS or config.memory_ledgers is not None:
        return
    directory = get_weights_directory(config)
    try:
        directory.mkdir(exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise LedgerError(f"The weights cannot be stored in {directory}: {error.strerror}.") from None


def store_weights(
    config: StudyConfig, shapes: WeightShapes, weights: Float32Array
) -> tuple[bytes, str | None]:
    """Return `StoredNetwork.weights` and `weights_sha256` for the flat `weights`, after writing any file."""
    if len(weights) <= MAX_INLINE_WEIGHTS:
        return weights.astype("<f4").tobytes(), None
    return b"", write_weights_file(config, encode_tensors(_split_weights(shapes, weights)))


def write_weights_file(config: StudyConfig, content: bytes) -> str:
    """Store the `content` of a safetensors file durably, and return its SHA-256."""
    sha256 = hashlib.sha256(content).hexdigest()
    path = get_weights_path(config, sha256)
    if config.memory_ledgers is not None:
        config.memory_ledgers.databases[path.name] = content
        return sha256
    try:
        path.parent.mkdir(exist_ok=True)
        replace_file(path, lambda temporary_path: temporary_path.write_bytes(content))
    except OSError as error:
        raise LedgerError(f"The weights cannot be stored in {path.parent}: {error.strerror}.") from None
    return sha256


def load_weights(config: StudyConfig, network: StoredNetwork) -> dict[str, Float32Array]:
    """Return the array of each trainable parameter, by name, or raise `LedgerError` if their file is unusable."""
    if network.weights_sha256 is None:
        return _split_weights(network.shapes, np.frombuffer(network.weights, "<f4").astype(np.float32))
    require_torch_extra()
    path = get_weights_path(config, network.weights_sha256)
    advice = "Restore it from a backup, or copy it from beside the coordinator's ledger."
    try:
        content = config.memory_ledgers.databases[path.name] if config.memory_ledgers else path.read_bytes()
    except KeyError, OSError:
        raise LedgerError(f"The network's weights are in {path}, which cannot be read. {advice}") from None
    try:
        is_intact = hashlib.sha256(content).hexdigest() == network.weights_sha256
        arrays = decode_tensors(content) if is_intact else {}
    except SafetensorError, KeyError, TypeError:
        arrays = {}
    shapes = {name: array.shape for name, array in arrays.items() if array.dtype == np.float32}
    if shapes != network.shapes or not all(np.isfinite(array).all() for array in arrays.values()):
        raise LedgerError(f"{path} does not hold the weights that the ledger records. {advice}")
    return {name: arrays[name] for name in network.shapes}


def read_weights_page(config: StudyConfig, sha256: str, offset: int) -> bytes:
    """Return up to PAGE_BYTES of the file `sha256` from `offset`, for an analyst. Past its end, return no bytes."""
    if not re.match(SHA256_PATTERN, sha256) or not 0 <= offset <= MAX_FILE_BYTES:
        raise ProtocolError("The request for a network's weights has an invalid hash or offset.")
    try:
        with get_weights_path(config, sha256).open("rb") as file:
            file.seek(offset)
            return file.read(PAGE_BYTES)
    except OSError:
        raise LedgerError(
            f"The coordinator cannot read {sha256}.safetensors in {config.name}.weights. Restore it from a backup."
        ) from None


def download_weights(config: StudyConfig, answer: object, fetch_page: Callable[[str, int], bytes]) -> None:
    """If `answer` is a network whose file is missing here, fetch it by `read_weights_page` at the coordinator."""
    if not isinstance(answer, StoredNetwork) or answer.weights_sha256 is None:
        return
    if get_weights_path(config, answer.weights_sha256).exists():
        return
    pages = [fetch_page(answer.weights_sha256, 0)]
    while len(pages[-1]) == PAGE_BYTES and len(pages) * PAGE_BYTES < MAX_FILE_BYTES:
        pages.append(fetch_page(answer.weights_sha256, len(pages) * PAGE_BYTES))
    content = b"".join(pages)
    if hashlib.sha256(content).hexdigest() != answer.weights_sha256:
        raise ProtocolError(
            "The coordinator sent other weights than its ledger records. Check its copy of the file."
        )
    write_weights_file(config, content)


def replace_file(path: Path, write: Callable[[Path], object]) -> None:
    """Call `write` with a temporary path, and then move that file to `path`, so that a crash leaves no partial file."""
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=f".{path.name:.40}.") as directory:
        temporary_path = Path(directory, "content")
        write(temporary_path)
        sync_file(temporary_path)
        temporary_path.replace(path)
    sync_file(path)


def _split_weights(shapes: WeightShapes, weights: Float32Array) -> dict[str, Float32Array]:
    pieces = np.split(weights, np.cumsum([math.prod(shape) for shape in shapes.values()], dtype=np.int64))
    return {name: piece.reshape(shape) for (name, shape), piece in zip(shapes.items(), pieces, strict=False)}
