"""MODEL, which is a file, a folder or a proto, to a Model."""

from ..base.phrases import listed
from ..errors import InputError
from ..graph.limits import Limits
from ..graph.load import ModelSource, load_model
from ..graph.model import Model
from .joined import LOGITS, TOKEN_NAMES, join
from .layout import FIRST, MERGED, WHOLE, Folder, folder_of
from .merged import branches_of


def open_model(source: ModelSource, limits: Limits, decodes: bool) -> Model:
    folder = folder_of(source, decodes)
    return load_folder(folder, limits) if folder else load_model(source, limits)


def load_folder(folder: Folder, limits: Limits) -> Model:
    if WHOLE in folder.files:
        return load_model(folder.files[WHOLE], limits)
    parts: dict[str, Model] = {}
    for role, file in folder.files.items():
        parts |= branches_of(file, limits) if role == MERGED else {role: load_model(file, limits)}
    first = parts[FIRST].graph
    if LOGITS not in first.outputs or set(TOKEN_NAMES).isdisjoint(first.inputs):
        raise InputError(
            f"The decoder in {folder.given} does not go from {TOKEN_NAMES[0]} to {LOGITS}: it takes "
            f"{listed(first.inputs)}, and gives {listed(first.outputs)}. Name one file, and leave out --decode."
        )
    return join(parts)
