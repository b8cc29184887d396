import numpy as np
import pytest
from support import assert_like_cpu, cpu_values, htp_values, make_model, normal, op_counts, rewritten

from qnnconv.passes.canonicalize import canonicalize

CONSTANTS = {
    "last": [-1], "middle": [1], "both": [1, 2], "two": 2.0, "one": 1.0, "zero": 0.0, "half": 0.5, "minus_half": -0.5,
    "epsilon": 1e-12, "offset": 1e-7, "count": 32.0, "bessel": 32 / 31, "gain": normal(32) + 2,
    "bias": normal(32, seed=1), "full": [2, 8, 32], "groups": [2, 4, -1],
}  # fmt: skip
MEAN_SQUARE = "s = Pow(x, two); m = ReduceMean(s, last); e = Add(m, epsilon);"
CENTRED = "u = ReduceMean(x, {0}); d = Sub(x, u); s = Mul(d, d); v = ReduceMean(s, {0}); e = Add(v, epsilon);"
LENGTH = "{0}s = Mul({0}, {0}); {0}t = ReduceSum<keepdims=0>({0}s, last);"
COSINE = "p = Mul(x, w); dot = ReduceSum<keepdims=0>(p, last);" + LENGTH.format("x") + LENGTH.format("w")

RMS_NORMS = {
    "divided": MEAN_SQUARE + "r = Sqrt(e); y = Div(x, r)",
    "reciprocal": MEAN_SQUARE + "r = Sqrt(e); i = Reciprocal(r); n = Mul(i, x); y = Mul(gain, n)",
    "power": MEAN_SQUARE + "i = Pow(e, minus_half); y = Mul(x, i)",
    "gain_first": MEAN_SQUARE + "r = Sqrt(e); g = Mul(gain, x); y = Div(g, r)",
    "gain_over_root": MEAN_SQUARE + "r = Sqrt(e); g = Div(gain, r); y = Mul(x, g)",
    "summed": "s = Mul(x, x); t = ReduceSum(s, last); m = Div(t, count); r = Pow(m, half); y = Div(x, r)",
    "normalize": "n = ReduceL2(x, middle); c = Clip(n, epsilon); e = Expand(c, full); y = Div(x, e)",
    "offset_length": "n = ReduceL2<keepdims=0>(x, last); k = Unsqueeze(n, last); c = Add(k, offset); y = Div(x, c)",
    "floored_squares": "t = ReduceSumSquare(x, last); c = Max(t, epsilon); r = Sqrt(c); y = Div(x, r)",
    "cosine": COSINE + "a = Sqrt(xt); b = Sqrt(wt); n = Mul(a, b); c = Max(n, epsilon); y = Div(dot, c)",
    "cosine_of_squares": COSINE + "n = Mul(xt, wt); r = Sqrt(n); y = Div(dot, r)",
    "length": "y = ReduceL2(x, middle)",
    "deviation": CENTRED.format("last") + "b = Mul(e, bessel); y = Sqrt(b)",
}
LAYER_NORMS = {
    "plain": CENTRED.format("last") + "r = Sqrt(e); y = Div(d, r)",
    "channels": CENTRED.format("middle") + "r = Sqrt(e); y = Div(d, r)",
    "instance": CENTRED.format("both") + "r = Sqrt(e); y = Div(d, r)",
    "unbiased": CENTRED.format("last") + "b = Mul(v, bessel); r = Sqrt(b); o = Add(r, epsilon); y = Div(d, o)",
    "tensorflow": CENTRED.format("last")
    + """r = Sqrt(e); i = Reciprocal(r); g = Mul(i, gain); a = Mul(x, g); b = Mul(u, g); c = Sub(bias, b)
    y = Add(a, c)""",
    "flax": """u = ReduceMean(x, last); s = Mul(x, x); m = ReduceMean(s, last); q = Mul(u, u); v = Sub(m, q)
    c = Max(zero, v); e = Add(c, epsilon); i = Pow(e, minus_half); g = Mul(i, gain); d = Sub(x, u); y = Mul(d, g)""",
}


def inputs_of(scale):
    return {"x": normal(2, 8, 32, scale=scale), "w": normal(2, 8, 32, scale=scale, seed=1)}


def assert_accurate(nodes, inputs, **constants):
    model = make_model(nodes.replace(";", "\n"), inputs, **CONSTANTS, **constants)
    got, want = htp_values(model, inputs), cpu_values(model, inputs)["y"]
    assert np.linalg.norm(got["y"] - want) < 5e-3 * np.linalg.norm(want)
    assert_like_cpu(got, model, inputs)


@pytest.mark.parametrize("name", RMS_NORMS | LAYER_NORMS)
def test_spelling_is_recognised(name):
    nodes = (RMS_NORMS | LAYER_NORMS)[name].replace(";", "\n")
    graph = rewritten([canonicalize], nodes, inputs_of(1), **CONSTANTS)
    assert op_counts(graph)["RmsNorm" if name in RMS_NORMS else "LayerNorm"]
    assert not {"Sqrt", "Rsqrt", "Div"} & set(op_counts(graph))


@pytest.mark.parametrize("scale", [3e-4, 3000])
@pytest.mark.parametrize("name", RMS_NORMS | LAYER_NORMS)
def test_norms_hold_where_squares_leave_fp16(name, scale):
    assert_accurate((RMS_NORMS | LAYER_NORMS)[name], inputs_of(scale))


@pytest.mark.parametrize(
    "nodes",
    [
        MEAN_SQUARE + "r = Sqrt(e); y = Div(w, r)",
        "s = Mul(x, x); m = ReduceMean(s, last); r = Sqrt(m); o = Add(r, half); y = Div(x, o)",
        "s = Mul(x, x); m = ReduceMean(s, last); c = Max(m, one); r = Sqrt(c); y = Div(x, r)",
        "u = ReduceMean(x, middle); d = Sub(x, u); s = Mul(d, d); v = ReduceMean(s, last); r = Sqrt(v); y = Div(d, r)",
        CENTRED.format("last") + "r = Sqrt(e); y = Div(x, r)",
        "s = Mul(x, x); m = ReduceMean(s, last); e = Add(m, two); y = Pow(e, minus_half)",
    ],
)
def test_lookalikes_keep_their_values(nodes):
    rewritten([canonicalize], nodes.replace(";", "\n"), inputs_of(1), **CONSTANTS)


EXTREMES = {
    "mean": "t = ReduceSum(long, middle); y = Div(t, length)",
    "pooled": """f = Cast<to=1>(keep); k = Mul(long, f); t = ReduceSum(k, middle); n = ReduceSum(f, middle)
            c = Clip(n, epsilon); y = Div(t, c)""",
    "by_large_constant": "y = Div(long, million)",
    "by_small_constant": "y = Div(small, millionth)",
    "by_large": "y = Div(large, large)",
    "by_small": "y = Div(small, small)",
    "by_sum": "t = ReduceSum(large, last); y = Div(large, t)",
    "logarithm": "e = Add(sparse, epsilon); y = Log(e)",
}


@pytest.mark.parametrize("name", EXTREMES)
def test_long_sums_odd_divisors_and_epsilons(name):
    inputs = {
        "long": normal(2, 3000, 4) * 100 + 1000, "keep": (np.arange(6000) < 2000).reshape(2, 3000, 1),
        "large": [[2e4, 3e4], [1.0, 2.0]], "small": [2.0**-17, 2.0**-20, 1e-3], "sparse": [0.0, 1e-3, 5.0],
    }  # fmt: skip
    assert_accurate(EXTREMES[name], inputs, length=3000.0, million=1e6, millionth=1e-6)
