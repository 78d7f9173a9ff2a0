"""Whether onnxruntime takes a model as it is stored. Running it node by node cannot show that."""

import math
from collections.abc import Sequence
from pathlib import Path

import onnx
from onnx import TensorProto, helper

from ...graph.load import ModelSource, proto_of
from ...graph.runtime.sessions import create_session, reason_of, session_options

# Shape inference reads smaller weights.
_LARGE = 1024


def refusal_of(source: ModelSource, libraries: Sequence[Path]) -> str | None:
    """onnxruntime's reason, if it has one. Large weights become inputs, so that none is read."""
    stored, proto = proto_of(source), onnx.ModelProto()
    for whole, copy in (stored, proto), (stored.graph, proto.graph):
        # Labels play no part, and a damaged one cannot be copied.
        fields = {field.name: x for field, x in whole.ListFields() if not isinstance(x, str | bytes)}
        copy.MergeFrom(type(whole)(**{name: x for name, x in fields.items() if name not in ("graph", "initializer")}))
    inputs = {value.name for value in stored.graph.input}
    for tensor in stored.graph.initializer:
        if math.prod(tensor.dims) <= _LARGE and tensor.data_location != TensorProto.EXTERNAL:
            proto.graph.initializer.append(tensor)
        elif tensor.name not in inputs:
            proto.graph.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
    options = session_options(libraries=libraries)
    if not isinstance(source, onnx.ModelProto):
        folder = str(Path(source).absolute().parent)
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
    try:
        create_session(proto, options)
    except Exception as error:
        return reason_of(error)
    return None
