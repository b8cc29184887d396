"""Models from ONNX Runtime's quantizer run as integer ops, and give its values."""

import numpy as np
import pytest
from support import normal
from support.qdq import errors, in_floats, lowered, on_grid, quantized

import qnnconv

INPUTS = {"x": normal(1, 8, 10, 12, scale=1.5), "z": normal(1, 8, 10, 12, seed=3) + 0.5}
CONSTANTS = {
    "w": normal(16, 8, 3, 3, scale=0.2), "b": normal(16), "depthwise": normal(8, 1, 3, 3),
    "box": np.full((8, 1, 3, 3), 0.1, np.float32), "up": normal(8, 4, 2, 2), "m": normal(12, 20), "mb": normal(20),
    "gain": normal(12) * 0.3 + 1, "beta": normal(12, seed=1), "c": normal(8, 1, 1), "b8": normal(8),
    "v8": abs(normal(8, seed=4)) + 0.5, "twice": np.float32([1, 1, 2, 2]), "axis": [2], "at": [3, 0, 1], "power": 0.7,
    "m2": normal(12, 6), "mb2": normal(6),
    "pads": [0, 0, 1, 2, 0, 0, 2, 1],
}  # fmt: skip
INTEGER = {
    "conv": "Conv<pads=[1,1,1,1]>(x, w, b)", "unbiased": "Conv<strides=[2,2]>(x, w)",
    "each": "Conv<group=8>(x, depthwise, b8)", "blur": "Conv<group=8>(x, box, b8)",
    "deconv": "ConvTranspose<strides=[2,2]>(x, up)", "product": "MatMul(x, m)", "biased": "Add(product, mb)",
    "keys": "Transpose<perm=[0,1,3,2]>(z)", "scores": "MatMul(x, keys)", "sum": "Add(x, z)", "less": "Sub(c, x)",
    "times": "Mul(x, z)", "leaky": "LeakyRelu(x)", "sigmoid": "Sigmoid(x)", "tanh": "Tanh(x)", "gelu": "Gelu(x)",
    "swish": "HardSwish(x)", "hard": "HardSigmoid(x)", "soft": "Softmax(x)", "total": "ReduceSum(x, axis)",
    "peak": "MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(x)", "mean": "GlobalAveragePool(x)",
    "joined": "Concat<axis=1>(x, z)", "larger": 'Resize<mode="linear">(x, , twice)', "taken": "Gather<axis=2>(x, at)",
    "norm": "LayerNormalization(x, gain, beta)",
}  # fmt: skip
COMPOUND = {
    "size": "Abs(x)", "root": "Pow(size, power)", "erf": "Erf(x)", "plus": "Softplus(x)",
    "lifted": "Add(size, power)", "log": "Log(lifted)",
    "instance": "InstanceNormalization(x, v8, b8)", "batch": "BatchNormalization(x, v8, b8, b8, v8)",
    "mixed": "Add(x, z)",
}  # fmt: skip
# Two 8-bit codes; in 16 bits the HTP's activations are themselves only about as good as fp16.
TOLERANCES = {"u8": 2.1 / 255, "s8": 2.1 / 255, "u16": 1e-3, "s16": 1e-3}


def model_of(ops, **options):
    nodes = " ".join(f"{name} = {op}" for name, op in ops.items())
    return quantized(nodes, INPUTS, " ".join(ops), **options, **CONSTANTS)


def too_far(model, tolerance, inputs=INPUTS, **options):
    return {
        name: error for name, error in errors(model, on_grid(model, inputs), **options).items() if error > tolerance
    }


@pytest.mark.parametrize(
    ("activations", "weights", "per_channel"),
    [("u8", "s8", True), ("s8", "s8", False), ("u8", "u8", False), ("u16", "s8", True), ("u16", "u16", False),
     ("s16", "s16", True), ("u16", "u8", True)],
)  # fmt: skip
def test_ops_run_in_integers(activations, weights, per_channel):
    model = model_of(INTEGER, activations=activations, weights=weights, per_channel=per_channel)
    assert not in_floats(model)
    assert not too_far(model, TOLERANCES[activations])


def test_four_bit_weights_stay_four_bits():
    model = model_of({name: INTEGER[name] for name in ("conv", "scores", "keys")}, activations="u16", weights="s4")
    assert [op.inputs[1].encoding.bits for op in lowered(model) if op.op == "Conv2d"] == [4]
    assert not too_far(model, 1e-3)


def test_operator_forms():
    names = (
        "conv",
        "unbiased",
        "each",
        "product",
        "biased",
        "sum",
        "times",
        "leaky",
        "sigmoid",
        "soft",
        "mean",
        "joined",
    )
    ops = {name: INTEGER[name] for name in names} | {"peak": "MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(conv)"}
    ops |= {
        "flat": "Flatten<axis=3>(conv)",
        "dense": "Gemm(flat, m2, mb2)",
        "pool": "AveragePool<kernel_shape=[2,2]>(peak)",
    }
    model = model_of(ops | {"edged": "Pad(conv, pads)", "larger": "Resize(conv, , twice)"}, form="QOperator")
    assert {"QLinearConv", "QLinearMatMul", "QLinearAdd", "QLinearMul", "QLinearConcat", "QGemm", "QLinearSoftmax"} <= {
        node.op_type for node in model.graph.node
    }
    assert not in_floats(model)
    assert not too_far(model, TOLERANCES["u8"])


