"""One node's total, local and inherited error, from its step in both runs."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ...backends.emulated.codes import written_grid
from ...backends.emulated.engine import Gridded
from ...base import thresholds
from ...base.numerics import error as errors
from ...base.numerics.error import (
    Deviation,
    are_real,
    as_tensor,
    counted_positions,
    deviation,
    mask_applies,
    same_memory,
)
from ...base.numerics.formats import Array, Format, inverse, is_float, memory_order
from ...base.numerics.grid import Grid
from ...base.numerics.sizes import MASK_SIZE
from ...base.phrases import instead_of, number, shape_text
from ...errors import InputError
from ...graph.evaluate import Step
from ...graph.model import Model, Node, Value
from ...graph.modules import origin_of
from ...graph.roles import is_quantized
from ...graph.tiles import HUGE
from ...judge.elementwise import size_at_scale
from ...report import Element, NodeResult, Quantization
from ..case import Case


def outline(node: Node, model: Model, **measured: Any) -> NodeResult:
    """What is known of a node without running it, and whatever was measured."""
    module, source, code = origin_of(node, model)
    producers = {model.producer[name].name: None for name in node.reads if name in model.producer}
    return NodeResult(
        name=node.name,
        op=node.op,
        module=module,
        source=source,
        code=code,
        parent=node.parent.name if node.parent else None,
        producers=tuple(producers),
        weights=tuple(dict.fromkeys(filter(model.weights.__contains__, node.inputs))),
        attributes={name: _brief(value) for name, value in node.attributes.items()},
        **measured,
    )


def _brief(attribute: Any) -> str:
    if isinstance(attribute, np.ndarray):
        attribute = attribute.ravel()[:9].tolist()
    if isinstance(attribute, list):
        return f"[{', '.join(map(_brief, attribute[:8]))}{', …' if len(attribute) > 8 else ''}]"
    return number(attribute, 6) if isinstance(attribute, float) else str(attribute)[:80]


class _Compared(NamedTuple):
    """One output in both runs. The arrays have their axes in the reference's order in memory."""

    slot: int
    got: Array
    reference: Array
    ideal: Array
    shape: tuple[int, ...]
    order: list[int]
    figures: "_Figures"
    local: float
    inherited: float
    ratio: float


class _Figures(NamedTuple):
    """What depends on the values alone, and not on their shape."""

    size: float
    bound: tuple[float, float]
    total: Deviation
    ends: tuple[float, float] | None
    """Of the reference's finite values. None for tensors that must be equal."""


