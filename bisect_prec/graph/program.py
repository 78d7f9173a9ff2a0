"""Which calls of a model make one run. `programs/` has those with more than one."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import ClassVar

from ..base.numerics.formats import Array
from .evaluate import Rule, Run, Step
from .model import Model, Values

Rounding = Callable[[Values], Values]


@dataclass(frozen=True, eq=False, kw_only=True)
class Program:
    """One call, whose inputs are the feeds."""

    is_stepped: ClassVar[bool] = False
    """Whether the first entry of a node's iteration is the number of its call."""

    count: int = 1
    """Of its calls."""

    @property
    def states(self) -> Mapping[str, str]:
        """For each input that is fed back, the output that it takes."""
        return {}

    @property
    def links(self) -> list[tuple[str, str]]:
        """The pairs of inputs and outputs that stand for one another, and so must have one type."""
        return list(self.states.items())

    @property
    def has_rows(self) -> bool:
        """Whether the first axis of the feeds and the outputs may be a batch of samples."""
        return True

    @property
    def in_full(self) -> "Program":
        """The calls that a user makes, if these only stand in for them."""
        return self

    def outputs_in_full(self, outputs: Values) -> Values | None:
        """Those of `in_full`, if they follow from its own."""
        return None

    def start(self, model: Model, feeds: Values) -> Run:
        return Run(model, dict(feeds))

    def counted(self, feeds: Values, mask: str | None) -> Array | None:
        """The positions of the outputs that count, given the name of the user's mask."""
        return feeds[mask] if mask else None

    def is_traced(self, step: Step) -> bool:
        """Whether a trace measures this run of a node."""
        return True

    def calls(self, model: Model, feeds: Values, rule: Rule) -> Iterator[Values]:
        """The inputs of each call, with the state that this rule computes."""
        yield feeds

    def as_deployed(self, model: Model, feeds: Values, rule: Rule, declared: Rounding) -> Values:
        """The outputs of the calls that a user makes, where all that enters or leaves the model is `declared`."""
        return declared(self.start(model, declared(feeds)).finish(rule))


ONCE = Program()
