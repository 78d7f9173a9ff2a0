"""The steps of `fix` for int8 and int4: choose a scheme, search its options on real files, and prove the result."""

import itertools
import os
import shutil
import tempfile
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx

from ...analysis.analysis import Analysis
from ...analysis.prepare import judge_for
from ...backends.provider.host import quickest_runs
from ...base.child import Raised
from ...base.numerics.formats import FLOAT32
from ...base.phrases import counted
from ...base.search.budget import Budget, OutOfBudget
from ...base.search.keep import MARGIN, NOISE_MARGIN
from ...data.dataset import DataSource
from ...errors import Cancelled, InputError
from ...graph.declared import as_fed
from ...graph.export import export
from ...graph.forms import has_floats
from ...graph.load import ModelSource, is_text, load_model
from ...graph.roles import is_random
from ...report.fix import TOKEN_SHARE, Fix, Quantized, Tradeoff
from ...settings import Settings
from .. import wording
from ..converted import Written
from ..draws import PARTS, Division
from ..fixing import fix
from ..output import Output
from .calls import BLOCKS, script_of
from .effects import Effects, effects_of
from .layers import float_elements, layers_of, quantized_nodes
from .parts import Parts
from .recipe import FLOAT, Recipe, cures_for, saturates
from .recognize import shares_weights
from .request import Request, another_model, check_original
from .search import climb, cured, ladder, without_needless_cures
from .source import is_as_stored, opset_for, source_of
from .trials import Trials
from .worker import Reader

_CURVE_POINTS = 6
# Of the layers' weights, this much stays quantised. Less would be the float model in disguise.
_LEAST_SHARE = 0.25
# The share of the tolerance that unseen data may use.
_UNSEEN_MARGIN = 0.95
# The settings that decide how the data is read and divided.
_DATA_SETTINGS = (
    "state",
    "steps",
    "decode",
    "prompt",
    "chat",
    "group",
    "seed",
    "batch_size",
    "plugins",
    "max_elements",
    "max_iterations",
    "max_depth",
)


def quantize(analysis: Analysis, request: Request, output: Output) -> Fix:
    """The analysis is of the float original, in the session that the files are judged in."""
    check_original(analysis.model, request.given)
    with tempfile.TemporaryDirectory(prefix="bisect-prec-") as folder:
        repair = _Quantizing(analysis, request, Path(folder).resolve(), output)
        try:
            return repair.refusal() or fix(repair, repair.data, output)
        finally:
            repair.close()


def _parts_of(analysis: Analysis, settings: Settings) -> Parts:
    judge = judge_for(analysis.model, analysis.dataset, settings, FLOAT32, FLOAT32, True)
    survey = analysis.survey
    return Parts(replace(analysis.study, judge=judge), analysis.dataset, survey.batches, analysis.tell, settings.seed)


