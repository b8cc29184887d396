"""Array functions over tensors, shared by builders and rewrites. They take any rank, and skip what does nothing."""

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from qnnconv.graph.ops.definition import broadcast_shape, require, resized
from qnnconv.graph.tensor import Operand, Tensor


def axis_of(x: Tensor, axis: int) -> int:
    require(-x.rank <= axis < x.rank, f"axis {axis} is out of range for shape {list(x.shape)}")
    return int(axis) % x.rank


def inverse(perm: Sequence[int]) -> list[int]:
    return sorted(range(len(perm)), key=perm.__getitem__)


def full(like: Tensor, shape: Sequence[int], value: float) -> Tensor:
    return broadcast_to(like.graph.constant(value, like.dtype), shape)


def move_axis(x: Tensor, source: int, target: int) -> Tensor:
    perm = list(range(x.rank))
    perm.insert(axis_of(x, target), perm.pop(axis_of(x, source)))
    return x.transpose(perm)


def along(x: Tensor, axis: int, rowwise: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply a function of the last axis to another axis."""
    return move_axis(rowwise(move_axis(x, axis, -1)), -1, axis)


def squeeze(x: Tensor, axes: Iterable[int]) -> Tensor:
    dropped = {axis_of(x, axis) for axis in axes}
    require(
        all(x.shape[axis] == 1 for axis in dropped), f"axes {sorted(dropped)} of {list(x.shape)} are not all 1 long"
    )
    return x.reshape([size for axis, size in enumerate(x.shape) if axis not in dropped])


def unsqueeze(x: Tensor, axes: Sequence[int]) -> Tensor:
    rank, sizes = x.rank + len(axes), iter(x.shape)
    added = {axis % rank for axis in axes if -rank <= axis < rank}
    require(len(added) == len(axes), f"axes {list(axes)} cannot be added to shape {list(x.shape)}")
    return x.reshape([1 if axis in added else next(sizes) for axis in range(rank)])


def tile(x: Tensor, multiples: Sequence[int]) -> Tensor:
    require(len(multiples) == x.rank, f"{len(multiples)} repeats do not fit shape {list(x.shape)}")
    return x if set(multiples) <= {1} else x.apply("Tile", multiples=tuple(map(int, multiples)))


def broadcast_to(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Broadcasts both ways: an axis of length 1 in `shape` keeps the length that `x` has."""
    target = broadcast_shape(x.shape, tuple(shape))
    x = x.reshape((1,) * (len(target) - x.rank) + x.shape)
    return tile(x, [1 if have == want else want for have, want in zip(x.shape, target)])


def sliced(x: Tensor, ranges: Sequence[range]) -> Tensor:
    """One range of non-negative indices for each axis."""
    if all(span == range(size) for span, size in zip(ranges, x.shape, strict=True)):
        return x
    tight = [
        (r[0], r[-1] + (1 if r.step > 0 else -1), r.step) if len(r) > 1 else (r.start, r.start + len(r), 1)
        for r in ranges
    ]
    return x.apply("Slice", ranges=tuple(tight))


def slice_axis(x: Tensor, axis: int, start: int | None, stop: int | None, step: int = 1) -> Tensor:
    """As Python slices."""
    ranges = [range(size) for size in x.shape]
    ranges[axis] = ranges[axis][start:stop:step]
    return sliced(x, ranges)


def flip(x: Tensor, axis: int) -> Tensor:
    return slice_axis(x, axis, None, None, -1)


def split(x: Tensor, axis: int, sizes: Sequence[int]) -> list[Tensor]:
    require(sum(sizes) == x.shape[axis], f"parts of {list(sizes)} do not add up to {x.shape[axis]}")
    stops = np.cumsum(sizes).tolist()
    return [slice_axis(x, axis, stop - size, stop) for size, stop in zip(sizes, stops)]


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    filled = [part for part in parts if part.size] or list(parts)
    return filled[0] if len(filled) == 1 else filled[0].apply("Concat", *filled[1:], axis=axis_of(filled[0], axis))


def pad(x: Tensor, pads: Sequence[Sequence[int]], value: float = 0) -> Tensor:
    """`pads` holds (before, after) for each axis. A negative amount crops."""
    shape = [size + before + after for size, (before, after) in zip(x.shape, pads)]
    require(min(shape, default=0) >= 0, f"it crops more than there is of shape {list(x.shape)}")
    x = sliced(x, [range(max(-before, 0), size + min(after, 0)) for size, (before, after) in zip(x.shape, pads)])
    if not x.size:
        return full(x, shape, value)
    amounts = tuple((max(int(before), 0), max(int(after), 0)) for before, after in pads)
    if not any(map(any, amounts)):
        return x
    return x.apply("Pad", pad_amount=amounts, pad_constant_value=float(value) if x.is_float else int(value))


def pad_axis(x: Tensor, axis: int, before: int, after: int, value: float = 0) -> Tensor:
    return pad(x, [(before, after) if each == axis_of(x, axis) else (0, 0) for each in range(x.rank)], value)


def take(x: Tensor, indices: Tensor | Sequence[int], axis: int) -> Tensor:
    """Gather by indices that are in range and not negative. Evenly spaced constant ones become a slice."""
    axis = axis_of(x, axis)
    if not isinstance(indices, Tensor):
        indices = x.graph.constant(indices, np.int64)
    if indices.is_constant and indices.size:
        at = indices.value.ravel().astype(np.int64)
        step = int(at[1] - at[0]) if at.size > 1 else 1
        if (np.diff(at) == step).all():
            ranges = [range(size) for size in x.shape]
            ranges[axis] = range(int(at[0]), int(at[-1]) + (step or 1), step or 1)
            picked = broadcast_to(sliced(x, ranges), resized(x.shape, axis, at.size))
            return picked.reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))
    return x.apply("Gather", indices, axis=axis)


