"""Compensated arithmetic: each value is an fp16 number plus its own rounding error, which gives about 22 bits.

The HTP rounds each sum and product to the nearest fp16 number, and a convolution only once, at its end. So the error
of any of them can be computed exactly. Every formula here is also an identity in exact arithmetic.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from qnnconv.graph import Array, Tensor, Trait
from qnnconv.graph import functions as fn
from qnnconv.graph.errata import barrier

FP16_BITS = 11
MAX_OUTPUTS = 512  # of a product, whose error takes an identity matrix of this side
MAX_STRIDE = 4  # of a convolution, whose error is found at every position: 160 times the work for an STFT
_SPLIT = 2.0**6  # leaves 5 bits and a sign in each part of a factor, so that products of parts are exact
_LIFT = 2.0**8  # the errors of weights would be subnormal without it
_COPYING = (Trait.RESHUFFLE, "Concat", "Gather", "GatherElements", "Select", "Neg", "Pad")
_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Sqrt", "Abs", "Max", "Min", "ReduceMax", "ReduceMin")
_SUMS = ("ReduceSum", "ReduceMean", "CumSum")
_FILTERS = ("Conv2d", "PoolAvg2d", "MatMul")
IGNORE_A_SHIFT = ("LayerNorm", "GroupNorm", "Softmax", "LogSoftmax", "ArgMax", "ArgMin")


class Halves(NamedTuple):
    """The values are high + low. Both have the same shape."""

    high: Tensor
    low: Tensor

    @classmethod
    def of(cls, x: Tensor) -> "Halves":
        """A computed tensor is taken to be exact."""
        if not x.is_constant:
            return cls(x, fn.full(x, x.shape, 0))
        high = rounded(x.value)
        low = np.where(np.isfinite(high), x.value - np.nan_to_num(high), 0)
        return cls(x.graph.constant(high, x.dtype), x.graph.constant(low, x.dtype))

    def joined(self) -> Tensor:
        # Without the barrier a constant would be merged into the one that it corrects.
        return _sum(barrier(self.high) if self.low.is_constant and not _is_zero(self.low) else self.high, self.low)


def rounded(values: Array, bits: int = FP16_BITS) -> Array:
    """To so many significant bits, with no limit on the range."""
    fractions, exponents = np.frexp(values)
    result: Array = np.ldexp(np.rint(fractions * 2**bits), exponents - bits)
    return np.where(np.isinf(result), values, result)  # float32's largest number must not round up


def can_halve(y: Tensor) -> bool:
    """Whether `halved` knows the op."""
    if not y.is_float or any(x.encoding for x in y.inputs):
        return False
    if y.op == "Log":
        return y.inputs[0].before(Trait.RESHUFFLE).op == "CastIn" and y.rank > 0
    if y.op == "Conv2d" and not (y.inputs[1].is_constant and y.inputs[2].is_constant):
        return False
    if y.op == "Conv2d" and max(y.params["stride"]) > MAX_STRIDE:
        return False
    return y.shape[-1] <= MAX_OUTPUTS if y.is_a(*_FILTERS) else y.is_a(*_COPYING, *_ARITHMETIC, *_SUMS)


def halved(y: Tensor, halves: Callable[[Tensor], Halves]) -> Halves:
    """`y` in two halves, from those of its float inputs."""
    if y.is_a(*_COPYING):
        highs, lows = zip(*(halves(x) if x.is_float else (x, x) for x in y.inputs))
        if y.op != "Pad":
            return Halves(y.with_inputs(*highs), y.with_inputs(*lows))
        fill = Halves.of(fn.full(y, (), y.params["pad_constant_value"]))
        return Halves(*(y.with_inputs(*x, pad_constant_value=c.scalar) for x, c in zip((highs, lows), fill)))
    a, b = halves(y.inputs[0]), halves(y.inputs[-1])
    match y.op:
        case "Add" | "Sub":
            return _added(y.op, a, b)
        case "Mul":
            return _scaled(a, y.inputs[1]) if y.inputs[1].is_constant else _multiplied(a, b)
        case "Log":
            return _logarithm(a)
        case "Div":
            quotient = a.joined() / b.joined()
            return Halves(quotient, _difference(a, _multiplied(Halves.of(quotient), b)) / b.joined())
        case "Sqrt":
            root = Halves.of(a.joined().apply("Sqrt"))
            divisor = fn.where(root.high > 0, root.high * 2, 1)
            return Halves(root.high, _difference(a, _multiplied(root, root)) / divisor)
        case "Abs":
            return Halves(*(part * a.joined().apply("Sign") for part in a))
        case "Max" | "Min":
            is_first = _difference(a, b) > 0 if y.op == "Max" else _difference(a, b) < 0
            return Halves(*(fn.where(is_first, first, second) for first, second in zip(a, b)))
        case "ReduceMax" | "ReduceMin" | "ReduceMean":
            centre = y.with_inputs(a.high)
            return Halves(centre, _reduced_error(y, _added("Sub", a, Halves.of(centre))))
        case "ReduceSum":
            mean = halved(a.high.apply("ReduceMean", **y.params), lambda _: a)
            return _scaled(mean, fn.full(y, (1,) * y.rank, a.high.size // y.size))
        case "CumSum":
            sums = y.with_inputs(a.high)
            steps = _added("Sub", Halves.of(sums), Halves.of(fn.pad_axis(sums, y.params["axis"], 1, -1)))
            return Halves(sums, y.with_inputs(_difference(a, steps)))
        case "MatMul":
            return _matrix_product(a, Halves(*(fn.move_axis(x, -1, -2) for x in b)) if _transposes(y) else b)
        case "PoolAvg2d":
            window, channels = y.params["filter_size"], y.shape[-1]
            w = Halves.of(fn.full(y, (*window, 1, channels), 1 / math.prod(window)))
            return _filtered(y, a, w, Halves.of(fn.full(y, (channels,), 0)), (1, 1), channels)
    return _filtered(y, a, halves(y.inputs[1]), b, y.params["dilation"], y.params["group"])


def accurate(y: Tensor, halves: Callable[[Tensor], Halves]) -> Tensor:
    """`y` as one tensor that has lost no digits to cancellation."""
    x = halves(y.inputs[0])
    if y.is_a(Trait.COMPARISON):
        return y.with_inputs(_difference(x, halves(y.inputs[1])), 0)
    if y.op in ("Add", "Sub"):
        return _added(y.op, x, halves(y.inputs[1]), is_last=True).joined()
    if y.op == "Log":
        excess = _difference(x, Halves.of(fn.full(y, (1,) * y.rank, 1)))
        return _log1p(excess, y.with_inputs(x.joined()))
    if y.is_a(*IGNORE_A_SHIFT):
        return y.with_inputs(_sum(_centred(y, x.high), x.low), *y.inputs[1:])
    return halves(y).joined()


def _centred(y: Tensor, x: Tensor) -> Tensor:
    """`x`, less a value near those that matter to `y`."""
    if y.op == "GroupNorm":
        groups = x.reshape((x.shape[0], -1, y.params["group"], x.shape[-1] // y.params["group"]))
        return (groups - fn.reduce("ReduceMean", groups, (1, 3))).reshape(x.shape)
    op = {"LayerNorm": "ReduceMean", "ArgMin": "ReduceMin"}.get(y.op, "ReduceMax")
    return x - fn.reduce(op, x, [y.params.get("axis", -1)])


def _is_zero(x: Tensor) -> bool:
    return x.is_constant and not x.value.any()


def _transposes(y: Tensor) -> bool:
    return bool(y.params.get("transpose_in1"))


def _sum(first: Tensor, *others: Tensor) -> Tensor:
    for x in others:
        if _is_zero(first) or _is_zero(x):
            first = fn.broadcast_to(first, x.shape) if _is_zero(x) else fn.broadcast_to(x, first.shape)
        else:
            first = first + x
    return first


def _times(a: Tensor, b: Tensor) -> Tensor:
    return fn.full(a, np.broadcast_shapes(a.shape, b.shape), 0) if _is_zero(a) or _is_zero(b) else a * b


def _added(op: str, a: Halves, b: Halves, is_last: bool = False) -> Halves:
    """Knuth's TwoSum. The last op of a region may round as usual."""
    total = a.high.apply(op, b.high)
    low = a.low - b.low if op == "Sub" and not _is_zero(b.low) else _sum(a.low, b.low)
    if is_last:
        return Halves(total, low)
    if op == "Add":
        taken = total - a.high
        return Halves(total, _sum((a.high - (total - taken)) + (b.high - taken), low))
    taken = a.high - total
    return Halves(total, _sum((a.high - (total + taken)) + (taken - b.high), low))


