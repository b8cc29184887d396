"""Folding rows of tokens and 1-D signals into images.

The HTP works on tiles 8 pixels high and 4 wide, so one long row wastes most of each. Any tensor is a matrix of rows
by its last axis; its image holds those rows in reading order, then some spare ones that nothing real depends on.
Spare rows start as zeros, so their values stay as tame as a real row's.
"""

import math

import numpy as np

from qnnconv.graph import Graph, Kind, Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.rewrite import Rules, rewrite
from qnnconv.passes.canonicalize.movement import spans
from qnnconv.passes.optimize.tiles import TILE_DEPTH, TILE_HEIGHT, TILE_WIDTH, fullest_grid, round_up, tiles
from qnnconv.passes.plan import TOKEN_HEIGHTS, Choices

MIN_ROWS = 16  # fewer would fill under half a tile
LONG = 256  # rows; beyond this the HTP is slow at anything that handles them as one line
REGION_STARTS = ("Conv2d", "MatMul", "LayerNorm", "RmsNorm")


def fold_tokens(graph: Graph, choices: Choices, integer: bool) -> None:
    """Folding starts at a convolution, a MatMul or a norm, and spreads to each op that treats the rows alike."""
    folder = _Folder(graph, choices.token_height, integer)
    rules = Rules()
    rules(Kind.ELEMENTWISE, Kind.ROWWISE, Kind.REDUCTION, "Conv2d", "MatMul", "Slice", "Concat")(folder.fold_rows)
    rewrite(graph, rules, once=True)


