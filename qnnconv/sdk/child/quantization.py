"""A tensor's quantization parameters, to and from their C form."""

import base64
import ctypes as c
import struct
from array import array
from typing import Any

from qnnconv.sdk.child.abi import Quantization

DEFINED = 1  # Qnn_Definition_t
SCALE_OFFSET, AXIS_SCALE_OFFSET, BW_SCALE_OFFSET, BW_AXIS_SCALE_OFFSET = range(4)  # Qnn_QuantizationEncoding_t
BLOCKWISE_EXPANSION, BW_FLOAT_BLOCK = 5, 11
MULTIPLES_IN_BYTES = 0  # Qnn_BlockwiseExpansionBlockScaleStorageType_t
# An input's limits take the place of the bit width, as two fp16 numbers. The scale and the offset that follow are
# neutral, since the SDK passes those on to its kernels.
_LIMITS = struct.Struct("eefi")


def set_quantization(target: Quantization, spec: dict[str, Any]) -> object:
    """Fill `target` in. Returns what it points to, which must outlive it."""
    pairs = base64.b64decode(spec["pairs"])  # each scale, and then its offset, in 4 bytes each
    count, bits = len(pairs) // 8, spec["bits"]
    buffers = []

    def address(data: bytes) -> int:
        buffers.append(c.create_string_buffer(data))
        return c.addressof(buffers[-1])

    if "block" in spec:
        sizes = array("I", spec["block"]).tobytes()
        kind, details = BW_FLOAT_BLOCK, struct.pack("IPP", bits, address(sizes), address(pairs))
    elif "multiples" in spec:
        multiples = base64.b64decode(spec["multiples"])
        fields = spec["axis"], address(pairs), len(multiples) // count, 8 - bits, MULTIPLES_IN_BYTES, address(multiples)
        kind, details = BLOCKWISE_EXPANSION, struct.pack("P", address(struct.pack("iPIIIP", *fields)))
    elif "axis" in spec and bits % 8:
        lists = (address(array("I", pairs)[start::2].tobytes()) for start in (0, 1))
        kind, details = BW_AXIS_SCALE_OFFSET, struct.pack("IiIPP", bits, spec["axis"], count, *lists)
    elif "axis" in spec:
        kind, details = AXIS_SCALE_OFFSET, struct.pack("iIP", spec["axis"], count, address(pairs))
    elif bits % 8:
        kind, details = BW_SCALE_OFFSET, struct.pack("I", bits) + pairs
    else:
        kind, details = SCALE_OFFSET, pairs
    target.defined, target.encoding = DEFINED, kind
    c.memmove(target.details, details, len(details))
    return buffers


def set_limits(target: Quantization, low: float, high: float) -> None:
    """A binary keeps an input's parameters even when they are marked as undefined, and so to be ignored."""
    target.encoding = BW_SCALE_OFFSET
    c.memmove(target.details, _LIMITS.pack(low, high, 1, 0), _LIMITS.size)


def read_limits(source: Quantization) -> tuple[float, float] | None:
    """What `set_limits` wrote, else None."""
    low, high, scale, offset = _LIMITS.unpack_from(bytes(source.details))
    is_ours = (
        source.defined != DEFINED and source.encoding == BW_SCALE_OFFSET and (scale, offset) == (1, 0) and low < high
    )
    return (low, high) if is_ours else None


def read_quantization(source: Quantization) -> tuple[float, int] | None:
    """The scale and offset of a graph's input or output."""
    if source.defined != DEFINED or source.encoding != SCALE_OFFSET:
        return None
    return struct.unpack_from("fi", bytes(source.details))
