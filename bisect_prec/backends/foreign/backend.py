"""Another implementation as the backend. It shows values, and cannot be probed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from ...base.numerics.error import as_tensor, deviation
from ...base.numerics.formats import FLOAT32, is_float
from ...base.numerics.sizes import typical_size
from ...base.phrases import counted, listed
from ...data.dataset import Batch
from ...errors import InputError
from ...graph.evaluate import Engine, Fusing, Iteration, Rule, Run
from ...graph.model import Graph, Model, Node, Values
from ..backend import Backend
from .implementation import Implementation, read_like


@dataclass(frozen=True)
class Foreign(Backend):
    other: Implementation
    calls: list[Batch] = field(default_factory=list)
    """Those of a run in steps, each with the state that it gave itself."""

    @classmethod
    def of(cls, own: Backend, other: Implementation, wanted: list[str]) -> "Foreign":
        """Its model's outputs are the `wanted` ones, or what it shows last on the way to them."""
        model = own.model
        if not (shown := other.tensors_of(model)):
            raise InputError(
                f"None of the {counted(len(other.names), 'tensor')} of {other.label} ({listed(list(other.names))}) "
                f"has the name of a tensor that the model computes, such as {listed(wanted)}. Names must be equal."
            )
        judged, caveats = _last_tensors(model, wanted, shown), []
        if missing := [name for name in wanted if name not in judged]:
            model = replace(model, graph=Graph(model.graph.nodes, model.graph.inputs, judged))
            caveats.append(
                f"It does not show the output {listed(missing, 3)}, so the verdict is on the last tensors that it "
                f"does show: {listed(judged, 3)}."
            )
        return cls(
            model, own.emulation, replace(own.facts, caveats=tuple(caveats)), own.deployment, own.conversion, other
        )

    @property
    def node_by_node(self) -> Backend:
        """Our own run of the model."""
        return Backend(self.model, self.emulation, self.facts, self.deployment, self.conversion)

    @property
    def implementation(self) -> Implementation:
        return self.other

    def calls_made(self) -> Sequence[Batch]:
        return self.calls

    def rule(self, by_node: Rule) -> Rule:
        return _Calling(self, by_node)

    def outputs(self, start: Run, batch: Batch, expected: Values) -> Values:
        shown = self.other.shown(batch, expected)
        for name in batch.feeds.keys() & self.other.names:
            ours = as_tensor(batch.feeds[name])
            theirs = read_like(shown, name, ours)
            rounding = max(self.facts.format.unit_roundoff, 2.0**-8 if theirs.itemsize == 2 else FLOAT32.unit_roundoff)
            if deviation(theirs, ours, typical_size(ours) if is_float(ours) else 1.0).error > 4 * rounding:
                raise InputError(
                    f"{self.other.label} was run with another {name} than the data has. "
                    "Pass the data that it was recorded on."
                )
        return {name: read_like(shown, name, value) for name, value in expected.items()}

    def caveats(self) -> Iterator[str]:
        yield from (*self.facts.caveats, *self.other.notes)


@dataclass(frozen=True)
class _Calling(Fusing):
    """The whole model is one call of the other implementation, or one run in its recording."""

    backend: Foreign
    by_node: Rule

    def __call__(self, node: Node) -> Engine:
        return self.by_node(node)

    def takes(self, node: Node) -> bool:
        return self.by_node(node) is self.backend.emulation

    def run(self, model: Model, region: Graph, values: Values, iteration: Iteration) -> Values:
        batch, start = Batch(dict(values), f"step {len(self.backend.calls):,}"), Run(model, dict(values))
        if missing := [name for name in region.outputs if name not in self.backend.other.names]:
            raise InputError(
                f"{self.backend.other.label} does not show {listed(missing)}. Give every output of a step."
            )
        self.backend.calls.append(batch)
        return self.backend.outputs(start, batch, start.copy().finish(lambda node: self.backend.emulation.reference))


def _last_tensors(model: Model, wanted: list[str], shown: list[str]) -> list[str]:
    """The outputs that are shown and, on the way to the others, the tensors with none shown after them."""
    outputs = [name for name in wanted if name in shown]
    checked = {name for node in model.ancestors(shown) if node.op not in ("Shape", "Size") for name in node.reads}
    needed = {name for node in model.ancestors(set(wanted) - set(shown)) for name in node.reads}
    last = [name for name in shown if name not in checked and name not in outputs]
    return outputs + [name for name in last if name in needed] or last
