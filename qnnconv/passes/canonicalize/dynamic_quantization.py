"""Removing dynamic quantization. The HTP fixes its scales when compiling, and is faster without it."""

from qnnconv.graph import Tensor, Trait
from qnnconv.graph import functions as fn
from qnnconv.graph.rewrite import Rules, either_order

MAX_CODES_DEPTH = 8  # ops that are searched between an integer product and its DynamicQuantizeLinear

rules = Rules()


@rules("Mul")
def multiply_unquantized(y: Tensor) -> Tensor | None:
    """Cast(MatMul(DynamicQuantizeLinear(x) - zero_point, w)) * (scale * s) -> MatMul(x, w * s). Or a convolution."""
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
            is_own = zero_point.before("Reshape", "Cast") is codes.inputs[2].before("Reshape", "Cast")
            return steps, codes if is_own else None
    return steps, None


def _is_linear(x: Tensor) -> bool:
    if x.op in ("MatMul", "Conv2d", "Conv3d"):
        return x.inputs[1].is_constant and all(bias.scalar == 0 for bias in x.inputs[2:])
    return x.is_a(Trait.VIEW) or (x.op == "Pad" and x.params["pad_constant_value"] == 0)


def _other_factor(scales: Tensor, own: Tensor) -> Tensor | None:
    """The constant that `own` is multiplied by to give `scales`."""
    product = scales.before("Reshape")
    own = own.before("Reshape")
    if product is own:
        return fn.full(scales, (), 1)
    if product.op == "Mul" and product.inputs[1].is_constant and product.inputs[0].before("Reshape") is own:
        return product.inputs[1].reshape(scales.shape)
    return None


def _scaled(y: Tensor, factor: Tensor) -> Tensor:
    """y * factor. The factor goes into the weights at once, since sums of their bare codes would overflow fp16."""
    factor = factor.reshape((1,) * (y.rank - factor.rank) + factor.shape)
    if y.op == "Transpose":
        return y.with_inputs(_scaled(y.inputs[0], factor.transpose(fn.inverse(y.params["perm"]))))
    if y.op == "Reshape" and factor.size == 1:
        return y.with_inputs(_scaled(y.inputs[0], factor.reshape(())))
    if y.op in ("MatMul", "Conv2d", "Conv3d") and factor.size == factor.shape[-1]:
        return y.with_inputs(y.inputs[0], y.inputs[1] * factor.reshape((factor.size,)), *y.inputs[2:])
    return y * factor
