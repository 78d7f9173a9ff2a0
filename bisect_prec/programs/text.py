"""The tokenizer beside a model, to read prompts and to show tokens as text."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..errors import InputError

# A token's text can depend on those before it: its leading space, or the rest of a character.
_CONTEXT = 4


class Tokenizer:
    def __init__(self, model_path: Path | None) -> None:
        """Hubs keep the models in a folder onnx/, below the tokenizer."""
        folders = [model_path.absolute().parent] if model_path else []
        folders += [folder.parent for folder in folders if folder.name == "onnx"]
        found = [path for folder in folders if (path := folder / "tokenizer.json").is_file()]
        if not found:
            raise InputError("--prompt needs a tokenizer.json beside the model. Put it there, or pass input_ids.")
        try:
            import tokenizers
        except ImportError as error:
            raise InputError("--prompt needs the tokenizers package:", "pip install tokenizers") from error
        self.path = found[0]
        try:
            whole = json.loads(self.path.read_bytes()) | {"padding": None, "truncation": None}
            read: Any = tokenizers.Tokenizer.from_str(json.dumps(whole))
            # From version 1.0, only a compiled tokenizer encodes.
            self._tokenizer = read.compile() if hasattr(read, "compile") else read
        except Exception as error:
            raise InputError(f"{self.path} cannot be read ({error}). Download it again.") from error

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text.encode(errors="replace").decode()).ids)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(tokens), skip_special_tokens=False))

    def piece(self, before: Sequence[int], token: int) -> str:
        """What the token adds to the text."""
        context = list(before[-_CONTEXT:])
        old, new = (self.decode(tokens).rstrip("\ufffd") for tokens in (context, [*context, token]))
        return new[len(old) :] if new.startswith(old) else self.decode([token])
