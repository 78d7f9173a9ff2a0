"""Where `fix` writes: a file, or a folder like the one that it was given."""

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ..base.files import check_new_folder, check_writable, new_file, new_folder, size_of
from ..base.phrases import listed
from ..errors import InputError
from ..folders.layout import WHOLE, Folder
from ..folders.load import load_folder
from ..folders.save import left_out, save_folder
from ..graph.export import check_replaceable, data_file_of
from ..graph.limits import Limits
from ..graph.load import load_model
from .converted import Written


@dataclass(frozen=True)
class Output:
    path: Path
    like: Folder | None = None

    @classmethod
    def of(cls, path: Path, folder: Folder | None) -> "Output":
        """A name that ends in .onnx asks for the model alone."""
        if folder and path.suffix == ".onnx" and WHOLE not in folder.files:
            raise InputError(f"An encoder and its decoder are several files. Write a folder, as in -o {path.stem}.")
        return cls(path, None if path.suffix == ".onnx" else folder)

    @property
    def file(self) -> Path | None:
        """That of the model, if it has only one."""
        if not self.like:
            return self.path
        whole = self.like.files.get(WHOLE)
        return whole and self.path / os.path.relpath(whole, self.like.root)

    @property
    def notes(self) -> list[str]:
        others = left_out(self.like) if self.like else []
        return [f"Left out of {self.path}, as they were not tested: {listed(others)}."] if others else []

    def check(self, inputs: Iterable[Path], report: Path | None = None) -> None:
        """Refuse before the work starts. `report` is a file that will be written afterwards."""
        if self.like:
            check_writable([report], inputs)
            check_new_folder(self.path, [report])
        else:
            check_writable([self.path, data_file_of(self.path), report], inputs)
            check_replaceable(self.path)

    def bytes_of(self, file: Path, limits: Limits) -> int:
        """Of the model that is alone in its scratch folder, once it is stored here."""
        if not self.like:
            return size_of(file.parent.iterdir())
        with tempfile.TemporaryDirectory(dir=file.parent) as root:
            saved = load_folder(save_folder(load_model(file, limits), self.like, Path(root)), limits)
            return size_of(saved.files)

    @contextmanager
    def filled(self, write: Callable[[Path], Written]) -> Iterator[Written]:
        """What `write` makes, opened from the files that move into place if the block succeeds."""
        if not self.like:
            with new_file(self.path) as scratch:
                yield write(scratch)
            return
        with new_folder(self.path) as root, tempfile.TemporaryDirectory(dir=root) as aside:
            whole = write(Path(aside, "model.onnx"))
            saved = load_folder(save_folder(whole.model, self.like, root), whole.model.limits)
            yield Written(whole.path, whole.backend.for_file(saved))