def _difference(a: Halves, b: Halves) -> Tensor:
    return _added("Sub", a, b, is_last=True).joined()


def _reduced_error(y: Tensor, rest: Halves) -> Tensor:
    """A mean is accumulated in float32, so it keeps the errors only if they are averaged apart."""
    return y.with_inputs(rest.high) + y.with_inputs(rest.low) if y.op == "ReduceMean" else y.with_inputs(rest.joined())


def _parts(x: Tensor) -> tuple[Tensor, Tensor]:
    """Veltkamp's split, scaled down so that it cannot overflow."""
    if x.is_constant:
        upper = x.graph.constant(rounded(x.value, FP16_BITS - int(math.log2(_SPLIT))), x.dtype)
    else:
        larger = x * (1 + 1 / _SPLIT)
        upper = (larger - (larger - x * (1 / _SPLIT))) * _SPLIT
    return upper, x - upper


def _multiplied(a: Halves, b: Halves) -> Halves:
    """Dekker's TwoProduct."""
    product = a.high * b.high
    carried = _sum(_times(a.high, b.low), _times(a.low, _sum(b.high, b.low)))
    if b.high.is_constant and (rounded(b.high.value, 1) == b.high.value).all():  # powers of two
        return Halves(product, carried)
    (a1, a2), (b1, b2) = _parts(a.high), _parts(b.high)
    return Halves(product, _sum(a1 * b1 - product, _times(a1, b2), _times(a2, b1), _times(a2, b2), carried))


