"""ONNX Runtime's fusions of products, convolutions and activations, taken apart again."""

from collections.abc import Sequence
from typing import Any

from qnnconv.frontend.builder import OpBuilder, register
from qnnconv.graph import Tensor
from qnnconv.graph import functions as fn

Maybe = Tensor | None

# The attributes that each activation takes, in the order in which fused ops list their values.
ACTIVATIONS = {
    **dict.fromkeys(("Relu", "Sigmoid", "Tanh", "HardSwish", "Softplus", "Softsign"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
    "Clip": ("min", "max"),
}


def total(first: Tensor, *others: Maybe) -> Tensor:
    """The sum of the terms that the node has."""
    return sum((x for x in others if x is not None), first)


class FusedBuilder(OpBuilder):
    def on_image(self, op: str, x: Tensor, *others: Maybe, channels_last: int = 0, **attributes: Any) -> Tensor:
        """Build a standard op on an image that may be NHWC."""
        if not channels_last:
            return self.call(op, x, *others, **attributes)
        return self.model.channels_last(self.call(op, self.model.channels_first(x), *others, **attributes))

    def activate(self, x: Tensor, activation: str, **attributes: Any) -> Tensor:
        self.require(not activation or activation in ACTIVATIONS, f"the activation {activation!r} is not built")
        return self.call(activation, x, **attributes) if activation else x


@register("FusedConv", "NhwcFusedConv", domain="com.microsoft")
class FusedConvBuilder(FusedBuilder):
    def build(
        self, x: Tensor, w: Tensor, bias: Maybe = None, skip: Maybe = None, *,
        activation: str = "", activation_params: Sequence[float] = (), **attributes: Any,
    ) -> Tensor:  # fmt: skip
        y = self.on_image("Conv", x, w, bias, channels_last=self.node.op_type == "NhwcFusedConv", **attributes)
        return self.activate(
            total(y, skip), activation, **dict(zip(ACTIVATIONS.get(activation, ()), activation_params))
        )


@register("NhwcConv", domain="com.microsoft")
class NhwcConvBuilder(FusedBuilder):
    def build(self, x: Tensor, w: Tensor, bias: Maybe = None, **attributes: Any) -> Tensor:
        return self.on_image("Conv", x, self.model.channels_first(w), bias, channels_last=True, **attributes)


@register("NhwcMaxPool", domain="com.microsoft")
class NhwcMaxPoolBuilder(FusedBuilder):
    def build(self, x: Tensor, **attributes: Any) -> Tensor:
        return self.on_image("MaxPool", x, channels_last=True, **attributes)


@register("FusedGemm", domain="com.microsoft")
class FusedGemmBuilder(FusedBuilder):
    def build(self, a: Tensor, b: Tensor, c: Maybe = None, *, activation: str = "", **attributes: Any) -> Tensor:
        own = {key: attributes.pop(key) for key in list(attributes) if key.startswith("activation_")}
        y = self.call("Gemm", a, b, c, **attributes)
        return self.activate(y, activation, **{key.removeprefix("activation_"): value for key, value in own.items()})


@register("FusedMatMul", "TransposeMatMul", domain="com.microsoft")
class FusedMatMulBuilder(OpBuilder):
    def build(
        self, a: Tensor, b: Tensor, *,
        alpha: float = 1, transA: int = 0, transB: int = 0, transBatchA: int = 0, transBatchB: int = 0,
    ) -> Tensor:  # fmt: skip
        def arranged(x: Tensor, batch_second: int, transposed: int) -> Tensor:
            x = fn.move_axis(x, 0, -2) if batch_second else x
            return fn.move_axis(x, -1, -2) if transposed and x.rank > 1 else x

        return fn.matmul(arranged(a, transBatchA, transA), arranged(b, transBatchB, transB)) * alpha


@register("Gelu", "BiasGelu", "FastGelu", domain="com.microsoft")
class BiasGeluBuilder(OpBuilder):
    def build(self, x: Tensor, bias: Maybe = None) -> Tensor:
        return self.call("Gelu", total(x, bias), approximate="tanh" if self.node.op_type == "FastGelu" else "none")


@register("GemmFastGelu", domain="com.microsoft")
class GemmFastGeluBuilder(OpBuilder):
    def build(self, x: Tensor, w: Tensor, bias: Maybe = None) -> Tensor:
        return self.call("Gelu", total(fn.matmul(x, w), bias), approximate="tanh")


@register("QuickGelu", domain="com.microsoft")
class QuickGeluBuilder(OpBuilder):
    def build(self, x: Tensor, *, alpha: float = 1.702) -> Tensor:
        return self.call("Swish", x, alpha=alpha)


@register("BiasSplitGelu", domain="com.microsoft")
class BiasSplitGeluBuilder(OpBuilder):
    def build(self, x: Tensor, bias: Tensor) -> Tensor:
        value, gate = fn.split(x + bias, -1, [x.shape[-1] // 2] * 2)
        return value * gate.apply("Gelu")


@register("BiasAdd", domain="com.microsoft")
class BiasAddBuilder(OpBuilder):
    def build(self, x: Tensor, bias: Tensor, skip: Tensor) -> Tensor:
        return x + bias + skip
