"""The one loop of `fix`: choose on a part of the data, write the file, and prove it before it appears."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Protocol, TypeVar

from ..analysis.readings import worst_reading
from ..report.fix import Fix, Verified
from . import wording
from .converted import Written
from .draws import Division
from .output import Output

Choice = TypeVar("Choice")

# Each round searches on all the data that the ones before it failed on.
_ROUNDS = 3


class Repair(Protocol[Choice]):
    """One kind of change to a model."""

    def choose(self, data: Division) -> Choice | None:
        """The cheapest choice that passes on what is seen."""

    def write(self, choice: Choice, path: Path, /) -> Written: ...

    def margin(self, choice: Choice, ratio: float) -> float:
        """The share of the tolerance that unseen data may use, where the given data uses `ratio`."""

    def result(self, choice: Choice, written: Written, /) -> Fix: ...

    def nothing(self, why: str | None = None) -> Fix:
        """The result without a file. By default it says why there was no choice."""


class _Rejected(Exception):
    """Leaves a new file's block without moving the file into place."""


def fix(repair: Repair[Choice], data: Division, output: Output) -> Fix:
    """Verified means: the written file, opened again, passes on all the given data and on some that was not seen."""
    for _ in range(_ROUNDS):
        if (choice := repair.choose(data)) is None:
            return repair.nothing()
        try:
            with output.filled(partial(repair.write, choice)) as written:
                given, unseen, other = data.proof_of(written.trial)
                ratio = given.ratio
                if ratio > 1 or other.ratio > repair.margin(choice, ratio):
                    raise _Rejected
                result = repair.result(choice, written)
                verified = Verified(unseen.kind, len(unseen.draws), other.ratio, worst_reading(other))
                notes = (*result.notes, *output.notes, *wording.on_little_data(data))
                return replace(
                    result,
                    path=str(output.path),
                    ratio_after=ratio,
                    reading_after=worst_reading(given),
                    bytes_after=written.bytes,
                    unseen=verified if unseen.draws else None,
                    notes=notes,
                )
        except _Rejected:
            data.see([*unseen.draws, data.given] if ratio > 1 else unseen.draws)
    return repair.nothing(wording.on_rejection(ratio, other.ratio))
