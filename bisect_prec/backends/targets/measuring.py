"""Writing the target of a real device: run each probe there, and keep the description that emulates it best."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

import numpy as np
import onnx

from ...base.numerics.formats import FLOAT16, Array
from ...base.phrases import relative
from ...base.progress import Progress, silent
from ...errors import CannotProbe, InputError
from ...graph.evaluate import Engine, Run
from ...graph.load import load_model
from ...graph.runtime.kernels import Kernels
from ...graph.runtime.precision import Uniform
from ...graph.runtime.sessions import runs_opset
from ...reference.engine import Reference
from ...reference.formulas import WideStep, formula_of
from ..emulated.engine import Emulated
from .device import Device
from .kernels import has_inside
from .probes import DESIGNS, NOISE, Probe
from .target import Gap, Kernel, Target, name_of

_BLOCKS, _LANES = (1, 4, 16, 32), (1, 8, 32, 64, 128, 256)
# A description fits if this share of its results is identical, or if on each design its error is within this factor.
_IDENTICAL, _ALIKE = 0.9, 3
# No rounding explains this relative error of a float32 kernel on noise.
_WRONG = 0.01

_Entry = TypeVar("_Entry", Kernel, Gap)


def measure_target(device: Device, probes: Sequence[Probe], progress: Progress = silent) -> Target:
    flushes, usual = _flushes(device), dict[str, Kernel | None]()
    special, gaps = list[Kernel](), list[Gap]()
    for done, probe in enumerate(probes):
        progress("Measuring kernels", done, len(probes))
        operator, trial = name_of(probe.domain, probe.op), _Trial(probe, flushes)
        got = trial.on(device)
        if isinstance(got, Gap):
            if got.when is None or replace(got, when=None) not in gaps:
                gaps.append(got)
            continue
        if not probe.when:
            gaps += _from_a_newer_opset(device, probe)
        if not has_inside(trial.node):
            continue
        known = usual.get(operator)
        if not probe.when:
            usual[operator] = trial.best_fit(got)
        elif not (known and trial.fit(known, got).is_exact):
            best = trial.best_fit(got)
            if best and not (known and known.order == best.order):
                special.append(best)
    kernels = _merged([*special, *filter(None, usual.values())])
    return Target(device.name, "float16", device.about, flushes, kernels, _merged(gaps))


def _flushes(device: Device) -> bool:
    probe, tiny = Probe("Mul", ((4,), (4,))), np.full(4, 2.0**-10, np.float16)
    try:
        return not device.run(probe.model(np.float16), [{"in0": tiny, "in1": tiny}])[0].any()
    except CannotProbe as error:
        raise InputError(f"{device.name} cannot multiply in float16 ({error}). Check its driver.") from error


def _gap(probe: Probe) -> Gap:
    mode = {"mode": probe.attributes["mode"]} if "mode" in probe.attributes else {}
    return Gap((name_of(probe.domain, probe.op),), "runs on the CPU", "measured", probe.when, mode)


def _from_a_newer_opset(device: Device, probe: Probe) -> list[Gap]:
    """A provider's kernel for an operator often ends at an older version than onnxruntime's own."""
    for opset in range(probe.opset + 1, onnx.defs.onnx_opset_version() + 1):
        is_new = not probe.domain and onnx.defs.has(probe.op) and _version(probe.op, opset) == opset
        # The probe itself may not be valid at that version.
        with contextlib.suppress(CannotProbe):
            if is_new and runs_opset("", opset) and not device.takes(replace(probe, opset=opset).model(np.float16)):
                return [replace(_gap(probe), from_opset=opset)]
    return []


def _version(op: str, opset: int) -> int:
    return onnx.defs.get_schema(op, opset).since_version


def _merged(entries: Iterable[_Entry]) -> tuple[_Entry, ...]:
    """Operators with the same description share an entry."""
    merged: dict[str, _Entry] = {}
    operators: dict[str, tuple[str, ...]] = {}
    for entry in entries:
        key = repr(replace(entry, operators=()))
        operators[key] = operators.get(key, ()) + entry.operators
        merged[key] = replace(entry, operators=operators[key])
    return tuple(merged.values())


class _Fit(NamedTuple):
    identical: float
    factor: float
    """Between its error and the device's, on the design where they differ most."""

    @property
    def is_exact(self) -> bool:
        return self.identical >= _IDENTICAL and self.factor <= _ALIKE

    @property
    def misfit(self) -> tuple[bool, float]:
        return not self.is_exact, math.log(self.factor) - self.identical / 2


