import numpy as np
import pytest

from .single_node import Call

COUNT = 20_000
like = np.zeros(COUNT)

# Each call, with the mean and the standard deviation of its draws.
DRAWS = [
    (Call("RandomNormal", shape=[COUNT], mean=3.0, scale=0.3), 3, 0.3),
    (Call("RandomNormalLike", like, mean=-1.0, scale=2.0), -1, 2),
    (Call("RandomUniform", shape=[COUNT], low=1.0, high=4.0), 2.5, 0.75**0.5),
    (Call("RandomUniformLike", like), 0.5, 12**-0.5),
    (Call("Bernoulli", like + 0.2), 0.2, 0.4),
    (Call("Multinomial", [[0, -np.inf, np.log(4)]], sample_size=COUNT), 1.6, 0.8),
    (Call("Dropout", like + 1, 0.75, True), 1, 3**0.5),
]


@pytest.mark.parametrize(("call", "mean", "deviation"), DRAWS, ids=[call.op for call, _, _ in DRAWS])
def test_draws_repeat_fit_in_float32_and_follow_their_distribution(call, mean, deviation):
    (draw,) = call.reference()
    np.testing.assert_array_equal(draw, call.reference()[0])
    np.testing.assert_array_equal(draw, draw.astype(np.float32))
    assert draw.mean() == pytest.approx(mean, abs=0.03 * deviation)
    assert draw.std() == pytest.approx(deviation, rel=0.03)


def test_a_uniform_draw_never_rounds_up_to_its_open_end():
    (draw,) = Call("RandomUniform", shape=[100], low=2.0**24, high=2.0**24 + 4).reference()
    assert set(draw) == {2.0**24, 2.0**24 + 2}


def test_the_dropout_mask_marks_what_was_kept():
    y, mask = Call("Dropout", like + 1, 0.5, True, outputs=2).reference()
    np.testing.assert_array_equal(y, 2.0 * mask)
