"""Working on large arrays a block at a time, so that temporaries are small and stay in the cache."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from qnnconv.graph.types import Array, DType, Shape

BLOCK = 2**15  # values; a few temporaries of this size fit in a core's own cache


def blocks(shape: Shape, most: int) -> Iterator[tuple[slice, ...]]:
    """Slices, one for each axis, that cover a shape in order. Each block has at most `most` elements."""
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= most)
    step, rest = most // math.prod(shape[axis + 1 :]), [slice(0, size) for size in shape[axis + 1 :]]
    for outer in np.ndindex(shape[:axis]):
        for start in range(0, shape[axis], step):
            yield (*(slice(at, at + 1) for at in outer), slice(start, min(start + step, shape[axis])), *rest)


def blockwise(
    function: Callable[..., Array],
    inputs: Sequence[Array],
    dtype: DType,
    whole_rows: bool = False,
    reuses_first: bool = False,
) -> Array:
    """`function(*inputs)`, for one that broadcasts its inputs and treats each element, or else each row, alone.

    With `reuses_first` it may overwrite the first input, which must then have the result's shape.
    """
    largest = max(inputs, key=np.size)
    if np.size(largest) <= 2 * BLOCK:
        return np.asarray(function(*inputs)).astype(dtype, copy=False)
    shape = np.broadcast_shapes(*map(np.shape, inputs))
    arrays = [np.reshape(x, (1,) * (len(shape) - np.ndim(x)) + np.shape(x)) for x in inputs]
    # The result lies in memory as the largest input does, which may be a transposed view.
    strides, free = max(arrays, key=np.size).strides, len(shape) - whole_rows
    axes = [*sorted(range(free), key=lambda axis: -abs(strides[axis])), *range(free, len(shape))]
    arrays = [x.transpose(axes) for x in arrays]
    is_reused = reuses_first and arrays[0].dtype == dtype and arrays[0].flags.writeable
    result = arrays[0] if is_reused else np.empty([shape[axis] for axis in axes], dtype)
    for block in blocks(result.shape, max(BLOCK, shape[-1] if whole_rows else 0)):
        parts = (x[*(part if size > 1 else slice(None) for part, size in zip(block, x.shape))] for x in arrays)
        result[block] = function(*parts)
    return result.transpose(np.argsort(axes))
