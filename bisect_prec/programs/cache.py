"""A decoder with a key-value cache, by the names that Optimum and onnxruntime-genai give its inputs."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from onnx import helper

from ..base.numerics.formats import Array
from ..base.phrases import listed
from ..errors import InputError, NodeError
from ..folders.merged import BRANCH
from ..graph.evaluate import Iteration, Run
from ..graph.model import Model, Node, Value, Values
from ..reference.engine import Reference
from .feedback import as_flags, described, likely_states, shape_of

TOKENS, MASK = "input_ids", "attention_mask"
DERIVED = (MASK, "position_ids", "cache_position", BRANCH, "num_logits_to_keep", "logits_to_keep")
# These keep their size, and start as zeros.
_STATE = re.compile("conv|recurrent|ssm")
_PAST = re.compile(r"past(_key_values)?(?=[._])")


def caches_of(model: Model) -> dict[str, str]:
    """From each past to its present."""
    found: dict[str, str] = {}
    for name in model.graph.inputs:
        if prefix := _PAST.match(name):
            presents = (start + name[prefix.end() :] for start in ("present", "present_key_values"))
            found.update((name, present) for present in presents if present in model.graph.outputs)
    return found


def _window_of(name: str, model: Model) -> int:
    """The length of a cache that keeps only the latest tokens, and 0 for one that grows."""
    readers = (node.attributes for node in model.consumers.get(name, ()))
    return max((each.get("local_window_size", 0) for each in readers if each.get("sliding_window_cache")), default=0)


def _length_axis(name: str, model: Model) -> int | None:
    """The one along which a cache has its tokens. None if it has no such axis."""
    shape = shape_of(name, model) or ()
    free = [axis for axis in range(1, len(shape)) if not isinstance(shape[axis], int)]
    named = [axis for axis in free if re.search("past|seq", str(shape[axis]))]
    return next(iter(named or (free if len(free) == 1 else [axis for axis in free if axis == len(shape) - 2])), None)


def _has_streams(name: str, model: Model) -> bool:
    """Models that also see images take positions in time, height and width. For text, the three are equal."""
    shape = shape_of(name, model) or ()
    return name == "position_ids" and len(shape) == 3 and shape[0] == 3


def obstacle(model: Model) -> str | None:
    """Why the model is no such decoder."""
    caches, inputs = caches_of(model), model.graph.inputs
    others = [name for name in inputs if name not in (TOKENS, *DERIVED, *caches)]
    if crossed := [name for name in inputs if "encoder" in name]:
        return f"it reads an encoder's results ({listed(crossed, 3)}), and no encoder_model.onnx goes with it"
    if TOKENS not in inputs or not caches:
        lacking = "no pair of past_key_values.* and present.*" if TOKENS in inputs else f"no input {TOKENS}"
        return f"it has {lacking}. Its inputs are {listed(inputs, 8)}"
    if others:
        return f"there is no rule for its input {listed(others, 8)}"
    if fixed := [name for name in caches if _length_axis(name, model) is None and not _STATE.search(name)]:
        return f"the cache {described(fixed[0], model)} has no free axis to grow along"
    for name in (name for name in (TOKENS, MASK, "position_ids") if name in inputs and not _has_streams(name, model)):
        if (shape := shape_of(name, model)) and (len(shape) != 2 or isinstance(shape[1], int)):
            return f"{described(name, model)} is not a batch of sequences of any length"
    return None


def not_recognised(model: Model, why: str) -> InputError:
    reals = [name for name in model.graph.inputs if name not in (TOKENS, *DERIVED) and "encoder" not in name]
    pairs = {name: present for name, present in caches_of(model).items() if name in reals}
    flags = as_flags(pairs or likely_states(model, reals))
    advice = "Give each step's inputs as a sample, and feed the state back:"
    return InputError(
        f"--decode cannot run this model: {why}. "
        + (advice if flags else "Export it with a cache, or feed an output back with --state OUT=IN."),
        flags,
    )


def token_inputs(model: Model, kinds: Mapping[str, str], tokens: Array, past: int, mask: Array | None = None) -> Values:
    """Those that follow from the tokens. `kinds` gives each input's usual name."""
    rows, count = tokens.shape
    mask = np.ones((rows, past + count), int) if mask is None else mask
    arrays = {
        TOKENS: tokens,
        MASK: mask,
        "position_ids": np.maximum(np.cumsum(mask, -1, dtype=int) - 1, 0)[:, -count:],
        "cache_position": np.arange(past, past + count),
    }
    numbers = {BRANCH: past > 0, "num_logits_to_keep": count, "logits_to_keep": count}
    values = {name: arrays[kind] for name, kind in kinds.items() if kind in arrays}
    for name in (name for name in values if _has_streams(name, model)):
        values[name] = np.stack([values[name]] * 3)
    for name in (name for name, kind in kinds.items() if kind in numbers):
        values[name] = np.full((1,) * len(shape_of(name, model) or ()), numbers[kinds[name]])
    return {name: x.astype(helper.tensor_dtype_to_np_dtype(model.types[name])) for name, x in values.items()}


