"""Seeded graphs with planted faults, between random sound layers. What is expected follows from how each is built.

A family returns a tensor of a size near 1, and the nodes whose rounding spoils it. One that would magnify the
roundings of earlier layers too reads an input of its own. A draw is kept only if, in numpy, each fault alone breaks
the output by a margin, and the control with harmless magnitudes passes by one.
"""

import zlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx

from tests.analysis.diagnose.builder import DTYPES, ROWS, STEPS, WIDTH, Builder

ALL, HALF, SINGLE, PRECISE = tuple(DTYPES), ("float16",), ("float32",), ("float16", "float32")
WRAPPERS = (None, "If", None, "Loop", None, "Scan", None)
# The documented limits of the default verdict, and tolerances that a user might give.
_L2 = {"float32": 5e-4, "float16": 0.03, "bfloat16": 0.15, "int8": 0.15}
_TOLERANCE = {"float32": 1e-4, "float16": 0.015, "bfloat16": 0.1, "int8": 0.1}


class Family(NamedTuple):
    cause: str
    precisions: tuple[str, ...]
    build: Callable


class Planted(NamedTuple):
    cause: str
    nodes: frozenset[str]
    """Any one of them is right."""


class Example(NamedTuple):
    model: onnx.ModelProto
    feeds: dict
    options: dict
    planted: tuple[Planted, ...] = ()
    """Empty for a control."""
    is_noise: bool = False
    """It fails, and no one node is a fault."""


FAMILIES: dict[str, Family] = {}
NOISY: dict[str, Family] = {}


def family(cause, precisions=ALL, table=FAMILIES):
    return lambda build: table.setdefault(build.__name__, Family(cause, precisions, build)).build


def dense(g, h):
    return g("MatMul", h, g.rng.normal(size=(WIDTH, WIDTH)) / WIDTH**0.5)


def norm(g, h):
    return g("LayerNormalization", h, g.rng.uniform(0.8, 1.2, WIDTH))


def residual(g, h):
    return g("Add", h, dense(g, g(g.rng.choice(["Relu", "Tanh", "Elu"]), dense(g, h))))


def gate(g, h):
    return g("Mul", h, g("Sigmoid", dense(g, h)))


def harmless_overflow(g, h):
    huge = g("Mul", g("Add", g("Abs", h), 1.0), float(g.limits.max) / 2)
    return g("Mul", h, g("Tanh", huge))


def harmless_flip(g, h):
    """Where the comparison flips, both choices are nearly the same."""
    x = g.input(1 + g.unit * g.uniform(-3, 3))
    return g("Mul", h, g("Where", g("Greater", x, 1.0), x, 1.0))


SOUND = (dense, dense, norm, residual, gate, harmless_overflow, harmless_flip)


@family("overflow")
def square_in_a_norm(g, h):
    edge = float(g.limits.max) ** 0.5
    x = g("Mul", h, g.sizes((1, 10), (edge / 2, edge * 8)))
    square = g("Mul", x, x)
    return g("Div", x, g("Sqrt", g("ReduceMean", square, axes=[-1]))), [square]


@family("overflow", PRECISE)
def naive_softmax(g, h):
    edge = np.log(float(g.limits.max))
    e = g("Exp", g("Add", g("Tanh", h), g.sizes((0.1, 2), (edge + 1, edge * 1.5))))
    return g("Mul", g("Div", e, g("ReduceSum", e, [-1])), 8.0), [e]


@family("overflow", HALF)
def large_product(g, h):
    scale = g.size((1, 8), (200, 2000))
    product = g("MatMul", g("Mul", h, scale), g.rng.normal(size=(WIDTH, WIDTH)) * scale / 4)
    return g("Div", g("Div", product, scale), scale), [product]


@family("overflow", HALF)
def mask_constant(g, h):
    mask = g("Mul", g.input(1.0 * (g.uniform(0, 1) < 0.2)), -g.size((100, 1e4), (1e5, 1e38)))
    return g("Mul", g("Softmax", g("Add", h, mask)), 4.0), [mask]


