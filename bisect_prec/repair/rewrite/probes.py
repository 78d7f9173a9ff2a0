"""Variations of the data that are made to tell a rewritten model from its original.

A probe changes tensors by name, inputs or not, in the same way in both models. So it needs no idea of which
token is padding, or of what makes a condition true.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from ...base.numerics.formats import Array, is_float, widen
from ...graph.model import Node, Values, declared_shape
from ..beyond.flow import COMPARISONS
from ..beyond.reach import Lookup, lookups_of
from .view import HEADROOM, View

Change = Callable[[Array], Array]

# A table that needs no more runs than this is read in full. Of any other, one run reads the extremes.
_RUNS_FOR_A_TABLE = 8
# The flags in the first and in the second half of the last axis.
_MASKS = {"of zeros": (0, 0), "of ones": (1, 1), "that starts with zeros": (0, 1), "that ends with zeros": (1, 0)}


class Probe(NamedTuple):
    name: str
    """It completes "The result differs ...", and no other probe has it."""
    changes: Mapping[str, Change]


class Probes:
    def __init__(self, view: View, feeds: Values, sizes: Callable[[], Mapping[str, int]]) -> None:
        """`sizes` gives the number of elements that each tensor has on these feeds."""
        self._view, self._model, self._feeds, self._sizes = view, view.model, feeds, sizes

    def of(self, changed: Collection[Node], entries: Collection[str]) -> Iterator[Probe]:
        """For rewrites of these nodes, which promise headroom for what the `entries` hold."""
        yield from self._general
        for branch in {probe.name: probe for node in changed if (probe := _reaching(node))}.values():
            yield branch
            yield from (_both(branch, each) for each in self._general)
        if entries:
            yield Probe(f"with {', '.join(sorted(entries))} {HEADROOM} times larger", dict.fromkeys(entries, _larger))

    @cached_property
    def _general(self) -> list[Probe]:
        values = [*self._enlarged(), *self._looking_up()]
        if not (origins := self._origins_of_masks()):
            return [*values, *self._resized()]
        # Either value of a flag may be the one that masks.
        zeros, ones, starting, ending = (
            Probe(f"with a mask {name}", dict.fromkeys(origins, partial(_in_halves, halves)))
            for name, halves in _MASKS.items()
        )
        # A mask may be too small only for the values that it covers, so each of them gets covered once.
        padded = [_both(value, mask) for value in values for mask in (starting, ending)] or [starting, ending]
        return [zeros, ones, *padded, *self._resized()]

    def _origins_of_masks(self) -> list[str]:
        """The inputs and the comparisons whose flags say what is masked."""
        flow = self._view.flow
        pending = [name for mask in self._view.masks for name in mask.selectors(flow)]
        seen, origins = set(pending), []
        while pending:
            node = self._model.producer.get(name := pending.pop())
            earlier = {each for each in node.inputs if each in flow.fed and flow.flag(each)} if node else set()
            if not earlier and (node is None or node.op in (*COMPARISONS, "Cast")):
                origins.append(name)
            pending += earlier - seen
            seen |= earlier
        return origins

    def _enlarged(self) -> Iterator[Probe]:
        if names := [name for name, x in self._feeds.items() if is_float(x) and not self._view.flow.flag(name)]:
            yield Probe(f"on inputs that are {HEADROOM} times larger", dict.fromkeys(names, _larger))

    def _looking_up(self) -> Iterator[Probe]:
        # Where tables share their indices, the shortest decides.
        lookups = {each.node.inputs[1]: each for each in sorted(lookups_of(self._model), key=lambda each: -each.rows)}
        orders = {name: self._extremes_first(lookup) for name, lookup in lookups.items() if lookup.rows}
        needed = (math.ceil(len(rows) / (self._sizes().get(name) or len(rows))) for name, rows in orders.items())
        for run in range(max((runs if runs <= _RUNS_FOR_A_TABLE else 1 for runs in needed), default=0)):
            name = f"on other rows of a table (set {run + 1})" if run else "on other rows of a table"
            yield Probe(name, {index: partial(_next_rows, rows, run) for index, rows in orders.items()})

    def _extremes_first(self, lookup: Lookup) -> Array:
        """The largest row, the smallest, the second largest and so on."""
        table = np.moveaxis(self._model.weights[lookup.table].read(), lookup.axis, 0).reshape(lookup.rows, -1)
        rising = np.argsort(np.maximum(widen(table.max(1, initial=0)), -widen(table.min(1, initial=0))))
        return np.stack([rising[::-1], rising], 1).ravel()[: lookup.rows]

    def _resized(self) -> Iterator[Probe]:
        """A model may tie its axes in ways that it does not declare. It then fails to run on some of these."""
        free: dict[str, dict[int, object]] = {}
        for name, x in self._feeds.items():
            shape = declared_shape(self._model.declared.get(name))
            if isinstance(x, np.ndarray) and x.size and shape and len(shape) == x.ndim:
                axes = (axis for axis, size in enumerate(shape) if not isinstance(size, int))
                free[name] = {axis: shape[axis] or x.shape[axis] for axis in axes}
        keys = list(dict.fromkeys(key for axes in free.values() for key in axes.values()))
        resizes: dict[str, Callable[[int, object], int]] = {
            "on inputs whose dynamic axes are 1": lambda size, key: 1,
            "on shorter inputs": lambda size, key: math.ceil(size / 2),
            "on longer inputs": lambda size, key: size + 1 + keys.index(key),
        }
        for title, resize in resizes.items() if keys else ():
            yield Probe(title, {name: partial(_wrapped, axes, resize) for name, axes in free.items()})


def _both(first: Probe, second: Probe) -> Probe:
    return Probe(f"{first.name}, {second.name}", {**second.changes, **first.changes})


def _reaching(node: Node) -> Probe | None:
    """Forces the conditions of the branches around a node."""
    names, changes = [], dict[str, Change]()
    while parent := node.parent:
        if parent.op == "If":
            is_then = node in parent.bodies["then_branch"].nodes
            names.append(f"the {'then' if is_then else 'else'} branch of {parent.name}")
            changes[parent.inputs[0]] = np.ones_like if is_then else np.zeros_like
        node = parent
    return Probe(f"in {' in '.join(names)}", changes) if names else None


def _larger(x: Array) -> Array:
    return np.asarray(HEADROOM * widen(x))


def _in_halves(halves: tuple[int, int], x: Array) -> Array:
    result = np.full_like(x, halves[1])
    if x.ndim:
        result[..., : x.shape[-1] // 2] = halves[0]
    return result


def _next_rows(rows: Array, run: int, indices: Array) -> Array:
    """Places that are left over get the smallest row, which hides no other."""
    places = np.arange(indices.size) + run * indices.size
    chosen = rows[np.where(places < len(rows), places, 1 % len(rows))]
    return chosen.reshape(indices.shape).astype(indices.dtype)


def _wrapped(axes: Mapping[int, object], resize: Callable[[int, object], int], x: Array) -> Array:
    for axis, key in axes.items():
        x = x.take(np.arange(resize(x.shape[axis], key)), axis, mode="wrap")
    return x
