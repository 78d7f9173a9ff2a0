"""All the independent faults: find one, cure it, and search again until the model passes or only noise is left."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from ...backends.emulated.engine import Variant
from ...base import thresholds
from ...base.search.budget import Budget, OutOfBudget
from ...graph.model import Node, Values
from ...judge.judgement import Outcome
from ...report import NodeResult, Probe
from ..case import AS_SUBJECT, Case, Plan
from ..locate.bisect import Prober
from ..locate.shares import estimated_effects
from ..locate.trace import Trace
from .causes.discontinuity import Flipped
from .causes.segment import Unopened
from .cure import Cure, site_of
from .finding import Finding
from .fusions import diagnose_on_backend
from .inquiry import judged_plainly, plain_limits

# Rounds that find nothing new may run about this many nodes for each probe, and there may be at least a few.
_WORK, _LEAST_ROUNDS, _MOST_ROUNDS = 6000, 6, 60
_SUSPECTS = 4
# After this many faults in the graph's order there may be too many for the budget, so the harmful ones come first.
_IN_ORDER = 3

GoOn = Callable[[Finding], bool]
"""Hears of each new fault, and says whether to cure it and look for more."""


@dataclass
class Fault:
    finding: Finding
    cure: Cure
    is_confirmed: bool = True
    """False for a repeat that shows the same symptom, and was not run alone."""


@dataclass
class Kind:
    """Faults with one cause at one line of the source."""

    faults: list[Fault]
    harm: list[Outcome] = field(default_factory=list)
    """For each batch searched, with all the other kinds cured."""


@dataclass
class Faults:
    kinds: list[Kind] = field(default_factory=list)
    """The most harmful first."""
    first: Prober | None = None
    boundary: Node | None = None
    """The first search, and the node at which its probes begin to fail."""
    noise: Outcome | None = None
    """Of the first batch, with all faults cured. None if they could not all be."""
    is_complete: bool = True
    ran_out_of_time: bool = False

    def plan(self, without: Iterable[Fault] = ()) -> Plan:
        plan, left_out = AS_SUBJECT, set(map(id, without))
        for fault in (fault for kind in self.kinds for fault in kind.faults if id(fault) not in left_out):
            for variant, nodes in fault.cure.items():
                plan = plan.but(nodes, variant)
        return plan

    @property
    def findings(self) -> list[Finding]:
        return [fault.finding for kind in self.kinds for fault in kind.faults]

    @property
    def probes(self) -> tuple[Probe, ...]:
        return self.first.probes() if self.first else ()


def find_faults(
    case: Case, traced: Trace, others: Iterable[Case], exhaustive: bool, budget: Budget, go_on: GoOn
) -> Faults:
    """`others` are further batches that fail, which may have faults of their own."""
    search = _Search({node.name: node for node in traced.nodes}, exhaustive, budget, go_on)
    found, cases = search.found, [case]
    found.noise = search.until_only_noise(case, traced.outcome, traced.suspect)
    for other in others if found.kinds and found.noise and not found.noise.fails else ():
        cases.append(other)
        left = search.until_only_noise(other, other.run(found.plan()), None)
        if left is None or left.fails:
            break
    baselines = [None if found.is_complete else _with_unfound_faults(each, found) for each in cases]
    for kind in found.kinds:
        runs = (each.run(found.plan(kind.faults), None, base) for each, base in zip(cases, baselines, strict=True))
        kind.harm = [replace(harm, outputs=None) for harm in runs] if len(found.kinds) > 1 else [traced.outcome]
    # One that does no harm once the others are cured was only their consequence. One that was not found may hide it.
    if found.is_complete:
        found.kinds = [kind for kind in found.kinds if any(harm.fails for harm in kind.harm)] or found.kinds
    found.kinds = list(_by_harm(found.kinds))
    return found


def _with_unfound_faults(case: Case, found: Faults) -> Values | None:
    """The outputs that a fault's harm is measured from, so that the faults that were not reached do not count."""
    left = case.run(found.plan()) if len(found.kinds) > 1 else None
    return left.outputs if left and left.l2 < 1 else None


