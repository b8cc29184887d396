import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from support import assert_close, make_model, normal

import qnnconv
from qnnconv.cli import commands
from qnnconv.sdk import compiler

W = normal(512, 512, scale=0.05)


def command(*arguments):
    return CliRunner().invoke(commands, list(map(str, arguments)))


@pytest.fixture
def model(tmp_path):
    proto = make_model("y = MatMul(x, w)", {"x": normal(1, 512)}, w=W)
    proto.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    onnx.save(proto, tmp_path / "my-model.onnx")
    return tmp_path / "my-model.onnx"


def test_two_shapes_hold_the_weights_once(model, tmp_path):
    both = tmp_path / "both.bin"
    made = command(
        "combine", model, "-o", both, "--dim", "batch=1", "--graph", "one", "--graph=many", "--dim", "batch=64"
    )
    assert made.exit_code == 0, made.output
    alone = qnnconv.convert(model, tmp_path / "alone.bin", dims={"batch": 64}, cache=False)
    assert both.stat().st_size <= 1.15 * alone.size_bytes
    for graph, x in (("one", normal(1, 512)), ("many", normal(64, 512))):
        assert_close(qnnconv.run(both, {"x": x}, graph=graph), {"y": x @ W})
    shown = command("inspect", both, "--graph", "many").output
    assert "[64, 512]" in shown and "[1, 512]" not in shown
    with pytest.raises(qnnconv.QnnconvError, match=r"--graph.*one.*many"):
        qnnconv.run(both, {"x": normal(1, 512)})


def test_graphs_calibrated_apart_still_share_weights(tmp_path):
    def variant(batch):
        x = normal(batch, 512)
        proto = make_model("h = MatMul(x, w) r = Relu(h) y = MatMul(r, v)", {"x": x}, w=W * 3 ** normal(512), v=W.T)
        return qnnconv.Variant(proto, precision="w8a16", calibration=[{"x": x}])

    sizes = [
        qnnconv.combine({f"b{n}": variant(n) for n in batches}, tmp_path / "out.bin", emulator=False).info.size_bytes
        for batches in ([64], [64, 8])
    ]
    assert sizes[1] <= 1.15 * sizes[0]


def test_a_twin_serves_only_its_own_binary(tmp_path):
    def graphs(w):
        return {f"g{n}": make_model("y = MatMul(x, w)", {"x": normal(n, 512)}, w=w) for n in (1, 2)}

    qnnconv.combine(graphs(W), tmp_path / "a.bin")
    qnnconv.combine(graphs(-W), tmp_path / "b.bin", emulator=False)
    (tmp_path / "b.bin").replace(tmp_path / "a.bin")
    with pytest.raises(qnnconv.SdkError, match="share weights"):
        qnnconv.run(tmp_path / "a.bin", {"x": normal(1, 512)}, graph="g1")


def test_models_are_named_after_their_files_and_an_earlier_twin_goes(model, tmp_path):
    x = normal(3)
    for op in ("Relu", "Neg"):
        onnx.save(make_model(f"y = {op}(x)", {"x": x}), other := tmp_path / "2nd.onnx")
        onnx.save(make_model("y = Abs(x)", {"x": x}), model)
        assert command("combine", model, other, "-o", tmp_path / "both.bin").exit_code == 0
    assert len(list(tmp_path.glob("*.bin"))) == 2
    assert_close(qnnconv.run(tmp_path / "both.bin", {"x": x}, graph="_2nd"), {"y": -x})
    assert_close(qnnconv.run(tmp_path / "both.bin", {"x": x}, graph="my_model"), {"y": np.abs(x)})


@pytest.mark.parametrize("rest", [["--graph", "a", "--graph", "a"], ["--graph", "a b"], ["x.onnx", "--graph", "a"]])
def test_wrong_usage(model, tmp_path, rest):
    assert command("combine", model, "-o", tmp_path / "out.bin", "--dim", "batch=1", *rest).exit_code == 2


@pytest.mark.parametrize("limit", [W.size, 2 * W.size + 2000], ids=["weights", "finished"])
def test_a_binary_too_large_for_a_device_is_refused(model, tmp_path, monkeypatch, limit):
    monkeypatch.setattr(compiler, "MAX_BINARY_BYTES", limit)
    with pytest.raises(qnnconv.QnnconvError, match="a device loads at most"):
        qnnconv.convert(model, tmp_path / "out.bin", dims={"batch": 1}, cache=False)
    assert not (tmp_path / "out.bin").exists()
