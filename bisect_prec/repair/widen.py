"""A model with some nodes kept wide: which nodes can be, and how it then runs."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import NamedTuple

from ..analysis.case import AS_SUBJECT, Case, Plan
from ..analysis.locate.outputs import describe_outputs
from ..backends.emulated.engine import Emulated, Variant
from ..base.numerics.formats import FLOAT16, FLOAT64, Format
from ..base.search.boundary import find_boundary
from ..errors import InputError
from ..graph.forms import float_nodes, formless_nodes, lacks
from ..graph.model import Node
from ..graph.runtime.precision import Uniform
from ..report import OutputResult
from .beyond.precautions import Precautions
from .draws import Cases, Trial


@dataclass
class Widening:
    case: Case
    narrow_io: Mapping[str, Format] = field(default_factory=dict)
    """The inputs and outputs that do not keep their declared types."""
    unloadable: list[str] = field(default_factory=list)
    """Nodes whose narrow form onnxruntime was seen to refuse."""
    batches: Cases = tuple
    """All the data."""

    def __post_init__(self) -> None:
        # Both ends of a state take the narrow type, or a session could not feed it back.
        self.narrow_io = narrow = dict(self.narrow_io)
        links = self.case.program.links
        while half := [ends for ends in links if (ends[0] in narrow) != (ends[1] in narrow)]:
            for ends in half:
                narrow.update(dict.fromkeys(ends, narrow.get(ends[0]) or narrow[ends[1]]))

    @cached_property
    def formless(self) -> list[str]:
        return [node.name for node in formless_nodes(self.case.model, self.case.format)]

    @cached_property
    def never_wide(self) -> list[str]:
        """Those for which onnxruntime has no float64 kernel."""
        case, narrow = self.case, self.case.emulation
        if narrow.wide is not FLOAT64:
            return []
        wide = Emulated(narrow.reference, Uniform(FLOAT64))
        case.attempt(lambda: case.start().finish(lambda node: narrow if case.oracle.inside(node) else wide))
        nodes = (node for node in float_nodes(self.case.model) if not node.is_size)
        return [node.name for node in nodes if node.name in wide.without_kernel or lacks(node, case.model, FLOAT64)]

    @property
    def required(self) -> list[str]:
        return [*self.formless, *chain(*self.broken_on_targets.values()), *self.unloadable, *self.precautions.wide]

    @cached_property
    def precautions(self) -> Precautions:
        return Precautions(self.case.model, self.case.format, next(self.case.calls()).batch.feeds)

    @cached_property
    def broken_on_targets(self) -> dict[str, list[str]]:
        """For the chosen target, or else for each shipped one, the nodes that its kernels ruin or refuse."""
        emulation = self.case.emulation
        # The trace has seen its own batch.
        for case in self.batches() if emulation.watches_risks and self.case.format is FLOAT16 else ():
            if case is not self.case:
                for step in case.reference_steps():
                    emulation.note_risk(step)
        return emulation.risks.to_keep_wide()

    @cached_property
    def candidates(self) -> frozenset[str]:
        return frozenset(node.name for node in float_nodes(self.case.model) if not node.is_size) - {
            *self.formless,
            *self.never_wide,
        }

    def plan(self, keep: Collection[str]) -> Plan:
        by_name = self.case.model.by_name
        if unknown := set(keep) - by_name.keys():
            raise InputError(f"The model has no node {min(unknown)}.")
        return AS_SUBJECT.but(map(by_name.__getitem__, keep), Variant.WIDE)

    def trial(self, keep: Collection[str]) -> Trial:
        """Runs any case's data as a converted model would, and judges it by that case's reference."""
        model, rule = self.case.model, self.case.rule(self.plan(keep))
        return lambda case: case.as_deployed(model, rule, self.narrow_io)

    def beyond_widening(self, case: Case) -> Node:
        """The node with which the outputs begin to fail when all are wide, given that they do."""
        model, plan = self.case.model, self.plan([*self.candidates, *self.required])

        def fails(index: int) -> bool:
            return case.as_deployed(model, self.case.rule(plan.up_to(index)), self.narrow_io).fails

        return model.nodes[find_boundary(fails, -1, len(model.nodes) - 1)[1]]


class WhatIf(NamedTuple):
    ratio: float
    """The worst error over its tolerance. Above 1 is a failure."""
    outputs: tuple[OutputResult, ...]
    raised: str | None
    wide: str
    """The format that the chosen nodes ran in."""


def what_if(case: Case, wide: Collection[str]) -> WhatIf:
    """The outputs when these nodes run in the next wider format."""
    outcome = Widening(case).trial(wide)(case)
    raised = str(outcome.raised) if outcome.raised else None
    return WhatIf(outcome.ratio, describe_outputs(outcome, case), raised, case.emulation.wide.name)
