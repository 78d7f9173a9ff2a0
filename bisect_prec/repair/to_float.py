"""`fix` for a float format, from an analysis to its result."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from ..analysis.analysis import Analysis
from ..analysis.case import Case
from ..analysis.locate.rows import independent_rows
from ..analysis.readings import worst_reading
from ..analysis.refusals import refuse_the_meaningless
from ..base.files import size_of
from ..base.numerics.formats import FLOAT32
from ..errors import InputError
from ..report import Report
from ..report.fix import Fix, Rewrite
from . import wording
from .beyond.reach import unreached
from .converted import narrow_interface, raised_for
from .doubling.repair import Doubling
from .draws import PARTS, Division, Draw, calls_of
from .fixing import fix
from .narrowing import Narrowing
from .output import Output
from .rewrite import rewritten
from .widen import Widening

_REWRITE_ROUNDS = 4
# A rewrite is fitted to this many calls of each stream or prompt. The file is verified on all.
_CALLS = 16


def to_float(analysis: Analysis, output: Output, rewrite: bool = False, narrow_io: Sequence[str] = ()) -> Fix:
    original, notes = _convertible(analysis, output)
    narrow = narrow_interface(original.model, original.study.backend.facts, narrow_io)
    report = original.without_shares.report
    unchecked = [node.name for node in report.nodes if node.unchecked]
    if report.undefined or unchecked:
        why = report.undefined or f"{unchecked[0]} has no float64 reference."
        raise InputError(wording.on_unverifiable(why))
    truth, facts = report.truth, original.study.backend.facts
    can_double = truth and report.verdict == "fail" and facts.format is FLOAT32 and not facts.on_grids
    if can_double and truth and (truth.by_inputs or truth.by_export):  # wide nodes alone cannot cure those
        return _doubled(original, report, output)
    changed, rewrites, declined = _rewritten(original) if rewrite else (original, (), ())
    found = changed.without_shares.report
    traced = changed.case_of(found)
    widening = Widening(traced, narrow, batches=partial(changed.cases, traced))
    repair = Narrowing(widening, found, analysis.settings.budget, is_one_file=not output.like)
    # The data is judged by the original, also if that was rewritten.
    result = fix(repair, _divided(original, report), output)
    if can_double and not result.path:
        return _doubled(original, report, output)
    if truth and truth.by_export and not result.path:
        result = replace(result, notes=(wording.on_a_wrong_export(truth.by_export),))
    constants = (*(constant for each in rewrites for constant in each.constants), *result.constants)
    untried = unreached(call for case in original.cases() for call in case.calls()) if result.path else ()
    result = replace(result, rewrites=rewrites, declined=declined, constants=constants, unreached=untried)
    if analysis.settings.strict:
        notes.append("`fix` judges the outputs alone, so strict was not applied.")
    notes = [*original.notes, *original.study.backend.facts.caveats, *notes, *original.survey.limits()]
    return _completed(result, analysis, report, notes)


def save_converted(analysis: Analysis, path: Path, keep: Collection[str]) -> Fix:
    """Write the model with exactly these nodes wide. The result says whether it passes."""
    output = Output.of(path, analysis.folder)
    raised, notes = _convertible(analysis, output)
    widening = Widening(raised.case)
    repair, chosen = Narrowing(widening, analysis.report, 0), widening.candidates & set(keep)
    with output.filled(partial(repair.write, chosen)) as written:
        outcome = Draw(raised.cases).outcome(written.trial, in_full=True)
        result = replace(repair.result(chosen, written), path=str(path), bytes_after=written.bytes)
        result = replace(result, ratio_after=outcome.ratio, reading_after=worst_reading(outcome))
    return _completed(result, analysis, analysis.report, notes)


def _doubled(analysis: Analysis, report: Report, output: Output) -> Fix:
    repair = Doubling(analysis.case_of(report), report.rows, analysis.settings.budget)
    return _completed(fix(repair, _divided(analysis, report), output), analysis, report, analysis.notes)


def _convertible(analysis: Analysis, output: Output) -> tuple[Analysis, list[str]]:
    """At an opset that has the precision."""
    refuse_the_meaningless(replace(analysis.settings, truth=None), fix=True)
    output.check(analysis.input_files)
    model, notes = raised_for(analysis.model, analysis.study.backend.facts)
    return (analysis if model is analysis.model else analysis.changed(analysis.settings, model)), notes


def _rewritten(analysis: Analysis) -> tuple[Analysis, tuple[Rewrite, ...], tuple[Rewrite, ...]]:
    """One fault can hide another, so the rewritten model is examined again. Last come those that were declined."""
    rewrites = list[Rewrite]()
    for _ in range(_REWRITE_ROUNDS):
        faults = analysis.without_shares.faults
        model, more, declined = rewritten(next(analysis.case.calls()), faults, partial(_calls, analysis))
        if not more:
            break
        analysis, rewrites = analysis.changed(analysis.settings, model), [*rewrites, *more]
    return analysis, tuple(rewrites), declined


def _calls(analysis: Analysis) -> Iterator[Case]:
    return calls_of(analysis.cases(), _CALLS)


def _divided(analysis: Analysis, report: Report) -> Division:
    """A metric of all rows together needs them all, and rows that the model mixes cannot be parted."""
    case = analysis.case_of(report)
    data = Division(Draw(partial(analysis.cases_to_pass, case)))
    is_pooled = any(metric.is_pooled for metrics in case.judge.outputs.values() for metric in metrics)
    if not is_pooled and (len(data.given.head) >= PARTS or (report.rows or independent_rows(case) or 0) >= 2 * PARTS):
        data.hold_out(analysis.dataset, analysis.settings.seed)
    return data


def _completed(result: Fix, analysis: Analysis, before: Report, notes: Sequence[str]) -> Fix:
    ratio = np.inf if before.raised else max((output.ratio for output in before.outputs), default=0.0)
    size = size_of(analysis.model.files) or None
    notes = (*notes, *result.notes) if result.path else (*result.notes, *notes)
    # A changed label says nothing more once the scores fail too.
    scores = [output for output in before.outputs if output.ratio > 1 and (output.soundness or output.metrics)]
    worst = max(scores or before.outputs, key=lambda output: output.ratio, default=None)
    result = replace(result, ratio_before=ratio, reading_before=worst.reading if worst and not before.raised else None)
    return replace(result, doubt=before.doubt, bytes_before=size, notes=notes)
