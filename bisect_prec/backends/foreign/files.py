"""Recordings in numpy's, Polygraphy's and ONNX's files."""

import re
from collections.abc import Mapping
from pathlib import Path

from ...base.phrases import listed
from ...data.arrays import polygraphy_array, read_json, read_sample, read_tensor_proto, reading
from ...data.sources import in_natural_order, numbered_protos
from ...errors import InputError
from ...graph.model import Model
from .recording import Take


def read_arrays(path: Path, model: Model) -> Take:
    sample, outputs = read_sample(path, model.limits), model.graph.outputs
    if isinstance(sample, Mapping):
        return sample
    if len(outputs) != 1:
        raise InputError(
            f"{path} is one array, and the model has {len(outputs)} outputs ({listed(outputs)}). "
            "Save an .npz file by tensor name."
        )
    return {outputs[0]: sample}


def read_protos(paths: list[Path], model: Model) -> Take:
    """A tensor goes by its own name if the model has it, and otherwise by the number in the file's name."""
    take = {}
    for path in paths:
        name, values = read_tensor_proto(path)
        if name not in model.types and (numbered := re.fullmatch(r"(input|output)_(\d+)", path.stem)):
            names = model.graph.inputs if numbered[1] == "input" else model.graph.outputs
            name = names[int(numbered[2])] if int(numbered[2]) < len(names) else ""
        take[name or path.name] = values
    return take


def read_folder(folder: Path, model: Model) -> list[Take]:
    if sets := in_natural_order([path for path in folder.glob("test_data_set_*") if path.is_dir()]):
        return [take for path in sets for take in read_folder(path, model)]
    if outputs := numbered_protos(folder, "output"):
        return [read_protos([*numbered_protos(folder, "input"), *outputs], model)]
    if files := in_natural_order(list(folder.glob("[!.]*.np[yz]"))):
        return [read_arrays(path, model) for path in files]
    raise InputError(f"{folder} holds no output_N.pb, .npz or .npy files. Check the path.")


def read_polygraphy(path: Path, runner: str, model: Model) -> list[Take]:
    content = read_json(path)
    if not (isinstance(content, dict) and content.get("polygraphy_class") == "RunResults"):
        raise InputError(f"{path} is not a Polygraphy outputs file. Write one with `polygraphy run --save-outputs`.")
    with reading(path):
        runs = dict(content["lst"])
        chosen = [runner] if runner in runs else [name for name in runs if name.startswith(runner)]
        if len(chosen) != 1:
            raise InputError(
                f"{path} has the runners {listed(list(runs), 8) or '(none)'}. Choose one by the start of its name: "
                f"--against {path}:RUNNER."
            )
        takes: list[Take] = [
            {name: polygraphy_array(x["values"], path, model.limits) for name, x in iteration["outputs"].items()}
            for iteration in runs[chosen[0]]
        ]
    if not takes:
        raise InputError(f"{path} holds no iteration. Record it again.")
    return takes
