import numpy as np
import pytest
from support import cpu_values, final_graph, htp_values, make_model, normal

from qnnconv.samples.snr import snr_db

TOKENS, WIDTH = 16, 32
ANGLES = np.tile(np.outer(np.arange(64), 1e6 ** -np.linspace(0, 1, 8, endpoint=False)), 2).astype(np.float32)
TABLES = {
    "constant": "cos = Slice(cosines, zero, tokens) sin = Slice(sines, zero, tokens)",
    "gathered": "cos = Gather(cosines, positions) sin = Gather(sines, positions)",
}


def rotated(x):
    return f"""{x}a = Slice({x}t, zero, half, last) {x}b = Slice({x}t, half, tokens, last) {x}n = Neg({x}b)
        {x}h = Concat<axis=3>({x}n, {x}a) {x}c = Mul({x}t, cos) {x}s = Mul({x}h, sin) {x}r = Add({x}c, {x}s)"""


def attention(tables, query_bias, key_bias, outputs="y"):
    """Two heads, with large biases on the slowest rotary pair, as Qwen2.5 has them."""
    heads = (
        f"""{x}0 = MatMul(x, w{x}) {x}1 = Add({x}0, b{x})
        {x}2 = Reshape({x}1, heads) {x}t = Transpose<perm=[0,2,1,3]>({x}2)"""
        for x in "qkv"
    )
    turning = f"{TABLES[tables]} {rotated('q')} {rotated('k')}" if tables else "qr = Identity(qt) kr = Identity(kt)"
    nodes = f"""{" ".join(heads)} {turning} keys = Transpose<perm=[0,1,3,2]>(kr)
        raw = MatMul(qr, keys) scores = Div(raw, four) p = Softmax(scores) y = MatMul(p, vt)"""
    constants = {f"w{x}": normal(WIDTH, WIDTH, scale=0.2, seed=at) for at, x in enumerate("qkv")}
    constants |= {f"b{x}": normal(WIDTH, scale=0.2, seed=at) for at, x in enumerate("qkv")}
    constants["bq"][7::8], constants["bk"][7::8] = query_bias, key_bias
    constants["wk"][:, 7::8] /= query_bias  # so that the attention is not all on one key
    constants |= {"cosines": np.cos(ANGLES), "sines": np.sin(ANGLES), "heads": [1, TOKENS, 2, 16], "four": 4.0}
    inputs = {"x": normal(1, TOKENS, WIDTH)} | ({"positions": np.arange(TOKENS) + 30} if tables == "gathered" else {})
    return make_model(nodes, inputs, outputs, zero=[0], half=[8], tokens=[TOKENS], last=[3], **constants), inputs


@pytest.mark.parametrize(("tables", "outputs"), [(None, "y"), (None, "y kr"), ("constant", "y"), ("gathered", "y kr")])
def test_large_biases_leave_the_scores_their_digits(tables, outputs):
    model, inputs = attention(tables, 60, 130, outputs)
    got = htp_values(model, inputs)
    for name, want in cpu_values(model, inputs).items():
        assert snr_db(want, got[name]) > 40


def test_small_biases_under_rotary_factors_cost_nothing():
    assert not final_graph(attention("constant", 1, 2)[0]).rewrites["centre_keys"]
