"""A model with its layers as MatMulNBits and GatherBlockQuantized. A tied table reads the codes of its product."""

from collections.abc import Iterator, Sequence

import numpy as np
from onnx import GraphProto, NodeProto, helper, numpy_helper

from ...graph.build import UniqueNames
from ...graph.export import Exported, export, placeholder
from ...graph.model import Model, Weight
from .grids import FLOAT, Grid
from .layers import Layer
from .recipe import Recipe
from .rounding import Rounding

_DOMAIN = "com.microsoft"
# The accuracy_level at which MatMulNBits rounds its input to int8.
_INT8_LEVEL = 4


def packed(model: Model, layers: Sequence[Layer], recipe: Recipe, rounding: Rounding) -> Exported:
    edit = _Edit(model)
    for layer in layers:
        if (grid := layer.grid_in(recipe)) != FLOAT:
            edit.quantize(layer, grid, rounding.weights(layer, grid, recipe.fitted), recipe.int8_activations)
        elif layer.is_tied:
            edit.tie(layer)
    return edit.finished()


class _Edit:
    def __init__(self, model: Model) -> None:
        self._model, self._exported = model, export(model)
        self._names = UniqueNames([*model.types, *model.weights, *(node.name for node in model.nodes)])
        self._replaced: dict[str, list[NodeProto]] = {}

    def quantize(self, layer: Layer, grid: Grid, weights: list[Weight], int8_inputs: bool) -> None:
        inputs, outputs = layer.shape
        if all(node.op == "Gather" for node in layer.nodes):
            codes = weights[0]
            shape = (outputs, codes.shape[1] * codes.shape[2])
            weights = [Weight(codes.elem_type, shape, lambda: codes.read().reshape(shape)), *weights[1:]]
        suffixes = (f"Q{grid.bits}", "scales", "zero_points")
        stored = [self._held(f"{layer.weight}_{suffix}", x) for suffix, x in zip(suffixes, weights, strict=False)]
        sizes = {"bits": grid.bits, "block_size": grid.block}
        for node in layer.nodes:
            name, made = self._names.claim(f"{node.name}_Q{grid.bits}"), list[NodeProto]()
            if node.op == "MatMul":
                level = {"accuracy_level": _INT8_LEVEL} if int8_inputs else {}
                reads = [node.inputs[0], *stored]
                self._add(made, name, "MatMulNBits", reads, _DOMAIN, K=inputs, N=outputs, **sizes, **level)
            else:
                table = stored[0]
                if layer.is_tied:
                    table = self._add(made, name, "Reshape", [table, self._integers(name, outputs, -1)])
                reads = [table, node.inputs[1], *stored[1:]]
                rows = self._add(made, name, "GatherBlockQuantized", reads, _DOMAIN, quantize_axis=1, **sizes)
                if inputs % grid.block:
                    self._add(made, name, "Slice", [rows, *(self._integers(name, x) for x in (0, inputs, -1))])
            made[-1].name, made[-1].output[0] = name, node.outputs[0]
            self._replaced[node.name] = made

    def tie(self, layer: Layer) -> None:
        """A float table is its product's weight, transposed."""
        for node in (node for node in layer.nodes if node.op == "Gather"):
            made = self._replaced[node.name] = []
            table = self._add(made, node.name, "Transpose", [layer.weight], perm=[1, 0])
            made.append(helper.make_node("Gather", [table, node.inputs[1]], node.outputs, node.name))

    def finished(self) -> Exported:
        proto, graph = self._exported.proto, self._exported.proto.graph
        unread = set(self._model.graph.captures).difference(self._replace_in(graph))
        kept = [tensor for tensor in graph.initializer if tensor.name not in unread]
        inputs = [x for x in graph.input if x.name not in unread]
        graph.CopyFrom(helper.make_graph(graph.node, graph.name, inputs, graph.output, kept))
        if all(opset.domain != _DOMAIN for opset in proto.opset_import):
            proto.opset_import.append(helper.make_opsetid(_DOMAIN, 1))
        return Exported(proto, {name: weight for name, weight in self._exported.held.items() if name not in unread})

    def _replace_in(self, graph: GraphProto) -> Iterator[str]:
        """Gives every name that is still read."""
        nodes = [new for node in graph.node for new in self._replaced.get(node.name, [node])]
        del graph.node[:]
        graph.node.extend(nodes)
        yield from (output.name for output in graph.output)
        for node in graph.node:
            yield from node.input
            for body in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
                yield from self._replace_in(body)

    def _add(
        self, made: list[NodeProto], owner: str, op: str, inputs: list[str], domain: str = "", **attributes: object
    ) -> str:
        name = self._names.claim(f"{owner}/{op}")
        made.append(helper.make_node(op, inputs, [name], name, None, domain, None, **attributes))
        return name

    def _held(self, wanted: str, weight: Weight) -> str:
        name = self._names.claim(wanted)
        self._exported.held[name] = weight
        self._exported.proto.graph.initializer.append(placeholder(name, weight.elem_type, weight.shape))
        return name

    def _integers(self, owner: str, *values: int) -> str:
        name = self._names.claim(f"{owner}/constant")
        self._exported.proto.graph.initializer.append(numpy_helper.from_array(np.array(values, np.int64), name))
        return name
