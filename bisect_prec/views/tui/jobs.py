"""Work that needs the model. It runs in a thread, one job at a time, because an analysis is not thread-safe."""

import asyncio
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from textual.dom import DOMNode

from ...errors import Cancelled, InputError
from ...report import Report

if TYPE_CHECKING:
    from ...analysis.analysis import Analysis

CANCELLED = "Cancelled."


class Job(NamedTuple):
    title: str
    work: Callable[["Analysis"], Any]
    """Runs in the thread."""
    done: Callable[[Any], None]
    failed: Callable[[str], None]
    writes: bool = False
    """Its result is told even if it was cancelled too late, since the file is then there."""
    gives_way: bool = False
    """The user did not ask for it, so any other job replaces it."""


class Jobs:
    def __init__(self, owner: DOMNode, report: Report, analysis: "Analysis | None", report_path: Path | None) -> None:
        self._owner, self._report, self._report_path = owner, report, report_path
        self.analysis = analysis
        self.running: Job | None = None
        self._waiting: Job | None = None
        self._cancelled = threading.Event()
        self._stage, self._started = "", 0.0

    @property
    def is_busy(self) -> bool:
        """Whether a new job would be refused."""
        return any(job and not job.gives_way for job in (self.running, self._waiting))

    def start(self, job: Job) -> None:
        assert not self.is_busy
        if self.running:
            self._cancelled.set()
            self._waiting = job
            return
        self.running, self._stage, self._started = job, "", time.monotonic()
        self._cancelled.clear()
        self._owner.run_worker(self._supervise(job))

    def cancel(self) -> None:
        self._waiting = None
        self._cancelled.set()

    def status(self) -> str:
        job = self._waiting or self.running
        if job is None:
            return ""
        if self._cancelled.is_set() and not self._waiting:
            return f"{job.title}: cancelling…"
        return f"{job.title}, {time.monotonic() - self._started:.0f} s{self._stage}. Esc cancels."

    def _progress(self, stage: str, done: int, total: int | None) -> None:
        if self._cancelled.is_set():
            raise Cancelled
        count = f" {done:,} of {total:,}" if total else f" {done:,}" if done else ""
        self._stage = f": {stage[:1].lower()}{stage[1:]}{count}"

    async def _supervise(self, job: Job) -> None:
        result, problem = await asyncio.to_thread(self._attempt, job)
        was_cancelled, waiting = self._cancelled.is_set(), self._waiting
        self.running = self._waiting = None
        if waiting:
            self.start(waiting)
        elif problem or (was_cancelled and not job.writes):
            job.failed(problem or CANCELLED)
        else:
            job.done(result)

    def _attempt(self, job: Job) -> tuple[Any, str | None]:
        try:
            if self.analysis is None:
                self._progress("Finding the model", 0, None)
                from ..reopen import reopen  # this loads onnxruntime

                self.analysis = reopen(self._report, self._report_path, self._progress)
            self.analysis.progress = self._progress
            return job.work(self.analysis), None
        except Cancelled:
            return None, CANCELLED
        except InputError as error:
            return None, " ".join(error.lines)
        except MemoryError:
            return None, "Out of memory."
        except Exception as error:  # a failed job must not take the user's marks with it
            return None, f"Internal error ({type(error).__name__}: {error}). Please report it."
