"""Made-up inputs have the look and the size of real ones."""

import numpy as np
import pytest
from support import make_model, normal

import qnnconv
from qnnconv import pipeline
from qnnconv.errors import UsageError
from qnnconv.frontend.reader import read_model
from qnnconv.graph.interpret import output_values
from qnnconv.options import Options
from qnnconv.passes.plan import Plan

SOBEL = np.float32([[[[1, 0, -1], [2, 0, -2], [1, 0, -1]]]])


def loaded(nodes, x, options=None, **constants):
    graph, samples = pipeline.load(read_model(make_model(nodes, {"x": x}, **constants)), options or Options())
    pipeline.run_stages(graph, Plan(), samples, until=pipeline.STAGES[0])
    return graph, samples


def example(nodes, x, options=None, **constants):
    graph, samples = loaded(nodes, x, options, **constants)
    return samples.example(graph)["x"]


def peaks(nodes, x, options=None, **constants):
    graph, samples = loaded(nodes, x, options, **constants)
    return [float(np.abs(sample["x"]).max()) for sample in samples.held_out(graph)]


@pytest.mark.parametrize(
    ("nodes", "dtype", "c", "want"),
    [
        ("y = Div(x, c)", np.float32, 255.0, (0, 255)),
        ("a = Div(x, c) y = Sub(a, one)", np.float32, 127.5, (0, 255)),
        ("y = Mul(x, c)", np.float32, 32768.0, (-1, 1)),
        ("a = Cast<to=1>(x) y = Div(a, c)", np.int32, 2.0**23, (-(2**23), 2**23 - 1)),
        ("a = Cast<to=1>(x) y = Mul(a, c)", np.int16, 0.3, (-32768, 32767)),
        ("y = Greater(x, c)", np.float32, 200.0, (0, 400)),
        ("y = Greater(x, c)", np.float32, 0.5, None),
        ("y = Div(x, c)", np.float32, 8.0, None),
    ],
)
def test_types_and_constants_tell_the_range(nodes, dtype, c, want):
    graph, samples = loaded(nodes, np.zeros((4, 8), dtype), c=c, one=1.0)
    assert samples.ranges(graph).get("x") == pytest.approx(want)


def test_each_feature_lies_about_its_own_mean():
    mean, spread = np.float32([101325, 15, -3]), np.float32([800, 8, 0.01])
    nodes = "t = Transpose(x) a = Sub(t, mean) y = Div(a, spread)"
    scores = (example(nodes, normal(3, 64), mean=mean, spread=spread).T - mean) / spread
    assert np.abs(scores).max() < 3.01 and (scores.std(0) > 0.5).all()


def test_each_feature_of_a_tree_straddles_its_thresholds():
    picks, thresholds = np.eye(2, dtype=np.float32)[:, [0, 1, 0, 1]], np.float32([100, 9000, 140, 9500])
    x = example("a = MatMul(x, p) y = Less(a, t)", normal(256, 2), p=picks, t=thresholds)
    assert 70 < x[:, 0].min() < 100 < 140 < x[:, 0].max() < 180
    assert 6000 < x[:, 1].min() < 9000 < 9500 < x[:, 1].max() < 12000


def test_the_option_comes_before_constants_and_real_inputs_get_headroom():
    x = example("y = Div(x, c)", normal(8, 8), Options(input_ranges={"x": (-5, 70)}), c=255.0)
    assert (x.min(), x.max()) == pytest.approx((-5, 70))
    given = np.linspace(0, 100, 8, dtype=np.float32)
    graph, samples = loaded("y = Relu(x)", given, Options(inputs={"x": given}))
    assert samples.ranges(graph) == {"x": (0, 150)}
    assert peaks("y = Relu(x)", given, Options(inputs={"x": given}, input_ranges={"x": (0, 900)})) == [100, 900]


@pytest.mark.parametrize("ends", [(1, 0), (0, np.inf), (0,), "01", 5])
def test_a_range_is_two_numbers_in_order(ends):
    with pytest.raises(UsageError, match="two finite numbers"):
        Options(input_ranges={"x": ends})


def test_a_range_names_an_input():
    with pytest.raises(qnnconv.QnnconvError, match="--input-range"):
        qnnconv.check(make_model("y = Relu(x)", {"x": normal(4)}), input_ranges={"z": (0, 1)})