@pytest.mark.parametrize("soc", ["SM8550", "QCS6490"])
@pytest.mark.parametrize("activations", ["u8", "u16"])
def test_nodes_of_several_steps(activations, soc):
    model = model_of(COMPOUND, activations=activations)
    assert bool(in_floats(model, soc=soc)) == (soc == "SM8550")
    assert not too_far(model, max(TOLERANCES[activations], 3e-3), soc=soc)


def test_chip_without_fp16_takes_integer_models():
    assert not too_far(model_of(INTEGER), TOLERANCES["u8"], soc="QCS6490")


def test_chip_without_fp16_names_the_float_nodes():
    model = model_of({"conv": INTEGER["conv"]})
    model.graph.node.add(name="late", op_type="Exp", input=["conv"], output=["y"])
    model.graph.output.add(name="y")
    (obstacle,) = qnnconv.check(model, soc="QCS6490")
    assert (obstacle.node, obstacle.op) == ("late", "Exp")
    assert "no fp16" in obstacle.reason


@pytest.mark.parametrize("soc", ["SM8550", "QCS6490"])
def test_transformer_layer_gets_the_speed_rewrites(soc):
    nodes = """
        q0 = MatMul(x, wq)  q1 = Add(q0, bq)  q2 = Reshape(q1, heads)  q = Transpose<perm=[0,2,1,3]>(q2)
        k0 = MatMul(x, wk)  k1 = Reshape(k0, heads)  k = Transpose<perm=[0,2,3,1]>(k1)
        v0 = MatMul(x, wv)  v1 = Reshape(v0, heads)  v = Transpose<perm=[0,2,1,3]>(v1)
        flags = Cast<to=1>(mask)  hidden = Sub(one, flags)  penalty = Mul(hidden, minus)
        s0 = MatMul(q, k)  s1 = Div(s0, root)  s = Add(s1, penalty)  p = Softmax(s)
        a0 = MatMul(p, v)  a1 = Transpose<perm=[0,2,1,3]>(a0)  a = Reshape(a1, tokens)  r = Add(a, x)
        mean = ReduceMean(r, last)  centred = Sub(r, mean)  square = Pow(centred, two)  var = ReduceMean(square, last)
        padded = Add(var, epsilon)  deviation = Sqrt(padded)  n0 = Div(centred, deviation)
        n1 = Mul(n0, gain)  n = Add(n1, bq)
        g0 = Div(n, root2)  g1 = Erf(g0)  g2 = Add(g1, one)  g3 = Mul(n, g2)  y = Mul(g3, half)
    """
    inputs = {"x": normal(1, 32, 128), "mask": (np.arange(32) < 25).astype(np.int64).reshape(1, 1, 1, 32)}
    model = quantized(
        nodes, inputs, activations="u16", per_channel=False, heads=[1, 32, 4, 32], tokens=[1, 32, 128], last=[-1],
        one=1.0, two=2.0, half=0.5, minus=-100.0, root=32**0.5, root2=2**0.5, epsilon=1e-5, bq=normal(128, scale=0.1),
        gain=normal(128, scale=0.1, seed=5) + 1, **{f"w{n}": normal(128, 128, scale=0.08, seed=ord(n)) for n in "qkv"},
    )  # fmt: skip
    ops = [tensor.op for tensor in lowered(model, soc=soc)]
    counts = {op: ops.count(op) for op in ("Conv2d", "Softmax", "LayerNorm", "Gelu", "Mul", "ReduceMean")}
    assert counts == {"Conv2d": 3, "Softmax": 4, "LayerNorm": 1, "Gelu": 1, "Mul": 1, "ReduceMean": 0}
    assert not too_far(model, 3e-3 if soc == "SM8550" else 1e-2, inputs, soc=soc)


@pytest.mark.parametrize("activations", ["u8", "u16"])
def test_scalars_fold_and_hard_swish_is_one_op(activations):
    """The quantizer drops the Clip, and lets the next FakeQuantize do its work."""
    nodes = """
        c0 = Conv(x, w, b)  c1 = Mul(c0, a)  c2 = Add(c1, d)
        g0 = Add(c2, three)  g1 = Clip(g0, zero, six)  g2 = Mul(c2, g1)  g = Div(g2, six)
        h0 = Mul(g, a)  h = Add(h0, d)  padded = Conv<pads=[1,1,1,1]>(h, w2)
        k0 = Mul(padded, a)  k = Add(k0, d)  y = Conv(k, w2)
    """
    inputs, numbers = {"x": INPUTS["x"]}, {"a": 0.7, "d": -0.2, "three": 3.0, "zero": 0.0, "six": 6.0}
    model = quantized(
        nodes, inputs, activations=activations, w2=normal(16, 16, 3, 3, scale=0.1), **numbers, **CONSTANTS
    )
    computing = [op.op for op in lowered(model) if op.op not in ("Quantize", "Dequantize", "Transpose", "Convert")]
    assert computing == ["Conv2d", "HardSwish", "Add", "Conv2d", "Conv2d"]
    assert not too_far(model, 2 * TOLERANCES[activations], inputs)
