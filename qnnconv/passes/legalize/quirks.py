"""Guards around ops that the HTP gets wrong for some values. To be applied once."""

import math

from qnnconv.graph import Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.integers import EXACT_IN_FLOAT32, EXACT_IN_FP16, INT32_MAX, INT32_MIN, is_integer
from qnnconv.graph.ranges import Bounds
from qnnconv.graph.rewrite import Rules
from qnnconv.graph.types import FLOAT16, FP16_MAX, INT32

SMALLEST_FP16 = 2.0**-24
UNDERFLOWING_EXPONENT = -18.0
LONG_COUNT = 2**12  # elements
_DOMAINS = {"Exp": (UNDERFLOWING_EXPONENT, 11.0859375), "Log": (SMALLEST_FP16, FP16_MAX), "Atan": (-8192, 8192)}

clips = Rules()
floats = Rules()


def _limits(y: Tensor) -> tuple[float, float]:
    """The range that an op clips its input to."""
    if y.op in ("Max", "Min") and (bound := y.inputs[1].scalar) is not None:
        return (bound, math.inf) if y.op == "Max" else (-math.inf, bound)
    return y.params.get("min_value", 0 if y.op == "Relu" else -math.inf), y.params.get("max_value", math.inf)


@clips("Max", "Min", "Clip", "Relu")
def fold_disjoint_clips(y: Tensor) -> Tensor | None:
    """The compiler joins them into one clip, with its ends the wrong way round."""
    (low, high), (least, most) = _limits(y), _limits(y.inputs[0])
    return fn.full(y, y.shape, low) if most < low else fn.full(y, y.shape, high) if least > high else None


@floats("Exp", "Log", "Atan")
def keep_within_domain(y: Tensor) -> Tensor | None:
    """Exp is NaN below -88 and above 11.09, Log makes -7.6 of zero, and Atan is NaN near fp16's end."""
    widest = {"Exp": 16, "Log": 8}.get(y.op, 0)
    if all(x.op == "FakeQuantize" and x.params["encoding"].bits <= widest for x in (*y.inputs, *y.readers)):
        return None  # it runs on integer codes
    x, (low, high) = y.inputs[0], _DOMAINS[y.op]
    if x.op == "Clip" and low <= x.params["min_value"] and x.params["max_value"] <= high:
        return None
    return y.with_inputs(fn.clip(x, low, high))


@floats("Pow")
def mend_extreme_powers(power: Tensor) -> Tensor:
    """A power that underflows is NaN, and 0 to the power of 0 is 0."""
    base, exponent = power.inputs
    size = base.apply("Abs")
    if (number := exponent.scalar) is not None and number != 0:
        limit = math.exp(min(UNDERFLOWING_EXPONENT / number, 12))
        return fn.where(size < limit if number > 0 else size > limit, 0, power) if 0 < limit < FP16_MAX else power
    logarithm = fn.clip(size, SMALLEST_FP16, FP16_MAX).apply("Log") * exponent
    return fn.where(exponent.apply("Equal", 0), 1, fn.where(logarithm < UNDERFLOWING_EXPONENT, 0, power))


def integers(bounds: Bounds, has_floats: bool) -> Rules:
    found = Rules()

    @found("Div")
    def truncate_quotient(div: Tensor) -> Tensor | None:
        """Division by a constant power of two is compiled as a shift, which rounds negative numbers down."""
        x, divisor = div.inputs
        number = None if div.is_float else divisor.scalar
        if number is None or number < 2 or int(number).bit_count() > 1 or bounds(x)[0] >= 0:
            return None
        return 0 - x.cast(INT32) / -number

    @found("ReduceSum")
    def count_in_floats(total: Tensor) -> Tensor | None:
        """The HTP sums floats twenty times as fast, and small counts are exact in them."""
        x = total.inputs[0]
        if not has_floats or x.is_float or x.size < LONG_COUNT or bounds(x)[0] < 0 or bounds(total)[1] > EXACT_IN_FP16:
            return None
        return int_barrier(total.with_inputs(x.cast(FLOAT16)).apply("Truncate"))

    @found("ReduceSum")
    def sum_digit_by_digit(total: Tensor) -> Tensor | None:
        """Integers are summed in float32."""
        if total.is_float:
            return None
        x = total.inputs[0]
        count = x.size // total.size
        base = max(EXACT_IN_FLOAT32 // count, 4) - 1 | 1  # odd, so that no division becomes a shift
        reach, low_sums = min(bounds.magnitude(x) * count, INT32_MAX), []
        while reach > EXACT_IN_FLOAT32:
            high = x / base
            low_sums.append(total.with_inputs(x - high * base))
            x, reach = high, reach / base
        result = total.with_inputs(x)
        for low_sum in reversed(low_sums):
            result = result * base + low_sum
        return result

    @found("ArgMax", "ArgMin")
    def search_for_the_extreme(search: Tensor) -> Tensor | None:
        """Integers are compared in float32, and only by ArgMax."""
        x, axis = search.inputs[0], search.params["axis"]
        if x.is_float or (search.op == "ArgMax" and bounds.magnitude(x) <= EXACT_IN_FLOAT32):
            return None
        extreme = fn.reduce(search.op.replace("Arg", "Reduce"), x, [axis])
        return x.apply("Equal", extreme).cast(FLOAT16 if has_floats else INT32).apply("ArgMax", axis=axis)

    @found("Cast")
    def keep_truncation(cast: Tensor) -> Tensor | None:
        x = cast.inputs[0]
        return int_barrier(x.apply("Truncate")) if x.is_float and is_integer(cast.dtype) else None

    return found


def int_barrier(x: Tensor) -> Tensor:
    """The same integers. The compiler joins neighbouring Casts, and the joined one may round or shift its values."""
    return x.cast(INT32).apply("Max", INT32_MIN)
