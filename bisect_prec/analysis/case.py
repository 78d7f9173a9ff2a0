"""A case is a study with one batch of data. A plan says which engine runs each node.

The reference, a probe, a counterfactual, a cure and a trial of `fix` are all one case run under some plan.
"""

import copy
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from itertools import chain
from pathlib import Path

from ..backends.backend import Backend
from ..backends.emulated.engine import Variant
from ..base.numerics.formats import Array, Format
from ..base.progress import Progress, silent
from ..data.dataset import Batch
from ..errors import NodeError, blaming_the_data, having_to_load
from ..graph.declared import as_declared
from ..graph.evaluate import Engine, Fusing, Rule, Run, Step
from ..graph.model import Model, Node, Values
from ..graph.program import ONCE
from ..graph.roles import place_of
from ..judge.expected import Expected
from ..judge.judge import Judge
from ..judge.judgement import Outcome
from ..judge.scales import Scales, tail_of
from ..judge.soundness import Limits
from .oracles.oracle import Oracle


@dataclass(frozen=True)
class Plan:
    """By default, every node runs on the backend."""

    until: float = math.inf
    """The nodes after this index run in float64."""
    variants: frozenset[tuple[int, Variant]] = frozenset()
    """By index, the nodes that run otherwise."""
    others: Variant = Variant.SUBJECT

    def up_to(self, index: int) -> "Plan":
        return replace(self, until=index)

    def but(self, nodes: Iterable[Node], variant: Variant) -> "Plan":
        """A node keeps the variant that it has as well."""
        variants = dict(self.variants)
        variants.update((node.index, variants.get(node.index, Variant.SUBJECT) | variant) for node in nodes)
        return replace(self, variants=frozenset(variants.items()))


AS_SUBJECT, IN_FLOAT64 = Plan(), Plan(others=Variant.EXACT)


@dataclass(frozen=True)
class Study:
    """Everything that does not depend on the batch."""

    backend: Backend
    oracle: Oracle
    judge: Judge
    mask: str | None = None
    files: tuple[Path, ...] = ()
    """Those that it was made from, besides the model's and the data's."""
    in_detail: bool = True
    """Whether to measure what only a saved report or the TUI shows, such as each node's local error."""

    def on(self, piece: Model, judge: Judge) -> "Study":
        return replace(self, backend=self.backend.on(piece), judge=judge)

    def node_by_node(self) -> "Study":
        return replace(self, backend=self.backend.node_by_node)


