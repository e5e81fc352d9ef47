"""Measure how much one canary changes each step's exact sums, through the real loading, clipping and aggregation."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from veilsum.aggregates.regression import RegressionStep, Statistic
from veilsum.audit.datasets import DatasetFactory, NeighboringDatasets
from veilsum.audit.target import AuditTarget, UnauditableError
from veilsum.noise import Gaussian
from veilsum.plan import Aggregate, BoundedValues, Float64Array, Step
from veilsum.protocol.executor import AggregateEvaluator

UNBOUNDED_SENSITIVITY = 2.0**56  # Represents a failure or an invalid sum, which no noise can hide.


@dataclass(frozen=True)
class EmpiricalSensitivity:
    """The largest change that one canary causes at one site.

    Attributes:
        canary: The name of the canary.
        norms: The change at each step: its L2 norm for Gaussian noise, and otherwise its L1 norm.
        violation: A description of the violation, if the canary exceeds a bound or causes an error.
    """

    canary: str
    norms: dict[Step, float]
    violation: str | None = None

    def compute_fraction_reached(self, step_counts: Counter[Step]) -> float:
        """Return the change as a fraction of the planned sensitivity, averaged over the steps."""
        total = sum(
            count * self.norms[step] / get_planned_sensitivity(step) for step, count in step_counts.items()
        )
        return total / step_counts.total()


class _Probe(NamedTuple):
    """Parameters for an aggregate, and its output on the dataset without a canary."""

    parameters: Float64Array
    baseline_output: BoundedValues


def get_planned_sensitivity(step: Step) -> float:
    """Return the bound on one privacy unit's contribution at one site, in the norm that the step's noise uses."""
    aggregate = step.aggregate
    is_gaussian = isinstance(step.noise, Gaussian)
    bound = math.sqrt(aggregate.l2_sensitivity_squared) if is_gaussian else aggregate.l1_sensitivity
    return aggregate.contributions_per_unit * bound


@np.errstate(all="ignore")
def measure_sensitivities(
    target: AuditTarget, datasets: NeighboringDatasets, step_parameters: Sequence[Float64Array]
) -> list[EmpiricalSensitivity]:
    """Return the sensitivity that each canary reaches, largest first.

    Raises:
        UnauditableError: If no canary changes any sum.
    """
    evaluator = AggregateEvaluator(datasets.without_canary, target.config.networks)
    probes = {
        aggregate: [
            _Probe(parameters, evaluator.compute_bounded_values(aggregate, parameters))
            for parameters in _list_test_parameters(target, aggregate, step_parameters)
        ]
        for aggregate in dict.fromkeys(step.aggregate for step in target.step_counts)
    }
    sensitivities = [
        _measure_canary(target, name, load, probes) for name, load in datasets.with_canary.items()
    ]
    sensitivities.sort(key=lambda sensitivity: -sensitivity.compute_fraction_reached(target.step_counts))
    if not sensitivities[0].compute_fraction_reached(target.step_counts):
        raise UnauditableError("No synthetic person contributed to it. Its filter may be too narrow.")
    return sensitivities


def _list_test_parameters(
    target: AuditTarget, aggregate: Aggregate, step_parameters: Sequence[Float64Array]
) -> list[Float64Array]:
    """Return the estimator's first and last parameters, and some that only a malicious coordinator would send."""
    size = aggregate.parameter_count
    if not size or aggregate.is_selection:
        return [np.zeros(size)]
    sent = [
        parameters
        for parameters, step in zip(step_parameters, target.plan.steps, strict=False)
        if step.aggregate == aggregate
    ]
    random_values = np.random.default_rng(0).normal(size=size)
    nan_values = np.full(size, math.nan)
    if target.is_neural:
        return [*sent[:1], random_values, nan_values]
    first_and_last = sent if len(sent) <= 2 else [sent[0], sent[-1]]
    if isinstance(aggregate, RegressionStep):  # Its first parameter selects one of several statistics.
        first_and_last = list({parameters[0]: parameters for parameters in sent}.values())
        # A model that classifies a canary correctly has no gradient for it. The negated model then has one.
        first_and_last += [
            np.append(parameters[0], -parameters[1:])
            for parameters in first_and_last
            if parameters[0] == Statistic.GRADIENT
        ]
    return [*first_and_last, np.ones(size), random_values, 1e6 * np.abs(random_values), nan_values]


def _measure_canary(
    target: AuditTarget, name: str, load_dataset: DatasetFactory, probes: Mapping[Aggregate, list[_Probe]]
) -> EmpiricalSensitivity:
    max_distances = {}
    try:
        evaluator = AggregateEvaluator(load_dataset(), target.config.networks)
        for aggregate, aggregate_probes in probes.items():
            distances = [
                _compute_distances(
                    probe.baseline_output, evaluator.compute_bounded_values(aggregate, probe.parameters)
                )
                for probe in aggregate_probes
            ]
            max_distances[aggregate] = np.max(distances, axis=0)
    except Exception as error:  # noqa: BLE001 - any error that occurs only with the canary reveals it
        violation = (
            f"A person {name} makes the release fail ({type(error).__name__}), which reveals their presence."
        )
        return EmpiricalSensitivity(name, dict.fromkeys(target.step_counts, UNBOUNDED_SENSITIVITY), violation)

    norms = {}
    for step in target.step_counts:
        l1_distance, l2_distance = max_distances[step.aggregate]
        norms[step] = float(l2_distance if isinstance(step.noise, Gaussian) else l1_distance)
    max_ratio = max(norm / get_planned_sensitivity(step) for step, norm in norms.items())
    if max_ratio > 1 + 1e-9:
        violation = f"A person {name} changes a sum by {max_ratio:,.4g} times its planned sensitivity."
        return EmpiricalSensitivity(name, norms, violation)
    return EmpiricalSensitivity(name, norms)


def _compute_distances(before: BoundedValues, after: BoundedValues) -> tuple[float, float]:
    """Return the L1 and L2 distances. NaN or a change of shape counts as `UNBOUNDED_SENSITIVITY`."""
    if isinstance(before, Mapping) and isinstance(after, Mapping):
        differences = np.array(
            [after.get(key, 0) - before.get(key, 0) for key in {*before, *after}], np.float64
        )
    elif np.shape(np.asarray(before)) == np.shape(np.asarray(after)):
        differences = np.subtract(np.asarray(after), np.asarray(before)).astype(np.float64)
    else:
        return UNBOUNDED_SENSITIVITY, UNBOUNDED_SENSITIVITY
    magnitudes = np.minimum(
        np.abs(np.nan_to_num(differences, nan=UNBOUNDED_SENSITIVITY)), UNBOUNDED_SENSITIVITY
    )
    l1_distance = min(float(magnitudes.sum()), UNBOUNDED_SENSITIVITY)
    l2_distance = min(float(np.linalg.norm(magnitudes)), UNBOUNDED_SENSITIVITY)
    return l1_distance, l2_distance
