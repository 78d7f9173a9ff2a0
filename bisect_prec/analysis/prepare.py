"""From a model and settings to a study: choose the subject and the judge."""

import itertools
import math
from collections import Counter
from dataclasses import replace
from pathlib import Path

from onnx import TensorProto

from ..backends.backend import Backend, Facts
from ..backends.emulated.calibrated import Calibrated
from ..backends.emulated.codes import grids_of
from ..backends.emulated.engine import Emulated
from ..backends.provider.deployed import Deployed
from ..backends.provider.deployment import Deployment
from ..backends.targets.target import Target, all_in, load_target, path_of
from ..base.numerics.formats import FLOAT16, FLOAT32, FLOAT64, FORMATS, Format
from ..base.phrases import listed
from ..data.dataset import Dataset
from ..errors import InputError, blaming_the_data
from ..graph.convert import Precision
from ..graph.load import load_model
from ..graph.model import Model
from ..graph.roles import is_quantized
from ..graph.runtime.kernels import Kernels
from ..graph.runtime.precision import AsStored, Uniform
from ..graph.runtime.sessions import check_opsets, session_options
from ..graph.types import FLOAT_TYPES, FORMAT_OF_TYPE
from ..judge.choose import choose_judge
from ..reference.engine import Reference
from ..reference.loading import import_user_code
from ..reference.registry import has_trait
from ..settings import Settings
from .case import Study
from .oracles.oracle import Oracle
from .oracles.original import beside
from .oracles.original.exposed import with_real_values

PRECISIONS = (*(name for name in FORMATS if name != "float64"), "int8")
_ALIASES = {"fp32": "float32", "fp16": "float16", "half": "float16", "bf16": "bfloat16", "float8": "float8e4m3fn"}
_CALIBRATION_BATCHES = 256


def precision_named(text: str) -> str:
    name = text.lower().replace("_", "")
    name = _ALIASES.get(name, name)
    if name not in PRECISIONS:
        raise InputError(f"There is no precision {text}. Choose from {', '.join(PRECISIONS)}.")
    return name


def reference_of(model: Model, settings: Settings, kernels: type[Kernels] = Kernels) -> Reference:
    _check(model, settings)
    model = with_real_values(model) if settings.reference else model
    for plugin in settings.plugins:
        import_user_code(str(plugin))
    libraries = [Path(library) for library in settings.custom_ops]
    session_options(libraries=libraries)  # a library that does not load is refused now, not at its first node
    return Reference(kernels(model, libraries), settings.seed)


def prepare(model: Model, dataset: Dataset, settings: Settings, reference: Reference | None = None) -> Study:
    """For one call of the model."""
    reference = reference or reference_of(model, settings)
    model, libraries = reference.model, list(reference.kernels.libraries)
    precision, facts = _emulated(reference, dataset, settings) if settings.precision else _as_stored(model, settings)
    wide = FLOAT64 if facts.format in (FLOAT32, FLOAT64) and not facts.on_grids else FLOAT32
    target = _target(settings, facts)
    facts = replace(facts, name=f"{facts.name} with {target.name} kernels") if target else facts
    subject = Backend(
        model, Emulated(reference, precision, wide, target), facts, Deployment(level="none", libraries=libraries)
    )
    # A library's own results may have only float32's digits.
    judged = [FLOAT32 if f is FLOAT64 and settings.truth is not None else f for f in (facts.format, facts.usual_format)]
    judge = choose_judge(model, settings, judged[0], judged[1], facts.on_grids)
    files = [*libraries, *(path for path in map(Path, settings.plugins) if path.suffix == ".py")]
    oracle = Oracle(reference)
    if settings.target:
        files.append(path_of(settings.target))
    if settings.reference:
        original = load_model(settings.reference, model.limits)
        check_opsets(original)
        with blaming_the_data():
            subject, oracle = beside(
                subject, original, next(dataset.split(next(dataset.samples()), settings.batch_size)).feeds
            )
        judge = replace(
            judge, outputs={n: rule for n, rule in judge.outputs.items() if n in subject.model.graph.outputs}
        )
        if not judge.outputs:
            raise InputError("The reference model has none of the outputs that --judge names. Judge another one.")
        files += original.files
    elif settings.is_deployed:
        level = settings.opt_level or "all"
        deployment = Deployment.choose(settings.provider, settings.provider_options, level, libraries)
        name = f"a deployed {deployment.provider.removesuffix('ExecutionProvider')} session"
        subject = Deployed(model, subject.emulation, replace(facts, name=name, precision=None), deployment)
    return Study(subject, oracle, judge, settings.mask, tuple(files))


