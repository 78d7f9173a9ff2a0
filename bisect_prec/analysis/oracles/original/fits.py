"""What quantising did to the weights that are stored as integers. Only the original has their true values."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ....base.numerics.error import decibels, finite_range, relative_norm
from ....base.numerics.formats import Array, is_float
from ....base.numerics.sizes import sample_positions
from ....report import NodeResult, Quantization
from ...case import Case
from .sides import Sides
from .weights import Layout

_SAMPLE = 1 << 16


def with_stored_weights(results: tuple[NodeResult, ...], case: Case) -> tuple[NodeResult, ...]:
    fits = {}
    for node in case.model.nodes:
        case.progress("Comparing the weights", node.index, len(case.model.nodes))
        if sides := Sides.of(node, case.model, case.oracle, case.emulation.reference):
            fits[node.name] = tuple(_fits(sides))
    return tuple(replace(each, quantization=each.quantization + fits.get(each.name, ())) for each in results)


def _fits(sides: Sides) -> Iterator[Quantization]:
    if all(is_float(stored.codes) for stored in sides.stored):
        return
    for name, (layout, _) in sides.counterparts.items():
        if not is_float(layout.stored.codes):
            yield _fit(name, sides.original.weights[name], layout)


def _fit(name: str, original: Array, layout: Layout) -> Quantization:
    """The ends are those of the codes in use, and the errors are of a sample."""
    at, (low, high) = sample_positions(original.size, _SAMPLE), finite_range(layout.values)
    right, step = original.flat[at].astype(np.float64), float(layout.stored.steps.max())
    squared = (layout.values.flat[at] - right) ** 2
    clipped, noise = (right < low - step / 2) | (right > high + step / 2), float(squared.sum())
    return Quantization(
        name,
        step,
        low,
        high,
        *finite_range(original),
        clipped=float(clipped.mean()),
        clipping_loss=float(squared[clipped].sum()) / noise if noise else 0.0,
        sqnr=decibels(relative_norm(noise, float((right**2).sum()))),
    )
