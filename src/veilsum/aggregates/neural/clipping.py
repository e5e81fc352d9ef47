"""Clips per-example gradients to bounded integer vectors, and sums them exactly, on any device.

Claim: each row adds either an integer vector with an L2 norm of at most `ClippingBound.max_norm` or nothing, and the
sum is exact. Assumption: float32 and float64 sums and matrix products round as IEEE 754 specifies, in any order.

Rows are scaled in floating point to just inside the bound and rounded. The bound is then checked on the integers,
with norms that are rounded up, and a row that fails the check (as any row with NaN or infinity does) adds nothing.
Errors before the check therefore affect only accuracy.

A layer that applies one matrix at T positions has the gradient LᵀR, where R holds its T inputs and L the gradients at
its T outputs. Both factors are rounded, so LᵀR has integer elements. Its squared norm is the inner product of the Gram
matrices LLᵀ and RRᵀ, and the sum over examples is one matrix product, so it is never materialized (Goodfellow 2015;
Bu et al. 2023).

Integers add exactly in floating point, in any order, while every partial sum is at most 2^24 (float32) or 2^53
(float64). The Cauchy–Schwarz inequality bounds the partial sums and so determines the dtype. The total is the same
in either dtype.
"""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

# A row that passes the check has partial sums of at most 2^40, so those of a pass stay below 2^53.
MAX_BATCH_WIDTH = 2**12
MAX_POSITION_COUNT = 2**12  # the largest T of a `ProductGradient`

# In any order, the square root of a sum of n squares is correct to within (n + 2)/2 roundings, which is slightly more
# than 2^-12 for NORM_BLOCK_SIZE terms in float32. Longer rows are split into blocks, whose norms are combined in
# float64. Integers cannot underflow.
NORM_BLOCK_SIZE = 2**13
NORM_ERROR_FACTOR = 1 + 2.0**-11
CLIP_MARGIN = 1 - 2.0**-9  # scales a row to just inside its bound
MAX_RESCALE_COUNT = 2  # for a row that rounding took outside its bound
ROW_ALIGNMENT = 8  # GPU reductions round differently for rows that start at different memory alignments

_MAX_FLOAT32_INTEGER = 2**24
# For a larger factor, the error bound in float32 could exceed 3% of the squared norm.
_MAX_FLOAT32_GRAM_SIZE = 2**19


class ClippingBound(NamedTuple):
    """The bound on one contribution, and its fixed-point encoding."""

    clip_norm: float  # the L2 norm to which a gradient is clipped
    max_norm: int  # the integer norm that represents `clip_norm`
    count_weight: int  # what each contributor adds to the last element
    element_size: float  # the typical magnitude of a clipped gradient's integer elements


class DenseGradient(NamedTuple):
    """The concatenated gradients of the weights `names`, each in the order of `to_channels_last`, then any zeros."""

    names: tuple[str, ...]
    values: Tensor  # (examples, elements)


class SparseGradient(NamedTuple):
    """An embedding's gradient. Within an example, at most one nonzero row of `values` has each index."""

    name: str
    values: Tensor  # (examples, T, columns)
    indices: Tensor  # (examples, T)


class ProductGradient(NamedTuple):
    """The gradient `values`ᵀ `right` of each example, in the order of `to_channels_last`."""

    name: str
    values: Tensor  # (examples, T, rows)
    right: Tensor  # (examples, T, columns)


type Gradient = DenseGradient | SparseGradient | ProductGradient


class ClippedGradients(NamedTuple):
    """Gradients after clipping and quantization."""

    gradients: list[Gradient]  # integers, stored in floats
    scales: Tensor  # by which each row was multiplied
    norms: Tensor  # an upper bound on each row's integer norm; NaN if it is not finite


class _GramMatrix(NamedTuple):
    """The inner products of each example's T integer vectors."""

    products: Tensor  # float64, (examples, T, T)
    norms: Tensor  # upper bounds on the vectors' norms
    relative_error: Tensor  # by example, in multiples of the product of two vectors' norms


