"""A builder's crash is its author's bug, unless the node is invalid."""

import numpy as np
import onnx
import pytest
from support import make_model, normal

import qnnconv
from qnnconv.errors import BuilderCrash
from qnnconv.frontend.builder import OpBuilder, builders
from qnnconv.graph import Tensor

X = {"x": normal(2, 16)}
MODEL = make_model("a = Relu(x)  [victim] b = Softmax(a)  y = Neg(b)", X)


@pytest.fixture
def broken_softmax(monkeypatch):
    monkeypatch.setattr(builders()["", "Softmax"], "build", lambda self, x, axis=-1: x.shape[99])


class Blend(OpBuilder):
    def build(self, x: Tensor, y: Tensor, *, mode: str = "crash"):
        return {"sum": x + y, "array": np.zeros(3)}[mode]


@pytest.fixture
def plug_in(monkeypatch):
    monkeypatch.setitem(builders(), ("com.example", "Blend"), Blend)


def test_a_crash_on_a_valid_node_is_our_bug(broken_softmax, cli, tmp_path):
    onnx.save(MODEL, tmp_path / "m.onnx")
    run = cli("check", tmp_path / "m.onnx")
    assert run.exit_code == 1
    assert all(words in run.output for words in ("'victim'", "IndexError", "crashes.py:", "a bug in qnnconv"))
    assert "not valid" not in run.output


def test_the_node_goes_to_the_cpu_only_if_it_is_named(broken_softmax, tmp_path):
    with pytest.raises(BuilderCrash):
        qnnconv.convert(MODEL, tmp_path / "m.onnx", cpu_fallback=True)
    result = qnnconv.convert(MODEL, tmp_path / "m.onnx", cpu_nodes=["victim"], verify=True)
    assert any("The CPU runs 1 Softmax" in note for note in result.notes)


def test_a_crash_on_a_node_that_onnx_rejects_is_an_obstacle(broken_softmax):
    [obstacle] = qnnconv.check(make_model("y = Softmax<axis=7>(x)", X))
    assert "not valid" in obstacle.reason and "axis" in obstacle.reason


@pytest.mark.parametrize(("mode", "cause"), [("crash", "KeyError"), ("array", "it gave ndarray")])
def test_a_plug_in_that_crashes_is_named(plug_in, mode, cause):
    with pytest.raises(BuilderCrash, match=f"{cause}.*a bug in the plug-in '{Blend.__module__}'"):
        qnnconv.check(make_model(f'y = com.example.Blend<mode="{mode}">(x, x)', X))


@pytest.mark.parametrize(
    ("call", "cause"), [("(x)", "'y'"), ("<colour=1>(x, x)", "attribute 'colour'"), ('("", x)', "'x' must be a tensor")]
)
def test_a_node_that_does_not_fit_the_signature_is_an_obstacle(plug_in, call, cause):
    [obstacle] = qnnconv.check(make_model(f"y = com.example.Blend{call}", X))
    assert "not valid" in obstacle.reason and cause in obstacle.reason
