"""Decoding with a cache, and the same tokens in one pass."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from ..base.numerics.formats import Array
from ..base.phrases import shape_text
from ..errors import InputError
from ..graph.evaluate import Rule, Run
from ..graph.model import Model, Values
from ..graph.program import Program
from .cache import TOKENS, Decoder
from .generation import Generation
from .stepped import Stepped


@dataclass(frozen=True, eq=False, kw_only=True)
class Generating(Stepped):
    """The feeds hold the prompt and the tokens after it. The first step reads the prompt, and each other one token."""

    generation: Generation
    logits: str
    tokens: str = TOKENS
    """Their name in the feeds."""
    unread: int = 0
    """The tokens at the end that these steps do not reach."""

    part: ClassVar[Any] = (0, -1)

    def first(self, count: int) -> Self:
        return replace(super().first(count), unread=self.unread + self.count - count)

    def prompt_length(self, feeds: Values) -> int:
        return int(feeds[self.tokens].shape[1]) - self.unread - self.count + 1

    def read_by(self, feeds: Values, step: int) -> Array:
        """All the tokens that this step and those before it read."""
        return np.asarray(feeds[self.tokens][:, : self.prompt_length(feeds) + step])

    def with_room(self, feeds: Values) -> Values:
        """Feeds that hold only a prompt, with room for the tokens that a first run will choose."""
        return feeds | {self.tokens: np.pad(feeds[self.tokens], ((0, 0), (0, self.count - 1)))}

    def choice(self, step: int, outputs: Values) -> int:
        logits = outputs[self.logits]
        if np.ndim(logits) != 3 or logits.shape[2] < 2:
            raise InputError(
                f"--decode needs logits as [batch, tokens, vocabulary], and {self.logits} is "
                f"{shape_text(np.shape(logits))}. Export the model with its language head."
            )
        return int(self.generation.allowed(logits[0, -1], step).argmax())

    def follow(self, feeds: Values, step: int, outputs: Values) -> bool:
        """The reference's best token becomes every side's next input."""
        token = self.choice(step, outputs)
        if step + 1 < self.count:
            feeds[self.tokens][0, self.prompt_length(feeds) + step] = token
        return token not in self.generation.ends

    def ended(self, feeds: Values, count: int) -> tuple[Values, Self]:
        return feeds | {self.tokens: self.read_by(feeds, count - 1)}, replace(self, count=count)

    def generate(self, model: Model, feeds: Values, rule: Rule, most: int) -> Iterator[int]:
        """What a side writes from the same prompt when it reads its own tokens, while its logits choose one."""
        program = replace(self, count=most, unread=0, kept={})
        run = program.start(model, program.with_room(feeds | {self.tokens: self.read_by(feeds, 0)}))
        for step in range(most):
            run.call_unwatched(rule)
            if np.isnan(run.last[self.logits][0, -1]).any():
                return
            yield self.choice(step, run.last)
            if not program.follow(run.feeds, step, run.last):
                return

    def mask_at(self, feeds: Values, mask: str, steps: object) -> None:
        """A prompt has lost its padding already."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Decoding(Generating):
    """By one model with a cache."""

    decoder: Decoder

    @property
    def states(self) -> Mapping[str, str]:
        return self.decoder.caches

    def inputs(self, feeds: Values, step: int) -> Values:
        tokens = self.read_by(feeds, step)
        past = tokens.shape[1] - 1 if step else 0
        return self.decoder.inputs(tokens[:, past:], past)


@dataclass(frozen=True, eq=False, kw_only=True)
class OnePass(Program):
    """A prompt and the tokens after it in one call, which a causal model computes as it does in steps."""

    steps: Decoding

    @property
    def states(self) -> Mapping[str, str]:
        return self.steps.states

    @property
    def has_rows(self) -> bool:
        return False

    def start(self, model: Model, feeds: Values) -> Run:
        return Run(model, feeds | self.steps.decoder.inputs(feeds[TOKENS], 0))

    def counted(self, feeds: Values, mask: str | None) -> Array:
        length = feeds[TOKENS].shape[1]
        return np.arange(length)[None] >= length - self.steps.count

    @property
    def in_full(self) -> Program:
        return self.steps

    def outputs_in_full(self, outputs: Values) -> Values:
        return {name: outputs[name][0, -self.steps.count :].copy() for name in self.steps.kept if name in outputs}
