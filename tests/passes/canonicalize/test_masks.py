import numpy as np
import pytest
from support import (
    check_on_htp,
    normal,
    op_counts,
    rewritten,
)

from qnnconv.passes.canonicalize import canonicalize

LOWEST = np.finfo(np.float32).min
KEEP = np.array([[1, 1, 1, 1, 1, 1], [0, 0, 1, 1, 1, 0], [0, 0, 0, 0, 0, 0]]).reshape(3, 1, 1, 6)
CAUSAL = np.tril(np.ones((1, 1, 6, 6), bool))


def additive(keep, level):
    return np.where(keep, 0, level).astype(np.float32)


INPUTS = {
    "q": normal(3, 2, 6, 8), "k": normal(3, 2, 8, 6), "v": normal(3, 2, 6, 4), "ids": KEEP,
    "given_min": additive(KEEP & CAUSAL, LOWEST), "given_inf": additive(KEEP, -np.inf),
    "given_mild": additive(KEEP, -1e4), "past": KEEP[..., :4].astype(bool),
}  # fmt: skip
CONSTANTS = {
    "zero": 0.0, "one": 1.0, "half": 0.5, "lowest": LOWEST, "minus_inf": -np.inf, "e9": -1e9, "e4": -1e4,
    "half_lowest": -65504.0, "plus_e9": 1e9, "causal": CAUSAL, "causal_ones": CAUSAL.astype(np.float32),
    "causal_min": additive(CAUSAL, LOWEST), "causal_inf": additive(CAUSAL, -np.inf),
    "causal_e4": additive(CAUSAL, -1e4), "bias": normal(1, 2, 6, 6), "last": [-1], "heads": [6, 6, 6],
    "biased_e4": normal(1, 2, 6, 6) + additive(CAUSAL, -1e4), "full": [3, 2, 6, 6], "square": [3, 1, 6, 6],
    "after": [0, 0, 0, 0, 0, 0, 0, 2],
    "present": np.ones((3, 1, 1, 2), bool), "nothing": np.zeros((1, 1, 6, 6), np.float32),
}  # fmt: skip
START = "s = MatMul(q, k); keep = Cast<to=9>(ids); ones = Cast<to=1>(ids); gaps = Sub(one, ones);"
PLAIN = "; p = Softmax(z); y = MatMul(p, v)"
GUARDED = "; p = Softmax(z); nan = IsNaN(p); safe = Where(nan, zero, p); y = MatMul(safe, v)"
LEVELS = ("lowest", "e9", "half_lowest", "e4")

