import numpy as np
import pytest
from support import check_on_htp, htp_values, normal
from support.nodes import Fixed, Node, check_nodes, model_of

import qnnconv


def layer(op, image, weights, run_time=False, bias=True, **attributes):
    outputs = weights[0] if op == "Conv" else weights[1] * attributes.get("group", 1)
    values = [normal(*weights, scale=0.2), *[normal(outputs)] * bias]
    return Node(op, normal(*image), *(values if run_time else map(Fixed, values)), **attributes)


def conv(*shapes, **attributes):
    return layer("Conv", *shapes, **attributes)


def transposed(*shapes, **attributes):
    return layer("ConvTranspose", *shapes, **attributes)


def test_conv_forms():
    check_nodes(
        conv((2, 3, 301), (5, 3, 31), strides=[10], pads=[15, 4]),
        conv((1, 4, 50), (6, 2, 3), group=2, dilations=[7], run_time=True),
        *(
            conv((1, 3, 10, 11), (4, 3, 4, 3), strides=[2, 3], auto_pad=p)
            for p in ("SAME_UPPER", "SAME_LOWER", "VALID")
        ),
        conv((1, 33, 9, 9), (66, 1, 3, 3), group=33, bias=False),
        conv((1, 3, 37, 41), (8, 3, 16, 16), strides=[16, 16]),
        conv((2, 4, 5, 6, 7), (6, 2, 2, 3, 3), group=2, strides=[2, 1, 2], pads=[1] * 6),
    )


def test_conv_forms_that_the_htp_rejects_or_miscomputes():
    check_nodes(
        conv((1, 8, 7, 39), (8, 1, 4, 4), group=8, pads=[5, 5, 2, 5]),
        conv((1, 6, 210), (80, 3, 2), group=2, pads=[3, 0]),
        conv((1, 40, 12, 14), (32, 40, 9, 9), strides=[2, 2], pads=[4] * 4),
        conv((1, 33, 19, 22), (33, 1, 3, 3), group=33, strides=[4, 4], pads=[1] * 4),
        conv((2, 33, 75), (33, 1, 1), group=33, strides=[2]),
        conv((1, 8, 260), (8, 1, 9), group=8, dilations=[2], pads=[8, 8]),
        conv((1, 16, 16), (16, 16, 7), pads=[3, 3]),
        conv((1, 33, 88), (66, 1, 7), group=33, dilations=[6], pads=[18, 18]),
        conv((2, 35, 19, 20), (35, 1, 11, 11), group=35, strides=[2, 2]),
        conv((1, 16, 32, 1), (16, 16, 5, 1), pads=[2, 0, 2, 0]),
        conv((2, 1, 30, 12), (8, 1, 3, 12)),
        conv((1, 24, 1, 16), (16, 24, 5, 5), pads=[2] * 4),
        conv((1, 1, 13, 20), (1, 1, 5, 5), pads=[6, 6, 0, 0]),
        conv((2, 2, 19, 14), (2, 1, 3, 5), group=2, strides=[1, 2], dilations=[3, 3], pads=[4, 2, 1, 0]),
        conv((2, 6, 6, 4, 5), (4, 3, 3, 3, 3), group=2, dilations=[2, 2, 2], pads=[1, 4, 0, 0, 1, 1], run_time=True),
    )


def test_one_weight_in_several_nodes():
    nodes = "a = Conv <pads=[1, 1, 1, 1]> (x, w) b = Conv <strides=[2, 2]> (a, w) y = ConvTranspose(b, w)"
    check_on_htp(nodes, {"x": normal(1, 4, 9, 9)}, w=normal(4, 4, 3, 3, scale=0.2))


def test_conv_transpose_forms():
    check_nodes(
        transposed((1, 5, 9, 11), (5, 3, 4, 4), strides=[2, 2], pads=[1] * 4),
        transposed((2, 4, 5, 6), (4, 3, 3, 3), strides=[2, 3], output_padding=[1, 2], group=2),
        transposed((1, 8, 6, 5), (8, 1, 4, 4), strides=[2, 2], pads=[0, 5, 5, 0], group=8, bias=False),
        transposed((1, 3, 5, 6), (3, 2, 3, 2), strides=[2, 1], dilations=[2, 3], run_time=True),
        transposed((1, 3, 5, 6), (3, 2, 3, 3), strides=[3, 2], output_shape=[14, 14]),
        transposed((1, 3, 5, 6), (3, 2, 1, 2), strides=[3, 3]),
        *(transposed((1, 3, 5, 6), (3, 2, 3, 3), strides=[2, 2], auto_pad=p) for p in ("SAME_UPPER", "SAME_LOWER")),
        transposed((2, 6, 70), (6, 4, 16), strides=[8], pads=[4, 4]),
        transposed((1, 4, 3, 4, 5), (4, 2, 2, 3, 3), strides=[2, 2, 1], pads=[0, 1, 1, 0, 1, 0], group=2),
    )


def test_col2im_and_fourier_transforms():
    def sizes(*values):
        return Fixed(np.array(values))

    def number(value):
        return Fixed(np.int64(value))

    check_nodes(
        Node(
            "Col2Im", normal(2, 18, 16), sizes(8, 6), sizes(3, 2), strides=[2, 1], pads=[1, 0, 1, 0], dilations=[1, 2]
        ),
        Node("DFT", normal(2, 10, 3, 1), number(16), number(1), onesided=1),
        Node("DFT", normal(2, 3, 7, 2), inverse=1),
        Node("DFT", normal(2, 5, 2), number(9), inverse=1, onesided=1),
        Node("STFT", normal(1, 50, 2), number(9), None, number(8), onesided=0),
    )
    # The imaginary part of the last bin is zero, and there ONNX Runtime itself is off by 7e-4.
    check_nodes(Node("STFT", normal(2, 2000, 1), number(160), Fixed(np.float32(np.hanning(400)))), floor=1e-3)


@pytest.mark.parametrize(
    ("node", "reason"),
    [
        (conv((1, 3, 4, 4), (2, 3, 5, 5)), "larger than the padded input"),
        (conv((1, 3, 4, 4), (2, 2, 1, 1)), "has 3 channels, but the weights take 2"),
        (conv((1, 3, 4, 4), (2, 3, 1, 1), strides=[0, 1]), "must be positive"),
        (conv((1, 1, 2, 2, 2, 2), (1, 1, 1, 1, 1, 1)), "only 1 to 3 spatial axes"),
        (transposed((1, 3, 4, 4), (3, 2, 2, 2), pads=[3] * 4), "would have the length -1"),
        (Node("DFT", normal(1, 5000, 1)), "the limit is 4096"),
    ],
)
def test_refusals_name_their_cause(node, reason):
    with pytest.raises(qnnconv.QnnconvError, match=f"'n0' .*{reason}"):
        htp_values(*model_of([node]))
