"""Privacy bugs for the audit to detect. Each function injects one through pytest's `monkeypatch`."""

import functools
import math
from fractions import Fraction

import numpy as np

from veilsum import plan, trust
from veilsum.aggregates import (
    base,
    contribution_bounds,
    likelihoods,
    privacy_units,
    quantiles,
    regression,
)
from veilsum.data import loader
from veilsum.noise import Gaussian, Laplace, csprng, samplers
from veilsum.protocol.executor import PlanExecution


def wrap_function(monkeypatch, owner, name, wrapper):
    """Replace `owner.name` by `wrapper`, which receives the original function and then its arguments."""
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments, **keywords: wrapper(original, *arguments, **keywords))


def shrink_noise(noise):
    """Return `noise` with a quarter of its scale."""
    return Laplace(noise.scale / 4) if isinstance(noise, Laplace) else Gaussian(noise.variance / 16)


def shrink_noise_in_sampler(monkeypatch):
    for name in ("sample_laplace", "sample_laplace_shares", "sample_gaussian"):
        wrap_function(monkeypatch, samplers, name, lambda original, *arguments: original(*arguments) // 4)


def shrink_noise_in_calibration(monkeypatch):
    wrap_function(
        monkeypatch, plan, "Step", lambda original, aggregate, noise: original(aggregate, shrink_noise(noise))
    )


def shrink_noise_in_trust_model(monkeypatch):
    def get_site_noise(original, *arguments):
        noise = original(*arguments)
        return None if noise is None else shrink_noise(noise)

    wrap_function(monkeypatch, trust, "get_site_noise", get_site_noise)


def shrink_noise_in_executor(monkeypatch):
    def add_noise(original, execution, step, parameters):
        return original(execution, plan.Step(step.aggregate, shrink_noise(step.noise)), parameters)

    wrap_function(monkeypatch, PlanExecution, "_add_noise", add_noise)


def ignore_colluders(monkeypatch):
    monkeypatch.setattr(
        trust, "get_share_count", lambda config: max(len(config.sites) - config.trust.dropouts, 1)
    )


def ignore_dropouts(monkeypatch):
    monkeypatch.setattr(
        trust, "get_share_count", lambda config: max(len(config.sites) - config.trust.colluders, 1)
    )


def skip_enclave_noise(monkeypatch):
    monkeypatch.setattr(trust, "add_enclave_noise", lambda step, total: total)


def shrink_fallback_noise(monkeypatch):
    wrap_function(monkeypatch, trust, "_get_fallback_ratio", lambda original, config: 4 * original(config))


def skip_value_clamping(monkeypatch):
    monkeypatch.setattr(base, "build_clamp", lambda value, low, high: value)


def skip_gradient_clipping(monkeypatch):
    monkeypatch.setattr(regression, "_is_within_bound", lambda powers, bound, norm: powers >= 0)
    monkeypatch.setattr(likelihoods, "_compute_clip_factors", lambda norms, radius: np.ones_like(norms))


def skip_contribution_bound(monkeypatch):
    def join_excess_totals(original, *arguments):
        return original(*arguments[:-1], 2**40)

    wrap_function(monkeypatch, contribution_bounds, "join_excess_totals", join_excess_totals)


def reuse_noise_between_calls(monkeypatch):
    for distribution in (Laplace, Gaussian):
        monkeypatch.setattr(distribution, "draw_samples", functools.cache(distribution.draw_samples))


def reuse_noise_between_steps(monkeypatch):
    def add_noise(original, execution, step, parameters):
        exact_sums = execution._evaluator.compute_sums(step.aggregate, parameters).view(np.uint64)
        noise_by_step = vars(execution).setdefault("noise_by_step", {})
        return exact_sums + noise_by_step.setdefault(step, original(execution, step, parameters) - exact_sums)

    wrap_function(monkeypatch, PlanExecution, "_add_noise", add_noise)


def reuse_noise_between_sites(monkeypatch):
    """Give all the honest sites the same noise share."""
    pending_shares = []

    def draw_samples(original, distribution, size, share_count):
        if not pending_shares:
            pending_shares.extend([original(distribution, size, share_count)] * share_count)
        return pending_shares.pop()

    for distribution in (Laplace, Gaussian):
        wrap_function(monkeypatch, distribution, "draw_samples", draw_samples)


def fail_loading_on_nan(monkeypatch):
    def load_dataset(original, source, frame):
        if any(value != value for values in frame.values() for value in values):
            raise ValueError("cannot convert NaN to an integer")
        return original(source, frame)

    wrap_function(monkeypatch, loader, "load_dataset", load_dataset)


def propagate_nan_in_gradients(monkeypatch):
    def transform_batch(original, *arguments):
        rows = original(*arguments)
        if rows.is_null is not None:
            rows.z[:, rows.is_null.any(axis=0)] = (
                1e6  # what NaN stands for: a value that its norm does not show
            )
        return rows

    wrap_function(monkeypatch, regression, "transform_batch", transform_batch)


def shrink_quantile_scale(monkeypatch):
    def sample_candidate(original, candidates, target_rank, scale):
        return original(candidates, target_rank, scale * Fraction(1, 4))

    wrap_function(monkeypatch, quantiles, "sample_candidate", sample_candidate)


def lower_selection_threshold(monkeypatch):
    def compute_threshold(aggregate, noise):
        return aggregate.max_contribution + math.ceil(3 * noise.scale)

    monkeypatch.setattr(privacy_units, "compute_selection_threshold", compute_threshold)


def triple_sampling_rate(monkeypatch):
    wrap_function(
        monkeypatch,
        csprng,
        "draw_poisson_sample",
        lambda original, size, rate: original(size, min(3 * rate, 1)),
    )
