"""ONNX's conformance models through `fix`: python -m tests.benchmarks.conformance [MOST_PER_OPERATOR]

Each that a default session runs must still run in one once it is written in float16, with the same interface.
"""

import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

from bisect_prec import InputError, fix

import onnxruntime as ort  # isort: skip


def interface(model):
    return [(value.name, value.type) for value in (*model.graph.input, *model.graph.output)]


def outcome(model, feeds, path):
    try:
        result = fix(model, feeds, path, precision="float16")
    except InputError as error:
        return f"refused: {str(error)[:25]}"
    if not result.path:
        return "nothing passes"
    ort.InferenceSession(path).run(None, feeds)
    assert interface(onnx.load(path)) == interface(model), "another interface"
    return "written, with a kind kept that does not load" if "does not load" in " ".join(result.notes) else "written"


if __name__ == "__main__":
    ort.set_default_logger_severity(4)
    warnings.simplefilter("ignore")
    seen, tally, most = Counter(), Counter(), int(sys.argv[1]) if sys.argv[1:] else 2
    for case in collect_testcases():
        feeds = dict(zip((value.name for value in case.model.graph.input), case.data_sets[0][0], strict=False))
        feeds = {name: np.asarray(x) if isinstance(x, np.generic) else x for name, x in feeds.items()}
        node = case.model.graph.node[0]
        kind = node.op_type, *(attribute.s for attribute in node.attribute if attribute.s)
        values = (*case.model.graph.input, *case.model.graph.output)
        has_floats = any(value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT for value in values)
        if "_expanded" in case.name or seen[kind] >= most or not has_floats:
            continue
        try:
            ort.InferenceSession(case.model.SerializeToString()).run(None, feeds)
        except Exception:
            continue
        seen[kind] += 1
        with tempfile.TemporaryDirectory() as folder:
            try:
                found = outcome(case.model, feeds, Path(folder, "half.onnx"))
            except Exception as error:
                found = f"BROKEN: {type(error).__name__}: {str(error)[:150]}"
        tally[found] += 1
        if found != "written":
            print(f"{case.name}: {found}", flush=True)
    print(dict(tally))
