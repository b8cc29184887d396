"""Hand-written quantized graphs: what a quantizer would not make, and the HTP would assume otherwise."""

import numpy as np
import pytest
from ml_dtypes import iinfo, int2, int4, uint4
from support import assert_like_cpu, cpu_values, htp_values, make_model, normal
from support.qdq import errors, in_floats, lowered

import qnnconv

RNG = np.random.default_rng(0)


def codes(dtype, *shape):
    limits = iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max + 1, shape).astype(dtype)


def snap(result, source, name):
    """With the constants s<name> and z<name>."""
    grid = f"s{name}, z{name}"
    return f" {result}_q = QuantizeLinear({source}, {grid}) {result} = DequantizeLinear({result}_q, {grid}) "


def most_codes_off(model, inputs, **options):
    got, expected = htp_values(model, inputs, **options), cpu_values(model, inputs)
    assert [x.dtype for x in got.values()] == [x.dtype for x in expected.values()]
    return {name: int(abs(got[name].astype(np.int64) - want).max()) for name, want in expected.items()}


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.uint16, np.int16])
@pytest.mark.parametrize("soc", ["SM8550", "QCS6490"])
def test_integer_edges(dtype, soc):
    """`a` is only dequantized, while `b` is read by two encodings and as plain integers."""
    nodes = """
        x = DequantizeLinear(a, s1, z1)  moved = Transpose(x)  same = QuantizeLinear(moved, s1, z1)
        again = QuantizeLinear(moved, s1, z1)  other = QuantizeLinear(x, s2, z2)
        u = DequantizeLinear(b, s1, z1)  v = DequantizeLinear(b, s2, z2)  w = Add(u, v)
        total = QuantizeLinear(w, s3, z2)  wide = Cast<to=6>(total)  plain = Cast<to=6>(b)
        rows = Flatten<axis=0>(other)
    """
    inputs = {"a": codes(dtype, 6, 40), "b": codes(dtype, 5, 40)}
    model = make_model(
        nodes, inputs, "same again other total wide plain rows", s1=0.01, s2=0.013, s3=0.03, z1=dtype(9), z2=dtype(100)
    )
    off = most_codes_off(model, inputs, soc=soc)
    assert off["same"] == off["again"] == off["plain"] == 0
    assert max(off.values()) <= 1


