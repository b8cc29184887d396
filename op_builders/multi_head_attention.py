"""ONNX Runtime's fused attention ops for encoders and older decoders."""

from collections.abc import Sequence

from op_builders.fused import Maybe
from op_builders.heads import (
    Attended,
    additive_mask,
    after_past,
    attend,
    join_heads,
    per_batch,
    positions,
    split_heads,
)
from qnnconv.frontend.builder import OpBuilder, register
from qnnconv.graph import Tensor
from qnnconv.graph import functions as fn

SHARED_BUFFER_CURE = "Export the model without past_present_share_buffer, or with GroupQueryAttention"


class FusedAttentionBuilder(OpBuilder):
    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, padding: Maybe, bias: Maybe, past_length: int,
        scale: float = 0, unidirectional: int = 0, mask_filter_value: float = -10000,
    ) -> Attended:  # fmt: skip
        masks, key_at = [bias], positions(q, k.shape[2], 3)
        if padding is not None:
            masks.append(additive_mask(q, self.unpadded(padding, key_at, q.shape[0]), mask_filter_value))
        if unidirectional and q.shape[2] > 1:
            masks.append(additive_mask(q, key_at <= positions(q, q.shape[2], 2) + past_length))
        return attend(q, k, v, *masks, scale=scale)

    def unpadded(self, padding: Tensor, key_at: Tensor, batch: int) -> Tensor:
        """From flags for each key, or from each sequence's end and perhaps its start."""
        if padding.rank in (2, 3):
            return fn.unsqueeze(padding > 0, range(1, 5 - padding.rank))
        self.require(padding.shape in ((batch,), (2 * batch,)), f"a mask of shape {list(padding.shape)} is not built")
        visible = key_at < per_batch(fn.slice_axis(padding, 0, 0, batch))
        if padding.size == batch:
            return visible
        return visible & (key_at >= per_batch(fn.slice_axis(padding, 0, batch, None)))


@register("Attention", domain="com.microsoft")
class ProjectedAttentionBuilder(FusedAttentionBuilder):
    """No rotary embedding, no shared cache buffer, and no 4-D mask."""

    def build(
        self, x: Tensor, w: Tensor, b: Maybe = None, padding: Maybe = None, past: Maybe = None, bias: Maybe = None,
        past_sequence_length: Maybe = None, *, num_heads: int, qkv_hidden_sizes: Sequence[int] = (),
        scale: float = 0, unidirectional: int = 0, mask_filter_value: float = -10000,
        do_rotary: int = 0, rotary_embedding_dim: int = 0, past_present_share_buffer: int = 0,
    ) -> tuple[Tensor, Maybe]:  # fmt: skip
        self.require(not do_rotary, "do_rotary is not built", "Export the model with a RotaryEmbedding node")
        self.require(not past_present_share_buffer, "a shared cache buffer is not built", SHARED_BUFFER_CURE)
        sizes = qkv_hidden_sizes or [w.shape[1] // 3] * 3
        parts = [fn.matmul(x, part) for part in fn.split(w, 1, sizes)]
        if b is not None:
            parts = [part + offset for part, offset in zip(parts, fn.split(b, 0, sizes))]
        q, k, v = (split_heads(part, num_heads) for part in parts)
        if past is not None:
            past_k, past_v = (fn.squeeze(half, [0]) for half in fn.split(past, 0, [1, 1]))
            k, v = after_past(past_k, k), after_past(past_v, v)
        steps = self.attend(q, k, v, padding, bias, k.shape[2] - q.shape[2], scale, unidirectional, mask_filter_value)
        present = fn.concat([fn.unsqueeze(k, [0]), fn.unsqueeze(v, [0])], 0) if self.wants(1) else None
        return join_heads(steps.values), present


@register("MultiHeadAttention", domain="com.microsoft")
class MultiHeadAttentionBuilder(FusedAttentionBuilder):
    """No shared cache buffer, and no beams."""

    def build(
        self, q: Tensor, k: Maybe = None, v: Maybe = None, b: Maybe = None, padding: Maybe = None, bias: Maybe = None,
        past_k: Maybe = None, past_v: Maybe = None, past_sequence_length: Maybe = None, beams: Maybe = None, *,
        num_heads: int, scale: float = 0, unidirectional: int = 0, mask_filter_value: float = -10000,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        self.require(past_sequence_length is beams is None, "a shared cache buffer is not built", SHARED_BUFFER_CURE)
        parts = [each for x in (q, k, v) if x is not None for each in (_unpack(x) if x.rank == 5 else [x])]
        if b is not None:  # keys and values that have their heads already come from a cache, and hold their bias
            width = parts[0].shape[2]
            offsets = fn.split(b, 0, [width, width, b.size - 2 * width])
            parts = [part + offset if part.rank == 3 else part for part, offset in zip(parts, offsets)]
        q, k, v = (split_heads(part, num_heads) for part in parts)
        k, v = after_past(past_k, k), after_past(past_v, v)
        past_length = 0 if past_k is None else past_k.shape[2]
        steps = self.attend(q, k, v, padding, bias, past_length, scale, unidirectional, mask_filter_value)
        return join_heads(steps.values), k, v, steps.masked


def _unpack(packed: Tensor) -> list[Tensor]:
    """From [batch, tokens, heads, parts, depth]."""
    return [part.reshape((*packed.shape[:2], -1)) for part in fn.split(packed, 3, [1] * packed.shape[3])]
