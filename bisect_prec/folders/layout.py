"""Which files of a folder are the model."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..base.phrases import command, listed
from ..errors import InputError
from ..graph.load import ModelSource

# What a file does. Hubs add a variant to these names, as in decoder_model_merged_fp16.onnx.
WHOLE, ENCODER, MERGED = "model", "encoder_model", "decoder_model_merged"
FIRST, LATER = "decoder_model", "decoder_with_past_model"
_NAME = re.compile(f"({WHOLE}|{ENCODER}|{MERGED}|{FIRST}|{LATER})([_.-].*|)", re.S)


@dataclass(frozen=True)
class Folder:
    given: Path
    """As the user named it: the folder, or the decoder's file in it."""
    root: Path
    """Where the side files are."""
    files: Mapping[str, Path]
    """By what they do."""
    variants: tuple[Path, ...] = ()
    """The other choices, where the plain one was taken."""

    @property
    def first_file(self) -> Path:
        """The one that reads the data."""
        return next(iter(self.files.values()))

    @property
    def notes(self) -> list[str]:
        if not self.variants:
            return []
        tested, others = ([path.name for path in paths] for paths in (self.files.values(), self.variants))
        return [f"This is {' with '.join(tested)}. For another variant, name its file: {listed(others, 8)}."]


def root_of(file: Path) -> Path:
    """Hubs keep the models in a folder onnx/, below the side files."""
    folder = Path(os.path.abspath(file)).parent
    return folder.parent if folder.name == "onnx" and not (folder / "config.json").is_file() else folder


def side_file(root: Path, name: str) -> dict[str, Any]:
    """Empty if there is none."""
    path = root / name
    try:
        content = json.loads(path.read_bytes()) if path.is_file() else {}
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path} cannot be read ({error}). Download it again.") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} does not hold named settings. Download it again.")
    return content


def folder_of(source: ModelSource, decodes: bool) -> Folder | None:
    """None for a model that is one file by itself."""
    if not isinstance(source, str | os.PathLike):
        return None
    path = Path(source)
    if not os.path.isdir(path):
        files = _with_its_encoder(path) if decodes and os.path.isfile(path) else None
        return Folder(path, root_of(path), files) if files else None
    chosen, *variants = _choose(path)
    files = _with_its_encoder(chosen) or {WHOLE: chosen}
    if len(files) > 1 and not decodes:
        raise InputError(
            f"{path} holds an encoder and its decoder, which run together by generating. "
            f"Add --decode 32, or name one file, such as {files[ENCODER]}."
        )
    return Folder(path, root_of(chosen), files, tuple(variants))


def _role_and_variant(file: Path) -> tuple[str, str]:
    found = _NAME.fullmatch(file.stem)
    return (found[1], found[2]) if found else (file.stem, "")


def _with_its_encoder(decoder: Path) -> dict[str, Path] | None:
    """The files that run together with this one, if it is the decoder of an encoder."""
    role, variant = _role_and_variant(decoder)

    def beside(wanted: str) -> Path | None:
        paths = (decoder.with_name(f"{wanted}{suffix}.onnx") for suffix in (variant, ""))
        return next((path for path in paths if path.is_file()), None)

    if role not in (MERGED, FIRST, LATER) or not (encoder := beside(ENCODER)):
        return None
    if role == MERGED:
        return {ENCODER: encoder, MERGED: decoder}
    if not (first := beside(FIRST)):
        raise InputError(f"{decoder} needs {FIRST}.onnx beside it, for the first token. Export the model again.")
    later = beside(LATER)
    return {ENCODER: encoder, FIRST: first} | ({LATER: later} if later else {})


def _choose(folder: Path) -> list[Path]:
    """The file that stands for the model, and then its variants."""
    try:
        files = _models_in(folder) or _models_in(folder / "onnx")
    except OSError as error:
        raise InputError(f"Cannot read the folder {folder}: {error.strerror}. Check the path.") from error
    if not files:
        raise InputError(f"There is no .onnx file in {folder} or in its folder onnx/. Export the model to ONNX first.")
    parts = side_file(folder, "genai_config.json").get("model")
    named = [x.get("filename") for x in parts.values() if isinstance(x, dict)] if isinstance(parts, dict) else []
    choices = [file for file in files if file.name in named] or [f for f in files if not _is_a_part(f, files)]
    plain = [file for file in choices if not _role_and_variant(file)[1]]
    if len(choices) == 1:
        return choices
    roles = {_role_and_variant(file)[0] for file in choices}
    if len(plain) == 1 and (len(roles) == 1 or roles == {FIRST, MERGED}):
        return [*plain, *(file for file in choices if file not in plain)]
    raise InputError(
        f"{folder} holds several models. Name one in its place: {listed([command([str(x)]) for x in choices], 12)}"
    )


def _models_in(folder: Path) -> list[Path]:
    if not folder.is_dir():
        return []
    return sorted(path for path in folder.iterdir() if path.suffix == ".onnx" and not path.name.startswith("."))


def _is_a_part(file: Path, files: list[Path]) -> bool:
    """Whether a decoder in the folder stands for it too."""
    role, variant = _role_and_variant(file)
    others = {_role_and_variant(other) for other in files}
    if role == ENCODER:
        return any(other in (MERGED, FIRST) for other, _ in others)
    if role == LATER and (FIRST, variant) in others and (ENCODER, variant) in others:
        return True
    return role in (FIRST, LATER) and (MERGED, variant) in others
