"""A target is a description of a device's kernels for one 16-bit format. docs/hardware.md defines its file."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Literal

from ...base.jsonform import from_json, to_json
from ...base.numerics.formats import FORMATS, Format
from ...errors import InputError
from ...graph.model import Node, Value
from ...reference.formulas import Order, WideStep
from ...reference.formulas.arithmetic import FORMULAS
from .shapes import SHAPES, Shapes

SHIPPED = ("webgpu", "cuda")
_LARGEST_FILE = 1 << 20
_MOST_LANES = 4096

Basis = Literal["measured", "source", "assumed"]


@dataclass(frozen=True)
class Kernel:
    operators: tuple[str, ...]
    works_in: Literal["float16", "bfloat16", "float32"]
    basis: Basis
    when: Shapes | None = None
    block: int | None = 1
    lanes: int = 1
    wide: tuple[WideStep, ...] = ()
    int8_block: int | None = None
    note: str = ""

    @property
    def order(self) -> Order | None:
        """None if it works in float32, where the order hardly matters."""
        return None if self.works_in == "float32" else Order(self.block, self.lanes, self.wide, self.int8_block)


@dataclass(frozen=True)
class Gap:
    """Something that the device cannot run. It raises in the narrow format alone, and is wrong in any format."""

    operators: tuple[str, ...]
    effect: Literal["raises", "runs on the CPU", "is wrong"]
    basis: Basis
    when: Shapes | None = None
    attributes: dict[str, str] = field(default_factory=dict)
    from_opset: int = 1
    note: str = ""


@dataclass(frozen=True)
class Target:
    name: str
    precision: Literal["float16", "bfloat16"]
    about: str = ""
    flushes: bool = False
    """Whether subnormals become zero."""
    kernels: tuple[Kernel, ...] = ()
    gaps: tuple[Gap, ...] = ()

    @property
    def format(self) -> Format:
        return FORMATS[self.precision]

    @property
    def is_device(self) -> bool:
        """False for what --accumulate stands for."""
        return self is not all_in(self.format)

    @property
    def flag(self) -> str:
        return f"--target {self.name}" if self.is_device else f"--accumulate {self.precision}"

    def kernel_for(self, node: Node, inputs: list[Value]) -> Kernel | None:
        """The first that fits."""
        return next((kernel for kernel in self.kernels if _fits(kernel, node, inputs)), None)

    def gap_for(self, node: Node, inputs: list[Value]) -> Gap | None:
        for gap in self.gaps:
            if _fits(gap, node, inputs) and node.opset >= gap.from_opset and _has(node, gap.attributes):
                return gap
        return None

    def to_json(self) -> str:
        """An entry to a line, without its defaults."""
        parts = []
        for key, value in to_json(self).items():
            if isinstance(value, list):
                entries = ",\n".join(f"    {json.dumps(_without_defaults(entry))}" for entry in getattr(self, key))
                parts.append(f'  "{key}": [\n{entries}\n  ]')
            else:
                parts.append(f'  "{key}": {json.dumps(value)}')
        return "{\n" + ",\n".join(parts) + "\n}\n"


def name_of(domain: str, op: str) -> str:
    return f"{domain}.{op}" if domain else op


def _fits(entry: Kernel | Gap, node: Node, inputs: list[Value]) -> bool:
    return name_of(node.domain, node.op) in entry.operators and (not entry.when or SHAPES[entry.when](node, inputs))


def _has(node: Node, attributes: dict[str, str]) -> bool:
    return all(str(node.attributes.get(name)) == value for name, value in attributes.items())


def _without_defaults(entry: Kernel | Gap) -> dict[str, Any]:
    changed = {key: value for key, value in vars(entry).items() if value != getattr(type(entry), key, {})}
    return dict(to_json(changed))


@cache
def all_in(fmt: Format) -> Target:
    """What --accumulate stands for: every formula in the format, with products in blocks as on a tensor core."""
    precision: Any = fmt.name
    names = [name_of(*key) for key in FORMULAS]
    products = tuple(name for name in names if re.search("MatMul|Gemm|Einsum|Conv|Attention", name))
    kernels = Kernel(products, precision, "assumed", block=16), Kernel(tuple(names), precision, "assumed")
    return Target(precision, precision, kernels=kernels)


def path_of(source: str) -> Path:
    """A shipped target's name, or a file."""
    name = str(source).lower()
    return Path(__file__).with_name(f"{name}.json") if name in SHIPPED else Path(source)


@cache
def shipped() -> tuple[Target, ...]:
    return tuple(map(load_target, SHIPPED))


def load_target(source: str) -> Target:
    path = path_of(source)
    if not path.is_file():
        raise InputError(
            f"There is no target {source}. Choose from {', '.join(SHIPPED)}, or give a file of `bisect-prec measure`."
        )
    try:
        if path.stat().st_size > _LARGEST_FILE:
            raise ValueError("it is over 1 MB")
        return _parsed(json.loads(path.read_bytes()))
    except (ValueError, TypeError, RecursionError) as error:
        why = re.sub(r"typing\.|Literal|[\w.]+\.__init__\(\) |<class '|'>| positional|(?<=\w\.)\w+\.", "", str(error))
        raise InputError(f"{path} is not a target: {why[:200]}. `bisect-prec measure` writes one.") from error


def _parsed(content: Any) -> Target:
    """A misspelt key is refused, as it would silently change what is emulated."""
    if not isinstance(content, dict):
        raise ValueError("it holds no JSON object")
    target: Target = from_json(Target, content)
    entries: list[tuple[Callable[..., Any], Any]] = [(Target, content)]
    entries += [(Kernel, entry) for entry in content.get("kernels", ())]
    entries += [(Gap, entry) for entry in content.get("gaps", ())]
    for kind, entry in entries:
        if unknown := entry.keys() - kind.__annotations__.keys():
            raise ValueError(f"it has the unknown key {min(unknown)!r}")
    if not re.fullmatch(r"[\w.+-]{1,40}", target.name):
        raise ValueError("its name must be one short word")
    for kernel in target.kernels:
        if kernel.works_in not in (target.precision, "float32"):
            raise ValueError(f"its kernels must work in {target.precision} or float32")
        blocks = [block for block in (kernel.block, kernel.int8_block) if block is not None]
        if not 1 <= kernel.lanes <= _MOST_LANES or min(blocks, default=1) < 1:
            raise ValueError(f"a block must be at least 1, and the lanes between 1 and {_MOST_LANES:,}")
    return target
