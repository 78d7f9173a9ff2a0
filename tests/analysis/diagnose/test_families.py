import pytest

from tests.analysis.diagnose.families import FAMILIES, NOISY, draw
from tests.benchmarks.diagnosis import is_right, miss, said_of

# The seed also picks the verdict and the wrapper.
DRAWS = [(name, seed % 7) for seed, name in enumerate([*FAMILIES, *NOISY])]
ONCE_MISSED = [
    pytest.param("repeated_doubling", 7, id="each_step_of_a_chaotic_stretch_has_its_own_magnifier"),
    pytest.param("near_a_known_value", 3, id="another_iteration_holds_the_worst_element"),
    pytest.param("large_product", 5, id="a_harmless_flip_under_a_tight_tolerance"),
    pytest.param("finite_difference+log_of_one_plus", 0, id="a_later_fault_has_a_larger_gain"),
    pytest.param("tiny_squares+squares_in_a_kernel", 1, id="the_cure_of_an_underflow_leaves_a_later_kernel_alone"),
]


@pytest.mark.parametrize(("name", "seed"), [*DRAWS, ("several", 0), *ONCE_MISSED])
def test_the_planted_faults_are_found_and_the_control_passes(name, seed):
    for example in draw(name, seed):
        said = said_of(example)
        assert is_right(example, *said), miss(example, *said)
