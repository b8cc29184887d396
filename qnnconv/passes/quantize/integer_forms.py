"""Each op's integer form: the encodings that the HTP needs on its inputs and its result."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from qnnconv.graph import Tensor, Trait
from qnnconv.graph.convolutions import is_depthwise
from qnnconv.graph.encoding import Encoding
from qnnconv.graph.errata import avoids
from qnnconv.passes.quantize import weight_forms as forms
from qnnconv.sdk.chips import Soc

_COMPUTING = (
    Trait.PRODUCT, Trait.NORM, Trait.AVERAGES, "Add", "Sub", "Mul", "Div", "Abs", "Neg", "Exp", "Log", "Sqrt", "Rsqrt",
    "Sin", "Cos", "Prelu", "Elu", "Sigmoid", "Tanh", "Gelu", "HardSwish", "Softmax", "ReduceSum",
)  # fmt: skip
_BYTES_ONLY = ("Log", "Sqrt", "Rsqrt")
# In 16 bits the HTP takes only these encodings for the results.
FIXED_RESULTS = {
    "Sigmoid": Encoding(np.asarray(2.0**-16), np.asarray(0), 16, False),
    "Tanh": Encoding(np.asarray(2.0**-15), np.asarray(2**15), 16, False),
}


class Form(NamedTuple):
    inputs: list[Encoding | None]  # None for one that stays as it is
    result: Encoding | None


def selects(tensor: Tensor) -> bool:
    """Whether the op can work on codes without knowing what they stand for. It commutes with a FakeQuantize."""
    return tensor.is_float and tensor.is_a(Trait.SELECTS, "ScatterRows")


def has_integer_form(tensor: Tensor) -> bool:
    return selects(tensor) or tensor.is_a(*_COMPUTING, Trait.COMPARISON, Trait.SEARCH)


def computes_well(tensor: Tensor, bits: int) -> bool:
    coarse = bits > 8 and tensor.op in _BYTES_ONLY and avoids(tensor.graph, "take_roots_in_floats")
    return tensor.is_a(*_COMPUTING) and not coarse


def integer_form(tensor: Tensor, wanted: Encoding | None, soc: Soc) -> Form | None:
    """`wanted` is the encoding that the result is to end in. None if the op has to run in floats."""
    if selects(tensor):
        shared = _inherited(tensor) or wanted
        if tensor.op in ("Upsample", "Tile") and shared and wanted and wanted.bits == shared.bits:
            shared = wanted  # converting is cheaper before the values are repeated
        if shared is None:
            return None
        if not tensor.is_a(Trait.VIEW):
            shared = shared.with_sign(False)
        return Form([shared if x.is_float else None for x in tensor.inputs], shared)
    activations = [x for x in tensor.inputs if x.is_float and not x.is_constant]
    given = [x.encoding for x in activations if x.encoding]
    if not given or len(given) < len(activations):
        return None
    if tensor.is_a(Trait.COMPARISON, Trait.SEARCH):
        return _ordering_form(tensor, given)
    if wanted is None or not computes_well(tensor, bits := max(each.bits for each in (*given, wanted))):
        return None
    if tensor.is_a(Trait.PRODUCT):
        return _matmul_or_conv_form(tensor, wanted, soc)
    if tensor.is_a(Trait.NORM):
        return _norm_form(tensor, wanted, bits, soc)
    if bits == 8 and not all(_is_fine_in_bytes(tensor, x, given[0], wanted) for x in tensor.inputs if x.is_constant):
        bits = 16
    fixed = bits == 16 and tensor.op in FIXED_RESULTS and avoids(tensor.graph, "convert_fixed_range")
    result = FIXED_RESULTS[tensor.op] if fixed else widened(wanted, bits)
    return Form([_operand(tensor, x, given[0], wanted, bits) for x in tensor.inputs], result)


def widened(encoding: Encoding, bits: int) -> Encoding:
    """Unsigned, over the same range, and with every value that it held."""
    finer = (2**bits - 1) // (2**encoding.bits - 1)
    encoding = encoding.with_sign(False)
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


def _ordering_form(tensor: Tensor, given: list[Encoding]) -> Form | None:
    """Comparing or ranking codes is exact only where one encoding holds all the operands."""
    shared = given[0].with_sign(False)
    exact = all(each.with_sign(False) == shared for each in given)
    exact = exact and all(shared.holds(x.value) for x in tensor.inputs if x.is_constant)
    return Form([shared] * len(tensor.inputs), None) if exact else None


def _operand(tensor: Tensor, x: Tensor, beside: Encoding, result: Encoding, bits: int) -> Encoding | None:
    if not x.is_constant:
        stays_narrow = x.encoding and x.encoding.bits < bits and not avoids(x.graph, "widen_narrower_operand")
        return x.encoding and widened(x.encoding, 8 if stays_narrow else bits)
    if x.encoding and x.encoding.per_tensor and x.encoding.bits == bits:
        return x.encoding.with_sign(False)
    values = x.value
    if tensor.op == "Add":  # beyond these the result saturates anyway, as it does under a mask
        values = np.clip(values, result.limits[0] - beside.limits[1], result.limits[1] - beside.limits[0])
    elif tensor.op == "Mul":
        largest = max(map(abs, result.limits)) / float(beside.scale)
        values = np.clip(values, -largest, largest)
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
    if bits == 16 and forms.has_wide_weights(soc):
        for_gain = Encoding.symmetric(abs(gains).max(), 16)
    elif gain.encoding and gain.encoding.per_tensor and gain.encoding.bits == 8:
        for_gain = gain.encoding.with_sign(False)
    else:
        for_gain = Encoding.covering(float(gains.min()), float(gains.max()), 8)
    for_bias = replace(Encoding.symmetric(max(abs(bias.value).max(), float(wanted.scale)), 24), bits=32)
    return Form([widened(x.encoding, bits), for_gain, for_bias], widened(wanted, bits))


def _matmul_or_conv_form(tensor: Tensor, wanted: Encoding, soc: Soc) -> Form | None:
    x, w, *biases = tensor.inputs
    if not all(bias.is_constant for bias in biases) or (soc.fp16 and forms.own_encoding(tensor) is None):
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
    for_weights = forms.static_encoding(tensor, soc) if w.is_constant else forms.run_time_encoding(w, bits, soc)
    if for_weights is None:
        if soc.fp16 and tensor.op == "Conv2d" and forms.encoding_beside_floats(tensor):
            return None  # beside fp16 the weights stay exact, and small
        for_weights = forms.nearest_encoding(tensor, soc)
    bits = (
        16 if _is_slow_in_bytes(tensor) and avoids(w.graph, "widen_strided_depthwise") else max(bits, for_weights.bits)
    )
    source = widened(source, bits)
    rest = forms.with_bias(for_weights, biases[0], source) if biases else (for_weights,)
    return Form([source, *rest], widened(wanted, bits))


def _is_slow_in_bytes(layer: Tensor) -> bool:
    """At a stride above 2, other than 3×3, a depthwise convolution takes some 20 times as long in 8 bits as in 16."""
    stride = layer.params.get("stride", ())
    return is_depthwise(layer) and layer.params["group"] > 1 and max(stride) > 2 and tuple(stride) != (3, 3)
