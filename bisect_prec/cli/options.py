"""The flags that several commands share, each defined once and named as its setting."""

import functools
import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from ..errors import InputError
from ..judge.metrics import METRICS
from ..settings import Settings, flag_of

Model = Annotated[Path, typer.Argument(metavar="MODEL", help="An ONNX file.", show_default=False, readable=False)]
Data = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="DATA",
        help="A .npy, .npz, .csv, .tsv or .parquet file, NAME=file.npy for each input, a folder or glob of samples, "
        "ONNX test data, or Polygraphy's inputs. Without it, the inputs are random.",
        show_default=False,
    ),
]
Json = Annotated[Path | None, typer.Option("--json", metavar="FILE", help="Save the result as JSON.")]


def _limits(texts: list[str], flag: str) -> float | dict[str, float]:
    limits = {}
    for text in texts:
        name, _, value = text.rpartition(":")
        try:
            limits[name] = float(value)
        except ValueError:
            raise InputError(f"{flag} takes a number or NAME:NUMBER, not {text}.") from None
    return limits[""] if limits.keys() == {""} else limits


def _lists(convert: Callable[[str], Any], example: str) -> Callable[[list[str], str], dict[str, list[Any]]]:
    def parse(texts: list[str], flag: str) -> dict[str, list[Any]]:
        parsed = {}
        for text in texts:
            name, _, values = text.rpartition(":")
            try:
                parsed[name] = [convert(item) for item in re.split(r"[,x\s]+", values.strip("[]() ")) if item]
            except ValueError:
                raise InputError(f"{flag} cannot read {text}. Write it as in {flag} {example}.") from None
        return parsed

    return parse


def _pairs(texts: list[str], flag: str) -> dict[str, str]:
    if bad := [text for text in texts if "=" not in text]:
        raise InputError(f"{flag} takes KEY=VALUE, not {bad[0]}.")
    return {key: value for key, _, value in (text.partition("=") for text in texts)}


class _Flag(NamedTuple):
    kind: type
    metavar: str
    help: str
    parse: Callable[[list[str], str], Any] | None = None
    """For a flag that can be repeated."""


def _as_given(texts: list[str], flag: str) -> list[str]:
    return texts


_FLAGS = {
    "precision": _Flag(str, "P", "float32, float16, bfloat16, tf32, a float8 type or int8. Default: as stored."),
    "accumulate": _Flag(str, "P", "Kernels work in 16 bits inside too."),
    "target": _Flag(str, "NAME", "Emulate these kernels: webgpu, cuda, or a file of `measure`."),
    "rtol": _Flag(str, "[NAME:]R", "A relative tolerance for each element.", _limits),
    "atol": _Flag(str, "[NAME:]A", "An absolute tolerance for each element.", _limits),
    "metric": _Flag(str, "[GLOB=]M[:LIMIT]", f"One of {', '.join(METRICS)}.", _as_given),
    "judge": _Flag(str, "GLOB", "Judge only these outputs.", _as_given),
    "unordered": _Flag(bool, "", "Match the outputs' rows first, as for detections."),
    "mask": _Flag(str, "INPUT", "Leave out positions where this input is zero."),
    "state": _Flag(str, "OUT=IN", "Feed an output back. Each sample is a step.", _as_given),
    "steps": _Flag(int, "N", "With --state, repeat the samples up to N steps."),
    "decode": _Flag(int, "N", "Generate N tokens, and compare each step."),
    "prompt": _Flag(str, "TEXT", "For --decode, with a tokenizer.json beside MODEL.", _as_given),
    "strict": _Flag(bool, "", "Fail on any crossing, even one that heals."),
    "exhaustive": _Flag(bool, "", "Probe every prefix, in order."),
    "rank": _Flag(bool, "", "Measure the effect of nodes and modules."),
    "budget": _Flag(float, "SECONDS", "Time for each search."),
    "reference": _Flag(str, "MODEL", "The original of a quantised or 16-bit model."),
    "calibration": _Flag(str, "METHOD", "For int8: minmax, entropy[:BINS] or percentile[:P]."),
    "deployed": _Flag(bool, "", "One optimised session, with its fusions."),
    "provider": _Flag(str, "NAME", "That session's execution provider."),
    "provider_options": _Flag(str, "KEY=VALUE", "An option of that provider.", _pairs),
    "opt_level": _Flag(str, "LEVEL", "Its optimisation: none, basic, extended or all."),
    "against": _Flag(str, "SOURCE", "Another implementation: recorded tensors, module:function or lib.so:symbol."),
    "truth": _Flag(str, "FILE", "The source library's outputs, to judge against."),
    "seed": _Flag(int, "N", "For random inputs and random operators."),
    "input_shapes": _Flag(str, "NAME:[D,...]", "The shape of a random input.", _lists(int, "x:[1,3]")),
    "val_range": _Flag(
        str, "[NAME:][LOW,HIGH]", "The range of random inputs. Default: [0,1].", _lists(float, "x:[-1,1]")
    ),
    "batch_size": _Flag(int, "ROWS", "Stream the data in batches."),
    "scheduler": _Flag(str, "ADDRESS", "Spread the batches over this Dask cluster."),
    "plugins": _Flag(str, "FILE.py", "A file that registers float64 operators.", _as_given),
    "custom_ops": _Flag(str, "LIB.so", "An onnxruntime custom-operator library.", _as_given),
    "max_elements": _Flag(int, "N", "In a tensor or a data file."),
    "max_iterations": _Flag(int, "N", "Of loops, in one run."),
    "max_depth": _Flag(int, "N", "Of subgraphs and functions."),
}

STEPPING = ("state", "steps", "decode", "prompt")
JUDGING = ("precision", "accumulate", "target", "rtol", "atol", "metric", "judge", "unordered", "mask", "calibration")
GENERATING = ("seed", "input_shapes", "val_range")
LOADING = ("plugins", "custom_ops", "max_elements", "max_iterations", "max_depth")
DEPLOYING = ("deployed", "provider", "provider_options", "opt_level")
ALL = tuple(_FLAGS)


def with_settings(*chosen: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Add these flags to a command, and hand them to it as its `settings` parameter."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        names = tuple(dict.fromkeys(chosen))

        @functools.wraps(command)
        def with_flags(**arguments: Any) -> None:
            given = {name: value for name in names if (value := arguments.pop(name)) not in (None, [], ())}
            parsed = {
                name: parse(value, flag_of(name)) for name, value in given.items() if (parse := _FLAGS[name].parse)
            }
            command(settings=Settings(**given | parsed), **arguments)

        own = [p for p in inspect.signature(command).parameters.values() if p.name != "settings"]
        own = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in own]
        parameters = [*own[:2], *map(_parameter, names), *own[2:]]
        with_flags.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        with_flags.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return with_flags

    return decorate


def _parameter(name: str) -> inspect.Parameter:
    flag = _FLAGS[name]
    default = None if flag.parse else getattr(Settings, name)
    kind: Any = list[str] | None if flag.parse else flag.kind | None if default is None else flag.kind
    option = typer.Option(flag_of(name), metavar=flag.metavar or None, help=flag.help)
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option])
