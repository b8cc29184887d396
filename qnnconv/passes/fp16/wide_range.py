"""Arithmetic with float32's range and fp16's digits: each value is a mantissa times a power of two, found at run time.

Multiplying by a power of two changes no digit, so a result is as accurate as fp16 is in the middle of its range.
"""

import functools
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from qnnconv.graph import Tensor, Trait
from qnnconv.graph import functions as fn
from qnnconv.graph.types import FP16_MAX, INT32
from qnnconv.passes.fp16.shared_exponents import axes_within

BEYOND = 256  # the exponent of infinity, and negated that of zero; float32 ends well before either
TOP = 14  # a mantissa stays below 2 to this power, and so clear of what the overflow check takes for a close call
MAX_POWER = 4  # the largest constant exponent of a Pow, at which a mantissa's power still fits
NEGLIGIBLE_EPSILON = 1e-20  # of a norm, whose result then does not depend on its input's scale
_LEAST_SIZE = 2.0**-14.5  # the power of two that brings a smaller number up to 1 is beyond fp16
_LEAST_WEIGHT = -6  # the exponent of the largest weight, so that those 256 times smaller are still normal
_LN2_HIGH = 11 / 16  # has so few bits that its product with an exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_PLAIN_OPS = (
    Trait.RESHUFFLE, Trait.COMPARISON, Trait.SEARCH, "Concat", "Pad", "Gather", "Select", "Neg", "Abs", "Relu", "Clip",
    "Max", "Min", "Add", "Sub", "Mul", "Div", "Sqrt", "Rsqrt", "Log", "Exp", "Sigmoid", "FineSigmoid", "Softmax",
    "ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "CumSum", "PoolAvg2d", "PoolMax2d", "MatMul",
    "LayerNorm", "RmsNorm", "Log1p",
)  # fmt: skip


class Wide(NamedTuple):
    """The values are mantissa * 2**exponent. The exponent holds whole numbers, and broadcasts to the mantissa."""

    mantissa: Tensor
    exponent: Tensor
    bits: int | None = None  # if known, each mantissa is between about 1 and 2**bits, or its exponent is zero's

    @classmethod
    def of(cls, x: Tensor) -> "Wide":
        if not x.is_constant:
            return cls(x, fn.full(x, (1,) * x.rank, 0))
        values = np.nan_to_num(x.value.astype(np.float64), posinf=2.0**BEYOND, neginf=-(2.0**BEYOND))
        halves, exponents = np.frexp(values)
        exponents = np.where(values == 0, -BEYOND, exponents - 1)
        return cls(x.graph.constant(2 * halves, x.dtype), x.graph.constant(exponents, x.dtype), 1)

    def narrow(self) -> Tensor:
        """The values as a plain tensor. One factor could not span the range of fp16, so there are two."""
        first = fn.clip(self.exponent, -TOP, TOP)
        return self.mantissa * _two_to(first) * _two_to((self.exponent - first).apply("Min", TOP + 1))

    def normal(self, most_bits: int = 1) -> "Wide":
        """With an exponent for each value, and mantissas of at most this many bits before the point."""
        if self.bits is not None and self.bits <= most_bits:
            return self
        size = self.mantissa.apply("Abs")
        shift = _exponent_of(size)
        return Wide(self.mantissa * _two_to(-shift), fn.where(size > 0, self.exponent + shift, -BEYOND), 1)

    def shared(self, axes: Iterable[int], top: int) -> "Wide":
        """With one exponent along these axes, at which the largest mantissa is just below 2**top."""
        axes = tuple(axes)
        if all(self.exponent.shape[axis] == 1 for axis in axes):
            peaks = fn.reduce("ReduceMax", self.mantissa.apply("Abs"), axes)
            shift = (top - 1) - _exponent_of(peaks)
            return Wide(Wide(self.mantissa, shift).narrow(), fn.where(peaks > 0, self.exponent - shift, -BEYOND))
        x = self.normal(3)
        common = fn.reduce("ReduceMax", x.exponent, axes) + ((x.bits or 0) - top)
        return Wide(x.mantissa * _two_to(x.exponent - common), common)

    def full_exponent(self) -> Tensor:
        return fn.broadcast_to(self.exponent, self.mantissa.shape)


