"""What the HTP needs of a graph's inputs and outputs."""

import numpy as np

from qnnconv.errors import Obstacle, QnnconvError, UnsupportedModel
from qnnconv.graph import Graph, Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.integers import is_integer, is_narrow
from qnnconv.graph.types import FLOAT32, INT32
from qnnconv.passes.legalize.quirks import int_barrier
from qnnconv.passes.legalize.ranks import MAX_RANK

_ONLY_BELOW_RANK_5 = ("int8", "int16", "uint16", "int64")


def prepare_edges(graph: Graph) -> None:
    for output in graph.outputs:
        value = output.inputs[0]
        with graph.at(output.origin):
            if output.dtype == FLOAT32 and _is_integer_as_float(value):
                graph.replace(value, int_barrier(value.inputs[0]), [output])  # a Cast straight to the output skips fp16
            elif is_narrow(output.dtype) and is_integer(value.dtype) and value.op not in ("Constant", "QuantizeLinear"):
                graph.replace(value, int_barrier(value), [output])
    if all(output.inputs[0].is_constant for output in graph.outputs):
        _add_live_op(graph)
    graph.prune()


def _is_integer_as_float(x: Tensor) -> bool:
    return x.op == "Cast" and x.dtype.itemsize >= 4 and is_integer(x.inputs[0].dtype)


def refuse_rank_5_integers(graph: Graph) -> None:
    cure = "Make it int32, or reshape it to rank 4, at the model's edge"
    obstacles = [
        Obstacle(str(x.name), role, f"the HTP has no {x.dtype} {role} of rank 5", cure)
        for role, tensors in (("input", graph.inputs), ("output", graph.outputs))
        for x in tensors
        if x.rank > MAX_RANK and x.dtype.name in _ONLY_BELOW_RANK_5 and x.encoding is None
    ]
    if obstacles:
        raise UnsupportedModel(obstacles)


def _add_live_op(graph: Graph) -> None:
    """A binary that computes nothing does not run, so one output is chosen from two copies of itself by an input."""
    if not graph.inputs:
        raise QnnconvError("the model has no inputs left, and the HTP runs no graph without one")
    edge = min(graph.inputs, key=lambda x: x.size)
    first = fn.slice_axis(edge.apply("CastIn", dtype=edge.dtype).reshape((edge.size,)), 0, 0, 1)
    output = min(graph.outputs, key=lambda y: (y.is_float, y.size))
    constant = output.inputs[0]
    values = constant.reshape((constant.size,))
    if values.is_float and np.array_equal(values.value, values.cast(INT32).value) and output.dtype == FLOAT32:
        values = values.cast(INT32)
    chosen = fn.where(first.cast(bool), values, values)
    graph.replace(constant, chosen.reshape(constant.shape), [output])
