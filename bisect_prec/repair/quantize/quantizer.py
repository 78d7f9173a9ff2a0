"""The steps of `fix` for int8 and int4: choose a scheme, search its options on real files, and prove the result."""

import itertools
import os
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx

from ...analysis.case import Case
from ...base.files import new_file
from ...base.numerics.formats import FLOAT32
from ...base.phrases import counted
from ...base.search.budget import Budget, OutOfBudget
from ...base.search.keep import MARGIN, NOISE_MARGIN
from ...data.dataset import DataSource
from ...errors import Cancelled, InputError
from ...graph.export import export
from ...graph.load import ModelSource, is_text, load_model
from ...judge.choose import choose_judge
from ...report.fix import TOKEN_SHARE, Fix, Quantized, Tradeoff, Verified
from ...session import Session
from ...settings import Settings
from .. import wording as fixes
from ..draws import PARTS, Draw, nudged
from ..widen import has_floats
from .calls import BLOCKS, script_of
from .effects import Effects, effects_of
from .layers import float_elements, layers_of, quantized_nodes
from .parts import Parts, as_fed, feeds_of
from .recipe import FLOAT, Recipe, cures_for, saturates
from .recognize import shares_weights
from .request import Request, another_model, check_original
from .search import climb, cured, ladder, without_needless_cures
from .source import is_as_stored, opset_for, source_of
from .trials import Trials
from .worker import Reader, Refused, Worker

_ROUNDS, _COPIES, _CURVE_POINTS = 3, 2, 6
# Of the layers' weights, this much stays quantised. Less would be the float model in disguise.
_LEAST_SHARE = 0.25
# The share of the tolerance that unseen data may use.
_UNSEEN_MARGIN = 0.95
# The settings that decide how the data is read and divided.
_DATA_SETTINGS = ("batch_size", "plugins", "max_elements", "max_iterations", "max_depth")


def quantize(session: Session, request: Request, path: Path) -> Fix:
    """The session is of the float original. The path must be free to write."""
    check_original(session.model, request.given)
    with tempfile.TemporaryDirectory(prefix="bisect-prec-") as folder:
        scratch = Path(folder).resolve()
        with Worker(scratch, session.study.backend.deployment.libraries) as worker:
            return _Quantizer(session, request, worker, scratch, path).fix()


def _parts_of(session: Session, settings: Settings) -> Parts:
    judge = choose_judge(session.model, settings, FLOAT32, FLOAT32, True)
    return Parts(replace(session.study, judge=judge), session.dataset, session.batches, session.progress)


