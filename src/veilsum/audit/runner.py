"""Audit a study: run every test on each adversary's view of each release, and compare the outcome with its claim."""

import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from veilsum.aggregates.neural.updates import NeuralAggregate
from veilsum.aggregates.privacy_units import PartitionSelection
from veilsum.aggregates.quantiles import ExponentialQuantiles
from veilsum.analyses import joint, registry
from veilsum.audit import adversary, attacks, statistics
from veilsum.audit.adversary import AdversaryView, list_adversary_views, observe_executions
from veilsum.audit.datasets import NeighboringDatasets, SyntheticPopulation
from veilsum.audit.joint import ViewEvidence, audit_joint_plan
from veilsum.audit.report import AuditReport, ReleaseAudit
from veilsum.audit.sensitivity import measure_sensitivities
from veilsum.audit.target import (
    AuditTarget,
    UnauditableError,
    build_default_releases,
    build_target,
    record_step_parameters,
)
from veilsum.config.fitted_model import FittedModel
from veilsum.config.requests import Release
from veilsum.config.schema import StudyConfig
from veilsum.config.validation import error_context
from veilsum.errors import InputError
from veilsum.noise import Laplace
from veilsum.plan import Dataset, Step
from veilsum.protocol.executor import AggregateEvaluator
from veilsum.threats.preview import validate_path

# Membership inference, noise scale, noise reuse in executions, noise reuse in trials, and step-specific attacks.
TESTS_PER_VIEW = 5
MAX_REPORTED_CANARIES = 2

type AuditProgressCallback = Callable[[str, int, int], None]


class _StepAttackOutcome(NamedTuple):
    """The lower bound on ε that an attack on one step established, and the violation that it found."""

    epsilon_bound: float = 0.0
    violation: str | None = None


class ReleaseAuditor:
    """Measure the sensitivity of one release, then attack each adversary's view of it.

    Attributes:
        evidence: What `audit_views` measured under each view.
    """

    def __init__(
        self,
        name: str,
        target: AuditTarget,
        datasets: NeighboringDatasets,
        trained_models: dict[str, FittedModel],
    ) -> None:
        self.evidence: list[ViewEvidence] = []
        self._name = name
        self._target = target
        self._datasets = datasets
        self._step_parameters = record_step_parameters(target, datasets.without_canary, trained_models)
        self._sensitivities = measure_sensitivities(target, datasets, self._step_parameters)
        self._worst_case = self._sensitivities[0]

    def audit_views(self, alpha: float) -> list[ReleaseAudit]:
        """Return one verdict for each view. A correct implementation fails with probability at most `alpha`."""
        views = list_adversary_views(self._target)
        return [self._audit_view(view, alpha / (len(views) * TESTS_PER_VIEW)) for view in views]

    def _audit_view(self, view: AdversaryView, alpha: float) -> ReleaseAudit:
        step_counts = self._target.step_counts
        epsilon = float(view.claim.epsilon)
        delta = float(view.claim.delta)
        runs = observe_executions(self._target, view, self._choose_execution_dataset(), self._step_parameters)
        trials = attacks.run_membership_attack(view, self._worst_case)
        step_outcomes = [self._attack_step(step, delta, alpha / len(step_counts)) for step in step_counts]
        lower_bound = max(
            statistics.bound_epsilon_from_scores(trials.absent_scores, trials.present_scores, delta, alpha),
            *(outcome.epsilon_bound for outcome in step_outcomes),
        )
        scales = adversary.bound_noise_scales(step_counts, trials.magnitudes, runs, alpha)
        shifts = adversary.compute_shifts(view, scales)
        noise_epsilon = adversary.compute_noise_epsilon(view, step_counts, shifts)
        self.evidence.append(ViewEvidence(view, replace(trials, runs=[]), shifts))
        reuse_dimensions = dict.fromkeys(
            adversary.detect_noise_reuse(runs, alpha) + adversary.detect_noise_reuse(trials.runs, alpha)
        )

        violations = adversary.describe_excess_epsilon(epsilon, lower_bound, noise_epsilon)
        canary_violations = [
            sensitivity.violation for sensitivity in self._sensitivities if sensitivity.violation
        ]
        violations += canary_violations[:MAX_REPORTED_CANARIES]
        if reuse_dimensions:
            violations.append(
                f"Noise is reused or biased: it is correlated between {', '.join(reuse_dimensions)}."
            )
        violations += [outcome.violation for outcome in step_outcomes if outcome.violation]
        return ReleaseAudit(
            release=self._name,
            view=view.name,
            epsilon=epsilon,
            delta=delta,
            rho=float(view.claim.rho) or None,
            lower_bound=lower_bound,
            noise_epsilon=noise_epsilon,
            trials=len(trials.present_scores),
            canary=self._worst_case.canary,
            reached=self._worst_case.compute_fraction_reached(step_counts),
            guessed=trials.accuracy,
            guessed_unprotected=trials.noiseless_accuracy,
            faults=tuple(dict.fromkeys(violations)),
        )

    def _choose_execution_dataset(self) -> Dataset:
        """Return a dataset whose exact sums are deterministic, so that the noise can be isolated."""
        # Partition selection and the sampling of examples are random, except on an empty dataset.
        selects_partitions = any(
            isinstance(step.aggregate, PartitionSelection) for step in self._target.step_counts
        )
        if selects_partitions or self._target.is_neural:
            return self._datasets.empty
        if self._worst_case.violation:
            return self._datasets.without_canary
        return self._datasets.with_canary[self._worst_case.canary]()

    def _attack_step(self, step: Step, delta: float, alpha: float) -> _StepAttackOutcome:
        """Run the attack that is specific to the mechanism of `step`, if it does more than add noise."""
        match step.aggregate, step.noise:
            case ExponentialQuantiles() as aggregate, Laplace() as noise:
                bound = attacks.bound_quantile_epsilon(
                    aggregate, noise, int(self._worst_case.norms[step]), alpha
                )
                step_epsilon = float(aggregate.l1_sensitivity / noise.scale)
                violation = (
                    f"Quantile selection shows ε ≥ {bound:.3g}, above its share of {step_epsilon:.3g}."
                )
                return _StepAttackOutcome(bound, violation if bound > step_epsilon else None)
            case PartitionSelection() as selection, Laplace() as noise:
                if attacks.selects_singletons_too_often(selection, noise, delta, alpha):
                    return _StepAttackOutcome(
                        violation="Groups of one person are selected more often than δ allows."
                    )
        if isinstance(step.aggregate, NeuralAggregate) and step.aggregate.sampling_rate < 1:
            evaluator = AggregateEvaluator(self._datasets.baseline, self._target.config.networks)
            if attacks.samples_too_often(step.aggregate, evaluator, self._step_parameters[0], alpha):
                return _StepAttackOutcome(
                    violation="Examples are sampled more often than the accountant assumes."
                )
        return _StepAttackOutcome()


