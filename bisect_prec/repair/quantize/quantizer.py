"""The steps of `fix` for int8 and int4: choose a scheme, search its options on real files, and prove the result."""

import shutil
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

from ...analysis.analysis import Analysis
from ...analysis.readings import worst_reading
from ...base.files import size_of
from ...base.phrases import counted
from ...base.search.budget import Budget, OutOfBudget
from ...errors import Cancelled, InputError
from ...graph.export import export
from ...graph.forms import has_floats
from ...graph.load import is_text
from ...graph.roles import is_random
from ...report.fix import TOKEN_SHARE, Choices, Fix, Quantized, Tradeoff
from .. import wording
from ..converted import Written
from ..draws import PARTS, Division
from ..fixing import fix
from ..output import Output
from .choices import has_choices
from .grids import FLOAT
from .layers import float_elements, quantized_nodes
from .parts import parts_of
from .recipe import Recipe, saturates
from .recognize import shares_weights
from .request import Request, another_model, check_original
from .scope import Scope
from .script import save_script, script_of
from .search import Result
from .seeker import Seeker
from .source import opset_for, source_of
from .timing import speeds
from .trials import Trials

_CURVE_POINTS = 6
# Of the layers' weights, this much stays quantised. Less would be the float model in disguise.
_LEAST_SHARE = 0.25
# The share of the tolerance that unseen data may use.
_UNSEEN_MARGIN = 0.95


def quantize(analysis: Analysis, request: Request, output: Output) -> Fix:
    """The analysis is of the float original, in the session that the files are judged in."""
    check_original(analysis.model, request.given)
    with tempfile.TemporaryDirectory(prefix="bisect-prec-") as folder:
        repair = _Quantizing(analysis, request, Path(folder).resolve(), output)
        try:
            result = repair.refusal() or fix(repair, repair.data, output)
        finally:
            repair.close()
    if (how := result.quantized) and how.script and output.file and output.file.is_file():
        return replace(result, quantized=replace(how, script_path=str(save_script(how.script, output.file))))
    return result


