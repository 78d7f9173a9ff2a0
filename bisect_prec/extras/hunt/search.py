"""Searching for an input that fails: many seeds first, then the worst of them pushed further."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import starmap

import numpy as np

from ...analysis.locate.outputs import describe_outputs
from ...analysis.locate.undefined import explain_nan, has_unexplained_nan, nothing_compared
from ...base.phrases import counted
from ...base.progress import Progress
from ...base.search.budget import Budget, OutOfBudget
from ...errors import InputError
from ...graph.model import Values
from ...judge.judgement import Judgement
from ...report import OutputResult
from .moves import movable_inputs, moved
from .trial import Trial, Trials, is_one_ulp

# The first half of the pushing is shared among this many of the worst seeds. The best one gets the rest.
_STARTS = 4


@dataclass(frozen=True)
class Found:
    """One input: that of a seed, or one pushed on from it."""

    seed: int
    ratio: float
    """The worst error over its tolerance. Above 1 is a failure."""
    one_ulp: bool
    """It fails, and only by elements within one ULP of float64."""
    output: OutputResult | None
    """The worst one, unless the backend raised."""
    raised: str | None

    @property
    def fails(self) -> bool:
        return self.ratio > 1


@dataclass(frozen=True)
class SeedSearch:
    first: int
    asked: int
    tried: int
    failing: tuple[int, ...]
    failure_rate: float | None
    """Among the seeds that float64 has an answer for."""
    one_ulp: int
    """How many of the failing seeds fail by no more than that."""
    undefined: tuple[int, ...]
    """float64 itself gives NaN or raises."""
    why_undefined: str | None
    worst: Found | None


@dataclass(frozen=True)
class PushSearch:
    asked: int
    tried: int
    undefined: int
    why_undefined: str | None
    worst: Found | None
    """None if nothing was worse than the worst seed."""


@dataclass(frozen=True)
class Hunt:
    inputs: str
    seeds: SeedSearch
    pushed: PushSearch | None

    @property
    def only_pushed_fails(self) -> bool:
        return not self.seeds.failing and bool(self.pushed and self.pushed.worst and self.pushed.worst.fails)


def run_hunt(
    trials: Trials, seeds: range, pushes: int, seconds: float, progress: Progress
) -> tuple[Hunt, Values | None]:
    """The figures, and the pushed input if it is worse than every seed. Each search may take `seconds`."""
    search, starts = _try_seeds(trials, seeds, seconds, progress)
    pushed, feeds = None, None
    if pushes and starts and starts[0].badness[0] < np.inf and movable_inputs(trials.space):
        pushed, feeds = _push(trials, starts, pushes, seconds, progress)
    return Hunt(trials.space.describe(), search, pushed), feeds


def _steps(stage: str, count: int, seconds: float, progress: Progress) -> Iterator[int]:
    """At least one, however little time there is."""
    budget = Budget(stage, seconds, lambda stage, done, _: progress(stage, done, count))
    with contextlib.suppress(OutOfBudget):
        for step in range(count):
            budget.spend(enforce=step > 0)
            yield step


def _try_seeds(trials: Trials, seeds: range, seconds: float, progress: Progress) -> tuple[SeedSearch, list[Trial]]:
    worst: list[Trial] = []
    failing: list[int] = []
    undefined: list[int] = []
    tried, one_ulp, why = 0, 0, None
    for step in _steps("Trying seeds", len(seeds), seconds, progress):
        trial = trials.run(seeds[step])
        tried += 1
        if trial.outcome is None:
            undefined.append(trial.seed)
            why = why or _why_undefined(trial)
            continue
        if trial.outcome.fails:
            failing.append(trial.seed)
            one_ulp += is_one_ulp(trial.case, trial.outcome)
        worst = sorted([*worst, trial], key=lambda candidate: candidate.badness, reverse=True)[:_STARTS]
    if not worst and trial.raised:
        raise InputError(
            f"float64 has no answer for {'any of ' if tried > 1 else ''}{counted(tried, 'seed')}. "
            f"For seed {seeds[0]}: {why} "
            "Set --input-shapes and --val-range to what the model takes."
        )
    rate = len(failing) / (tried - len(undefined)) if worst else None
    found = _found(worst[0]) if worst else None
    return SeedSearch(seeds[0], len(seeds), tried, tuple(failing), rate, one_ulp, tuple(undefined), why, found), worst


def _push(
    trials: Trials, starts: list[Trial], count: int, seconds: float, progress: Progress
) -> tuple[PushSearch, Values | None]:
    """Hill climbing. A move that changes nothing is kept too, so that the search can cross level ground."""
    rng = np.random.default_rng(starts[0].seed)
    climbers, origins = list(starts), {start.seed: start for start in starts}
    tried, undefined, why = 0, 0, None
    for step in _steps("Pushing the worst inputs", count, seconds, progress):
        if step == (count + 1) // 2:
            climbers = [max(climbers, key=lambda climber: climber.badness)]
        turn = step % len(climbers)
        trial = trials.run(climbers[turn].seed, moved(climbers[turn].case.batch.feeds, trials.space, rng))
        tried += 1
        if trial.outcome is None:
            undefined += 1
            why = why or _why_undefined(trial)
        elif trial.badness >= climbers[turn].badness and not _only_tightens(trial, origins[trial.seed]):
            climbers[turn] = trial
            if trial.outcome.ratio == np.inf:
                break
    best = max(climbers, key=lambda climber: climber.badness)
    if best.badness <= starts[0].badness:
        return PushSearch(count, tried, undefined, why, None), None
    return PushSearch(count, tried, undefined, why, _found(best)), best.case.batch.feeds


def _only_tightens(trial: Trial, origin: Trial) -> bool:
    """Default limits follow the outputs' size, so any model can be made to fail by shrinking them to noise."""
    now, before = trial.case.judge, origin.case.judge
    if not (trial.outcome and trial.outcome.outputs and trial.outcome.ratio < np.inf):
        return False
    at_first_scale = before.outcome(trial.outcome.outputs, trial.case.target).judgements

    def is_tighter(name: str, judgement: Judgement) -> bool:
        atol, first_atol = (now.tolerance_for(name).atol_for(judge.bases[name].size) for judge in (now, before))
        return atol < first_atol / 2 or (bool(judgement.tally) and at_first_scale[name].ratio < judgement.ratio / 2)

    return any(starmap(is_tighter, trial.outcome.judgements.items()))


def _why_undefined(trial: Trial) -> str:
    case = trial.case
    if trial.raised:
        return f"{trial.raised.rstrip('.')}."
    return explain_nan(case) if has_unexplained_nan(case) else str(nothing_compared(case.whole(), case))


def _found(trial: Trial) -> Found:
    outcome = trial.outcome
    assert outcome is not None
    output = max(describe_outputs(outcome, trial.case), key=lambda output: output.ratio, default=None)
    one_ulp = outcome.fails and is_one_ulp(trial.case, outcome)
    return Found(trial.seed, outcome.ratio, one_ulp, output, str(outcome.raised) if outcome.raised else None)
