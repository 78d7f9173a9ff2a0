"""Another implementation as an engine, so that its faults can be searched for as any backend's are."""

from dataclasses import replace

import numpy as np

from ....backends.emulated.engine import Emulated
from ....base import thresholds
from ....base.numerics.error import distances
from ....base.numerics.formats import is_float
from ....graph.evaluate import Engine, Iteration, Step
from ....graph.model import Node, Value
from ...case import Case
from ...locate.replay import Replay, is_exact


class Replayed(Emulated):
    """Float64, plus what the other implementation added at each tensor that it shows.

    On the inputs that it had, that gives its very values. Behind a cured fault, it gives its own errors alone. Between
    two such tensors, the emulation stands in where it errs alike.
    """

    def __init__(self, replay: Replay) -> None:
        own = self._own = replay.case.emulation
        super().__init__(own.reference, own.precision, own.wide, own.target)
        self._shown, self._emulated = replay.usable, set[Node]()
        for name in self._shown:
            stretch = [node for node in replay.stretch(name) if not is_exact(node)]
            if len(stretch) > 1 and _errs_alike(replay, name):
                self._emulated.update(stretch)
        steps = replay.fed_steps(self._plain_engine, self._shown)
        self._plain = {n: x for s in steps for n, x in zip(s.node.outputs, s.outputs, strict=True) if n in self._shown}

    def _plain_engine(self, node: Node) -> Engine:
        return self._own if node.top in self._emulated else self.reference

    def run(self, node: Node, inputs: list[Value], iteration: Iteration) -> list[Value]:
        outputs = self._plain_engine(node).run(node, inputs, iteration)
        return [self._with_its_error(name, x) for name, x in zip(node.outputs, outputs, strict=False)]

    def _with_its_error(self, name: str, value: Value) -> Value:
        plain, shown = self._plain.get(name), self._shown.get(name)
        if plain is None or shown is None or not np.shape(value) == plain.shape == shown.shape:
            return value
        if not is_float(value):
            return np.where(value == plain, shown, value)
        is_same, added = (value == plain) | (np.isnan(value) & np.isnan(plain)), shown - plain
        return np.where(is_same, shown, value + np.where(np.isfinite(plain), added, 0))

    def only_moves(self, node: Node, inputs: list[Value]) -> bool:
        return is_exact(node) and self._shown.keys().isdisjoint(node.outputs)

    def note_risk(self, exact: Step) -> None:
        """Its kernels are not ours to guess at."""


def _errs_alike(replay: Replay, name: str) -> bool:
    case, shown = replay.case, replay.masked(replay.usable[name])
    ours, exact = (replay.rerun(name, engine) for engine in (case.emulation, case.reference))
    if ours is None or exact is None or not (is_float(shown) and ours.shape == exact.shape == shown.shape):
        return False
    return bool(distances(shown, ours).sum() < thresholds.CURED * distances(shown, exact).sum())


def replayed(replay: Replay) -> Case | None:
    """None unless it shows inner tensors of the model's own shapes."""
    case = replay.case
    if not replay.shows_layers or any(measured.has_other_shape for measured in replay.measured):
        return None
    return case.on(replace(case.study, backend=replace(case.backend.node_by_node, emulation=Replayed(replay))))
