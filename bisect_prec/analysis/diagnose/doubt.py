"""Whether float64 is the truth. More precision is no cure for a reference that is itself in doubt.

Each test is one more float64 run, with the inputs or the weights moved by no more than their own rounding.
"""

import math
from dataclasses import replace

import numpy as np

from ...backends.emulated.engine import Variant
from ...base import thresholds
from ...base.numerics.casts import FEW
from ...base.numerics.formats import FLOAT32, FLOAT64, Array, Format, as_wider, is_float, memory_order
from ...base.numerics.parallel import leading_parts, on_all_cores
from ...graph.evaluate import Engine, Iteration, Run
from ...graph.model import Node, Value
from ...graph.roles import is_quantized, is_size_input
from ...graph.runtime.precision import Uniform
from ...graph.tiles import by_columns, has_huge_matrix
from ...graph.types import FLOAT_TYPES
from ...judge.judgement import Outcome
from ...judge.soundness import LIMITS
from ...reference.registry import operator_of
from ...report import Doubt
from ..case import Case
from ..investigation import Investigation
from ..locate.measure import element


def instability(case: Case) -> Doubt | None:
    case.progress("Testing the reference", 0, None)
    feeds = case.batch.feeds
    if any(is_float(x) and np.any(x != np.rint(x)) for x in feeds.values()):
        # A value that lies just on a threshold flips one way only. Real instability shows both ways.
        moved = ({name: _next(x, way) for name, x in feeds.items()} for way in (np.inf, -np.inf))
        runs = map(case.start, moved)
        outcomes = (_broken(case, run, case.reference, FLOAT32) for run in runs)
        if (first := next(outcomes)) and next(outcomes):
            return _doubt(Doubt("unstable"), first)
    return None


def doubt_of_the_weights(case: Case, found: Investigation) -> Doubt | None:
    case.progress("Testing the weights", 0, None)
    model = case.model
    # Beside an original model, the reference reads that one's weights.
    weights = {name: w for name, w in model.weights.items() if name not in case.oracle.weights}
    stored = {name: fmt for name, w in weights.items() if (fmt := FLOAT_TYPES.get(w.elem_type, FLOAT64)) is not FLOAT64}
    if stored:
        narrowest = max(stored.values(), key=lambda fmt: fmt.unit_roundoff)
        if _passes_on_coarser_weights(case, found, narrowest):
            return None
        if outcome := _broken(case, case.start(), _Shaken(case, stored), narrowest):
            return _doubt(Doubt("weights", format=narrowest.name), outcome)
    return None


def _passes_on_coarser_weights(case: Case, found: Investigation, stored: Format) -> bool:
    """A cure that only lifts the format's range still moves every weight, and by far more than the test would."""
    facts, noise = case.backend.facts, found.report.noise
    is_coarser = isinstance(case.emulation.precision, Uniform) and facts.format.unit_roundoff > stored.unit_roundoff
    only_range = all(variant in Variant.NO_OVERFLOW | Variant.NO_UNDERFLOW for _, variant in found.cure.variants)
    return is_coarser and only_range and noise is not None and noise.ratio <= 1


def _broken(case: Case, run: Run, engine: Engine, fmt: Format) -> Outcome | None:
    """The run must fail as the user judges, and by more than the noise of any network in that format."""
    outcome = case.attempt(lambda: run.finish(lambda node: engine))
    if not outcome.fails or outcome.outputs is None:
        return None
    return outcome if case.assess_plainly(outcome.outputs, LIMITS[fmt.name]).fails else None


def _doubt(doubt: Doubt, outcome: Outcome) -> Doubt:
    name = outcome.worst_output
    assert name
    worst = outcome.judgements[name].worst
    shown = worst and element(worst.position, worst.got, worst.reference, None)
    return replace(doubt, output=name, l2=outcome.judgements[name].l2, worst=shown)


def _next(value: Value, way: float) -> Value:
    """Whole numbers are counts and flags, and are exact."""
    if not is_float(value):
        return value
    value = value.astype(np.float64)
    return np.where(value == np.rint(value), value, np.nextafter(value, way))


class _Shaken:
    """Float64, on weights that are each moved to another number with the same stored rounding."""

    def __init__(self, case: Case, stored: dict[str, Format]) -> None:
        self._reference, self._stored, self._weights = case.reference, stored, case.model.weights
        self._small: dict[str, Value] = {}
        """Every step of a stream reads them again."""

    def run(self, node: Node, inputs: list[Value], iteration: Iteration) -> list[Value]:
        formats = [None if is_size_input(node, i) else self._stored.get(name) for i, name in enumerate(node.inputs)]
        operator = operator_of(node)
        if node.is_size or is_quantized(node) or not any(formats):
            return self._reference.run(node, inputs, iteration)
        if operator and operator.moves:  # so that a Gather never copies its table
            return [_shaken(x, formats[0]) for x in self._reference.run(node, inputs, iteration)]

        def run(values: list[Value]) -> list[Value]:
            return self._reference.run(node, list(map(self._weight, node.inputs, values, formats)), iteration)

        return by_columns(run, inputs) if has_huge_matrix(node, inputs) and not formats[0] else run(inputs)

    def _weight(self, name: str, values: Value, fmt: Format | None) -> Value:
        if fmt is None or math.prod(self._weights[name].shape) > FEW:
            return _shaken(values, fmt)
        if name not in self._small:
            self._small[name] = _shaken(values, fmt)
        return self._small[name]


def _shaken(values: Value, fmt: Format | None) -> Value:
    """The move depends on the magnitude alone, so constants that are meant to cancel still do."""
    if fmt is None or not is_float(values):
        return values
    if values.size <= thresholds.TYPED_BY_HAND:
        return np.where(_is_round(values, fmt), values, _moved(np.atleast_1d(values), fmt).reshape(values.shape))
    if _is_round(values.flat[:: values.size // 997], fmt).mean() > 1 - thresholds.ROUND_BUT_FOR:
        return values
    moved = np.empty_like(values, np.float64)
    source, target = (np.atleast_1d(x.transpose(memory_order(values))) for x in (values, moved))
    on_all_cores(lambda at: np.copyto(target[at], _moved(source[at], fmt)), leading_parts(source.shape))
    return moved


def _moved(values: Array, fmt: Format) -> Array:
    exact = as_wider(values)
    bits = exact.view(np.int64)
    # The top bits of a multiplicative hash, as a signed number of up to half a ULP.
    move = bits << 1
    move >>= 53 - fmt.fraction_bits
    move *= 0x5851F42D4C957F2D
    move >>= 12 + fmt.fraction_bits
    move *= np.isfinite(exact)
    move += bits
    return np.asarray(move.view(np.float64))


@np.errstate(all="ignore")
def _is_round(values: Array, fmt: Format) -> Array:
    """Whole numbers that the format holds exactly, and numbers that use half of its binary or decimal digits."""
    values = values.astype(np.float64)
    short = np.frexp(values)[0] * 2.0 ** (fmt.fraction_bits // 2)
    unit = 10.0 ** (np.floor(np.log10(abs(values))) - fmt.fraction_bits // 7)
    is_whole = (values == np.rint(values)) & (abs(values) <= 2.0 ** (fmt.fraction_bits + 1))
    return np.asarray(
        is_whole | (short == np.rint(short)) | (fmt.round(np.asarray(np.rint(values / unit) * unit)) == values)
    )
