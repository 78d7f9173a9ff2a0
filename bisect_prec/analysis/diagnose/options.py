"""A provider's option that cures a kind of fault. Each is tried before it is named."""

from dataclasses import replace
from typing import NamedTuple

from ...backends.provider.deployed import Deployed
from ...base.phrases import relative
from ...errors import CannotProbe
from ..case import Case
from .faults import Faults, Kind


class CuringOption(NamedTuple):
    key: str
    value: str
    l2: float
    """Of the outputs with it, and the other faults cured."""
    has_others: bool

    def __str__(self) -> str:
        names = self.value.split("\n")
        option = f"--provider-option {self.key}={self.value} cures it"
        if names[1:]:
            option = (
                f"The provider's option {self.key} cures it, given the {len(names):,} nodes' names on separate lines"
            )
        others = "with the other faults cured, " if self.has_others else ""
        return f"{option} (tried: {others}the outputs are then {relative(self.l2)} off)."


def curing_option(case: Case, faults: Faults, kind: Kind) -> CuringOption | None:
    backend, cured = case.backend, faults.noise
    if not isinstance(backend, Deployed) or cured is None:
        return None
    for key, value in backend.deployment.careful_options([fault.finding.node.name for fault in kind.faults]):
        case.progress("Trying the provider's options", 0, None)
        try:
            outcome = case.on(replace(case.study, backend=backend.without(**{key: value}))).run(
                faults.plan(kind.faults)
            )
        except CannotProbe:
            continue
        if outcome.size <= max(1, cured.size):
            return CuringOption(key, value, outcome.l2, has_others=len(faults.kinds) > 1)
    return None
