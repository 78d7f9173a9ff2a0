"""The tokenizer beside a model, to read texts and to show tokens as text."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import InputError
from ...folders.layout import root_of, side_file
from .library import present, pretrained, using_the_library

Text = str | tuple[str, str]

_VOCABULARIES = ("tokenizer.json", "vocab.*", "merges.txt", "*.spm", "*.model")
_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.*")
# A token's text can depend on those before it: its leading space, or the rest of a character.
_CONTEXT = 4
# transformers writes 1e30 where there is no limit.
_NO_LIMIT = 1 << 30


class Encoded(NamedTuple):
    ids: list[int]
    type_ids: list[int]


class Tokenizer(ABC):
    def __init__(self, root: Path) -> None:
        self.files = present(root, *_VOCABULARIES, *_SETTINGS)
        self._root, self._config = root, side_file(root, "tokenizer_config.json")
        self.pads_left = self._config.get("padding_side") == "left"
        limit = self._config.get("model_max_length")
        self.most_tokens = limit if isinstance(limit, int) and 0 < limit < _NO_LIMIT else None

    @abstractmethod
    def encode_all(self, texts: Sequence[Text], most: int | None) -> list[Encoded]:
        """Each is cut to at most so many tokens."""

    @abstractmethod
    def decode(self, tokens: Sequence[int]) -> str: ...

    @abstractmethod
    def pad_id(self) -> int: ...

    def encode(self, text: str) -> list[int]:
        return self.encode_all([text.encode(errors="replace").decode()], None)[0].ids

    def piece(self, before: Sequence[int], token: int) -> str:
        """What the token adds to the text."""
        context = list(before[-_CONTEXT:])
        old, new = (self.decode(tokens).rstrip("\ufffd") for tokens in (context, [*context, token]))
        return new[len(old) :] if new.startswith(old) else self.decode([token])


def open_tokenizer(origin: Path | None, chat: bool = False) -> Tokenizer:
    """`origin` is the model's file. The light library does where it can, as transformers takes seconds to import."""
    root = origin and root_of(origin)
    if root is None or not present(root, *_VOCABULARIES):
        raise InputError("Text needs a tokenizer.json beside the model. Put it there, or pass input_ids.")
    if chat or not (root / "tokenizer.json").is_file():
        return _OfTransformers(root, chat)
    return _OfJson(root)


class _OfJson(Tokenizer):
    def __init__(self, root: Path) -> None:
        super().__init__(root)
        self._by_limit: dict[int | None, Any] = {}
        self._cutting(None)

    def encode_all(self, texts: Sequence[Text], most: int | None) -> list[Encoded]:
        with using_the_library("tokenize the text", "Check the text and the tokenizer."):
            return [Encoded(list(x.ids), list(x.type_ids)) for x in self._cutting(most).encode_batch(list(texts))]

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._cutting(None).decode(list(tokens), skip_special_tokens=False))

    def pad_id(self) -> int:
        token = self._config.get("pad_token") or self._config.get("eos_token")
        token = token.get("content") if isinstance(token, dict) else token
        return int(self._cutting(None).token_to_id(str(token)) or 0)

    def _cutting(self, most: int | None) -> Any:
        if most in self._by_limit:
            return self._by_limit[most]
        try:
            import tokenizers
        except ImportError as error:
            raise InputError("Text needs the tokenizers package:", "pip install tokenizers") from error
        path = self._root / "tokenizer.json"
        truncation = most and {"max_length": most, "strategy": "LongestFirst", "direction": "Right", "stride": 0}
        try:
            whole = json.loads(path.read_bytes()) | {"padding": None, "truncation": truncation}
            read: Any = tokenizers.Tokenizer.from_str(json.dumps(whole))
            # From version 1.0, only a compiled tokenizer encodes.
            self._by_limit[most] = read.compile() if hasattr(read, "compile") else read
        except Exception as error:
            raise InputError(f"{path} cannot be read ({error}). Download it again.") from error
        return self._by_limit[most]


class _OfTransformers(Tokenizer):
    def __init__(self, root: Path, chat: bool) -> None:
        super().__init__(root)
        self._chat = chat
        with using_the_library(f"load the tokenizer in {root}", "Download its files again."):
            self._tokenizer = pretrained("AutoTokenizer", root)
        if chat and not self._tokenizer.chat_template:
            raise InputError(f"The tokenizer in {root} has no chat template. Leave out --chat.")

    def encode_all(self, texts: Sequence[Text], most: int | None) -> list[Encoded]:
        with using_the_library("tokenize the text", "Check the text and the tokenizer."):
            found = self._tokenizer(
                [self._as_chat(text) for text in texts] if self._chat else list(texts),
                add_special_tokens=not self._chat,  # a template has its own
                truncation=most is not None,
                max_length=most,
                return_token_type_ids=True,
            )
        return list(map(Encoded, found["input_ids"], found["token_type_ids"]))

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(map(int, tokens)), skip_special_tokens=False))

    def pad_id(self) -> int:
        return int(self._tokenizer.pad_token_id or 0)

    def _as_chat(self, text: Text) -> str:
        if not isinstance(text, str):
            raise InputError("--chat takes one prompt in each row, and the table has pairs. Keep one column.")
        messages = [{"role": "user", "content": text}]
        return str(self._tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False))
