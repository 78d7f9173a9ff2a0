"""Single nodes on a provider's own kernels, each in a session of its own."""

from collections.abc import Hashable
from dataclasses import replace

from ...base.child import Child, Raised
from ...errors import CannotProbe
from ...graph.declared import as_fed
from ...graph.evaluate import Engine, Iteration
from ...graph.model import Graph, Node, Value
from ...graph.roles import is_random
from ...graph.runtime.precision import Uniform
from ...graph.runtime.sessions import reason_of
from ...reference.engine import Reference
from ..conversion import Conversion
from ..emulated.engine import Emulated, Variant, Way
from .deployment import Deployment
from .host import Hosted
from .regions import exported, ranks_of


class OnProvider(Emulated):
    """What the provider cannot load alone is emulated."""

    def __init__(self, reference: Reference, conversion: Conversion, deployment: Deployment, child: Child) -> None:
        super().__init__(reference, conversion.precision, conversion.wide)
        self._conversion, self._deployment, self._child = conversion, deployment, child
        self._sessions: dict[Hashable, Hosted | None] = {}

    def _way_to_compute(self, node: Node) -> Way:
        return OnProvider._on_the_provider

    def _on_the_provider(self, node: Node, inputs: list[Value], iteration: Iteration) -> list[Value]:
        if not is_random(node) and (outputs := self._on_kernel(node, inputs)) is not None:
            return self._rounded.write_all(node, outputs)
        return self._on_the_cpu(node, inputs, iteration)

    def _on_kernel(self, node: Node, inputs: list[Value]) -> list[Value] | None:
        model, fed = self.model, {}
        for slot, (name, value) in enumerate(zip(node.inputs, inputs, strict=True)):
            if name and not (name in model.weights and value is model.weights[name].read()):
                fed[name] = self.as_read(node, slot, value)
        region = Graph([node], list(fed), [name for name in node.outputs if name])
        ranks = ranks_of(region, fed)
        key = node, tuple(fed), ranks
        if key not in self._sessions:
            # A repro tries slices, so no size is declared.
            free = replace(model, graph=Graph([], [], []), declared={})
            self._sessions[key] = Hosted(
                self._child, self._deployment, lambda: exported(free, region, ranks, self._conversion, ())
            )
        if (session := self._sessions[key]) is None:
            return None
        try:
            results = session.run(as_fed(fed, model))
        except CannotProbe:
            self._sessions[key] = None
            return None
        except Raised as error:
            raise ValueError(reason_of(error)) from error
        return [results.get(name) for name in node.outputs]

    @property
    def watches_risks(self) -> bool:
        """Its own kernels are the ones that count."""
        return False

    def _engine_for(self, variant: Variant) -> Engine:
        if variant is not Variant.WIDE:
            return super()._engine_for(variant)
        wide = replace(self._conversion, precision=Uniform(self.wide), format=self.wide, is_needed=True)
        return OnProvider(self.reference, wide, self._deployment, self._child)
