"""Train a PyTorch module with differential privacy, on one table or across sites. See docs/neural-networks.md.

The keyword parameters are the keys of the same release in a study file. A value of None selects the default.
"""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import os
import re
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np
lazy import torch
lazy from rich.console import Console
lazy from rich.progress import MofNCompleteColumn, Progress

from veilsum.accounting import Amount, PrivacyCost
from veilsum.aggregates.neural.arrays import ElementType, ExampleDataset, InputSpec
from veilsum.aggregates.neural.datasets import load_examples_from
from veilsum.aggregates.neural.factories import (
    LocalOptions,
    LossFunction,
    build_module,
    require_torch_extra,
    use_local_options,
)
from veilsum.analyses.neural.model import TrainedNetwork
from veilsum.config.schema import StudyConfig
from veilsum.errors import DataError, InputError
from veilsum.results.base import Using
from veilsum.study.study import Study, get_config, replace_data, replace_progress, submit_release
lazy from veilsum.aggregates.neural import batch_norm
lazy from veilsum.aggregates.neural.modules import isolate_module, validate_layers

__all__ = ["TrainedNetwork", "convert_batch_norm", "federated_averaging", "freeze_batch_norm", "train"]

require_torch_extra()  # The imports of PyTorch are lazy, so that this error, which names the extra, comes first.

_EXAMPLE_FUNCTIONS = {
    "loss": "nn.L1Loss()",
    "optimizer": "lambda weights: AdamW(weights, lr=1e-3)",
    "scheduler": "lambda optimizer: StepLR(optimizer, 100)",
}

type OptimizerFactory = Callable[[list[torch.nn.Parameter]], torch.optim.Optimizer]
type SchedulerFactory = Callable[[torch.optim.Optimizer], torch.optim.lr_scheduler.LRScheduler]


def train(
    module: torch.nn.Module | str,
    data: object | None = None,
    *,
    study: Study | None = None,
    loss: LossFunction | None = None,
    epsilon: Amount | None = None,
    delta: Amount = 0,
    rho: Amount | None = None,
    target: str | None = None,
    features: Sequence[str] = (),
    where: str | None = None,
    clip: float | None = None,
    sample_rate: float | None = None,
    batch_size: int | None = None,
    rows: int | None = None,
    epochs: float | None = None,
    steps: int | None = None,
    optimizer: Literal["adam", "sgd"] | OptimizerFactory | None = None,
    scheduler: SchedulerFactory | None = None,
    learning_rate: float | None = None,
    momentum: float | None = None,
    weight_decay: float | None = None,
    average: float | None = None,
    input_shape: Sequence[int] | None = None,
    target_shape: Sequence[int] | None = None,
    input_type: ElementType | None = None,
    target_type: ElementType | None = None,
    inputs: Sequence[Mapping[str, Any]] | None = None,
    device: str | torch.device | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool = False,
    robust: bool | str = False,
    groups: int | None = None,
    using: Using = (),
    trust: str | None = None,
    name: str | None = None,
    why: str = "",
) -> TrainedNetwork:
    """Train a module in place with DP-SGD, and charge the study's ledger.

    Args:
        module: Your own module, or the name of a factory under the study's [networks].
        data: A map-style `Dataset`, a `DataLoader`, or `(inputs, targets)` as tensors or arrays, where `inputs` may
            be a tuple or a dict. If the privacy unit is a person, `(dataset, ids)` or `(inputs, targets, ids)`. With
            sites, a dict of those by site. Omit it to train on the study's own data.
        study: The study to charge. Without one, the privacy unit is one example and no ledger is kept.
        loss: A function of outputs and targets. The default is a Hugging Face model's own loss, or else
            cross-entropy for integer targets and squared error for floats.
        epsilon: The ε to spend.
        delta: The δ to spend. It must be positive if `epsilon` is given.
        rho: The ρ to spend instead, if the study's budget is in ρ.
        target: The declared column to predict.
        features: The declared columns to use as inputs.
        where: A SQL condition that selects rows of the declared columns.
        clip: The bound on the L2 norm of one example's gradient. The default is 1.
        sample_rate: The probability that an example is in a batch. The default is 0.1, less if `rows` shows that
            batches would exceed 4,096, and 1 under a budget in ρ.
        batch_size: The expected batch size, instead of `sample_rate`. It requires `rows`.
        rows: An approximate public figure, or a released count, for the number of examples at all sites.
        epochs: The expected number of passes over the data. The default is 30, with at least 100 steps.
        steps: The number of steps, instead of `epochs`.
        optimizer: "adam", which is the default, "sgd", or a function that takes the list of trainable weights and
            returns a `torch.optim` optimizer.
        scheduler: A function that takes the optimizer and returns a scheduler, which advances at every step.
        learning_rate: The default is 0.25/√steps, up to 0.05, for Adam, and 0.5 (1 − momentum)/clip for SGD.
        momentum: The momentum of SGD. The default is 0.
        weight_decay: The weight decay. The default is 0.
        average: The final fraction of the steps over which the weights are averaged. The default is 0.25.
        input_shape: The shape of one example's input, if the study names its data. -1 marks a variable size.
        target_shape: The shape of one example's target in that data. The default is a scalar.
        input_type: "float", which is the default, or "integer", for the inputs in that data.
        target_type: "integer", which is the default, or "float", for the targets in that data.
        inputs: For several inputs, instead of `input_shape`: a dict with `shape`, `type` and `name` for each.
        device: "cpu", "cuda" or "cuda:N". The default is the module's own device.
        checkpoint: A file in which to save the training, so that the same call resumes it. With a study, that needs no
            file: the same call resumes from the ledger, with no second charge.
        progress: Whether to show a progress bar on standard error.
        robust: As for `Study.train`.
        groups: As for `Study.train`.
        using: Earlier releases whose estimated bounds apply.
        trust: The trust model, if it differs from the study's.
        name: A name for the release. A named release is made once, and is then replayed at no cost.
        why: The purpose of the release, which the ledger records.

    Returns:
        The released network. Its `module` is the trained module.

    Raises:
        InputError: An argument, the data or a layer of the module is invalid. Nothing is charged.
        BudgetExceeded: The remaining budget is too small.
    """
    return _train_module("torch", **locals())


