"""From a model and settings to a study."""

import itertools
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from onnx import TensorProto

from ..backends.backend import Backend, Facts
from ..backends.conversion import Conversion
from ..backends.emulated.codes import grids_of
from ..backends.emulated.engine import Emulated
from ..backends.foreign.implementation import Implementation, Shape
from ..backends.provider.deployment import Deployment
from ..base.numerics.formats import FLOAT16, FLOAT32, FLOAT64, FORMATS, Format
from ..base.phrases import listed
from ..base.progress import Progress
from ..data.dataset import Dataset
from ..errors import InputError, blaming_the_data
from ..folders.load import open_model
from ..graph.convert import Precision
from ..graph.model import Model
from ..graph.roles import is_quantized
from ..graph.runtime.kernels import Kernels
from ..graph.runtime.precision import AsStored, Uniform
from ..graph.runtime.sessions import check_opsets, session_options
from ..graph.types import FLOAT_TYPES, FORMAT_OF_TYPE
from ..judge.choose import choose_judge
from ..judge.judge import Judge
from ..programs.datasets import Prompts
from ..reference.engine import Reference
from ..reference.loading import import_user_code
from ..reference.registry import has_trait
from ..settings import Settings
from .case import Case, Study
from .locate.screen import batches_of
from .oracles.oracle import Oracle

if TYPE_CHECKING:
    from ..backends.targets.target import Target

PRECISIONS = (*(name for name in FORMATS if name != "float64"), "int8")
_ALIASES = {"fp32": "float32", "fp16": "float16", "half": "float16", "bf16": "bfloat16", "float8": "float8e4m3fn"}
_CALIBRATION_BATCHES = 256

OpenOther = Callable[[Path, Model, dict[str, Shape]], Implementation]


def precision_named(text: str) -> str:
    name = text.lower().replace("_", "")
    name = _ALIASES.get(name, name)
    if name not in PRECISIONS:
        raise InputError(f"There is no precision {text}. Choose from {', '.join(PRECISIONS)}.")
    return name


def reference_of(model: Model, settings: Settings) -> Reference:
    _check(model, settings)
    if settings.reference:
        from .oracles.original.exposed import with_real_values

        model = with_real_values(model)
    for plugin in settings.plugins:
        import_user_code(str(plugin))
    libraries = [Path(library) for library in settings.custom_ops]
    session_options(libraries=libraries)  # a library that does not load is refused now, not at its first node
    return Reference(Kernels(model, libraries, settings.is_stepped), settings.seed)


def prepare(
    model: Model, dataset: Dataset, settings: Settings, reference: Reference | None = None, known: Facts | None = None
) -> Study:
    """The backend, the oracle and the judge. The program comes with each batch of the data."""
    reference = reference or reference_of(model, settings)
    backend, oracle = _backend(reference, dataset, settings, known), Oracle(reference, reference.model)
    judge = _judge(reference.model, dataset, settings, backend.facts)
    files = [*reference.kernels.libraries, *(path for path in map(Path, settings.plugins) if path.suffix == ".py")]
    if settings.target:
        from ..backends.targets.target import path_of

        files.append(path_of(settings.target))
    if settings.reference:
        from .oracles.original import beside

        original = open_model(settings.reference, model.limits, bool(settings.decode))
        check_opsets(original)
        with blaming_the_data():
            backend, oracle = beside(backend, original, next(dataset.calls(settings.batch_size)))
        judge = replace(judge, outputs={n: x for n, x in judge.outputs.items() if n in backend.model.graph.outputs})
        if not judge.outputs:
            raise InputError("The reference model has none of the outputs that --judge names. Judge another one.")
        files += original.files
    return Study(backend, oracle, judge, settings.mask or dataset.mask, tuple(files))


