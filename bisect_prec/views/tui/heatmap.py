"""One tensor's error, element by element: a map over two of its axes, and its worst elements."""

import math

import numpy as np
from rich.text import Text

from ...base.numerics.error import (
    are_real,
    counted_positions,
    distances,
    finite_magnitudes,
    mask_applies,
    ulps,
    unravel,
)
from ...base.numerics.formats import FORMATS, Array
from ...base.numerics.sizes import typical_size
from ...base.phrases import shape_text
from ...errors import InputError
from ...report import Element, NodeResult
from ..marks import error_text

_WORST = 8
# The shades differ without colour too.
_SHADES = (("█", "#ff5f5f"), ("▓", "#ffaf5f"), ("▒", "#d7d787"), ("░", "#5fafd7"))
_EXACT, _NOT_FINITE = ("·", "dim"), ("!", "bold white on #af00af")


class HeatMap:
    def __init__(self, node: NodeResult, got: Array, reference: Array, mask: Array | None = None) -> None:
        if got.shape != reference.shape:
            shapes = f"{shape_text(got.shape)}, and {shape_text(reference.shape)} in float64"
            raise InputError(f"The shape is {shapes}, so the elements cannot be paired.")
        if not got.size:
            raise InputError("The tensor is empty.")
        self.shape, self.format = got.shape, node.format
        self.is_real = are_real(got, reference)
        self._are_codes = self.is_real and got.dtype.kind in "iu"
        got, reference = np.atleast_1d(got, reference)
        if self.is_real and mask_applies(mask, got.shape):
            got, reference = (np.where(counted_positions(mask, x.shape), x, x.dtype.type(0)) for x in (got, reference))
        with np.errstate(all="ignore"):
            if self.is_real:
                self._errors = distances(got, reference) / (finite_magnitudes(reference) + typical_size(reference))
            else:
                self._errors = np.where(got != reference, np.inf, 0.0)
        self.worst = [self._element(position, got, reference, node) for position in self._worst_positions()]
        longest = sorted(np.argsort(self._errors.shape, kind="stable")[-2:].tolist())
        self.axes: tuple[int | None, int] = (longest[0] if len(longest) == 2 else None, longest[-1])
        """Down, and across."""
        self._plane = self._project()

    def _worst_positions(self) -> list[int]:
        flat = self._errors.reshape(-1)
        top = np.argpartition(flat, -min(_WORST, flat.size))[-_WORST:].tolist()
        return sorted((position for position in top if flat[position]), key=lambda p: (-flat[p], p))

    def _element(self, position: int, got: Array, reference: Array, node: NodeResult) -> Element:
        index, a, b = unravel(position, self.shape), got.item(position), reference.item(position)
        if not self.is_real:
            return Element(index, str(a)[:80], str(b)[:80])
        fmt = FORMATS.get(node.format or "")
        return Element(index, float(a), float(b), float(ulps(float(a), float(b), fmt)) if fmt else None)

    def _project(self) -> Array:
        down, across = self.axes
        plane = self._errors.max(axis=tuple(axis for axis in range(self._errors.ndim) if axis not in self.axes))
        return plane[None] if down is None else plane.T if down > across else plane

    def next_axis(self, side: int) -> None:
        """Change the axis that runs down (0) or across (1). If the other side has the next one, they swap."""
        down, across = self.axes
        if down is None:
            return
        axes = [down, across]
        useful = [axis for axis, length in enumerate(self._errors.shape) if length > 1 or axis in axes]
        following = useful[(useful.index(axes[side]) + 1) % len(useful)]
        if following == axes[1 - side]:
            axes[1 - side] = axes[side]
        axes[side] = following
        self.axes = axes[0], axes[1]
        self._plane = self._project()

    def caption(self) -> str:
        down, across = self.axes
        sides = f"x: axis {across} across" + ("" if down is None else f", y: axis {down} down")
        codes = " The values are integer codes, before their scale." if self._are_codes else ""
        return f"{shape_text(self.shape)}  {sides}. Each cell is its worst.{codes}"

    def lines(self, width: int, height: int) -> list[Text]:
        """The map with its indices, and its legend, in at most this many lines."""
        rows, columns = self._plane.shape
        margin = len(str(rows - 1)) + 1
        tops, lefts = _starts(rows, max(height - 2, 1)), _starts(columns, max(width - margin, 1))
        cells = np.maximum.reduceat(np.maximum.reduceat(self._plane, tops, axis=0), lefts, axis=1)
        largest, step = _scale(cells)
        repeat = min(max((width - margin) // len(lefts), 1), 4)

        def shade(error: float) -> tuple[str, str]:
            if error == 0 or error == math.inf:
                glyph, style = _NOT_FINITE if error else _EXACT
            else:
                steps = (math.log(largest) - math.log(error)) / math.log(step)
                glyph, style = _SHADES[min(int(steps), len(_SHADES) - 1)]
            return glyph * repeat, style

        ticks = "".join(f"{left:<{repeat * math.ceil(10 / repeat)}}" for left in lefts[:: math.ceil(10 / repeat)])
        lines = [Text(" " * margin + ticks.rstrip(), "dim")]
        if lines[0].cell_len > width:
            lines = [Text(lines[0].plain.rpartition(" ")[0], "dim")]
        for top, row in zip(tops, cells.tolist(), strict=True):
            lines.append(Text.assemble((f"{top:>{margin - 1}} ", "dim"), *map(shade, row)))
        legend = Text.assemble(_NOT_FINITE, " inf or NaN  " if self.is_real else " unequal  ")
        for steps, swatch in enumerate(_SHADES if largest else ()):
            legend += Text.assemble(swatch, f" ≤{error_text(largest / step**steps)}  ")
        return [*lines, legend + Text.assemble(_EXACT, " exact")]


def _scale(cells: Array) -> tuple[float, float]:
    """The largest finite error, and the factor between shades that spreads most of the others over them."""
    errors = cells[np.isfinite(cells) & (cells > 0)]
    if not errors.size:
        return 0.0, 2.0
    largest = float(errors.max())
    return largest, min(max((largest / float(np.quantile(errors, 0.1))) ** (1 / len(_SHADES)), 1.5), 100)


def _starts(length: int, most: int) -> list[int]:
    cells = min(length, most)
    return [cell * length // cells for cell in range(cells)]
