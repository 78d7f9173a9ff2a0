"""What a diagnosis found, as data. `wording/` makes sentences of it, and `repair/` acts on it."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from ...backends.emulated.inside import Inner
from ...base.numerics.formats import Format
from ...errors import NodeError
from ...graph.evaluate import Iteration
from ...graph.model import Node
from ...report import Cause, Quantization

Remedy = Literal[
    "widen", "widen_path", "scale_down", "scale_up", "fit_mask", "raise_constant", "log_domain", "normalise_first",
    "recalibrate", "split_scales", "finer_weights", "leave_in_float", "other_operators", "report", "sum_in_stages",
    "integers", "accept_ties", "subtract_first", "small_terms_first", "shift", "reformulate", "convert_again",
    "loosen", "widen_leaders", "disable_optimizers", "lower_optimization", "smaller_mask", "single_rows", "more_bits",
    "float_activations", "widen_kernel", "no_tf32", "reduce_range",
]  # fmt: skip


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


class Lost(NamedTuple):
    """A value that the format cannot hold."""

    role: Literal["weight", "input", "result"]
    tensor: str
    value: float
    becomes: float
    operands: tuple[float, ...] = ()
    """For the result of an elementwise operator."""
    by_converter: bool = False
    then: Changed | NodeError | None = None


class Inside(NamedTuple):
    """A kernel that works in 16 bits, beside one that works in float32."""

    beyond: Inner | None
    got: float
    ideal: float


class Squared(NamedTuple):
    """A value whose square the kernel cannot hold."""

    value: float


class Miss(NamedTuple):
    """A kernel's result beside the correctly rounded one."""

    got: Any
    ideal: Any
    ulps: float | None = None
    terms: int = 0
    """Set if a long sum explains it."""


class Absorbed(NamedTuple):
    small: float
    large: float


class Flipped(NamedTuple):
    flip: Changed | None
    raised: NodeError | None


class Grown(NamedTuple):
    roundings: float
    """How many roundings of the outputs the effect is worth."""


class Coarse(NamedTuple):
    """The grid that does the harm."""

    fit: Quantization
    role: Literal["weight", "input", "result"]
    typical: float
    before: float
    after: float | None
    """The outputs' error from this grid alone, and with the first remedy if one was seen to help."""
    mask: float | None = None
    """A mask constant that would fit."""
    row: int | None = None
    """The row of the batch that stretches a shared scale."""
    is_requested: bool = False


class CoarseWeight(NamedTuple):
    """A weight of the original that was stored on a grid."""

    tensor: str
    largest: float
    typical: float
    l2: float
    """Of the node's result."""
    before: float
    after: float | None


class Biased(NamedTuple):
    """What a layer gives for an input of zeros."""

    tensor: str
    got: float
    right: float


class Replaced(NamedTuple):
    """A segment that differs from its original even in float64."""

    l2: float
    nodes: tuple[str, ...]


class Unopened(NamedTuple):
    """A segment that must be opened for a diagnosis or, if it is `too_wide`, allows none."""

    too_wide: bool


class Ordinary(NamedTuple):
    """Only one rounding among many."""


class Fusion(NamedTuple):
    deployed: float | NodeError
    node_by_node: float
    """The prefix's error over its tolerance."""
    optimizers: tuple[str, ...]


Evidence = (
    Lost
    | Squared
    | Inside
    | Miss
    | NodeError
    | Coarse
    | CoarseWeight
    | Biased
    | Absorbed
    | Flipped
    | Grown
    | Replaced
    | Unopened
    | Ordinary
    | Fusion
)


@dataclass(frozen=True)
class Finding:
    cause: Cause
    node: Node
    format: Format
    evidence: Evidence
    remedies: tuple[Remedy, ...]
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
        later: Any = self.magnifier
        match self.evidence:
            case Lost(then=Changed() as later) | Flipped(flip=Changed() as later):
                pass
        return later.node if later and later.node is not self.node else None
