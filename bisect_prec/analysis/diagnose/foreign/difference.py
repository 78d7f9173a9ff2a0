"""Whether rounding explains one tensor of another implementation, given its tensors before it."""

import itertools
from collections.abc import Iterator
from functools import cached_property, partial
from typing import Literal, NamedTuple

import numpy as np

from ....backends.emulated.engine import Emulated, Ideal, Variant
from ....backends.emulated.inside import Inner
from ....backends.emulated.saturating import Saturating, may_saturate
from ....backends.targets.target import all_in, shipped
from ....base import thresholds
from ....base.numerics.error import deviation, distances, finite_magnitudes, unravel
from ....base.numerics.formats import BFLOAT16, FLOAT16, FLOAT32, Array, Format, is_float
from ....base.phrases import counted, number, percent, relative, shape_text, told_apart
from ....graph.evaluate import Iteration
from ....graph.model import Node, Value
from ....graph.roles import is_random
from ....graph.runtime.precision import Uniform
from ...locate.replay import Measured, Replay
from .coarse import Steps, coarse_engines


class Difference(NamedTuple):
    kind: Literal["rounding", "logic", "unknown"]
    text: str


def _usual(fmt: Format) -> Steps:
    """Within the reach of this grid is rounding. Kernels for narrow formats work in float32 inside."""
    unit = fmt.unit_roundoff
    if unit > FLOAT32.unit_roundoff:
        return Steps(unit, FLOAT32.unit_roundoff)
    return Steps(thresholds.USUAL_KERNEL * unit, unit)


def _utmost(fmt: Format) -> Steps:
    """Beyond the reach of this grid is not."""
    step, per_term, _ = _usual(fmt)
    poor = thresholds.POOR_NARROW_KERNEL if fmt.unit_roundoff > FLOAT32.unit_roundoff else thresholds.POOR_KERNEL
    return Steps(poor * step, thresholds.POOR_KERNEL * per_term, allows_shortcuts=True)


def explain_difference(replay: Replay, measured: Measured, has_known_format: bool) -> Difference:
    ideal = replay.rerun(measured.tensor, replay.case.reference)
    if ideal is None:
        return Difference("unknown", "float64 cannot go on from its earlier values, so this layer cannot be tested.")
    with np.errstate(all="ignore"):
        return _Inquiry(replay, measured, ideal, has_known_format).answer()


class _Watched:
    """An engine, and what its nodes were at risk of."""

    def __init__(self, engine: Emulated | Saturating) -> None:
        self._engine, self.may_saturate_elsewhere = engine, False
        self.beyond: Inner | None = None
        self.is_narrow_inside = False

    def run(self, node: Node, inputs: list[Value], iteration: Iteration) -> list[Value]:
        engine = self._engine
        self.may_saturate_elsewhere |= node.op != "MatMulInteger" and may_saturate(node, [None, *inputs])
        if isinstance(engine, Emulated) and engine.kernels and engine.kernels.arithmetic(node, inputs):
            self.is_narrow_inside = True
            self.beyond = self.beyond or engine.kernels.beyond(node, engine.all_read(node, inputs))
        return engine.run(node, inputs, iteration)


