"""The options of one run of a quantiser, and the changes to them that cost next to no bytes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Literal

import numpy as np
import onnx.parser

from ...graph.runtime.sessions import create_session, session_options
from .grids import Grid

Scheme = Literal["static", "dynamic", "blocks"]


@dataclass(frozen=True)
class Recipe:
    scheme: Scheme
    bits: int = 8
    symmetric: bool = False
    """No grid has a zero point."""
    tables: bool = True
    """Whether embedding tables are quantised too."""
    per_channel: bool = False
    reduce_range: bool = False
    calibration: str = "minmax"
    float_products: bool = False
    """The results of MatMul and Gemm get no grid of their own."""
    as_operators: bool = False
    """QLinearConv and its kind, in place of pairs of QuantizeLinear and DequantizeLinear."""
    signed: bool = False
    """Static activations are int8, not uint8."""
    block_size: int = 32
    int8_activations: bool = True
    """MatMulNBits may round its input in blocks too, which is its fast path."""
    fitted: bool = False
    """Blocks are rounded with feedback from the data, in each layer where that helps."""
    grids: frozenset[tuple[str, Grid]] = frozenset()
    """By their weight's name, the layers that have a grid of their own."""

    @cached_property
    def own_grids(self) -> dict[str, Grid]:
        return dict(self.grids)


Cure = Callable[[Recipe], Recipe]


def cures_for(recipe: Recipe, has_products: bool, may_calibrate: bool) -> Iterator[Cure]:
    """Those that help most often come first."""
    if recipe.scheme == "blocks":
        yield lambda recipe: replace(recipe, int8_activations=False)
        return
    yield lambda recipe: replace(recipe, per_channel=True)
    if saturates():
        # A scale for each channel makes more weights large, so alone it can saturate more.
        yield lambda recipe: replace(recipe, per_channel=True, reduce_range=True)
    if recipe.scheme == "static" and has_products and not recipe.as_operators:
        yield lambda recipe: replace(recipe, float_products=True)
    if recipe.scheme == "static" and may_calibrate:
        yield lambda recipe: replace(recipe, calibration="percentile:99.999")


@cache
def saturates() -> bool:
    """Whether this CPU adds pairs of uint8 x int8 products in 16 bits, as x86 does without VNNI."""
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 13]>'
        "g (uint8[4, 64] a, int8[64, 16] b) => (int32[4, 16] y) { y = MatMulInteger(a, b) }"
    )
    feeds = {"a": np.full((4, 64), 255, np.uint8), "b": np.full((64, 16), 127, np.int8)}
    return bool((create_session(model, session_options()).run(None, feeds)[0] != 255 * 127 * 64).any())
