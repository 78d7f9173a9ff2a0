"""Writing the user's files whole or not at all, and never over an input or a file of another kind."""

import hashlib
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..errors import InputError

# How each kind of file that this program writes begins.
_BEGINNINGS = {
    ".json": rb'\{\s*"',
    ".html": rb"(?i)<!doctype html",
    ".npz": rb"(?s)PK\x03\x04.*\.npy",
    ".parquet": rb"PAR1",
    ".onnx": rb"(?s)\x08.{,52}bisect-prec",
}
# What these names hold, an output can replace. A model's .data file is checked along with the model.
_OUTPUT_SUFFIXES = (".json", ".html", ".htm", ".npz", ".csv", ".tsv", ".gz", ".parquet", ".data")

taken_descriptors: set[int] = set()
"""Those that an output will be written to, so that nothing else may be printed there."""


def check_writable(targets: Iterable[Path | None], inputs: Iterable[Path]) -> None:
    """Refuse before the work starts, not after it."""
    files = [path for path in targets if path]
    inputs = [path for path in inputs if path.exists()]
    for path in files:
        if path.exists() and any(path.samefile(source) for source in inputs):
            raise InputError(f"Writing {path} would overwrite an input. Choose another name.")
        if sum(_resolved(path) == _resolved(other) for other in files) > 1:
            raise InputError(f"{path} is given for two outputs. Choose another name for one.")
        if str(path) == "-":
            raise InputError("- is not a file name. To write to the standard output, give /dev/stdout.")
        if path.is_dir():
            raise InputError(f"{path} is a folder. Give a file name.")
        if (descriptor := _descriptor_of(path)) is not None:
            taken_descriptors.add(descriptor)
        if not _is_stream(path):
            with _scratch_beside(path):
                _check_replaceable(path)


def check_new_folder(folder: Path, other_outputs: Iterable[Path | None] = ()) -> None:
    target = _resolved(folder)
    for path in filter(None, other_outputs):
        if _resolved(path).is_relative_to(target):
            raise InputError(f"{path} is inside {folder}, which must stay empty until it is filled. Put it elsewhere.")
    if target.exists() and not (target.is_dir() and not any(target.iterdir())):
        raise InputError(f"{folder} already exists, and is not an empty folder. Choose another name.")
    with _scratch_beside(next(p for p in (target, *target.parents) if p.parent.exists())):
        pass


@contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """A path to write to. It, and any file written beside it, moves into place if the block succeeds."""
    with _scratch_beside(path) as scratch:
        target = path if _is_stream(path) else _resolved(path)
        yield scratch / target.name
        if _is_stream(path):
            _send(scratch / target.name, path)
            return
        if kind := _kind_of(scratch / target.name):
            _check_replaceable(target, kind)
        for file in sorted(scratch.iterdir(), key=lambda file: file.name == target.name):
            with suppress(FileNotFoundError):
                shutil.copymode(target.parent / file.name, file)
            file.replace(target.parent / file.name)


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """A folder to fill. It moves into place if the block succeeds, unless another run got there first."""
    check_new_folder(folder)
    target = _resolved(folder)
    target.parent.mkdir(parents=True, exist_ok=True)
    with _scratch_beside(folder) as scratch:
        yield scratch
        if not target.exists():
            scratch.rename(target)
            return
        # An existing folder keeps its identity. Only one run can rename its files to this name inside it.
        claim = scratch.rename(target / ".bisect-prec-filling")
        try:
            if any(path != claim for path in target.iterdir()):
                raise InputError(f"Something else filled {folder} in the meantime. Choose another name.")
            for file in list(claim.iterdir()):
                file.rename(target / file.name)
        finally:
            shutil.rmtree(claim, ignore_errors=True)


def write_atomically(path: Path, content: bytes) -> None:
    with new_file(path) as scratch:
        scratch.write_bytes(content)


def size_of(files: Iterable[Path]) -> int:
    return sum(file.stat().st_size for file in files)


def digest_of(path: Path) -> str:
    """A hash of the whole of a small file, and of 64 even slices of a large one."""
    size, piece = path.stat().st_size, 1 << 16
    digest = hashlib.sha256()
    with path.open("rb") as stream:
        for offset in (*range(0, size, max(piece, size // 64)), max(size - piece, 0)):
            stream.seek(offset)
            digest.update(stream.read(piece))
    return digest.hexdigest()[:32]


def _kind_of(path: Path) -> str | None:
    with path.open("rb") as stream:
        start = stream.read(1024)
    return next((kind for kind, beginning in _BEGINNINGS.items() if re.match(beginning, start)), None)


def _check_replaceable(path: Path, new_kind: str | None = None) -> None:
    """A file gives way only to one of its own kind or, before that is known, if it could be an output at all."""
    if not (path.exists() and path.stat().st_size):
        return
    kind, suffix = _kind_of(path), path.suffix.lower()
    if not (new_kind in (kind, suffix) if new_kind else kind or suffix in _OUTPUT_SUFFIXES):
        why = "is another kind of file" if new_kind else "bisect-prec did not write it"
        raise InputError(f"{path} exists, and {why}. Choose another name, or delete it first.")
    if not os.access(path, os.W_OK):
        raise InputError(f"{path} is read-only. Choose another name, or delete it first.")


def _resolved(path: Path) -> Path:
    resolved = Path(os.path.realpath(path))
    if any(map(os.path.islink, (resolved, *resolved.parents))):
        raise InputError(f"Cannot write {path}: its symbolic links form a loop. Choose another place.")
    return resolved


def _descriptor_of(path: Path) -> int | None:
    """The descriptor that the shell has opened on this file, as for /dev/stdout and /dev/fd/3."""
    named = [int(path.name)] if path.name.isdecimal() and path.parent.name == "fd" else []
    for descriptor in (1, 2, *named):
        with suppress(OSError, OverflowError):
            if os.path.samestat(path.stat(), os.fstat(descriptor)) and str(path) != os.devnull:
                return descriptor
    return None


def _is_stream(path: Path) -> bool:
    """It must be written to, and never replaced."""
    return path.is_char_device() or path.is_fifo() or _descriptor_of(path) is not None


def _send(file: Path, path: Path) -> None:
    """Opening the path again would lose the descriptor's position. A reader may stop early."""
    descriptor = _descriptor_of(path)
    target = path if descriptor is None else os.dup(descriptor)
    with suppress(BrokenPipeError), open(target, "wb") as stream, file.open("rb") as content:
        shutil.copyfileobj(content, stream)


@contextmanager
def _scratch_beside(path: Path) -> Iterator[Path]:
    parent = Path(tempfile.gettempdir()) if _is_stream(path) else _resolved(path).parent
    scratch = parent / f".bisect-prec-{uuid.uuid4().hex[:12]}"
    try:
        scratch.mkdir()
        yield scratch
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}. Choose another place.") from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
