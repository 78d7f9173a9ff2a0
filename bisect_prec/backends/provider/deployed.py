"""The model in an optimised onnxruntime session. Under a plan, each region that stays there has its own."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from ...base.child import Raised
from ...base.numerics.formats import FLOAT32
from ...base.phrases import counted, listed
from ...errors import CannotProbe, InputError
from ...graph.declared import as_fed
from ...graph.evaluate import Engine, Fusing, Iteration, Rule, Run
from ...graph.model import Graph, Model, Node, Values
from ...graph.roles import holds_random
from ..backend import Backend
from ..emulated.engine import Variant
from .deployment import CPU, OPTIMIZERS, Deployment, short_name
from .host import Hosted, Placed, blaming_a_node, file_of
from .kernels import OnProvider
from .regions import exported, ranks_of


@dataclass(frozen=True, kw_only=True)
class Deployed(Backend):
    file: Path | None
    """The user's own, which a session of the whole model opens."""
    sessions: dict[Hashable, tuple[Graph, Hosted]] = field(default_factory=dict)
    unopened: dict[str, str] = field(default_factory=dict)
    """The last node of each region that onnxruntime did not load, with its reason."""

    @classmethod
    def of(cls, own: Backend, deployment: Deployment) -> "Deployed":
        """`own` emulates the same precision."""
        child, model, emulation = own.child, own.model, own.emulation
        # The emulation runs on the CPU provider's own kernels already.
        if deployment.provider != CPU:
            emulation = OnProvider(emulation.reference, own.conversion, deployment, child)
        name = f"a deployed {deployment.name} session"
        if own.conversion.is_needed:
            facts = replace(own.facts, name=f"{own.facts.name} on {deployment.name}")
        else:
            facts = replace(own.facts, name=name, precision=None)
        return cls(model, emulation, facts, deployment, own.conversion, child=child, file=file_of(model))

    @property
    def node_by_node(self) -> Backend:
        return Backend(self.model, self.emulation, self.facts, self.deployment, self.conversion, child=self.child)

    @property
    def provider(self) -> str:
        return self.deployment.name

    @property
    def shipped_to(self) -> Deployment:
        return self.deployment

    def rule(self, by_node: Rule) -> Rule:
        return _InSessions(self, by_node)

    def on(self, piece: Model) -> Self:
        return replace(self, model=piece, file=None, sessions={})

    def for_file(self, written: Model) -> Backend:
        return Deployed.of(self.node_by_node.for_file(written), self.deployment)

    def without(self, optimizers: Sequence[str] = (), /, **options: str) -> Self:
        options = {**self.deployment.options, **options}
        return replace(self, deployment=replace(self.deployment, disabled=optimizers, options=options), sessions={})

    def session(self, model: Model, region: Graph, inputs: Values, wide: frozenset[str]) -> Hosted:
        ranks = ranks_of(region, inputs)
        key = model, region.nodes[0], region.nodes[-1], tuple(region.inputs), ranks, wide
        if key not in self.sessions:
            conversion = self.conversion
            is_as_stored = model is self.model and _is_whole(region, model) and not (wide or conversion.is_needed)
            file = self.file if is_as_stored else None
            hosted = Hosted(
                self.child, self.deployment, lambda: file or exported(model, region, ranks, conversion, wide)
            )
            self.sessions[key] = region, hosted
        return self.sessions[key][1]

    def _ending_at(self, node: Node) -> Hosted | None:
        return next((hosted for region, hosted in self.sessions.values() if region.nodes[-1] is node), None)

    def optimizers(self, node: Node) -> list[str]:
        """Those that may act on a prefix that has run and ends at this node."""
        session = self._ending_at(node)
        return list(dict.fromkeys((*OPTIMIZERS, *(session.optimized()[0] if session else ()))))

    def fused_into(self, node: Node) -> str | None:
        """The operator that writes the last node's output in such a prefix, if it is another one."""
        session = self._ending_at(node)
        optimized = session.optimized()[1].node if session else ()
        producers = {name: candidate for candidate in optimized for name in candidate.output}
        writer = producers.get(node.outputs[0])
        while writer and writer.op_type != node.op and writer.op_type in _LAYOUT_OPERATORS:
            writer = producers.get(writer.input[0])
        if writer is None or (writer.op_type == node.op and writer.domain in (node.domain, _CHANNELS_LAST)):
            return None
        return f"{writer.domain}.{writer.op_type}".lstrip(".")

    def _placed(self) -> dict[str, Placed]:
        """The model's own nodes, in the first session that held each."""
        placed: dict[str, Placed] = {}
        for _, hosted in self.sessions.values():
            placed = {each.node: each for each in hosted.placed if each.node in self.model.by_name} | placed
        return placed

    def providers(self) -> dict[str, str]:
        return {name: short_name(placed.provider) for name, placed in self._placed().items()}

    def caveats(self) -> Iterator[str]:
        yield from super().caveats()
        provider, fmt = self.deployment.provider, self.facts.format
        if ignored := next((hosted.ignored_options for _, hosted in self.sessions.values()), None):
            yield f"{provider} does not list {listed(ignored)} among its options, so it seems to ignore that."
        for name, reason in list(self.unopened.items())[:1]:
            yield (
                f"The part of the model up to {name} does not load alone ({reason}), so it ran node by node. "
                "A fault of a fusion there may be blamed on a later node."
            )
        if parted := [node.name for node in self.model.graph.nodes if node.bodies and holds_random(node)]:
            yield f"To share one random draw, all inside {listed(parted, 2)} ran node by node, without fusions."
        if self.deployment.uses_tf32 and fmt is FLOAT32:
            yield (
                "On recent GPUs, CUDA multiplies float32 in TF32, whose noise alone can fail a sound model by "
                "float32's limits. To rule that out, add --provider-option use_tf32=0."
            )
        if provider != CPU:
            yield from self._on_placement()
        elif fmt.fraction_bits < 23:
            yield (
                f"The CPU provider computes most {fmt.name} nodes in float32, which hides an overflow that other "
                "hardware would show. Run it without --deployed to round at every node."
            )

    def _on_placement(self) -> Iterator[str]:
        ours, placed = self.deployment.provider, list(self._placed().values())
        for _, hosted in self.sessions.values():
            if not all(each.node for each in hosted.placed):  # the user's own file, whose nodes need have no names
                placed = [each for each in hosted.placed if not each.node or each.node in self.model.by_name]
                break
        used = {each.provider for _, hosted in self.sessions.values() for each in hosted.placed}
        if used == {CPU}:
            raise InputError(f"{ours} took none of the model's nodes: all fell back to the CPU. Check its options.")
        for other in sorted({each.provider for each in placed} - {ours}):
            ops = Counter(each.op for each in placed if each.provider == other)
            kinds = listed([f"{count} {op}" for op, count in ops.most_common()])
            share = f"{ops.total():,} of {counted(len(placed), 'node')}" if ours in used else "every node"
            yield f"{self.deployment.name} left {share} to {'the CPU' if other == CPU else short_name(other)}: {kinds}."


