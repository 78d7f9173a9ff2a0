"""From a saved report back to an analysis, if its model and data are still there, unchanged."""

import os
from dataclasses import fields, replace
from pathlib import Path

from ..analysis.analysis import Analysis
from ..api import open_analysis
from ..base.files import digest_of
from ..base.progress import Progress, silent
from ..errors import InputError
from ..report import Report, Source
from ..settings import Settings, flag_of

# A report may come from anyone, so nothing in it can make this program run code or open a connection.
_RUNS_CODE = ("plugins", "custom_ops", "against", "provider_options")
_NOT_KEPT = ("scheduler", "max_elements", "max_iterations", "max_depth")


def reopen(report: Report, report_path: Path | None = None, progress: Progress = silent) -> Analysis:
    """Paths are tried from where the analysis ran, from the report's folder, and from here."""
    setup = report.setup
    if setup.model is None or setup.data is None:
        raise InputError("The report was made from a model or data in memory, so there are no files to open.")
    if unsafe := [name for name in _RUNS_CODE if setup.options.get(name)]:
        raise InputError(
            f"The analysis used {flag_of(unsafe[0])}, which a saved report may not turn on. Run it again with --tui."
        )
    folders = [Path(setup.folder or "."), *([report_path.parent] if report_path else []), Path()]
    problems = [next(filter(None, (_problem(source, folder) for source in setup.sources)), None) for folder in folders]
    if all(problems):
        # A changed file says more than one that is not where the report was made.
        raise InputError(
            f"{min(problems, key=lambda text: str(text).endswith('missing.'))} Put it back, or run the analysis again."
        )
    folder = folders[problems.index(None)]

    def moved(argument: str) -> str:
        name, equals, path = argument.partition("=")
        is_named = equals and not (folder / argument).exists()
        return f"{name}={os.path.join(folder, path)}" if is_named else os.path.join(folder, argument)

    known = {field.name for field in fields(Settings)}.difference(_NOT_KEPT)
    settings = Settings(**{name: value for name, value in setup.options.items() if name in known})
    settings = replace(settings, reference=settings.reference and str(folder / settings.reference))
    settings = replace(settings, truth=str(folder / str(settings.truth)) if settings.truth else None)
    analysis = open_analysis(folder / setup.model, list(map(moved, setup.data)), settings, progress)
    analysis.report = report
    model = analysis.case.model if report.opened else analysis.study.backend.model
    if not model.by_name.keys() >= report.by_name.keys():
        raise InputError(f"{setup.model} has other nodes than the report. Run the analysis again.")
    return analysis


def _problem(source: Source, folder: Path) -> str | None:
    path = folder / source.path
    if not path.is_file():
        return f"{source.path} is missing."
    if path.stat().st_size != source.size or digest_of(path) != source.digest:
        return f"{source.path} has changed since the report was made."
    return None
