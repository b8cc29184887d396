"""Shapes and element types."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]

BOOL: DType = np.dtype(np.bool_)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
FLOAT16: DType = np.dtype(np.float16)
FLOAT32: DType = np.dtype(np.float32)

FP16_MAX = 65504.0
FP16_SMALLEST_NORMAL = 2.0**-14  # smaller numbers have fewer digits


def is_float(dtype: DType) -> bool:
    return dtype.kind == "f" or (dtype.kind == "V" and "float" in dtype.name)  # bfloat16 and float8 have kind V


def working_type(dtype: DType) -> DType:
    """The type that values are held in while converting: narrow floats are widened, to round only once."""
    return FLOAT32 if dtype.itemsize < 4 and is_float(dtype) else dtype


def storage_type(dtype: DType) -> DType:
    """The type that the HTP computes in."""
    return FLOAT16 if is_float(dtype) else BOOL if dtype == BOOL else INT32
