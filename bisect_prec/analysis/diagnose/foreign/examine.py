"""Which batch of another implementation to explain, and what its tensors show."""

import itertools
from dataclasses import replace
from typing import NamedTuple

from ....base.phrases import counted, listed
from ....report import Comparison
from ...case import Case
from ...locate.replay import Replay
from ...locate.screen import Placed, Screening
from .layer import Located, describe, locate, three_ways


class Examined(NamedTuple):
    placed: Placed
    replay: Replay
    located: Located | None

    @property
    def comparison(self) -> Comparison:
        replay = self.replay
        comparison = Comparison(replay.other.label, len(replay.measured))
        if self.located:
            return describe(replay, self.located, comparison)
        worst = max(replay.measured, key=lambda measured: measured.total.error)
        return replace(three_ways(replay, worst, comparison), detail=f"Its largest error is in {worst.tensor}.")

    @property
    def note(self) -> str:
        replay, model = self.replay, self.replay.case.model
        given = [name for name in replay.other.names if name not in model.graph.inputs and name not in model.weights]
        how = "by order, type and size" if replay.other.layers else "by name"
        text = f"{counted(len(replay.measured), 'tensor')} matched {how}, of {len(given):,} that it shows."
        unmatched = [name for name in given if name not in replay.values]
        return text + (f" Left out: {listed(unmatched, 3)}." if unmatched else "")


def examine(screening: Screening, fails: bool, has_known_format: bool) -> Examined:
    """The worst batch, unless rounding explains it and not another failing one."""

    def examined(placed: Placed, case: Case) -> Examined:
        replay = Replay(case)
        return Examined(placed, replay, locate(replay, fails, has_known_format or replay.other.has_known_format))

    worst, *others = screening.worst
    first = examined(worst, screening.case)
    # The mildest failure and a middling one, since another fault usually has another size.
    more = others[:: -max(len(others) // 2, 1)][:2] if fails else []
    found = itertools.chain([first], (examined(placed, screening.case_of(placed)) for placed in more))
    return next((each for each in found if each.located and each.located.doubt), first)
