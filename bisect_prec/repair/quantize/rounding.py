"""The layers' weights on their grids. Each is rounded once, and kept on disk with the inputs that it was fitted to."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from ...analysis.case import Case
from ...base.numerics.formats import Array
from ...base.progress import Progress, silent
from ...graph.model import Model, Weight
from .grids import Feedback, Grid, rounded
from .layers import Layer

_LEAST_ROWS, _MOST_ROWS = 16, 4096
# The second moments of so many inputs take 1 GB.
_MOST_INPUTS = 1 << 14
# Of the squared error. Feedback that leaves more is not worth its risk on other data.
_WORTH = 0.9


class Rounding:
    def __init__(self, model: Model, layers: Sequence[Layer], folder: Path, progress: Progress = silent) -> None:
        self.model, self._folder, self._progress = model, folder, progress
        self._numbers = {layer: number for number, layer in enumerate(layers)}
        self._rows: Counter[Layer] = Counter()
        self._left: dict[Layer, float] = {}
        self._done: dict[tuple[Layer, Grid, bool], list[Weight]] = {}

    def watch(self, cases: Iterable[Case]) -> None:
        """Note the inputs of each product, in the reference's run."""
        layers = [layer for layer in self._numbers if layer.shape[0] <= _MOST_INPUTS]
        layer_of = {node: layer for layer in layers for node in layer.nodes if node.op == "MatMul"}
        rng = np.random.default_rng(0)
        for case in cases:
            if all(self._rows[layer] >= _MOST_ROWS for layer in layer_of.values()):
                return
            for step in case.reference_steps():
                self._progress("Calibrating", step.node.index, len(self.model.nodes))
                if (layer := layer_of.get(step.node)) and (room := _MOST_ROWS - self._rows[layer]) > 0:
                    rows = _directions(step.inputs[0].reshape(-1, layer.shape[0]))
                    rows = rows[np.sort(rng.permutation(len(rows))[:room])]
                    self._rows[layer] += len(rows)
                    with self._file(layer, "inputs").open("ab") as stream:
                        rows.astype(np.float16).tofile(stream)

    def share_left(self, layer: Layer, grid: Grid) -> float:
        """Of the squared error of rounding to the nearest, on inputs that were not fitted to. 1 without feedback."""
        if grid.bits >= 8 or self._rows[layer] < _LEAST_ROWS:
            return 1.0
        if layer not in self._left:
            fitted, others = np.split(self._inputs(layer), [self._rows[layer] * 3 // 4])
            left = Feedback.of(fitted).share_left(others)
            self._left[layer] = left if left < _WORTH else 1.0
        return self._left[layer]

    @property
    def fits_any(self) -> bool:
        return any(self.share_left(layer, layer.grids[0]) < 1 for layer in self._numbers)

    def weights(self, layer: Layer, grid: Grid, is_fitted: bool) -> list[Weight]:
        """The codes, the scales and, if the grid has them, the zero points."""
        is_fitted = is_fitted and self.share_left(layer, grid) < 1
        if (key := (layer, grid, is_fitted)) not in self._done:
            self._progress("Rounding weights", self._numbers[layer], len(self._numbers))
            feedback = Feedback.of(self._inputs(layer)) if is_fitted else None
            packed, weights = rounded(layer.matrix(self.model), grid, feedback), []
            for place, array in enumerate(packed if grid.zero_point else packed[:2]):
                np.save(file := self._file(layer, f"{len(self._done)}.{place}.npy"), array)
                weights.append(Weight(Weight.of(array).elem_type, array.shape, partial(np.load, file)))
            self._done[key] = weights
        return self._done[key]

    def _file(self, layer: Layer, suffix: str) -> Path:
        return self._folder / f"layer{self._numbers[layer]}.{suffix}"

    def _inputs(self, layer: Layer) -> Array:
        return np.fromfile(self._file(layer, "inputs"), np.float16).reshape(-1, layer.shape[0]).astype(np.float32)


@np.errstate(all="ignore")
def _directions(rows: Array) -> Array:
    """Of length 1, or a transformer's few huge rows would be all that counts."""
    lengths = np.linalg.norm(rows, axis=1)
    usable = np.isfinite(lengths) & (lengths > 0)
    return np.asarray(rows[usable] / lengths[usable, None])