NO_DEAD_ROWS = {
    "constant": "z = Add(s, causal_inf)" + GUARDED,
    "constant_where": "z = Where(causal, s, lowest)" + PLAIN,
    "constant_with_bias": "z = Add(s, biased_e4)" + PLAIN,
    "constant_product": "a = Mul(s, causal_ones); z = Add(a, causal_e4)" + PLAIN,
    "zeros": "z = Add(s, nothing)" + GUARDED,
    "cache": "c = Concat<axis=3>(past, present); m = Where(c, zero, minus_inf); z = Add(s, m)" + GUARDED,
}
FUSABLE = {
    **NO_DEAD_ROWS,
    **{f"product_{c}": f"m = Mul(gaps, {c}); z = Add(s, m)" + PLAIN for c in LEVELS},
    **{f"fill_{c}": f"z = Where(keep, s, {c})" + PLAIN for c in LEVELS},
    **{
        f"{causal}_and_{c}": f"m = Mul(gaps, {c}); a = Add(s, {causal}); z = Add(a, m)" + PLAIN
        for causal in ("causal_min", "causal_inf")
        for c in LEVELS
    },
    "biased_constant_and_mild": "m = Mul(gaps, e4); a = Add(biased_e4, m); z = Add(s, a)" + PLAIN,
    "bias_twice": "m = Where(keep, bias, lowest); a = Add(m, bias); z = Add(s, a)" + PLAIN,
    "mild_causal_and_lowest": "m = Mul(gaps, lowest); a = Add(m, causal_e4); z = Add(s, a)" + PLAIN,
    "guarded_inf": "c = And(causal, keep); m = Where(c, zero, minus_inf); z = Add(s, m)" + GUARDED,
    "guarded_lowest": "c = And(causal, keep); m = Where(c, zero, lowest); z = Add(s, m)" + GUARDED,
    "guarded_by_all": """m = Where(keep, zero, minus_inf); z = Add(s, m); p = Softmax(z); out = Equal(z, minus_inf)
        n = Cast<to=6>(out); every = ReduceMin(n, last); dead = Cast<to=9>(every); safe = Where(dead, zero, p)
        y = MatMul(safe, v)""",
    "guarded_by_maximum": """m = Where(keep, bias, minus_inf); z = Add(s, m); p = Softmax(z); top = ReduceMax(m, last)
        dead = Equal(top, minus_inf); safe = Where(dead, zero, p); y = MatMul(safe, v)""",
    "zeroed_again": "z = Where(keep, s, lowest); p = Softmax(z); safe = Where(keep, p, zero); y = MatMul(safe, v)",
    "nan_to_num": """z = Where(keep, s, minus_inf); p = Softmax(z); nan = IsNaN(p); a = Where(nan, zero, p)
        inf = IsInf(a); below = Less(a, zero); c = And(inf, below); b = Where(c, lowest, a); y = MatMul(b, v)""",
    "padded": "a = Where(past, zero, lowest); m = Pad(a, after, minus_inf); z = Add(s, m)" + PLAIN,
    "bias_selected": "m = Where(keep, bias, lowest); z = Add(s, m)" + PLAIN,
    "bias_added": "m = Mul(gaps, e4); b = Add(bias, m); z = Add(s, b)" + PLAIN,
    "subtracted": "m = Mul(gaps, plus_e9); z = Sub(s, m)" + PLAIN,
    "minus_one": "a = Sub(ones, one); m = Mul(a, plus_e9); z = Add(s, m)" + PLAIN,
    "logarithm": "m = Log(ones); z = Add(s, m)" + GUARDED,
    "clamped": "m = Mul(gaps, lowest); a = Add(m, causal_min); b = Add(s, a); z = Max(b, lowest)" + PLAIN,
    "inverted": """e = Expand(gaps, square); c = Cast<to=9>(e); m = Where(c, lowest, e); a = Add(m, causal_min)
        z = Add(s, a)"""
    + PLAIN,
    "rows_unmasked": """a = Add(causal_min, ones); padding = Equal(a, zero); m = Where(padding, lowest, causal_min)
        out = Equal(m, lowest); n = Cast<to=6>(out); every = ReduceMin(n, last); dead = Cast<to=9>(every)
        live = Not(dead); f = Cast<to=1>(live); opened = Mul(m, f); z = Add(s, opened)"""
    + GUARDED,
    "input_lowest": "z = Add(s, given_min)" + PLAIN,
    "input_inf": "a = Add(given_inf, causal_inf); z = Add(s, a)" + GUARDED,
    "input_mild": "a = Add(s, causal_inf); z = Add(a, given_mild)" + PLAIN,
}
OTHERS = {
    "scaled_after": "m = Mul(gaps, e9); a = Add(s, m); z = Mul(a, half)" + PLAIN,
    "filled_and_added": "a = Where(causal, s, e4); m = Mul(gaps, e4); z = Add(a, m)" + PLAIN,
    "other_axis": "z = Where(keep, s, lowest); y = Softmax<axis=2>(z)",
    "heads_as_batch": """m = Mul(gaps, lowest); a = Add(s, m); z = Reshape(a, heads); p = Softmax(z)
        w = Reshape(p, full); y = MatMul(w, v)""",
    "weights_returned": "z = Where(keep, s, minus_inf); p = Softmax(z); nan = IsNaN(p); y = Where(nan, zero, p)",
}


def simplified(text):
    return rewritten([canonicalize], (START + text).replace(";", "\n"), INPUTS, **CONSTANTS)


