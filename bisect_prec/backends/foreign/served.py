"""What the child process does with a compiled function: it calls it row by row."""

import ctypes
from functools import cache
from typing import Any


@cache
def _function(path: str, symbol: str) -> Any:
    function = ctypes.CDLL(path)[symbol]
    function.argtypes, function.restype = [ctypes.c_void_p, ctypes.c_void_p], None
    return function


def is_ready() -> bool:
    return True


def call_rows(path: str, symbol: str, given: bytes, rows: int, output_stride: int, fill: int) -> bytes:
    """The output buffer starts out with this byte everywhere."""
    function, inputs = _function(path, symbol), ctypes.create_string_buffer(given, len(given))
    outputs = ctypes.create_string_buffer(bytes([fill]) * (rows * output_stride), rows * output_stride)
    source, target = ctypes.addressof(inputs), ctypes.addressof(outputs)
    for row in range(rows):
        function(target + row * output_stride, source + row * (len(given) // rows))
    return outputs.raw
