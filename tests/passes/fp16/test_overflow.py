import numpy as np
import pytest
from support import as_arrays, assert_close, cpu_values, make_model, normal, rewritten

import qnnconv
from qnnconv.graph.interpret import interpret
from qnnconv.passes.canonicalize import canonicalize
from qnnconv.passes.fp16.overflow import prevent_overflow, stays_within_fp16
from qnnconv.passes.fp16.rescaling import rescale
from qnnconv.samples.samples import Samples
from qnnconv.samples.snr import snr_db

X = {"x": normal(4, 32)}
CONSTANTS = {
    "w": normal(32, 32, scale=0.2), "big": normal(32, 32, scale=4000, seed=1), "up": normal(32, 32, scale=50, seed=2),
    "down": normal(32, 32, scale=1e-3, seed=3), "faint": normal(32, 32, scale=1e-9, seed=4), "ones": np.ones(32, "f4"),
    "last": [-1], "e9": -1e9, "zero": 0.0, "one": 1.0, "four": 4.0, "huge": normal(32, 32, scale=1e6, seed=5),
}  # fmt: skip
LARGE = "a = MatMul(x, big); b = Mul(a, four);"  # up to 300,000
TOO_SMALL = "small = MatMul(x, faint); y = LayerNormalization<epsilon=1e-24>(small, ones)"
NORM = "; y = LayerNormalization(z, ones)"


def model_of(nodes, inputs=X, outputs="y", **constants):
    return make_model(nodes.replace(";", "\n"), inputs, outputs, **CONSTANTS | constants)


def find_overflow(graph, inputs=None):
    prevent_overflow(graph, Samples(graph, inputs))


def simplified(nodes, inputs=X, **constants):
    return rewritten([canonicalize], nodes.replace(";", "\n"), inputs, **CONSTANTS | constants)


def assert_right(model, feeds, folder, **options):
    qnnconv.convert(model, folder / "m.bin", **options)
    got, expected = qnnconv.run(folder / "m.bin", feeds), cpu_values(model, feeds)
    ratios = {name: snr_db(want, got[name]) for name, want in expected.items()}
    assert min(ratios.values()) > 40, ratios


def test_residual_stream_beyond_fp16_is_rescaled_without_real_inputs(tmp_path):
    """As in T5: ids, a table, and gated layers that add ever more to a stream that only norms read."""
    layer = """n{0} = LayerNormalization(h{0}, ones); a{0} = MatMul(n{0}, up); r{0} = {2}(a{0}); g{0} = MatMul(n{0}, w)
        p{0} = Mul(r{0}, g{0}); o{0} = MatMul(p{0}, {3}); h{1} = Add(h{0}, o{0});"""
    nodes = layer.format(0, 1, "Relu", "big") + layer.format(1, 2, "Gelu", "big") + layer.format(2, 3, "Relu", "up")
    ids = {"ids": np.arange(16)}
    model = model_of("h0 = Gather(table, ids);" + nodes + "z = Identity(h3)" + NORM, ids, table=normal(50, 32))
    assert_right(model, ids, tmp_path)


CURABLE = {
    "projected": LARGE + "r = Relu(b); y = MatMul(r, down)",
    "gelu": LARGE + "r = Gelu(b); y = MatMul(r, down)",
    "swish": LARGE + "s = Sigmoid(b); r = Mul(b, s); y = MatMul(r, down)",
    "logarithm": "a = MatMul(x, big); s = Mul(a, a); t = ReduceSum(s, last); y = Log(t)",
    "ratio": "a = MatMul(x, big); s = Abs(a); m = ReduceMax(s, last); t = Mul(m, four); y = Div(a, t)",
    "power": "a = MatMul(x, up); z = Pow(a, four)" + NORM,
    "exponential": "a = Mul(x, four); b = Add(a, four); z = Exp(b)" + NORM,
    "weights": "z = MatMul(x, huge)" + NORM,
    "compared": LARGE + "c = Neg(b); g = Greater(b, c); y = Cast<to=1>(g)",
}


@pytest.mark.parametrize("name", CURABLE)
def test_overflow_is_cured_wherever_the_maths_allows(name, tmp_path):
    assert_right(model_of(CURABLE[name]), X, tmp_path, inputs=X)


def test_underflow_is_cured_where_nothing_overflows(tmp_path):
    assert_right(model_of(TOO_SMALL), X, tmp_path, inputs=X)


def test_underflow_is_cured_beside_an_overflow(tmp_path):
    nodes = LARGE + "beside = LayerNormalization(b, ones);" + TOO_SMALL
    assert_right(model_of(nodes, outputs="beside y"), X, tmp_path, inputs=X)


def test_float32_output_beyond_fp16(tmp_path):
    assert_right(model_of(LARGE + "y = Identity(b)"), X, tmp_path, inputs=X)