def _scaled(x: Halves, factor: Tensor) -> Halves:
    """The parts of a small factor would be subnormal, so its power of two is applied last."""
    powers = factor.graph.constant(2.0 ** np.frexp(factor.value)[1].clip(-14, 0), factor.dtype)
    product = _multiplied(x, Halves.of(factor / powers))
    return product if powers.scalar == 1 else Halves(*(_times(part, powers) for part in product))


def _logarithm(x: Halves) -> Halves:
    """Log(top) + Log(x / top). The first has only fp16's digits, but drops out of differences along the last axis."""
    top = fn.reduce("ReduceMax", x.high, [-1])
    excess, base = _difference(x, Halves.of(top)) / top, top.apply("Log")
    return Halves(fn.broadcast_to(base, excess.shape), _log1p(excess, x.joined().apply("Log") - base))


def _log1p(excess: Tensor, otherwise: Tensor) -> Tensor:
    return fn.where(excess.apply("Abs") < 0.5, fn.clip(excess, -0.5, 0.5).apply("Log1p"), otherwise)


def _terms(x: Halves, w: Halves) -> list[tuple[Tensor, Tensor]]:
    """Pairs whose products add up to x times w. Their weights are constant if w is."""
    pairs = [(x.high, w.high), *([] if _is_zero(x.low) else [(x.low, w.high)])]
    return pairs if _is_zero(w.low) else [*pairs, (x.joined() * (1 / _LIFT), w.low * _LIFT)]


def _matrix_product(a: Halves, b: Halves) -> Halves:
    """The error is one longer product, which also takes away the rounded result."""
    product, columns = fn.matmul(a.high, b.high), b.high.shape[-1]
    minus = fn.broadcast_to(product.graph.constant(-np.eye(columns), product.dtype), (*b.high.shape[:-2], 1, 1))
    rows, weights = zip(*_terms(a, b), (product, minus))
    longer = fn.concat([fn.broadcast_to(x, (*product.shape[:-1], 1)) for x in rows], -1)
    return Halves(product, barrier(fn.matmul(longer, fn.concat(weights, -2))))


def _filtered(y: Tensor, x: Halves, w: Halves, bias: Halves, dilation: tuple[int, ...], group: int) -> Halves:
    """The error is one convolution over more channels, whose first tap also takes away the rounded result."""
    x = Halves(*(fn.pad(part, [(0, 0), *y.params["pad_amount"], (0, 0)]) for part in x))
    result = fn.conv(x.high, w.high, bias.high, dilation=dilation, group=group)
    minus = np.zeros((*w.high.shape[:2], y.shape[-1], y.shape[-1]))
    minus[0, 0] = -np.eye(y.shape[-1])
    padded = fn.pad(result, [(0, wide - narrow) for wide, narrow in zip(x.high.shape[:3], result.shape)] + [(0, 0)])
    in_group = np.kron(np.eye(group), np.ones((w.high.shape[2], y.shape[-1] // group)))
    dense = Halves(*(fn.tile(part, (1, 1, group, 1)) * in_group for part in w))
    images, weights = zip(*_terms(x, dense), (padded, y.graph.constant(minus, y.dtype)))
    error = barrier(fn.conv(fn.concat(images, 3), fn.concat(weights, 2), bias.high, dilation=dilation))
    spans = [range(0, size, step) for size, step in zip(result.shape, (1, *y.params["stride"], 1))]
    return Halves(fn.sliced(result, spans), fn.sliced(_sum(error, bias.low), spans))
