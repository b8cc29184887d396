"""The sliding window that convolutions and pools share."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

from qnnconv.graph import Shape
from qnnconv.graph.ops.movement import Pads


class Window(NamedTuple):
    size: Shape
    stride: Shape
    pads: Pads
    dilation: Shape

    @classmethod
    def from_onnx(
        cls, image: Shape, kernel_shape: Sequence[int], auto_pad: str = "NOTSET",
        strides: Sequence[int] = (), pads: Sequence[int] = (), dilations: Sequence[int] = (),
    ) -> Self:  # fmt: skip
        rank = len(image)
        stride, dilation = tuple(strides or (1,) * rank), tuple(dilations or (1,) * rank)
        amounts = tuple(zip(pads[:rank], pads[rank:])) if pads and auto_pad != "VALID" else ((0, 0),) * rank
        if auto_pad.startswith("SAME"):
            axes = zip(image, kernel_shape, stride, dilation, strict=True)
            totals = [
                max((math.ceil(n / step) - 1) * step + (taps - 1) * gap + 1 - n, 0) for n, taps, step, gap in axes
            ]
            amounts = tuple((t // 2, t - t // 2) if auto_pad == "SAME_UPPER" else (t - t // 2, t // 2) for t in totals)
        return cls(tuple(kernel_shape), stride, amounts, dilation)

    def as_2d(self) -> "Window":
        """A 1-D window, over an image that is one pixel high."""
        return Window((1, *self.size), (1, *self.stride), ((0, 0), *self.pads), (1, *self.dilation))
