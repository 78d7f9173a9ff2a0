"""One node's total, local and inherited error, from its step in both runs."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ...backends.emulated.codes import written_grid
from ...backends.emulated.engine import Gridded
from ...base import thresholds
from ...base.numerics import error as errors
from ...base.numerics.error import are_real, as_tensor, counted_positions, deviation, mask_applies, same_memory
from ...base.numerics.formats import Array, Format, inverse, is_float, memory_order
from ...base.numerics.grid import Grid
from ...base.numerics.sizes import MASK_SIZE
from ...base.phrases import instead_of, number, shape_text
from ...errors import InputError
from ...graph.evaluate import Step
from ...graph.model import Model, Node, Value
from ...graph.modules import origin_of
from ...graph.roles import is_quantized
from ...judge.elementwise import size_at_scale
from ...report import Element, NodeResult, Quantization
from ..case import Case


def outline(node: Node, model: Model, **measured: Any) -> NodeResult:
    """What is known of a node without running it, and whatever was measured."""
    module, source, code = origin_of(node, model)
    producers = (model.producer[name].name for name in node.reads if name in model.producer)
    return NodeResult(
        name=node.name,
        op=node.op,
        module=module,
        source=source,
        code=code,
        parent=node.parent.name if node.parent else None,
        producers=tuple(dict.fromkeys(producers)),
        weights=tuple(dict.fromkeys(name for name in node.inputs if name in model.weights)),
        attributes={name: _brief(value) for name, value in node.attributes.items()},
        **measured,
    )


def _brief(attribute: Any) -> str:
    if isinstance(attribute, np.ndarray):
        attribute = attribute.ravel()[:9].tolist()
    if isinstance(attribute, list):
        return f"[{', '.join(map(_brief, attribute[:8]))}{', …' if len(attribute) > 8 else ''}]"
    return number(attribute, 6) if isinstance(attribute, float) else str(attribute)[:80]


class Meter:
    """Must see the steps in order: it remembers each tensor's error and grid for the nodes that read it."""

    def __init__(self, case: Case) -> None:
        self._case, self._emulation = case, case.emulation
        self._errors: dict[str, float] = {}
        self._grids: dict[str, tuple[Grid, Grid]] = {}

    def measure(self, exact: Step, rounded: Step) -> NodeResult:
        node = exact.node
        self._follow_grids(exact, rounded)
        # DynamicQuantizeLinear's scale and zero point only say how to read its codes.
        slots = [0] if node.op == "DynamicQuantizeLinear" else [i for i, name in enumerate(node.outputs) if name]
        if not slots:
            return outline(node, self._case.model)
        self._emulation.note_risk(exact)
        worst = (self._split if self._case.study.in_detail else self._total)(exact, rounded, slots)
        worst["input_shapes"] = tuple(x.shape for x in exact.inputs if isinstance(x, np.ndarray))
        worst["quantization"] = tuple(map(quantization_of, self._emulation.grids(exact)))
        return outline(node, self._case.model, iteration=exact.iteration, **worst)

    def _total(self, exact: Step, rounded: Step, slots: list[int]) -> dict[str, Any]:
        """Only the origin of an infinite error needs a third run of the node."""
        worst = max((self._measure_output(exact, rounded, rounded.outputs, slot) for slot in slots), key=_badness)
        if worst["total"] == np.inf:
            return self._split(exact, rounded, slots)
        return worst | {"local": None, "inherited": None}

    def _split(self, exact: Step, rounded: Step, slots: list[int]) -> dict[str, Any]:
        alone = self._without_own_error(exact, rounded)
        results = [self._measure_output(exact, rounded, alone, slot) for slot in slots]
        worst = max(results, key=_badness)
        # Beside a NaN that it was given, a node's own error cannot be seen.
        local = max(result["local"] for result in results)
        worst["local"] = None if not local and worst["drift"] == np.inf and alone is not rounded.outputs else local
        incoming = max((self._errors.get(name, 0.0) for name in exact.node.reads), default=0.0)
        if 0 < incoming < np.inf:
            worst["gain"] = worst["inherited"] / incoming
        return worst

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

    def _measure_output(self, exact: Step, rounded: Step, alone: list[Value], slot: int) -> dict[str, Any]:
        node, judge = exact.node, self._case.study.judge
        name = node.outputs[slot]
        got, reference, ideal = self._comparable(node, name, rounded.outputs[slot], exact.outputs[slot], alone[slot])
        shape, order = reference.shape, memory_order(reference)
        same_shapes = got.shape == ideal.shape == shape
        if same_shapes:
            got, reference, ideal = _each_once(
                lambda x: np.asarray(x.transpose(order), order="C"), got, reference, ideal
            )
        else:
            order = sorted(order)
        real = are_real(got, reference)
        basis = judge.bases.get(name)
        size = basis.size if basis else size_at_scale(reference, self._case.scales.terms.get(name)) if real else 1.0
        tolerance = judge.tolerance_for(name)
        bound = tolerance.rtol, tolerance.atol_for(size)
        is_split = ideal is not got and ideal is not reference
        is_fused = is_split and real and same_shapes
        total = deviation(got, reference, size, bound, ideal if is_fused else None)
        local, inherited = (0.0, total.error) if ideal is got else (total.error, 0.0)
        if is_split:
            local, inherited = total.near, total.far
        # Far from the reference, its magnitudes no longer say what one rounding is.
        if is_split and not (is_fused and inherited < thresholds.NEAR_THE_REFERENCE):
            local = deviation(got, ideal, size).error
            inherited = inherited if is_fused else deviation(ideal, reference, size).error
        self._errors[name] = total.error
        l2_limit = judge.inner_l2_limit
        result: dict[str, Any] = {
            "tensor": name,
            "shape": shape,
            "format": "string" if got.dtype.hasobject else got.dtype.name,
            "total": total.error,
            "local": local,
            "inherited": inherited,
            "l2": total.l2,
            "drift": total.l2,
            "ratio": total.ratio if l2_limit is None else total.l2 / max(l2_limit, 1e-300),
        }
        fmt = None
        if real:
            fmt = self._emulation.written_format(node, slot) if is_float(rounded.outputs[slot]) else None
            result["format"] = fmt.name if fmt else "int8" if name not in self._grids else self._grids[name][0].name
            result["low"], result["high"] = errors.finite_range(reference)
            result["overflows"] = local == np.inf and _overflows(got, ideal, rounded.inputs, fmt)
            has_mask = fmt and result["low"] < -max(fmt.largest, MASK_SIZE)
            if fmt and (total.error == np.inf or has_mask) and got.shape == reference.shape:
                fits = np.abs(reference) <= fmt.largest
                result["drift"] = deviation(got[fits], reference[fits], size, bound).l2
        if got.shape != reference.shape:
            result["worst"] = (Element((), f"shape {shape_text(got.shape)}", shape_text(reference.shape)),)
        elif total.error:
            index = errors.unravel(total.position, got.shape)
            original = tuple(index[axis] for axis in inverse(order))
            result["worst"] = (element(original, got.item(index), reference.item(index), fmt),)
        if fmt and got.shape == reference.shape and self._case.study.in_detail:
            result["ulps"] = errors.ulp_histogram(got, reference, fmt, total.position)
        return result

    def _comparable(self, node: Node, name: str, got: Value, reference: Value, ideal: Value) -> tuple[Array, ...]:
        """The three as arrays in real units, with masked positions zeroed. Identical ones stay identical."""
        mask, grids = self._case.mask, self._grids.get(name)

        def convert(value: Value, side: int) -> Array:
            array = grids[side].real(value) if grids else as_tensor(value)
            if is_quantized(node) and not is_float(array):
                array = array.astype(np.float64)
            if mask_applies(mask, array.shape) and is_float(array):
                array = np.where(counted_positions(mask, array.shape), array, array.dtype.type(0))
            return array

        subject, exact = convert(got, 1), convert(reference, 0)
        return subject, exact, subject if ideal is got else exact if ideal is reference else convert(ideal, 1)


def _badness(result: dict[str, Any]) -> tuple[float, float]:
    return result["ratio"], result["total"]


def _overflows(got: Array, ideal: Array, inputs: list[Value], fmt: Format | None) -> bool:
    if fmt is None or got.shape != ideal.shape:
        return False
    ends = (abs(end) for x in (ideal, *inputs) if is_float(x) for end in errors.finite_range(x))
    return max(ends) > fmt.largest


def _each_once(change: Callable[[Array], Array], *arrays: Array) -> list[Array]:
    """Views of the same memory give one and the same result."""
    results: list[Array] = []
    for array in arrays:
        known = [result for other, result in zip(arrays, results, strict=False) if same_memory(array, other)]
        results.append(known[0] if known else change(array))
    return results


def element(index: tuple[int, ...], got: Any, reference: Any, fmt: Format | None) -> Element:
    if not (isinstance(got, float) or isinstance(reference, float)):
        return Element(index, str(got)[:80], str(reference)[:80])
    return Element(index, float(got), float(reference), float(errors.ulps(got, reference, fmt)) if fmt else None)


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
