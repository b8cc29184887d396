"""The standard Attention op, and the op that updates its cache."""

import functools
import math
import operator

from op_builders.heads import additive_mask, after_past, attend, join_heads, per_batch, positions, split_heads
from qnnconv.frontend.builder import OpBuilder, register
from qnnconv.graph import Tensor
from qnnconv.graph import functions as fn


@register("Attention")
class AttentionBuilder(OpBuilder):
    def build(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None,
        past_k: Tensor | None = None, past_v: Tensor | None = None, lengths: Tensor | None = None, *,
        q_num_heads: int = 0, kv_num_heads: int = 0, scale: float | None = None, softcap: float = 0,
        is_causal: int = 0, left_window_size: int = -1, right_window_size: int = -1,
        qk_matmul_output_mode: int = 0, softmax_precision: int = 0,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        queries = split_heads(q, q_num_heads)
        k, v = after_past(past_k, split_heads(k, kv_num_heads)), after_past(past_v, split_heads(v, kv_num_heads))
        query_at, key_at = positions(q, queries.shape[2], 2), positions(q, k.shape[2], 3)
        limits = [] if lengths is None else [key_at < per_batch(lengths)]
        if past_k is not None:
            query_at = query_at + past_k.shape[2]
        elif lengths is not None:
            query_at = query_at + (per_batch(lengths) - queries.shape[2])
        if is_causal or right_window_size >= 0:
            limits.append(key_at <= query_at + (0 if is_causal else right_window_size))
        if left_window_size >= 0:
            limits.append(key_at >= query_at - left_window_size)

        bias = None
        if mask is not None and mask.dtype == bool:
            limits.append(fn.pad_axis(mask, -1, 0, k.shape[2] - mask.shape[-1]))
        elif mask is not None:
            bias = fn.pad_axis(mask.cast(q.dtype), -1, 0, k.shape[2] - mask.shape[-1], -math.inf)
        if limits:
            visible = functools.reduce(operator.and_, limits)
            bias = additive_mask(q, visible) if bias is None else fn.where(visible, bias, -math.inf)
        steps = attend(queries, k, v, bias, scale=scale, softcap=softcap)

        if bias is not None:  # a query that sees no key gives zeros
            blind = fn.reduce("ReduceMax", bias, [-1]).apply("Equal", -math.inf)
            if blind.scalar != 0:
                weights, values = (fn.where(blind, 0, x) for x in (steps.weights, steps.values))
                steps = steps._replace(weights=weights, values=values)
        return steps.values if q.rank == 4 else join_heads(steps.values), k, v, steps[:4][qk_matmul_output_mode]