def test_raw_squares_are_tried_at_each_size_whose_results_fit():
    image = normal(1, 1, 32, 32)
    roots = peaks("a = Conv(x, w) b = Mul(a, a) c = Add(b, one) y = Sqrt(c)", image, w=SOBEL, one=1.0)
    assert {255, 4096} <= set(roots) and min(roots) < 0.1
    assert max(peaks("a = Conv(x, w) y = Mul(a, a)", image, w=SOBEL)) < 255


@pytest.mark.parametrize(
    "nodes",
    [
        "a = MatMul(x, w) y = Mul(a, a)",
        "a = LayerNormalization(x, g) b = MatMul(a, w) y = Add(x, b)",
        "t = Transpose(x) a = MatMul(x, t) y = Softmax(a)",
    ],
)
def test_learned_layers_are_tried_at_one_size(nodes):
    assert len(peaks(nodes, normal(8, 16), w=normal(16, 16), g=normal(16))) == 1


@pytest.mark.parametrize("first", ["t = Identity(x)", "t = Transpose<perm=[0,3,1,2]>(x)"])
def test_images_have_a_falling_spectrum(first):
    is_last = "Transpose" in first
    x = example(
        f"{first} y = Conv(t, w)", normal(*(1, 128, 96, 3) if is_last else (1, 3, 128, 96)), w=normal(4, 3, 3, 3)
    )
    planes = np.moveaxis(x[0], -1, 0) if is_last else x[0]
    amplitudes = np.abs(np.fft.rfft(planes)).mean((0, 1))
    assert -1.6 < np.polyfit(np.log(np.arange(2, 40)), np.log(amplitudes[2:40]), 1)[0] < -0.7
    assert np.corrcoef(planes.reshape(3, -1)).min() > 0.7


def test_sound_has_quiet_parts():
    loudness = example("y = Conv(x, w)", normal(1, 1, 16000), w=normal(4, 1, 10)).reshape(-1, 400).std(1)
    assert loudness.min() < loudness.max() / 50


@pytest.mark.parametrize(
    "nodes",
    [
        *(f"y = {op}(x)" for op in ("Log", "Sqrt", "Acos", "Asin", "Atanh", "Acosh")),
        "a = Sub(one, x) b = Div(x, a) y = Log(b)",
        "a = ReduceSum(x) y = Log(a)",
    ],
)
def test_inputs_keep_to_the_domain(nodes):
    graph, samples = loaded(nodes, normal(8, 8), one=1.0)
    for feeds in samples.plausible(graph):
        assert np.isfinite(output_values(graph, feeds)[0]).all() and feeds["x"].std() > 0


@pytest.mark.parametrize(
    ("dtype", "factor", "last"), [(np.float32, 1.0, 999), (np.int64, 1.0, 999), (np.float32, 1e3, 1)]
)
def test_time_steps_are_of_their_real_size(dtype, factor, last):
    nodes = "a = Cast<to=1>(x) b = Mul(a, factor) c = Mul(b, waves) y = Sin(c)"
    x = example(nodes, np.zeros((2, 1), dtype), factor=factor, waves=np.geomspace(1, 1e-4, 16, dtype=np.float32))
    assert last / 2 <= x.min() <= x.max() <= last


def test_no_size_is_tried_at_which_a_softmax_only_picks():
    inputs = {"x": normal(8, 16), "z": normal(8, 16)}
    graph, samples = pipeline.load(read_model(make_model("a = Mul(x, z) y = Softmax(a)", inputs)), Options())
    assert all(abs(feeds["x"]).max() <= 255 for feeds in samples.plausible(graph))


def test_a_scalar_that_a_constant_scales():
    inputs = {"a": normal(2, 3), "b": normal(3, 4), "c": np.float32(3)}
    graph, samples = pipeline.load(
        read_model(make_model("p = MatMul(a, b) s = Mul(c, beta) y = Add(p, s)", inputs, beta=2.0)), Options()
    )
    assert samples.example(graph)["c"].size == 1


def test_an_unsigned_difference_does_not_wrap():
    inputs = dict.fromkeys("ab", np.zeros(50, np.uint64))
    graph, samples = pipeline.load(read_model(make_model("y = Sub(a, b)", inputs)), Options())
    assert (samples.example(graph)["a"] >= samples.example(graph)["b"]).all()


def test_a_soft_mask_is_not_negative():
    model = make_model(
        "a = Mul(x, m) y = Conv(a, w)", {"x": normal(1, 8, 40), "m": normal(1, 1, 40)}, w=normal(4, 8, 3)
    )
    graph, samples = pipeline.load(read_model(model), Options())
    (feeds,) = samples.plausible(graph)
    assert (feeds["m"].min(), feeds["m"].max()) == (0, 1) and feeds["x"].min() < 0
