"""The main job: screen the data, trace the worst batch, bisect it, and explain what is found."""

import itertools
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .data.dataset import Dataset
from .diagnose.causes import diagnose
from .diagnose.doubt import doubt_of
from .diagnose.fusions import diagnose_deployed
from .errors import InputError
from .experiment import Bench, Case
from .graph.model import Graph
from .judge.judge import no_classes
from .judge.judgement import Outcome
from .judge.metrics import ELEMENTWISE, Metric
from .locate.bisect import Prober, find_culprit
from .locate.groups import group_rows
from .locate.measure import outline
from .locate.outputs import describe_outputs, differs_only_in_order, left_out
from .locate.rank import rank
from .locate.rows import independent_rows, shared_rows
from .locate.screen import Placed, Runner, Screening, batches_of, local_runner, screen
from .locate.trace import Trace, trace
from .locate.undefined import explain_nan, has_unexplained_nan, nothing_compared
from .notes import caveats
from .numerics.error import as_tensor, mask_applies
from .numerics.formats import Array, is_float
from .phrases import counted, listed
from .progress import Progress
from .report import Culprit, Probe, Report, RowGroup, Verdict
from .settings import Settings
from .subjects.deployed import Deployed


class Investigation(NamedTuple):
    report: Report
    case: Case
    """The batch that was traced."""


def runner_for(bench: Bench, settings: Settings) -> AbstractContextManager[Runner]:
    if not settings.scheduler:
        return local_runner(bench)
    from .extras.cluster import cluster_runner

    return cluster_runner(bench, settings.scheduler, settings.plugins)


def worst_case(bench: Bench, dataset: Dataset, settings: Settings, progress: Progress) -> tuple[Case, Screening | None]:
    """The only batch, or the worst one and the screening that found it."""
    batches = batches_of(dataset, bench, settings)
    first = list(itertools.islice(batches, 2))
    if len(first) == 1 and not settings.scheduler:
        return Case(bench, first[0], progress), None
    with runner_for(bench, settings) as runner:
        screening = screen(bench, itertools.chain(first, batches), runner, progress)
    case = Case(replace(bench, judge=screening.judge), screening.worst[0].batch, progress)
    return case, screening if screening.batches > 1 else None


def investigate(bench: Bench, dataset: Dataset, settings: Settings, progress: Progress) -> Investigation:
    case, screening = worst_case(bench, dataset, settings, progress)
    traced = _trace(case)
    check_judge(case)
    if settings.strict and screening and not (screening.outcome.fails or traced.first_crossing):
        case, traced = _first_batch_that_crosses(case, dataset, settings, screening) or (case, traced)
    outcome = screening.outcome if screening else traced.outcome
    rows = independent_rows(case)
    notes = [*batch_notes(case, screening, rows), *left_out(outcome, case)]

    culprit, probes, prober = None, tuple[Probe, ...](), None
    if outcome.fails and traced.outcome.fails:
        prober = Prober(case, traced.outcome)
        culprit, probes = _blame(prober, traced, settings), prober.probes()
    elif settings.strict and traced.first_crossing:
        culprit, probes = _blame_crossing(case, traced, settings)

    row_ratios = _row_ratios(case, screening, outcome, rows)
    failing_rows = rows_over_tolerance(row_ratios)
    groups: tuple[RowGroup, ...] = ()
    if prober and culprit and len(failing_rows or ()) > 1:
        batches = screening.worst if screening else [Placed(case.batch, 0, outcome.ratio)]
        groups = group_rows(prober, culprit, traced.nodes, batches)

    undefined = undefined_output(case, screening, outcome)
    ranking = rank(case, traced.nodes, settings.budget) if settings.rank else None
    fails = outcome.fails or (settings.strict and traced.first_crossing is not None)
    report = Report(
        verdict=verdict_of(fails, undefined, bench),
        first_crossing=traced.first_crossing,
        culprit=culprit,
        doubt=doubt_of(case) if outcome.fails and not undefined else None,
        only_order_differs=differs_only_in_order(traced.outcome, case, rows),
        outputs=describe_outputs(outcome, case),
        raised=str(outcome.raised) if outcome.raised else None,
        undefined=undefined,
        rows=None if row_ratios is None else len(row_ratios),
        failing_rows=failing_rows,
        row_groups=groups,
        notes=(*dataset.notes, *notes, *caveats(case, settings, probes), *([ranking.note] if ranking else [])),
        probes=probes,
        ranking=ranking and ranking.nodes,
        module_ranking=ranking and ranking.modules,
        nodes=tuple(
            replace(n, unchecked=bench.unchecked[n.name]) if n.name in bench.unchecked else n for n in traced.nodes
        ),
    )
    return Investigation(report, case)


def verdict_of(fails: bool, undefined: str | None, bench: Bench) -> Verdict:
    if undefined or (bench.unchecked and not fails):
        return "inconclusive"
    return "fail" if fails else "pass"


