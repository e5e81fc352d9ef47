"""The speed of the public noise functions, compared with PyDP's secure noise and NumPy's insecure noise."""

from collections.abc import Callable, Iterator
from fractions import Fraction
from functools import partial

import numpy as np

from benchmarks.harness import BENCHMARK_DIRECTORY, Row, measure_cpu_seconds, run_peer
from veilsum.noise import Gaussian, Laplace
from veilsum.noise.mechanisms import gaussian, laplace

MECHANISMS = {"Laplace": laplace, "Gaussian": partial(gaussian, delta=1e-6)}


def run() -> Iterator[Row]:
    pydp_rates = run_peer("pydp", ["python-dp==1.1.5"], BENCHMARK_DIRECTORY / "peers" / "pydp_noise.py")
    for size, epsilon in (2_000_000, 1), (2_000_000, 0.01), (20_000_000, 1), (1000, 1):
        values = np.random.default_rng(0).normal(165, 8, size)
        numpy_rate = size / _measure_call_seconds(partial(_add_insecure_noise, values, epsilon), size)
        for name, mechanism in MECHANISMS.items():
            rate = size / _measure_call_seconds(partial(mechanism, values, 1, epsilon), size)
            label = f"{name}, {size:,} floats, ε = {epsilon}"
            yield _build_rate_row(label, rate, "insecure numpy.random.laplace", numpy_rate)
            if (size, epsilon) == (2_000_000, 1):
                yield _build_rate_row(label, rate, "PyDP 1.1.5", pydp_rates[name])
    yield from _measure_small_draws()


def _measure_small_draws() -> Iterator[Row]:
    for name, mechanism in MECHANISMS.items():
        seconds = _measure_call_seconds(partial(mechanism, 948.0, 200, 0.5), 1)
        yield Row(f"{name}, one float", f"{seconds * 1e6:.0f} µs")
    for noise in Laplace(Fraction(2**24)), Gaussian(Fraction(2**48)):
        for size, share_count in (1, 1), (100, 1), (1, 4), (100, 4), (100_000, 4):
            portion = "full noise" if share_count == 1 else "one share of four"
            seconds = _measure_call_seconds(partial(noise.draw_samples, size, share_count), size)
            yield Row(f"{type(noise).__name__}, size {size:,}, {portion}", f"{seconds * 1e6:,.0f} µs")


def _add_insecure_noise(values: np.ndarray, epsilon: float) -> np.ndarray:
    return values + np.random.laplace(0, 1 / epsilon, values.size)


def _measure_call_seconds(function: Callable[[], object], size: int) -> float:
    call_count = 200 if size <= 1000 else 1
    return measure_cpu_seconds(lambda: [function() for _ in range(call_count)]) / call_count


def _build_rate_row(label: str, rate: float, peer_name: str, peer_rate: float) -> Row:
    return Row(
        label, f"{rate / 1e6:.1f}M/s", f"{peer_name}: {peer_rate / 1e6:.3g}M/s", f"{rate / peer_rate:.3g}x"
    )
