"""From the options of `fix` to what is to be quantised, and how. Options that do not fit are refused here."""

from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path

from ...backends.emulated.calibrated import Calibrator
from ...base.phrases import listed
from ...errors import InputError
from ...folders.load import open_model
from ...graph.limits import Limits
from ...graph.load import ModelSource
from ...graph.model import Model
from ...settings import Settings
from .recipe import Recipe
from .recognize import has_grids, recipe_of


@dataclass(frozen=True)
class Request:
    original: ModelSource
    recipe: Recipe
    """The plain options that the search starts from."""
    settings: Settings
    given: Model | None = None
    """The quantised model to repair."""
    may_be_dynamic: bool = False
    """Whether the recipe is static only for want of a choice."""
    most_bytes: int | None = None

    @property
    def float_settings(self) -> Settings:
        """Of the original in the session that the files are judged in."""
        return replace(self.settings, precision=None, reference=None, calibration=Settings.calibration, deployed=True)

    @property
    def files(self) -> list[Path]:
        return self.given.files if self.given else []


def request_of(
    model: ModelSource, settings: Settings, scheme: str | None, symmetric: bool, max_size: float | None = None
) -> Request | None:
    """None if these options ask for a float format."""
    precision = (settings.precision or "").lower().replace("_", "")
    if scheme not in (None, "static", "dynamic"):
        raise InputError(f"There is no scheme {scheme}. Choose static or dynamic.")
    if max_size is not None and not (isinstance(max_size, Real) and 1e-6 <= max_size < 1e12):
        raise InputError(f"--max-size takes a positive number of megabytes, such as 105, not {max_size!r:.60}.")
    limits = Limits(settings.max_elements, settings.max_iterations, settings.max_depth)
    may_repair = settings.reference and precision in ("", "int8", "int4")
    given = open_model(model, limits, bool(settings.decode)) if may_repair else None
    if given and has_grids(given):
        recipe = recipe_of(given)
        if scheme not in (None, recipe.scheme) or precision not in ("", f"int{recipe.bits}"):
            raise InputError(
                f"The model is repaired as it is, in int{recipe.bits} ({recipe.scheme}). "
                "For another scheme, pass the original as MODEL and leave out --reference."
            )
    elif precision not in ("int8", "int4"):
        for flag, is_given in ("scheme", scheme), ("symmetric", symmetric), ("max-size", max_size):
            if is_given:
                raise InputError(f"--{flag} is for quantising. Add --precision int8.")
        return None
    elif given:
        raise InputError("MODEL is not quantised, so there is nothing to repair. Leave out --reference.")
    elif precision == "int4" and scheme:
        raise InputError("--scheme is for int8. int4 quantises only the weights, in blocks. Leave it out.")
    else:
        recipe = Recipe("blocks", 4) if precision == "int4" else Recipe("dynamic" if scheme == "dynamic" else "static")
    recipe = replace(recipe, symmetric=recipe.symmetric or bool(symmetric), calibration=settings.calibration)
    _check(recipe)
    is_open = recipe == Recipe("static") and not (scheme or given)
    most_bytes = round(max_size * 1e6) if max_size else None
    return Request(settings.reference or model, recipe, settings, given, is_open, most_bytes)


def _check(recipe: Recipe) -> None:
    if recipe.symmetric and recipe.scheme == "dynamic":
        raise InputError("The dynamic scheme always has a zero point. For --symmetric, use --scheme static.")
    if Calibrator(recipe.calibration).method != "minmax" and recipe.scheme != "static":
        raise InputError("--calibration is for static int8. The other schemes calibrate nothing.")
    if recipe.calibration.startswith("entropy:"):
        raise InputError("onnxruntime's quantiser takes no number of bins. Use --calibration entropy, or percentile.")


def check_original(original: Model, given: Model | None) -> None:
    if has_grids(original):
        raise InputError(
            "The reference is quantised itself. Pass the quantised model as MODEL, and the float one as --reference."
            if given
            else "The model is quantised already. To repair it, add --reference with its float original."
        )
    if given is None:
        return
    for side in ("inputs", "outputs"):
        ours, theirs = getattr(given.graph, side), getattr(original.graph, side)
        if set(ours) != set(theirs):
            raise another_model(f"its {side} are {listed(theirs)}, not {listed(ours)}")


def another_model(why: str) -> InputError:
    return InputError(f"The reference is another model: {why}. Pass the float model that this one was quantised from.")
