"""Convolutions."""

from typing import Any

from op_builders.windows import Window
from qnnconv.frontend.builder import OpBuilder, register
from qnnconv.graph import Tensor
from qnnconv.graph import functions as fn


@register("Conv")
class ConvBuilder(OpBuilder):
    """1-D, 2-D or 3-D."""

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
        if x.rank == 3:
            y = self.convolve(fn.unsqueeze(x, [2]), fn.unsqueeze(w, [2]), bias, window.as_2d(), group)
            return fn.squeeze(y, [2])
        return self.convolve(x, w, bias, window, group)

    def convolve(self, x: Tensor, w: Tensor, bias: Tensor | None, window: Window, group: int) -> Tensor:
        pixels, filters = self.model.channels_last(x), w.transpose((*range(2, w.rank), 1, 0))
        y = fn.conv(
            pixels, filters, bias, stride=window.stride, pads=window.pads, dilation=window.dilation, group=group
        )
        return self.model.channels_first(y)
