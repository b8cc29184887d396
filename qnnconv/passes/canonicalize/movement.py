"""Merging and cancelling ops that only move values."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from qnnconv.graph import Shape, Tensor, Trait
from qnnconv.graph import functions as fn
from qnnconv.graph.rewrite import Rules

MAX_RANK = 5  # of a Transpose on the HTP
FAST_AT_RANK_5 = [2, 0, 3, 1, 4]  # it parts queries, keys and values. No other order of five axes is fast
MAX_CHAIN = 8  # Reshapes and Transposes that are looked at together

merges = Rules()
rules = Rules()
finishing = Rules()


@merges("Reshape")
def merge_reshapes(reshape: Tensor) -> Tensor:
    """Reshape(Reshape(x)) -> Reshape(x)."""
    return reshape.inputs[0].reshape(reshape.shape)


@merges("Transpose")
def merge_transposes(transpose: Tensor) -> Tensor:
    """Transpose(Transpose(x)) -> Transpose(x), or x if they cancel."""
    return transpose.inputs[0].transpose(transpose.params["perm"])


class Run(NamedTuple):
    """Evenly spaced elements of a tensor's flat data."""

    length: int
    stride: int


@rules("Transpose")
def cancel_transposes(y: Tensor) -> Tensor:
    """A chain of Reshapes and Transposes -> Reshape(Transpose(Reshape(x))), or Reshape(x) if the order stays."""
    chain = [y]
    while chain[-1].is_a(Trait.VIEW) and len(chain) <= MAX_CHAIN:
        chain.append(chain[-1].inputs[0])
    for start in reversed(range(1, len(chain))):
        steps, source = chain[start - 1 :: -1], chain[start]
        if (runs := _reading_order(source, steps)) is None:
            continue
        if len(runs) <= 1:
            return source.reshape(y.shape)
        if len(runs) <= MAX_RANK and sum(step.op == "Transpose" for step in steps) > 1:
            return _one_transpose(source, runs, y.shape).reshape(y.shape)
    return y


@finishing("Transpose")
def put_unit_axes_first(y: Tensor) -> Tensor | None:
    """Transpose(x) -> Reshape(Transpose(Reshape(x))) with the axes of length 1 first, which is many times faster."""
    x = y.inputs[0]
    long = [axis for axis, size in enumerate(x.shape) if size > 1]
    spare = max(4 - len(long), 0)
    perm = [*range(spare), *(spare + long.index(axis) for axis in y.params["perm"] if axis in long)]
    return x.reshape([1] * spare + [x.shape[axis] for axis in long]).transpose(perm).reshape(y.shape)


@rules("Transpose")
def pad_after_transposing(y: Tensor) -> Tensor | None:
    """Conv2d(Transpose(Pad(x))) -> Conv2d(Pad(Transpose(x))), so that the convolution can take the padding over."""
    padded, perm = y.inputs[0], y.params["perm"]
    if padded.op != "Pad" or not padded.has_one_reader or any(reader.op != "Conv2d" for reader in y.readers):
        return None
    amounts = tuple(padded.params["pad_amount"][axis] for axis in perm)
    return padded.with_inputs(padded.inputs[0].transpose(perm), pad_amount=amounts)


@rules("Slice")
def merge_slices(outer: Tensor) -> Tensor | None:
    """Slice(Slice(x)) -> Slice(x)."""
    inner = outer.inputs[0]
    if inner.op != "Slice":
        return None
    pairs = zip(spans(inner), spans(outer))
    return fn.sliced(inner.inputs[0], [a[b.start : b.stop if b.stop >= 0 else None : b.step] for a, b in pairs])


@rules("Slice")
def slice_one_part_of_concat(y: Tensor) -> Tensor | None:
    """Slice(Concat(a, b, ...)) -> Slice(a), if it lies within that one part."""
    joined, wanted = y.inputs[0], spans(y)
    if joined.op != "Concat":
        return None
    axis, start = joined.params["axis"], 0
    for part in joined.inputs:
        span = wanted[axis]
        if start <= min(span[0], span[-1]) and max(span[0], span[-1]) < start + part.shape[axis]:
            wanted[axis] = range(span.start - start, span.stop - start, span.step)
            return fn.sliced(part, wanted)
        start += part.shape[axis]
    return None


@rules("Slice")
def drop_padding_that_is_cut_off(y: Tensor) -> Tensor | None:
    """Slice(Reshape(Pad(lines))) -> Slice(Reshape(Slice(lines))), if it keeps only rows from before the padding."""
    match y.inputs[0]:
        case Tensor("Reshape", [Tensor("Pad", [lines]) as padded]) as matrix if matrix.rank > 1:
            rows, (*others, (before, _)) = max(spans(y)[-2]) + 1, padded.params["pad_amount"]
            is_split = math.prod(matrix.shape[-2:]) == padded.shape[-1] and not before and not any(map(any, others))
            if is_split and rows * matrix.shape[-1] <= lines.shape[-1]:
                kept = fn.slice_axis(lines, -1, 0, rows * matrix.shape[-1])
                return fn.sliced(kept.reshape((*matrix.shape[:-2], rows, -1)), spans(y))
    return None


