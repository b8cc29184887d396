"""QNN's numbers for element types: a kind in the high byte, and the bits written in hexadecimal digits."""

import numpy as np

from qnnconv.graph import DType

_KINDS = {"i": 0, "u": 1, "f": 2, "b": 5}
_FIXED_POINT = 3  # added to an integer kind
_BFLOAT16 = 0x0226


def type_code(dtype: DType, fixed_point: bool = False) -> int:
    return (_KINDS[dtype.kind] + _FIXED_POINT * fixed_point) << 8 | int(str(dtype.itemsize * 8), 16)


def numpy_type(code: int) -> DType:
    """For a fixed-point type, the type of its codes. One that numpy lacks reads as raw bytes."""
    kind = {0: "i", 1: "u", 2: "f", 3: "i", 4: "u", 5: "b"}.get(code >> 8)
    size = f"{code & 0xFF:x}"
    if kind and size in ("8", "16", "32", "64") and (kind, size) != ("f", "8"):
        return np.dtype(f"{kind}{int(size) // 8}")
    return np.dtype("V2" if code == _BFLOAT16 else "V1")
