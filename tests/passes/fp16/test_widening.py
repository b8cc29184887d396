import itertools

import numpy as np
import pytest
from support import assert_close, cpu_values, final_graph, htp_values, make_model, normal, op_counts, rewritten

import qnnconv
from qnnconv.graph.interpret import interpret
from qnnconv.passes.canonicalize import canonicalize
from qnnconv.passes.fp16.shared_exponents import axes_within
from qnnconv.passes.fp16.wide_range import can_widen
from qnnconv.passes.fp16.widening import widen
from qnnconv.samples.snr import snr_db

SIZE, BINS = 64, 33
ANGLES = 2 * np.pi * np.outer(np.arange(BINS), np.arange(SIZE)) / SIZE
CONSTANTS = {
    "cosines": (np.cos(ANGLES) * np.hanning(SIZE))[:, None].astype("f4"),
    "sines": (np.sin(ANGLES) * np.hanning(SIZE))[:, None].astype("f4"),
    "bank": np.maximum(0, 1 - np.abs(np.arange(BINS) - np.arange(2, 32, 4)[:, None]) / 4).astype("f4") / 80,
    "window": np.hanning(SIZE + 1)[:-1].astype("f4"), "step": 24, "last": [-1], "least": 1e-10, "power": 0.35,
    "one": 1.0, "half": 0.5, "hour": 3600.0,
}  # fmt: skip
SPECTRUM = """re = Conv<strides=[32]>(x, cosines); im = Conv<strides=[32]>(x, sines)
    a = Mul(re, re); b = Mul(im, im); p = Add(a, b);"""


def model_of(nodes, inputs, **constants):
    return make_model(nodes.replace(";", "\n"), inputs, **CONSTANTS | constants)


def wave(level, noise=1e-2):
    """Two tones over a noise floor, and then silence."""
    time = np.arange(640)
    tones = np.sin(0.31 * time) + 0.3 * np.sin(0.9 * time) + normal(640, scale=noise)
    return (level * tones * (time < 512)).astype("f4").reshape(1, 1, -1)


def worst_db(model, all_feeds, folder, **options):
    """Of one binary, on all of these inputs."""
    qnnconv.convert(model, folder / "m.bin", verify=False, **options)
    return min(snr_db(cpu_values(model, f)["y"], qnnconv.run(folder / "m.bin", f)["y"]) for f in all_feeds)


LOG_MELS = {
    "convolved": SPECTRUM + "m = MatMul(bank, p); f = Max(m, least); y = Log(f)",
    "transformed": """t = Transpose<perm=[0,2,1]>(x); s = STFT(t, step, window)
        q = ReduceSumSquare<keepdims=0>(s, last); u = Transpose(bank); m = MatMul(q, u)
        f = Add(m, least); y = Log(f)""",
    "of magnitudes": SPECTRUM + "r = Sqrt(p); m = MatMul(bank, r); f = Clip(m, least); y = Log(f)",
}


@pytest.mark.parametrize("name", LOG_MELS)
def test_one_binary_serves_quiet_and_loud_sound(name, tmp_path):
    feeds = [{"x": wave(level)} for level in (2e-3, 0.5, 20000)]
    assert worst_db(model_of(LOG_MELS[name], feeds[0]), feeds, tmp_path) > 48


def test_faint_bins_beside_loud_ones_keep_their_digits(tmp_path):
    feeds = [{"x": wave(level, noise=3e-4)} for level in (0.6, 20000)]
    nodes = SPECTRUM + "f = Add(p, least); d = Pow(f, power); y = Div(re, d)"
    assert worst_db(model_of(nodes, feeds[0]), feeds, tmp_path) > 40


def test_length_of_a_gradient_at_every_size(tmp_path):
    feeds = [{"x": np.abs(normal(1, 1, 12, 12, scale=size))} for size in (0.003, 1, 255, 4000)]
    nodes = "u = Conv(x, across); v = Conv(x, down); a = Mul(u, u); b = Mul(v, v); s = Add(a, b); y = Sqrt(s)"
    kernel = np.float32([[[[-1, 0, 1], [-2, 0, 2], [-1, 0, 1]]]])
    assert worst_db(model_of(nodes, feeds[0], across=kernel, down=kernel.mT), feeds, tmp_path) > 55


