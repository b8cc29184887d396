"""The encodings that the HTP takes for the second operand of a convolution or a MatMul."""

from dataclasses import replace

import numpy as np

from qnnconv.graph import Tensor
from qnnconv.graph.encoding import Encoding
from qnnconv.graph.errata import avoids
from qnnconv.passes.quantize.weights import is_1x1, output_channel_axis, per_channel
from qnnconv.sdk.chips import Soc

WEIGHT_CEILING = 0x7F7F  # 16-bit weights saturate here
MIN_BLOCK = 8  # beside fp16 activations, a block of weights is a multiple of this
MAX_PLAIN_WEIGHTS = 2**20  # larger float weights are not searched for an encoding that holds them
MAX_BIAS = 2**30  # leaves room in 32 bits for what the zero points add


def has_wide_weights(soc: Soc) -> bool:
    return soc.arch >= 73


def own_encoding(layer: Tensor) -> Encoding | None:
    """The encoding of the weights. Float weights get one if 8 bits hold them, as they often do a pool's."""
    w, channel = layer.inputs[1], output_channel_axis(layer)
    if w.encoding or not w.is_constant or w.size > MAX_PLAIN_WEIGHTS:
        return w.encoding
    values, others = w.value, tuple(axis for axis in range(w.rank) if axis != channel)
    largest = abs(values).max(others, keepdims=True)
    unit = np.where(values == 0, largest, abs(values)).min(others, keepdims=True)
    with np.errstate(invalid="ignore"):
        multiples = np.clip(np.rint(np.nan_to_num(largest / unit)), 1, 127)
    found = Encoding.symmetric(largest * 127 / (127 // multiples * multiples), 8)
    return found if found.holds(values) else None


def static_encoding(layer: Tensor, soc: Soc) -> Encoding | None:
    """One that the chip takes beside integers and that holds the weights' values, if there is any."""
    w, channel = layer.inputs[1], output_channel_axis(layer)
    own = own_encoding(layer)
    if layer.params.get("group", 1) > 1 and (uneven := _uneven_codes(w)) and avoids(w.graph, "vary_depthwise_codes"):
        return uneven
    if own is None or own.scale.shape[channel:][:1] not in ((), (1,), (w.shape[channel],)):
        return None
    signed, step = own.with_sign(True), abs(own.scale)
    symmetric = own.scale.min() > 0 and not signed.zero_point.any()
    if across := [axis for axis in own.axes if axis != channel]:
        if len(across) > 1 or (factors := own.block_multiples(across[0])) is None:
            return None
        if symmetric and (_expands_blocks(layer, own, soc) or not avoids(w.graph, "expand_block_scales")):
            return signed
        step = factors[0]
    elif own.bits <= 8 and symmetric:
        return replace(signed, bits=4 if own.bits <= 4 else 8)
    elif own.bits <= 8 and own.per_tensor and own.scale > 0:
        return replace(own.with_sign(False), bits=8)
    elif not avoids(w.graph, "symmetrize_weights" if own.bits <= 8 else "limit_16_bit_weights"):
        return own
    steps = np.rint(w.value / step)
    if steps.min() >= -128 and steps.max() <= 127:
        return Encoding(step, np.asarray(0), 8, True)
    if has_wide_weights(soc) and (room := WEIGHT_CEILING // int(abs(steps).max())):
        return Encoding(step / room, np.asarray(0), 16, True)  # small 16-bit codes lose digits
    return None


def _expands_blocks(layer: Tensor, encoding: Encoding, soc: Soc) -> bool:
    """The HTP takes other windows and block lengths too, and computes nonsense with them."""
    w = layer.inputs[1]
    if not is_1x1(layer) or encoding.axes != (2, 3):
        return False
    block = w.shape[2] // encoding.scale.shape[2]
    return soc.arch >= 69 and encoding.bits == 4 and w.shape[2] % 32 == 0 and (block == 16 or block % 32 == 0)


def nearest_encoding(layer: Tensor, soc: Soc) -> Encoding:
    w = layer.inputs[1]
    bits = 16 if has_wide_weights(soc) else 8
    _note(w, f"Weights in an encoding that {soc.name} does not take were rounded to {bits} bits, per output channel")
    return per_channel(w.value, output_channel_axis(layer), bits)


def run_time_encoding(w: Tensor, bits: int, soc: Soc) -> Encoding:
    """For an operand that is computed. Beside `bits` = 16, the HTP needs it symmetric."""
    assert w.encoding is not None
    own = w.encoding.with_sign(False)
    if own.bits == 8 and (bits == 8 or not has_wide_weights(soc)):
        return own
    if not has_wide_weights(soc):
        _note(w, f"{soc.name} cannot multiply two 16-bit matrices, so the second was rounded to 8 bits")
        return Encoding.covering(*own.limits, 8)
    if not own.with_sign(True).zero_point or not avoids(w.graph, "symmetrize_second_operand"):
        return w.encoding if own.bits == 8 else own
    return Encoding.symmetric(max(map(abs, own.limits)), 16).with_sign(False)


def with_bias(weights: Encoding, bias: Tensor, source: Encoding) -> tuple[Encoding, Encoding]:
    """The encodings of the weights and the bias.

    Beside weights with a scale per channel, the HTP ignores the bias's scale and takes the input's times theirs. A
    channel whose bias would overflow then needs coarser weights; next to such a bias, they hardly count.
    """
    if not avoids(bias.graph, "requantize_bias"):
        return weights, bias.encoding or Encoding.symmetric(abs(bias.value).max(), 32)
    needed = abs(bias.value) / MAX_BIAS
    if weights.per_tensor:
        scale = np.maximum(weights.scale * source.scale, needed.max())
    else:
        factors = weights.block_multiples(2) if len(weights.axes) > 1 else None
        scale = (weights.scale if factors is None else factors[0]).ravel() * source.scale
        coarser = np.maximum(needed / scale, 1)
        weights, scale = replace(weights, scale=weights.scale * coarser), scale * coarser
    return weights, Encoding(np.maximum(scale, 1e-37), np.asarray(0), 32, True)


def encoding_beside_floats(conv: Tensor) -> Encoding | None:
    """The encoding in which a float 1x1 convolution can keep its quantized weights. None if they have to be fp16."""
    w = conv.inputs[1]
    own = w.encoding
    if not (is_1x1(conv) and w.is_constant) or own is None or own.bits not in (2, 4, 8) or w.shape[3] == 1:
        return None
    blocks, channels = own.scale.shape[2:] or (1, 1)
    fits = channels in (1, w.shape[3]) and (blocks == 1 or w.shape[2] // blocks % MIN_BLOCK == 0)
    return own.with_sign(True) if fits else None


def _uneven_codes(w: Tensor) -> Encoding | None:
    """The HTP takes a depthwise convolution whose codes are all equal for a pool, and loses its bias."""
    values = w.value.reshape(-1, w.shape[-1])
    if w.shape[-2] != 1 or (values != values[0]).any():
        return None
    codes = 127 - np.arange(w.shape[-1]) % 2
    return Encoding.symmetric((abs(values[0]) * 127 / codes).reshape((1,) * (w.rank - 1) + (-1,)), 8)


def _note(about: Tensor, text: str) -> None:
    if text not in about.graph.notes:
        about.graph.notes.append(text)
