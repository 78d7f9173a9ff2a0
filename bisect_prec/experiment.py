"""A model with its reference and its subject, and one batch of data to run them on."""

from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from .data.dataset import Batch
from .errors import InputError, NodeError
from .graph.evaluate import Engine, Rule, Run, Step
from .graph.model import Model, Node, Values
from .graph.roles import writes_codes
from .judge.judge import Expected, Judge
from .judge.judgement import Outcome
from .judge.scales import Scales, tail_of
from .numerics.formats import Array, Format
from .progress import Progress, silent
from .subjects.subject import Emulation, Subject


@dataclass(frozen=True)
class Bench:
    """Everything that does not depend on the batch."""

    model: Model
    reference: Engine
    subject: Subject
    emulation: Emulation
    """The subject itself, or for a deployed one the same model run node by node."""
    judge: Judge
    description: str
    on_grids: bool = False
    """Whether the subject rounds to integer grids, beside which its float format hardly matters."""
    mask: str | None = None
    unchecked: dict[str, str] = field(default_factory=dict)
    without_kernel: dict[str, str] = field(default_factory=dict)
    """Both fill up as nodes run: node -> reason."""
    notes: tuple[str, ...] = ()
    files: tuple[Path, ...] = ()
    """Those that it was made from, besides the model's and the data's."""

    @property
    def format(self) -> Format:
        return self.judge.tolerance.format


class Case:
    def __init__(self, bench: Bench, batch: Batch, progress: Progress = silent, expected: Values | None = None) -> None:
        self.bench, self.batch, self.progress = bench, batch, progress
        self.model = bench.model
        self.usual_trips: dict[Node, int] = {}
        self.scales = Scales()
        self._expected = expected
        self._checkpoints: deque[Run] = deque(maxlen=4)

    def start(self) -> Run:
        return Run(self.model, dict(self.batch.feeds), usual_trips=self.usual_trips, feeds=self.batch.feeds)

    def reference_steps(self) -> Iterator[Step]:
        run, tail = Run(self.model, dict(self.batch.feeds)), tail_of(self.model)
        with blaming_the_data():
            for step in run.steps(self.in_float64):
                self.scales.see(step, self.model, self.bench.reference, tail)
                if step.path:
                    self.usual_trips[step.node] = max(step.path[1], self.usual_trips.get(step.node, 0))
                yield step
        self._expected = run.outputs

    @property
    def expected(self) -> Values:
        """The reference's outputs."""
        if self._expected is None:
            for step in self.reference_steps():
                self.progress("Running in float64", step.node.index, len(self.model.nodes))
        assert self._expected is not None
        return self._expected

    def reference_at(self, position: int) -> Run:
        """The reference, stopped before this node of the main graph."""
        earlier = [run for run in self._checkpoints if run.position <= position]
        run = max(earlier, key=lambda run: run.position, default=self.start())
        if run.position < position:
            with blaming_the_data():
                run = run.copy().advance(self.in_float64, position)
            self._checkpoints.append(run)
        return run.copy()

    @cached_property
    def judge(self) -> Judge:
        return self.bench.judge.based_on([self.target])

    @property
    def target(self) -> Expected:
        return Expected(self.expected, self.scales, self.mask, self.batch.real_rows)

    @property
    def judged(self) -> Values:
        """The reference's outputs that count."""
        return {name: self.expected[name] for name in self.bench.judge.outputs}

    @cached_property
    def mask(self) -> Array | None:
        return self.batch.feeds[self.bench.mask] if self.bench.mask else None

    def real_rows(self, values: Values) -> Values:
        """Without the rows that only fill the batch."""
        rows = self.batch.real_rows
        return values if rows is None else {name: value[:rows] for name, value in values.items()}

    def assess(self, outputs: Values, expected: Values | None = None) -> Outcome:
        return self.judge.outcome(outputs, self.target._replace(values=expected or self.expected))

    def attempt(self, work: Callable[[], Values], expected: Values | None = None) -> Outcome:
        """Judge a run that rounding may stop."""
        expected = expected or self.expected
        try:
            return self.assess(work(), expected)
        except NodeError as error:
            return Outcome({}, raised=error)

    def try_rule(self, rule: Rule, expected: Values | None = None) -> Outcome:
        return self.attempt(lambda: self.start().finish(rule), expected)

    def whole(self) -> Outcome:
        return self.attempt(lambda: self.bench.subject.run_prefix(self.start(), len(self.model.graph.nodes)).outputs)

    def on(self, bench: Bench) -> "Case":
        """The same batch with another subject or judge, without running the reference again."""
        case = Case(bench, self.batch, self.progress, self._expected)
        case.usual_trips, case.scales = self.usual_trips, self.scales
        return case

    def emulated(self) -> "Case":
        """With a deployed subject replaced by the same model, node by node."""
        return self.on(replace(self.bench, subject=self.bench.emulation))

    def in_float64(self, node: Node) -> Engine:
        return self.bench.reference

    def up_to(self, index: int, last: Engine | None = None) -> Rule:
        """The subject up to this node, which `last` may run instead, and float64 after it."""

        def rule(node: Node) -> Engine:
            place = self.place_of(node)
            if place > index:
                return self.bench.reference
            return last if last and place == index else self.bench.emulation

        return rule

    def only(self, nodes: Collection[Node], otherwise: Engine | None = None) -> Rule:
        """These nodes as the subject, and the others in float64 or on `otherwise`."""
        places = {self.place_of(node) for node in nodes}
        rest = otherwise or self.bench.reference
        return lambda node: self.bench.emulation if self.place_of(node) in places else rest

    def place_of(self, node: Node) -> int:
        """A DequantizeLinear goes with the node that wrote its codes, so that no cut parts them."""
        source = self.model.producer.get(node.inputs[0]) if node.op == "DequantizeLinear" and node.inputs else None
        return source.index if source and writes_codes(source) else node.index


@contextmanager
def blaming_the_data() -> Iterator[None]:
    """What float64 cannot run is bad input, not a finding."""
    try:
        yield
    except NodeError as error:
        raise InputError(
            f"The model cannot run on this data even in float64: {error}. Check the inputs' shapes and values."
        ) from error
