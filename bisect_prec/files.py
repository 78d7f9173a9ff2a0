"""Writing the user's files whole or not at all, and never over an input."""

import hashlib
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from .errors import InputError


def check_writable(targets: Iterable[Path | None], inputs: Iterable[Path]) -> None:
    """Refuse before the work starts, not after it."""
    files = [path for path in targets if path]
    inputs = [path for path in inputs if path.exists()]
    for path in files:
        if path.exists() and any(path.samefile(source) for source in inputs):
            raise InputError(f"Writing {path} would overwrite an input. Choose another name.")
        if sum(path.resolve() == other.resolve() for other in files) > 1:
            raise InputError(f"{path} is given for two outputs. Choose another name for one.")
        if str(path) == "-":
            raise InputError("- is not a file name. To write to the standard output, give /dev/stdout.")
        if path.is_dir():
            raise InputError(f"{path} is a folder. Give a file name.")
        if not _is_stream(path):
            with _scratch_beside(path):
                pass


def check_new_folder(folder: Path, other_outputs: Iterable[Path | None] = ()) -> None:
    for path in filter(None, other_outputs):
        if path.resolve().is_relative_to(folder.resolve()):
            raise InputError(f"{path} is inside {folder}, which must stay empty until it is filled. Put it elsewhere.")
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise InputError(f"{folder} already exists, and is not an empty folder. Choose another name.")
    with _scratch_beside(next(p for p in (folder.absolute(), *folder.absolute().parents) if p.parent.exists())):
        pass


@contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """A path to write to. It, and any file written beside it, moves into place if the block succeeds."""
    with _scratch_beside(path) as scratch:
        target = path if _is_stream(path) else path.resolve()
        yield scratch / target.name
        if _is_stream(path):
            path.write_bytes((scratch / target.name).read_bytes())
            return
        for file in sorted(scratch.iterdir(), key=lambda file: file.name == target.name):
            file.replace(target.parent / file.name)


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """A folder to fill. It moves into place if the block succeeds."""
    check_new_folder(folder)
    folder.absolute().parent.mkdir(parents=True, exist_ok=True)
    with _scratch_beside(folder) as scratch:
        yield scratch
        if folder.exists():
            for file in list(scratch.iterdir()):
                file.rename(folder / file.name)
        else:
            scratch.rename(folder)


def write_atomically(path: Path, content: bytes) -> None:
    with new_file(path) as scratch:
        scratch.write_bytes(content)


def digest_of(path: Path) -> str:
    """A hash of the whole of a small file, and of 64 even slices of a large one."""
    size, piece = path.stat().st_size, 1 << 16
    digest = hashlib.sha256()
    with path.open("rb") as stream:
        for offset in (*range(0, size, max(piece, size // 64)), max(size - piece, 0)):
            stream.seek(offset)
            digest.update(stream.read(piece))
    return digest.hexdigest()[:32]


def _is_stream(path: Path) -> bool:
    """Such as /dev/stdout, which must be written to and never replaced."""
    return path.is_char_device() or path.is_fifo()


@contextmanager
def _scratch_beside(path: Path) -> Iterator[Path]:
    parent = Path(tempfile.gettempdir()) if _is_stream(path) else path.resolve().parent
    scratch = parent / f".bisect-prec-{uuid.uuid4().hex[:12]}"
    try:
        scratch.mkdir()
        yield scratch
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}. Choose another place.") from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
