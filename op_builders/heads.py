"""What all attention ops share. Queries, keys and values are [batch, heads, tokens, depth]."""

import math
from typing import NamedTuple

import numpy as np

from qnnconv.graph import Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.ops.definition import require


class Attended(NamedTuple):
    """The steps of an attention, in the order of ONNX's qk_matmul_output_mode, and its result."""

    scores: Tensor
    capped: Tensor
    masked: Tensor
    weights: Tensor
    values: Tensor


def split_heads(x: Tensor, heads: int) -> Tensor:
    """From [batch, tokens, heads * depth]. A tensor that has its heads already is left alone."""
    if x.rank == 4:
        return x
    require(x.rank == 3 and heads > 0 and x.shape[2] % heads == 0, f"shape {list(x.shape)} does not hold {heads} heads")
    return x.reshape((*x.shape[:2], heads, x.shape[2] // heads)).transpose((0, 2, 1, 3))


def join_heads(x: Tensor) -> Tensor:
    batch, heads, tokens, depth = x.shape
    return x.transpose((0, 2, 1, 3)).reshape((batch, tokens, heads * depth))


def after_past(past: Tensor | None, new: Tensor) -> Tensor:
    return new if past is None else fn.concat([past, new], 2)


def positions(like: Tensor, count: int, axis: int) -> Tensor:
    """0, 1, 2... along one axis of the scores: 2 for queries, 3 for keys."""
    return like.graph.constant(np.arange(count).reshape([-1 if each == axis else 1 for each in range(4)]), np.int32)


def per_batch(counts: Tensor) -> Tensor:
    return counts.cast(np.int32).reshape((-1, 1, 1, 1))


def additive_mask(like: Tensor, visible: Tensor, hidden_value: float = -math.inf) -> Tensor:
    return fn.where(visible, like.graph.constant(0, like.dtype), hidden_value)


def attend(
    q: Tensor, k: Tensor, v: Tensor, *masks: Tensor | None,
    scale: float | None = None, softcap: float = 0, sinks: Tensor | None = None,
) -> Attended:  # fmt: skip
    """`masks` are added to the scores. `sinks` holds, for each head, one more score that takes its share of weight."""
    heads = q.shape[1]
    scores = fn.matmul(q, _repeat_heads(k, heads).transpose((0, 1, 3, 2))) * (scale or q.shape[3] ** -0.5)
    capped = (scores * (1 / softcap)).apply("Tanh") * softcap if softcap else scores
    given = [mask for mask in masks if mask is not None]
    masked = capped + sum(given[1:], given[0]) if given else capped
    require(masked.shape == scores.shape, f"its mask does not fit scores of shape {list(scores.shape)}")
    if sinks is None:
        weights = masked.apply("Softmax")
    else:
        column = fn.broadcast_to(sinks.reshape((1, -1, 1, 1)), (*scores.shape[:3], 1))
        weights = fn.slice_axis(fn.concat([masked, column], 3).apply("Softmax"), 3, 0, -1)
    return Attended(scores, capped, masked, weights, fn.matmul(weights, _repeat_heads(v, heads)))


def _repeat_heads(x: Tensor, heads: int) -> Tensor:
    require(heads % x.shape[1] == 0, f"{heads} query heads cannot share {x.shape[1]} key heads")
    return fn.tile(fn.unsqueeze(x, [2]), (1, 1, heads // x.shape[1], 1, 1)).reshape((x.shape[0], heads, *x.shape[2:]))
