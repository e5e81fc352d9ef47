"""A party's private copy of a PyTorch module, and the checks that it can be trained privately.

The checks use synthetic examples and no data, and report all violations of one kind together.
"""

import contextlib
import copy
import inspect
import itertools
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from veilsum.aggregates.grouping import Grouping
from veilsum.aggregates.neural.arrays import InputSpec, TensorSpec
from veilsum.aggregates.neural.factories import PACKAGE_PREFIXES, LossFunction, require_torch_extra
from veilsum.errors import InputError, QueryError

require_torch_extra()  # replaces the ModuleNotFoundError below with installation instructions

import torch  # noqa: E402
from torch import Tensor, nn  # noqa: E402

from veilsum.aggregates.neural import losses  # noqa: E402
from veilsum.aggregates.neural.clipping import has_exact_float32_products  # noqa: E402

MAX_WEIGHTS = 250_000_000  # trainable ones; at 8 bytes each, a step fits one message of secure aggregation

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_INSTANCE_NORMS = (nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)
_PROBE_BATCH_SIZE = 4

_settings_lock = threading.RLock()  # PyTorch's settings are global to the process


class Batch(NamedTuple):
    """Examples on a device. Every tensor has a leading axis of examples."""

    inputs: tuple[Tensor, ...]
    targets: Tensor
    seeds: Tensor  # nonnegative int64, which determine each example's dropout masks

    @classmethod
    def from_tensors(cls, tensors: Sequence[Tensor]) -> "Batch":
        return cls(tuple(tensors[:-2]), tensors[-2], tensors[-1])

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return *self.inputs, self.targets, self.seeds

    def select_rows(self, rows: Tensor) -> "Batch":
        """Return a copy of the examples at the indices `rows`."""
        return Batch.from_tensors([tensor.index_select(0, rows.to(tensor.device)) for tensor in self.tensors])


class IsolatedModule:
    """A copy of a module in float32, with its loss. The caller's own module never receives the data.

    The copy's weights start near the module's, but perturbed, because zeros would hide violations.

    Attributes:
        weights: The trainable weights, by name.
        tensor_ids: The `id` of every parameter and buffer.
        loss_name: The name of the loss, for the result.
        target_range: The targets that the loss accepts, if that is known.
    """

    def __init__(
        self, module: nn.Module, loss: LossFunction | None, input_spec: InputSpec, device: torch.device
    ) -> None:
        self.module = copy.deepcopy(module).to(device).float()
        self.module.zero_grad()
        self.input_spec = input_spec
        self.device = device
        self.weights = get_trainable_weights(self.module)
        self.tensor_ids = set(map(id, itertools.chain(self.module.parameters(), self.module.buffers())))
        generator = torch.Generator(device).manual_seed(0)
        for weight in self.weights.values():
            weight.detach().add_(
                torch.rand(weight.shape, generator=generator, device=device) - 0.5, alpha=0.02
            )

        custom_loss = loss or getattr(self.module, "loss", None)
        self._loss = losses.prepare_loss(custom_loss, device) if callable(custom_loss) else None
        self._unpacks_inputs = _can_unpack_inputs(self.module, input_spec)
        self._passes_labels = False
        self._score_rank = 0
        self.loss_name = ""
        self.target_range: losses.TargetRange | None = None

    @property
    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(weight.shape) for name, weight in self.weights.items()}

    @property
    def uses_default_loss(self) -> bool:
        return self._loss is None and not self._passes_labels

    def inspect_outputs(self) -> None:
        """Run a synthetic batch, and determine from its output how the loss is computed."""
        batch = self.generate_synthetic_batch(_PROBE_BATCH_SIZE)
        parameters = inspect.signature(self.module.forward).parameters
        if self._loss is None and ("labels" in parameters or hasattr(self.module, "config")):
            # A Hugging Face model knows its own loss, such as one on shifted tokens.
            self._passes_labels = True
            try:
                self._passes_labels = isinstance(
                    self.compute_output(batch.inputs, batch.targets)["loss"], Tensor
                )
            except Exception:  # noqa: BLE001 - it is another kind of module
                self._passes_labels = False
        scores = losses.select_scores(self.compute_output(batch.inputs, batch.targets))
        self._score_rank = scores.ndim
        self.loss_name, self.target_range = losses.describe_loss(self._loss, scores, batch.targets)
        if self._passes_labels:
            self.loss_name = "the model's own"
            if self.target_range is not None and scores.shape[:-1] == batch.targets.shape:
                self.target_range = losses.TargetRange(max(scores.shape[-1] - 1, 1))

    def compute_output(self, inputs: Sequence[Tensor], targets: Tensor) -> Any:
        """Call the module, with named inputs as keyword arguments."""
        labels = {"labels": targets} if self._passes_labels else {}
        names = [tensor.name for tensor in self.input_spec.inputs if tensor.name]
        named_inputs = dict(zip(names, inputs, strict=False))
        if self._unpacks_inputs:
            return self.module(**named_inputs, **labels) if names else self.module(*inputs, **labels)
        return self.module(named_inputs or tuple(inputs), **labels)

    def compute_loss(self, inputs: Sequence[Tensor], targets: Tensor) -> Tensor:
        """Return the mean loss of a batch."""
        output = self.compute_output(inputs, targets)
        if self._passes_labels:
            return output["loss"].mean()  # type: ignore[no-any-return]
        if self._loss is None or losses.is_torch_loss(self._loss):
            output = losses.select_scores(output)
        if isinstance(output, Tensor) and output.ndim < self._score_rank:
            output = output[None]  # `squeeze` removed the axis of a batch of one
        return (self._loss or losses.compute_default_loss)(output, targets).mean()

    def load_weights(self, parameters: NDArray[Any] | Tensor) -> None:
        """Copy a coordinator's flat `parameters` into the weights, which so keep their alignment in memory."""
        if not isinstance(parameters, Tensor):
            with np.errstate(all="ignore"):
                parameters = torch.from_numpy(np.require(parameters, np.float32, ["C", "A"])).to(self.device)
        pieces = parameters.split([weight.numel() for weight in self.weights.values()])  # type: ignore[no-untyped-call]
        for weight, piece in zip(self.weights.values(), pieces, strict=True):
            weight.detach().copy_(piece.view(weight.shape))

    def generate_synthetic_batch(self, row_count: int, seed: int = 0) -> Batch:
        """Return examples that are independent of the data: floats from 0 to 1, or the integers 0 and 1."""
        generator = torch.Generator().manual_seed(seed)

        def generate_tensor(spec: TensorSpec) -> Tensor:
            values = torch.rand((row_count, *spec.synthetic_shape), generator=generator, device="cpu").to(
                self.device
            )
            return values.round().long() if spec.type == "integer" else values

        seeds = torch.randint(2**62, (row_count,), generator=generator, device="cpu").to(self.device)
        return Batch.from_tensors([*map(generate_tensor, self.input_spec.tensors), seeds])

    @contextlib.contextmanager
    def use_seed(self, seed: int) -> Iterator[None]:
        """Seed PyTorch's generators for the CPU and for the module's device temporarily."""
        gpu_indices = [self.device.index] if self.device.type == "cuda" else []
        with torch.random.fork_rng(devices=gpu_indices):
            torch.default_generator.manual_seed(seed)
            for index in gpu_indices:
                torch.cuda.default_generators[index].manual_seed(seed)
            yield


