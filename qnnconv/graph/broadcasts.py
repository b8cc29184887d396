"""Undoing broadcasts: keeping a tensor small while it only repeats along some axes."""

import math

from qnnconv.graph import Kind, Shape, Tensor, Trait
from qnnconv.graph import functions as fn


def narrowed(x: Tensor, depth: int = 8) -> Tensor:
    """A tensor that broadcasts to `x`, with length 1 on the axes along which the last `depth` ops repeat it."""
    if x.is_constant:
        value = x.value
        for axis in range(x.rank):
            if (value == (first := value.take([0], axis))).all():
                value = first
        return x if value.shape == x.shape else x.graph.constant(value, x.dtype)
    if not depth:
        return x
    if x.is_a(Trait.RESHUFFLE):
        return moved(x, narrowed(x.inputs[0], depth - 1))
    if x.op in ("ReduceMin", "ReduceMax"):
        return fn.reduce(x.op, narrowed(x.inputs[0], depth - 1), x.params["axes"])
    if x.is_a(Kind.ELEMENTWISE):
        return x.with_inputs(*(narrowed(each, depth - 1) for each in x.inputs))
    return x


def moved(move: Tensor, part: Tensor) -> Tensor:
    """What a Tile, Reshape, Transpose or Slice makes of `part`, which broadcasts to its input."""
    match move.op:
        case "Tile":
            return fn.tile(part, [n if size > 1 else 1 for n, size in zip(move.params["multiples"], part.shape)])
        case "Slice":
            spans = zip(move.params["ranges"], part.shape)
            return fn.sliced(part, [range(*span) if size > 1 else range(1) for span, size in spans])
        case "Transpose":
            return part.transpose(move.params["perm"])
    return reshaped(part, move.inputs[0].shape, move.shape)


def reshaped(part: Tensor, before: Shape, after: Shape) -> Tensor:
    """`part` broadcasts to `before`. It is spread only over the axes that the new shape joins to ones it fills."""
    spread, target = list(part.shape), list(after)
    start, new_start = 0, 0
    ends = {math.prod(after[:stop]): stop for stop in range(len(after) + 1)}
    for stop in range(1, len(before) + 1):
        if (new_stop := ends.get(math.prod(before[:stop]))) is None:
            continue
        if math.prod(part.shape[start:stop]) == 1:
            target[new_start:new_stop] = [1] * (new_stop - new_start)
        else:
            spread[start:stop] = before[start:stop]
        start, new_start = stop, new_stop
    return fn.broadcast_to(part, spread).reshape(target)