class GradientSum:
    """The exact sum of clipped gradients.

    The total has the elements of the weights in `weight_shapes`, then `max_norm` for each contributor that was
    invalid, then `count_weight` for each valid one.
    """

    def __init__(
        self, weight_shapes: Mapping[str, tuple[int, ...]], bound: ClippingBound, device: torch.device
    ) -> None:
        sizes = [math.prod(shape) for shape in weight_shapes.values()]
        self._bound = bound
        self._total = torch.zeros(sum(sizes) + 2, dtype=torch.int64, device=device)
        pieces: Sequence[Tensor] = self._total[:-2].split(sizes)  # type: ignore[no-untyped-call]
        self._weight_totals = {
            name: to_channels_last(piece.view(1, *shape))[0]
            for (name, shape), piece in zip(weight_shapes.items(), pieces, strict=True)
        }
        self._dense_sums: dict[tuple[str, ...], Tensor] = {}
        # Float32 sums of products that are not in the total yet, each with a bound on its partial sums.
        self._product_sums: dict[str, tuple[Tensor, float]] = {}
        self._valid_count = 0

    def add_rows(self, clipped: ClippedGradients, is_included: Tensor) -> None:
        """Add the rows that `is_included` selects, if they are within the bound. This overwrites the others."""
        is_valid = (is_included & (clipped.norms <= self._bound.max_norm)).cpu()
        if not is_valid.any():
            return
        self._valid_count += int(is_valid.sum())
        row_count = int(is_valid.nonzero().max()) + 1
        excluded = (~is_valid[:row_count]).nonzero().flatten().to(self._total.device)
        gradients = [_select_rows(gradient, row_count, excluded) for gradient in clipped.gradients]
        if not gradients:
            return
        sum_bounds = torch.stack([_bound_partial_sums(gradient) for gradient in gradients]).tolist()
        with use_ieee_products():
            for gradient, sum_bound in zip(gradients, sum_bounds, strict=True):
                self._add_gradient(gradient, sum_bound)

    def compute_total(self, contributor_count: int) -> Tensor:
        """Return the int64 total. Of the `contributor_count` contributors, those that were not added are invalid."""
        while self._product_sums:
            name, (partial_sum, _) = self._product_sums.popitem()
            self._add_to_weight(name, partial_sum)
        while self._dense_sums:
            names, partial_sum = self._dense_sums.popitem()
            sizes = [self._weight_totals[name].numel() for name in names]
            pieces = partial_sum[: sum(sizes)].split(sizes)  # type: ignore[no-untyped-call]
            for name, piece in zip(names, pieces, strict=True):
                self._add_to_weight(name, piece)
        self._total[-2] = self._bound.max_norm * (contributor_count - self._valid_count)
        self._total[-1] = self._bound.count_weight * self._valid_count
        return self._total

    def _add_gradient(self, gradient: Gradient, sum_bound: float) -> None:
        dtype = torch.float32 if sum_bound <= _MAX_FLOAT32_INTEGER else torch.float64
        if isinstance(gradient, SparseGradient):
            rows = gradient.values.flatten(0, 1).long()
            self._weight_totals[gradient.name].index_add_(0, gradient.indices.flatten(), rows)
        elif isinstance(gradient, DenseGradient):
            dense_sum = gradient.values.sum(0, dtype=dtype).long()
            if gradient.names in self._dense_sums:
                dense_sum += self._dense_sums[gradient.names]
            self._dense_sums[gradient.names] = dense_sum
        else:
            left = gradient.values.flatten(0, 1).to(dtype).T
            right = gradient.right.flatten(0, 1).to(dtype)
            if dtype == torch.float64:
                self._add_to_weight(gradient.name, left @ right)
                return
            partial_sum, previous_bound = self._product_sums.get(gradient.name, (None, 0.0))
            if partial_sum is not None and previous_bound + sum_bound <= _MAX_FLOAT32_INTEGER:
                self._product_sums[gradient.name] = (
                    partial_sum.addmm_(left, right),
                    previous_bound + sum_bound,
                )
                return
            if partial_sum is not None:
                self._add_to_weight(gradient.name, partial_sum)
            self._product_sums[gradient.name] = torch.mm(left, right, out=partial_sum), sum_bound

    def _add_to_weight(self, name: str, integers: Tensor) -> None:
        weight_total = self._weight_totals[name]
        weight_total += integers.long().view(weight_total.shape)


def to_channels_last(gradients: Tensor) -> Tensor:
    """Return a view of per-example `gradients` with a kernel's input channels last, where patches are cheapest."""
    return gradients.movedim(2, -1) if gradients.ndim > 3 else gradients


