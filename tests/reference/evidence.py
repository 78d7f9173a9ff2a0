"""Which tests show that each registered standard operator works in float64."""

import onnx

from bisect_prec.reference import ops  # noqa: F401  (Importing it fills the registry.)
from bisect_prec.reference.registry import OPERATORS, Operator, find_operator

from .formulas import FORMULAS
from .responses import CONTAINERS, RESPONSES

FORMULA, RESPONSE, NOTHING_TO_ROUND = "Formula", "Response", "Nothing to round"

# They read only a shape, a presence or a bit pattern, or write numbers that float32 holds exactly.
EXACT_IN_FLOAT32 = {
    *(
        "BitCast",
        "EyeLike",
        "IsNaN",
        "OptionalHasElement",
        "SequenceEmpty",
        "SequenceLength",
        "Shape",
        "Size",
    ),
    *("Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"),
}


def _allows_floats(op: str) -> bool:
    if not onnx.defs.has(op):
        return True
    schema = onnx.defs.get_schema(op)
    return any("float" in kind for slot in (*schema.inputs, *schema.outputs) for kind in slot.types)


def evidence_by_version() -> dict[tuple[str, Operator], str | None]:
    """An operator that has one function for old opsets and one for new needs evidence for both."""
    containers = onnx.parser.parse_model(CONTAINERS)
    tested = [
        *((node.op_type, containers.opset_import[0].version, RESPONSE) for node in containers.graph.node),
        *((call.op, call.opset, RESPONSE) for call in RESPONSES),
        *((call.op, call.opset, FORMULA) for call, _ in FORMULAS),
    ]
    found = {(op, find_operator("", op, opset)): kind for op, opset, kind in tested}
    return {
        (op, version): NOTHING_TO_ROUND
        if op in EXACT_IN_FLOAT32 or not _allows_floats(op)
        else found.get((op, version))
        for (domain, op), versions in OPERATORS.items()
        if domain == ""
        for version in versions
    }