class _Inquiry:
    def __init__(self, replay: Replay, measured: Measured, ideal: Array, has_known_format: bool) -> None:
        self._replay, self._case, self._measured = replay, replay.case, measured
        self._got, self._ideal = replay.masked(replay.values[measured.tensor]), ideal
        self._ours = replay.rerun(measured.tensor, self._case.emulation)
        fmt = self._case.format
        wider = (f for f in (FLOAT32, FLOAT16, BFLOAT16) if f.unit_roundoff > fmt.unit_roundoff)
        self._narrower = [] if has_known_format or not is_float(ideal) else list(wider)

    def answer(self) -> Difference:
        nodes = [inner for node in self._replay.stretch(self._measured.tensor) for inner in node.walk()]
        if random := next(filter(is_random, nodes), None):
            return Difference("unknown", f"{random.name} draws random numbers, which two implementations do not share.")
        if self._got.shape != self._ideal.shape:
            return self._other_shape()
        if self._case.backend.facts.on_grids:
            return self._on_grids()
        fmt = self._case.format
        unusual = self._beyond(fmt, self._distance > 0)
        if not unusual.any():
            return Difference("rounding", f"{self._figures} That is within what {fmt.name} rounding can do here.")
        for narrow in filter(self._is_written_in, self._narrower):
            if not self._beyond(narrow, unusual).any():
                return Difference(
                    "rounding",
                    f"{self._figures} Its values are all {narrow.name} numbers, and within what that format's "
                    f"rounding can do here. To judge it as such, add --precision {narrow.name}.",
                )
        ours = self._apart(self._ours, self._ideal)
        is_alike = (self._distance <= thresholds.KERNELS_DIFFER * ours) & np.isfinite(ours)
        shared = (self._apart(self._got, self._ours) == 0) | is_alike
        if not (unusual & ~shared).any():
            return Difference(
                "unknown",
                f"{self._figures} That is more than rounding usually does here, but near what onnxruntime does.",
            )
        is_reordered = self._is_reordered()
        if not is_reordered and (inside := self._inside_the_kernel()):
            return inside
        if not is_reordered and (hidden := self._hidden_format(unusual)):
            return Difference(
                "unknown",
                f"{self._figures} That is more than {fmt.name} usually loses here, and {hidden.name} inside it could "
                "do that. Say which format it computes in with --precision.",
            )
        beyond = self._beyond(fmt, unusual & ~shared, utmost=True)
        if not beyond.any():
            return Difference(
                "unknown", f"{self._figures} That is more than {fmt.name} usually loses here, but a poor kernel could."
            )
        if is_reordered:
            return Difference("logic", "It has the right values in another order. Check the layout of its axes.")
        if is_float(self._got) and not np.isfinite(self._got[beyond]).all() and self._is_right_where_finite(beyond):
            return Difference(
                "unknown",
                f"{self._example(beyond)} Its formula may overflow inside, where onnxruntime's does not.",
            )
        share = percent(float(beyond.mean())).capitalize()
        return Difference(
            "logic", f"{self._figures} {share} of the elements are out of rounding's reach. {self._example(beyond)}"
        )

    def _inside_the_kernel(self) -> Difference | None:
        """Whether a kernel that works in 16 bits gives its values, or is as far off."""
        own, fmt = self._case.emulation, self._case.format
        inner = fmt if fmt in (FLOAT16, BFLOAT16) else next(filter(self._is_written_in, self._narrower[:1]), None)
        if inner is None or inner not in (FLOAT16, BFLOAT16):
            return None
        as_far_off = None
        for target in (*(each for each in shipped() if each.format is inner), all_in(inner)):
            emulated = Emulated(own.reference, Uniform(inner), target=target)
            assert emulated.kernels
            # Noise of the right size would not give its values, and one layer can take a few seconds.
            emulated.kernels.exact_up_to = 1 << 27
            engine = _Watched(emulated)
            result = self._replay.rerun(self._measured.tensor, engine)
            if result is None or result.shape != self._got.shape:
                continue
            beyond = engine.beyond
            why = f", where its {beyond.means} of {number(beyond.value)} overflows" if beyond else ""
            kernel, advice = f"Rounding to {inner.name}", ""
            if engine.is_narrow_inside:
                kernel, advice = f"A kernel that works in {inner.name} inside", f" See {target.flag}."
            if self._gives(result):
                return Difference("rounding", f"{self._figures} {kernel} gives these values{why}.{advice}")
            if not as_far_off and self._l2(result) >= self._l2(self._got) / thresholds.TRIAL_SLACK:
                as_far_off = Difference("unknown", f"{self._figures} {kernel} is as far off{why}.{advice}")
        return as_far_off

    def _gives(self, result: Array | None) -> bool:
        """Whether this other run accounts for most of its error."""
        apart = np.inf if result is None else deviation(self._got, result, self._measured.size, (1, 1)).l2
        return apart <= self._l2(self._got) / thresholds.TRIAL_SLACK and apart < np.inf

    def _hidden_format(self, unusual: Array) -> Format | None:
        """A narrower format inside it would disturb nearly every element, each in its own way."""
        if (
            not self._narrower
            or unusual.sum() <= thresholds.WIDESPREAD * np.count_nonzero(self._ideal)
            or self._is_systematic()
        ):
            return None
        # Engines keep mask constants and the like in range, so only the digits count.
        errors = ((fmt, self._l2(self._rounded_to(fmt.without_overflow()))) for fmt in self._narrower)
        return next(
            (fmt for fmt, error in errors if self._l2(self._got) <= thresholds.HIDDEN_FORMAT * error < np.inf), None
        )

    def _other_shape(self) -> Difference:
        text = f"It has the shape {shape_text(self._got.shape)}, and float64 has {shape_text(self._ideal.shape)}."
        if self._ours is not None and self._ours.shape == self._got.shape:
            return Difference("rounding", f"{text} onnxruntime's rounding gives its shape too.")
        results = self._trials(_utmost(self._case.format))
        if any(result is None or result.shape != self._ideal.shape for result in results):
            return Difference("unknown", f"{text} Rounding can change this shape.")
        return Difference("logic", text)

    def _on_grids(self) -> Difference:
        """A code can go either way in two sound implementations, so only the size of the error says anything."""
        theirs, ours = self._l2(self._got), max(self._l2(self._ours), _usual(FLOAT32).usual)
        text = f"Its error here is {relative(theirs)}, and onnxruntime's is {relative(ours)}."
        engines = self._case.emulation, self._case.emulation.variant(Variant.IDEAL)
        engine, rerun = _Watched(Saturating(*engines)), partial(self._replay.rerun, self._measured.tensor)
        cure = (
            "pairs of uint8 x int8 products saturate at 16 bits on x86 without VNNI. Quantise with reduce_range=True."
        )
        # This comes first, as onnxruntime may saturate on this processor too.
        if self._gives(rerun(engine)) and not self._gives(rerun(Saturating(*engines, is_on=False))):
            return Difference("rounding", f"{text} These values come out when {cure}")
        if theirs <= thresholds.TRIAL_SLACK * ours < np.inf:
            return Difference("rounding", text)
        if engine.may_saturate_elsewhere:
            return Difference("unknown", f"{text} It may be that {cure}")
        most = max(thresholds.TRIAL_SLACK * thresholds.KERNELS_DIFFER * ours, thresholds.WRONG_ON_GRIDS)
        return Difference("logic" if theirs > most else "unknown", text)

    @cached_property
    def _distance(self) -> Array:
        return self._apart(self._got, self._ideal)

    def _apart(self, a: Array | None, b: Array | None) -> Array:
        if a is None or b is None or a.shape != b.shape:
            return np.full(self._ideal.shape, np.inf)
        return distances(a, b) if is_float(self._ideal) else np.where(a != b, np.inf, 0.0)

    def _trials(self, steps: Steps) -> Iterator[Array | None]:
        return (self._replay.rerun(self._measured.tensor, e) for e in coarse_engines(self._case.reference, steps))

    def _beyond(self, fmt: Format, suspects: Array, utmost: bool = False) -> Array:
        """Those of the suspect elements that rounding does not reach."""
        steps, scale = _utmost(fmt) if utmost else _usual(fmt), np.ones(())
        if is_float(self._ideal):
            scale = finite_magnitudes(self._ideal) + self._measured.size
            suspects = suspects & (self._distance > steps.usual * scale + fmt.smallest_subnormal)
        # Correct rounding to the format itself adds what a grid lacks: overflow and underflow.
        rounded = self._rounded_to(fmt)
        suspects = suspects & (self._apart(self._got, rounded) > 0)
        for moved in itertools.chain([rounded], self._trials(steps)):
            if moved is not None and moved.shape == self._ideal.shape:
                reach = self._apart(moved, self._ideal)
                is_ruined = utmost & (reach > thresholds.RUINED * scale)
                reached = (self._distance <= thresholds.TRIAL_SLACK * reach) | is_ruined
                # A trial that leaves an operator's domain explains only a result that is not finite either.
                suspects = suspects & ~(reached & (np.isfinite(reach) | np.isinf(self._distance)))
            if not suspects.any():
                break
        return np.asarray(suspects)

    def _rounded_to(self, fmt: Format) -> Array | None:
        own = self._case.emulation
        engine = own.variant(Variant.IDEAL) if fmt is self._case.format else Ideal(own.reference, Uniform(fmt))
        return self._replay.rerun(self._measured.tensor, engine)

    def _is_written_in(self, fmt: Format) -> bool:
        got = self._got
        is_telling = got.itemsize == 2 or np.unique(got[got != np.rint(got)]).size >= thresholds.FEW_VALUES // 2
        return is_telling and np.array_equal(fmt.round(got), got, equal_nan=True)

    def _is_right_where_finite(self, beyond: Array) -> bool:
        """An overflow also leaves zeros, where something was divided by it."""
        values = self._got[beyond]
        return not values[np.isfinite(values)].any()

    def _is_reordered(self) -> bool:
        if not is_float(self._ideal) or np.unique(self._ideal).size < thresholds.FEW_VALUES // 2:
            return False
        got, ideal = np.sort(self._got, None), np.sort(self._ideal, None)
        most = min(thresholds.SAME_VALUES * self._case.format.unit_roundoff, thresholds.SAME_VALUES_AT_MOST)
        return deviation(got, ideal, self._measured.size).error <= most

    def _is_systematic(self) -> bool:
        """Whether the error follows the value, as that of a wrong factor or curve does."""
        values, first = np.unique(self._ideal, return_index=True)
        errors = (self._got.ravel()[first] - values) / (np.abs(values) + self._measured.size)
        is_smooth = np.sum(np.diff(errors) ** 2) < thresholds.SMOOTH_ERROR * np.sum(errors**2)
        return values.size >= thresholds.FEW_VALUES and bool(is_smooth)

    def _l2(self, values: Array | None) -> float:
        return np.inf if values is None else deviation(values, self._ideal, self._measured.size, (1, 1)).l2

    @cached_property
    def _figures(self) -> str:
        size = self._measured.size
        if not is_float(self._ideal):
            ours = np.count_nonzero(self._apart(self._ours, self._ideal))
            wrong = counted(int(np.count_nonzero(self._distance)), "value")
            return f"From the same inputs, it differs from float64 in {wrong}, and onnxruntime in {ours:,}."
        theirs = relative(deviation(self._got, self._ideal, size).error)
        if self._ours is None:
            return f"From the same inputs, its worst error is {theirs}, and onnxruntime raises."
        usual = relative(deviation(self._ours, self._ideal, size).error)
        return f"From the same inputs, its worst error is {theirs}, and onnxruntime's is {usual}."

    def _example(self, chosen: Array) -> str:
        at = int(np.where(chosen, self._distance, -1).argmax())
        values = self._got.item(at), self._ideal.item(at)
        got, ideal = told_apart(*values) if is_float(self._ideal) else values
        return f"At {list(unravel(at, self._got.shape))} it has {got} where {ideal} is right."
