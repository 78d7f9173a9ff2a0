"""A reference that gives no answer. Agreeing with NaN, or on nothing, proves nothing."""

from dataclasses import replace

import numpy as np

from ...base.numerics.error import as_tensor
from ...base.numerics.formats import is_float, widen
from ...base.phrases import shape_text
from ...errors import InputError
from ...graph.evaluate import Step
from ...graph.model import Value, Values
from ...judge.judgement import Outcome
from ..case import Case


def _holds(test: np.ufunc, value: Value) -> bool:
    array = as_tensor(value)
    return is_float(array) and bool(test(array).any())


def _nan_outputs(case: Case, values: Values) -> list[str]:
    target = case.target._replace(values=values)
    outputs = ((name, target.tensor(name)) for name in case.study.judge.outputs)
    return [name for name, x in outputs if is_float(x) and (np.isnan(x) & target.counted(x.shape)).any()]


def _without_missing_values(case: Case, from_column: bool = True) -> Case:
    """A NaN in the data gives way to a finite value of its column, or to 1."""

    def filled(value: Value) -> Value:
        if not (isinstance(value, np.ndarray) and _holds(np.isnan, value)):
            return value
        rows = np.atleast_1d(value)
        known = np.take_along_axis(rows, np.isfinite(rows).argmax(0)[None], 0)
        return np.where(np.isnan(rows), np.where(np.isfinite(known) & from_column, known, 1), rows).reshape(value.shape)

    feeds = {name: filled(value) for name, value in case.batch.feeds.items()}
    is_same = all(feeds[name] is value for name, value in case.batch.feeds.items())
    return case if is_same else Case(case.study, replace(case.batch, feeds=feeds))


def has_unexplained_nan(case: Case) -> bool:
    """A NaN that comes from one in the data is a missing value. Any other is a defect of the model."""
    if not _nan_outputs(case, case.expected):
        return False
    try:
        return all(_nan_outputs(case, _without_missing_values(case, way).expected) for way in (True, False))
    except InputError:
        return False


def nothing_compared(outcome: Outcome, case: Case) -> str | None:
    """An empty list beside other outputs is an answer. An output that is all NaN is none."""
    judged = outcome.judgements
    empty = [name for name, judgement in judged.items() if not judgement.compared and judgement.ratio <= 1]
    if lost := next((name for name in empty if judged[name].counted), None):
        return f"Nothing was compared in {lost}: it has no finite value even in float64. Check the data for NaN."
    if not empty or len(empty) < len(judged):
        return None
    if any(0 not in judged[name].shapes[1] for name in empty):
        return f"Nothing was compared: the mask {case.study.mask} is zero everywhere. Check the mask."
    shape = shape_text(judged[empty[0]].shapes[1])
    return f"Nothing was compared: {empty[0]} has the shape {shape}. Give data with rows."


@np.errstate(all="ignore")
def _needs_infinity(step: Step, case: Case) -> bool:
    """Whether the node makes no NaN from large finite values."""
    inputs = [np.clip(widen(x), -1e30, 1e30) if is_float(x) else x for x in step.inputs]
    outputs = () if step.node.bodies else case.reference.run(step.node, inputs, step.iteration)
    return not any(_holds(np.isnan, value) for value in outputs)


def explain_nan(case: Case) -> str:
    """Follow NaN, and the infinities that made it, back from the output."""
    case = _without_missing_values(case)
    weights, feeds = case.model.weights, case.batch.feeds
    nans: dict[str, str] = {}
    infinities = {name: f"the input {name} holds an infinity" for name, x in feeds.items() if _holds(np.isinf, x)}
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
                made = (
                    f"{infinity}, which {node.name} ({node.op}) turns into NaN"
                    if infinity and _needs_infinity(step, case)
                    else None
                )
                nans.setdefault(name, nan or made or f"{node.name} ({node.op}) makes NaN from finite values")
            if _holds(np.isinf, value):
                infinities.setdefault(name, infinity or f"{node.name} ({node.op}) makes an infinity")
    output = _nan_outputs(case, case.expected)[0]
    return (
        f"{output} is NaN even in float64: {nans.get(output, 'it is stored that way')}. Agreeing with NaN proves "
        "nothing, so mend that first, or pass the model from before conversion."
    )
