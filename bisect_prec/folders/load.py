"""MODEL, which is a file, a folder or a proto, to a Model."""

from ..errors import InputError
from ..graph.limits import Limits
from ..graph.load import ModelSource, load_model
from ..graph.model import Model
from .layout import WHOLE, Folder, folder_of


def open_model(source: ModelSource, limits: Limits, decodes: bool) -> Model:
    folder = folder_of(source, decodes)
    return load_folder(folder, limits) if folder else load_model(source, limits)


def load_folder(folder: Folder, limits: Limits) -> Model:
    if WHOLE not in folder.files:
        raise InputError(f"{folder.given} holds an encoder and its decoder. Name one file.")
    return load_model(folder.files[WHOLE], limits)
