"""From a model and settings to a bench: choose the subject, the reference and the judge."""

import itertools
import math
from collections import Counter
from dataclasses import replace
from pathlib import Path

from onnx import TensorProto

from .data.dataset import Dataset
from .errors import InputError
from .experiment import Bench, blaming_the_data
from .graph.load import load_model
from .graph.model import Model
from .graph.roles import PACKED_WEIGHTS, is_quantized
from .graph.types import FLOAT_TYPES, FORMAT_OF_TYPE
from .judge.choose import choose_judge
from .numerics.formats import FLOAT16, FLOAT32, FLOAT64, FORMATS, Format
from .phrases import listed
from .reference.engine import Reference
from .reference.loading import import_user_code
from .reference.registry import has_trait
from .runtime.kernels import Kernels
from .runtime.precision import AsStored, Uniform
from .runtime.sessions import check_opsets, session_options
from .settings import Settings
from .subjects.calibrated import Calibrated
from .subjects.deployed import Deployed, Deployment
from .subjects.emulated import Emulated
from .subjects.paired import PairedEmulation, Segments, pair

PRECISIONS = (*(name for name in FORMATS if name != "float64"), "int8")
_ALIASES = {"fp32": "float32", "fp16": "float16", "half": "float16", "bf16": "bfloat16", "float8": "float8e4m3fn"}
_CALIBRATION_BATCHES = 256


def precision_named(text: str) -> str:
    name = text.lower().replace("_", "")
    name = _ALIASES.get(name, name)
    if name not in PRECISIONS:
        raise InputError(f"There is no precision {text}. Choose from {', '.join(PRECISIONS)}.")
    return name


def prepare(model: Model, dataset: Dataset, settings: Settings) -> Bench:
    _check(model, settings)
    for plugin in settings.plugins:
        import_user_code(plugin)
    libraries = [Path(library) for library in settings.custom_ops]
    session_options(libraries=libraries)  # a library that does not load is refused now, not at its first node
    reference = Reference(Kernels(model, libraries), settings.seed)
    emulated, fmt, description = _emulation(reference, dataset, settings)
    on_grids = description == "int8" or any(_quantizes(model, settings))
    bench = Bench(
        model,
        reference,
        emulated,
        emulated,
        choose_judge(model, settings, fmt, _usual_format(model, settings, fmt), on_grids),
        "int8 as stored" if on_grids and not settings.precision else description,
        on_grids,
        settings.mask,
        reference.unchecked,
        emulated.without_kernel,
        notes=tuple(_unused_precision(model, settings)),
        files=(*libraries, *(Path(plugin) for plugin in settings.plugins if plugin.endswith(".py"))),
    )
    if settings.reference:
        original = Reference(Kernels(load_model(settings.reference, model.limits), libraries), settings.seed)
        return _with_original(bench, emulated, original, dataset, settings)
    if settings.is_deployed:
        deployment = Deployment.choose(
            settings.provider, settings.provider_options, settings.opt_level or "all", libraries
        )
        provider = deployment.provider.removesuffix("ExecutionProvider")
        return replace(bench, subject=Deployed(reference, deployment), description=f"a deployed {provider} session")
    return bench


def _check(model: Model, settings: Settings) -> None:
    check_opsets(model)
    if settings.is_deployed:
        for flag in "precision", "reference", "against", "rank", "strict":
            if getattr(settings, flag):
                raise InputError(f"--{flag} needs a run node by node, and --deployed runs one session. Leave one out.")
    if settings.against and settings.reference:
        raise InputError(
            "--against compares with the model itself. Leave out --reference, and pass the original as MODEL."
        )
    if settings.mask and settings.mask not in model.graph.inputs:
        raise InputError(f"--mask names no input. The model has {listed(model.graph.inputs, 12)}.")
    if settings.batch_size is not None and settings.batch_size < 1:
        raise InputError("--batch-size must be at least 1.")
    if settings.calibration != Settings.calibration and precision_named(settings.precision or "float32") != "int8":
        raise InputError("--calibration is for simulated int8. Add --precision int8.")
    if settings.seed < 0:
        raise InputError("--seed cannot be negative.")


def _quantizes(model: Model, settings: Settings) -> list[bool]:
    """For each node, whether it rounds to a grid where the reference does not."""
    if settings.reference:
        return [is_quantized(node) or node.op in PACKED_WEIGHTS for node in model.nodes]
    return [not node.rounds_in_reference or node.op == "DynamicQuantizeMatMul" for node in model.nodes]


