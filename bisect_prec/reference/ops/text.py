"""The one text operator with a float result. The others have nothing to round."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from bisect_prec.reference.registry import Array, operator

Gram = tuple[Any, ...]


@operator("TfIdfVectorizer")
def tfidf_vectorizer(
    x: Array,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: str,
    ngram_counts: list[int],
    ngram_indexes: list[int],
    pool_int64s: list[int] | None = None,
    pool_strings: list[str] | None = None,
    weights: list[float] | None = None,
    cache: dict[str, Any],
) -> Array:
    if "vocabulary" not in cache:
        cache["vocabulary"] = _vocabulary(pool_strings or pool_int64s or [], ngram_counts)
    vocabulary = cache["vocabulary"]
    rows = np.atleast_2d(x).tolist()
    y = np.zeros((len(rows), max(ngram_indexes) + 1))
    for result, tokens in zip(y, rows, strict=True):
        grams = _grams(tokens, range(min_gram_length, max_gram_length + 1), max_skip_count)
        for entry, count in Counter(vocabulary[gram] for gram in grams if gram in vocabulary).items():
            weight = weights[entry] if weights and mode != "TF" else 1
            result[ngram_indexes[entry]] += weight * (1 if mode == "IDF" else count)
    return y if x.ndim == 2 else y[0]


def _vocabulary(pool: Sequence[Any], starts: list[int]) -> dict[Gram, int]:
    """Each n-gram's rank in the pool, which lists all 1-grams, then all 2-grams, and so on."""
    grams = [
        tuple(pool[i : i + length])
        for length, (start, end) in enumerate(pairwise([*starts, len(pool)]), 1)
        for i in range(start, end, length)
    ]
    return {gram: entry for entry, gram in enumerate(grams)}


def _grams(tokens: list[Any], lengths: range, max_skip: int) -> Iterator[Gram]:
    for length in lengths:
        # A single token has nothing to skip, and counts once.
        for stride in range(1, max_skip + 2 if length > 1 else 2):
            yield from zip(*(tokens[i * stride :] for i in range(length)), strict=False)
