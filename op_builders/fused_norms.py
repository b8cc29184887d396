"""ONNX Runtime's norms, each fused with what comes before or after it."""

import numpy as np

from op_builders.fused import FusedBuilder, Maybe, total
from qnnconv.frontend.builder import OpBuilder, register
from qnnconv.graph import Tensor
from qnnconv.graph import functions as fn


@register("SkipLayerNormalization", domain="com.microsoft")
class SkipLayerNormalizationBuilder(OpBuilder):
    def build(
        self, x: Tensor, skip: Tensor, gain: Tensor, beta: Maybe = None, bias: Maybe = None, *, epsilon: float = 1e-12
    ) -> tuple[Maybe, ...]:
        x = total(x, bias, skip)
        if self.wants(1) or self.wants(2):
            return *self.call("LayerNormalization", x, gain, beta, outputs=3, epsilon=epsilon), x
        return total(fn.normalise("LayerNorm", x, epsilon) * gain, beta), None, None, x


@register("SkipSimplifiedLayerNormalization", domain="com.microsoft")
class SkipSimplifiedLayerNormalizationBuilder(OpBuilder):
    def build(
        self, x: Tensor, skip: Tensor, gain: Tensor, bias: Maybe = None, *, epsilon: float = 1e-12
    ) -> tuple[Maybe, ...]:
        x = total(x, bias, skip)
        y, inverse_rms = self.call("RMSNormalization", x, gain, outputs=1 + self.wants(2), epsilon=epsilon)
        mean = self.model.constant(np.zeros((*x.shape[:-1], 1)), np.float32) if self.wants(1) else None
        return y, mean, inverse_rms, x


@register("EmbedLayerNormalization", domain="com.microsoft")
class EmbedLayerNormalizationBuilder(OpBuilder):
    def build(
        self, ids: Tensor, segment_ids: Maybe, words: Tensor, places: Tensor, segments: Maybe, gain: Tensor,
        beta: Tensor, mask: Maybe = None, at: Maybe = None, *, epsilon: float = 1e-12, mask_index_type: int = 0,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        x = fn.take(words, ids, 0) + fn.take(places, range(ids.shape[1]) if at is None else at, 0)
        if segments is not None and segment_ids is not None:
            x = x + fn.take(segments, segment_ids, 0)
        counted = fn.full(ids, ids.shape, 0) if mask is None else mask.apply("Equal", 1).cast(np.int32)
        return fn.normalise("LayerNorm", x, epsilon) * gain + beta, fn.reduce("ReduceSum", counted, [1], keep=False), x


@register("GroupNorm", "SkipGroupNorm", domain="com.microsoft")
class GroupNormBuilder(FusedBuilder):
    def build(
        self, x: Tensor, gain: Tensor, beta: Tensor, skip: Maybe = None, bias: Maybe = None, *,
        groups: int, activation: int, epsilon: float = 1e-5, channels_last: int = 1,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        self.require(channels_last or skip is bias is None, "a skip or bias needs channels_last")
        x = total(x, bias, fn.unsqueeze(skip, [1, 2]) if skip is not None and skip.rank == 2 else skip)
        affine = gain.cast(x.dtype), beta.cast(x.dtype)
        y = self.on_image(
            "GroupNormalization", x, *affine, channels_last=channels_last, num_groups=groups, epsilon=epsilon
        )
        return y * y.apply("Sigmoid") if activation else y, x


@register("GatedRMSNorm", domain="com.microsoft")
class GatedRMSNormBuilder(OpBuilder):
    def build(
        self, x: Tensor, gain: Tensor, gate: Tensor, *, activation: str = "silu", epsilon: float = 1e-5
    ) -> Tensor:
        y = (fn.normalise("RmsNorm", x.reshape((*x.shape[:-1], -1, gain.size)), epsilon) * gain).reshape(x.shape)
        return y * (gate.apply("Sigmoid") if activation == "sigmoid" else gate * gate.apply("Sigmoid"))
