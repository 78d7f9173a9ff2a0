import math
from dataclasses import replace
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

from bisect_prec.base.numerics.formats import BFLOAT16, FLOAT16, FLOAT32, FORMATS
from bisect_prec.base.numerics.grid import Grid

NARROW = [fmt for name, fmt in FORMATS.items() if name != "float64"]


def round_by_fractions(value, fmt):
    exponent = max(math.frexp(value)[1] - 1, fmt.min_exponent)
    step = Fraction(2) ** (exponent - fmt.fraction_bits)
    rounded = float(round(Fraction(value) / step) * step)
    return rounded if abs(rounded) <= fmt.largest else math.copysign(fmt.largest if fmt.saturates else math.inf, value)


@pytest.mark.parametrize("fmt", NARROW, ids=lambda fmt: fmt.name)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_rounding_equals_exact_arithmetic(fmt, dtype):
    rng = np.random.default_rng(0)
    exponents = rng.integers(fmt.min_exponent - fmt.fraction_bits - 3, min(math.log2(fmt.largest) + 2, 127), 3000)
    # Multiples of a quarter step land on ties, and the nudge puts a third of them just beside one.
    steps = rng.integers(0, 4 << fmt.fraction_bits, 3000) / (4 << fmt.fraction_bits)
    values = ((1 + steps + rng.choice([0, 2.0**-40, -(2.0**-40)], 3000)) * 2.0**exponents).astype(dtype)
    values *= rng.choice([-1, 1], 3000).astype(dtype)
    assert fmt.round(values).tolist() == [round_by_fractions(float(value), fmt) for value in values]


@pytest.mark.parametrize(("fmt", "dtype"), [(FLOAT16, np.float16), (BFLOAT16, ml_dtypes.bfloat16)])
def test_the_arithmetic_equals_a_cast_on_random_bits(fmt, dtype):
    values = np.random.default_rng(1).integers(0, 2**32, 200_000, dtype=np.uint32).view(np.float32)
    values = np.append(values, np.float32([0, -0.0, np.inf, -np.inf, 65519.99, 65520]))
    with np.errstate(all="ignore"):
        expected = values.astype(dtype).astype(np.float32)
    got = replace(fmt).round(values)
    np.testing.assert_array_equal(got, expected)
    assert (np.signbit(got) == np.signbit(expected))[~np.isnan(got)].all()


@pytest.mark.parametrize(("fmt", "narrow"), [(FLOAT16, np.float16), (BFLOAT16, ml_dtypes.bfloat16)])
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
@np.errstate(all="ignore")
def test_the_casts_equal_the_arithmetic_on_every_value_on_every_tie_and_beside_them(fmt, narrow, dtype):
    """A copy of a format is none of the two that have casts."""
    every = np.arange(1 << 16, dtype=np.uint16).view(narrow).astype(np.float64)
    values = np.concatenate([every, every + np.copysign(fmt.spacing(every) / 2, every)]).astype(dtype)
    bits = values.view(f"u{values.itemsize}")
    values = np.concatenate([bits, bits + 1, bits - 1]).view(dtype)
    wanted = replace(fmt).round(values)
    numbers = ~np.isnan(wanted)
    for got in fmt.round(values), np.concatenate([fmt.round(few) for few in np.array_split(values, 200)]):
        assert got.dtype == np.float32 and np.isnan(got[~numbers]).all()
        np.testing.assert_array_equal(got[numbers].view(np.uint32), wanted[numbers].view(np.uint32))


@pytest.mark.parametrize("name", [name for name in FORMATS if name.startswith("float8")])
def test_float8_limits_are_those_of_ml_dtypes(name):
    info = ml_dtypes.finfo(getattr(ml_dtypes, name.replace("float8", "float8_")))
    fmt = FORMATS[name]
    assert (fmt.largest, fmt.smallest_subnormal) == (float(info.max), float(info.smallest_subnormal))
    assert fmt.round(np.float32([1e9, -np.inf])).tolist() == [fmt.largest, -fmt.largest]


@pytest.mark.parametrize(("dtype", "length"), [(np.float64, 5), (np.float64, 500), (np.float32, 500)])
def test_rounding_keeps_the_shape_of_views_scalars_and_empty_tensors(dtype, length):
    values = np.random.default_rng(2).normal(size=(3, 4, length)).astype(dtype)
    unaligned = np.frombuffer(b"." + values.tobytes(), dtype, offset=1)
    for view in values.transpose(2, 0, 1), values[::-1, :, ::2], values[0, 0, 0, ...], values[:0], unaligned:
        np.testing.assert_array_equal(FLOAT16.round(view), view.astype(np.float16), strict=False)
        assert FLOAT16.round(view).shape == view.shape


def test_spacing_equals_numpy_s():
    values = np.float32([0, 1e-7, 0.16, 1, 2047, 2048, 60000])
    np.testing.assert_array_equal(FLOAT16.spacing(FLOAT16.round(values)), np.spacing(values.astype(np.float16)))
    np.testing.assert_array_equal(FLOAT32.spacing(values), np.spacing(values))


def test_unbounded_formats_round_only_the_digits():
    values = np.array([2.0**20 + 1, 2.0**-40 * (1 + 2.0**-12)])
    assert FLOAT16.without_overflow().round(values).tolist() == [2.0**20, 0]
    assert FLOAT16.without_underflow().round(values).tolist() == [np.inf, 2.0**-40]


@pytest.mark.parametrize("ends", [(-0.93, 0.99), (0.2, 6.0), (-4.0, -1.0)])
def test_a_grid_is_the_one_that_onnxruntime_s_quantiser_chooses(ends):
    from onnxruntime.quantization.quant_utils import compute_scale_zp

    zero_point, scale = compute_scale_zp(*np.float32(ends), np.int8(-128), np.int8(127))
    grid = Grid.covering(*ends)
    assert (grid.step, grid.zero_point) == (pytest.approx(float(scale)), zero_point)
