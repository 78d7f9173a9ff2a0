"""A model with some nodes kept wide: which nodes can be, and how it then runs."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain

import numpy as np

from ..analysis.case import AS_SUBJECT, Case, Plan
from ..analysis.oracles.original.match import SEGMENT
from ..backends.emulated.engine import Emulated, Variant
from ..base.numerics.formats import FLOAT64, Format, is_float
from ..errors import InputError
from ..graph.convert import handles_containers
from ..graph.evaluate import Engine
from ..graph.model import Model, Node, Values
from ..graph.roles import is_size_input
from ..graph.runtime.precision import Uniform
from ..graph.schemas import signature_of
from ..graph.types import FLOAT_TYPES, TYPE_OF_FORMAT
from ..judge.judgement import Outcome
from .beyond.precautions import Precautions
from .draws import Trial


@dataclass
class Widening:
    case: Case
    narrow_io: Mapping[str, Format] = field(default_factory=dict)
    """The inputs and outputs that do not keep their declared types."""
    unloadable: list[str] = field(default_factory=list)
    """Nodes whose narrow form onnxruntime was seen to refuse."""

    @cached_property
    def _floats(self) -> list[Node]:
        model = self.case.model
        return [n for n in model.nodes if not n.bodies and has_floats(n, model) and n.op not in ("Shape", "Size")]

    @cached_property
    def formless(self) -> list[str]:
        """The nodes that compute sizes, or have no narrow form."""
        model, fmt = self.case.model, self.case.format
        nodes = self._floats if fmt.fraction_bits < 23 else []
        return [node.name for node in nodes if node.is_size or handles_containers(node) or lacks(node, model, fmt)]

    @cached_property
    def never_wide(self) -> list[str]:
        """Those for which onnxruntime has no float64 kernel."""
        case, narrow = self.case, self.case.emulation
        if narrow.wide is not FLOAT64:
            return []
        wide = Emulated(narrow.reference, Uniform(FLOAT64))
        case.attempt(lambda: case.start().finish(lambda node: narrow if case.oracle.inside(node) else wide))
        nodes = (node for node in self._floats if not node.is_size)
        return [node.name for node in nodes if node.name in wide.without_kernel or lacks(node, case.model, FLOAT64)]

    @property
    def required(self) -> list[str]:
        return [*self.formless, *chain(*self.broken_on_targets.values()), *self.unloadable, *self.precautions.wide]

    @cached_property
    def precautions(self) -> Precautions:
        return Precautions(self.case.model, self.case.format, self.case.batch.feeds)

    @cached_property
    def broken_on_targets(self) -> dict[str, list[str]]:
        """By shipped target, the nodes that its kernels ruin or refuse. With a target, the search finds those."""
        return self.case.emulation.risks.to_keep_wide()

    @cached_property
    def candidates(self) -> frozenset[str]:
        return frozenset(node.name for node in self._floats if not node.is_size) - {*self.formless, *self.never_wide}

    def plan(self, keep: Collection[str]) -> Plan:
        by_name = self.case.model.by_name
        if unknown := set(keep) - by_name.keys():
            raise InputError(f"The model has no node {min(unknown)}.")
        return AS_SUBJECT.but(map(by_name.__getitem__, keep), Variant.WIDE)

    def trial(self, keep: Collection[str]) -> Trial:
        """Runs any case's data as a converted model would, and judges it by that case's reference."""
        model, rule = self.case.model, self.case.rule(self.plan(keep))

        def engine(node: Node) -> Engine:
            self.case.progress("Running", node.index, len(model.nodes))
            return rule(node)

        def judged(case: Case) -> Outcome:
            start = case.start(as_declared(case.batch.feeds, model, self.narrow_io), model)
            return case.attempt(lambda: as_declared(start.finish(engine), model, self.narrow_io))

        return judged


@np.errstate(all="ignore")
def as_declared(values: Values, model: Model, narrow: Mapping[str, Format] | None = None) -> Values:
    """Rounded to the types of the model's interface."""
    formats = {name: (narrow or {}).get(name, FLOAT_TYPES.get(model.types[name])) for name in values}
    return {name: fmt.round(x) if is_float(x) and (fmt := formats[name]) else x for name, x in values.items()}


def has_floats(node: Node, model: Model) -> bool:
    return any(model.types[name] in FLOAT_TYPES for name in (*node.inputs, *node.outputs) if name)


def lacks(node: Node, model: Model, fmt: Format, opset: int | None = None) -> bool:
    """Whether the operator's schema has no such type for a float input, or for its first output."""
    signature = signature_of(node, opset)
    floats = [slot for slot, name in enumerate(node.inputs) if name and model.types[name] in FLOAT_TYPES]
    if node.bodies or signature is None:
        return not node.bodies and node.domain != SEGMENT
    slots = [signature.input(slot) for slot in floats if not is_size_input(node, slot)]
    slots += [signature.output(0)] if node.outputs[0] and model.types[node.outputs[0]] in FLOAT_TYPES else []
    return any(TYPE_OF_FORMAT[fmt] not in slot.types for slot in slots)
