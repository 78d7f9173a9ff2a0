"""Recipes written as files, and judged in a real session."""

import itertools
import shutil
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import NamedTuple

from ...analysis.case import Case
from ...analysis.readings import worst_reading
from ...backends.backend import Backend
from ...backends.provider.host import AsFile, Hosted, Source, close_sessions
from ...base.child import Raised
from ...base.search.budget import Budget
from ...folders.joined import parts_of
from ...graph.declared import as_fed
from ...graph.evaluate import Iteration
from ...graph.export import export
from ...graph.load import load_model
from ...graph.model import Graph, Model, Values
from ...graph.runtime.sessions import reason_of
from ...judge.judgement import Outcome, pooled
from ..draws import Draw
from ..output import Output
from .calls import call_for
from .choices import count_choices
from .packing import packed
from .parts import Parts
from .recipe import Recipe
from .rounding import Rounding
from .scope import Scope
from .search import Result
from .worker import write

_MOST_NOTED = 33
_REFUSED = Result(float("inf"), float("inf"), 0)


class File(NamedTuple):
    path: Path
    codes: int
    bytes: int
    """As it would be in the user's place."""


class Trials:
    def __init__(
        self, backend: Backend, scopes: Mapping[str, Scope], parts: Parts, place: Path, output: Output, budget: Budget
    ) -> None:
        """`place` is in a scratch folder. Every file gets its name, which external data is named after."""
        self.backend, self._model, self._scopes = backend, backend.model, scopes
        self._parts, self._place, self._output, self._budget = parts, place, output, budget
        self.results: dict[Recipe, Result] = {}
        self.choices: dict[Recipe, Counter[str]] = defaultdict(Counter)
        self.refusal: str | None = None
        self._files: dict[Recipe, File] = {}
        self._folders = (place.parent / str(count) for count in itertools.count())
        self._judged: dict[Recipe, set[Draw]] = defaultdict(set)

    @cached_property
    def source(self) -> Path:
        """The float model."""
        (folder := next(self._folders)).mkdir()
        export(self._model).save(folder / "model.onnx")
        return folder / "model.onnx"

    @cached_property
    def rounding(self) -> Rounding:
        return Rounding(self._model, self._scopes["blocks"].layers, self._place.parent, self._parts.head[0].progress)

    def _unjudged(self, recipe: Recipe) -> list[Draw]:
        return [draw for draw in self._parts.data.seen if draw not in self._judged[recipe]]

    def probe(self, recipe: Recipe) -> Result:
        """The worst over the searched data. A recipe that onnxruntime refuses has an infinite error."""
        result = self.results.get(recipe, Result(0.0, 0.0, 0))
        if result.ratio > 1 or self.is_current(recipe):
            return result
        # A file that is written already has cost most of its time.
        self._budget.spend(enforce=bool(self.results) and (recipe in self.results or recipe not in self._files))
        try:
            file = self.file(recipe)
            for draw in self._unjudged(recipe):
                outcome = self.outcome(file.path, draw.cases(), self.choices[recipe])
                self.refusal = self.refusal or (outcome.raised.reason if outcome.raised else None)
                reading = worst_reading(outcome) if outcome.ratio >= result.ratio else result.reading
                result = Result(max(result.ratio, outcome.ratio), max(result.l2, outcome.l2), file.bytes, reading)
            if result.ratio > 1:
                shutil.rmtree(file.path.parent)
        except Raised as refusal:
            self.refusal, result = self.refusal or reason_of(refusal), _REFUSED
        self.results[recipe], self._judged[recipe] = result, set(self._parts.data.seen)
        return result

    @property
    def settled(self) -> dict[Recipe, Result]:
        """Without those that passed before more data was added."""
        return {recipe: x for recipe, x in self.results.items() if x.ratio > 1 or self.is_current(recipe)}

    def is_current(self, recipe: Recipe) -> bool:
        """Whether its result is on all the data that the search has seen."""
        return not self._unjudged(recipe)

    def size(self, recipe: Recipe) -> int:
        """0 if onnxruntime refuses it."""
        try:
            return self.file(recipe).bytes
        except Raised:
            return 0

    def file(self, recipe: Recipe) -> File:
        if recipe not in self._files:
            path, scope = next(self._folders) / self._place.name, self._scopes[recipe.scheme]
            path.parent.mkdir()
            if recipe.scheme == "blocks":
                packed(self._model, scope.layers, recipe, self.rounding).save(path)
                codes = scope.quantized_elements(recipe)
            else:
                batches = self._parts.calibration if recipe.scheme == "static" else ()
                call = call_for(self._model, scope.layers, recipe)
                codes = write(self.backend.child, call, self.source, path, batches)
            self._files[recipe] = File(path, codes, self._output.bytes_of(path, self._model.limits))
        return self._files[recipe]

    def stored(self, path: Path, part: Model) -> Source:
        """What stands for this part of the model in a file."""
        if part is self._model:
            return path
        role = next(role for role, own in parts_of(self._model).items() if own is part)
        return export(parts_of(load_model(path, part.limits))[role])

    def _sessions(self, path: Path) -> Callable[[Model], Hosted]:
        return cache(lambda part: Hosted(self.backend.child, self.backend.deployment, partial(self.stored, path, part)))

    def outcome(self, path: Path, cases: Iterable[Case], choices: Counter[str] | None = None) -> Outcome:
        """Adds to `choices` those that top1 judges."""
        outcomes, rule = [], AsFile(self._sessions(path))
        for case in cases:
            outcome = case.as_deployed(self._model, rule)
            if choices is not None and outcome.outputs:
                choices.update(count_choices(case, outcome.outputs))
            outcomes.append(replace(outcome, outputs=None))
            if outcome.raised:
                break
        close_sessions(self.backend.child)
        return pooled(outcomes)

    def calls_to(self, path: Path) -> list[tuple[Model, Values]]:
        """The first that the first batch makes, each with the part of the model that it runs."""
        rule = _Noting(self._sessions(path))
        self._parts.head[0].as_deployed(self._model, rule)
        return rule.calls


@dataclass(frozen=True)
class _Noting(AsFile):
    calls: list[tuple[Model, Values]] = field(default_factory=list)

    def run(self, model: Model, region: Graph, values: Values, iteration: Iteration) -> Values:
        if len(self.calls) < _MOST_NOTED:
            self.calls.append((model, as_fed(values, model)))
        return super().run(model, region, values, iteration)
