"""DequantizePacked: GGUF's block formats."""

import math
from collections.abc import Callable

import numpy as np

from op_builders.pack import digits_of
from qnnconv.errors import Refusal
from qnnconv.frontend.builder import OpBuilder, register
from qnnconv.frontend.standard import fold_with_onnx
from qnnconv.frontend.weights import element_type
from qnnconv.graph import Array, Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.types import FLOAT32, FP16_MAX, INT32

BLOCK = 32
IQ4_LEVELS = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113])
FP4_LEVELS = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


# These take a row of bytes for each block.
def _look_up(table: Array, indices: Tensor) -> Tensor:
    return fn.take(indices.graph.constant(table, FLOAT32), indices, 0)


def _half(blocks: Tensor, at: int) -> Tensor:
    every_half = np.nan_to_num(np.arange(2**16, dtype=np.uint16).view(np.float16))
    return _look_up(every_half, fn.slice_axis(blocks, 1, at, at + 1) + fn.slice_axis(blocks, 1, at + 1, at + 2) * 256)


def _nibbles(blocks: Tensor) -> Tensor:
    pairs = fn.slice_axis(blocks, 1, -BLOCK // 2, None)
    return fn.concat([pairs - pairs / 16 * 16, pairs / 16], 1)


def _five_bits(blocks: Tensor) -> Tensor:
    return _nibbles(blocks) + digits_of(fn.slice_axis(blocks, 1, -20, -16), 2, 8) * 16


def _signed_bytes(blocks: Tensor) -> Tensor:
    codes = fn.slice_axis(blocks, 1, -BLOCK, None)
    return (codes - codes / 128 * 256).cast(FLOAT32)


def _power_of_two(blocks: Tensor) -> Tensor:
    return _look_up(np.minimum(2.0 ** np.arange(-127, 129), FP16_MAX), fn.slice_axis(blocks, 1, 0, 1))


# Each format's bytes per block, and its values.
FORMATS: dict[str, tuple[int, Callable[[Tensor], Tensor]]] = {
    "gguf:q4_0": (18, lambda b: (_nibbles(b) - 8).cast(FLOAT32) * _half(b, 0)),
    "gguf:q4_1": (20, lambda b: _nibbles(b).cast(FLOAT32) * _half(b, 0) + _half(b, 2)),
    "gguf:q5_0": (22, lambda b: (_five_bits(b) - 16).cast(FLOAT32) * _half(b, 0)),
    "gguf:q5_1": (24, lambda b: _five_bits(b).cast(FLOAT32) * _half(b, 0) + _half(b, 2)),
    "gguf:q8_0": (34, lambda b: _signed_bytes(b) * _half(b, 0)),
    "gguf:q8_1": (36, lambda b: _signed_bytes(b) * _half(b, 0)),
    "gguf:iq4_nl": (18, lambda b: _look_up(IQ4_LEVELS, _nibbles(b)) * _half(b, 0)),
    "gguf:mxfp4": (17, lambda b: _look_up(FP4_LEVELS, _nibbles(b)) * _power_of_two(b)),
}


@register("DequantizePacked")
class DequantizePackedBuilder(OpBuilder):
    """Constant bytes in any format, which become fp16 weights. At run time, the formats with blocks of 32."""

    def build(self, payload: Tensor, *, format: str, shape: list[int], output_dtype: int = 1) -> Tensor:
        if format not in FORMATS:
            return self._decode_with_onnx(payload, format)
        size, decode = FORMATS[format]
        fits = shape[-1] % BLOCK == 0 and payload.size * BLOCK == math.prod(shape) * size
        self.require(fits, f"{payload.size} bytes of {format} do not make the shape {shape}")
        return decode(payload.cast(INT32).reshape((-1, size))).reshape(shape).cast(element_type(output_dtype))

    def _decode_with_onnx(self, payload: Tensor, format: str) -> Tensor:
        self.require(payload.is_constant, f"{format} can only be decoded from constant bytes")
        if not (decoded := fold_with_onnx(self.model, self.node, self.scope.opsets, [payload])):
            raise Refusal(f"its bytes are not valid {format}, or the installed onnx package lacks that format")
        return decoded[0]