_LAYOUT_OPERATORS = ("Cast", "MemcpyFromHost", "MemcpyToHost", "Reshape", "ReorderOutput", "Transpose")
_CHANNELS_LAST = "com.ms.internal.nhwc"


@dataclass(frozen=True)
class _InSessions(Fusing):
    """Takes the nodes that a plan leaves as they are, or only makes wide."""

    backend: Deployed
    by_node: Rule

    def __call__(self, node: Node) -> Engine:
        return self.by_node(node)

    def _is_wide(self, node: Node) -> bool:
        return self.by_node(node) is self.backend.emulation.variant(Variant.WIDE)

    def takes(self, node: Node) -> bool:
        if holds_random(node):  # every run shares the reference's draw
            return False
        return all(self.by_node(each) is self.backend.emulation or self._is_wide(each) for each in node.walk())

    def run(self, model: Model, region: Graph, values: Values, iteration: Iteration) -> Values:
        wide = frozenset(each.name for node in region.nodes for each in node.walk() if self._is_wide(each))
        given = dict(values) if _is_whole(region, model) else {name: values[name] for name in region.inputs}
        try:
            results = self.backend.session(model, region, values, wide).run(as_fed(given, model))
        except Raised as error:
            raise blaming_a_node(error, region) from error
        except CannotProbe as reason:
            if _is_whole(region, model) and not wide:
                raise
            self.backend.unopened[region.nodes[-1].name] = str(reason)
            results = Run(replace(model, graph=region), given).finish(self.by_node)
        return {name: results[name] for name in region.outputs}


def _is_whole(region: Graph, model: Model) -> bool:
    return len(region.nodes) == len(model.graph.nodes)
