"""Which outputs of a graph are gradients, of what, and with respect to which input.

Flags decide first, then names such as dx and x_grad, then shapes and what each output reads. The values are
never consulted: choosing the reading that passes would hide a gradient that is wired to the wrong input.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ...base.numerics.formats import is_float
from ...base.phrases import listed, shape_text
from ...errors import InputError
from ...graph.model import Model, Values
from ...graph.types import FORMAT_OF_TYPE

Shape = tuple[int, ...]
Kind = Literal["scalar", "sum", "vjp", "jacobian"]

_WORDS = ("grad", "grads", "gradient", "jac", "jacobian", "vjp", "derivative", "bar", "adjoint", "cotangent")


class RoleFlags(NamedTuple):
    forward: Sequence[str] = ()
    gradients: Sequence[str] = ()
    """OUTPUT or OUTPUT=INPUT."""
    cotangents: Sequence[str] = ()
    """OUTPUT=INPUT."""
    is_sum: bool = False


@dataclass(frozen=True)
class Gradient:
    output: str
    wrt: str
    kind: Kind


@dataclass(frozen=True)
class Roles:
    forward: tuple[str, ...]
    gradients: tuple[Gradient, ...]
    cotangents: dict[str, str]
    """For each forward output, the input that weights it. Empty unless the gradients are vector-Jacobian products."""


def find_roles(model: Model, feeds: Values, outputs: Values, flags: RoleFlags) -> Roles:
    return _Reader(model, feeds, outputs, flags).roles()


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name)


def _is_named_after(name: str, base: str) -> bool:
    """Such as dx, grad_x, x_bar or dloss_dx, for x. The case of x counts, as in dL and dl."""
    words, stem = "|".join(_WORDS), re.escape(_letters(base))
    pattern = rf"(?i:d|g|{words}){stem}|{stem}(?i:{words})|d.+d{stem}"
    return re.fullmatch(pattern, _letters(name)) is not None


def _squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


class _Reader:
    def __init__(self, model: Model, feeds: Values, outputs: Values, flags: RoleFlags) -> None:
        self.model, self.flags = model, flags
        self.inputs = {name: x.shape for name, x in feeds.items() if is_float(x)}
        self.outputs = {name: x.shape for name, x in outputs.items() if is_float(x)}
        self.weights = {name: w.shape for name, w in model.weights.items() if w.elem_type in FORMAT_OF_TYPE}
        self.variables = self.weights | self.inputs
        if len(self.outputs) < 2:
            raise InputError(
                "gradcheck needs a forward output and its gradient in one graph, and this model's float outputs are: "
                f"{self._shapes(self.outputs) or 'none'}. Export both."
            )
        self.named_forward = list(self._parse("--forward", flags.forward, {}))
        self.named_gradients = self._parse("--gradient", flags.gradients, self.variables)
        self.named_cotangents = self._parse("--cotangent", flags.cotangents, self.inputs)
        if None in self.named_cotangents.values():
            raise InputError("--cotangent takes OUTPUT=INPUT: a forward output, and the input that weights it.")
        if flags.is_sum and flags.cotangents:
            raise InputError("--sum says that there is no cotangent. Leave out --sum or --cotangent.")

    def _parse(self, flag: str, texts: Sequence[str], targets: Mapping[str, Shape]) -> dict[str, str | None]:
        pairs: dict[str, str | None] = {}
        for text in texts:
            output, _, target = (text, "", "") if text in self.outputs or not targets else text.partition("=")
            if output not in self.outputs:
                raise InputError(
                    f"{flag} names {output}, which is no float output. There are {self._shapes(self.outputs)}."
                )
            if target and target not in targets:
                raise InputError(
                    f"{flag} names {target}, which is no float input. There are {self._shapes(self.inputs)}."
                )
            pairs[output] = target or None
        return pairs

    def _shapes(self, shapes: Mapping[str, Shape]) -> str:
        return listed([f"{name} {shape_text(shape)}" for name, shape in shapes.items()], 8)

    def _reads(self, outputs: Sequence[str]) -> set[str]:
        return {*outputs, *(name for node in self.model.ancestors(outputs) for name in node.reads)}

    def roles(self) -> Roles:
        known_forward = [*self.named_forward, *self.named_cotangents]
        gradients = list(self.named_gradients) or self._gradients(known_forward)
        forward = self.named_forward or [name for name in self.outputs if name not in gradients]
        if not gradients or not forward or set(gradients) & {*forward, *known_forward}:
            raise InputError("Some outputs must be forward ones, and others gradients. Check --forward and --gradient.")
        cotangents = {} if self.flags.is_sum else self._cotangents(forward, gradients)
        has_scalar = any(math.prod(self.outputs[name]) == 1 for name in forward)
        if len(forward) > 1 and has_scalar and not (cotangents or self.named_forward or self.flags.is_sum):
            raise InputError(
                f"The gradient could be of one of {listed(forward)}, or of their sum. Name the one with "
                "--forward OUTPUT, or add --sum."
            )
        found = tuple(self._gradient(name, forward, cotangents) for name in gradients)
        guessed = [gradient.wrt for gradient in found if not self.named_gradients]
        if len(set(guessed)) < len(guessed):
            raise self._which_outputs()
        return Roles(tuple(forward), found, cotangents)

    def _which_outputs(self) -> InputError:
        return InputError(
            f"The shapes do not say which output is a gradient. The outputs are {self._shapes(self.outputs)}, and the "
            f"inputs {self._shapes(self.inputs) or 'none'}. Name each with --gradient OUTPUT=INPUT."
        )

    def _gradients(self, known_forward: list[str]) -> list[str]:
        rest = [name for name in self.outputs if name not in known_forward]
        if named := [name for name in rest if self._sounds_like_gradient(name)]:
            if len(named) < len(self.outputs):
                return named
            raise self._which_outputs()
        possible = [name for name in rest if any(self._fits(name, shape) for shape in self.inputs.values())]
        forward = [name for name in self.outputs if name not in possible]
        if not possible or not forward:
            raise self._which_outputs()
        shapes = [_squeezed(self.outputs[name]) for name in forward]
        unread = self.inputs.keys() - self._reads(forward)
        cotangents = {name for name in unread if _squeezed(self.inputs[name]) in shapes}
        return [name for name in possible if cotangents & self._reads([name])] or possible

    def _sounds_like_gradient(self, output: str) -> bool:
        if any(word in _WORDS for word in re.split(r"[\W_\d]+", output.lower())):
            return True
        return any(_is_named_after(output, name) and self._fits(output, x) for name, x in self.variables.items())

    def _fits(self, output: str, variable: Shape) -> bool:
        others = (shape for name, shape in self.outputs.items() if name != output)
        return self.outputs[output] == variable or any(self._is_jacobian(output, y, variable) for y in others)

    def _is_jacobian(self, output: str, forward: Shape, variable: Shape) -> bool:
        return self.outputs[output] in ((*forward, *variable), (math.prod(forward), math.prod(variable)))

    def _cotangents(self, forward: list[str], gradients: list[str]) -> dict[str, str]:
        """A cotangent is an input that the gradients read and the forward outputs do not."""
        read = self._reads(forward)
        pairs = {output: name for output, name in self.named_cotangents.items() if name}
        for output, name in pairs.items():
            if output not in forward or name in read or _squeezed(self.inputs[name]) != _squeezed(self.outputs[output]):
                raise InputError(
                    f"{name} cannot be the cotangent of {output}. It must have the shape of that forward output, "
                    "and no forward output may read it. Check --cotangent."
                )
        # One that nothing reads counts too: a gradient that forgets its cotangent is a wrong formula.
        unread = [name for name in self.inputs if name not in read]
        used = self._reads(gradients)
        for by_name in True, False:
            for output in forward:
                free = [name for name in unread if name not in pairs.values()]
                fitting = [name for name in free if _squeezed(self.inputs[name]) == _squeezed(self.outputs[output])]
                if by_name:
                    fitting = [name for name in fitting if _is_named_after(name, output)]
                elif len(fitting) == 1 and fitting[0] not in used:
                    continue
                if output not in pairs and len(fitting) == 1:
                    pairs[output] = fitting[0]
        if len(pairs) == len(set(pairs.values())) == len(forward):
            return {output: pairs[output] for output in forward}
        if not pairs and not used.intersection(unread):
            return {}
        raise InputError(
            f"The forward outputs ({self._shapes({name: self.outputs[name] for name in forward})}) do not pair off "
            f"with the inputs that could be their cotangents ({self._shapes({n: self.inputs[n] for n in unread})}). "
            "Give --cotangent OUTPUT=INPUT for each, choose outputs with --forward, or add --sum if there is none."
        )

    def _gradient(self, output: str, forward: list[str], cotangents: dict[str, str]) -> Gradient:
        def kind_for(name: str) -> Kind | None:
            if self.outputs[output] == self.variables[name]:
                is_scalar = sum(math.prod(self.outputs[y]) for y in forward) == 1
                return "vjp" if cotangents else "scalar" if is_scalar else "sum"
            is_whole = self._is_jacobian(output, self.outputs[forward[0]], self.variables[name])
            return "jacobian" if is_whole and len(forward) == 1 and not cotangents else None

        read = self._reads(forward)
        if given := self.named_gradients.get(output):
            candidates = [given]
        else:
            candidates = [name for name in self.variables if name in read and _is_named_after(output, name)]
            candidates = candidates or [name for name in self.inputs if name in read]
        fitting = [Gradient(output, name, kind) for name in candidates if (kind := kind_for(name))]
        if len(fitting) > 1:
            raise InputError(
                f"{output} could be the gradient with respect to any of {listed([g.wrt for g in fitting])}. Say which, "
                f"as in --gradient {output}={fitting[0].wrt}."
            )
        if not fitting:
            tried = self._shapes({name: self.variables[name] for name in candidates}) or "any input"
            raise InputError(
                f"{output} {shape_text(self.outputs[output])} has the shape of neither a gradient nor the Jacobian of "
                f"{listed(forward)} for {tried}. Name the roles with --gradient OUTPUT=INPUT and --forward OUTPUT."
            )
        return fitting[0]
