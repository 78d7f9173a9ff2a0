"""What a reader must know to trust the result."""

from collections import Counter
from collections.abc import Sequence

from .errors import InputError
from .experiment import Case
from .graph.roles import is_random
from .phrases import counted, listed
from .report import Probe
from .settings import Settings
from .subjects.deployed import Deployed


def caveats(case: Case, settings: Settings, probes: Sequence[Probe]) -> list[str]:
    bench = case.bench
    notes = list(bench.notes)
    if bench.description.endswith("as stored") and not settings.reference:
        folded = ", or tell a folded Clip from a bad range" if bench.on_grids else ""
        notes.append(
            f"The reference cannot restore digits that conversion dropped from the weights{folded}. "
            "To count those, pass the original model with --reference."
        )
    if bench.without_kernel:
        name, why = next(iter(bench.without_kernel.items()))
        notes.append(
            f"onnxruntime has no kernel to test for {listed(list(bench.without_kernel), 2)}, so only the rounding of "
            f"inputs and outputs counts there. For {name}: {why}"
        )
    if random := [node.name for node in case.model.nodes if is_random(node)]:
        notes.append(f"Every run shares one draw (--seed {settings.seed}) of {listed(random, 2)}.")
    if skipped := [probe for probe in probes if probe.verdict == "skipped"]:
        notes.append(
            f"{counted(len(skipped), 'probe')} could not be run ({skipped[0].note}). "
            "The fault may be in a skipped node just before the culprit."
        )
    if isinstance(bench.subject, Deployed):
        if bench.format.fraction_bits < 23 and bench.subject.deployment.provider.startswith("CPU"):
            notes.append(
                f"The CPU provider computes most {bench.format.name} nodes in float32, which hides an overflow that "
                "other hardware would show. Run it without --deployed to round at every node."
            )
        notes += _placement(bench.subject, case)
    return notes


def _placement(subject: Deployed, case: Case) -> list[str]:
    on_cpu, total = subject.nodes_on_cpu(case.start())
    provider = subject.deployment.provider
    if on_cpu and len(on_cpu) == total:
        raise InputError(
            f"{provider} took none of the model's nodes: all of them fell back to the CPU. Check its options."
        )
    kinds = [f"{count} {op}" for op, count in Counter(on_cpu).most_common()]
    return (
        [f"{provider} left {len(on_cpu):,} of {counted(total, 'node')} to the CPU: {listed(kinds)}."] if on_cpu else []
    )
