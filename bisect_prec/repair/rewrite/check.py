"""Float64 runs of a rewritten model beside its original: on all the data, and on the probes."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import chain
from typing import NamedTuple

import numpy as np

from ...analysis.case import Case
from ...base.numerics.error import as_tensor, finite_range
from ...base.numerics.formats import FLOAT32, Array, is_float, widen
from ...errors import InputError, NodeError
from ...graph.evaluate import Engine, Iteration, Rule, Run
from ...graph.model import Model, Node, Value
from ...graph.runtime.kernels import Kernels
from ...reference.engine import Reference
from .patch import Patch
from .probes import Change, Probe, Probes
from .view import Ranges, View

# All the rewrites together may use up this much of the tolerance.
_MARGIN = 0.1
# Of a larger output of a probe, evenly spaced elements are kept and compared.
_MOST_KEPT = 1 << 20


class _Output(NamedTuple):
    shape: tuple[int, ...]
    values: Array


class _Probed(NamedTuple):
    """Another engine, with some of its results changed."""

    engine: Engine
    changes: Mapping[str, Change]
    in_float32: bool

    def run(self, node: Node, inputs: list[Value], iteration: Iteration) -> list[Value]:
        outputs = self.engine.run(node, inputs, iteration)
        if self.in_float32:
            outputs = [FLOAT32.round(x) if is_float(x) else x for x in outputs]
        return [
            self.changes[name](x) if name in self.changes else x for name, x in zip(node.outputs, outputs, strict=False)
        ]


class Check:
    def __init__(self, case: Case, others: Callable[[], Iterable[Case]]) -> None:
        self._case, self._others = case, others
        self.view = self.view_of(case.model)
        """Of the original."""
        self._probes = Probes(self.view, case.batch.feeds, cache(self._sizes))
        self._originals: dict[tuple[str, bool], list[_Output] | None] = {}

    def view_of(self, model: Model) -> View:
        return View(model, self._case.format, self._case.batch.feeds, self._ranges)

    def difference(self, model: Model, patches: Sequence[Patch]) -> str | None:
        """Where the model with these patches differs from the original, as in "on longer inputs"."""
        rule = self._in_float64(model, "Checking the rewrites")
        if not all(self._agrees_on(case, model, rule) for case in self._cases()):
            return "on this data"
        changed = [patch.view.model.by_name[name] for patch in patches for name in patch.replaced]
        entries = {name for patch in patches for name in patch.entries}
        for each in (self._case.model, model):
            entries &= {*each.producer, *each.graph.inputs}
        probes = self._probes.of(changed, entries)
        return next((probe.name for probe in probes if not self._agrees_with(probe, model, rule)), None)

    def _cases(self) -> Iterator[Case]:
        return chain([self._case], (case for case in self._others() if case is not self._case))

    def _in_float64(self, model: Model, stage: str) -> Rule:
        own = self._case.emulation.reference
        reference = own if model is own.model else Reference(Kernels(model, own.kernels.libraries), own.seed)

        def rule(node: Node) -> Reference:
            self._case.progress(stage, node.index, len(model.nodes))
            return reference

        return rule

    def _agrees_on(self, case: Case, model: Model, rule: Rule) -> bool:
        # Beside an original model the reference has other weights, and no rewrite is to blame for those.
        is_own = case.reference is case.emulation.reference
        baseline = None if is_own else case.start().finish(self._in_float64(case.model, "Running"))
        return case.attempt(partial(Run(model, dict(case.batch.feeds)).finish, rule), baseline).ratio <= _MARGIN

    def _agrees_with(self, probe: Probe, model: Model, rule: Rule) -> bool:
        """An element may also be what the original gives in float32, where a mask of -1e9 swallows the scores."""
        if (exact := self._original(probe, in_float32=False)) is None:
            return True
        outputs = self._run(probe, model, rule)
        if outputs is None or [each.shape for each in outputs] != [each.shape for each in exact]:
            return False
        tolerance = _MARGIN * self._case.format.rtol
        for slot, output in enumerate(outputs):
            differs = _differs(output, exact[slot], tolerance)
            if differs.any() and (single := self._original(probe, in_float32=True)):
                differs &= _differs(output, single[slot], tolerance)
            if differs.any():
                return False
        return True

    def _original(self, probe: Probe, in_float32: bool) -> list[_Output] | None:
        if (key := (probe.name, in_float32)) not in self._originals:
            model = self._case.model
            self._originals[key] = self._run(probe, model, self._in_float64(model, "Probing the original"), in_float32)
        return self._originals[key]

    def _run(self, probe: Probe, model: Model, rule: Rule, in_float32: bool = False) -> list[_Output] | None:
        """None if the model refuses these inputs."""
        changes = probe.changes
        feeds = {name: changes[name](x) if name in changes else x for name, x in self._case.batch.feeds.items()}
        try:
            outputs = Run(model, feeds).finish(lambda node: _Probed(rule(node), changes, in_float32))
        except (NodeError, InputError):
            return None
        tensors = (as_tensor(outputs[name]) for name in self._case.study.judge.outputs)
        return [_Output(x.shape, widen(x.ravel()[:: x.size // _MOST_KEPT | 1].copy())) for x in tensors]

    def _sizes(self) -> dict[str, int]:
        """Of the indices that each Gather reads."""
        model = self._case.model
        stop = 1 + max(model.position[node] for node in model.nodes if node.op == "Gather")
        steps = Run(model, dict(self._case.batch.feeds)).steps(self._in_float64(model, "Running"), stop)
        return {step.node.inputs[1]: step.inputs[1].size for step in steps if step.node.op == "Gather"}

    def _ranges(self, model: Model) -> Ranges:
        rule, peaks, terms = self._in_float64(model, "Measuring ranges"), dict[str, float](), dict[str, int]()
        try:
            for step in (step for case in self._cases() for step in Run(model, dict(case.batch.feeds)).steps(rule)):
                read = zip(step.node.inputs, step.inputs, strict=True)
                given = ((name, x) for name, x in read if name not in model.producer and name not in model.weights)
                for name, value in chain(given, zip(step.node.outputs, step.outputs, strict=True)):
                    if is_float(value):
                        peaks[name] = max(peaks.get(name, 0.0), *map(abs, finite_range(value)))
                if step.node.op.startswith(("Reduce", "Global")) and step.outputs[0].size:
                    name = step.node.outputs[0]
                    terms[name] = max(terms.get(name, 1), step.inputs[0].size // step.outputs[0].size)
        except NodeError:  # an earlier patch is wrong, which its check will show
            return Ranges({}, {})
        return Ranges(peaks, terms)


@np.errstate(all="ignore")
def _differs(got: _Output, original: _Output, tolerance: float) -> Array:
    """For each element. Where the original has no finite value, any value will do."""
    right = original.values
    if got.shape != original.shape:
        return np.ones(got.values.shape, bool)
    if not is_float(right):
        return np.asarray(got.values != right)
    is_finite = np.isfinite(right)
    sizes = np.abs(right[is_finite & (right != 0)])
    typical = np.median(sizes) if sizes.size else 0.0
    return np.asarray(is_finite & ~(np.abs(got.values - right) <= tolerance * (np.abs(right) + typical)))
