"""Transposed convolutions."""

from collections.abc import Sequence
from typing import Any

from op_builders.conv import ConvolutionBuilder
from op_builders.windows import Window, split_padding
from qnnconv.frontend.builder import register
from qnnconv.graph import Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.convolutions import transposed_by_phases


@register("ConvTranspose")
class ConvTransposeBuilder(ConvolutionBuilder):
    """1-D, 2-D or 3-D."""

    def build(
        self, x: Tensor, w: Tensor, bias: Tensor | None = None, *, group: int = 1, auto_pad: str = "NOTSET",
        output_padding: Sequence[int] = (), output_shape: Sequence[int] = (), **attributes: Any,
    ) -> Tensor:  # fmt: skip
        window = self.window(x, w, auto_pad=auto_pad, **attributes)
        self.require(x.shape[1] == w.shape[0], f"the input has {x.shape[1]} channels, the weights {w.shape[0]}")
        image, pads = x.shape[2:], []
        for axis, (size, step, span) in enumerate(zip(image, window.stride, window.spans)):
            reach = (size - 1) * step + span
            whole = reach + (output_padding[axis] if output_padding else 0)
            before, after = split_padding(whole - size * step, auto_pad) if "SAME" in auto_pad else window.pads[axis]
            length = whole - before - after
            if output_shape:
                length = output_shape[axis - len(image)]
                before, _ = split_padding(whole - length, auto_pad)
            self.require(length > 0, f"its output would have the length {length} along axis {axis + 2}")
            pads.append((before, reach - before - length))  # negative where the output runs on, with only the bias
        return self.slide(x, w, bias, window._replace(pads=tuple(pads)), group)

    def convolve(self, pixels: Tensor, w: Tensor, bias: Tensor | None, window: Window, group: int) -> Tensor:
        if group == 1:
            filters = w.transpose((*range(2, w.rank), 0, 1))
        else:
            grouped = w.reshape((group, -1, *w.shape[1:])).transpose((*range(3, w.rank + 1), 1, 0, 2))
            filters = grouped.reshape((*window.size, -1, group * w.shape[1]))
        bias = fn.full(pixels, filters.shape[-1:], 0) if bias is None else bias
        if w.rank == 4 and group == 1 and window.spans == window.size and min(map(min, window.pads)) >= 0:
            return pixels.apply("TransposeConv2d", filters, bias, stride=window.stride, pad_amount=window.pads)
        return transposed_by_phases(pixels, filters, bias, window.stride, window.pads, window.dilation, group)
