"""The settings as flags, and the arguments that several commands share."""

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from ..errors import InputError
from ..judge.metrics import METRICS
from ..settings import FLAGS, Form, Settings, flag_of
from .help import Described

Decorator = Callable[[Callable[..., None]], Callable[..., None]]

# What is wrong with a path is said where it is opened.
PATH = click.Path(readable=False, path_type=Path)


def path_option(*names: str, metavar: str, help: str, required: bool = False) -> Decorator:
    return click.option(*names, type=PATH, metavar=metavar, help=help, required=required)


def switch(*names: str, help: str) -> Decorator:
    return click.option(*names, is_flag=True, help=help)


with_model = click.argument("model", cls=Described, type=PATH, described="An ONNX file, or an exported folder.")
with_data = click.argument(
    "data",
    cls=Described,
    nargs=-1,
    callback=lambda context, parameter, words: list(words) or None,
    described="A .npy, .npz, .csv, .tsv or .parquet file, NAME=file.npy for each input, texts, images or audio, a "
    "folder or glob of samples, ONNX test data, or Polygraphy's inputs. Without it, the inputs are random.",
)
with_json = path_option("--json", metavar="FILE", help="Save the result as JSON.")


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


_SINGLE: dict[Form, type] = {"text": str, "count": int, "number": float}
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


def with_settings(*chosen: str) -> Decorator:
    """Add these flags to a command, and hand them to it as its `settings` parameter."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        names = tuple(dict.fromkeys(chosen))

        @functools.wraps(command)
        def with_flags(**arguments: Any) -> None:
            given = {name: value for name in names if (value := arguments.pop(name)) not in (None, ())}
            parsed = {
                name: parse(list(value), flag_of(name))
                for name, value in given.items()
                if (parse := _REPEATED.get(FLAGS[name].form))
            }
            command(settings=Settings(**given | parsed), **arguments)

        for name in reversed(names):
            _option(name)(with_flags)
        return with_flags

    return decorate


def _option(name: str) -> Decorator:
    flag = FLAGS[name]
    text = flag.help.format(metrics=", ".join(METRICS))
    if flag.form == "switch":
        return switch(flag_of(name), name, help=text)
    option = functools.partial(click.option, flag_of(name), name, metavar=flag.metavar or None, help=text)
    if flag.form in _REPEATED:
        return option(multiple=True)
    return option(type=_SINGLE[flag.form], default=getattr(Settings, name), show_default=True)
