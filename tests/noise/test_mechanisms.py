import functools
import math
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

from tests.noise.oracles import matches_distribution
from veilsum.accounting import gaussian_sigma
from veilsum.errors import InputError
from veilsum.noise import mechanisms
from veilsum.noise.mechanisms import gaussian, laplace

for_both_mechanisms = pytest.mark.parametrize(
    "mechanism", [laplace, functools.partial(gaussian, delta=1e-6)], ids=["laplace", "gaussian"]
)
INVALID_ARGUMENTS = [
    math.nan,
    math.inf,
    -math.inf,
    0,
    -1,
    True,
    np.True_,
    "many",
    None,
    [1],
    1j,
    10**400,
    Decimal("1e999999999"),
]


@pytest.mark.parametrize(("sensitivity", "epsilon"), [(200, 0.5), (1e-150, 0.01), (1e150, 50)])
def test_noise_has_documented_distribution(sensitivity, epsilon):
    values = np.arange(500_000) * float(sensitivity)
    bin_edges = range(-3000, 3001, 250)
    noise = (laplace(values, sensitivity, epsilon) - values) / (sensitivity / epsilon)
    assert matches_distribution(
        noise * 1000, lambda k: 0.5 + np.sign(k) * np.expm1(-abs(k) / 1000) / 2, bin_edges
    )
    sigma = gaussian_sigma(epsilon, 1e-6)
    noise = (gaussian(values, sensitivity, epsilon, 1e-6) - values) / sensitivity / sigma
    assert matches_distribution(noise * 1000, lambda k: special.ndtr(-k / 1000), bin_edges)


@given(st.floats(1e-200, 1e200), st.floats(1e-4, 1e12), st.integers(1, 10**6))
def test_noise_covers_rounding_with_overhead_below_one_thousandth(sensitivity, epsilon, size):
    values = np.broadcast_to(0.0, size)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mechanisms, "_add_noise", lambda noise, _, grid_step: (noise, Fraction(grid_step)))
        noise, grid_step = laplace(values, sensitivity, epsilon)
        sensitivity_in_steps = Fraction(sensitivity) / grid_step
        assert (
            sensitivity_in_steps + size
            <= noise.scale * Fraction(str(epsilon))
            <= sensitivity_in_steps * Fraction("1.001")
        )
        assert math.frexp(grid_step)[0] == 0.5

        noise, grid_step = gaussian(values, sensitivity, epsilon, 1e-9)
        sensitivity_in_steps = Fraction(sensitivity) / grid_step
        covered_sensitivity_squared = noise.variance / Fraction(gaussian_sigma(epsilon, 1e-9)) ** 2
        assert (
            (sensitivity_in_steps + Fraction(math.sqrt(size))) ** 2
            <= covered_sensitivity_squared
            <= (sensitivity_in_steps * Fraction("1.001")) ** 2
        )


@given(
    st.floats(allow_nan=False, allow_infinity=False) | st.integers(-(2**63), 2**63 - 1),
    st.integers(-(2**62), 2**62) | st.integers(-100, 100),
    st.integers(-740, 660),
)
def test_output_is_float_nearest_to_exact_noisy_value(value, sample, exponent):
    grid_step = Fraction(2) ** exponent
    expected = float((round(Fraction(value) / grid_step) + sample) * grid_step)
    for array in np.array([value]), np.array([value], dtype=object):
        assert mechanisms._add_on_grid(array, np.array([sample]), float(grid_step))[0].hex() == expected.hex()


@for_both_mechanisms
def test_neighboring_inputs_share_one_output_grid(mechanism):
    """With floating-point noise, an input of 0 gives outputs with low bits that an input of 1 cannot."""
    max_denominators = []
    for value in 0.0, 0.1, 1.0:
        outputs = mechanism(np.full(5000, value), 1, 1)
        max_denominators.append(max(output.as_integer_ratio()[1] for output in outputs.tolist()))
    assert len(set(max_denominators)) == 1


