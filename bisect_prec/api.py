"""The calls for scripts. Each takes paths, or a model and arrays in memory."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Unpack

from .base.files import check_writable
from .base.progress import Progress, silent
from .data.dataset import DataSource
from .errors import InputError
from .graph.export import check_replaceable, data_file_of
from .graph.load import ModelSource
from .repair.quantize.quantizer import quantize
from .repair.quantize.request import request_of
from .repair.repro.folder import Saved
from .report import Report
from .report.fix import Fix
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
    scheme: str | None = None,
    symmetric: bool = False,
    **options: Unpack[Options],
) -> Fix:
    """Write the model in `precision`, with few nodes kept wide, if it passes on this data and on other data."""
    globs = [narrow_io] if isinstance(narrow_io, str) else narrow_io
    if not (isinstance(globs, Sequence) and all(isinstance(glob, str) for glob in globs)):
        raise InputError(f"The option narrow_io takes names or globs, not {narrow_io!r:.60}.")
    return run_fix(model, data, Settings.of(options), _path(output, "output"), rewrite, globs, scheme, symmetric)


def run_fix(
    model: ModelSource,
    data: DataSource,
    settings: Settings,
    output: Path,
    rewrite: bool,
    narrow_io: Sequence[str],
    scheme: str | None,
    symmetric: bool,
    progress: Progress = silent,
    report: Path | None = None,
) -> Fix:
    """Quantise, or convert to a float format. `report` is a file that the caller will write afterwards."""
    if settings.truth is not None:
        raise InputError("`fix` verifies against float64. Leave out truth, and analyse the written model with it.")
    request = request_of(model, settings, scheme, symmetric)
    if request is None:
        session = Session(model, data, settings, progress)
        check_writable([output, report], session.input_files)
        return session.fix(output, rewrite, narrow_io)
    if rewrite or narrow_io:
        flag = "--rewrite" if rewrite else "--narrow-io"
        raise InputError(f"{flag} is for float16 and bfloat16. Add --precision float16, or leave it out.")
    session = Session(request.original, data, request.float_settings, progress)
    check_writable([output, data_file_of(output), report], [*session.input_files, *request.files])
    check_replaceable(output)
    return quantize(session, request, output)


def _path(value: str | os.PathLike[str], name: str) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise InputError(f"The {name} is a path, not {type(value).__name__}.")
    return Path(value)
