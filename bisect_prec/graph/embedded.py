"""Parsing a model's file without reading its large weights.

Protobuf would copy every weight three times on its way to an array. Instead, each large raw_data field
is cut from the bytes before they are parsed, and its tensor is pointed at that place in the file, as if
it were external data.
"""

import mmap
from collections.abc import Callable, Iterator
from pathlib import Path

from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, TensorProto

IN_MODEL_FILE = "\0"
"""The location of such a weight. No real file can have this name."""

_LARGE = 1 << 16
_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


def parse_lazily(path: Path) -> ModelProto:
    """Raises DecodeError on bytes that are not a model."""
    with path.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:

        def point_at(start: int, end: int) -> bytes:
            pointer = TensorProto(data_location=TensorProto.EXTERNAL)
            for key, value in ("location", IN_MODEL_FILE), ("offset", start), ("length", end - start):
                pointer.external_data.add(key=key, value=str(value))
            return pointer.SerializeToString()

        def within(number: int, rewrite: Callable[[int, int], bytes], wrap: bool) -> Callable[[int, int], bytes]:
            """Rewrites the large fields of a message that have this number."""

            def rewrite_message(start: int, end: int) -> bytes:
                parts = []
                for field_start, body_start, field_end in _large_fields(content, start, end, number):
                    body = rewrite(body_start, field_end)
                    header = _encode(number << 3 | _LENGTH_DELIMITED) + _encode(len(body)) if wrap else b""
                    parts += [content[start:field_start], header, body]
                    start = field_end
                return b"".join([*parts, content[start:end]])

            return rewrite_message

        tensor = within(TensorProto.DESCRIPTOR.fields_by_name["raw_data"].number, point_at, wrap=False)
        graph = within(GraphProto.DESCRIPTOR.fields_by_name["initializer"].number, tensor, wrap=True)
        model = within(ModelProto.DESCRIPTOR.fields_by_name["graph"].number, graph, wrap=True)
        try:
            return ModelProto.FromString(model(0, len(content)))
        except LookupError as error:
            raise DecodeError("not a protobuf message") from error


def _large_fields(content: mmap.mmap, position: int, end: int, number: int) -> Iterator[tuple[int, int, int]]:
    """Where each one's key starts, where its body starts, and where it ends."""
    while position < end:
        start = position
        key, position = _decode(content, position)
        if key & 7 == _VARINT:
            _, position = _decode(content, position)
        elif key & 7 == _LENGTH_DELIMITED:
            length, body = _decode(content, position)
            position = body + length
            if key >> 3 == number and length >= _LARGE and position <= end:
                yield start, body, position
        else:
            position += _FIXED_SIZES[key & 7]
        if position > end or key >> 3 == 0:
            raise DecodeError("a field is cut short")


def _decode(content: mmap.mmap, position: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        value |= (content[position] & 0x7F) << shift
        position += 1
        if content[position - 1] < 0x80:
            return value, position
    raise DecodeError("a number does not end")


def _encode(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _encode(value >> 7)
