"""What an analysis found, as frozen dataclasses with a JSON form. docs/report.md describes the fields."""

import json
import math
import os
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from ..base.files import write_atomically
from ..base.jsonform import from_json, to_json
from ..errors import InputError

FORMAT = 1

Verdict = Literal["pass", "fail", "inconclusive"]
Cause = str
"""Such as "overflow". docs/method.md lists them."""


@dataclass(frozen=True)
class Element:
    """One element in both runs. Integers and strings are given as text."""

    index: tuple[int, ...]
    got: float | str
    reference: float | str
    ulps: float | None = None


@dataclass(frozen=True)
class MetricResult:
    """A figure and its limit. The default verdict's are l2, row, column and zeros, and that of integers is equal."""

    name: str
    value: float
    limit: float
    count: int | None = None
    """For top1 and equal: how many were compared."""


@dataclass(frozen=True)
class Lost:
    """Too large a share of the values has become zero, in an output or a column whose values have one sign."""

    share: float
    limit: float
    column: int | None = None


@dataclass(frozen=True)
class Soundness:
    """The default verdict's relative L2 errors: of the whole output, and of its worst row or column."""

    error: float
    limit: float
    part: Literal["row", "column"]
    part_error: float
    part_limit: float
    lost: Lost | None = None


@dataclass(frozen=True)
class Excused:
    """What a passing output has lost, unseen, because a probability is measured against a floor."""

    floor: float
    ruined: float
    """The share of its elements that have no digit left."""
    example: Element
    """The largest of those, or else the worst element."""


@dataclass(frozen=True)
class OutputResult:
    name: str
    shape: tuple[int, ...]
    ratio: float
    """The error over the tolerance. Above 1 is a failure."""
    outside: float
    """The share of elements outside the tolerance."""
    l2: float
    rtol: float
    atol: float
    worst: Element | None = None
    metrics: tuple[MetricResult, ...] = ()
    subject_shape: tuple[int, ...] | None = None
    """Set if it differs from the reference's."""
    passing: str | None = None
    """Flags with which this output would pass."""
    too_tight: str | None = None
    """Set if the tolerance is finer than the format's own spacing."""
    soundness: Soundness | None = None
    failed_metrics: tuple[str, ...] = ()
    """Those that it fails, each taken alone."""
    format: str | None = None
    """That of the worst element's ULPs."""
    excused: Excused | None = None
    reading: MetricResult | None = None
    """The one figure that says most of its verdict."""


@dataclass(frozen=True)
class Quantization:
    """How a tensor fits its integer grid."""

    tensor: str
    step: float
    low: float
    high: float
    """The calibrator's thresholds, or the ends of a stored grid."""
    true_low: float
    true_high: float
    clipped: float
    """The share of elements beyond the ends."""
    clipping_loss: float
    """The share of the squared error that they cause. The step size causes the rest."""
    sqnr: float


@dataclass(frozen=True)
class NodeResult:
    """A node and its worst output. For a node in a loop, errors are the worst of all iterations."""

    name: str
    op: str
    module: tuple[str, ...] = ()
    source: str | None = None
    """file:line of the code that the node was exported from."""
    code: str | None = None
    parent: str | None = None
    """The If, Loop or Scan whose body holds the node."""
    producers: tuple[str, ...] = ()
    attributes: dict[str, str] = field(default_factory=dict)
    input_shapes: tuple[tuple[int, ...], ...] = ()
    tensor: str | None = None
    shape: tuple[int, ...] | None = None
    format: str | None = None
    total: float | None = None
    local: float | None = None
    inherited: float | None = None
    gain: float | None = None
    ratio: float | None = None
    """The total error over the tolerance. Above 1 is a crossing."""
    l2: float | None = None
    low: float | None = None
    high: float | None = None
    """The range of the reference's finite values."""
    overflows: bool = False
    """The backend makes an infinity here from finite inputs, and float64 does not."""
    ulps: tuple[int, ...] = ()
    """A histogram over numerics.error.ULP_EDGES, from a sample if the tensor is large."""
    worst: tuple[Element, ...] = ()
    iteration: tuple[int, ...] = ()
    weights: tuple[str, ...] = ()
    drift: float | None = None
    """The relative L2 error of the elements that the format can hold, so that a mask does not count."""
    share: float | None = None
    """Of the squared noise at the outputs, with the faults cured. None if it is unknown."""
    quantization: tuple[Quantization, ...] = ()
    unchecked: str | None = None
    """Why the node has no float64 reference."""
    provider: str | None = None
    """In a session, the one that ran it. None for a node that was folded or fused away."""

    @property
    def crosses(self) -> bool:
        return self.ratio is not None and self.ratio > 1


