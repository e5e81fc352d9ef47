"""A data owner's side of a training step: sample examples or clients, and sum their clipped vectors.

Claim for DP-SGD: an example's contribution depends only on that example, its own seed and the weights, and no example
or weight causes an error. Floating-point rounding depends on the order of operations, which kernels choose by a
batch's shape and a row's position in it. A coordinator could magnify the difference by cancellation, so that one more
example changed the contributions of all the others. Every pass is therefore padded to one public shape.

Assumption: at a fixed shape, a kernel treats every row identically. That is tested bit for bit on synthetic rows, on
the device that trains, and if it fails, examples are processed one at a time.

Claim for federated averaging: a client's contribution depends only on its own examples, the weights and fresh
randomness, and no client causes an error.
"""

import contextlib
import functools
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from veilsum.aggregates.neural.arrays import ExampleDataset
from veilsum.aggregates.neural.clipping import ClippingBound, Gradient, GradientSum, clip_gradients
from veilsum.aggregates.neural.factories import PACKAGE_PREFIXES
from veilsum.aggregates.neural.guards import IndexGuard
from veilsum.aggregates.neural.layers import GradientRecorder, count_elements
from veilsum.aggregates.neural.losses import iterate_tensors
from veilsum.aggregates.neural.modules import (
    Batch,
    IsolatedModule,
    ModuleSnapshot,
    use_default_torch_settings,
)
from veilsum.aggregates.neural.per_sample_gradients import (
    DropoutMasks,
    PassResult,
    compute_batched_gradients,
    compute_single_gradient,
)
from veilsum.noise import csprng
from veilsum.plan import Int64Array

# Kernels process 4, 6, 8, 16 or 32 rows at a time, and round differently in the remaining rows.
BATCH_WIDTHS = (2, 4, 6, 8, 12, 16, 24, 32, 40, 48, 64, 80, 96, 128, 144, 192, 288, 384, 576, 768, 1152, 2304)
DEFAULT_BATCH_SIZE = 192  # assumed if the number of examples is not public
MAX_TESTED_WIDTHS = 5

# Sizes in floats, of the layer outputs and gradients of one pass. They affect only speed and memory.
_CPU_CACHE_SIZE = 2**22  # a larger pass takes longer for each example
_MAX_CPU_PASS_SIZE = 2**25  # or the number of weights, if that is larger
_MAX_GPU_MEMORY_FRACTION = 1 / 4
_MULTIPLICATIONS_PER_FLOAT = 100  # in a matrix product, which take as long
_LAYER_OVERHEAD_SIZES = {"cpu": 2**15, "cuda": 2**22}  # take as long as Python does for one layer

type Parameters = NDArray[Any] | Tensor


class BatchLayout(NamedTuple):
    """How per-example gradients are computed."""

    compute_gradients: Callable[[Batch], PassResult]
    width: int  # the number of rows in every pass, after padding
    thread_count: int | None  # None keeps PyTorch's current setting


class _ExampleCost(NamedTuple):
    size: int  # of the layer outputs and the gradients, in floats
    time: float  # in floats that take as long
    layer_count: int


class LocalTraining(NamedTuple):
    """The hyperparameters of a client's SGD in one round of federated averaging."""

    epochs: int
    batch_size: int
    learning_rate: float