class _Quantizing:
    """The repair for int8 and int4."""

    def __init__(self, original: Analysis, request: Request, scratch: Path, output: Output) -> None:
        self._request, self._path, recipe = request, output.file, request.recipe
        self._original, self._given = original.model, scratch / "given.onnx"
        self._model = model = source_of(original.model, opset := opset_for(original.model, recipe))
        self._analysis = original if model is original.model else original.changed(original.settings, model)
        self._backend = self._analysis.study.backend
        self._parts = parts_of(self._analysis, request.settings)
        self.data = self._parts.data
        self._notes = [*(self._analysis.dataset.notes if request.given else self._analysis.notes)]
        if opset != (stored := original.model.opsets.get("", 13)):
            self._notes.append(f"The opset was raised from {stored} to {opset}, for int{recipe.bits}.")
        self._elements = float_elements(model) or 1
        recipes = [recipe, Recipe("dynamic")] if request.may_be_dynamic else [recipe]
        scopes = [Scope.of(model, each, self._parts) for each in recipes]
        self._scopes = [scope for scope in scopes if scope.reach >= TOKEN_SHARE * self._elements] or scopes[:1]
        self._scope = self._scopes[0]
        """The one that was chosen."""
        self._by_scheme: dict[str, Scope] = {scope.plain.scheme: scope for scope in self._scopes}
        self._budget = Budget("Trying quantised files", request.settings.budget, original.progress)
        # onnx would write a name such as m.json as text.
        path = Path("model.onnx") if output.like else output.path.resolve()
        name = path.name + (".onnx" if is_text(path) else "")
        self._trials = Trials(self._backend, self._by_scheme, self._parts, scratch / name, output, self._budget)
        least = {scheme: self._least(scope) for scheme, scope in self._by_scheme.items()}
        self._seeker = Seeker(self._trials, self._parts, least, request.most_bytes)
        self._how = Quantized(
            scheme=self._scope.plain.scheme,
            repaired=bool(request.given),
            bytes_given=size_of(request.files) or None,
            most_bytes=request.most_bytes,
        )
        self._base = Fix(
            precision=f"int{recipe.bits}",
            wide="float32",
            provider=self._backend.provider,
            bytes_before=size_of(original.model.files) or None,
        )
        self._why_nothing = ""

    def _least(self, scope: Scope) -> float:
        """In int8, a copy of a tied weight is only paid for by quantising 4/3 as many others."""
        copied = 0 if scope.plain.scheme == "blocks" else max(self._elements - float_elements(self._original), 0)
        return max(_LEAST_SHARE * (scope.elements() - copied) + 4 / 3 * copied, TOKEN_SHARE * self._elements)

    def close(self) -> None:
        self._backend.child.stop()

    def refusal(self) -> Fix | None:
        """The result, if the model has too little to quantise."""
        scope, before = self._scope, self._given_result()
        if scope.reach < TOKEN_SHARE * self._elements:
            return self.nothing(wording.on_few_layers(scope.plain, scope.reach / self._elements))
        if scope.layers:
            if scope.plain.scheme == "static":
                self._check_calibration()
            plain = self._trials.probe(scope.plain)
            self._start_from(before or plain)
        elif self._request.most_bytes:
            return self.nothing("The data reaches no layer, so the model cannot be made smaller.")
        return None

    def choose(self, data: Division) -> Recipe | None:
        trials = self._trials
        if not self._scope.layers:  # every one is in a branch that the data never takes, so the model stays as it is
            return None if trials.outcome(trials.source, self._parts.given()).fails else self._scope.plain
        if (best := self._search()) is None:
            return None
        self._scope = self._by_scheme[best.scheme]
        if self._share(best) < TOKEN_SHARE <= self._scope.elements() / self._elements:
            self._why_nothing = wording.on_few_layers(best, self._share(best))
            return None
        return best

    def write(self, recipe: Recipe, path: Path) -> Written:
        if self._scope.layers:
            file = self._trials.file(recipe).path
            shutil.copytree(file.parent, path.parent, dirs_exist_ok=True)
            (path.parent / file.name).rename(path)
        else:
            export(self._model).save(path)
        return Written.opened(path, self._backend)

    def margin(self, recipe: Recipe, ratio: float) -> float:
        """A file needs one only if its layers were chosen to just pass."""
        return _UNSEEN_MARGIN if recipe.grids and not self._request.most_bytes else 1

    def _start_from(self, before: Result) -> None:
        self._base = replace(self._base, ratio_before=before.ratio, reading_before=before.reading)

    def _given_result(self) -> Result | None:
        if not (given := self._request.given):
            return None
        # A copy, so that its weights are read only where our own loader allows.
        export(given).save(self._given)
        outcome = self._trials.outcome(self._given, self._parts.given())
        if outcome.l2 > 0.5 and not shares_weights(given, self._model):
            raise another_model("neither its outputs nor its weights resemble the model's")
        if not outcome.fails:
            self._notes.append("The model that was given passes too.")
        return Result(outcome.ratio, outcome.l2, 0, worst_reading(outcome))

    def _check_calibration(self) -> None:
        if (rows := self._parts.distinct_rows(PARTS) if self._parts.are_given else 0) < PARTS:
            raise InputError(
                f"Too little calibration data: {counted(rows, 'distinct row') if rows else 'none was given'}. Static "
                f"int8 takes its ranges from real inputs: give at least {PARTS}, and better 100. "
                "--scheme dynamic needs none."
            )

    def _search(self) -> Recipe | None:
        """The second scheme gets its turn only if the first gives no file."""
        seeker, scopes = self._seeker, self._scopes
        try:
            for scope in (scopes := [scope for scope in seeker.in_order(scopes) if scope.layers]):
                seeker.search(scope)
                if best := seeker.best(scope):
                    return best
        except (OutOfBudget, Cancelled, KeyboardInterrupt) as stop:
            best = next(filter(None, map(seeker.best, scopes)), None)
            if not (best or isinstance(stop, OutOfBudget)):
                raise
            self._base = replace(self._base, finished=False)
            return best
        return None

    def _why_nothing_passes(self) -> str:
        trials, most = self._trials, self._request.most_bytes
        results = [result for result in trials.settled.values() if result.bytes]
        if most and (passing := [result.bytes for result in results if result.ratio <= 1]):
            return wording.on_too_small(min(result.bytes for result in results), most, min(passing))
        outcome = trials.outcome(trials.source, self._parts.seen)
        if trials.refusal and (outcome.raised or all(r.l2 == float("inf") for r in trials.results.values())):
            return wording.on_refusal(trials.refusal)
        if outcome.fails and (random := [node.name for node in self._model.nodes if is_random(node)]):
            return wording.on_own_draws(random)
        if outcome.fails:
            return wording.on_float_failing(worst_reading(outcome))
        may_be_dynamic = list(self._by_scheme) == ["static"]
        return wording.on_no_quantized_model(may_be_dynamic, _LEAST_SHARE, self._base.finished)

    def nothing(self, why: str | None = None) -> Fix:
        notes = (why or self._why_nothing or self._why_nothing_passes(), *self._notes, *self._scope.notes)
        results = self._trials.results
        closest = self._trials.choices[min(results, key=results.__getitem__)] if results else None
        how = replace(self._how, choices=Choices(**closest) if closest else None)
        evaluations = self._budget.evaluations
        return replace(self._base, evaluations=evaluations, curve=self._curve(None), notes=notes, quantized=how)

    def _share(self, recipe: Recipe) -> float:
        return min(self._trials.file(recipe).codes, self._scope.quantized_elements(recipe)) / self._elements

    def result(self, recipe: Recipe, written: Written) -> Fix:
        scope = self._scope
        if not scope.layers:
            return self._written(recipe, self._how)
        if recipe.scheme != "blocks" and self._backend.provider in (None, "CPU") and not saturates():
            self._notes.append(wording.on_saturation())
        if recipe.bits < 8 and all(layer.grid_in(recipe).bits > recipe.bits for layer in scope.layers):
            self._notes.append(f"No layer stayed in {recipe.bits} bits.")
        how = replace(
            self._how,
            scheme=recipe.scheme,
            options=wording.on_trial(recipe, scope.layers),
            share=self._share(recipe),
            excluded=self._nodes_in(recipe, FLOAT.bits),
            eight_bit=self._nodes_in(recipe, 8) if recipe.bits < 8 else (),
            choices=self._choices(written.path),
            script=script_of(self._original, self._analysis, scope.layers, recipe, self._path) if self._path else "",
        )
        if not self._request.given:
            self._start_from(self._trials.results[scope.plain])
        return replace(self._written(recipe, self._timed(how, written.path)), curve=self._curve(recipe))

    def _choices(self, path: Path) -> Choices | None:
        counts: Counter[str] = Counter()
        if has_choices(self._parts.head[0]):
            self._trials.outcome(path, self._parts.given(), counts)
        return Choices(**counts) if counts else None

    def _timed(self, how: Quantized, path: Path) -> Quantized:
        self._analysis.progress("Timing", 0, None)
        given, settings = [self._given] if self._request.given else [], self._request.settings
        if not (timed := speeds(self._trials, [self._trials.source, *given, path])):
            return how
        has_steps = self._parts.head[0].program.in_full.count > 1
        return replace(
            how,
            timed="batch" if not has_steps else "token" if settings.decode else "step",
            seconds_before=timed[0].seconds,
            seconds_given=timed[1].seconds if given else None,
            seconds_after=timed[-1].seconds,
            speed_range=(timed[-1].low, timed[-1].high),
        )

    def _written(self, recipe: Recipe, how: Quantized) -> Fix:
        model, chosen = self._model, quantized_nodes(self._model, self._scope.layers, recipe)
        floats = (n for n in model.nodes if not n.bodies and has_floats(n, model) and n.op not in ("Shape", "Size"))
        keep = tuple(node.name for node in floats if node not in chosen)
        notes = (*self._scope.notes, *self._notes)
        return replace(self._base, keep=keep, evaluations=self._budget.evaluations, notes=notes, quantized=how)

    def _nodes_in(self, recipe: Recipe, bits: int) -> tuple[str, ...]:
        """With the most harm for each weight first."""
        effects = self._seeker.effects.get(recipe.scheme, {})
        layers = [layer for layer in self._by_scheme[recipe.scheme].layers if layer.grid_in(recipe).bits == bits]
        layers.sort(key=lambda layer: -effects.get((layer.weight, layer.grids[0]), 0) / layer.elements)
        return tuple(node.name for layer in layers for node in layer.nodes)

    def _curve(self, chosen: Recipe | None) -> tuple[Tradeoff, ...]:
        """The choice, each scheme's plain options, and some of the files that no smaller one beats."""
        plains, trials = [scope.plain for scope in self._scopes], self._trials
        results = {
            recipe: result
            for recipe, result in trials.settled.items()
            if result.bytes and (trials.is_current(recipe) or recipe in plains)
        }
        front = [
            recipe
            for recipe, result in results.items()
            if not any(other.bytes <= result.bytes and other.ratio < result.ratio for other in results.values())
        ]
        passing = [recipe for recipe in front if results[recipe].ratio <= 1]
        first = chosen or min(passing, key=lambda recipe: results[recipe].bytes, default=None)
        wanted = (first, *plains, *front)
        shown: list[Recipe] = []
        for recipe in (recipe for recipe in wanted if recipe and recipe in results):
            if len(shown) < _CURVE_POINTS and not any(results[recipe].is_like(results[other]) for other in shown):
                shown.append(recipe)
        return tuple(
            Tradeoff(
                len(self._nodes_in(recipe, FLOAT.bits)),
                1 - self._by_scheme[recipe.scheme].quantized_elements(recipe) / self._elements,
                results[recipe].ratio,
                results[recipe].bytes,
                wording.on_trial(recipe, self._by_scheme[recipe.scheme].layers),
                is_written=recipe == chosen,
                reading=results[recipe].reading,
            )
            for recipe in sorted(shown, key=lambda recipe: results[recipe].bytes)
        )
