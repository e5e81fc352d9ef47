"""Layers that take a whole pass at once, and record each example's gradient as dense values or as two factors.

Every tensor here has a leading axis of examples, in front of the axes that the module sees. Each function computes
what its namesake in `torch.nn.functional` does, with one shared copy of the weights. Autograd supplies only the
gradient at each output, so one backward pass yields every example's gradient (Bu et al. 2023).

Nothing here enforces the bound. It only has to keep the examples apart.
"""

import collections
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.grad import conv1d_weight, conv2d_weight, conv3d_weight

from veilsum.aggregates.neural.clipping import (
    MAX_POSITION_COUNT,
    ROW_ALIGNMENT,
    DenseGradient,
    Gradient,
    ProductGradient,
    SparseGradient,
    to_channels_last,
)

_MAX_CONCATENATED_SIZES = {
    "cpu": 2**12,
    "cuda": 2**16,
}  # smaller dense gradients are joined, which saves calls
_MAX_SPARSE_POSITIONS = 2**11  # merging repeated tokens takes the square of this

_CONVOLUTIONS = {1: torch.conv1d, 2: torch.conv2d, 3: torch.conv3d}
_WEIGHT_GRADIENTS: dict[int, Callable[..., Tensor]] = {1: conv1d_weight, 2: conv2d_weight, 3: conv3d_weight}

# Takes the gradient at a layer's output, and the layer's input.
type BackwardCallback = Callable[[Tensor, Tensor], None]
type Sizes = int | Sequence[int]


class _ObserveGradient(torch.autograd.Function):
    """The identity, whose backward pass calls a `BackwardCallback`."""

    @staticmethod
    def forward(
        ctx: Any, output: Tensor, inputs: Tensor, anchor: Tensor, callback: BackwardCallback
    ) -> Tensor:
        ctx.save_for_backward(inputs)
        ctx.callback = callback
        return output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        ctx.callback(gradient, ctx.saved_tensors[0])
        return gradient, None, None, None


