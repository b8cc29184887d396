"""ONNX Runtime's ops over weights that are quantized in blocks and packed into bytes."""

import math

import numpy as np

from op_builders.fused import total
from op_builders.quantize_linear import UINT8, dequantize, weights_from_codes
from qnnconv.frontend.builder import OpBuilder, register
from qnnconv.graph import Array, Tensor
from qnnconv.graph import functions as fn


def _unpacked(packed: Array, bits: int) -> Array:
    """Each byte's codes along the last axis, the low bits first."""
    parts = [packed >> shift & (2**bits - 1) for shift in range(0, 8, bits)]
    return np.stack(parts, -1).reshape(*packed.shape[:-1], -1)


@register("MatMulNBits", domain="com.microsoft")
class MatMulNBitsBuilder(OpBuilder):
    """Constant weights of 2, 4 or 8 bits."""

    def build(
        self, x: Tensor, packed: Tensor, scales: Tensor, zero_points: Tensor | None = None,
        groups: Tensor | None = None, bias: Tensor | None = None, *,
        K: int, N: int, block_size: int, bits: int = 4, accuracy_level: int = 0,
    ) -> Tensor:  # fmt: skip
        self.require(bits in (2, 4, 8), f"its weights have {bits} bits, and only 2, 4 and 8 are defined")
        blocks = -(-K // block_size)
        fits = packed.size * 8 == N * blocks * block_size * bits and scales.size == N * blocks
        self.require(fits, f"its weights and scales do not fit K={K}, N={N} and blocks of {block_size}")
        self.require(packed.is_constant, "its weights are only known at run time")
        if zero_points is None:
            zero = np.full((1, blocks), 2 ** (bits - 1))
        elif zero_points.dtype == UINT8:
            zero = _unpacked(zero_points.value.reshape(N, -1), bits)[:, :blocks]
        else:
            zero = zero_points.value.reshape(N, blocks)
        owners = np.arange(0, K, math.gcd(K, block_size)) // block_size if groups is None else groups.value[:K]
        codes = self.model.graph.lazy_constant(
            (N, K), UINT8, lambda: _unpacked(packed.value.reshape(N, -1), bits)[:, :K]
        )
        w = weights_from_codes(codes, scales.value.reshape(N, blocks)[:, owners], zero[:, owners], x.dtype, bits)
        return total(fn.matmul(x, w.transpose((1, 0))), bias)


@register("GatherBlockQuantized", domain="com.microsoft")
class GatherBlockQuantizedBuilder(OpBuilder):
    """A constant table, which the binary holds in fp16."""

    def build(
        self, table: Tensor, indices: Tensor, scales: Tensor, zero_points: Tensor | None = None, *,
        gather_axis: int = 0, quantize_axis: int = 1, block_size: int = 128, bits: int = 4,
    ) -> Tensor:  # fmt: skip
        if table.dtype == UINT8:
            self.require(bits in (2, 4, 8), f"its table has {bits} bits, and only 2, 4 and 8 are defined")
            packed, shape = table, (*table.shape[:-1], table.shape[-1] * 8 // bits)
            table = self.model.graph.lazy_constant(shape, UINT8, lambda: _unpacked(packed.value, bits))
            given = None if zero_points is None else _unpacked(zero_points.value, bits)[..., : scales.shape[-1]]
            zero_points = self.model.constant(2 ** (bits - 1) if given is None else given, UINT8)
        real = dequantize(table, scales, zero_points, quantize_axis, block_size, scales.dtype)
        return self.call("Gather", real, indices, axis=gather_axis)
