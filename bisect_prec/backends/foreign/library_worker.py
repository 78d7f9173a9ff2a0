"""Calls a compiled function row by row, in a process that may crash. Run as a script: it imports no package code.

A request is (rows, input stride, output stride, fill byte), then the input bytes. The reply is the output bytes.
"""

import ctypes
import struct
import sys
from multiprocessing.connection import Connection

REQUEST = struct.Struct("qqqB")


def serve(connection: Connection, path: str, symbol: str) -> None:
    try:
        function = ctypes.CDLL(path)[symbol]
    except (OSError, AttributeError) as error:
        connection.send_bytes(str(error).encode(errors="replace"))
        return
    function.argtypes, function.restype = [ctypes.c_void_p, ctypes.c_void_p], None
    connection.send_bytes(b"")
    while True:
        rows, input_stride, output_stride, fill = REQUEST.unpack(connection.recv_bytes())
        inputs = ctypes.create_string_buffer(connection.recv_bytes(), rows * input_stride)
        outputs = ctypes.create_string_buffer(bytes([fill]) * (rows * output_stride), rows * output_stride)
        source, target = ctypes.addressof(inputs), ctypes.addressof(outputs)
        for row in range(rows):
            function(target + row * output_stride, source + row * input_stride)
        connection.send_bytes(outputs.raw)


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])), sys.argv[2], sys.argv[3])
