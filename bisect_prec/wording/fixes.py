"""Why `fix` kept what it kept, or wrote nothing."""

from collections.abc import Iterator, Sequence

from ..graph.export import bytes_of
from ..graph.model import Model, Node
from ..graph.types import FLOAT_TYPES
from ..phrases import counted, listed, number
from ..repair.widen import Widening


def on_interface(written: Model, widening: Widening) -> Iterator[str]:
    fmt = widening.case.format
    if widening.formless:
        yield f"Kept because they compute sizes or have no {fmt.name} form: {listed(widening.formless)}."
    defaults = [name for name in written.overridable if FLOAT_TYPES.get(written.types[name], fmt) is not fmt]
    if sum(bytes_of(written.weights[name]) for name in defaults) > 1e5:
        yield f"Inputs with defaults keep their types: {listed(defaults)}. --narrow-io narrows them too."


def on_unloadable(nodes: Sequence[Node], reason: str) -> str:
    kinds = listed(sorted({node.op for node in nodes}))
    return f"Kept {counted(len(nodes), 'node')} ({kinds}), whose narrow form does not load or run: {reason}"


def on_never_loading(reason: str, by_checker: bool) -> str:
    judge = "onnx's full checker" if by_checker else "onnxruntime's CPU provider"
    return f"{judge} refuses it even with every node wide, so the narrow format is not the cause: {reason}"


def on_rejection(ratio: float, other: float) -> str:
    if ratio > 1:
        return "The set that passes in emulation fails as a written file. Loosen the tolerance a little."
    return (
        f"Each set that passes on this data leaves no margin on other data ({number(other, 2)}x the tolerance), "
        "so its pass is luck. Loosen the tolerance, or give more data."
    )


def on_no_cheap_cure(wide: str, finished: bool) -> str:
    if not finished:
        return "The search was stopped before any set that narrows the model passed. Raise --budget, or the tolerance."
    return (
        f"The error is noise from many roundings, and it has no cheap cure: nearly every node would stay in {wide}. "
        "Loosen the tolerance, or judge by a metric of the task."
    )


def on_nothing_passing(widening: Widening, ratio: float, by_inputs: bool, by_outputs: bool) -> str:
    wide = widening.case.emulation.wide.name
    error = f"{number(ratio, 2)} times the tolerance" if ratio < float("inf") else "not finite"
    text = f"Even with every node in {wide}, the error is {error}."
    if widening.narrow_io and (by_inputs or by_outputs):
        return f"{text} The narrow {'inputs' if by_inputs else 'outputs'} lose too much. Leave them out of --narrow-io."
    if by_inputs:
        return f"{text} The model's input types already lose the digits. Declare them wider, or shift the data first."
    if by_outputs:
        return f"{text} The model's output types cannot hold the result that closely. Loosen the tolerance."
    if names := widening.never_wide:
        return f"{text} onnxruntime has no float64 form of {listed(names)}. Write that step with other operators."
    return f"{text} Run bisect-prec without --precision to find that fault, or loosen the tolerance."