class GradientSampler:
    """Computes the steps of DP-SGD over one data owner's examples."""

    def __init__(
        self,
        module: IsolatedModule,
        examples: ExampleDataset,
        bound: ClippingBound,
        layout: BatchLayout,
        sampling_rate: float,
    ) -> None:
        self._module = module
        self._examples = examples
        self._bound = bound
        self._layout = layout
        self._snapshot = ModuleSnapshot(module.module)
        self._sampling_rate = sampling_rate

    def compute_sums(self, parameters: Parameters) -> Tensor:
        """Return the sum of a fresh Poisson sample's clipped gradients at the weights `parameters`."""
        sample = csprng.draw_poisson_sample(self._examples.example_count, self._sampling_rate)
        width = self._layout.width
        with use_default_torch_settings(self._layout.thread_count):
            self._module.load_weights(parameters)
            total = GradientSum(self._module.weight_shapes, self._bound, self._module.device)
            pending: list[Batch] = []  # of fewer than `width` examples in all, between iterations
            start = 0
            while start < len(sample) or pending:
                stop = start + width - sum(len(batch.seeds) for batch in pending)
                pending += _read_batches(self._examples, sample[start:stop], self._module.device)
                start = stop
                if pending:
                    pending = self._add_batch(total, _concatenate_batches(pending))
                if width == 1:  # outside vmap, a module could write an example into its weights
                    self._module.load_weights(parameters)
            return total.compute_total(len(sample))

    def _add_batch(self, total: GradientSum, batch: Batch) -> list[Batch]:
        """Add the examples of `batch` to `total`, and return those that need another pass.

        The padding repeats the batch, so a pass fails only if one of its examples does. The batch is then bisected,
        and each failing example adds nothing.
        """
        row_count = len(batch.seeds)
        positions = torch.arange(self._layout.width, device=self._module.device)
        try:
            result = self._layout.compute_gradients(batch.select_rows(positions % row_count))
            clipped = clip_gradients(result.gradients, self._layout.width, self._bound, self._module.device)
        except Exception as error:  # the message could quote the data
            if isinstance(error, torch.OutOfMemoryError) and not self._module.input_spec.has_variable_shape:
                raise  # every pass has the same shape, so no example is the cause
            result = None
        finally:
            self._snapshot.restore_state()
        if result is None:
            halves = positions[:row_count].chunk(2) if row_count > 1 else ()
            return [
                deferred for half in halves for deferred in self._add_batch(total, batch.select_rows(half))
            ]
        total.add_rows(clipped, result.is_valid & (positions < row_count))
        deferred_rows = result.is_deferred[:row_count].nonzero().flatten()
        return [batch.select_rows(deferred_rows)] if len(deferred_rows) else []


class ClientTrainer:
    """Computes the rounds of federated averaging over one data owner's clients.

    With `client_per_unit`, each privacy unit is a client. Otherwise all the examples are one client.
    """

    def __init__(
        self,
        module: IsolatedModule,
        examples: ExampleDataset,
        bound: ClippingBound,
        *,
        sampling_rate: float,
        training: LocalTraining,
        client_per_unit: bool,
    ) -> None:
        self._module = module
        self._examples = examples
        self._bound = bound
        self._sampling_rate = sampling_rate
        self._training = training
        self._snapshot = ModuleSnapshot(module.module)
        self._clients = examples.group_by_unit() if client_per_unit else [np.arange(examples.example_count)]

    def compute_sums(self, parameters: Parameters) -> Tensor:
        """Return the sum of a fresh Poisson sample of clients' clipped updates from the weights `parameters`."""
        device = self._module.device
        sample = csprng.draw_poisson_sample(len(self._clients), self._sampling_rate)
        with use_default_torch_settings():
            total = GradientSum(self._module.weight_shapes, self._bound, device)
            for client in sample:
                self._module.load_weights(parameters)
                try:
                    with self._module.use_seed(int(_draw_seeds(1)[0])):
                        update = self._compute_update(self._clients[client])
                except Exception:  # noqa: BLE001 - the client adds nothing; the message could quote its data
                    continue
                finally:
                    self._snapshot.restore_state()
                is_included = torch.ones(1, dtype=torch.bool, device=device)
                total.add_rows(clip_gradients(update, 1, self._bound, device), is_included)
            return total.compute_total(len(sample))

    def _compute_update(self, indices: Int64Array) -> list[Gradient]:
        """Run local SGD on the examples at `indices`, and return the negated change in the weights."""
        weights = list(self._module.weights.values())
        initial_weights = [weight.detach().clone() for weight in weights]
        for _ in range(self._training.epochs):
            shuffled = indices[np.argsort(csprng.draw_uint64(len(indices)))]
            for start in range(0, len(shuffled), self._training.batch_size):
                self._take_local_step(shuffled[start : start + self._training.batch_size])
        recorder = GradientRecorder(self._module.weights, self._module.device)
        for weight, initial_weight in zip(weights, initial_weights, strict=True):
            recorder.add_dense_term(weight, initial_weight.sub_(weight.detach())[None])
        return recorder.collect_gradients()

    def _take_local_step(self, indices: Int64Array) -> None:
        batches = list(_read_batches(self._examples, indices, self._module.device))
        with IndexGuard():
            batch_losses = [self._module.compute_loss(batch.inputs, batch.targets) for batch in batches]
        # One invalid example would otherwise discard its client's whole update.
        if not batch_losses or not (loss := torch.stack(batch_losses).mean()).isfinite():
            return
        weights = list(self._module.weights.values())
        for weight, gradient in zip(
            weights, torch.autograd.grad(loss, weights, allow_unused=True), strict=True
        ):
            if gradient is not None:
                weight.detach().sub_(gradient, alpha=self._training.learning_rate)