@dataclass(frozen=True)
class Decoder:
    model: Model
    reference: Reference

    @cached_property
    def caches(self) -> dict[str, str]:
        return caches_of(self.model)

    @property
    def filled(self) -> list[str]:
        """The inputs that follow from the tokens."""
        return [name for name in self.model.graph.inputs if name != TOKENS]

    @cached_property
    def logits(self) -> str:
        others = [name for name in self.model.graph.outputs if name not in self.caches.values()]
        if "logits" not in others and len(others) != 1:
            raise not_recognised(self.model, f"none of its outputs is named logits ({listed(others)})")
        return "logits" if "logits" in others else others[0]

    def inputs(self, tokens: Array, past: int, mask: Array | None = None) -> Values:
        """All but the caches, for tokens that follow `past` others."""
        return token_inputs(self.model, {name: name for name in self.model.graph.inputs}, tokens, past, mask)

    def empty(self, rows: int = 1) -> Values:
        shapes = self._shapes.items()
        return {name: np.zeros((rows * shape[0], *shape[1:]), self._dtype(name)) for name, shape in shapes}

    def length_of(self, caches: Values) -> int:
        """0 if none of them grows."""
        axes = {name: _length_axis(name, self.model) for name in self.caches if not _window_of(name, self.model)}
        return next((int(caches[name].shape[axis]) for name, axis in axes.items() if axis is not None), 0)

    def _dtype(self, name: str) -> np.dtype[np.generic]:
        return helper.tensor_dtype_to_np_dtype(self.model.types[name])

    @cached_property
    def _shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the empty caches of one sequence. Sizes that the file leaves open are read off one run."""
        shapes, open_ones = {}, set[str]()
        for name, present in self.caches.items():
            dims, length = list(shape_of(name, self.model) or ()), _length_axis(name, self.model)
            for axis, dim in enumerate((shape_of(present, self.model) or ())[: len(dims)]):
                dims[axis] = dims[axis] if isinstance(dims[axis], int) or not isinstance(dim, int) else dim
            dims = [_window_of(name, self.model) if axis == length else dim for axis, dim in enumerate(dims)]
            # With fewer axes, the first may hold the heads too.
            if not all(isinstance(dim, int) for dim in dims[len(dims) > 3 or length is None :]):
                open_ones.add(name)
            shapes[name] = tuple(dim if isinstance(dim, int) else 1 for dim in dims)
        if open_ones:
            sizer = _Sizer(self.reference, shapes, open_ones)
            feeds = self.inputs(np.zeros((1, 1), int), 0) | {name: np.zeros(shape) for name, shape in shapes.items()}
            try:
                next((step for step in Run(self.model, feeds).steps(lambda node: sizer) if not open_ones), None)
            except NodeError as error:
                guessed = f", with a guess at the sizes of {described(min(open_ones), self.model)}" if open_ones else ""
                raise not_recognised(self.model, f"on one token and an empty cache{guessed}, {error}") from error
        return shapes


@dataclass
class _Sizer:
    """Float64, which first gives a cache the shape that the node's new keys or values have."""

    reference: Reference
    shapes: dict[str, tuple[int, ...]]
    open_ones: set[str]

    def run(self, node: Node, inputs: list[Value], iteration: Iteration) -> list[Value]:
        for slot, name in enumerate(node.inputs):
            if name in self.open_ones and (shape := _cache_shape(node, inputs, slot)):
                self.shapes[name] = shape
                self.open_ones.remove(name)
        read = [np.zeros(self.shapes[n]) if n in self.shapes else x for n, x in zip(node.inputs, inputs, strict=True)]
        return self.reference.run(node, read, iteration)


def _cache_shape(node: Node, inputs: list[Value], slot: int) -> tuple[int, ...] | None:
    if node.op == "Concat" and len(inputs) == 2:
        shape = list(inputs[1 - slot].shape)
        shape[node.attributes["axis"]] = 0
        return tuple(shape)
    if node.op not in ("GroupQueryAttention", "MultiHeadAttention") and (node.domain, node.op) != ("", "Attention"):
        return None
    heads = node.attributes.get("kv_num_heads") or node.attributes.get("num_heads", 1)
    first_past = {"GroupQueryAttention": 3, "MultiHeadAttention": 6, "Attention": 4}[node.op]
    new = inputs[1 + slot - first_past]
    length = node.attributes.get("local_window_size", 0) if node.attributes.get("sliding_window_cache") else 0
    if new is None:  # the queries, keys and values are packed in one input
        return 1, heads, length, inputs[0].shape[-1] // (node.attributes["num_heads"] + 2 * heads)
    return (1, heads, length, new.shape[-1] // heads) if new.ndim == 3 else (1, new.shape[1], 0, new.shape[-1])
