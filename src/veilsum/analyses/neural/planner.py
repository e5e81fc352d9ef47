"""The requests and plans of DP-SGD and federated averaging.

A plan depends on public facts only: no sampling rate, divisor or step count is derived from the data. The sensitivities
are enforced in `veilsum.aggregates.neural`.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Annotated, Literal

from msgspec import Meta
from msgspec.structs import replace

from veilsum.accounting.dpsgd import MAX_CONTRIBUTION_COUNT
from veilsum.aggregates.features import get_term_count
from veilsum.aggregates.grouping import Grouping
from veilsum.aggregates.neural.arrays import (
    MAX_EXAMPLE_SIZE,
    MAX_INPUT_COUNT,
    ElementType,
    InputSpec,
    TensorShape,
    TensorSpec,
)
from veilsum.aggregates.neural.factories import get_device_name, get_local_options, resolve_module
from veilsum.aggregates.neural.updates import (
    ClientUpdates,
    SampledGradients,
    build_sampled_plan,
    calibrate_noise_multiplier,
    choose_max_contribution,
    fit_32_bit_ring,
)
from veilsum.analyses.base import (
    build_row_bound,
    describe_row_truncation,
    get_max_contributions,
    parse_filter,
)
from veilsum.analyses.neural.storage import PositiveCount, StoredNetwork
from veilsum.analyses.regression.design_matrix import build_feature, describe_feature_clipping
from veilsum.config.requests import TrainingRequest
from veilsum.config.schema import PrivacyUnit, StudyConfig
from veilsum.errors import QueryError, suggest_name
from veilsum.plan import Plan, StepRunner
from veilsum.sql.expressions import Column, find_column
lazy from veilsum.aggregates.neural.modules import isolate_module
lazy from veilsum.analyses.neural.optimizer import OptimizerSettings
lazy from veilsum.analyses.neural.training import train_weights

MAX_STEPS = 1_000_000

DEFAULT_SAMPLE_RATE = 0.1
DEFAULT_EPOCHS = 30
MAX_DEFAULT_BATCH_SIZE = 4096
# Under Adam, noise moves each weight by about the learning rate times √steps. The default learning rate keeps that
# random walk near the size of a typical weight.
ADAM_WEIGHT_DRIFT = 0.25
SGD_LEARNING_RATE = 0.5  # With a clipping norm of 1 and no momentum.

type PositiveFloat = Annotated[float, Meta(ge=1e-9, le=1e6)]
type SamplingRate = Annotated[float, Meta(ge=1e-7, le=1)]
type UnitFraction = Annotated[float, Meta(ge=0, lt=1)]
type StepCount = Annotated[int, Meta(ge=1, le=MAX_STEPS)]


class _NeuralRequestBase(TrainingRequest, frozen=True, kw_only=True):
    """A module and its training data: either declared columns, or arrays whose examples have a public shape.

    `veilsum.torch` documents the fields.
    """

    network: str | None = None  # The name of a factory under [networks].
    module: Annotated[str, Meta(max_length=64)] | None = (
        None  # Alternatively, the digest of the caller's module.
    )
    target: str | None = None
    features: tuple[str, ...] = ()
    where: str | None = None
    input_shape: TensorShape | None = None
    target_shape: TensorShape = ()
    input_type: ElementType = "float"
    target_type: ElementType = "integer"
    clip: Annotated[float, Meta(ge=1e-6, le=1e6)] = 1.0
    sample_rate: SamplingRate | None = None
    learning_rate: PositiveFloat | None = None
    inputs: Annotated[tuple[TensorSpec, ...], Meta(max_length=MAX_INPUT_COUNT)] = ()  # instead of input_shape

    def get_network_name(self) -> str | None:
        return self.network


class DpSgdRequest(_NeuralRequestBase, frozen=True, kw_only=True, tag="torch"):
    """Training with DP-SGD (Abadi et al. 2016)."""

    rows: PositiveCount | None = None
    batch_size: PositiveCount | None = None
    epochs: PositiveFloat | None = None
    steps: StepCount | None = None
    optimizer: Literal["adam", "sgd"] = "adam"
    momentum: UnitFraction | None = None
    weight_decay: Annotated[float, Meta(ge=0, le=1e6)] = 0.0
    average: UnitFraction = 0.25


class FederatedAveragingRequest(_NeuralRequestBase, frozen=True, kw_only=True, tag="fedavg"):
    """Training with federated averaging and client-level privacy (McMahan et al. 2018)."""

    client: Literal["site", "person"] | None = None
    rounds: StepCount = 30
    momentum: UnitFraction = 0.8
    local_epochs: Annotated[int, Meta(ge=1, le=1000)] = 1
    local_batch_size: PositiveCount = 32
    local_learning_rate: PositiveFloat = 0.1


NeuralRequest = DpSgdRequest | FederatedAveragingRequest


def plan_neural(
    config: StudyConfig, request: NeuralRequest
) -> tuple[Plan, Callable[[StepRunner], StoredNetwork]]:
    """Build and validate the module, and return the plan and the estimator that trains it."""
    module_key = _get_module_key(config, request)
    input_spec, _ = _build_input_spec(config.columns, request)
    module, loss = resolve_module(config.networks, module_key)
    isolated = isolate_module(module, loss, input_spec, get_device_name(config.networks, module_key))
    plan = plan_from_weight_count(
        config, request, sum(weight.numel() for weight in isolated.weights.values())
    )
    if isinstance(request, DpSgdRequest):
        settings = _choose_dp_sgd_optimizer(config, request, len(plan.steps), module)
    else:
        settings = _choose_federated_optimizer(config, request)
    return plan, partial(
        train_weights, config, plan, settings, module, loss_name=isolated.loss_name, device=isolated.device
    )


def plan_from_weight_count(config: StudyConfig, request: NeuralRequest, weight_count: int) -> Plan:
    """Return the plan for a module with `weight_count` trainable weights, without running the module's code."""
    if not request.cost.allows_gaussian:
        raise QueryError("A neural network needs Gaussian noise, so give a delta too, such as 1e-7.")
    if isinstance(request, DpSgdRequest):
        return _plan_dp_sgd(config, request, weight_count)
    return _plan_federated_averaging(config, request, weight_count)


