"""The Laplace and Gaussian mechanisms for values that the caller has computed.

No ledger is charged, so each call spends its ε again. Each value is rounded to a grid whose step is a power of two,
exact integer noise is added, and the result is the float nearest to that exact sum. The bits of the result therefore
reveal nothing beyond the noisy integer.
"""

import contextlib
import math
import numbers
from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from veilsum.accounting import Amount, PrivacyCost, gaussian_sigma
from veilsum.errors import InputError
from veilsum.noise.distributions import Gaussian, Laplace, Noise
from veilsum.noise.samplers import CHUNK_SIZE, Int64Array

# In this range the grid step and its multiples are normal floats, so scaling by the step is exact.
MIN_SENSITIVITY = 1e-200
MAX_SENSITIVITY = 1e200
_MAX_ROUNDING_OVERHEAD = Fraction(
    1, 2**11
)  # the relative increase in noise that rounding to the grid may cause
_MIN_SCALE_IN_STEPS = 2**24
_MAX_EXACT_INTEGER = 2**53
_MAX_DECIMAL_EXPONENT = 5000  # a short Decimal can represent an integer that is too large to construct

type Float64Array = NDArray[np.float64]
type Number = float | Fraction | Decimal


@overload
def laplace(values: Number, sensitivity: Number, epsilon: Amount) -> float: ...
@overload
def laplace(values: ArrayLike, sensitivity: Number, epsilon: Amount) -> Float64Array: ...
def laplace(values: Number | ArrayLike, sensitivity: Number, epsilon: Amount) -> float | Float64Array:
    """Add Laplace noise of scale `sensitivity`/`epsilon` to a number, or to each element of an array.

    The result is ε-DP. No ledger is charged.

    Args:
        values: A number or an array. Its shape must not depend on any person's data.
        sensitivity: The maximum L1 norm of one person's effect on the whole array.
        epsilon: The privacy parameter ε.

    Returns:
        A float for a number, or a float64 array of the same shape for an array.

    Raises:
        InputError: If an argument is out of range, or `values` contains NaN, infinity or a non-numeric value, which no
            sensitivity can bound.
    """
    exact_sensitivity = _parse_sensitivity(sensitivity)
    noise_multiplier = 1 / Fraction(PrivacyCost.from_amounts(epsilon).epsilon)
    array = _parse_values(values)
    grid_step, grid_sensitivity = _choose_grid(
        exact_sensitivity, noise_multiplier, rounding_steps=max(array.size, 1)
    )
    return _add_noise(Laplace(grid_sensitivity * noise_multiplier), array, grid_step)


@overload
def gaussian(values: Number, sensitivity: Number, epsilon: Amount, delta: Amount) -> float: ...
@overload
def gaussian(values: ArrayLike, sensitivity: Number, epsilon: Amount, delta: Amount) -> Float64Array: ...
def gaussian(
    values: Number | ArrayLike, sensitivity: Number, epsilon: Amount, delta: Amount
) -> float | Float64Array:
    """Add the smallest Gaussian noise that is (ε, δ)-DP (Balle and Wang 2018) to a number or an array.

    No ledger is charged.

    Args:
        values: A number or an array. Its shape must not depend on any person's data.
        sensitivity: The maximum L2 norm of one person's effect on the whole array.
        epsilon: The privacy parameter ε.
        delta: The privacy parameter δ. It must be positive.

    Returns:
        A float for a number, or a float64 array of the same shape for an array.

    Raises:
        InputError: If an argument is out of range, or `values` contains NaN, infinity or a non-numeric value, which no
            sensitivity can bound.
    """
    cost = PrivacyCost.from_amounts(epsilon, delta)
    exact_sensitivity = _parse_sensitivity(sensitivity)
    noise_multiplier = Fraction(gaussian_sigma(cost.epsilon, cost.delta))
    array = _parse_values(values)
    grid_step, grid_sensitivity = _choose_grid(
        exact_sensitivity, noise_multiplier, rounding_steps=math.isqrt(array.size) + 1
    )
    return _add_noise(Gaussian((grid_sensitivity * noise_multiplier) ** 2), array, grid_step)


def _choose_grid(
    sensitivity: Fraction, noise_multiplier: Fraction, rounding_steps: int
) -> tuple[float, Fraction]:
    """Return the grid step, and the sensitivity in steps including the `rounding_steps` that rounding can add."""
    max_step = sensitivity * min(
        _MAX_ROUNDING_OVERHEAD / rounding_steps, noise_multiplier / _MIN_SCALE_IN_STEPS
    )
    grid_step = math.ldexp(0.5, math.frexp(max_step)[1])
    return grid_step, sensitivity / Fraction(grid_step) + rounding_steps