class Case:
    def __init__(self, study: Study, batch: Batch, progress: Progress = silent) -> None:
        self.study, self.batch, self.progress = study, batch, progress
        self.backend, self.model, self.emulation = study.backend, study.backend.model, study.backend.emulation
        self.oracle, self.reference = study.oracle, study.oracle.engine
        self.format = self.backend.facts.format
        self.program = batch.program
        self.mask: Array | None = batch.feeds.get(study.mask) if study.mask else None
        self.scales = Scales()
        """Of the reference's run so far."""
        self._usual_trips: dict[Node, int] = {}
        self._target: Expected | None = None
        self._plain_judges: dict[Limits, Judge] = {}
        self._checkpoints: deque[Run] = deque(maxlen=4)

    def knowing(self, target: Expected) -> "Case":
        """Take the reference's result from a run elsewhere."""
        self._target = target
        return self

    def on(self, study: Study) -> "Case":
        """The same batch with another backend or judge, without running the reference again."""
        case = Case(study, self.batch, self.progress).knowing(self.target)
        case._usual_trips = self._usual_trips
        return case

    @cached_property
    def _by_nodes(self) -> "Case | None":
        if self.backend.node_by_node is self.backend:
            return None
        return self.on(self.study.node_by_node())

    @property
    def by_nodes(self) -> "Case":
        """The same batch on the nearest backend that shows every node's values."""
        return self._by_nodes or self

    @cached_property
    def _in_full(self) -> "Case | None":
        whole = self.program.in_full
        if whole is self.program:
            return None
        case = Case(self.study, replace(self.batch, program=whole), self.progress)
        if values := self.program.outputs_in_full(self.expected):
            scales = copy.copy(self.target.scales)
            scales.floors = self.program.outputs_in_full(scales.floors) or {}
            case.knowing(Expected(values, scales))
        return case

    @property
    def in_full(self) -> "Case":
        """With every step, where a search saw only the first or one pass over them."""
        return self._in_full or self

    def calls(self) -> Iterator["Case"]:
        """Each call of the model as a case of its own, on the reference's state."""
        if self.program is ONCE:
            yield self
            return
        study = replace(self.study, judge=self.study.judge.of_steps(False))
        for feeds in self.program.in_full.calls(self.model, self.batch.feeds, lambda node: self.reference):
            yield Case(study, Batch(feeds, self.batch.label), self.progress)

    def start(self, feeds: Values | None = None, piece: Model | None = None) -> Run:
        feeds = self.batch.feeds if feeds is None else feeds
        return replace(self.program.start(piece or self.model, feeds), usual_trips=self._usual_trips)

    def rule(self, plan: Plan) -> Rule:
        variants = dict(plan.variants)

        @cache
        def rule(node: Node) -> Engine:
            place = place_of(node, self.model)
            variant = variants.get(node.index, variants.get(place, plan.others))
            if place > plan.until or Variant.EXACT in variant:
                return self.reference
            return self.emulation.variant(variant)

        return self.backend.rule(rule)

    def reference_steps(self) -> Iterator[Step]:
        run, tail = replace(self.start(), usual_trips={}), tail_of(self.model)
        scales = self.scales = Scales()
        scales.floors = run.companions
        with blaming_the_data():
            for step in run.steps(lambda node: self.reference):
                scales.see(step, self.model, self.reference, tail)
                if step.path:
                    self._usual_trips[step.node] = max(step.path[1], self._usual_trips.get(step.node, 0))
                yield step
        scales.floors, mask = run.kept_companions, self.program.counted(self.batch.feeds, self.study.mask)
        self._target = self._target or Expected(self.batch.truth or run.outputs, scales, mask, self.batch.real_rows)

    @property
    def target(self) -> Expected:
        if self._target is None:
            for step in self.reference_steps():
                self.progress("Running in float64", step.node.index, len(self.model.nodes))
        assert self._target is not None
        return self._target

    @property
    def expected(self) -> Values:
        """The reference's outputs."""
        return self.target.values

    @property
    def judged(self) -> Values:
        """Those among them that count."""
        return {name: self.expected[name] for name in self.study.judge.outputs}

    @cached_property
    def judge(self) -> Judge:
        return self.study.judge.based_on([self.target])

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of every tensor of the reference."""
        written = (
            pair for step in self.reference_steps() for pair in zip(step.node.outputs, step.outputs, strict=True)
        )
        return {name: x.shape for name, x in chain(self.batch.feeds.items(), written) if hasattr(x, "shape")}

    def reference_at(self, position: int) -> Run:
        """The reference, stopped before this node of the main graph."""
        earlier = [run for run in self._checkpoints if run.position <= position]
        run = max(earlier, key=lambda run: run.position, default=self.start())
        if run.position < position:
            with blaming_the_data():
                run = run.copy().advance(lambda node: self.reference, position)
            self._checkpoints.append(run)
        return run.copy()

    def assess(self, outputs: Values, baseline: Values | None = None) -> Outcome:
        """Against the reference, or against another run at the reference's scale."""
        return self.judge.outcome(outputs, self.target._replace(values=baseline or self.expected))

    def assess_plainly(self, outputs: Values, limits: Limits, baseline: Values | None = None) -> Outcome:
        """By the default verdict at these limits, whatever the user chose."""
        if limits not in self._plain_judges:
            self._plain_judges[limits] = self.judge.plain(limits, self.target)
        return self._plain_judges[limits].outcome(outputs, self.target._replace(values=baseline or self.expected))

    def attempt(self, work: Callable[[], Values], baseline: Values | None = None) -> Outcome:
        """Judge a run that rounding may stop."""
        baseline = baseline or self.expected
        try:
            return self.assess(work(), baseline)
        except NodeError as error:
            return Outcome({}, raised=error)

    def run(self, plan: Plan, start: Run | None = None, baseline: Values | None = None) -> Outcome:
        return self.attempt(lambda: (start or self.start()).copy().finish(self.rule(plan)), baseline)

    def whole(self) -> Outcome:
        with having_to_load():
            return self.attempt(lambda: self.backend.outputs(self.start(), self.batch, self.judged))

    def as_deployed(self, model: Model, rule: Rule, narrow_io: Mapping[str, Format] | None = None) -> Outcome:
        """A model with this one's interface, as its user would call it: every call, and all in the declared types."""
        case, declared = self.in_full, partial(as_declared, model=model, narrow=narrow_io)

        def telling(node: Node) -> Engine:
            self.progress("Running a changed model", node.index, len(model.nodes))
            return rule(node)

        self.progress("Running a changed model", 0, None)
        running = rule if isinstance(rule, Fusing) else telling
        return case.attempt(lambda: case.program.as_deployed(model, case.batch.feeds, running, declared))
