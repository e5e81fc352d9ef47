"""The coordinator's state in a training: the weights, their optimizer and scheduler, and its checkpoint file.

It sees only noisy aggregates, so it has no effect on privacy.
"""

import json
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, NamedTuple

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from veilsum.aggregates.neural.modules import get_trainable_weights
from veilsum.errors import InputError

CHECKPOINT_VERSION = "1"
_ADAM_EPSILON = 1e-15  # far below the noise at any clipping norm
_MAX_FLOAT32 = 3e38


class OptimizerSettings(NamedTuple):
    """How the coordinator turns noisy sums into weights.

    Attributes:
        algorithm: The optimizer, unless `create_optimizer` is given.
        learning_rate: Its learning rate.
        momentum: The momentum of SGD.
        weight_decay: The weight decay, as in `torch.optim.SGD` and `torch.optim.AdamW`.
        averaged_fraction: The final fraction of the steps over which the weights are averaged.
        public_batch_size: The expected number of examples or clients in a step, if that is public.
        create_optimizer: Takes the list of trainable weights, and returns an optimizer.
        create_scheduler: Takes the optimizer, and returns a scheduler that advances at every step.
    """

    algorithm: Literal["adam", "sgd"]
    learning_rate: float
    momentum: float
    weight_decay: float
    averaged_fraction: float
    public_batch_size: float | None
    create_optimizer: Callable[[Any], Any] | None = None
    create_scheduler: Callable[[Any], Any] | None = None


