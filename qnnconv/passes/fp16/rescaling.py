"""Rescaling: storing tensors divided by powers of two, which brings them within fp16 and changes no digit."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from qnnconv.graph import Graph, Tensor, Trait
from qnnconv.graph import functions as fn
from qnnconv.graph.types import FLOAT32, FP16_MAX, INT32

MAX_SCALED = 2.0**13  # leaves room for inputs that go 8 times as far, and is a divisor that the HTP takes
MIN_SCALED = 2.0**-6  # for the peak of a tensor that is raised; values 256 times smaller are still normal
UNDERFLOW_LIMIT = 2.0**-16  # a tensor that stays below this has under 8 bits left
MAX_OUTPUT = 2.0**27  # goes through int32, with the same room
_MAX_STEP = 14  # for a factor to be an fp16 number

# From these magnitudes of x on, an activation is as good as constant, or as good as Relu.
_FLAT_BEYOND = {"Sigmoid": 32, "Tanh": 32, "Erf": 32}
_RELU_BEYOND = {"Gelu": 16, "HardSwish": 16, "Elu": 16}
_SCALED_PARAMS = ("min_value", "max_value", "pad_constant_value")


class Scaled(NamedTuple):
    """The true values are tensor * 2**exponent."""

    tensor: Tensor
    exponent: int = 0
    peak: float = 1.0  # of the true values

    def at(self, exponent: int) -> Tensor:
        x, gap = self.tensor, self.exponent - exponent
        while gap:
            step = max(-_MAX_STEP, min(gap, _MAX_STEP))
            x, gap = x * 2.0**step, gap - step
        return x

    def clipped(self, limit: float) -> Tensor:
        """The true values, as far as they are within ±limit."""
        bound = limit * 2.0**-self.exponent
        return self._replace(tensor=fn.clip(self.tensor, -bound, bound)).at(0) if self.exponent > 0 else self.at(0)


def exponent_for(peak: float) -> int:
    """An even one, so that roots can halve it."""
    if peak > MAX_SCALED:
        return 2 * math.ceil(math.log2(peak / MAX_SCALED) / 2)
    return 2 * math.floor(math.log2(peak / MIN_SCALED) / 2) if 0 < peak < UNDERFLOW_LIMIT else 0


def rescale(
    graph: Graph, peaks: Mapping[Tensor, float], exponents: Mapping[Tensor, int], wide_outputs: bool = False
) -> None:
    """Every tensor keeps its values. One with an exponent becomes `small * 2**exponent`, and its readers take
    `small` where their op allows, which mostly leaves the multiplication with no reader."""
    scaled: dict[Tensor, Scaled] = {}
    for y in graph.order():
        exponent, peak = exponents.get(y, 0), peaks.get(y, 1.0)
        with graph.at(y.origin):
            operands = [scaled.get(x) or Scaled(x) for x in y.inputs]
            if y.is_constant:
                scaled[y] = Scaled(Scaled(y).at(exponent), exponent, peak)
            elif y.op == "CastOut":
                if wide_outputs and y.dtype == FLOAT32 and FP16_MAX < operands[0].peak <= MAX_OUTPUT:
                    graph.replace(y.inputs[0], _whole_numbers(operands[0]).cast(FLOAT32), [y])
            else:
                readers = list(y.readers)
                made = _rebuilt(y, operands, exponent) if exponent or any(x.exponent for x in operands) else None
                if made is None or made.tensor is y:
                    scaled[y] = Scaled(y, 0, peak)
                    continue
                kept = Scaled(made.at(exponent), exponent, peak) if y.is_float else made
                if (true := kept.at(0)) is not y:
                    graph.replace(y, true, readers)
                scaled[true] = kept
    graph.prune()
    graph.rewrites["rescale"] += len(exponents) or 1


def _rebuilt(y: Tensor, operands: list[Scaled], wanted: int) -> Scaled | None:
    """`y` from its operands as they are stored. None if its op needs their true values and gives its own."""
    x = operands[0] if operands else Scaled(y)
    ignores_scale = y.is_a(Trait.COMPARISON, Trait.SEARCH, "Sign")
    overwrites = y.op == "ScatterRows" and not y.params["reduction"]
    if ignores_scale or (y.is_float and (y.is_a(Trait.HOMOGENEOUS) or overwrites)):
        floats = [each for each in operands if each.tensor.is_float]
        needs = [each.exponent for each in floats if each.exponent > 0 or not each.tensor.is_constant]
        common = max(needs if ignores_scale else [wanted, *needs], default=0)
        params = {key: y.params[key] * 2.0**-common for key in _SCALED_PARAMS if key in y.params}
        made = y.with_inputs(*(each.at(common) if each.tensor.is_float else each.tensor for each in operands), **params)
        return Scaled(made, 0 if ignores_scale else common)
    match y.op:
        case _ if y.is_a(Trait.PRODUCT, "Mul"):
            a, b = _shares(x, operands[1], wanted)
            return Scaled(y.with_inputs(x.at(a), operands[1].at(b), *(bias.at(a + b) for bias in operands[2:])), a + b)
        case "Div":
            exponent = max(wanted, x.exponent - operands[1].exponent)
            return Scaled(x.at(exponent + operands[1].exponent) / operands[1].tensor, exponent)
        case "Prelu":
            return Scaled(y.with_inputs(x.tensor, operands[1].at(0)), x.exponent)
        case _ if y.is_a(Trait.NORM):
            epsilon = y.params["epsilon"] * 4.0**-x.exponent
            return Scaled(y.with_inputs(x.tensor, *(each.at(wanted) for each in operands[1:]), epsilon=epsilon), wanted)
        case "Sqrt" | "Rsqrt":
            return Scaled(y.with_inputs(x.tensor), x.exponent // (2 if y.op == "Sqrt" else -2))
        case "Pow" if (power := y.inputs[1].scalar) and power > 1 and power.is_integer():
            exponent = max(x.exponent, math.ceil(wanted / power))
            return Scaled(y.with_inputs(x.at(exponent), power), exponent * int(power))
        case "Log":
            return Scaled(y.with_inputs(x.tensor) + x.exponent * math.log(2))
        case "Exp":
            clipped = x.clipped(128)  # beyond it float32 gives 0 or infinity too
            return Scaled(y.with_inputs(clipped - wanted * math.log(2) if wanted else clipped), wanted)
        case op if op in _FLAT_BEYOND:
            return Scaled(y.with_inputs(x.clipped(_FLAT_BEYOND[op])))
        case op if op in _RELU_BEYOND and x.exponent > 0:
            curve = Scaled(y.with_inputs(x.clipped(_RELU_BEYOND[op])))
            corner = _RELU_BEYOND[op] * 2.0**-x.exponent
            return Scaled(curve.at(x.exponent) + (x.tensor + -corner).apply("Relu"), x.exponent)
        case "Cast" if y.is_float and x.tensor.dtype.kind in "iu" and wanted > 0:
            whole = x.tensor.cast(INT32) / 2**wanted
            rest = Scaled((x.tensor.cast(INT32) - whole * 2**wanted).cast(y.dtype))
            return Scaled(whole.cast(y.dtype) + rest.at(wanted), wanted) if 2**wanted <= FP16_MAX else None
        case "Cast" if y.is_float and x.tensor.is_float:
            return Scaled(x.tensor, x.exponent)
        case "Cast" if y.dtype.kind == "b":
            return Scaled(y.with_inputs(x.tensor))
    return None


def _whole_numbers(x: Scaled) -> Tensor:
    """Only a Cast from int32 can put more into a float32 output than fp16 holds."""
    upper = x.tensor.apply("Round")
    lower = x._replace(tensor=x.tensor - upper).at(0).apply("Round")
    return upper.cast(INT32) * 2**x.exponent + lower.cast(INT32)


def _shares(a: Scaled, b: Scaled, total: int) -> tuple[int, int]:
    """Exponents for the two factors of a product that add up to `total`."""
    gap = total - a.exponent - b.exponent
    size_a, size_b = (math.log2(x.peak or 1) - x.exponent for x in (a, b))
    lead = size_a - size_b if gap > 0 else size_b - size_a  # the larger is lowered first, or the smaller raised
    if abs(gap) <= max(abs(lead), 4) and a.tensor is not b.tensor:
        first = gap if lead > 0 else 0
    else:
        first = round((gap + size_a - size_b) / 2)
    return a.exponent + first, b.exponent + gap - first
