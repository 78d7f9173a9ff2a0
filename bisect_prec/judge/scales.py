"""What the reference's run shows of its outputs' scales, beyond their values.

A floor is the least size that an element is measured against. A probability has one, and so has a sum
that is zero on paper. Floors follow their values to the outputs, through operators that keep a scale.
"""

from functools import lru_cache

import numpy as np

from ..base import thresholds
from ..base.numerics.error import as_tensor
from ..base.numerics.formats import Array, is_float
from ..graph.evaluate import Engine, Step
from ..graph.model import Model, Node, Value
from ..reference.registry import has_trait, operator_of
from .elementwise import keeps_terms, scale_of_terms


class Scales:
    """Must see the steps of one run in order."""

    def __init__(self) -> None:
        self.terms: dict[str, float] = {}
        self.floors: dict[str, Value] = {}
        self.cancelled: set[str] = set()
        """The tensors whose floors are those of a sum. The others' are those of a probability."""

    def see(self, step: Step, model: Model, reference: Engine, tail: set[Node]) -> None:
        node = step.node
        if scale := scale_of_terms(step, self.terms):
            self.terms[node.outputs[0]] = scale
        if node in tail:
            self._set_floors(step, scale, model, reference)

    @np.errstate(all="ignore")
    def _set_floors(self, step: Step, scale: float, model: Model, reference: Engine) -> None:
        carried = self._carried(step, model, reference)
        for slot, name in enumerate(step.node.outputs):
            if name:
                self._set_floor(step, slot, scale, carried[slot])

    def _set_floor(self, step: Step, slot: int, scale: float, carried: Value) -> None:
        node, result, name = step.node, step.outputs[slot], step.node.outputs[slot]
        operator = operator_of(node)
        is_computed = is_float(result) and result.size and not (operator and operator.moves)
        if is_computed and (floor := _floor_of_a_probability(node, result)) is not None:
            self.floors[name] = floor
        elif is_computed and (floor := _floor_of_a_sum(step, result, scale)) is not None:
            self.floors[name] = floor
            self.cancelled.add(name)
        elif carried is not None:
            self.floors[name] = carried
            if not self.cancelled.isdisjoint(node.inputs):
                self.cancelled.add(name)

    def floor_of(self, output: str) -> Array | None:
        floor = as_tensor(self.floors[output]) if output in self.floors else None
        return np.nan_to_num(np.abs(floor), posinf=0) if floor is not None and is_float(floor) else None

    def _carried(self, step: Step, model: Model, reference: Engine) -> list[Value]:
        node = step.node
        if node.bodies:  # an If gives the floors of the branch that ran
            ran = node.bodies[step.path[0]].outputs if step.path and node.op == "If" else node.outputs
            return [self.floors.get(name) for name in ran]
        if self.floors.keys().isdisjoint(node.inputs):
            return [None] * len(node.outputs)
        has_floor = [name in self.floors for name in node.inputs]
        is_constant = [name in model.weights for name in node.inputs]
        if has_trait(node, "picks"):
            sources = zip(node.inputs, step.inputs, is_constant, strict=True)
            inputs = [self.floors.get(n, np.zeros_like(x) if is_float(x) and not c else x) for n, x, c in sources]
            try:
                return reference.run(node, inputs, step.iteration)
            except Exception:  # the zeros stood for a size
                return [None] * len(node.outputs)
        if _is_affine(node):
            floor, factor = self.floors[node.inputs[has_floor.index(True)]], np.ones(step.outputs[0].shape)
            if any(is_constant) and node.op == "Mul":
                return [floor * factor * step.inputs[is_constant.index(True)]]
            if is_constant[1] and node.op == "Div":
                return [floor * factor / step.inputs[1]]
            # 1 - p and p * q are probabilities too.
            if all(has_floor) if node.op == "Mul" else any(is_constant) and node.op != "Div":
                return [floor * factor]
        return [None] * len(node.outputs)


def tail_of(model: Model) -> set[Node]:
    """The nodes whose floors can reach an output."""
    tail: set[Node] = set()
    pending = list(model.graph.outputs)
    while pending:
        node = model.producer.get(pending.pop())
        if node and node not in tail:
            tail.add(node)
            pending += (name for body in node.bodies.values() if node.op == "If" for name in body.outputs)
            is_scaled = _is_affine(node) and (node.op == "Mul" or not model.weights.keys().isdisjoint(node.inputs))
            pending += filter(None, node.inputs if is_scaled or has_trait(node, "picks") else ())
    return tail


def scaling_the_outputs(model: Model, tail: set[Node]) -> set[Node]:
    """The tail, and the nodes whose terms can reach an output. The others only give scales to inner tensors."""
    found: set[Node] = set()
    pending = list(model.graph.outputs)
    while pending:
        node = model.producer.get(pending.pop())
        if node and node not in found:
            found.add(node)
            if keeps_terms(node):
                pending += node.inputs
    return found | tail


@lru_cache(64)
def _everywhere(floor: float, shape: tuple[int, ...]) -> Array:
    return np.broadcast_to(floor, shape)


def _is_affine(node: Node) -> bool:
    return not node.domain and node.op in ("Mul", "Div", "Add", "Sub")


def _floor_of_a_probability(node: Node, result: Array) -> Array | None:
    if has_trait(node, "probabilities"):
        return _everywhere(thresholds.PROBABILITY_FLOOR, result.shape)
    first = result.item(0)
    if not (first < 0 or first > 1 or np.count_nonzero((result < 0) | (result > 1))):
        # A distribution is known by its sums, however it was computed.
        for axis in (axis for axis in range(result.ndim) if result.shape[axis] > 1):
            if not (abs(result.sum(axis, np.float64) - 1) > 1e-6).any():
                return _everywhere(min(thresholds.PROBABILITY_FLOOR, 1 / result.shape[axis]), result.shape)
    return None


def _floor_of_a_sum(step: Step, result: Array, scale_of_its_terms: float) -> Array | None:
    node = step.node
    if has_trait(node, "sums") and is_float(step.inputs[0]):
        terms = np.abs(step.inputs[0]) if has_trait(node, "adds") else scale_of_its_terms
        is_tiny = np.abs(result) < thresholds.ZERO_ON_PAPER * terms
        if np.count_nonzero(is_tiny) and (is_noise := is_tiny & (result != 0)).any():
            return np.where(is_noise | (result == 0), terms, 0.0)
    return None