@pytest.mark.parametrize("name", FUSABLE)
def test_only_one_add_stands_between_the_products(name):
    graph = simplified(FUSABLE[name])
    (softmax,) = (x for x in graph.order() if x.op == "Softmax")
    (z,) = softmax.inputs
    assert "MatMul" in (z.op, z.inputs[0].op) and z.op in ("Add", "MatMul")
    assert [y.op for y in softmax.readers] == ["MatMul"]
    assert all(np.abs(x.value).max() <= 65504 for x in graph.order() if x.is_constant and x.is_float)


@pytest.mark.parametrize("name", NO_DEAD_ROWS)
def test_rows_get_no_factor_where_none_can_be_fully_masked(name):
    graph = simplified(NO_DEAD_ROWS[name])
    assert not any(x.op == "Mul" and x.shape[1] == 2 for x in graph.order())
    assert "ReduceMin" not in op_counts(graph)


def test_layers_share_their_mask():
    layer = "z{0} = Where(keep, {1}, lowest); p{0} = Softmax(z{0});"
    graph = simplified(layer.format(1, "s") + "t = MatMul(p1, s);" + layer.format(2, "t") + "y = MatMul(p2, v)")
    first, second = (x.inputs[0].inputs[1] for x in graph.order() if x.op == "Softmax")
    assert first is second and first.shape == KEEP.shape


@pytest.mark.parametrize("name", FUSABLE | OTHERS)
def test_masks_on_the_htp(name):
    check_on_htp((START + (FUSABLE | OTHERS)[name]).replace(";", "\n"), INPUTS, **CONSTANTS)


OTHER_MASKS = {
    "alone": "z = Add(s, m)",
    "causal_inf": "a = Add(s, causal_inf); z = Add(a, m)",
    "causal_e4": "a = Add(m, causal_e4); z = Add(s, a)",
    "filled": "a = Where(causal, s, e4); z = Add(a, m)",
    "clamped": "c = Max(m, e4); z = Add(s, c)",
}


@pytest.mark.parametrize("other", OTHER_MASKS)
@pytest.mark.parametrize("steepness", [-9e3, -1e4, -3e4, 2e4])
def test_a_steep_penalty_on_small_distances_is_no_mask(steepness, other):
    inputs = INPUTS | {"distances": normal(3, 1, 1, 6, scale=1e-4)}
    nodes = "s = MatMul(q, k); m = Mul(distances, steepness);" + OTHER_MASKS[other] + PLAIN
    rewritten([canonicalize], nodes.replace(";", "\n"), inputs, steepness=steepness, **CONSTANTS)


@pytest.mark.parametrize("steepness", [-3e4, -1e6, -1e9, LOWEST / 8])
@pytest.mark.parametrize(
    "factors",
    [
        np.float32([[0, 2e-6, 1e-6, 0.5, 3, 0], [2, 0.5, 0.5, 1, 3, 0.75]]),
        np.int64([[0, 1, 2, 0, 3, 0], [3, 2, 2, 4, 2, 3]]),
    ],
)
def test_a_factor_need_not_be_0_or_1(factors, steepness):
    inputs = {"s": normal(2, 4, 6), "factors": factors[:, None]}
    nodes = "t = Tanh(s) f = Cast<to=1>(factors) m = Mul(f, steepness) z = Add(t, m) y = Softmax(z)"
    if steepness == -1e6:  # float32 itself keeps only a few digits of the second row's scores
        inputs["factors"] = factors[:1, None]
    check_on_htp(nodes, inputs, steepness=steepness)


@pytest.mark.parametrize(
    "masking",
    [
        "m = Mul(gaps, level); z = Add(s, m)",
        "m = Where(keep, zero, level); a = Add(s, causal_inf); z = Add(a, m)",
        "m = Mul(gaps, level); c = Where(causal, zero, level); a = Add(s, c); z = Add(a, m)",
    ],
)
def test_a_row_under_a_mild_mask_keeps_its_scores(masking):
    check_on_htp((START + masking + "; y = Softmax(z)").replace(";", "\n"), INPUTS, level=-1000.0, **CONSTANTS)