def _get_module_key(config: StudyConfig, request: NeuralRequest) -> str:
    """Return the fingerprint of the listed factory, or the digest of the caller's module."""
    if (request.network is None) == (request.module is None):
        raise QueryError("Name the module with network, after listing its factory under [networks].")
    if request.network is not None and request.network not in config.networks:
        hint = suggest_name(request.network, config.networks) or "List its factory and hash under [networks]."
        raise QueryError(f"The study lists no network {request.network!r:.60}. {hint}")
    return request.module or config.networks[request.network or ""].fingerprint


def _build_input_spec(columns: dict[str, Column], request: NeuralRequest) -> tuple[InputSpec, list[str]]:
    """Return the specification of the module's inputs and targets, and a description of each clipped column."""
    if request.input_shape is not None or request.inputs:
        return _build_array_input_spec(request), []
    if request.target is None or not request.features:
        raise QueryError(
            "The network has no training data. Pass a target and features among the declared columns, or arrays. "
            "In a study file, arrays need input_shape, the shape of one example."
        )
    selected_columns = [find_column(columns, name) for name in (*request.features, request.target)]
    if len({column.name for column in selected_columns}) < len(selected_columns):
        raise QueryError("A column is named twice among the features and the target. Name each once.")
    *features, target = map(build_feature, selected_columns)
    input_spec = InputSpec(
        inputs=(TensorSpec((sum(map(get_term_count, features)),)),),
        targets=TensorSpec((), "integer" if isinstance(target, Grouping) else "float"),
        features=tuple(features),
        target=target,
        where=parse_filter(request.where, columns),
    )
    return input_spec, describe_feature_clipping(selected_columns, [*features, target])


def _build_array_input_spec(request: NeuralRequest) -> InputSpec:
    if request.target is not None or request.features or request.where is not None:
        raise QueryError(
            "target, features and where are for declared columns, not arrays. Give one or the other."
        )
    inputs = request.inputs
    if request.input_shape is not None:
        if inputs:
            raise QueryError("Give either input_shape, for one input, or inputs, for several, but not both.")
        inputs = (TensorSpec(request.input_shape, request.input_type),)
    names = {tensor.name for tensor in inputs}
    if names != {None} and (None in names or len(names) < len(inputs)):
        raise QueryError("Give each entry of inputs a different name, or give none of them a name.")
    input_spec = InputSpec(
        tuple(sorted(inputs, key=lambda tensor: tensor.name or "")),
        TensorSpec(request.target_shape, request.target_type),
    )
    *input_sizes, target_size = (math.prod(tensor.synthetic_shape) for tensor in input_spec.tensors)
    for example_size in (*input_sizes, target_size, sum(input_sizes) or 1):
        if not 0 < example_size <= MAX_EXAMPLE_SIZE:
            raise QueryError(
                f"One example has {example_size:,} values; expected from 1 to {MAX_EXAMPLE_SIZE:,}. "
                "Check input_shape and target_shape."
            )
    return input_spec