def can_widen(y: Tensor) -> bool:
    """Whether `widened` knows the op."""
    if not y.inputs or not any(x.is_float for x in (y, *y.inputs)) or any(x.encoding for x in y.inputs):
        return False
    match y.op:
        case "Cast":
            return y.is_float and y.inputs[0].dtype.kind == "i" and y.inputs[0].dtype.itemsize >= 4
        case "Pow":
            return 0 < abs(y.inputs[1].scalar or 0) <= MAX_POWER
        case "Conv2d" | "Conv3d" | "TransposeConv2d":
            return y.inputs[1].is_constant and y.inputs[2].is_constant
    return y.is_a(*_PLAIN_OPS)


def widened(y: Tensor, wide: Callable[[Tensor], Wide], shareable: Collection[int] = ()) -> Wide | Tensor:
    """`y` from the wide forms of its inputs. A result that always fits, such as a logarithm, is a plain tensor.

    Along the `shareable` axes its values may share an exponent.
    """
    x = y.inputs[0]
    if any(y.shape[axis] > 1 for axis in shareable) and (blocks := _in_blocks(y, wide, shareable)) is not None:
        return blocks
    match y.op:
        case "Cast":
            return _of_integers(y)
        case "Exp":
            return _exponential(x)
        case "Sigmoid" | "FineSigmoid":
            top = _exponential(x.apply("Min", 0))
            return Wide(top.mantissa / ((-x.apply("Abs")).apply("Exp") + 1), top.exponent)
        case "Softmax":
            return _exponential((x * y.params.get("beta", 1)).apply("LogSoftmax"))
        case "Select":
            return _select(x, wide(y.inputs[1]), wide(y.inputs[2]))
        case "MatMul":
            return _matrix_product(y, wide)
        case "Concat":
            return _joined(y, list(map(wide, y.inputs)))
        case _ if y.is_a(Trait.COMPARISON, "Add", "Sub", "Mul", "Div", "Max", "Min"):
            return _of_two(y, wide(x), wide(y.inputs[1]))
        case _ if y.is_a(Trait.RESHUFFLE, "Pad", "Gather"):
            return _moved(y, wide(x))
        case _ if y.is_a(Trait.PRODUCT, "PoolAvg2d", "PoolMax2d"):
            return _filtered(y, wide(x))
        case _ if y.is_a(Trait.SEARCH, Trait.NORM):
            rows = wide(x).shared([y.params.get("axis", x.rank - 1)], TOP - 2)
            if y.params.get("epsilon", 0) > NEGLIGIBLE_EPSILON:  # it counts in a row that would be scaled up
                return y.with_inputs(rows._replace(exponent=rows.exponent.apply("Min", 0)).narrow(), *y.inputs[1:])
            return y.with_inputs(rows.mantissa, *y.inputs[1:])
        case "ReduceSum" | "ReduceMean" | "ReduceMax" | "ReduceMin" | "CumSum":
            return _reduced(y, wide(x), shareable)
    return _of_one(y, wide(x))