class _Quantizer:
    def __init__(self, original: Session, request: Request, worker: Worker, scratch: Path, path: Path) -> None:
        self._request, self._worker, self._path, recipe = request, worker, path, request.recipe
        self._model = model = source_of(original.model, opset := opset_for(original.model, recipe))
        self._session = original if model is original.model else original.changed(original.settings, model)
        self._parts = _parts_of(self._session, request.settings)
        self._notes = [*self._session.dataset.notes]
        if opset != (stored := original.model.opsets.get("", 13)):
            self._notes.append(f"The opset was raised from {stored} to {opset}, for int{recipe.bits}.")
        layers = layers_of(model, recipe, self._parts.seen[0].batch.feeds)
        taken, nodes = self._parts.taken, [node for layer in layers for node in layer.nodes]
        untaken = [node for node in nodes if node not in taken]
        inside = [node for node in nodes if node.parent and node in taken and recipe.scheme == "static"]
        self._notes += [fixes.on_untaken(untaken)] * bool(untaken) + [fixes.on_bodies(inside)] * bool(inside)
        self._reach = sum(layer.elements for layer in layers if set(inside).isdisjoint(layer.nodes))
        self._layers = [layer for layer in layers if {*untaken, *inside}.isdisjoint(layer.nodes)]
        self._elements = float_elements(model) or 1
        self._budget = Budget("Trying quantised files", request.settings.budget, original.progress)
        # onnx would write a name such as m.json as text.
        name = path.resolve().name + ".onnx" * is_text(path.resolve())
        # Static ranges fit their own calibration data best.
        self._goal = NOISE_MARGIN if recipe.scheme == "static" else MARGIN
        self._trials = Trials(model, self._layers, self._parts.seen, worker, scratch / name, self._budget)
        self._base = Fix(
            precision=f"int{recipe.bits}",
            wide="float32",
            bytes_before=sum(file.stat().st_size for file in original.model.files) or None,
            quantized=Quantized(scheme=recipe.scheme, repaired=bool(request.given)),
        )
        self._cured = recipe
        self._original, self._scratch = original.model, scratch

    def fix(self) -> Fix:
        recipe, trials, parts = self._request.recipe, self._trials, self._parts
        before = self._given_ratio()
        if self._reach < TOKEN_SHARE * self._elements:
            return self._nothing(fixes.on_few_layers(recipe, self._reach / self._elements))
        if not self._layers:
            return self._in_float()
        if recipe.scheme == "static":
            self._check_calibration()
        plain = trials.probe(recipe).ratio
        self._base = replace(self._base, ratio_before=plain if before is None else before)
        unseen, seeds = [parts.held_out] * bool(parts.held_out), itertools.count()
        for _ in range(_ROUNDS):
            self._search()
            if not (best := trials.smallest(self._goal) or trials.smallest(MARGIN) or trials.smallest(1)):
                return self._nothing(self._why_nothing_passes())
            is_held_out, file = bool(unseen), trials.files[best].path
            unseen = unseen or self._nudged([next(seeds) for _ in range(_COPIES)])
            other = max((trials.outcome(file, cases).ratio for cases in unseen), default=0.0)
            ratio = trials.outcome(file, parts.given()).ratio
            # A file with no layer chosen has been fitted to next to nothing, so it needs no margin.
            if max(ratio, other) <= 1 and (other <= _UNSEEN_MARGIN or not best.raised):
                verified = Verified("held out" if is_held_out else "nudged", len(unseen), other) if unseen else None
                return self._saved(best, ratio, verified)
            trials.searched += [*unseen, *[parts.head] * (ratio > 1)]
            unseen = []
        return self._nothing(fixes.on_rejection(0, max(ratio, other)))

    def _given_ratio(self) -> float | None:
        if not (given := self._request.given):
            return None
        # A copy, so that its weights are read only where our own loader allows.
        export(given).save(path := self._scratch / "given.onnx")
        outcome = self._trials.outcome(path, self._parts.given())
        if outcome.l2 > 0.5 and not shares_weights(given, self._model):
            raise another_model("neither its outputs nor its weights resemble the model's")
        self._notes += ["The model that was given passes too."] * (not outcome.fails)
        return outcome.ratio

    def _check_calibration(self) -> None:
        is_random = self._session.dataset.arguments == ()
        if (rows := 0 if is_random else self._parts.distinct_rows(PARTS)) < PARTS:
            raise InputError(
                f"Too little calibration data: {counted(rows, 'distinct row') if rows else 'none was given'}. Static "
                f"int8 takes its ranges from real inputs: give at least {PARTS}, and better 100. "
                "--scheme dynamic needs none."
            )

    def _nudged(self, seeds: Sequence[int]) -> list[list[Case]]:
        cases = self._parts.held_out or self._parts.seen
        return [list(draw.cases()) for draw in nudged(Draw(cases.__iter__), seeds).draws]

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
            return fixes.on_refusal(trials.refusal)
        if outcome.fails:
            return fixes.on_float_failing(outcome.ratio)
        return fixes.on_no_quantized_model(self._request.recipe, _LEAST_SHARE, self._base.finished)

    def _nothing(self, why: str) -> Fix:
        notes = (why, *self._notes)
        return replace(self._base, evaluations=self._budget.evaluations, curve=self._curve(None), notes=notes)

    def _in_float(self) -> Fix:
        """Every layer is in a branch that the data never takes."""
        outcome = self._trials.outcome(self._trials.source, self._parts.given())
        if outcome.fails:
            return self._nothing(fixes.on_float_failing(outcome.ratio))
        with new_file(self._path) as scratch:
            export(self._model).save(scratch)
            size = sum(file.stat().st_size for file in scratch.parent.iterdir())
        return replace(self._written(self._request.recipe), ratio_after=outcome.ratio, bytes_after=size)

    def _saved(self, recipe: Recipe, ratio: float, unseen: Verified | None) -> Fix:
        file = self._trials.files[recipe]
        share = min(file.codes, self._quantized_elements(recipe)) / self._elements
        if share < TOKEN_SHARE <= sum(layer.elements for layer in self._layers) / self._elements:
            return self._nothing(fixes.on_few_layers(recipe, share))
        self._session.progress("Timing", 0, None)
        try:
            feeds = as_fed(next(self._parts.given()).batch.feeds, self._model)
            before, after = self._worker.seconds([self._trials.source, file.path], feeds)
        except Refused:
            before = after = 0.0
        with new_file(self._path) as scratch:
            shutil.copytree(file.path.parent, scratch.parent, dirs_exist_ok=True)
            (scratch.parent / file.path.name).rename(scratch)
        self._notes += [fixes.on_saturation()] * (recipe.scheme != "blocks" and not saturates())
        is_all_raised = recipe.bits < 8 and all(layer.bits_in(recipe) > recipe.bits for layer in self._layers)
        self._notes += [f"No layer could stay in {recipe.bits} bits."] * is_all_raised
        how = Quantized(
            scheme=recipe.scheme,
            options=fixes.on_trial(recipe),
            share=share,
            excluded=self._raised(recipe, FLOAT),
            eight_bit=self._raised(recipe, 8) if recipe.bits < 8 else (),
            repaired=bool(self._request.given),
            seconds_before=before or None,
            seconds_after=after or None,
            script=self._script(recipe),
        )
        fix = replace(self._written(recipe), ratio_after=ratio, unseen=unseen, bytes_after=file.bytes)
        return replace(fix, quantized=how, curve=self._curve(recipe))

    def _written(self, recipe: Recipe) -> Fix:
        model, chosen = self._model, quantized_nodes(self._model, self._layers, recipe)
        floats = (n for n in model.nodes if not n.bodies and has_floats(n, model) and n.op not in ("Shape", "Size"))
        keep = tuple(node.name for node in floats if node not in chosen)
        evaluations = self._budget.evaluations
        return replace(self._base, path=str(self._path), keep=keep, evaluations=evaluations, notes=tuple(self._notes))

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
                fixes.on_trial(recipe),
            )
            for recipe in sorted(filter(None, list(shown)[:_CURVE_POINTS]), key=lambda recipe: results[recipe].bytes)
        )

    def _script(self, recipe: Recipe) -> str:
        """A model or data in memory appears as the variable MODEL or DATA."""
        calls, arguments = self._trials.files[recipe].calls, self._session.dataset.arguments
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
        words = [original, repr(list(arguments)) if arguments else "DATA", *(f"{k}={v!r}" for k, v in options.items())]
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
    return Reader(feeds_of(_parts_of(Session(model, data, settings), settings).seen))
