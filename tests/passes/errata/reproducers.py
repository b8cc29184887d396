"""For each erratum, small models that the SDK gets wrong unless the workaround is on.

model, inputs, options, *_ = reproducer("separate_pad")
with rules_disabled("separate_pad"):
    qnnconv.convert(model, "wrong.bin", **options)
"""

import contextlib
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
from ml_dtypes import int4
from passes.errata.cases import BYTE_STEP, GRIDS, WORD_STEP, case, codes, conv, integers, qdq, quantized
from passes.errata.network_reproducers import NETWORK_REPRODUCERS
from support import normal

from qnnconv.frontend.wrapper import ModelWrapper
from qnnconv.passes.plan import Plan


def reproducer(name):
    return REPRODUCERS[name][0]


@contextlib.contextmanager
def rules_disabled(*names):
    """Conversions within the block have these rules off. The cache does not know of that, so pass `cache=False`."""
    from_options, begin_model = Plan.from_options, ModelWrapper.__init__

    def plan(options):
        return replace(from_options(options), disabled_rules=frozenset(names))

    def begin(model, *arguments):  # builders run before there is a plan
        begin_model(model, *arguments)
        model.graph.disabled_rules = frozenset(names)

    with mock.patch.object(Plan, "from_options", plan), mock.patch.object(ModelWrapper, "__init__", begin):
        yield


MIX = normal(32, 32, 1, 1, scale=0.2)
IMAGE = normal(1, 32, 16, 20)
FRAME = [0, 0, 1, 1] * 2
CROP = {"mix": MIX, "starts": [0, 5], "ends": [16, 20], "axes": [2, 3]}
CROPPED = "c = Conv(x, mix) crop = Slice(c, starts, ends, axes) "
SMALL = normal(1, 32, 4, 4)
TOP = 65535 * WORD_STEP
CHANNEL_SCALES = np.linspace(1e-3, 2e-3, 8, dtype=np.float32)

