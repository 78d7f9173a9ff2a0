"""Which layer of another implementation to name, and what to say of it."""

import bisect
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from ....base import thresholds
from ....base.numerics.error import deviation
from ....base.phrases import counted, listed
from ....graph.model import Node
from ....report import Comparison
from ...locate.replay import Measured, Replay, is_exact
from .difference import Difference, explain_difference

_OPENINGS = {
    "rounding": "Rounding explains it.",
    "logic": "The logic differs.",
    "unknown": "It is unknown whether rounding explains it.",
}
_DOUBT = {"rounding": 0, "unknown": 1, "logic": 2}
# Of the layers with an unusual error of their own, this many of the first and of the worst are tested.
_TESTED = 3


class Located(NamedTuple):
    measured: Measured
    difference: Difference
    fails_from: Measured | None = None
    """The tensor from which the outputs fail, if that is a later one."""

    @property
    def doubt(self) -> int:
        return _DOUBT[self.difference.kind]


def locate(replay: Replay, fails: bool, has_known_format: bool) -> Located | None:
    """The first layer that is wrong on its own inputs, or else the one from which the outputs fail.

    That need not be the first crossing, which may heal, or only magnify a smaller fault before it.
    """
    measured = replay.measured
    explain = cache(lambda m: Located(m, explain_difference(replay, m, has_known_format)))
    if fails and measured:
        lead = measured[bisect.bisect_left(range(1, len(measured)), True, key=replay.fails_after)]
    elif crossings := [m for m in measured if m.total.ratio > 1]:
        lead = crossings[0]
    else:
        return None
    ratios = {
        m: m.local.ratio for m in measured if m.local and m.is_unusual and m.local.ratio > thresholds.HARMLESS_LAYER
    }
    earlier = [m for m in ratios if ratios[m] > 1 and m.node.index < lead.node.index]
    for candidate in earlier[:_TESTED]:
        if explain(candidate).difference.kind == "logic":
            return explain(candidate)._replace(fails_from=lead if fails else None)
    if explain(lead).difference.kind == "logic":
        return explain(lead)
    # Rounding is the answer only if no other layer has a fault of its own.
    worst = sorted(ratios, key=ratios.__getitem__, reverse=True)[:_TESTED]
    return max(map(explain, [lead, *sorted(worst, key=measured.index)]), key=lambda located: located.doubt)


def three_ways(replay: Replay, measured: Measured, comparison: Comparison) -> Comparison:
    case, name = replay.case, measured.tensor
    got = replay.masked(replay.values[name])
    exact = replay.masked(replay.case.expected[name]) if name in replay.case.expected else None
    exact = replay.rerun(name, case.reference, from_inputs=True) if exact is None else exact
    ours = replay.rerun(name, case.emulation, from_inputs=True)
    if ours is None or exact is None:
        return replace(comparison, it_vs_float64=measured.total.error)
    return replace(
        comparison,
        it_vs_float64=measured.total.error,
        onnxruntime_vs_float64=deviation(ours, exact, measured.size).error,
        it_vs_onnxruntime=deviation(got, ours, measured.size).error,
    )


def explained(replay: Replay, node: Node, has_known_format: bool) -> str | None:
    """What differs at a node whose result it shows."""
    measured = next((each for each in replay.measured if each.node is node), None)
    if measured is None:
        return None
    kind, text = explain_difference(replay, measured, has_known_format or replay.other.has_known_format)
    return " ".join([_OPENINGS[kind], text, *_on_the_gap(replay, measured)])


def _on_the_gap(replay: Replay, measured: Measured) -> list[str]:
    stretch = [node.name for node in replay.stretch(measured.tensor) if not is_exact(node)]
    if len(stretch) < 2:
        return []
    names = listed(stretch) if len(stretch) <= 4 else f"{stretch[0]} to {stretch[-1]}"
    return [f"This covers {counted(len(stretch), 'node')} with no value shown between them: {names}."]


def describe(replay: Replay, located: Located, comparison: Comparison) -> Comparison:
    foreign, inside = replay.other, replay.shows_layers
    measured, (kind, text), later = located
    layer, node = foreign.layers.get(measured.tensor, (None, measured.node.name))
    sentences = [_OPENINGS[kind], text]
    if not inside:
        sentences.append("It shows only outputs, so no layer can be named.")
    else:
        sentences += _on_the_gap(replay, measured)
    unseen = replay.case.batch.feeds.keys() - set(foreign.names) if foreign.is_recorded else set()
    if kind == "logic" and measured is replay.measured[0] and unseen:
        sentences.append("A recording made on other data would look the same.")
    if later:
        sentences.append(f"The outputs fail only from {later.node.name} on.")
    return replace(
        three_ways(replay, measured, comparison),
        node=node if inside else None,
        layer=layer,
        explanation=kind,
        detail=" ".join(sentences),
    )
