"""Ops that treat each element alone."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from qnnconv.graph.ops.definition import OPS, Kind, OpDef, broadcast_shape, same_shape
from qnnconv.graph.types import BOOL, INT32, Array, DType


def _define(name: str, qnn: str | None, evaluate: Callable[..., Any], **fields: Any) -> None:
    OPS[name] = OpDef(qnn, Kind.ELEMENTWISE, broadcast_shape, evaluate, **fields)


def _divide(a: Array, b: Array) -> Array:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _power(a: Array, b: Array) -> Array:
    return np.power(a, b) if a.dtype.kind == "f" else np.where((b < 0) & (np.abs(a) > 1), 0, np.power(a, np.abs(b)))


def _erf(x: Array) -> Array:
    """Abramowitz and Stegun's formula 7.1.26, good to 1.5e-7."""
    t = 1 / (1 + 0.3275911 * np.abs(x))
    series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))))
    return np.copysign(1 - series * np.exp(-x * x), x)


def _cast(x: Array, dtype: DType) -> Array:
    through_integer = x.dtype.kind == "f" and dtype.kind in "iu" and dtype.itemsize < 8
    return (x.astype(np.int64) if through_integer else x).astype(dtype, copy=False)


_define("Add", "ElementWiseAdd", np.add, commutative=True)
_define("Sub", "ElementWiseSubtract", np.subtract)
_define("Mul", "ElementWiseMultiply", np.multiply, commutative=True)
_define("Div", "ElementWiseDivide", _divide)
_define("Rem", None, np.fmod)  # with the dividend's sign
_define("Pow", "ElementWisePower", _power)
_define("Max", "ElementWiseMaximum", np.maximum, commutative=True)
_define("Min", "ElementWiseMinimum", np.minimum, commutative=True)

_define("Equal", "ElementWiseEqual", np.equal, dtype=BOOL, commutative=True)
_define("NotEqual", "ElementWiseNotEqual", np.not_equal, dtype=BOOL, commutative=True)
_define("Less", "ElementWiseLess", np.less, dtype=BOOL)
_define("LessEqual", "ElementWiseLessEqual", np.less_equal, dtype=BOOL)
_define("Greater", "ElementWiseGreater", np.greater, dtype=BOOL)
_define("GreaterEqual", "ElementWiseGreaterEqual", np.greater_equal, dtype=BOOL)
_define("IsNan", "IsNan", np.isnan, dtype=BOOL)

_define("And", "ElementWiseAnd", np.logical_and, commutative=True)
_define("Or", "ElementWiseOr", np.logical_or, commutative=True)
_define("Xor", "ElementWiseXor", np.logical_xor, commutative=True)
_define("Not", "ElementWiseNot", np.logical_not)
_define("BitAnd", None, np.bitwise_and, commutative=True)
_define("Select", "ElementWiseSelect", np.where, typed_by=1)

_define("Abs", "ElementWiseAbs", np.abs)
_define("Neg", "ElementWiseNeg", np.negative)
_define("Sign", "ElementWiseSign", np.sign)
_define("Floor", "ElementWiseFloor", np.floor)
_define("Ceil", "ElementWiseCeil", np.ceil)
_define("Round", "ElementWiseRound", np.rint)
# A Round that takes a digit from an fp16 value on its way into fixed point. Rules about whole numbers leave it alone.
OPS["Digit"] = OPS["Round"]
# A Max with the least int32, which changes nothing. It shows the check what a rounding in fixed point decided.
OPS["Rounded"] = OPS["Max"]
_define("Exp", "ElementWiseExp", np.exp)
_define("Expm1", None, np.expm1)
_define("Log1p", None, np.log1p)
_define("Log", "ElementWiseLog", np.log)
_define("Sqrt", "ElementWiseSquareRoot", np.sqrt)
_define("Rsqrt", "ElementWiseRsqrt", lambda x: 1 / np.sqrt(x))
_define("Sin", "ElementWiseSin", np.sin)
_define("Cos", "ElementWiseCos", np.cos)
_define("Atan", "ElementWiseAtan", np.arctan)
_define("Erf", None, _erf)

_define("Relu", "Relu", lambda x: np.maximum(x, 0))
_define("Clip", "ReluMinMax", lambda x, min_value, max_value: np.clip(x, min_value, max_value))
_define("Prelu", "Prelu", lambda x, slope: np.where(x < 0, x * slope, x))
_define("Sigmoid", "Sigmoid", lambda x: 1 / (1 + np.exp(-x)))
OPS["FineSigmoid"] = OPS["Sigmoid"]._replace(qnn=None)
_define("Elu", "Elu", lambda x, alpha: np.where(x < 0, alpha * np.expm1(x), x))
_define("Softplus", "ElementWiseNeuron", lambda x: np.logaddexp(x, 0), qnn_params={"operation": 7})  # QNN's SOFTPLUS
_define("Tanh", "Tanh", np.tanh)
for _name, _native in (("Gelu", "Gelu"), ("FineGelu", None)):
    _define(_name, _native, lambda x: 0.5 * x * (1 + _erf(x * math.sqrt(0.5))))
_define("HardSwish", "HardSwish", lambda x: x * np.clip(x / 6 + 0.5, 0, 1))

_define("Cast", "Cast", _cast)
_define("Truncate", "Cast", lambda x: _cast(x, INT32), dtype=INT32)  # a Cast from floats that legalization has guarded

# The conversions between the model's own input and output types and those that the HTP computes in.
OPS["CastIn"] = OpDef("Cast", Kind.OTHER, same_shape, lambda x, dtype: x)
OPS["CastOut"] = OpDef("Cast", Kind.OTHER, same_shape, lambda x, dtype: x, folds=False)
