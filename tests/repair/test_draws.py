"""Nudged copies of the data stay inputs that the model was made for."""

import numpy as np

from bisect_prec.api import open_analysis
from bisect_prec.repair.draws import Draw, nudged
from bisect_prec.settings import Settings
from tests.models import normal, parse


def test_only_tokens_change_places_and_only_under_their_mask():
    model = parse(
        """g (int64[2, 8] ids, int64[2, 8] mask, int64[2, 8] positions, int64[2, 8] counts) => (float[2, 8, 4] y) {
            words = Gather(table, ids)  places = Gather(table, positions)  both = Add(words, places)
            live = Mul(mask, counts)  real = Cast<to = 1>(live)  column = Unsqueeze(real, axis)  y = Mul(both, column)
        }""",
        table=normal(20, 4),
        axis=np.array([2]),
    )
    ids = np.array([[9, 3, 7, 1, 12, 5, 18, 2], [4, 11, 6, 15, 8, 0, 0, 0]])
    feeds = {"ids": ids, "mask": np.sign(ids), "positions": np.tile(np.arange(8), (2, 1)), "counts": ids * 3}
    (draw,) = nudged(Draw(open_analysis(model, feeds, Settings()).cases), [0]).draws
    moved = draw.head[0].batch.feeds
    assert [name for name in feeds if not np.array_equal(moved[name], feeds[name])] == ["ids"]
    assert np.array_equal(np.sort(moved["ids"]), np.sort(ids)) and np.array_equal(np.sign(moved["ids"]), feeds["mask"])
