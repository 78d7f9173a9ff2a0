"""Reading arrays from one file. Nothing is ever unpickled."""

import base64
import io
import itertools
import json
import math
import re
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any
from urllib.parse import unquote

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message

from ..base.numerics.formats import Array
from ..base.phrases import command
from ..errors import InputError
from ..graph.limits import Limits, check_elements
from ..graph.mapping import array_in_file

Sample = Array | Mapping[str, Array]
"""One array with no name, or arrays by name."""

_DAMAGE = (
    *(ValueError, TypeError, LookupError, AttributeError, ArithmeticError, EOFError, SyntaxError, RuntimeError),
    *(tokenize.TokenError, zipfile.BadZipFile, zlib.error, DecodeError),
)
_NPY_MAGIC = b"\x93NUMPY"
# What would lead out of the folder that an archive is unpacked in, or would read as such an escape.
_UNSAFE_IN_ARCHIVE = re.compile(r"^/|(?<![^/])\.\.(?![^/])|[\\\x00-\x1f]|(?<=^[A-Za-z]):(?=/|\.\.)|%(?=[0-7][0-9A-F])")
_CONTAINERS: dict[str, tuple[Any, Any]] = {
    "sequence_type": (onnx.SequenceProto, onnx.numpy_helper.to_list),
    "optional_type": (onnx.OptionalProto, onnx.numpy_helper.to_optional),
    "map_type": (onnx.MapProto, onnx.numpy_helper.to_dict),
}


def table_format(path: Path) -> str | None:
    """The suffix alone says whether a file is a table, and how it is separated."""
    found = re.search(r"(\.[ct]sv)(?:\.gz)?$|(\.parquet)$", path.name.lower())
    return found and (found[1] or found[2])


def member_name(name: str) -> str:
    """An array's name inside an .npz file, where `../up` is `%2E%2E/up`."""
    return _UNSAFE_IN_ARCHIVE.sub(lambda found: "".join(f"%{ord(letter):02X}" for letter in found[0]), name)


def _array_name(member: str) -> str:
    return unquote(member) if member_name(unquote(member)) == member else member


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}. Check the path.") from error
    except _DAMAGE as error:
        raise InputError(f"{path} is damaged or cut short ({error}). Save it again.") from error


def read_samples(path: Path, limits: Limits, declared: onnx.TypeProto | None = None) -> Iterator[Sample]:
    """Several, if numpy.save was called more than once on one open file. `declared` is what a .pb file holds."""
    with reading(path):
        with path.open("rb") as stream:
            start = stream.read(64)
        if start.startswith(_NPY_MAGIC):
            yield from _saved_in_turn(path, limits)
        elif start.startswith(b"PK") and path.suffix not in (".pt", ".pth", ".xlsx", ".ods"):
            yield _Archive(path, limits)
        elif path.suffix == ".pb" and start:
            yield read_proto(path, declared)[1]
        else:
            raise _refusal(start, path)


def read_sample(path: Path, limits: Limits, declared: onnx.TypeProto | None = None) -> Sample:
    first, *more = itertools.islice(read_samples(path, limits, declared), 2)
    if more:
        raise InputError(f"{path} holds several arrays, one after another. Save each in its own file, or in an .npz.")
    return first


def _saved_in_turn(path: Path, limits: Limits) -> Iterator[Array]:
    with path.open("rb") as stream:
        while stream.read(len(_NPY_MAGIC)) == _NPY_MAGIC:
            stream.seek(-len(_NPY_MAGIC), io.SEEK_CUR)
            shape, is_fortran, dtype = _read_header(stream, str(path), limits)
            array = array_in_file(path, stream.tell(), shape, dtype, "F" if is_fortran else "C")
            stream.seek(array.nbytes, io.SEEK_CUR)
            yield array


def read_proto(path: Path, declared: onnx.TypeProto | None) -> tuple[str, Any]:
    """A name and a value. The bytes do not say whether they are a tensor or a container, so the model must."""
    kind = declared.WhichOneof("value") if declared else None
    if kind not in _CONTAINERS:
        return read_tensor_proto(path)
    message, decode = _CONTAINERS[kind]
    with reading(path):
        proto = message.FromString(path.read_bytes())
        _check_inside(proto, path)
        return proto.name, decode(proto)


def _check_inside(proto: Any, path: Path) -> None:
    if isinstance(proto, onnx.TensorProto) and proto.data_location == onnx.TensorProto.EXTERNAL:
        raise InputError(f"{path} keeps its values in another file. Save it with them inside.")
    for field, value in proto.ListFields():
        if field.message_type:
            for part in [value] if isinstance(value, Message) else value:
                _check_inside(part, path)


