import itertools

import numpy as np
import pytest
from onnx import TensorProto, helper
from support import cpu_values, htp_values, make_model, normal

import qnnconv

TYPES = ["bool", "int8", "uint8", "int16", "uint16", "int32"]
TYPES += ["uint32", "int64", "uint64", "float16", "float32", "float64"]


def code(name):
    return helper.np_dtype_to_tensor_dtype(np.dtype(name))


def check_exactly(nodes, inputs, outputs="y", opset=21, **constants):
    model = make_model(nodes, inputs, outputs, opset, **constants)
    got = htp_values(model, inputs)
    for name, want in cpu_values(model, inputs).items():
        np.testing.assert_allclose(got[name].reshape(want.shape).astype(float), want.astype(float), 2e-7, err_msg=name)


@pytest.mark.parametrize("source", TYPES)
def test_every_pair_of_types(source):
    x = np.round(normal(3, 11, 37) * 1200) / 4
    inputs = {"x": x.astype(np.int64).astype(source) if source in TYPES[:6] else np.abs(x).astype(source)}
    if source == "uint16":
        inputs["x"] //= 64
    inputs["x"] = inputs["x"] if "float" not in source else inputs["x"].astype(np.float16).astype(source)
    signed = (inputs["x"] < 0).any()
    targets = [name for name in TYPES if not (signed and name in ("uint32", "uint64"))]
    nodes = " ".join(f"as_{name} = Cast<to={code(name)}>(x)" for name in targets)
    check_exactly(nodes, inputs, " ".join(f"as_{name}" for name in targets))


def test_chains_of_casts_keep_each_step():
    chains = list(itertools.product(["bool", "int8", "uint8", "int64"], ["int8", "int16", "int64", "float16"]))
    nodes = "doubled = Add(x, x)"
    for middle, end in chains:
        nodes += f" m_{middle}_{end} = Cast<to={code(middle)}>(doubled)"
        nodes += f" {middle}_{end} = Cast<to={code(end)}>(m_{middle}_{end})"
    check_exactly(nodes, {"x": np.arange(0, 60, 0.375, np.float32)}, " ".join(map("_".join, chains)))


def test_float32_input_keeps_its_digits():
    nodes = """
        whole = Cast<to=7>(x)  turned = Transpose(x)  moved = Cast<to=6>(turned)
        is_end = Equal(x, end)  after = Greater(x, end)  floored = Floor(x)
        nonzero = Cast<to=9>(x)  positive = Greater(x, zero)  not_negative = LessOrEqual(zero, turned)
    """
    x = [[50255, 50256, 50257, 16777215], [2.9999, -3.5, 1e-30, -1e-12], [0, -0.0, 1e-8, 2e9]]
    outputs = "whole moved is_end after nonzero positive not_negative"
    check_exactly(nodes, {"x": x}, outputs, end=50256.0, zero=0.0)
    check_exactly(nodes, {"x": [50257.5, 2.9999, -3.5, -70001]}, "floored", end=50256.0, zero=0.0)


def test_int32_reaches_a_float32_output():
    nodes = "next = Add(ids, one)  real = Cast<to=1>(next)  y = Transpose(real)  z = Cast<to=1>(count)"
    check_exactly(nodes, {"ids": [[50256, 2049], [-99999, 16777214]], "count": 70001}, "y z", one=1)


@pytest.mark.parametrize("name", ["FLOAT8E4M3FN", "FLOAT8E4M3FNUZ", "FLOAT8E5M2", "FLOAT8E5M2FNUZ", "INT4", "UINT4"])
def test_narrow_types_inside_the_graph(name):
    number = getattr(TensorProto, name)
    dtype = helper.tensor_dtype_to_np_dtype(number)
    if "INT" in name:
        x = np.arange(-40, 40, dtype=np.int32)
        want = x.astype(dtype)
    else:
        import ml_dtypes

        x = np.arange(0, 0x7C00, 4, np.uint16).view(np.float16) * np.float16([[1], [-1]])
        largest = float(ml_dtypes.finfo(dtype).max)
        want = np.clip(x.astype(np.float32), -largest, largest).astype(dtype)
    model = make_model(f"narrow = Cast<to={number}>(x)  y = Cast<to=10>(narrow)", {"x": x})
    np.testing.assert_array_equal(htp_values(model, {"x": x})["y"], want.astype(np.float32))


def test_casting_like_another_tensor():
    nodes = "whole = CastLike(x, ids)  real = CastLike(ids, half)  flags = CastLike(x, flag)"
    inputs = {"x": [-2.75, 0, 0.5, 300.25], "ids": np.int32([-7, 2048])}
    check_exactly(nodes, inputs, "whole real flags", half=np.float16(0), flag=True)


@pytest.mark.parametrize(("source", "target"), [("int8", "uint8"), ("uint16", "int16"), ("int32", "uint32")])
def test_bit_casts_between_integers(source, target):
    limits = np.iinfo(source)
    inputs = {"x": np.array([limits.min + 1, limits.max, 0, 5], source)}
    model = make_model(f"y = BitCast<to={code(target)}>(x)", inputs, opset=26)
    np.testing.assert_array_equal(htp_values(model, inputs)["y"], inputs["x"].view(target), strict=True)


def test_only_a_constant_float_has_bits():
    inputs = {"x": np.int32([1, 2])}
    model = make_model("bits = BitCast<to=6>(one)  y = Add(x, bits)", inputs, opset=26, one=[1.0])
    assert htp_values(model, inputs)["y"].tolist() == [0x3F800001, 0x3F800002]
    (obstacle,) = qnnconv.check(make_model("y = BitCast<to=6>(x)", {"x": normal(2)}, opset=26))
    assert "a float's bits" in obstacle.reason
