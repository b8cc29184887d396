"""Integer arithmetic and Casts that the SDK gets wrong."""

from qnnconv.graph import Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.errata import Errata, Seen, barrier
from qnnconv.graph.integers import EXACT_IN_FLOAT32, INT32_MAX, is_integer
from qnnconv.graph.ranges import Bounds
from qnnconv.graph.rewrite import Rules
from qnnconv.graph.types import BOOL, FLOAT16, INT32

erratum = Errata("Integers")
erratum.declare(
    separate_narrow_output="""Cast(x) -> Cast(barrier(x)). The Cast to an output of 8 or 16 bits is joined with the one
    before it, and may shift the values.""",
)


@erratum("Cast")
def compare_with_zero(cast: Tensor) -> Tensor | None:
    """Cast(x, bool) -> x != 0. A Cast to bool makes 0.3 false."""
    return cast.inputs[0].apply("NotEqual", 0) if cast.dtype == BOOL != cast.inputs[0].dtype else None


@erratum("CumSum")
def accumulate_by_doubling(total: Tensor) -> Tensor | None:
    """CumSum(x) -> shifted sums. CumSum of integers rounds to float32, and in many shapes is wrong or fails."""
    return None if total.is_float else fn.scan(total.inputs[0], total.params["axis"], Tensor.__add__)


@erratum("Sign", seen=Seen(("2.49",)))
def clip_for_the_sign(y: Tensor) -> Tensor | None:
    """Sign(x) -> Clip(x, -1, 1). Sign of integers does not compile."""
    return None if y.is_float else fn.clip(y.inputs[0].cast(INT32), -1, 1).cast(y.dtype)


def guards(bounds: Bounds, has_floats: bool) -> Rules:
    guard = Errata("Integers")

    @guard("Div")
    def truncate_quotient(div: Tensor) -> Tensor | None:
        """x / 2ⁿ -> -(x / -2ⁿ). Division by a constant power of two is a shift, which rounds negative numbers down."""
        x, divisor = div.inputs
        number = None if div.is_float else divisor.scalar
        if number is None or number < 2 or int(number).bit_count() > 1 or bounds(x)[0] >= 0:
            return None
        return 0 - x.cast(INT32) / -number

    @guard("ReduceSum")
    def sum_digit_by_digit(total: Tensor) -> Tensor | None:
        """ReduceSum(x) -> a ReduceSum for each digit of x. Integers are summed in float32, which is exact up to 2²⁴."""
        if total.is_float:
            return None
        x = total.inputs[0]
        count = x.size // total.size
        largest_base = max(EXACT_IN_FLOAT32 // count, 4)
        base = largest_base if largest_base % 2 else largest_base - 1  # odd, so that no division becomes a shift
        reach, low_sums = min(bounds.magnitude(x) * count, INT32_MAX), []
        while reach > EXACT_IN_FLOAT32:
            high = x / base
            low_sums.append(total.with_inputs(x - high * base))
            x, reach = high, reach / base
        result = total.with_inputs(x)
        for low_sum in reversed(low_sums):
            result = result * base + low_sum
        return result

    @guard("ArgMax", "ArgMin")
    def search_for_the_extreme(search: Tensor) -> Tensor | None:
        """ArgMax(x) -> ArgMax(x == ReduceMax(x)). ArgMax compares integers in float32, which is exact up to 2²⁴.
        ArgMin of integers is rejected."""
        x, axis = search.inputs[0], search.params["axis"]
        if x.is_float or (search.op == "ArgMax" and bounds.magnitude(x) <= EXACT_IN_FLOAT32):
            return None
        extreme = fn.reduce(search.op.replace("Arg", "Reduce"), x, [axis])
        return x.apply("Equal", extreme).cast(FLOAT16 if has_floats else INT32).apply("ArgMax", axis=axis)

    @guard("Cast")
    def keep_truncation(cast: Tensor) -> Tensor | None:
        """Cast(x, int) -> barrier(Cast(x, int)). A Cast from floats is joined with the next, and does not truncate."""
        x = cast.inputs[0]
        return barrier(x.apply("Truncate")) if x.is_float and is_integer(cast.dtype) else None

    return guard


guards(Bounds(), True)  # registers them before the first conversion
