"""The rewrites that give tensors other shapes, to fill the HTP's tiles or to go round its slow cases."""

import itertools

import numpy as np
import pytest
from support import assert_like_cpu, htp_values, make_model, normal, op_counts, rewritten
from support.closeness import FLOOR

import qnnconv
from qnnconv.passes.canonicalize import canonicalize
from qnnconv.passes.optimize import optimize

# The HTP's Sigmoid has steps of 1/2048, which inputs up to 4 multiply, and its fused Gelu is off by up to 0.004.
FLOORS = {"scale_into_silu": 4 / 2048, "activate_by_halves": 0.004}
SAME = "pads=[1,1,1,1]"


def filters(*shape):
    return normal(*shape, scale=np.prod(shape[1:]) ** -0.5)


def case(rule, nodes, shape, near_miss, **constants):
    """`near_miss` is a piece of the nodes and what replaces it, or another shape for the input."""
    miss = (nodes.replace(*near_miss), shape) if isinstance(near_miss[0], str) else (nodes, near_miss)
    return pytest.param(rule, (nodes, shape), miss, constants, id=rule)


def text_lines(gate="Sigmoid"):
    return f"""
        a = Conv(x, wide, b) h = Relu(a) d = Conv<group=40, pads=[2,2,2,2], strides=[2,1]>(h, deep, b) r = Relu(d)
        m = GlobalAveragePool(r) s = Conv(m, square) g = {gate}(s) p = Mul(r, g)
        e = Conv<group=40, {SAME}>(p, small) f = Relu(e) y = Conv<{SAME}>(f, narrow)
    """


LINES = {"wide": filters(40, 8, 1, 1), "b": normal(40), "deep": filters(40, 1, 5, 5), "square": filters(40, 40, 1, 1)}
LINES |= {"small": filters(40, 1, 3, 3), "narrow": filters(8, 40, 3, 3)}
HEAD = """
    a = Conv(x, w) b = Conv<strides=[2,2]>(x, w) p = Reshape(a, rows) q = Reshape(b, rows) j = Concat<axis=2>(p, q)
    g = Reshape(j, sides) s = Softmax<axis=2>(g) m = Mul(s, bins) y = ReduceSum(m, two)
"""
SKEW = """
    p = Pad(x, column) f = Reshape(p, line) q = Pad(f, tail) m = Reshape(q, skewed) y = Slice(m, starts, ends, axes)
"""
SKEWING = {"column": [0, 0, 0, 0, 0, 1], "line": [2, -1], "tail": [0, 0, 0, 63], "skewed": [2, 65, 127]}
SKEWING |= {"starts": [0, 63], "ends": [64, 127], "all": [65, 127], "axes": [1, 2]}

