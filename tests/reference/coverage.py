"""Rewrite the generated part of docs/operators.md from the registry and the tests."""

from collections import defaultdict
from pathlib import Path

import onnx
import onnxruntime

from bisect_prec.reference import microsoft, ml  # noqa: F401  (Importing them fills the registry.)
from bisect_prec.reference.registry import MICROSOFT, ML, OPERATORS

from .conformance import EXCLUSIONS, NEWEST_OPSET, outcomes
from .evidence import FORMULA, NOTHING_TO_ROUND, RESPONSE, evidence_by_version

COMMAND = "python -m tests.reference.coverage"
PAGE = Path(__file__).parents[2] / "docs" / "operators.md"
MARKER = "<!-- Everything below is generated. -->\n"


def _table(*rows: list[str]) -> str:
    header, *body = (f"| {' | '.join(row)} |" for row in rows)
    return "\n".join([header, "|---" * len(rows[0]) + "|", *body])


def _cases(domain: str, ops: list[str]) -> str:
    # An excluded case never counts as a pass, so that the page does not depend on the machine.
    cases = [case for case in outcomes() if case.operator in {(domain, op) for op in ops}]
    return f"{sum(not case.problem and not case.exclusion for case in cases)}/{len(cases)}" if cases else ""


def _standard() -> str:
    kinds = FORMULA, RESPONSE, NOTHING_TO_ROUND
    families: dict[str, dict[str, str | None]] = defaultdict(dict)
    for (op, version), kind in evidence_by_version().items():
        # The newest version comes first, and speaks for the operator.
        families[version.function.__module__.rpartition(".")[2]].setdefault(op, kind)
    rows = [
        [
            family,
            *(", ".join(op for op in sorted(ops) if ops[op] == kind) for kind in kinds),
            _cases("", list(ops)),
        ]
        for family, ops in sorted(families.items())
    ]
    return _table(["File", *kinds, "Cases"], *rows)


def _other_domains() -> str:
    names = {domain: sorted(op for d, op in OPERATORS if d == domain) for domain in (ML, MICROSOFT)}
    rows = [[domain, ", ".join(ops), _cases(domain, ops)] for domain, ops in names.items()]
    return _table(["Domain", "Operators", "Cases"], *rows)


def _exclusions() -> str:
    rows = [[str(sum(case.exclusion == why for case in outcomes())), why] for why in EXCLUSIONS.values()]
    return _table(["Cases", "Reason"], *rows)


def tables() -> str:
    return (
        f"### Standard operators\n\n{_standard()}\n\n"
        f"### Other domains\n\n{_other_domains()}\n\n"
        f"### Excluded conformance cases\n\n{_exclusions()}\n"
    )


def _summary() -> str:
    passed = [case for case in outcomes() if not case.problem]
    by_runtime = sum(case.onnxruntime_passes for case in outcomes())
    by_both = sum(case.onnxruntime_passes for case in passed)
    return (
        f"onnx {onnx.__version__} has {len(outcomes())} node conformance cases up to opset {NEWEST_OPSET}, "
        f"and the reference passes {len(passed)}.\nOf the {by_runtime} that onnxruntime "
        f"{onnxruntime.__version__} passes, it passes {by_both} ({by_both / by_runtime:.1%})."
    )


if __name__ == "__main__":
    written = PAGE.read_text().partition(MARKER)[0]
    PAGE.write_text(f"{written}{MARKER}\n{_summary()}\n\n{tables()}")
