"""Each op's integer form: the encodings that the HTP needs on its inputs and its result."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from qnnconv.graph import Tensor
from qnnconv.graph.encoding import Encoding
from qnnconv.graph.ops import OPS, Kind
from qnnconv.passes.quantize import weight_forms
from qnnconv.passes.quantize.weight_forms import PRODUCTS, has_wide_weights
from qnnconv.sdk.chips import Soc

NORMS = ("LayerNorm", "RmsNorm", "GroupNorm")
# Each of their results is one of their inputs, or a number among their parameters. So they commute with a FakeQuantize.
_SELECTING = ("PoolMax2d", "ReduceMax", "ReduceMin", "Relu", "Clip", "Max", "Min", "Select", "ScatterRows")
_COMPUTING = (
    *PRODUCTS, *NORMS, "Add", "Sub", "Mul", "Div", "Abs", "Neg", "Exp", "Log", "Sqrt", "Rsqrt", "Sin", "Cos",
    "Prelu", "Sigmoid", "Tanh", "Gelu", "HardSwish", "Softmax", "ReduceSum", "ReduceMean", "PoolAvg2d",
    "ResizeBilinear", "Elu",
)  # fmt: skip
_ORDERING = ("Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual", "ArgMax", "ArgMin", "TopK")
# In 16 bits Log wraps round at the top of its range, and the roots are coarse near zero.
_BYTES_ONLY = ("Log", "Sqrt", "Rsqrt")
FIXED_RESULTS = {
    "Sigmoid": Encoding(np.asarray(2.0**-16), np.asarray(0), 16, False),
    "Tanh": Encoding(np.asarray(2.0**-15), np.asarray(2**15), 16, False),
}


class Form(NamedTuple):
    inputs: list[Encoding | None]  # None for one that stays as it is
    result: Encoding | None


def selects(tensor: Tensor) -> bool:
    """Whether the op can work on codes without knowing what they stand for."""
    return tensor.is_float and bool(tensor.inputs) and (OPS[tensor.op].kind is Kind.MOVEMENT or tensor.op in _SELECTING)


def has_integer_form(tensor: Tensor) -> bool:
    return selects(tensor) or tensor.op in _COMPUTING or tensor.op in _ORDERING


def computes_well(tensor: Tensor, bits: int) -> bool:
    return tensor.op in _COMPUTING and (bits <= 8 or tensor.op not in _BYTES_ONLY)


def integer_form(tensor: Tensor, wanted: Encoding | None, soc: Soc) -> Form | None:
    """`wanted` is what the result will be snapped to. None if the op has to run in floats."""
    if selects(tensor):
        shared = _inherited(tensor) or wanted
        if tensor.op in ("Upsample", "Tile") and shared and wanted and wanted.bits == shared.bits:
            shared = wanted  # converting is cheaper before the values are repeated
        if shared is None:
            return None
        if tensor.op not in ("Reshape", "Transpose"):
            shared = shared.with_sign(False)
        return Form([shared if x.is_float else None for x in tensor.inputs], shared)
    activations = [x for x in tensor.inputs if x.is_float and not x.is_constant]
    held = [x.encoding for x in activations if x.encoding]
    if not held or len(held) < len(activations):
        return None
    if tensor.op in _ORDERING:
        return _ordering_form(tensor, held)
    if wanted is None or not computes_well(tensor, bits := max(each.bits for each in (*held, wanted))):
        return None
    if tensor.op in PRODUCTS:
        return _product_form(tensor, wanted, soc)
    if tensor.op in NORMS:
        return _norm_form(tensor, wanted, bits, soc)
    if bits == 8 and not all(_is_fine_in_bytes(tensor, x, held[0], wanted) for x in tensor.inputs if x.is_constant):
        bits = 16
    result = FIXED_RESULTS.get(tensor.op) if bits == 16 else None
    return Form([_operand(tensor, x, held[0], wanted, bits) for x in tensor.inputs], result or widened(wanted, bits))


def widened(encoding: Encoding, bits: int) -> Encoding:
    """Unsigned, over the same range, and with every value that it held."""
    encoding, finer = encoding.with_sign(False), (2**bits - 1) // (2**encoding.bits - 1)
    return encoding if finer == 1 else Encoding(encoding.scale / finer, encoding.zero_point * finer, bits, False)


def _inherited(tensor: Tensor) -> Encoding | None:
    """The inputs' own encoding, if it holds every value that the op can give."""
    data = [x for x in tensor.inputs if x.is_float]
    first = max(data, key=lambda x: (not x.is_constant, x.size), default=None)
    if first is None or first.encoding is None or not first.encoding.per_tensor or first.encoding.bits > 16:
        return None
    shared = first.encoding if not first.is_constant else whole_bytes(first.encoding)
    for x in data:
        same = x.encoding is not None and whole_bytes(x.encoding) == whole_bytes(shared)
        if not same and not (x.is_constant and shared.holds(x.value)):
            return None
    numbers = [tensor.params[key] for key in ("pad_constant_value", "min_value", "max_value") if key in tensor.params]
    return shared if shared.holds(np.asarray(numbers, np.float32)) else None


