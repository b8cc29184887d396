import contextlib

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from support import make_model, normal
from support.mutations import damaged_bytes, damaged_model, healthy

import qnnconv

X = {"x": normal(2, 16)}


def dense():
    return make_model("p = MatMul(x, w)  y = Relu(p)", X, w=normal(16, 2000))


def refusal(model, **options):
    """Whether the model as a whole is at fault or some of its nodes are."""
    try:
        return "\n".join(map(str, qnnconv.check(model, **options)))
    except qnnconv.QnnconvError as error:
        return str(error)


def nested_ifs(levels):
    model = make_model("", X | {"flag": True})
    graph = model.graph
    for level in range(levels):
        node = graph.node.add(op_type="If", input=["flag"], output=[graph.output[0].name])
        node.attribute.append(helper.make_attribute("else_branch", onnx.parser.parse_graph("e () => (x) {}")))
        graph = node.attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
        graph.output.add(name=f"level_{level}")
    graph.node.add(op_type="Relu", input=["x"], output=[graph.output[0].name])
    return model


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:5e\n", "git lfs pull"),
        (b"\xef\xbb\xbf\r\n<!DOCTYPE html><html></html>", "web page"),
        (b"PK\x03\x04archive/data.pkl", "PyTorch"),
        (b'ir_version: 8\ngraph { name: "g" }', "text"),
        (dense().SerializeToString()[:70_000], "truncated"),
        (dense().SerializeToString()[:40], "truncated"),
        (nested_ifs(60).SerializeToString(), "nested too deeply"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_model_is_called_what_it_is(tmp_path, content, cause):
    (tmp_path / "model.onnx").write_bytes(content)
    assert cause in refusal(tmp_path / "model.onnx")


@pytest.mark.parametrize(
    ("location", "size", "cause"),
    [
        ("absent.bin", 0, "missing"),
        ("w.bin", 100, "truncated"),
        ("../w.bin", 128_000, "outside"),
        ("link", 0, "outside"),
    ],
)
def test_bad_external_data(tmp_path, location, size, cause):
    (folder := tmp_path / "model").mkdir()
    for place in (folder, tmp_path):
        (place / "w.bin").write_bytes(bytes(size))
    (folder / "link").symlink_to(tmp_path / "w.bin")
    model = dense()
    model.graph.initializer[0].ClearField("raw_data")
    model.graph.initializer[0].data_location = onnx.TensorProto.EXTERNAL
    model.graph.initializer[0].external_data.add(key="location", value=location)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    assert cause in refusal(folder / "model.onnx")


@pytest.mark.parametrize(
    ("nodes", "opset", "cause"),
    [
        ("a = Add(x, y)  y = Relu(a)", 21, "cycle"),
        ("y = Add(x, phantom)", 21, "'phantom', which nothing produces"),
        ("y = Relu(x)  y = Neg(x)", 21, "two nodes write"),
        ("x = Constant<value_float=1.0>()  y = Neg(x)", 21, "which is an input"),
        ("y = Relu(x)", 99, "opset 99"),
        ("y = Relu(x)", 6, "version_converter"),
        ("y = Relu<colour=1>(x)", 21, "colour"),
        ("y = Relu(x, x)", 21, "valid"),
        ("y = Gather(x, x)", 21, "valid"),
        ("y = NonZero(x)", 21, "depends on the data"),
        ("y = Bernoulli(x)", 21, "random"),
        ("y = RandomNormal<shape=[2]>()", 21, "random"),
        ("y = SplitToSequence(x)", 21, "sequence"),
        ("y = com.example.Blend(x)", 21, "com.example.Blend"),
    ],
)
def test_a_bad_graph_is_refused_with_its_cause(nodes, opset, cause):
    assert cause in refusal(make_model(nodes, X, opset=opset))


def test_a_weight_without_its_values_is_refused():
    model = dense()
    model.graph.initializer[0].ClearField("raw_data")
    assert "damaged" in refusal(model)


def test_one_obstacle_hides_no_other():
    nodes = """[noise] a = RandomNormalLike(x)  b = Relu(a)  [bad_shape] c = Reshape(b, odd)
        [found] d = NonZero(b)  e = Shape(d)  f = Expand(x, e)  [custom] g = com.example.Blend(f)
        [wide] h = Mul(ids, huge)"""
    obstacles = qnnconv.check(make_model(nodes, X | {"ids": [1]}, "c g h", odd=[5, 5], huge=2**40))
    assert {each.node for each in obstacles} == {"noise", "bad_shape", "found", "custom", "wide"}


@pytest.mark.parametrize("seeds", [range(150), [76, 174, 356, 1354, 1576, 1612, 2179]])
def test_no_damage_gives_a_traceback(tmp_path, seeds):
    model, with_weights = healthy(), healthy()
    with_weights.graph.initializer.append(numpy_helper.from_array(np.zeros(20_000, np.float32), "big"))
    assert qnnconv.check(model) == []
    for seed in seeds:
        (tmp_path / "model.onnx").write_bytes(damaged_bytes(with_weights.SerializeToString(), seed))
        with contextlib.suppress(qnnconv.QnnconvError):
            qnnconv.check(damaged_model(model, seed) if seed % 3 else tmp_path / "model.onnx")


def test_deep_nesting_within_the_limit_is_taken():
    assert qnnconv.check(nested_ifs(28)) == []