def federated_averaging(
    module: torch.nn.Module | str,
    data: object | None = None,
    *,
    study: Study,
    loss: LossFunction | None = None,
    epsilon: Amount | None = None,
    delta: Amount = 0,
    rho: Amount | None = None,
    target: str | None = None,
    features: Sequence[str] = (),
    where: str | None = None,
    client: Literal["site", "person"] | None = None,
    clip: float | None = None,
    sample_rate: float | None = None,
    rounds: int | None = None,
    learning_rate: float | None = None,
    momentum: float | None = None,
    local_epochs: int | None = None,
    local_batch_size: int | None = None,
    local_learning_rate: float | None = None,
    input_shape: Sequence[int] | None = None,
    target_shape: Sequence[int] | None = None,
    input_type: ElementType | None = None,
    target_type: ElementType | None = None,
    inputs: Sequence[Mapping[str, Any]] | None = None,
    device: str | torch.device | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool = False,
    robust: bool | str = False,
    groups: int | None = None,
    using: Using = (),
    trust: str | None = None,
    name: str | None = None,
    why: str = "",
) -> TrainedNetwork:
    """Train a module in place with federated averaging, which clips and protects each client's whole update.

    The parameters that are not listed here, the result and the errors are as for `train`.

    Args:
        client: "person", which is the default if the study's privacy unit is a person, or "site".
        clip: The bound on the L2 norm of one client's update. The default is 1.
        sample_rate: The probability that a person takes part in a round. The default is 1. Sites always take part.
        rounds: The number of rounds. The default is 30.
        learning_rate: The coordinator's learning rate. The default is 1.
        momentum: The coordinator's momentum. The default is 0.8.
        local_epochs: The number of passes that a client makes over its data in each round. The default is 1.
        local_batch_size: A client's batch size. The default is 32.
        local_learning_rate: A client's learning rate. The default is 0.1.
    """
    return _train_module("fedavg", **locals())


def freeze_batch_norm(module: torch.nn.Module) -> torch.nn.Module:
    """Make each BatchNorm layer use its stored statistics, which must come from public data, and never update them.

    Args:
        module: A pretrained module, which is changed in place. A later `module.train()` undoes the change.

    Returns:
        The same module.
    """
    batch_norm.freeze_layers(module)
    return module


def convert_batch_norm(module: torch.nn.Module) -> torch.nn.Module:
    """Replace each BatchNorm layer with a GroupNorm layer that has the same scale and shift.

    Args:
        module: A module, which is changed in place.

    Returns:
        The same module, or its replacement if it is itself a BatchNorm layer.
    """
    return batch_norm.replace_layers(module, {})