def whole_bytes(encoding: Encoding) -> Encoding:
    """Unsigned in 8 or 16 bits, as activations are. Narrower codes keep their step, and so gain range."""
    return replace(encoding.with_sign(False), bits=8 if encoding.bits <= 8 else 16)


def _ordering_form(tensor: Tensor, held: list[Encoding]) -> Form | None:
    """Exact only where one encoding holds both sides."""
    shared = held[0].with_sign(False)
    exact = all(each.with_sign(False) == shared for each in held)
    exact = exact and all(shared.holds(x.value) for x in tensor.inputs if x.is_constant)
    return Form([shared] * len(tensor.inputs), None) if exact else None


def _operand(tensor: Tensor, x: Tensor, beside: Encoding, result: Encoding, bits: int) -> Encoding | None:
    if not x.is_constant:
        return x.encoding and widened(x.encoding, bits)
    if x.encoding and x.encoding.per_tensor and x.encoding.bits == bits:
        return x.encoding.with_sign(False)
    values = x.value
    if tensor.op == "Add":  # beyond these the result saturates anyway, as it does under a mask
        values = np.clip(values, result.limits[0] - beside.limits[1], result.limits[1] - beside.limits[0])
    elif tensor.op == "Mul":
        most = max(map(abs, result.limits)) / float(beside.scale)
        values = np.clip(values, -most, most)
    values = np.nan_to_num(values)
    return Encoding.covering(float(values.min()), float(values.max()), bits)


def _is_fine_in_bytes(tensor: Tensor, constant: Tensor, beside: Encoding, result: Encoding) -> bool:
    """Whether rounding a constant operand to 8 bits moves the result by less than one code."""
    encoding = _operand(tensor, constant, beside, result, 8)
    assert encoding is not None
    values = np.clip(constant.value, *encoding.limits)
    leverage = 1 if tensor.op in ("Add", "Sub") else max(map(abs, beside.limits))
    error = abs(encoding.fake_quantize(values) - values).max() * leverage
    return encoding.holds(values) or (tensor.op != "Div" and error < result.scale)


def _norm_form(tensor: Tensor, wanted: Encoding, bits: int, soc: Soc) -> Form | None:
    x, gain, bias = tensor.inputs
    if x.encoding is None or not (gain.is_constant and bias.is_constant):
        return None
    gains = gain.value
    if bits == 16 and has_wide_weights(soc):
        for_gain = Encoding.symmetric(abs(gains).max(), 16)
    elif gain.encoding and gain.encoding.per_tensor and gain.encoding.bits == 8:
        for_gain = gain.encoding.with_sign(False)
    else:
        for_gain = Encoding.covering(float(gains.min()), float(gains.max()), 8)
    for_bias = replace(Encoding.symmetric(max(abs(bias.value).max(), float(wanted.scale)), 24), bits=32)
    return Form([widened(x.encoding, bits), for_gain, for_bias], widened(wanted, bits))


def _product_form(tensor: Tensor, wanted: Encoding, soc: Soc) -> Form | None:
    x, w, *biases = tensor.inputs
    if not all(bias.is_constant for bias in biases) or (soc.fp16 and weight_forms.own_encoding(tensor) is None):
        return None
    source = x.encoding
    if x.is_constant:
        if source is None and soc.fp16:
            return None
        if source is None or not source.per_tensor or source.bits > 16:
            source = Encoding.covering(float(x.value.min()), float(x.value.max()), 16)
        source = whole_bytes(source)
    assert source is not None
    bits = max(source.bits, wanted.bits)
    for_weights = (
        weight_forms.static_encoding(tensor, soc) if w.is_constant else weight_forms.run_time_encoding(w, bits, soc)
    )
    if for_weights is None:
        if soc.fp16 and tensor.op == "Conv2d" and weight_forms.encoding_beside_floats(tensor):
            return None  # beside fp16 the weights stay exact, and small
        for_weights = weight_forms.nearest_encoding(tensor, soc)
    bits = 16 if _is_slow_in_bytes(tensor) else max(bits, for_weights.bits)
    source = widened(source, bits)
    rest = weight_forms.with_bias(for_weights, biases[0], source) if biases else (for_weights,)
    return Form([source, *rest], widened(wanted, bits))


def _is_slow_in_bytes(product: Tensor) -> bool:
    """At other strides, a depthwise convolution takes some twenty times as long in 8 bits as in 16."""
    is_depthwise = product.op == "Conv2d" and product.params["group"] > 1 and product.inputs[1].shape[2] == 1
    return is_depthwise and max(product.params["stride"]) > 2 and tuple(product.params["stride"]) != (3, 3)