@pytest.mark.parametrize(
    "build_input",
    [
        lambda integer: integer,
        lambda integer: [integer, 0.5],
        lambda integer: np.array([integer], np.int64),
        lambda integer: np.array([integer], np.uint64),
        lambda integer: [Decimal(integer), Fraction(1, 3)],
        lambda integer: pd.Series([integer], dtype="Int64"),
        lambda integer: pd.DataFrame({"a": [integer, 1], "b": [0.5, 2]}),
        lambda integer: pl.DataFrame({"a": [integer, 1], "b": [0.5, 2.0]}),
        lambda integer: pa.table({"a": [integer, 1], "b": [0.5, 2.0]}),
    ],
)
def test_large_integer_is_not_rounded_before_adding_noise(build_input):
    # 2^60 + 128 lies midway between two floats. If it were rounded first, the output would always be the lower.
    outputs = {np.ravel(laplace(build_input(2**60 + 128), 1, 1))[0] for _ in range(60)}
    assert outputs == {2.0**60, 2.0**60 + 256}


@for_both_mechanisms
def test_extreme_values_are_preserved(mechanism):
    values = [1.7976931348623157e308, -1e300, 1e30, 5e-324]
    with np.errstate(all="raise"):
        assert mechanism(np.array(values), 1e-30, 1).tolist() == pytest.approx(values, rel=1e-15, abs=1e-27)
    assert mechanism([10**400, -(10**400)], 1, 1).tolist() == [math.inf, -math.inf]


@for_both_mechanisms
@pytest.mark.parametrize("epsilon", [1e-6, 1e12])
def test_min_and_max_epsilon_are_supported(mechanism, epsilon):
    assert 0 < np.abs(mechanism(np.zeros(100), 1, epsilon)).max() < (1e8 if epsilon < 1 else 1e-5)


@for_both_mechanisms
@pytest.mark.parametrize(
    "value", [948, 948.0, np.float32(948), np.int8(9), Decimal(948), Fraction(1, 3), True]
)
def test_scalar_input_returns_float(mechanism, value):
    output = mechanism(values=value, sensitivity=np.float32(1), epsilon=1e6)
    assert type(output) is float
    assert output == pytest.approx(float(value), abs=0.01)


@for_both_mechanisms
@pytest.mark.parametrize(
    "values",
    [
        [],
        [1, 2.5],
        range(3),
        [np.float16(1)],
        np.zeros((2, 0)),
        np.arange(6, dtype=np.longdouble),
        np.arange(6, dtype=">f4").reshape(2, 3).T,
        np.arange(100_000)[::-2],
        pd.Series([1.0, 2.0]),
        pl.Series([1, 2]),
        pd.DataFrame({"a": [1, 2, 3], "b": [0.5, 2, 1e20]}),
    ],
)
def test_array_keeps_shape_and_order_and_is_not_modified(mechanism, values):
    original = np.array(values, dtype=float)
    output = mechanism(values, 1, 1e6)
    assert (output.shape, output.dtype) == (original.shape, np.float64)
    assert np.allclose(output, original, rtol=0, atol=0.01)
    assert np.array_equal(values, original)


@for_both_mechanisms
@pytest.mark.parametrize(
    "values",
    [
        math.nan,
        [1, math.inf],
        [1, None],
        [Decimal("NaN")],
        [Decimal("1e999999999")],
        "12",
        ["secret"],
        [1j],
        [[1], [1, 2]],
        {"secret": 1},
        np.ma.array([1, 2], mask=[0, 1]),
        np.array(["2020-01-01"], "datetime64[D]"),
        pd.Series([1, None], dtype="Int64"),
    ],
)
def test_non_numeric_values_are_rejected_without_being_quoted(mechanism, values):
    with pytest.raises(InputError, match=r"^values") as error_info:
        mechanism(values, 1, 1)
    assert "secret" not in str(error_info.value)


@for_both_mechanisms
@pytest.mark.parametrize("argument", INVALID_ARGUMENTS, ids=lambda argument: repr(argument)[:20])
@pytest.mark.parametrize("name", ["sensitivity", "epsilon"])
def test_invalid_argument_is_named_in_error(mechanism, name, argument):
    with pytest.raises(InputError, match=name):
        mechanism([1.0], **{"sensitivity": 1, "epsilon": 1, name: argument})


@pytest.mark.parametrize("argument", [*INVALID_ARGUMENTS, 1, 1e-31], ids=lambda argument: repr(argument)[:20])
def test_invalid_delta_is_named_in_error(argument):
    with pytest.raises(InputError, match="delta"):
        gaussian(1.0, 1, 1, argument)


def test_noise_that_would_overflow_64_bits_is_rejected():
    with pytest.raises(InputError, match="larger epsilon"):
        laplace(np.broadcast_to(0.0, 10**8), 1, 1e-6)