class _Quantizing:
    """The repair for int8 and int4."""

    def __init__(self, original: Analysis, request: Request, scratch: Path, output: Output) -> None:
        self._request, self._path, recipe = request, output.file, request.recipe
        self._model = model = source_of(original.model, opset := opset_for(original.model, recipe))
        self._analysis = original if model is original.model else original.changed(original.settings, model)
        self._backend = self._analysis.study.backend
        self._parts = _parts_of(self._analysis, request.settings)
        self.data = self._parts.data
        self._notes = [*(self._analysis.dataset.notes if request.given else self._analysis.notes)]
        if opset != (stored := original.model.opsets.get("", 13)):
            self._notes.append(f"The opset was raised from {stored} to {opset}, for int{recipe.bits}.")
        layers = layers_of(model, recipe, self._parts.seen[0].batch.feeds)
        taken, nodes = self._parts.taken, [node for layer in layers for node in layer.nodes]
        untaken = [node for node in nodes if node not in taken]
        inside = [node for node in nodes if node.parent and node in taken and recipe.scheme == "static"]
        if untaken:
            self._notes.append(wording.on_untaken(untaken))
        if inside:
            self._notes.append(wording.on_bodies(inside))
        self._reach = sum(layer.elements for layer in layers if set(inside).isdisjoint(layer.nodes))
        self._layers = [layer for layer in layers if {*untaken, *inside}.isdisjoint(layer.nodes)]
        self._elements = float_elements(model) or 1
        self._budget = Budget("Trying quantised files", request.settings.budget, original.progress)
        # onnx would write a name such as m.json as text.
        path = Path("model.onnx") if output.like else output.path.resolve()
        name = path.name + (".onnx" if is_text(path) else "")
        # Static ranges fit their own calibration data best.
        self._goal = NOISE_MARGIN if recipe.scheme == "static" else MARGIN
        self._trials = Trials(self._backend, self._layers, self._parts, scratch / name, self._budget)
        self._base = Fix(
            precision=f"int{recipe.bits}",
            wide="float32",
            provider=self._backend.provider,
            bytes_before=sum(file.stat().st_size for file in original.model.files) or None,
            quantized=Quantized(scheme=recipe.scheme, repaired=bool(request.given)),
        )
        self._cured, self._why_nothing = recipe, ""
        self._original, self._scratch = original.model, scratch

    def close(self) -> None:
        self._backend.child.stop()

    def refusal(self) -> Fix | None:
        """The result, if the model has too little to quantise."""
        recipe, before = self._request.recipe, self._given_ratio()
        if self._reach < TOKEN_SHARE * self._elements:
            return self.nothing(wording.on_few_layers(recipe, self._reach / self._elements))
        if self._layers:
            if recipe.scheme == "static":
                self._check_calibration()
            plain = self._trials.probe(recipe).ratio
            self._base = replace(self._base, ratio_before=plain if before is None else before)
        return None

    def choose(self, data: Division) -> Recipe | None:
        trials, recipe = self._trials, self._request.recipe
        if not self._layers:  # every one is in a branch that the data never takes, so the model stays as it is
            return None if trials.outcome(trials.source, self._parts.given()).fails else recipe
        self._search()
        best = trials.smallest(self._goal) or trials.smallest(MARGIN) or trials.smallest(1)
        if best and self._share(best) < TOKEN_SHARE <= sum(layer.elements for layer in self._layers) / self._elements:
            self._why_nothing = wording.on_few_layers(best, self._share(best))
            return None
        return best

    def write(self, recipe: Recipe, path: Path) -> Written:
        if self._layers:
            file = self._trials.files[recipe].path
            shutil.copytree(file.parent, path.parent, dirs_exist_ok=True)
            (path.parent / file.name).rename(path)
        else:
            export(self._model).save(path)
        return Written.opened(path, self._backend)

    def margin(self, recipe: Recipe, ratio: float) -> float:
        """A file with no layer chosen has been fitted to next to nothing, so it needs none."""
        return _UNSEEN_MARGIN if recipe.raised else 1

    def _given_ratio(self) -> float | None:
        if not (given := self._request.given):
            return None
        # A copy, so that its weights are read only where our own loader allows.
        export(given).save(path := self._scratch / "given.onnx")
        outcome = self._trials.outcome(path, self._parts.given())
        if outcome.l2 > 0.5 and not shares_weights(given, self._model):
            raise another_model("neither its outputs nor its weights resemble the model's")
        if not outcome.fails:
            self._notes.append("The model that was given passes too.")
        return outcome.ratio

    def _check_calibration(self) -> None:
        is_random = self._analysis.dataset.arguments == () and not self._request.settings.prompt
        if (rows := 0 if is_random else self._parts.distinct_rows(PARTS)) < PARTS:
            raise InputError(
                f"Too little calibration data: {counted(rows, 'distinct row') if rows else 'none was given'}. Static "
                f"int8 takes its ranges from real inputs: give at least {PARTS}, and better 100. "
                "--scheme dynamic needs none."
            )

    def _search(self) -> None:
        recipe, probe, goal = self._request.recipe, self._trials.probe, self._goal
        # A copy of a tied weight is only paid for by quantising 4/3 as many others.
        copied = max(self._elements - float_elements(self._original), 0)
        own = sum(layer.elements for layer in self._layers) - copied
        least = max(_LEAST_SHARE * own + 4 / 3 * copied, TOKEN_SHARE * self._elements)
        has_products = any(node.op in ("MatMul", "Gemm") for layer in self._layers for node in layer.nodes)
        try:
            recipe = cured(recipe, cures_for(recipe, has_products, recipe.calibration == "minmax"), probe, goal)
            if probe(recipe).ratio > goal and probe(recipe).bytes:
                self._cured = recipe
                climb(ladder(recipe, self._layers, self._effects, least), probe, goal)
                best = self._trials.smallest(goal)
                if best and (simpler := without_needless_cures(best, self._request.recipe, probe)) != recipe:
                    climb(ladder(simpler, self._layers, self._effects, least), probe, goal)
        except (OutOfBudget, Cancelled, KeyboardInterrupt) as stop:
            if not isinstance(stop, OutOfBudget) and not self._trials.smallest(1):
                raise
            self._base = replace(self._base, finished=False)

    @cached_property
    def _effects(self) -> Effects:
        effects: Effects = {}
        for case in self._parts.sample():
            for key, effect in effects_of(case, self._layers, self._cured).items():
                effects[key] = effects.get(key, 0.0) + effect
        return effects

    def _why_nothing_passes(self) -> str:
        trials = self._trials
        outcome = trials.outcome(trials.source, self._parts.seen)
        if trials.refusal and (outcome.raised or all(r.l2 == float("inf") for r in trials.results.values())):
            return wording.on_refusal(trials.refusal)
        if outcome.fails and (random := [node.name for node in self._model.nodes if is_random(node)]):
            return wording.on_own_draws(random)
        if outcome.fails:
            return wording.on_float_failing(outcome.ratio)
        return wording.on_no_quantized_model(self._request.recipe, _LEAST_SHARE, self._base.finished)

    def nothing(self, why: str | None = None) -> Fix:
        notes = (why or self._why_nothing or self._why_nothing_passes(), *self._notes)
        return replace(self._base, evaluations=self._budget.evaluations, curve=self._curve(None), notes=notes)

    def _share(self, recipe: Recipe) -> float:
        return min(self._trials.files[recipe].codes, self._quantized_elements(recipe)) / self._elements

    def _seconds(self, path: Path) -> list[float]:
        """Of the original and of the file. A decoder spends its time on the calls after the first."""
        self._analysis.progress("Timing", 0, None)
        *_, call = itertools.islice(self._parts.head[0].calls(), 2)
        feeds, backend = as_fed(call.batch.feeds, self._model), self._backend
        try:
            return quickest_runs(backend.child, backend.deployment, [self._trials.source, path], feeds)
        except Raised:
            return [0.0, 0.0]

    def result(self, recipe: Recipe, written: Written) -> Fix:
        if not self._layers:
            return self._written(recipe)
        before, after = self._seconds(written.path)
        if recipe.scheme != "blocks" and self._backend.provider in (None, "CPU") and not saturates():
            self._notes.append(wording.on_saturation())
        is_all_raised = recipe.bits < 8 and all(layer.bits_in(recipe) > recipe.bits for layer in self._layers)
        if is_all_raised:
            self._notes.append(f"No layer could stay in {recipe.bits} bits.")
        how = Quantized(
            scheme=recipe.scheme,
            options=wording.on_trial(recipe),
            share=self._share(recipe),
            excluded=self._raised(recipe, FLOAT),
            eight_bit=self._raised(recipe, 8) if recipe.bits < 8 else (),
            repaired=bool(self._request.given),
            seconds_before=before or None,
            seconds_after=after or None,
            script=self._script(recipe) if self._path else "",
        )
        return replace(self._written(recipe), quantized=how, curve=self._curve(recipe))

    def _written(self, recipe: Recipe) -> Fix:
        model, chosen = self._model, quantized_nodes(self._model, self._layers, recipe)
        floats = (n for n in model.nodes if not n.bodies and has_floats(n, model) and n.op not in ("Shape", "Size"))
        keep = tuple(node.name for node in floats if node not in chosen)
        evaluations = self._budget.evaluations
        return replace(self._base, keep=keep, evaluations=evaluations, notes=tuple(self._notes))

    def _raised(self, recipe: Recipe, bits: int) -> tuple[str, ...]:
        layers = [layer for layer in self._layers if layer.bits_in(recipe) == bits]
        if recipe.raised:
            layers.sort(key=lambda layer: -self._effects.get((layer.weight, layer.steps[0]), 0) / layer.elements)
        return tuple(node.name for layer in layers for node in layer.nodes)

    def _quantized_elements(self, recipe: Recipe) -> int:
        return sum(layer.elements for layer in self._layers if layer.bits_in(recipe) < FLOAT)

    def _curve(self, chosen: Recipe | None) -> tuple[Tradeoff, ...]:
        """The plain options, the choice, and the files that no smaller one beats."""
        results = {recipe: result for recipe, result in self._trials.settled.items() if result.bytes}
        front = [
            recipe
            for recipe, result in results.items()
            if not any(other.bytes <= result.bytes and other.ratio < result.ratio for other in results.values())
        ]
        shown = dict.fromkeys(recipe for recipe in (self._request.recipe, chosen, *front) if recipe in results)
        return tuple(
            Tradeoff(
                len(self._raised(recipe, FLOAT)),
                1 - self._quantized_elements(recipe) / self._elements,
                results[recipe].ratio,
                results[recipe].bytes,
                wording.on_trial(recipe),
            )
            for recipe in sorted(filter(None, list(shown)[:_CURVE_POINTS]), key=lambda recipe: results[recipe].bytes)
        )

    def _script(self, recipe: Recipe) -> str:
        """A model or data in memory appears as the variable MODEL or DATA."""
        calls, arguments = self._trials.files[recipe].calls, self._analysis.dataset.arguments
        original = repr(os.fspath(self._original.path)) if self._original.path else "MODEL"
        if not is_as_stored(self._model):
            model = f"prepared({original}, opset={self._model.opsets.get('', 13)})"
        else:
            model = f"onnx.load({original})" if calls[0].function == BLOCKS else original
        changed = self._request.settings.changed()
        options = {
            name: [str(x) for x in changed[name]] if name == "plugins" else changed[name]
            for name in _DATA_SETTINGS
            if name in changed
        }
        words = [
            original,
            repr(list(arguments)) if arguments is not None else "DATA",
            *(f"{k}={v!r}" for k, v in options.items()),
        ]
        data = f"calibration_data({', '.join(words)})" if recipe.scheme == "static" else ""
        return script_of(calls, model, data, str(self._path))


def prepared(model: ModelSource, opset: int) -> onnx.ModelProto:
    """For a printed script: the model at this opset, with every node named and every weight an initializer."""
    exported = export(source_of(load_model(model), opset))
    for tensor in exported.proto.graph.initializer:
        if weight := exported.held.get(tensor.name):
            tensor.CopyFrom(onnx.numpy_helper.from_array(weight.read(), tensor.name))
    return exported.proto


def calibration_data(model: ModelSource, data: DataSource, **options: Any) -> Reader:
    """For a printed script: the part of the data that `fix` calibrates on."""
    settings = Settings.of(options)
    return Reader(_parts_of(Analysis(model, data, settings), settings).calibration)
