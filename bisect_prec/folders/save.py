"""A model as a folder that has another's layout and side files."""

import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ..graph.build import UniqueNames
from ..graph.export import export
from ..graph.model import Model
from .joined import in_its_file, parts_of, renamed, with_sizes_renamed
from .layout import FIRST, LATER, MERGED, WHOLE, Folder
from .merged import merged

_WEIGHTS = re.compile(
    r".*\.(onnx([._]data(_\d+)?)?|data|ort|safetensors|bin|pt|pth|ckpt|h5|msgpack|gguf|ot|tflite)", re.S
)
# A proto cannot pass 2 GB.
_EMBEDDED_BYTES = 1900 << 20


def save_folder(model: Model, like: Folder, root: Path) -> Folder:
    """`root` exists. Each file has the name of the one that it replaces, which is where its library looks."""
    models = {WHOLE: model} if WHOLE in like.files else _parted(model, like)
    files = {role: root / os.path.relpath(file, like.root) for role, file in like.files.items()}
    for role, file in files.items():
        file.parent.mkdir(exist_ok=True)
        # transformers.js is told by its configuration whether there is external data, and knows it by name.
        beside = (like.files[role].with_name(file.name + suffix) for suffix in ("_data", ".data"))
        data = next((path.name for path in beside if path.exists()), None)
        export(models[role]).save(file, 0 if data else _EMBEDDED_BYTES, data)
    for file in side_files(like):
        copy = root / file.relative_to(like.root)
        if not copy.exists():
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(file, copy)
    return Folder(root, root, files)


def side_files(folder: Folder) -> Iterator[Path]:
    """All that lie at the top but weights, and the settings one level down, as sentence-transformers keeps them."""
    # In the Hugging Face cache, every file is a link into blobs/.
    root, blobs = folder.root.resolve(), folder.first_file.resolve().parent
    for path in sorted((*folder.root.glob("*"), *folder.root.glob("*/*.json"))):
        is_hidden = any(part.startswith(".") for part in path.relative_to(folder.root).parts)
        if not path.is_file() or is_hidden or _WEIGHTS.fullmatch(path.name):
            continue
        if path.resolve().is_relative_to(root) or path.resolve().parent == blobs:
            yield path


def left_out(folder: Folder) -> list[str]:
    """The models beside those that were tested."""
    return [path.name for path in sorted(folder.first_file.parent.glob("*.onnx")) if path not in folder.files.values()]


def _parted(model: Model, like: Folder) -> dict[str, Model]:
    parts, models = parts_of(model), {}
    for role, file in like.files.items():
        if role == MERGED:
            models[role] = merged(
                dict(zip((FIRST, LATER), _in_one_file(parts[FIRST], parts[LATER]), strict=True)), file
            )
        else:
            (models[role],) = _in_one_file(parts[role])
    return models


def _in_one_file(*parts: Model) -> Iterator[Model]:
    """With the names that they had. Parts in one file share their inputs and weights, and may repeat other names."""
    shared = {name: in_its_file(name) for part in parts for name in (*part.graph.inputs, *part.graph.outputs)}
    taken = UniqueNames(shared.values())
    for name in (name for part in parts for name in part.graph.captures if name not in shared):
        shared[name] = taken.claim(in_its_file(name))
    for part in parts:
        tensors, nodes, names = UniqueNames(taken.taken), UniqueNames(), dict(shared)
        for graph in (body for node in part.nodes for body in node.bodies.values()):
            names.update((name, tensors.claim(in_its_file(name))) for name in graph.inputs)
        for node in part.nodes:
            names.update((name, tensors.claim(in_its_file(name))) for name in node.outputs if name not in shared)
        own = {node.name: nodes.claim(in_its_file(node.name)) for node in part.nodes}
        used = {*part.graph.inputs, *part.graph.outputs, *(names.keys() - shared.keys())}
        yield replace(
            part,
            graph=renamed(part.graph, names.__getitem__, own.__getitem__),
            weights={names[name]: part.weights[name] for name in part.graph.captures},
            declared={
                names[name]: with_sizes_renamed(x, in_its_file) for name, x in part.declared.items() if name in used
            },
            overridable=(),
        )
