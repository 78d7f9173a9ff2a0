"""The tensors and rows of an analysis that a user can ask for."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ...analysis.analysis import Analysis
from ...analysis.case import Case
from ...base.numerics.error import as_tensor
from ...base.numerics.formats import Array
from ...errors import InputError
from ...graph.model import Values
from . import arrays


def tensors_of(analysis: Analysis, node: str) -> tuple[Array, Array]:
    """The backend's and the reference's value of the output, and iteration, that the report shows."""
    if analysis.settings.against:
        raise InputError("Another implementation's tensors are not kept. Open its recording to see them.")
    result = analysis.report.by_name[node]
    key = (result.tensor or "") + "".join(f"@{trip}" for trip in result.iteration)
    pairs = arrays.intermediates(analysis.case.by_nodes, {result.tensor}) if result.tensor else ()
    found = {name: x for name, x in pairs if name.partition("/")[2] == key}
    if len(found) < 2:
        raise InputError(f"This run shows no value for {node}.")
    return as_tensor(found[f"subject/{key}"]), as_tensor(found[f"reference/{key}"])


def save_reference(analysis: Analysis, path: Path) -> None:
    survey = analysis.survey
    cases = (Case(survey.study, batch, analysis.tell) for batch in survey.whole_batches())
    arrays.save_npz(path, arrays.reference_outputs(cases if analysis.settings.is_stepped else analysis.cases()))


def save_tensors(analysis: Analysis, path: Path, patterns: Sequence[str]) -> int:
    case = analysis.case.by_nodes
    return arrays.save_npz(path, arrays.intermediates(case, arrays.matching_tensors(case.model, patterns)))


def save_symptoms(analysis: Analysis, path: Path) -> int | None:
    """Data that fails again: the failing rows, with more of the others where those alone would pass.

    Where the model has no independent rows, it is the worst batch. Their truth, if there is one, is saved with
    them. Returns the number of rows.
    """
    report, case, batches, settings = analysis.report, analysis.case, analysis.survey.batches, analysis.settings
    feeds, rows = case.batch.feeds, None
    if report.failing_rows and report.rows:
        names = case.batch.inputs_with(case.batch.rows_of(case.judged) or 0)
        stretching = [fault.row for fault in report.faults if fault.row is not None]
        rows, company = np.union1d(report.failing_rows, np.array(stretching, int)), 16
        feeds = arrays.failing_inputs(batches(), names, rows)
        can_retry = not settings.against and settings.truth is None
        while can_retry and len(rows) < report.rows and not _fails_on(analysis, feeds):
            rows, company = np.union1d(rows, np.arange(min(company, report.rows))), 8 * company
            feeds = arrays.failing_inputs(batches(), names, rows)
    arrays.save_npz(path, (feeds | analysis.survey.truth_of(rows)).items(), analysis.dataset.columns)
    return None if rows is None else len(rows)


def _fails_on(analysis: Analysis, feeds: Values) -> bool:
    settings = replace(analysis.settings, input_shapes={}, val_range={})
    screening = analysis.changed(settings, data=feeds).survey.screening
    return (screening.outcome or screening.case.whole()).fails
