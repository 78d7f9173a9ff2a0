"""The user's own operators and code."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Collection
from pathlib import Path
from types import ModuleType
from typing import Any, get_args

from ..errors import InputError
from .registry import Function, Terms, Trait, load_operators, operator


def register_operator(
    op_type: str,
    domain: str = "",
    derivative: Callable[..., Any] | None = None,
    *,
    traits: Collection[Trait] = (),
    terms: Terms | None = None,
) -> Callable[[Function], Function]:
    """Make the decorated function the float64 reference of an operator, at every opset.

    Inputs are positional, attributes are keywords, and floats come and go as float64 arrays.
    `derivative(cotangent, *inputs, **attributes)` returns the first input's cotangent, or a tuple with one per input.
    `traits` tell the analyses what kind of operator it is, and `terms(result, *inputs, **attributes)` how many terms
    are in one element's sum. docs/operators.md lists them.
    """
    known = ", ".join(get_args(Trait))
    if isinstance(traits, str) or not isinstance(traits, Collection):
        raise InputError(f"The traits of {op_type} are a list, not {traits!r}. Choose from {known}.")
    if unknown := [trait for trait in traits if trait not in get_args(Trait)]:
        raise InputError(f"There is no trait {unknown[0]}. Choose from {known}.")
    if terms is not None and not callable(terms):
        raise InputError(f"The terms of {op_type} are a function of (result, *inputs, **attributes), not {terms!r}.")
    load_operators([domain])
    return operator(op_type, domain=domain, since=0, traits=traits, terms=terms, overrides=True, derivative=derivative)


def import_user_code(source: str) -> ModuleType:
    """A .py file, or a module that can be imported from the working directory."""
    try:
        if not source.endswith(".py"):
            if os.getcwd() not in sys.path:
                sys.path.append(os.getcwd())
            return importlib.import_module(source)
        spec = importlib.util.spec_from_file_location(f"bisect_prec_user_{Path(source).stem}", source)
        assert spec is not None and spec.loader is not None
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module
    except Exception as error:
        raise InputError(f"Cannot import {source}: {type(error).__name__}: {error}. Check that it runs.") from error
