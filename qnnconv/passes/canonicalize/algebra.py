"""Algebraic simplification to one spelling of arithmetic: constants are added or multiplied, on the right."""

from qnnconv.graph import Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.rewrite import Rules

rules = Rules()


@rules("Add", "Mul", "Div", "Sub", "And", "Or")
def drop_neutral_operand(y: Tensor) -> Tensor | None:
    """x + 0, x - 0, x * 1, x / 1, x & true, x | false -> x."""
    x, other = y.inputs
    neutral = 0 if y.op in ("Add", "Sub", "Or") else 1
    return fn.broadcast_to(x, y.shape) if other.scalar == neutral else None


@rules("Div")
def divide_by_multiplying(div: Tensor) -> Tensor | None:
    """x / c -> x * (1 / c), for floats."""
    x, divisor = div.inputs
    return x * (1 / divisor) if div.is_float and divisor.is_constant else None


@rules("Sub")
def subtract_by_adding(sub: Tensor) -> Tensor | None:
    """x - c -> x + (-c), for floats."""
    x, other = sub.inputs
    return x + -other if sub.is_float and other.is_constant else None


@rules("Pow")
def write_out_small_powers(power: Tensor) -> Tensor | None:
    """Pow(x, n) -> x, x * x, x * x * x, Sqrt(x) or Rsqrt(x), for n = 1, 2, 3, 0.5 or -0.5."""
    x, exponent = power.inputs
    if x.shape != power.shape:
        return None
    match exponent.scalar:
        case 1:
            return x
        case 2:
            return x * x
        case 3:
            return x * x * x
        case float(root) if abs(root - 0.5) < 1e-6:  # PyTorch's pairwise_distance has 1 / (2 + epsilon)
            return x.apply("Sqrt")
        case -0.5:
            return x.apply("Rsqrt")
    return None


@rules("Cast")
def drop_cast_between_floats(cast: Tensor) -> Tensor | None:
    """Cast(x) -> x, between floats. On the chip both are fp16, so it would only hide patterns from other rules."""
    x = cast.inputs[0]
    between_wide_floats = all(each.is_float and each.dtype.itemsize > 1 for each in (x, cast))
    return x if between_wide_floats and "bfloat" not in cast.dtype.name else None