def read_tensor_proto(path: Path) -> tuple[str, Array]:
    with reading(path):
        tensor = onnx.TensorProto.FromString(path.read_bytes())
        _check_inside(tensor, path)
        return tensor.name, onnx.numpy_helper.to_array(tensor)


def read_json(path: Path) -> Any:
    with reading(path):
        return json.loads(path.read_bytes())


def polygraphy_array(encoded: Any, path: Path, limits: Limits) -> Array:
    """Polygraphy writes an array as the base64 of its .npy file."""
    with reading(path):
        if not (isinstance(encoded, dict) and encoded.get("polygraphy_class") == "ndarray"):
            raise InputError(f"{path} does not hold numpy arrays as Polygraphy saves them. Use an .npz file.")
        return _read_npy(io.BytesIO(base64.b64decode(encoded["array"])), str(path), limits)


class _Archive(Mapping[str, Array]):
    """An .npz file. Only the arrays that are asked for are expanded."""

    def __init__(self, path: Path, limits: Limits) -> None:
        self._path, self._limits = path, limits
        with zipfile.ZipFile(path) as archive:
            self._members = {_array_name(name[:-4]): name for name in archive.namelist() if name.endswith(".npy")}
        if not self._members:
            raise InputError(f"{path} holds no arrays. Save them with numpy.savez(file, NAME=array).")

    def __getitem__(self, key: str) -> Array:
        member = self._members[key]
        with reading(self._path), zipfile.ZipFile(self._path) as archive, archive.open(member) as stream:
            return _read_npy(stream, f"{key} in {self._path}", self._limits)

    def __contains__(self, key: object) -> bool:
        return key in self._members

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)


def _read_npy(stream: IO[bytes], label: str, limits: Limits) -> Array:
    _read_header(stream, label, limits)
    stream.seek(0)
    return np.lib.format.read_array(stream, allow_pickle=False)


def _read_header(stream: IO[bytes], label: str, limits: Limits) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    major, _ = np.lib.format.read_magic(stream)
    read = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
    shape, is_fortran, dtype = read(stream)
    if dtype.hasobject:
        raise InputError(
            f"{label} holds pickled Python objects, which are never loaded. Save plain arrays: "
            "numpy.savez(file, **arrays) for a dict, and array.astype(str) for text."
        )
    check_elements(math.prod(shape) * max(1, dtype.itemsize // 8), limits, label)
    return shape, is_fortran, dtype


def _refusal(start: bytes, path: Path) -> InputError:
    def convert(message: str, imports: str, expression: str) -> InputError:
        script = f'import sys, {imports}; numpy.save("data.npy", {expression})'
        return InputError(f"{path} {message}", command(["python", "-c", script, str(path)]))

    if not start:
        return InputError(f"{path} is empty. Save the data again.")
    if start.startswith(b"version https://git-lfs"):
        return InputError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    if path.suffix == ".onnx":
        return InputError(f"{path} is a model, not data. The order is: bisect-prec MODEL DATA.")
    if path.suffix in (".pt", ".pth"):
        return convert("is a PyTorch file. If you trust it, convert it:", "numpy, torch", "torch.load(sys.argv[1])")
    if start.startswith(b"\x80") or path.suffix in (".pkl", ".pickle"):
        load = 'pickle.load(open(sys.argv[1], "rb"))'
        return convert("is a pickle, which is never loaded. If you trust it, convert it:", "numpy, pickle", load)
    if path.suffix.lower() in (".xlsx", ".xls", ".ods"):
        return InputError(f"{path} is a workbook. Save its sheet as CSV UTF-8.")
    if path.suffix.lower() in (".m4a", ".aac", ".mp4", ".wma", ".heic"):
        return InputError(f"{path} is in a format that cannot be read. Save audio as WAV, and an image as JPEG.")
    if path.suffix.lower() == ".txt":
        load = 'numpy.loadtxt(sys.argv[1], ndmin=2, encoding="utf-8-sig")'
        advice = "If it is a table with a header, name it .csv or .tsv. Or convert it:"
        return convert(f"is text, and the model takes no input_ids. {advice}", "numpy", load)
    return InputError(
        f"{path} is not a .npy, .npz, .csv, .tsv, .parquet, .pb or Polygraphy .json file, nor a known kind of image "
        "or audio. Save the data as one."
    )