class Meter:
    """Must see the steps in order: it remembers each tensor's error and grid for the nodes that read it."""

    def __init__(self, case: Case) -> None:
        self._case, self._emulation, self._judge = case, case.emulation, case.study.judge
        self._errors: dict[str, float] = {}
        self._grids: dict[str, tuple[Grid, Grid]] = {}
        self._latest: tuple[Array, Array, object, _Figures] | None = None
        """A node that only reshapes or transposes the latest tensor has its figures."""

    def measure(self, exact: Step, rounded: Step, known: NodeResult | None = None) -> NodeResult:
        """`known` is of the node's earlier iterations. It comes back as it is, unless this one is worse in some way."""
        node, model = exact.node, self._case.model
        self._follow_grids(exact, rounded)
        # DynamicQuantizeLinear's scale and zero point only say how to read its codes.
        slots = [0] if node.op == "DynamicQuantizeLinear" else [i for i, name in enumerate(node.outputs) if name]
        if not slots:
            return known or outline(node, model)
        self._emulation.note_risk(exact)
        is_split = self._case.study.in_detail
        if not is_split:
            worst = max([self._compare(exact, rounded, rounded.outputs, slot) for slot in slots], key=_badness)
            # Only the origin of an infinite error needs a third run of the node.
            is_split = worst.figures.total.error == np.inf
        local = None
        if is_split:
            alone = self._without_own_error(exact, rounded)
            outputs = [self._compare(exact, rounded, alone, slot) for slot in slots]
            worst, local = max(outputs, key=_badness), max(output.local for output in outputs)
        if known and not _is_news(known, worst.ratio, local):
            return known
        found = self._described(exact, rounded, worst)
        if is_split:
            # Beside a NaN that it was given, a node's own error cannot be seen.
            is_hidden = not local and found["drift"] == np.inf and alone is not rounded.outputs
            found.update(local=None if is_hidden else local, inherited=worst.inherited)
            incoming = max((self._errors.get(name, 0.0) for name in node.reads), default=0.0)
            if 0 < incoming < np.inf:
                found["gain"] = worst.inherited / incoming
        return worse(known, outline(node, model, **found))

    def _without_own_error(self, exact: Step, rounded: Step) -> list[Value]:
        """The float64 operator on the backend's own inputs."""
        node = exact.node
        if node.bodies or self._emulation.only_moves(node, rounded.inputs):
            return rounded.outputs
        if all(a is b for a, b in zip(exact.inputs, rounded.inputs, strict=True)):
            return exact.outputs
        try:
            with np.errstate(all="ignore"):
                return self._case.reference.run(node, rounded.inputs, exact.iteration)
        except InputError:
            raise
        except Exception:  # the kernel accepts damaged values that the operator does not
            return rounded.outputs

    def _follow_grids(self, exact: Step, rounded: Step) -> None:
        """Codes are compared as the real values that they stand for."""
        node, model = exact.node, self._case.model
        if (grid := written_grid(exact, model)) and (own := written_grid(rounded, model)):
            self._grids[node.outputs[0]] = grid, own
        elif node.inputs and node.inputs[0] in self._grids and not is_quantized(node):
            source = self._grids[node.inputs[0]]
            same_type = [name for name in node.outputs if name and model.types[name] == model.types[node.inputs[0]]]
            self._grids.update((name, source) for name in same_type if np.ndim(source[0].step) == 0)

    def _compare(self, exact: Step, rounded: Step, alone: list[Value], slot: int) -> _Compared:
        node, name = exact.node, exact.node.outputs[slot]
        got, reference, ideal = self._comparable(node, name, rounded.outputs[slot], exact.outputs[slot], alone[slot])
        shape, order = reference.shape, memory_order(reference)
        same_shapes = got.shape == ideal.shape == shape
        if not same_shapes:
            order = sorted(order)
        elif ideal is got and got.flags.c_contiguous and reference.flags.c_contiguous:
            got = ideal = reference if same_memory(got, reference) else got
        else:
            got, reference, ideal = _laid_out(order, got, reference, ideal)
        is_split = ideal is not got and ideal is not reference
        is_fused = is_split and same_shapes and are_real(got, reference)
        figures = self._figures(name, got, reference, ideal if is_fused else None)
        size, total = figures.size, figures.total
        local, inherited = (0.0, total.error) if ideal is got else (total.error, 0.0)
        if is_split:
            local, inherited = total.near, total.far
        # Far from the reference, its magnitudes no longer say what one rounding is.
        if is_split and not (is_fused and inherited < thresholds.NEAR_THE_REFERENCE):
            local = deviation(got, ideal, size).error
            inherited = inherited if is_fused else deviation(ideal, reference, size).error
        self._errors[name] = total.error
        l2_limit = self._judge.inner_l2_limit
        ratio = total.ratio if l2_limit is None else total.l2 / max(l2_limit, 1e-300)
        return _Compared(slot, got, reference, ideal, shape, order, figures, local, inherited, ratio)

    def _figures(self, name: str, got: Array, reference: Array, between: Array | None) -> _Figures:
        basis, tolerance = self._judge.bases.get(name), self._judge.tolerance_for(name)
        scale = self._case.scales.terms.get(name)
        standard = basis and basis.size, tolerance, scale
        if self._latest and between is None and got.shape == reference.shape:
            old_got, old_reference, old_standard, figures = self._latest
            if _same_values(reference, old_reference) and _same_values(got, old_got) and standard == old_standard:
                return figures
        is_real = are_real(got, reference)
        size = basis.size if basis else size_at_scale(reference, scale) if is_real else 1.0
        bound = tolerance.rtol, tolerance.atol_for(size)
        total = deviation(got, reference, size, bound, between)
        figures = _Figures(size, bound, total, errors.finite_range(reference) if is_real else None)
        is_kept = got.shape == reference.shape and got.size <= HUGE
        self._latest = (got, reference, standard, figures) if is_kept else None
        return figures

    def _described(self, exact: Step, rounded: Step, output: _Compared) -> dict[str, Any]:
        """The fields of a NodeResult, but for the two parts of its error."""
        node, (slot, got, reference, ideal) = exact.node, output[:4]
        name, (size, bound, total, ends) = node.outputs[slot], output.figures
        found: dict[str, Any] = {
            "iteration": exact.iteration,
            "input_shapes": tuple([x.shape for x in exact.inputs if isinstance(x, np.ndarray)]),
            "quantization": tuple(map(quantization_of, self._emulation.grids(exact))),
            "tensor": name,
            "shape": output.shape,
            "total": total.error,
            "l2": total.l2,
            "drift": total.l2,
            "ratio": output.ratio,
        }
        fmt = None
        if ends:
            fmt = self._emulation.written_format(node, slot) if is_float(rounded.outputs[slot]) else None
            found["format"] = fmt.name if fmt else "int8" if name not in self._grids else self._grids[name][0].name
            found["low"], found["high"] = ends
            found["overflows"] = output.local == np.inf and _overflows(got, ideal, rounded.inputs, fmt)
            has_mask = fmt and ends[0] < -max(fmt.largest, MASK_SIZE)
            if fmt and (total.error == np.inf or has_mask) and got.shape == reference.shape:
                fits = np.abs(reference) <= fmt.largest
                found["drift"] = deviation(got[fits], reference[fits], size, bound).l2
        else:
            found["format"] = "string" if got.dtype.hasobject else got.dtype.name
        if got.shape != reference.shape:
            found["worst"] = (Element((), f"shape {shape_text(got.shape)}", shape_text(reference.shape)),)
        elif total.error:
            index = errors.unravel(total.position, got.shape)
            original = tuple([index[axis] for axis in inverse(output.order)])
            found["worst"] = (element(original, got.item(index), reference.item(index), fmt),)
        if fmt and got.shape == reference.shape and self._case.study.in_detail:
            found["ulps"] = errors.ulp_histogram(got, reference, fmt, total.position)
        return found

    def _comparable(self, node: Node, name: str, got: Value, reference: Value, ideal: Value) -> tuple[Array, ...]:
        """The three as arrays in real units, with masked positions zeroed. Identical ones stay identical."""
        mask, grids = self._case.mask, self._grids.get(name)
        if mask is None and not grids and is_float(got) and is_float(reference) and is_float(ideal):
            return got, reference, ideal

        def convert(value: Value, side: int) -> Array:
            array = grids[side].real(value) if grids else as_tensor(value)
            if is_quantized(node) and not is_float(array):
                array = array.astype(np.float64)
            if mask_applies(mask, array.shape) and is_float(array):
                array = np.where(counted_positions(mask, array.shape), array, array.dtype.type(0))
            return array

        subject, exact = convert(got, 1), convert(reference, 0)
        return subject, exact, subject if ideal is got else exact if ideal is reference else convert(ideal, 1)


