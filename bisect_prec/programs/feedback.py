"""Which outputs can go back into which inputs, and what to type for that."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from difflib import SequenceMatcher

from onnx import TensorProto

from ..base.phrases import command, listed, shape_text
from ..errors import InputError
from ..graph.model import Graph, Model, declared_shape

Shape = Sequence[int | str | None]


def with_optional(model: Model, inputs: Iterable[str]) -> Model:
    """The model as its data sees it, when these inputs need not be given."""
    optional = [name for name in inputs if name in model.graph.inputs]
    required = [name for name in model.graph.inputs if name not in optional]
    graph = Graph(model.graph.nodes, required, model.graph.outputs)
    return replace(model, graph=graph, overridable=(*model.overridable, *optional))


def shape_fits(shape: Shape | None, wanted: Shape | None) -> bool:
    if shape is None or wanted is None:
        return True
    pairs = zip(shape, wanted, strict=False)
    return len(shape) == len(wanted) and all(a == b for a, b in pairs if isinstance(a, int) and isinstance(b, int))


def shape_of(name: str, model: Model) -> Shape | None:
    return declared_shape(model.declared.get(name))


def described(name: str, model: Model, shape: Shape | None = None) -> str:
    shape = shape_of(name, model) if shape is None else shape
    kind = TensorProto.DataType.Name(model.types[name]).lower()
    return f"{name} ({'float32' if kind == 'float' else kind}{'' if shape is None else ' ' + shape_text(tuple(shape))})"


def _can_feed(output: str, name: str, model: Model) -> bool:
    return model.types[output] == model.types[name] and shape_fits(shape_of(output, model), shape_of(name, model))


def likely_states(model: Model, inputs: Iterable[str], outputs: Iterable[str] | None = None) -> dict[str, str]:
    """For each input, an output that fits it. The most similar names are paired first."""

    def likeness(pair: tuple[str, str]) -> tuple[bool, float]:
        is_same_size = all(isinstance(dim, int) for dim in shape_of(pair[1], model) or ())
        return is_same_size, SequenceMatcher(None, *pair).ratio()

    inputs, outputs = list(inputs), list(model.graph.outputs if outputs is None else outputs)
    pairs = [(name, output) for name in inputs for output in outputs if _can_feed(output, name, model)]
    found: dict[str, str] = {}
    for name, output in sorted(pairs, key=likeness, reverse=True):
        if name not in found and output not in found.values():
            found[name] = output
    return {name: found[name] for name in inputs if name in found}


def as_flags(states: Mapping[str, str]) -> str | None:
    """Many pairs that differ only up to their first dot become one pattern."""
    split = [(output.partition("."), name.partition(".")) for name, output in states.items()]
    patterns = {f"{output[0]}.*={name[0]}.*" if output[2] == name[2] != "" else "" for output, name in split}
    if len(states) > 4 and len(patterns) == 1 and all(patterns):
        return command(["--state", *patterns])
    return command(word for name, output in states.items() for word in ("--state", f"{output}={name}")) or None


def _refusal(problem: str, model: Model, inputs: Iterable[str], outputs: Iterable[str] | None = None) -> InputError:
    flags = as_flags(likely_states(model, inputs, outputs))
    taken, given = ([described(name, model) for name in side] for side in (model.graph.inputs, model.graph.outputs))
    advice = "By type and shape, this fits:" if flags else "Write --state OUT=IN, with the same type and shape."
    return InputError(f"{problem} The model takes {listed(taken, 8)}, and gives {listed(given, 8)}. {advice}", flags)


def misfit(output: str, name: str, model: Model, shape: Shape | None = None) -> InputError:
    problem = f"The output {described(output, model, shape)} does not fit the input {described(name, model)}."
    return _refusal(problem, model, [name], (other for other in model.graph.outputs if other != output))


def _matching(pattern: str, inputs: Sequence[str], outputs: Sequence[str]) -> list[str]:
    """The pairs of a pattern such as present.*=past.*, in which each star stands for the same text on both sides."""
    left, _, right = (side.split("*") for side in pattern.partition("="))
    if len(left) != len(right) or len(left) == 1:
        return []
    pairs = []
    for output in outputs:
        if found := re.fullmatch("(.*)".join(map(re.escape, left)), output):
            name = "".join(fixed + free for fixed, free in zip(right, (*found.groups(), ""), strict=True))
            if name in inputs:
                pairs.append(f"{output}={name}")
    return pairs


def parse_states(texts: str | Sequence[str], model: Model) -> dict[str, str]:
    """From each input to its output."""
    inputs, outputs = [*model.graph.inputs, *model.defaults], model.graph.outputs
    states: dict[str, str] = {}
    given = [texts] if isinstance(texts, str) else texts
    for text in (pair for each in given for pair in _matching(each, inputs, outputs) or [each]):
        # Either name may hold an equals sign.
        readings = [(text[:at], text[at + 1 :]) for at, letter in enumerate(text) if letter == "="]
        output, name = next(((a, b) for a, b in readings if a in outputs and b in inputs), (None, ""))
        if output is None:
            if swapped := {a: b for a, b in readings if a in inputs and b in outputs}:
                raise InputError(f"--state {text} has the input first. The output comes first:", as_flags(swapped))
            named = [part for part in (text, *(part for pair in readings for part in pair)) if part in inputs]
            made = [a for a in (text, *(a for a, _ in readings)) if a in outputs]
            problem = f"--state {text} does not name an output and an input."
            raise _refusal(problem, model, named or inputs, made or None)
        if states.setdefault(name, output) != output:
            raise InputError(f"--state feeds {name} from both {states[name]} and {output}. Leave one out.")
        if not _can_feed(output, name, model):
            raise misfit(output, name, model)
    return states


def without_states(model: Model) -> InputError:
    return _refusal("--steps needs a state to feed back.", model, model.graph.inputs[1:] or model.graph.inputs)
