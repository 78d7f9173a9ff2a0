"""What one node's rounding does on its way to the outputs.

The probes just before and at the node run in step. They differ by that node's rounding alone, and
everything after it is float64, so every change seen here is that rounding, magnified or damped.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..errors import NodeError
from ..graph.evaluate import Iteration, Rule, Run, Step, in_step
from ..graph.model import Node, Value, Values
from ..graph.roles import is_quantized
from ..numerics.error import NO_DEVIATION, Deviation, are_real, as_tensor, deviation, distances, same_memory, unravel
from ..numerics.formats import Array, Format, is_float
from ..numerics.sizes import typical_size

# Operators that add values of either sign, where a large gain means that the terms cancelled.
SUMS = frozenset(
    "Add Sub Sum Mean ReduceSum ReduceMean CumSum MatMul Gemm Einsum Conv ConvTranspose AveragePool "
    "GlobalAveragePool Det Scaler LinearRegressor LinearClassifier FusedMatMul FusedGemm FusedConv "
    "LayerNormalization InstanceNormalization GroupNormalization BatchNormalization "
    "MeanVarianceNormalization SkipLayerNormalization SVMRegressor DFT STFT".split()
)
# Operators that are constant between jumps, and those that jump but also have slopes.
_STEPS = frozenset(
    "Floor Ceil Round Sign Hardmax Binarizer OneHot TreeEnsemble TreeEnsembleRegressor "
    "TreeEnsembleClassifier LabelEncoder OneHotEncoder Bernoulli".split()
)
_JUMPS = frozenset("Mod ThresholdedRelu Shrink GridSample".split())
# Changes are measured against a tensor's larger values. An activation that shrinks most of its elements
# would otherwise seem to magnify the error of the rest.
_LARGE_VALUES = 0.9


Operands = tuple[tuple[float, float], ...]


@dataclass(frozen=True, eq=False)
class Change:
    """The most changed element of a node's output."""

    node: Node
    error: float
    source: "Change | None"
    """The most changed input."""
    incoming: float
    """The largest change among the inputs. It includes what a loop carries over, which has no source."""
    index: tuple[int, ...]
    got: Any
    exact: Any
    operands: Operands
    """For an elementwise operator, each input at that element: as changed, and as it was."""
    relative: float = 0.0
    """For a sum, the worst error of an element relative to itself alone."""
    relative_operands: Operands = ()


@dataclass
class Ripple:
    format: Format
    baseline: Values = field(default_factory=dict)
    outputs: Values | None = None
    raised: NodeError | None = None
    changes: dict[str, Change] = field(default_factory=dict)
    """By tensor."""
    flips: list[Change] = field(default_factory=list)
    """Discrete results that changed, in order."""
    unflipped: dict[tuple[Node, Iteration], dict[int, Value]] = field(default_factory=dict)
    """What those were in the baseline, by output slot."""
    origin: Step | None = None
    """The baseline's step of the node itself, in the iteration where it changed most."""
    origin_result: list[Value] = field(default_factory=list)

    def path_to(self, tensor: str) -> list[Change]:
        path, change = [], self.changes.get(tensor)
        while change:
            path.append(change)
            change = change.source
        return path[::-1]


def follow(start: Run, before: Rule, after: Rule, origin: Node, fmt: Format) -> Ripple:
    ripple = Ripple(fmt)
    baseline, changed = start.copy(), start.copy()
    largest = -1.0

    def changed_steps() -> Any:
        try:
            yield from changed.steps(after)
            ripple.outputs = changed.outputs
        except NodeError as error:
            ripple.raised = error

    for old, new in in_step(baseline.steps(before), changed_steps()):
        if old and old.node is origin and ripple.origin is None:
            ripple.origin = old
        if old and new:
            error = _record(ripple, old, new)
            if old.node is origin and error > largest:
                largest, ripple.origin, ripple.origin_result = error, old, new.outputs
    ripple.baseline = baseline.outputs
    return ripple


def _record(ripple: Ripple, old: Step, new: Step) -> float:
    node = old.node
    if node.bodies:
        feeding = [name for body in node.bodies.values() for name in body.outputs]
    elif all(map(same_memory, old.outputs, new.outputs)):
        return 0.0
    else:
        feeding = node.inputs
    sources = [ripple.changes[name] for name in feeding if name in ripple.changes]
    source = max(sources, key=lambda change: change.error, default=None)
    incoming = source.error if source else 0.0
    if node.parent and not node.bodies:
        incoming = max(
            (_change_of(*pair, ripple.format).error for pair in zip(new.inputs, old.inputs, strict=True)), default=0.0
        )
    largest = 0.0
    for slot, name in enumerate(node.outputs):
        got, exact = as_tensor(new.outputs[slot]), as_tensor(old.outputs[slot])
        real, found = are_real(got, exact), _change_of(got, exact, ripple.format)
        if not found.error:
            continue
        if got.shape != exact.shape:
            change = Change(
                node, found.error, source, incoming, (), f"shape {list(got.shape)}", str(list(exact.shape)), ()
            )
        else:
            index = unravel(found.position, got.shape)
            cancelled = _worst_relative(got, exact, old, new) if real and node.op in SUMS else ()
            operands = _operands(old, new, index, got.shape)
            change = Change(
                node, found.error, source, incoming, index, got.item(index), exact.item(index), operands, *cancelled
            )
        if name not in ripple.changes or change.error > ripple.changes[name].error:
            ripple.changes[name] = change
        largest = max(largest, found.error)
        jumped = node.op in _JUMPS and found.error > 8 * incoming
        if (not real or node.op in _STEPS or jumped) and not is_quantized(node) and not node.bodies:
            ripple.flips.append(change)
            ripple.unflipped.setdefault((node, old.iteration), {})[slot] = old.outputs[slot]
    return largest


def _change_of(new: Value, old: Value, fmt: Format) -> Deviation:
    if same_memory(new, old):
        return NO_DEVIATION
    got, exact = as_tensor(new), as_tensor(old)
    # Below the smallest normal value, a correct rounding has no small relative error.
    size = max(typical_size(exact, _LARGE_VALUES), fmt.smallest_normal) if are_real(got, exact) else 1.0
    return deviation(got, exact, size)


@np.errstate(all="ignore")
def _worst_relative(got: Array, exact: Array, old: Step, new: Step) -> tuple[Any, ...]:
    relative = np.nan_to_num(distances(got, exact) / np.abs(exact), posinf=0)
    index = unravel(int(relative.argmax()), got.shape)
    return float(relative[index]), _operands(old, new, index, got.shape)


_REDUCING = SUMS - {"Add", "Sub", "Sum", "Mean"}


def _operands(old: Step, new: Step, index: tuple[int, ...], shape: tuple[int, ...]) -> Operands:
    if old.node.op in _REDUCING:
        return ()
    try:
        pairs = [(a, b) for a, b in zip(new.inputs, old.inputs, strict=True) if is_float(a) and is_float(b)]
        return tuple(
            (float(np.broadcast_to(a, shape)[index]), float(np.broadcast_to(b, shape)[index])) for a, b in pairs
        )
    except ValueError:
        return ()
