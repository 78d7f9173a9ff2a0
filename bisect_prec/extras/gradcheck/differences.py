"""Central differences that know their own error, and their comparison with a claimed derivative."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ...base.numerics.formats import Array

# Multiples of the step, tried in turn until the derivatives agree. Smaller ones get past a kink or a
# pole nearby, and the larger one gets above the noise.
_STEP_FACTORS = (1.0, 2.0**-6, 2.0**6, 2.0**-12, 2.0**-20)
# A kink inside the stencil can move the value by up to 3 times the estimated error.
_MARGIN = 10.0
# Differences less accurate than this, relatively, never accuse a formula.
_TRUSTED = 1e-5


@np.errstate(all="ignore")
def central_difference(change: Callable[[float], Array], step: float, noise: Array) -> tuple[Array, Array]:
    """The slope at 0 and its error, where change(t) = f(t) - f(0), and `noise` is the rounding error of f.

    The slopes over h and 2h differ by the truncation error. The second differences over h and 2h cancel where f
    is smooth, and otherwise give the jump in its slope, which a central difference alone cannot see.
    """
    ahead, behind, far_ahead, far_behind = (change(t * step) for t in (1, -1, 2, -2))
    near, far = (ahead - behind) / (2 * step), (far_ahead - far_behind) / (4 * step)
    kink = (4 * (ahead + behind) - (far_ahead + far_behind)) / (2 * step)
    slope, error = near + (near - far) / 3, np.abs(near - far) + np.abs(kink) + noise / step
    known = np.isfinite(slope) & np.isfinite(error)
    return np.where(known, slope, 0), np.where(known, error, np.inf)


@dataclass(frozen=True)
class Table:
    """Derivatives, with a row for each function and a column for each direction."""

    claimed: Array
    slopes: Array
    errors: Array
    sizes: Array
    """For each row, the typical size of the slopes in its group."""
    agrees: Array
    differs: Array
    """An entry that does neither is left out."""
    vanishes: Array
    """Both values are zero, as far as can be told."""

    @property
    def left_out(self) -> Array:
        return ~(self.agrees | self.differs)

    @property
    def gaps(self) -> Array:
        return np.nan_to_num(np.abs(self.claimed - self.slopes), nan=np.inf, posinf=np.inf)


def tabulate(
    claimed: Array,
    doubt: Array,
    measure: Callable[[int, float], tuple[Array, Array]],
    groups: Sequence[slice],
    rtol: float,
    sizes: Array | None = None,
) -> Table:
    """`doubt` is the error of `claimed`, and `measure` gives one column's differences at a multiple of the step."""
    slopes = np.zeros((len(_STEP_FACTORS), *claimed.shape))
    errors = np.full_like(slopes, np.inf)
    unsettled = np.arange(claimed.shape[1])
    for rung, factor in enumerate(_STEP_FACTORS):
        for column in unsettled:
            slopes[rung, :, column], errors[rung, :, column] = measure(int(column), factor)
        table = _judge(claimed, doubt, slopes[: rung + 1], errors[: rung + 1], groups, rtol, sizes)
        unsettled = np.flatnonzero(~table.agrees.all(0))
        if not unsettled.size:
            break
    return table


@np.errstate(all="ignore")
def _judge(
    claimed: Array,
    doubt: Array,
    slopes: Array,
    errors: Array,
    groups: Sequence[slice],
    rtol: float,
    sizes: Array | None,
) -> Table:
    """`slopes` and `errors` have one layer for each step."""
    best = errors.argmin(0)[None]
    slope, error = np.take_along_axis(slopes, best, 0)[0], np.take_along_axis(errors, best, 0)[0]
    if sizes is None:
        sizes = np.zeros((len(claimed), 1))
        clear = np.abs(slope) > _MARGIN * error
        for rows in groups:
            # An output that is constant has no size of its own.
            magnitudes = np.abs(slope[rows][clear[rows]] if clear[rows].any() else slope[clear])
            sizes[rows] = np.quantile(magnitudes, 0.5, method="lower") if magnitudes.size else 0
    scale = np.abs(slope) + sizes
    allowed = rtol * scale
    is_noise = (np.abs(slope) <= _MARGIN * error) & (np.abs(claimed) <= _MARGIN * np.minimum(error, doubt))
    # With no size to compare the error to, it is harmless if a longer step shrinks it. That of a kink stays.
    flat = (claimed == 0) & (scale == 0) & (error < errors[0] / 2)
    agrees = ((errors <= allowed) & (np.abs(claimed - slopes) <= allowed)).any(0) | flat
    steady = (np.abs(slopes - slope) <= allowed + _MARGIN * (errors + error)).all(0)
    # Against a flat function, the claim's own size says what accuracy is needed.
    needed = _TRUSTED * np.fmax(scale, np.where(np.isfinite(claimed), np.abs(claimed), 0))
    trusted = steady & (error <= needed)
    apart = np.abs(claimed - slope) > allowed + _MARGIN * (error + doubt)
    # 0 * inf spreads one infinite derivative along its column, so a NaN counts only in a smooth column.
    differs = np.where(np.isfinite(claimed), trusted & apart, trusted.all(0)) & ~agrees
    return Table(claimed, slope, error, sizes, agrees, differs, agrees & (is_noise | (scale == sizes)))
