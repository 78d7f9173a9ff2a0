"""Recipes written as files, and judged in a real session."""

import shutil
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ...analysis.case import Case
from ...base.search.budget import Budget
from ...errors import NodeError
from ...graph.export import export
from ...graph.model import Model, Values
from ...judge.judgement import Outcome, pooled
from .calls import Call, calls_for
from .layers import Layer
from .parts import as_fed, feeds_of
from .recipe import Recipe
from .search import Result
from .worker import Refused, Worker


class File(NamedTuple):
    path: Path
    calls: list[Call]
    codes: int
    bytes: int


class Trials:
    def __init__(
        self, model: Model, layers: Sequence[Layer], seen: Sequence[Case], worker: Worker, place: Path, budget: Budget
    ) -> None:
        """`place` is in a scratch folder. Every file gets its name, which external data is named after."""
        self._model, self._layers, self._worker, self._place, self._budget = model, layers, worker, place, budget
        self._calibration = feeds_of(seen)
        self.source = place.parent / "float" / "model.onnx"
        self.source.parent.mkdir()
        export(model).save(self.source)
        self.searched = [seen]
        """Data sets that are each judged as a whole. More can be added."""
        self.files: dict[Recipe, File] = {}
        self.results: dict[Recipe, Result] = {}
        self.refusal: str | None = None
        self._judged: dict[Recipe, int] = {}

    def probe(self, recipe: Recipe) -> Result:
        """The worst over the searched data. A recipe that onnxruntime refuses has an infinite error."""
        result = self.results.get(recipe, Result(0.0, 0.0, 0))
        if result.ratio > 1 or self._judged.get(recipe) == len(self.searched):
            return result
        self._budget.spend(enforce=bool(self.results))
        try:
            file = self.files[recipe] = self.files.get(recipe) or self._written(recipe)
            for cases in self.searched[self._judged.get(recipe, 0) :]:
                outcome = self.outcome(file.path, cases)
                self.refusal = self.refusal or (outcome.raised.reason if outcome.raised else None)
                result = Result(max(result.ratio, outcome.ratio), max(result.l2, outcome.l2), file.bytes)
            if result.ratio > 1:
                shutil.rmtree(file.path.parent)
        except Refused as refusal:
            self.refusal, result = self.refusal or str(refusal), Result(float("inf"), float("inf"), 0)
        self.results[recipe], self._judged[recipe] = result, len(self.searched)
        return result

    @property
    def settled(self) -> dict[Recipe, Result]:
        """Without those that passed before more data was added."""
        count = len(self.searched)
        return {recipe: x for recipe, x in self.results.items() if x.ratio > 1 or self._judged[recipe] == count}

    def smallest(self, limit: float) -> Recipe | None:
        """Of those that are within this ratio."""
        passing = [recipe for recipe, result in self.settled.items() if result.ratio <= limit]
        return min(passing, key=lambda recipe: self.results[recipe].bytes, default=None)

    def _written(self, recipe: Recipe) -> File:
        path = self._place.parent / str(self._budget.evaluations) / self._place.name
        path.parent.mkdir()
        calls = calls_for(self._model, self._layers, recipe)
        codes = self._worker.write(calls, self.source, path, self._calibration if recipe.scheme == "static" else ())
        return File(path, calls, codes, sum(file.stat().st_size for file in path.parent.iterdir()))

    def outcome(self, path: Path, cases: Iterable[Case]) -> Outcome:
        outcomes = []
        for case in cases:
            outcomes.append(replace(case.attempt(partial(self._outputs, path, case)), outputs=None))
            if outcomes[-1].raised:
                break
        return pooled(outcomes)

    def _outputs(self, path: Path, case: Case) -> Values:
        try:
            return self._worker.run(path, as_fed(case.batch.feeds, self._model))
        except Refused as refusal:
            raise NodeError(path.name, "session", str(refusal)) from refusal
