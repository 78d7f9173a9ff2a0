"""Every node's effect on the outputs: |J d| over the reference's norm, for its local error d.

One backward pass from a random direction u gives <u, J d> for all nodes at once, and its mean square over a
few directions is the squared effect. Seeded with the real error e, it gives how much of e the nodes explain.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ...backends.emulated.engine import Variant
from ...base import thresholds
from ...base.numerics.formats import Array, is_float
from ...base.search.budget import Budget, OutOfBudget
from ...errors import NodeError
from ...graph.evaluate import Engine, Iteration, Step
from ...graph.model import Model, Node, Value
from ...graph.roles import is_quantized
from ...judge.judgement import Outcome
from ...reference.registry import operator_of
from ...report import NodeResult
from ...report.grouping import Group, group_nodes
from ..case import Case, Plan
from .backward import Backward, Cotangents
from .leaders import search_effects
from .trace import trace

_DIRECTIONS = 8
# A model with no more rounding nodes than this has every one measured, unless it has faults and a long stream.
_SMALL, _FEW_CALLS = 40, 100
_LEADERS, _MOST_RUNS = 5, 100


@dataclass
class Shares:
    effects: dict[Node, float] = field(default_factory=dict)
    """A node that is not here has an unknown effect."""
    modules: dict[str, float] = field(default_factory=dict)
    """Those that were measured as a whole."""
    measured: set[Node] = field(default_factory=set)
    local: dict[Node, float] = field(default_factory=dict)
    """The nodes' own errors, which are measured only where the derivatives fail."""
    rounding: int = 0
    """How many nodes have an error of their own."""
    explained: float | None = None
    lacking: tuple[str, ...] = ()
    """Operators without a derivative."""
    unknown: float = 0.0
    """The squared error that no known effect accounts for."""
    step: int | None = None
    """Set if they are of one step alone."""

    @property
    def is_linear(self) -> bool:
        return not self.lacking and (self.explained is None or abs(self.explained - 1) <= thresholds.UNEXPLAINED)

    def by_node(self) -> dict[Node, float]:
        total = sum(effect**2 for effect in self.effects.values()) + self.unknown
        return {node: effect**2 / total for node, effect in self.effects.items()} if 0 < total < math.inf else {}


def shares_of(case: Case, plan: Plan, nodes: Sequence[NodeResult], budget: Budget, thorough: bool) -> Shares:
    """Under a plan that has cured the faults, which are not linear."""
    model = case.model
    fixed, has_faults = _moved_weights(model), bool(plan.variants)
    plan, sources = _plan_and_sources(case, plan, fixed)
    shares, whole = _by_derivatives(case, plan, sources)
    estimates = shares.effects
    if shares.is_linear:
        sources = {node for node in sources if node in estimates}
    else:
        detailed = nodes if case.study.in_detail else trace(case.on(replace(case.study, in_detail=True))).nodes
        sources = {node for node in sources if detailed[node.index].local != 0 or node in estimates}
        shares.local = {node: detailed[node.index].local or 0.0 for node in sources}
    shares.rounding = len(sources)
    shares.effects = dict.fromkeys(set(model.nodes) - sources, 0.0) | (estimates if shares.is_linear else {})

    def effect(chosen: Collection[Node]) -> float:
        budget.spend()
        own = _OwnError(case, plan, fixed)
        start = case.reference_at(min(model.position[node] for node in chosen))
        return _norm(case.attempt(lambda: start.finish(lambda node: own if node in chosen else case.reference)))

    order = sorted(sources, key=lambda node: (-estimates.get(node, 0), -shares.local.get(node, 0), node.index))
    count = _runs_for(len(order), case.program.count, thorough or not shares.is_linear, has_faults)
    found: dict[Group | int, float] = {}
    try:
        # A run can show a leader to be smaller than its estimate, so that another takes its place.
        while len(found) <= 2 * count and (leaders := [node for node in order[:count] if node.index not in found]):
            for node in sorted(leaders, key=lambda node: node.index):
                found[node.index] = effect({node})
            if shares.is_linear:
                order.sort(key=lambda node: -found.get(node.index, estimates[node]))
    except OutOfBudget:
        thorough = False
    if thorough and not shares.is_linear and len(order) > _SMALL:
        indices = {node.index for node in sources}
        search = search_effects(
            group_nodes(nodes), indices, lambda m: effect({model.nodes[i] for i in m}), _LEADERS, _MOST_RUNS
        )
        found |= search[0]
    # Alone, a rounded value can meet its own unrounded copy and flip a branch that the whole run never takes.
    most = thresholds.EFFECT_OVER_WHOLE * whole if shares.is_linear else math.inf
    measured = {model.nodes[item]: x for item, x in found.items() if isinstance(item, int) and x <= most}
    shares.effects |= measured
    shares.measured = set(measured)
    shares.modules = {item.name: value for item, value in found.items() if isinstance(item, Group) and item.name}
    if len(shares.effects) < len(model.nodes):
        shares.unknown = max(whole**2 - sum(effect**2 for effect in shares.effects.values()), 0)
    return shares


