"""Normalisations. All that take a variance go through LayerNorm or RmsNorm, whose squares cannot overflow."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from qnnconv.frontend.builder import OpBuilder, register
from qnnconv.graph import Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.types import FP16_SMALLEST_NORMAL
from qnnconv.passes.canonicalize.norms import NEGLIGIBLE_EPSILON, normalise_over


def normalise_groups(x: Tensor, groups: int, gain: Tensor, bias: Tensor, epsilon: float) -> Tensor:
    """Channels first. The gain and bias are for each channel or for each group."""
    y = fn.normalise("LayerNorm", x.reshape((x.shape[0], groups, -1)), epsilon)
    if gain.size != x.shape[1]:
        return (y * gain.reshape((-1, 1)) + bias.reshape((-1, 1))).reshape(x.shape)
    shape = (-1,) + (1,) * (x.rank - 2)
    return y.reshape(x.shape) * gain.reshape(shape) + bias.reshape(shape)


def scaled_to_peak(x: Tensor, axes: Iterable[int]) -> tuple[Tensor, Tensor]:
    """`x` within ±1, so that its powers neither overflow nor all vanish, and what it was divided by."""
    peak = fn.reduce("ReduceMax", x.apply("Abs"), axes).apply("Max", FP16_SMALLEST_NORMAL)
    root = peak.apply("Sqrt")  # the HTP gives zero for a divisor above 16384
    return x / root / root, peak


@register("BatchNormalization")
class BatchNormalizationBuilder(OpBuilder):
    """Inference only."""

    def build(
        self, x: Tensor, gain: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, *,
        epsilon: float = 1e-5, momentum: float = 0.9, spatial: int = 1, training_mode: int = 0,
    ) -> Tensor:  # fmt: skip
        self.require(not training_mode, "it is in training mode", "Export the model in evaluation mode")
        scale = gain * (variance + epsilon).apply("Rsqrt")
        shape = scale.shape + (1,) * (x.rank - 1 - scale.rank)
        return x * scale.reshape(shape) + (bias - mean * scale).reshape(shape)


@register("LayerNormalization")
class LayerNormalizationBuilder(OpBuilder):
    def build(
        self, x: Tensor, gain: Tensor, bias: Tensor | None = None, *,
        axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        axes = range(fn.axis_of(x, axis), x.rank)
        y = normalise_over("LayerNorm", x, axes, epsilon) * gain
        y = y if bias is None else y + bias
        if not (self.wants(1) or self.wants(2)):
            return (y,)
        mean = fn.reduce("ReduceMean", x, axes)
        return y, mean.cast(np.float32), _inverse_rms(x - mean, axes, epsilon)


@register("RMSNormalization", "SimplifiedLayerNormalization")
class RMSNormalizationBuilder(OpBuilder):
    def build(
        self, x: Tensor, gain: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
    ) -> tuple[Tensor, Tensor | None]:
        axes = range(fn.axis_of(x, axis), x.rank)
        y = normalise_over("RmsNorm", x, axes, epsilon).cast(gain.dtype) * gain
        return y, _inverse_rms(x, axes, epsilon) if self.wants(1) else None


def _inverse_rms(x: Tensor, axes: Sequence[int], epsilon: float) -> Tensor:
    return (fn.reduce("ReduceMean", x * x, axes) + epsilon).apply("Rsqrt").cast(np.float32)


@register("InstanceNormalization")
class InstanceNormalizationBuilder(OpBuilder):
    def build(self, x: Tensor, gain: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
        return normalise_groups(x, x.shape[1], gain, bias, epsilon)


@register("GroupNormalization")
class GroupNormalizationBuilder(OpBuilder):
    def build(
        self, x: Tensor, gain: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
    ) -> Tensor:
        self.require(x.shape[1] % num_groups == 0, f"{x.shape[1]} channels do not make {num_groups} groups")
        return normalise_groups(x, num_groups, gain, bias, epsilon)


@register("MeanVarianceNormalization")
class MeanVarianceNormalizationBuilder(OpBuilder):
    def build(self, x: Tensor, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9) -> Tensor:
        axes = axes or range(x.rank)
        y = normalise_over("LayerNorm", x, axes, NEGLIGIBLE_EPSILON)
        if epsilon < 1e-8:  # below anything that fp16 holds
            return y
        centred = x - fn.reduce("ReduceMean", x, axes)
        deviation = fn.reduce("ReduceMean", centred * y, axes)  # with no square taken
        return centred / (deviation + epsilon)


@register("LpNormalization")
class LpNormalizationBuilder(OpBuilder):
    def build(self, x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
        self.require(p in (1, 2), f"p is {p}, and ONNX defines only 1 and 2")
        if p == 2:
            return normalise_over("RmsNorm", x, [axis], NEGLIGIBLE_EPSILON) * x.shape[axis] ** -0.5
        scaled, _ = scaled_to_peak(x, [axis])
        return scaled / fn.reduce("ReduceSum", scaled.apply("Abs"), [axis]).apply("Max", FP16_SMALLEST_NORMAL)


@register("LRN")
class LRNBuilder(OpBuilder):
    def build(self, x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1) -> Tensor:
        pixels, channels = self.model.channels_last(x), np.arange(x.shape[1])
        distance = channels[:, None] - channels
        neighbours = self.model.constant((distance >= -((size - 1) // 2)) & (distance <= size // 2), x.dtype)
        scaled = pixels * math.sqrt(alpha / size)  # before squaring, to stay in range
        return self.model.channels_first(pixels * (fn.matmul(scaled * scaled, neighbours) + bias).apply("Pow", -beta))
