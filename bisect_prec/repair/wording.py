"""Why `fix` kept what it kept, or wrote nothing."""

from collections.abc import Iterator, Sequence

import numpy as np

from ..analysis.case import Case
from ..base.numerics.formats import FLOAT32
from ..base.phrases import counted, listed, megabytes, percent
from ..graph.export import bytes_of
from ..graph.model import Model, Node
from ..graph.types import FLOAT_TYPES
from ..report import Culprit, MetricResult
from ..report.readings import in_words
from .draws import Division
from .quantize.grids import FLOAT
from .quantize.layers import OPERATORS, Layer
from .quantize.recipe import Recipe
from .widen import Widening


def on_interface(written: Model, widening: Widening) -> Iterator[str]:
    fmt = widening.case.format
    if widening.formless:
        yield f"Kept because they compute sizes or have no {fmt.name} form: {listed(widening.formless)}."
    for target, names in widening.broken_on_targets.items():
        yield f"Kept because the {fmt.name} kernels of {target} would break them on such data: {listed(names)}."
    yield from widening.precautions.notes()
    defaults = [name for name in written.overridable if FLOAT_TYPES.get(written.types[name], fmt) is not fmt]
    if sum(bytes_of(written.weights[name]) for name in defaults) > 1e5:
        yield f"Inputs with defaults keep their types: {listed(defaults)}. --narrow-io narrows them too."


def on_unloadable(nodes: Sequence[Node], reason: str) -> str:
    kinds = listed(sorted({node.op for node in nodes}))
    return f"Kept {counted(len(nodes), 'node')} ({kinds}), whose narrow form does not load or run: {reason}"


def on_never_loading(reason: str, by_checker: bool) -> str:
    judge = "onnx's full checker" if by_checker else "onnxruntime"
    return f"{judge} refuses it even with every node wide, so the narrow format is not the cause: {reason}"


def on_unverifiable(why: str) -> str:
    return f"No model can be verified: {why} Run bisect-prec without `fix` for the details."


def on_rejection(ratio: float, other: float) -> str:
    if ratio > 1:
        return "What passes in the search fails as a written file. Loosen the tolerance a little."
    if other == float("inf"):
        return (
            "Whatever passes on this data fails on other data, where an output has another shape or is not finite, "
            "so its pass is luck. Give more data."
        )
    return (
        f"Whatever passes on this data {'fails' if other > 1 else 'only just passes'} on other data, "
        "so its pass is luck. Loosen the tolerance, or give more data."
    )


def on_a_wrong_export(rows: int) -> str:
    return (
        f"Even in float64, the model differs from the library on {counted(rows, 'row')}, and a narrow format cannot "
        "do better. Cure that first, without --precision, or leave out --truth."
    )


def on_little_data(data: Division) -> Iterator[str]:
    first, *others = data.given.head
    sizes = [len(x) for x in first.batch.feeds.values() if isinstance(x, np.ndarray) and x.ndim > 1]
    if not others and first.program.has_rows and max(sizes, default=1) == 1:
        yield "The data is one sample, so none was set aside as a test. Give a few dozen before you ship the model."


def on_no_cheap_cure(wide: str, finished: bool) -> str:
    if not finished:
        return "The search was stopped before any set that narrows the model passed. Raise --budget, or the tolerance."
    return (
        f"The error is noise from many roundings, and it has no cheap cure: nearly every node would stay in {wide}. "
        "Loosen the tolerance, or judge by a metric of the task."
    )


def on_nothing_passing(
    widening: Widening,
    case: Case,
    reading: MetricResult | None,
    by_inputs: bool,
    by_outputs: bool,
    faults: Sequence[Culprit],
) -> str:
    wide = widening.case.emulation.wide.name
    text = f"Even with every node in {wide}, it fails: {in_words(reading)}."
    if widening.narrow_io and (by_inputs or by_outputs):
        return f"{text} The narrow {'inputs' if by_inputs else 'outputs'} lose too much. Leave them out of --narrow-io."
    if by_inputs:
        return f"{text} The model's input types already lose the digits. Declare them wider, or shift the data first."
    if by_outputs:
        return f"{text} The model's output types cannot hold the result that closely. Loosen the tolerance."
    if names := widening.never_wide:
        return f"{text} onnxruntime has no float64 form of {listed(names)}. Write that step with other operators."
    node = widening.beyond_widening(case)
    text += f" It begins at {node.name} ({node.op})."
    if fault := next((each for each in faults if each.node == node.name and each.is_wrong_when_wide), None):
        return f"{text} Its float32 kernel is wrong too. {fault.remedy}"
    if case.backend.facts.on_grids or widening.case.format is FLOAT32:
        return f"{text} No wider format mends that, so change that step, or loosen the tolerance."
    return f"{text} Loosen the tolerance, or use --precision float32, which keeps such nodes in float64."