def compute_row_norms(rows: Tensor) -> Tensor:
    """Return the float64 L2 norms along the last axis, to within a factor of NORM_ERROR_FACTOR."""
    rows = _align_rows(rows)
    block_count, remainder = divmod(rows.shape[-1], NORM_BLOCK_SIZE)
    if rows.shape[-1] <= NORM_BLOCK_SIZE:
        return torch.linalg.vector_norm(rows, dim=-1).double()  # type: ignore[no-any-return]
    blocks = rows[..., remainder:].unflatten(-1, (block_count, NORM_BLOCK_SIZE))  # type: ignore[no-untyped-call]
    block_norms = torch.linalg.vector_norm(blocks, dim=-1).double()
    return (_sum_rows(block_norms.square()) + compute_row_norms(rows[..., :remainder]).square()).sqrt()


def clip_gradients(
    gradients: list[Gradient], row_count: int, bound: ClippingBound, device: torch.device
) -> ClippedGradients:
    """Clip each row to `bound.clip_norm`, quantize it, and bound its integer norm.

    `gradients` is overwritten, so no two dense or sparse ones may share memory. A row's result depends on no other row.
    """
    zeros = torch.zeros(row_count, dtype=torch.float64, device=device)
    right_grams: list[_GramMatrix | None] = []
    with use_ieee_products():
        for index, gradient in enumerate(gradients):
            # A module may enable autocast itself, and the error bounds do not hold for 16-bit floats.
            gradients[index] = gradient = gradient._replace(values=gradient.values.float())
            if isinstance(gradient, ProductGradient):
                gradient = gradient._replace(right=gradient.right.float())
                gradients[index] = gradient = _quantize_right_factor(gradient, bound.element_size)
            right_grams.append(
                _compute_gram(gradient.right) if isinstance(gradient, ProductGradient) else None
            )
        squared_norms = sum(map(_estimate_squared_norms, gradients, right_grams), zeros)
        scales = bound.max_norm * CLIP_MARGIN / squared_norms.sqrt().clamp(min=bound.clip_norm)
        row_scales = scales.float()
        for gradient in gradients:
            _scale_rows(gradient.values, row_scales).round_()

        for rescale_count in range(MAX_RESCALE_COUNT + 1):
            norms = sum(map(_bound_squared_norms, gradients, right_grams), zeros).sqrt()
            is_outside = norms.isfinite() & (norms > bound.max_norm)
            if rescale_count == MAX_RESCALE_COUNT or not is_outside.any():
                break
            # The other rows are multiplied by 1, so they do not change.
            row_scales = torch.where(is_outside, bound.max_norm * CLIP_MARGIN / norms, 1).float()
            for gradient in gradients:
                _scale_rows(gradient.values, row_scales).trunc_()
    return ClippedGradients(gradients, scales, norms)


def has_exact_float32_products(device: torch.device) -> bool:
    """Return whether matrix products on `device` keep all 24 bits, which a driver's settings could prevent."""
    integers = torch.arange(2**24 - 2**16, 2**24, device=device).float().view(256, 256)
    identity = torch.eye(256, dtype=torch.float32, device=device)
    with use_ieee_products():
        batched = integers.view(4, 64, 256) @ identity.repeat(4, 1, 1)
        return torch.equal(identity @ integers, integers) and torch.equal(batched.flatten(0, 1), integers)


@contextlib.contextmanager
def use_ieee_products() -> Iterator[None]:
    """Disable TensorFloat-32 and bfloat16 in float32 matrix products, in case the program has enabled them."""
    with contextlib.ExitStack() as restore:
        for backend in (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul):  # type: ignore[attr-defined]
            restore.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
        # PyTorch raises if its older setting contradicts the newer ones. Setting the older one sets them all.
        with contextlib.suppress(RuntimeError):
            restore.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
        yield


def _scale_rows(values: Tensor, scales: Tensor) -> Tensor:
    """Multiply each example's `values` by its scale, in place."""
    return values.mul_(scales.view(-1, *[1] * (values.ndim - 1)))


def _quantize_right_factor(gradient: ProductGradient, element_size: float) -> ProductGradient:
    """Round each vector of the right factor to integers of a fixed typical size, and move its unit to the left."""
    _, position_count, width = gradient.right.shape
    # The rounding errors of the two factors are then about equal.
    integer_size = math.sqrt(element_size / math.sqrt(position_count) / 2)
    units = (compute_row_norms(gradient.right) / (integer_size * math.sqrt(width))).float()[..., None]
    integers = (gradient.right * units.clamp(min=1e-30).reciprocal_()).round_()
    return ProductGradient(gradient.name, (gradient.values * units).contiguous(), integers.contiguous())


def _multiply_vectors(vectors: Tensor) -> Tensor:
    """Return the inner products of each example's vectors, in the dtype in which they were computed."""
    if vectors.shape[1] * vectors.shape[2] > _MAX_FLOAT32_GRAM_SIZE:
        vectors = vectors.double()
    return vectors @ vectors.mT


