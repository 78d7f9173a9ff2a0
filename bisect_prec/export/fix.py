"""What `fix` did, as data with a JSON form."""

import json
from dataclasses import dataclass
from typing import Literal

from ..jsonform import to_json
from ..repair.rewrite import Rewrite
from ..report import FORMAT, Doubt


@dataclass(frozen=True)
class Tradeoff:
    """One set of wide nodes that was tried against noise."""

    nodes: int
    cost: float
    """Its share of the model: half by weights, and half by count."""
    ratio: float


@dataclass(frozen=True)
class Verified:
    """The written file on data that the search did not see."""

    on: Literal["held out", "nudged"]
    copies: int
    ratio: float


@dataclass(frozen=True, kw_only=True)
class Fix:
    format: int = FORMAT
    path: str | None = None
    """The model that was written, or None if nothing meets the tolerance."""
    precision: str
    wide: str
    keep: tuple[str, ...] = ()
    """Every node that stays wide, by its name in the written file."""
    required: tuple[str, ...] = ()
    """Those among them that have no narrow form, or none that onnxruntime can run."""
    rewrites: tuple[Rewrite, ...] = ()
    narrow_io: tuple[str, ...] = ()
    evaluations: int = 0
    finished: bool = True
    """False if the search was stopped, so that a smaller set may pass too."""
    ratio_before: float = 0.0
    ratio_after: float | None = None
    """The error over the tolerance: with no node kept, and of the written file."""
    unseen: Verified | None = None
    curve: tuple[Tradeoff, ...] = ()
    """Set if noise had to be bought down."""
    bytes_before: int | None = None
    bytes_after: int | None = None
    notes: tuple[str, ...] = ()
    doubt: Doubt | None = None
    """Set if float64 is no truth to verify against."""

    def to_json(self) -> str:
        return json.dumps(to_json(self), allow_nan=False)
