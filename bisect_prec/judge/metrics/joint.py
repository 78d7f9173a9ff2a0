"""The user's own metric of all outputs at once, such as boxes with their scores."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from ...base.numerics.formats import Array
from ...errors import InputError
from . import METRICS, REGISTERED
from .function import Function, as_errors

_Function = TypeVar("_Function", bound=Callable[..., Any])


def register_metric(function: _Function) -> _Function:
    """Make the decorated function a metric by its own name, as in `--metric NAME[:LIMIT]`.

    It takes (got, reference), each a dict of one batch's outputs by name. It returns an error, which passes up to
    the limit (1 by default), or whether they pass: once, or for each row.
    """
    name = getattr(function, "__name__", "")
    if not (callable(function) and name.isidentifier()) or name in METRICS:
        raise InputError(f"register_metric decorates a function with a name of its own, not {name or function!r:.60}.")
    REGISTERED[name] = function
    return function


@dataclass(frozen=True)
class Joint(Function):
    def errors(self, got: Mapping[str, Array], reference: Mapping[str, Array]) -> Array:
        copies = ({name: x.copy() for name, x in outputs.items()} for outputs in (got, reference))
        try:
            return np.atleast_1d(as_errors(self.function(*copies)))
        except Exception as error:
            raise InputError(
                f"The metric {self.label} cannot be used ({type(error).__name__}: {error}). It takes (got, reference), "
                f"which hold {', '.join(got)} by name, and returns an error or whether they pass."
            ) from error
