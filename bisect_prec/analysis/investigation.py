"""What an investigation finds. A pass has no faults, and loads none of the code that diagnoses them."""

from typing import TYPE_CHECKING, NamedTuple

from ..report import Report
from .case import AS_SUBJECT, Plan

if TYPE_CHECKING:
    from .diagnose.finding import Finding


class Investigation(NamedTuple):
    report: Report
    faults: tuple["Finding", ...] = ()
    """Those of the report, as data for a repair."""
    cure: Plan = AS_SUBJECT