def run(
    path: str | os.PathLike[str], *, confidence: float = 0.9999, progress: AuditProgressCallback | None = None
) -> AuditReport:
    """Attack each release of a study on synthetic data. This reads no data or ledger, and writes nothing.

    Args:
        path: The study file.
        confidence: The minimum probability that a correct implementation passes the whole audit.
        progress: A function to call with the name of the current task, the number of completed tasks and the total.

    Returns:
        The verdict on each release, and the outcomes of the example attacks.

    Raises:
        InputError: If the study file, one of its releases or `confidence` is invalid.
    """
    study_path = validate_path(path)
    if not (isinstance(confidence, float) and 0.5 <= confidence <= 1 - 1e-12):
        raise InputError(
            f"confidence is {confidence!r:.40}, but must be from 0.5 to 1 − 1e-12, such as 0.9999."
        )
    report_progress = progress or (lambda *_: None)
    study_config = registry.load_study_config(study_path)
    config = study_config
    if not (config.releases or config.columns):
        config = attacks.build_clinic_config(config)
    releases = config.releases or build_default_releases(config)
    targets = {name: _plan_target(config, name, release) for name, release in releases.items()}

    population = SyntheticPopulation(config)
    trained_models: dict[str, FittedModel] = {}
    verdicts: list[ReleaseAudit] = []
    joint_evidence = []
    has_joint_plan = any(release.request.is_joint for release in releases.values())
    alpha = (1 - confidence) / (len(targets) + has_joint_plan)
    task_count = len(targets) + 1
    for completed_count, (name, target) in enumerate(targets.items()):
        report_progress(name, completed_count, task_count)
        try:
            if isinstance(target, UnauditableError):
                raise target
            auditor = ReleaseAuditor(name, target, population.build_neighbors(target.plan), trained_models)
            verdicts += auditor.audit_views(alpha)
            if target.plan.allocation:
                joint_evidence.append(auditor.evidence)
        except (UnauditableError, InputError) as error:
            trust_model = releases[name].request.trust or config.trust.model
            reason = str(error)
            if config.tables and isinstance(error, InputError):
                reason = "It reads a table other than the main one, for which the audit generates no rows."
            verdicts.append(ReleaseAudit(release=name, view=trust_model, reason=reason))
    if joint_evidence:
        verdicts += audit_joint_plan(config, joint_evidence, alpha)

    report_progress("demonstrations", task_count - 1, task_count)
    outcomes = (
        attacks.demonstrate_differencing(config),
        attacks.demonstrate_membership(verdicts),
        attacks.demonstrate_reconstruction(config),
    )
    report_progress("demonstrations", task_count, task_count)
    return AuditReport(
        study=config.name,
        confidence=confidence,
        verdicts=tuple(verdicts),
        demonstrations=tuple(outcome for outcome in outcomes if outcome is not None),
        notes=tuple(_list_notes(study_config)),
    )


def _plan_target(config: StudyConfig, name: str, release: Release) -> AuditTarget | UnauditableError:
    """Return the target or the reason to skip it. An invalid release raises `InputError` before any attack runs."""
    release = joint.attach_allocation(config, release, ())
    try:
        with error_context(f"[releases.{name}]"):
            return build_target(config, release)
    except UnauditableError as error:
        return error


def _list_notes(config: StudyConfig) -> Iterator[str]:
    if not config.releases:
        yield "The study declares no releases, so default releases were audited."
    if config.enclave and config.enclave.policy.simulated:
        yield "The enclave is simulated. A pass shows that its noise is correct, not that any hardware protects it."
    untested = ["the ledger", "file readers"]
    if config.source.url or any(site.source.url for site in config.sites):
        untested.append("aggregation in the database")
    if config.sites:
        untested += ["masking", "the network"]
    if config.enclave:
        untested.append("attestation")
    yield f"Not tested: {', '.join(untested)} and timing."