def choose_batch_layout(
    module: IsolatedModule, bound: ClippingBound, expected_batch_size: int | None
) -> BatchLayout:
    """Return the fastest layout in which `module` treats every row identically. This reads no data."""
    compute_gradients = functools.partial(compute_batched_gradients, module, DropoutMasks())
    thread_counts = dict.fromkeys((torch.get_num_threads(), 1) if module.device.type == "cpu" else (None,))
    reason = "Their shapes differ: pad them to one shape."
    if not module.input_spec.has_variable_shape:
        reason = "This machine's kernels round differently for different rows."
        try:
            with use_default_torch_settings():
                widths = _rank_batch_widths(
                    module, compute_gradients, expected_batch_size or DEFAULT_BATCH_SIZE
                )
            for thread_count in thread_counts:
                for width in widths:
                    layout = BatchLayout(compute_gradients, width, thread_count)
                    with (
                        use_default_torch_settings(thread_count),
                        contextlib.suppress(torch.OutOfMemoryError),
                    ):
                        if is_position_invariant(module, layout, bound):
                            return layout
        except Exception as error:  # noqa: BLE001 - it comes from synthetic examples
            reason = f"It cannot run under torch.vmap: {error!s:.200}"
    message = f"This module's examples are processed one at a time, which is slower. {reason}"
    warnings.warn(message, skip_file_prefixes=PACKAGE_PREFIXES)
    return BatchLayout(functools.partial(compute_single_gradient, module), 1, None)


def is_position_invariant(module: IsolatedModule, layout: BatchLayout, bound: ClippingBound) -> bool:
    """Return whether a row's gradient is bitwise identical at other positions, and beside NaN or invalid tokens."""
    batch = module.generate_synthetic_batch(layout.width)
    positions = torch.arange(layout.width, device=module.device)

    def compute_checksums(rows: Batch) -> tuple[Tensor, Tensor]:
        """Return each row's checksums before and after clipping, and whether the pass computed that row."""
        result = layout.compute_gradients(rows)
        checksums = _compute_checksums(result.gradients)
        clipped = clip_gradients(result.gradients, layout.width, bound, module.device)
        checksums += _compute_checksums([*clipped.gradients, (clipped.scales, clipped.norms)])
        return torch.stack(checksums, dim=1), result.is_valid

    expected, is_computed = compute_checksums(batch.select_rows(positions))
    if not is_computed.any():
        return False

    def matches_expected(order: Tensor, rows: Batch, is_compared: Tensor | bool = True) -> bool:
        actual, is_valid = compute_checksums(rows)
        is_compared = is_computed[order] & is_valid & is_compared
        return torch.equal(expected[order][is_compared], actual[is_compared])

    if not all(
        matches_expected(order, batch.select_rows(order)) for order in (positions.roll(1), positions.flip(0))
    ):
        return False
    for tensor in batch.inputs:
        tensor[1::2] = math.nan if tensor.is_floating_point() else -1
    try:
        return matches_expected(positions, batch, positions % 2 == 0)
    except Exception:  # noqa: BLE001 - `GradientSampler` then excludes such rows
        return True