def test_whole_numbers_that_the_model_shrinks_may_be_large(tmp_path):
    feeds = [{"n": np.geomspace(1, most, 24).astype(np.int64)} for most in (30, 1e5, 2e9)]
    nodes = "s = Cast<to=1>(n); h = Div(s, hour); p = Add(h, one); y = Log(p)"
    assert worst_db(model_of(nodes, feeds[0]), feeds, tmp_path) > 55


def test_attention_that_divides_by_large_sums_and_by_zero(tmp_path):
    feeds = {"q": normal(40, 4, scale=2) - 1, "k": normal(4, 600, scale=3), "v": normal(600, 8)}
    nodes = """a = Relu(q); b = Relu(k); s = MatMul(b, v); top = MatMul(a, s); t = ReduceSum(b, last)
        total = MatMul(a, t); u = Mul(total, six); d = Add(u, tiny); y = Div(top, d)"""
    model = model_of(nodes, feeds, six=6.0, tiny=1e-15)
    assert (feeds["q"].max(1) < 0).any()
    assert worst_db(model, [feeds], tmp_path, inputs=feeds) > 50


def test_nearest_centroid_is_found_among_near_ties():
    rng = np.random.default_rng(0)
    feeds, centres = {"x": rng.integers(0, 256, (2000, 3)).astype("f4")}, rng.uniform(20, 200, (8, 3)).astype("f4")
    nodes = """own = ReduceSumSquare(x, last); cross = Gemm<alpha=-2.0, transB=1>(x, centres); p = Add(own, cross)
        d = Add(p, lengths); y = ArgMin<axis=1>(d)"""
    model = model_of(nodes, feeds, centres=centres, lengths=(centres**2).sum(1))
    assert np.array_equal(htp_values(model, feeds, verify=False)["y"], cpu_values(model, feeds)["y"])


def test_values_of_ordinary_size_are_left_alone():
    feeds = {"x": normal(4, 32)}
    nodes = "a = MatMul(x, w); s = Mul(a, a); m = ReduceMean(s, last); p = Add(m, half); y = Log(p)"
    assert not final_graph(model_of(nodes, feeds, w=normal(32, 32, scale=0.2))).rewrites["scale_at_run_time"]


EVERY_OP = """a = MatMul(x, w); b = Abs(a); c = Add(b, half); d = Pow(c, power); e = Sqrt(d); f = Div(a, e)
    g = Clip(f, least, hour); h = Exp(x); i = Sigmoid(x); j = Softmax(x); k = Sum(h, i, j); l = CumSum(k, axis)
    m = Concat<axis=1>(g, l); n = Transpose<perm=[0,2,1]>(m); o = MatMul(m, n); p = Pad(o, pads, one)
    q = ReduceMax(p, last); r = Less(p, q); s = Where(r, p, half); t = Reshape(s, image); u = Conv(t, filters, bias)
    v = Relu(u); z = Min(v, hour); ab = Neg(z); ac = LayerNormalization<epsilon=0.1>(ab, gains); ad = Mul(ac, ac)
    ae = ReduceSum(ad, last); af = Add(ae, half); y = Log(af)"""


@pytest.mark.parametrize("seed", range(6))
def test_any_choice_of_ops_keeps_the_values(seed):
    feeds, rng = {"x": normal(2, 3, 8)}, np.random.default_rng(seed)
    constants = CONSTANTS | {
        "w": normal(8, 8), "axis": -1, "pads": [0, 0, 1, 0, 0, 1], "image": [2, 2, 4, 6], "bias": normal(3),
        "filters": normal(3, 2, 2, 2, scale=1e-3), "gains": normal(5),
    }  # fmt: skip
    graph = rewritten([canonicalize], EVERY_OP.replace(";", "\n"), feeds, **constants)
    expected = interpret(graph, feeds)
    widen(graph, {y for y in graph.order() if can_widen(y) and (not seed or rng.random() < 0.7)})
    assert op_counts(graph)["Floor"]
    assert_close(interpret(graph, feeds), expected, 1e-4)


@pytest.mark.parametrize(("shape", "reshaped"), [((2, 3, 4), (6, 4)), ((6, 4), (2, 3, 2, 2)), ((4, 6), (6, 1, 4))])
def test_axes_are_followed_through_a_reshape(shape, reshaped):
    for axes in itertools.combinations(range(len(shape)), len(shape) - 1):
        blocks = np.broadcast_to(normal(*(1 if axis in axes else n for axis, n in enumerate(shape))), shape)
        constant = {axis for axis in range(len(reshaped)) if not np.ptp(blocks.reshape(reshaped), axis).any()}
        assert axes_within(axes, shape, reshaped) == constant
