"""Convolutions."""

from collections.abc import Sequence
from typing import Any

from op_builders.windows import Window
from qnnconv.frontend.builder import OpBuilder, register
from qnnconv.graph import Tensor
from qnnconv.graph import functions as fn


class ConvolutionBuilder(OpBuilder):
    """What Conv and ConvTranspose share: the checks, the layout, and a 1-D signal as an image of one row."""

    def window(self, x: Tensor, w: Tensor, kernel_shape: Sequence[int] = (), **attributes: Any) -> Window:
        self.require(3 <= x.rank <= 5, f"its input has shape {list(x.shape)}, and only 1 to 3 spatial axes are built")
        fits = w.rank == x.rank and tuple(kernel_shape) in ((), w.shape[2:])
        self.require(fits, f"weights of shape {list(w.shape)} do not fit its input or its kernel_shape")
        return Window.from_onnx(x.shape[2:], w.shape[2:], **attributes)

    def slide(self, x: Tensor, w: Tensor, bias: Tensor | None, window: Window, group: int) -> Tensor:
        self.require(group > 0 and w.shape[0] % group == 0, f"weights {list(w.shape)} do not make {group} groups")
        if x.rank == 3:
            return fn.squeeze(self.slide(fn.unsqueeze(x, [2]), fn.unsqueeze(w, [2]), bias, window.as_2d(), group), [2])
        return self.model.channels_first(self.convolve(self.model.channels_last(x), w, bias, window, group))

    def convolve(self, pixels: Tensor, w: Tensor, bias: Tensor | None, window: Window, group: int) -> Tensor:
        raise NotImplementedError


@register("Conv")
class ConvBuilder(ConvolutionBuilder):
    """1-D, 2-D or 3-D."""

    def build(self, x: Tensor, w: Tensor, bias: Tensor | None = None, *, group: int = 1, **attributes: Any) -> Tensor:
        return self.slide(x, w, bias, self.window(x, w, **attributes), group)

    def convolve(self, pixels: Tensor, w: Tensor, bias: Tensor | None, window: Window, group: int) -> Tensor:
        return window.convolve(pixels, w.transpose((*range(2, w.rank), 1, 0)), bias, group)