class _Folder:
    def __init__(self, graph: Graph, height: int | None, integer: bool) -> None:
        self._integer = integer
        self._height = height
        self._strides = _strides_ahead(graph)
        self._images: dict[Tensor, Tensor] = {}

    def fold_rows(self, y: Tensor) -> Tensor | None:
        """op(rows) -> unfold(op(fold(rows))). The next op that is folded reads the image directly."""
        if not y.rank or (_rows(y) < MIN_ROWS and not _is_short_batch(y)):
            return None
        image = self._slide(y) if _is_signal_conv(y) else self._row_by_row(y)
        if image is None:
            return None
        line = fn.slice_axis(image.reshape((1, 1, -1, y.shape[-1])), 2, 0, _rows(y))
        result = line.reshape(y.shape)
        self._images[line] = self._images[result] = image
        return result

    def _row_by_row(self, y: Tensor) -> Tensor | None:
        rows, data = _rows(y), row_inputs(y)
        if not data or any(_rows(x) not in (1, rows) for x in data):
            return None
        if y.op == "Slice" and rows <= LONG and not any(y in row_inputs(reader) for reader in y.readers):
            return None  # keys and values: unfolding them whole, and then slicing, is quicker
        known = [image for x in data if _rows(x) > 1 and (image := self._known(x)) is not None]
        if known:
            height, width = known[0].shape[1:3]
        elif y.op in REGION_STARTS and _wastes_tiles(y):
            height, width = self._geometry(rows, self._strides.get(y, 1))
        else:
            return None
        return on_images(y, [self._image(x, height, width) for x in data])

    def _slide(self, conv: Tensor) -> Tensor | None:
        """A 1-D convolution. Each image row borrows the overlap that it needs from the rows above and below."""
        x, w, bias = conv.inputs
        stride, (before, after) = conv.params["stride"][1], conv.params["pad_amount"][1]
        reach = (w.shape[1] - 1) * conv.params["dilation"][1] + 1
        known, needed = self._known(x), max(_rows(x), _rows(conv) * stride)
        if known is not None and known.shape[2] % stride == 0 and _rows(known) >= needed:
            height, width = known.shape[1:3]
        else:
            height, width = self._geometry(needed, stride * self._strides.get(conv, 1))
        beyond = reach - stride - before
        if max(before, beyond) > width:
            return None
        image = self._image(x, height, width)
        if after and image is known and _rows(image) > _rows(x):  # spare rows now stand in for padding
            image = image * (np.arange(height * width) < _rows(x)).reshape(1, height, width, 1)
        image = _with_overlap(image, before, beyond)
        return conv.with_inputs(image, w, bias, stride=(1, stride), pad_amount=((0, 0), (0, 0)))

    def _geometry(self, rows: int, stride: int) -> tuple[int, int]:
        """The height and width to fold to, such that the width can still be divided by `stride`."""
        final = math.ceil(rows / stride)
        height = self._height or (TILE_HEIGHT if self._integer and final < LONG else _best_height(final))
        padded, exact = (1, height, math.ceil(final / height), 1), fullest_grid(final, 1)
        is_exact = not (self._height or self._integer) and rows % stride == 0 and math.prod(padded) > final
        if is_exact and tiles(exact) <= tiles(padded) and exact[1] <= 2 * max(TOKEN_HEIGHTS):
            return exact[1], exact[2] * stride  # which needs no Pad before it and no Slice after it
        return height, padded[2] * stride

    def _known(self, x: Tensor) -> Tensor | None:
        same_rows = x.op == "Reshape" and x.shape[-1:] == x.inputs[0].shape[-1:]
        return self._images.get(x.inputs[0] if same_rows and x not in self._images else x)

    def _image(self, x: Tensor, height: int, width: int) -> Tensor:
        depth, known = x.shape[-1], self._known(x)
        if _rows(x) == 1:
            return x.reshape((1, 1, 1, depth))
        if known is not None and known.shape[1:3] == (height, width):
            return known
        if spare := height * width - _rows(x):
            upright = _rows(x) > LONG and depth % (2 * TILE_DEPTH) == 0
            line = x.reshape((1, -1, depth // (2 * TILE_DEPTH), 2 * TILE_DEPTH) if upright else (1, 1, -1, depth))
            x = fn.pad_axis(line, 1 if upright else 2, 0, spare)
        return x.reshape((1, height, width, depth))


def _best_height(rows: int) -> int:
    """The one that fills the fewest tiles, given that the HTP overlaps its units' work on different bands of rows."""

    def cost(height: int) -> float:
        width = math.ceil(rows / height)
        overlap = {8: 1.12, 16: 1.0, 24: 0.98, 32: 0.97 if width >= 32 else 1.01}[
            height
        ]  # relative cycles for each tile
        return height * round_up(width, TILE_WIDTH) * overlap

    return min((height for height in TOKEN_HEIGHTS if height == TILE_HEIGHT or rows >= 8 * height), key=cost)


def _is_short_batch(y: Tensor) -> bool:
    """Such as the gates of a few images. Each takes tiles of its own, where one would hold them all."""
    return y.rank == 4 and y.shape[0] > 1 and _rows(y) <= TILE_HEIGHT


def _wastes_tiles(y: Tensor) -> bool:
    return y.rank < 4 or min(y.shape[-3:-1]) == 1 or (2 * y.shape[-3] <= TILE_HEIGHT and y.shape[-2] > 4 * LONG)


def _rows(x: Tensor) -> int:
    return math.prod(x.shape[:-1])


def _is_signal_conv(y: Tensor) -> bool:
    if y.op != "Conv2d" or any(x[:2] != (1, 1) for x in (y.shape, y.inputs[0].shape)) or y.inputs[1].shape[0] != 1:
        return False
    return not any(y.params["pad_amount"][0]) and not row_inputs(y)


def _strides_ahead(graph: Graph) -> dict[Tensor, int]:
    """By what factor the 1-D convolutions after each tensor shorten it, while it stays long enough to fold."""
    ahead: dict[Tensor, int] = {}
    for y in reversed(graph.order()):
        factor = ahead.get(y, 1)
        if _is_signal_conv(y):
            factor = factor * y.params["stride"][1] if _rows(y) >= 4 * MIN_ROWS else 1
        for x in y.inputs if factor > 1 else ():
            if _is_signal_conv(y) or x.size == y.size or _rows(x) == _rows(y):
                ahead[x] = max(ahead.get(x, 1), factor)
    return ahead


def _with_overlap(image: Tensor, before: int, beyond: int) -> Tensor:
    width = image.shape[2]
    above = fn.pad_axis(fn.slice_axis(image, 2, width - before, width), 1, 1, -1)
    below = fn.pad_axis(fn.slice_axis(image, 2, 0, max(beyond, 0)), 1, -1, 1)
    return fn.concat([above, fn.slice_axis(image, 2, 0, width + min(beyond, 0)), below], 2)


def row_inputs(y: Tensor) -> tuple[Tensor, ...]:
    """The inputs whose rows each give one row of `y`. Empty if the op mixes rows."""
    last = y.rank - 1
    if y.is_a(Kind.ELEMENTWISE) or (y.op == "Concat" and y.params["axis"] == last):
        return y.inputs if all(x.is_float or x.dtype.kind == "b" for x in (y, *y.inputs)) else ()
    x = y.inputs[0]
    match y.op:
        case "Conv2d":
            by_row = y.inputs[1].shape[:2] == (1, 1) == y.params["stride"] and x.shape[:3] == y.shape[:3]
        case "MatMul":
            by_row = math.prod(y.inputs[1].shape[:-2]) == 1
        case "Slice":
            by_row = spans(y)[:last] == [range(size) for size in x.shape[:last]]
        case _:
            by_row = y.is_a(Kind.ROWWISE) or y.params.get("axes") == (last,)
    return (x,) if by_row and x.is_float else ()


def on_images(y: Tensor, images: list[Tensor]) -> Tensor:
    others = y.inputs[len(images) :]
    match y.op:
        case "MatMul":
            return y.with_inputs(images[0], others[0].reshape((1, 1, *others[0].shape[-2:])))
        case "Slice":
            return fn.sliced(images[0], [*map(range, images[0].shape[:3]), spans(y)[-1]])
        case "Concat":
            return fn.concat(images, 3)
    return y.with_inputs(*images, *others, **({"axes": (3,)} if "axes" in y.params else {}))
