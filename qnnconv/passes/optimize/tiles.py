"""The tiles that the HTP keeps fp16 images in, and what work on them costs. A part-filled tile costs as a full one.

The cycles were measured with Qualcomm's estimator for SA8255, as what one more such op adds to a chain of them.
"""

import math

from qnnconv.graph import Kind, Shape, Tensor
from qnnconv.graph.cost import DDR_BYTES_PER_CYCLE

TILE_HEIGHT, TILE_WIDTH, TILE_DEPTH = 8, 4, 32
TILE_SIZE = TILE_HEIGHT * TILE_WIDTH * TILE_DEPTH

VECTOR_CYCLES = 40  # for each tile that an elementwise op writes, and each that a change of layout reads or writes
_DENSE_TAP_CYCLES = {1: 27, 2: 22, 3: 16}  # for a tile and 32 outputs, by the shorter side of the window
_DEPTHWISE_TAP_CYCLES = 10
_OP_CYCLES, _IMAGE_CYCLES = 2000, 500  # to start an op, and each further image of its batch


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def depth_tiles(channels: int) -> int:
    return -(-channels // TILE_DEPTH)


def tiles(shape: Shape) -> int:
    """A tensor of lower rank is an image with leading axes of length 1."""
    *batch, height, width, channels = (1, 1, 1, *shape)
    return math.prod(batch) * -(-height // TILE_HEIGHT) * -(-width // TILE_WIDTH) * depth_tiles(channels)


def conv_cycles(result: Shape, filters: Shape, is_depthwise: bool = False) -> int:
    height, width, inputs, _ = filters
    tap = _DEPTHWISE_TAP_CYCLES if is_depthwise else _DENSE_TAP_CYCLES[min(height, width, 3)] * depth_tiles(inputs)
    return tiles(result) * height * width * tap


def move_cycles(before: Shape, after: Shape) -> int:
    return 0 if before == after else VECTOR_CYCLES * (tiles(before) + tiles(after))


def modelled_cycles(y: Tensor) -> int:
    """Of any op on images. An activation is taken to fuse with the convolution before it."""
    return _OP_CYCLES + _IMAGE_CYCLES * (y.shape[0] - 1) + _work_cycles(y)


def _work_cycles(y: Tensor) -> int:
    x = y.inputs[0]
    if y.op == "Conv2d":
        w = y.inputs[1]
        is_depthwise = y.params["group"] > 1 and w.shape[2] == 1
        return conv_cycles(y.shape, w.shape, is_depthwise) + 2 * w.size // DDR_BYTES_PER_CYCLE
    if y.is_a(Kind.MOVEMENT):
        return move_cycles(x.shape, y.shape)
    is_fused = x.op == "Conv2d" and y.is_a(Kind.ELEMENTWISE) and len(y.inputs) == 1
    return 0 if is_fused else VECTOR_CYCLES * max(tiles(each.shape) for each in (y, x))


def fullest_grid(rows: int, depth: int) -> Shape:
    """The image of exactly so many pixels that fills the fewest tiles.

    Among equals it is over one tile wide, and nearest to four bands of rows: one for each of the HTP's vector threads.
    """
    shapes = [(1, height, rows // height, depth) for height in divisors(rows)]
    return min(
        shapes, key=lambda shape: (tiles(shape), shape[2] <= TILE_WIDTH, abs(math.log(shape[1] / (4 * TILE_HEIGHT))))
    )


def divisors(number: int) -> list[int]:
    low = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return sorted({*low, *(number // each for each in low)})