def _calibrate_multiplier(
    config: StudyConfig, request: NeuralRequest, sample_rate: float, step_count: int, max_contributions: int
) -> float:
    if max_contributions > MAX_CONTRIBUTION_COUNT:
        raise QueryError(
            f"max_rows × sites_per_person is {max_contributions:,}; the maximum for training is "
            f"{MAX_CONTRIBUTION_COUNT:,}. Lower max_rows, or use federated averaging, which accepts any number of rows "
            "per person."
        )
    return calibrate_noise_multiplier(
        request.cost,
        sample_rate,
        step_count,
        max_contributions,
        sites_per_person=config.trust.sites_per_person,
    )


def _plan_dp_sgd(config: StudyConfig, request: DpSgdRequest, weight_count: int) -> Plan:
    """Plan DP-SGD. Each of a person's retained rows is sampled independently, and the accounting covers all of them."""
    input_spec, bound_descriptions = _build_input_spec(config.columns, request)
    module_key = _get_module_key(config, request)
    if request.momentum is not None and request.optimizer != "sgd":
        raise QueryError('momentum applies only to optimizer = "sgd". Omit it for Adam.')
    sample_rate = _choose_sample_rate(config, request)
    step_count = _choose_step_count(request, sample_rate)
    max_contributions = get_max_contributions(config)
    multiplier = _calibrate_multiplier(config, request, sample_rate, step_count, max_contributions)
    site_count = max(len(config.sites), 1)
    aggregate = SampledGradients(
        network=module_key,
        examples=replace(input_spec, contribution_bound=build_row_bound(config)),
        weight_count=weight_count,
        clip_norm=request.clip,
        sampling_rate=sample_rate,
        max_contribution=choose_max_contribution(weight_count, multiplier),
        expected_batch_size=None
        if request.rows is None
        else math.ceil(request.rows * sample_rate / site_count),
    )
    if config.sites and request.rows is not None:
        # Twice the expected batch, and the most noise that any trust model adds: a full sample at every party.
        max_count = 2 * request.rows * sample_rate + 10 * math.sqrt(request.rows * sample_rate)
        aggregate = fit_32_bit_ring(aggregate, max_count, multiplier * math.sqrt(site_count + 1))
    bound_descriptions.append(f"each example's gradient clipped to a norm of {request.clip:g}")
    bound_descriptions += describe_row_truncation(config)
    return build_sampled_plan(
        aggregate, step_count, multiplier, request.cost, max_contributions, bound_descriptions
    )


def _choose_sample_rate(config: StudyConfig, request: DpSgdRequest) -> float:
    if request.batch_size is not None:
        if request.sample_rate is not None:
            raise QueryError("Give either batch_size or sample_rate, not both.")
        if request.rows is None:
            raise QueryError(
                "batch_size needs rows too, because the number of examples is private and is never read from the "
                "data. Give an approximate public figure or a released count, or give sample_rate instead."
            )
        return min(request.batch_size / request.rows, 1.0)
    if request.sample_rate is not None:
        return request.sample_rate
    if config.budget.rho:
        return (
            1.0  # A budget in ρ gets no amplification by subsampling, so sampling would only discard signal.
        )
    return min(DEFAULT_SAMPLE_RATE, MAX_DEFAULT_BATCH_SIZE / (request.rows or 1))


def _choose_step_count(request: DpSgdRequest, sample_rate: float) -> int:
    if request.steps is not None:
        if request.epochs is not None:
            raise QueryError("Give either epochs or steps, not both.")
        return request.steps
    if request.epochs is None:
        step_count = round(DEFAULT_EPOCHS / min(sample_rate, 0.3))  # At least 100 steps.
    else:
        step_count = max(round(request.epochs / sample_rate), 1)
    if step_count > MAX_STEPS:
        raise QueryError(
            f"Training would take {step_count:,} steps, over the maximum of {MAX_STEPS:,}. "
            "Use larger batches or fewer epochs."
        )
    return step_count


