"""Batches that run in steps, and the schedules that give each step its inputs."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..base.numerics.formats import Array
from ..data.dataset import Batch
from ..graph.evaluate import Run
from ..graph.model import Model, Values
from .cache import TOKENS, Decoder
from .stepped import Schedule, SteppedRun


@dataclass(frozen=True, eq=False, kw_only=True)
class Course(Batch):
    """A batch that says itself how a model runs on it. It has no independent rows."""

    counted: Array | None = None
    """The positions of the outputs that count."""
    traced: frozenset[int] | None = None
    """The steps at which nodes are measured, if not at all of them."""

    def start(self, model: Model, feeds: Values) -> Run:
        raise NotImplementedError

    def rows_of(self, outputs: Values) -> int | None:
        return None


@dataclass(frozen=True)
class Cycle:
    """The feeds hold the first state, and each other input's samples, which repeat."""

    states: Mapping[str, str]
    count: int
    part: Any = ...

    def first(self, count: int) -> "Cycle":
        return replace(self, count=count)

    def inputs(self, feeds: Values, step: int) -> Values:
        samples = ((name, x) for name, x in feeds.items() if name not in self.states)
        return {name: x[step % len(x), ...] if isinstance(x, np.ndarray) else x[step % len(x)] for name, x in samples}


@dataclass(frozen=True)
class Generation:
    """The feeds hold the prompt and the tokens after it. The first step reads the prompt, and each other one token."""

    decoder: Decoder
    count: int
    part: Any = (0, -1)
    unread: int = 0
    """The tokens at the end that these steps do not reach."""

    def first(self, count: int) -> "Generation":
        return replace(self, count=count, unread=self.unread + self.count - count)

    @property
    def states(self) -> Mapping[str, str]:
        return self.decoder.caches

    def prompt_length(self, feeds: Values) -> int:
        return int(feeds[TOKENS].shape[1]) - self.unread - self.count + 1

    def inputs(self, feeds: Values, step: int) -> Values:
        end = self.prompt_length(feeds) + step
        past = end - 1 if step else 0
        return self.decoder.inputs(feeds[TOKENS][:, past:end], past)


@dataclass(frozen=True, eq=False, kw_only=True)
class Stepped(Course):
    schedule: Schedule
    kept: Mapping[str, Mapping[int, int]] = field(default_factory=dict)
    """For each output, its rows by step."""
    whole: "Stepped | None" = None
    """If these are only the first steps, all of them."""
    blamed: int = 0
    """The culprit's step, once that is known."""

    def start(self, model: Model, feeds: Values) -> SteppedRun:
        state = {name: feeds[name] for name in self.schedule.states}
        return SteppedRun(model, state, feeds=feeds, schedule=self.schedule, kept=self.kept)

    def keeping_all(self, outputs: list[str]) -> "Stepped":
        rows = {step: step for step in range(self.schedule.count)}
        return replace(self, kept=dict.fromkeys(outputs, rows))

    def first_step(self) -> Batch:
        state = {name: self.feeds[name] for name in self.schedule.states}
        return Batch(state | self.schedule.inputs(self.feeds, 0), self.label)


@dataclass(frozen=True, eq=False, kw_only=True)
class OnePass(Course):
    """A prompt and the tokens after it in one call, which a causal model computes as it does in steps."""

    decoder: Decoder
    steps: Stepped

    @classmethod
    def of(cls, steps: Stepped, decoder: Decoder) -> "OnePass":
        tokens = steps.feeds[TOKENS]
        counted = np.arange(tokens.shape[1])[None] >= tokens.shape[1] - steps.schedule.count
        feeds = steps.feeds | decoder.inputs(tokens, 0)
        return cls(feeds, steps.label, counted=counted, decoder=decoder, steps=steps)

    def start(self, model: Model, feeds: Values) -> Run:
        # A nudged copy has other tokens, in the same positions.
        feeds = feeds | self.decoder.inputs(feeds[TOKENS], 0)
        return Run(model, dict(feeds), feeds=feeds)
