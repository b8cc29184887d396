import numpy as np
import pytest
from support import assert_close, assert_like_cpu, htp_values, make_model, normal
from support.closeness import GELU_FLOOR
from support.nodes import Fixed, Node, check_nodes

GAIN, BIAS = Fixed(normal(12, seed=1)), Fixed(normal(12, seed=2))


def contrib(op, *inputs, **attributes):
    return Node(f"com.microsoft.{op}", *inputs, **attributes)


def test_fused_norms():
    x, skip, ids = normal(2, 5, 12), normal(2, 5, 12, seed=1), np.int32([[3, 1, 4], [1, 5, 9]])
    tables = [Fixed(normal(rows, 12)) for rows in (10, 8, 2)]
    mask, with_sum = np.int32([[1, 1, 0], [1, 1, 1]]), [True, False, False, True]
    check_nodes(
        contrib("SkipLayerNormalization", x, skip, GAIN, BIAS, GAIN, outputs=with_sum),
        contrib("SkipLayerNormalization", x, skip[0], GAIN, outputs=4),
        contrib("SkipSimplifiedLayerNormalization", x, skip, GAIN, BIAS, outputs=4),
        contrib("EmbedLayerNormalization", ids, ids % 2, *tables, GAIN, BIAS, mask, outputs=3),
        contrib("EmbedLayerNormalization", ids, None, *tables[:2], None, GAIN, BIAS, None, ids % 7, outputs=2),
        contrib("GatedRMSNorm", normal(2, 5, 24), GAIN, normal(2, 5, 24, seed=1)),
    )


@pytest.mark.parametrize(("op", "bias"), [("Gelu", []), ("FastGelu", []), ("BiasGelu", [BIAS]), ("FastGelu", [BIAS])])
def test_gelus(op, bias):
    check_nodes(contrib(op, normal(2, 5, 12), *bias), floor=GELU_FLOOR)


def test_fused_products_and_activations():
    x, image, w = normal(2, 5, 12), normal(1, 4, 6, 7), Fixed(normal(12, 4, 3, 3, scale=0.3))
    check_nodes(
        contrib("QuickGelu", x),
        contrib("FusedConv", image, w, BIAS, activation="Clip", activation_params=[0.0, 1.5], pads=[1] * 4),
        contrib("FusedConv", image, w, BIAS, normal(1, 12, 4, 5), activation="LeakyRelu", activation_params=[0.2]),
        contrib("FusedGemm", x[0], Fixed(normal(12, 12)), BIAS, activation="HardSigmoid", activation_alpha=0.3,
                activation_beta=0.4, transB=1),
        contrib("FusedMatMul", x, x, transB=1, alpha=0.5),
        contrib("FusedMatMul", normal(4, 2, 5), normal(4, 2, 3), transA=1, transBatchA=1, transBatchB=1),
    )  # fmt: skip


def test_channels_last_fusions_equal_their_standard_spelling():
    """ONNX Runtime has these for GPUs only."""
    feeds = {"x": normal(1, 6, 7, 12), "skip": normal(1, 12)}
    model = make_model(
        """
        n, s = com.microsoft.SkipGroupNorm <groups=3, activation=1> (x, gain, bias, skip, bias)
        c = com.microsoft.NhwcConv <pads=[1, 1, 1, 1]> (n, w)
        a = com.microsoft.BiasAdd(c, bias, s)
        y = com.microsoft.BiasSplitGelu(a, gain)
        """,
        feeds, gain=GAIN.value, bias=BIAS.value, w=(w := normal(12, 3, 3, 12, scale=0.1)),
    )  # fmt: skip
    s = feeds["x"] + feeds["skip"] + BIAS.value
    groups = s.reshape(-1, 3, 4)
    n = ((groups - groups.mean((0, 2), keepdims=True)) / groups.std((0, 2), keepdims=True)).reshape(s.shape)
    n = n * GAIN.value + BIAS.value
    padded = np.pad(n / (1 + np.exp(-n)), ((0, 0), (1, 1), (1, 1), (0, 0)))
    c = np.einsum("nhwcij,oijc->nhwo", np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2)), w)
    value, gate = np.split(c + BIAS.value + s + GAIN.value, 2, -1)
    expected = value * gate * 0.5 * (1 + np.tanh(0.7978846 * (gate + 0.044715 * gate**3)))
    assert_close(htp_values(model, feeds), {"y": expected})


def test_channels_last_convolution_and_pooling():
    """The CPU has no kernel for the first, so its reference is the channels-first form between transposes."""
    inputs = {"x": normal(1, 6, 7, 4), "skip": normal(1, 6, 7, 12)}
    constants = {"w": normal(12, 4, 3, 3, scale=0.3), "b": BIAS.value}
    fused = 'y = com.microsoft.NhwcFusedConv<activation="Relu", pads=[1,1,1,1]>(x, w, b, skip)'
    plain = """
        first = Transpose<perm=[0,3,1,2]>(x)  c = Conv<pads=[1,1,1,1]>(first, w, b)
        last = Transpose<perm=[0,2,3,1]>(c)  s = Add(last, skip)  y = Relu(s)
    """
    got = htp_values(make_model(fused, inputs, **constants), inputs)
    assert_like_cpu(got, make_model(plain, inputs, **constants), inputs)
    check_nodes(contrib("NhwcMaxPool", np.int8(inputs["x"] * 30), kernel_shape=[3, 2], strides=[2, 1]))


def test_a_product_with_gelu_and_a_transposed_one():
    inputs, constants = {"x": normal(2, 5, 12)}, {"w": normal(12, 12, scale=0.3), "b": BIAS.value}
    got = htp_values(make_model("y = com.microsoft.GemmFastGelu(x, w, b)", inputs, **constants), inputs)
    plain = 'p = MatMul(x, w)  s = Add(p, b)  y = Gelu<approximate="tanh">(s)'
    assert_like_cpu(got, make_model(plain, inputs, **constants), inputs, floor=GELU_FLOOR)
    check_nodes(contrib("TransposeMatMul", normal(2, 12, 5), normal(2, 12, 3), transA=1, alpha=0.5))