CASES = [
    case(
        "convolve_in_blocks", f"a = Conv<{SAME}>(x, w) r = Relu(a) y = Conv<{SAME}>(r, w)", (1, 8, 32, 64),
        (1, 8, 8, 8), w=filters(8, 8, 3, 3),
    ),
    *(
        case(
            "convolve_signal_in_blocks", f"y = Conv<strides=[{stride}], pads=[{before}, 9]>(x, w, b)",
            (2, depth, 1001), (2, depth, 200), w=filters(5, depth, 100), b=normal(5, scale=0.1),
        )
        for stride, before, depth in ((1, 50, 1), (3, 0, 2), (16, 99, 1))
    ),
    case(
        "sink_depth_to_space", "a = Conv(x, w) d = DepthToSpace<blocksize=2>(a) y = Abs(d)", (1, 32, 16, 16),
        ("Abs(d)", "Softmax(d)"), w=filters(12, 32, 1, 1),
    ),
    case(
        "shuffle_channels_in_weights", 'a = Conv(x, w) y = DepthToSpace<blocksize=2, mode="CRD">(a)', (1, 32, 8, 8),
        ("Conv(x, w)", "Abs(x)"), w=filters(12, 32, 1, 1),
    ),
    case(
        "merge_depth_to_space", "a = Conv(x, w) d = DepthToSpace<blocksize=2>(a) y = DepthToSpace<blocksize=2>(d)",
        (1, 32, 8, 8), ("y = DepthToSpace<blocksize=2>(d)", "y = Abs(d)"), w=filters(32, 32, 1, 1),
    ),
    case(
        "spread_by_depth_to_space", "y = ConvTranspose<strides=[2,2]>(x, w, b)", (1, 32, 9, 10), ("[2,2]", "[1,1]"),
        w=filters(32, 3, 2, 2), b=normal(3, scale=0.1),
    ),
    case(
        "dilate_by_space_to_depth", "y = Conv<group=64, dilations=[2,2], pads=[4,4,4,4]>(x, w)", (1, 64, 15, 16),
        ("[4,4,4,4]", "[3,3,3,3]"), w=filters(64, 1, 5, 5),
    ),
    case(
        "space_to_depth_for_stride", "y = Conv<strides=[4,4], pads=[3,3,3,3]>(x, w)", (1, 32, 30, 33),
        ("[4,4]", "[2,2]"), w=filters(32, 32, 7, 7),
    ),
    case(
        "space_to_depth_for_slice", "a = Conv(x, w) s = Slice(a, starts, ends, axes, steps) y = Conv(s, w)",
        (1, 32, 21, 23), (", steps", ""), w=filters(32, 32, 1, 1), starts=[1, 2], ends=[99, 99], axes=[2, 3],
        steps=[2, 3],
    ),
    case(
        "drop_taps_of_padding", "y = Conv<dilations=[12,12], pads=[12,12,12,12]>(x, w)", (1, 8, 9, 20), (1, 8, 13, 20),
        w=filters(8, 8, 3, 3),
    ),
    case(
        "convolve_tap_by_tap", "y = Conv<dilations=[4,4], pads=[4,4,4,4]>(x, w, b)", (1, 256, 9, 10), (1, 256, 60, 60),
        w=filters(32, 256, 3, 3), b=normal(32),
    ),
    case(
        "convolve_before_upsampling", f"u = Resize(x, , twice) y = Conv<{SAME}>(u, w)", (1, 32, 8, 9),
        (SAME, "pads=[0,0,0,0]"), twice=[1.0, 1, 2, 2], w=filters(32, 32, 3, 3),
    ),
    case(
        "stride_over_pairs_of_images", f"y = Conv<{SAME}, strides=[2,2], group=32>(x, w)", (5, 32, 12, 12),
        (2, 32, 12, 12), w=filters(32, 1, 3, 3),
    ),
    case(
        "average_before_widening", "a = Conv(x, w, b) m = GlobalAveragePool(a) y = Mul(a, m)", (1, 16, 8, 8),
        ("GlobalAveragePool", "GlobalMaxPool"), w=filters(96, 16, 1, 1), b=normal(96),
    ),
    case("pack_short_images", text_lines(), (6, 8, 3, 48), (1, 8, 3, 48), **LINES),
    case("pack_short_images", text_lines("HardSigmoid"), (11, 8, 4, 30), (11, 8, 16, 30), **LINES),
    case(
        "work_on_feature_maps", HEAD, (1, 32, 16, 24), ("axis=2>(g)", "axis=3>(g)"), w=filters(64, 32, 1, 1),
        rows=[1, 64, -1], sides=[1, 4, 16, -1], bins=np.arange(16, dtype="f")[:, None], two=[2],
    ),
    case("fill_tiles_elementwise", "y = Abs(x)", (500, 3, 2), (1, 16, 16, 64)),
    case("fill_tiles_by_rows", "y = Softmax(x)", (512, 1, 1, 40), (1, 16, 32, 40)),
    case("sum_short_axes_by_convolving", "y = ReduceSum(x, last)", (300, 8, 4), (4, 8, 300), last=[2]),
    case(
        "cut_along_the_last_axis", "y = Slice(x, starts, ends, axes)", (512, 1, 12, 2), (2, 1, 12, 64),
        starts=[3], ends=[9], axes=[2],
    ),
    case("drop_padding_that_is_cut_off", SKEW, (2, 64, 127), ("ends", "all"), **SKEWING),
    case("cut_long_lines_by_rows", "y = Pad(x, pads, fill)", (2, 8192), (2, 8191), pads=[0, 64, 0, 128], fill=2.0),
    case(
        "spread_into_planes", 'a = Conv(x, w, b) y = DepthToSpace<blocksize=3, mode="CRD">(a)', (1, 32, 8, 130),
        (1, 32, 8, 30), w=filters(27, 32, 1, 1), b=normal(27),
    ),
    *(
        case(
            "resize_planes_by_products",
            f'a = Conv(x, w) y = Resize<mode="linear", coordinate_transformation_mode="{mode}">(a, , , size)',
            (1, 32, 17, 12), (1, 32, 60, 60), w=filters(9, 32, 1, 1), size=[1, 9, 130, 96],
        )
        for mode in ("half_pixel", "align_corners")
    ),
    case(
        "transpose_in_two_steps", "y = Transpose<perm=[1,3,0,2,4]>(x)", (8, 2, 6, 3, 32),
        ("1,3,0,2,4", "2,0,3,1,4"),
    ),
    case(
        "fold_norm_into_consumer", "n = LayerNormalization(x, gain, b) y = MatMul(n, w)", (1, 8, 8, 32),
        ("y = MatMul(n, w)", "m = MatMul(n, w) y = Add(m, n)"), gain=normal(32, seed=1), b=normal(32),
        w=filters(32, 32),
    ),
    case(
        "activate_by_halves", "a = Conv(x, w) g = Gelu(a) y = Conv(g, v)", (1, 32, 48, 48), (1, 32, 8, 8),
        w=filters(256, 32, 1, 1), v=filters(8, 256, 1, 1),
    ),
    case(
        "subsample_before_scaling", "y = Conv<group=32, strides=[2,2]>(x, w)", (1, 32, 21, 24), ("[2,2]", "[1,1]"),
        w=filters(32, 1, 1, 1),
    ),
    case(
        "pool_in_steps", "y = MaxPool<kernel_shape=[25,22], pads=[12,4,17,11], strides=[1,3]>(x)", (1, 8, 20, 40),
        ("12,4", "12,3"),
    ),
    case("reduce_the_only_window", "y = MaxPool<kernel_shape=[9,9], strides=[9,9]>(x)", (1, 8, 14, 14), (1, 8, 30, 30)),
    case(
        "scale_into_silu", "a = MatMul(x, w) u = Mul(a, quick) s = Sigmoid(u) y = Mul(a, s)", (1, 20, 32),
        ("Mul(a, s)", "Mul(x, s)"), w=filters(32, 32), quick=1.702,
    ),
    case(
        "scale_the_smaller_operand",
        "q = Slice(x, zero, one, two) k = Mul(x, half) t = Transpose<perm=[0,1,3,2]>(k) y = MatMul(q, t)",
        (1, 4, 40, 16), ("MatMul(q, t)", "MatMul(x, t)"), zero=[0], one=[1], two=[2], half=0.5,
    ),
    case(
        "transpose_product_with_weights", "t = Transpose<perm=[0,2,1]>(x) y = MatMul(w, t)", (1, 40, 32),
        ("MatMul(w, t)", "MatMul(x, t)"), w=filters(24, 32),
    ),
]  # fmt: skip


