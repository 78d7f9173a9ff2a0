"""Operators that only select or move elements. Run on the elements' numbers, they show where each one goes."""

import math
from collections.abc import Callable, Container, Sequence
from functools import partial
from typing import Any

import numpy as np

from ...base.numerics.formats import inverse
from ...errors import Unsupported
from ...graph.model import Value
from ..ops import indexing, shape
from ..registry import ML, Array
from .rules import EVERY, Backward, BySlot, Linear, Point, Rule, add, derivative, unchanged


def collect(g: Array, places: Array, size: int) -> Array:
    """A flat tensor that holds at each place the sum of the cotangents that name it."""
    total = np.zeros(size, g.dtype)
    np.add.at(total, places.ravel(), g.ravel())
    return total


def routes(
    at: Point, move: Callable[[list[Value]], Sequence[Value]], inputs: Sequence[Value], data: Container[int]
) -> Callable[..., BySlot]:
    """The transpose of a function each of whose results is one element of each `data` input at most, summed."""
    blank = [np.broadcast_to(0, x.shape) if i in data and x is not None else x for i, x in enumerate(inputs)]

    def route(slot: int) -> Callable[..., Array]:
        # The number 0 stands for whatever does not come from this input.
        x = inputs[slot]
        numbered = [*blank[:slot], np.arange(1, x.size + 1).reshape(x.shape), *blank[slot + 1 :]]
        places = [np.ravel(y).astype(np.intp, copy=False) if np.any(y) else None for y in move(numbered)]
        return lambda *given: add(
            *(
                collect(g, where, x.size + 1)[1:].reshape(x.shape)
                for g, where in zip(given, places, strict=False)
                if g is not None and where is not None
            )
        )

    maps = {slot: route(slot) for slot in at.wanted if slot in data}
    return lambda *given: {slot: linear(*given) for slot, linear in maps.items()}


def by_indices(data: Container[int], at: Point, *inputs: Value) -> Backward:
    return routes(at, at.compute, inputs, data)


BY_INDICES = Rule(partial(by_indices, (0,)), since=1, slots=(0,), convert=False, several=True)
"""For any operator that `moves` and has no faster rule."""

for _name, _data in {
    "CenterCropPad": (0,),
    "MaxUnpool": (0,),
    "OneHot": (2,),
    "TensorScatter": (0, 1),
    "Trilu": (0,),
}.items():
    derivative(_name, slots=_data, convert=False)(partial(by_indices, _data))
derivative("Pad", since=11, slots=(0, 2), convert=False)(partial(by_indices, (0, 2)))
derivative("FeatureVectorizer", domain=ML, slots=EVERY, convert=False)(partial(by_indices, EVERY))


@derivative("Pad", convert=False)
def pad_by_attributes(at: Point, x: Array, *, pads: list[int], mode: str) -> Backward:
    return routes(at, lambda numbered: [shape.pad(numbered[0], pads, mode=mode)], [x], (0,))


@derivative("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze", convert=False, stacks=True)
def reshape(at: Point, x: Array, *sizes: Array) -> Linear:
    return lambda g: g.reshape(at.stack_of(g) + x.shape)


@derivative("Expand", convert=False, stacks=True)
def expand(at: Point, x: Array, sizes: Array) -> Linear:
    return unchanged


@derivative("Transpose", convert=False, stacks=True)
def transpose(at: Point, x: Array, *, perm: list[int] | None) -> Linear:
    order = inverse([axis % x.ndim for axis in perm or range(x.ndim)[::-1]])
    return lambda g: g.transpose(*range(g.ndim - x.ndim), *(axis - x.ndim for axis in order))


@derivative("Slice", "Split", convert=False, several=True)
def parts(at: Point, x: Array, *bounds: Array) -> Backward:
    def backward(*given: Array | None) -> Array:
        # These operators return views, so writing to the parts of a blank input fills it in.
        whole = np.zeros(x.shape, at.dtype)
        for part, g in zip(at.compute([whole, *bounds]), given, strict=True):
            if g is not None:
                part[...] = g
        return whole

    return backward


@derivative("Concat", slots=EVERY, convert=False, stacks=True)
def concat(at: Point, *pieces: Array, axis: int) -> Backward:
    ends = np.cumsum([piece.shape[axis] if piece.size else 0 for piece in pieces])
    rank = at.outputs[0].ndim
    return lambda g: dict(enumerate(np.split(g, ends[:-1], axis % rank - rank)))


@derivative("Gather", convert=False)
def gather(at: Point, data: Array, indices: Array, *, axis: int = 0) -> Linear:
    # Only the rows in use are numbered, as the table may be an embedding.
    axis %= data.ndim
    before, length, after = math.prod(data.shape[:axis]), data.shape[axis], math.prod(data.shape[axis + 1 :])
    rows = np.arange(before)[:, None] * length + indices.ravel().astype(np.intp) % length
    places = rows[..., None] * after + np.arange(after)
    return lambda g: collect(g, places, data.size).reshape(data.shape)


@derivative("TopK", convert=False)
def top_k(at: Point, x: Array, k: Array | None = None, *, axis: int) -> Backward:
    chosen = at.outputs[1]
    if chosen is None:
        raise Unsupported("the order of the values is open without their indices")
    return routes(at, lambda numbered: [np.take_along_axis(numbered[0], chosen, axis)], [x], (0,))


def _scatter(read: Callable[..., Array], at: Point, *inputs: Array, reduction: str, **axis: Any) -> Backward:
    if reduction == "none":
        return by_indices((0, 2), at, *inputs)
    if reduction == "mul":
        raise Unsupported("a scatter that multiplies")
    data, indices, updates = inputs
    at_updates = partial(read, indices=indices, **axis)
    if reduction == "add":
        return at.each(lambda: unchanged, lambda: unchanged, lambda: at_updates)
    # The terms that equal the maximum or the minimum share the cotangent.
    y = at.compute()[0]
    kept, written = data == y, updates == at_updates(y)
    places = at_updates(np.arange(y.size).reshape(y.shape))
    share = at.times(1 / (kept + collect(at.real(written), places, y.size).reshape(y.shape)))
    backward = at.each(lambda: at.times(kept), lambda: unchanged, lambda: lambda g: at_updates(g) * written)
    return lambda g: backward(share(g))


derivative("Scatter", "ScatterElements", slots=(0, 2), convert=False)(partial(_scatter, indexing.gather_elements))
derivative("ScatterND", slots=(0, 2), convert=False)(partial(_scatter, indexing.gather_nd))