def _train_module(
    analysis: str,
    /,
    module: object,
    data: object,
    study: Study | None,
    progress: bool,
    **arguments: Any,
) -> TrainedNetwork:
    """Make a release of `analysis`. The remaining arguments are those of the public call."""
    if not isinstance(study, Study | None):
        raise InputError(
            f"study must be a veilsum.Study, not a {type(study).__name__}. Use veilsum.Study.load."
        )
    if not isinstance(module, torch.nn.Module | str):
        raise InputError(
            f"module must be a torch.nn.Module or the name of a listed network, not a {type(module).__name__}."
        )
    options = _pop_local_options(module, study, arguments)
    keys: dict[str, Any] = {"analysis": analysis}
    keys |= {"network": module} if isinstance(module, str) else {"module": options.digest}
    for key, value in arguments.items():
        if value is not None:
            keys[key] = value.item() if isinstance(value, np.number) else value

    if study is None or data is not None:
        if study is None:
            study = _create_in_memory_study(keys)
        datasets, input_spec = _load_data(data, get_config(study))
        _check_labels(module, options, get_config(study), datasets, input_spec)
        keys |= _encode_input_spec(input_spec)
        study = replace_data(study, datasets.get("", datasets))

    with (
        use_local_options(options),
        _show_progress(study) if progress else contextlib.nullcontext(study) as study,
    ):
        network = submit_release(study, TrainedNetwork, keys)
    if not isinstance(module, str):
        network.load_into(module)
    return network


def _pop_local_options(
    module: torch.nn.Module | str, study: Study | None, arguments: dict[str, Any]
) -> LocalOptions:
    """Remove the `arguments` that are not keys of a release, and return them after validation."""
    functions = {name: arguments.pop(name, None) for name in ("loss", "optimizer", "scheduler")}
    if isinstance(functions["optimizer"], str):
        arguments["optimizer"], functions["optimizer"] = functions["optimizer"], None
    for name, function in functions.items():
        if function is not None and (isinstance(module, str) or not callable(function)):
            method_name = name if name == "loss" else f"create_{name}"
            raise InputError(
                f"{name} must be a function, such as {_EXAMPLE_FUNCTIONS[name]}, and applies only to your own module. "
                f"For a listed network, define a {method_name} method on the module."
            )
    device = arguments.pop("device")
    checkpoint = arguments.pop("checkpoint")
    if study is not None and get_config(study).deployment:
        if not isinstance(module, str):
            raise InputError(
                "In a deployment no code is sent between parties, so sites cannot train your own module. List its "
                "factory under [networks] in every copy of the study, and pass its name."
            )
        if device is not None or checkpoint is not None:
            raise InputError(
                "In a deployment each site sets device under [networks] in its own study file, and the coordinator "
                "keeps the checkpoints. Omit device and checkpoint."
            )
    options = LocalOptions(
        device=None if device is None else str(device),
        checkpoint_path=None if checkpoint is None else Path(checkpoint).absolute(),
        has_ledger=study is not None and _can_resume_from_ledger(get_config(study)),
    )
    if isinstance(module, str):
        return options
    gpu_names = (str(weight.device) for weight in module.parameters() if weight.is_cuda)
    return options._replace(
        digest=_compute_module_digest(module, *functions.values()),
        module=module,
        loss=functions["loss"],
        create_optimizer=functions["optimizer"],
        create_scheduler=functions["scheduler"],
        device=options.device or next(gpu_names, "cpu"),
    )


def _can_resume_from_ledger(config: StudyConfig) -> bool:
    """Return False for a single table with an in-memory ledger, which stores neither totals nor checkpoints."""
    return bool(config.sites) or config.memory_ledgers is None


@contextlib.contextmanager
def _show_progress(study: Study) -> Iterator[Study]:
    """Yield `study` with a progress bar. It shows no loss or batch size, which are private."""
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bar:
        task = bar.add_task("Training", total=None)
        yield replace_progress(
            study, lambda _, completed, total: bar.update(task, completed=completed, total=total)
        )


def _create_in_memory_study(keys: Mapping[str, Any]) -> Study:
    """Return a study with no ledger file, whose budget covers any one release with the cost in `keys`."""
    cost = PrivacyCost.from_amounts(keys.get("epsilon"), keys.get("delta", 0), keys.get("rho"))
    budget = (
        {"rho": 1e18, "delta": float(cost.delta) or 1e-7} if cost.rho else {"epsilon": 1e12, "delta": 0.999}
    )
    return Study.from_dict({"name": "network", "unit": "row", "budget": budget}, directory=None)


