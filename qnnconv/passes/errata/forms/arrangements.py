"""Other forms that keep an op, and change its neighbours, shape or type, which the SDK picks its kernels by."""

from collections.abc import Mapping

import numpy as np

from qnnconv.graph import Kind, Tensor, Trait
from qnnconv.graph import functions as fn
from qnnconv.graph.errata import barrier
from qnnconv.graph.ops import OPS
from qnnconv.graph.types import INT32
from qnnconv.passes.errata.forms.registry import TO_CODES, behind_barrier, form

_WINDOWED = ("Conv2d", "TransposeConv2d", "PoolMax2d", "PoolAvg2d")
_MAX_PARTS = 16  # that one op is split into
_MAX_GATHERED = 2**22  # elements, as each takes a stored index


@form("a barrier before its {op}")
def barrier_before(y: Tensor) -> Tensor | None:
    """op(x) -> op(barrier(x)), so that the two are not fused."""
    inputs = list(map(behind_barrier, y.inputs))
    if y.name is None:
        return y.with_inputs(*inputs)
    y.graph.rewire(y, inputs)  # an output cannot be replaced
    return None


@form("passing its {op} through fp16", "FakeQuantize", *TO_CODES)
def through_fp16(y: Tensor) -> Tensor:
    """FakeQuantize(x) -> barrier(FakeQuantize(barrier(Cast(x)))), which leaves no conversion from codes to codes."""
    x = y.inputs[0]
    return barrier(y.with_inputs(barrier(x.apply("Cast", dtype=x.dtype)).apply("Cast", dtype=x.dtype)))


@form("running its {op} in fp16", Trait.PRODUCT, Trait.NORM, Kind.ELEMENTWISE, Kind.REDUCTION, Kind.ROWWISE, *_WINDOWED)
def in_fp16(y: Tensor) -> Tensor | None:
    """FakeQuantize(op(x)) -> FakeQuantize(Cast(op(x))). An op whose result has no encoding runs in floats."""
    quantized = any(x.before(Trait.SELECTS).is_a("FakeQuantize", "DequantizeLinear") for x in y.inputs)
    return y.apply("Cast", dtype=y.dtype) if y.is_float and quantized else None