INFINITE = {
    "pooled": "k = Greater(x, zero); m = Where(k, x, e9); y = ReduceMax(m, last)",
    "powers": "k = Greater(x, zero); m = Where(k, zero, e9); a = Add(x, m); y = Exp(a)",
    "finite": "i = IsInf(x); y = Where(i, e9, x)",
}


@pytest.mark.parametrize("name", INFINITE)
def test_constants_that_stand_for_infinity_cost_no_digits(name, tmp_path):
    assert_right(model_of(INFINITE[name]), X, tmp_path)


def test_constants_that_stand_for_infinity_are_not_rescaled_with_their_neighbours(tmp_path):
    nodes = LARGE + "n = LayerNormalization(b, ones); k = Greater(x, zero); m = Where(k, n, e9); y = ReduceMax(m, last)"
    assert_right(model_of(nodes), X, tmp_path)


@pytest.mark.parametrize(
    ("nodes", "culprit"),
    [
        (LARGE + "y = Sin(b)", "'a' .MatMul.: its result 'a' reaches"),
        ("k = Greater(x, zero); y = Where(k, x, e9)", "'y' .Where.: its constant reaches 1e\\+09"),
        ("k = Greater(x, zero); y = Where(k, x, e5)", "'y' .Where.: its constant reaches 3e\\+05"),
    ],
)
def test_what_cannot_be_cured_is_refused(nodes, culprit, tmp_path):
    with pytest.raises(qnnconv.UnsupportedModel, match=culprit):
        qnnconv.convert(model_of(nodes, e5=3e5), tmp_path / "m.bin", inputs=X)
    assert not list(tmp_path.iterdir())


def test_advice_of_a_refusal_works(tmp_path):
    """The CPU has to take the readers of what overflows too, which naming one node would not give it."""
    model = model_of(LARGE + "s = Sin(b); y = MatMul(s, w)")
    with pytest.raises(qnnconv.UnsupportedModel, match="--cpu-fallback"):
        qnnconv.convert(model, tmp_path / "m.bin", inputs=X)
    result = qnnconv.convert(model, tmp_path / "m.onnx", inputs=X, cpu_fallback=True)
    assert "The CPU runs 1 MatMul, 1 Mul, 1 Sin" in result.notes[0]


def test_input_beyond_fp16_is_refused():
    inputs = {"x": X["x"] * 1e5}
    with pytest.raises(qnnconv.UnsupportedModel, match=r"'x' \(input\)"):
        find_overflow(simplified("z = Identity(x)" + NORM), inputs)


def test_absurd_made_up_inputs_refuse_nothing():
    """The model expects small inputs, which nothing in it shows."""
    inputs = {"x": normal(4, 32, scale=1e-4)}
    graph = simplified("a = MatMul(x, up); b = Mul(a, tenth); y = Exp(b)", inputs, tenth=0.05)
    find_overflow(graph)
    assert not graph.rewrites["rescale"]
    assert "--inputs" in graph.notes[0]


def test_made_up_inputs_refuse_what_overflows_at_every_size():
    with pytest.raises(qnnconv.UnsupportedModel, match="overflows fp16"):
        find_overflow(simplified("n = LayerNormalization(x, ones); a = MatMul(n, huge); s = Mul(a, a); y = Relu(s)"))


def test_bounds_prove_a_normalised_layer_safe_and_doubt_its_twin():
    nodes = "n = LayerNormalization(x, ones); q = MatMul(n, {}); t = Transpose(q); s = MatMul(q, t); y = Softmax(s)"
    assert stays_within_fp16(simplified(nodes.format("w")), as_arrays(X))
    assert not stays_within_fp16(simplified(nodes.format("up")), as_arrays(X))


def test_given_index_out_of_range_is_named():
    graph = simplified("a = Gather(big, ids); y = MatMul(a, big)", {"ids": np.arange(3)})
    with pytest.raises(qnnconv.QnnconvError, match="index 99 is out of bounds"):
        find_overflow(graph, {"ids": np.array([0, 1, 99])})


@pytest.mark.parametrize("seed", range(10))
def test_any_choice_of_exponents_keeps_the_values(seed):
    nodes = """a = MatMul(x, w); b = Add(a, one); c = Mul(b, four); d = Clip(c, zero, four); e = Gelu(c); f = Max(d, e)
        g = Add(f, one); h = Sqrt(g); i = Div(c, h); j = Tanh(i); k = Log(g); l = Less(j, k); m = Where(l, i, one)
        n = Softmax(m); o = Exp(n); z = Sub(o, b)"""
    graph, rng = simplified(nodes + NORM), np.random.default_rng(seed)
    expected = interpret(graph, X)
    floats = [x for x in graph.order() if x.is_float and x.name is None]
    rescale(graph, {}, {x: int(rng.choice([-2, 2, 4])) for x in floats if rng.random() < 0.5})
    assert_close(interpret(graph, X), expected, 1e-5)
