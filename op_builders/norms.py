"""Normalisations."""

from qnnconv.frontend.builder import OpBuilder, register
from qnnconv.graph import Tensor
from qnnconv.graph import functions as fn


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
        self,
        x: Tensor,
        gain: Tensor,
        bias: Tensor | None = None,
        *,
        axis: int = -1,
        epsilon: float = 1e-5,
        stash_type: int = 1,
    ) -> Tensor:
        rows = x.reshape((*x.shape[: fn.axis_of(x, axis)], -1))
        y = fn.normalise("LayerNorm", rows, epsilon).reshape(x.shape) * gain
        return y if bias is None else y + bias
