"""Arithmetic, comparisons and logic, element by element."""

from collections.abc import Callable
from functools import reduce

import numpy as np

from bisect_prec.base.numerics.parallel import PART, by_parts
from bisect_prec.reference.ops.common import is_float
from bisect_prec.reference.ops.error_function import erf
from bisect_prec.reference.registry import Array, Trait, operator

FLOAT32_MAX = float(np.finfo(np.float32).max)

UNARY: dict[str, Callable[..., Array]] = {
    "Abs": np.abs,
    "Acos": np.arccos,
    "Acosh": np.arccosh,
    "Asin": np.arcsin,
    "Asinh": np.arcsinh,
    "Atan": np.arctan,
    "Atanh": np.arctanh,
    "BitwiseNot": np.invert,
    "Ceil": np.ceil,
    "Cos": np.cos,
    "Cosh": np.cosh,
    "Exp": np.exp,
    "Floor": np.floor,
    "IsNaN": np.isnan,
    "Log": np.log,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Reciprocal": np.reciprocal,
    "Round": np.rint,
    "Sign": np.sign,
    "Sin": np.sin,
    "Sinh": np.sinh,
    "Sqrt": np.sqrt,
    "Tan": np.tan,
    "Tanh": np.tanh,
}

BINARY: dict[str, np.ufunc] = {
    "Add": np.add,
    "And": np.logical_and,
    "BitwiseAnd": np.bitwise_and,
    "BitwiseOr": np.bitwise_or,
    "BitwiseXor": np.bitwise_xor,
    "Equal": np.equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Mul": np.multiply,
    "Or": np.logical_or,
    "Sub": np.subtract,
    "Xor": np.logical_xor,
}

VARIADIC: dict[str, np.ufunc] = {"Max": np.maximum, "Min": np.minimum, "Sum": np.add}

_TRAITS: dict[str, list[Trait]] = {
    **{name: ["adds"] for name in ("Add", "Sub", "Sum")},
    **{name: ["picks"] for name in ("Max", "Min", "Abs", "Neg")},
    **{name: ["steps"] for name in ("Ceil", "Floor", "Round", "Sign")},
}


def _unary(function: Callable[..., Array]) -> Callable[[Array], Array]:
    return lambda x, /: function(x) if x.size <= PART else by_parts(function, x)


def _binary(function: np.ufunc) -> Callable[[Array, Array], Array]:
    return lambda a, b, /: function(a, b) if a.size <= PART and b.size <= PART else by_parts(function, a, b)


def _variadic(function: np.ufunc) -> Callable[..., Array]:
    return lambda *terms: reduce(function, terms)


# A bare ufunc would take a surplus input for `out` and write to it.
for _name, _function in UNARY.items():
    operator(_name, traits=_TRAITS.get(_name, ()))(_unary(_function))
for _name, _ufunc in BINARY.items():
    operator(_name, traits=_TRAITS.get(_name, ()))(_binary(_ufunc))
for _name, _ufunc in VARIADIC.items():
    operator(_name, traits=_TRAITS.get(_name, ()))(_variadic(_ufunc))


@operator("Erf")
def erf_operator(x: Array) -> Array:
    return by_parts(erf, x).astype(x.dtype, copy=False)


@operator("Mean", traits=["sums"])
def mean(*terms: Array) -> Array:
    return reduce(np.add, terms) / len(terms)


def _check_divisor(b: Array) -> None:
    if not is_float(b) and not b.all():
        raise ZeroDivisionError("integer division by zero")


@operator("Div")
def div(a: Array, b: Array) -> Array:
    if is_float(a):
        return by_parts(np.divide, a, b)
    _check_divisor(b)
    # Integers round toward zero, where numpy rounds down.
    return (a - np.fmod(a, b)) // b


@operator("Mod", traits=["jumps"])
def mod(a: Array, b: Array, *, fmod: int = 0) -> Array:
    _check_divisor(b)
    return np.fmod(a, b) if fmod else np.mod(a, b)


@operator("Pow")
def power(x: Array, y: Array) -> Array:
    if not is_float(x):
        if is_float(y) or (y < 0).any():
            return np.power(x, y, dtype=np.float64).astype(x.dtype)
        return np.power(x, y.astype(x.dtype))
    # Norms square and Gelu cubes, and pow() is tens of times slower than a product.
    if y.size == 1 and y.ndim <= x.ndim and y.item() in (2, 3):
        return x * x if y.item() == 2 else x * x * x
    # As an array, since numpy turns a scalar 0.5 into sqrt, which differs from pow at -inf.
    return np.power(x, np.broadcast_to(y, np.broadcast_shapes(x.shape, y.shape)).astype(np.float64))


@operator("BitShift")
def bit_shift(x: Array, y: Array, *, direction: str) -> Array:
    return {"LEFT": np.left_shift, "RIGHT": np.right_shift}[direction](x, y)


@operator("IsInf")
def is_inf(x: Array, *, detect_negative: int = 1, detect_positive: int = 1) -> Array:
    return ((x == np.inf) & bool(detect_positive)) | ((x == -np.inf) & bool(detect_negative))


@operator("Where", traits=["picks"])
def where(condition: Array, x: Array, y: Array) -> Array:
    return np.where(condition, x, y)


@operator("Clip", since=11, traits=["picks"])
def clip(x: Array, low: Array | None = None, high: Array | None = None) -> Array:
    # A missing bound is the end of the type's range, so it turns an infinity into float32's largest
    # number. Finite values are left alone, or the reference would share an overflow.
    if low is not None:
        x = np.maximum(x, low.reshape(()))
    elif is_float(x):
        x = np.where(x == -np.inf, -FLOAT32_MAX, x)
    if high is not None:
        x = np.minimum(x, high.reshape(()))
    elif is_float(x):
        x = np.where(x == np.inf, FLOAT32_MAX, x)
    return x


@operator("Clip", traits=["picks"])
def clip_by_attributes(x: Array, *, min: float | None = None, max: float | None = None) -> Array:
    return clip(x, *(None if bound is None else np.asarray(bound) for bound in (min, max)))
