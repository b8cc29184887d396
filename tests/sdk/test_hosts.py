"""Machines other than this one, as far as the x86 libraries can stand in for them."""

import os
import subprocess
import sys

import psutil
import pytest
from support import make_model, normal

import qnnconv
from qnnconv.sdk.locate import find_sdk
from qnnconv.sdk.process import SdkProcess

NOT_RUN = "the binary was not run, and the SNR is simulated, since "


@pytest.fixture
def on_snapdragon_888(monkeypatch):
    """That is the chip which the x86 library names when it is asked about the machine's NPU."""
    monkeypatch.setattr("qnnconv.sdk.emulator.ON_EMULATOR", False)


def forbid_running(monkeypatch, error):
    def run(*_arguments, **_keywords):
        raise error

    monkeypatch.setattr(qnnconv.Session, "run", run)


def quantizing(digits, precision="w8a16"):
    return {"precision": precision, "calibration": digits.with_name("digits_calibration.npz"), "estimate": False}


@pytest.mark.parametrize("output", ["m.bin", "m.onnx"])
def test_another_chips_binary_is_not_run_on_this_npu(on_snapdragon_888, digits, tmp_path, monkeypatch, output):
    forbid_running(monkeypatch, AssertionError("it was run"))
    result = qnnconv.convert(digits, tmp_path / output, verify=True, estimate=False)
    assert f"{NOT_RUN}this machine's NPU is SM8350's, not SM8550's" in result.notes
    assert any("not run in ONNX Runtime" in note for note in result.notes) == (output == "m.onnx")
    assert result.snr_db["logits"] > 30


def test_precision_is_chosen_without_running(on_snapdragon_888, digits, tmp_path, monkeypatch):
    forbid_running(monkeypatch, AssertionError("it was run"))
    assert qnnconv.convert(digits, tmp_path / "m.bin", min_snr=20, **quantizing(digits, "auto")).snr_db["logits"] > 20


def test_the_npus_own_binary_is_run(on_snapdragon_888, digits, tmp_path):
    result = qnnconv.convert(digits, tmp_path / "m.bin", soc="SM8350", **quantizing(digits))
    assert result.snr_db
    assert not any("simulated" in note for note in result.notes)


def test_a_machine_that_runs_nothing_still_converts(digits, tmp_path, monkeypatch):
    forbid_running(monkeypatch, qnnconv.SdkError("no access to the NPU"))
    result = qnnconv.convert(digits, tmp_path / "m.bin", estimate=False)
    assert f"{NOT_RUN}this machine runs no binary for SM8550" in result.notes
    assert result.snr_db["logits"] > 30


def test_an_sdk_that_does_not_start_says_where_to_convert():
    """Without a Snapdragon the arm64 library refuses to create a log. This one does so for a level that it lacks."""
    script = "import sys, qnnconv.sdk.child.backend as b; b.LOG_ERRORS = 99; b.Backend(sys.argv[1], False)"
    done = subprocess.run([sys.executable, "-c", script, find_sdk().library("QnnHtp")], capture_output=True, text=True)
    assert all(text in done.stderr for text in ("need a Snapdragon", "--platform linux/amd64"))


@pytest.mark.parametrize(
    ("libraries", "skeletons"), [("onnxruntime_qnn",) * 2, ("lib/x86_64-linux-clang", "lib/hexagon-v73/unsigned")]
)
def test_the_sdks_process_finds_the_npus_libraries(tmp_path, monkeypatch, libraries, skeletons):
    for folder, file in ((libraries, "libQnnHtp.so"), (skeletons, "libQnnHtpV73Skel.so")):
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        (tmp_path / folder / file).touch()
    monkeypatch.setenv("ADSP_LIBRARY_PATH", "/usr/lib/rfsa/adsp")
    with SdkProcess(find_sdk(tmp_path), backend=None) as process:
        variables = psutil.Process(process._child.pid).environ()
    assert variables["ADSP_LIBRARY_PATH"] == f"{tmp_path / skeletons};/usr/lib/rfsa/adsp"
    assert variables["LD_LIBRARY_PATH"].split(os.pathsep)[0] == str(tmp_path / libraries)


@pytest.mark.parametrize(("machine", "chosen"), [("AMD64", "amd64"), ("ARM64", "arm64ec")])
def test_x64_python_on_windows_gets_the_libraries_for_its_machine(tmp_path, monkeypatch, machine, chosen):
    for name in ("amd64", "arm64ec"):
        (folder := tmp_path / "onnxruntime_qnn/libs" / name).mkdir(parents=True)
        (folder / "QnnHtp.dll").touch()
    with monkeypatch.context() as windows:
        windows.setattr("sysconfig.get_platform", lambda: "win-amd64")
        windows.setattr("platform.machine", lambda: machine)
        windows.setattr("sys.platform", "win32")
        sdk = find_sdk(tmp_path)
        search_path = sdk.environment()["PATH"]
    assert sdk.folder.name == chosen
    assert search_path.startswith(str(sdk.folder))


def test_loading_a_binary_asks_for_the_highest_clocks(digits, tmp_path):
    qnnconv.convert(digits, binary := tmp_path / "m.bin", verify=False)
    with SdkProcess(sdk := find_sdk()) as process:
        process.call("open_binary", system_library=str(sdk.library("QnnSystem")), path=str(binary))
        assert process.call("load_binary") == {"burst": True}


def test_the_size_limit_leaves_room_for_scratch_memory(tmp_path, monkeypatch):
    model = make_model("a = Relu(x)  m = ReduceMax(a)  y = Sub(a, m)", {"x": normal(1, 32, 512, 512)})
    result = qnnconv.convert(model, tmp_path / "m.bin", verify=False)
    monkeypatch.setattr("qnnconv.sdk.compiler.MAX_BINARY_BYTES", result.size_bytes + 2**20)
    with pytest.raises(qnnconv.QnnconvError, match="GB of scratch memory"):
        qnnconv.convert(model, tmp_path / "m.bin", verify=False, cache=False)
