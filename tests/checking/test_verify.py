import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from support import make_model, normal

import qnnconv
from qnnconv.checking.subject import reference_case
from qnnconv.cli import commands
from qnnconv.frontend.reader import read_model
from qnnconv.options import Options
from qnnconv.samples.snr import output_snr_db, snr_db

X = {"x": normal(8, 32)}
# fp16 steps by 2 at 3000, so the Add loses nearly all of its input, and the Sub shows it.
LOSSY = "a = MatMul(x, w)\nr = Relu(a)\nb = Add(r, offset)\ns = Abs(b)\nc = Sub(s, offset)\ny = Tanh(c)"


def lossy_model():
    return make_model(LOSSY, X, w=normal(32, 32, scale=0.2), offset=3000.0)


def test_made_up_inputs_follow_their_use_and_not_their_names():
    nodes = """rows = Gather(table, a)
        shifted = Add(b, ninety)
        late = Gather(table, shifted)
        ones = Cast<to=1>(c)
        gaps = Sub(one, ones)
        steps = Cast<to=1>(d)
        waves = Sin(steps)
        inside = Less(counter, e)
        logs = Log(f)
        unit = Div(g, full)"""
    whole, floats = np.zeros((1, 40), np.int64), normal(40)
    inputs = {"a": whole, "b": whole, "c": whole, "d": whole, "e": np.array([1]), "f": floats, "g": floats}
    constants = {"table": normal(100, 2), "ninety": 90, "one": 1.0, "counter": np.arange(20), "full": 255.0}
    model = make_model(nodes, inputs, "rows late gaps waves inside logs unit", **constants)
    feeds, _ = reference_case(read_model(model), Options())
    assert feeds["a"].min() == 0 and feeds["a"].max() == 99
    assert 0 <= feeds["b"].min() <= feeds["b"].max() < 10
    assert feeds["c"].tolist() == [[1] * 30 + [0] * 10]
    assert feeds["d"].tolist() == [list(range(40))]
    assert feeds["e"].tolist() == [19]
    assert feeds["f"].min() > 0
    assert feeds["g"].min() >= 0 and 200 < feeds["g"].max() <= 255


def test_verify_with_a_cut_graph_constants_scalars_and_external_data(tmp_path):
    nodes = """rows = Gather(table, ids)
        scaled = Mul(rows, factor)
        moved = Add(scaled, shift)
        positive = Greater(ids, one)
        doubled = Add(ids, ids)
        y = Add(moved, unused)"""
    inputs = {"ids": np.zeros(6, np.int64), "factor": 1.0, "shift": 1.0, "unused": normal(1)}
    model = make_model(nodes, inputs, table=normal(300, 128), one=1)
    onnx.save(model, path := tmp_path / "m.onnx", save_as_external_data=True, location="weights")
    outputs = ["moved", "positive", "doubled"]
    result = qnnconv.convert(path, tmp_path / "m.bin", verify=True, outputs=outputs, constants={"shift": 2})
    assert 50 < result.snr_db["moved"] < 100
    assert result.snr_db["positive"] == result.snr_db["doubled"] == 300
    assert any("made-up" in note for note in result.notes)


def test_an_opset_that_onnx_runtime_cannot_load_goes_to_the_reference_evaluator():
    model = make_model("y = Relu(x)", X, opset=onnx.defs.onnx_opset_version())
    _, expected = reference_case(read_model(model), Options(inputs=X))
    np.testing.assert_array_equal(expected["y"], np.maximum(X["x"], 0))


def test_verify_fails_and_leaves_no_file(tmp_path):
    with pytest.raises(qnnconv.QnnconvError, match=r"below 30 dB: 'y' \d"):
        qnnconv.convert(lossy_model(), tmp_path / "m.bin", verify=True, inputs=X)
    assert not list(tmp_path.iterdir())


def test_snr_of_values_that_are_not_plain_numbers():
    assert snr_db(np.array([1, -np.inf, np.nan]), np.array([1.01, -131008, 5])) == 40
    assert snr_db(np.array([1, -np.inf]), np.array([1, 0])) < 0
    assert snr_db(np.ones(2), np.array([1, np.nan])) < 0
    assert output_snr_db(np.arange(50000, 50010), np.arange(50000, 50010) + (np.arange(10) == 3)) == 10


def test_compare_points_at_the_first_loss(tmp_path):
    onnx.save(lossy_model(), tmp_path / "m.onnx")
    np.savez(tmp_path / "x.npz", **X)
    done = CliRunner().invoke(commands, ["compare", str(tmp_path / "m.onnx"), "--inputs", str(tmp_path / "x.npz")])
    assert done.exit_code == 1
    assert "'c' <-- first loss" in done.output and "at node 'c' (Sub)" in done.output


def test_compare_undoes_layouts_and_rescaling():
    nodes = "c = Conv(x, w)\nr = Relu(c)\nb = Mul(r, r)\ny = LayerNormalization(b, ones)"
    inputs = {"x": normal(1, 3, 8, 8)}
    layers = qnnconv.compare(make_model(nodes, inputs, w=normal(8, 3, 3, 3, scale=100), ones=np.ones(6, "f4")))
    assert [row.name for row in layers.rows][-2:] == ["b", "y"]
    assert layers.rows[-2].peak > 65504
    assert layers.passed and layers.made_up and all(45 < row.snr_db < 100 for row in layers.rows)


def test_dumped_graph_is_valid_onnx_with_qnn_ops(tmp_path):
    model = make_model("c = Conv<strides=[2,2]>(x, w)\ny = Relu(c)", {"x": normal(1, 32, 9, 9)}, w=normal(32, 32, 3, 3))
    result = qnnconv.convert(model, tmp_path / "m.bin", dump_graph=tmp_path / "graph.onnx")
    onnx.checker.check_model(dumped := onnx.load(tmp_path / "graph.onnx"))
    assert len(dumped.graph.node) == sum(result.ops.values())
    (conv,) = (node for node in dumped.graph.node if node.op_type == "Conv2d")
    assert "'c' (Conv)" in conv.doc_string and conv.domain == "qnn"
    assert [info.name for info in (*dumped.graph.input, *dumped.graph.output)] == ["x", "y"]


def test_compare_lists_only_the_rounded_tensors_of_a_quantized_model():
    nodes = """q = QuantizeLinear(x, step, middle)
        a = DequantizeLinear(q, step, middle)
        w = DequantizeLinear(codes, fine)
        m = MatMul(a, w)
        r = Relu(m)
        p = QuantizeLinear(r, step, middle)
        y = DequantizeLinear(p, step, middle)"""
    codes = normal(32, 32, scale=30).astype(np.int8)
    layers = qnnconv.compare(make_model(nodes, X, step=0.03, middle=np.uint8(128), codes=codes, fine=0.005), inputs=X)
    assert [row.name for row in layers.rows] == ["a", "y"]
    assert layers.passed
