"""Transposed convolutions."""

from typing import Any

from op_builders.windows import Window
from qnnconv.frontend.builder import OpBuilder, register
from qnnconv.graph import Tensor
from qnnconv.graph import functions as fn


@register("ConvTranspose")
class ConvTransposeBuilder(OpBuilder):
    def build(
        self,
        x: Tensor,
        w: Tensor,
        bias: Tensor | None = None,
        *,
        group: int = 1,
        kernel_shape: Any = None,
        **attributes: Any,
    ) -> Tensor:
        window = Window.from_onnx(x.shape[2:], w.shape[2:], **attributes)
        self.require(x.rank == 4 and group == 1 and max(window.dilation) == 1, "only the plain 2-D form is built")
        bias = fn.full(x, w.shape[1:2], 0) if bias is None else bias
        pixels, filters = self.model.channels_last(x), w.transpose((2, 3, 0, 1))
        return self.model.channels_first(
            pixels.apply("TransposeConv2d", filters, bias, stride=window.stride, pad_amount=window.pads)
        )