REPRODUCERS = {
    **NETWORK_REPRODUCERS,
    # Neighbouring ops
    "separate_wide_padding": [
        conv((1, 8, 7, 39), (8, 1, 4, 4), "group=8, pads=[5, 5, 2, 5]"),
        case(
            "p = Pad(x, pads) y = Conv<group=8>(p, w)",
            normal(1, 8, 7, 39),
            pads=[0, 0, 5, 5, 0, 0, 2, 5],
            w=normal(8, 1, 4, 4),
        ),
        conv((1, 16, 16), (16, 16, 7), "pads=[3, 3]"),
    ],
    "separate_slice": [
        case(CROPPED + "y = Conv<group=32>(crop, w)", IMAGE, w=normal(32, 1, 3, 3), **CROP),
        case(CROPPED + "y = AveragePool<kernel_shape=[2, 2], strides=[2, 2]>(crop)", IMAGE, **CROP),
    ],
    "separate_slice_from_pad": [case("y = Pad(x, shift)", normal(33, 5), shift=[-15, 0, 2, 0])],
    "separate_two_pads": [
        case(
            "a = Conv(x, w) b = Conv(x, v) p = Pad(a, above) q = Pad(b, above) s = Add(p, q) y = Conv(s, w)",
            normal(1, 32, 13, 17),
            w=normal(32, 32, 1, 1, scale=0.2),
            v=normal(32, 32, 1, 1, scale=0.2, seed=1),
            above=[0, 0, 4, 0, 0, 0, 0, 0],
        )
    ],
    "separate_pad": [
        case(
            "c = Conv(x, mix) p = Pad(c, pads) y = GlobalAveragePool(p)",
            normal(1, 4, 46, 40),
            pads=FRAME,
            mix=normal(16, 4, 1, 1),
        ),
        case(
            "c = Conv(x, mix) p = Pad(c, pads, one) y = Conv<pads=[1, 1, 1, 1]>(p, w)",
            IMAGE,
            pads=FRAME,
            one=1.0,
            mix=MIX,
            w=normal(8, 32, 3, 3),
        ),
        case(
            "c = Conv(x, mix) p = Pad(c, pads) y = MaxPool<kernel_shape=[3, 3], pads=[1, 1, 1, 1]>(p)",
            IMAGE,
            pads=FRAME,
            mix=MIX,
        ),
        case(
            "c = Conv(x, mix) p = Pad(c, pads, one) twice = Pad(p, pads) y = Conv(twice, mix)",
            IMAGE,
            pads=FRAME,
            one=1.0,
            mix=MIX,
        ),
    ],
    "separate_conv_from_reshape": [conv((1, 16, 32, 1), (16, 16, 5, 1), "pads=[2, 0, 2, 0]")],
    "separate_outer_product": [
        case(
            "s = Tanh(a) t = Sigmoid(b) u = Unsqueeze(s, last) v = Unsqueeze(t, middle) y = Mul(u, v)",
            {"a": normal(2, 8), "b": normal(2, 8, seed=1)},
            last=[2],
            middle=[1],
        ),
        case(
            "u = Reshape(x, across) v = Reshape(x, down) y = Mul(u, v)",
            integers(3, 8),
            across=[3, 1, 1, 8],
            down=[3, 1, 8, 1],
        ),
    ],
    "split_rank_5_reshape": [case("y = Reshape(x, shape)", normal(5, 5, 33, 2, 1), shape=[5, 5, 66, 1])],
    # Layers
    "drop_rows_of_padding": [
        case("y = Conv<pads=[2, 2, 2, 2]>(x, w)", {"x": normal(1, 24, 1, 16), "w": normal(16, 24, 5, 5, scale=0.2)})
    ],
    "add_a_tap_of_zeros": [
        conv((1, 40, 12, 14), (32, 40, 9, 9), "strides=[2, 2], pads=[4, 4, 4, 4]"),
        conv((1, 33, 19, 22), (33, 1, 3, 3), "group=33, strides=[4, 4], pads=[1, 1, 1, 1]"),
    ],
    "write_out_dilation": [conv((1, 8, 260), (8, 1, 9), "group=8, dilations=[2], pads=[8, 8]")],
    "stride_by_slicing": [
        conv((2, 33, 75), (33, 1, 1), "group=33, strides=[2]"),
        conv((2, 35, 19, 20), (35, 1, 11, 11), "group=35, strides=[2, 2]"),
        conv((2, 2, 19, 14), (2, 1, 3, 5), "group=2, strides=[1, 2], dilations=[3, 3], pads=[4, 2, 1, 0]"),
        case("y = MaxPool<kernel_shape=[7, 7], strides=[2, 2], pads=[3, 3, 3, 3]>(x)", normal(1, 40, 16, 16) - 2),
        case("y = MaxPool<kernel_shape=[2, 2], strides=[2, 2], pads=[1, 1, 1, 1]>(x)", normal(1, 40, 16, 36) - 2),
    ],
    "average_by_convolving": [case("y = AveragePool<kernel_shape=[2, 2]>(x)", normal(2, 3, 23, 4))],
    "share_matrices_over_the_batch": [
        case(
            "heads = Reshape(x, shape) y = MatMul(heads, w)",
            {"x": normal(4, 48, 32), "w": normal(*shape)},
            shape=[4, 6, 8, 32],
        )
        for shape in ((1, 6, 32, 32), (32, 32))
    ],
    "add_rms_bias_separately": [
        case(
            "n = RMSNormalization(x, gain) y = Add(n, bias)",
            normal(8, 32),
            opset=23,
            gain=normal(32),
            bias=normal(32, seed=1),
        )
    ],
    "give_rms_norm_whole_tiles": [
        case("y = RMSNormalization(x, gain)", normal(1, 3, 16, 32), opset=23, gain=normal(32))
    ],
    "fall_back_to_level_3": [
        case(
            "r = Relu(x) c = Conv<group=8, strides=[2, 1], pads=[1, 1, 1, 1]>(r, w) y = Relu(c)",
            normal(6, 8, 24, 96),
            options={"tuning": Path(__file__).with_name("level_1.json")},
            w=normal(8, 1, 3, 3),
        ),
    ],
    # Moving data
    "add_live_op": [case("y = EyeLike(x)", normal(3, 4))],
    "gather_first_quarter": [case("y = Slice(x, zero, end, one)", normal(7, 32), zero=[0], end=[8], one=[1])],
    "gather_strided_integers": [
        case("y = Slice(x, starts, ends, axes, steps)", integers(3, 5, 9, 4), starts=[1], ends=[5], axes=[1], steps=[2])
    ],
    "gather_short_rows_by_element": [
        case("y = Gather(x, at)", {"x": integers(40, 4), "at": integers(300, low=0, high=40)})
    ],
    "append_channels": [
        case(
            "p = Pad(x, pads, fill) y = LayerNormalization(p, gain)",
            normal(3, 13),
            pads=[0, 0, 0, 1],
            fill=1.0,
            gain=normal(14),
        )
    ],
    "compute_uniform_parts": [
        case(
            "n = Add(x, one) p = Pad(n, pads, one) y = Max(p, one)",
            integers(36, 20),
            one=np.int32(1),
            pads=[0, 0, 2, 1],
        )
    ],
    "repeat_short_factor": [
        case(
            "s = Tanh(a) t = Tanh(b) p = Mul(s, t) q = Add(x, p) y = Softmax(q)",
            {"x": normal(3, 2, 2, 6), "a": normal(3, 1, 2, 6), "b": normal(3, 1, 1, 6)},
        ),
    ],
    # Floats
    "write_out_softplus": [case("y = Softplus(x)", [-1000, -100, -3, -1, 0, 0.5, 2, 9])],
    "write_out_log_softmax": [
        case("y = LogSoftmax(x)", normal(3, 1)),
        case("y = LogSoftmax(x)", np.float16(normal(3, 65, scale=3000)).astype("f4")),
    ],
    "accumulate_by_a_product": [case("y = CumSum(x, axis)", np.full((3000, 2), 0.1, "f4"), axis=0)],
    "fold_disjoint_clips": [case("low = Min(x, two) y = Max(low, three)", normal(40, scale=4), two=2.0, three=3.0)],
    "clip_to_domain": [case("y = Exp(x)", [-1000.0, -100, 0, 1]), case("y = Atan(x)", [-65000.0, 1, 65000])],
    "select_extreme_powers": [case("y = Pow(x, e)", {"x": [0, 0.5, 1e-3, 2], "e": [0.0, 200, 30, 3]})],
    "bring_divisor_within_range": [case("y = Div(x, d)", {"x": [1000.0, 30000], "d": [20000.0, 40000]})],
    # Integers
    "compare_with_zero": [case("s = Add(x, x) y = Cast<to=9>(s)", [0, 0.15, -0.15, 2])],
    "accumulate_by_doubling": [case("y = CumSum(x, axis)", integers(3, 40, low=2**22, high=2**23), axis=1)],
    "clip_for_the_sign": [case("y = Sign(x)", integers(40))],
    "truncate_quotient": [case("y = Div(x, power)", integers(40), power=np.int32(8))],
    "sum_digit_by_digit": [case("y = ReduceSum(x, axes)", integers(3, 40, low=2**22, high=2**23), axes=[1])],
    "search_for_the_extreme": [
        case("y = ArgMax<axis=1>(x)", integers(5, 90, low=0, high=40) + 2**30),
        case("y = ArgMin<axis=1>(x)", integers(5, 90)),
    ],
    "keep_truncation": [
        case(
            "d = Add(x, x) whole = Cast<to=6>(d) back = Cast<to=1>(whole) y = Sqrt(back)", np.arange(0, 12, 0.375, "f4")
        )
    ],
    "separate_narrow_output": [case("y = Cast<to=3>(x)", normal(40) > 0)],
    "order_ties": [case("top, y = TopK(x, k)", np.round(normal(3, 200)), k=[20])],
    "search_long_rows_in_blocks": [case("y = ArgMax<axis=1>(x)", np.float32(np.arange(70000) % 20000 == 19999)[None])],
    "take_the_top_of_each_part": [
        case("top, y = TopK(x, k)", np.float32(np.maximum(np.arange(70001) - 69900, 0))[None], k=[9])
    ],
    # Quantized ops
    "widen_narrower_operand": [
        quantized(qdq("b", "u", 8) + "r = Mul(a, b)", {"x": normal(4, 32), "u": np.rint(normal(4, 32, seed=1))}, 16)
    ],
    "requantize_bias": [
        quantized(
            "f = DequantizeLinear<axis=0>(w, sw) o = DequantizeLinear(b, sb) r = Conv(a, f, o)",
            SMALL,
            8,
            w=codes(np.int8, 8, 32, 1, 1),
            sw=CHANNEL_SCALES,
            b=integers(8),
            sb=2e-3,
        ),
    ],
    "symmetrize_weights": [
        quantized(
            "f = DequantizeLinear<axis=0>(w, sw, zw) r = Conv(a, f)",
            SMALL,
            16,
            w=codes(np.uint8, 8, 32, 1, 1),
            sw=CHANNEL_SCALES,
            zw=codes(np.uint8, 8),
        ),
    ],
    "limit_16_bit_weights": [
        quantized(
            "f = DequantizeLinear(w, sw, zw) r = Conv(a, f)",
            SMALL,
            16,
            w=codes(np.uint16, 8, 32, 1, 1) // 2,
            sw=1e-5,
            zw=np.uint16(9000),
        ),
    ],
    "expand_block_scales": [
        quantized(
            "f = DequantizeLinear<axis=0, block_size=4>(w, sw) r = MatMul(a, f)",
            normal(5, 64),
            16,
            w=codes(int4, 64, 8),
            sw=np.float32(integers(16, 8, low=1, high=17) * CHANNEL_SCALES),
        ),
    ],
    "symmetrize_second_operand": [
        case(
            qdq("a", "x", 16) + qdq("b", "u", 16) + "r = MatMul(a, b)" + qdq("y", "r", "y"),
            {"x": normal(1, 2, 8, 32, scale=2), "u": normal(1, 2, 32, 16, scale=2)},
            atol=3 / 256,
            sy=1 / 256,
            zy=np.uint16(30000),
            **GRIDS,
        ),
    ],
    "convert_fixed_range": [quantized("r = Tanh(a)", normal(4, 32), 16)],
    "take_roots_in_floats": [
        case(
            qdq("a", "x", "a") + "c = Clip(a, low, high) r = Log(c)" + qdq("y", "r", "y"),
            np.linspace(1, TOP, 128, dtype="f4"),
            atol=0.02,
            sa=WORD_STEP,
            za=np.uint16(0),
            sy=5e-5,
            zy=np.uint16(0),
            low=1.0,
            high=TOP,
        ),
    ],
    "clamp_by_maximum": [
        quantized(
            "f = DequantizeLinear(w, sw) c = Conv(a, f) r = Clip(c, low, high)",
            SMALL,
            16,
            w=codes(np.int8, 8, 32, 1, 1),
            sw=2e-3,
            low=-0.5,
            high=1.0,
        )
    ],
    "keep_rounding": [case(qdq("y", "x", 8), np.arange(-20, 20, dtype="f4") / 50, atol=BYTE_STEP / 10, **GRIDS)],
    "convert_in_two_steps": [
        case(
            qdq("a", "x", 16) + qdq("y", "a", "fine"),
            np.arange(-12, 12, dtype="f4") * WORD_STEP,
            atol=WORD_STEP / 4,
            sfine=WORD_STEP / 10,
            zfine=np.uint8(128),
            **GRIDS,
        ),
    ],
    "widen_strided_depthwise": [  # channels last, because SDK 2.49 fails on this model's Transposes
        quantized(
            "t = Transpose<perm=[0, 3, 1, 2]>(a) f = DequantizeLinear(w, sw) "
            "c = Conv<group=32, strides=[4, 4]>(t, f) r = Transpose<perm=[0, 2, 3, 1]>(c)",
            normal(1, 64, 64, 32),
            8,
            slow=True,
            w=codes(np.int8, 32, 1, 5, 5),
            sw=2e-3,
        ),
    ],
    "vary_depthwise_codes": [  # HardSigmoid's factor and offset become a depthwise Conv
        case(
            qdq("a", "x", 16) + "r = HardSigmoid(a)" + qdq("y", "r", "y"),
            normal(1, 8, 10, 12, scale=1.5),
            atol=1e-3,
            sy=1 / 65535,
            zy=np.uint16(0),
            **GRIDS,
        ),
    ],
}
