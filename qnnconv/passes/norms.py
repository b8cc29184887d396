"""Recognising written-out norms, whose squares would overflow fp16."""

from qnnconv.graph import Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.rewrite import Rules, either_order

rules = Rules()


@rules("Div", "Mul")
def recognise_rms_norm(y: Tensor) -> Tensor | None:
    for x, other in either_order(y) if y.op == "Mul" else [y.inputs]:
        match y.op, other:
            case ("Div", Tensor("Sqrt", [padded])) | ("Mul", Tensor("Rsqrt", [padded])):
                pass
            case "Mul", Tensor("Div", [one, Tensor("Sqrt", [padded])]) if one.scalar == 1:
                pass
            case _:
                continue
        match padded:
            case Tensor("Add", [Tensor("ReduceMean", [Tensor("Mul", [a, b])]) as mean, epsilon]) if a is b is x:
                if epsilon.scalar is not None and mean.params["axes"] == (x.rank - 1,):
                    return fn.normalise("RmsNorm", x, epsilon.scalar)
    return None


@rules("RmsNorm")
def recognise_layer_norm(norm: Tensor) -> Tensor | None:
    match norm.inputs:
        case [Tensor("Sub", [x, Tensor("ReduceMean", [averaged]) as mean]), gain, bias] if averaged is x:
            if mean.params["axes"] == (x.rank - 1,):
                return x.apply("LayerNorm", gain, bias, **norm.params)
    return None
