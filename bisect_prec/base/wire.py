"""Values on a pipe, as a line of JSON and then the bytes of its arrays. Nothing that is read can be code.

Lists, dicts, arrays, bytes, paths and JSON's own values can travel. A tuple arrives as a list, and a path absolute.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import ml_dtypes  # noqa: F401  (it gives numpy the names of its types)
import numpy as np


def send(stream: IO[bytes], value: Any) -> None:
    buffers: list[Any] = []

    def plain(item: Any) -> Any:
        if isinstance(item, np.ndarray) and item.dtype.kind in "OU":
            return {"texts": item.ravel().tolist(), "shape": item.shape}
        if isinstance(item, np.ndarray):
            buffers.append(np.ascontiguousarray(item).reshape(-1).view(np.uint8).data)
            return {"array": item.dtype.name, "shape": item.shape}
        if isinstance(item, bytes):
            buffers.append(item)
            return {"bytes": len(item)}
        if isinstance(item, Path):
            return {"path": str(item.absolute())}
        if isinstance(item, Mapping):
            return {"pairs": [[key, plain(x)] for key, x in item.items()]}
        if isinstance(item, list | tuple):
            return [plain(x) for x in item]
        return item.item() if isinstance(item, np.generic) else item

    stream.write(json.dumps(plain(value)).encode() + b"\n")
    for buffer in buffers:
        stream.write(buffer)
    stream.flush()


def receive(stream: IO[bytes]) -> Any:
    """Raises EOFError if the other end has gone."""

    def filled(array: np.ndarray) -> np.ndarray:
        if stream.readinto(array.reshape(-1).view(np.uint8).data) < array.nbytes:  # type: ignore[attr-defined]
            raise EOFError
        return array

    # JSON's objects end in the order in which their buffers were written.
    def restored(item: dict[str, Any]) -> Any:
        if "texts" in item:
            return np.array(item["texts"], object).reshape(item["shape"])
        if "array" in item:
            return filled(np.empty(item["shape"], item["array"]))
        if "bytes" in item:
            return filled(np.empty(item["bytes"], np.uint8)).tobytes()
        return Path(item["path"]) if "path" in item else dict(item["pairs"])

    line = stream.readline()
    if not line.endswith(b"\n"):
        raise EOFError
    return json.loads(line, object_hook=restored)
