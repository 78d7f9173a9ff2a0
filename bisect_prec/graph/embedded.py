"""Parsing a model's file without reading its large weights.

Protobuf would copy every weight three times on its way to an array. Instead, the content of each large
raw_data field is swapped for a short ticket before the bytes are parsed. No field is added or moved, so
protobuf alone decides what repeats, defaults and their order mean.
"""

import mmap
import os
import struct
from collections.abc import Callable, Iterator
from pathlib import Path

from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, TensorProto

_LARGE = 1 << 16
_VARINT, _LENGTH_DELIMITED, _GROUP_START, _GROUP_END = 0, 2, 3, 4
_FIXED_SIZES = {1: 8, 5: 4, _GROUP_START: 0, _GROUP_END: 0}
# A mark that no file can know, an offset and a length.
_TICKET, _MARK = struct.Struct("16sQQ"), os.urandom(16)


def parse_lazily(path: Path) -> ModelProto:
    """Raises DecodeError on bytes that are not a model."""
    with path.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:

        def within(number: int, rewrite: Callable[[int, int], bytes]) -> Callable[[int, int], bytes]:
            """Rewrites the large fields of a message that have this number."""

            def rewrite_message(start: int, end: int) -> bytes:
                parts = []
                for field_start, body_start, field_end in _large_fields(content, start, end, number):
                    body = rewrite(body_start, field_end)
                    parts += [content[start:field_start], _encode(number << 3 | _LENGTH_DELIMITED), _encode(len(body))]
                    parts.append(body)
                    start = field_end
                return b"".join([*parts, content[start:end]])

            return rewrite_message

        tensor = within(TensorProto.RAW_DATA_FIELD_NUMBER, lambda start, end: _TICKET.pack(_MARK, start, end - start))
        model = within(ModelProto.GRAPH_FIELD_NUMBER, within(GraphProto.INITIALIZER_FIELD_NUMBER, tensor))
        try:
            return ModelProto.FromString(model(0, len(content)))
        except LookupError as error:
            raise DecodeError("not a protobuf message") from error


def place_in_file(tensor: TensorProto) -> tuple[int, int] | None:
    """The offset and the length of its raw data, if `parse_lazily` left that in the file."""
    data = tensor.raw_data
    return _TICKET.unpack(data)[1:] if data.startswith(_MARK) else None


def _large_fields(content: mmap.mmap, position: int, end: int, number: int) -> Iterator[tuple[int, int, int]]:
    """Where each one's key starts, where its body starts, and where it ends."""
    groups = 0  # the fields in an unknown group are not this message's own
    while position < end:
        start = position
        key, position = _decode(content, position)
        if key & 7 == _VARINT:
            _, position = _decode(content, position)
        elif key & 7 == _LENGTH_DELIMITED:
            length, body = _decode(content, position)
            position = body + length
            if key >> 3 == number and length >= _LARGE and position <= end and not groups:
                yield start, body, position
        else:
            position += _FIXED_SIZES[key & 7]
            groups += (key & 7 == _GROUP_START) - (key & 7 == _GROUP_END)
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
