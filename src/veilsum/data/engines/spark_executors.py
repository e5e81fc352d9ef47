"""Batches of rows on Spark's executors, which compute a model's sums. Only those sums reach the driver.

Each batch is one pickled cell of a locally checkpointed data frame. Spark never recomputes a checkpoint, so all steps
see the same rows, and a step fails if an executor is lost. The pickles stay within the data owner's own cluster.
"""

import functools
import importlib.metadata
import pickle
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import numpy as np
import pyarrow
from numpy.typing import NDArray
from pyspark.sql import DataFrame, SparkSession

from veilsum.aggregates.row_batches import (
    BlockSplitter,
    RowBatches,
    apply_to_batch,
    convert_record_batch,
    sum_batch_results,
)
from veilsum.errors import QueryError
from veilsum.plan import Int64Array

_PAYLOAD_COLUMN = "payload"
_PAYLOAD_SCHEMA = f"{_PAYLOAD_COLUMN} binary"


class JobRunner(Protocol):
    """Calls a function that runs a Spark job, and replaces its errors, which may quote a row."""

    def __call__[T](self, job: Callable[[], T], /) -> T: ...


class ExecutorBatches[B](RowBatches[B]):
    """The `RowBatches` of Spark."""

    def __init__(self, payloads: DataFrame, run_job: JobRunner) -> None:
        self._payloads = run_job(payloads.localCheckpoint)
        self._run_job = run_job

    @staticmethod
    def from_rows[C](
        rows: DataFrame, split_blocks: BlockSplitter[C], run_job: JobRunner
    ) -> ExecutorBatches[C]:
        """Store the batches that `split_blocks` makes from each partition of `rows`."""
        split_partition = functools.partial(_split_partition, split_blocks)
        return ExecutorBatches(run_job(lambda: rows.mapInArrow(split_partition, _PAYLOAD_SCHEMA)), run_job)

    def map_batches[C](self, function: Callable[[B], C]) -> RowBatches[C]:
        map_partition = functools.partial(_map_partition, function)
        payloads = self._run_job(lambda: self._payloads.mapInArrow(map_partition, _PAYLOAD_SCHEMA))
        return ExecutorBatches(payloads, self._run_job)

    def sum_batches(self, function: Callable[[B], NDArray[Any]], output_size: int) -> Int64Array:
        sum_partition = functools.partial(_sum_partition, function, output_size)
        rows = self._run_job(lambda: self._payloads.mapInArrow(sum_partition, _PAYLOAD_SCHEMA).collect())
        return sum_batch_results(rows, lambda row: np.frombuffer(row[0], "<i8"), output_size)


def validate_executors(session: SparkSession) -> None:
    """Raise `QueryError` unless an executor imports the driver's version of veilsum. This reads no row."""
    version = importlib.metadata.version("veilsum")
    try:
        rows = session.range(0, 1, 1, 1).mapInArrow(_report_version, "version string").collect()
    except Exception:  # noqa: BLE001 (a missing interpreter or library is reported as one of many types)
        rows = []
    if [row[0] for row in rows] != [version]:
        raise QueryError(
            f"Spark's executors compute a model's sums, but cannot run veilsum {version}. Install it "
            "with its spark extra on each worker, and set PYSPARK_PYTHON to that Python."
        )


def _report_version(_record_batches: Iterable[Any]) -> Iterator[Any]:
    """Yield the installed version. An executor has to import this module to unpickle the function."""
    yield pyarrow.record_batch({"version": [importlib.metadata.version("veilsum")]})


def _split_partition(split_blocks: BlockSplitter[Any], record_batches: Iterable[Any]) -> Iterator[Any]:
    for batch in split_blocks(map(convert_record_batch, record_batches)):
        yield _build_payload(pickle.dumps(batch, protocol=5))


def _map_partition(function: Callable[[Any], Any], record_batches: Iterable[Any]) -> Iterator[Any]:
    for batch in _load_payloads(record_batches):
        yield _build_payload(pickle.dumps(apply_to_batch(function, batch), protocol=5))


def _sum_partition(
    function: Callable[[Any], NDArray[Any]], output_size: int, record_batches: Iterable[Any]
) -> Iterator[Any]:
    sums = sum_batch_results(_load_payloads(record_batches), function, output_size)
    yield _build_payload(sums.astype("<i8").tobytes())


def _build_payload(content: bytes) -> Any:
    return pyarrow.record_batch({_PAYLOAD_COLUMN: pyarrow.array([content], pyarrow.binary())})


def _load_payloads(record_batches: Iterable[Any]) -> Iterator[Any]:
    for record_batch in record_batches:
        for cell in record_batch.column(0):
            yield pickle.loads(cell.as_buffer())