def rows_over_tolerance(row_ratios: Array | None) -> tuple[int, ...] | None:
    return None if row_ratios is None else tuple(np.flatnonzero(row_ratios > 1).tolist())


def _row_ratios(case: Case, screening: Screening | None, outcome: Outcome, rows: int | None) -> Array | None:
    """Of all the data. None unless its rows are independent."""
    if rows is None:
        return None
    return screening.row_ratios if screening else outcome.row_ratios(case.batch.real_rows or rows)


def _trace(case: Case) -> Trace:
    if case.bench.subject is case.bench.emulation:
        return trace(case)
    return Trace([outline(node, case.model) for node in case.model.nodes], case.whole())


def _first_batch_that_crosses(
    worst: Case, dataset: Dataset, settings: Settings, screening: Screening
) -> tuple[Case, Trace] | None:
    """A crossing that heals leaves no sign at the outputs, so --strict must trace every batch."""
    row = 0
    for batch in batches_of(dataset, worst.bench, settings):
        case = Case(worst.bench, batch, worst.progress)
        if (traced := trace(case)).first_crossing:
            screening.worst = [Placed(batch, row, traced.outcome.ratio)]
            return case, traced
        row += batch.real_rows or shared_rows(batch.feeds, case.judged) or 1
    return None


def _blame(prober: Prober, traced: Trace, settings: Settings) -> Culprit:
    boundary = find_culprit(prober, settings.exhaustive, traced.suspect)
    subject = prober.case.bench.subject
    return diagnose_deployed(prober, boundary, subject) if isinstance(subject, Deployed) else diagnose(prober, boundary)


def _blame_crossing(case: Case, traced: Trace, settings: Settings) -> tuple[Culprit | None, tuple[Probe, ...]]:
    """Under --strict, bisect the graph that ends at the first crossing."""
    assert traced.first_crossing is not None
    model = case.model
    node = model.by_name[traced.first_crossing.node]
    tensor = traced.nodes[node.index].tensor
    if node.parent or not tensor:
        return None, ()
    graph = Graph(model.graph.nodes[: model.position[node] + 1], model.graph.inputs, [tensor])
    limit = case.judge.inner_l2_limit
    judge = replace(
        case.judge, outputs={tensor: (ELEMENTWISE if limit is None else Metric("l2", limit),)}, unordered=False
    )
    bench = replace(case.bench, model=replace(model, graph=graph), judge=judge)
    inner = Case(bench, replace(case.batch, real_rows=None), case.progress)
    prober = Prober(inner, inner.whole())
    return (_blame(prober, traced, settings), prober.probes()) if prober.whole.fails else (None, ())


def check_judge(case: Case) -> None:
    shapes = [as_tensor(value).shape for value in case.judged.values()]
    if case.mask is not None and not any(mask_applies(case.mask, shape) for shape in shapes):
        raise InputError(
            f"The mask {case.bench.mask} has the shape {list(case.mask.shape)}, and no output begins with "
            "it. Leave out --mask."
        )
    for name, metrics in case.judge.outputs.items():
        output = as_tensor(case.expected[name])
        needs = [metric for metric in metrics if metric.needs_classes and is_float(output)]
        # One number for each row of a table is no vector of classes.
        if (
            needs
            and output.ndim == 1
            and any(np.ndim(x) > 1 and len(x) == len(output) for x in case.batch.feeds.values())
        ):
            raise no_classes(needs[0], name, output.shape)


def undefined_output(case: Case, screening: Screening | None, outcome: Outcome) -> str | None:
    if screening and screening.undefined:
        return explain_nan(Case(case.bench, screening.undefined))
    return explain_nan(case) if not screening and has_unexplained_nan(case) else nothing_compared(outcome, case)


def batch_notes(case: Case, screening: Screening | None, rows: int | None) -> list[str]:
    padded = screening.padded if screening else case.batch if case.batch.real_rows else None
    if padded and rows is None:
        shapes = ", ".join(f"{name} {list(np.shape(value))}" for name, value in padded.feeds.items())
        raise InputError(
            f"The model takes {shapes}, and the data leaves {counted(padded.real_rows or 0, 'row')} for the last such "
            "batch. The model mixes its rows, so they cannot be filled up. Check the data's shape."
        )
    if screening is None:
        return []
    worst = screening.worst[0]
    place = worst.batch.label if rows is None else f"from row {worst.first_row:,} of the data"
    notes = [
        f"{screening.batches:,} batches were screened on their outputs. The nodes' figures are of the worst ({place})."
    ]
    if rows is None:
        notes.append("The model mixes its rows or has none, so no rows are named, and the batching affects the result.")
    if screening.outcome.fails and len(screening.samples) > 1:
        notes.append(f"Failing samples: {listed([label for label, fails in screening.samples.items() if fails])}.")
    return notes
