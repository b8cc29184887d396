"""How an output was joined from pieces and channels, read off the graph, so that each can be scored on its own."""

from typing import NamedTuple

import numpy as np

from qnnconv.graph import Array, Kind, Tensor, Trait
from qnnconv.graph.decisions import NEGLIGIBLE_PROBABILITY, is_probability
from qnnconv.graph.ops import OPS

MAX_OPS = 400  # that are followed back from one output; what lies beyond counts as one piece
_PROPORTIONAL = (Trait.CAST, "Relu", "Prelu", "Neg", "Abs", "Add", "Sub", "Mul", "Div", "Gelu", "HardSwish", "Elu")


class Piece(NamedTuple):
    source: Tensor  # the op that computes it
    channels: range  # among the output's
    least_size: float  # its errors are held against at least this much


class Layout(NamedTuple):
    """Both arrays have the output's shape, though mostly not its size in memory."""

    pieces: list[Piece]
    channels: Array  # the channel of each element; 0 for padding
    scales: Array  # the relative size that weights and factors give each element


def layout_of(output: Tensor) -> Layout:
    """For an output of a canonical graph."""
    walk = _Walk()
    channels, scales = walk.follow(output, 0.0)
    return Layout(walk.pieces, channels, scales)


class _Walk:
    """Labels the channels where they are computed, and sends the labels through the ops that follow."""

    def __init__(self) -> None:
        self.pieces: list[Piece] = []
        self._known: dict[tuple[Tensor, float], tuple[Array, Array]] = {}
        self._ops_left = MAX_OPS

    def follow(self, y: Tensor, least_size: float) -> tuple[Array, Array]:
        if (y, least_size) not in self._known:
            self._ops_left -= 1
            channels, scales = self._labels(y, least_size)
            self._known[y, least_size] = np.broadcast_to(channels, y.shape), np.broadcast_to(scales, y.shape)
        return self._known[y, least_size]

    def _labels(self, y: Tensor, least_size: float) -> tuple[Array, Array]:
        if y.op == "Sigmoid":
            least_size = NEGLIGIBLE_PROBABILITY
        elif y.op == "Softmax":
            least_size = NEGLIGIBLE_PROBABILITY / y.shape[-1]
        elif y.op == "Mul" and not is_probability(y):
            least_size = 0
        whole = [x for x in y.inputs if x.shape == y.shape and x.is_real and not x.is_constant]
        if self._ops_left > 0 and y.inputs:
            if y.is_a(Kind.MOVEMENT) and (y.op == "Concat" or all(x.is_constant for x in y.inputs[1:])):
                return self._moved(y, least_size)
            if whole and (y.is_a(Kind.ELEMENTWISE) or y.is_a(Trait.CAST, "Softmax", "LogSoftmax")):
                kept = y.is_a(*_PROPORTIONAL, "FakeQuantize")
                channels, scales = self.follow(whole[0], least_size)
                if len(whole) > 1 or not kept:
                    return channels, np.ones((), np.float32)
                is_scaled = y.op == "Mul" and y.inputs[1].is_constant and y.inputs[1].scalar is None
                return channels, scales * _relative(np.abs(y.inputs[1].value)) if is_scaled else scales
        return self._new_piece(y, least_size)

    def _moved(self, y: Tensor, least_size: float) -> tuple[Array, Array]:
        data = y.inputs if y.op == "Concat" else y.inputs[:1]
        indices = [x.value for x in y.inputs[len(data) :]]
        labels = [self.follow(x, least_size) for x in data]

        def move(side: int, fill: int) -> Array:
            changes = {"pad_constant_value": fill} if y.op == "Pad" else {}
            return np.asarray(OPS[y.op].evaluate(*(each[side] for each in labels), *indices, **y.params | changes))

        return move(0, 0), move(1, 1)

    def _new_piece(self, y: Tensor, least_size: float) -> tuple[Array, Array]:
        axis = _channel_axis(y)
        count = 1 if axis is None else y.shape[axis]
        first = self.pieces[-1].channels.stop if self.pieces else 1
        self.pieces.append(Piece(y, range(first, first + count), least_size))
        shape = [count if at == axis else 1 for at in range(y.rank)]
        gains = None if axis is None else channel_gains(y)
        scales = np.ones((), np.float32) if gains is None else _relative(gains).reshape(shape)
        return np.arange(first, first + count, dtype=np.int32).reshape(shape), scales


def channel_gains(y: Tensor) -> Array | None:
    """How large each channel of a layer is, for inputs of unit size. None for other ops."""
    if not (y.is_a(Trait.PRODUCT, Trait.NORM) and y.is_real and y.inputs[1].is_constant):
        return None
    weights = y.inputs[1].value.mT if y.params.get("transpose_in1") else y.inputs[1].value
    rows = weights.reshape(-1, weights.shape[-1])
    return np.sqrt(np.einsum("io,io->o", rows, rows))


def _channel_axis(y: Tensor) -> int | None:
    if y.rank < 2 or y.is_constant:
        return None
    if y.op == "MatMul" and not y.inputs[1].is_constant:  # such as a few masks, each over many pixels
        return y.rank - 2 if 1 < y.shape[-2] < y.shape[-1] else y.rank - 1
    is_channels_last = y.is_a(Trait.PRODUCT, Trait.NORM, "PoolMax2d", "PoolAvg2d", "ResizeBilinear", "GridSample")
    return y.rank - 1 if is_channels_last or y.rank != 4 else 1


def _relative(sizes: Array) -> Array:
    """A channel whose weights are next to nothing holds only its bias, and is as large as the others."""
    largest = np.nan_to_num(sizes).max() or 1
    return np.where(sizes > largest * 1e-6, sizes / largest, 1).astype(np.float32)
