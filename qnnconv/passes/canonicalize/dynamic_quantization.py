"""Dynamic quantization saves time on a CPU. The HTP fixes its scales when compiling, and is faster without it."""

from qnnconv.graph import Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.rewrite import Rules, either_order

MAX_CODES_DEPTH = 8  # ops between a sum and the codes that it is over

rules = Rules()


@rules("Mul")
def multiply_unquantized(y: Tensor) -> Tensor | None:
    """(integer product of dynamic codes and weights) * (the two scales) is the product of the real values."""
    for sums, scales in either_order(y):
        if sums.op != "Cast" or sums.inputs[0].is_float or not y.is_float or sums.shape != y.shape:
            continue
        steps, codes = _steps_from_codes(sums.inputs[0])
        if codes is None or (factor := _other_factor(scales, codes.inputs[1])) is None:
            continue
        real = codes.inputs[0]
        for step in reversed(steps):
            real = step.with_inputs(real, *(each.cast(y.dtype) for each in step.inputs[1:]))
        return _scaled(real, factor)
    return None


def _steps_from_codes(x: Tensor) -> tuple[list[Tensor], Tensor | None]:
    """The linear ops between `x` and (dynamic codes - their zero point), last first; and those codes."""
    steps: list[Tensor] = []
    while len(steps) < MAX_CODES_DEPTH and _is_linear(x):
        steps.append(x)
        x = x.inputs[0]
    match x:
        case Tensor("Sub", [Tensor("Cast", [Tensor("DynamicQuantizeLinear") as codes]), zero_point]):
            while zero_point is not codes.inputs[2] and zero_point.op in ("Reshape", "Cast"):
                zero_point = zero_point.inputs[0]
            return steps, codes if zero_point is codes.inputs[2] else None
    return steps, None


def _is_linear(x: Tensor) -> bool:
    if x.op in ("MatMul", "Conv2d", "Conv3d"):
        return x.inputs[1].is_constant and all(bias.scalar == 0 for bias in x.inputs[2:])
    return x.op in ("Reshape", "Transpose") or (x.op == "Pad" and x.params["pad_constant_value"] == 0)


def _other_factor(scales: Tensor, own: Tensor) -> Tensor | None:
    """The constant that `own` is multiplied by to give `scales`."""
    product = _unshaped(scales)
    if product is _unshaped(own):
        return fn.full(scales, (), 1)
    if product.op == "Mul" and product.inputs[1].is_constant and _unshaped(product.inputs[0]) is _unshaped(own):
        return product.inputs[1].reshape(scales.shape)
    return None


def _unshaped(x: Tensor) -> Tensor:
    return x.inputs[0] if x.op == "Reshape" else x


def _scaled(y: Tensor, factor: Tensor) -> Tensor:
    """The weights take the factor at once, since sums of their bare codes would overflow fp16."""
    factor = factor.reshape((1,) * (y.rank - factor.rank) + factor.shape)
    if y.op == "Transpose":
        return y.with_inputs(_scaled(y.inputs[0], factor.transpose(fn.inverse(y.params["perm"]))))
    if y.op == "Reshape" and factor.size == 1:
        return y.with_inputs(_scaled(y.inputs[0], factor.reshape(())))
    if y.op in ("MatMul", "Conv2d", "Conv3d") and factor.size == factor.shape[-1]:
        return y.with_inputs(y.inputs[0], y.inputs[1] * factor.reshape((factor.size,)), *y.inputs[2:])
    return y * factor
