"""How long work reports on itself."""

from collections.abc import Callable

Progress = Callable[[str, int, int | None], None]
"""Called often with the stage, the work done and its total if known. It may raise Cancelled."""


def silent(stage: str, done: int, total: int | None) -> None:
    """The progress callback of a caller that wants none."""


class News(str):
    """A stage that tells a finding, as soon as it is known. The terminal keeps it on the screen."""