def estimated_effects(case: Case, plan: Plan) -> dict[Node, float]:
    """By derivatives alone, so they are only a guide while a fault is left."""
    return _by_derivatives(case, *_plan_and_sources(case, plan, _moved_weights(case.model)))[0].effects


def _plan_and_sources(case: Case, plan: Plan, fixed: set[Node]) -> tuple[Plan, set[Node]]:
    """Without the faults, a node may round that the trace saw do nothing."""
    moving = [node for node in fixed if (operator := operator_of(node)) and operator.moves]
    sources = {n for n in case.model.nodes if not (n.bodies or n.is_size or n in fixed) and _may_round(case, n)}
    return plan.but(moving, Variant.EXACT), sources


def _runs_for(rounding: int, calls: int, thorough: bool, has_faults: bool) -> int:
    """How many leaders get a run of their own. Without a fault, the first of them will be named."""
    if rounding <= _SMALL and (thorough or not has_faults or calls <= _FEW_CALLS):
        return _SMALL
    if thorough:
        return _LEADERS
    return 0 if has_faults else 1


@np.errstate(all="ignore")
def _by_derivatives(case: Case, plan: Plan, sources: set[Node]) -> tuple[Shares, float]:
    """The estimates of the nodes that have an error, and the outputs' whole error."""
    try:
        backward = Backward(case, case.start(), case.rule(plan), sources)
    except NodeError:
        return Shares(explained=0.0), math.inf
    rng, whole, is_seeded = np.random.default_rng(0), _norm(case.assess(backward.outputs)), False
    for name in case.judge.outputs:
        got, wanted = backward.outputs[name], case.expected[name]
        if is_float(got) and is_float(wanted) and got.shape == wanted.shape:
            seeds = _seeds(case.target.norm_weights(name), _difference(got, wanted) / (whole**2 or 1), rng)
            backward.seed_together(got, seeds, _DIRECTIONS + 1)
            is_seeded = True
    if not (is_seeded and whole < math.inf):
        return Shares(explained=0.0), whole
    products: dict[Node, Array] = {}
    for visit in backward.visits():
        if visit.step.node in sources and (errors := _local_errors(case, visit.step, backward)):
            products[visit.step.node] = products.get(visit.step.node, 0) + _along_each(visit.cotangents, errors)
    effects = {node: math.sqrt(x[:_DIRECTIONS] @ x[:_DIRECTIONS] / _DIRECTIONS) for node, x in products.items()}
    explained = float(sum(values[_DIRECTIONS] for values in products.values())) if whole else None
    return Shares(effects, explained=explained, lacking=tuple(backward.lacking)), whole


