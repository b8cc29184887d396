"""A tensor's quantization parameters, to and from their C form."""

import ctypes as c
import struct
from typing import Any

from qnnconv.sdk.child.abi import Quantization

DEFINED = 1
SCALE_OFFSET = 0


def set_quantization(target: Quantization, spec: dict[str, Any]) -> object:
    """Fill `target` in. Returns what it points to, which must outlive it."""
    details = struct.pack("fi", spec["scale"], spec["offset"])
    target.defined, target.encoding = DEFINED, SCALE_OFFSET
    c.memmove(target.details, details, len(details))
    return None


def read_quantization(source: Quantization) -> tuple[float, int] | None:
    """The scale and offset of a graph's input or output."""
    if source.defined != DEFINED or source.encoding != SCALE_OFFSET:
        return None
    return struct.unpack_from("fi", bytes(source.details))
