"""The rule for chips with no fp16, which the SDK compiles float arithmetic for all the same."""

from qnnconv.errors import UnsupportedModel
from qnnconv.graph import Graph, Tensor
from qnnconv.graph.rewrite import obstacle_at
from qnnconv.passes.quantize.integer_forms import has_integer_form
from qnnconv.sdk.chips import Soc


def refuse_float_arithmetic(graph: Graph, soc: Soc) -> None:
    """In a lowered graph, floats may only be quantized as they come in and dequantized as they leave."""
    floating = [tensor for tensor in graph.order() if _computes_in_floats(tensor)]
    if soc.fp16 or not floating:
        return
    blamed = [tensor for tensor in floating if tensor.op not in ("CastIn", "CastOut")] or floating
    reason = f"it computes in floats, and {soc.name} has no fp16 arithmetic"
    obstacles = {tensor.origin: obstacle_at(tensor, reason, _cure(tensor)) for tensor in blamed}
    raise UnsupportedModel(obstacles.values())


def _computes_in_floats(tensor: Tensor) -> bool:
    if not tensor.inputs or tensor.op in ("Quantize", "Dequantize"):
        return False
    return tensor.is_float or any(x.is_float for x in tensor.inputs)


def _cure(tensor: Tensor) -> str:
    if has_integer_form(tensor) or tensor.op.startswith("Cast"):
        return "Quantize its inputs and its result, as --precision w8a8 or w8a16 does"
    return "It has no integer form: keep it on the CPU with --cpu-nodes"
