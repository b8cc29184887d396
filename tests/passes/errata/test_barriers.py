"""Pairs of ops that the HTP's compiler joins wrongly when nothing stands between them."""

import numpy as np
import pytest
from support import assert_close, check_on_htp, cpu_values, htp_values, make_model, normal

IMAGE = {"x": normal(1, 32, 16, 20)}


def test_a_wide_pad_before_a_convolution():
    nodes = "p = Pad(x, pads) y = Conv <group=8> (p, w)"
    check_on_htp(nodes, {"x": normal(1, 8, 7, 39)}, pads=[0, 0, 5, 5, 0, 0, 2, 5], w=normal(8, 1, 4, 4))


@pytest.mark.parametrize(
    "window", ["Conv <group=32> (crop, w)", "AveragePool <kernel_shape=[2, 2], strides=[2, 2]> (crop)"]
)
def test_a_crop_before_an_unpadded_window(window):
    nodes = f"c = Conv(x, mix) crop = Slice(c, starts, ends, axes) y = {window}"
    weights = {"mix": normal(32, 32, 1, 1, scale=0.2), "w": normal(32, 1, 3, 3)}
    check_on_htp(nodes, IMAGE, starts=[0, 5], ends=[16, 20], axes=[2, 3], **weights)


def test_padded_channels():
    nodes = "p = Pad(x, pads, fill) y = LayerNormalization(p, gain) z = Mul(p, p)"
    check_on_htp(nodes, {"x": normal(3, 13)}, "y z", pads=[0, 0, 0, 1], fill=1.0, gain=normal(14))


def test_an_outer_product():
    nodes = "s = Tanh(a) t = Sigmoid(b) u = Unsqueeze(s, last) v = Unsqueeze(t, middle) y = Mul(u, v)"
    check_on_htp(nodes, {"a": normal(2, 8), "b": normal(2, 8, seed=1)}, last=[2], middle=[1])


def test_a_pad_before_a_reduction():
    nodes = "c = Conv(x, mix) p = Pad(c, pads) y = GlobalAveragePool(p)"
    check_on_htp(nodes, {"x": normal(1, 4, 46, 40)}, pads=[0, 0, 1, 1] * 2, mix=normal(16, 4, 1, 1))


def test_paddings_with_different_fills():
    nodes = """
        c = Conv(x, mix) ones = Pad(c, pads, one) zeros = Pad(c, pads)
        a = Conv <pads=[1, 1, 1, 1]> (ones, w)
        b = MaxPool <kernel_shape=[3, 3], pads=[1, 1, 1, 1]> (zeros)
        d = MaxPool <kernel_shape=[3, 3], strides=[2, 2]> (zeros)
        twice = Pad(ones, pads) e = Conv(twice, mix)
    """
    weights = {"mix": normal(32, 32, 1, 1, scale=0.2), "w": normal(8, 32, 3, 3)}
    check_on_htp(nodes, IMAGE, "a b d e", pads=[0, 0, 1, 1] * 2, one=1.0, **weights)


def test_a_short_factor_for_each_image():
    feeds = {"x": normal(3, 2, 2, 6), "a": normal(3, 1, 2, 6), "b": normal(3, 1, 1, 6)}
    check_on_htp("s = Tanh(a) t = Tanh(b) p = Mul(s, t) q = Add(x, p) y = Softmax(q)", feeds)


def test_a_barrier_keeps_quantized_values():
    nodes = """
        q = QuantizeLinear(x, step, zero) d = DequantizeLinear(q, step, zero) w = DequantizeLinear(codes, fine)
        c = Conv <pads=[3, 3]> (d, w) r = QuantizeLinear(c, step, zero) y = DequantizeLinear(r, step, zero)
    """
    feeds, codes = {"x": normal(1, 8, 16)}, np.int8(normal(8, 8, 7, scale=30))
    model = make_model(nodes, feeds, step=0.03, fine=0.004, zero=np.uint8(128), codes=codes)
    assert_close(htp_values(model, feeds, soc="QCS6490"), cpu_values(model, feeds), floor=0.03)  # one code
