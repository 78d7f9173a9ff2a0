"""The data in two parts: for calibration and the search, and held out."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from ...analysis.analysis import Analysis
from ...analysis.case import Case, Study
from ...analysis.locate.undefined import has_unexplained_nan, nothing_compared
from ...analysis.prepare import judge_for
from ...base.numerics.formats import FLOAT32
from ...base.progress import Progress
from ...data.dataset import Batch, Dataset
from ...errors import InputError
from ...graph.declared import as_fed
from ...graph.model import Node, Values
from ...settings import Settings
from ..draws import PARTS, Division, Draw, calls_of, free_rows, some_rows
from ..wording import on_unverifiable
from .tokens import in_one_pass

# The search holds this much of the data, with its reference. The written file is judged on all of it.
_MOST_BATCHES, _MOST_BYTES = 256, 512 << 20
# The elements are those of all the tensors of a run.
_SAMPLE_BATCHES, _SAMPLE_ELEMENTS = 8, 40_000_000


class Parts:
    def __init__(
        self,
        study: Study,
        dataset: Dataset,
        batches: Callable[[], Iterator[Batch]],
        progress: Progress,
        settings: Settings,
    ) -> None:
        self._dataset, self._batches, self._progress = dataset, batches, progress
        self.are_given = dataset.arguments != () or bool(settings.prompt)
        """False for random inputs."""
        self._ran: dict[Batch, set[Node]] = {}
        self._elements: Counter[Batch] = Counter()
        head, size = [], 0
        for batch in itertools.islice(batches(), _MOST_BATCHES):
            head.append(case := self._case(study, batch))
            size += sum(getattr(x, "nbytes", 0) for x in (*batch.feeds.values(), *case.expected.values()))
            if size > _MOST_BYTES and len(head) >= PARTS:
                break
        if unchecked := head[0].emulation.reference.unchecked:
            raise InputError(on_unverifiable(f"{next(iter(unchecked))} has no float64 reference."))
        self._study = replace(study, judge=study.judge.based_on([case.target for case in head]))
        self.head = [case.on(self._study) for case in head]
        if any(map(has_unexplained_nan, self.head)):
            raise InputError(on_unverifiable("the model gives NaN even in float64."))
        if all(reasons := [nothing_compared(case.assess(case.expected), case) for case in self.head]):
            raise InputError(on_unverifiable(str(reasons[0])))
        self.data = Division(Draw(self.head.__iter__))
        self.data.hold_out(dataset, settings.seed, partial(self._case, self._study))
        self.data.given = Draw(self.given)
        self.seen = list(self.data.seen[0].cases())
        """What is calibrated on. A later round of the search may see more."""

    def _case(self, study: Study, batch: Batch) -> Case:
        case = Case(study, batch, self._progress)
        ran = self._ran[batch] = set()
        for step in case.reference_steps():
            self._progress("Running in float64", step.node.index, len(case.model.nodes))
            ran.add(step.node)
            self._elements[batch] += sum(x.size for x in step.outputs if isinstance(x, np.ndarray))
        return case

    def given(self) -> Iterator[Case]:
        """All the data, in its own batches."""
        rest = itertools.islice(self._batches(), len(self.head), None)
        return itertools.chain(self.head, (Case(self._study, batch, self._progress) for batch in rest))

    def sample(self) -> list[Case]:
        """A little of the search's data, for work that is too slow for all of it."""
        cases, elements = [], 0
        for case in self.seen[:_SAMPLE_BATCHES]:
            rows, size = free_rows(case.batch, self._dataset), self._elements[case.batch]
            wanted = self._dataset.in_whole_groups(max(rows * _SAMPLE_ELEMENTS // max(size, 1), 1))
            with contextlib.suppress(InputError):
                case = (
                    self._case(self._study, some_rows(case.batch, np.arange(rows) < wanted, self._dataset))
                    if wanted < rows
                    else case
                )
            cases.append(case)
            if (elements := elements + size) > _SAMPLE_ELEMENTS:
                break
        return cases

    @cached_property
    def calibration(self) -> list[Values]:
        calls = calls_of(self.seen, max(_MOST_BATCHES // len(self.seen), 2))
        return [as_fed(case.batch.feeds, case.model) for case in calls]

    @property
    def taken(self) -> set[Node]:
        """The nodes that the search's data reaches."""
        return set().union(*(self._ran[case.batch] for case in self.seen))

    def distinct_rows(self, enough: int) -> int:
        """Of the input that has most, counted until there are enough."""
        found: dict[str, set[bytes]] = {}
        for name, x in (item for case in calls_of(self.head, _MOST_BATCHES) for item in case.batch.feeds.items()):
            rows = found.setdefault(name, set())
            for row in np.atleast_1d(x) if isinstance(x, np.ndarray) else ():
                rows.add(np.asarray(row).tobytes())
                if len(rows) >= enough:
                    return enough
        return max(map(len, found.values()), default=0)


def parts_of(analysis: Analysis, settings: Settings) -> Parts:
    judge = judge_for(analysis.model, analysis.dataset, settings, FLOAT32, FLOAT32, True)
    generated = in_one_pass(analysis)
    batches = generated.__iter__ if generated else analysis.survey.batches
    return Parts(replace(analysis.study, judge=judge), analysis.dataset, batches, analysis.tell, settings)
