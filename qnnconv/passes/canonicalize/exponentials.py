"""Stable forms of formulas over exponentials, which leave fp16's normal range for inputs above 11 or below -9.7."""

import math

from qnnconv.graph import Tensor, Trait
from qnnconv.graph import functions as fn
from qnnconv.graph.rewrite import Rules
from qnnconv.graph.types import FP16_MAX

_MAX_DEPTH = 8  # ops between an exponential and its logarithm
_COMBINING = (
    "Mul", "Div", "Sqrt", "Add", "CumSum", "Clip", "ReduceSum", "ReduceMean", "Max", "Min", "ReduceMax", "ReduceMin",
    "Concat", "Gather", "GatherElements",
)  # fmt: skip

rules = Rules()
logarithms = Rules()  # run after `rules`, which have shorter forms for the plainest cases


def _unshifted(x: Tensor, axes: tuple[int, ...]) -> Tensor | None:
    """For x = original - ReduceMax(original, axes), the original."""
    match x:
        case Tensor("Sub", [original, Tensor("ReduceMax", [reduced]) as peak]):
            return original if reduced is original and peak.params["axes"] == axes else None
    return None


@rules("Div")
def recognise_softmax(y: Tensor) -> Tensor | None:
    """Exp(x) / ReduceSum(Exp(x)) -> Softmax(x). Over several axes it stays, with x - ReduceMax(x) for x."""
    match y.inputs:
        case [Tensor("Exp", [x]) as powers, Tensor("ReduceSum", [summed]) as total] if summed is powers:
            axes = total.params["axes"]
            original = _unshifted(x, axes)
            if len(axes) == 1:
                return fn.along(x if original is None else original, axes[0], lambda rows: rows.apply("Softmax"))
            if original is None:
                powers = (x - fn.reduce("ReduceMax", x, axes)).apply("Exp")
                return powers / total.with_inputs(powers)
    return None


@rules("Log")
def take_the_peak_out_of_a_log_sum(y: Tensor) -> Tensor | None:
    """Log(ReduceSum(Exp(x))) -> Log(ReduceSum(Exp(x - m))) + m, where m = ReduceMax(x)."""
    total = y.inputs[0].inputs[0] if y.inputs[0].op == "Reshape" else y.inputs[0]
    match total:
        case Tensor("ReduceSum" | "ReduceMean", [Tensor("Exp", [x])]) if _unshifted(x, total.params["axes"]) is None:
            peak = fn.reduce("ReduceMax", x, total.params["axes"])
            return (total.with_inputs((x - peak).apply("Exp")).apply("Log") + peak).reshape(y.shape)
    return None


@rules("Log", "Log1p")
def recognise_softplus(y: Tensor) -> Tensor | None:
    """Log(Exp(x) + 1) -> Softplus(x)."""
    match y:
        case Tensor("Log1p", [Tensor("Exp", [x])]):
            return x.apply("Softplus")
        case Tensor("Log", [Tensor("Add", [Tensor("Exp", [x]), one])]) if one.scalar == 1 and x.shape == y.shape:
            return x.apply("Softplus")
    return None


@logarithms("Log")
def stay_in_the_log_domain(y: Tensor) -> Tensor | None:
    """Log(Softmax(x)) -> LogSoftmax(x), and likewise for what is built from Sigmoid, Softmax and Exp by moving,
    clipping, adding and multiplying. The probabilities themselves, which fp16 cannot hold, are never computed."""
    return None if y.inputs[0].is_constant else _logarithm(y.inputs[0], _MAX_DEPTH)


def _logarithm(y: Tensor, depth: int) -> Tensor | None:
    match y if depth else None:
        case None:
            return None
        case Tensor("Constant"):
            return y.apply("Log") if y.size <= max(y.shape, default=1) and (y.value > 0).all() else None
        case Tensor("Exp", [x]):
            return x
        case Tensor("Softmax", [x]) if y.params.get("beta", 1) == 1:
            return x.apply("LogSoftmax")
        case Tensor("Sigmoid" | "FineSigmoid", [x]):
            return -(-x).apply("Softplus")
        case Tensor("Sub", [one, Tensor("Sigmoid" | "FineSigmoid", [x])]) if one.scalar == 1 and x.shape == y.shape:
            return -x.apply("Softplus")
        case Tensor("ReduceSum" | "ReduceMean", [Tensor("Exp", [x])]) if _unshifted(x, y.params["axes"]) is not None:
            return None  # it is stable as it is
    count = 1 if y.is_a("Gather", "GatherElements") else len(y.inputs)
    if not y.is_a(Trait.RESHUFFLE, *_COMBINING):
        return None
    logs = [log for x in y.inputs[:count] if (log := _logarithm(x, depth - 1)) is not None]
    return _combined(y, logs) if len(logs) == count else None


def _combined(y: Tensor, logs: list[Tensor]) -> Tensor | None:
    """The logarithm of an op's result, from those of its operands."""
    first = logs[0]
    match y.op:
        case "Mul":
            return first + logs[1]
        case "Div":
            return first - logs[1]
        case "Sqrt":
            return first * 0.5
        case "Add":
            return _add_logs(*logs)
        case "CumSum":
            return fn.scan(first, y.params["axis"], _add_logs)
        case "Clip":
            low, high = y.params["min_value"], y.params["max_value"]
            floor = math.log(low) if low > 0 else -math.inf
            return fn.clip(first, floor, math.log(high)) if high > 0 else None
        case "ReduceSum" | "ReduceMean":
            peak = fn.reduce("ReduceMax", first, y.params["axes"])
            return y.with_inputs((first - peak).apply("Exp")).apply("Log") + peak
    return y.with_inputs(*logs, *y.inputs[len(logs) :])


def _add_logs(a: Tensor, b: Tensor) -> Tensor:
    """Log(Exp(a) + Exp(b)). The floor keeps two logarithms of zero from giving NaN."""
    larger = a.apply("Max", b)
    return larger + (a.apply("Min", b) - larger.apply("Max", -FP16_MAX)).apply("Softplus")
