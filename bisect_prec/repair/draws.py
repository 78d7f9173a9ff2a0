"""The data that a search of `fix` sees, and other data to verify its result on.

A search on one input fits that input's rounding luck. So part of the data is held out or, where there is
too little, copies of it are nudged until every rounding falls anew.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from ..analysis.case import Case
from ..analysis.locate.undefined import has_unexplained_nan
from ..base.numerics.formats import Array, is_float
from ..data.dataset import Batch, Dataset
from ..errors import InputError
from ..graph.model import Model, Value, Values
from ..judge.judgement import Outcome, pooled
from ..reference.registry import operator_of

Cases = Callable[[], Iterable[Case]]
Trial = Callable[[Case], Outcome]

PARTS = 4
"""One batch in this many is held out."""
NUDGE = 1e-3
# With no more batches than this, their references are kept between trials.
_FEW = 8
# Nudged copies: for a result far inside the tolerance, and for one near it.
_FEW_COPIES, _COPIES = 2, 4


class Draw:
    """A data set that is judged as a whole, as the analysis would judge it."""

    def __init__(self, cases: Cases) -> None:
        self.head = list(itertools.islice(cases(), _FEW + 1))
        self.cases: Cases = cases if len(self.head) > _FEW else self.head.__iter__
        self._hardest: Case | None = None

    def outcome(self, trial: Trial, in_full: bool = False) -> Outcome:
        """A row that fails settles it, so the batch that failed last goes first."""
        first = trial(self._hardest) if self._hardest else None
        if first and first.fails_in_any_company and not in_full:
            return first
        outcomes = []
        for case in self.cases():
            outcomes.append(replace(first if first and case is self._hardest else trial(case), outputs=None))
            if outcomes[-1].fails_in_any_company and not in_full:
                self._hardest = case
                return outcomes[-1]
        return pooled(outcomes)


class Unseen(NamedTuple):
    kind: Literal["held out", "nudged"]
    draws: list[Draw]


class Proof(NamedTuple):
    given: Outcome
    unseen: Unseen
    worst_unseen: Outcome


class Division:
    """All the given data, what a search has seen, and what is still held out."""

    def __init__(self, given: Draw) -> None:
        self.given, self.seen = given, [given]
        self.held_out: Unseen | None = None
        self._seeds = itertools.count()
        self._proved: tuple[Trial, Proof] | None = None

    def hold_out(self, dataset: Dataset, seed: int, case_of: Callable[[Batch], Case] | None = None) -> None:
        """One of every four batches or, of fewer batches, of every four rows or groups.

        A fixed one could meet a pattern.
        """
        head = self.given.head

        def part(is_held: bool) -> Iterator[Case]:
            return (case for case, held in zip(self.given.cases(), _held(seed), strict=False) if held == is_held)

        if len(head) >= PARTS:
            self.seen, self.held_out = [Draw(partial(part, False))], Unseen("held out", [Draw(partial(part, True))])
            return
        counts, flags = [free_rows(case.batch, dataset) for case in head], _held(seed)
        if not all(counts) or sum(counts) < PARTS * dataset.group:
            return
        study, sides = replace(head[0].study, judge=head[0].judge), (list[Case](), list[Case]())
        for case, count in zip(head, counts, strict=True):
            held = np.repeat(np.fromiter(flags, bool, count // dataset.group), dataset.group)
            for side, rows in zip(sides, (~held, held), strict=True):
                if rows.any():
                    batch = some_rows(case.batch, rows, dataset)
                    try:
                        side.append(case_of(batch) if case_of else Case(study, batch, case.progress))
                        side[-1].target  # noqa: B018
                    except InputError:  # the first axis is no batch
                        return
        self.seen, self.held_out = [Draw(sides[0].__iter__)], Unseen("held out", [Draw(sides[1].__iter__)])

    def nudged(self, copies: int) -> Unseen:
        """New copies every time. Nobody knows a library's results for those."""
        if self.given.head[0].batch.truth:
            return Unseen("nudged", [])
        return nudged(self.given, list(itertools.islice(self._seeds, copies)))

    def proof_of(self, trial: Trial) -> Proof:
        """How it fares on all the given data, and on some that was not seen. The latest is remembered."""
        if self._proved is None or self._proved[0] != trial:
            given = self.given.outcome(trial, in_full=True)
            unseen = self.held_out or self.nudged(_FEW_COPIES if given.ratio < 0.5 else _COPIES)
            outcomes = (draw.outcome(trial, in_full=True) for draw in unseen.draws)
            worst = max(outcomes, key=lambda outcome: outcome.ratio, default=Outcome({}))
            self._proved = trial, Proof(given, unseen, worst)
        return self._proved[1]

    def see(self, draws: list[Draw]) -> None:
        """The latest come first, since they are the likeliest to fail."""
        self.seen, self.held_out = [*(draw for draw in draws if draw not in self.seen), *self.seen], None


