"""The exact integer arithmetic of clipped gradient sums, against NumPy's and Python's integers."""

import numpy as np
import pytest
import torch

from tests.torch_modules import DEVICES
from veilsum.aggregates.neural import clipping
from veilsum.aggregates.neural.clipping import (
    NORM_ERROR_FACTOR,
    ClippedGradients,
    ClippingBound,
    DenseGradient,
    GradientSum,
    ProductGradient,
    clip_gradients,
    compute_row_norms,
)

pytestmark = pytest.mark.parametrize("device", DEVICES)


def sum_rows(gradient, shape, device, pass_count=1):
    """Return the total after adding every row of the integer `gradient` in each of `pass_count` passes."""
    row_count = len(gradient.values)
    total = GradientSum({"weight": shape}, ClippingBound(1, 2**28, 5, 1), torch.device(device))
    zeros = torch.zeros(row_count, device=device)
    for _ in range(pass_count):
        total.add_rows(ClippedGradients([gradient], zeros, zeros), zeros == 0)
    return total.compute_total(pass_count * row_count).tolist()


@pytest.mark.parametrize("max_element", [30, 100, 200, 2**13])
def test_products_sum_exactly_under_reduced_matmul_precision(device, max_element):
    """The sizes keep the float32 sum for all passes, for some, for one, and need float64."""
    rng = np.random.default_rng(0)
    left = rng.integers(0, max_element, (100, 3, 40)) * 3
    right = rng.integers(0, max_element, (100, 3, 72))
    gradient = ProductGradient(
        "weight", *(torch.tensor(array, device=device).float() for array in (left, right))
    )
    torch.set_float32_matmul_precision("medium")
    try:
        total = sum_rows(gradient, (40, 72), device, pass_count=9)
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert total == [*(9 * np.einsum("btp,btd->pd", left, right)).ravel().tolist(), 0, 5 * 900]


@pytest.mark.parametrize("width", [1, 2**13 - 1, 2**13, 100_001])
def test_norms_are_upper_bounds_and_column_sums_are_exact(device, width):
    rows = np.random.default_rng(0).integers(0, 2**22, (9, width)) * np.arange(9)[:, None] // 8
    exact_norms = np.sqrt((rows**2).sum(axis=1))
    upper_bounds = (
        compute_row_norms(torch.tensor(rows, device=device).float()).cpu().numpy() * NORM_ERROR_FACTOR
    )
    assert np.all((exact_norms <= upper_bounds) & (upper_bounds <= exact_norms * 1.001))
    for integers in (rows, rows // 64):  # summed in float64 and in float32
        gradient = DenseGradient(("weight",), torch.tensor(integers, device=device).float())
        assert sum_rows(gradient, (width,), device)[:-2] == integers.sum(axis=0).tolist()


@pytest.mark.parametrize("max_norm", [2**16, 2**22, 2**28])
@pytest.mark.parametrize("position_count", [1, 2, 16])
def test_norm_bound_of_a_product_holds_under_cancellation(device, max_norm, position_count):
    """Pairs of positions nearly cancel, so rounding in the Gram matrices is far larger than the true squared norm."""
    generator = torch.Generator().manual_seed(0)
    left = torch.randn(64, position_count, 50, generator=generator)
    right = torch.randn(64, position_count, 30, generator=generator)
    if position_count > 1:
        left[:, 1::2] = -left[:, ::2] + torch.logspace(-7, 1, 64)[:, None, None] * left[:, 1::2]
        right[:, 1::2] = right[:, ::2]
    bound = ClippingBound(1e-6, max_norm, 1, max_norm / 1500**0.5)
    gradients = [ProductGradient("weight", left.to(device), right.to(device))]
    clipped = clip_gradients(gradients, 64, bound, torch.device(device))
    _, left_integers, right_integers = clipped.gradients[0]
    included_rows = (clipped.norms <= max_norm).nonzero().flatten().tolist()
    assert set(range(56, 64)) <= set(included_rows)
    for row in included_rows:
        factors = [
            np.array(tensor[row].long().tolist(), object) for tensor in (left_integers, right_integers)
        ]
        assert ((factors[0].T @ factors[1]) ** 2).sum() <= clipped.norms[row].item() ** 2
    assert torch.equal(left_integers[included_rows], left_integers[included_rows].round())
    assert torch.equal(right_integers, right_integers.round())


def test_integer_check_enforces_bound_if_scaling_overshoots(device, monkeypatch):
    monkeypatch.setattr(clipping, "CLIP_MARGIN", 1.02)
    bound = ClippingBound(0.01, 2**20, 5, 2**11)
    gradients = [
        ProductGradient("weight", torch.randn(8, 2, 9, device=device), torch.randn(8, 2, 7, device=device))
    ]
    total = GradientSum({"weight": (9, 7)}, bound, torch.device(device))
    is_included = torch.ones(8, dtype=torch.bool, device=device)
    total.add_rows(clip_gradients(gradients, 8, bound, torch.device(device)), is_included)
    assert total.compute_total(8).tolist() == [0] * 63 + [8 * 2**20, 0]
