"""Arrays that stay in their files, with few files held open."""

import math
import mmap
import os
import weakref
from pathlib import Path
from typing import Any, Literal

import numpy as np

from ..base.numerics.formats import Array

# Each mapping holds a descriptor, and macOS gives a process 256.
_MOST_MAPPINGS = 48
_SMALL_BYTES, _HUGE_BYTES = 1 << 16, 1 << 28
_mappings: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


def array_in_file(
    file: Path, offset: int, shape: tuple[int, ...], dtype: np.dtype[Any], order: Literal["C", "F"] = "C"
) -> Array:
    """Mapped, so that its pages leave memory with the last view of them. It is read if small, or if many are open."""
    length = math.prod(shape) * dtype.itemsize
    with open(file, "rb", buffering=0) as stream:
        if offset + length > os.fstat(stream.fileno()).st_size:
            raise ValueError(f"an array of {length:,} bytes runs past the end of the file")
        if length < (_SMALL_BYTES if len(_mappings) < _MOST_MAPPINGS else _HUGE_BYTES):
            array = np.empty(shape, dtype, order)
            stream.seek(offset)
            stream.readinto(array.ravel("K").view(np.uint8).data)
            return array
        skipped = offset % mmap.ALLOCATIONGRANULARITY
        pages = mmap.mmap(stream.fileno(), skipped + length, access=mmap.ACCESS_READ, offset=offset - skipped)
    _mappings.add(pages)
    return np.frombuffer(pages, np.uint8, length, skipped).view(dtype).reshape(shape, order=order)
