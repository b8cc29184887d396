"""Every model written here is run by ONNX Runtime's own QNN provider."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import onnxruntime_qnn as qnn
import pytest
from onnx import helper
from support import as_arrays, assert_close, cpu_values, make_model, normal

import qnnconv

X = normal(4, 8)
DETECTOR = """
    logits = MatMul(x, w)  scores = Sigmoid(logits)  high = Greater(scores, half)
    found = NonZero(high)  places = Transpose(found)  kept = GatherND(scores, places)
    total = ReduceSum<keepdims=0>(kept)  size = Shape(logits)  flat = Reshape(x, size)  y = Mul(flat, total)"""


@pytest.fixture(scope="module")
def run():
    ort.register_execution_provider_library(qnn.EP_NAME, qnn.get_library_path())

    def run(path, inputs):
        options = ort.SessionOptions()
        devices = [device for device in ort.get_ep_devices() if device.ep_name == qnn.EP_NAME]
        options.add_provider_for_devices(devices, {"backend_path": qnn.get_qnn_htp_path()})
        session = ort.InferenceSession(path, options, enable_fallback=False)
        return dict(zip((output.name for output in session.get_outputs()), session.run(None, as_arrays(inputs))))

    return run


def ops_in(path):
    return [node.op_type for node in onnx.load(path).graph.node]


def assert_same(got, expected):
    assert [(name, x.shape, x.dtype) for name, x in got.items()] == [(n, x.shape, x.dtype) for n, x in expected.items()]
    numbers = [name for name, x in expected.items() if x.size and x.dtype != object]
    assert_close({name: got[name] for name in numbers}, {name: expected[name] for name in numbers})
    assert all((got[name] == expected[name]).all() for name in expected if name not in numbers)


def test_nodes_declare_their_scratch_memory_unless_the_emulator_would_then_refuse_the_model(tmp_path, run):
    inputs = {"x": normal(1, 32, 512, 512)}  # 17 MB in fp16, which is more than the chip's own memory holds
    nodes = "a = Relu(x)  m = ReduceMax(a)  b = Sub(a, m)  c = ReduceMin(b, axes)  d = Neg(c)  y = Abs(d)"
    model, path = make_model(nodes, inputs, axes=np.int64([2, 3])), tmp_path / "m.onnx"

    def declared(**options):
        scratch = qnnconv.convert(model, path, verify=False, **options).scratch_bytes
        assert 1e6 < scratch < 1e8
        return [
            each.i / scratch
            for node in onnx.load(path).graph.node
            for each in node.attribute
            if each.name == "max_size"
        ]

    assert declared() == [1]
    assert declared(cpu_nodes=["Neg"], share_scratch=True) == [1, 0]
    assert declared(cpu_nodes=["Neg"]) == []
    assert_same(run(path, inputs), cpu_values(model, inputs))


def test_onnx_runtime_loads_a_plain_binary(tmp_path, run):
    inputs = {"x": X, "i": np.int64([3, -1])}
    model = make_model("rows = Gather(x, i)  y = MatMul(rows, w)", inputs, w=normal(8, 5))
    qnnconv.convert(model, tmp_path / "model.bin")
    attributes = {"embed_mode": 0, "ep_cache_context": "model.bin", "source": "QNNExecutionProvider"}
    node = helper.make_node("EPContext", ["x", "i"], ["y"], "node", domain="com.microsoft", **attributes)
    graph = helper.make_graph([node], "g", model.graph.input, [helper.make_tensor_value_info("y", 1, [2, 5])])
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), tmp_path / "wrapper.onnx")
    assert_same(run(tmp_path / "wrapper.onnx", inputs), cpu_values(model, inputs))


def test_the_original_inputs_and_outputs_are_kept(tmp_path, run):
    inputs = {
        "spare": X,
        "x": normal(2, 1, 2, 1, 2, 3).astype(np.float64),
        "gain": np.float64(2),
        "ids": np.uint64([7]),
    }
    inputs |= {"state": X, "past": normal(0, 8)}
    nodes = """y = Mul(x, gain)  total = ReduceSum<keepdims=0>(y)  next = Add(ids, ids)  size = Shape(x)
        cache = Concat<axis=0>(past, state)"""
    model = make_model(nodes, inputs, "total y next state size cache past")
    helper.set_model_props(model, {"labels": "a,b"})
    result = qnnconv.convert(model, tmp_path / "out.onnx")
    assert [file.name for file in tmp_path.iterdir()] == ["out.onnx"]
    assert [port.name for port in result.inputs] == list(inputs)
    assert onnx.load(tmp_path / "out.onnx").metadata_props == model.metadata_props
    assert_same(run(tmp_path / "out.onnx", inputs), cpu_values(model, inputs))


def test_binaries_beside_the_model_move_with_it(tmp_path, run):
    model = make_model("a = Relu(x)  b = Softmax(a)  y = MatMul(b, w)", {"x": X}, w=normal(8, 5))
    qnnconv.convert(model, tmp_path / "a" / "v1..2.onnx", embed=False, cpu_nodes=["Softmax"])
    moved = (tmp_path / "a").rename(tmp_path / "b")
    assert sorted(file.name for file in moved.iterdir()) == ["v1..2.onnx", "v1.2_qnn_1.bin", "v1.2_qnn_2.bin"]
    assert_same(run(moved / "v1..2.onnx", {"x": X}), cpu_values(model, {"x": X}))


@pytest.mark.parametrize("output", ["model.onnx", "weights.onnx"])
def test_the_source_is_never_overwritten(tmp_path, output):
    model = make_model("y = MatMul(x, w)", {"x": X}, w=normal(8, 64))
    data = "weights_qnn.bin"
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location=data)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    with pytest.raises(qnnconv.UsageError, match="overwrite"):
        qnnconv.convert(tmp_path / "model.onnx", tmp_path / output, embed=False)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_nothing_goes_to_the_cpu_unasked(tmp_path):
    model = make_model(DETECTOR, {"x": X}, "y kept", w=normal(8, 8), half=0.5)
    with pytest.raises(qnnconv.UnsupportedModel, match=r"NonZero.*--cpu-fallback"):
        qnnconv.convert(model, tmp_path / "out.onnx")
    with pytest.raises(qnnconv.UnsupportedModel, match="NonZero"):
        qnnconv.convert(model, tmp_path / "out.onnx", cpu_nodes=["Sigmoid"])
    with pytest.raises(qnnconv.UsageError, match=r"\.onnx"):
        qnnconv.convert(model, tmp_path / "out.bin", cpu_fallback=True)
    with pytest.raises(qnnconv.UsageError, match="fits no node"):
        qnnconv.convert(model, tmp_path / "out.onnx", cpu_nodes=["attention*"])
    assert not list(tmp_path.iterdir())


def test_dynamic_shapes_stay_on_the_cpu(tmp_path, run):
    model = make_model(DETECTOR, {"x": X}, "y kept", w=normal(8, 8), half=0.5)
    result = qnnconv.convert(model, tmp_path / "out.onnx", cpu_fallback=True, verify=True, inputs={"x": X})
    on_cpu = ["NonZero", "Transpose", "GatherND", "ReduceSum", "Reshape"]  # the last makes a scalar [1]
    assert ops_in(tmp_path / "out.onnx") == ["EPContext", *on_cpu, "EPContext"]
    assert 30 < result.snr_db["y"] < 100 and result.outputs[1].shape == (-1,)
    assert_same(run(tmp_path / "out.onnx", {"x": X}), cpu_values(model, {"x": X}))


def test_parallel_cpu_nodes_cost_one_cut_and_bring_their_weights(tmp_path, run):
    nodes = """a = Relu(x)  [head_1] b = MatMul(a, w)  c = Tanh(b)  d = Neg(x)  [head_2] e = MatMul(d, w)
        f = Abs(e)  [head_2] g = MatMul(x, w)  y = Sum(c, f, g, a)"""
    inputs = {"x": normal(2, 200)}
    model = make_model(nodes, inputs, w=normal(200, 200, scale=0.1))
    onnx.save(model, tmp_path / "model.onnx")
    qnnconv.convert(tmp_path / "model.onnx", tmp_path / "out.onnx", cpu_nodes=["head_*"])
    (tmp_path / "model.onnx").unlink()
    assert sorted(ops_in(tmp_path / "out.onnx")) == ["EPContext"] * 2 + ["MatMul"] * 3
    model.graph.node[6].name = ""
    assert_same(run(tmp_path / "out.onnx", inputs), cpu_values(model, inputs))


def test_strings_sequences_and_wide_integers_stay_on_the_cpu(tmp_path, run):
    nodes = """x = Cast<to=1>(text)  scores = MatMul(x, w)  best = ArgMax<axis=1, keepdims=0>(scores)
        y = Gather(labels, best)  huge = Mul(best, big)  small = Div(huge, half)  parts = SplitToSequence(scores)"""
    inputs = {"text": np.array([["1.5", "-2"], ["-1", "4"]], object)}
    constants = {"w": np.eye(2, dtype=np.float32), "labels": np.array(["a", "b"], object), "big": 2**40, "half": 2**39}
    model = make_model(nodes, inputs, "y small parts", **constants)
    qnnconv.convert(model, tmp_path / "out.onnx", cpu_fallback=True, cpu_nodes=["Mul"], verify=True, inputs=inputs)
    got = run(tmp_path / "out.onnx", inputs)
    assert (list(got["y"]), list(got["small"])) == (["a", "b"], [0, 2])
    np.testing.assert_allclose(got["parts"], [[[1.5, -2]], [[-1, 4]]], 1e-3)
    assert ops_in(tmp_path / "out.onnx").count("EPContext") == 1


def test_nodes_that_overflow_fp16_fall_back(tmp_path, run):
    inputs = {"x": np.abs(X) + 20}
    model = make_model("a = Relu(x)  b = Exp(a)  y = Add(b, a)", inputs)
    qnnconv.convert(model, tmp_path / "out.onnx", cpu_fallback=True, inputs=inputs)
    assert ops_in(tmp_path / "out.onnx") == ["EPContext", "Exp", "Add"]
    assert_close(run(tmp_path / "out.onnx", inputs), cpu_values(model, inputs))


def test_a_model_with_nothing_for_the_htp_is_refused(tmp_path):
    with pytest.raises(qnnconv.QnnconvError, match="no work is left"):
        qnnconv.convert(make_model("y = NonZero(x)", {"x": X}), tmp_path / "out.onnx", cpu_fallback=True)


def test_a_loop_on_the_cpu_keeps_its_subgraph_and_outer_values(tmp_path, run):
    nodes = """a = Relu(x)  step = Tanh(x)
        y = Loop<body = b (int64 i, bool c, float[4,8] v) => (bool c2, float[4,8] v2) {
            c2 = Identity(c)  w = Constant<value = float[8] {1,2,3,4,5,6,7,8}>()  p = Mul(step, w)  v2 = Add(v, p)
        }>(n, yes, a)"""
    inputs = {"x": X, "n": 3}
    model = make_model(nodes, inputs, yes=True)
    expected = cpu_values(model, inputs)
    constant = model.graph.node[2].attribute[0].g.node[1].attribute[0].t
    constant.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(constant), "w"))
    external = {"save_as_external_data": True, "location": "data", "size_threshold": 0, "convert_attribute": True}
    onnx.save(model, tmp_path / "model.onnx", **external)
    qnnconv.convert(tmp_path / "model.onnx", tmp_path / "out.onnx", cpu_fallback=True)
    (tmp_path / "data").unlink()
    assert ops_in(tmp_path / "out.onnx") == ["EPContext", "Loop"]
    assert_same(run(tmp_path / "out.onnx", inputs), expected)


def test_constants_and_cuts_apply_to_the_whole_model(tmp_path, run):
    nodes = "a = Mul(x, gain)  b = Softmax(a)  c = Add(b, gain)  y = NonZero(c)"
    model = make_model(nodes, {"x": X, "gain": 3.0}, "y c")
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    options = {"dims": {"batch": 4}, "constants": {"gain": 3}, "outputs": ["c"], "cpu_nodes": ["b"], "verify": True}
    qnnconv.convert(model, tmp_path / "out.onnx", **options)
    assert_same(run(tmp_path / "out.onnx", {"x": X}), {"c": cpu_values(model, {"x": X, "gain": 3.0})["c"]})


def test_the_manual_s_examples_run(tmp_path):
    page = (Path(__file__).parents[2] / "docs/guides/cpu-fallback.md").read_text("utf-8")
    model = make_model("a = Relu(x)  b = Softmax(a)  y = Neg(b)", {"x": X})
    model.graph.node[2].name = "/head/Neg"
    onnx.save(model, tmp_path / "model.onnx")
    program = re.search("```python\n(.*?)```", page, re.S)[1]
    commands = [["-m", *shlex.split(line)] for line in re.findall(r"^qnnconv \S+ -o .*", page, re.M)]
    for arguments in (*commands, ["-c", program]):
        subprocess.run([sys.executable, *arguments], cwd=tmp_path, check=True, capture_output=True)
    assert ops_in(tmp_path / "model_htp.onnx") == ["EPContext", "Softmax", "Neg"]


def test_each_part_is_calibrated_on_what_reaches_it(tmp_path, run):
    nodes = "a = MatMul(x, w)  [wide] b = Mul(a, gain)  y = MatMul(b, w)"
    model = make_model(nodes, {"x": X}, w=normal(8, 8), gain=50.0)
    samples = [{"x": normal(4, 8, seed=seed) * 1.5} for seed in range(8)]
    result = qnnconv.convert(model, tmp_path / "out.onnx", cpu_nodes=["wide"], precision="w8a16", calibration=samples)
    assert result.ops["Quantize"] == 2
    assert_close(run(tmp_path / "out.onnx", {"x": X}), cpu_values(model, {"x": X}), 2e-2)