def _choose_dp_sgd_optimizer(
    config: StudyConfig, request: DpSgdRequest, step_count: int, module: object
) -> OptimizerSettings:
    """Return the settings, with the factories that the caller passed or that `module` defines as methods."""
    options = get_local_options()
    create_optimizer = options.create_optimizer or getattr(module, "create_optimizer", None)
    if create_optimizer and (request.learning_rate or request.momentum or request.weight_decay):
        raise QueryError(
            "learning_rate, momentum and weight_decay apply only to the built-in optimizers. Set them in your own."
        )
    momentum = request.momentum or 0.0
    if request.optimizer == "sgd":
        default_learning_rate = SGD_LEARNING_RATE * (1 - momentum) / request.clip
    else:
        default_learning_rate = ADAM_WEIGHT_DRIFT / math.sqrt(max(step_count, 25))
    return OptimizerSettings(
        algorithm=request.optimizer,
        learning_rate=request.learning_rate or default_learning_rate,
        momentum=momentum,
        weight_decay=request.weight_decay,
        averaged_fraction=request.average,
        public_batch_size=None
        if request.rows is None
        else request.rows * _choose_sample_rate(config, request),
        create_optimizer=create_optimizer,
        create_scheduler=options.create_scheduler or getattr(module, "create_scheduler", None),
    )


def _plan_federated_averaging(
    config: StudyConfig, request: FederatedAveragingRequest, weight_count: int
) -> Plan:
    input_spec, bound_descriptions = _build_input_spec(config.columns, request)
    module_key = _get_module_key(config, request)
    client_unit = _get_client_unit(config, request)
    if client_unit is None:
        _validate_site_clients(config, request)
        client_name = "site"
        guarantee = "The unit is a whole client: the same holds for any change to all of one site's data."
    else:
        client_name = client_unit.column
        guarantee = f"The unit is a whole client: all the rows of one {client_name}."
    sample_rate = request.sample_rate or 1.0
    max_contributions = config.trust.sites_per_person
    multiplier = _calibrate_multiplier(config, request, sample_rate, request.rounds, max_contributions)
    aggregate = ClientUpdates(
        network=module_key,
        examples=input_spec,
        weight_count=weight_count,
        clip_norm=request.clip,
        sampling_rate=sample_rate,
        max_contribution=choose_max_contribution(weight_count, 0),
        privacy_unit_id=None if client_unit is None else client_unit.id_expression,
        epochs=request.local_epochs,
        batch_size=request.local_batch_size,
        learning_rate=request.local_learning_rate,
    )
    bound_descriptions.append(f"each {client_name}'s update clipped to a norm of {request.clip:g}")
    plan = build_sampled_plan(
        aggregate, request.rounds, multiplier, request.cost, max_contributions, bound_descriptions
    )
    return replace(plan, extra_guarantee=guarantee)


def _get_client_unit(config: StudyConfig, request: FederatedAveragingRequest) -> PrivacyUnit | None:
    """Return the privacy unit whose rows form a client, or None if each site is a client."""
    return None if request.client == "site" else config.privacy_unit


def _validate_site_clients(config: StudyConfig, request: FederatedAveragingRequest) -> None:
    if request.client == "person" or not config.sites:
        raise QueryError(
            "Federated averaging protects whole clients, and this study has no clients of the requested kind. "
            'Add [sites], or a unit such as { column = "device", max_rows = 100 }.'
        )
    if request.sample_rate is not None and request.sample_rate < 1:
        raise QueryError("Every site takes part in every round, because each adds noise. Omit sample_rate.")


def _choose_federated_optimizer(config: StudyConfig, request: FederatedAveragingRequest) -> OptimizerSettings:
    """Return the coordinator's optimizer, which treats the mean negated client update as a gradient."""
    return OptimizerSettings(
        algorithm="sgd",
        learning_rate=request.learning_rate or 1.0,
        momentum=request.momentum,
        weight_decay=0.0,
        averaged_fraction=0.0,
        public_batch_size=len(config.sites) if _get_client_unit(config, request) is None else None,
    )
