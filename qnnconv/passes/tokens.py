"""Folding rows of tokens into images. The HTP works on tiles 8 pixels high, so one long row wastes most of each."""

import math

from qnnconv.graph import Graph, Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.ops import OPS, Kind
from qnnconv.graph.rewrite import Rules, rewrite
from qnnconv.passes.movement import spans

TILE_HEIGHT = 8
FEWEST_ROWS = 16
WIDEST = 64


def fold_shape(rows: int) -> tuple[int, int]:
    """The height and width of the image that holds this many rows, with some to spare."""
    height = TILE_HEIGHT * math.ceil(rows / (TILE_HEIGHT * WIDEST))
    return height, math.ceil(rows / height)


def fold_tokens(graph: Graph) -> None:
    """Any tensor is a matrix of rows by its last axis. Ops that treat each row alone run on the folded rows.

    A region starts at a product, and spreads to each such op that reads from it. Spare rows hold values that nothing
    reads; they begin as zeros, so they stay as tame as a real row.
    """
    images: dict[Tensor, Tensor] = {}  # the folded form of each tensor that has one

    def image_of(x: Tensor, rows: int) -> Tensor:
        if x.size == x.shape[-1]:  # the same for every row
            return x.reshape((1, 1, 1, x.size))
        if (known := lookup(x)) is None:
            known = images[x] = _fold(x, rows)
        return known

    def lookup(x: Tensor) -> Tensor | None:
        return images.get(x.inputs[0] if x.op == "Reshape" and x not in images and _keeps_rows(x) else x)

    def fold_rows(y: Tensor) -> Tensor | None:
        rows, data = y.size // y.shape[-1] if y.rank else 1, _row_inputs(y)
        if rows < FEWEST_ROWS or not data or any(x.size // x.shape[-1] not in (1, rows) for x in data):
            return None
        starts_region = y.op in ("Conv2d", "MatMul", "LayerNorm", "RmsNorm") and _wastes_tiles(y)
        if not starts_region and not any(x.size > x.shape[-1] and lookup(x) is not None for x in data):
            return None
        image = _on_images(y, [image_of(x, rows) for x in data])
        unfolded = fn.slice_axis(image.reshape((1, 1, -1, y.shape[-1])), 2, 0, rows)
        images[unfolded] = images[result := unfolded.reshape(y.shape)] = image
        return result

    rules = Rules()
    rules(Kind.ELEMENTWISE, Kind.ROWWISE, Kind.REDUCTION, "Conv2d", "MatMul", "Slice", "Concat")(fold_rows)
    rewrite(graph, rules, once=True)


def _fold(x: Tensor, rows: int) -> Tensor:
    height, width = fold_shape(rows)
    line = (
        fn.pad_axis(x.reshape((1, 1, rows, x.shape[-1])), 2, 0, height * width - rows) if height * width > rows else x
    )
    return line.reshape((1, height, width, x.shape[-1]))


def _keeps_rows(reshape: Tensor) -> bool:
    return reshape.shape[-1:] == reshape.inputs[0].shape[-1:]


def _wastes_tiles(y: Tensor) -> bool:
    return y.rank < 4 or min(y.shape[-3:-1]) == 1


def _row_inputs(y: Tensor) -> tuple[Tensor, ...]:
    """The inputs whose rows each give one row of `y`. Empty if the op mixes rows."""
    kind, last = OPS[y.op].kind, y.rank - 1
    if kind is Kind.ELEMENTWISE or (y.op == "Concat" and y.params["axis"] == last):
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
            by_row = kind is Kind.ROWWISE or y.params.get("axes") == (last,)
    return (x,) if by_row and x.is_float else ()


def _on_images(y: Tensor, images: list[Tensor]) -> Tensor:
    others = y.inputs[len(images) :]
    match y.op:
        case "MatMul":
            return y.with_inputs(images[0], others[0].reshape((1, 1, *others[0].shape[-2:])))
        case "Slice":
            return fn.sliced(images[0], [*map(range, images[0].shape[:3]), spans(y)[-1]])
        case "Concat":
            return fn.concat(images, 3)
    return y.with_inputs(*images, *others, **({"axes": (3,)} if "axes" in y.params else {}))
