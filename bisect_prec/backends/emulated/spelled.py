"""A model with its kernels' formulas as nodes, so that a repro can round each step on plain onnxruntime."""

from dataclasses import replace
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from ...base.numerics.formats import Array, is_float
from ...errors import Unsupported
from ...graph.build import UniqueNames
from ...graph.cut import with_nodes
from ...graph.evaluate import Engine, Run, Step
from ...graph.model import Graph, Model, Node, Values, Weight
from ...reference.formulas import OPSET, Operand, Term
from ...reference.formulas.arithmetic import dealt, joined
from ..targets.kernels import TargetKernels
from .inside import Rounded, by_formula


def spelled_out(model: Model, feeds: Values, engine: Engine, kernels: TargetKernels) -> Model:
    """For these shapes, and for the nodes of the main graph. The model must have the formulas' opset."""
    model = replace(model, weights=dict(model.weights), types=dict(model.types), declared=dict(model.declared))
    nodes, names = list[Node](), UniqueNames([*model.types, *model.by_name])
    for step in Run(model, dict(feeds)).steps(lambda node: engine):
        node = step.node
        if node.parent:
            continue
        arithmetic = kernels.arithmetic(node, step.inputs) if is_float(step.outputs[0]) else None
        nodes += _steps_of(step, _Writer(arithmetic, model, names, node.name)) if arithmetic else [node]
    return with_nodes(model, nodes, model.graph.outputs)


def _steps_of(step: Step, writer: "_Writer") -> list[Node]:
    node = step.node
    inputs = [Term(name, x) if name else None for name, x in zip(node.inputs, step.inputs, strict=True)]
    try:
        with np.errstate(all="ignore"):
            results = by_formula(writer, node, inputs)
    except Unsupported:
        return [node]
    ends = [(term.name, name) for term, name in zip(results, node.outputs, strict=True) if term and name]
    # The node's name goes to the step that gives its result.
    last = [_node(node.name if name == node.outputs[0] else name, "Identity", [own], [name]) for own, name in ends]
    return [*writer.nodes, *last]


def _node(name: str, op: str, inputs: list[str], outputs: list[str], **attributes: Any) -> Node:
    return Node(name, op, "", OPSET, inputs, outputs, helper.make_node(op, [], [], **attributes))


class _Writer:
    """An arithmetic that writes each step as a node."""

    def __init__(self, rounded: Rounded, model: Model, names: UniqueNames, prefix: str) -> None:
        self.order = rounded.order
        self.nodes: list[Node] = []
        self._rounded, self._model, self._names, self._prefix = rounded, model, names, prefix

    def __call__(self, op: str, *inputs: Operand, means: str = "", **attributes: Any) -> Term:
        terms = [x if isinstance(x, Term) else self.constant(self._rounded.operand(x)) for x in inputs]
        name = self._tensor(op)
        self.nodes.append(_node(name, op, [term.name for term in terms], [name], **attributes))
        return Term(name, self._rounded(op, *inputs, **attributes).values)

    def constant(self, values: Array) -> Term:
        name, values = self._tensor("constant"), self._rounded.constant(values).values
        self._model.weights[name] = Weight.of(values)
        self._model.types[name] = self._model.weights[name].elem_type
        return Term(name, values)

    def running(self, terms: Term, means: str) -> Term:
        total, term, new, row = (self._tensor(name, terms.shape[1:]) for name in ("total", "term", "new", "row"))
        nodes = [_node(new, "Add", [total, term], [new]), _node(row, "Identity", [new], [row])]
        _, totals = self._scan(Graph(nodes, [total, term], [new, row]), terms.shape[1:], [terms])
        return Term(totals, self._rounded.running(terms, means).values)

    def product(self, a: Term, b: Term) -> Term:
        """Each step multiplies one block for every lane."""
        result = self._rounded.product(a, b).values
        left, right = self._in_blocks(a, result.ndim, -1), self._in_blocks(b, result.ndim, -2)
        shape = (left.shape[1], *result.shape)
        total, term, new = (self._tensor(name, shape) for name in ("total", "term", "new"))
        factors = [self._tensor("factor", x.shape[1:]) for x in (left, right)]
        nodes = [_node(term, "MatMul", factors, [term]), _node(new, "Add", [total, term], [new])]
        (by_lane,) = self._scan(Graph(nodes, [total, *factors], [new]), shape, [left, right])
        whole = self("Squeeze", joined(self, Term(by_lane, np.zeros(shape, np.float32)), ""), [0])
        return Term(whole.name, result)

    def _in_blocks(self, factor: Term, rank: int, summed: int) -> Term:
        """As [steps, lanes, ...], with a block in the place of the summed axis."""
        factor = self("Reshape", factor, [1] * (rank - len(factor.shape)) + list(factor.shape))
        others = [axis for axis in range(rank) if axis != rank + summed]
        blocks = dealt(self, self("Transpose", factor, perm=[rank + summed, *others]))
        order = [0, 1, *range(3, rank + 2)]
        order.insert(rank + 2 + summed, 2)
        return self("Transpose", blocks, perm=order)

    def _scan(self, body: Graph, total_shape: tuple[int, ...], scanned: list[Term]) -> list[str]:
        inputs = [term.name for term in (self.constant(np.zeros(total_shape, np.float32)), *scanned)]
        outputs = [self._tensor("totals") for _ in body.outputs]
        scan = _node(outputs[-1], "Scan", inputs, outputs, num_scan_inputs=len(scanned))
        self.nodes.append(replace(scan, bodies={"body": body}))
        return outputs

    def _tensor(self, name: str, shape: tuple[int, ...] | None = None) -> str:
        name = self._names.claim(f"{self._prefix}/{name}")
        self._model.types[name] = TensorProto.FLOAT
        if shape is not None:
            self._model.declared[name] = helper.make_tensor_type_proto(TensorProto.FLOAT, shape)
        return name
