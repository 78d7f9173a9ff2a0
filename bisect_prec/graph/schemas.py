"""What the operator schemas say about element types."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import onnx
from onnx import TensorProto

from .model import Node

NEWEST = 10_000
_TYPE_NUMBERS = {name.lower(): number for name, number in TensorProto.DataType.items()}


@dataclass(frozen=True)
class Slot:
    """An input or output. Slots with the same variable have the same type."""

    variable: str
    types: frozenset[int]


@dataclass(frozen=True)
class Signature:
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]

    # The last slot of a variadic operator stands for all those after it.
    def input(self, position: int) -> Slot:
        return self.inputs[min(position, len(self.inputs) - 1)] if self.inputs else Slot("", frozenset())

    def output(self, position: int) -> Slot:
        return self.outputs[min(position, len(self.outputs) - 1)]


def signature_of(node: Node, opset: int | None = None) -> Signature | None:
    """None for an operator that neither onnx nor onnxruntime knows."""
    return _signature(node.domain, node.op, opset or node.opset)


@cache
def _signature(domain: str, op: str, opset: int) -> Signature | None:
    try:
        schema = onnx.defs.get_schema(op, opset, domain)
        variable = "type_str"
    except onnx.defs.SchemaError:
        versions = [s for s in _runtime_schemas().get((domain, op), []) if s.since_version <= opset]
        if not versions:
            return None
        schema, variable = max(versions, key=lambda s: s.since_version), "typeStr"

    def slots(parameters: Any) -> tuple[Slot, ...]:
        return tuple(Slot(getattr(p, variable), frozenset(map(_element, p.types))) for p in parameters)

    return Signature(slots(schema.inputs), slots(schema.outputs))


@cache
def _runtime_schemas() -> dict[tuple[str, str], list[Any]]:
    from onnxruntime.capi import _pybind_state

    schemas: dict[tuple[str, str], list[Any]] = {}
    for schema in _pybind_state.get_all_operator_schema():
        schemas.setdefault((schema.domain, schema.name), []).append(schema)
    return schemas


def _element(type_name: str) -> int:
    """The innermost type of a name such as seq(tensor(float)) or map(string, float)."""
    innermost = type_name.rstrip(")").replace(",", "(").rsplit("(", 1)[-1].strip()
    return _TYPE_NUMBERS.get(innermost, TensorProto.UNDEFINED)
