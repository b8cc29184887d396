"""The sliding window that convolutions and pools share."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from qnnconv.graph import Array, Shape, Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.ops.definition import require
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
        size, stride, dilation = tuple(kernel_shape), tuple(strides or (1,) * rank), tuple(dilations or (1,) * rank)
        require(rank > 0, "its input has no spatial axis")
        fits = len(size) == len(stride) == len(dilation) == rank and len(pads) in (0, 2 * rank)
        require(fits, f"its kernel, strides, pads and dilations do not all fit {rank} spatial axes")
        require(min(*size, *stride, *dilation) > 0, "its kernel sizes, strides and dilations must be positive")
        require(min(pads, default=0) >= 0, f"its pads {list(pads)} must not be negative")
        require(auto_pad in ("", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"), f"auto_pad {auto_pad!r} is unknown")
        amounts = tuple(zip(pads[:rank], pads[rank:])) if pads and auto_pad != "VALID" else ((0, 0),) * rank
        window = cls(size, stride, amounts, dilation)
        if not auto_pad.startswith("SAME"):
            return window
        totals = [(math.ceil(n / step) - 1) * step + span - n for n, step, span in zip(image, stride, window.spans)]
        return window._replace(pads=tuple(split_padding(total, auto_pad) for total in totals))

    @property
    def spans(self) -> Shape:
        """How many pixels the dilated window covers along each axis."""
        return tuple((taps - 1) * gap + 1 for taps, gap in zip(self.size, self.dilation))

    def convolve(self, pixels: Tensor, filters: Tensor, bias: Tensor | None, group: int) -> Tensor:
        return fn.conv(pixels, filters, bias, stride=self.stride, pads=self.pads, dilation=self.dilation, group=group)

    def as_2d(self) -> "Window":
        """A 1-D window, over an image that is one pixel high."""
        return Window((1, *self.size), (1, *self.stride), ((0, 0), *self.pads), (1, *self.dilation))


class Sweep(NamedTuple):
    """A pool's window along one axis of `size` pixels."""

    size: int
    taps: int = 1
    step: int = 1
    gap: int = 1
    before: int = 0
    after: int = 0
    ceil_mode: int = 0

    @property
    def places(self) -> Array:
        """The pixel under each tap at each stop, [stops, taps]. Those of the padding are out of range."""
        room = self.before + self.size + self.after - (self.taps - 1) * self.gap - 1
        stops = room // self.step + 1
        if self.ceil_mode:  # but no window starts beyond the last pixel
            stops = math.ceil(room / self.step) + 1
            stops -= (stops - 1) * self.step >= self.before + self.size
        require(stops > 0, f"its window is larger than the padded input, of {self.size} pixels")
        return np.arange(stops)[:, None] * self.step + np.arange(self.taps) * self.gap - self.before

    @property
    def inside(self) -> Array:
        return (self.places >= 0) & (self.places < self.size)

    @property
    def nearest_places(self) -> Array:
        """With each tap in the padding moved to the nearest tap that is not."""
        places, inside = self.places, self.inside
        require(inside.any(1).all(), "one of its windows holds nothing but padding")
        first = np.where(inside, places, self.size).min(1, keepdims=True)
        return np.clip(places, first, np.where(inside, places, 0).max(1, keepdims=True))

    @property
    def pads(self) -> tuple[int, int]:
        """With what ceil_mode adds."""
        return self.before, max(self.after, int(self.places[-1, -1]) + 1 - self.size)


def split_padding(total: int, auto_pad: str) -> tuple[int, int]:
    less, more = max(total, 0) // 2, (max(total, 0) + 1) // 2
    return (less, more) if auto_pad == "SAME_UPPER" else (more, less)