def _compute_checksums(groups: list[Any]) -> list[Tensor]:
    """Return the sum of the bit patterns in each row of each tensor in `groups`."""
    tensors = (tensor for group in groups for tensor in group if isinstance(tensor, Tensor))
    return [
        tensor.nan_to_num().reshape(len(tensor), -1).contiguous().view(torch.int32).sum(1, dtype=torch.int32)
        for tensor in tensors
    ]


def _draw_seeds(count: int) -> Int64Array:
    return (csprng.draw_uint64(count) >> 1).view(np.int64)


def _read_batches(examples: ExampleDataset, indices: Int64Array, device: torch.device) -> Iterator[Batch]:
    for arrays in examples.read_examples(indices) if len(indices) else ():
        seeds = _draw_seeds(len(arrays[-1]))
        yield Batch.from_tensors([torch.from_numpy(array).to(device) for array in (*arrays, seeds)])


def _concatenate_batches(batches: list[Batch]) -> Batch:
    if len(batches) == 1:
        return batches[0]
    return Batch.from_tensors(
        [torch.cat(pieces) for pieces in zip(*(batch.tensors for batch in batches), strict=True)]
    )


def _measure_example(
    module: IsolatedModule, compute_gradients: Callable[[Batch], PassResult]
) -> _ExampleCost:
    output_sizes: list[int] = []
    multiplication_counts: list[int] = []

    def record_layer(layer: nn.Module, inputs: object, output: object) -> None:
        shapes = [tensor.shape for tensor in iterate_tensors(output)]
        if isinstance(layer, nn.RNNBase):  # each time step is like a layer
            output_sizes.extend([8 * shapes[0][-1]] * shapes[0][:-1].numel())
            return
        output_sizes.append(sum(shape.numel() for shape in shapes))
        if isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d):
            multiplication_counts.append(output_sizes[-1] * layer.weight.shape[1:].numel())

    with contextlib.ExitStack() as hooks:
        for layer in module.module.modules():
            if next(layer.children(), None) is None:
                hooks.enter_context(layer.register_forward_hook(record_layer))
        gradients = compute_gradients(module.generate_synthetic_batch(1)).gradients
    size = sum(output_sizes) + count_elements(gradients) + 1
    return _ExampleCost(
        size, size + sum(multiplication_counts) / _MULTIPLICATIONS_PER_FLOAT, len(output_sizes)
    )


def _rank_batch_widths(
    module: IsolatedModule, compute_gradients: Callable[[Batch], PassResult], batch_size: int
) -> list[int]:
    """Return the widths to test, in order of the estimated time of a step whose expected size is `batch_size`."""
    example_size, example_time, layer_count = _measure_example(module, compute_gradients)
    weight_count = sum(weight.numel() for weight in module.module.parameters())
    overhead_size = (layer_count + 8) * _LAYER_OVERHEAD_SIZES[module.device.type] + 1.5 * weight_count
    max_size = max(_MAX_CPU_PASS_SIZE, weight_count)
    cache_size: float = _CPU_CACHE_SIZE * torch.get_num_threads()
    if module.device.type == "cuda":
        memory_size = torch.cuda.get_device_properties(module.device).total_memory
        max_size = int(memory_size * _MAX_GPU_MEMORY_FRACTION / 4)
        cache_size = math.inf
    sample_sizes = np.maximum(batch_size + math.sqrt(batch_size) * np.linspace(-1.7, 1.7, 35), 1)

    def estimate_step_time(width: int) -> float:
        cache_time = 0.1 * example_size * math.log2(1 + width * example_size / cache_size)
        return float(np.ceil(sample_sizes / width).mean()) * (
            width * (example_time + cache_time) + overhead_size
        )

    widths = [width for width in BATCH_WIDTHS if width * example_size <= max_size] or [BATCH_WIDTHS[0]]
    ranked_widths = sorted(widths, key=estimate_step_time)
    # The most likely to pass the test comes last.
    aligned_width = max(ranked_widths, key=lambda width: math.gcd(width, 96))
    return list(dict.fromkeys([*ranked_widths[: MAX_TESTED_WIDTHS - 1], aligned_width]))
