"""Each speed rewrite fires and keeps the values, and leaves a near miss alone."""

import numpy as np
import pytest
from support import check_on_htp, htp_values, make_model, normal, op_counts, rewritten
from support.closeness import APPROXIMATION_FLOOR, FLOOR, GELU_FLOOR

from qnnconv.passes.canonicalize import canonicalize
from qnnconv.passes.optimize import optimize

IMAGE, TOKENS, SIGNAL = {"x": normal(1, 8, 12, 12)}, {"x": normal(1, 37, 32)}, {"x": normal(1, 8, 203)}
ROWS = {"x": normal(4, 6, scale=3)}
CONSTANTS = {
    "w1": normal(8, 8, 1, 1, scale=0.3), "w3": normal(8, 8, 3, 3, scale=0.1), "dw": normal(8, 1, 3, 3, scale=0.3),
    "b8": normal(8), "c8": normal(8, 1, 1), "c12": normal(12), "half": 0.5, "one": 1.0, "three": 3.0, "six": 6.0,
    "zero": 0.0, "root2": 2**0.5, "tiny": 1e-4, "cubic": 0.044715, "slope": (2 / np.pi) ** 0.5, "quick": 1.702,
    "wq": normal(32, 32, seed=1, scale=0.2), "wk": normal(32, 32, seed=2, scale=0.2),
    "wv": normal(32, 32, seed=3, scale=0.2), "qkv": normal(32, 96, scale=0.2), "b32": normal(32),
    "heads": [1, 37, 4, 8], "joined": [1, 37, 32], "flat": [1, 8, 144], "image": [1, 8, 12, 12],
    "stem": normal(16, 3, 7, 7, scale=0.1), "k5": normal(8, 8, 5, scale=0.15), "wide_k": normal(8, 8, 121, scale=0.03),
    "pads": [0, 0, 1, 1, 0, 0, 1, 1], "i0": [0], "i1": [1], "i2": [2], "i4": [4], "i6": [6], "thirds": [32, 32, 32],
    "table": normal(4096, 128), "odd_table": normal(4096, 64), "vocabulary": normal(32, 17000, scale=0.2),
    "narrow": normal(32, 64, 1, 1, scale=0.1), "widen": normal(256, 32, 1, 1, scale=0.1),
    "squeeze": normal(32, 256, 1, 1, scale=0.1), "first": normal(32, 256, 1, 1, seed=5, scale=0.1),
    "big": normal(8, scale=30),
}  # fmt: skip


def attention(scores="scaled = Mul(s, half)\np = Softmax(scaled)"):
    split = "{0}0 = MatMul(x, w{0})\n{0}1 = Reshape({0}0, heads)\n{0} = Transpose<perm=[{1}]>({0}1)\n"
    projections = split.format("q", "0,2,1,3") + split.format("k", "0,2,3,1") + split.format("v", "0,2,1,3")
    ending = "o = MatMul(p, v)\nt = Transpose<perm=[0,2,1,3]>(o)\ny = Reshape(t, joined)"
    return f"{projections}s = MatMul(q, k)\n{scores}\n{ending}"


CONV, PADDED = "c = Conv(x, w1, b8)\n", "Conv<pads=[1,1,1,1], group=8>({}, dw)"
GATE = CONV + "m = GlobalAveragePool(c)\ng = {}(m)\np = Mul(c, g)\ny = Add(c, p)"
HARD_SWISH = "a = Add({0}, three)\nk = Clip(a, zero, {1})\nm = Mul({0}, k)\n{2} = Div(m, six)\n"

