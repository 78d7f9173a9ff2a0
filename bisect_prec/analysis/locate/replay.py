"""Another implementation's tensors beside ours: their errors, and runs that go on from its values."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...backends.foreign.implementation import read_like
from ...base import thresholds
from ...base.numerics.error import (
    Deviation,
    as_tensor,
    counted_positions,
    deviation,
    finite_range,
    mask_applies,
    ulp_histogram,
    unravel,
)
from ...base.numerics.formats import Array, is_float
from ...base.numerics.sizes import typical_size
from ...base.phrases import shape_text
from ...errors import NodeError
from ...graph.evaluate import Engine, Rule, Run, Step
from ...graph.model import Graph, Node, Value, Values
from ...graph.roles import is_random
from ...graph.types import FORMAT_OF_TYPE
from ...reference.registry import operator_of
from ...report import Element, NodeResult
from ..case import Case
from .measure import element, outline


def is_exact(node: Node) -> bool:
    operator = operator_of(node)
    if node.op == "Dropout":
        return not is_random(node)
    return node.is_size or node.op in ("Shape", "Size") or (operator is not None and operator.moves)


class Measured(NamedTuple):
    """One of its tensors. The local error is of the nodes since its previous tensors."""

    tensor: str
    node: Node
    size: float
    total: Deviation
    local: Deviation | None
    is_unusual: bool
    """Whether the local error is well above onnxruntime's."""
    has_other_shape: bool


