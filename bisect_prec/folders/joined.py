"""An encoder and its decoder as one model, so that a search, a conversion and a quantiser each see one graph.

The graph has a part for each file, or for each branch of a merged decoder. No tensor passes between parts: each keeps
its own inputs and outputs, and the program hands the values on. So any change that keeps a model's interface leaves
the parts apart, and a part is simply what its outputs need.

A name starts with its part. Only the encoder's inputs and the first logits, which the user names, stay as they are.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np
from onnx import TypeProto

from ..graph.build import number_and_name
from ..graph.cut import at_opset
from ..graph.model import Graph, Model, Node, Weight
from .layout import ENCODER, FIRST, LATER

PREFIXES = {ENCODER: "encoder:", FIRST: "decoder:", LATER: "decoder_with_past:"}
LOGITS = "logits"
TOKEN_NAMES = ("input_ids", "decoder_input_ids")
# A smaller weight is shared only with one of its own name: equal constants elsewhere have other jobs.
_SHARED_ELEMENTS = 16

_parts: WeakKeyDictionary[Model, dict[str, Model]] = WeakKeyDictionary()


def renamed(graph: Graph, tensor: Callable[[str], str], node: Callable[[str], str]) -> Graph:
    def names(old: list[str]) -> list[str]:
        return [name and tensor(name) for name in old]

    def copied(old: Node) -> Node:
        bodies = {key: renamed(body, tensor, node) for key, body in old.bodies.items()}
        return replace(old, name=node(old.name), inputs=names(old.inputs), outputs=names(old.outputs), bodies=bodies)

    return Graph(list(map(copied, graph.nodes)), names(graph.inputs), names(graph.outputs))


def with_sizes_renamed(declared: TypeProto, size: Callable[[str], str]) -> TypeProto:
    copy = TypeProto()
    copy.CopyFrom(declared)
    for dim in (dim for dim in copy.tensor_type.shape.dim if dim.dim_param):
        dim.dim_param = size(dim.dim_param)
    return copy


def join(parts: Mapping[str, Model]) -> Model:
    files = tuple(dict.fromkeys(file for part in parts.values() for file in part.files))
    opset = max(part.opsets.get("", 0) for part in parts.values())
    parts = {role: x if x.opsets.get("", opset) == opset else at_opset(x, opset) for role, x in parts.items()}
    twins = _twins(parts[LATER], parts[FIRST]) if LATER in parts else {}
    kept = {
        ENCODER: {name: name for name in parts[ENCODER].graph.inputs},
        FIRST: {LOGITS: LOGITS},
        LATER: {name: PREFIXES[FIRST] + twin for name, twin in twins.items()},
    }
    encoder = parts[ENCODER]
    whole = Model(Graph([], [], []), {}, {}, {}, encoder.header, encoder.limits, joined=files)
    for role, part in parts.items():
        prefix = PREFIXES[role]
        names = {name: prefix + name for name in (*part.types, *part.declared)} | kept[role]
        graph = renamed(part.graph, names.__getitem__, prefix.__add__)
        whole.graph.nodes += graph.nodes
        whole.graph.inputs += graph.inputs
        whole.graph.outputs += graph.outputs
        for name in part.graph.captures:
            whole.weights.setdefault(names[name], part.weights[name])
        # onnxruntime takes sizes of one name to be equal, and the two decoders read different numbers of tokens.
        size = prefix.__add__ if role == LATER else str
        whole.declared.update((names[name], with_sizes_renamed(x, size)) for name, x in part.declared.items())
        whole.types.update((names[name], elem_type) for name, elem_type in part.types.items())
        whole.opsets.update(part.opsets)
    number_and_name(whole.nodes)
    return whole


def _twins(later: Model, first: Model) -> dict[str, str]:
    """The weights that both decoders hold. They are rounded once, and get one treatment from a quantiser."""

    def sketch(name: str, weight: Weight) -> tuple[object, ...]:
        values = weight.read()
        own = name if values.size <= _SHARED_ELEMENTS else None
        return own, weight.elem_type, weight.shape, values.flat[:_SHARED_ELEMENTS].tobytes()

    alike = defaultdict(list)
    for name in first.graph.captures:
        alike[sketch(name, first.weights[name])].append(name)
    twins = {}
    for name in set(later.graph.captures) - later.results:
        weight = later.weights[name]
        for other in sorted(alike[sketch(name, weight)], key=lambda other: other != name):
            if other not in first.results and np.array_equal(weight.read(), first.weights[other].read()):
                twins[name] = other
                break
    return twins


def is_joined(model: Model) -> bool:
    return LOGITS in model.graph.outputs and any(PREFIXES[FIRST] + name in model.graph.inputs for name in TOKEN_NAMES)


def parts_of(model: Model) -> dict[str, Model]:
    """Of a joined model, or of any that was made from one. The nodes are the model's own."""
    if model not in _parts:
        _parts[model] = {}
        for role in PREFIXES:
            inputs = [name for name in model.graph.inputs if _role_of(name, ENCODER) == role]
            outputs = [name for name in model.graph.outputs if _role_of(name, FIRST) == role]
            if outputs:
                _parts[model][role] = replace(model, graph=Graph(model.ancestors(outputs), inputs, outputs), path=None)
    return _parts[model]


def _role_of(name: str, otherwise: str) -> str:
    return next((role for role, prefix in PREFIXES.items() if name.startswith(prefix)), otherwise)


def in_its_file(name: str) -> str:
    """A name without its part."""
    for prefix in PREFIXES.values():
        name = name.replace(prefix, "")
    return name
