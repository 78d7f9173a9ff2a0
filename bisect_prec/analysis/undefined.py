"""A NaN in the reference itself: agreeing with it proves nothing, so find where it comes from."""

import numpy as np

from ..graph.model import Value, Values
from ..numerics.error import as_tensor
from ..numerics.formats import is_float
from .case import Case


def _holds(test: np.ufunc, value: Value) -> bool:
    array = as_tensor(value)
    return is_float(array) and bool(test(array).any())


def has_unexplained_nan(feeds: Values, expected: Values) -> bool:
    if not any(_holds(np.isnan, value) for value in expected.values()):
        return False
    return not any(_holds(np.isnan, value) or _holds(np.isinf, value) for value in feeds.values())


def explain_nan(case: Case) -> str:
    """Follow NaN, and the infinities that made it, back from the output."""
    weights = case.model.weights
    nans: dict[str, str] = {}
    infinities: dict[str, str] = {}
    for step in case.reference_steps():
        node = step.node
        for name, value in zip(node.inputs, step.inputs, strict=True):
            if name in weights and _holds(np.isnan, value):
                nans[name] = f"the weight {name} holds NaN, and {node.name} reads it"
            elif name in weights and _holds(np.isinf, value):
                infinities[name] = f"the weight {name} holds {value[np.isinf(value)].flat[0]}"
        inner = [name for body in node.bodies.values() for name in body.outputs]
        nan = next((nans[name] for name in (*node.inputs, *inner) if name in nans), None)
        infinity = next((infinities[name] for name in (*node.inputs, *inner) if name in infinities), None)
        for name, value in zip(node.outputs, step.outputs, strict=True):
            if _holds(np.isnan, value):
                made = f"{infinity}, which {node.name} ({node.op}) turns into NaN" if infinity else None
                nans.setdefault(name, nan or made or f"{node.name} ({node.op}) makes NaN from finite values")
            if _holds(np.isinf, value):
                infinities.setdefault(name, infinity or f"{node.name} ({node.op}) makes an infinity")
    output = next(name for name, value in case.expected.items() if _holds(np.isnan, value))
    return f"{output} is NaN even in float64: {nans.get(output, 'it is stored that way')}."
