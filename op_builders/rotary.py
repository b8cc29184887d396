"""Rotary position embeddings."""

import numpy as np

from op_builders.heads import join_heads, split_heads
from qnnconv.frontend.builder import OpBuilder, register
from qnnconv.graph import Tensor
from qnnconv.graph import functions as fn


def rotate(x: Tensor, cos: Tensor, sin: Tensor, at: Tensor | None, interleaved: int, width: int = 0) -> Tensor:
    """Turn pairs of the first `width` channels of [batch, heads, tokens, depth].

    The angles are rows `at` [batch, tokens] of the tables, or else the tables are [batch, tokens, pairs] already.
    """
    pairs = width // 2 or cos.shape[-1]
    cos, sin = (fn.slice_axis(table, -1, 0, pairs) for table in (cos, sin))
    cos, sin = (fn.unsqueeze(table if at is None else fn.take(table, at, 0), [1]) for table in (cos, sin))
    turned, kept = fn.split(x, 3, [2 * pairs, x.shape[3] - 2 * pairs])
    if interleaved:
        quarter_turn = x.graph.constant(np.kron(np.eye(pairs), [[0, 1], [-1, 0]]), x.dtype)
        cos, sin = (fn.take(table, [channel // 2 for channel in range(2 * pairs)], 3) for table in (cos, sin))
        return fn.concat([turned * cos + fn.matmul(turned, quarter_turn) * sin, kept], 3)
    first, second = fn.split(turned, 3, [pairs, pairs])
    return fn.concat([first * cos - second * sin, second * cos + first * sin, kept], 3)


@register("RotaryEmbedding")
class RotaryEmbeddingBuilder(OpBuilder):
    def build(
        self, x: Tensor, cos: Tensor, sin: Tensor, at: Tensor | None = None, *,
        interleaved: int = 0, num_heads: int = 0, rotary_embedding_dim: int = 0,
    ) -> Tensor:  # fmt: skip
        y = rotate(split_heads(x, num_heads), cos, sin, at, interleaved, rotary_embedding_dim)
        return y if x.rank == 4 else join_heads(y)


@register("RotaryEmbedding", domain="com.microsoft")
class ContribRotaryEmbeddingBuilder(OpBuilder):
    """No packed batches, and no scale."""

    def build(
        self, x: Tensor, at: Tensor, cos: Tensor, sin: Tensor, *, interleaved: int = 0, num_heads: int = 0,
        rotary_embedding_dim: int = 0, is_packed_batching: int = 0, scale: float = 1,
    ) -> Tensor:  # fmt: skip
        self.require(not is_packed_batching and scale == 1, "is_packed_batching and scale are not built")
        if at.rank < 2:  # the first token's position
            at = at.reshape((1, 1)) + np.arange(x.shape[-2])
        heads = num_heads or x.shape[-1] // (2 * cos.shape[-1])
        return self.call(
            "RotaryEmbedding", x, cos, sin, at,
            interleaved=interleaved, num_heads=heads, rotary_embedding_dim=rotary_embedding_dim,
        )  # fmt: skip