def optimised(nodes, shape, constants):
    return rewritten([canonicalize, optimize], nodes, {"x": normal(*shape)}, **constants)


@pytest.mark.parametrize(("rule", "hit", "_miss", "constants"), CASES)
def test_fires_and_is_right_on_the_chip_with_no_repair(rule, hit, _miss, constants):
    assert optimised(*hit, constants).rewrites[rule]
    model = make_model(hit[0], inputs := {"x": normal(*hit[1])}, **constants)
    floor = FLOORS.get(rule, FLOOR)
    assert_like_cpu(htp_values(model, inputs, verify=False), model, inputs, floor=floor)


@pytest.mark.parametrize(("rule", "_hit", "miss", "constants"), CASES)
def test_leaves_a_near_miss_alone(rule, _hit, miss, constants):
    assert not optimised(*miss, constants).rewrites[rule]


@pytest.mark.parametrize("seed", range(40))
def test_thin_and_short_images_keep_their_values_for_any_window(seed):
    rng = np.random.default_rng(seed)
    depth, (taps, steps) = int(rng.choice([1, 3, 8, 12])), rng.integers(1, [[6], [3]], (2, 2))
    shape = (int(rng.integers(5, 9)), depth, int(rng.integers(2, 5)), 48) if seed % 2 else (1, depth, 36, 61 + seed)
    pads = [*(taps - 1), *rng.integers(0, taps)]
    groups = int(rng.choice([1, depth]))
    window = f"strides={steps.tolist()}, pads={[int(pad) for pad in pads]}, group={groups}"
    nodes = f"a = Conv<{SAME}>(x, v) r = Relu(a) c = Conv<{window}>(r, w, b) s = Abs(c) y = Conv<{SAME}>(s, v)"
    optimised(
        nodes,
        shape,
        {"v": filters(depth, depth, 3, 3), "w": filters(depth, depth // groups, *taps), "b": normal(depth)},
    )


def test_no_order_of_five_axes_is_sent_as_one_slow_transpose():
    for perm in itertools.permutations(range(5)):
        graph = optimised(f"y = Transpose<perm={list(perm)}>(x)", (4, 5, 6, 7, 8), {})
        left = [y.params["perm"] for y in graph.order() if y.op == "Transpose" and y.rank > 4]
        assert not any(all(b != a + 1 for a, b in itertools.pairwise(p)) for p in left if p != (2, 0, 3, 1, 4))


def test_a_batch_of_texts_is_split_by_heads():
    nodes = """
        h = Reshape(x, heads) q = Transpose<perm=[0,2,1,3]>(h) k = Transpose<perm=[0,2,3,1]>(h)
        s = MatMul(q, k) p = Softmax(s) y = MatMul(p, q)
    """
    assert op_counts(optimised(nodes, (3, 70, 32), {"heads": [3, 70, 4, 8]}))["Softmax"] == 4
    assert op_counts(optimised(nodes, (16, 49, 32), {"heads": [16, 49, 4, 8]}))["Softmax"] == 1


@pytest.mark.parametrize("length", [4096, 8400])
def test_the_top_of_a_long_row_is_found_among_its_best_groups(length):
    inputs = {"x": np.float32(np.random.default_rng(0).permutation(length) % 2000)[None]}
    model = make_model("y, places = TopK(x, k)", inputs, "y places", k=[30])
    got = htp_values(model, inputs, verify=False)
    np.testing.assert_array_equal(got["places"], np.argsort(-inputs["x"], kind="stable")[:, :30])


def test_a_tuning_file_switches_off_a_rewrite_that_may_lose(tmp_path):
    model = make_model(text_lines(), {"x": normal(8, 8, 2, 96)}, **LINES)
    (tuning := tmp_path / "t.json").write_text('{"format": 1, "choices": {"pack_images": false}}')
    packed, plain = (qnnconv.convert(model, tmp_path / "m.bin", soc="SA8255", tuning=file) for file in (None, tuning))
    assert "pack_short_images" in set(packed.rewrites) - set(plain.rewrites)
    assert packed.estimate.cycles < plain.estimate.cycles
