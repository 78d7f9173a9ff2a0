"""One generated input, judged exactly as the main command would judge it."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...analysis.case import Case, Study
from ...analysis.locate.undefined import has_unexplained_nan, nothing_compared
from ...analysis.prepare import prepare
from ...base.numerics.error import as_tensor, counted_positions, distances, finite_magnitudes, ulps
from ...data.dataset import Batch, Dataset
from ...data.fit import shape_error
from ...data.generate import InputSpace
from ...errors import InputError, NodeError
from ...graph.limits import LimitError
from ...graph.model import Model, Values
from ...graph.roles import is_random
from ...judge.judgement import Outcome
from ...judge.metrics.elementwise import ELEMENTWISE
from ...settings import Settings


class Trial(NamedTuple):
    seed: int
    case: Case
    outcome: Outcome | None
    """None if float64 itself gives NaN or raises."""
    raised: str | None = None
    """By float64."""

    @property
    def badness(self) -> tuple[float, float]:
        """For sorting. Among trials that all change a label, the scores decide."""
        return (self.outcome.ratio, self.outcome.size) if self.outcome else (-1.0, -1.0)


def for_data(settings: Settings, seed: int) -> Settings:
    """The settings for an input that is given as data. The seed still drives the random operators."""
    return replace(settings, seed=seed, input_shapes={}, val_range={})


class Trials:
    def __init__(self, model: Model, dataset: Dataset, study: Study, settings: Settings) -> None:
        self.space = InputSpace(model, settings.input_shapes, settings.val_range)
        self._model, self._settings = model, settings
        self._study, self._study_seed = study, settings.seed
        self._has_random = any(map(is_random, model.nodes))
        for name, value in next(dataset.samples()).feeds.items():
            if value.shape != self.space.shapes[name] or (
                value.ndim and dataset.fixed_rows(name) not in (None, len(value))
            ):
                drawn = np.broadcast_to(0, self.space.shapes[name])
                raise shape_error(name, drawn, model, "A hunt draws one batch a seed, so make --input-shapes match.")

    def run(self, seed: int, feeds: Values | None = None) -> Trial:
        """The seed's own inputs, unless others are given."""
        feeds = self.space.draw(seed) if feeds is None else feeds
        case = Case(self._study, Batch(feeds))
        try:
            case = Case(self._study_for(seed, feeds), case.batch)
            is_undefined = has_unexplained_nan(case)
        except InputError as error:
            if not isinstance(error, LimitError) and not isinstance(error.__cause__, NodeError):
                raise
            return Trial(seed, case, None, str(error if isinstance(error, LimitError) else error.__cause__))
        return Trial(seed, case, None if is_undefined or nothing_compared(outcome := case.whole(), case) else outcome)

    def _study_for(self, seed: int, feeds: Values) -> Study:
        is_calibrated = self._study.backend.facts.precision == "int8"
        if is_calibrated or (self._has_random and seed != self._study_seed):
            settings = for_data(self._settings, seed)
            self._study = prepare(self._model, Dataset(feeds, self._model, settings), settings)
            self._study_seed = seed
        return self._study


@np.errstate(all="ignore")
def is_one_ulp(case: Case, outcome: Outcome) -> bool:
    """Whether every element that fails is within one step of the format that its output is written in."""
    if outcome.outputs is None:
        return False
    for name, judgement in outcome.judgements.items():
        if judgement.ratio <= 1:
            continue
        writer = case.model.producer.get(name)
        fmt = case.emulation.written_format(writer, writer.outputs.index(name)) if writer else None
        if fmt is None or not judgement.is_real:
            return False
        got, reference = as_tensor(outcome.outputs[name]), as_tensor(case.expected[name])
        failing = counted_positions(case.mask, reference.shape)
        if ELEMENTWISE in judgement.metrics:
            tolerance = case.judge.tolerance_for(name)
            atol = tolerance.atol_for(case.judge.bases[name].size)
            failing = failing & (distances(got, reference) > atol + tolerance.rtol * finite_magnitudes(reference))
        if (ulps(got[failing], reference[failing], fmt) > 1).any():
            return False
    return True
