"""Compare the enclave's error with `central`, its time with `distributed`, and its memory with the estimate."""

import functools
import math
import tracemalloc
from collections.abc import Iterator
from unittest import mock

import numpy as np

import veilsum
from benchmarks.harness import Row, measure_cpu_seconds
from benchmarks.studies import open_temporary_study as open_study
from veilsum.protocol.enclave import Enclave, estimate_step_bytes

ENCLAVE_TRUST = 'model = "enclave"'
SITE_COUNT = 5
GROUP_COUNT = 50_000
# The number of sites and the [trust] table of each trust model.
TRUST_MODELS = {"central": (0, ""), "enclave": (SITE_COUNT, ENCLAVE_TRUST), "distributed": (SITE_COUNT, "")}


def run() -> Iterator[Row]:
    yield measure_error()
    yield from measure_time(2000)
    yield from measure_time(200_000)
    yield measure_memory()


def measure_error() -> Row:
    """Return the RMSE of grouped sums whose exact values are 0, under each trust model."""
    columns = f"g = {{ values = {list(range(GROUP_COUNT))} }}\nx = {{ min = -1, max = 1 }}"
    rmse = {}
    for model, (site_count, trust) in TRUST_MODELS.items():
        with open_study(columns, {"g": np.zeros(5), "x": np.zeros(5)}, site_count, trust=trust) as study:
            sums = [study.query("SELECT SUM(x) AS x FROM data GROUP BY g", 1).columns["x"] for _ in range(4)]
        rmse[model] = math.sqrt(np.mean(np.square(sums)))
    return Row(
        "RMSE of a sum, ε = 1, five sites",
        f"enclave {rmse['enclave']:.3f}",
        f"central {rmse['central']:.3f}; distributed {rmse['distributed']:.3f}",
        f"{rmse['enclave'] / rmse['central']:.3f}x central's",
    )


def measure_time(row_count: int) -> Iterator[Row]:
    """Yield the CPU time of a query and of a model on `row_count` synthetic rows."""
    rng = np.random.default_rng(0)
    frame = {
        "x": rng.normal(size=row_count),
        "z": rng.normal(size=row_count),
        "y": rng.integers(0, 2, row_count),
    }
    columns = "x = { min = -4, max = 4 }\nz = { min = -4, max = 4 }\ny = { values = [0, 1] }"
    with (
        open_study(columns, frame, SITE_COUNT, trust=ENCLAVE_TRUST) as enclave_study,
        open_study(columns, frame, SITE_COUNT) as distributed_study,
    ):
        for name, workload in {"query": _run_query, "model": _train_model}.items():
            enclave_seconds = measure_cpu_seconds(functools.partial(workload, enclave_study), 15)
            distributed_seconds = measure_cpu_seconds(functools.partial(workload, distributed_study), 15)
            yield Row(
                f"{name}, {row_count:,} rows, five sites",
                f"enclave {enclave_seconds * 1e3:.1f} ms",
                f"distributed {distributed_seconds * 1e3:.1f} ms",
                f"{enclave_seconds / distributed_seconds:.2f}x its time",
            )


def measure_memory() -> Row:
    """Return the enclave's peak memory while it handles one message, including the message."""
    peak_bytes = 0
    handle_message = Enclave.handle_message

    def handle_with_tracing(enclave: Enclave, message: bytes) -> bytes:
        nonlocal peak_bytes
        tracemalloc.start()
        reply = handle_message(enclave, message)
        peak_bytes = max(peak_bytes, len(message) + tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        return reply

    columns = "\n".join(f"{name} = {{ values = {list(range(499))} }}" for name in "ab")
    with (
        mock.patch.object(Enclave, "handle_message", handle_with_tracing),
        open_study(columns, {"a": np.zeros(5), "b": np.zeros(5)}, SITE_COUNT, trust=ENCLAVE_TRUST) as study,
    ):
        study.query("SELECT COUNT(*) FROM data GROUP BY a, b", 1)
    estimated_bytes = estimate_step_bytes(500**2, 0, SITE_COUNT)
    return Row(
        "memory for 250,000 cells from five sites",
        f"{peak_bytes / 1e6:.0f} MB",
        f"estimate {estimated_bytes / 1e6:.0f} MB",
    )


def _run_query(study: veilsum.Study) -> None:
    study.query("SELECT y, AVG(x) FROM data GROUP BY y", 1)


def _train_model(study: veilsum.Study) -> None:
    study.train("logistic", target="y", features=["x", "z"], epsilon=1, delta=1e-7)