class GradientRecorder:
    """Runs the layers of one pass, and collects the terms of each trainable weight's gradient.

    Attributes:
        anchor: A scalar on which every recorded layer depends. Differentiating with respect to it records the terms.
    """

    def __init__(self, weights: Mapping[str, Tensor], device: torch.device) -> None:
        self._weights = weights
        self._names_by_id = {id(weight): name for name, weight in weights.items()}
        self._terms: dict[str, list[Gradient]] = collections.defaultdict(list)
        self.anchor = torch.zeros((), device=device, requires_grad=True)

    def is_trainable(self, value: object) -> bool:
        return id(value) in self._names_by_id

    def collect_gradients(self) -> list[Gradient]:
        """Return one gradient for each weight that was used, or for each group of small ones, after backward."""
        gradients: list[Gradient] = []
        small_gradients: dict[str, Tensor] = {}
        max_small_size = _MAX_CONCATENATED_SIZES[self.anchor.device.type]
        for name, weight in self._weights.items():
            if name in self._terms:
                gradient = _combine_terms(name, self._terms.pop(name), len(weight) if weight.ndim else 1)
                if isinstance(gradient, DenseGradient) and weight.numel() <= max_small_size:
                    small_gradients[name] = gradient.values
                else:
                    gradients.append(gradient)
        if pieces := list(small_gradients.values()):
            padding_size = -sum(piece.shape[1] for piece in pieces) % ROW_ALIGNMENT
            padding = pieces[0].new_zeros(len(pieces[0]), padding_size)
            gradients.append(DenseGradient(tuple(small_gradients), torch.cat([*pieces, padding], dim=1)))
        return gradients

    def add_dense_term(self, weight: Tensor | None, values: Tensor) -> None:
        """Add `values`, which has the shape of `weight` for each example and will be overwritten, to its gradient."""
        name = self._names_by_id[id(weight)]
        self._terms[name].append(DenseGradient((name,), to_channels_last(values).reshape(len(values), -1)))

    def copy_weight(self, weight: Tensor, row_count: int) -> Tensor:
        """Return a view of `weight` for each example. This is correct for any use, but materializes the gradients."""
        copies = weight.detach().expand(row_count, *weight.shape)
        return self._observe(copies, copies, lambda gradient, _: self.add_dense_term(weight, _copy(gradient)))

    def linear(
        self, inputs: Tensor, weight: Tensor, bias: Tensor | None = None, *, is_transposed: bool = False
    ) -> Tensor:
        """With `is_transposed`, `weight` has a row for each input feature."""

        def record(gradient: Tensor, inputs: Tensor) -> None:
            self._add_linear_terms(gradient, inputs, weight, bias, is_transposed=is_transposed)

        matrix = weight.detach().T if is_transposed else weight.detach()
        return self._observe(functional.linear(inputs, matrix, _detach(bias)), inputs, record)

    def observe_recurrence(
        self, terms: Tensor, step_inputs: list[Tensor], weight: Tensor, bias: Tensor | None
    ) -> Tensor:
        """Return `terms`, to which the caller will add a linear map at each time step, which is the third axis.

        The caller applies the detached `weight` and `bias` itself, and appends each step's input to `step_inputs`.
        """

        def record(gradient: Tensor, _: Tensor) -> None:
            self._add_linear_terms(gradient, torch.stack(step_inputs, dim=2), weight, bias)

        return self._observe(terms, self.anchor, record)

    def convolution(
        self,
        inputs: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
    ) -> Tensor:
        rank = weight.ndim - 2
        kernel_size = weight.shape[2:]
        strides, dilations = _expand_sizes(stride, rank), _expand_sizes(dilation, rank)
        images = inputs.reshape(-1, *inputs.shape[-rank - 1 :])
        if padding == "same":
            extents = [step * (size - 1) for step, size in zip(dilations, kernel_size, strict=True)]
            images = functional.pad(
                images, [(extent + side) // 2 for extent in extents[::-1] for side in (0, 1)]
            )
        paddings = _expand_sizes(0 if isinstance(padding, str) else padding, rank)
        row_count = len(inputs)
        if rank == 2 and images.is_cpu:  # convolution, pooling and copying patches are all faster
            images = images.contiguous(memory_format=torch.channels_last)

        def record(gradient: Tensor, images: Tensor) -> None:
            gradient = gradient.reshape(row_count, -1, *gradient.shape[-rank - 1 :])
            if self.is_trainable(bias):
                self.add_dense_term(bias, gradient.sum((1, *range(3, gradient.ndim))))
            if not self.is_trainable(weight):
                return
            if groups == 1:
                position_count = gradient[0].numel() // len(weight)
                patches = _extract_patches(images, kernel_size, strides, paddings, dilations)
                left = gradient.movedim(2, -1).reshape(row_count, position_count, -1)
                self._add_product_term(weight, left, patches.reshape(row_count, position_count, -1))
                return
            # Each example becomes its own group of channels.
            values = _WEIGHT_GRADIENTS[rank](
                images.reshape(row_count, -1, *images.shape[1:]).transpose(0, 1).flatten(1, 2),
                (row_count * len(weight), *weight.shape[1:]),
                gradient.transpose(0, 1).flatten(1, 2),
                strides,
                paddings,
                dilations,
                row_count * groups,
            )
            self.add_dense_term(weight, values.reshape(row_count, *weight.shape))

        output = _CONVOLUTIONS[rank](
            images, weight.detach(), _detach(bias), strides, paddings, dilations, groups
        )
        return self._observe(output.reshape(*inputs.shape[: -rank - 1], *output.shape[1:]), images, record)

    def embedding(self, tokens: Tensor, weight: Tensor, padding_index: int | None) -> Tensor:
        def record(gradient: Tensor, tokens: Tensor) -> None:
            indices = tokens.reshape(len(tokens), -1).long()
            rows = gradient.reshape(*indices.shape, -1)
            if padding_index is not None:
                rows = rows.masked_fill((indices == padding_index % len(weight))[..., None], 0)
            name = self._names_by_id[id(weight)]
            self._terms[name].append(SparseGradient(name, rows, indices))

        return self._observe(functional.embedding(tokens, weight.detach()), tokens, record)

    def normalization(
        self,
        inputs: Tensor,
        normalize: Callable[[Tensor, Tensor | None, Tensor | None], Tensor],
        weight: Tensor | None,
        bias: Tensor | None,
        *,
        is_per_channel: bool,
    ) -> Tensor:
        """Return `normalize(inputs, weight, bias)`, where the weights apply to the channels or to the last axes."""
        shape = (weight if weight is not None else bias).shape  # type: ignore[union-attr]
        samples = inputs.flatten(0, 1) if is_per_channel else inputs

        def sum_positions(values: Tensor) -> Tensor:
            if is_per_channel:
                return values.reshape(*inputs_shape[:3], -1).sum((1, 3))
            return values.reshape(inputs_shape[0], -1, *shape).sum(1)

        def record(gradient: Tensor, samples: Tensor) -> None:
            if self.is_trainable(bias):
                self.add_dense_term(bias, sum_positions(gradient))
            if self.is_trainable(weight):
                normalized = normalize(samples, None, None)
                self.add_dense_term(weight, sum_positions(normalized.mul_(gradient.reshape(samples.shape))))

        inputs_shape = inputs.shape
        output = normalize(samples, _detach(weight), _detach(bias))
        return self._observe(output.reshape(inputs_shape), samples, record)

    def _observe(self, output: Tensor, inputs: Tensor, callback: BackwardCallback) -> Tensor:
        apply: Callable[..., Tensor] = _ObserveGradient.apply
        return apply(output, inputs.detach(), self.anchor, callback)

    def _add_linear_terms(
        self,
        gradient: Tensor,
        inputs: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        *,
        is_transposed: bool = False,
    ) -> None:
        left, right = (tensor.reshape(len(tensor), -1, tensor.shape[-1]) for tensor in (gradient, inputs))
        if self.is_trainable(bias):
            self.add_dense_term(bias, left.sum(1))
        if self.is_trainable(weight):
            self._add_product_term(weight, *((right, left) if is_transposed else (left, right)))

    def _add_product_term(self, weight: Tensor, left: Tensor, right: Tensor) -> None:
        name = self._names_by_id[id(weight)]
        self._terms[name].append(_choose_representation(ProductGradient(name, left, right)))


def _copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _detach(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.detach()


def _expand_sizes(sizes: Sizes, rank: int) -> tuple[int, ...]:
    values = (sizes,) if isinstance(sizes, int) else tuple(sizes)
    return values * (rank // len(values))


def _extract_patches(
    images: Tensor,
    kernel_size: Sequence[int],
    strides: Sequence[int],
    paddings: Sequence[int],
    dilations: Sequence[int],
) -> Tensor:
    """Return a view with the axes (image, *output position, *kernel position, channel)."""
    sides = [padding for padding in paddings[::-1] for _ in range(2)]
    patches = functional.pad(images.movedim(1, -1), [0, 0, *sides]).contiguous()
    for axis, (size, stride, dilation) in enumerate(zip(kernel_size, strides, dilations, strict=True), 1):
        patches = patches.unfold(axis, dilation * (size - 1) + 1, stride)[..., ::dilation]
    return patches.movedim(len(kernel_size) + 1, -1)


def _choose_representation(gradient: ProductGradient) -> Gradient:
    """Return `gradient` as two factors or as dense values, whichever is cheaper to clip. Only shapes decide."""
    _, position_count, row_count = gradient.values.shape
    column_count = gradient.right.shape[2]
    # Factors take about twice as many elementwise passes, and 50 multiply-adds cost about as much as one element.
    factor_cost = position_count * (row_count + column_count) * (1.5 + position_count / 50)
    if position_count <= MAX_POSITION_COUNT and factor_cost < row_count * column_count:
        return gradient
    return DenseGradient((gradient.name,), (gradient.values.mT @ gradient.right).flatten(1))


def _combine_terms(name: str, terms: list[Gradient], weight_rows: int) -> Gradient:
    """Return the sum of the `terms` of one weight, which has several if it is shared or its layer is called again."""
    sparse_terms = [term for term in terms if isinstance(term, SparseGradient)]
    products = [term for term in terms if isinstance(term, ProductGradient)]
    dense_terms = [term.values for term in terms if isinstance(term, DenseGradient)]
    if sparse_terms:
        rows = _join_positions([term.values for term in sparse_terms])
        indices = _join_positions([term.indices for term in sparse_terms])
        if len(sparse_terms) == len(terms) and indices.shape[1] <= min(weight_rows, _MAX_SPARSE_POSITIONS):
            return _merge_repeated_indices(SparseGradient(name, rows, indices))
        one_hot = indices[..., None] == torch.arange(weight_rows, device=indices.device)
        products.append(ProductGradient(name, one_hot.float(), rows))
    if products:
        left = _join_positions([term.values for term in products])
        right = _join_positions([term.right for term in products])
        if not dense_terms:
            return _choose_representation(ProductGradient(name, left, right))
        dense_terms.append((left.mT @ right).flatten(1))
    return DenseGradient((name,), functools.reduce(torch.add, dense_terms))


def _join_positions(tensors: list[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors, dim=1)


def _merge_repeated_indices(gradient: SparseGradient) -> SparseGradient:
    """Move the sum of each index's rows to its first occurrence, and leave zeros at the others."""
    is_equal = gradient.indices[:, :, None] == gradient.indices[:, None, :]
    is_first = ~is_equal.tril(-1).any(2, keepdim=True)
    merged = ((is_equal & is_first).float() @ gradient.values).masked_fill_(~is_first, 0)
    return SparseGradient(gradient.name, merged, gradient.indices.clone())


def count_elements(gradients: Sequence[Gradient]) -> int:
    """Return the number of elements that `gradients` store."""
    return sum(
        math.prod(item.shape) for gradient in gradients for item in gradient if isinstance(item, Tensor)
    )