def _emulation(reference: Reference, dataset: Dataset, settings: Settings) -> tuple[Emulated, Format, str]:
    """The engine, its narrowest float format, and its name."""
    model = reference.model
    if not settings.precision:
        computed = (name for node in model.nodes if not node.is_size for name in node.outputs if name)
        types = {model.types[name] for name in computed if not _holds_codes(name, model)} & FORMAT_OF_TYPE.keys()
        if types == {TensorProto.DOUBLE} and not settings.is_deployed:
            return Emulated(reference, AsStored(model, double_as=FLOAT32)), FLOAT32, "float32"
        fmt = max((FORMAT_OF_TYPE[t] for t in types), key=lambda fmt: fmt.unit_roundoff, default=FLOAT32)
        name = fmt.name if types <= {TensorProto.FLOAT} or fmt is FLOAT64 else f"{fmt.name} as stored"
        return Emulated(reference, AsStored(model)), fmt, name
    name = precision_named(settings.precision)
    if name != "int8":
        return Emulated(reference, Uniform(FORMATS[name])), FORMATS[name], name
    if any(map(is_quantized, model.nodes)):
        raise InputError("The model is quantised already. Leave out --precision int8 to test it as stored.")
    batches = (batch.feeds for sample in dataset.samples() for batch in dataset.split(sample, settings.batch_size))
    with blaming_the_data():
        grids = Calibrated(reference, settings.calibration, itertools.islice(batches, _CALIBRATION_BATCHES))
    return Emulated(reference, grids), FLOAT32, name


def _unused_precision(model: Model, settings: Settings) -> list[str]:
    """A pass says nothing of a format that no operator of the model can have."""
    name = precision_named(settings.precision or "float32")
    precision = Uniform(FORMATS.get(name, FLOAT16))
    for node in (node for node in model.nodes if not node.is_size):
        for tensors, side in (node.inputs, precision.reads), (node.outputs, precision.writes):
            slots = (slot for slot, tensor in enumerate(tensors) if tensor and model.types[tensor] in FORMAT_OF_TYPE)
            if any(side(node, slot) is precision.format for slot in slots):
                return []
    return [] if name == "float32" else [f"No operator of this model can have {name}, so all of it ran in float32."]


def _holds_codes(tensor: str, model: Model) -> bool:
    return model.producer[tensor].op == "QuantizeLinear"


def _with_original(
    bench: Bench, emulated: Emulated, original: Reference, dataset: Dataset, settings: Settings
) -> Bench:
    check_opsets(original.model)
    batch = next(dataset.split(next(dataset.samples()), settings.batch_size))
    with blaming_the_data():
        pairing = pair(emulated.reference, original, batch.feeds)
    subject = PairedEmulation(pairing, emulated, original.model)
    notes = [
        f"{pairing.matched:,} of the reference model's {pairing.tensors:,} tensors matched by name. Each node here "
        "stands for all the nodes up to a matched tensor, and has its name in the reference model."
    ]
    if missing := [name for name in bench.model.graph.outputs if name not in pairing.joint.graph.outputs]:
        notes.append(f"Not compared, as the reference model has no such output: {listed(missing)}.")
    judged = {name: metrics for name, metrics in bench.judge.outputs.items() if name not in missing}
    if not judged:
        raise InputError(f"The reference model has no output {listed(missing)}. Judge another one.")
    return replace(
        bench,
        model=pairing.joint,
        judge=replace(bench.judge, outputs=judged),
        reference=Segments(pairing.original, original),
        subject=subject,
        emulation=subject,
        unchecked=original.unchecked,
        notes=tuple(notes),
        files=(*bench.files, *original.model.files),
    )


def _usual_format(model: Model, settings: Settings, narrowest: Format) -> Format:
    """The format of most of the arithmetic, where a product counts by the size of its weights."""
    work: Counter[Format] = Counter()
    for node in model.nodes:
        fmt = FLOAT_TYPES.get(model.types.get(node.outputs[0], 0)) if node.outputs else None
        if fmt and not (node.is_size or node.bodies or has_trait(node, "picks")):
            weights = (math.prod(model.weights[name].shape) for name in node.inputs if name in model.weights)
            work[fmt] += max(weights, default=1) if has_trait(node, "sums") else 1
    if settings.precision or len(work) < 2:
        return narrowest if settings.precision or set(work) <= {FLOAT64} else next(iter(work))
    usual = max(work, key=lambda fmt: (work[fmt], fmt.unit_roundoff))
    return FLOAT32 if usual is FLOAT64 else usual
