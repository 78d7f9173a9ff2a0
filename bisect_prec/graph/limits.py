"""Bounds on what a model may ask for, so that a damaged or hostile one ends with a message."""

import math
import os
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from ..errors import InputError
from ..settings import Settings

# Measured: a tensor that waits is held in float64 and as the backend's. One that is compared has several copies.
_WAITING_BYTES, _WORKING_BYTES = 12, 32
# Python, the libraries and their threads.
_OWN_BYTES = 200 << 20
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@dataclass(frozen=True)
class Limits:
    max_elements: float = Settings.max_elements
    max_iterations: float = Settings.max_iterations
    max_depth: int = Settings.max_depth


class LimitError(InputError):
    """A limit was passed. The message names the flag that raises it."""


def check_elements(count: float, limits: Limits, what: str) -> None:
    if count > limits.max_elements:
        raise LimitError(
            f"{what} would hold {count:,.0f} elements, over the limit of {limits.max_elements:,}. "
            "If that is intended, raise it with --max-elements."
        )


def check_tensor(count: float, limits: Limits, what: str, waiting: int = 0) -> None:
    """It must also fit in memory, beside the `waiting` elements of others, unless the user has set the limit."""
    check_elements(count, limits, what)
    needed = _OWN_BYTES + _WORKING_BYTES * count + _WAITING_BYTES * waiting
    if needed > usable_memory() and limits.max_elements == Limits.max_elements:
        raise LimitError(
            f"{what} would hold {count:,.0f} elements, for which the analysis needs about {needed / 2**30:,.1f} GB of "
            f"memory, and there is {usable_memory() / 2**30:,.1f} GB. Try a smaller input or --batch-size. "
            f"To try anyway, pass --max-elements {2 * int(limits.max_elements)}."
        )


@cache
def usable_memory() -> float:
    """In bytes: the machine's, or less in a container or under ulimit. Windows has none of these to ask."""
    bounds = [math.inf]
    with suppress(ImportError):
        import resource

        bounds += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
        bounds.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            bounds.append(int(Path(path).read_text()))
    return min(bound for bound in bounds if bound > 0)
