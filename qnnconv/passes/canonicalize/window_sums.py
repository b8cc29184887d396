"""Box filters and moving sums that are written as differences of a running sum, whose digits would cancel in fp16."""

from qnnconv.graph import Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.rewrite import Rules

rules = Rules()


@rules("Sub")
def sum_over_the_window(y: Tensor) -> Tensor | None:
    """CumSum(x)[n:] - CumSum(x)[:-n] -> the sum of each n neighbours, by doubling."""
    match y.inputs:
        case [Tensor("Slice", [sums]) as later, Tensor("Slice", [same]) as earlier] if sums is same and y.is_float:
            if later.shape != earlier.shape or (found := _summed(sums)) is None:
                return None
        case _:
            return None
    x, axis = found
    late, early = ([range(*span) for span in each.params["ranges"]] for each in (later, earlier))
    length = late[axis].start - early[axis].start
    shifted = [*early[:axis], range(early[axis].start + length, early[axis].stop + length, early[axis].step)]
    if length <= 0 or early[axis].step < 0 or late != [*shifted, *early[axis + 1 :]]:
        return None
    return fn.sliced(_window_sums(fn.slice_axis(x, axis, 1, None), axis, length), early)


def _summed(y: Tensor) -> tuple[Tensor, int] | None:
    """The tensor and the axis of which `y` is the running sum. Zeros may be put in front of it."""
    match y:
        case Tensor("CumSum", [x]):
            return x, y.params["axis"]
        case Tensor("Concat", [zeros, Tensor("CumSum", [x]) as sums]) if zeros.scalar == 0:
            return (y.with_inputs(zeros, x), y.params["axis"]) if sums.params["axis"] == y.params["axis"] else None
        case Tensor("Pad", [Tensor("CumSum", [x]) as sums]) if not y.params["pad_constant_value"]:
            return None if y.params["pad_amount"][sums.params["axis"]][1] else (y.with_inputs(x), sums.params["axis"])
    return None


def _window_sums(x: Tensor, axis: int, length: int) -> Tensor:
    if length == 1:
        return x
    half = length // 2
    halves = _window_sums(x, axis, half)
    sums = fn.slice_axis(halves, axis, 0, -half) + fn.slice_axis(halves, axis, half, None)
    return fn.slice_axis(sums, axis, 0, -1) + fn.slice_axis(x, axis, length - 1, None) if length % 2 else sums
