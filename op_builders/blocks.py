"""Ops that trade blocks of pixels for channels."""

import math
from typing import Any

import numpy as np

from op_builders.windows import Window
from qnnconv.frontend.builder import OpBuilder, register
from qnnconv.graph import Tensor
from qnnconv.graph.ops.network import window_positions


@register("DepthToSpace")
class DepthToSpaceBuilder(OpBuilder):
    def build(self, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
        (batch, channels, height, width), block = x.shape, (blocksize, blocksize)
        self.require(mode in ("DCR", "CRD"), f"mode {mode!r} is unknown")
        self.require(channels % blocksize**2 == 0, f"{channels} channels do not make blocks of {blocksize}")
        if x.is_float:
            op = "DepthToSpace" if mode == "DCR" else "PixelShuffle"
            return self.model.channels_first(self.model.channels_last(x).apply(op, block_size=block))
        if mode == "DCR":
            blocks = x.reshape((batch, *block, -1, height, width)).transpose((0, 3, 4, 1, 5, 2))
        else:
            blocks = x.reshape((batch, -1, *block, height, width)).transpose((0, 1, 4, 2, 5, 3))
        return blocks.reshape((batch, -1, height * blocksize, width * blocksize))


@register("SpaceToDepth")
class SpaceToDepthBuilder(OpBuilder):
    def build(self, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
        batch, channels, height, width = x.shape
        self.require(mode in ("DCR", "CRD"), f"mode {mode!r} is unknown")
        self.require(height % blocksize == width % blocksize == 0, f"{height}×{width} is no multiple of {blocksize}")
        if x.is_float and mode == "DCR":
            pixels = self.model.channels_last(x).apply("SpaceToDepth", block_size=(blocksize, blocksize))
            return self.model.channels_first(pixels)
        down, across = height // blocksize, width // blocksize
        blocks = x.reshape((batch, channels, down, blocksize, across, blocksize))
        order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
        return blocks.transpose(order).reshape((batch, -1, down, across))


@register("Col2Im")
class Col2ImBuilder(OpBuilder):
    """Floats, in up to 3 spatial axes. The image and block shapes must be constant."""

    def build(self, x: Tensor, image_shape: Tensor, block_shape: Tensor, **attributes: Any) -> Tensor:
        self.require(x.is_float, f"it is built for floats, not for {x.dtype}")
        image, block = tuple(self.ints(image_shape, "image shape")), self.ints(block_shape, "block shape")
        window, taps = Window.from_onnx(image, block, **attributes), math.prod(block)
        stops = window_positions((1, *image, 1), *window)
        left_over = [
            (size + sum(pads) - span) % step
            for size, pads, span, step in zip(image, window.pads, window.spans, window.stride)
        ]
        one_tap_each = self.model.constant(np.eye(taps).reshape(taps, 1, *block), x.dtype)
        planes = x.reshape((x.shape[0] * x.shape[1] // taps, taps, *stops))
        y = self.call("ConvTranspose", planes, one_tap_each, output_padding=left_over, **attributes)
        return y.reshape((x.shape[0], -1, *image))
