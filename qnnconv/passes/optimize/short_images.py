"""A batch of images that are only a few rows high, as lines of text are, packed into one image.

Two rows fill a quarter of a tile. Packed, each image is one row, and each channel is followed by the same channel
of the image's other rows. A convolution then slides along the width alone, and its weights mix the rows.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from qnnconv.graph import Array, Graph, Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.convolutions import depth_to_space, is_depthwise
from qnnconv.graph.rewrite import Rules, rewrite
from qnnconv.passes.optimize.affine import has_weights
from qnnconv.passes.optimize.tiles import TILE_DEPTH, TILE_HEIGHT, modelled_cycles, round_up

MAX_ROWS = TILE_HEIGHT // 2
MAX_DEPTH = 1024  # channels of all rows together; dense weights grow with their square
MAX_SHARE = 0.85  # of the modelled cycles that a region may still take once it is packed
# Spare rows and channels hold these ops' values at zero, which are all tame.
_ELEMENTWISE = ("Add", "Sub", "Mul", "Relu", "Clip", "HardSwish", "Sigmoid", "Tanh", "Gelu")


class _Packed(NamedTuple):
    image: Tensor  # [1, batch, width, channels × slots]
    slots: int  # for each channel's rows. A power of two, as the HTP is slow at groups of other sizes


def pack_short_images(graph: Graph) -> None:
    """Each connected region is packed if that saves more than packing and unpacking it take."""
    results: dict[Tensor, Tensor] = {}
    for region in _regions(graph):
        packer = _Packer(region)
        ends = {y: packer.unpacked(y) for y in region if any(reader not in region for reader in y.readers)}
        old = set(graph.order(ends))
        made = [y for y in graph.order(ends.values()) if y.inputs and y not in old]
        if sum(map(modelled_cycles, made)) <= MAX_SHARE * sum(map(modelled_cycles, region)):
            results |= ends
    rules = Rules()

    @rules("Conv2d", "ReduceMean", *_ELEMENTWISE)
    def pack_short_images(y: Tensor) -> Tensor | None:
        return results.get(y)

    rewrite(graph, rules, once=True)


def _regions(graph: Graph) -> Iterator[dict[Tensor, None]]:
    inside = dict.fromkeys(filter(_can_pack, graph.order()))
    for y in reversed(list(inside)):  # a region is left where it has few channels, and no activation is left unfused
        widens = y.op in _ELEMENTWISE or y.shape[3] > y.inputs[0].shape[3]
        if widens and not any(reader in inside for reader in y.readers):
            del inside[y]
    places = {y: at for at, y in enumerate(inside)}
    while inside:
        region = [inside.popitem()[0]]
        for y in region:
            for other in (*y.inputs, *y.readers):
                if other in inside:
                    del inside[other]
                    region.append(other)
        if any(y.op == "Conv2d" and y.shape[1] > 1 for y in region):
            yield dict.fromkeys(sorted(region, key=places.__getitem__))


def _can_pack(y: Tensor) -> bool:
    data = [x for x in y.inputs if not x.is_constant]
    if not data or not all(x.is_float and x.rank == 4 and 1 < x.shape[0] == y.shape[0] for x in (y, *data)):
        return False
    if any(x.shape[1] > MAX_ROWS or x.shape[1] * x.shape[3] > MAX_DEPTH for x in (y, *data)):
        return False
    if y.op == "Conv2d":
        is_simple = y.params["group"] == 1 or (is_depthwise(y) and y.shape[3] == y.params["group"])
        return is_simple and has_weights(y) and y.inputs[1].encoding is None and y.params["dilation"] == (1, 1)
    if y.op == "ReduceMean":
        return y.params["axes"] == (1, 2)
    return y.op in _ELEMENTWISE and all(x.size == 1 if x.is_constant else x.shape[3] == y.shape[3] for x in y.inputs)


class _Packer:
    def __init__(self, region: dict[Tensor, None]) -> None:
        self._packed: dict[Tensor, _Packed] = {}
        for y in region:
            with y.graph.at(y.origin):
                self._packed[y] = self._op(y)

    def unpacked(self, y: Tensor) -> Tensor:
        (image, slots), (batch, rows, width, channels) = self._packed[y], y.shape
        with y.graph.at(y.origin):
            stacked = _mixed(image, _places(y, slots).T)
            return depth_to_space(stacked.reshape((batch, 1, width, rows * channels)), (rows, 1))

    def _operand(self, x: Tensor) -> _Packed:
        if x not in self._packed:
            batch, rows, width, _ = x.shape
            stacked = x.apply("SpaceToDepth", block_size=(rows, 1)) if rows > 1 else x
            image = _mixed(stacked.reshape((1, batch, width, -1)), _places(x, _slots(x)))
            self._packed[x] = _Packed(image, _slots(x))
        return self._packed[x]

    def _op(self, y: Tensor) -> _Packed:
        if y.op == "Conv2d":
            return self._conv(y)
        if y.op == "ReduceMean":
            (x,) = y.inputs
            image, slots = self._operand(x)
            by_row = _places(x, slots).reshape(x.shape[1], x.shape[3], -1)
            return _Packed(_mixed(fn.reduce("ReduceMean", image, [2]), by_row.mean(0).T @ _places(y, 1)), 1)
        slots = max(_slots(y), *(self._operand(x).slots for x in y.inputs if not x.is_constant))
        operands = [x if x.is_constant else self._like(x, y, slots) for x in y.inputs]
        if y.shape[0] <= TILE_HEIGHT:  # within one band of rows, a Tile is faster than broadcasting along the width
            operands = [x if x.is_constant else fn.broadcast_to(x, (y.shape[2], 1)) for x in operands]
        return _Packed(y.with_inputs(*operands), slots)

    def _like(self, x: Tensor, y: Tensor, slots: int) -> Tensor:
        """An operand of `y`, broadcast over its rows."""
        own = self._operand(x)
        if (own.slots, x.shape[1]) == (slots, y.shape[1]):
            return own.image
        return _mixed(own.image, np.tile(_places(x, own.slots), (y.shape[1] // x.shape[1], 1)).T @ _places(y, slots))

    def _conv(self, conv: Tensor) -> _Packed:
        x, w, bias = conv.inputs
        image, before = self._operand(x)
        is_dense = conv.params["group"] == 1
        slots = _slots(conv) if is_dense else max(before, _slots(conv))
        if not is_dense:
            image, before = self._like(x, x, slots), slots
        (step, stride), ((above, _), pads) = conv.params["stride"], conv.params["pad_amount"]
        tap, source, target = np.indices((w.shape[0], before, slots))
        meets = (source == target * step + tap - above) & (source < x.shape[1]) & (target < conv.shape[1])
        shape = (1, w.shape[1], image.shape[3] if is_dense else slots, _depth(conv, slots))

        def filters() -> Array:
            mixed = np.einsum("hwio,hst->wisot", w.value, meets).reshape(1, w.shape[1], -1, w.shape[3] * slots)
            return np.pad(mixed, [(0, size - have) for size, have in zip(shape, mixed.shape)])

        biases = np.tile(bias.value, conv.shape[1]) @ _places(conv, slots)
        weights = conv.graph.lazy_constant(shape, w.dtype, filters), conv.graph.constant(biases, bias.dtype)
        geometry = {"stride": (1, stride), "pad_amount": ((0, 0), pads)}
        return _Packed(conv.with_inputs(image, *weights, **geometry, group=1 if is_dense else shape[3] // slots), slots)


def _slots(x: Tensor) -> int:
    return 1 << (x.shape[1] - 1).bit_length()


def _depth(x: Tensor, slots: int) -> int:
    """Groups that end within a tile are slow too."""
    return round_up(x.shape[3] * slots, TILE_DEPTH)


def _places(x: Tensor, slots: int) -> Array:
    """A matrix of zeros and ones that takes [row, channel] to the packed channels."""
    row, channel = np.indices((x.shape[1], x.shape[3])).reshape(2, -1)
    return ((channel * slots + row)[:, None] == np.arange(_depth(x, slots))).astype(np.float32)


def _mixed(image: Tensor, matrix: Array) -> Tensor:
    return fn.conv(image, image.graph.constant(matrix[None, None], image.dtype))
