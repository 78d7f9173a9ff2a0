"""The first pass over all the data, which gives the verdict and chooses the batch to investigate."""

from collections.abc import Iterator
from functools import cached_property

from ..base.numerics.formats import Array
from ..base.progress import Progress
from ..data.dataset import Batch, Dataset
from ..graph.model import Values
from ..report import Report
from ..settings import Settings
from .case import Study
from .investigate import investigate
from .investigation import Investigation
from .locate.screen import Runner, Screening, batches_of, screen


class Survey:
    """Of batches that each run once. A program with steps, or an oracle with results of its own, refines it."""

    def __init__(self, study: Study, dataset: Dataset, settings: Settings, runner: Runner, progress: Progress) -> None:
        self.study, self.dataset, self.settings, self.runner, self.progress = study, dataset, settings, runner, progress

    def batches(self) -> Iterator[Batch]:
        """In the form that is searched."""
        return batches_of(self.dataset, self.study, self.settings.batch_size)

    def whole_batches(self) -> Iterator[Batch]:
        """In a form that gives all of their outputs."""
        return self.batches()

    def batches_to_pass(self) -> Iterator[Batch]:
        """With whatever the verdict holds them to."""
        return self.batches()

    @cached_property
    def screening(self) -> Screening:
        return screen(self.study, self.batches, self.progress, self.runner, self.settings.strict)

    def investigation(self, with_shares: bool) -> Investigation:
        return investigate(self.screening, self.settings, with_shares)

    def described(self, report: Report) -> Report:
        """With what the pass found besides the verdict."""
        return report

    def limits(self) -> list[str]:
        """What a search on `batches` cannot vouch for."""
        return []

    def truth_of(self, rows: Array | None) -> Values:
        """The given results of these rows, or else of the batch that was traced."""
        return {}
