"""From DATA arguments to a list of samples that are read when they are needed."""

import glob
import os
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ..errors import InputError
from ..graph.model import Model
from ..numerics.formats import Array
from ..phrases import listed
from .arrays import Sample, polygraphy_array, read_json, read_sample, read_tensor_proto


class Part(NamedTuple):
    label: str
    read: Callable[[], Sample]
    files: tuple[Path, ...] = ()


def parts_of(arguments: Sequence[str], model: Model) -> list[Part]:
    named = [_split_name(argument, model) for argument in arguments]
    if not any(named):
        return [part for argument in arguments for path in _expand(argument) for part in _parts_in(path, model)]
    if not all(named):
        raise InputError("Give every data file as NAME=file.npy, or none of them.")
    files: dict[str, list[Path]] = {}
    for name, pattern in filter(None, named):
        for path in _expand(pattern):
            files.setdefault(name, []).extend(_array_files(path) if path.is_dir() else [path])
    return _by_name(files, model)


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


def _array_files(folder: Path) -> list[Path]:
    files = [path for path in folder.glob("[!.]*") if path.suffix.lower() in (".npy", ".npz")]
    if not files:
        raise InputError(f"{folder} holds no .npy, .npz or input_N.pb files. Check the path.")
    return in_natural_order(files)


def _parts_in(path: Path, model: Model) -> list[Part]:
    if path.is_dir():
        return _parts_in_folder(path, model)
    if path.suffix.lower() != ".json":
        return [Part(str(path), partial(read_sample, path, model.limits), (path,))]
    iterations = read_json(path)
    if not (isinstance(iterations, list) and iterations and all(isinstance(i, dict) for i in iterations)):
        raise InputError(f"{path} is not a Polygraphy inputs file (--save-inputs). Use that, or an .npz file.")

    def decode(iteration: dict[str, object]) -> Sample:
        return {name: polygraphy_array(value, path, model.limits) for name, value in iteration.items()}

    return [Part(f"{path}[{i}]", partial(decode, item), (path,)) for i, item in enumerate(iterations)]


def _parts_in_folder(folder: Path, model: Model) -> list[Part]:
    if sets := in_natural_order([path for path in folder.glob("test_data_set_*") if path.is_dir()]):
        return [part for path in sets for part in _parts_in_folder(path, model)]
    if protos := numbered_protos(folder, "input"):
        return [Part(str(folder), partial(read_numbered, protos, model.graph.inputs), tuple(protos))]
    files = _array_files(folder)
    by_stem = {path.stem: [path] for path in files if path.suffix == ".npy"}
    if len(model.graph.inputs) > 1 and by_stem.keys() >= set(model.graph.inputs):
        return _by_name(by_stem, model)
    return [part for path in files for part in _parts_in(path, model)]


def numbered_protos(folder: Path, kind: str) -> list[Path]:
    return in_natural_order(list(folder.glob(f"{kind}_*.pb")))


def read_numbered(paths: Sequence[Path], names: Sequence[str]) -> Mapping[str, Array]:
    """ONNX test data goes by position, unless the tensors carry the model's own names."""
    tensors = [read_tensor_proto(path) for path in paths]
    if {name for name, _ in tensors} >= set(names):
        return dict(tensors)
    return {name: array for name, (_, array) in zip(names, tensors, strict=False)}


def _by_name(files: dict[str, list[Path]], model: Model) -> list[Part]:
    """A name with one file is shared by all samples."""
    count = max(map(len, files.values()))
    if any(len(paths) not in (1, count) for paths in files.values()):
        counts = ", ".join(f"{len(paths)} for {name}" for name, paths in files.items())
        raise InputError(f"The inputs have different numbers of files: {counts}. Give each the same number.")

    def read(paths: dict[str, Path]) -> Sample:
        return {name: _one_array(name, path, model) for name, path in paths.items()}

    rows = [{name: paths[i % len(paths)] for name, paths in files.items()} for i in range(count)]
    return [Part(", ".join(map(str, row.values())), partial(read, row), tuple(row.values())) for row in rows]


def _one_array(name: str, path: Path, model: Model) -> Array:
    sample = read_sample(path, model.limits)
    if not isinstance(sample, Mapping):
        return sample
    if name not in sample and len(sample) > 1:
        raise InputError(f"{path} has several arrays, and none is named {name}. Save that one alone.")
    return sample[name if name in sample else next(iter(sample))]
