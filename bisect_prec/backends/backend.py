"""Who computes, and what is known of it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from ..base.child import Child
from ..base.numerics.formats import Format
from ..base.phrases import listed
from ..data.dataset import Batch
from ..graph.evaluate import Rule, Run
from ..graph.model import Model, Values
from ..graph.roles import is_random
from ..graph.runtime.precision import AsStored
from ..reference.engine import Reference
from .conversion import Conversion
from .emulated.engine import Emulated
from .foreign.implementation import Implementation
from .provider.builds import clash
from .provider.deployment import Deployment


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
    """It emulates a precision, node by node. The other kinds change what they do differently."""

    model: Model
    emulation: Emulated
    """The engine for single nodes."""
    facts: Facts
    deployment: Deployment
    """The session in which a repro must show the fault."""
    conversion: Conversion
    child: Child = field(default_factory=Child, kw_only=True)

    @property
    def node_by_node(self) -> "Backend":
        """The nearest backend that shows every node's values."""
        return self

    @property
    def implementation(self) -> Implementation | None:
        """Of a backend that ran by itself, and only shows some of its values."""
        return None

    @property
    def provider(self) -> str | None:
        """Its short name, if whole sessions run there."""
        return None

    @property
    def shipped_to(self) -> Deployment:
        """The session in which a written file must open and run."""
        return replace(self.deployment, level="all")

    def calls_made(self) -> Sequence[Batch]:
        """Of a backend that cannot run a step twice."""
        return ()

    def rule(self, by_node: Rule) -> Rule:
        """How it runs a plan that gives each node this engine."""
        return by_node

    def outputs(self, start: Run, batch: Batch, expected: Values) -> Values:
        """`expected` holds the reference's judged outputs, for a backend that must be told their shapes."""
        return start.finish(self.rule(lambda node: self.emulation))

    def on(self, piece: Model) -> Self:
        return replace(self, model=piece)

    def for_file(self, written: Model) -> "Backend":
        """The same kernels, for a model that is tested as it is stored."""
        own, precision = self.emulation, AsStored(written)
        reference = Reference(own.reference.kernels.for_model(written), own.reference.seed)
        conversion = Conversion(precision, self.facts.format, own.wide, is_needed=False)
        emulation = Emulated(reference, precision, own.wide, own.target)
        return Backend(written, emulation, self.facts, self.deployment, conversion, child=self.child)

    def providers(self) -> dict[str, str]:
        """Which provider ran each node, by its name."""
        return {}

    def caveats(self) -> Iterator[str]:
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