def _compute_gram(integers: Tensor) -> _GramMatrix:
    """Return the Gram matrices of `integers`.

    An inner product of n terms has an error of at most nu/(1 − nu) times the product of the two norms, where u is the
    unit roundoff (Higham 2002, section 3.1). It is exact if both squared norms are below 2^24.
    """
    if integers.shape[1] == 1:
        norms = compute_row_norms(integers) * NORM_ERROR_FACTOR
        return _GramMatrix(norms[..., None].square(), norms, norms.new_zeros(()))
    products = _multiply_vectors(integers)
    roundoff = integers.shape[2] * torch.finfo(products.dtype).eps / 2
    relative_error = roundoff / (1 - roundoff)
    products = products.double()
    squared_norms = products.diagonal(dim1=1, dim2=2)
    is_inexact = squared_norms.amax(1) >= _MAX_FLOAT32_INTEGER
    norms = (squared_norms / (1 - relative_error)).sqrt()
    return _GramMatrix(products, norms, is_inexact.double() * relative_error)


def _estimate_squared_norms(gradient: Gradient, right_gram: _GramMatrix | None) -> Tensor:
    if right_gram is None:
        return compute_row_norms(gradient.values.flatten(1)).square()
    if gradient.values.shape[1] == 1:
        return (compute_row_norms(gradient.values) * right_gram.norms)[:, 0].square()
    return _sum_rows((_multiply_vectors(gradient.values) * right_gram.products).flatten(1)).clamp(min=0)


def _bound_squared_norms(gradient: Gradient, right_gram: _GramMatrix | None) -> Tensor:
    """Return an upper bound on the squared norm of each row of an integer `gradient`.

    For a product, let S be the sum over the positions of the two vectors' norms multiplied. With relative errors a and
    b in the Gram matrices, their inner product has an error of at most (a + b + ab) S². A further 2^-24 S² covers the
    float64 arithmetic here, and makes a row with S above 2^40 fail the check.
    """
    if right_gram is None:
        return (compute_row_norms(gradient.values.flatten(1)) * NORM_ERROR_FACTOR).square()
    left_gram = _compute_gram(gradient.values)
    norm_sums = _sum_rows(left_gram.norms * right_gram.norms)
    relative_error = (1 + left_gram.relative_error) * (1 + right_gram.relative_error) - (1 - 2.0**-24)
    error_bound = relative_error * norm_sums.square()
    return _sum_rows((left_gram.products * right_gram.products).flatten(1)).clamp(min=0) + error_bound


def _align_rows(rows: Tensor) -> Tensor:
    padding_size = -rows.shape[-1] % ROW_ALIGNMENT
    return functional.pad(rows, (0, padding_size)) if padding_size else rows


def _sum_rows(rows: Tensor) -> Tensor:
    return _align_rows(rows).sum(-1)


def _select_rows(gradient: Gradient, row_count: int, excluded: Tensor) -> Gradient:
    """Return the first `row_count` rows of `gradient`, after setting those at the indices `excluded` to zero."""

    def select(tensor: Tensor) -> Tensor:
        return tensor[:row_count].index_fill_(0, excluded, 0) if len(excluded) else tensor[:row_count]

    if isinstance(gradient, DenseGradient):
        return DenseGradient(gradient.names, select(gradient.values))
    return type(gradient)(gradient.name, select(gradient.values), select(gradient[2]))


def _bound_partial_sums(gradient: Gradient) -> Tensor:
    """Return an upper bound on the magnitude of every partial sum over the rows of an integer `gradient`."""
    values = gradient.values
    if isinstance(gradient, SparseGradient):  # summed as int64
        return values.new_zeros((), dtype=torch.float64)
    if isinstance(gradient, DenseGradient):
        return torch.maximum(values.amax(), -values.amin()).double() * len(values)
    return _bound_column_norms([values, gradient.right])


def _bound_column_norms(factors: Sequence[Tensor]) -> Tensor:
    """Return an upper bound on the product of the two factors' largest column norms."""
    left_norm, right_norm = (
        torch.linalg.vector_norm(factor.flatten(0, 1), dim=0).amax() for factor in factors
    )
    # Each norm is correct to within (n + 2)/2 roundings.
    error_factor = math.exp((factors[0].shape[0] * factors[0].shape[1] + 2) * 2.0**-23)
    return left_norm.double() * right_norm * error_factor  # type: ignore[no-any-return]