def against(study: Study, data: Dataset, settings: Settings, open_other: OpenOther | None, progress: Progress) -> Study:
    """With another implementation as its backend."""
    from ..backends.foreign.backend import Foreign
    from ..backends.foreign.sources import open_source

    source, model, judge = str(settings.against), study.backend.model, study.judge
    first = Case(study, next(batches_of(data, study, settings.batch_size)), progress)
    other = open_other(Path(source), model, first.shapes()) if open_other else None
    other = other or open_source(source, model, first.batch.feeds, first.shapes, settings.budget)
    if other.is_recorded and data.arguments == () and model.graph.inputs:
        raise InputError(f"{source} is a recording. Pass the inputs that it was recorded on as DATA.")
    backend = Foreign.of(study.backend, other, list(judge.outputs))
    return replace(
        study, backend=backend, judge=judge if backend.model is model else judge.on(backend.model.graph.outputs)
    )


def _backend(reference: Reference, dataset: Dataset, settings: Settings, known: Facts | None) -> Backend:
    model, libraries = reference.model, list(reference.kernels.libraries)
    precision, facts = _emulated(reference, dataset, settings) if settings.precision else _as_stored(model, settings)
    facts = known or facts
    wide = FLOAT64 if facts.format in (FLOAT32, FLOAT64) and not facts.on_grids else FLOAT32
    target = _target(settings, facts)
    facts = replace(facts, name=f"{facts.name} with {target.name} kernels") if target else facts
    is_converted = bool(settings.precision) or (bool(facts.precision) and not settings.is_deployed)
    conversion = Conversion(precision, facts.format, wide, is_converted)
    emulation = Emulated(reference, precision, wide, target)
    backend = Backend(model, emulation, facts, Deployment(level="none", libraries=libraries), conversion)
    if not settings.is_deployed:
        return backend
    if settings.precision and facts.format not in FLOAT_TYPES.values():
        raise InputError(f"No file holds a model in {facts.name}, so no session can run it. Leave out --precision.")
    from ..backends.provider.deployed import Deployed

    level = settings.opt_level or "all"
    return Deployed.of(backend, Deployment.choose(settings.provider, settings.provider_options, level, libraries))


def _judge(model: Model, dataset: Dataset, settings: Settings, facts: Facts) -> Judge:
    # A library's own results may have only float32's digits.
    judged = [FLOAT32 if f is FLOAT64 and settings.truth is not None else f for f in (facts.format, facts.usual_format)]
    return judge_for(model, dataset, settings, judged[0], judged[1], facts.on_grids)


def judge_for(
    model: Model, data: Dataset, settings: Settings, narrowest: Format, usual: Format, on_grids: bool
) -> Judge:
    judge = choose_judge(model, _judging(data, settings), narrowest, usual, on_grids)
    return judge.of_steps() if settings.is_stepped else judge


def _judging(dataset: Dataset, settings: Settings) -> Settings:
    """With the outputs that this data's program is judged on."""
    if not isinstance(dataset, Prompts):
        return settings
    if settings.judge and list(np.atleast_1d(settings.judge)) != [dataset.decoder.logits]:
        raise InputError(f"--decode judges {dataset.decoder.logits}. Leave out --judge.")
    return replace(settings, judge=[dataset.decoder.logits])


def _check(model: Model, settings: Settings) -> None:
    check_opsets(model)
    if settings.mask and settings.mask not in model.graph.inputs:
        raise InputError(f"--mask names no input. The model has {listed(model.graph.inputs, 12)}.")
    if settings.batch_size is not None and settings.batch_size < 1:
        raise InputError("--batch-size must be at least 1.")
    if settings.calibration != Settings.calibration and precision_named(settings.precision or "float32") != "int8":
        raise InputError("--calibration is for simulated int8. Add --precision int8.")
    if settings.seed < 0:
        raise InputError("--seed cannot be negative.")


def _target(settings: Settings, facts: Facts) -> "Target | None":
    if not (settings.target or settings.accumulate):
        return None
    from ..backends.targets.target import all_in, load_target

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
    if (name := precision_named(settings.accumulate or "")) not in ("float16", "bfloat16") or name != facts.format.name:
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
    caveats = grids.caveats or ((caveat,) if is_narrow else ())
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
    from ..backends.emulated.calibrated import Calibrated

    batches = dataset.calls(settings.batch_size)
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