def _add_noise(noise: Noise, array: NDArray[Any], grid_step: float) -> float | Float64Array:
    flat_values = array.reshape(-1)
    result = np.empty(array.size)
    for start in range(0, array.size, CHUNK_SIZE):
        chunk = flat_values[start : start + CHUNK_SIZE]
        result[start : start + CHUNK_SIZE] = _add_on_grid(chunk, noise.draw_samples(chunk.size), grid_step)
    return result.reshape(array.shape) if array.ndim else float(result[0])


def _add_on_grid(values: NDArray[Any], samples: Int64Array, grid_step: float) -> Float64Array:
    """Return the floats nearest to (round(value / `grid_step`) + sample) × `grid_step`."""
    if _fits_float64(values) and _fits_float64(samples):
        with np.errstate(over="ignore", under="ignore"):
            result: Float64Array = np.multiply(values, 1 / grid_step, dtype=np.float64)
        # Both terms are exactly represented integers of any magnitude, and IEEE 754 rounds their exact sum.
        np.rint(result, out=result)
        result += samples
        if np.isfinite(result).all():
            result *= grid_step
            return result
    exact_step = Fraction(grid_step)
    return np.array(
        [
            _round_to_float((round(_to_fraction(value) / exact_step) + sample) * exact_step)
            for value, sample in zip(values.tolist(), samples.tolist(), strict=True)
        ]
    )


def _fits_float64(array: NDArray[Any]) -> bool:
    """Return whether float64 represents every element exactly."""
    if array.dtype.kind in "iu":
        return int(array.min()) >= -_MAX_EXACT_INTEGER and int(array.max()) <= _MAX_EXACT_INTEGER
    return array.dtype.kind in "bf" and array.itemsize <= 8


def _round_to_float(number: Fraction) -> float:
    try:
        return float(number)
    except OverflowError:
        return math.inf if number > 0 else -math.inf


def _to_fraction(value: Any) -> Fraction:
    if isinstance(value, Decimal) and abs(value.adjusted()) > _MAX_DECIMAL_EXPONENT:
        raise InputError(
            f"values contains a Decimal whose exponent is outside ±{_MAX_DECIMAL_EXPONENT}. Clip or round it."
        )
    try:
        if isinstance(value, numbers.Integral):
            return Fraction(int(value))
        return Fraction(*value.as_integer_ratio())
    except AttributeError, OverflowError, ValueError:
        raise InputError(
            "values contains NaN, infinity or a non-numeric value, which no sensitivity can bound. "
            "Clip or replace such values before aggregating them."
        ) from None


def _parse_values(values: object) -> NDArray[Any]:
    error = InputError(
        "values must be a real number, or a rectangular array of real numbers with none missing."
    )
    try:
        array = _to_exact_array(values)
    except TypeError, ValueError:
        raise error from None
    # Only masked arrays have `recordmask`. Testing for it first avoids importing numpy.ma.
    has_masked_values = hasattr(values, "recordmask") and np.ma.is_masked(values)
    if array.dtype.kind not in "biufO" or has_masked_values:
        raise error
    return array


def _to_exact_array(values: Any) -> NDArray[Any]:
    """Convert like `np.asarray`, but do not round the large integers of a list or table that also contains floats."""
    array = np.asarray(values)
    is_table = hasattr(values, "columns")
    may_mix_types = array.dtype.kind == "f" and (is_table or isinstance(values, Sequence))
    if not may_mix_types or not (abs(array) >= np.float64(_MAX_EXACT_INTEGER)).any():
        return array
    if not is_table:
        return np.asarray(values, dtype=object)
    # Arrow tables list their names in `column_names`; pandas and Polars list them in `columns`.
    column_names = getattr(values, "column_names", values.columns)
    columns = [np.asarray(values[name]).tolist() for name in column_names]
    return np.array(columns, dtype=object).T.reshape(array.shape)


def _parse_sensitivity(value: object) -> Fraction:
    with contextlib.suppress(InputError):
        sensitivity = _to_fraction(value)
        if not isinstance(value, bool) and MIN_SENSITIVITY <= _round_to_float(sensitivity) <= MAX_SENSITIVITY:
            return sensitivity
    raise InputError(
        f"sensitivity must be a number from 1e-200 to 1e200, not {value!r:.60}. "
        "Pass the maximum change that one person can cause in the values."
    )
