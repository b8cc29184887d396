"""Stable forms of decomposed Softmax, log-sum-exp and Softplus, whose Exp overflows fp16 for inputs above 11."""

from qnnconv.graph import Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.rewrite import Rules

rules = Rules()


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
