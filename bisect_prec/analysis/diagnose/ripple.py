"""What one node's rounding does on its way to the outputs.

The probes just before and at the node run in step. They differ by that node's rounding alone, and
everything after it is float64, so every change seen here is that rounding, magnified or damped.
"""

from dataclasses import dataclass, field

import numpy as np

from ...base import thresholds
from ...base.numerics.error import are_real, as_tensor, deviation, distances, same_memory, unravel
from ...base.numerics.formats import Array, is_float
from ...base.numerics.sizes import typical_size
from ...errors import NodeError
from ...graph.evaluate import Engine, Iteration, Rule, Run, Step
from ...graph.lockstep import Steps, in_step, read_ahead
from ...graph.model import Node, Value, Values
from ...graph.roles import is_quantized
from ...reference.registry import has_trait, operator_of
from .finding import Changed

Pins = dict[tuple[Node, Iteration], dict[int, Value]]


@dataclass
class Ripple:
    baseline: Values = field(default_factory=dict)
    outputs: Values | None = None
    raised: NodeError | None = None
    origin: Step | None = None
    """The baseline's step of the node itself, in the iteration where it changed most, or the one asked for."""
    changes: dict[Iteration, float] = field(default_factory=dict)
    """How much the node's result changed in each."""
    result: list[Value] = field(default_factory=list)
    """What the backend made of that step."""
    flips: dict[Node, Changed] = field(default_factory=dict)
    """The first discrete result that changed, for each node in order."""
    unflipped: Pins = field(default_factory=dict)
    """All that those nodes gave in the baseline."""
    first_nan: tuple[Changed, Iteration] | None = None
    first_swallow: Changed | None = None
    """Where an infinity turns into a wrong finite number."""

    def outputs_or_error(self) -> Values:
        if self.raised:
            raise self.raised
        assert self.outputs is not None
        return self.outputs


def follow(start: Run, before: Rule, after: Rule, origin: Node, reference: Engine, at: Iteration = ()) -> Ripple:
    ripple, baseline, changed, largest = Ripple(), start.copy(), start.copy(), -1.0

    def changed_steps() -> Steps:
        try:
            yield from read_ahead(changed.steps(after))
            ripple.outputs = changed.outputs
        except NodeError as error:
            ripple.raised = error

    infinite: set[str] = set()
    for old, new in in_step(baseline.steps(before), changed_steps()):
        if old and old.node is origin:
            error = ripple.changes[old.iteration] = _change(old, new) if new else -1.0
            if old.iteration == at if at else ripple.origin is None or error > largest:
                largest, ripple.origin, ripple.result = error, old, new.outputs if new else []
        if old and new and not old.node.bodies and not all(map(same_memory, old.outputs, new.outputs)):
            with np.errstate(all="ignore"):
                _record(ripple, old, new, infinite, reference)
    ripple.baseline = baseline.outputs
    return ripple


def _change(old: Step, new: Step) -> float:
    pairs = zip(map(as_tensor, new.outputs), map(as_tensor, old.outputs), strict=True)
    return max(deviation(a, b, typical_size(b) if is_float(b) else 1.0).error for a, b in pairs)


def _record(ripple: Ripple, old: Step, new: Step, infinite: set[str], reference: Engine) -> None:
    node = old.node
    for slot, name in enumerate(node.outputs):
        got, exact = as_tensor(new.outputs[slot]), as_tensor(old.outputs[slot])
        flip = None
        if got.shape != exact.shape:
            flip = Changed(node, (), f"shape {list(got.shape)}", str(list(exact.shape)))
        elif not are_real(got, exact) or has_trait(node, "steps"):
            flip = _changed(old, new, slot, (got != exact) & (exact == exact))
        elif has_trait(node, "jumps"):
            # Halfway between the two inputs, a slope gives half of the change, and a jump all or none of it.
            inputs = [
                (a + b) / 2 if is_float(a) and a.shape == b.shape else a
                for a, b in zip(new.inputs, old.inputs, strict=True)
            ]
            halfway, change = reference.run(node, inputs, old.iteration)[slot], distances(got, exact)
            jumped = (
                (change == change.max(initial=0))
                & (abs(2 * halfway - got - exact) > thresholds.JUMP_OFF_CENTRE * change)
                & (change > 0)
            )
            flip = _changed(old, new, slot, jumped)
        if flip and not is_quantized(node):
            ripple.flips.setdefault(node, flip)
            ripple.unflipped.setdefault((node, old.iteration), {})[slot] = old.outputs[slot]
        if ripple.first_nan or not is_float(got) or got.shape != exact.shape:
            continue
        if not np.isfinite(got.sum()) and (lost := ~np.isfinite(got) & np.isfinite(exact)).any():
            infinite.add(name)
            nan = _changed(old, new, slot, lost & np.isnan(got))
            ripple.first_nan = nan and (nan, old.iteration)
        elif not ripple.first_swallow and infinite.intersection(node.inputs):
            ripple.first_swallow = _changed(old, new, slot, distances(got, exact))


def _changed(old: Step, new: Step, slot: int, weights: Array) -> Changed | None:
    """At the element with the largest weight."""
    if not np.any(weights):
        return None
    got, exact = as_tensor(new.outputs[slot]), as_tensor(old.outputs[slot])
    index = unravel(int(np.argmax(weights)), got.shape)
    operands = zip(operands_at(new, index, got.shape), operands_at(old, index, got.shape), strict=False)
    return Changed(old.node, index, got.item(index), exact.item(index), tuple(operands))


def operands_at(step: Step, index: tuple[int, ...], shape: tuple[int, ...]) -> tuple[float, ...]:
    """The float inputs at one element of an elementwise operator's result, or none for other operators."""
    floats = [x for x in step.inputs if is_float(x)]
    operator = operator_of(step.node)
    has_axis = operator and "axis" in (operator.keywords or ())
    is_mixing = has_axis or (has_trait(step.node, "sums") and not has_trait(step.node, "adds"))
    try:
        return () if is_mixing else tuple(float(np.broadcast_to(x, shape)[index]) for x in floats)
    except ValueError:
        return ()


class Pinned:
    """An engine whose discrete results stay as they were without the culprit's rounding."""

    def __init__(self, engine: Engine, pins: Pins) -> None:
        self._engine, self._pins = engine, pins

    def run(self, node: Node, inputs: list[Value], iteration: Iteration) -> list[Value]:
        pinned = self._pins.get((node, iteration), {})
        return [pinned.get(slot, value) for slot, value in enumerate(self._engine.run(node, inputs, iteration))]