def _seeds(weights: Array, error: Array, rng: np.random.Generator) -> Iterator[Array]:
    """The random directions, and then that of the real error."""
    for _ in range(_DIRECTIONS):
        yield weights * (2 * rng.integers(2, size=weights.shape, dtype=np.int8) - 1)
    yield weights**2 * error


def _along_each(cotangents: Sequence[Cotangents], errors: dict[int, Array]) -> Array:
    """<g, d> for each direction, whether they are stacked or apart."""
    total = np.zeros(_DIRECTIONS + 1)
    for given, part in zip(cotangents, total.reshape(len(cotangents), -1), strict=True):
        for slot, error in errors.items():
            if (g := given[slot]) is not None:
                part += g.reshape(-1, error.size) @ error.ravel()
    return total if math.isfinite(total.sum()) else np.nan_to_num(total, posinf=0, neginf=0)


def _may_round(case: Case, node: Node) -> bool:
    return case.emulation.reference.touches_floats(node) or is_quantized(node)


def _local_errors(case: Case, step: Step, backward: Backward) -> dict[int, Array]:
    if case.emulation.only_moves(step.node, step.inputs):
        return {}
    exact = case.reference.run(step.node, step.inputs, step.iteration)
    pairs = {slot: pair for slot, pair in enumerate(zip(step.outputs, exact, strict=True)) if _are_alike(*pair)}
    errors = {slot: _difference(*pair).astype(backward.dtype, copy=False) for slot, pair in pairs.items()}
    return {slot: error for slot, error in errors.items() if error.any()}


def _are_alike(got: Value, exact: Value) -> bool:
    return is_float(exact) and isinstance(got, np.ndarray) and got.shape == exact.shape


@np.errstate(all="ignore")
def _difference(got: Array, exact: Array) -> Array:
    """An infinity that is left under a cure is a harmless one, such as a mask."""
    difference = np.asarray(np.subtract(got, exact, dtype=np.float64))
    return difference if np.isfinite(difference.sum()) else np.where(np.isfinite(difference), difference, 0)


def _norm(outcome: Outcome) -> float:
    """Over the outputs that have a distance, each relative to its own norm."""
    judged = outcome.judgements.values()
    errors = [j.l2 for j in judged if j.is_real or j.shapes[0] != j.shapes[1]] or [j.l2 for j in judged]
    return math.inf if outcome.raised else math.hypot(*errors)


def _moved_weights(model: Model) -> set[Node]:
    """The nodes that only unpack or move weights. Their rounding counts as that of the node that reads them."""
    fixed: set[Node] = set()
    for node in model.graph.nodes:
        operator, source = operator_of(node), node.inputs[0] if node.inputs else ""
        is_fixed = all(name in model.weights or model.producer.get(name) in fixed for name in node.reads)
        if is_fixed and source and operator and (operator.moves or node.op == "DequantizeLinear"):
            fixed.add(node)
    return fixed


class _OwnError:
    """Float64 plus the node's local error. The rounding of what it reads from other nodes is theirs."""

    def __init__(self, case: Case, plan: Plan, fixed: set[Node]) -> None:
        self._case, self._rule, self._fixed = case, case.rule(plan), fixed

    def run(self, node: Node, inputs: list[Value], iteration: Iteration) -> list[Value]:
        case, model = self._case, self._case.model
        engine: Engine = self._rule(node)

        def read(slot: int, name: str) -> Value:
            is_given = name in model.weights or name in model.graph.inputs or model.producer.get(name) in self._fixed
            return (
                inputs[slot]
                if is_given or engine is not case.emulation
                else case.emulation.as_read(node, slot, inputs[slot])
            )

        rounded = [read(slot, name) for slot, name in enumerate(node.inputs)]
        runs = (
            engine.run(node, rounded, iteration),
            *(case.reference.run(node, x, iteration) for x in (rounded, inputs)),
        )
        return [
            np.asarray(exact + _difference(got, base)) if _are_alike(got, base) and _are_alike(got, exact) else got
            for got, base, exact in zip(*runs, strict=True)
        ]
