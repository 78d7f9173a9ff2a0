"""Where each node sits in the model's source: its module path, and the line that it was exported from."""

import re
from functools import lru_cache
from typing import NamedTuple

from ..folders.joined import PREFIXES, in_its_file
from .model import Model, Node

_FRAME = re.compile(r'File "(?P<file>[^"\n]+)", line (?P<line>\d+), in [^\n]*\n?(?P<code>(?!\s*File ")[^\n]*)')
_SCOPES, _STACK = "pkg.torch.onnx.name_scopes", "pkg.torch.onnx.stack_trace"
_QUOTED = re.compile(r"'([^']*)'")
# Module names from a file are cut to this depth, so that trees of them stay shallow.
_MAX_DEPTH = 24


class Origin(NamedTuple):
    module: tuple[str, ...]
    source: str | None
    code: str | None


def origin_of(node: Node, model: Model) -> Origin:
    metadata = _metadata(node)
    module = _torch_module(metadata.get(_SCOPES, ""))
    # The exporter's own rewrites leave nodes without metadata. They belong with what they read.
    if module is None and node.inputs and (source := model.producer.get(node.inputs[0])):
        module = _torch_module(_metadata(source).get(_SCOPES, ""))
    if module is None:
        module = tuple(filter(None, in_its_file(node.name).split("/")[:-1]))
    module = (*filter(node.name.startswith, PREFIXES.values()), *module)
    return Origin(module[:_MAX_DEPTH], *_source_line(metadata.get(_STACK, "")))


def _metadata(node: Node) -> dict[str, str]:
    entries = node.proto.metadata_props
    return {entry.key: str(entry.value) for entry in entries if entry.key in (_SCOPES, _STACK)} if entries else {}


@lru_cache(1024)
def _torch_module(scopes: str) -> tuple[str, ...] | None:
    """From "['', 'blocks.0', 'blocks.0.fc', 'linear']", whose last item is the operation, to (blocks.0, fc)."""
    if not scopes:
        return None
    names = [name for name in _QUOTED.findall(scopes)[:-1] if name]
    return tuple(name.removeprefix(f"{outer}.") for outer, name in zip(["", *names], names, strict=False))


@lru_cache(1024)
def _source_line(stack: str) -> tuple[str | None, str | None]:
    """The innermost frame that is not torch's own."""
    frames = [(m["file"].replace("\\", "/"), m["line"], m["code"].strip()) for m in _FRAME.finditer(stack)]
    # The exporter generates such code for a module's own autocast blocks.
    frames = [frame for frame in frames if not frame[0].startswith("<eval_with_key>")]
    own = [frame for frame in frames if "/torch/" not in frame[0]] or frames
    if not own:
        return None, None
    file, line, code = own[-1]
    return f"{file.rsplit('/', 1)[-1]}:{line}", code[:200] or None
