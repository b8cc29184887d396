"""The range that a conversion states, and the inputs that `run` refuses."""

import json

import numpy as np
import pytest
from support import assert_like_cpu, make_model, normal

import qnnconv
from qnnconv.outputs.report.terminal import summary

X = normal(4, 8)


def with_value(value, dtype=np.float32):
    x = X.astype(dtype)
    x[1, 2] = value
    return {"x": x}


@pytest.mark.parametrize(
    ("nodes", "value", "dtype"),
    [
        ("y = MatMul(x, w)", 1e6, np.float32),
        ("y = MatMul(x, w)", -1e9, np.float32),
        ("y = Relu(x)", 3e5, np.float32),
        ("y = Softmax(x)", 1e6, np.float32),
        ("a = Mul(x, tiny) y = Sigmoid(a)", 1e6, np.float32),
        ("a = Cast<to=1>(x) y = MatMul(a, w)", 10**6, np.int64),
        ("y = Cast<to=6>(x)", 1e10, np.float32),
    ],
)
def test_run_refuses_what_would_be_misread(nodes, value, dtype, tmp_path):
    inputs = with_value(value, dtype)
    qnnconv.convert(make_model(nodes, inputs, w=normal(8, 4), tiny=1e-4), binary := tmp_path / "m.bin", verify=False)
    with pytest.raises(qnnconv.QnnconvError, match=r"input 'x' holds .* misreads values"):
        qnnconv.run(binary, inputs)
    assert qnnconv.run(binary, inputs, range_check=False)["y"].shape[0] == 4


@pytest.mark.parametrize(
    ("nodes", "value"),
    [
        ("y = Cast<to=6>(x)", 1e8),
        ("a = QuantizeLinear(x, step) y = DequantizeLinear(a, step)", 2e5),
        ("a = Add(x, w) y = Softmax(a)", -3.4e38),
        ("a = Add(x, w) y = Softmax(a)", -np.inf),
        ("y = Relu(x)", -1e9),
        ("y = Tanh(x)", 1e9),
        ("y = Greater(x, step)", 1e9),
    ],
)
def test_run_takes_large_values_that_do_no_harm(nodes, value, tmp_path):
    model = make_model(nodes, inputs := with_value(value), w=normal(8), step=1000.0)
    qnnconv.convert(model, binary := tmp_path / "m.bin", verify=False)
    assert_like_cpu(qnnconv.run(binary, inputs), model, inputs)


def test_a_port_of_fp16_refuses_what_it_cannot_hold(tmp_path):
    qnnconv.convert(make_model("y = Tanh(x)", {"x": X}), binary := tmp_path / "m.bin", io_type="float16", verify=False)
    with pytest.raises(qnnconv.QnnconvError, match="above 65504"):
        qnnconv.run(binary, with_value(1e5))


def test_the_stated_range_of_a_layer_holds(tmp_path):
    weights = normal(8, 4)
    model = make_model("y = MatMul(x, w)", {"x": X}, w=weights)
    result = qnnconv.convert(model, tmp_path / "m.bin", input_ranges={"x": (0, 100)}, report=tmp_path / "r.json")
    known = json.loads((tmp_path / "r.json").read_text())["input_ranges"]["x"]
    assert known["checked"] == [0, 100] and known["greatest"] == 65504 and known["headroom"] > 10
    assert 0.8 < known["proven"] * np.abs(weights).sum(0).max() / 65504 <= 1
    worst = {"x": np.sign(weights.T) * np.float32(known["proven"])}
    assert_like_cpu(qnnconv.run(tmp_path / "m.bin", worst), model, worst)
    assert any("'x' checked from 0 to 100" in line for line in summary(result))


def test_the_stated_range_of_an_int64_product_holds(tmp_path):
    inputs = {"a": np.arange(4), "b": np.arange(4)}
    result = qnnconv.convert(make_model("y = Mul(a, b)", inputs), tmp_path / "m.bin")
    most = result.input_ranges["a"].proven_integers
    assert 40000 < most < 2**15.5
    largest = dict.fromkeys("ab", np.full(4, most))
    assert (qnnconv.run(tmp_path / "m.bin", largest)["y"] == most**2).all()


def test_nothing_is_claimed_that_is_not_known(tmp_path):
    result = qnnconv.convert(make_model("y = Reciprocal(x)", {"x": X}), tmp_path / "m.bin", verify=False)
    known = result.input_ranges["x"]
    assert (known.checked, known.headroom, known.proven) == (None, None, None)