def _by_harm(kinds: list[Kind]) -> Iterator[Kind]:
    """Of those that do about as much, the one found first leads: the others show only once it is cured."""
    sizes = {id(kind): max(harm.size for harm in kind.harm) for kind in kinds}
    while kinds:
        most = max(sizes[id(kind)] for kind in kinds)
        leader = next(kind for kind in kinds if sizes[id(kind)] * thresholds.MORE_THAN_NOISE >= most)
        yield leader
        kinds = [kind for kind in kinds if kind is not leader]


class _Search:
    def __init__(self, results: Mapping[str, NodeResult], exhaustive: bool, budget: Budget, go_on: GoOn) -> None:
        self._go_on = go_on
        self.found, self._results, self._exhaustive, self._budget = Faults(), results, exhaustive, budget
        self._kinds: dict[Hashable, Kind] = {}
        self._idle_rounds = min(max(_WORK // len(results), _LEAST_ROUNDS), _MOST_ROUNDS)

    def until_only_noise(self, case: Case, outcome: Outcome, suspect: Node | None) -> Outcome | None:
        suspects, in_order = [suspect] if suspect else [], 0
        while outcome.fails:
            self._idle_rounds -= 1
            if not self._has_time() or self._idle_rounds < 0:
                self.found.is_complete = False
                return None
            prober = Prober(case, outcome, self.found.plan())
            self.found.first = self.found.first or prober
            finding = next((found for found in self._findings(prober, suspects) if found.is_fault), None)
            if finding is None:
                break
            is_new = self._add(case, finding)
            if isinstance(finding.evidence, Unopened):
                return None
            if is_new and not self._go_on(finding):
                return None
            outcome = case.run(self.found.plan())
            if is_new and outcome.fails and self._add_repeats(case, finding):
                outcome = case.run(self.found.plan())
            # Only the budget limits the rounds that find a fault, or that a good guess made cheap.
            self._idle_rounds += is_new or finding.node in suspects
            in_order += is_new
            if is_new and in_order == _IN_ORDER and outcome.fails and not self._exhaustive:
                plan = self.found.plan()
                self._add_the_most_harmful(case, outcome)
                if self.found.plan() != plan:
                    outcome = case.run(self.found.plan())
            suspects = self._suspects_after(finding, case)
        return self._without_harmless_repeats(case, outcome)

    def _has_time(self) -> bool:
        """There is always time for the first fault."""
        try:
            self._budget.spend(enforce=bool(self._kinds))
        except OutOfBudget:
            self.found.ran_out_of_time = True
        return not self.found.ran_out_of_time

    def _add_the_most_harmful(self, case: Case, whole: Outcome) -> None:
        """Without bisecting: the nodes whose error alone should break the outputs, from the largest down."""
        effects, misses = estimated_effects(case.by_nodes, self.found.plan()), 0
        least = plain_limits(case).whole
        harmful = [node for node, effect in effects.items() if effect > least]
        for node in sorted(harmful, key=lambda node: -effects[node]):
            if node.index in dict(self.found.plan().variants):
                continue
            if misses == _SUSPECTS or not self._has_time():
                return
            finding = self._fault_at(Prober(case, whole, self.found.plan()), node)
            misses = 0 if finding else misses + 1
            if finding and self._add(case, finding):
                self._go_on(finding)

    def _fault_at(self, prober: Prober, node: Node) -> Finding | None:
        """A node that undoes the error before it, as the second reader of one rounded constant does, is none."""
        place = prober.place_of(node)
        prober.begin_with(node)
        before, here = prober.outcome(place - 1), prober.outcome(place)
        if not (before and here and here.l2 > before.l2):
            return None
        finding = diagnose_on_backend(prober, node)
        return finding if finding.is_fault and not isinstance(finding.evidence, Unopened | Flipped) else None

    def _suspects_after(self, finding: Finding, case: Case) -> list[Node]:
        """A fault that has come twice at one line is likely at that line's next node too."""
        kind, cured = self._kinds.get(finding.kind(self._results)), dict(self.found.plan().variants)
        site, later = site_of(self._results[finding.node.name]), case.model.nodes[finding.node.index + 1 :]
        is_repeated = kind is not None and len(kind.faults) > 1
        alike = (node for node in later if is_repeated and site_of(self._results[node.name]) == site)
        others = itertools.chain(finding.suspects(case.model, self._results), itertools.islice(alike, 1))
        return list(itertools.islice((node for node in others if node.index not in cured), _SUSPECTS))

    def _findings(self, prober: Prober, suspects: list[Node]) -> Iterator[Finding]:
        """At the first failing probe and then, as noise can fail long before a fault, at far worse ones."""
        case, whole, seen = prober.case, prober.whole, set()
        hints = [place - back for place in map(prober.place_of, suspects) for back in (0, 1)]
        levels = [0.0, thresholds.FAULT_BEGINS * whole.size, thresholds.FAULT_LEADS * whole.size]
        if suspects and not self._exhaustive:
            prober.begin_with(suspects[0])
        while levels:
            before, place = prober.boundary(levels[0], self._exhaustive, hints)
            node, here, earlier = case.model.nodes[place], prober.outcome(place), prober.outcome(before)
            assert here and earlier
            finding = None
            if node not in seen and here.size >= thresholds.MORE_THAN_NOISE * earlier.size:
                finding = diagnose_on_backend(prober, node)
            if finding and (flip := self._only_at_a_cut(finding)):
                prober.skip(node, flip, f"{flip.name} would flip at this cut, and does not in the whole run")
                continue
            self.found.boundary = self.found.boundary or node
            seen.add(node)
            yield from filter(None, [finding])
            levels = levels[1:] if judged_plainly(case, whole).fails else []

    def _only_at_a_cut(self, finding: Finding) -> Node | None:
        """A rounded value may meet its own unrounded copy at a cut. The real run rounds both."""
        flip = finding.evidence.flip if isinstance(finding.evidence, Flipped) else None
        is_false = flip and flip.node.index > finding.node.index and self._results[flip.node.name].total == 0
        return flip.node if flip and is_false and not self._kinds else None

    def _add(self, case: Case, finding: Finding) -> bool:
        """False if it only shows that an earlier fault needs a wider cure."""
        cure, faults = finding.cure(case.model, self._results), [f for k in self._kinds.values() for f in k.faults]
        if same := next((f for f in reversed(faults) if finding.continues(f.finding, f.cure, case.model)), None):
            if all(nodes <= same.cure.get(variant, set()) for variant, nodes in cure.items()):
                cure = {Variant.EXACT: {finding.node}}
            elif (
                finding.shown_by
                and not finding.is_of_range
                and len(same.cure.get(Variant.ALL_DIGITS, ())) > thresholds.LONG_PATH
            ):
                feeding = case.model.ancestors(finding.shown_by.top.outputs)
                cure[Variant.ALL_DIGITS] = {node for top in feeding for node in top.walk()}
            for variant, nodes in cure.items():
                same.cure[variant] = same.cure.get(variant, set()) | nodes
            return False
        key = finding.kind(self._results)
        if key not in self._kinds:
            self.found.kinds.append(self._kinds.setdefault(key, Kind([])))
        self._kinds[key].faults.append(Fault(finding, cure))
        return True

    def _add_repeats(self, case: Case, finding: Finding) -> bool:
        """Dozens of layers may overflow at one line."""
        kind, cured = self._kinds[finding.kind(self._results)], dict(self.found.plan().variants)
        repeats = [each for each in finding.repeats(case.model, self._results) if each.node.index not in cured]
        kind.faults += [Fault(each, each.cure(case.model, self._results), False) for each in repeats]
        return bool(repeats)

    def _without_harmless_repeats(self, case: Case, noise: Outcome) -> Outcome:
        """Each is run alone where that is cheap. It waits for the end, since an uncured fault would hide its harm."""
        harmless = set()
        for kind in self.found.kinds:
            repeats = [fault for fault in kind.faults if not fault.is_confirmed]
            for fault in repeats if len(repeats) * len(self._results) <= _WORK else ():
                fault.is_confirmed = True
                if case.run(self.found.plan([fault])).size <= max(1, thresholds.MORE_THAN_NOISE * noise.size):
                    harmless.add(id(fault))
        if not harmless:
            return noise
        left = case.run(self.found.plan(f for kind in self.found.kinds for f in kind.faults if id(f) in harmless))
        # Those that are harmless one by one may not be so together.
        if left.fails and not (noise.fails and left.size <= thresholds.MORE_THAN_NOISE * noise.size):
            return noise
        for kind in self.found.kinds:
            kind.faults = [fault for fault in kind.faults if id(fault) not in harmless]
        return left