def _load_data(data: object, config: StudyConfig) -> tuple[dict[str, ExampleDataset], InputSpec]:
    """Return the datasets by site name, which is empty for a single table, and the public description of an example."""
    site_names = [site.name for site in config.sites]
    if site_names and (not isinstance(data, Mapping) or data.keys() != set(site_names)):
        raise InputError(
            f"This study has sites, so give each its data: {{{site_names[0]!r}: (inputs, targets), …}}."
        )
    datasets = {}
    for name, site_data in data.items() if site_names and isinstance(data, Mapping) else [("", data)]:
        with _name_site_in_errors(name):
            dataset = load_examples_from(site_data, has_unit_ids=config.privacy_unit is not None)
            dataset.check_privacy_unit(config.privacy_unit is not None)
        datasets[name] = dataclasses.replace(dataset, is_callers_own=True)
    input_specs = [dataset.input_spec for dataset in datasets.values()]
    for input_spec in input_specs:
        if all(map(input_spec.accepts, input_specs)):
            return datasets, input_spec
    raise DataError("The sites' examples differ in shape or type. Use the same shape and type at every site.")


def _check_labels(
    module: torch.nn.Module | str,
    options: LocalOptions,
    config: StudyConfig,
    datasets: Mapping[str, ExampleDataset],
    input_spec: InputSpec,
) -> None:
    """Raise `DataError` if a label has no output. The caller supplied these examples, so this reveals nothing."""
    if isinstance(module, str):
        if module not in config.networks:
            return  # planning reports it
        module = build_module(config.networks[module])
    target_range = isolate_module(module, options.loss, input_spec, options.device or "cpu").target_range
    for name, dataset in datasets.items():
        with _name_site_in_errors(name):
            if target_range is not None:
                target_range.check_values(dataset.list_target_values(), "the module")


@contextlib.contextmanager
def _name_site_in_errors(site_name: str) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        if site_name:
            raise DataError(f"Site {site_name!r}: {error}") from error.__cause__
        raise


def _encode_input_spec(input_spec: InputSpec) -> dict[str, object]:
    """Return the keys of a release that describe one example."""
    keys: dict[str, object] = {
        "target_shape": input_spec.targets.shape,
        "target_type": input_spec.targets.type,
    }
    first_input = input_spec.inputs[0]
    if len(input_spec.inputs) > 1 or first_input.name:
        return keys | {"inputs": msgspec.to_builtins(input_spec.inputs)}
    return keys | {"input_shape": first_input.shape, "input_type": first_input.type}


def _compute_module_digest(
    module: torch.nn.Module, loss: LossFunction | None, *optimizer_factories: object
) -> str:
    """Return the hash that identifies a network in a replay. Ledgers store it, so its encoding must not change.

    It covers the layers, the loss, any optimizer and scheduler factories, and the buffers and frozen weights,
    which a replay does not restore.
    """
    validate_layers(module)
    description = f"{module!r} {_describe_callable(loss)}"
    if any(optimizer_factories):
        description += (
            f" {[_describe_callable(factory, omits_objects=True) for factory in optimizer_factories]}"
        )
    digest = hashlib.sha256(re.sub(r" at 0x[0-9a-fA-F]+", "", description).encode())
    for name, tensor in itertools.chain(module.named_parameters(), module.named_buffers()):
        digest.update(f"{name} {list(tensor.shape)} {tensor.requires_grad}".encode())
        if not tensor.requires_grad:
            digest.update(tensor.to_dense().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()


def _describe_callable(function: object, *, omits_objects: bool = False) -> str:
    """Describe a function by its bytecode and closure, and any other callable by its public attributes.

    `omits_objects` keeps only the closure's numbers and strings. Other values may change while a training runs, and
    repeating the call would then start a new release instead of resuming it.
    """
    if isinstance(function, functools.partial):
        return f"{_describe_callable(function.func)} {function.args} {function.keywords}"
    if isinstance(function, types.FunctionType):
        if str(function.__module__).startswith("torch."):
            return function.__name__
        code = function.__code__
        closure_values = [cell.cell_contents for cell in function.__closure__ or ()]
        if omits_objects:
            closure_values = [value for value in closure_values if isinstance(value, int | float | str)]
        return (
            f"{code.co_code.hex()} {code.co_consts} {code.co_names} {function.__defaults__} {closure_values}"
        )
    if isinstance(function, type):
        return repr(function)
    attributes = {
        name: value for name, value in getattr(function, "__dict__", {}).items() if not name.startswith("_")
    }
    state = dict(function.state_dict()) if isinstance(function, torch.nn.Module) else ""
    return f"{function} {attributes} {state}"