# The rule, a graph on which it fires, a near miss, and their inputs.
CASES = [
    ("drop_neutral_operand", "y = Mul(x, one)", "y = Add(x, one)", ROWS),
    ("divide_by_multiplying", "y = Div(x, three)", "y = Div(three, x)", ROWS),
    ("subtract_by_adding", "y = Sub(x, three)", "y = Sub(three, x)", ROWS),
    ("write_out_small_powers", "y = Pow(x, three)", "y = Pow(x, six)", ROWS),
    ("drop_cast_between_floats", "d = Cast<to=11>(x)\ny = Neg(d)", "d = Cast<to=6>(x)\ny = Neg(d)", ROWS),
    ("recognise_activation", HARD_SWISH.format("x", "six", "y"), HARD_SWISH.format("x", "three", "y"), ROWS),
    (
        "recognise_activation",
        "d = Div(x, root2)\ne = Erf(d)\na = Add(e, one)\nh = Mul(x, half)\ny = Mul(h, a)",
        "e = Erf(x)\na = Add(e, one)\nh = Mul(x, half)\ny = Mul(h, a)",
        ROWS,
    ),
    (
        "recognise_activation",
        "p = Pow(x, three)\nm = Mul(p, cubic)\ns = Add(x, m)\nu = Mul(s, slope)\nt = Tanh(u)\na = Add(t, one)\n"
        "g = Mul(x, a)\ny = Mul(half, g)",
        "u = Mul(x, quick)\ns = Sigmoid(u)\ny = Mul(x, s)",
        ROWS,
    ),
    (
        "cancel_transposes",
        "t = Transpose<perm=[0,1,3,2]>(x)\nr = Reshape(t, flat)\ny = Transpose<perm=[0,2,1]>(r)",
        "t = Transpose<perm=[0,1,3,2]>(x)\nr = Relu(t)\ny = Reshape(r, flat)",
        IMAGE,
    ),
    (
        "merge_slices",
        "a = Slice(x, i1, i6, i1)\ny = Slice(a, i1, i4, i1, i2)",
        "a = Slice(x, i1, i6, i1)\nr = Relu(a)\ny = Slice(r, i1, i4, i1, i2)",
        ROWS,
    ),
    (
        "slice_one_part_of_concat",
        "r = Relu(x)\nj = Concat<axis=0>(x, r)\ny = Slice(j, i4, i6, i0)",
        "r = Relu(x)\nj = Concat<axis=0>(x, r)\ny = Slice(j, i2, i6, i0)",
        ROWS,
    ),
    (
        "put_unit_axes_first",
        "u = Unsqueeze(x, i1)\ny = Transpose<perm=[2,1,0]>(u)",
        "u = Unsqueeze(x, i0)\nv = Unsqueeze(u, i0)\ny = Transpose<perm=[0,1,3,2]>(v)",
        ROWS,
    ),
    ("move_ahead_of_layout_change", CONV + "r = Relu(c)\ny = Conv(r, w3)", CONV + "y = Softmax(c)", IMAGE),
    ("linear_as_conv", "y = MatMul(x, wq)", "t = Transpose<perm=[0,2,1]>(x)\ny = MatMul(x, t)", TOKENS),
    (
        "split_merged_projection",
        "m = MatMul(x, qkv)\na, b, c = Split<axis=2>(m, thirds)\np = Mul(a, b)\ny = Add(p, c)",
        "m = MatMul(x, qkv)\na, b, c = Split<axis=2>(m, thirds)\ny = Concat<axis=2>(m, b)",
        TOKENS,
    ),
    ("merge_constants", "a = Add(x, three)\ny = Mul(a, six)", "a = Mul(x, three)\ny = Add(a, six)", ROWS),
    ("fold_into_producer", CONV + "m = Mul(c, c8)\ny = Add(m, half)", CONV + "y = Mul(c, c12)", IMAGE),
    ("fold_into_producer", CONV + "y = Mul(c, c8)", CONV + "y = Mul(c, tiny)", IMAGE),
    ("fold_scalar_upstream", CONV + "r = Relu(c)\ny = Mul(r, half)", CONV + "r = Abs(c)\ny = Mul(r, half)", IMAGE),
    (
        "fold_into_consumer",
        CONV + "r = Relu(c)\na = Add(r, half)\ny = " + PADDED.format("a"),
        CONV + "r = Relu(c)\na = Add(r, c8)\ny = " + PADDED.format("a"),
        IMAGE,
    ),
    (
        "scale_after_padding",
        CONV + "r = Abs(c)\nm = Mul(r, three)\na = Add(m, half)\ny = " + PADDED.format("a"),
        CONV + "r = Abs(c)\nm = Mul(r, c8)\na = Add(m, half)\ny = " + PADDED.format("a"),
        IMAGE,
    ),
    (
        "fold_padding",
        CONV + "p = Pad(c, pads)\ny = Conv(p, w3)",
        CONV + "p = Pad(c, pads, one)\ny = Conv(p, w3)",
        IMAGE,
    ),
    ("factor_out_gate", GATE.format("Sigmoid"), GATE.format("Neg"), IMAGE),
    ("split_heads", attention(), attention("p = Relu(s)"), TOKENS),
    ("fold_rows", "m = MatMul(x, wq)\ny = Add(m, x)", "r = Relu(x)\ny = Add(r, x)", TOKENS),
    (
        "fold_rows",
        "c = Conv<pads=[2,2]>(x, k5)\nr = Abs(c)\ny = Conv<pads=[1,2], strides=[2], dilations=[2]>(r, k5)",
        "y = Conv<pads=[60,60]>(x, wide_k)",
        SIGNAL,
    ),
    (
        "space_to_depth_stem",
        "y = Conv<pads=[3,3,3,3], strides=[2,2]>(x, stem)",
        "y = Conv<pads=[3,3,3,3]>(x, stem)",
        {"x": normal(1, 3, 21, 26)},
    ),
    (
        "merge_convolutions",
        "a = Conv(x, first)\nr = Relu(a)\nb = Conv(r, widen)\ny = Conv(b, squeeze)",
        "a = Conv(x, first)\ny = Conv(a, widen)",
        {"x": normal(1, 256, 8, 8)},
    ),
    ("gather_whole_vectors", "y = Gather(table, x)", "y = Gather(odd_table, x)", {"x": [[4095, 0, -7, 2049]]}),
    ("split_wide_product", "y = MatMul(x, vocabulary)", "y = MatMul(x, qkv)", {"x": normal(1, 3, 32)}),
    (
        "correct_fused_hard_swish",
        CONV + HARD_SWISH.format("c", "six", "h") + "y = Conv(h, w3)",
        CONV + HARD_SWISH.format("c", "six", "y"),
        IMAGE,
    ),
    (
        "pad_after_transposing",
        "p = Pad(x, pads)\ny = Conv(p, w3)",
        "p = Pad(x, pads)\ny = Transpose<perm=[0,2,3,1]>(p)",
        IMAGE,
    ),
    ("scale_filters_to_rounded_bias", "y = Conv(x, w1, big)", "y = Conv(x, w1)", IMAGE),
]
IDS = [case[0] for case in CASES]
# These change values a little on purpose: one takes GELU's two forms for equal, and one offsets the chip's error.
FLOORS = {"recognise_activation": GELU_FLOOR, "correct_fused_hard_swish": APPROXIMATION_FLOOR}


