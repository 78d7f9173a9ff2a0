"""How a folder wants its tokens chosen: which come first, which never, and which end the text."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..base.numerics.formats import Array
from ..folders.layout import root_of, side_file

# Far below any logit, and finite, so that differences of logits stay defined.
_BANNED = -1e9
# What makes a library choose otherwise than greedily, with the value that does not.
_NOT_GREEDY = {"num_beams": 1, "do_sample": False, "repetition_penalty": 1, "no_repeat_ngram_size": 0, "min_length": 0}


@dataclass(frozen=True)
class Generation:
    start: tuple[int | None, ...] = ()
    """What a decoder reads first, after its encoder. None is one of `languages`, which the model chooses."""
    languages: tuple[int, ...] = ()
    ends: tuple[int, ...] = ()
    banned: tuple[int, ...] = ()
    banned_first: tuple[int, ...] = ()
    ignored: tuple[str, ...] = ()

    @classmethod
    def beside(cls, model: Path | None) -> "Generation":
        if model is None:
            return cls()
        root = root_of(model)
        genai = side_file(root, "genai_config.json")
        given = side_file(root, "config.json") | _table(genai.get("model")) | _table(genai.get("search"))
        given |= side_file(root, "generation_config.json")
        words = [word for word in given.get("bad_words_ids") or () if len(_tokens(word)) == 1]
        return cls(
            start=_start(given),
            languages=_tokens(list(_table(given.get("lang_to_id")).values())),
            ends=_tokens(given.get("eos_token_id")),
            banned=_tokens(given.get("suppress_tokens")) + tuple(_tokens(word)[0] for word in words),
            banned_first=_tokens(given.get("begin_suppress_tokens")),
            ignored=tuple(name for name, plain in _NOT_GREEDY.items() if given.get(name) not in (None, plain)),
        )

    def allowed(self, logits: Array, step: int) -> Array:
        """One position's logits, in which no banned token can win."""
        banned = [token for token in self.banned + (() if step else self.banned_first) if token < len(logits)]
        if banned:
            logits = logits.astype(np.float64)
            logits[banned] = _BANNED
        return logits


def _start(given: dict[str, Any]) -> tuple[int | None, ...]:
    start: list[int | None] = [
        *(_tokens(given.get("decoder_start_token_id")) or _tokens(given.get("bos_token_id")))[:1]
    ]
    if not start:
        return ()
    start += _tokens(given.get("forced_bos_token_id"))
    language, task = given.get("language"), given.get("task")
    for pair in () if language or task else given.get("forced_decoder_ids") or ():
        if isinstance(pair, list) and len(pair) == 2 and pair[0] == len(start):
            start.append(next(iter(_tokens(pair[1])), None))
    # Whisper goes on with a language, a task, and whether it writes times.
    if (languages := _table(given.get("lang_to_id"))) and not start[1:]:
        start.append(next(iter(_tokens(languages.get(str(language), languages.get(f"<|{language}|>")))), None))
    if language or task:
        start += _tokens(_table(given.get("task_to_id")).get(str(task or "transcribe")))
    if not given.get("return_timestamps"):
        start += (token for token in _tokens(given.get("no_timestamps_token_id")) if token != start[-1])
    return tuple(token for token in start if token is not None or languages)


def _tokens(value: Any) -> tuple[int, ...]:
    """A setting may be one token, several or null."""
    items = value if isinstance(value, list) else [value]
    return tuple(item for item in items if isinstance(item, int) and 0 <= item < 1 << 31)


def _table(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
