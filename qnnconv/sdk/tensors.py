"""A lowered graph's tensors as the SDK takes them."""

import base64
from collections.abc import Sequence
from typing import Any

import numpy as np

from qnnconv.graph import Array, DType, Shape, Tensor
from qnnconv.graph.encoding import Encoding
from qnnconv.sdk.datatypes import type_code
from qnnconv.sdk.messages import INPUT, NATIVE, OUTPUT, STATIC

STRIP = 64  # columns that are transposed at a time
LIMIT_UNIT = 2.0**16  # with which fp16 holds limits up to those of int32


def describe_tensor(tensor: Tensor) -> dict[str, Any]:
    computed = NATIVE if tensor.name is None else OUTPUT
    role = STATIC if tensor.is_constant else INPUT if tensor.op == "Input" else computed
    encoding = tensor.encoding
    return {
        "role": role,
        "type": type_code(tensor.dtype, fixed_point=encoding is not None),
        "dims": tensor.shape or (1,),
        "quantization": encoding and _describe_encoding(encoding, tensor),
    }


def describe_limits(limits: Sequence[float] | None) -> list[float] | None:
    """In fp16 and in units of LIMIT_UNIT, rounded outwards."""
    if limits is None:
        return None
    exact = np.divide(limits, LIMIT_UNIT)
    with np.errstate(over="ignore"):
        rounded = exact.astype(np.float16)
        further = np.nextafter(rounded, np.array([-np.inf, np.inf], np.float16))
    return np.where([rounded[0] > exact[0], rounded[1] < exact[1]], further, rounded).tolist()


def _describe_encoding(encoding: Encoding, tensor: Tensor) -> dict[str, Any]:
    """QNN's offset is minus the zero point. It lists blocks by output channel, the last axis, first."""
    spec: dict[str, Any] = {"bits": encoding.bits}
    scale, counts = encoding.scale, encoding.scale.shape
    if tensor.is_constant and any(reader.op == "Conv2d" and reader.is_float for reader in tensor.readers):
        counts = np.broadcast_shapes(counts, (1, 1, 1, tensor.shape[3]))
        if _needs_float_blocks(encoding, tensor.shape):
            spec["block"] = [size // count for size, count in zip(tensor.shape, counts)]
        else:
            spec["axis"] = 3
    elif len(encoding.axes) == 2:  # blocks, with integer activations
        factors = encoding.block_multiples(2)
        assert factors is not None, "lowering keeps no other blocks"
        scale, counts = factors[0], factors[0].shape
        spec |= {"axis": 3, "multiples": _text(factors[1].astype(np.uint8))}
    elif encoding.axes:
        (spec["axis"],) = encoding.axes
    pairs = np.empty(counts, [("scale", "f4"), ("offset", "f4" if "block" in spec else "i4")])
    pairs["scale"], pairs["offset"] = scale, -encoding.zero_point
    return spec | {"pairs": _text(pairs)}


def _text(numbers: Array) -> str:
    return base64.b64encode(numbers.T.tobytes()).decode()


def _needs_float_blocks(encoding: Encoding, shape: Shape) -> bool:
    """With fp16 activations the SDK ignores the zero points of a per-axis encoding, and refuses some depths."""
    plain = 2 not in encoding.axes and not encoding.zero_point.any() and encoding.scale.min() > 0
    return not (plain and encoding.bits > 2 and shape[2] % 8 == 0)


def constant_bytes(tensor: Tensor) -> memoryview:
    if tensor.encoding is None:
        return _in_order(tensor.value, tensor.dtype).reshape(-1).view(np.uint8).data
    codes = np.ascontiguousarray(tensor.encoding.quantize(tensor.value)).reshape(-1).view(np.uint8)
    # Narrow codes take a byte each, and the SDK does not ignore the bits above them as its header says.
    return (codes & (2**tensor.encoding.bits - 1) if tensor.encoding.bits < 8 else codes).data


def _in_order(value: Array, dtype: DType) -> Array:
    """Transposed weights are copied in strips that stay in the cache, which is twice as fast."""
    with np.errstate(over="ignore"):
        if value.flags.c_contiguous or value.strides[-1] == value.itemsize:
            return value.astype(dtype, order="C", copy=False)
        ordered = np.empty(value.shape, dtype)
        for start in range(0, value.shape[-1], STRIP):
            ordered[..., start : start + STRIP] = value[..., start : start + STRIP]
        return ordered