def _in_blocks(y: Tensor, wide: Callable[[Tensor], Wide], axes: Collection[int]) -> Wide | None:
    if y.op == "Sqrt":
        return _root(y, wide(y.inputs[0]).shared(axes, TOP - 1))
    if y.op not in ("Add", "Sub", "Mul") or (y.op == "Mul" and y.inputs[1].scalar is not None):
        return None
    a, b = (wide(x).shared(axes, TOP // 2 if y.op == "Mul" else TOP - 1) for x in y.inputs)
    if y.op == "Mul":
        return Wide(a.mantissa * b.mantissa, a.exponent + b.exponent)
    first, second, exponent = _aligned(a, b)
    return Wide(first.apply(y.op, second), exponent)


def _two_to(exponent: Tensor) -> Tensor:
    """The HTP's Pow is exact for whole exponents, where its Exp would need them times a rounded logarithm of 2."""
    return fn.full(exponent, (), 2).apply("Pow", exponent)


def _exponent_of(size: Tensor) -> Tensor:
    return (fn.clip(size, _LEAST_SIZE, FP16_MAX).apply("Log") * math.log2(math.e)).apply("Floor")


def _number(like: Wide, value: float) -> Wide:
    return Wide.of(fn.full(like.mantissa, (1,) * like.mantissa.rank, value))


def _of_integers(cast: Tensor) -> Wide:
    """An int32 is split in parts that fp16 can take, without the three lowest bits of a large one."""
    whole, unit = cast.inputs[0].cast(INT32), 31 - TOP
    small = fn.clip(whole, -(2**TOP), 2**TOP).cast(cast.dtype)
    upper = whole / 2**unit
    large = upper.cast(cast.dtype) + ((whole - upper * 2**unit) / 2 ** (unit - TOP)).cast(cast.dtype) * 2.0**-TOP
    is_small = small.apply("Abs") < 2**TOP
    return Wide(fn.where(is_small, small, large), fn.where(is_small, 0, fn.full(cast, (), unit)))


def _exponential(x: Tensor) -> Wide:
    x = fn.clip(x, -BEYOND / 2, BEYOND / 2)
    exponent = (x * math.log2(math.e)).apply("Floor")
    return Wide((x - exponent * _LN2_HIGH - exponent * _LN2_LOW).apply("Exp"), exponent, 2)


def _select(condition: Tensor, a: Wide, b: Wide) -> Wide:
    bits = None if a.bits is None or b.bits is None else max(a.bits, b.bits)
    return Wide(fn.where(condition, a.mantissa, b.mantissa), fn.where(condition, a.exponent, b.exponent), bits)


def _aligned(a: Wide, b: Wide) -> tuple[Tensor, Tensor, Tensor]:
    """The mantissas of two normal operands at the larger of their exponents, and that exponent."""
    common = a.exponent.apply("Max", b.exponent)
    return a.mantissa * _two_to(a.exponent - common), b.mantissa * _two_to(b.exponent - common), common


def _sum(op: str, a: Wide, b: Wide, may_cancel: bool = True) -> Wide:
    a, b = a.normal(6), b.normal(6)
    first, second, exponent = _aligned(a, b)
    return Wide(first.apply(op, second), exponent, None if may_cancel else max(a.bits or 0, b.bits or 0) + 1)


def _product(a: Wide, b: Wide) -> Wide:
    if a.bits is None and b.mantissa.is_constant:  # a factor between a half and 1 takes nothing out of range
        return Wide(a.mantissa * (b.mantissa * 0.5), a.exponent + (b.exponent + 1))
    a, b = a.normal(3), b.normal(3)
    return Wide(a.mantissa * b.mantissa, a.exponent + b.exponent, (a.bits or 0) + (b.bits or 0))


def _extreme(op: str, a: Wide, b: Wide) -> Wide:
    a, b = a.normal(6), b.normal(6)
    first, second, _ = _aligned(a, b)
    return _select(first > second if op == "Max" else first < second, a, b)


def _of_two(y: Tensor, a: Wide, b: Wide) -> Wide | Tensor:
    match y.op:
        case "Add" | "Sub":
            return _sum(y.op, a, b, may_cancel=not _is_never_negative(y))
        case "Mul":
            return _product(a, b)
        case "Div":
            a, b = a.normal(4), b.normal(6)
            return Wide(a.mantissa / b.mantissa, a.exponent - b.exponent)
        case "Max" | "Min":
            return _extreme(y.op, a, b)
    if any(x.scalar == 0 for x in y.inputs):
        return y.with_inputs(a.mantissa, b.mantissa)
    return y.with_inputs(*_aligned(a.normal(6), b.normal(6))[:2])


def _is_never_negative(y: Tensor, depth: int = 6) -> bool:
    if y.is_constant:
        return bool((y.value >= 0).all())
    if y.is_a("Abs", "Relu", "Exp", "Sqrt", "Sigmoid", "Softmax") or (y.op == "Mul" and y.inputs[0] is y.inputs[1]):
        return True
    keeps_sign = y.is_a(Trait.RESHUFFLE, Trait.PRODUCT, "Add", "Mul", "ReduceSum", "ReduceMean")
    return depth > 0 and keeps_sign and all(_is_never_negative(x, depth - 1) for x in y.inputs)


def _of_one(y: Tensor, x: Wide) -> Wide | Tensor:
    match y.op:
        case "Neg" | "Abs":
            return x._replace(mantissa=y.with_inputs(x.mantissa))
        case "Relu":
            return Wide(y.with_inputs(x.mantissa), x.exponent)
        case "Clip":
            for op, bound in (("Max", y.params["min_value"]), ("Min", y.params["max_value"])):
                x = _extreme(op, x, _number(x, bound)) if abs(bound) < 1e30 else x
            return x
        case "Log":
            return _logarithm(x)
        case "Log1p":
            x = x.normal()
            near = x._replace(exponent=x.exponent.apply("Min", TOP - 2)).narrow()  # beyond it the 1 is lost anyway
            return fn.where(x.exponent > TOP - 2, _logarithm(x), y.with_inputs(near))
        case "Sqrt" | "Rsqrt":
            root = _root(y, x.normal(6))
            return root._replace(bits=4) if y.op == "Sqrt" else root
    power, x = y.inputs[1].scalar or 0, x.normal()
    coarse = round(power * 16) / 16  # its product with an exponent is exact
    whole = (x.exponent * coarse).apply("Floor")
    rest = x.exponent * coarse - whole + x.exponent * (power - coarse)
    return Wide(y.with_inputs(x.mantissa, power) * (rest * math.log(2)).apply("Exp"), whole)


def _root(y: Tensor, x: Wide) -> Wide:
    half = (x.exponent * 0.5).apply("Floor")
    return Wide(y.with_inputs(x.mantissa * (x.exponent - half * 2 + 1)), half if y.op == "Sqrt" else -half)


def _logarithm(x: Wide) -> Tensor:
    x = x.normal(6)
    return x.mantissa.apply("Log") + x.exponent * _LN2_LOW + x.exponent * _LN2_HIGH


def _joined(y: Tensor, parts: list[Wide]) -> Wide:
    if all(part.exponent.size == 1 and not part.exponent.is_constant for part in parts):  # the results of filters
        common = functools.reduce(lambda a, b: a.apply("Max", b), (part.exponent for part in parts))
        return Wide(y.with_inputs(*(part.mantissa * _two_to(part.exponent - common) for part in parts)), common)
    exponents = y.with_inputs(*(part.full_exponent() for part in parts))
    return Wide(y.with_inputs(*(part.mantissa for part in parts)), exponents)


def _moved(y: Tensor, x: Wide) -> Wide:
    fill = y.params.get("pad_constant_value", 0)
    if not fill and (exponents := _moved_blocks(y, x.exponent)) is not None:
        return Wide(y.with_inputs(x.mantissa, *y.inputs[1:]), exponents, None if y.op == "Pad" else x.bits)
    if y.op == "Pad":
        pads, (half, exponent) = y.params["pad_amount"], math.frexp(fill)
        exponents = fn.pad(x.full_exponent(), pads, exponent - 1 if fill else -BEYOND)
        return Wide(fn.pad(x.mantissa, pads, 2 * half), exponents, x.bits)
    return Wide(y.with_inputs(x.mantissa, *y.inputs[1:]), y.with_inputs(x.full_exponent(), *y.inputs[1:]), x.bits)


def _moved_blocks(y: Tensor, exponent: Tensor) -> Tensor | None:
    """The exponents of a rearranged tensor, if the values that shared one still lie along whole axes."""
    if exponent.size == 1:
        return exponent.reshape((1,) * y.rank)
    shared = [axis for axis, size in enumerate(exponent.shape) if size == 1]
    match y.op:
        case "Transpose":
            return y.with_inputs(exponent)
        case "Slice":
            spans = [range(1) if axis in shared else range(*span) for axis, span in enumerate(y.params["ranges"])]
            return fn.sliced(exponent, spans)
        case "Reshape":
            before = y.inputs[0].shape
            kept = axes_within(shared, before, y.shape)
            still = axes_within(kept, y.shape, before)
            exponent = fn.broadcast_to(exponent, [1 if axis in still else size for axis, size in enumerate(before)])
            shape = [1 if axis in kept else size for axis, size in enumerate(y.shape)]
            return exponent.reshape(shape) if math.prod(shape) == exponent.size else None
    return None


def _reduced(y: Tensor, x: Wide, shareable: Collection[int]) -> Wide:
    if y.op == "CumSum":  # the first sums may be far smaller than the last, so they share no exponent
        axis = y.params["axis"]
        for reach in (1 << step for step in range((y.shape[axis] - 1).bit_length())):
            mantissas, exponents = (fn.pad_axis(part, axis, reach, -reach) for part in (x.mantissa, x.full_exponent()))
            x = _sum("Add", x, Wide(mantissas, exponents))
        return x
    x = x.shared({*y.params["axes"], *shareable}, TOP - 2)
    if y.op != "ReduceSum":
        return Wide(y.with_inputs(x.mantissa), x.exponent)
    mean = Wide(x.mantissa.apply("ReduceMean", **y.params), x.exponent)  # a sum of the mantissas could overflow
    return _product(mean, _number(mean, x.mantissa.size // y.size))


def _weights(w: Tensor, summed: Sequence[int]) -> tuple[Tensor, int, int]:
    """Constant weights as a mantissa and one exponent, and the `top` of an operand whose sums with them fit."""
    sizes = np.abs(w.value.astype(np.float64))
    if not sizes.any():
        return w, 0, TOP
    gain = math.ceil(math.log2(sizes.sum(tuple(summed)).max()))
    exponent = min(gain, math.floor(math.log2(sizes.max())) - _LEAST_WEIGHT)
    return w * 2.0**-exponent, exponent, TOP - (gain - exponent)


def _matrix_product(y: Tensor, wide: Callable[[Tensor], Wide]) -> Wide:
    a, b = y.inputs
    inner = -1 if y.params.get("transpose_in1") else -2
    if b.is_constant:
        w, exponent, top = _weights(b, [inner])
        rows = wide(a).shared([-1], top)
        return Wide(y.with_inputs(rows.mantissa, w), rows.exponent + exponent)
    if a.is_constant:
        w, exponent, top = _weights(a, [-1])
        rows = Wide(w, fn.full(a, (), exponent))
    else:
        top = (TOP - (a.shape[-1] - 1).bit_length()) // 2
        rows = wide(a).shared([-1], top)
    columns = wide(b).shared([inner], top)
    exponents = rows.exponent + fn.move_axis(columns.exponent, inner, -2)
    return Wide(y.with_inputs(rows.mantissa, columns.mantissa), exponents)


def _filtered(y: Tensor, x: Wide) -> Wide:
    """A convolution or a pool. One that only mixes channels has an exponent for each pixel, others for each image."""
    if not y.is_a(Trait.PRODUCT):
        x = x.shared(range(1, y.rank), TOP - 2)
        return Wide(y.with_inputs(x.mantissa), x.exponent)
    _, filters, bias = y.inputs
    w, exponent, top = _weights(filters, range(filters.rank - 1))
    keeps_pixels = y.inputs[0].shape[:-1] == y.shape[:-1] and {*filters.shape[:-2], *y.params["stride"]} == {1}
    x = x.shared([-1] if keeps_pixels else range(1, y.rank), top)
    sums = Wide(y.with_inputs(x.mantissa, w, bias * 0), x.exponent + exponent)
    return _sum("Add", sums, Wide.of(bias.reshape((1,) * (y.rank - 1) + (-1,)))) if bias.value.any() else sums
