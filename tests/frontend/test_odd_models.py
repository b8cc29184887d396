import numpy as np
import onnx
import pytest
from onnx import helper
from support import assert_close, cpu_values, htp_values, make_model, normal, op_counts

import qnnconv
from qnnconv.frontend.reader import read_model
from qnnconv.frontend.translate import translate
from qnnconv.options import Options

X = {"x": normal(2, 3)}


def translated(model, **options):
    return translate(read_model(model), Options(**options))


def test_each_change_at_the_edge_is_noted():
    inputs = {
        "gain": 2.0,
        "wide": np.ones(2),
        "ids": np.uint64([1]),
        "deep": normal(1, 2, 1, 2, 1, 2),
        "none": normal(0),
    }
    assert translated(make_model("y = Mul(deep, gain)", inputs, "y ids")).notes == [
        "input 'gain' is float32[] in the model and float32[1] in the binary",
        "input 'wide' is float64[2] in the model and float32[2] in the binary",
        "input 'ids' is uint64[1] in the model and int64[1] in the binary",
        "input 'deep' is float32[1, 2, 1, 2, 1, 2] in the model and float32[8] in the binary",
        "input 'none' is empty, so the binary does without it",
        "output 'y' is float32[1, 2, 1, 2, 1, 2] in the model and float32[8] in the binary",
        "output 'ids' is uint64[1] in the model and int64[1] in the binary",
        "output 'ids' is also an input, so the binary calls it 'ids_out_1'",
    ]


def test_unsorted_nodes_repeated_edges_and_stored_outputs():
    model = make_model("p = Add(x, w)  y = Relu(p)  at = NonZero(w)", X, "y w at", w=[1.0, 0.0, 2.0])
    expected = cpu_values(model, X)
    model.graph.node.reverse()
    model.graph.input.append(model.graph.input[0])
    model.graph.output.append(model.graph.output[0])
    assert_close(htp_values(model, X), expected)


def test_names_that_are_not_utf_8(tmp_path):
    model = make_model("[nodeAA] innerAA = Relu(xAA)  y = Neg(innerAA)", {"xAA": X["x"]})
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString().replace(b"AA", b"\xe9\xff"))
    assert_close(htp_values(tmp_path / "model.onnx", {"x\\xe9\\xff": X["x"]}), {"y": -np.maximum(X["x"], 0)})


def test_a_nul_is_refused_only_at_the_edge():
    model = make_model("p = Relu(x)  y = Neg(p)", X)
    model.graph.node[0].output[0] = model.graph.node[1].input[0] = "p\0"
    assert qnnconv.check(model) == []
    assert "NUL" in qnnconv.check(model, outputs=["p\0"])[0].reason


@pytest.mark.parametrize(("name", "opset", "op"), [("Gelu", 17, "Neg"), ("Gelu", 20, "Gelu")])
def test_an_op_goes_before_a_function_of_its_name_if_the_opset_has_it(name, opset, op):
    model = make_model(f"y = {name}(x)", X, opset=opset)
    body = [helper.make_node("Neg", ["a"], ["b"])]
    model.functions.append(helper.make_function("", name, ["a"], ["b"], body, model.opset_import))
    assert op_counts(translated(model)) == {op: 1}


def test_functions_take_attributes_and_defaults():
    model = make_model("a = local.Leak<slope=0.5>(x)  y = local.Leak(a)", X)
    text = "Leak <slope: float = 0.25> (a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }"
    model.functions.append(onnx.parser.parse_function('<domain: "local", opset_import: ["": 21]>' + text))
    assert_close(htp_values(model, X), {"y": np.where(X["x"] > 0, 1, 0.125) * X["x"]})


def open_model():
    model = make_model("p = Mul(x, gain)  y = Add(p, z)", X | {"z": normal(2, 3), "gain": 2.0})
    for info in model.graph.input[:2]:
        info.type.tensor_type.shape.dim[0].dim_param = "batch size"
    return model


def test_an_open_dimension_prints_the_option_to_paste():
    with pytest.raises(qnnconv.QnnconvError, match=r"--dim 'batch size=1'$"):
        qnnconv.check(open_model())


@pytest.mark.parametrize(
    ("options", "inputs"),
    [
        ({"dims": {"batch size": 4}}, {"x": (4, 3), "z": (4, 3), "gain": (1,)}),
        ({"input_shapes": {"x": [5, 3]}, "constants": {"gain": 3}}, {"x": (5, 3), "z": (5, 3)}),
        ({"input_shapes": {"x": [5, 3]}, "outputs": ["p"]}, {"x": (5, 3), "gain": (1,)}),
    ],
)
def test_shape_options(options, inputs):
    assert {x.name: x.shape for x in translated(open_model(), **options).inputs} == inputs


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"dims": {"batch": 1}}, "batch size"),
        ({"dims": {"batch size": -1}}, "negative"),
        ({"input_shapes": {"x": [2, 4]}}, "declares"),
        ({"constants": {"gain": [1, 2]}}, "does not fit"),
        ({"outputs": ["pp"]}, r"nearest are \['p'\]"),
    ],
)
def test_wrong_shape_options(options, cause):
    with pytest.raises(qnnconv.UsageError, match=cause):
        qnnconv.check(open_model(), **options)


@pytest.mark.parametrize(
    "dtype", ["float16", "float32", "float64", "int8", "uint8", "uint16", "int64", "uint32", "bool"]
)
def test_weights_stored_as_lists_of_numbers(dtype):
    values = np.array([[0, 1.5], [-3, 200]]).astype(np.float64 if "float" in dtype else np.int64).astype(dtype)
    model = make_model("y = Identity(w)", X)
    code = helper.np_dtype_to_tensor_dtype(values.dtype)
    model.graph.initializer.append(helper.make_tensor("w", code, values.shape, values))
    np.testing.assert_array_equal(translated(model).named["w"].value, values)