@family("overflow", SINGLE)
def squares_in_a_kernel(g, h):
    x = g("Mul", h, g.sizes((1, 1e10), (1e20, 1e30)))
    length = g("ReduceL2", x, axes=[-1], on_kernel=True)
    return g("Mul", g("Div", x, length), 4.0), [length]


@family("underflow", HALF)
def small_product(g, h):
    scale = g.sizes((0.1, 1), (7e-5, 5e-4))
    small = g("Mul", g("Mul", h, scale), scale)
    return g("Div", g("Div", small, scale), scale), [small]


@family("underflow", HALF)
def lost_guard(g, h):
    x = g("Mul", h, 1.0 * (np.arange(ROWS) != g.rng.integers(ROWS))[:, None])
    guard = g("Max", g("ReduceL2", x, axes=[-1]), g.size((1e-4, 1e-2), (1e-20, 1e-8)))
    return g("Mul", g("Div", x, guard), 4.0), [guard]


@family("underflow")
def log_of_softmax(g, h):
    edge = -np.log(float(g.limits.smallest_subnormal))
    gaps = g.sizes((1, 3), (edge + 3, edge * 2))
    p = g("Softmax", g("Sub", g("Tanh", h), gaps * (np.arange(WIDTH) % 4 == 0)))
    return g("Div", g("Log", p), gaps + 3), [p]


@family("underflow")
def tiny_squares(g, h):
    edge = float(g.limits.smallest_subnormal) ** 0.5
    x = g("Mul", g("Add", g("Abs", h), 1.0), g.sizes((0.3, 1), (edge / 3.9, edge / 2)))
    square = g("Mul", x, x)
    return g("Div", g("Sqrt", square), x), [square]


@family("quantization", ("int8",))
def coarse_grid(g, h):
    result, codes = g.on_grid(g("Mul", g("Tanh", h), 3.0), g.size((0.024, 0.03), (3, 12)))
    return result, [codes]


@family("quantization", ("int8",))
def clipping_grid(g, h):
    result, codes = g.on_grid(g("Mul", g("Tanh", h), 3.0), g.size((0.024, 0.03), (1e-3, 1e-2)))
    return result, [codes]


@family("kernel", SINGLE)
def sigmoid_tail(g, h):
    shift = g.sizes((0.1, 1), (13, 30))
    p = g("Sigmoid", g("Sub", g("Tanh", h), shift), on_kernel=True)
    return g("Mul", p, np.exp(shift)), [p]


@family("kernel", SINGLE)
def elu_near_zero(g, h):
    scale = g.sizes((0.3, 1), (1e-8, 1e-5))
    result = g(g.rng.choice(["Elu", "Celu"]), g("Mul", h, scale), on_kernel=True)
    return g("Div", result, scale), [result]


@family("discontinuity")
def threshold(g, h):
    limit = g.held(g.rng.uniform(1, 50))
    margin = g.size((20, 50), (0.5, 4)) * g.unit * g.uniform(0.5, 1) * np.sign(g.uniform(-1, 1))
    scaled = g("Mul", g.input(g.held(limit / 3 * (1 + margin))), 3.0)
    return g("Where", g("Greater", scaled, limit), h, 2.0), [scaled]


@family("discontinuity", ("float16", "bfloat16"))
def floor_below_a_whole(g, h):
    whole = np.floor(g.uniform(2, 6))
    steps = g("Floor", g.input(whole - g.sizes((0.2, 0.8), (g.unit / 20, g.unit))))
    return g("Mul", g("Sub", steps, whole - 1), 3.0), [steps]


