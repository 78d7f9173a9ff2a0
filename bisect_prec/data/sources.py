"""From DATA arguments to a list of samples that are read when they are needed."""

import glob
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ..base.numerics.formats import Array
from ..base.phrases import listed
from ..errors import InputError
from ..graph.model import Model
from .arrays import Sample, polygraphy_array, read_json, read_proto, read_sample, read_samples, table_format
from .fit import Note
from .media.reader import Media, is_signal

_ARRAY_SUFFIXES = (".npy", ".npz")


class Part(NamedTuple):
    label: str
    read: Callable[[], Iterable[Sample]]
    files: tuple[Path, ...] = ()
    table: Path | Any = None
    """A table's file or DataFrame, which is read in place of `read`."""
    is_text: bool = False
    """Then its samples are the batches of one list of rows."""
    side_files: tuple[Path, ...] = ()
    """Those of the tokenizer or the preprocessor."""


def text_part(source: Path | Any, label: str, media: Media) -> Part:
    files = (source,) if isinstance(source, Path) else ()
    side_files = tuple(media.tokenizer.files) if media.takes_tokens else ()
    return Part(label, partial(media.texts, source, label), files, is_text=True, side_files=side_files)


def parts_of(arguments: Sequence[str], model: Model, media: Media, note: Note) -> list[Part]:
    named = [_split_name(argument, model) for argument in arguments]
    if any(named) and not all(named):
        raise InputError("Give every data file as NAME=file.npy, or none of them.")
    files: dict[str, list[Path]] = {}
    parts, folders = [], []
    for argument, pair in zip(arguments, named, strict=True):
        name, pattern = pair or ("", argument)
        for path in _expand(pattern):
            if path.is_dir():
                folders.append(path)
            found = _parts_in_folder(path, model, media) if path.is_dir() else [_part_of(path, model, media)]
            if not found:
                raise InputError(
                    f"{path} holds no .npy, .npz, input_N.pb, .json or table files. Check the path. "
                    "Images and audio need a preprocessor_config.json beside the model."
                )
            parts += found
            files.setdefault(name, []).extend(file for part in found for file in part.files)
    parts = _by_name(files, model) if any(named) else _with_their_texts(parts, media)
    read = {file for part in parts for file in part.files}
    if left := [path for folder in folders for path in _left_in(folder, read, media)]:
        note(f"Not read: {listed(left)}. To add them, give them as DATA too.")
    return parts


def _with_their_texts(parts: list[Part], media: Media) -> list[Part]:
    """A model of both, such as CLIP, compares each image or sound with all the texts."""
    signals = [part for part in parts if any(map(is_signal, part.files))]
    texts = [part for part in parts if part.is_text]
    if not (signals and media.takes_tokens):
        return parts
    if len(texts) != 1 or len(signals) + 1 < len(parts):
        raise InputError("The model takes text. Give one file of texts, beside any images or audio that it takes too.")
    (text,) = texts

    def read(signal: Part) -> list[Sample]:
        tokens = next(media.texts(text.files[0], text.label, in_one_batch=True))
        return [{**tokens, **arrays} for arrays in media.signal(signal.files[0])]

    side_files = (*text.side_files, *signals[0].side_files)
    return [Part(x.label, partial(read, x), (*text.files, *x.files), side_files=side_files) for x in signals]


def _split_name(argument: str, model: Model) -> tuple[str, str] | None:
    if "=" not in argument or os.path.exists(argument):
        return None
    inputs = [*model.graph.inputs, *model.overridable]
    for name in sorted(inputs, key=len, reverse=True):
        if argument.startswith(f"{name}="):
            return name, os.path.expanduser(argument[len(name) + 1 :])
    if glob.glob(argument):
        return None
    raise InputError(f"The model has no input {argument.partition('=')[0]}. It has {listed(inputs, 12)}.")


def _expand(argument: str) -> list[Path]:
    if os.path.exists(argument):
        return [Path(argument)]
    matches = in_natural_order([Path(match) for match in glob.glob(argument, recursive=True)])
    if not matches:
        raise InputError(f"There is no data file {argument}. Check the path.")
    return matches


def in_natural_order(paths: list[Path]) -> list[Path]:
    """sample_2 before sample_10."""
    return sorted(paths, key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path)))


def _part_of(path: Path, model: Model, media: Media) -> Part:
    if is_signal(path):
        return Part(str(path), partial(media.signal, path), (path,), side_files=tuple(media.preprocessor_files))
    if media.is_text(path):
        return text_part(path, str(path), media)
    if table_format(path):
        return Part(str(path), list, (path,), table=path)
    if path.suffix.lower() == ".json":
        return Part(str(path), partial(_iterations, path, model), (path,))
    declared = model.declared.get(next(iter(model.graph.inputs), ""))
    return Part(str(path), partial(read_samples, path, model.limits, declared), (path,))


