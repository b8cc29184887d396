"""Ops that combine the values along an axis."""

from collections.abc import Callable
from typing import Any

import numpy as np

from qnnconv.graph.ops.definition import OPS, Kind, OpDef, resized, same_shape
from qnnconv.graph.types import INT32, Array, Shape


def _reduced_shape(x: Shape, axes: Shape) -> Shape:
    return tuple(1 if axis in axes else size for axis, size in enumerate(x))


def _define_reduction(name: str, reduce: Callable[..., Any]) -> None:
    def evaluate(x: Array, axes: Shape) -> Array:
        return reduce(x, axis=axes, keepdims=True)

    OPS[name] = OpDef(name, Kind.REDUCTION, _reduced_shape, evaluate, qnn_params={"keep_dims": True})


def _define_search(name: str, qnn: str, search: Callable[..., Any]) -> None:
    """Among equal values it finds the first."""
    OPS[name] = OpDef(
        qnn,
        Kind.OTHER,
        lambda x, axis: resized(x, axis, 1),
        lambda x, axis: search(x, axis, keepdims=True),
        dtype=INT32,
        qnn_params={"keep_dims": True},
    )


def _log_softmax(x: Array) -> Array:
    shifted = x - x.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def _softmax(x: Array, beta: float = 1.0) -> Array:
    powers = np.exp((x - x.max(-1, keepdims=True)) * beta)
    return powers / powers.sum(-1, keepdims=True)


def _rms_norm(x: Array, gain: Array, bias: Array, epsilon: float) -> Array:
    return x / np.sqrt(np.square(x).mean(-1, keepdims=True) + epsilon) * gain + bias


def _layer_norm(x: Array, gain: Array, bias: Array, epsilon: float) -> Array:
    return _rms_norm(x - x.mean(-1, keepdims=True), gain, bias, epsilon)


_define_reduction("ReduceSum", np.sum)
_define_reduction("ReduceMean", np.mean)
_define_reduction("ReduceMax", np.max)
_define_reduction("ReduceMin", np.min)
_define_search("ArgMax", "Argmax", np.argmax)
_define_search("ArgMin", "Argmin", np.argmin)

OPS["CumSum"] = OpDef(
    "CumulativeSum", Kind.OTHER, same_shape, np.cumsum, qnn_params={"exclusive": False, "reverse": False}
)

OPS["Softmax"] = OpDef("Softmax", Kind.ROWWISE, same_shape, _softmax)
OPS["LogSoftmax"] = OpDef("LogSoftmax", Kind.ROWWISE, same_shape, _log_softmax)
OPS["LayerNorm"] = OpDef("LayerNorm", Kind.ROWWISE, same_shape, _layer_norm)
OPS["RmsNorm"] = OpDef("RmsNorm", Kind.ROWWISE, same_shape, _rms_norm)