@family("discontinuity", ("float16", "bfloat16"))
def tied_scores(g, h):
    scores = np.minimum(g.uniform(0, 8), 4)
    scores[:, 2], scores[:, 9:10] = 8, 8 * (1 + g.sizes((0.1, 0.5), (g.unit / 20, g.unit / 2)))
    scores = g("Relu", g.input(scores))
    best = g("ArgMax", scores, axis=-1, keepdims=0)
    return g("Gather", g.rng.normal(size=(WIDTH, WIDTH)), best), [scores]


@family("cancellation")
def near_a_known_value(g, h):
    x, gap = g.input(g.held(g.uniform(1, 9))), g.sizes((0.5, 0.9), (g.unit, g.unit * 8))
    root = g("Sqrt", x)
    return g("Div", g("Sub", root, g.held(root.exact * (1 - gap))), gap), [root]


@family("cancellation")
def finite_difference(g, h):
    x, step = g.held(g.uniform(0.5, 1)), g.size((0.7, 1), (g.unit * 2, g.unit * 8))
    ends = [g("Exp", g.input(g.held(x + offset))) for offset in (step, 0)]
    return g("Div", g("Sub", *ends), 2 * step), ends


@family("cancellation", PRECISE)
def one_pass_variance(g, h):
    x = g.input(g.held(g.uniform(-2, 2) + g.sizes((0.1, 1), (0.5 * g.unit**-0.5, 3 * g.unit**-0.5))))
    square, mean = g("Mul", x, x), g("ReduceMean", x, axes=[-1])
    moments = g("ReduceMean", square, axes=[-1]), g("Mul", mean, mean)
    return g("Sub", *moments), [square, mean, *moments]


@family("cancellation", PRECISE)
def one_minus_cosine(g, h):
    scale = g.sizes((0.7, 1), (g.unit**0.5, 4 * g.unit**0.5))
    cosine = g("Cos", g("Mul", h, scale))
    return g("Div", g("Div", g("Sub", 1.0, cosine), scale), scale), [cosine]


@family("cancellation", SINGLE)
def one_minus_sigmoid(g, h):
    """The kernel is an ULP or so off, as any may be."""
    shift = g.sizes((0.1, 1), (11, 14))
    p = g("Sigmoid", g("Add", g("Tanh", h), shift))
    return g("Mul", g("Sub", 1.0, p), np.exp(shift)), [p]


@family("cancellation", SINGLE)
def offset_in_a_norm(g, h):
    """The kernel rounds the mean, which it then subtracts."""
    x = g.input(g.uniform(-2, 2) + g.sizes((0.1, 1), (3e4, 3e5)))
    unit = g("LayerNormalization", x, np.ones(WIDTH), on_kernel=True)
    return unit, [unit]


@family("absorption")
def log_of_one_plus(g, h):
    scale = g.sizes((0.3, 0.5), (g.unit / 2, g.unit * 3))
    near_one = g("Add", g("Mul", g("Tanh", h), scale), 1.0)
    return g("Div", g("Log", near_one), scale / 2), [near_one]


@family("absorption")
def compound_interest(g, h):
    rate = g.sizes((0.3, 0.5), (g.unit / 2, g.unit * 3))
    factor = g("Add", g("Mul", g("Sigmoid", h), rate), 1.0)
    return g("Pow", factor, g.held(1 / rate)), [factor]


@family("absorption", SINGLE)
def long_sum(g, h):
    """After a first term of 1, each of the others is under half of the total's spacing."""
    count = int(g.size((10, 100), (3e4, 6e4)))
    terms = np.full((count, 2), g.unit * g.rng.uniform(0.7, 0.99))
    terms[0] = 1
    total = g("ReduceSum", g.input(terms), [0], on_kernel=True)
    return g("Mul", h, g("MatMul", total, np.full((2, WIDTH), 2.0))), [total]


@family("representation")
def positions(g, h):
    start = int(g.size((1, 20), (2 / g.unit, 8 / g.unit)))
    real = g("Cast", g.input(start + np.arange(ROWS * WIDTH).reshape(ROWS, WIDTH)), to=1)
    return g("Mul", g("Cos", real), 2.0), [real]


