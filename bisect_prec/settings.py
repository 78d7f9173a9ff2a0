"""The options of an analysis. The command line's flags have the same names."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from os import PathLike
from typing import Any, Literal, NamedTuple, TypedDict, get_args, get_origin, get_type_hints

from .errors import InputError

Limit = float | Mapping[str, float] | None
"""One value, or values by output name, where the name '' stands for all other tensors."""

_Metric = str | Callable[[Any, Any], Any]
Metrics = _Metric | Sequence[_Metric] | Mapping[str, _Metric | Sequence[_Metric]]
"""As in --metric, or functions of (got, reference). A mapping is by a glob of output names."""


Form = Literal["switch", "text", "count", "number", "texts", "pairs", "limits", "shapes", "ranges"]
"""How a flag is typed. Those from texts on can be repeated."""

_RUNS, _PASSES, _STEPS, _DATA, _SEARCH = "What runs", "What passes", "In steps", "Data", "The search"
_OWN = "Your own operators, and limits"


class Flag(NamedTuple):
    group: str
    form: Form
    metavar: str
    help: str


def _option(default: Any, group: str, form: Form, metavar: str, help: str) -> Any:
    metadata = {"flag": Flag(group, form, metavar, help)}
    return (
        field(default_factory=dict, metadata=metadata) if default == {} else field(default=default, metadata=metadata)
    )


class Options(TypedDict, total=False):
    """The fields of Settings as keyword arguments, for type checkers."""

    precision: str | None
    accumulate: str | None
    target: str | None
    rtol: Limit
    atol: Limit
    metric: Metrics
    judge: str | Sequence[str]
    unordered: bool
    mask: str | None
    group: int | None
    state: str | Sequence[str]
    steps: int | None
    decode: int | None
    prompt: str | Sequence[str]
    chat: bool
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
    """Each option with its default and its flag. From Python, `truth` can be arrays, a DataFrame or a function."""

    precision: str | None = _option(
        None, _RUNS, "text", "P", "float32, float16, bfloat16, tf32, a float8 type or int8. Default: as stored."
    )
    target: str | None = _option(
        None, _RUNS, "text", "NAME", "Emulate these kernels: webgpu, cuda, or a file of `measure`."
    )
    accumulate: str | None = _option(None, _RUNS, "text", "P", "Kernels work in 16 bits inside too.")
    calibration: str = _option("minmax", _RUNS, "text", "METHOD", "For int8: minmax, entropy[:BINS] or percentile[:P].")
    deployed: bool = _option(False, _RUNS, "switch", "", "One optimised session, with its fusions.")
    provider: str | None = _option(None, _RUNS, "text", "NAME", "That session's execution provider.")
    provider_options: Mapping[str, Any] = _option({}, _RUNS, "pairs", "KEY=VALUE", "An option of that provider.")
    opt_level: str | None = _option(None, _RUNS, "text", "LEVEL", "Its optimisation: none, basic, extended or all.")
    against: str | None = _option(
        None, _RUNS, "text", "SOURCE", "Another implementation: recorded tensors, module:function or lib.so:symbol."
    )

    truth: Any = _option(None, _PASSES, "text", "FILE", "The source library's outputs, to judge against.")
    reference: str | None = _option(None, _PASSES, "text", "MODEL", "The original of a quantised or 16-bit model.")
    rtol: Limit = _option(None, _PASSES, "limits", "[NAME:]R", "A relative tolerance for each element.")
    atol: Limit = _option(None, _PASSES, "limits", "[NAME:]A", "An absolute tolerance for each element.")
    metric: Metrics = _option((), _PASSES, "texts", "[GLOB=]M[:LIMIT]", "One of {metrics}.")
    judge: str | Sequence[str] = _option((), _PASSES, "texts", "GLOB", "Judge only these outputs.")
    unordered: bool = _option(False, _PASSES, "switch", "", "Match the outputs' rows first, as for detections.")
    mask: str | None = _option(None, _PASSES, "text", "INPUT", "Leave out positions where this input is zero.")
    group: int | None = _option(None, _PASSES, "count", "N", "Each N rows belong together, as a query's results do.")
    strict: bool = _option(False, _PASSES, "switch", "", "Fail if any inner tensor is outside the tolerance.")

    state: str | Sequence[str] = _option((), _STEPS, "texts", "OUT=IN", "Feed an output back. Each sample is a step.")
    steps: int | None = _option(None, _STEPS, "count", "N", "With --state, repeat the samples up to N steps.")
    decode: int | None = _option(None, _STEPS, "count", "N", "Generate N tokens, and compare each step.")
    prompt: str | Sequence[str] = _option(
        (), _STEPS, "texts", "TEXT", "For --decode, with a tokenizer.json beside MODEL."
    )

    chat: bool = _option(False, _DATA, "switch", "", "Put each text through the folder's chat template.")
    seed: int = _option(0, _DATA, "count", "N", "For random inputs and random operators.")
    input_shapes: Mapping[str, Sequence[int]] = _option(
        {}, _DATA, "shapes", "NAME:[D,...]", "The shape of a random input."
    )
    val_range: Mapping[str, Sequence[float]] = _option(
        {}, _DATA, "ranges", "[NAME:][LOW,HIGH]", "The range of random inputs. Default: [0,1]."
    )
    batch_size: int | None = _option(None, _DATA, "count", "ROWS", "Stream the data in batches.")
    scheduler: str | None = _option(None, _DATA, "text", "ADDRESS", "Spread the batches over this Dask cluster.")

    exhaustive: bool = _option(False, _SEARCH, "switch", "", "Try every node in order, in place of a binary search.")
    rank: bool = _option(False, _SEARCH, "switch", "", "Measure the effect of nodes and modules.")
    budget: float = _option(120.0, _SEARCH, "number", "SECONDS", "Time for each search.")

    plugins: Sequence[str] = _option(
        (), _OWN, "texts", "FILE.py", "A file that registers float64 operators or metrics."
    )
    custom_ops: Sequence[str] = _option((), _OWN, "texts", "LIB.so", "An onnxruntime custom-operator library.")
    max_elements: float = _option(1_000_000_000, _OWN, "count", "N", "In a tensor or a data file.")
    max_iterations: float = _option(100_000, _OWN, "count", "N", "Of loops, in one run.")
    max_depth: int = _option(24, _OWN, "count", "N", "Of subgraphs and functions.")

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
        kept = {name for name, flag in FLAGS.items() if flag.group in (_RUNS, _OWN)} | {"seed"}
        return Settings(**{name: value for name, value in self.changed().items() if name in kept - {"against"}})

    def changed(self) -> dict[str, Any]:
        """The settings that differ from the defaults, and that a command line could give."""
        defaults, own = vars(Settings()), vars(self) | ({"truth": None} if self.has_truth_in_memory else {})
        return {
            name: value
            for name, value in own.items()
            if value != defaults[name] and not (isinstance(value, list) and not value)
        }


FLAGS: dict[str, Flag] = {each.name: each.metadata["flag"] for each in fields(Settings)}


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
            texts = [f"{key}{joint if key else ''}{str(item).replace(' ', '')}" for key, item in value.items()]
        words += [flag_of(name)] if value is True else [word for text in texts for word in (flag_of(name), _word(text))]
    return words


def _word(value: object) -> str:
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)
