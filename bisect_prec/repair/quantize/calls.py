"""An int8 recipe as a call of onnxruntime's quantiser: data that the worker runs, and that a script shows."""

import functools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from ...graph.model import Model, Node
from .layers import BETWEEN, OPERATORS, Layer, float_elements, quantized_nodes
from .recipe import Recipe

# A proto cannot pass 2 GB, and the calibrator saves the whole float model.
_MOST_EMBEDDED = 400_000_000


class Member(NamedTuple):
    """Of an enum in onnxruntime.quantization."""

    enum: str
    name: str

    def __repr__(self) -> str:
        return f"q.{self.enum}.{self.name}"


class Call(NamedTuple):
    function: str
    keywords: dict[str, Any]


def call_for(model: Model, layers: Sequence[Layer], recipe: Recipe) -> Call:
    chosen = quantized_nodes(model, layers, recipe)
    saving = _given(use_external_data_format=float_elements(model) > _MOST_EMBEDDED)
    if recipe.scheme == "static":
        return Call("quantize_static", _static(model, layers, chosen, recipe) | saving)
    keywords = _given(
        per_channel=recipe.per_channel,
        reduce_range=recipe.reduce_range,
        extra_options=_given(EnableSubgraph=any(node.parent for node in chosen)),
    )
    return Call("quantize_dynamic", _dynamic_selection(model, chosen) | keywords | saving)


def _given(**keywords: Any) -> dict[str, Any]:
    """Without those that are off, as they are by default."""
    return {key: value for key, value in keywords.items() if value}


def _static(model: Model, layers: Sequence[Layer], chosen: Collection[Node], recipe: Recipe) -> dict[str, Any]:
    # The same operators whatever is left out, so that one calibration serves a whole search.
    present = {node.op for layer in layers for node in layer.nodes} | {n.op for n in model.nodes if n.op in BETWEEN}
    operators = [op for op in (*OPERATORS["static"], *BETWEEN) if op in present]
    method, _, parameter = recipe.calibration.partition(":")
    # The quantiser skips an activation whose input has no grid by itself.
    touched = {name for node in chosen for name in (*node.inputs, *node.outputs)}
    excluded = [
        node.name
        for node in model.graph.nodes
        if node.op in operators
        and node not in chosen
        and (node.op not in ("Relu", "Clip") or node.inputs[0] in touched)
    ]
    names = [node.name for node in model.graph.nodes if node in chosen]
    return _given(
        quant_format=Member("QuantFormat", "QOperator") if recipe.as_operators else None,
        op_types_to_quantize=operators,
        per_channel=recipe.per_channel,
        reduce_range=recipe.reduce_range,
        activation_type=Member("QuantType", "QInt8" if recipe.signed or recipe.symmetric else "QUInt8"),
        calibrate_method=Member("CalibrationMethod", method.capitalize()) if method != "minmax" else None,
        extra_options=_given(
            ActivationSymmetric=recipe.symmetric,
            OpTypesToExcludeOutputQuantization=["MatMul", "Gemm"] if recipe.float_products else [],
            CalibPercentile=float(parameter or 0) if method == "percentile" else None,
            # One batch at a time, or a histogram holds every tensor of all the data.
            CalibStridedMinMax=int(method != "minmax"),
        )
        # TensorRT takes no int32 bias.
        | ({"QuantizeBias": False} if recipe.symmetric and not recipe.as_operators else {}),
        **({"nodes_to_exclude": excluded} if len(excluded) <= len(names) else {"nodes_to_quantize": names}),
    )


def _dynamic_selection(model: Model, nodes: Collection[Node]) -> dict[str, Any]:
    """The quantiser turns each Gemm into a MatMul with a longer name, and skips nodes without a weight itself."""
    operators = {"MatMul" if node.op == "Gemm" else node.op for node in nodes}
    excluded = [
        f"{node.name}_MatMul" if node.op == "Gemm" else node.name
        for node in model.nodes
        if node not in nodes and ("MatMul" if node.op == "Gemm" else node.op) in operators and _has_weight(node, model)
    ]
    return _given(op_types_to_quantize=sorted(operators), nodes_to_exclude=excluded)


def _has_weight(node: Node, model: Model) -> bool:
    return node.op not in ("MatMul", "Gemm", "Gather") or node.inputs[node.op != "Gather"] in model.weights


def keyword_lines(key: str, value: Any) -> list[str]:
    """A long list is broken between its items."""
    if len(text := f"{key}={value!r},") <= 100 or not isinstance(value, list):
        return [text]

    def filled(lines: list[str], item: str) -> list[str]:
        return [*lines[:-1], f"{lines[-1]} {item}"] if len(lines[-1]) + len(item) < 100 else [*lines, f"    {item}"]

    return [f"{key}=[", *filter(str.strip, functools.reduce(filled, (f"{item!r}," for item in value), ["   "])), "],"]
