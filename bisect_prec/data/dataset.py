"""All the data of an analysis, as a stream of batches."""

import itertools
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from ..base.numerics.error import as_tensor
from ..base.numerics.formats import Array
from ..base.phrases import counted
from ..errors import InputError
from ..graph.model import Model, Values, declared_shape
from ..graph.program import ONCE, Program
from ..settings import Settings
from .fit import fit_sample, shape_error
from .generate import InputSpace
from .media.reader import Media
from .media.texts import MASK
from .sources import Part, parts_of, text_part

if TYPE_CHECKING:
    from .table_feeds import TableFeeds


class Frame(Protocol):
    """A DataFrame of pandas or polars, or any other table with Arrow's interface."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


PathLike = str | os.PathLike[str]
_Item = PathLike | Array | Mapping[str, Any] | Frame
DataSource = _Item | Sequence[_Item] | None


@dataclass(frozen=True, eq=False)
class Batch:
    feeds: Values
    label: str = ""
    real_rows: int | None = None
    """Set if rows were repeated to fill a fixed batch size. The ones after these do not count."""
    first_row: int = 0
    """Its place in all the data, once that has been screened."""
    program: Program = ONCE
    truth: Values | None = None
    """A library's outputs for these rows, to be judged against in place of the reference's."""

    def rows_of(self, outputs: Values) -> int | None:
        """The length of the first axis, if these outputs and at least one input agree on it."""
        if not self.program.has_rows:
            return None
        lengths = {as_tensor(value).shape[:1] for value in outputs.values()}
        length = lengths.pop() if len(lengths) == 1 else ()
        return length[0] if length and self.inputs_with(length[0]) else None

    def inputs_with(self, rows: int) -> list[str]:
        return [name for name, x in self.feeds.items() if isinstance(x, np.ndarray) and x.shape[:1] == (rows,)]


class Dataset:
    def __init__(self, source: DataSource, model: Model, settings: Settings, origin: Path | None = None) -> None:
        """`origin` is the user's model file, beside which a tokenizer or a preprocessor may lie."""
        self.model = model
        self.notes: dict[str, None] = {}
        self.group = self._checked_group(settings.group)
        sizes = settings.batch_size, *map(self.fixed_rows, model.graph.inputs)
        self._row_unit = math.lcm(self.group, *filter(None, sizes))
        self.media = Media(model, origin or model.path, settings, self._row_unit, self.note)
        self._last_table: tuple[Part, TableFeeds] | None = None
        items = [] if source is None else source if isinstance(source, list | tuple) else [source]
        paths = [os.fspath(item) for item in items if isinstance(item, str | os.PathLike)]
        self.arguments = tuple(paths) if len(paths) == len(items) else None
        """The paths as given, or None for arrays in memory."""
        self.in_memory: Sequence[Any] = () if paths else items
        if not items:
            self.parts = [self._generated(settings)]
        elif settings.input_shapes or settings.val_range:
            raise InputError("--input-shapes and --val-range are for generated inputs. Leave out them or the data.")
        elif self.arguments:
            self.parts = parts_of(self.arguments, model, self.media, self.note)
        elif all(isinstance(item, np.ndarray | Mapping) or is_frame(item) for item in items):
            self.parts = [_in_memory(item, i, len(items), self.media) for i, item in enumerate(items)]
        else:
            raise InputError("Give the data as paths, a numpy array, a DataFrame, or a dict of arrays by input name.")
        self.has_text = any(part.is_text for part in self.parts)
        if settings.chat and not (self.has_text or settings.prompt):
            self.note("--chat changed nothing, as the data is not text.")

    def _checked_group(self, group: int | None) -> int:
        """A group is judged in one batch."""
        if group is None:
            return 1
        if group < 2:
            raise InputError("--group must be at least 2.")
        if misfits := [size for name in self.model.graph.inputs if (size := self.fixed_rows(name)) and size % group]:
            raise InputError(
                f"The model takes {counted(misfits[0], 'row')} at a time, which are no whole groups of {group:,}. "
                "Export it with a free batch axis, or leave out --group."
            )
        return group

    def in_whole_groups(self, rows: int) -> int:
        return self.group * math.ceil(rows / self.group)

    def _generated(self, settings: Settings) -> Part:
        space = InputSpace(self.model, settings.input_shapes, settings.val_range)
        if space.shapes:
            self.note(
                f"No data was given, so the inputs are random (--seed {settings.seed}): {space.describe()}. "
                "Real data may behave differently."
            )
        return Part("the random inputs", lambda: [space.draw(settings.seed)])

    @property
    def files(self) -> list[Path]:
        return list(dict.fromkeys(path for part in self.parts for path in (*part.side_files, *part.files)))

    @property
    def mask(self) -> str | None:
        """The input that marks the padding which was added here."""
        return MASK if self.has_text and self.media.can_mask else None

    def note(self, text: str) -> None:
        self.notes[text] = None

    @property
    def columns(self) -> dict[str, list[str]]:
        """For data that is a table, the names of the columns that feed each input."""
        return {} if self.parts[0].table is None else self._table(self.parts[0]).columns

    def column_name(self, name: str, place: int | None) -> str:
        """What the user calls an input, or one column of it."""
        columns = self.columns.get(name, [])
        if place is None:
            return columns[0] if len(columns) == 1 else name
        return columns[place] if place < len(columns) > 1 else f"{name}[:, {place}]"

    def samples(self) -> Iterator[Batch]:
        """Each array as it is, however many rows it has. A large table comes in pieces."""
        for part in self.parts:
            for label, sample in self._labelled(part):
                feeds = fit_sample(sample, label, self.model, self.note)
                rows = max((len(x) for x in feeds.values() if isinstance(x, np.ndarray) and x.ndim), default=1)
                if rows % self.group:
                    raise InputError(
                        f"{label} leaves {counted(rows % self.group, 'row')} over from groups of {self.group:,}. "
                        "Give every group as many rows, in one file."
                    )
                yield Batch(feeds, label)

    def calls(self, batch_size: int | None) -> Iterator[Values]:
        """The inputs of every call of the model."""
        return (batch.feeds for sample in self.samples() for batch in self.split(sample, batch_size))

    def _table(self, part: Part) -> "TableFeeds":
        from .table_feeds import TableFeeds

        if self._last_table is None or self._last_table[0] is not part:
            self._last_table = part, TableFeeds(part.table, self.model, self.note)
        return self._last_table[1]

    def _labelled(self, part: Part) -> Iterator[tuple[str, Any]]:
        if part.table is None and not part.is_text:
            return _numbered(part)
        pieces = part.read() if part.is_text else self._table(part).samples(self._row_unit)
        return ((part.label, piece) for piece in pieces)

    def split(self, sample: Batch, batch_size: int | None) -> Iterator[Batch]:
        """Cut a sample into the model's fixed batch size, or else into `batch_size` rows."""
        arrays = {name: x for name, x in sample.feeds.items() if isinstance(x, np.ndarray) and x.ndim}
        fixed = {name: self.fixed_rows(name) for name in arrays}
        misfits = [name for name, x in arrays.items() if fixed[name] not in (None, len(x))]
        free = [name for name in arrays if fixed[name] is None]
        if not misfits and not (batch_size and free):
            yield sample
            return
        leader = misfits[0] if misfits else max(free, key=lambda name: len(arrays[name]))
        rows, size = len(arrays[leader]), (fixed[leader] if misfits else batch_size) or 0
        if misfits and (not rows or not size or any((len(arrays[n]), fixed[n]) != (rows, size) for n in misfits)):
            raise shape_error(leader, arrays[leader], self.model, "Give every input the same number of rows.")
        cut = [name for name in (*misfits, *free) if len(arrays[name]) == rows]
        if misfits:
            self.note(
                f"The model takes {counted(size, 'row')} at a time, so the data was cut into batches of that size."
            )
        for start in range(0, rows or 1, size):
            real = min(size, rows - start)
            padded = bool(misfits) and real < size
            chosen = start + np.arange(size) % real if padded else slice(start, start + real)
            feeds = sample.feeds | {name: arrays[name][chosen] for name in cut}
            yield Batch(feeds, sample.label, real if padded else None)

    def fixed_rows(self, name: str) -> int | None:
        first = (declared_shape(self.model.declared.get(name)) or (None,))[0]
        return first if isinstance(first, int) else None


def is_frame(item: object) -> bool:
    return hasattr(item, "__arrow_c_stream__")


def _in_memory(item: Any, position: int, count: int, media: Media) -> Part:
    label = f"sample {position}" if count > 1 else "The data"
    if is_frame(item) and media.is_text(item):
        return text_part(item, label, media)
    return Part(label, lambda: [item], (), item if is_frame(item) else None)


def _numbered(part: Part) -> Iterator[tuple[str, Any]]:
    """FILE[0], FILE[1] and so on, if it holds several samples."""
    samples = iter(part.read())
    first = list(itertools.islice(samples, 2))
    for position, sample in enumerate(itertools.chain(first, samples)):
        yield f"{part.label}[{position}]" if len(first) > 1 else part.label, sample
