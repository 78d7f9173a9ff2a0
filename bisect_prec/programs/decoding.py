"""Decoding with a cache, and the same tokens in one pass."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from ..base.numerics.formats import Array
from ..base.phrases import shape_text
from ..errors import InputError
from ..graph.evaluate import Run
from ..graph.model import Model, Values
from ..graph.program import Program
from .cache import TOKENS, Decoder
from .stepped import Stepped


@dataclass(frozen=True, eq=False, kw_only=True)
class Decoding(Stepped):
    """The feeds hold the prompt and the tokens after it. The first step reads the prompt, and each other one token."""

    decoder: Decoder
    unread: int = 0
    """The tokens at the end that these steps do not reach."""

    part: ClassVar[Any] = (0, -1)

    @property
    def states(self) -> Mapping[str, str]:
        return self.decoder.caches

    def first(self, count: int) -> Self:
        return replace(super().first(count), unread=self.unread + self.count - count)

    def prompt_length(self, feeds: Values) -> int:
        return int(feeds[TOKENS].shape[1]) - self.unread - self.count + 1

    def inputs(self, feeds: Values, step: int) -> Values:
        end = self.prompt_length(feeds) + step
        past = end - 1 if step else 0
        return self.decoder.inputs(feeds[TOKENS][:, past:end], past)

    def follow(self, feeds: Values, step: int, outputs: Values) -> None:
        """The reference's best token becomes every side's next input."""
        logits = outputs[self.decoder.logits]
        if np.ndim(logits) != 3 or logits.shape[2] < 2:
            raise InputError(
                f"--decode needs logits as [batch, tokens, vocabulary], and {self.decoder.logits} is "
                f"{shape_text(np.shape(logits))}. Export the model with its language head."
            )
        if step + 1 < self.count:
            feeds[TOKENS][0, self.prompt_length(feeds) + step] = logits[0, -1].argmax()

    def mask_at(self, feeds: Values, mask: str, steps: object) -> None:
        """A prompt has lost its padding already."""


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
        return {name: outputs[name][0, -self.steps.count :] for name in self.steps.kept if name in outputs}