class WeightOptimizer:
    """Updates a flat copy of a module's trainable weights with a `torch.optim` optimizer.

    Attributes:
        weights: The current weights, concatenated.
        step_count: The number of updates so far.
    """

    def __init__(
        self, module: nn.Module, settings: OptimizerSettings, planned_step_count: int, device: torch.device
    ) -> None:
        self._settings = settings
        self._planned_step_count = planned_step_count
        self._first_averaged_step = planned_step_count - max(
            round(planned_step_count * settings.averaged_fraction), 1
        )
        self._originals = list(get_trainable_weights(module).values())
        self.weights = torch.cat(
            [weight.detach().flatten().to(device, torch.float32) for weight in self._originals]
        )
        self._parameters = [nn.Parameter(piece) for piece in self._split(self.weights)]
        self._mean_weights: Tensor | None = None
        self.step_count = 0
        if settings.create_optimizer or settings.create_scheduler:
            self._check_factories()
        self._optimizer, self._scheduler = self._create_optimizer()

    def update(self, gradient: Tensor) -> None:
        """Take one step with the flat mean `gradient`."""
        self._apply_gradient(self._optimizer, gradient)
        if self.step_count == self._first_averaged_step or self._mean_weights is not None:
            if self._mean_weights is None:
                self._mean_weights = self.weights.clone()
            self._mean_weights.lerp_(self.weights, 1 / (self.step_count - self._first_averaged_step + 1))
        self.step_count += 1
        if self._scheduler is not None and self.step_count < self._planned_step_count:
            self._scheduler.step()

    def compute_final_weights(self) -> Tensor:
        """Return the mean weights of the final steps, on the CPU and with finite values."""
        weights = self.weights if self._mean_weights is None else self._mean_weights
        return weights.nan_to_num(0, _MAX_FLOAT32, -_MAX_FLOAT32).cpu()

    def save(self, path: Path, metadata: dict[str, Any]) -> None:
        """Write the state and `metadata` as a safetensors file, with everything but tensors as JSON in its header."""
        tensors: dict[str, Tensor] = {}

        def encode_value(value: Any) -> object:
            if not isinstance(value, Tensor):
                return float(value)
            name = str(len(tensors))
            tensors[name] = value.detach().to("cpu", copy=True).contiguous()
            return {"tensor": name}

        state = {
            "weights": self.weights,
            "mean_weights": self._mean_weights,
            "step_count": self.step_count,
            "optimizer": self._optimizer.state_dict(),
            "metadata": metadata,
        }
        header = {"version": CHECKPOINT_VERSION, "state": json.dumps(state, default=encode_value)}
        safetensors.torch.save_file(tensors, path, header)

    def restore(self, path: Path, identity: str) -> dict[str, Any]:
        """Load the state that `save` wrote, and return its metadata, whose "identity" must be `identity`."""
        try:
            with safetensors.safe_open(path, "pt") as file:
                header = file.metadata()
                state = json.loads(
                    header["state"],
                    object_hook=lambda item: (
                        file.get_tensor(item["tensor"]).clone() if "tensor" in item else item
                    ),
                )
            is_same_training = (
                header["version"] == CHECKPOINT_VERSION and state["metadata"]["identity"] == identity
            )
        except OSError, ValueError, KeyError, TypeError, safetensors.SafetensorError:
            raise InputError(
                f"{path} is not a checkpoint of veilsum. Pass another path as checkpoint."
            ) from None
        if not is_same_training:
            raise InputError(
                f"{path} is the checkpoint of a training with another module or other arguments. Restore them, or "
                "pass another path as checkpoint."
            )
        self.step_count = state["step_count"]
        self.weights.copy_(state["weights"])
        if state["mean_weights"] is not None:
            self._mean_weights = state["mean_weights"].to(self.weights.device)
        self._advance_scheduler(self._scheduler, min(self.step_count, self._planned_step_count - 1))
        optimizer_state = state["optimizer"]
        optimizer_state["state"] = {int(index): item for index, item in optimizer_state["state"].items()}
        self._optimizer.load_state_dict(optimizer_state)
        return dict(state["metadata"])

    def _split(self, flat: Tensor) -> list[Tensor]:
        pieces = flat.split([weight.numel() for weight in self._originals])  # type: ignore[no-untyped-call]
        return [piece.view(weight.shape) for piece, weight in zip(pieces, self._originals, strict=True)]

    def _apply_gradient(self, optimizer: torch.optim.Optimizer, gradient: Tensor) -> None:
        for parameter, piece in zip(self._parameters, self._split(gradient), strict=True):
            parameter.grad = piece
        optimizer.step()
        for parameter in self._parameters:
            parameter.grad = None

    def _create_optimizer(self) -> tuple[torch.optim.Optimizer, Any]:
        settings = self._settings
        options: dict[str, Any] = {"lr": settings.learning_rate, "weight_decay": settings.weight_decay}
        optimizer: torch.optim.Optimizer
        if settings.create_optimizer is not None:
            optimizer = settings.create_optimizer(list(self._parameters))
            # A factory may also name the caller's own weights, as in `module.head.parameters()`.
            copies = dict(zip(map(id, self._originals), self._parameters, strict=True))
            for group in optimizer.param_groups:
                for index, weight in enumerate(group["params"]):
                    group["params"][index] = copies.get(id(weight), weight)
                    if weight in optimizer.state:  # Adagrad creates its state at once
                        state = optimizer.state.pop(weight)
                        optimizer.state[group["params"][index]] = state
        elif settings.algorithm == "adam":
            optimizer = torch.optim.AdamW(self._parameters, eps=_ADAM_EPSILON, fused=True, **options)
        else:
            optimizer = torch.optim.SGD(self._parameters, momentum=settings.momentum, **options)
        return optimizer, settings.create_scheduler(optimizer) if settings.create_scheduler else None

    def _check_factories(self) -> None:
        """Raise `InputError` now if the caller's optimizer or scheduler would fail after the charge."""
        initial_weights = self.weights.clone()
        try:
            optimizer, scheduler = self._create_optimizer()
            self._apply_gradient(optimizer, torch.zeros_like(self.weights))
            self._advance_scheduler(scheduler, self._planned_step_count - 1)
        except Exception as error:
            raise InputError(
                f"The optimizer or scheduler fails in a trial of {self._planned_step_count:,} steps: {error!r:.300}. "
                "optimizer must take the list of weights, and scheduler the optimizer, and both must step without "
                "arguments: the loss is private, so there is no closure or metric."
            ) from error
        self.weights.copy_(initial_weights)

    def _advance_scheduler(self, scheduler: Any, step_count: int) -> None:
        with warnings.catch_warnings(action="ignore"):  # that the optimizer has not stepped in between
            for _ in range(step_count if scheduler is not None else 0):
                scheduler.step()
