"""Every step reads the same weights, so what is made of them is worth keeping."""

from ..base.numerics.formats import Array, is_float, widen
from ..graph.evaluate import Engine, Iteration
from ..graph.model import Model, Node, Value
from ..graph.roles import is_random

_WIDENED_BYTES = 1100 << 20


class Widened:
    """Float64 that keeps the weights of products. Widening one costs several times a product with one token."""

    def __init__(self, engine: Engine, model: Model) -> None:
        self._engine, self._room = engine, _WIDENED_BYTES
        self._held: dict[str, Array] = {}
        self._constant = set(model.weights) - set(model.overridable)
        for node in model.nodes:
            if node.op == "Transpose" and not is_random(node) and self._constant.issuperset(node.inputs):
                self._constant.update(node.outputs)

    def run(self, node: Node, inputs: list[Value], iteration: Iteration) -> list[Value]:
        if node.op in ("MatMul", "Gemm") and not (node.domain or node.is_size):
            inputs = list(map(self._read, node.inputs, inputs))
        return self._engine.run(node, inputs, iteration)

    def _read(self, name: str, value: Value) -> Value:
        if name in self._constant and name not in self._held and is_float(value) and 8 * value.size <= self._room:
            self._held[name] = widen(value)
            self._room -= 8 * value.size
        return self._held.get(name, value)
