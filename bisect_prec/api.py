"""The calls for scripts. Each takes paths, or a model and arrays in memory."""

import os
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from .analysis.analysis import Analysis, Lent
from .analysis.refusals import refuse_the_meaningless
from .base.progress import Progress, silent
from .data.dataset import DataSource
from .errors import InputError
from .folders.layout import folder_of
from .graph.load import ModelSource
from .graph.model import Model
from .report import Report
from .settings import Options, Settings

if TYPE_CHECKING:
    from torch.nn import Module

    from .analysis.diagnose.finding import Finding
    from .repair.repro.folder import Saved
    from .report.fix import Fix


def analyze(
    model: "ModelSource | Module", data: DataSource = None, *, autocast: str | None = None, **options: Unpack[Options]
) -> Report:
    """Find where the model's error starts, and why. Raises InputError on input that cannot be used.

    For a PyTorch module, `data` holds its arguments, and `autocast` is the format that it runs under.
    """
    # Whoever has a module has imported torch.
    if (torch := sys.modules.get("torch")) and isinstance(model, torch.nn.Module):
        from .extras.pytorch.analysis import analyze_module

        return analyze_module(model, data, autocast, Settings.of(options))
    if autocast:
        raise InputError("The option autocast is for a PyTorch module. For an ONNX model, use precision.")
    return open_analysis(model, data, Settings.of(options)).report


def save_repro(
    model: ModelSource, data: DataSource, folder: str | os.PathLike[str], **options: Unpack[Options]
) -> "Saved":
    """Write a minimal subgraph that fails as the model does. Raises InputError if the model passes."""
    from .repair.repro import requests

    return requests.save_repro(open_analysis(model, data, Settings.of(options)), _path(folder, "folder"))


def open_analysis(
    model: ModelSource | Model,
    data: DataSource,
    settings: Settings,
    progress: Progress = silent,
    in_detail: bool = True,
) -> Analysis:
    """With what the core does not import itself."""
    lent = Lent(can_rewrite=_can_rewrite)
    if settings.scheduler:
        from .extras.cluster import run_on_cluster

        lent = lent._replace(runner=partial(run_on_cluster, settings.scheduler, settings.plugins))
    if str(settings.against).endswith(".txt"):
        from .extras.acetone.reader import read_acetone

        lent = lent._replace(open_other=read_acetone)
    return Analysis(model, data, settings, progress, in_detail, lent)


def _can_rewrite(finding: "Finding", model: Model) -> bool:
    from .repair.rewrite import can_rewrite

    return can_rewrite(finding, model)


def fix(
    model: ModelSource,
    data: DataSource,
    output: str | os.PathLike[str],
    *,
    rewrite: bool = False,
    narrow_io: str | Sequence[str] = (),
    scheme: str | None = None,
    symmetric: bool = False,
    max_size: float | None = None,
    **options: Unpack[Options],
) -> "Fix":
    """Write the model in `precision`, with few nodes kept wide, if it passes on this data and on other data."""
    globs = [narrow_io] if isinstance(narrow_io, str) else narrow_io
    if not (isinstance(globs, Sequence) and all(isinstance(glob, str) for glob in globs)):
        raise InputError(f"The option narrow_io takes names or globs, not {narrow_io!r:.60}.")
    settings, path = Settings.of(options), _path(output, "output")
    return run_fix(model, data, settings, path, rewrite, globs, scheme, symmetric, max_size)


def run_fix(
    model: ModelSource,
    data: DataSource,
    settings: Settings,
    output: Path,
    rewrite: bool,
    narrow_io: Sequence[str],
    scheme: str | None,
    symmetric: bool,
    max_size: float | None,
    progress: Progress = silent,
    report: Path | None = None,
) -> "Fix":
    """Quantise, or convert to a float format. `report` is a file that the caller will write afterwards."""
    from .repair.output import Output
    from .repair.quantize.quantizer import quantize
    from .repair.quantize.request import request_of
    from .repair.to_float import to_float

    refuse_the_meaningless(settings, fix=True, fix_in_steps=settings.is_stepped)
    target = Output.of(output, folder_of(model, bool(settings.decode)))
    request = request_of(model, settings, scheme, symmetric, max_size)
    if request is None:
        refuse_the_meaningless(settings, rewrite=rewrite)
        analysis = open_analysis(model, data, settings, progress, in_detail=False)
        target.check(analysis.input_files, report)
        return to_float(analysis, target, rewrite, narrow_io)
    refuse_the_meaningless(settings, quantize=True)
    if rewrite or narrow_io:
        flag = "--rewrite" if rewrite else "--narrow-io"
        raise InputError(f"{flag} is for float16 and bfloat16. Add --precision float16, or leave it out.")
    analysis = open_analysis(request.original, data, request.float_settings, progress)
    target.check([*analysis.input_files, *request.files], report)
    return quantize(analysis, request, target)


def _path(value: str | os.PathLike[str], name: str) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise InputError(f"The {name} is a path, not {type(value).__name__}.")
    return Path(value)
