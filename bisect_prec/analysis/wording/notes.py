"""What a reader must know to trust the result."""

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from ...base.phrases import counted, listed, percent, relative
from ...graph.model import Model, Node
from ...judge.judgement import Outcome
from ...judge.soundness import LIMITS
from ...report import Probe
from ...settings import Settings
from ..case import Case
from ..locate.screen import Placed, Screening
from ..locate.trace import Trace

if TYPE_CHECKING:
    from ..diagnose.faults import Faults
    from ..locate.shares import Shares


IN_ONE_CALL = "To save time, the tree shows all tokens in one call. Its error is near that of all the steps together."
MIXED_ROWS = "The model mixes its rows or has none, so no rows are named, and the batching affects the result."
PARTLY_STRICT = "--strict saw the inner tensors of that batch alone. Give one batch at a time."


def on_batches(screening: Screening, shown: Placed, rows: int | None) -> Iterator[str]:
    if screening.batches == 1 or not screening.outcome:
        return
    place = shown.batch.label if rows is None else f"from row {shown.first_row:,} on"
    batches = counted(screening.batches, "batch")
    if shown is screening.worst[0]:
        yield f"Each of the {batches} was judged. The tree shows the worst one as a whole ({place})."
    else:
        yield f"Rounding explains the worst of {batches}, so the tree shows another that fails ({place})."
    if rows is None:
        yield MIXED_ROWS
    if screening.outcome.fails and len(screening.samples) > 1:
        yield f"Failing samples: {listed([label for label, fails in screening.samples.items() if fails])}."


def on_autocast(outcome: Outcome, case: Case) -> Iterator[str]:
    """In PyTorch, bfloat16 mostly means autocast."""
    if outcome.fails and case.backend.facts.precision == "bfloat16" and case.model.header.producer_name == "pytorch":
        yield (
            "This converts every node, and PyTorch's autocast keeps many in float32. To test that, call "
            'bisect_prec.analyze(module, args, autocast="bfloat16").'
        )


def on_unjudged(outputs: Sequence[str]) -> str:
    noun, verb = ("outputs", "were") if outputs[1:] else ("output", "was")
    return f"The {noun} {listed(outputs)} {verb} not judged."


def on_left_out(outcome: Outcome, case: Case, settings: Settings) -> Iterator[str]:
    """All that the verdict does not cover."""
    ignored = [name for name in case.model.graph.outputs if name not in case.judge.outputs]
    if ignored and not case.program.states:
        yield on_unjudged(ignored)
    totals = {name: math.prod(j.shapes[1]) for name, j in outcome.judgements.items()}
    counts = {name: j.counted for name, j in outcome.judgements.items()}
    hidden = [f"{percent(1 - counts[n] / total)} of {n}" for n, total in totals.items() if counts[n] < total]
    if settings.mask:
        yield f"--mask {settings.mask} left out {listed(hidden) or 'nothing'}."
    elif case.study.mask and hidden:
        yield f"Padding was not judged. It is {listed(hidden)}."
    for name, judgement in outcome.judgements.items():
        share = percent(1 - judgement.compared / max(counts[name], 1))
        if settings.truth is not None and judgement.compared < counts[name]:
            yield f"{share} of {name} is missing or infinite in the truth, and only the same value passes there."
        elif 0 < judgement.compared < counts[name]:
            yield f"{share} of {name} is NaN or infinite in float64 too, so its digits were not compared."


def on_limits(outcome: Outcome, case: Case) -> Iterator[str]:
    """A mixed model that fails only by the limits of its wider format."""
    facts = case.backend.facts
    tallies = [judgement.tally for judgement in outcome.judgements.values() if judgement.tally]
    if facts.on_grids or facts.usual_format is facts.format or not (tallies and outcome.fails):
        return
    limit = LIMITS[facts.format.name].whole
    if outcome.l2 <= limit:
        yield (
            f"Most of its arithmetic is in {facts.usual_format.name}, so it is held to that format's limits. "
            f"To allow the noise of {facts.format.name}, add --metric l2:{limit:g}."
        )


