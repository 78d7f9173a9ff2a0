"""Sequences, held as lists, and optionals, held as the value or None."""

from typing import Any

import numpy as np

from bisect_prec.reference.ops.common import ints
from bisect_prec.reference.ops.shape import split_by_sizes
from bisect_prec.reference.registry import Array, operator


@operator("SequenceEmpty")
def sequence_empty(*, dtype: int = 1) -> list[Array]:
    return []


@operator("SequenceConstruct", traits=["picks"])
def sequence_construct(*tensors: Array) -> list[Array]:
    return list(tensors)


@operator("SequenceLength", widen=False)
def sequence_length(sequence: list[Array]) -> Array:
    return np.array(len(sequence), np.int64)


@operator("SequenceAt")
def sequence_at(sequence: list[Array], position: Array) -> Array:
    return sequence[position.item()]


@operator("SequenceInsert", traits=["picks"])
def sequence_insert(sequence: list[Array], tensor: Array, position: Array | None = None) -> list[Array]:
    index = len(sequence) if position is None else position.item()
    if abs(index) > len(sequence):
        raise IndexError(f"position {index} is outside a sequence of length {len(sequence)}")
    return [*sequence[:index], tensor, *sequence[index:]]


@operator("SequenceErase")
def sequence_erase(sequence: list[Array], position: Array | None = None) -> list[Array]:
    rest = list(sequence)
    del rest[-1 if position is None else position.item()]
    return rest


@operator("SplitToSequence")
def split_to_sequence(x: Array, split: Array | None = None, *, axis: int = 0, keepdims: int = 1) -> list[Array]:
    if split is not None and split.ndim:
        return split_by_sizes(x, ints(split), axis)
    chunk = 1 if split is None else split.item()
    if chunk < 1:
        raise ValueError(f"cannot split into parts of length {chunk}")
    parts = np.split(x, range(chunk, x.shape[axis], chunk), axis) if x.shape[axis] else []
    return parts if keepdims or split is not None else [part.squeeze(axis) for part in parts]


@operator("ConcatFromSequence")
def concat_from_sequence(sequence: list[Array], *, axis: int, new_axis: int = 0) -> Array:
    return np.stack(sequence, axis) if new_axis else np.concatenate(sequence, axis)


@operator("Optional")
def optional(value: Any = None, *, type: object = None) -> Any:
    return value


@operator("OptionalHasElement", widen=False)
def optional_has_element(value: Any = None) -> Array:
    return np.array(value is not None)


@operator("OptionalGetElement")
def optional_get_element(value: Any) -> Any:
    if value is None:
        raise ValueError("the optional is empty")
    return value
