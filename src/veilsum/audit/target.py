"""The releases to audit, each with its real plan and the step parameters that its real estimator sends."""

import contextlib
import datetime
from collections import Counter
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property

import numpy as np
from msgspec.structs import replace

from veilsum.accounting import PrivacyCost
from veilsum.aggregates.neural.updates import NeuralAggregate
from veilsum.analyses import joint
from veilsum.analyses.neural.planner import NeuralRequest
from veilsum.analyses.query.parser import QueryRequest
from veilsum.analyses.regression.evaluation import EvaluationRequest
from veilsum.config.fitted_model import FittedModel
from veilsum.config.overrides import list_placeholder_bounds
from veilsum.config.requests import Release
from veilsum.config.schema import StudyConfig, TrustConfig
from veilsum.errors import Error, InputError
from veilsum.ledger import Charge, Ledger, LedgerEntry
from veilsum.plan import Dataset, Float64Array, NoisyAggregate, Plan, Step
from veilsum.protocol.executor import PlanExecution

# The number of steps that the audit runs through the executor.
MAX_EXECUTED_STEPS = 128
MAX_EXECUTED_NEURAL_STEPS = 2


class UnauditableError(Error):
    """A valid release cannot be audited on this machine. The message gives the reason."""


class _NullLedger(Ledger, frozen=True):
    """A ledger that accepts every charge and stores nothing, because synthetic data has no budget."""

    def add_charge(self, charge: Charge, *_: object, **__: object) -> LedgerEntry:
        return LedgerEntry(0, datetime.datetime.now(datetime.UTC), charge)


@dataclass(frozen=True)
class AuditTarget:
    """A release under audit, and its plan."""

    config: StudyConfig
    release: Release
    plan: Plan

    @property
    def is_neural(self) -> bool:
        return isinstance(self.plan.steps[0].aggregate, NeuralAggregate)

    @property
    def executed_step_count(self) -> int:
        return min(len(self.plan.steps), MAX_EXECUTED_NEURAL_STEPS if self.is_neural else MAX_EXECUTED_STEPS)

    @cached_property
    def step_counts(self) -> Counter[Step]:
        """The number of times that each distinct step occurs in the plan."""
        return Counter(self.plan.steps)

    def start_execution(self, config: StudyConfig, dataset: Dataset) -> PlanExecution:
        """Return a data owner's execution of the plan under `config`, which charges no budget."""
        ledger = Ledger.from_config(config)
        return PlanExecution(
            config, self.release, self.plan, dataset, _NullLedger(ledger.path, ledger.policy)
        )


def build_default_releases(config: StudyConfig) -> dict[str, Release]:
    """Return a count and, if a column has bounds, a mean, for a study that declares no releases."""
    budget = config.budget
    if budget.rho:
        cost = PrivacyCost(rho=min(budget.rho, Decimal("0.5")))
    else:
        cost = PrivacyCost(min(budget.epsilon, Decimal(1)))
    expressions = {"a count": "COUNT(*)"}
    for column in config.columns.values():
        if column.bounds and not column.max_total:
            escaped_name = column.name.replace('"', '""')
            expressions[f"a mean of {column.name}"] = f'AVG("{escaped_name}")'
            break
    return {
        name: Release(QueryRequest(sql=f"SELECT {expression} FROM data", cost=cost))
        for name, expression in expressions.items()
    }


def build_target(config: StudyConfig, release: Release) -> AuditTarget:
    """Plan `release`, with placeholders for estimated bounds. That is valid because noise scales with any bounds."""
    request = release.request
    placeholders = list_placeholder_bounds(config, request)
    if len(placeholders) != len(request.using):
        raise UnauditableError(
            "It uses bounds from a release that the study does not declare, and an audit does not read the ledger."
        )
    release = replace(release, found_bounds=tuple(placeholders))
    try:
        plan, _ = joint.plan_release(config, release)
    except InputError as error:
        if isinstance(
            request, NeuralRequest
        ):  # PyTorch or the network's file may be installed only at the sites.
            raise UnauditableError(str(error)) from None
        raise
    return AuditTarget(config, release, plan)


def record_step_parameters(
    target: AuditTarget, dataset: Dataset, trained_models: dict[str, FittedModel]
) -> list[Float64Array]:
    """Run the release's estimator on `dataset`, and return the parameters that it sends for each executed step.

    A model that the release trains is added to `trained_models`, for a later evaluation to use.
    """
    request = target.release.request
    if isinstance(request, EvaluationRequest) and isinstance(request.model, str):
        request = replace(request, model=trained_models.get(request.model, request.model))
    execution = target.start_execution(replace(target.config, trust=TrustConfig(), sites=()), dataset)
    recorded: list[Float64Array] = []

    def run_step(parameters: Float64Array) -> NoisyAggregate:
        step_index = len(recorded)
        if step_index == target.executed_step_count:
            raise StopIteration
        recorded.append(np.array(parameters, np.float64))
        return execution.compute_noisy_total(step_index, recorded[step_index])

    # An estimator is post-processing. If it stops early or fails, a coordinator could still request the other steps.
    with contextlib.suppress(Exception), np.errstate(all="ignore"):
        _, estimator = joint.plan_release(target.config, replace(target.release, request=request))
        answer = estimator(run_step)
        if isinstance(answer, FittedModel) and target.release.name:
            trained_models[target.release.name] = answer

    # After partition selection, the recorded size of a step's parameters can differ from the planned size.
    sizes = [step.aggregate.parameter_count for step in target.plan.steps[: target.executed_step_count]]
    return [
        np.resize(recorded[index], size) if index < len(recorded) else np.ones(size)
        for index, size in enumerate(sizes)
    ]
