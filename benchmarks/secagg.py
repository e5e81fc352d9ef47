"""Secure aggregation compared with Flower's SecAgg+, and the cost to one site as the roster grows."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from benchmarks.harness import BENCHMARK_DIRECTORY, Row, measure_cpu_seconds, run_peer
from veilsum.secagg import Roster, SecAggClient, crypto, simulate
from veilsum.secagg.messages import NONCE_BYTES
from veilsum.secagg.simulation import create_parties, run_rounds

PROJECTED_SITE_COUNT = 500_000
SMALL_VECTOR_SIZE = 1000


class Workload(NamedTuple):
    site_count: int
    vector_size: int
    dropouts: int
    dropped_count: int
    flower_share_count: int
    flower_threshold: int


class SiteCost(NamedTuple):
    seconds: float
    bytes_sent: int
    bytes_received: int


@dataclass
class MeteredClient:
    """A client that records its CPU time and traffic."""

    client: SecAggClient
    seconds: float = 0
    bytes_sent: int = 0
    bytes_received: int = 0

    def handle_message(self, message: bytes) -> bytes:
        start = time.process_time()
        reply = self.client.handle_message(message)
        self.seconds += time.process_time() - start
        self.bytes_sent += len(reply)
        self.bytes_received += len(message)
        return reply


WORKLOADS = [
    Workload(5, 10**6, 1, 0, 5, 4),
    Workload(20, 10**6, 6, 0, 20, 14),
    Workload(100, 10**5, 10, 10, 21, 11),
]


def run() -> Iterator[Row]:
    for workload in WORKLOADS:
        yield from compare_with_flower(workload)
    for dropouts in (0, 1):
        seconds = measure_cpu_seconds(
            partial(measure_site_cost, 5, SMALL_VECTOR_SIZE, dropouts, step_count=100), 2
        )
        yield Row(
            f"100 steps, 5 × {SMALL_VECTOR_SIZE:,} integers, {dropouts} may drop out", f"{seconds:.3f} s"
        )
    for dropouts in (0, 10):
        yield measure_sum_at_bound(dropouts)
    yield from measure_roster_scaling(dropouts=4)


def measure_site_cost(site_count: int, vector_size: int, dropouts: int, step_count: int = 1) -> SiteCost:
    """Return the mean CPU time and the maximum traffic of a site, for a release of 32-bit integers."""
    vector = np.ones(vector_size, np.uint32)
    server, clients = create_parties([lambda step, parameters: vector] * site_count, 1, dropouts)
    metered_clients = {site: MeteredClient(client) for site, client in clients.items()}
    run_rounds(server.open_session(), metered_clients)
    for _ in range(step_count):
        total = run_rounds(server.sum_step(b"", vector_size, np.uint32), metered_clients)
        assert (total.vector == site_count).all()
    return SiteCost(
        seconds=sum(client.seconds for client in metered_clients.values()) / site_count,
        bytes_sent=max(client.bytes_sent for client in metered_clients.values()),
        bytes_received=max(client.bytes_received for client in metered_clients.values()),
    )


def compare_with_flower(workload: Workload) -> Iterator[Row]:
    site_count, vector_size, dropouts, dropped_count, share_count, threshold = workload
    vectors = np.random.default_rng(0).standard_normal((site_count, vector_size), np.float32)
    compute_sum = partial(simulate, vectors, dropouts=dropouts, dropped=range(dropped_count))
    script = BENCHMARK_DIRECTORY / "peers" / "flower_secagg_plus.py"
    flower = run_peer(
        "flower", ["flwr==1.42.0"], script, site_count, vector_size, share_count, threshold, dropped_count
    )

    seconds = measure_cpu_seconds(
        compute_sum, 2
    )  # the peer's script also reports the faster of two runs in one process
    label = f"{site_count} × {vector_size:,} floats, {dropouts} may drop out, {dropped_count} do"
    yield Row(
        label, f"{seconds:.3f} s", f"Flower {flower['seconds']:.2f} s", f"{flower['seconds'] / seconds:.1f}x"
    )
    bytes_sent = measure_site_cost(site_count, vector_size, dropouts).bytes_sent
    yield Row(
        "bytes uploaded per value",
        f"{bytes_sent / vector_size:.3f}",
        f"Flower {flower['uploaded'] / vector_size:.3f}",
    )
    error = np.abs(compute_sum() - vectors[dropped_count:].sum(axis=0, dtype=float)).max()
    yield Row("largest error in the sum", f"{error:.1e}", f"Flower {flower['error']:.1e}")


def measure_sum_at_bound(dropouts: int) -> Row:
    def check_sum() -> None:
        total = simulate(np.full((1100, SMALL_VECTOR_SIZE), 8.0), dropouts=dropouts, dropped=range(dropouts))
        assert (total == 8 * (1100 - dropouts)).all()

    return Row(
        f"1,100 sites at the bound, {dropouts} drop out: exact", f"{measure_cpu_seconds(check_sum, 1):.1f} s"
    )


def measure_roster_scaling(dropouts: int) -> Iterator[Row]:
    label = f"one site's cost, {SMALL_VECTOR_SIZE:,} values, 1 colluder, {dropouts} may drop out"
    for site_count in (10, 100, 1000):
        cost = measure_site_cost(site_count, SMALL_VECTOR_SIZE, dropouts)
        yield build_cost_row(f"{label}: {site_count:,} sites", cost)
    # The degree is constant from here. Only the roster and the list of nonces grow, and a site hashes each once.
    roster = Roster(tuple(site.to_bytes(32, "big") for site in range(PROJECTED_SITE_COUNT)), 1, dropouts)
    nonces = bytes(NONCE_BYTES * PROJECTED_SITE_COUNT)
    hash_seconds = measure_cpu_seconds(
        lambda: crypto.compute_session_digest(crypto.compute_release_digest(roster, b"", b""), (), nonces)
    )
    projected_cost = cost._replace(
        seconds=cost.seconds + hash_seconds,
        bytes_received=cost.bytes_received + NONCE_BYTES * (PROJECTED_SITE_COUNT - site_count),
    )
    yield build_cost_row(f"PROJECTED, not run: {PROJECTED_SITE_COUNT:,} devices", projected_cost)


def build_cost_row(label: str, cost: SiteCost) -> Row:
    traffic = f"{cost.bytes_sent / 1e3:,.1f} kB up, {cost.bytes_received / 1e3:,.1f} kB down"
    return Row(label, f"{cost.seconds * 1e3:.1f} ms, {traffic}")