@family("representation", ("float16", "bfloat16"))
def large_angles(g, h):
    wave = g("Sin", g.input(g.uniform(1, 2) * g.sizes((0.1, 1), (0.2 / g.unit, 4 / g.unit))))
    return g("Mul", wave, 2.0), [wave]


@family("representation", ("float16", "bfloat16"))
def decay_rate(g, h):
    steps = g.held(g.size((1, 2), (0.5 / g.unit, 4 / g.unit)))
    decay = g("Pow", 1 + g.uniform(-0.9, 0.9) / steps, steps)
    return g("Mul", h, decay), [decay]


@family("amplification")
def phase(g, h):
    angle = g("Mul", g.input(g.held(g.uniform(1, 2))), g.held(g.sizes((0.1, 1), (0.1 / g.unit, 1 / g.unit))))
    return g("Mul", g("Sin", angle), 2.0), [angle]


@family("amplification")
def sum_of_angles(g, h):
    """The terms have one size and one sign, so neither is absorbed and nothing cancels."""
    size = g.sizes((0.1, 1), (0.1 / g.unit, 0.5 / g.unit))
    angle = g("Add", *(g.input(g.held(g.uniform(1, 2) * size)) for _ in range(2)))
    return g("Mul", g("Sin", angle), 2.0), [angle]


@family("amplification", SINGLE)
def high_power(g, h):
    power, x = g.held(g.size((1, 10), (1e5, 1e6))), g.held(g.uniform(1, 2))
    ratio = g("Div", g.input(g.held(x * (1 + g.uniform(-0.9, 0.9) / power))), x)
    return g("Pow", ratio, power), [ratio]


@family("amplification", PRECISE)
def repeated_doubling(g, h):
    """Each step doubles a small error, so no one node magnifies it."""
    start, x = len(g.names), g.input(g.held(g.uniform(-1, 1)))
    for _ in range(round(g.size((1, 1), (7, 9) if g.precision == "float16" else (12, 16)))):
        x = g("Sin", g("Mul", x, 3.25))
    return x, g.names[start:]


@family("accumulation", table=NOISY)
def many_factors(g, h):
    for _ in range(g.rng.integers(30, 60)):
        h = g("Mul", h, g.held(1 + 0.05 * g.rng.normal(size=WIDTH)))
    return h


@family("accumulation", table=NOISY)
def deep_network(g, h):
    for _ in range(g.rng.integers(4, 12)):
        h = norm(g, residual(g, h))
    return h


@family("accumulation", table=NOISY)
def transformer(g, h):
    for _ in range(g.rng.integers(2, 5)):
        x = norm(g, h)
        keys = g("Transpose", dense(g, x), perm=[0, 2, 1])
        weights = g("Softmax", g("Mul", g("MatMul", dense(g, x), keys), 0.25))
        h = residual(g, g("Add", h, g("MatMul", weights, dense(g, x))))
    return h


@family("accumulation", table=NOISY)
def classifier(g, h):
    for _ in range(g.rng.integers(4, 10)):
        h = norm(g, gate(g, dense(g, h)))
    return g("Softmax", g("Mul", dense(g, h), 2.0))


@family("accumulation", table=NOISY)
def small_updates(g, h):
    """The terms are far smaller than the total, and keep most of their size."""
    for _ in range(g.rng.integers(10, 20)):
        h = g("Add", h, g("Mul", g("Tanh", dense(g, h)), max(0.01, 16 * g.unit)))
    return h


@family("absorption", table=NOISY)
def stalled_counter(g, h):
    total = g.input(g.held(g.rng.uniform(1, 1.9, (STEPS, ROWS, WIDTH))))
    for _ in range(g.rng.integers(30, 60)):
        total = g("Add", total, g.held(g.uniform(0.5, 0.95) * g.unit))
    return total


