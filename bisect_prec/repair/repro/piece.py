"""A few nodes of a case as a case of their own, fed with the values recorded at their edge."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from onnx import TypeProto, helper

from ...analysis.case import Case, Plan
from ...base.numerics.formats import is_float
from ...data.dataset import Batch
from ...graph.model import Graph, Model, Node, Values, Weight, declared_shape
from ...judge.judge import Judge


class Piece(NamedTuple):
    graph: Graph
    values: Values
    """Its inputs, and any weights that it overrides."""

    def model(self, whole: Model) -> Model:
        weights = whole.weights | {name: Weight.of(x) for name, x in self.values.items() if name in whole.weights}
        names = (name for node in self.graph.nodes for name in _interface(node) if name in whole.declared)
        declared = {name: _with_free_sizes(whole.declared[name]) for name in names}
        return replace(whole, graph=self.graph, weights=weights, declared=declared, path=None, overridable=())

    @property
    def feeds(self) -> Values:
        return {name: self.values[name] for name in self.graph.inputs}


def _with_free_sizes(declared: TypeProto) -> TypeProto:
    """Slicing changes sizes, in bodies too. The rank stays, as onnxruntime needs it for a loop."""
    shape = declared_shape(declared)
    if shape is None:
        return declared
    return helper.make_tensor_type_proto(declared.tensor_type.elem_type, [1 if dim == 1 else None for dim in shape])


def _interface(node: Node) -> Iterator[str]:
    yield from (*node.reads, *node.outputs)
    for body in (body for inner in node.walk() for body in inner.bodies.values()):
        yield from (*body.inputs, *body.outputs)


def record(case: Case, tensors: Iterable[str], plan: Plan) -> Values:
    """These tensors of one run. Computed ones are rounded as the backend would write them, so that
    reading them adds no error of its own. The model's inputs stay as the user gave them."""
    wanted, model = set(tensors), case.model
    values = {name: value for name, value in case.start().values.items() if name in wanted or name in model.weights}
    last = max((model.position[model.producer[name]] for name in wanted if name in model.producer), default=-1)
    for step in case.start().steps(case.rule(plan), last + 1):
        case.progress("Recording", step.node.index, len(model.nodes))
        for slot, name in enumerate(step.node.outputs):
            if name in wanted:
                value = step.outputs[slot]
                values[name] = case.emulation.as_written(step.node, slot, value) if is_float(value) else value
    return values


def case_of(piece: Piece, case: Case, judge: Judge) -> Case:
    study = case.study.on(piece.model(case.model), judge.on(piece.graph.outputs))
    return Case(replace(study, mask=None), Batch(piece.feeds))
