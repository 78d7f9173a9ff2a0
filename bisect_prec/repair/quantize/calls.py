"""A recipe as calls of onnxruntime's quantisers: data that the worker runs, and the same as a script."""

import functools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from ...graph.model import Model, Node
from .layers import BETWEEN, OPERATORS, Layer, float_elements, quantized_nodes
from .recipe import FLOAT, Recipe

BLOCKS = "MatMulNBitsQuantizer"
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


def calls_for(model: Model, layers: Sequence[Layer], recipe: Recipe) -> list[Call]:
    """Those that work in blocks change the model in memory. The last one saves it."""
    chosen = quantized_nodes(model, layers, recipe)
    is_large = float_elements(model) > _MOST_EMBEDDED
    if recipe.scheme == "static":
        return [
            Call("quantize_static", _static(model, layers, chosen, recipe) | _given(use_external_data_format=is_large))
        ]
    calls, dynamic = [], list(chosen)
    if recipe.scheme == "blocks":
        dynamic = [node for node, bits in chosen.items() if (node.op, bits) == ("Gather", 8)]
        for bits in sorted(set(chosen.values())):
            nodes = [node for node in chosen if chosen[node] == bits and node not in dynamic]
            # What an earlier call has packed is another operator now.
            rest = [node for node in model.nodes if chosen.get(node, FLOAT) >= bits and node not in nodes]
            calls += [Call(BLOCKS, _blocks(model, nodes, rest, bits, recipe))] if nodes else []
    if not dynamic:
        return [*calls, Call("save", _given(save_as_external_data=is_large))]
    keywords = _given(
        per_channel=recipe.per_channel,
        reduce_range=recipe.reduce_range,
        extra_options=_given(EnableSubgraph=any(node.parent for node in dynamic)),
        use_external_data_format=is_large,
    )
    return [*calls, Call("quantize_dynamic", _dynamic_selection(model, dynamic) | keywords)]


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


def _blocks(model: Model, nodes: Collection[Node], rest: Collection[Node], bits: int, recipe: Recipe) -> dict[str, Any]:
    operators = sorted({node.op for node in nodes})
    others = [n.name for n in rest if n.op in operators and _has_weight(n, model)]
    return _given(
        bits=bits,
        block_size=recipe.block_size,
        is_symmetric=recipe.symmetric,
        accuracy_level=4 * recipe.int8_activations,
        op_types_to_quantize=tuple(operators),
        nodes_to_exclude=others,
    )


def script_of(calls: Sequence[Call], model: str, data: str, output: str) -> str:
    """`model` and `data` are Python expressions. Everything else goes through repr, so that a name stays text."""
    lines = [f"model = {model}"]
    for function, keywords in calls:
        leading = {BLOCKS: ["model"], "quantize_static": ["model", repr(output), data]}
        arguments = leading.get(function, ["model", repr(output)])
        name = {BLOCKS: BLOCKS, "save": "onnx.save"}.get(function, f"q.{function}")
        body = [", ".join(arguments) + ",", *(line for item in keywords.items() for line in _keyword(*item))]
        end = ").process()" if function == BLOCKS else ")"
        lines += (
            [f"{name}(", *(f"    {line}" for line in body), end] if keywords else [f"{name}({', '.join(arguments)})"]
        )
    functions = {call.function for call in calls}
    helpers = [name for name in ("calibration_data", "prepared") if any(x.startswith(name) for x in (model, data))]
    imports = []
    if model.startswith("onnx.") or "save" in functions:
        imports.append("import onnx")
    if functions - {BLOCKS, "save"}:
        imports.append("from onnxruntime import quantization as q")
    if BLOCKS in functions:
        imports.append(f"from onnxruntime.quantization.matmul_nbits_quantizer import {BLOCKS}")
    if helpers:
        imports.append(f"from bisect_prec.quantizing import {', '.join(helpers)}")
    return "\n".join([*imports, *lines]) + "\n"


def _keyword(key: str, value: Any) -> list[str]:
    """A long list is broken between its items."""
    if len(text := f"{key}={value!r},") <= 100 or not isinstance(value, list):
        return [text]

    def filled(lines: list[str], item: str) -> list[str]:
        return [*lines[:-1], f"{lines[-1]} {item}"] if len(lines[-1]) + len(item) < 100 else [*lines, f"    {item}"]

    return [f"{key}=[", *filter(str.strip, functools.reduce(filled, (f"{item!r}," for item in value), ["   "])), "],"]