@dataclass(frozen=True)
class Crossing:
    node: str
    detail: str
    iteration: tuple[int, ...] = ()
    heals_at: str | None = None


@dataclass(frozen=True)
class Culprit:
    node: str
    cause: Cause
    evidence: str
    remedy: str
    magnifier: str | None = None
    """The later node that turns this one's error into the failure."""
    iteration: tuple[int, ...] = ()
    first_straw: str | None = None
    """The node at which the outputs first fail, if that is another one."""
    fused_into: str | None = None
    cured_by_disabling: str | None = None
    kind: int | None = None
    """For a fault. Those with one cause at one line of source share a number, from 0 for the most harmful."""
    harm: float | None = None
    """The outputs' relative L2 error with this kind of fault, and the others cured."""
    keep: tuple[str, ...] = ()
    """The nodes that were changed to cure it."""
    row: int | None = None
    """The row that stretches a scale which all rows of its batch share."""
    can_rewrite: bool = False
    """Whether `fix --rewrite` has a rule for it."""
    provider_option: str | None = None
    """KEY=VALUE, if that was seen to cure it."""
    is_wrong_when_wide: bool = False
    """Whether its float32 kernel was tried, and is wrong too."""


@dataclass(frozen=True)
class Noise:
    """What is left of the worst output once the faults are cured."""

    output: str
    l2: float
    ratio: float
    reading: MetricResult | None = None


@dataclass(frozen=True)
class Doubt:
    """How far float64 itself moves when the inputs (`unstable`) or the weights move by their own rounding."""

    kind: Literal["unstable", "weights"]
    output: str = ""
    l2: float = 0.0
    worst: Element | None = None
    format: str | None = None
    """That of the stored weights."""


@dataclass(frozen=True)
class Probe:
    """The graph up to and including `node` as the backend, and the rest in float64."""

    node: str
    index: int
    verdict: Literal["pass", "fail", "skipped"]
    ratio: float | None
    note: str | None = None
    reading: MetricResult | None = None


@dataclass(frozen=True)
class Effect:
    """The outputs' relative L2 error from the rounding of this node, or this module, alone."""

    node: str
    effect: float
    nodes: int = 1
    measured: bool = True
    """False for an estimate from derivatives."""


@dataclass(frozen=True)
class RowGroup:
    """Failing rows that have the same culprit."""

    node: str
    rows: tuple[int, ...]


@dataclass(frozen=True)
class StepResult:
    """One call of a model that runs in steps. The fields from `token` on are for --decode."""

    step: int
    sample: int = 0
    """Which prompt."""
    output: str | None = None
    l2: float = 0.0
    """The output with the largest relative L2 error, and that error."""
    ratio: float = 0.0
    """Above 1, the step fails."""
    token: int | None = None
    subject_token: int | None = None
    """None if its logits choose no token."""
    kl: float | None = None
    margin: float | None = None
    gap: float | None = None
    """How far the reference's best logit is above its second best, and above that of the backend's token."""
    probability: float | None = None
    subject_probability: float | None = None
    """Both are the reference's: for its own token, and for the backend's."""
    change: Literal["near tie", "damage"] | None = None
    text: str | None = None
    subject_text: str | None = None


