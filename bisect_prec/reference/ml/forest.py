"""Decision trees as flat tables, walked one level at a time for all rows and trees together."""

from dataclasses import dataclass

import numpy as np

from bisect_prec.errors import Unsupported
from bisect_prec.reference.registry import Array

# Whether each kind of split holds for a feature that is below, at or above its threshold, or is NaN.
# The order is that of TreeEnsemble's mode numbers.
SPLITS = {
    "BRANCH_LEQ": (True, True, False, False),
    "BRANCH_LT": (True, False, False, False),
    "BRANCH_GTE": (False, True, True, False),
    "BRANCH_GT": (False, False, True, False),
    "BRANCH_EQ": (False, True, False, False),
    "BRANCH_NEQ": (True, False, True, True),
    "BRANCH_MEMBER": (False, True, False, False),
}
MEMBER = list(SPLITS).index("BRANCH_MEMBER")
_AT, _NAN = 1, 3

# Rows are taken in blocks of about this many (row, tree, target) triples, to bound memory.
_BLOCK = 1 << 18


def successor_table(modes: Array, thresholds: Array, missing_is_true: Array, if_true: Array, if_false: Array) -> Array:
    """Each split's next step for the four cases of SPLITS."""
    holds = np.array(list(SPLITS.values()))[modes]
    unordered = np.isnan(thresholds) & (modes != MEMBER)
    holds[unordered] = holds[unordered, _NAN, None]
    if missing_is_true.size:
        holds[:, _NAN] |= missing_is_true != 0
    return np.where(holds, if_true[:, None], if_false[:, None])


@dataclass(frozen=True)
class Memberships:
    """The sets of the splits that test membership."""

    tested: Array  # by split
    categories: Array  # sorted
    pairs: Array  # split * len(categories) + category, for each member

    def contain(self, splits: Array, values: Array) -> Array:
        nearest = np.minimum(np.searchsorted(self.categories, values), len(self.categories) - 1)
        listed = np.isin(splits * len(self.categories) + nearest, self.pairs)
        return listed & (self.categories[nearest] == values)


@dataclass(frozen=True)
class Forest:
    """A step is the index of a split, or ~k for leaf k. Leaf k casts the votes from vote_starts[k] on."""

    roots: Array
    features: Array
    thresholds: Array
    successors: Array
    vote_starts: Array
    vote_targets: Array
    vote_weights: Array
    targets: int
    memberships: Memberships | None = None

    def aggregate(self, rows: Array, function: str) -> tuple[Array, Array]:
        """The score of each row and target (zero without votes), and whether any tree voted for it."""
        if function not in ("SUM", "AVERAGE", "MIN", "MAX"):
            raise Unsupported(f"aggregate_function {function}")
        if self.features.size and not 0 <= self.features.min() <= self.features.max() < rows.shape[1]:
            raise IndexError(f"the trees read feature {self.features.max()} of {rows.shape[1]}")
        scores = np.zeros((len(rows), self.targets))
        voted = np.zeros(scores.shape, bool)
        height = max(1, _BLOCK // (len(self.roots) * self.targets))
        for start in range(0, len(rows), height):
            block = slice(start, start + height)
            cells, weights = self._votes(self._leaves(rows[block]))
            totals = scores[block].reshape(-1)
            voted[block].reshape(-1)[cells] = True
            if function in ("SUM", "AVERAGE"):
                totals[:] = np.bincount(cells, weights, len(totals))
            else:
                totals[cells] = weights
                (np.minimum if function == "MIN" else np.maximum).at(totals, cells, weights)
        return scores / len(self.roots) if function == "AVERAGE" else scores, voted

    def _leaves(self, rows: Array) -> Array:
        """The leaf that each row reaches in each tree, row by row."""
        steps = np.tile(self.roots, len(rows))
        row_starts = np.repeat(np.arange(len(rows)) * rows.shape[1], len(self.roots))
        flat_rows, successors = rows.ravel(), self.successors.ravel()
        walking = np.flatnonzero(steps >= 0)
        for _ in range(len(self.features) + 1):
            if not walking.size:
                return ~steps
            splits = steps[walking]
            values = flat_rows[row_starts[walking] + self.features[splits]]
            thresholds = self.thresholds[splits]
            cases = np.add(values >= thresholds, values > thresholds, dtype=np.int8)
            if self.memberships:
                tested = self.memberships.tested[splits]
                cases[tested] = _AT * self.memberships.contain(splits[tested], values[tested])
            cases[np.isnan(values)] = _NAN
            steps[walking] = following = successors[4 * splits + cases]
            walking = walking[following >= 0]
        raise ValueError("a tree has a cycle")

    def _votes(self, leaves: Array) -> tuple[Array, Array]:
        """Each vote's place in a flat table of rows by targets, and its weight."""
        starts = self.vote_starts[leaves]
        counts = self.vote_starts[leaves + 1] - starts
        votes = np.repeat(starts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())
        rows = np.repeat(np.arange(len(leaves)) // len(self.roots), counts)
        return rows * self.targets + self.vote_targets[votes], self.vote_weights[votes]