def _iterations(path: Path, model: Model) -> Iterator[Sample]:
    """Polygraphy saves a list of them in one file, or each in a file of its own."""
    content = read_json(path)
    iterations = content if isinstance(content, list) else [content]
    if not (iterations and all(isinstance(i, dict) and "polygraphy_class" not in i for i in iterations)):
        raise InputError(f"{path} is not a Polygraphy inputs file (--save-inputs). Use that, or an .npz file.")
    for iteration in iterations:
        yield {name: polygraphy_array(value, path, model.limits) for name, value in iteration.items()}


def _entries(folder: Path) -> list[Path]:
    """Without hidden ones, and without links that lead back to a folder above."""
    above = [path for path in (folder, *folder.absolute().parents) if path.exists()]
    return in_natural_order([p for p in folder.glob("[!.]*") if not (p.is_dir() and any(map(p.samefile, above)))])


def _rank(path: Path, media: Media) -> int | None:
    """A folder is read for its best kind of file: a table or a .json beside arrays is more likely their labels."""
    suffix = path.suffix.lower()
    kinds = [
        suffix in _ARRAY_SUFFIXES,
        is_signal(path) and bool(media.preprocessor_files),
        bool(table_format(path)),
        suffix == ".txt" and media.is_text(path),
        suffix == ".json",
    ]
    return kinds.index(True) if any(kinds) and not path.is_dir() else None


def _parts_in_folder(folder: Path, model: Model, media: Media) -> list[Part]:
    entries = _entries(folder)
    if sets := [path for path in entries if path.match("test_data_set_*") and path.is_dir()]:
        return [part for path in sets for part in _parts_in_folder(path, model, media)]
    if protos := numbered_protos(folder, "input"):
        return [Part(str(folder), lambda: [_read_numbered(protos, model)], tuple(protos))]
    ranks = {path: rank for path in entries if (rank := _rank(path, media)) is not None}
    best = min(ranks.values(), default=None)
    files = [path for path, rank in ranks.items() if rank == best]
    by_stem = {path.stem: [path] for path in files if path.suffix == ".npy"}
    if len(model.graph.inputs) > 1 and by_stem.keys() >= set(model.graph.inputs):
        return _by_name(by_stem, model)
    folders = [path for path in entries if path.is_dir() and best != 0]
    below = [part for path in folders for part in _parts_in_folder(path, model, media)]
    if files and is_signal(files[0]):
        return [*(_part_of(path, model, media) for path in files), *(p for p in below if is_signal(p.files[0]))]
    return below or [_part_of(path, model, media) for path in files]


def _left_in(folder: Path, read: set[Path], media: Media) -> Iterator[Path]:
    for path in _entries(folder):
        if path.is_dir():
            yield from _left_in(path, read, media)
        elif path not in read and (_rank(path, media) is not None or path.match("input_*.pb")):
            yield path


def numbered_protos(folder: Path, kind: str) -> list[Path]:
    return in_natural_order(list(folder.glob(f"{kind}_*.pb")))


def _read_numbered(paths: Sequence[Path], model: Model) -> Mapping[str, Array]:
    """ONNX test data goes by position, unless the tensors carry the model's own names."""
    names = model.graph.inputs
    declared = dict(enumerate(map(model.declared.get, names)))
    tensors = [read_proto(path, declared.get(position)) for position, path in enumerate(paths)]
    if {name for name, _ in tensors} >= set(names):
        return dict(tensors)
    keys = [*names, *(path.name for path in paths[len(names) :])]
    return {key: value for key, (_, value) in zip(keys, tensors, strict=False)}


def _by_name(files: dict[str, list[Path]], model: Model) -> list[Part]:
    """A name with one file is shared by all samples."""
    count = max(map(len, files.values()))
    if any(len(paths) not in (1, count) for paths in files.values()):
        counts = ", ".join(f"{len(paths)} for {name}" for name, paths in files.items())
        raise InputError(f"The inputs have different numbers of files: {counts}. Give each the same number.")

    def read(paths: dict[str, Path]) -> list[Sample]:
        return [{name: _one_array(name, path, model) for name, path in paths.items()}]

    rows = [{name: paths[i % len(paths)] for name, paths in files.items()} for i in range(count)]
    return [Part(", ".join(map(str, row.values())), partial(read, row), tuple(row.values())) for row in rows]


def _one_array(name: str, path: Path, model: Model) -> Array:
    if table_format(path):
        raise InputError(f"{path} is a table, whose columns name the inputs. Give it without {name}=.")
    sample = read_sample(path, model.limits, model.declared.get(name))
    if not isinstance(sample, Mapping):
        return sample
    if name not in sample and len(sample) > 1:
        raise InputError(f"{path} has several arrays, and none is named {name}. Save that one alone.")
    return sample[name if name in sample else next(iter(sample))]