def on_trial(recipe: Recipe, layers: Sequence[Layer]) -> str:
    grids = [layer.grid_in(recipe) for layer in layers]
    sizes = sorted({grid.block for grid in grids if grid.block})
    blocks = f"blocks of {sizes[0]} to {sizes[-1]}" if len(sizes) > 1 else f"blocks of {listed(sizes)}"
    options = {
        blocks if sizes else recipe.scheme: True,
        "fitted to the data": recipe.fitted,
        "QOperator": recipe.as_operators,
        "symmetric": recipe.symmetric,
        "per channel": recipe.per_channel,
        "7-bit weights": recipe.reduce_range,
        "results in float": recipe.float_products,
        "inputs in float": recipe.scheme == "blocks" and not recipe.int8_activations,
        recipe.calibration: recipe.calibration != "minmax",
    }
    # Two nodes that share a weight are two layers to the user, who sees both names.
    widths = [
        grid.bits for grid, layer in zip(grids, layers, strict=True) for _ in layer.nodes if grid.bits > recipe.bits
    ]
    steps = [(widths.count(8), "in 8 bits"), (widths.count(FLOAT.bits), "in float32")]
    chosen = [option for option, is_on in options.items() if is_on]
    return ", ".join([*chosen, *(f"{counted(count, 'layer')} {what}" for count, what in steps if count)])


def on_few_layers(recipe: Recipe, share: float) -> str:
    where = ", outside If, Loop and Scan" if recipe.scheme == "static" else ""
    return (
        f"{f'Only {percent(share)}' if share else 'None'} of the model's weights can be quantised in this scheme. It "
        f"takes the float32 weights of {', '.join(OPERATORS[recipe.scheme])}"
        f"{where}. Try another scheme, or --precision float16."
    )


def on_untaken(nodes: Sequence[Node]) -> str:
    return (
        f"The data never takes the branch with {listed([node.name for node in nodes])}, so it stays in float. "
        "Nothing could calibrate or verify it."
    )


def on_bodies(nodes: Sequence[Node]) -> str:
    return (
        f"onnxruntime's static quantiser does not enter If, Loop or Scan, so {listed([node.name for node in nodes])} "
        "stayed in float. --scheme dynamic does."
    )


def on_saturation() -> str:
    return (
        "Older x86 processors (without VNNI) can clip int8 sums, and this one does not. If you ship to such "
        "processors, run fix on one too."
    )


def on_refusal(reason: str) -> str:
    return f"onnxruntime cannot write or run the quantised model: {reason}"


def on_float_failing(reading: MetricResult | None) -> str:
    return (
        f"Even in float, a default session fails: {in_words(reading)}. Run bisect-prec --deployed to find that fault."
    )


def on_own_draws(nodes: Sequence[str]) -> str:
    return (
        f"A session draws its own random numbers in {listed(nodes, 2)}, so no quantised file can be compared with the "
        "original. Export the model with that noise as an input."
    )


def on_too_small(smallest: int, most: int, passing: int) -> str:
    advice = f"--max-size {megabytes(passing)} passes on the search's data."
    if smallest > most:
        return f"The smallest file that was found has {megabytes(smallest)} MB. {advice}"
    return f"{advice} For a smaller file, loosen the tolerance."


def on_no_quantized_model(may_be_dynamic: bool, least_share: float, finished: bool) -> str:
    if not finished:
        return "The search was stopped before any file passed. Raise --budget, or the tolerance."
    other = "--scheme dynamic or " if may_be_dynamic else ""
    return (
        f"No file passes with at least {percent(least_share)} of its layers' weights quantised, and less would gain "
        f"next to nothing. Loosen the tolerance, judge by a metric of the task, or try {other}--precision float16."
    )