class Replay:
    def __init__(self, case: Case) -> None:
        assert case.backend.implementation
        self.case, self.other = case, case.backend.implementation
        self._shown, self._names = self.other.shown(case.batch, case.judged), set(self.other.tensors_of(case.model))
        has_inner = not self._names <= set(case.emulation.model.graph.outputs)
        self.shows_layers = has_inner or bool(self.other.layers) or len(case.model.graph.nodes) == 1
        self.values: dict[str, Array] = {}
        self.usable: Values = {}
        """The values that a run can go on from."""
        self.measured: list[Measured] = []
        self.results: dict[Node, NodeResult] = {}
        self._trace()

    def _trace(self) -> None:
        """Float64 on its own, and float64 and onnxruntime that both go on from each tensor shown."""
        case, model = self.case, self.case.model
        exact = (step for step in case.reference_steps() if not step.node.parent)
        fed = [self.fed_steps(rule, self.usable) for rule in (lambda _: case.reference, lambda _: case.emulation)]
        known = {*case.batch.feeds, *model.weights}
        for step in exact:
            node = step.node
            case.progress("Comparing", node.index, len(model.nodes))
            ideal, ours = (next(steps, None) for steps in fed)
            has_inputs = known.issuperset(node.reads)
            for slot, name in enumerate(node.outputs):
                # The reference leaves a quantiser's codes unrounded, so they are compared once dequantised.
                is_unrounded = is_float(step.outputs[slot]) and model.types[name] not in FORMAT_OF_TYPE
                if name in self._names and not is_unrounded:
                    others = [None if other is None else other.outputs[slot] for other in (ideal, ours)]
                    self._measure(step, slot, others, has_inputs or name in self.other.layers)
                if name in self.usable or (has_inputs and is_exact(node)):
                    known.add(name)

    def fed_steps(self, rule: Rule, values: Mapping[str, Value], run: Run | None = None) -> Iterator[Step]:
        """Each result is replaced by the value shown for it, once the caller has seen the step."""
        run = run or self.case.start()
        try:
            for step in run.steps(rule):
                if not step.node.parent:
                    yield step
                    run.values.update((n, values[n]) for n in step.node.outputs if n in values and n in run.values)
        except NodeError:  # it showed values that a later node refuses
            return

    def _measure(self, step: Step, slot: int, others: list[Value], has_inputs: bool) -> None:
        node, name, judge = step.node, step.node.outputs[slot], self.case.judge
        shown = self.values[name] = read_like(self._shown, name, step.outputs[slot])
        got, reference = self.masked(shown), self.masked(step.outputs[slot])
        if isinstance(step.outputs[slot], np.ndarray) and got.shape == reference.shape:
            self.usable[name] = shown.astype(np.float64) if is_float(shown) and shown.itemsize < 4 else shown
        basis, tolerance = judge.bases.get(name), judge.tolerance_for(name)
        size = basis.size if basis else typical_size(reference) if is_float(reference) else 1.0

        def error(values: Array, wanted: Array) -> Deviation:
            found = deviation(values, wanted, size, (tolerance.rtol, tolerance.atol_for(size)))
            limit = judge.inner_l2_limit
            return found if limit is None else found._replace(ratio=found.l2 / max(limit, 1e-300))

        ideal, ours = (None if value is None else self.masked(value) for value in others)
        total, local = error(got, reference), None if ideal is None else error(got, ideal)
        usual = 0.0 if ideal is None or ours is None else error(ours, ideal).error
        usual = max(usual if usual < np.inf else 0.0, self.case.format.unit_roundoff)
        is_unusual = local is not None and local.error > thresholds.KERNELS_DIFFER * usual
        self.measured.append(Measured(name, node, size, total, local, is_unusual, got.shape != reference.shape))

        result = self._result(step, name, got, reference, total)
        if has_inputs and local and ideal is not None:
            result = replace(result, local=local.error, inherited=error(ideal, reference).error)
        if node not in self.results or total.ratio > (self.results[node].ratio or 0):
            self.results[node] = result

    def _result(self, step: Step, name: str, got: Array, reference: Array, total: Deviation) -> NodeResult:
        fmt = self.case.format if is_float(reference) else None
        low, high = finite_range(reference) if fmt else (None, None)
        if got.shape != reference.shape:
            worst, fmt = [Element((), f"shape {shape_text(got.shape)}", shape_text(reference.shape))], None
        else:
            at = total.position
            worst = [element(unravel(at, got.shape), got.item(at), reference.item(at), fmt)] if total.error else []
        return outline(
            step.node,
            self.case.model,
            input_shapes=tuple(x.shape for x in step.inputs if isinstance(x, np.ndarray)),
            tensor=name,
            shape=reference.shape,
            format="string" if got.dtype.hasobject else got.dtype.name,
            total=total.error,
            ratio=total.ratio,
            l2=total.l2,
            low=low,
            high=high,
            worst=tuple(worst),
            ulps=ulp_histogram(got, reference, fmt) if fmt else (),
        )

    def masked(self, value: Value) -> Array:
        array, mask = as_tensor(value), self.case.mask
        if mask_applies(mask, array.shape) and not array.dtype.hasobject:
            return np.where(counted_positions(mask, array.shape), array, array.dtype.type(0))
        return array

    def fails_after(self, count: int) -> bool:
        """Whether the outputs fail when float64 goes on from the first `count` tensors shown."""
        self.case.progress("Following its values", count, len(self.measured))
        values = {m.tensor: self.usable.get(m.tensor) for m in self.measured[:count]}
        if any(m.has_other_shape for m in self.measured[:count]):
            return True
        run = self.case.start()
        for _ in self.fed_steps(lambda _: self.case.reference, {n: x for n, x in values.items() if x is not None}, run):
            pass
        if run.position < len(self.case.model.graph.nodes):
            return True
        return self.case.assess(run.outputs | {n: self.values[n] for n in run.outputs if n in values}).fails

    def stretch(self, tensor: str) -> list[Node]:
        """The nodes between this tensor and the ones shown before it."""
        return self.case.model.ancestors([tensor], self.usable.__contains__)

    def rerun(self, tensor: str, engine: Engine, from_inputs: bool = False) -> Array | None:
        """The tensor from the ones shown before it, or from the model's inputs. None if a node raises."""
        case = self.case
        case.progress("Explaining the difference", 0, None)
        nodes = case.model.ancestors([tensor]) if from_inputs else self.stretch(tensor)
        values = case.batch.feeds | ({} if from_inputs else self.usable)
        run = case.start(values, replace(case.model, graph=Graph(nodes, [], [tensor])))
        try:
            return self.masked(run.finish(lambda node: engine)[tensor])
        except NodeError:
            return None
