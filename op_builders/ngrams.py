"""TfIdfVectorizer: counting n-grams of integers."""

import functools
import itertools
from collections.abc import Iterable

import numpy as np

from op_builders.scatter import scatter
from qnnconv.frontend.builder import OpBuilder, register
from qnnconv.graph import Array, Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.types import FLOAT32, INT32


@register("TfIdfVectorizer")
class TfIdfVectorizerBuilder(OpBuilder):
    """Of integers, not of strings."""

    def build(
        self,
        x: Tensor,
        *,
        min_gram_length: int,
        max_gram_length: int,
        max_skip_count: int,
        mode: str,
        ngram_counts: list[int],
        ngram_indexes: list[int],
        pool_int64s: list[int] | None = None,
        pool_strings: list[str] | None = None,
        weights: list[float] | None = None,
    ) -> Tensor:
        self.require(not pool_strings, "it reads strings, which the HTP has no type for", "Use --cpu-fallback")
        pool, texts, found = np.array(pool_int64s or [], np.int64), x.reshape((-1, x.shape[-1], 1)), []
        for length, (first, stop) in enumerate(itertools.pairwise([*ngram_counts, pool.size]), 1):
            skips = range(max_skip_count + 1 if length > 1 else 1)
            is_counted = min_gram_length <= length <= max_gram_length
            found.append(_count(texts, pool[first:stop].reshape(-1, length), skips if is_counted else ()))
        counts = fn.concat(found, 1)
        scores = (counts.apply("Min", 1) if mode == "IDF" else counts).cast(FLOAT32)
        scores = scores * np.array(weights) if weights and mode != "TF" else scores
        empty = fn.full(scores, (max(ngram_indexes) + 1, texts.shape[0]), 0)
        y = scatter(empty, 1, self.model.constant(ngram_indexes), scores.transpose((1, 0)), "add")
        return y.transpose((1, 0)).reshape((*x.shape[:-1], -1))


def _count(texts: Tensor, grams: Array, skips: Iterable[int]) -> Tensor:
    """How often each n-gram occurs in each text, over all the numbers of items skipped between its own."""
    total = fn.broadcast_to(texts.graph.constant(0, INT32), (texts.shape[0], len(grams)))
    for step in (skip + 1 for skip in skips):
        if (starts := texts.shape[1] - (grams.shape[1] - 1) * step) <= 0:
            break
        items = (fn.slice_axis(texts, 1, at * step, at * step + starts) for at in range(grams.shape[1]))
        matches = functools.reduce(Tensor.__and__, (x.apply("Equal", wanted) for x, wanted in zip(items, grams.T)))
        total = total + fn.reduce("ReduceSum", matches.cast(INT32), [1], keep=False)
    return total
