"""The table of float64 operators, and the contract that each one follows.

An operator is a plain function. Inputs are positional, with None for an omitted optional one, and
attributes are keyword-only, named and defaulted as in the ONNX specification. It returns one value,
or a tuple with one value per output, and never writes to its inputs.

Float tensors arrive as float64 and leave as float64. Other tensors keep their numpy dtype (object for
strings). A sequence is a list, a map is a dict, and an empty optional is None.

A function may also ask for these keywords:

    outputs    how many outputs the node has
    opset      the model's version of the operator's domain
    rng        a generator that gives the same draw in every run of this node
    cache      a dict that lives as long as the node, for work that depends on attributes alone
    rounding   False if the node's quantised output is only dequantised again, so that the rounding
               and the saturation are skipped and the output is float64, in units of the grid

A node with an attribute that its function does not name is unchecked, as is one whose function raises
Unsupported. Any other exception means that the input values are invalid.

The analyses know an operator by its traits, not by its name:

    moves          its float outputs are only elements of its first input, or it reads only that shape
    picks          its outputs are elements or averages of its inputs, so it keeps their scale
    sums           it adds values of either sign, which can cancel
    adds           it does so element by element, with one term from each input
    terms          a function of (result, *inputs, **attributes): how many terms are in one element's sum
    squares        its kernel squares the input
    steps          it is constant between jumps
    jumps          it has jumps, and slopes between them
    probabilities  each element of its result is a probability
"""

import importlib
import inspect
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Literal, TypeVar

import numpy as np

from ..graph.model import Node

Array = np.ndarray[Any, Any]
Function = TypeVar("Function", bound=Callable[..., Any])

ML = "ai.onnx.ml"
MICROSOFT = "com.microsoft"
_PACKAGES = {"": "ops", ML: "ml", MICROSOFT: "microsoft"}

Trait = Literal["picks", "sums", "adds", "squares", "steps", "jumps", "probabilities"]
Terms = Callable[..., int]


@dataclass(frozen=True)
class Operator:
    function: Callable[..., Any]
    since: int
    widen: bool
    moves: bool
    traits: frozenset[Trait] = frozenset()
    terms: Terms | None = None
    derivative: Callable[..., Any] | None = None
    """A plugin's own. Those of the built-in operators are in derivatives/."""

    @cached_property
    def keywords(self) -> frozenset[str] | None:
        """The keywords that the function takes, or None if it takes any attribute."""
        parameters = inspect.signature(self.function).parameters.values()
        if any(p.kind is p.VAR_KEYWORD for p in parameters):
            return None
        return frozenset(p.name for p in parameters if p.kind is not p.VAR_POSITIONAL)

    @cached_property
    def context(self) -> frozenset[str]:
        """The keywords that the function asks of the engine."""
        parameters = inspect.signature(self.function).parameters.values()
        named = {p.name for p in parameters if p.kind is p.KEYWORD_ONLY}
        return frozenset({"outputs", "opset", "rng", "cache", "rounding"} & named)


OPERATORS: dict[tuple[str, str], list[Operator]] = {}


def operator(
    *names: str,
    domain: str = "",
    since: int = 1,
    widen: bool = True,
    moves: bool = False,
    traits: Collection[Trait] = (),
    terms: Terms | None = None,
    overrides: bool = False,
    derivative: Callable[..., Any] | None = None,
) -> Callable[[Function], Function]:
    """Register a function for opsets from `since` until the next function of the same name.

    With `widen=False`, float inputs keep whatever dtype they have. `moves` implies that: moving commutes
    with rounding, so a Gather never converts its whole table. `overrides` drops the functions registered so far.
    """
    implied: dict[Trait, bool] = {"picks": moves, "sums": terms is not None or "adds" in traits}
    all_traits = frozenset([*traits, *filter(implied.__getitem__, implied)])

    def register(function: Function) -> Function:
        for name in names:
            versions = [v for v in OPERATORS.get((domain, name), []) if v.since != since and not overrides]
            versions.append(Operator(function, since, widen and not moves, moves, all_traits, terms, derivative))
            OPERATORS[domain, name] = sorted(versions, key=lambda version: -version.since)
        return function

    return register


def load_operators(domains: Iterable[str]) -> None:
    for domain in ("", *domains):
        _load(domain)


@cache
def _load(domain: str) -> None:
    """Importing a domain's package registers its built-in operators."""
    if domain in _PACKAGES:
        importlib.import_module(f".{_PACKAGES[domain]}", __package__)


def find_operator(domain: str, name: str, opset: int) -> Operator | None:
    if (domain, name) not in OPERATORS:
        _load(domain)
    for version in OPERATORS.get((domain, name), ()):
        if version.since <= opset:
            return version
    return None


def operator_of(node: Node) -> Operator | None:
    return find_operator(node.domain, node.op, node.opset)


def has_trait(node: Node, trait: Trait) -> bool:
    found = operator_of(node)
    return found is not None and trait in found.traits


def terms_of(node: Node, inputs: list[Any], result: Array) -> int:
    """How many terms are in one element's sum, or 0 if the operator has no long sums."""
    found = operator_of(node)
    return found.terms(result, *inputs, **node.attributes) if found and found.terms else 0
