"""The settings as flags, and the arguments that several commands share."""

import functools
import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from ..errors import InputError
from ..judge.metrics import METRICS
from ..settings import FLAGS, Form, Settings, flag_of

Model = Annotated[
    Path,
    typer.Argument(metavar="MODEL", help="An ONNX file, or an exported folder.", show_default=False, readable=False),
]
Data = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="DATA",
        help="A .npy, .npz, .csv, .tsv or .parquet file, NAME=file.npy for each input, texts, images or audio, a "
        "folder or glob of samples, ONNX test data, or Polygraphy's inputs. Without it, the inputs are random.",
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


_SINGLE: dict[Form, type] = {"switch": bool, "text": str, "count": int, "number": float}
_REPEATED: dict[Form, Callable[[list[str], str], Any]] = {
    "texts": lambda texts, flag: texts,
    "pairs": _pairs,
    "limits": _limits,
    "shapes": _lists(int, "x:[1,3]"),
    "ranges": _lists(float, "x:[-1,1]"),
}

STEPPING = ("state", "steps", "decode", "prompt", "chat")
JUDGING = (
    "precision",
    "accumulate",
    "target",
    "rtol",
    "atol",
    "metric",
    "judge",
    "unordered",
    "mask",
    "group",
    "calibration",
)
GENERATING = ("seed", "input_shapes", "val_range")
LOADING = ("plugins", "custom_ops", "max_elements", "max_iterations", "max_depth")
DEPLOYING = ("deployed", "provider", "provider_options", "opt_level")
ALL = tuple(FLAGS)


def with_settings(*chosen: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Add these flags to a command, and hand them to it as its `settings` parameter."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        names = tuple(dict.fromkeys(chosen))

        @functools.wraps(command)
        def with_flags(**arguments: Any) -> None:
            given = {name: value for name in names if (value := arguments.pop(name)) not in (None, [], ())}
            parsed = {
                name: parse(value, flag_of(name))
                for name, value in given.items()
                if (parse := _REPEATED.get(FLAGS[name].form))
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
    flag, default = FLAGS[name], None
    kind: Any = list[str] | None
    if flag.form in _SINGLE:
        default = getattr(Settings, name)
        kind = _SINGLE[flag.form] | None if default is None else _SINGLE[flag.form]
    text = flag.help.format(metrics=", ".join(METRICS))
    option = typer.Option(flag_of(name), metavar=flag.metavar or None, help=text)
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option])
