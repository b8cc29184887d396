"""Identities that leave one spelling of simple arithmetic: constants are added or multiplied, on the right."""

from qnnconv.graph import Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.rewrite import Rules

rules = Rules()


@rules("Add", "Mul", "Div", "Sub", "And", "Or")
def drop_neutral_operand(y: Tensor) -> Tensor | None:
    x, other = y.inputs
    neutral = 0 if y.op in ("Add", "Sub", "Or") else 1
    return fn.broadcast_to(x, y.shape) if other.scalar == neutral else None


@rules("Div")
def divide_by_multiplying(div: Tensor) -> Tensor | None:
    x, divisor = div.inputs
    return x * (1 / divisor) if div.is_float and divisor.is_constant else None


@rules("Sub")
def subtract_by_adding(sub: Tensor) -> Tensor | None:
    x, other = sub.inputs
    return x + -other if sub.is_float and other.is_constant else None


@rules("Pow")
def write_out_small_powers(power: Tensor) -> Tensor | None:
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
        case 0.5:
            return x.apply("Sqrt")
        case -0.5:
            return x.apply("Rsqrt")
    return None


@rules("Cast")
def drop_cast_between_floats(cast: Tensor) -> Tensor | None:
    """On the chip both are fp16, so the Cast would only hide patterns from other rules."""
    x = cast.inputs[0]
    return (
        x
        if cast.is_float
        and x.is_float
        and min(cast.dtype.itemsize, x.dtype.itemsize) > 1
        and "bfloat" not in cast.dtype.name
        else None
    )
