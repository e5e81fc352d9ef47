"""Batches of rows in the data owner's process: in memory up to a limit, and in a temporary file beyond it.

The file has no name, and is created in the owner-only temporary directory. It holds only the contents of arrays.
"""

import pickle
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from veilsum.aggregates.row_batches import RowBatches, apply_to_batch, sum_batch_results
from veilsum.data.duckdb import get_memory_usage, get_temp_directory
from veilsum.errors import Error
from veilsum.plan import Int64Array

MAX_RESIDENT_BYTES = 256 * 2**20  # for all stores in the process and DuckDB's tables, together
TEMP_FILE_FAILURE_MESSAGE = (
    "A temporary file of rows cannot be written or read. Set TMPDIR to a writable directory with free space."
)

_stores: weakref.WeakSet[BatchStore[Any]] = weakref.WeakSet()
_stores_lock = threading.Lock()


class _SpilledBatch(NamedTuple):
    structure: bytes  # the batch, pickled without the contents of its arrays
    offset: int
    buffer_sizes: list[int]


class BatchStore[B](RowBatches[B]):
    """The `RowBatches` of DuckDB and PostgreSQL. It is thread-safe."""

    def __init__(self, batches: Iterable[B]) -> None:
        self._resident_batches: list[B] = []
        self._resident_bytes = 0
        self._spilled_batches: list[_SpilledBatch] = []
        self._file: IO[bytes] | None = None
        self._file_lock = threading.Lock()
        with _stores_lock:
            _stores.add(self)
        max_bytes = None
        for batch in batches:
            if max_bytes is None:  # by the first batch, DuckDB has sorted the rows, if the query does that
                max_bytes = MAX_RESIDENT_BYTES - get_memory_usage()
            self._append_batch(batch, max_bytes)

    def map_batches[C](self, function: Callable[[B], C]) -> RowBatches[C]:
        return BatchStore(apply_to_batch(function, batch) for batch in self)

    def sum_batches(self, function: Callable[[B], NDArray[Any]], output_size: int) -> Int64Array:
        return sum_batch_results(self, function, output_size)

    def __iter__(self) -> Iterator[B]:
        yield from self._resident_batches
        yield from map(self._read_batch, self._spilled_batches)

    def _append_batch(self, batch: B, max_bytes: int) -> None:
        buffers: list[pickle.PickleBuffer] = []
        structure = pickle.dumps(batch, protocol=5, buffer_callback=buffers.append)
        contents = [buffer.raw() for buffer in buffers]
        sizes = [content.nbytes for content in contents]
        with _stores_lock:
            batch_bytes = len(structure) + sum(sizes)
            if batch_bytes + sum(store._resident_bytes for store in _stores) <= max_bytes:
                self._resident_bytes += batch_bytes
                self._resident_batches.append(batch)
                return
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile(dir=get_temp_directory())  # noqa: SIM115 (see finalize)
                weakref.finalize(self, self._file.close)
            self._spilled_batches.append(_SpilledBatch(structure, self._file.tell(), sizes))
            self._file.writelines(contents)
            self._file.flush()
        except OSError:
            raise Error(TEMP_FILE_FAILURE_MESSAGE) from None

    def _read_batch(self, spilled: _SpilledBatch) -> B:
        file: Any = self._file
        buffers = [np.empty(size, np.uint8) for size in spilled.buffer_sizes]
        try:
            with self._file_lock:
                file.seek(spilled.offset)
                sizes = [file.readinto(buffer) for buffer in buffers]
        except OSError:
            raise Error(TEMP_FILE_FAILURE_MESSAGE) from None
        if sizes != spilled.buffer_sizes:
            raise Error(TEMP_FILE_FAILURE_MESSAGE)
        batch: B = pickle.loads(spilled.structure, buffers=buffers)
        return batch
