"""What the analyses ask of a subject.

Every subject gives its outputs. One that can also run a prefix can be bisected. One that is an
`Emulation` can run any single node, so it can also be traced, ranked and explained.
"""

from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple, Protocol

from ..graph.evaluate import Engine, Iteration, Run, Step
from ..graph.model import Node, Value
from ..numerics.formats import Array, Format
from ..numerics.grid import Grid

Change = Callable[[Format], Format]


class CannotProbe(Exception):
    """This prefix cannot be built or loaded. That says nothing of its numbers."""


class Rounding(NamedTuple):
    """A tensor that a node rounds to a float format, before it does."""

    node: Node
    tensor: str
    role: Literal["weight", "input", "result"]
    values: Array
    format: Format
    inputs: list[Value]


class Gridded(NamedTuple):
    """A tensor that a node puts on an integer grid, before it does."""

    tensor: str
    values: Array
    grid: Grid


class Subject(Protocol):
    def run_prefix(self, run: Run, stop: int) -> Run:
        """Run the main graph's nodes from where `run` stands up to `stop`, and give the live tensors."""


class Emulation(Subject, Engine, Protocol):
    def ideal(self, reads: Change | None = None, writes: Change | None = None) -> Engine:
        """The same roundings, or changed ones, around exact operators."""

    def roundings(self, node: Node, inputs: list[Value], iteration: Iteration) -> Iterator[Rounding]: ...

    def grids(self, exact: Step) -> Iterator[Gridded]:
        """From a step of the reference."""

    def with_only_quantized_weights(self, node: Node) -> Engine | None:
        """Float64 on the subject's weights, if those are quantised and the reference's are not."""

    def written_format(self, node: Node, slot: int) -> Format | None:
        """None for an integer grid."""

    def only_moves(self, node: Node, inputs: list[Value]) -> bool:
        """Whether the node is known to add no error of its own."""