@pytest.mark.parametrize(("dtype", "zero"), [(np.uint8, 3), (np.int16, 0), (int4, -2), (uint4, 5)])
def test_rounding_and_clipping_survive(dtype, zero):
    """The SDK would merge these conversions, and leave the values unrounded."""
    nodes = snap("alone", "x", "") + "n = Neg(x)" + snap("m", "n", "") + "between = Sin(m)"
    nodes += snap("fine", "alone", "f") + "t = Transpose(x)" + snap("u", "t", "") + "moved = Transpose(u)"
    inputs = {"x": (RNG.integers(-12, 12, (4, 32)) + RNG.uniform(-0.4, 0.4, (4, 32))).astype(np.float32) / 2}
    constants = {"s": 0.5, "z": np.array(zero, dtype), "sf": 0.001, "zf": np.uint16(30000)}
    model = make_model(nodes, inputs, "alone between fine moved", **constants)
    assert max(errors(model, inputs).values()) < 2e-3


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_activations_inside_a_wider_encoding(dtype):
    """The HTP folds these into the convolution by dropping them."""
    nodes = snap("a", "x", "") + "f = DequantizeLinear(w, sw) c = Conv(a, f) r = Relu(c) d = Conv<strides=[2,2]>(a, f)"
    nodes += " k = Clip(d, low, high) p = Pad(a, pads, fill)" + snap("relu", "r", "") + snap("clip", "k", "")
    nodes += snap("pad", "p", "p")
    inputs, top = {"x": normal(1, 8, 8, 8)}, np.iinfo(dtype).max
    model = make_model(
        nodes, inputs, "relu clip pad", s=8 / top, z=dtype(top // 2), sp=16 / top, zp=dtype(top // 3), sw=0.004,
        w=codes(np.int8, 8, 8, 1, 1), low=-0.5, high=1.0, pads=[0, 0, 1, 0, 0, 0, 0, 2], fill=7.0,
    )  # fmt: skip
    assert not in_floats(model)
    got = htp_values(model, inputs)
    for name, want in cpu_values(model, inputs).items():
        np.testing.assert_allclose(got[name], want, rtol=0, atol=3 * 8 / top, err_msg=name)


WEIGHTS = {
    "own zero points": (np.uint8, (8,), {"zw": codes(np.uint8, 8)}, "axis=0"),
    "scales by input": (np.int8, (32,), {}, "axis=1"),
    "blocks": (int4, (8, 2, 1, 1), {}, "axis=1, block_size=16"),
    "uneven blocks": (uint4, (8, 2, 1, 1), {"zw": codes(uint4, 8, 2, 1, 1)}, "axis=1, block_size=24"),
    "two bits": (int2, (8,), {}, "axis=0"),
    "full 16 bits": (np.int16, (8,), {}, "axis=0"),
    "off-centre 16 bits": (np.uint16, (), {"zw": np.uint16(9000)}, "axis=0"),
}  # fmt: skip


@pytest.mark.parametrize("activations", ["snapped", "float"])
def test_weights_in_every_encoding(activations):
    nodes, constants = snap("a", "x", "") if activations == "snapped" else "a = Identity(x)", {}
    for at, (dtype, scales, zero, attributes) in enumerate(WEIGHTS.values()):
        nodes += f" f{at} = DequantizeLinear<{attributes}>(w{at}, sw{at} {f', zw{at}' if zero else ''})"
        nodes += f" c{at} = Conv(a, f{at}, b)"
        nodes += snap(f"y{at}", f"c{at}", "y") if activations == "snapped" else f" y{at} = Identity(c{at})"
        scale = (RNG.uniform(0.3, 0.6, scales) / 2 ** iinfo(dtype).bits).astype(np.float32)
        constants |= {f"w{at}": codes(dtype, 8, 32, 1, 1), f"sw{at}": scale} | {f"zw{at}": z for z in zero.values()}
    inputs, outputs = {"x": normal(1, 32, 4, 4)}, " ".join(f"y{at}" for at in range(len(WEIGHTS)))
    grids = {"s": 1.5e-4, "z": np.uint16(30000), "sy": 3e-4, "zy": np.uint16(33000)}
    model = make_model(nodes, inputs, outputs, 25, b=normal(8), **grids, **constants)
    assert in_floats(model).count("Conv2d") == (len(WEIGHTS) if activations == "float" else 2)
    for name, error in zip(WEIGHTS, errors(model, inputs).values()):
        assert error < 1.5e-3, name


@pytest.mark.parametrize(("block", "bits"), [(32, 4), (8, 8)])
def test_block_scales_that_are_multiples_stay_exact(block, bits):
    nodes = (
        snap("a", "x", "")
        + f"f = DequantizeLinear<axis=0, block_size={block}>(w, sw)"
        + " p = MatMul(a, f) t = Add(p, b)"
    )
    scales = (RNG.integers(1, 17, (128 // block, 24)) * RNG.uniform(1e-3, 2e-3, 24)).astype(np.float32)
    inputs, grid = {"x": normal(5, 128)}, {"s": 1.5e-4, "z": np.uint16(30000)}
    model = make_model(nodes + snap("y", "t", ""), inputs, w=codes(int4, 128, 24), sw=scales, b=normal(24), **grid)
    assert [op.inputs[1].encoding.bits for op in lowered(model) if op.op == "Conv2d" and op.encoding] == [bits]
    assert errors(model, inputs)["y"] < 2e-4


def test_bias_beyond_32_bits():
    nodes = snap("a", "x", "") + "f = DequantizeLinear<axis=0>(w, sw) c = Conv(a, f, b)" + snap("y", "c", "y")
    inputs = {"x": normal(1, 8, 4, 4)}
    model = make_model(
        nodes, inputs, s=1.5e-4, z=np.uint16(30000), sy=1e-3, zy=np.uint16(33000), w=codes(np.int8, 4, 8, 1, 1),
        sw=np.float32([1e-2, 1e-7, 1e-2, 1e-9]), b=np.float32([1, 20, -2, -15]),
    )  # fmt: skip
    assert not in_floats(model)
    assert errors(model, inputs)["y"] < 1e-4


def test_narrow_snap_before_a_bias_still_clips():
    nodes = snap("a", "x", "") + "f = DequantizeLinear(w, sw) p = MatMul(a, f)" + snap("q", "p", "p")
    nodes += "t = Add(q, b)" + snap("y", "t", "")
    inputs = {"x": normal(16, 32)}
    grids = {"s": 1.5e-4, "z": np.uint16(30000), "sp": 1e-5, "zp": np.uint16(30000)}
    model = make_model(nodes, inputs, w=codes(np.int8, 32, 8), sw=0.003, b=normal(8), **grids)
    assert errors(model, inputs)["y"] < 1e-3


def test_activations_by_axis_and_run_time_scales():
    nodes = """
        q = QuantizeLinear(x, scales, zeros)  by_axis = DequantizeLinear(q, scales, zeros)
        given = QuantizeLinear(x, s, z)  back = DequantizeLinear(given, s, z)
    """
    inputs = {"x": normal(2, 3, 16), "s": np.float32(0.02), "z": np.int8(-20)}
    constants = {"scales": np.float32([0.01, 0.02, 0.04]), "zeros": np.uint8([100, 128, 7])}
    model = make_model(nodes, inputs, "q by_axis given back", **constants)
    assert max(errors(model, inputs).values()) < 1.2e-2


def test_integer_products_are_exact():
    nodes = "m = MatMulInteger(a, b, za, zb)  c = ConvInteger<group=2, strides=[2,1], pads=[1,0,1,2]>(x, w, za)"
    inputs = {"a": codes(np.uint8, 2, 5, 70), "x": codes(np.uint8, 1, 4, 6, 5)}
    constants = {"b": codes(np.int8, 70, 3), "zb": np.int8([1, -7, 0]), "w": codes(np.uint8, 6, 2, 3, 2)}
    model = make_model(nodes, inputs, "m c", za=np.uint8(11), **constants)
    assert_like_cpu(htp_values(model, inputs), model, inputs)


@pytest.mark.parametrize(
    ("rounding", "expected"),
    [("even", [-2, -2, 0, 0, 2, 2]), ("up", [-2, -1, 0, 1, 2, 3]), ("away", [-3, -2, -1, 1, 2, 3])]
)  # fmt: skip
def test_rounding_option(rounding, expected):
    inputs = {"x": np.zeros(6, np.float32)}
    model = make_model(
        snap("w", "ties", "") + "y = Add(x, w)", inputs, ties=np.arange(-2.5, 3, dtype="f4"), s=1.0, z=np.int8(0)
    )
    np.testing.assert_allclose(htp_values(model, inputs, rounding=rounding)["y"], expected, atol=1e-3)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16])
def test_codes_of_any_rank_and_run_time_filters(dtype):
    nodes = """
        x = DequantizeLinear(a, s, z)  five = Reshape(x, shape5)  t5 = Transpose(five)  sum5 = Add(t5, t5)
        six = Reshape(x, shape6)  t6 = Transpose(six)  twice6 = Mul(t6, t6)  r = Relu(x)
        peak = MaxPool<kernel_shape=[2,2]>(x)  both = Concat<axis=1>(x, x)  part = Slice(x, one, three, one)
        f = DequantizeLinear(w, s, z)  conv = Conv(x, f)  mean = ReduceMean<keepdims=0>(x)
    """
    results = ("sum5", "twice6", "r", "peak", "both", "part", "conv", "mean")
    nodes += "".join(snap(f"y_{name}", name, "y") for name in results)
    inputs, top = {"a": codes(dtype, 2, 4, 6, 8), "w": codes(dtype, 3, 4, 2, 2)}, 2 ** iinfo(dtype).bits
    shapes = {"shape5": [2, 2, 2, 6, 8], "shape6": [2, 2, 2, 2, 3, 8], "one": [1], "three": [3]}
    grids = {"s": 2 / top, "z": dtype(top // 4), "sy": 8 / top, "zy": dtype(top // 4)}
    model = make_model(nodes, inputs, " ".join(f"y_{name}" for name in results), **shapes, **grids)
    got = htp_values(model, inputs, soc="SM7750")
    for name, want in cpu_values(model, inputs).items():
        np.testing.assert_allclose(got[name].ravel(), want.ravel(), rtol=0, atol=1.01 * 8 / top + 1e-3, err_msg=name)


def test_symmetric_codes_reach_a_product_unconverted():
    nodes = "a = DequantizeLinear(q, s, z) b = DequantizeLinear(k, s, z) p = MatMul(a, b) y = QuantizeLinear(p, sy, z)"
    inputs = {"q": codes(np.uint16, 1, 2, 8, 32), "k": codes(np.uint16, 1, 2, 32, 16)}
    model = make_model(nodes, inputs, s=1e-4, sy=3e-3, z=np.uint16(32768))
    assert [tensor.op for tensor in lowered(model)] == ["MatMul"]
    assert errors(model, inputs)["y"] < 1e-3


@pytest.mark.parametrize(("scale", "complaint"), [(0.0, "zero"), (np.nan, "finite"), ([0.1, 0.2], "do not fit")])
def test_unusable_scales_are_refused(scale, complaint):
    (obstacle,) = qnnconv.check(make_model("y = QuantizeLinear(x, s)", {"x": normal(2, 3)}, s=scale))
    assert complaint in obstacle.reason
