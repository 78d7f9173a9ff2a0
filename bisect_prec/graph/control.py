"""If, Loop, Scan and SequenceMap. Each asks the evaluation loop for one run of a body at a time."""

import itertools
from collections.abc import Callable, Generator
from typing import NamedTuple

import numpy as np
import onnx

from .limits import LimitError
from .model import Graph, Model, Node, Value, declared_shape


class BodyCall(NamedTuple):
    body: str
    inputs: list[Value]


Driver = Generator[BodyCall, list[Value], list[Value]]


def too_many_trips(node: Node, model: Model) -> LimitError:
    return LimitError(
        f"Loop {node.name} runs more than {model.limits.max_iterations:,} iterations. "
        "If that is intended, raise the limit with --max-iterations."
    )


def _if(node: Node, inputs: list[Value], model: Model) -> Driver:
    return (yield BodyCall("then_branch" if inputs[0].item() else "else_branch", []))


def _loop(node: Node, inputs: list[Value], model: Model) -> Driver:
    trips, condition, *state = [*inputs, None][: max(2, len(inputs))]
    body = node.bodies["body"]
    count = np.inf if trips is None else trips.item()
    go_on = np.array(True) if condition is None else condition
    if count > model.limits.max_iterations and go_on.item() and _never_stops(body, model):
        raise too_many_trips(node, model)
    scanned = []
    for trip in itertools.count():
        if trip >= count or not go_on.item():
            break
        go_on, *results = yield BodyCall("body", [np.array(trip), go_on, *state])
        state, rest = results[: len(state)], results[len(state) :]
        scanned.append(rest)
    names = body.outputs[1 + len(state) :]
    return [*state, *(_stack([row[i] for row in scanned], name, model) for i, name in enumerate(names))]


def _never_stops(body: Graph, model: Model) -> bool:
    condition = body.outputs[0]
    while (node := model.producer.get(condition)) and node.op == "Identity":
        condition = node.inputs[0]
    return condition == body.inputs[1] or (condition in model.weights and bool(model.weights[condition].read().all()))


def _scan(node: Node, inputs: list[Value], model: Model) -> Driver:
    if node.opset >= 9:
        return (yield from _scan_one(node, inputs, model))
    # Opset 8 has a batch axis on everything, and leads with each sample's length.
    lengths, *inputs = inputs
    states = len(inputs) - node.attributes["num_scan_inputs"]
    samples = []
    for row in range(len(inputs[-1])):
        full = inputs[-1].shape[1]
        length = full if lengths is None else lengths[row]
        sample = [x[row, ...] for x in inputs[:states]] + [x[row, :length] for x in inputs[states:]]
        results = yield from _scan_one(node, sample, model)
        padded = [np.pad(y, [(0, full - length)] + [(0, 0)] * (y.ndim - 1)) for y in results[states:]]
        samples.append(results[:states] + padded)
    return [np.stack(column) for column in zip(*samples, strict=True)]


def _scan_one(node: Node, inputs: list[Value], model: Model) -> Driver:
    def setting(name: str, position: int) -> int:
        return node.attributes[name][position] if name in node.attributes else 0

    states = len(inputs) - node.attributes["num_scan_inputs"]
    state, scanned = inputs[:states], []
    direction = "scan_input_directions" if node.opset >= 9 else "directions"
    sequences = [
        np.moveaxis(x, setting("scan_input_axes", i), 0)[:: -1 if setting(direction, i) else 1]
        for i, x in enumerate(inputs[states:])
    ]
    for trip in range(len(sequences[0])):
        results = yield BodyCall("body", [*state, *(x[trip, ...] for x in sequences)])
        state = results[:states]
        scanned.append(results[states:])
    for i, name in enumerate(node.bodies["body"].outputs[states:]):
        rows = [row[i] for row in scanned][:: -1 if setting("scan_output_directions", i) else 1]
        state.append(np.moveaxis(_stack(rows, name, model), 0, setting("scan_output_axes", i)))
    return state


def _sequence_map(node: Node, inputs: list[Value], model: Model) -> Driver:
    results: list[Value] = [[] for _ in node.outputs]
    for position in range(len(inputs[0])):
        items = yield BodyCall("body", [x[position] if isinstance(x, list) else x for x in inputs])
        for sequence, item in zip(results, items, strict=True):
            sequence.append(item)
    return results


def _stack(rows: list[Value], name: str, model: Model) -> Value:
    if rows:
        return np.stack(rows)
    shape = [dim if isinstance(dim, int) else 0 for dim in declared_shape(model.declared.get(name)) or ()]
    return np.empty((0, *shape), onnx.helper.tensor_dtype_to_np_dtype(model.types[name]))


CONTROL_FLOW: dict[str, Callable[[Node, list[Value], Model], Driver]] = {
    "If": _if,
    "Loop": _loop,
    "Scan": _scan,
    "SequenceMap": _sequence_map,
}