@dataclass(frozen=True)
class Texts:
    """What each side writes after a prompt, when it reads its own tokens."""

    sample: int
    reference: str
    subject: str
    """It ends where its logits choose no token."""


@dataclass(frozen=True)
class Comparison:
    """Another implementation against onnxruntime and float64, at its first tensor that differs."""

    source: str
    compared: int
    node: str | None = None
    layer: str | None = None
    explanation: Literal["rounding", "logic", "unknown"] | None = None
    detail: str | None = None
    it_vs_float64: float | None = None
    onnxruntime_vs_float64: float | None = None
    it_vs_onnxruntime: float | None = None


@dataclass(frozen=True)
class Gap:
    """One half of the distance from the backend to the truth, at its worst output."""

    output: str | None
    l2: float
    ratio: float
    rows: int | None = None
    """How many would fail by this half alone."""


@dataclass(frozen=True)
class ColumnHarm:
    """An input column whose rounding explains failing rows. The counts are of those that were examined."""

    name: str
    input: str
    index: int | None
    """None for all of the input."""
    format: str
    low: float
    high: float
    step: float
    """The format's spacing at the largest value."""
    rounded: int
    """Rows that are right in float64, and wrong once this column alone is rounded."""
    within_steps: int
    """Rows that are wrong in float64, where moving this column by two steps reaches the truth."""
    offset: float | None = None
    left: int | None = None
    """What to subtract, if that was seen to help, and how many of those rows its finer steps still change."""


@dataclass(frozen=True)
class Truth:
    """With --truth. The counts split the failing rows that were examined, or the batches of a model without rows."""

    source: str | None
    export: Gap
    """The reference against the truth."""
    run: Gap
    """The backend against the reference."""
    by_export: int = 0
    by_inputs: int = 0
    by_arithmetic: int = 0
    unexplained: int = 0
    """Those among the export's that no column explains."""
    missing: tuple[str, ...] = ()
    """The columns that have no value in nearly all of those."""
    columns: tuple[ColumnHarm, ...] = ()


@dataclass(frozen=True)
class Source:
    """A file that the analysis read, with enough to tell later whether it has changed."""

    path: str
    size: int
    digest: str


@dataclass(frozen=True)
class Setup:
    subject: str = ""
    """What was tested, in words."""
    format: str = "float32"
    """The backend's narrowest float format, which sets the default tolerance."""
    rtol: float = 0.0
    atol: float | None = None
    model: str | None = None
    data: tuple[str, ...] | None = None
    """The arguments as typed: empty for generated inputs, and None for arrays in memory."""
    folder: str | None = None
    """The working directory that those paths are relative to."""
    options: dict[str, Any] = field(default_factory=dict)
    """Those that differ from the defaults."""
    sources: tuple[Source, ...] = ()
    version: str = ""
    precision: str | None = None
    """What the whole model was emulated in. None if it ran as stored in several types, or deployed."""
    on_grids: bool = False
    """Whether the backend rounds to integer grids."""
    is_folder: bool = False
    """Whether `model` stands for a folder, and so `fix` writes one."""
    inner_l2_limit: float | None = None
    """Set if a node's ratio is of its relative L2 error, and not of its worst element."""


