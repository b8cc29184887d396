"""Quantizing small models, and running the result in numpy."""

import numpy as np

from qnnconv.graph.interpret import interpret
from qnnconv.passes.quantize import quantize
from qnnconv.samples.snr import snr_db
from support import cpu_values, final_graph, make_model, normal


def samples(*shape, count=9):
    return [{"x": normal(*shape, seed=seed)} for seed in range(count)]


def small_cnn():
    """For samples(1, 4, 8, 8)."""
    nodes = "a = Conv<pads=[1,1,1,1]>(x, w, b) r = Relu(a) y = Conv(r, v)"
    return make_model(nodes, samples(1, 4, 8, 8)[0], w=normal(32, 4, 3, 3), b=normal(32), v=normal(8, 32, 1, 1))


def small_transformer():
    """One layer with two heads, masked by the lowest float as exporters write it; and its samples."""
    nodes = """
        n = LayerNormalization(x, gain, bias)
        q = MatMul(n, wq) q4 = Reshape(q, heads) qt = Transpose<perm=[0,2,1,3]>(q4)
        k = MatMul(n, wk) k4 = Reshape(k, heads) kt = Transpose<perm=[0,2,3,1]>(k4)
        v = MatMul(n, wv) v4 = Reshape(v, heads) vt = Transpose<perm=[0,2,1,3]>(v4)
        kept = Cast<to=1>(mask) hidden = Sub(one, kept) offsets = Mul(hidden, lowest)
        raw = MatMul(qt, kt) scores = Div(raw, four) masked = Add(scores, offsets) p = Softmax(masked)
        mixed = MatMul(p, vt) back = Transpose<perm=[0,2,1,3]>(mixed) joined = Reshape(back, flat)
        wide = MatMul(joined, up) active = Gelu(wide) narrow = MatMul(active, down) y = Add(narrow, x)
    """
    data = samples(1, 16, 32)
    for length, sample in enumerate(data, 5):
        sample["mask"] = (np.arange(16) < length).astype(np.int64).reshape(1, 1, 1, 16)
    weights = {name: normal(32, 32, scale=0.25, seed=at) for at, name in enumerate(["wq", "wk", "wv", "up", "down"])}
    numbers = {"heads": [1, 16, 2, 16], "flat": [1, 16, 32], "one": 1.0, "four": 4.0, "lowest": np.finfo("f").min}
    return make_model(nodes, data[0], gain=1 + normal(32, scale=0.1), bias=normal(32) / 9, **weights, **numbers), data


def simulate(model, inputs, **options):
    return interpret(final_graph(model, quantize, **options), inputs)


def simulated_snr(model, inputs, **options):
    return snr_db(cpu_values(model, inputs)["y"], simulate(model, inputs, **options)["y"])


def float_ops(model, **options):
    """Those of the lowered graph that compute in fp16."""
    graph = final_graph(model, **options)
    return {x.op for x in graph.order() if x.inputs and x.dtype == np.float16}