def where(condition: Tensor, chosen: Operand, otherwise: Operand) -> Tensor:
    """At least one of the two choices is a tensor, and gives the type."""
    return condition.apply("Select", chosen, otherwise)


def clip(x: Tensor, low: float, high: float) -> Tensor:
    if x.is_float and math.isfinite(low) and math.isfinite(high) and low <= high:
        return x.apply("Clip", min_value=float(low), max_value=float(high))
    if low > -math.inf:
        x = x.apply("Relu") if low == 0 and x.is_float else x.apply("Max", low)
    return x.apply("Min", high) if high < math.inf else x


def reduce(op: str, x: Tensor, axes: Iterable[int], keep: bool = True) -> Tensor:
    chosen = sorted({axis_of(x, axis) for axis in axes})
    if long_axes := tuple(axis for axis in chosen if x.shape[axis] != 1):
        x = x.apply(op, axes=long_axes)
    return x if keep else squeeze(x, chosen)


def scan(x: Tensor, axis: int, combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """The running results of an associative function, in a number of steps that grows with the length's logarithm."""
    for reach in (1 << step for step in range(max(x.shape[axis] - 1, 0).bit_length())):
        later = combine(slice_axis(x, axis, 0, -reach), slice_axis(x, axis, reach, None))
        x = concat([slice_axis(x, axis, 0, reach), later], axis)
    return x


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """As numpy's. The op itself takes two tensors of one rank, or any tensor and a matrix."""
    if a.rank == 1:
        return squeeze(matmul(unsqueeze(a, [0]), b), [-2 if b.rank > 1 else -1])
    if b.rank == 1:
        return squeeze(matmul(a, unsqueeze(b, [1])), [-1])
    a = a.reshape((1,) * (b.rank - a.rank) + a.shape)
    shared = math.prod(b.shape[:-2]) == 1 and b.is_constant
    return a.apply("MatMul", b.reshape(b.shape[-2:] if shared else (1,) * (a.rank - b.rank) + b.shape))


def conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    stride: Sequence[int] | None = None,
    pads: Sequence[Sequence[int]] | None = None,
    dilation: Sequence[int] | None = None,
    group: int = 1,
) -> Tensor:
    """A 2-D or 3-D convolution, channels last."""
    rank = x.rank - 2
    return x.apply(
        f"Conv{rank}d",
        w,
        full(x, w.shape[-1:], 0) if bias is None else bias,
        stride=tuple(stride or (1,) * rank),
        pad_amount=tuple((int(before), int(after)) for before, after in pads or ((0, 0),) * rank),
        dilation=tuple(dilation or (1,) * rank),
        group=group,
    )


def normalise(op: str, x: Tensor, epsilon: float) -> Tensor:
    """LayerNorm or RmsNorm over the last axis, with no gain or bias: a rewrite folds those in."""
    return x.apply(op, full(x, x.shape[-1:], 1), full(x, x.shape[-1:], 0), epsilon=float(epsilon))
