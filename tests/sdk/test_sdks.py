"""Finding an SDK, an older one, ones that will not do, and the child process that runs it."""

import os
import signal
import subprocess
import sys
import zipfile

import pytest
from support import assert_close, cpu_values, make_model, normal

import qnnconv
from qnnconv.graph import Graph
from qnnconv.graph.types import INT32
from qnnconv.sdk.chips import find_soc
from qnnconv.sdk.compiler import compile_graphs
from qnnconv.sdk.locate import find_sdk
from qnnconv.sdk.process import SdkProcess
from qnnconv.sdk.toolchain import Toolchain

X = {"x": normal(1, 3, 8, 8)}
MODEL = make_model("c = Conv<pads=[1,1,1,1]>(x, w)\ny = Relu(c)", X, w=normal(4, 3, 3, 3))


@pytest.fixture
def older_sdk(installed):
    """The oldest wheel that we support."""
    return installed("onnxruntime-qnn==2.3.0")


@pytest.mark.parametrize("soc", ["SA8255", "QCS9100", "SA8540", "SA8797"])
def test_an_older_sdk_s_estimate_has_a_time_at_the_same_clock(tmp_path, older_sdk, soc):
    inputs = {"x": normal(1, 64, 128, 128)}
    model = make_model("y = Conv(x, w)", inputs, w=normal(64, 64, 5, 5))
    results = (qnnconv.convert(model, tmp_path / "m.bin", soc=soc, sdk=sdk, verify=False) for sdk in (older_sdk, None))
    old, new = (result.estimate for result in results)
    assert old.cycles / old.microseconds == pytest.approx(new.cycles / new.microseconds, rel=0.01)


def test_an_older_sdk_builds_binaries_that_it_and_the_newer_one_load(tmp_path, older_sdk, monkeypatch):
    old, new = tmp_path / "old.bin", tmp_path / "new.bin"
    newest = qnnconv.convert(MODEL, new, soc="SA8255").sdk_version
    assert qnnconv.convert(MODEL, old, soc="SA8255", sdk=older_sdk).sdk_version.startswith("2.47")
    assert_close(qnnconv.run(old, X), cpu_values(MODEL, X))
    monkeypatch.setenv("QNN_SDK_ROOT", str(older_sdk / "onnxruntime_qnn"))
    assert_close(qnnconv.run(old, X), cpu_values(MODEL, X))
    assert qnnconv.inspect(old).soc_model == 52
    if not newest.startswith("2.47"):
        with pytest.raises(qnnconv.QnnconvError, match=r"older than|this SDK reads"):
            qnnconv.run(new, X)


def test_an_older_sdk_writes_a_dlc(tmp_path, older_sdk):
    qnnconv.convert(MODEL, tmp_path / "m.dlc", sdk=older_sdk, verify=False)
    assert "model" in zipfile.ZipFile(tmp_path / "m.dlc").namelist()


def test_an_older_wheel_writes_an_ep_context_model_beside_the_newest_onnx_runtime(older_sdk, digits, tmp_path):
    """Its provider does not load in ONNX Runtime 1.32, which is no fault of the model's."""
    command = [sys.executable, "-m", "qnnconv", digits, "-o", tmp_path / "m.onnx", "--verify", "--no-estimate"]
    path = os.pathsep.join(filter(None, [str(older_sdk), os.environ.get("PYTHONPATH")]))
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "QNN 2.47" in done.stdout
    assert "SNR      'logits'" in done.stdout


def test_the_layout_of_qualcomms_own_download(tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/x86_64-linux-clang").symlink_to(find_sdk().folder)
    assert find_sdk(tmp_path).library("QnnHtp").samefile(find_sdk().library("QnnHtp"))


@pytest.mark.parametrize(
    ("stand_in", "complaint"),
    [(None, "has no libQnnHtp"), ("QnnSystem", "undefined symbol"), ("QnnIr", "not the HTP")],
)
def test_an_sdk_that_will_not_do_is_refused(tmp_path, stand_in, complaint):
    (folder := tmp_path / "onnxruntime_qnn").mkdir()
    (tmp_path / "onnxruntime_qnn.libs").symlink_to(find_sdk().folder.with_suffix(".libs"))
    if stand_in:
        (folder / "libQnnHtp.so").symlink_to(find_sdk().library(stand_in))
    with pytest.raises(qnnconv.SdkError, match=complaint):
        qnnconv.convert(MODEL, tmp_path / "m.bin", sdk=tmp_path)
    assert not (tmp_path / "m.bin").exists()


def test_a_platform_with_no_sdk_is_told_what_to_do(tmp_path, monkeypatch):
    monkeypatch.setattr("sysconfig.get_platform", lambda: "macosx-14.0-arm64")
    with pytest.raises(qnnconv.SdkError, match=r"Convert on Linux or Windows.*--platform linux/amd64"):
        qnnconv.convert(MODEL, tmp_path / "m.bin")
    assert qnnconv.check(MODEL) == []


def test_a_crash_of_the_sdk_becomes_our_error():
    with SdkProcess(find_sdk()) as process:
        process.call("build_id")
        os.kill(process._child.pid, signal.SIGSEGV)
        with pytest.raises(qnnconv.SdkError, match="crashed with signal 11"):
            process.call("build_id")


def test_an_op_that_the_sdk_rejects_is_traced_to_its_node():
    graph = Graph()
    with graph.at(("culprit", "Exp")):
        graph.add_output("y", graph.add_input("x", (4,), INT32).apply("Exp"), INT32)
    with pytest.raises(qnnconv.UnsupportedModel, match=r"'culprit' \(Exp\): the SDK rejects Exp of int32"):
        compile_graphs([graph], find_soc("SM8550"), None, Toolchain(), None)