def constants_of(nodes):
    words = set(nodes.replace("(", " ").replace(")", " ").replace(",", " ").split())
    return {name: value for name, value in CONSTANTS.items() if name in words}


def optimised(nodes, inputs, floor=FLOOR):
    return rewritten([canonicalize, optimize], nodes, inputs, floor=floor, **constants_of(nodes))


@pytest.mark.parametrize(("rule", "nodes", "_miss", "inputs"), CASES, ids=IDS)
def test_fires_and_is_right_on_the_chip(rule, nodes, _miss, inputs):
    floor = FLOORS.get(rule, FLOOR)
    assert optimised(nodes, inputs, floor).rewrites[rule]
    check_on_htp(nodes, inputs, floor=floor, **constants_of(nodes))


@pytest.mark.parametrize(("rule", "_nodes", "miss", "inputs"), CASES, ids=IDS)
def test_leaves_a_near_miss_alone(rule, _nodes, miss, inputs):
    assert not optimised(miss, inputs).rewrites[rule]


def test_a_convolutional_block_is_transposed_only_at_its_ends():
    nodes = CONV + "m = GlobalAveragePool(c)\ng = Sigmoid(m)\np = Mul(c, g)\ns = Add(p, x)\n"
    graph = optimised(nodes + "j = Concat<axis=2>(s, c)\ny = Conv(j, w3)", IMAGE)
    assert op_counts(graph)["Transpose"] == 2


def test_nothing_stands_between_attentions_products_and_its_softmax():
    graph = optimised(attention(), TOKENS)
    softmaxes = [x for x in graph.order() if x.op == "Softmax"]
    assert [(x.inputs[0].op, *(y.op for y in x.readers)) for x in softmaxes] == [("MatMul", "MatMul")] * 4
    assert op_counts(graph)["Mul"] == 0
    assert {x.shape[:3] for x in graph.order() if x.op == "Conv2d"} == {(1, 8, 5)}


def test_a_filter_scaled_to_its_bias_keeps_a_small_difference_of_large_numbers():
    inputs = {"x": np.full((1, 1, 8, 8), -100, np.float32)}
    model = make_model("y = Conv(x, w, b)", inputs, w=[[[[0.9995]]]], b=[100.03])
    unscaled_error = abs(-100 * float(np.float16(0.9995)) + float(np.float16(100.03)) - 0.08)
    assert abs(htp_values(model, inputs)["y"] - 0.08).max() <= unscaled_error


def test_a_detectors_head_stays_channels_last_until_its_output():
    nodes = CONV + "d = Conv<strides=[2,2]>(x, w3)\na = Reshape(c, rows)\nb = Reshape(d, rows)\n"
    nodes += "j = Concat<axis=2>(a, b)\ny = Softmax<axis=1>(j)"
    graph = rewritten([canonicalize, optimize], nodes, IMAGE, rows=[1, 8, -1], **constants_of(nodes))
    assert op_counts(graph)["Transpose"] == 2