def _check(model: Model, settings: Settings) -> None:
    check_opsets(model)
    for flag in ("precision", "accumulate", "target", "reference", "against", "rank", "strict") * settings.is_deployed:
        if getattr(settings, flag):
            raise InputError(f"--{flag} needs a run node by node, and --deployed runs one session. Leave one out.")
    if settings.against and settings.reference:
        raise InputError(
            "--against compares with the model itself. Leave out --reference, and pass the original as MODEL."
        )
    for flag in ("rank", "scheduler") * bool(settings.against):
        if getattr(settings, flag):
            raise InputError(f"--{flag} works on our own run, not on another implementation. Leave it out.")
    if settings.mask and settings.mask not in model.graph.inputs:
        raise InputError(f"--mask names no input. The model has {listed(model.graph.inputs, 12)}.")
    if settings.batch_size is not None and settings.batch_size < 1:
        raise InputError("--batch-size must be at least 1.")
    if settings.calibration != Settings.calibration and precision_named(settings.precision or "float32") != "int8":
        raise InputError("--calibration is for simulated int8. Add --precision int8.")
    if settings.seed < 0:
        raise InputError("--seed cannot be negative.")


def _target(settings: Settings, facts: Facts) -> Target | None:
    if settings.target and settings.accumulate:
        raise InputError("--target and --accumulate both say what the kernels work in. Leave one out.")
    if settings.target:
        target = load_target(settings.target)
        if target.format is not facts.format:
            raise InputError(
                f"The target {target.name} describes {target.precision} kernels, and this model runs in {facts.name}. "
                f"Use --precision {target.precision}."
            )
        return target
    if not settings.accumulate:
        return None
    if (name := precision_named(settings.accumulate)) not in ("float16", "bfloat16") or name != facts.format.name:
        raise InputError(
            f"--accumulate takes the model's own 16-bit format, and this model runs in {facts.name}. "
            "Write --precision float16 --accumulate float16, or bfloat16 for both."
        )
    return all_in(FORMATS[name])


def _as_stored(model: Model, settings: Settings) -> tuple[Precision, Facts]:
    computing = (node for node in model.nodes if not node.is_size and node.op != "QuantizeLinear")
    types = {model.types[name] for node in computing for name in node.outputs if name} & FORMAT_OF_TYPE.keys()
    grids, is_double = grids_of(model), types == {TensorProto.DOUBLE}
    on_grids = grids.are_tested(bool(settings.reference))
    # Against its library, a model in double is the remedy under test, and runs as it is.
    is_narrowed = is_double and not settings.is_deployed and settings.truth is None
    if not on_grids and (types <= {TensorProto.FLOAT} or is_narrowed):
        precision = AsStored(model, double_as=FLOAT32 if is_double else FLOAT64)
        return precision, Facts("float32", FLOAT32, FLOAT32, precision="float32", caveats=grids.caveats)
    fmt = max((FORMAT_OF_TYPE[t] for t in types), key=lambda fmt: fmt.unit_roundoff, default=FLOAT32)
    caveat = (
        "The reference cannot restore digits that conversion dropped from the weights. "
        "To count those, pass the original model with --reference."
    )
    is_narrow = any(FORMAT_OF_TYPE.get(w.elem_type, FLOAT32).fraction_bits < 23 for w in model.weights.values())
    name = f"{grids.name if on_grids else fmt.name} as stored"
    caveats = grids.caveats or (caveat,) * is_narrow
    return AsStored(model), Facts(name, fmt, _usual_format(model) or fmt, on_grids, caveats=caveats)


def _usual_format(model: Model) -> Format | None:
    """The format of most of the arithmetic, where a product counts by the size of its weights."""
    work: Counter[Format] = Counter()
    for node in model.nodes:
        fmt = FLOAT_TYPES.get(model.types.get(node.outputs[0], 0)) if node.outputs else None
        if fmt not in (None, FLOAT64) and fmt and not (node.is_size or node.bodies or has_trait(node, "picks")):
            weights = (math.prod(model.weights[name].shape) for name in node.inputs if name in model.weights)
            work[fmt] += max(weights, default=1) if has_trait(node, "sums") else 1
    return max(work, key=lambda fmt: (work[fmt], fmt.unit_roundoff), default=None)


def _emulated(reference: Reference, dataset: Dataset, settings: Settings) -> tuple[Precision, Facts]:
    model, name = reference.model, precision_named(settings.precision or "")
    caveats = (
        () if _can_have(model, name) else (f"No operator of this model can have {name}, so all of it ran in float32.",)
    )
    if name != "int8":
        fmt, stored = FORMATS[name], grids_of(model)
        on_grids = stored.are_tested(bool(settings.reference))
        return Uniform(fmt), Facts(name, fmt, fmt, on_grids, name, (*caveats, *stored.caveats))
    if any(map(is_quantized, model.nodes)):
        raise InputError("The model is quantised already. Leave out --precision int8 to test it as stored.")
    batches = (batch.feeds for sample in dataset.samples() for batch in dataset.split(sample, settings.batch_size))
    with blaming_the_data():
        grids = Calibrated(reference, settings.calibration, itertools.islice(batches, _CALIBRATION_BATCHES))
    return grids, Facts(name, FLOAT32, FLOAT32, True, name, caveats)


def _can_have(model: Model, name: str) -> bool:
    precision = Uniform(FORMATS.get(name, FLOAT16))
    return name == "float32" or any(
        side(node, slot) is precision.format
        for node in model.nodes
        for tensors, side in ((node.inputs, precision.reads), (node.outputs, precision.writes))
        for slot, tensor in enumerate(tensors)
        if tensor and model.types[tensor] in FORMAT_OF_TYPE and not node.is_size
    )
