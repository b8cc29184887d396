"""Layout propagation, which keeps images in NHWC: each Transpose or Reshape sinks below the op that reads it.

It then meets its inverse in front of the next convolution, and both vanish.
"""

import math
from typing import Any

from qnnconv.graph import Kind, Shape, Tensor, Trait
from qnnconv.graph import functions as fn
from qnnconv.graph.ops.definition import resized
from qnnconv.graph.rewrite import Rules
from qnnconv.passes.canonicalize.movement import as_one_transpose, cancel_transposes, spans, transposed
from qnnconv.passes.fp16.shared_exponents import axes_within
from qnnconv.passes.optimize.tiles import TILE_DEPTH

PER_AXIS_PARAMS = {"ranges": (0, 1, 1), "pad_amount": (0, 0), "multiples": 1}  # with the entry for a unit axis
CHANNELS_FIRST = ((0, 3, 1, 2), (0, 4, 1, 2, 3))

MAX_LEADS = 3  # inputs whose layout is tried; a Concat may have thousands
MOVABLE = (Kind.ELEMENTWISE, Kind.ROWWISE, Kind.REDUCTION, "Slice", "Concat", "Pad", "Tile")

rules = Rules()
past_transposes = Rules()
rules("Transpose")(cancel_transposes)


@past_transposes(*MOVABLE)
def move_ahead_of_transpose(y: Tensor) -> Tensor | None:
    """op(Transpose(x)) -> Transpose(op(x)), only for a Transpose from NHWC to NCHW."""
    return move_ahead_of_layout_change(y) if y.inputs[0].params.get("perm") in CHANNELS_FIRST else None


@rules(*MOVABLE)
def move_ahead_of_layout_change(y: Tensor) -> Tensor:
    """op(view(x)) -> view(op(x)), for a Transpose or Reshape. An input that a convolution gave is tried first."""
    changed = [x for x in _data(y) if x.is_a(Trait.VIEW)]
    for x in sorted(changed, key=lambda x: x.params.get("perm") not in CHANNELS_FIRST)[:MAX_LEADS]:
        if (moved := _ahead_of(y, x)) is not y:
            return moved
    return y


def _ahead_of(y: Tensor, x: Tensor) -> Tensor:
    if y.op == "Cast" or x not in _data(y) or (y.is_a(Kind.ELEMENTWISE) and x.shape != y.shape):
        return y
    if not x.is_a(Trait.VIEW) or _fills_tiles_badly(y, x):
        return y
    moved = _ahead_of_transpose(y, x) if x.op == "Transpose" else _ahead_of_reshape(y, x)
    if moved is None and y.op == "Concat" and (lead := as_one_transpose(x)) is not None:
        # Feature maps that are flattened and joined, as in a detector's head, stay channels-last.
        parts = [part if (other := as_one_transpose(part)) is None else other for part in y.inputs]
        moved = _ahead_of_transpose(y.with_inputs(*parts), lead) if lead.op == "Transpose" else None
    return y if moved is None else moved


def _fills_tiles_badly(y: Tensor, x: Tensor) -> bool:
    """Whether `y` would move from long rows to an image of up to 4 channels, and not fold into a convolution there."""
    source, moved = x.before(Trait.VIEW), x.before("Reshape")
    if moved.op == "Transpose" and next((n for n in moved.inputs[0].shape[::-1] if n > 1), 1) >= TILE_DEPTH:
        return False  # its rows are long too
    if source.rank != 4 or x.rank < 2 or 8 * source.shape[3] > TILE_DEPTH or x.shape[-1] < 8 * TILE_DEPTH:
        return False
    if source.is_a("DepthToSpace", "PixelShuffle") and y.is_a(Kind.ELEMENTWISE):  # it will then sink below `y` too
        return False
    per_channel = y.is_a(Kind.ELEMENTWISE) and all(other.size <= source.shape[3] for other in y.inputs[1:])
    return not (per_channel and source.is_a("Conv2d", "TransposeConv2d"))


def _data(y: Tensor) -> tuple[Tensor, ...]:
    """The inputs that have to change their layout with the op."""
    return y.inputs if y.inputs and y.is_a(Kind.ELEMENTWISE, "Concat") else y.inputs[:1]


def _rebuilt(y: Tensor, x: Tensor, data: list[Tensor], params: dict[str, Any]) -> Tensor:
    """`y` ahead of `x`, and of any further movement that feeds `x`."""
    return _ahead_of(y.with_inputs(*data, *y.inputs[len(data) :], **params), x.inputs[0])


def _ahead_of_transpose(y: Tensor, x: Tensor) -> Tensor | None:
    perm = x.params["perm"]
    back = fn.inverse(perm)
    if y.is_a(Kind.ROWWISE) and perm[-1] != x.rank - 1:
        return None
    costly = [other for other in _data(y) if 2 * other.size > x.size and not _is_free_to_move(other, back)]
    if costly and perm not in CHANNELS_FIRST:
        return None
    params = _moved_params(y, dict(enumerate(perm)), x.rank)
    return transposed(_rebuilt(y, x, [transposed(other, back) for other in _data(y)], params), perm)


