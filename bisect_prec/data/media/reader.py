"""Which files a model takes as text, images or audio, and their samples by its input names."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from ...errors import InputError
from ...folders.layout import root_of
from ...graph.model import Model, Values
from ...settings import Settings
from ..arrays import table_format
from ..fit import Note
from .signals import AUDIO, IMAGES, Signals, preprocessor_files
from .texts import MASK, TOKENS, batches, encoded, fixed_length, read_lines, read_rows
from .tokenizer import Encoded, Tokenizer, open_tokenizer

_TEXTS_IN_A_BATCH = 8
# The data is read once for each pass over it.
_REMEMBERED_FILES = 64


class Media:
    def __init__(self, model: Model, origin: Path | None, settings: Settings, row_unit: int, note: Note) -> None:
        """`origin` is the user's model file. A batch of texts has a multiple of `row_unit` rows."""
        self._model, self._origin, self._chat, self._note = model, origin, settings.chat, note
        self._has_groups = bool(settings.group)
        self._rows = row_unit if settings.batch_size else row_unit * math.ceil(_TEXTS_IN_A_BATCH / row_unit)
        self._root = origin and root_of(origin)
        self._encoded: dict[str, list[Encoded]] = {}
        self.signal = lru_cache(_REMEMBERED_FILES)(self._signal)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return open_tokenizer(self._origin, self._chat)

    @cached_property
    def preprocessor_files(self) -> list[Path]:
        return preprocessor_files(self._root) if self._root else []

    @property
    def takes_tokens(self) -> bool:
        return TOKENS in self._model.graph.inputs

    @property
    def takes_strings(self) -> bool:
        return [self._model.types[name] for name in self._model.graph.inputs] == [TensorProto.STRING]

    @property
    def can_mask(self) -> bool:
        """A decoder's mask is among the inputs that it fills in itself, so its texts run one by one."""
        return MASK in self._model.graph.inputs

    def is_text(self, source: Path | Any) -> bool:
        """For a model of tokens, so is any table that does not hold them."""
        if isinstance(source, Path) and not table_format(source):
            return source.suffix.lower() == ".txt" and (self.takes_tokens or self.takes_strings)
        if not self.takes_tokens:
            return False
        from ..tables import Table

        table = Table(source)
        if any(name.casefold().startswith(TOKENS) for name in table.names):
            return False
        return any(column.is_text() for column in next(table.pieces(range(len(table.names)), 100)))

    def texts(self, source: Path | Any, label: str, in_one_batch: bool = False) -> Iterator[Values]:
        model = self._model
        if self.takes_strings:
            yield {model.graph.inputs[0]: np.array(read_lines(source, self._note), object)}
            return
        if label not in self._encoded:
            is_lines = isinstance(source, Path) and not table_format(source)
            texts = read_lines(source, self._note) if is_lines else read_rows(source, self._note)
            self._encoded[label] = encoded(texts, label, self.tokenizer, model, self._note)
        size = self._rows if self.can_mask or fixed_length(model) else 1
        size = len(self._encoded[label]) if in_one_batch else size
        if self._has_groups and size == 1:
            raise InputError(f"--group needs texts in batches, which this model cannot mask with {MASK}. Leave it out.")
        yield from map(self._by_input, batches(self._encoded[label], size, self.tokenizer, model))

    @cached_property
    def _signals(self) -> Signals:
        if not (self._root and self.preprocessor_files):
            raise InputError(
                "Images and audio need a preprocessor_config.json beside the model. Put it there, or pass arrays."
            )
        return Signals(self._root, self._note)

    def _signal(self, path: Path) -> Sequence[Values]:
        return [self._by_input(self._signals.read(path, self.can_mask and not self.takes_tokens))]

    def _by_input(self, arrays: Values) -> Values:
        """A model's only input takes the main array, whatever its name."""
        model, inputs = self._model, self._model.graph.inputs
        if len(inputs) == 1 and inputs[0] not in arrays:
            arrays = {inputs[0]: next(iter(arrays.values()))}
        feeds = {}
        for name in filter(arrays.__contains__, inputs):
            is_whole = arrays[name].dtype.kind in "iub"
            dtype = helper.tensor_dtype_to_np_dtype(model.types[name]) if is_whole else arrays[name].dtype
            feeds[name] = arrays[name].astype(dtype, copy=False)
        return feeds


def is_signal(path: Path) -> bool:
    return path.suffix.lower() in (*IMAGES, *AUDIO)