@dataclass(frozen=True, kw_only=True)
class Report:
    format: int = FORMAT
    verdict: Verdict
    first_crossing: Crossing | None = None
    culprit: Culprit | None = None
    faults: tuple[Culprit, ...] = ()
    noise: Noise | None = None
    doubt: Doubt | None = None
    lossy_inputs: tuple[str, ...] = ()
    """Those whose declared type alone loses so much of the data that the outputs fail."""
    outputs: tuple[OutputResult, ...] = ()
    only_order_differs: bool = False
    raised: str | None = None
    """The backend's error, if it could not finish where float64 did."""
    undefined: str | None = None
    """Why there is nothing to compare with: where a NaN in the reference comes from, or what is empty."""
    unloadable: str | None = None
    """onnxruntime's reason, if it refuses the file as it is stored."""
    rows: int | None = None
    failing_rows: tuple[int, ...] | None = None
    row_groups: tuple[RowGroup, ...] = ()
    steps: tuple[StepResult, ...] = ()
    first_divergent_step: int | None = None
    """The first whose token changes with --decode, and the first that fails with --state."""
    steps_were_searched: bool = False
    """If so, the first entry of a node's iteration is its step. Tokens may have been searched in one pass."""
    prompts: tuple[str, ...] = ()
    """As text, if there is a tokenizer."""
    texts: tuple[Texts, ...] = ()
    """For the first few prompts on which a token changes."""
    comparison: Comparison | None = None
    truth: Truth | None = None
    notes: tuple[str, ...] = ()
    probes: tuple[Probe, ...] = ()
    ranking: tuple[Effect, ...] | None = None
    module_ranking: tuple[Effect, ...] | None = None
    explained: float | None = None
    """How much of the noise the derivatives account for. Near 1, the shares can be trusted."""
    nodes: tuple[NodeResult, ...] = ()
    opened: tuple[str, ...] = ()
    """With --reference, the segments that are shown as their real nodes."""
    setup: Setup = field(default_factory=Setup)

    @property
    def exit_code(self) -> int:
        return ("pass", "fail", "inconclusive").index(self.verdict)

    @property
    def worst_output(self) -> OutputResult | None:
        return max(self.outputs, key=lambda output: (output.ratio, output.l2), default=None)

    @cached_property
    def by_name(self) -> dict[str, NodeResult]:
        return {node.name: node for node in self.nodes}

    @cached_property
    def faulty_nodes(self) -> frozenset[str]:
        return frozenset(fault.node for fault in self.faults)

    def to_json(self) -> str:
        return json.dumps(to_json(self), allow_nan=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        write_atomically(Path(path), self.to_json().encode())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Report":
        try:
            content = json.loads(Path(path).read_bytes())
            if content["format"] > FORMAT:
                raise InputError(f"{path} was written by a newer bisect-prec. Upgrade to open it.")
            if "verdict" not in content and "keep" in content:
                raise InputError(f"{path} is a result of `fix`. Save a report with bisect-prec MODEL DATA --json FILE.")
            report: Report = from_json(cls, content)
            report._check_names()
            report._check_figures(path)
            if "precision" not in content.get("setup", {}):
                report = replace(report, setup=_with_facts(report.setup))
        except OSError as error:
            raise InputError(f"Cannot read the report {path}: {error.strerror}. Check the path.") from error
        except (ValueError, TypeError, LookupError, RecursionError) as error:
            raise InputError(f"{path} is not a bisect-prec report. Write one with --json.") from error
        return report

    def _check_names(self) -> None:
        named = [finding.node for finding in (self.culprit, self.first_crossing, *self.faults, *self.probes) if finding]
        named += (name for node in self.nodes for name in (node.parent, *node.producers) if name)
        if not self.by_name.keys() >= set(named):
            raise ValueError("a finding names a node that the report lacks")

    def _check_figures(self, path: str | os.PathLike[str]) -> None:
        """The views draw these to scale. Any other figure may be infinite or NaN."""
        errors = [error for node in self.nodes for error in (node.total, node.drift) if error]
        limits = [self.setup.rtol, self.setup.inner_l2_limit or 0]
        limits += (output.soundness.limit for output in self.outputs if output.soundness)
        is_possible = {
            "a share": all(0 <= round(node.share, 3) <= 1 for node in self.nodes if node.share),
            "an error": not any(error < 0 for error in errors),
            "a limit": all(0 <= limit < math.inf for limit in limits),
        }
        for what, is_fine in is_possible.items():
            if not is_fine:
                raise InputError(f"{path} is damaged: {what} in it is out of range. Write it again with --json.")


def _with_facts(setup: Setup) -> Setup:
    """The first release gave these only in words."""
    precision = setup.subject if " " not in setup.subject else None
    return replace(setup, precision=precision or None, on_grids="int8" in setup.subject)
