"""Writing a model in its narrow format with some nodes wide, and trying the file."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np

from ..analysis.case import Case
from ..backends.backend import Backend, Facts
from ..backends.provider.deployment import CPU
from ..backends.provider.host import Hosted, refusal_of_the_checker
from ..base.child import Raised
from ..base.files import size_of
from ..base.numerics.formats import BFLOAT16, Format
from ..base.numerics.parallel import in_background
from ..base.phrases import listed
from ..errors import CannotProbe, InputError, having_to_load
from ..graph.cut import at_opset
from ..graph.declared import as_fed
from ..graph.export import export
from ..graph.forms import has_floats, lacks
from ..graph.load import load_model
from ..graph.model import Model, Values
from ..graph.runtime.sessions import reason_of
from ..graph.schemas import NEWEST
from ..graph.types import FLOAT_TYPES
from ..judge.judgement import Outcome
from .rewrite.opset import HIGHEST_OPSET
from .widen import Widening


@dataclass(frozen=True)
class Written:
    """A file, opened again as the main command would open it."""

    path: Path
    backend: Backend

    @classmethod
    def opened(cls, path: Path, like: Backend) -> "Written":
        return cls(path, like.for_file(load_model(path, like.model.limits)))

    @property
    def model(self) -> Model:
        return self.backend.model

    def trial(self, case: Case) -> Outcome:
        """The file as stored, against the case's reference."""
        backend = self.backend
        with having_to_load():
            return case.as_deployed(backend.model, backend.rule(lambda node: backend.emulation))

    def failure(self, case: Case, checker: bool, meanwhile: Callable[[], object] = lambda: None) -> str | None:
        """Why it does not load, or run this case's first call. Another process finds that out."""
        case.progress("Opening it in onnxruntime", 0, None)
        # The CPU provider has hardly a kernel for bfloat16.
        can_run = case.format is not BFLOAT16 or self.backend.shipped_to.provider != CPU
        feeds = as_fed(next(case.calls()).batch.feeds, self.model) if can_run else None
        reason = in_background(lambda: self._failure(feeds, checker))
        meanwhile()
        return reason.result()

    def _failure(self, feeds: Values | None, checker: bool) -> str | None:
        backend = self.backend
        if checker and (reason := refusal_of_the_checker(backend.child, self.path)):
            return reason
        try:
            if feeds is not None:
                Hosted(backend.child, backend.shipped_to, lambda: self.path).run(feeds)
        except (CannotProbe, Raised) as error:
            return reason_of(error)
        return None

    @property
    def bytes(self) -> int:
        return size_of(self.model.files)


@np.errstate(all="ignore")
def write(widening: Widening, keep: Collection[str], path: Path) -> Written:
    case = widening.case
    case.progress("Writing", 0, None)
    export(case.backend.conversion.of(case.model, keep, widening.narrow_io, widening.precautions.saturated)).save(path)
    return Written.opened(path, case.backend)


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
