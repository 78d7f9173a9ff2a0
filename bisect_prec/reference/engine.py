"""The engine that runs a node in float64."""

import zlib
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..base.numerics.formats import FLOAT32, is_float, widen
from ..base.numerics.grid import Unrounded
from ..errors import InputError, Unsupported
from ..graph.evaluate import Iteration
from ..graph.model import Node, Value
from ..graph.roles import keeps_steps
from ..graph.runtime.kernels import Kernels
from ..graph.runtime.precision import AsStored
from ..graph.runtime.rounded import RoundedKernels
from ..graph.types import FORMAT_OF_TYPE
from .registry import Operator, find_operator, load_operators


class _Bound(NamedTuple):
    """An operator with all the keywords that are the same in every run of a node."""

    function: Callable[..., Any]
    widens: bool
    arity: int
    """Of the inputs, up to the last that is present."""
    context: frozenset[str]


class Reference:
    def __init__(self, kernels: Kernels, seed: int = 0) -> None:
        self.kernels = kernels
        self.model = kernels.model
        self.unchecked: dict[str, str] = {}
        """The nodes that ran in float32 for want of a float64 implementation, and why."""
        self.seed = seed
        self._as_stored = RoundedKernels(kernels, AsStored(self.model))
        self._in_float32 = RoundedKernels(kernels, AsStored(self.model, double_as=FLOAT32))
        self._bound: dict[Node, _Bound] = {}
        self._has_floats: dict[Node, bool] = {}
        load_operators(self.model.opsets)  # before two threads can ask for one

    def operator(self, node: Node) -> Operator | None:
        return find_operator(node.domain, node.op, node.opset)

    def touches_floats(self, node: Node) -> bool:
        if node not in self._has_floats:
            types = self.model.types
            self._has_floats[node] = not FORMAT_OF_TYPE.keys().isdisjoint(map(types.get, node.inputs + node.outputs))
        return self._has_floats[node]

    def run(self, node: Node, inputs: list[Value], iteration: Iteration) -> list[Value]:
        if node.is_size and self.touches_floats(node):
            try:
                return self._as_stored.run(node, inputs, iteration)
            except Unsupported:
                return self._as_stored.write_all(node, self.compute(node, inputs, iteration))
        try:
            return self.compute(node, inputs, iteration, node.rounds_in_reference)
        except Unsupported as missing:
            return self._fall_back(node, inputs, iteration, str(missing))

    def compute(self, node: Node, inputs: list[Value], iteration: Iteration, rounding: bool = True) -> list[Value]:
        """The node's float64 function, or Unsupported."""
        function, widens, arity, context = self._bound.get(node) or self._bind(node)
        if len(inputs) > arity:
            inputs = inputs[:arity]
        if widens:
            inputs = list(map(widen, inputs))
        if "rng" in context:
            seed = [self.seed, zlib.crc32(node.name.encode()), *iteration]
            function = partial(function, rng=np.random.default_rng(seed))
        result = function(*inputs, rounding=rounding) if "rounding" in context else function(*inputs)
        if type(result) is np.ndarray and len(node.outputs) == 1 and not (inputs and type(inputs[0]) is Unrounded):
            return [result]
        results = result if isinstance(result, tuple) else (result,)
        outputs = [np.asarray(value) if np.isscalar(value) else value for value in results]
        codes = inputs[0] if inputs and isinstance(inputs[0], Unrounded) else None
        if codes is not None and codes.apart and not codes.apart[1].ndim and keeps_steps(node):
            steps = self.compute(node, [codes.apart[0], *inputs[1:]], iteration)
            outputs = [Unrounded.of(x, codes.apart[1]) if is_float(x) else x for x in steps]
        return [outputs[slot] if name else None for slot, name in enumerate(node.outputs)]

    def _bind(self, node: Node) -> _Bound:
        operator = self.operator(node)
        if operator is None:
            raise Unsupported(f"there is no float64 {node.op}")
        function, keywords, arity = operator.function, node.attributes, len(node.inputs)
        if operator.keywords is not None and not operator.keywords.issuperset(keywords):
            unknown = min(keywords.keys() - operator.keywords)
            raise Unsupported(f"the float64 {node.op} does not know the attribute {unknown}")
        if operator.context:
            fixed = {"outputs": len(node.outputs), "opset": node.opset, "cache": {}}
            keywords = keywords | {key: value for key, value in fixed.items() if key in operator.context}
        if keywords:
            function = partial(function, **keywords)
        while arity and not node.inputs[arity - 1]:
            arity -= 1
        return self._bound.setdefault(node, _Bound(function, operator.widen, arity, operator.context))

    def _fall_back(self, node: Node, inputs: list[Value], iteration: Iteration, why: str) -> list[Value]:
        if self.touches_floats(node):
            self.unchecked[node.name] = why
        try:
            return self._as_stored.run(node, inputs, iteration)
        except Unsupported:
            pass
        try:
            return self._in_float32.run(node, inputs, iteration)
        except Unsupported as error:
            raise InputError(
                f"Node {node.name} cannot run: {why}, and onnxruntime says: {error}. For a custom operator, "
                "pass its library with --custom-ops or a float64 function with --plugin."
            ) from error
