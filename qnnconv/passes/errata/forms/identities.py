"""Other forms that compute an op from different ops altogether, for when the SDK's own kernel is at fault."""

import math

import numpy as np

from qnnconv.graph import Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.convolutions import dilated
from qnnconv.graph.types import BOOL, FP16_MAX, INT32
from qnnconv.passes.errata.forms.registry import behind_barrier, form

_WRITTEN_OUT = "writing its {op} out in other ops"
_LOWEST_EXPONENT = -18.0  # e to this power is zero in fp16
_MAX_DENSE_WEIGHTS = 2**24


def _exp(x: Tensor) -> Tensor:
    return fn.clip(x, _LOWEST_EXPONENT, math.log(FP16_MAX) - 0.01).apply("Exp")


@form(_WRITTEN_OUT, "Exp", "Softplus", "Softmax", "LogSoftmax", "Pow")
def by_bounded_exponentials(y: Tensor) -> Tensor | None:
    """f(x) -> f written with an Exp whose operand stays where fp16 can hold the result."""
    x = y.inputs[0]
    match y.op:
        case _ if not y.is_float:
            return None
        case "Exp":
            return _exp(x)
        case "Softplus":
            return x.apply("Relu") + _exp(-x.apply("Abs")).apply("Log1p")
        case "Pow":
            exponent = y.inputs[1]
            size = _exp(fn.clip(x.apply("Abs"), 2.0**-24, FP16_MAX).apply("Log") * exponent)
            size = fn.where(x.apply("Equal", 0) & (exponent > 0), 0, size)
            return fn.where((x < 0) & exponent.apply("Rem", 2).cast(BOOL), -size, size)
    shifted = (x - fn.reduce("ReduceMax", x, [-1])) * y.params.get("beta", 1.0)
    total = fn.reduce("ReduceSum", _exp(shifted), [-1])
    return _exp(shifted) / total if y.op == "Softmax" else shifted - total.apply("Log")


@form(_WRITTEN_OUT, "Div")
def divide_magnitudes(y: Tensor) -> Tensor:
    """a / b -> the quotient of the magnitudes, with the signs apart. For floats it is a * Rsqrt|b| * Rsqrt|b|."""
    a, b = y.inputs
    if y.is_float:
        root = b.apply("Abs").apply("Rsqrt")
        return behind_barrier(a * root) * root * b.apply("Sign")
    size = a.apply("Abs") / b.apply("Abs")
    return fn.where((a < 0) ^ (b < 0), 0 - size, size)


@form(_WRITTEN_OUT, "CumSum", "ReduceSum", "ReduceMax", "ReduceMin")
def combine_in_pairs(y: Tensor) -> Tensor:
    """reduce(x) -> a tree of Add, Max or Min over slices of x."""
    x, op = y.inputs[0], {"ReduceMax": "Max", "ReduceMin": "Min"}.get(y.op, "Add")
    if y.op == "CumSum":
        return fn.scan(x, y.params["axis"], Tensor.__add__)
    for axis in y.params["axes"]:
        while (half := x.shape[axis] // 2) > 0:
            first, second, odd = fn.split(x, axis, [half, half, x.shape[axis] % 2])
            x = fn.concat([first.apply(op, second), odd], axis)
    return x


@form(_WRITTEN_OUT, "ArgMax", "ArgMin")
def search_by_comparing(y: Tensor) -> Tensor:
    """ArgMax(x) -> the least place at which x equals its ReduceMax."""
    x, axis = y.inputs[0], y.params["axis"]
    length = x.shape[axis]
    places = x.graph.constant(np.arange(length).reshape([-1 if at == axis else 1 for at in range(x.rank)]), INT32)
    is_extreme = x.apply("Equal", fn.reduce(y.op.replace("Arg", "Reduce"), x, [axis]))
    return fn.reduce("ReduceMin", fn.where(is_extreme, places, length - 1), [axis])


@form(_WRITTEN_OUT, "Cast")
def cast_by_comparing(y: Tensor) -> Tensor | None:
    """Cast(x) to bool -> x < 0 or x > 0."""
    x = y.inputs[0]
    return (x < 0) | (x > 0) if y.dtype == BOOL != x.dtype else None


@form("gathering its {op} value by value", "Gather")
def gather_single_values(y: Tensor) -> Tensor:
    """Gather(x, indices) -> Gather(flattened x, the place of each value)."""
    (x, indices), axis = y.inputs, y.params["axis"]
    inner = math.prod(x.shape[axis + 1 :])
    starts = np.arange(0, x.size, x.shape[axis] * inner).reshape(-1, 1, 1) + np.arange(inner)
    places = indices.cast(INT32).reshape((1, -1, 1)) * inner + starts
    return x.reshape((-1,)).apply("Gather", places.reshape((-1,)), axis=0).reshape(y.shape)


@form("filling the gaps in the filters of its {op} with zeros", "Conv2d")
def fill_filters(y: Tensor) -> Tensor | None:
    """A dilated Conv -> a plain one; else a grouped Conv -> a dense one."""
    (x, w, bias), groups = y.inputs, y.params["group"]
    if max(y.params["dilation"]) > 1:
        return y.with_inputs(x, dilated(w, y.params["dilation"]), bias, dilation=(1, 1))
    if groups == 1 or w.size * groups > _MAX_DENSE_WEIGHTS:
        return None
    own_group = np.eye(groups).repeat(w.shape[2], 0).repeat(w.shape[3] // groups, 1)
    return y.with_inputs(x, fn.tile(w, (1, 1, groups, 1)) * own_group, bias, group=1)
