"""Exact rounding of float formulas that become indices, such as Floor(point * width)."""

from qnnconv.graph import Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.exact_formulas import ExactFormulas
from qnnconv.graph.integers import EXACT_IN_FP16, INT32_MIN, is_integer
from qnnconv.graph.rewrite import Rules
from qnnconv.graph.wide_inputs import is_wide_input
from qnnconv.passes.canonicalize.whole_numbers.inputs import truncated_input
from qnnconv.passes.canonicalize.whole_numbers.whole import KEEP_WHOLE, Integers, is_wide_float

_GAIN = 4  # the formula may then be off by 0.001, and round the other way only that near to a whole number
_COARSE = EXACT_IN_FP16 // 8  # from here on, fp16 holds no more than quarters
_FRACTION_BITS = 21


def exactly_rounded(y: Tensor, formulas: ExactFormulas) -> Tensor | None:
    """The result of a Floor, Ceil, Round or Cast in int32, if its input is known better than fp16 holds it."""
    exact = formulas(y.inputs[0], _GAIN)
    return fn.broadcast_to(exact.rounded(y.op), y.shape) if exact.exact_reach > _COARSE else None


def rules(integers: Integers, formulas: ExactFormulas) -> Rules:
    found = Rules()
    rounded: set[Tensor] = set()  # the formulas whose whole parts were taken here

    @found("Cast", "Floor", "Ceil", "Round")
    def round_in_fixed_point(y: Tensor) -> Tensor | None:
        """Floor(formula) -> the same in int32 fixed point, for any way of rounding that leads to wide integers."""
        x = y.inputs[0]
        if not is_wide_float(x) or not _becomes_index(y) or integers(x) is not None:
            return None
        if y.op == "Cast" and (y.is_float or truncated_input(x) is not None):
            return None
        if (whole := exactly_rounded(y, formulas)) is None:
            return None
        if not is_wide_input(x):  # reading an input takes such a difference itself
            rounded.add(x)
        return whole.apply("Rounded", INT32_MIN).cast(y.dtype)

    @found("Sub")
    def take_fraction_in_fixed_point(y: Tensor) -> Tensor | None:
        """x - Floor(x) -> the same in int32 fixed point. A sampler's weights must agree with its indices."""
        if not any(a in rounded and integers(b) is not None for a, b in (y.inputs, y.inputs[::-1])):
            return None
        whole, steps = formulas(y, _GAIN).split(_FRACTION_BITS)
        coarser = 2**_FRACTION_BITS // EXACT_IN_FP16 - 1
        fraction = (steps / coarser).cast(y.dtype) * (coarser / 2**_FRACTION_BITS)
        return fn.broadcast_to(whole.cast(y.dtype) + fraction, y.shape)

    return found


def _becomes_index(y: Tensor) -> bool:
    """Whether it, or whole numbers that are computed from it, are cast to integers of 32 bits or more."""
    stack, seen = [y], {y}
    while stack:
        if is_integer((x := stack.pop()).dtype) and x.dtype.itemsize >= 4:
            return True
        readers = [each for each in x.readers if x.is_float and each.is_a("Cast", *KEEP_WHOLE) and each not in seen]
        stack += readers
        seen.update(readers)
    return False
