"""What a diagnosis found. Each cause brings its own kind of evidence, which knows its sentence and its cure."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from ...backends.emulated.engine import Variant
from ...base.numerics.formats import Format
from ...graph.evaluate import Iteration
from ...graph.model import Model, Node
from ...report import Cause
from .cure import Cure, Results, path_to, site_of


class Magnifier(NamedTuple):
    """The node that magnifies a relative error most, with what it reads at the element that matters."""

    node: Node
    gain: float
    operands: tuple[float, ...]


class Changed(NamedTuple):
    """One element of a later node, with and without the culprit's rounding."""

    node: Node
    position: tuple[int, ...]
    got: Any
    exact: Any
    operands: tuple[tuple[float, float], ...] = ()


class Evidence(ABC):
    """The numbers that show a cause. The defaults suit one that loses digits."""

    is_local: ClassVar[bool] = False
    """Whether the fault ends at its node. Lost digits do not: a cure moves the rounding on to the readers."""

    @abstractmethod
    def sentence(self, finding: "Finding") -> str: ...

    @property
    def shown_by(self) -> Node | None:
        """The node at which the harm shows, if the evidence names one."""
        return None

    def cure(self, finding: "Finding", model: Model, results: Results) -> Cure:
        """Lifts only the limit that was hit. Keeping the nodes wide would also hide another fault among them."""
        return {Variant.ALL_DIGITS: path_to(finding.shown_by, finding.node, model)}

    def repeats(self, finding: "Finding", model: Model, results: Results) -> Iterator["Finding"]:
        """The other nodes of its line that show the same fault without a run."""
        return iter(())

    def suspects(self, finding: "Finding", model: Model, results: Results) -> Iterator[Node]:
        """Later nodes at which the next fault is likely, in order."""
        return iter(())

    def continues(self, finding: "Finding", earlier: "Finding", cured: set[Node], model: Model) -> bool:
        """Whether it only shows that the cure of the earlier finding must be wider than the `cured` nodes."""
        if any(each.is_of_range or each.evidence.is_local for each in (finding, earlier)):
            return finding.node is earlier.node and finding.cause == earlier.cause
        # Several roundings can meet one magnifier.
        return finding.node in cured or (finding.shown_by or finding.node) is (earlier.shown_by or earlier.node)


@dataclass(frozen=True)
class Finding:
    cause: Cause
    node: Node
    format: Format
    evidence: Evidence
    remedies: tuple[str, ...]
    """Alternatives, the best first, each a clause such as "scale these values down"."""
    magnifier: Magnifier | None = None
    iteration: Iteration = ()
    is_fault: bool = True
    """False for noise: the node is only one of many."""
    fused_into: str | None = None

    @property
    def is_of_range(self) -> bool:
        """Whether the format's range was too small, and not its digits."""
        return self.cause in ("overflow", "underflow")

    @property
    def shown_by(self) -> Node | None:
        """The later node that turns this one's error into the failure."""
        later = self.evidence.shown_by or (self.magnifier.node if self.magnifier else None)
        return None if later is self.node else later

    def kind(self, results: Results) -> Hashable:
        return self.cause, site_of(results[self.node.name])

    def cure(self, model: Model, results: Results) -> Cure:
        return self.evidence.cure(self, model, results)

    def repeats(self, model: Model, results: Results) -> Iterator["Finding"]:
        return self.evidence.repeats(self, model, results)

    def suspects(self, model: Model, results: Results) -> Iterator[Node]:
        return self.evidence.suspects(self, model, results)

    def continues(self, earlier: "Finding", cure: Cure, model: Model) -> bool:
        return self.evidence.continues(self, earlier, {node for nodes in cure.values() for node in nodes}, model)
