"""ONNX Runtime's attention op for decoders."""

from typing import Any

import numpy as np

from op_builders.fused import Maybe
from op_builders.heads import additive_mask, after_past, attend, join_heads, per_batch, positions, split_heads
from op_builders.rotary import rotate
from qnnconv.errors import Refusal
from qnnconv.frontend.builder import OpBuilder, register
from qnnconv.graph import Tensor
from qnnconv.graph import functions as fn


@register("GroupQueryAttention", domain="com.microsoft")
class GroupQueryAttentionBuilder(OpBuilder):
    """The cache holds floats and the whole sequence: no quantized or sliding cache, and no qk_output."""

    def build(
        self, q: Tensor, k: Maybe, v: Maybe, past_k: Maybe, past_v: Maybe, last_index: Tensor, total: Tensor,
        cos: Maybe = None, sin: Maybe = None, position_ids: Maybe = None, bias: Maybe = None, sinks: Maybe = None,
        k_scale: Maybe = None, v_scale: Maybe = None, q_gain: Maybe = None, k_gain: Maybe = None, counts: Maybe = None,
        *, num_heads: int, kv_num_heads: int, scale: float = 0, softcap: float = 0, smooth_softmax: int = 0,
        causal: int = 1, local_window_size: int = -1, do_rotary: int = 0, rotary_interleaved: int = 0,
        qk_norm_epsilon: float = 1e-6, q_norm_epsilon: float = 0, k_norm_epsilon: float = 0, **unbuilt: Any,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        asked = [name for name, value in unbuilt.items() if value not in (0, "NONE")]
        self.require(not asked, f"{', '.join(asked)} is not built", "Export the model with a plain float cache")
        if k is None or v is None:
            depth = q.shape[2] // (num_heads + 2 * kv_num_heads)
            q, k, v = fn.split(q, 2, [heads * depth for heads in (num_heads, kv_num_heads, kv_num_heads)])
        q, k, v = split_heads(q, num_heads), split_heads(k, kv_num_heads), split_heads(v, kv_num_heads)
        if q_gain is not None and k_gain is not None:
            q = fn.normalise("RmsNorm", q, q_norm_epsilon or qk_norm_epsilon) * q_gain
            k = fn.normalise("RmsNorm", k, k_norm_epsilon or qk_norm_epsilon) * k_gain

        tokens, cached = q.shape[2], 0 if past_k is None else past_k.shape[2]
        self.require(k.shape[2] in (0, tokens), f"it has {tokens} new queries but {k.shape[2]} new keys")
        end = per_batch(last_index) + 1
        start = fn.clip(end - (tokens if counts is None else per_batch(counts)), 0, float("inf"))
        start = start if cached else start.graph.constant([[[[0]]]], start.dtype)
        query_at = start + positions(q, tokens, 2)
        if do_rotary:
            if cos is None or sin is None:
                raise Refusal("the node is not valid: do_rotary needs cos_cache and sin_cache")
            at = query_at.reshape((-1, tokens)) if position_ids is None else position_ids
            at = at if counts is None else at.apply("Min", cos.shape[0] - 1)  # padding may run past the tables
            q, k = (rotate(x, cos, sin, at, rotary_interleaved) if x.size else x for x in (q, k))

        capacity = self.capacity(total, cached, tokens)
        self.expect(last_index, tokens - 1, min(int(total.scalar or capacity), cached + tokens) - 1)
        if past_k is None or past_v is None or not k.size:
            kept = (k, v) if past_k is None or past_v is None else (past_k, past_v)
            present_k, present_v = (fn.pad_axis(x, 2, 0, capacity - x.shape[2]) for x in kept)
        else:
            present_k, present_v = write_cache(past_k, k, start, capacity), write_cache(past_v, v, start, capacity)

        if bias is None and k.size and not start.is_constant:
            # Reading the past beside the new tokens leaves the cache's update to those who want it as an output.
            slot = positions(q, cached, 3)
            key_at = fn.concat([fn.where(slot < start, slot, end), start + positions(q, tokens, 3)], 3)
            k, v = after_past(past_k, k), after_past(past_v, v)
        else:
            k, v, key_at = present_k, present_v, positions(q, capacity, 3)
            bias = None if bias is None else fn.pad_axis(bias, 3, 0, capacity - bias.shape[3])
        visible = key_at < end
        if causal and tokens > 1:
            visible = visible & (key_at <= query_at)
        if 0 < local_window_size < capacity:
            visible = visible & ((key_at > query_at - local_window_size) | (key_at >= end - local_window_size))
        if sinks is None and smooth_softmax == 1:
            sinks = fn.full(q, [1], 0)
        steps = attend(q, k, v, bias, additive_mask(q, visible), scale=scale, softcap=softcap, sinks=sinks)
        return join_heads(steps.values), present_k, present_v

    def capacity(self, total: Tensor, cached: int, tokens: int) -> int:
        """The length of the present cache: that of the past one if the two share a buffer, else the total length."""
        if not total.is_constant:
            if not cached or not self.wants(1):
                return cached + tokens
            for output in self.model.source.proto.graph.output:
                dims = output.type.tensor_type.shape.dim
                if output.name == self.node.output[1] and len(dims) == 4 and dims[2].dim_value:
                    return dims[2].dim_value
        return max(cached, *self.ints(total, "total_sequence_length"))


def write_cache(past: Tensor, new: Tensor, start: Tensor, capacity: int) -> Tensor:
    """The first `start` [batch, 1, 1, 1] tokens of `past`, then those of `new`, then zeros."""
    if start.scalar is not None:
        joined = fn.concat([fn.slice_axis(past, 2, 0, int(start.scalar)), new], 2)
        return fn.pad_axis(joined, 2, 0, capacity - joined.shape[2])
    token = np.arange(capacity).reshape(-1, 1) - start
    placed = fn.matmul(token.apply("Equal", np.arange(new.shape[2])).cast(new.dtype), new)
    return fn.where(token < 0, fn.pad_axis(past, 2, 0, capacity - past.shape[2]), placed)
