"""What builders and passes share about convolutions, chiefly transposed ones in terms of plain ones."""

import math
from collections.abc import Sequence

from qnnconv.graph import functions as fn
from qnnconv.graph.ops.definition import resized
from qnnconv.graph.tensor import Tensor


def is_depthwise(conv: Tensor) -> bool:
    """Whether it is a Conv2d with a group for each input channel. That includes any Conv2d over a single channel."""
    return conv.op == "Conv2d" and conv.params["group"] == conv.inputs[0].shape[-1]


def dilated(filters: Tensor, dilation: Sequence[int]) -> Tensor:
    """Filters with zeros between their taps."""
    for axis, gap in enumerate(dilation):
        if gap > 1 and (taps := filters.shape[axis]) > 1:
            spread = fn.pad_axis(fn.unsqueeze(filters, [axis + 1]), axis + 1, 0, gap - 1)
            filters = fn.slice_axis(spread.reshape(resized(filters.shape, axis, taps * gap)), axis, 0, 1 - gap)
    return filters


def transposed_by_phases(
    x: Tensor, filters: Tensor, bias: Tensor, stride: Sequence[int], pads: Sequence[Sequence[int]],
    dilation: Sequence[int], group: int = 1,
) -> Tensor:  # fmt: skip
    """A transposed convolution, channels last. A negative amount in `pads` extends the output.

    The output pixels that are equal modulo the stride make a phase, which is a plain convolution by every
    stride-th tap. One convolution computes all phases as channels, and they are then interleaved.
    """
    rank, outputs = len(stride), filters.shape[-1]
    filters = dilated(filters, [gap if step > 1 else 1 for step, gap in zip(stride, dilation)])
    gaps = [gap if step == 1 else 1 for step, gap in zip(stride, dilation)]
    margins, crops = [], []
    for axis, (size, step, gap, (before, after)) in enumerate(zip(x.shape[1:], stride, gaps, pads)):
        length = (size - 1) * step + (filters.shape[axis] - 1) * gap + 1 - before - after
        filters = fn.pad_axis(filters, axis, 0, -filters.shape[axis] % step)
        first, stop = before // step, math.ceil((before + length) / step)
        margins.append(((filters.shape[axis] // step - 1) * gap - first, stop - size))
        crops.append(range(before % step, before % step + length))

    taps = [size // step for size, step in zip(filters.shape, stride)]
    split = filters.reshape([*(n for pair in zip(taps, stride) for n in pair), filters.shape[-2], group, -1])
    split = split.transpose([*range(0, 2 * rank + 1, 2), 2 * rank + 1, *range(1, 2 * rank, 2), 2 * rank + 2])
    filters = split.reshape([*taps, filters.shape[-2], -1])
    filters = fn.sliced(filters, [*(range(n)[::-1] for n in taps), *map(range, filters.shape[-2:])])
    bias = fn.tile(bias.reshape((group, 1, -1)), (1, math.prod(stride), 1)).reshape((-1,))
    x = fn.pad(x, [(0, 0), *((min(a, 0), min(b, 0)) for a, b in margins), (0, 0)])
    phases = fn.conv(x, filters, bias, pads=[(max(a, 0), max(b, 0)) for a, b in margins], dilation=gaps, group=group)

    if rank == 2 and 1 < group == outputs and max(stride) > 1:
        y = phases.apply("PixelShuffle", block_size=tuple(stride))
    else:
        by_phase = phases.reshape((-1, group, math.prod(stride), outputs // group)).transpose((0, 2, 1, 3))
        y = depth_to_space(by_phase.reshape(phases.shape), stride)
    return fn.sliced(y, [range(x.shape[0]), *crops, range(outputs)])


def depth_to_space(x: Tensor, block: Sequence[int]) -> Tensor:
    """Spread channels, taken as [*block, channels], over blocks of pixels."""
    rank = len(block)
    if math.prod(block) == 1:
        return x
    if rank == 2:
        return x.apply("DepthToSpace", block_size=tuple(block))
    paired = [axis for first in range(1, rank + 1) for axis in (first, first + rank)]
    blocks = x.reshape((*x.shape[:-1], *block, -1)).transpose((0, *paired, 2 * rank + 1))
    return blocks.reshape((x.shape[0], *(size * step for size, step in zip(x.shape[1:], block)), -1))