def _is_free_to_move(x: Tensor, perm: list[int]) -> bool:
    moved = x.inputs[0] if x.op == "Reshape" else x
    already = any(reader.params.get("perm") == tuple(perm) for reader in list(x.readers)[:8])
    return x.is_constant or moved.op == "Transpose" or already


def _ahead_of_reshape(y: Tensor, x: Tensor) -> Tensor | None:
    source = x.inputs[0]
    if y.op == "Slice":
        ranges = slice_before_reshape(x, spans(y))
        return None if ranges is None else _ahead_of(fn.sliced(source, ranges), source).reshape(y.shape)
    if source.rank != 4 and source.op != "Transpose":  # only images and rows of tokens are worth staying in
        return None
    kept = kept_axes(x.shape, source.shape)
    if y.is_a(Kind.ELEMENTWISE):
        shapes = [_broadcast_before_reshape(other.shape, x.shape, source.shape) for other in y.inputs]
    elif y.is_a(Kind.ROWWISE):
        shapes = [source.shape if source.shape[-1] == x.shape[-1] else None]
    elif y.op == "Concat" and (axis := y.params["axis"]) in kept:
        shapes = [resized(source.shape, kept[axis], part.shape[axis]) for part in y.inputs]
    elif y.is_a(Kind.REDUCTION) and not _axes_worked_on(y) <= kept.keys():
        axes = axes_within(y.params["axes"], x.shape, source.shape)
        is_whole = math.prod(source.shape[axis] for axis in axes) * y.size == x.size
        return _ahead_of(fn.reduce(y.op, source, axes), source).reshape(y.shape) if is_whole else None
    elif y.op != "Concat" and _axes_worked_on(y) <= kept.keys():
        shapes = [source.shape]
    else:
        return None
    data = [other.reshape(shape) for other, shape in zip(_data(y), shapes) if shape is not None]
    return None if None in shapes else _rebuilt(y, x, data, _moved_params(y, kept, source.rank)).reshape(y.shape)


def _axes_worked_on(y: Tensor) -> set[int]:
    changed = {axis for axis, (before, after) in enumerate(zip(y.inputs[0].shape, y.shape)) if before != after}
    return changed | set(y.params.get("axes", ())) | ({y.params["axis"]} if "axis" in y.params else set())


def _moved_params(y: Tensor, new_place: dict[int, int], rank: int) -> dict[str, Any]:
    """The op's parameters that name axes, once those have moved to their new places in a tensor of this rank."""
    if "axes" in y.params:
        return {"axes": tuple(sorted(new_place[axis] for axis in y.params["axes"]))}
    if "axis" in y.params:
        return {"axis": new_place[y.params["axis"]]}
    old_place = {new: old for old, new in new_place.items()}
    return {
        key: tuple(y.params[key][old_place[axis]] if axis in old_place else unit for axis in range(rank))
        for key, unit in PER_AXIS_PARAMS.items()
        if key in y.params
    }


def _starts(shape: Shape) -> dict[int, int]:
    """Each long axis, by the number of elements that the axes before it span."""
    return {math.prod(shape[:axis]): axis for axis, size in enumerate(shape) if size > 1}


def kept_axes(shape: Shape, source: Shape) -> dict[int, int]:
    """The long axes that a reshape leaves whole, and where each was in the source."""
    starts = _starts(source)
    return {
        axis: starts[at] for at, axis in _starts(shape).items() if at in starts and source[starts[at]] == shape[axis]
    }


def slice_before_reshape(x: Tensor, wanted: list[range]) -> list[range] | None:
    """The same elements as ranges of the Reshape's source. Each cut axis must be one of its axes, or the outer part."""
    source = x.inputs[0].shape
    starts, ranges = _starts(source), [range(size) for size in source]
    for axis, (span, size) in enumerate(zip(wanted, x.shape)):
        if span == range(size):
            continue
        at = starts.get(math.prod(x.shape[:axis]))
        if at is None or source[at] % size or (source[at] != size and span.step != 1):
            return None
        inner = source[at] // size
        ranges[at] = range(span.start * inner, span.stop * inner, span.step)
    return ranges


def _broadcast_before_reshape(operand: Shape, shape: Shape, source: Shape) -> Shape | None:
    """The shape in which an operand that broadcasts to `shape` meets the same elements of `source`."""
    extents = [(at, at * shape[axis], operand[axis] > 1) for at, axis in _starts(shape).items()]
    sizes = []
    for axis, size in enumerate(source):
        start = math.prod(source[:axis])
        varies = {moves for low, high, moves in extents if low < start * size and start < high and size > 1}
        if len(varies) > 1:
            return None
        sizes.append(size if True in varies else 1)
    return tuple(sizes) if math.prod(sizes) == math.prod(operand) else None
