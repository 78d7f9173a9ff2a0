"""Writing a model in its narrow format with some nodes wide, and trying the file."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path

import numpy as np
from onnx import helper

from ..analysis.case import Case
from ..backends.backend import Facts
from ..backends.emulated.engine import Emulated
from ..backends.provider.proving import failure_of
from ..base.numerics.formats import BFLOAT16, Format, is_float
from ..base.phrases import listed
from ..errors import InputError
from ..graph.convert import convert
from ..graph.cut import at_opset
from ..graph.evaluate import Run
from ..graph.export import export
from ..graph.load import load_model
from ..graph.model import Model, Node
from ..graph.runtime.kernels import Kernels
from ..graph.runtime.precision import AsStored, Mixed, Uniform
from ..graph.schemas import NEWEST
from ..graph.types import FLOAT_TYPES
from ..judge.judgement import Outcome
from ..reference.engine import Reference
from .rewrite.opset import HIGHEST_OPSET
from .widen import Widening, as_declared, has_floats, lacks


@dataclass
class Written:
    path: Path
    model: Model
    source: Case

    @cached_property
    def _engine(self) -> Emulated:
        original = self.source.emulation.reference
        reference = Reference(Kernels(self.model, original.kernels.libraries), original.seed)
        return Emulated(reference, AsStored(self.model), target=self.source.emulation.target)

    def trial(self, case: Case) -> Outcome:
        """The file as stored, with real rounding at each node, against the case's reference."""

        def rule(node: Node) -> Emulated:
            case.progress("Verifying", node.index, len(self.model.nodes))
            return self._engine

        return case.attempt(lambda: Run(self.model, as_declared(case.batch.feeds, self.model)).finish(rule))

    def failure(self, checker: bool) -> str | None:
        """Why it does not load or run. The CPU provider has hardly a kernel for bfloat16, which is only checked."""
        case, types = self.source, self.model.types
        case.progress("Opening it in onnxruntime", 0, None)
        feeds = {
            name: x.astype(helper.tensor_dtype_to_np_dtype(types[name])) if is_float(x) else x
            for name, x in as_declared(case.batch.feeds, self.model).items()
            if name in self.model.graph.inputs or name in self.model.overridable
        }
        libraries = case.backend.deployment.libraries
        return failure_of(self.path, None if case.format is BFLOAT16 else feeds, libraries, checker)

    @property
    def bytes(self) -> int:
        return sum(file.stat().st_size for file in self.model.files)


@np.errstate(all="ignore")
def write(widening: Widening, keep: Collection[str], path: Path) -> Written:
    case, narrow = widening.case, widening.case.emulation
    case.progress("Writing", 0, None)
    stored = case.oracle.as_stored(case.model, frozenset(keep))
    precision = Mixed(
        narrow.precision if stored.types is case.model.types else AsStored(stored), Uniform(narrow.wide), keep
    )
    export(convert(stored, precision, True, widening.narrow_io, widening.precautions.saturated)).save(path)
    return Written(path, load_model(path, case.model.limits), case)


def raised_for(model: Model, facts: Facts) -> tuple[Model, list[str]]:
    """The model at an opset that has this precision, and what to tell the user about that."""
    precision = facts.precision
    if (precision or facts.format.name) not in ("float32", "float16", "bfloat16", "int8"):
        raise InputError(f"A model cannot be written in {facts.name}. Use float32, float16, bfloat16 or int8.")
    current = wanted = model.opsets.get("", 13)
    notes = []
    if precision == "int8":
        wanted = max(current, 13)
    elif precision == "bfloat16":
        notes.append("onnxruntime's CPU provider has few bfloat16 kernels, so this model needs another provider.")
        # The lowest opset at which as many of its operators as ever have the type.
        newer = range(max(current, 13), max(current, HIGHEST_OPSET) + 1)
        kinds = {node.op: node for node in model.nodes if not node.domain and has_floats(node, model)}
        wanted = min(newer, key=lambda opset: sum(lacks(node, model, BFLOAT16, opset) for node in kinds.values()))
        later = [
            op for op, x in kinds.items() if lacks(x, model, BFLOAT16, wanted) and not lacks(x, model, BFLOAT16, NEWEST)
        ]
        if later:
            notes.append(
                f"Opset {wanted} has no bfloat16 {listed(later)}. If your runtime takes a newer one, export with that."
            )
    if wanted == current:
        return model, notes
    try:
        return at_opset(model, wanted), [f"The opset was raised from {current} to {wanted}, for {precision}.", *notes]
    except InputError:
        if current < 13:
            raise
        return model, [
            f"The opset could not be raised to {wanted}, so operators without {precision} stay wide.",
            *notes,
        ]


def narrow_interface(model: Model, facts: Facts, globs: Sequence[str]) -> dict[str, Format]:
    """The float inputs and outputs that match, each with the narrow format."""
    if globs and (facts.on_grids or facts.format.fraction_bits >= 23):
        raise InputError("--narrow-io is for float16 and bfloat16. Add --precision float16, or leave it out.")
    interface = (*model.graph.inputs, *model.defaults, *model.graph.outputs)
    names = [n for n in interface if model.types[n] in FLOAT_TYPES and model.declared[n].HasField("tensor_type")]
    matches = {glob: [name for name in names if name == glob or fnmatchcase(name, glob)] for glob in globs}
    if missing := [glob for glob, found in matches.items() if not found]:
        raise InputError(f"--narrow-io {missing[0]} matches no float input or output. There are {listed(names, 12)}.")
    return {name: facts.format for found in matches.values() for name in found}
