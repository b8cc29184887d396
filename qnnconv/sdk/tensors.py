"""A lowered graph's tensors as the SDK takes them."""

from typing import Any

import numpy as np

from qnnconv.graph import Shape, Tensor
from qnnconv.graph.encoding import Encoding
from qnnconv.sdk.datatypes import type_code

INPUT, OUTPUT, NATIVE, STATIC = 0, 1, 3, 4


def describe_tensor(tensor: Tensor) -> dict[str, Any]:
    role = (
        STATIC if tensor.is_constant else INPUT if tensor.op == "Input" else NATIVE if tensor.name is None else OUTPUT
    )
    encoding = tensor.encoding
    return {
        "role": role,
        "type": type_code(tensor.dtype, fixed_point=encoding is not None),
        "dims": tensor.shape or (1,),
        "quantization": encoding and _describe_encoding(encoding, tensor.shape),
    }


def _describe_encoding(encoding: Encoding, shape: Shape) -> dict[str, Any]:
    """QNN's offset is minus the zero point."""
    offsets = np.broadcast_to(-encoding.zero_point, encoding.scale.shape)
    spec: dict[str, Any] = {"scales": encoding.scale.T.ravel().tolist(), "offsets": offsets.T.ravel().tolist()}
    if encoding.bits % 8:
        spec["bits"] = encoding.bits
    if encoding.scale.size in (shape[axis] for axis in encoding.axes) and len(encoding.axes) == 1:
        spec["axis"] = encoding.axes[0]
    elif encoding.axes:
        spec["block"] = [size // count for size, count in zip(shape, encoding.scale.shape)]
    return spec


def constant_bytes(tensor: Tensor) -> memoryview:
    if tensor.encoding is None:
        with np.errstate(over="ignore"):
            return tensor.value.astype(tensor.dtype, order="C", copy=False).reshape(-1).view(np.uint8).data
    codes = np.ascontiguousarray(tensor.encoding.quantize(tensor.value)).reshape(-1).view(np.uint8)
    # Narrow codes take a byte each, and the SDK does not ignore the bits above them as its header says.
    return (codes & (2**tensor.encoding.bits - 1) if tensor.encoding.bits < 8 else codes).data
