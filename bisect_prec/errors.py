"""The exceptions that cross module boundaries."""

from collections.abc import Iterator
from contextlib import contextmanager


class InputError(Exception):
    """A model, data file or option cannot be used. The message names the cause and the next step."""

    def __init__(self, message: str, command: str | None = None) -> None:
        super().__init__(message, command)
        self.lines = (message, f"  {command}") if command else (message,)

    def __str__(self) -> str:
        return "\n".join(self.lines)


class Unsupported(Exception):
    """An operator has no implementation for these attributes or types."""


class NodeError(Exception):
    """A node refused the values that it was given, such as an index out of range."""

    def __init__(self, node: str, op: str, reason: str) -> None:
        super().__init__(node, op, reason)
        self.node, self.op, self.reason = node, op, reason

    def __str__(self) -> str:
        return f"{self.node} ({self.op}) raised: {self.reason}"


class CannotProbe(Exception):
    """This prefix cannot be built or loaded. That says nothing of its numbers."""


class Cancelled(Exception):
    """Raised from a progress callback to stop the work that called it."""


@contextmanager
def blaming_the_data() -> Iterator[None]:
    """What float64 cannot run is bad input, not a finding."""
    try:
        yield
    except NodeError as error:
        raise InputError(
            f"The model cannot run on this data even in float64: {error}. Check the inputs' shapes and values."
        ) from error


@contextmanager
def having_to_load() -> Iterator[None]:
    """A prefix that does not load can be skipped, and the whole model cannot."""
    try:
        yield
    except CannotProbe as error:
        reason = str(error).rstrip(".")
        raise InputError(
            f"onnxruntime cannot load the model: {reason}. Try it without --deployed and --provider."
        ) from error
