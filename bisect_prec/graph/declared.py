"""Values in the types that a model declares for them, which is all that a caller can hand to it or get from it."""

from collections.abc import Mapping

import numpy as np
from onnx import helper

from ..base.numerics.formats import FLOAT64, Format, is_float
from .model import Model, Value, Values
from .runtime.rounded import to_codes
from .types import FORMAT_OF_TYPE


def rounding_formats(values: Values, model: Model) -> dict[str, Format]:
    """Of the float values whose type is narrower than double."""
    formats = {name: FORMAT_OF_TYPE.get(model.types[name], FLOAT64) for name, x in values.items() if is_float(x)}
    return {name: fmt for name, fmt in formats.items() if fmt is not FLOAT64}


@np.errstate(all="ignore")
def as_declared(values: Values, model: Model, narrow: Mapping[str, Format] | None = None) -> Values:
    """Rounded to their types, or to the `narrow` format of some, and still in types that numpy computes with."""
    formats = rounding_formats(values, model)
    formats |= {name: fmt for name, fmt in (narrow or {}).items() if is_float(values.get(name))}
    return values | {name: fmt.round(values[name]) for name, fmt in formats.items()}


@np.errstate(all="ignore")
def as_fed(values: Values, model: Model) -> Values:
    """In those very types, as a runtime takes them."""

    def typed(value: Value, elem_type: int) -> Value:
        if isinstance(value, list):
            return [typed(item, elem_type) for item in value]
        if not (is_float(value) and elem_type):
            return value
        if elem_type not in FORMAT_OF_TYPE:
            return to_codes(value, elem_type)
        return value.astype(helper.tensor_dtype_to_np_dtype(elem_type), copy=False)

    return {name: typed(value, model.types[name]) for name, value in values.items()}