class ModuleSnapshot:
    """The attributes and buffers of a module's layers, before the module receives any data.

    Synthetic examples cannot show that a module is stateless. A cache that grows with the longest sequence so far, for
    instance, would let one example change the gradients of all later ones.
    """

    def __init__(self, module: nn.Module) -> None:
        self._namespaces = [
            (namespace, dict(namespace))
            for layer in module.modules()
            for namespace in (vars(layer), layer._buffers)
            if isinstance(namespace, dict)  # the buffers of a TorchScript module are not in a dict
        ]
        self._buffers = [(buffer, buffer.detach().clone()) for buffer in module.buffers()]

    def restore_state(self) -> None:
        """Undo every assignment to an attribute, and every change to a buffer."""
        for namespace, initial_items in self._namespaces:
            namespace.clear()
            namespace.update(initial_items)
        for buffer, initial_values in self._buffers:
            buffer.data = initial_values.clone()


def isolate_module(
    module: nn.Module, loss: LossFunction | None, input_spec: InputSpec, device_name: str = "cpu"
) -> IsolatedModule:
    """Return a copy of `module` to train, or raise `QueryError` if it cannot be trained privately."""
    validate_layers(module)
    device = resolve_device(device_name)

    def build_and_check(source: nn.Module, *, keeps_mode: bool) -> IsolatedModule:
        try:
            isolated = IsolatedModule(source, loss, input_spec, device)
            _set_modes(isolated.module, keeps_mode=keeps_mode)
            violations = list(_find_forward_violations(isolated))
        except Exception as error:
            raise QueryError(
                f"The module fails on synthetic examples. {_describe_inputs(input_spec)} {error!r:.400}"
            ) from error
        _raise_violations(violations)
        return isolated

    with use_default_torch_settings():
        try:
            return build_and_check(module, keeps_mode=True)
        except QueryError as error:
            if not any(layer.training for layer in module.modules()):
                raise
            reason = str(error)
        isolated = build_and_check(module, keeps_mode=False)
    message = f"The module runs in evaluation mode, without dropout, because in training mode: {reason}"
    warnings.warn(message, skip_file_prefixes=PACKAGE_PREFIXES)
    return isolated


