"""A lowered graph's tensors as the SDK takes them."""

from typing import Any

import numpy as np

from qnnconv.graph import Tensor
from qnnconv.sdk.datatypes import type_code

INPUT, OUTPUT, NATIVE, STATIC = 0, 1, 3, 4


def describe_tensor(tensor: Tensor) -> dict[str, Any]:
    role = (
        STATIC if tensor.is_constant else INPUT if tensor.op == "Input" else NATIVE if tensor.name is None else OUTPUT
    )
    return {"role": role, "type": type_code(tensor.dtype), "dims": tensor.shape or (1,), "quantization": None}


def constant_bytes(tensor: Tensor) -> memoryview:
    with np.errstate(over="ignore"):
        return tensor.value.astype(tensor.dtype, order="C", copy=False).reshape(-1).view(np.uint8).data
