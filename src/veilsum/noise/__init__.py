"""Exactly sampled integer noise from a cryptographically secure generator. docs/noise.md gives the argument."""

from veilsum.noise.distributions import MAX_SCALE, Gaussian, Laplace, Noise

__all__ = ["MAX_SCALE", "Gaussian", "Laplace", "Noise"]
