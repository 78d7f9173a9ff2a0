"""Reading arrays from one file. Nothing is ever unpickled."""

import base64
import io
import json
import math
import shlex
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from ..errors import InputError
from ..graph.limits import Limits, check_elements
from ..numerics.formats import Array

Sample = Array | Mapping[str, Array]
"""One array with no name, or arrays by name."""

_DAMAGE = (
    *(ValueError, TypeError, LookupError, AttributeError, ArithmeticError, EOFError, SyntaxError, RuntimeError),
    *(tokenize.TokenError, zipfile.BadZipFile, zlib.error, DecodeError),
)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}. Check the path.") from error
    except _DAMAGE as error:
        raise InputError(f"{path} is damaged or cut short ({error}). Save it again.") from error


def read_sample(path: Path, limits: Limits) -> Sample:
    with reading(path):
        with path.open("rb") as stream:
            start = stream.read(64)
            if start.startswith(b"\x93NUMPY"):
                stream.seek(0)
                _check_header(stream, str(path), limits)
                return np.asarray(np.load(path, mmap_mode="r"))
        if start.startswith(b"PK") and path.suffix not in (".pt", ".pth", ".xlsx"):
            return _Archive(path, limits)
        if path.suffix == ".pb" and start:
            return read_tensor_proto(path)[1]
    raise _refusal(start, path)


def read_tensor_proto(path: Path) -> tuple[str, Array]:
    with reading(path):
        tensor = onnx.TensorProto.FromString(path.read_bytes())
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            raise InputError(f"{path} keeps its values in another file. Save it with them inside.")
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
        self._members: dict[str, str] = {}
        with zipfile.ZipFile(path) as archive:
            self._members = {name[:-4]: name for name in archive.namelist() if name.endswith(".npy")}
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
    _check_header(stream, label, limits)
    stream.seek(0)
    return np.lib.format.read_array(stream, allow_pickle=False)


def _check_header(stream: IO[bytes], label: str, limits: Limits) -> None:
    major, _ = np.lib.format.read_magic(stream)
    read = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
    shape, _, dtype = read(stream)
    if dtype.hasobject:
        raise InputError(
            f"{label} holds pickled Python objects, which are never loaded. Save plain arrays: "
            "numpy.savez(file, **arrays) for a dict, and array.astype(str) for text."
        )
    check_elements(math.prod(shape) * max(1, dtype.itemsize // 8), limits, label)


def _refusal(start: bytes, path: Path) -> InputError:
    def convert(message: str, imports: str, expression: str) -> InputError:
        script = f'import sys, {imports}; numpy.save("data.npy", {expression})'
        return InputError(f"{path} {message}", shlex.join(["python", "-c", script, str(path)]))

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
    if path.suffix.lower() in (".csv", ".tsv", ".txt"):
        delimiter = {".csv": '","', ".tsv": '"\\t"'}.get(path.suffix.lower(), "None")
        load = f'numpy.loadtxt(sys.argv[1], delimiter={delimiter}, ndmin=2, encoding="utf-8-sig", skiprows=0)'
        return convert("is text. Convert it (with skiprows=1 if it has a header):", "numpy", load)
    return InputError(f"{path} is not a .npy, .npz, .pb or Polygraphy .json file. Save the data with numpy.save.")
