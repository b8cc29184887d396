"""Refusing what is still impossible once every tensor has its type on the chip."""

from qnnconv.errors import Obstacle, UnsupportedModel
from qnnconv.graph import Graph, Tensor, Trait
from qnnconv.graph.rewrite import obstacle_at
from qnnconv.passes.quantize.integer_forms import has_integer_form
from qnnconv.sdk.chips import Soc


def refuse_rank_5_integers(graph: Graph) -> None:
    cure = "Make it int32, or reshape it to rank 4, in the model"
    obstacles = [
        Obstacle(str(x.name), role, f"the HTP has no {x.dtype} {role} of rank 5", cure)
        for role, tensors in (("input", graph.inputs), ("output", graph.outputs))
        for x in tensors
        if x.rank == 5 and x.dtype.name in ("int8", "int16", "uint16", "int64") and x.encoding is None
    ]
    if obstacles:
        raise UnsupportedModel(obstacles)


def refuse_float_arithmetic(graph: Graph, soc: Soc) -> None:
    """Without fp16, floats may only be quantized on the way in and dequantized on the way out."""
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
    if has_integer_form(tensor) or tensor.is_a(Trait.CAST):
        return "Quantize its inputs and its result, as --precision w8a8 or w8a16 does"
    return "It has no integer form: keep it on the CPU with --cpu-nodes"