def resolve_device(name: str) -> torch.device:
    """Return the device `name`, or raise `InputError` if exact sums cannot be computed on it."""
    device_type, _, index = name.partition(":")
    if device_type not in ("cpu", "cuda") or (index and not index.isdecimal()):
        raise InputError(
            f'device is {name!r:.40}; expected "cpu", "cuda" or a GPU by its index, such as "cuda:1".'
        )
    if device_type == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise InputError(
            f'device is {name!r}, but PyTorch finds {torch.cuda.device_count()} GPUs. Use "cpu".'
        )
    device = torch.device("cpu")
    if device_type == "cuda":
        device = torch.device("cuda", int(index) if index else torch.cuda.current_device())
    with use_default_torch_settings():
        if not has_exact_float32_products(device):
            raise InputError(
                f"Matrix products on {name!r} have reduced precision, so sums would not be exact. Unset environment "
                "variables that force it, such as NVIDIA_TF32_OVERRIDE or ONEDNN_DEFAULT_FPMATH_MODE."
            )
    return device


def get_trainable_weights(module: nn.Module) -> dict[str, nn.Parameter]:
    """Return the weights that require gradients, by name, in the order of a step's parameters."""
    return {name: weight for name, weight in module.named_parameters() if weight.requires_grad}


def validate_layers(module: nn.Module) -> None:
    """Raise `QueryError` listing every layer or weight of `module` that cannot be trained privately."""
    layer_violations = [
        f"{name or 'the module'} ({type(layer).__name__}) {violation}"
        for name, layer in module.named_modules()
        for violation in _find_layer_violations(layer)
    ]
    _raise_violations([*layer_violations, *_find_weight_violations(module)])


@contextlib.contextmanager
def use_default_torch_settings(thread_count: int | None = None) -> Iterator[None]:
    """Override the caller's PyTorch settings temporarily, and silence warnings, which could depend on the rows."""
    with _settings_lock, contextlib.ExitStack() as restore:
        restore.callback(torch.set_num_threads, torch.get_num_threads())
        restore.callback(torch.set_default_dtype, torch.get_default_dtype())
        restore.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.set_num_threads(thread_count or torch.get_num_threads())
        torch.set_default_dtype(torch.float32)
        torch.backends.mha.set_fastpath_enabled(False)  # the fast path is not differentiable
        # cuDNN must choose the same kernels in every pass, and none that adds in an arbitrary order.
        for name, value in (("benchmark", False), ("deterministic", True)):
            restore.callback(setattr, torch.backends.cudnn, name, getattr(torch.backends.cudnn, name))
            setattr(torch.backends.cudnn, name, value)
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            warnings.catch_warnings(action="ignore"),
            torch.autocast("cpu", enabled=False),
            torch.autocast("cuda", enabled=False),
        ):
            yield


def _set_modes(module: nn.Module, *, keeps_mode: bool) -> None:
    if not keeps_mode:
        module.eval()
    for layer in module.modules():
        if (
            isinstance(layer, nn.RNNBase) and not layer.training
        ):  # cuDNN differentiates them only in training mode
            layer.dropout = 0.0
            layer.train()


def _can_unpack_inputs(module: nn.Module, input_spec: InputSpec) -> bool:
    """Return False if `module` takes all its inputs in one tuple or dict."""
    names = [tensor.name for tensor in input_spec.inputs if tensor.name]
    signature = inspect.signature(module.forward)
    try:
        signature.bind(**dict.fromkeys(names)) if names else signature.bind(*input_spec.inputs)
    except TypeError:
        return len(signature.parameters) != 1
    return True


def _raise_violations(violations: list[str]) -> None:
    if violations:
        raise QueryError("\n- ".join(["The module cannot be trained privately:", *violations]))


def _find_layer_violations(layer: nn.Module) -> Iterator[str]:
    tensors = itertools.chain(layer.parameters(recurse=False), layer.buffers(recurse=False))
    if any(map(nn.parameter.is_lazy, tensors)):
        yield "has no shape yet. Run a synthetic example through the module first."
    if isinstance(layer, BATCH_NORMS) and (layer.training or layer.running_mean is None):
        yield (
            "mixes the examples of a batch. Keep pretrained statistics with veilsum.torch.freeze_batch_norm(module), "
            "or use GroupNorm with veilsum.torch.convert_batch_norm(module)."
        )
    if isinstance(layer, _INSTANCE_NORMS) and layer.track_running_stats and layer.training:
        yield "keeps statistics of the data. Set track_running_stats=False."
    if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
        if layer.max_norm is not None:
            yield "rewrites the weights that a batch uses. Leave max_norm out."
        if layer.scale_grad_by_freq:
            yield "scales gradients by counts over the batch. Leave scale_grad_by_freq out."
        if layer.sparse:
            yield "has sparse gradients, but every weight gets noise. Leave sparse out."


