"""What the child process does to quantise.

The quantisers write beside their input, print, and reconfigure logging. In a child with a folder of its own, none of
that reaches the caller.
"""

import contextlib
import copy
import graphlib
import inspect
import math
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx

from ... import __version__
from ...base.child import Child
from ...graph.model import Values
from .calls import Call, Member

_CODES = (onnx.TensorProto.INT8, onnx.TensorProto.UINT8)


def write(child: Child, call: Call, source: Path, target: Path, batches: Sequence[Values]) -> int:
    """Returns how many integer codes the file holds."""
    enums = [key for key, x in call.keywords.items() if isinstance(x, Member)]
    return int(child.call(_write_in_its_folder, *call, enums, source, target, batches))


def _write_in_its_folder(*arguments: Any) -> int:
    with contextlib.chdir(tempfile.gettempdir()):
        return _write(*arguments)


class Reader:
    """Batches, as a quantiser reads its calibration data."""

    def __init__(self, batches: Sequence[Values]) -> None:
        self._batches, self._rest = batches, iter(batches)

    def __len__(self) -> int:
        return len(self._batches)

    def set_range(self, start_index: int, end_index: int) -> None:
        self._rest = iter(self._batches[start_index:end_index])

    def get_next(self) -> Values | None:
        return next(self._rest, None)


def _write(
    function: str, given: dict[str, Any], enums: list[str], source: Path, target: Path, batches: Sequence[Values]
) -> int:
    from onnxruntime import quantization

    keywords = {k: getattr(quantization, x[0])[x[1]] if k in enums else x for k, x in given.items()}
    if function == "quantize_dynamic":
        quantization.quantize_dynamic(source, target, **keywords)
    else:
        if "calibration_cache_path" in inspect.signature(quantization.quantize_static).parameters:
            keywords["calibration_cache_path"] = f"{keywords.get('calibrate_method', 'ranges')}.json"
        quantization.quantize_static(source, target, Reader(batches), **keywords)
    return _signed(target)


def _signed(path: Path) -> int:
    """Name this program as the producer, so that it may replace the file. Counts the codes on the way."""
    written = onnx.load(path, "protobuf", load_external_data=False)
    written.producer_name, written.producer_version = "bisect-prec", __version__
    _sort(written.graph)
    path.write_bytes(written.SerializeToString())
    return _codes_in(written.graph)


def _sort(graph: onnx.GraphProto) -> set[str]:
    """A quantiser's own sorting overlooks what a subgraph reads from outside. Returns all that the nodes read."""
    reads = [{*node.input}.union(*(_sort(a.g) for a in node.attribute if a.HasField("g"))) for node in graph.node]
    writers = {name: place for place, node in enumerate(graph.node) for name in node.output if name}
    needs = {place: {writers[name] for name in names if name in writers} for place, names in enumerate(reads)}
    if any(writer > place for place, earlier in needs.items() for writer in earlier):
        nodes = [copy.deepcopy(graph.node[place]) for place in graphlib.TopologicalSorter(needs).static_order()]
        del graph.node[:]
        graph.node.extend(nodes)
    return {output.name for output in graph.output}.union(*reads)


def _codes_in(graph: onnx.GraphProto) -> int:
    own = (math.prod(t.dims) for t in graph.initializer if t.data_type in _CODES and t.dims)
    return sum(own) + sum(_codes_in(a.g) for node in graph.node for a in node.attribute if a.HasField("g"))