def draw(name, seed):
    """A family's graph and its control. Names joined by + plant several faults, and `several` picks two or three."""
    for attempt in range(200):
        key = [zlib.crc32(name.encode()), seed, attempt]
        with np.errstate(all="ignore"):
            if pair := _noisy(NOISY[name], key) if name in NOISY else _faulty(name, seed, key):
                return pair
    raise AssertionError(f"{name} does not break the output")


def _noisy(family, key):
    g = Builder(family.precisions[key[1] % len(family.precisions)])
    g.rng = np.random.default_rng(key)
    y = family.build(g, g.input(g.rng.normal(size=(STEPS, ROWS, WIDTH))))
    # A small atol makes the outputs that are near zero by chance the worst.
    floor = float(g.rng.choice([1, 0.1, 0.01]))
    worst = _worst(y, floor)
    model, tight = g.model(y), worst / g.rng.uniform(4, 12)
    options = [{"precision": g.precision, "rtol": rtol, "atol": rtol * floor} for rtol in (tight, 10 * worst)]
    planted = (Planted(family.cause, frozenset(g.names)),)
    return Example(model, g.feeds, options[0], planted, is_noise=True), Example(model, g.feeds, options[1])


def _faulty(name, seed, key):
    rng = np.random.default_rng(key)
    if name == "several":
        precision = rng.choice(ALL)
        fitting = [family for family in FAMILIES.values() if precision in family.precisions]
        families = [fitting[i] for i in rng.choice(len(fitting), 2 + seed % 2, replace=False)]
    else:
        families = [FAMILIES[each] for each in name.split("+")]
        precision = rng.choice([p for p in families[0].precisions if all(p in each.precisions for each in families)])
    everything = set(range(len(families)))

    def built(harmful):
        return _build("float32" if precision == "int8" else precision, families, harmful, seed, key)

    # Under the tight tolerance, the noise that is left fails too.
    verdict, tolerance = ("default", "tolerance", "tight")[seed % 3], _TOLERANCE[precision]

    def excess(y):
        if verdict == "tolerance":
            return _worst(y) / tolerance
        return np.nan_to_num(np.linalg.norm(y.rounded - y.exact) / np.linalg.norm(y.exact), nan=np.inf) / _L2[precision]

    sound, sound_y, _ = built(set())
    if excess(sound_y) > 0.4 or any(excess(built({each})[1]) < 2 for each in everything):
        return None
    g, y, planted = built(everything)
    options = {} if precision == "int8" else {"precision": str(precision)}
    limits = {"default": {}, "tolerance": {"rtol": tolerance, "atol": tolerance}}
    tight = {"rtol": 2 * g.unit, "atol": 2 * g.unit}
    return (
        Example(g.model(y), g.feeds, options | limits.get(verdict, tight), planted),
        Example(sound.model(sound_y), sound.feeds, options | limits.get(verdict, {})),
    )


def _build(precision, families, harmful, seed, key):
    g, planted, between = Builder(precision), [], np.random.default_rng([*key, 0, 1])

    def sound_layers(h):
        g.rng = between
        for _ in range(between.integers(1, 4)):
            h = SOUND[between.integers(len(SOUND))](g, h)
        return h

    def block(family, h):
        result, nodes = family.build(g, h)
        planted.append(Planted(family.cause, frozenset(getattr(node, "name", node) for node in nodes)))
        return g("Add", h, result)

    h = g.input(between.normal(size=(STEPS, ROWS, WIDTH)))
    for place, family in enumerate(families):
        h = norm(g, sound_layers(h))
        g.rng, g.harmful = np.random.default_rng([*key, place, 2]), place in harmful
        h = g.wrapped(WRAPPERS[(key[0] + seed + place) % len(WRAPPERS)], lambda h, f=family: block(f, h), h)
    return g, sound_layers(h), tuple(planted)


def _worst(y, floor=1):
    return float(np.nan_to_num(np.abs(y.rounded - y.exact) / (np.abs(y.exact) + floor), nan=np.inf).max())
