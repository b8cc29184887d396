"""Work on flattened feature maps, done on the maps themselves.

A detector's head joins its maps into one long row of anchors, and splits their channels into short groups. Both
shapes leave the HTP's tiles nearly empty, so each op that treats every anchor alone goes back onto the images.
"""

from collections.abc import Sequence

import numpy as np

from qnnconv.graph import Kind, Tensor, Trait
from qnnconv.graph import functions as fn
from qnnconv.graph.ops.definition import resized
from qnnconv.graph.rewrite import Rules
from qnnconv.passes.canonicalize.movement import slice_one_part_of_concat, spans
from qnnconv.passes.fp16.fusion import apart_from_product
from qnnconv.passes.optimize.layout import slice_before_reshape
from qnnconv.passes.optimize.tiles import TILE_DEPTH, TILE_HEIGHT
from qnnconv.passes.optimize.tokens import on_images, row_inputs

MAX_MAPS = 8  # each gets a copy of the op
MAX_STEPS = 8  # ops between the maps and the op that goes back to them
MIN_VALUES = 2**14  # fewer are quick in any shape
MAX_GROUPED_DEPTH = 512  # channels; a product over groups becomes a dense one

rules = Rules()


@rules(Kind.ELEMENTWISE, Kind.ROWWISE, Kind.REDUCTION, "Conv2d", "Slice")
def work_on_feature_maps(y: Tensor) -> Tensor | None:
    """f(Concat(Reshape(a), Reshape(b))) -> Concat(Reshape(f(a)), Reshape(f(b))), for an f of each row alone."""
    data = row_inputs(y) if y.rank else ()
    lead = next((x for x in data if not x.is_constant), None)
    if lead is None or lead.size < MIN_VALUES or y.is_a(Trait.CAST, Trait.JUMPS) or not y.is_float:
        return None
    if any(not x.is_float or (x.shape != lead.shape and not x.is_constant) for x in data):
        return None
    if (
        not (maps := _maps(lead, MAX_STEPS))
        or len(maps) > MAX_MAPS
        or (y.is_a(Kind.ELEMENTWISE) and y.shape != lead.shape)
    ):
        return None
    is_split = any(each.shape[3] != lead.shape[-1] for each in maps)
    if is_split and not (_works_by_groups(y) and max(each.shape[3] for each in maps) <= MAX_GROUPED_DEPTH):
        return None
    return _pushed(y, data) if is_split or len(maps) > 1 else None


@rules("Slice")
def slice_one_feature_map(y: Tensor) -> Tensor | None:
    """Slice(Reshape(Concat(a, b))) -> Reshape(Slice(Concat(a, b))), which then takes `a` or `b` itself."""
    (x,) = y.inputs
    ranges = slice_before_reshape(x, spans(y)) if x.op == "Reshape" and x.inputs[0].op == "Concat" else None
    part = None if ranges is None else slice_one_part_of_concat(fn.sliced(x.inputs[0], ranges))
    return None if part is None else part.reshape(y.shape)


def _works_by_groups(y: Tensor) -> bool:
    is_short = y.inputs[0].shape[-1] < TILE_DEPTH and y.inputs[0].shape[-1] >= y.shape[-1]
    return is_short and (y.is_a(Kind.ELEMENTWISE, "Softmax", "ReduceSum", "ReduceMean") or y.params.get("group") == 1)


def _maps(x: Tensor, steps: int) -> list[Tensor]:
    """The images whose pixels, or equal parts of those, are the rows of `x`. Empty if there are none."""
    if x.rank == 4 and not x.is_a(Trait.VIEW, "Concat", "Constant"):
        return [x] if x.shape[1] >= TILE_HEIGHT // 2 and x.shape[2] > 1 else []
    if not steps or not x.rank or not x.inputs:
        return []
    if x.op == "Concat" and x.params["axis"] == x.rank - 1:
        return [x] if x.rank == 4 and all(_maps(part, 0) for part in x.inputs) else []
    if x.op == "Concat":
        parts = [_maps(part, steps - 1) for part in x.inputs[: MAX_MAPS + 1]]
        return [each for part in parts for each in part] if all(parts) else []
    source = x.inputs[0]
    keeps_rows = x.op == "Reshape" and source.rank and source.shape[-1] % x.shape[-1] == 0
    return _maps(source, steps - 1) if keeps_rows or x.params.get("perm", (-1,))[-1] == x.rank - 1 else []


def _pushed(y: Tensor, data: Sequence[Tensor]) -> Tensor | None:
    """`y`'s op on these operands, applied behind whatever moved them. None unless all were moved alike."""
    lead = next(x for x in data if not x.is_constant)
    if not lead.is_a(Trait.VIEW, "Concat") or lead.params.get("axis") == lead.rank - 1:
        return _on_map(y, data, lead)
    layout = (lead.op, lead.params, [x.shape for x in lead.inputs])
    if any(not x.is_constant and (x.op, x.params, [each.shape for each in x.inputs]) != layout for x in data):
        return None
    behind = zip(*(_constant_behind(x, lead) if x.is_constant else x.inputs for x in data))
    parts = [part for operands in behind if (part := _pushed(y, operands)) is not None]
    if len(parts) < len(lead.inputs):
        return None
    return parts[0].reshape((*lead.shape[:-1], -1)) if lead.op == "Reshape" else lead.with_inputs(*parts)


def _constant_behind(constant: Tensor, move: Tensor) -> list[Tensor]:
    """What a constant that broadcasts to `move` is to each of its inputs."""
    source = move.inputs[0]
    if move.op == "Concat":
        axis = move.params["axis"]
        sizes = [part.shape[axis] for part in move.inputs]
        return [constant] * len(sizes) if constant.shape[axis] == 1 else fn.split(constant, axis, sizes)
    if move.op == "Transpose":
        return [constant.transpose(fn.inverse(move.params["perm"]))]
    groups = source.shape[-1] // move.shape[-1]
    if constant.size == constant.shape[-1]:
        vector = fn.tile(constant.reshape((-1,)), [groups if constant.size > 1 else 1])
        return [vector.reshape((1,) * (source.rank - 1) + (-1,))]
    depth = move.shape[-1] if groups > 1 else constant.shape[-1]
    return [fn.broadcast_to(constant, resized(move.shape, move.rank - 1, depth)).reshape((*source.shape[:-1], -1))]


def _on_map(y: Tensor, data: Sequence[Tensor], image: Tensor) -> Tensor:
    length = max(x.shape[-1] for x in row_inputs(y))
    groups = image.shape[3] // length
    if groups == 1 or y.is_a(Kind.ELEMENTWISE):
        return on_images(y, [apart_from_product(x, y) for x in data])
    if y.op == "Softmax":
        return y.with_inputs(image.reshape((*image.shape[:2], -1, length))).reshape(image.shape)
    if y.op == "Conv2d":
        w, bias = y.inputs[1:]
    else:
        w, bias = fn.full(y, (1, 1, length, 1), 1 if y.op == "ReduceSum" else 1 / length), fn.full(y, (1,), 0)
    diagonal = fn.tile(w, (1, 1, groups, groups)) * np.kron(np.eye(groups), np.ones(w.shape[2:]))
    return fn.conv(image, diagonal, fn.tile(bias, [groups]))
