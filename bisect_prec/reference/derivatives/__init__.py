"""Reverse-mode derivatives of the reference's operators. `rules.py` states their contract."""

from . import (  # noqa: F401  (Importing them fills the table of rules.)
    activations,
    attention,
    constant,
    conv,
    diffusion,
    elementwise,
    experts,
    fused,
    gated,
    linalg,
    ml,
    moves,
    norm,
    pool,
    quantize,
    recurrent,
    reduce,
    resample,
    rotary,
    signal,
)
from .pullback import Pullback, pullback_of

__all__ = ["Pullback", "pullback_of"]
