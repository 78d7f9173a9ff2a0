"""A model with its kernels' formulas as nodes, so that a repro can round each step on plain onnxruntime."""

from dataclasses import replace
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from ...base.numerics.formats import Format, is_float
from ...errors import Unsupported
from ...graph.build import UniqueNames
from ...graph.cut import with_nodes
from ...graph.evaluate import Engine, Run
from ...graph.model import Graph, Model, Node, Values, Weight
from ...reference.formulas import OPSET, Operand, Term
from .inside import Rounded, by_formula


def spelled_out(model: Model, feeds: Values, engine: Engine, fmt: Format) -> Model:
    """For these shapes, and for the nodes of the main graph. The model must have the formulas' opset."""
    model = replace(model, weights=dict(model.weights), types=dict(model.types), declared=dict(model.declared))
    nodes, names = list[Node](), UniqueNames([*model.types, *model.by_name])
    for step in Run(model, dict(feeds)).steps(lambda node: engine):
        if not (node := step.node).parent:
            writer = _Writer(fmt, model, names, node.name)
            inputs = [Term(name, x) if name else None for name, x in zip(node.inputs, step.inputs, strict=True)]
            try:
                with np.errstate(all="ignore"):
                    results = by_formula(writer, node, inputs) if is_float(step.outputs[0]) else []
            except Unsupported:
                results = []
            ends = [(term.name, name) for term, name in zip(results, node.outputs, strict=False) if term and name]
            # The node's name goes to the step that gives its result.
            last = [
                _node(node.name if name == node.outputs[0] else name, "Identity", [own], [name]) for own, name in ends
            ]
            nodes += [*writer.nodes, *last] if results else [node]
    return with_nodes(model, nodes, model.graph.outputs)


def _node(name: str, op: str, inputs: list[str], outputs: list[str], **attributes: Any) -> Node:
    return Node(name, op, "", OPSET, inputs, outputs, helper.make_node(op, [], [], **attributes))


class _Writer(Rounded):
    def __init__(self, fmt: Format, model: Model, names: UniqueNames, prefix: str) -> None:
        super().__init__(fmt)
        self.nodes: list[Node] = []
        self._model, self._names, self._prefix = model, names, prefix

    def __call__(self, op: str, *inputs: Operand, means: str = "", **attributes: Any) -> Term:
        result = super().__call__(op, *inputs, **attributes)
        names = [x.name if isinstance(x, Term) else self._constant(self.operand(x)) for x in inputs]
        name = self._tensor(op)
        self.nodes.append(_node(name, op, names, [name], **attributes))
        return Term(name, result.values)

    def running(self, terms: Term, means: str) -> Term:
        total, term, new, row = (self._tensor(name, terms.shape[1:]) for name in ("total", "term", "new", "row"))
        body = Graph(
            [_node(new, "Add", [total, term], [new]), _node(row, "Identity", [new], [row])], [total, term], [new, row]
        )
        start, outputs = (
            self._constant(np.zeros(terms.shape[1:], np.float32)),
            [self._tensor("last"), self._tensor("totals")],
        )
        self.nodes.append(
            replace(_node(outputs[1], "Scan", [start, terms.name], outputs, num_scan_inputs=1), bodies={"body": body})
        )
        return Term(outputs[1], super().running(terms, means).values)

    def _tensor(self, name: str, shape: tuple[int, ...] | None = None) -> str:
        name = self._names.claim(f"{self._prefix}/{name}")
        self._model.types[name] = TensorProto.FLOAT
        if shape is not None:
            self._model.declared[name] = helper.make_tensor_type_proto(TensorProto.FLOAT, shape)
        return name

    def _constant(self, values: np.ndarray[Any, Any]) -> str:
        name = self._tensor("constant")
        self._model.weights[name] = Weight.of(values)
        self._model.types[name] = self._model.weights[name].elem_type
        return name