class _Trial:
    """One probe on the device, in float64, and under each description."""

    def __init__(self, probe: Probe, flushes: bool) -> None:
        self._probe, self._flushes = probe, flushes
        self._model = load_model(probe.model(np.float32))
        self._reference = Reference(Kernels(self._model))
        (self.node,) = self._model.nodes
        self._feeds = [probe.feeds(design, np.float32) for design in DESIGNS]
        self._exact = self._run(self._reference)

    @np.errstate(all="ignore")
    def _run(self, engine: Engine) -> list[Array]:
        return [Run(self._model, dict(feeds)).finish(lambda node: engine)["out0"] for feeds in self._feeds]

    def on(self, device: Device) -> list[Array] | Gap:
        probe, gap = self._probe, _gap(self._probe)
        try:
            if not device.takes(probe.model(np.float16)):
                return gap
            got = device.run(probe.model(np.float16), [probe.feeds(design, np.float16) for design in DESIGNS])
            if _error(got[0], self._exact[0]) <= _WRONG:
                return got
            (wide,) = device.run(probe.model(np.float32), [probe.feeds(NOISE, np.float32)])
        except CannotProbe as error:
            return replace(gap, effect="raises", note=f"onnxruntime says: {str(error)[:160]}")
        if (error_when_wide := _error(wide, self._exact[0])) > _WRONG:
            return replace(gap, effect="is wrong", note=f"It was off by {relative(error_when_wide)} in float32.")
        return got

    def best_fit(self, got: list[Array]) -> Kernel | None:
        """None if no description comes near, so that the inside stays unknown."""
        fits = {}
        for kernel in self._descriptions():
            fits[kernel] = self.fit(kernel, got)
            if fits[kernel].identical == 1:
                break
        best = min(fits, key=lambda kernel: fits[kernel].misfit)
        if fits[best].factor > _ALIKE:
            return None
        if fits[best].is_exact:
            return replace(best, note="Its results are the device's.")
        factor = max(math.ceil(fits[best].factor), 2)
        return replace(best, note=f"Its errors are the device's within a factor of {factor}.")

    def _descriptions(self) -> Iterator[Kernel]:
        """The simplest first."""
        plain = Kernel((name_of(self.node.domain, self.node.op),), "float32", "measured", self._probe.when)
        yield plain
        if not formula_of(self.node):
            return
        choices: list[tuple[WideStep, ...]] = [()]
        if self.node.op.endswith("Attention"):
            choices += [("products",), ("scores",)]
        if self.node.op.endswith("Normalization"):
            yield replace(plain, works_in="float16", wide=("variance",))
            yield replace(plain, works_in="float16", wide=("statistics",))
        if self._probe.when == "int8 activations":
            yield from (replace(plain, works_in="float16", block=32, int8_block=size) for size in (32, 64, 128, 256))
        for wide in choices:
            narrow = replace(plain, works_in="float16", wide=wide)
            yield from (replace(narrow, block=block, lanes=lanes) for block in _BLOCKS for lanes in _LANES)
            yield replace(narrow, block=None)

    def fit(self, kernel: Kernel, got: list[Array]) -> _Fit:
        target = Target("trial", "float16", flushes=self._flushes, kernels=(kernel,))
        emulated = self._run(Emulated(self._reference, Uniform(FLOAT16), target=target))
        shares, factors = [], []
        for ours, theirs, exact in zip(emulated, got, self._exact, strict=True):
            shares.append(np.mean((ours == theirs) | (np.isnan(ours) & np.isnan(theirs))))
            errors = _error(ours, exact), _error(theirs, exact)
            factors.append(max(errors) / min(errors))
        return _Fit(float(np.mean(shares)), max(factors))


@np.errstate(all="ignore")
def _error(got: Array, exact: Array) -> float:
    """Relative L2 where the result fits float16, between that of one rounding and 1."""
    fits = np.abs(exact) < FLOAT16.largest
    if got.shape != exact.shape or not exact[fits].any():
        return 1.0
    error = np.linalg.norm(got[fits] - exact[fits]) / np.linalg.norm(exact[fits])
    return float(np.clip(np.nan_to_num(error, nan=1), FLOAT16.unit_roundoff / 2, 1))
