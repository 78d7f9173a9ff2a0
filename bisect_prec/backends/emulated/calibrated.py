"""Simulated int8: a grid for each float tensor, chosen as onnxruntime's static quantiser would choose it."""

import contextlib
import io
from collections.abc import Iterable
from typing import Any

import numpy as np

from ...base.numerics.error import finite_range
from ...base.numerics.formats import FLOAT16, FLOAT32, Array, Rounder, is_float
from ...base.numerics.grid import Grid
from ...errors import InputError
from ...graph.evaluate import Run
from ...graph.model import Node, Values
from ...graph.roles import is_quantized
from ...graph.runtime.precision import Uniform
from ...reference.engine import Reference

# The defaults of onnxruntime.quantization.quantize_static.
_DEFAULT_PARAMETERS = {"minmax": 0.0, "entropy": 128.0, "percentile": 99.999}
# A bias is added to the int32 accumulator, at a far finer step than int8's.
_BIAS_INPUT = {"Conv": 2, "ConvTranspose": 2, "Gemm": 2, "LayerNormalization": 2, "InstanceNormalization": 2}


class Calibrator:
    """Collects each tensor's values, and chooses its thresholds."""

    def __init__(self, text: str) -> None:
        self.method, _, given = text.partition(":")
        try:
            parameter = float(given or _DEFAULT_PARAMETERS[self.method])
            usable = {"minmax": not given, "entropy": 128 <= parameter <= 8192, "percentile": 50 <= parameter <= 100}
        except (KeyError, ValueError):
            usable = {}
        if not usable.get(self.method):
            raise InputError(
                f"There is no calibration {text}. Use minmax, entropy or percentile, or give the number of "
                "bins or the percentile, as in entropy:2048 and percentile:99.9."
            )
        self._ranges: dict[str, tuple[float, float]] = {}
        self._histograms: Any = None
        if self.method != "minmax":
            from onnxruntime.quantization.calibrate import HistogramCollector

            by_percentile = self.method == "percentile"
            bins = 2048 if by_percentile else int(parameter)
            self._histograms = HistogramCollector(self.method, by_percentile, bins, 128, parameter, "same")

    def collect(self, tensor: str, values: Array) -> None:
        low, high = finite_range(values.astype(np.float32))
        known = self._ranges.get(tensor, (low, high))
        self._ranges[tensor] = min(low, known[0]), max(high, known[1])
        # A histogram's edges would overflow on a mask constant, and all be equal on a constant tensor.
        if self._histograms and 1e-3 * max(-low, high) < high - low < 1e30:
            single = values.astype(np.float32)
            with contextlib.redirect_stdout(io.StringIO()):
                self._histograms.collect({tensor: single[np.isfinite(single)]})

    def thresholds(self) -> dict[str, tuple[float, float]]:
        if not (self._histograms and self._histograms.get_histogram_dict()):
            return self._ranges
        with contextlib.redirect_stdout(io.StringIO()), np.errstate(all="ignore"):
            chosen = self._histograms.compute_collection_result()
        return self._ranges | {tensor: (float(found[0]), float(found[1])) for tensor, found in chosen.items()}


class Calibrated:
    """A Precision. Activations are asymmetric, weights symmetric, and both have one scale a tensor."""

    def __init__(self, reference: Reference, calibration: str, batches: Iterable[Values]) -> None:
        self._model = model = reference.model
        self._schemas = Uniform(FLOAT16)
        self._same_as: dict[str, str] = {}
        calibrator = Calibrator(calibration)
        for feeds in batches:
            for name, value in feeds.items():
                if is_float(value):
                    calibrator.collect(name, value)
            for step in Run(model, dict(feeds)).steps(lambda node: reference):
                operator = reference.operator(step.node)
                for name, value in zip(step.node.outputs, step.outputs, strict=True):
                    if is_float(value) and operator and operator.moves:
                        source = step.node.inputs[0]
                        self._same_as[name] = self._same_as.get(source, source)
                    elif is_float(value) and not self._is_fused_into_activation(name):
                        calibrator.collect(name, value)
                for name, value in zip(step.node.inputs, step.inputs, strict=True):
                    if step.iteration and name not in model.producer and name not in model.weights and is_float(value):
                        calibrator.collect(name, value)
        self._grids = {name: Grid.covering(*ends) for name, ends in calibrator.thresholds().items()}

    def _is_fused_into_activation(self, tensor: str) -> bool:
        """Quantisers round after a Relu or a Clip, and not before it too."""
        readers = self._model.consumers.get(tensor, [])
        return tensor not in self._model.results and [node.op for node in readers] in (["Relu"], ["Clip"])

    def reads(self, node: Node, slot: int) -> Rounder:
        if _BIAS_INPUT.get(node.op) == slot or self._schemas.reads(node, slot) is FLOAT32:
            return FLOAT32
        return self._grid(node.inputs[slot])

    def writes(self, node: Node, slot: int) -> Rounder:
        if is_quantized(node) or self._schemas.writes(node, slot) is FLOAT32:
            return FLOAT32
        return self._grid(node.outputs[slot])

    def _grid(self, tensor: str) -> Rounder:
        tensor = self._same_as.get(tensor, tensor)
        if tensor not in self._grids and tensor in self._model.weights:
            low, high = finite_range(self._model.weights[tensor].read())
            self._grids[tensor] = Grid.symmetric(max(-low, high))
        return self._grids.get(tensor, FLOAT32)