@form("summing its {op} in two parts", "Conv2d", "MatMul")
def split_sum(y: Tensor) -> Tensor | None:
    """product(x, w) -> product(x1, w1) + product(x2, w2), over halves of the input's channels."""
    x, w, *bias = y.inputs
    if y.params.get("group", 1) > 1 or x.shape[-1] < 2:
        return None
    halves = [x.shape[-1] // 2, x.shape[-1] - x.shape[-1] // 2]
    xs, ws = fn.split(x, -1, halves), fn.split(w, -1 if y.params.get("transpose_in1") else -2, halves)
    second = y.with_inputs(xs[1], ws[1], *(fn.full(each, each.shape, 0) for each in bias))
    return y.with_inputs(xs[0], ws[0], *bias) + behind_barrier(second)


@form("padding before its {op}", "Conv2d", "Conv3d", "PoolAvg2d")
def pad_first(y: Tensor) -> Tensor | None:
    """op(x, pads) -> op(barrier(Pad(x)))."""
    (x, *weights), pads = y.inputs, y.params["pad_amount"]
    if not np.any(pads):
        return None
    return y.with_inputs(barrier(fn.pad(x, [(0, 0), *pads, (0, 0)])), *weights, pad_amount=((0, 0),) * len(pads))


@form("running its {op} on one sample at a time", Trait.PRODUCT, Trait.NORM, Kind.ELEMENTWISE, Kind.ROWWISE, *_WINDOWED)
def split_batch(y: Tensor) -> Tensor | None:
    """op(x) -> Concat(op(x[0]), op(x[1]), ...)."""
    if y.rank < 3 or not 1 < y.shape[0] <= _MAX_PARTS:
        return None
    count = len(y.inputs) if y.is_a(Kind.ELEMENTWISE, "MatMul") else 1
    batched = [at < count and x.rank == y.rank and x.shape[0] > 1 for at, x in enumerate(y.inputs)]

    def sample(at: int) -> Tensor:
        inputs = (fn.slice_axis(x, 0, at, at + 1) if split else x for x, split in zip(y.inputs, batched))
        return y.with_inputs(*map(behind_barrier, inputs))

    return fn.concat([sample(at) for at in range(y.shape[0])], 0)


@form("computing the channels of its {op} in two parts", "Conv2d")
def split_channels(y: Tensor) -> Tensor | None:
    """Conv(x, w) -> Concat(Conv(x, w1), Conv(x, w2)). A grouped one is split between groups."""
    (x, w, bias), groups = y.inputs, y.params["group"]
    units = groups if groups > 1 else y.shape[-1]
    if units < 2:
        return None
    shares = [units // 2, units - units // 2]

    def split(tensor: Tensor) -> list[Tensor]:
        return fn.split(tensor, -1, [share * tensor.shape[-1] // units for share in shares])

    parts = zip(split(x) if groups > 1 else [x, x], split(w), split(bias), shares if groups > 1 else [1, 1])
    return fn.concat([barrier(y.with_inputs(behind_barrier(a), b, c, group=n)) for a, b, c, n in parts], -1)


@form("swapping the height and width of its {op}", *_WINDOWED)
def swap_axes(y: Tensor) -> Tensor:
    """op(x, w) -> Transpose(op(Transpose(x), Transpose(w))). Most kernels treat rows and columns differently."""
    x, *weights = y.inputs
    weights[:1] = [w.transpose((1, 0, 2, 3)) for w in weights[:1]]
    swapped: Mapping[str, object] = {key: value[::-1] for key, value in y.params.items() if isinstance(value, tuple)}
    result = y.with_inputs(barrier(x.transpose((0, 2, 1, 3))), *weights, **swapped)
    return barrier(result).transpose((0, 2, 1, 3))


@form("computing its {op} at every place", "Conv2d", "PoolMax2d", "PoolAvg2d")
def stride_afterwards(y: Tensor) -> Tensor | None:
    """op(x, stride) -> Slice(op(x))."""
    if max(stride := y.params["stride"]) == 1:
        return None
    dense = barrier(y.with_inputs(*y.inputs, stride=(1, 1)))
    return fn.sliced(dense, [range(0, size, step) for size, step in zip(dense.shape, (1, *stride, 1))])


@form("a flat shape for its {op}", Kind.ELEMENTWISE, Kind.ROWWISE)
def flatten(y: Tensor) -> Tensor | None:
    """op(x) -> Reshape(op(Reshape(x))), as rows and with nothing left to broadcast."""
    if y.rank < 2:
        return None
    count = len(y.inputs) if y.is_a(Kind.ELEMENTWISE) else 1

    def rows(x: Tensor) -> Tensor:
        if x.size == 1 < y.size:
            return x.reshape((1, 1))
        return behind_barrier(fn.broadcast_to(x, y.shape).reshape((-1, y.shape[-1])))

    return behind_barrier(y.with_inputs(*map(rows, y.inputs[:count]), *y.inputs[count:])).reshape(y.shape)


@form("gathering in place of its {op}", Trait.RESHUFFLE, "Upsample", "SpaceToDepth", "DepthToSpace", "PixelShuffle")
def gather(y: Tensor) -> Tensor | None:
    """move(x) -> Gather(x, the places that the move reads)."""
    x = y.inputs[0]
    if max(x.size, y.size) > _MAX_GATHERED:
        return None
    places = OPS[y.op].run([np.arange(x.size, dtype=np.int32).reshape(x.shape)], y.params, INT32)
    flat = behind_barrier(x).reshape((-1,))
    return behind_barrier(flat.apply("Gather", y.graph.constant(places.ravel()), axis=0)).reshape(y.shape)


@form("a barrier before its {op} that changes the layout")
def relayout_before(y: Tensor) -> Tensor | None:
    """op(x) -> op(Reshape(barrier(Reshape(x)))), which also undoes how the SDK has tiled x."""
    inputs = [behind_barrier(behind_barrier(x.reshape((1, -1))).reshape(x.shape)) for x in y.inputs]
    return y.with_inputs(*inputs) if y.name is None else None