def _held(seed: int) -> Iterator[bool]:
    rng = np.random.default_rng(seed)
    while True:
        for chosen in rng.integers(PARTS, size=1024).tolist():
            yield from (place == chosen for place in range(PARTS))


def free_rows(batch: Batch, dataset: Dataset) -> int:
    """The length of a first axis that the model leaves open, or 0."""
    arrays = {name: x for name, x in batch.feeds.items() if isinstance(x, np.ndarray) and x.ndim}
    lengths = (len(x) for name, x in arrays.items() if dataset.fixed_rows(name) is None)
    return max(lengths, default=0) if batch.program.has_rows else 0


def some_rows(batch: Batch, chosen: Array, dataset: Dataset) -> Batch:
    names = [name for name in batch.inputs_with(len(chosen)) if dataset.fixed_rows(name) is None]
    truth = batch.truth and {name: x[chosen] for name, x in batch.truth.items()}
    return replace(batch, feeds=batch.feeds | {name: batch.feeds[name][chosen] for name in names}, truth=truth)


def nudged(given: Draw, seeds: Iterable[int]) -> Unseen:
    """A batch that cannot be nudged stays as it is, since a pooled metric needs them all. A copy must differ."""
    differing = set[int]()

    def copy(seed: int) -> Iterator[Case]:
        for count, case in enumerate(given.cases()):
            rng, feeds = np.random.default_rng([seed, count]), case.batch.feeds
            moved = {name: x if name == case.study.mask else _nudged(x, rng) for name, x in feeds.items()}
            moved |= {name: _reordered(feeds, name, rng) for name in _token_inputs(case.model, feeds)}
            other = Case(case.study, replace(case.batch, feeds=moved), case.progress)
            if any(x is not feeds[name] for name, x in moved.items()) and _is_defined(other):
                differing.add(seed)
                yield other
            else:
                yield case

    draws = {seed: Draw(partial(copy, seed)) for seed in seeds}
    return Unseen("nudged", [draw for seed, draw in draws.items() if seed in differing])


def calls_of(cases: Iterable[Case], most: int) -> Iterator[Case]:
    """Each batch that runs once, and up to this many calls of one that runs in steps, spread evenly with the last."""
    for case in cases:
        count = case.program.in_full.count
        wanted = set(np.linspace(count - 1, 0, min(most, count)).round().astype(int).tolist())
        yield from (call for step, call in enumerate(case.calls()) if step in wanted)


def _is_defined(case: Case) -> bool:
    try:
        return not has_unexplained_nan(case)
    except InputError:
        return False


def _token_inputs(model: Model, feeds: Values) -> Iterator[str]:
    """Sequences of integers that pick rows of a table. Flags and positions are none."""

    def picks_rows(name: str) -> bool:
        for node in model.consumers.get(name, ()):
            if node.op == "EmbedLayerNormalization" or (node.op.startswith("Gather") and node.inputs[1] == name):
                return True
            operator = operator_of(node)
            if (node.op == "Cast" or (operator and operator.moves)) and any(map(picks_rows, node.outputs)):
                return True
        return False

    for name, x in feeds.items():
        is_sequence = isinstance(x, np.ndarray) and x.dtype.kind in "iu" and x.ndim and len(np.unique(x)) > 2
        if is_sequence and not np.isin(np.diff(x), (0, 1)).all() and picks_rows(name):
            yield name


def _reordered(feeds: Values, name: str, rng: np.random.Generator) -> Array:
    """Tokens change places in their row. Padding stays under its mask."""
    tokens, live = feeds[name].copy(), np.ones(feeds[name].shape, bool)
    for x in feeds.values():
        if np.shape(x) == tokens.shape and np.isin(x, (0, 1)).all() and np.any(x, -1).all():
            live &= x != 0
    for row in np.ndindex(tokens.shape[:-1]):
        tokens[row][live[row]] = rng.permutation(tokens[row][live[row]])
    return np.asarray(tokens)


def _nudged(x: Value, rng: np.random.Generator) -> Value:
    """Reals move a little, inside their range. Masks, flags and sizes stay."""
    if not is_float(x) or not x.ndim:
        return x
    values = np.where(np.isfinite(x), x, 0).astype(np.float64)
    # A table's columns each have a scale of their own.
    axis = 0 if x.ndim == 2 and len(x) > 1 else None
    is_free = np.isfinite(x) & (values != np.rint(values))
    if not is_free.any():
        return x
    step = NUDGE * np.minimum(np.abs(values), values.std(axis)) * rng.normal(size=x.shape)
    return np.where(is_free, np.clip(values + step, values.min(axis), values.max(axis)), x).astype(x.dtype)
