"""A tensor's quantization parameters, to and from their C form."""

import ctypes as c
import struct
from array import array
from typing import Any

from qnnconv.sdk.child.abi import Quantization

DEFINED = 1
SCALE_OFFSET, AXIS_SCALE_OFFSET, BW_SCALE_OFFSET, BW_AXIS_SCALE_OFFSET, BW_FLOAT_BLOCK = 0, 1, 2, 3, 11


def set_quantization(target: Quantization, spec: dict[str, Any]) -> object:
    """Fill `target` in. Returns what it points to, which must outlive it."""
    scales, offsets, bits, buffers = spec["scales"], spec["offsets"], spec.get("bits"), []

    def address(data: bytes) -> int:
        buffers.append(c.create_string_buffer(data))
        return c.addressof(buffers[-1])

    if "block" in spec:
        pairs = array("f", (number for pair in zip(scales, offsets) for number in pair)).tobytes()
        sizes = array("I", spec["block"]).tobytes()
        kind, details = BW_FLOAT_BLOCK, struct.pack("IPP", bits or 8, address(sizes), address(pairs))
    elif "axis" in spec and bits:
        lists = address(array("f", scales).tobytes()), address(array("i", offsets).tobytes())
        kind, details = BW_AXIS_SCALE_OFFSET, struct.pack("IiIPP", bits, spec["axis"], len(scales), *lists)
    elif "axis" in spec:
        pairs = b"".join(map(struct.Struct("fi").pack, scales, offsets))
        kind, details = AXIS_SCALE_OFFSET, struct.pack("iIP", spec["axis"], len(scales), address(pairs))
    elif bits:
        kind, details = BW_SCALE_OFFSET, struct.pack("Ifi", bits, *scales, *offsets)
    else:
        kind, details = SCALE_OFFSET, struct.pack("fi", *scales, *offsets)
    target.defined, target.encoding = DEFINED, kind
    c.memmove(target.details, details, len(details))
    return buffers


def read_quantization(source: Quantization) -> tuple[float, int] | None:
    """The scale and offset of a graph's input or output."""
    if source.defined != DEFINED or source.encoding != SCALE_OFFSET:
        return None
    return struct.unpack_from("fi", bytes(source.details))
