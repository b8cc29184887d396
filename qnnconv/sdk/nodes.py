"""A lowered graph's ops as the SDK takes them."""

from typing import Any

import numpy as np

from qnnconv.graph import Tensor
from qnnconv.graph.convolutions import is_depthwise
from qnnconv.graph.ops import OPS, Kind, Trait
from qnnconv.graph.types import BOOL, FLOAT32, INT32
from qnnconv.sdk.datatypes import type_code
from qnnconv.sdk.messages import NATIVE
from qnnconv.sdk.tensors import describe_tensor

_IMPLIED_BY_OUTPUT = ("shape", "dtype")
_SIGNED = {("StridedSlice", "ranges"), ("Gather", "axis")}


def describe_node(tensor: Tensor) -> tuple[str, dict[str, Any]]:
    """The QNN op's name and its parameters."""
    definition = OPS[tensor.op]
    op, params = definition.qnn, {**definition.qnn_params, **tensor.params}
    assert op is not None, f"{tensor.op} was not lowered"
    if Trait.NORM in definition.traits and definition.kind is Kind.ROWWISE:
        params["axes"] = (tensor.rank - 1,)
    elif op == "LogSoftmax":
        params |= {"axis": tensor.rank - 1, "beta": 1.0}
    elif is_depthwise(tensor) and 1 < params["group"] == tensor.shape[-1]:  # QNN's op gives one channel for each
        op = "DepthWiseConv2d"
        del params["group"]
    sent = (key for key in params if key not in _IMPLIED_BY_OUTPUT)
    return op, {key: _param(params[key], (op, key) in _SIGNED) for key in sent}


def spare_outputs(tensor: Tensor) -> list[dict[str, Any]]:
    """Outputs that the QNN op writes ahead of the one that we use, described as tensors."""
    if tensor.op != "TopK":
        return []
    return [describe_tensor(tensor.inputs[0]) | {"role": NATIVE, "dims": tensor.shape}]  # the values


def _param(value: Any, signed: bool) -> tuple[int, Any, list[Any]]:
    array = np.asarray(value)
    dtype = {"b": BOOL, "f": FLOAT32}.get(array.dtype.kind, INT32 if signed else np.dtype(np.uint32))
    return type_code(dtype), array.shape or None, array.ravel().tolist()
