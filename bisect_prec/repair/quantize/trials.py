"""Recipes written as files, and judged in a real session."""

import shutil
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

from ...analysis.case import Case
from ...backends.backend import Backend
from ...backends.provider.host import AsFile, Hosted, Source
from ...base.child import Raised
from ...base.search.budget import Budget
from ...folders.joined import parts_of
from ...graph.export import export
from ...graph.load import load_model
from ...graph.model import Model
from ...graph.runtime.sessions import reason_of
from ...judge.judgement import Outcome, pooled
from ..draws import Draw
from .calls import Call, calls_for
from .layers import Layer
from .parts import Parts
from .recipe import Recipe
from .search import Result
from .worker import write


class File(NamedTuple):
    path: Path
    calls: list[Call]
    codes: int
    bytes: int


class Trials:
    def __init__(self, backend: Backend, layers: Sequence[Layer], parts: Parts, place: Path, budget: Budget) -> None:
        """`place` is in a scratch folder. Every file gets its name, which external data is named after."""
        self._backend, self._model, self._layers = backend, backend.model, layers
        self._parts, self._place, self._budget = parts, place, budget
        self.source = place.parent / "float" / "model.onnx"
        self.source.parent.mkdir()
        export(self._model).save(self.source)
        self.files: dict[Recipe, File] = {}
        self.results: dict[Recipe, Result] = {}
        self.refusal: str | None = None
        self._judged: dict[Recipe, set[Draw]] = defaultdict(set)

    def _unjudged(self, recipe: Recipe) -> list[Draw]:
        return [draw for draw in self._parts.data.seen if draw not in self._judged[recipe]]

    def probe(self, recipe: Recipe) -> Result:
        """The worst over the searched data. A recipe that onnxruntime refuses has an infinite error."""
        result = self.results.get(recipe, Result(0.0, 0.0, 0))
        if result.ratio > 1 or not self._unjudged(recipe):
            return result
        self._budget.spend(enforce=bool(self.results))
        try:
            file = self.files[recipe] = self.files.get(recipe) or self._written(recipe)
            for draw in self._unjudged(recipe):
                outcome = self.outcome(file.path, draw.cases())
                self.refusal = self.refusal or (outcome.raised.reason if outcome.raised else None)
                result = Result(max(result.ratio, outcome.ratio), max(result.l2, outcome.l2), file.bytes)
            if result.ratio > 1:
                shutil.rmtree(file.path.parent)
        except Raised as refusal:
            self.refusal, result = self.refusal or reason_of(refusal), Result(float("inf"), float("inf"), 0)
        self.results[recipe], self._judged[recipe] = result, set(self._parts.data.seen)
        return result

    @property
    def settled(self) -> dict[Recipe, Result]:
        """Without those that passed before more data was added."""
        return {recipe: x for recipe, x in self.results.items() if x.ratio > 1 or not self._unjudged(recipe)}

    def smallest(self, limit: float) -> Recipe | None:
        """Of those that are within this ratio."""
        passing = [recipe for recipe, result in self.settled.items() if result.ratio <= limit]
        return min(passing, key=lambda recipe: self.results[recipe].bytes, default=None)

    def _written(self, recipe: Recipe) -> File:
        path = self._place.parent / str(self._budget.evaluations) / self._place.name
        path.parent.mkdir()
        calls = calls_for(self._model, self._layers, recipe)
        batches = self._parts.calibration if recipe.scheme == "static" else ()
        codes = write(self._backend.child, calls, self.source, path, batches)
        return File(path, calls, codes, sum(file.stat().st_size for file in path.parent.iterdir()))

    def _stored(self, path: Path, part: Model) -> Source:
        """What stands for this part of the model in a file."""
        if part is self._model:
            return path
        role = next(role for role, own in parts_of(self._model).items() if own is part)
        return export(parts_of(load_model(path, part.limits))[role])

    def outcome(self, path: Path, cases: Iterable[Case]) -> Outcome:
        @cache
        def session(part: Model) -> Hosted:
            return Hosted(self._backend.child, self._backend.deployment, lambda: self._stored(path, part))

        outcomes, rule = [], AsFile(session)
        for case in cases:
            outcomes.append(replace(case.as_deployed(self._model, rule), outputs=None))
            if outcomes[-1].raised:
                break
        return pooled(outcomes)