def on_single_kernels(traced: Trace) -> Iterator[str]:
    alone, whole = traced.by_nodes, traced.outcome
    if alone and alone.fails != whole.fails:
        verb = "fails" if alone.fails else "passes"
        yield f"The tree shows the same kernels, run one by one. That run {verb}, unlike the optimised session."


def on_one_pass(once: Outcome, stepped: Outcome, model: Model) -> str:
    text = (
        f"With the cache, the logits are off by {relative(stepped.l2)}. The same tokens in one pass are off by "
        f"{relative(once.l2)}, so a test of one says little of the other."
    )
    if any(node.op.startswith("DynamicQuantize") for node in model.nodes):
        text += " The tokens of one call share a dynamic scale, which the largest of them sets."
    return text


def on_worst_prompt(shown: int, count: int, with_worst_value: int | None) -> str:
    text = f"Each of the {count:,} prompts was judged. The tree shows the worst one as a whole (prompt {shown})."
    if with_worst_value in (None, shown):
        return text
    return f"{text} The worst single value is in prompt {with_worst_value}."


def on_probes(probes: Sequence[Probe]) -> Iterator[str]:
    if skipped := [probe for probe in probes if probe.verdict == "skipped"]:
        yield (
            f"The culprit is uncertain: {counted(len(skipped), 'probe')} could not be used ({skipped[0].note}). "
            f"The fault may be in a skipped node: {listed([probe.node for probe in skipped], 3)}."
        )


def on_faults(faults: "Faults") -> Iterator[str]:
    if not faults.is_complete:
        advice = " To give it more time, raise --budget." if faults.ran_out_of_time else ""
        yield f"The search stopped while the outputs still failed, so there may be more faults.{advice}"
    if guessed := sum(not fault.is_confirmed for kind in faults.kinds for fault in kind.faults):
        yield f"The repeats overflow in the same way, and were cured together. {guessed:,} of them were not run alone."


def on_wide_segment(segment: Node, case: Case) -> str:
    nodes = case.oracle.replaced(segment).nodes
    return (
        f"Too few tensors match to name a node. The error arises somewhere in the {counted(len(nodes), 'node')} from "
        f"{nodes[0].name} to {nodes[-1].name}. Run it without --reference to look inside."
    )


def on_shares(shares: "Shares", thorough: bool) -> Iterator[str]:
    if shares.step is not None:
        yield f"The shares are those of step {shares.step:,}, which fails most."
    runs = f"{len(shares.measured):,} of the {counted(shares.rounding, 'node')} that round"
    is_partial = len(shares.measured) < shares.rounding
    if shares.is_linear:
        text = f"The ranking measured {runs}, each in a run of its own."
        if is_partial:
            text += " The others' effects are estimates, good to about 25%."
        if shares.explained:
            text += f" The estimates add up to {percent(shares.explained)} of the error."
        if thorough:
            yield text
        return
    why = f"There is no derivative of {listed(shares.lacking)}" if shares.lacking else "The errors do not simply add up"
    text = f"{why}, so each node's share takes a run of its own. That was done for {runs}."
    if is_partial:
        text += " The others' shares are unknown, and one may be larger."
        text += "" if thorough else " --rank measures more."
    yield text


def on_own_run(theirs: set[int] | None, ours: set[int], own_fails: bool, is_alike: bool) -> str:
    """Beside another implementation that shows only its outputs."""
    if not own_fails:
        return "onnxruntime passes on this data, so there is nothing to bisect."
    text = "onnxruntime fails on this data too"
    if theirs is not None:
        text = f"onnxruntime fails on {counted(len(ours), 'row')}, {len(theirs & ours):,} of them the same"
    if is_alike:
        return f"{text}, so its run was bisected: the culprit and the cause are onnxruntime's."
    return f"{text}. To bisect that failure, leave out --against."
