"""The one command to try after a report."""

from pathlib import PurePath

from ..base.phrases import command
from ..report import Report, Setup
from ..settings import flags_of
from .truth import is_arithmetic, may_be_doubled


def _output_name(setup: Setup, kind: str) -> str:
    model = PurePath(setup.model or "")
    return f"{model.name or 'model'}-{kind}" if setup.is_folder else f"{model.stem}.{kind}.onnx"


def next_command(report: Report) -> str | None:
    """`fix` where a wider format can help, and otherwise a repro."""
    setup, options = report.setup, dict(report.setup.options)
    if not setup.model or setup.data is None or options.get("against"):
        return None
    precision = options.pop("precision", None) or setup.precision
    for name in "exhaustive", "rank", "budget":
        options.pop(name, None)
    inputs = [setup.model, *setup.data]
    if may_be_doubled(report):
        return command(["bisect-prec", "fix", *inputs, *flags_of(options), "-o", _output_name(setup, "fixed")])
    if not report.culprit:
        return None
    if options.get("reference"):
        can_repair = setup.on_grids and not (precision or options.keys() & {"strict", "truth"})
        output = _output_name(setup, "repaired")
        return command(["bisect-prec", "fix", *inputs, *flags_of(options), "-o", output]) if can_repair else None
    can_fix = setup.precision in ("float32", "float16", "bfloat16", "int8") and not options.get("strict")
    if precision != "int8" and report.culprit.cause == "quantization":
        can_fix = False  # the model's own grids stay in any float format
    if any(fault.is_wrong_when_wide for fault in report.faults):
        can_fix = False
    if can_fix and precision and not report.lossy_inputs and (report.truth is None or is_arithmetic(report.truth)):
        options.pop("truth", None)
        rewrite = ["--rewrite"] if any(fault.can_rewrite for fault in report.faults) else []
        output = _output_name(setup, "fixed" if precision == "float32" else precision)
        words = ["fix", *inputs, "--precision", precision, *flags_of(options), *rewrite, "-o", output]
    elif options.get("group") and not report.faults:
        return None  # a repro knows no groups, so noise that only reorders one would pass there
    else:
        words = [*inputs, *(["--precision", precision] if precision else []), *flags_of(options), "--repro", "repro"]
    return command(["bisect-prec", *words])
