"""A limit on the time of a search."""

import time

from ..progress import Progress, silent


class OutOfBudget(Exception):
    pass


class Budget:
    def __init__(self, stage: str, seconds: float = float("inf"), progress: Progress = silent) -> None:
        self.evaluations = 0
        self._stage, self._progress = stage, progress
        self._deadline = time.monotonic() + seconds

    def spend(self, enforce: bool = True) -> None:
        """Call before each evaluation."""
        if enforce and time.monotonic() > self._deadline:
            raise OutOfBudget
        self._progress(self._stage, self.evaluations, None)
        self.evaluations += 1
