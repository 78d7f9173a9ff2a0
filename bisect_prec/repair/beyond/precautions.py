"""What a conversion to 16 bits must do for the sake of other data, and which constants it changes."""

import math
from collections.abc import Collection, Iterator
from functools import cached_property

import numpy as np

from ...base.numerics.formats import BFLOAT16, FLOAT16, Format
from ...base.phrases import listed
from ...graph.model import Model, Node, Values
from ...report.fix import Constant
from .constants import needing_large, needing_small
from .flow import Flow, constant_name, reads_shape_only
from .lengths import holding_lengths
from .masks import Mask, find_masks


class Precautions:
    def __init__(self, model: Model, fmt: Format, feeds: Values) -> None:
        """The data only tells which inputs are flags."""
        self._flow, self._format, self._applies = Flow(model, feeds), fmt, fmt in (FLOAT16, BFLOAT16)

    @cached_property
    def _masks(self) -> list[Mask]:
        return list(find_masks(self._flow, self._format.largest)) if self._applies else []

    @cached_property
    def for_lengths(self) -> list[str]:
        return self._names(holding_lengths(self._flow)) if self._applies else []

    @cached_property
    def for_constants(self) -> list[str]:
        flow, fmt = self._flow, self._format
        return self._names(needing_large(flow, fmt, self._masks) | needing_small(flow, fmt)) if self._applies else []

    @property
    def wide(self) -> list[str]:
        """The nodes that must stay wide."""
        return [*self.for_lengths, *self.for_constants]

    def _names(self, nodes: Collection[Node]) -> list[str]:
        """Of those that would otherwise round something."""
        return [node.name for node in self._flow.model.nodes if node in nodes and self._rounds(node)]

    def _rounds(self, node: Node) -> bool:
        if node.is_size or node.op in ("Shape", "Size"):
            return False
        return any(map(self._flow.is_float, (*node.inputs, *node.outputs)))

    @cached_property
    def saturated(self) -> dict[str, float]:
        """The tensors that hold a mask or a bound, each with the value that it gets in place of an infinity."""
        values = {}
        for mask in self._masks:
            values[constant_name(mask.holder, mask.slot)] = mask.value
            values.update((name, value) for node, value in mask.carried.items() for name in node.outputs)
        return {name: math.copysign(self._format.largest, value) for name, value in values.items()}

    def changed(self, wide: Collection[str]) -> tuple[Constant, ...]:
        """The constants that lose more than their last digits, if only these nodes are wide."""
        changed, wide = [], set(wide)
        for mask in self._masks:
            if any(node.name not in wide for node in (mask.holder, *mask.carried, *mask.ends)):
                name = constant_name(mask.holder, mask.slot)
                changed.append(Constant(name, mask.value, self.saturated[name]))
        for node in self._flow.model.nodes if self._applies else ():
            if node.name not in wide and not node.is_size:
                changed += self._vanishing(node)
        return tuple(dict.fromkeys(changed))

    def _vanishing(self, node: Node) -> Iterator[Constant]:
        for slot in range(len(node.inputs)):
            value = self._flow.extreme(node, slot)
            if 0 < abs(value) < self._format.smallest_normal and not reads_shape_only(node, slot):
                rounded = float(self._format.round(np.array(value)))
                if abs(rounded / value - 1) > self._format.rtol:
                    yield Constant(constant_name(node, slot), value, rounded)

    def notes(self) -> Iterator[str]:
        name = self._format.name
        if self.for_lengths:
            yield (
                f"Kept because they hold lengths or positions, and {name} counts exactly only up to "
                f"{2 ** (self._format.fraction_bits + 1):,}: {listed(self.for_lengths)}."
            )
        if self.for_constants:
            yield f"Kept because they need a constant that is beyond the range of {name}: {listed(self.for_constants)}."
        if self._format is FLOAT16 and any(mask.swallows_rows(self._flow) for mask in self._masks):
            yield (
                f"A mask in {name} is too small to wipe out large scores, so a row that is masked throughout, as under "
                "left padding, can get other weights than in the original."
            )