def _badness(output: _Compared) -> tuple[float, float]:
    return output.ratio, output.figures.total.error


def _is_news(known: NodeResult, ratio: float, local: float | None) -> bool:
    return ratio > (known.ratio or 0) or (local is not None and (known.local is None or local > known.local))


def worse(old: NodeResult | None, new: NodeResult) -> NodeResult:
    """Two iterations of a node as one."""
    if old is None:
        return new
    worst = new if (new.ratio or 0) > (old.ratio or 0) else old
    local = max((x for x in (old.local, new.local) if x is not None), default=None)
    return worst if local == worst.local else replace(worst, local=local, overflows=old.overflows or new.overflows)


def _overflows(got: Array, ideal: Array, inputs: list[Value], fmt: Format | None) -> bool:
    if fmt is None or got.shape != ideal.shape:
        return False
    ends = (abs(end) for x in (ideal, *inputs) if is_float(x) for end in errors.finite_range(x))
    return max(ends) > fmt.largest


def _laid_out(order: list[int], *arrays: Array) -> list[Array]:
    """Contiguous, with the axes in this order. Views of the same memory give one and the same array."""
    results: list[Array] = []
    for array in arrays:
        for other, result in zip(arrays, results, strict=False):
            if same_memory(array, other):
                results.append(result)
                break
        else:
            results.append(np.asarray(array.transpose(order), order="C"))
    return results


def _same_values(a: Array, b: Array) -> bool:
    """Whether they are views of the same elements, in the same order."""
    if not (np.may_share_memory(a, b) and a.flags.c_contiguous and b.flags.c_contiguous):
        return False
    return same_memory(a.reshape(-1), b.reshape(-1))


def element(index: tuple[int, ...], got: Any, reference: Any, fmt: Format | None) -> Element:
    if not (isinstance(got, float) or isinstance(reference, float)):
        return Element(index, str(got)[:80], str(reference)[:80])
    got, reference = float(got), float(reference)
    return Element(index, got, reference, errors.ulps_apart(got, reference, fmt) if fmt else None)


def describe_crossing(result: NodeResult) -> str:
    if not result.worst:
        return "outside the tolerance"
    return f"gives {instead_of(result.worst[0].got, result.worst[0].reference)}"


@np.errstate(all="ignore")
def quantization_of(gridded: Gridded) -> Quantization:
    """What the grid alone does to the reference's tensor."""
    tensor, values, grid = gridded[:3]
    values = np.nan_to_num(values.astype(np.float64), posinf=0, neginf=0)
    low, high = grid.real(grid.lowest), grid.real(grid.highest)
    squared = (grid.nearest(values) - values) ** 2
    clipped = (values < low - grid.step / 2) | (values > high + grid.step / 2)
    noise = float(squared.sum())
    return Quantization(
        tensor,
        float(np.max(grid.step)),
        *(grid.thresholds or (float(low.min()), float(high.max()))),
        *errors.finite_range(values),
        clipped=float(clipped.mean()) if values.size else 0.0,
        clipping_loss=float(squared[clipped].sum()) / noise if noise else 0.0,
        sqnr=errors.decibels(errors.relative_norm(noise, float((values**2).sum()))),
    )
