"""With telemetry on, ONNX Runtime writes a lasting device id and a queue of events under the home folder."""

import os
import subprocess
import sys

import numpy as np
import psutil
import pytest
from support import make_model, normal

from qnnconv import QnnconvError
from qnnconv.checking.reference import CpuSession
from qnnconv.frontend.reader import read_model

PROGRAM = """
import os, sys, qnnconv
assert qnnconv.convert("digits.onnx", "out.onnx", verify=True).snr_db
assert "ORT_DISABLE_TELEMETRY" not in os.environ and "onnxruntime" not in sys.modules
"""


@pytest.mark.parametrize(
    "arguments",
    [
        ["-m", "qnnconv", "digits.onnx", "-o", "out.bin", "--verify"],
        ["-c", PROGRAM],
        ["-c", "import qnnconv; assert qnnconv.batch('jobs.toml', 'out')[0].result.snr_db"],
    ],
    ids=["command", "program", "batch"],
)
def test_we_send_no_telemetry_and_leave_the_programs_own_choice_alone(digits, tmp_path, monkeypatch, arguments):
    (home := tmp_path / "home").mkdir()
    (tmp_path / "jobs.toml").write_text('[[job]]\nmodel = "digits.onnx"\nverify = true')
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    homes = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "LOCALAPPDATA"], str(home))
    subprocess.run([sys.executable, *arguments], cwd=tmp_path, env=os.environ | homes, check=True)
    assert not list(home.rglob("*"))


def test_a_session_in_a_child_gives_values_and_errors_and_then_ends(monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    x, before = normal(2, 3), psutil.Process().children()
    session = CpuSession(read_model(make_model("y = Neg(x)", {"x": x})), ["y"])
    with pytest.raises(QnnconvError, match="invalid dimensions"):
        session.run({"x": x.T})
    np.testing.assert_array_equal(session.run({"x": x})["y"], -x)
    del session
    assert psutil.Process().children() == before
