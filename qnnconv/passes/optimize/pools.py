"""Large windows of MaxPool, which take the HTP up to a hundred times as long as small ones that do the same."""

from qnnconv.graph import Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.rewrite import Rules

FAST_SIDE, MAX_SIDE = 9, 13

rules = Rules()


@rules("PoolMax2d")
def pool_in_steps(y: Tensor) -> Tensor | None:
    """MaxPool(x) of a large padded window -> MaxPool(MaxPool9x9(x)) of a smaller one."""
    window, pads, reach = y.params["filter_size"], y.params["pad_amount"], FAST_SIDE // 2
    if min(window) <= MAX_SIDE or not all(
        reach <= pad < side - reach for side, two in zip(window, pads) for pad in two
    ):
        return None
    first = y.with_inputs(*y.inputs, filter_size=(FAST_SIDE,) * 2, stride=(1, 1), pad_amount=((reach, reach),) * 2)
    rest = tuple((before - reach, after - reach) for before, after in pads)
    return y.with_inputs(first, filter_size=tuple(side - 2 * reach for side in window), pad_amount=rest)


@rules("PoolMax2d")
def reduce_the_only_window(y: Tensor) -> Tensor | None:
    """MaxPool(x) of one large window -> ReduceMax(Slice(x))."""
    (x,), window = y.inputs, y.params["filter_size"]
    if y.shape[1:3] != (1, 1) or min(window) < FAST_SIDE:
        return None
    for axis, (side, (before, _)) in enumerate(zip(window, y.params["pad_amount"]), 1):
        x = fn.slice_axis(x, axis, 0, side - before)
    return fn.reduce("ReduceMax", x, [1, 2])
