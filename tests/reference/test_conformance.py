import onnx
import pytest

from . import coverage
from .conformance import EXCLUSIONS, outcomes

pytestmark = pytest.mark.slow


def test_every_failing_case_has_a_reason():
    assert {case.name: case.problem for case in outcomes() if case.problem and not case.exclusion} == {}


def test_98_percent_pass_among_those_that_onnxruntime_passes():
    cases = [case for case in outcomes() if case.onnxruntime_passes]
    assert len(cases) > 1000
    assert sum(case.problem is None for case in cases) >= 0.98 * len(cases)


documented_onnx = pytest.mark.skipif(
    f"onnx {onnx.__version__}" not in coverage.PAGE.read_text(), reason="another onnx has other cases"
)


@documented_onnx
def test_no_reason_is_left_over():
    assert {case.exclusion for case in outcomes() if case.problem} >= set(EXCLUSIONS.values())


@documented_onnx
def test_the_coverage_page_is_current():
    assert coverage.tables() in coverage.PAGE.read_text(), f"run: {coverage.COMMAND}"
