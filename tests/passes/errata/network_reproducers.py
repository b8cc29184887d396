"""Reproducers of the faults that take several ordinary layers to show, or one very large one."""

import numpy as np
from passes.errata.cases import GRIDS, WORD_STEP, case, codes, qdq, quantized
from support import normal

V85 = {"soc": "SM8950"}


def residual_then(activation, last, filters):
    return case(
        f"stem = Conv(x, w0) branch = Conv(stem, w1) total = Add(stem, branch) {activation} y = {last}(active, w2)",
        normal(1, 8, 28, 28),
        w0=normal(64, 8, 1, 1, scale=0.3),
        w1=normal(64, 64, 1, 1, scale=0.1),
        w2=normal(*filters, scale=0.1),
        low=0.0,
        high=6.0,
    )


def two_conv1d(signals, taps, pads):
    return case(
        f"first = Conv<pads={pads}>(x, w0) y = Conv<pads=[1, 1]>(first, w1)",
        normal(*signals),
        w0=normal(32, signals[1], taps, scale=0.2),
        w1=normal(32, 32, 3, scale=0.1),
    )


def long_conv(image, filters, attributes="group=1"):
    return case(
        f"y = Conv<{attributes}>(x, w, b)", normal(*image), w=normal(*filters, scale=0.004), b=normal(filters[0])
    )


def residual_group_norm(channels, height, width, precision):
    inputs = {"x": normal(1, 4, height, width)}
    return case(
        """stem = Conv<pads=[1, 1, 1, 1]>(x, w0) branch = Conv(stem, w1) total = Add(stem, branch)
        groups = Reshape(total, grouped) normed = InstanceNormalization(groups, ones, zeros)
        y = Reshape(normed, image)""",
        inputs,
        atol=0.2,
        options={"precision": precision, "calibration": [inputs]},
        w0=normal(channels, 4, 3, 3, scale=0.2),
        w1=normal(channels, channels, 1, 1, scale=0.1),
        grouped=[1, 4, -1],
        ones=[1.0] * 4,
        zeros=[0.0] * 4,
        image=[1, channels, height, width],
    )


def dense(source, terms):
    """The nodes that compute `r` with a scale per channel and a bias, and their constants."""
    weights = {"w": codes(np.int8, terms, 8), "sw": np.linspace(1, 2, 8, dtype="f4") / 127 / np.float32(terms**0.5)}
    return f"f = DequantizeLinear<axis=1>(w, sw) r = Gemm({source}, f, bias)", {**weights, "bias": normal(8)}


def rescaled_dense(scale):
    nodes, constants = dense("b", 256)
    nodes = "size = Abs(a)" + qdq("s", "size", 16) + "flat = Flatten(s)" + qdq("b", "flat", "b") + nodes
    return quantized(nodes, normal(1, 16, 4, 4), 16, sb=scale, zb=GRIDS["z16"], **constants)


def attention_then_dense():
    nodes, constants = dense("m", 32)
    nodes = qdq("b", "u", 16) + "mixed = MatMul(a, b)" + qdq("m", "mixed", 16) + nodes
    inputs = {"x": normal(16, 16, scale=0.25), "u": normal(16, 32)}
    return quantized(nodes, inputs, 16, atol=40 * WORD_STEP, options=V85, **constants)


def wide_then_narrow_weights():
    nodes, constants = dense("m", 32)
    nodes = "g = DequantizeLinear(wide, swide) mixed = MatMul(a, g)" + qdq("m", "mixed", 16) + nodes
    wide = {"wide": codes(np.int16, 16, 32) // np.int16(2), "swide": 2e-5}
    return quantized(nodes, normal(16, 16), 16, atol=40 * WORD_STEP, options=V85, **wide, **constants)


NETWORK_REPRODUCERS = {
    "separate_residual_from_groups": [
        residual_then("active = LeakyRelu(total)", "Conv<group=4, pads=[1, 1, 1, 1]>", (64, 16, 3, 3)),
        residual_then("active = Clip(total, low, high)", "Conv<group=2>", (64, 32, 1, 1)),
        residual_then("active = HardSwish(total)", "ConvTranspose<group=64, strides=[2, 2]>", (64, 1, 2, 2)),
    ],
    "stack_signals_as_rows": [two_conv1d((2, 16, 200), 3, [2, 0]), two_conv1d((3, 16, 64), 4, [1, 2])],
    "repeat_rows_of_flat_image": [residual_group_norm(160, 7, 7, "w8a16"), residual_group_norm(96, 5, 12, "w8a8")],
    "split_long_sum": [
        long_conv((1, 1440, 7, 7), (4, 1440, 7, 7)),
        long_conv((1, 2880, 7, 7), (4, 1440, 7, 7), "group=2"),
        long_conv((1, 1, 260, 260), (4, 1, 260, 260)),
        case("y = MatMul(x, u)", {"x": normal(3, 70000), "u": normal(70000, 4, scale=0.004)}),
    ],
    "reduce_large_image_by_axes": [case("y = GlobalAveragePool(x)", normal(1, 16, 512, 512) + 5)],
    "keep_bias_scale": [rescaled_dense(WORD_STEP * 1.5), rescaled_dense(WORD_STEP / 6)],  # the second clips
    "multiply_wide_codes_in_floats": [attention_then_dense(), wide_then_narrow_weights()],
}
