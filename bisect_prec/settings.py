"""The options of an analysis. The command line's flags have the same names."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from os import PathLike
from typing import Any, TypedDict, get_args, get_origin, get_type_hints

from .errors import InputError

Limit = float | Mapping[str, float] | None
"""One value, or values by output name, where the name '' stands for all other tensors."""

_Metric = str | Callable[[Any, Any], Any]
Metrics = _Metric | Sequence[_Metric] | Mapping[str, _Metric | Sequence[_Metric]]
"""As in --metric, or functions of (got, reference). A mapping is by a glob of output names."""


_WHO_COMPUTES = (
    "precision accumulate target calibration deployed provider provider_options opt_level custom_ops seed".split()
)


class Options(TypedDict, total=False):
    """The keyword arguments of the API. docs/cli.md says what each one does."""

    precision: str | None
    accumulate: str | None
    target: str | None
    rtol: Limit
    atol: Limit
    metric: Metrics
    judge: str | Sequence[str]
    unordered: bool
    mask: str | None
    state: str | Sequence[str]
    steps: int | None
    decode: int | None
    prompt: str | Sequence[str]
    strict: bool
    exhaustive: bool
    rank: bool
    budget: float
    reference: str | None
    calibration: str
    deployed: bool
    provider: str | None
    provider_options: Mapping[str, Any]
    opt_level: str | None
    against: str | None
    truth: Any
    seed: int
    input_shapes: Mapping[str, Sequence[int]]
    val_range: Mapping[str, Sequence[float]]
    batch_size: int | None
    scheduler: str | None
    plugins: Sequence[str]
    custom_ops: Sequence[str]
    max_elements: int
    max_iterations: int
    max_depth: int


@dataclass(frozen=True)
class Settings:
    """Options with their defaults filled in."""

    precision: str | None = None
    accumulate: str | None = None
    target: str | None = None
    rtol: Limit = None
    atol: Limit = None
    metric: Metrics = ()
    judge: str | Sequence[str] = ()
    unordered: bool = False
    mask: str | None = None
    state: str | Sequence[str] = ()
    steps: int | None = None
    decode: int | None = None
    prompt: str | Sequence[str] = ()
    strict: bool = False
    exhaustive: bool = False
    rank: bool = False
    budget: float = 120.0
    reference: str | None = None
    calibration: str = "minmax"
    deployed: bool = False
    provider: str | None = None
    provider_options: Mapping[str, Any] = field(default_factory=dict)
    opt_level: str | None = None
    against: str | None = None
    truth: Any = None
    """A path or, from Python, arrays, a DataFrame or a function."""
    seed: int = 0
    input_shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    val_range: Mapping[str, Sequence[float]] = field(default_factory=dict)
    batch_size: int | None = None
    scheduler: str | None = None
    plugins: Sequence[str] = ()
    custom_ops: Sequence[str] = ()
    max_elements: float = 1_000_000_000
    """In one computed tensor, or in one data file."""
    max_iterations: float = 100_000
    """Of all loop bodies together, in one run of the model."""
    max_depth: int = 24
    """Of subgraphs and function calls inside one another."""

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "Settings":
        """From a caller's keyword arguments."""
        kinds = get_type_hints(cls)
        for name, value in options.items():
            if name not in kinds:
                raise InputError(f"There is no option {name}. Choose from {', '.join(kinds)}.")
            if not _fits(value, kinds[name]):
                wanted = re.sub(r"\w+\.|<class '|'>", "", str(kinds[name]))
                raise InputError(f"The option {name} takes {wanted}, not {value!r:.60}.")
        return cls(**options)

    @property
    def is_deployed(self) -> bool:
        return bool(self.deployed or self.provider or self.provider_options or self.opt_level)

    @property
    def is_stepped(self) -> bool:
        return bool(self.state or self.decode)

    @property
    def has_truth_in_memory(self) -> bool:
        return not isinstance(self.truth, str | PathLike | None)

    def only_who_computes(self) -> "Settings":
        """For another model on the same backend."""
        return Settings(**{name: value for name, value in self.changed().items() if name in _WHO_COMPUTES})

    def changed(self) -> dict[str, Any]:
        """The settings that differ from the defaults, and that a command line could give."""
        defaults, own = vars(Settings()), vars(self) | ({"truth": None} if self.has_truth_in_memory else {})
        return {
            name: value
            for name, value in own.items()
            if value != defaults[name] and not (isinstance(value, list) and not value)
        }


def _fits(value: Any, kind: Any) -> bool:
    """As loosely as the code reads it: a path is a str, any number a float, and any collection a sequence."""
    origin, arguments = get_origin(kind), get_args(kind)
    if kind is Any or origin is Callable:
        return kind is Any or callable(value)
    if origin is Mapping:
        return isinstance(value, Mapping) and all(
            isinstance(k, str) and _fits(x, arguments[1]) for k, x in value.items()
        )
    if origin is Sequence:
        is_many = isinstance(value, Collection) and not isinstance(value, str | bytes | Mapping)
        return is_many and all(_fits(item, arguments[0]) for item in value)
    if arguments:
        return any(_fits(value, argument) for argument in arguments)
    if kind is bool:
        return value is None or (not isinstance(value, Collection) and value in (True, False))
    looser: dict[type, Any] = {str: (str, PathLike), float: Real, int: Integral}
    return isinstance(value, looser.get(kind, kind))


def flag_of(setting: str) -> str:
    return "--" + {"plugins": "plugin", "provider_options": "provider-option"}.get(setting, setting.replace("_", "-"))


def flags_of(options: Mapping[str, Any]) -> list[str]:
    """Settings, in their JSON form, as words of a command line."""
    words: list[str] = []
    for name, value in options.items():
        texts = value if isinstance(value, list) else [value]
        if isinstance(value, dict):
            joint = "=" if name == "provider_options" else ":"
            texts = [f"{key}{joint * bool(key)}{str(item).replace(' ', '')}" for key, item in value.items()]
        words += [flag_of(name)] if value is True else [word for text in texts for word in (flag_of(name), str(text))]
    return words
