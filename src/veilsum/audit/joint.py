"""Audit a joint plan as a whole: its releases together must stay within their one charge.

Each release can pass its own audit while the shares add up to too much. So the adversary adds the likelihood ratios of
all releases, and the measured noise scales of all steps are composed, without `veilsum.accounting`.
"""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
lazy from scipy import special

from veilsum.accounting import PrivacyCost
from veilsum.audit import adversary, statistics
from veilsum.audit.adversary import FALLBACK_VIEW_NAME, AdversaryView
from veilsum.audit.attacks import MembershipTrials
from veilsum.audit.report import JOINT_PLAN_NAME, ReleaseAudit
from veilsum.config.schema import StudyConfig
from veilsum.noise import Gaussian
from veilsum.plan import Step

_LOSS_GRID_SIZE = 2**14


class ViewEvidence(NamedTuple):
    """What the audit of one release measured under one view.

    Attributes:
        view: The adversary's view.
        trials: The outcome of membership inference.
        shifts: The sensitivity of each step of the plan, over an upper bound on its noise scale.
    """

    view: AdversaryView
    trials: MembershipTrials
    shifts: dict[Step, float]


def audit_joint_plan(
    config: StudyConfig, evidence_by_release: Sequence[Sequence[ViewEvidence]], alpha: float
) -> list[ReleaseAudit]:
    """Return the verdict on the releases together, and another for a compromised enclave if any of them is layered.

    Args:
        config: The study.
        evidence_by_release: For each audited release of the joint plan, the evidence under each of its views.
        alpha: The maximum probability that the joint attacks fail a correct implementation.
    """
    allocation = evidence_by_release[0][0].view.plan.allocation
    assert allocation is not None
    main_views = [views[0] for views in evidence_by_release]
    verdicts = [_audit_view(config, config.trust.model, allocation.cost, main_views, alpha / 2)]
    fallback_views = [views[-1] for views in evidence_by_release]
    for evidence in fallback_views:
        if evidence.view.name == FALLBACK_VIEW_NAME:
            return [
                *verdicts,
                _audit_view(config, FALLBACK_VIEW_NAME, evidence.view.claim, fallback_views, alpha / 2),
            ]
    return verdicts


def _audit_view(
    config: StudyConfig, view_name: str, cost: PrivacyCost, evidence: Sequence[ViewEvidence], alpha: float
) -> ReleaseAudit:
    claim = cost.with_implied_epsilon(config.budget)
    epsilon = float(claim.epsilon)
    delta = float(claim.delta)
    trial_count = min(len(item.trials.present_scores) for item in evidence)
    absent_scores = np.sum([item.trials.absent_scores[:trial_count] for item in evidence], axis=0)
    present_scores = np.sum([item.trials.present_scores[:trial_count] for item in evidence], axis=0)
    lower_bound = statistics.bound_epsilon_from_scores(absent_scores, present_scores, delta, alpha)
    noise_epsilon = _compute_noise_epsilon(config, claim, evidence)
    return ReleaseAudit(
        release=JOINT_PLAN_NAME,
        view=view_name,
        epsilon=epsilon,
        delta=delta,
        rho=float(claim.rho) or None,
        lower_bound=lower_bound,
        noise_epsilon=noise_epsilon,
        trials=trial_count,
        faults=tuple(adversary.describe_excess_epsilon(epsilon, lower_bound, noise_epsilon)),
    )


def _compute_noise_epsilon(
    config: StudyConfig, claim: PrivacyCost, evidence: Sequence[ViewEvidence]
) -> float:
    """Return a lower bound on the ε that the accountant must charge for steps with the measured noise."""
    squared_gaussian_shift = 0.0
    laplace_shifts = []
    for item in evidence:
        for step, count in Counter(item.view.plan.steps).items():
            shift = item.shifts[step]
            if claim.rho:
                squared_gaussian_shift += count * shift**2
            elif isinstance(step.noise, Gaussian):
                # Sampled steps are at least as revealing as steps with their mean shift.
                squared_gaussian_shift += count * (shift * step.aggregate.sampling_rate) ** 2
            else:
                laplace_shifts += [shift] * count
    if claim.rho:
        return adversary.convert_shift_to_epsilon(squared_gaussian_shift, config.budget)
    if not claim.delta:
        return math.fsum(laplace_shifts)
    return _compose_steps(math.sqrt(squared_gaussian_shift), laplace_shifts, float(claim.delta))


def _compose_steps(gaussian_shift: float, laplace_shifts: Sequence[float], delta: float) -> float:
    """Return a lower bound on the ε of the steps at `delta`.

    The privacy loss of a Laplace step is its shift with probability at least 1/2, and never below minus its shift.
    Losses are rounded down to a grid.
    """
    gaussian_epsilon = statistics.compute_gaussian_epsilon(gaussian_shift, delta)
    total_shift = math.fsum(laplace_shifts)
    if not total_shift:
        return gaussian_epsilon
    spacing = 2 * total_shift / _LOSS_GRID_SIZE
    masses = np.zeros(_LOSS_GRID_SIZE + 1)
    masses[0] = 1
    for shift in laplace_shifts:
        masses = (masses + np.roll(masses, int(2 * shift / spacing))) / 2
    losses = np.flatnonzero(masses) * spacing - total_shift
    masses = masses[masses > 0]
    mu = max(gaussian_shift, 1e-12)
    low = 0.0
    high = gaussian_epsilon + total_shift
    for _ in range(50):
        epsilon = (low + high) / 2
        gaps = epsilon - losses
        second_terms = np.exp(np.minimum(gaps + special.log_ndtr(-gaps / mu - mu / 2), 0))
        if masses @ (special.ndtr(-gaps / mu + mu / 2) - second_terms) > delta:
            low = epsilon
        else:
            high = epsilon
    return low
