"""Fourier transforms, as products with constant matrices. Complex numbers are pairs along the last axis."""

import math

import numpy as np

from qnnconv.frontend.builder import OpBuilder, register
from qnnconv.graph import Array, Tensor
from qnnconv.graph import functions as fn

MAX_TRANSFORM = 4096


class FourierBuilder(OpBuilder):
    def matrix(self, x: Tensor, length: int, inputs: int, outputs: int, inverse: bool = False) -> Tensor:
        """[inputs, parts of x, outputs, 2]"""
        self.require(x.shape[-1] in (1, 2), f"the last axis of {list(x.shape)} must hold a real or a complex number")
        reason = f"its length is {length}, and the limit is {MAX_TRANSFORM}"
        self.require(0 < length <= MAX_TRANSFORM, reason, "Keep it on the CPU with --cpu-nodes")

        def compute() -> Array:
            turns = np.exp(np.arange(length) * (2j if inverse else -2j) * math.pi / length).astype(np.complex64)
            table = turns[np.outer(np.arange(inputs), np.arange(outputs)) % length] / (length if inverse else 1)
            return np.stack([table, table * 1j][: x.shape[-1]], 1)[..., None].view(np.float32)

        return self.model.graph.lazy_constant((inputs, x.shape[-1], outputs, 2), x.dtype, compute)


@register("DFT")
class DFTBuilder(FourierBuilder):
    """The length and axis must be constant, and the length at most 4096."""

    def build(
        self, x: Tensor, dft_length: Tensor | None = None, axis: Tensor | int | None = None, *,
        inverse: int = 0, onesided: int = 0,
    ) -> Tensor:  # fmt: skip
        if isinstance(axis, Tensor):
            (axis,) = self.ints(axis, "axis")
        axis = fn.axis_of(x, (1 if self.opset < 20 else -2) if axis is None else axis)
        self.require(axis < x.rank - 1, "its axis is that of the real and imaginary parts")
        to_real = inverse and onesided
        length = 2 * (x.shape[axis] - 1) if to_real else x.shape[axis]
        if dft_length is not None:
            (length,) = self.ints(dft_length, "length")
        half = length // 2 + 1
        inputs = min(x.shape[axis], half if to_real else length)
        matrix = self.matrix(x, length, inputs, half if onesided and not inverse else length, bool(inverse))
        if to_real:  # a bin stands for its mirror image too, unless it is its own
            copies = np.where(2 * np.arange(inputs) % length, 2, 1)
            matrix = fn.slice_axis(matrix, 3, 0, 1) * copies.reshape(-1, 1, 1, 1)
        signals = fn.move_axis(fn.slice_axis(x, axis, 0, inputs), axis, -2)
        width = inputs * x.shape[-1]
        y = fn.matmul(signals.reshape((-1, width)), matrix.reshape((width, -1)))
        return fn.move_axis(y.reshape(signals.shape[:-2] + matrix.shape[2:]), -2, axis)


@register("STFT")
class STFTBuilder(FourierBuilder):
    """The step and the frame length must be constant, and the length at most 4096."""

    def build(
        self, x: Tensor, frame_step: Tensor, window: Tensor | None = None, frame_length: Tensor | None = None, *,
        onesided: int = 1,
    ) -> Tensor:  # fmt: skip
        x = fn.unsqueeze(x, [2]) if x.rank == 2 else x
        (batch, samples, parts), (step,) = x.shape, self.ints(frame_step, "step")
        length = samples if window is None else window.size
        if frame_length is not None:
            (length,) = self.ints(frame_length, "frame length")
        self.require(
            step > 0 and length <= samples, f"frames of {length} in steps of {step} do not fit {samples} samples"
        )
        matrix = self.matrix(x, length, length, length // 2 + 1 if onesided else length)
        matrix = matrix if window is None else matrix * window.reshape((length, 1, 1, 1))
        # With each step's samples as the channels of one pixel, the frames are a short convolution.
        frames, taps = (samples - length) // step + 1, math.ceil(length / step)
        pixels = fn.pad_axis(x, 1, 0, (frames + taps - 1) * step - samples).reshape((batch, 1, -1, step * parts))
        filters = fn.pad_axis(matrix, 0, 0, taps * step - length).reshape((1, taps, step * parts, -1))
        return fn.conv(pixels, filters).reshape((batch, frames, -1, 2))
