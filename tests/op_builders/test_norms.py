import numpy as np
from support import check_on_htp, normal
from support.nodes import Fixed, Node, check_nodes

GAIN, BIAS = Fixed(normal(12, seed=1)), Fixed(normal(12, seed=2))


def test_norms_of_values_whose_squares_overflow_fp16():
    image, tokens = normal(2, 12, 9, 7, scale=900) + 300, normal(2, 5, 12, scale=900)
    check_nodes(
        Node("LayerNormalization", tokens, GAIN, BIAS, outputs=3),
        Node("LayerNormalization", image, normal(9, 7), axis=2, outputs=[True, False, True]),
        Node("RMSNormalization", tokens, GAIN),
        Node("InstanceNormalization", image, GAIN, BIAS),
        Node("InstanceNormalization", image[:, :, 0], GAIN.value, BIAS.value),
        Node("GroupNormalization", image, GAIN, BIAS, num_groups=3),
        Node("MeanVarianceNormalization", image),
        Node("LpNormalization", image, axis=1),
        Node("LpNormalization", image * 10, p=1),
        Node("LRN", image, size=5),
        opset=23,
    )


def test_norms_of_zeros_and_of_tiny_values():
    rows = normal(3, 12) * np.float32([[0], [1e-3], [1]])
    check_nodes(
        Node("LpNormalization", rows),
        Node("LpNormalization", rows, p=1),
        Node("LayerNormalization", rows, GAIN, outputs=3),
        Node("SimplifiedLayerNormalization", rows, GAIN, epsilon=1e-6),
    )


def test_rms_norm_over_heads_and_with_a_bias():
    """The HTP's own op leaves rows unwritten at these heights, and drops a bias."""
    nodes = "n = RMSNormalization(x, gain) y = Add(n, gain) z = RMSNormalization(w, gain)"
    check_on_htp(nodes, {"x": normal(1, 9, 7, 64), "w": normal(1, 16, 16, 64)}, "y z", 23, gain=normal(64))
