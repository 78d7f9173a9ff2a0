"""The calls for scripts. Each takes paths, or a model and arrays in memory."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Unpack

from .data.dataset import DataSource
from .errors import InputError
from .export.fix import Fix
from .export.repro import Saved
from .graph.load import ModelSource
from .report import Report
from .session import Session
from .settings import Options, Settings


def analyze(model: ModelSource, data: DataSource = None, **options: Unpack[Options]) -> Report:
    """Find where the model's error starts, and why. Raises InputError on input that cannot be used."""
    return Session(model, data, Settings.of(options)).report


def save_repro(
    model: ModelSource, data: DataSource, folder: str | os.PathLike[str], **options: Unpack[Options]
) -> Saved:
    """Write a minimal subgraph that fails as the model does. Raises InputError if the model passes."""
    return Session(model, data, Settings.of(options)).save_repro(_path(folder, "folder"))


def fix(
    model: ModelSource,
    data: DataSource,
    output: str | os.PathLike[str],
    *,
    rewrite: bool = False,
    narrow_io: str | Sequence[str] = (),
    **options: Unpack[Options],
) -> Fix:
    """Write the model in `precision`, with few nodes kept wide, if it passes on this data and on other data."""
    globs = [narrow_io] if isinstance(narrow_io, str) else narrow_io
    if not (isinstance(globs, Sequence) and all(isinstance(glob, str) for glob in globs)):
        raise InputError(f"The option narrow_io takes names or globs, not {narrow_io!r:.60}.")
    return Session(model, data, Settings.of(options)).fix(_path(output, "output"), rewrite, globs)


def _path(value: str | os.PathLike[str], name: str) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise InputError(f"The {name} is a path, not {type(value).__name__}.")
    return Path(value)