def _find_weight_violations(module: nn.Module) -> Iterator[str]:
    trainable = [weight for weight in module.parameters() if weight.requires_grad]
    if any(map(nn.parameter.is_lazy, trainable)):
        return  # `_find_layer_violations` reports these
    weight_count = sum(weight.numel() for weight in trainable)
    if not 0 < weight_count <= MAX_WEIGHTS:
        yield f"it has {weight_count:,} trainable weights, but needs from 1 to {MAX_WEIGHTS:,}. See requires_grad."
    elif not all(map(_is_finite_and_real, trainable)):
        yield "some of its weights are not finite real numbers. Initialise them."


def _is_finite_and_real(weight: Tensor) -> bool:
    return weight.is_floating_point() and not weight.is_meta and bool(weight.isfinite().all())


def _find_forward_violations(module: IsolatedModule) -> Iterator[str]:
    """Run `module` on synthetic batches, and yield each way in which it is stateful, random or mixes examples."""
    batch = module.generate_synthetic_batch(_PROBE_BATCH_SIZE)
    # Every example except the second changes, and the second's output must not.
    other_inputs = module.generate_synthetic_batch(_PROBE_BATCH_SIZE, seed=1).inputs
    changed_inputs = [
        3 * other if other.is_floating_point() else 1 - tensor
        for tensor, other in zip(batch.inputs, other_inputs, strict=True)
    ]
    for changed, tensor in zip(changed_inputs, batch.inputs, strict=True):
        changed[1] = tensor[1]

    def compute_outputs(inputs: Sequence[Tensor]) -> list[Tensor]:
        with module.use_seed(0), torch.no_grad():
            output = module.compute_output([tensor.clone() for tensor in inputs], batch.targets.clone())
        return [tensor.clone() for tensor in losses.iterate_tensors(output)]

    initial_buffers = [buffer.clone() for buffer in module.module.buffers()]
    with module.use_seed(0), torch.no_grad():
        module.inspect_outputs()
    outputs = compute_outputs(batch.inputs)
    changed_outputs = compute_outputs(changed_inputs)
    repeated_outputs = compute_outputs(batch.inputs)

    if not all(map(_are_close, initial_buffers, module.module.buffers())):
        yield "its forward changes a buffer, which would retain information about the data. Do not modify buffers."
    if not all(map(_are_close, outputs, repeated_outputs)):
        yield "its forward depends on earlier examples, or is random without using PyTorch's generator."
    elif any(output.shape[:1] != (_PROBE_BATCH_SIZE,) for output in outputs):
        yield "its output must have an entry for each example along its first axis."
    elif not all(
        _are_close(before[1], after[1]) for before, after in zip(outputs, changed_outputs, strict=True)
    ):
        yield (
            "its forward mixes examples: one example's output changed with the others in its batch. Look for a mean, "
            "a softmax or a reshape across the first axis, and set batch_first=True."
        )
    elif module.uses_default_loss and (
        violation := _find_output_violation(module, outputs[0][0], batch.targets[0])
    ):
        yield violation
    else:  # raises if the loss cannot be computed or differentiated
        example = module.generate_synthetic_batch(1)
        with module.use_seed(0):
            loss = module.compute_loss(example.inputs, example.targets)
        torch.autograd.grad(loss, list(module.weights.values()), allow_unused=True)


def _find_output_violation(module: IsolatedModule, scores: Tensor, target: Tensor) -> str | None:
    """Return why the default loss cannot compare one example's `scores` with its `target`, or None if it can."""
    score_count = scores.numel()
    if isinstance(module.input_spec.target, Grouping):
        class_count = module.input_spec.target.group_count - 1
        is_binary_logit = score_count == 1 and class_count == 2
        if score_count != class_count and not is_binary_logit:
            return (
                f"it gives {score_count} scores for each example, but the target has {class_count} classes."
            )
    elif target.is_floating_point() and score_count != target.numel():
        return (
            f"it gives {score_count} values for each example, but a target has {target.numel()}. "
            "Give labels as integers."
        )
    return None


def _are_close(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.allclose(first, second, rtol=1e-6, atol=1e-9, equal_nan=True)


def _describe_inputs(input_spec: InputSpec) -> str:
    if input_spec.features:
        return (
            f"The features make {input_spec.inputs[0].shape[0]} inputs: one for each number, and one for each of a "
            "category's values and for its null."
        )
    return f"Each example has {input_spec.describe()}, and is also run as a batch of one."
