"""Conversion: beside its original, the converted model computes another function, even without its rounding.

Three float64 runs of the node tell. The converted one has no grids and no rounding but that of its stored weights.
The faithful one is the original on those of the stored weights that are roundings of its own. Others may have been
folded or rescaled, so the third run moves them by their last bit, to see how much their rounding could explain.
"""

from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from ....backends.emulated.engine import Variant
from ....base import thresholds
from ....base.numerics.error import as_tensor, deviation
from ....base.numerics.formats import FLOAT32, is_float
from ....base.phrases import listed, relative
from ....errors import NodeError
from ....graph.model import Model, Node, Value
from ....graph.roles import writes_codes
from ....judge.judgement import Outcome
from ...oracles.original.sides import Piece, Sides
from ...oracles.original.weights import Stored
from ...wording.causes import named
from ..cure import Cure, Results
from ..finding import Evidence, Finding
from ..inquiry import Inquiry
from ..mistakes import computing_nodes, mistakes_in
from ..regridded import ThenChanged, within_folded_limits

# Each costs a run of the node alone.
_MOST_TRIED = 64
# Attention reads one tensor with three products, and each costs a run of the model.
_LAYERS_AHEAD = 4


@dataclass(frozen=True)
class OtherFunction(Evidence):
    is_local = True

    l2: float
    """Of the node's result."""
    difference: str
    undone_by: tuple[Node, ...]
    """The nodes after it, if those make up for it."""

    def sentence(self, finding: Finding) -> str:
        by = f", and its result is off by {relative(self.l2)}" if self.l2 < np.inf else ""
        text = f"Even without rounding, it is not the original's function{by}. {self.difference}"
        if self.undone_by:
            last = self.undone_by[-1].name
            text += f" The nodes up to {last} make up for that, so it may be meant, and any of them may do the harm."
        return text

    def cure(self, finding: Finding, model: Model, results: Results) -> Cure:
        return {Variant.EXACT: {finding.node, *self.undone_by}}


def find(at: Inquiry) -> Finding | None:
    sides = at.sides
    if not sides or sides.spans_layers or not _runs_without_rounding(at, sides):
        return None
    results = _Results(at, sides)
    l2 = results.distance_to(sides.faithful)
    if not (l2 > FLOAT32.unit_roundoff and l2 > (reach := _reach_of_rounding(results, sides))):
        return None
    faithful = at.run_on(ThenChanged(sides.faithful, results.limit))
    alone = at.run_on(ThenChanged(sides.converted, results.limit), faithful.outputs)
    if alone.size < thresholds.CURED * at.effect.size:
        return None
    difference = _difference(results, sides, max(thresholds.REPRODUCED * l2, reach))
    evidence = OtherFunction(l2, difference, _undone_by(at, alone))
    remedy = "correct the converter and convert again, or put the original's nodes and weights back here"
    if evidence.undone_by:
        remedy = "run it without --reference, or pass a reference that has these changes too"
    # Unlike a rounding, it is no noise just because another node does more harm.
    is_fault = at.stands_out or (alone.fails and at.size_in_roundings >= thresholds.ORDINARY_NODE)
    return replace(at.found("conversion", evidence, remedy), is_fault=is_fault)


def _undone_by(at: Inquiry, alone: Outcome) -> tuple[Node, ...]:
    """A converter may move a scale from one layer to the next ones, which a cut between them takes for a mistake."""
    later = [node for node in at.case.model.nodes if node.index > at.node.index]
    layers = [node for node in later if node.op in ("MatMul", "Gemm", "Conv", "ConvTranspose")]
    for last in layers[:_LAYERS_AHEAD]:
        stretch = tuple(node for node in later if node.index <= last.index)
        if at.run_as([at.node, *stretch], Variant.STORED).size < thresholds.REPRODUCED * alone.size:
            return stretch
    return ()


def _runs_without_rounding(at: Inquiry, sides: Sides) -> bool:
    nodes, unchecked = sides.converted.model.nodes + sides.original.model.nodes, at.case.emulation.reference.unchecked
    return not any(node.name in unchecked or (writes_codes(node) and node.rounds_in_reference) for node in nodes)


class _Results:
    """The node alone, on the inputs that it had."""

    def __init__(self, at: Inquiry, sides: Sides) -> None:
        self._step, self.limit = at.origin, within_folded_limits(at)
        self._converted = self._of(sides.converted)

    def _of(self, piece: Piece) -> list[Value] | None:
        try:
            return ThenChanged(piece, self.limit).run(self._step.node, self._step.inputs, self._step.iteration)
        except NodeError:
            return None

    def distance_to(self, piece: Piece) -> float:
        """The relative L2 error of the converted node, if this piece were right."""
        other = self._of(piece)
        if other is None or self._converted is None:
            return np.inf
        pairs = zip(map(as_tensor, self._converted), map(as_tensor, other), strict=True)
        return max(deviation(got, right, 1.0, (1.0, 1.0)).l2 for got, right in pairs)


def _reach_of_rounding(results: _Results, sides: Sides) -> float:
    """How far the result may be off through the stored weights whose originals are unknown."""
    known = {layout.stored for layout in sides.rounded.values()}
    unknown = [stored for stored in sides.stored if stored not in known]
    if any(map(_has_overflowed, unknown)):
        return np.inf
    rng, reach = np.random.default_rng(0), 0.0
    halves = {stored: np.asarray(rng.integers(2, size=stored.codes.shape, dtype=bool)) for stored in unknown}
    for half in (True, False):
        moved = {stored.name: stored.flipped(where == half) for stored, where in halves.items()}
        reach = max(reach, results.distance_to(sides.converted.with_weights(moved)) if moved else 0.0)
    return thresholds.BEYOND_LAST_BITS * reach


def _has_overflowed(stored: Stored) -> bool:
    return stored.codes.dtype == np.float16 and bool(np.any(np.abs(stored.codes) >= np.finfo(np.float16).max))


def _difference(results: _Results, sides: Sides, within: float) -> str:
    """The one mistake that gives the converted node's result or, where none does, what the two sides hold."""
    tried = ((results.distance_to(piece), words) for words, piece in islice(mistakes_in(sides), _MOST_TRIED))
    # Those that are as near as float32 can tell are equal, and the first of them wins.
    floor = thresholds.ORDINARY_NODE * FLOAT32.unit_roundoff
    distance, words = min(tried, key=lambda each: max(each[0], floor), default=(np.inf, ""))
    if distance <= within and distance < np.inf:
        return f"It computes what the original would {words}."
    ours, theirs = (listed([*map(named, computing_nodes(side))]) for side in (sides.converted, sides.original))
    text = f"The original has {theirs or 'nothing'} here, and the model {ours or 'nothing'}."
    lost = [name for name, weight in sides.original.weights.items() if is_float(weight) and name not in sides.rounded]
    return f"{text} None of its weights is a rounding of {listed(lost)}." if lost else text
