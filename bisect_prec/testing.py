"""An assertion for test suites."""

from typing import Unpack

from .api import analyze
from .data.dataset import DataSource
from .graph.load import ModelSource
from .report import Report
from .settings import Options
from .views.terminal import short_report

__all__ = ["assert_precise"]


def assert_precise(
    model: ModelSource, data: DataSource = None, *, autocast: str | None = None, **options: Unpack[Options]
) -> Report:
    """Fail, with the short report as the message, unless the verdict is `pass`."""
    __tracebackhide__ = True
    report = analyze(model, data, autocast=autocast, **options)
    if report.verdict != "pass":
        raise AssertionError(short_report(report))
    return report
