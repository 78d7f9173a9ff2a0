"""What is under test, what is known of it, and what it can do."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, Literal, Self

from ..base.numerics.formats import Format
from ..base.phrases import listed
from ..data.dataset import Batch
from ..graph.evaluate import Run
from ..graph.model import Model, Node, Values
from ..graph.roles import is_random
from .emulated.engine import Emulated
from .foreign.implementation import Implementation
from .provider.builds import clash
from .provider.deployment import Deployment

Ability = Literal["prefixes", "nodes", "optimizers", "tensors"]
"""Every subject gives its outputs. One that can run `prefixes` can be bisected. One that can run single
`nodes` can be traced, cured and ranked. One with `optimizers` can run without some. One that only shows
`tensors` is compared with them."""


@dataclass(frozen=True)
class Facts:
    name: str
    """For messages only."""
    format: Format
    """The narrowest float format."""
    usual_format: Format
    """That of most of the arithmetic."""
    on_grids: bool = False
    """Whether it rounds to integer grids, beside which its float format hardly matters."""
    precision: str | None = None
    """What the whole model is emulated in. None if its tensors keep their several stored types."""
    caveats: tuple[str, ...] = ()


@dataclass(frozen=True)
class Backend:
    """A model run node by node. The other kinds change what they do differently."""

    model: Model
    emulation: Emulated
    """The engine for single nodes. For the other kinds, it runs the same model for comparison."""
    facts: Facts
    deployment: Deployment
    """The session in which a repro must show the fault."""
    optimizers: dict[str, None] = field(default_factory=dict, kw_only=True)
    """Those that a session can run without. They are known once it has run."""

    can: ClassVar[frozenset[Ability]] = frozenset({"prefixes", "nodes"})

    @property
    def node_by_node(self) -> "Backend":
        return self if "nodes" in self.can else Backend(self.model, self.emulation, self.facts, self.deployment)

    def on(self, piece: Model) -> Self:
        return replace(self, model=piece)

    def outputs(self, start: Run, batch: Batch, expected: Values) -> Values:
        """`expected` holds the reference's judged outputs, for a subject that must be told their shapes."""
        return self.run_prefix(start, len(self.model.graph.nodes)).outputs

    def run_prefix(self, run: Run, stop: int) -> Run:
        """Run the main graph's nodes from where `run` stands up to `stop`, and give the live tensors."""
        return run.copy().advance(lambda node: self.emulation, stop)

    def without(self, optimizers: Sequence[str] = (), **options: str) -> Self:
        deployment = replace(
            self.deployment, disabled=tuple(optimizers), options={**self.deployment.options, **options}
        )
        return replace(self, deployment=deployment)

    def fused_into(self, node: Node) -> str | None:
        """The operator that writes this node's output in an optimised session, if it is another one."""
        return None

    @property
    def implementation(self) -> Implementation:
        """Of a subject that shows tensors."""
        raise NotImplementedError

    def caveats(self, start: Run) -> Iterator[str]:
        """What a reader must know to trust a result. Some of it shows only once the model has run."""
        yield from self.facts.caveats
        yield from filter(None, [clash()])
        if lacking := self.emulation.without_kernel:
            name, why = next(iter(lacking.items()))
            yield (
                f"onnxruntime has no kernel to test for {listed(list(lacking), 2)}, so only the rounding of inputs and "
                f"outputs counts there. For {name}: {why}"
            )
        yield from self.emulation.caveats()
        if random := [node.name for node in self.model.nodes if is_random(node)]:
            yield f"Every run shares one draw (--seed {self.emulation.reference.seed}) of {listed(random, 2)}."