def spans(piece: Tensor) -> list[range]:
    """A Slice's indices along each axis."""
    return [range(*each) for each in piece.params["ranges"]]


def transposed(x: Tensor, perm: Sequence[int]) -> Tensor:
    """`x.transpose`, cancelled at once against whatever moved `x`."""
    moved = x.transpose(perm)
    return moved if (cancelled := cancel_transposes(moved)) is None else cancelled


def fewest_axes(x: Tensor, perm: Sequence[int]) -> tuple[Tensor, list[int]]:
    """The same transpose without axes of length 1, and with axes that stay neighbours joined."""
    shape, order = joined_axes(x.shape, perm)
    return x.reshape(shape), order


def joined_axes(shape: Shape, perm: Sequence[int]) -> tuple[Shape, list[int]]:
    """As `fewest_axes`, for a shape."""
    long_axes = [axis for axis, size in enumerate(shape) if size > 1]
    runs: list[list[int]] = []
    for axis in filter(long_axes.__contains__, perm):
        if runs and long_axes.index(axis) == long_axes.index(runs[-1][-1]) + 1:
            runs[-1].append(axis)
        else:
            runs.append([axis])
    sizes = tuple(math.prod(shape[axis] for axis in run) for run in sorted(runs))
    return sizes, [sorted(runs).index(run) for run in runs]


def as_one_transpose(x: Tensor) -> Tensor | None:
    """Reshape(Transpose(x)) -> Transpose(Reshape(x)), if the Reshape only joins or splits axes that stayed together."""
    if x.op != "Reshape" or (moved := x.inputs[0]).op != "Transpose" or x.rank > MAX_RANK:
        return None
    axes = _runs_by_axis(_reading_order(moved.inputs[0], [moved]) or [], x.shape) if x.size > 1 else None
    if axes is None or any(len(runs) > 1 for runs in axes):
        return None
    order = sorted(range(x.rank), key=lambda axis: -axes[axis][0].stride if axes[axis] else -x.size)
    return moved.inputs[0].reshape([x.shape[axis] for axis in order]).transpose(fn.inverse(order))


def _reading_order(source: Tensor, steps: list[Tensor]) -> list[Run] | None:
    """The nested runs, outermost first, in which the steps read `source`. None if they have no such form."""
    runs = [Run(source.size, 1)]
    for step in steps:
        if step.op == "Transpose":
            if (axes := _runs_by_axis(runs, step.inputs[0].shape)) is None:
                return None
            runs = _joined([run for axis in step.params["perm"] for run in axes[axis]])
    return runs


def _runs_by_axis(runs: list[Run], shape: Shape) -> list[list[Run]] | None:
    left, axes = runs[::-1], list[list[Run]]()
    for size in shape:
        axes.append([])
        while size > 1:
            length, stride = left.pop()
            if length > size and length % size == 0:
                left.append(Run(length // size, stride))
                length, stride = size, stride * length // size
            elif size % length:
                return None
            axes[-1].append(Run(length, stride))
            size //= length
    return axes


def _joined(runs: list[Run]) -> list[Run]:
    joined: list[Run] = []
    for run in runs:
        if joined and joined[-1].stride == run.length * run.stride:
            joined[-1] = Run(joined[-1].length * run.length, run.stride)
        else:
            joined.append(run)
    return joined


def _one_transpose(source: Tensor, runs: list[Run], shape: Shape) -> Tensor:
    """Prefers the source's own axes, then the result's, so that layout rules still see images and tokens."""
    own = [Run(size, math.prod(source.shape[axis + 1 :])) for axis, size in enumerate(source.shape)]
    wanted = _runs_by_axis(runs, shape) or []

    def place(part: Run) -> int:
        return next((at for at, run in enumerate(runs) if run.stride <= part.stride < run.stride * run.length), -1)

    for choice in (own, [axis[0] for axis in wanted if len(axis) == 1], runs):  # the last always fits
        parts = sorted(choice, key=lambda part: -part.stride)
        perm = [axis for axis, _ in sorted(enumerate(parts), key=lambda entry: place(entry[1]))]
        if len(parts) <= MAX_RANK and _joined([parts[axis] for axis in perm if parts[axis].length > 1]) == runs:
            break
    return source.reshape([part.length for part in parts]).transpose(perm)
