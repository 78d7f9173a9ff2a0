"""What `fix` did, as data with a JSON form."""

import json
from dataclasses import dataclass
from typing import Literal

from ..base.jsonform import to_json
from . import FORMAT, Doubt, MetricResult

TOKEN_SHARE = 0.1
"""With less than this share of its weights in integers, a model does not count as quantised."""


@dataclass(frozen=True)
class Constant:
    """A weight or an attribute that changed by more than a rounding."""

    name: str
    before: float
    after: float
    entries: int = 1
    """How many changed. The values are those of the largest."""


@dataclass(frozen=True)
class Unreached:
    """A part of the model that no verification has seen."""

    kind: Literal["branch", "rows"]
    node: str
    name: str
    """Of the body, or of the table."""
    missed: int
    total: int
    """Nodes of the body, or rows of the table."""


@dataclass(frozen=True)
class Rewrite:
    rule: str
    nodes: tuple[str, ...]
    """The faults' nodes that it cures. The repeats of one rule at one line of the source are one rewrite."""
    description: str
    source: str | None
    constants: tuple[Constant, ...] = ()
    differs: str | None = None
    """For one that was declined: where it changes the result, such as "on longer inputs"."""


@dataclass(frozen=True)
class Tradeoff:
    """One set of wide nodes that was tried against noise, or one quantised file."""

    nodes: int
    cost: float
    """Its share of the model: half by weights, and half by count. For a quantised file, by weights alone."""
    ratio: float
    bytes: int | None = None
    options: str = ""
    is_written: bool = False
    """Set for the quantised file that was chosen."""
    reading: MetricResult | None = None


@dataclass(frozen=True)
class Choices:
    """What top1 judges, and how many of them change."""

    total: int
    near_ties: int
    damaged: int


@dataclass(frozen=True)
class Verified:
    """The written file on data that the search did not see."""

    on: Literal["held out", "nudged"]
    copies: int
    ratio: float
    reading: MetricResult | None = None


@dataclass(frozen=True, kw_only=True)
class Quantized:
    """How the file was quantised."""

    scheme: Literal["static", "dynamic", "blocks"]
    options: str = ""
    share: float = 0.0
    """Of the original's float weights, those that are integers now."""
    excluded: tuple[str, ...] = ()
    """The layers in `keep` that the search left out, with the most harm for each byte first."""
    eight_bit: tuple[str, ...] = ()
    """The layers of an int4 model that have 8 bits."""
    repaired: bool = False
    """If so, `ratio_before` is that of the quantised model that was given."""
    seconds_before: float | None = None
    seconds_after: float | None = None
    seconds_given: float | None = None
    """The median for one call in a default session: of the float original, the file, and the model to repair."""
    timed: Literal["batch", "token", "step"] = "batch"
    speed_range: tuple[float, float] | None = None
    """As multiples of the original's speed, in the middle half of the timings."""
    bytes_given: int | None = None
    most_bytes: int | None = None
    """The size that was asked for."""
    choices: Choices | None = None
    """Of the written file on all the data or, without one, of the most accurate file on the search's data."""
    script: str = ""
    """Python that writes the same model again."""
    script_path: str | None = None

    @property
    def is_token(self) -> bool:
        return self.share < TOKEN_SHARE


@dataclass(frozen=True, kw_only=True)
class Doubled:
    """How a pipeline was brought to agree with its library."""

    inputs: tuple[str, ...]
    """Those that are float64 now."""
    digits: int
    """How many constants got digits beyond float32's, fitted to the truth."""
    rows: int | None
    wrong_before: int
    wrong_after: int
    """Rows or, if there are none, batches."""
    labels_changed: int | None
    held_out: tuple[int, int, int] | None
    """Of the rows that the first search did not see: how many there are, and how many were wrong before and after."""


@dataclass(frozen=True, kw_only=True)
class Fix:
    format: int = FORMAT
    path: str | None = None
    """The model that was written, or None if nothing meets the tolerance."""
    precision: str
    wide: str
    provider: str | None = None
    """The one that ran the trials and the file, if one was asked for."""
    keep: tuple[str, ...] = ()
    """Every node that stays wide, by its name in the written file."""
    required: tuple[str, ...] = ()
    """Those among them that have no narrow form, or none that onnxruntime can run."""
    rewrites: tuple[Rewrite, ...] = ()
    declined: tuple[Rewrite, ...] = ()
    constants: tuple[Constant, ...] = ()
    """Those that the rewrites changed, then those that the format cannot hold."""
    unreached: tuple[Unreached, ...] = ()
    narrow_io: tuple[str, ...] = ()
    evaluations: int = 0
    finished: bool = True
    """False if the search was stopped, so that a smaller set may pass too."""
    ratio_before: float = 0.0
    ratio_after: float | None = None
    """The error over the tolerance: with no node kept, and of the written file."""
    reading_before: MetricResult | None = None
    reading_after: MetricResult | None = None
    """The same two errors, in the unit of their limit."""
    unseen: Verified | None = None
    curve: tuple[Tradeoff, ...] = ()
    """Set if noise had to be bought down."""
    bytes_before: int | None = None
    bytes_after: int | None = None
    notes: tuple[str, ...] = ()
    doubt: Doubt | None = None
    """Set if float64 is no truth to verify against."""
    quantized: Quantized | None = None
    doubled: Doubled | None = None

    def to_json(self) -> str:
        return json.dumps(to_json(self), allow_nan=False)
