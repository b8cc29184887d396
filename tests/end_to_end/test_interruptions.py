"""Signals, a full disk, and many calls in one process."""

import contextlib
import gc
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import onnx
import psutil
import pytest
from support import make_model

import qnnconv
from qnnconv.graph import Graph
from qnnconv.sdk.children import start_child

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="POSIX signals and limits")

# The command line, held for ever once it has announced a stage.
HELD_AT = """
import sys, time, qnnconv.cli, qnnconv.cli.output as output
stage = sys.argv.pop(1)
output.show_progress = lambda now: now == stage and (print(flush=True) or time.sleep(90))
qnnconv.cli.main()
"""


@pytest.fixture
def start(digits, tmp_path, eventually):
    """Runs Python in a block, after which no process or file may be left, and the earlier output must be whole."""
    (tmp_path / "tmp").mkdir()
    (tmp_path / "jobs.toml").write_text('[[job]]\nmodel = "digits.onnx"\nsoc = ["SM8550", "SM8650", "SM8750"]')
    for name in ("a.bin", "a.dlc"):
        (tmp_path / name).write_bytes(b"earlier")
    environment = os.environ | {"TMPDIR": str(tmp_path / "tmp"), "QNNCONV_CACHE_DIR": str(tmp_path / "tmp")}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}

    def files():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    @contextlib.contextmanager
    def start(*arguments, **keywords):
        # A background job, as CI may be, would pass on an ignored SIGINT.
        keywords.setdefault("preexec_fn", lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
        before, command = files(), [sys.executable, *arguments]
        with psutil.Popen(command, cwd=tmp_path, env=environment, process_group=0, **pipes, **keywords) as run:
            yield run
        eventually(lambda: files() == before)

    return start


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


def stop(run, number, whole_group, eventually):
    family = run.children(recursive=True)
    assert family
    (os.killpg if whole_group else os.kill)(run.pid, number)
    errors = run.communicate(timeout=60)[1]
    assert run.returncode != 0
    assert "Traceback" not in errors
    eventually(lambda: not any(map(is_running, family)))
    return errors


@pytest.mark.parametrize("stage", ["Compiling", "Verifying"])
@pytest.mark.parametrize(("name", "whole_group"), [("INT", True), ("TERM", False), ("KILL", False), ("KILL", True)])
def test_a_signal_leaves_nothing_behind(start, eventually, stage, name, whole_group):
    with start("-c", HELD_AT, stage, "digits.onnx", "-o", "a.bin", "--verify", "--report", "new/a.json") as run:
        assert run.stdout.readline()
        errors = stop(run, signal.Signals[f"SIG{name}"], whole_group, eventually)
        assert ("Aborted" in errors) == (name == "INT")


@pytest.mark.parametrize("name", ["INT", "TERM", "KILL"])
def test_a_signal_stops_a_batch_and_its_workers(start, eventually, name):
    with start("-m", "qnnconv", "batch", "jobs.toml", "-o", "out", "-j", "1") as run:
        eventually(lambda: any(worker.children() for worker in run.children()))
        stop(run, signal.Signals[f"SIG{name}"], name == "INT", eventually)


@pytest.mark.parametrize("output", ["a.bin", "a.dlc"])
def test_a_disk_with_no_room_is_named(start, output):
    def limit_file_size():
        import resource

        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    with start("-B", "-m", "qnnconv", "digits.onnx", "-o", output, preexec_fn=limit_file_size) as run:
        assert f"Error: cannot write {output}: File too large" in run.communicate()[1]
        assert run.returncode == 1


def test_many_calls_from_threads_agree_and_leak_nothing(digits, tmp_path, hostile_model):
    refused, me = hostile_model("Nope"), psutil.Process()

    def work(number):
        with pytest.raises(qnnconv.UnsupportedModel):
            qnnconv.convert(refused, tmp_path / "refused.bin")
        qnnconv.convert(digits, binary := tmp_path / f"{number}.bin", cache=number % 2 == 0, verify=number % 4 == 0)
        return binary.read_bytes(), qnnconv.run(binary, tmp_path / "digits_inputs.npz")["logits"].argmax()

    def held():
        gc.collect()
        graphs = sum(type(each) is Graph for each in gc.get_objects())
        return me.num_fds(), len(me.children()), threading.active_count(), graphs

    first, before = work(0), held()
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(work, range(1, 7))) == {first}
    assert first[1] == 7
    assert all(now <= then for now, then in zip(held(), before))


@pytest.mark.parametrize("module", ["click", "qnnconv.options", "datetime"])  # NumPy's extension imports the last
def test_ctrl_c_during_an_import_gives_no_traceback(start, module):
    script = f"""
import runpy, signal, sys
sys.addaudithook(lambda event, about: event == "import" and about[0] == {module!r} and signal.raise_signal(2))
runpy.run_module("qnnconv", run_name="__main__")
"""
    with start("-c", script, "digits.onnx", "-o", "a.bin") as run:
        assert run.communicate()[1].strip().endswith("Aborted!")
        assert run.returncode == 1


def test_a_child_ignores_ctrl_c_from_its_first_moment():
    with start_child([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as child:
        child.send_signal(signal.SIGINT)
        child.communicate(b"\n")
    assert child.returncode == 0


# The reference is inside ONNX Runtime, over and over, while the conversion is refused and the process ends.
BUSY_REFERENCE = """
import sys, time
from qnnconv.checking import subject
cases = subject.Subject.cases
def busy(self, samples):
    end = time.monotonic() + {seconds}
    while time.monotonic() < end:
        found = cases(self, samples)
    print("finished")
    return found
subject.Subject.cases = busy
"""
ENDINGS = {
    "command": (600, "from qnnconv.__main__ import main; main()"),
    "api": (2, "import qnnconv; qnnconv.convert(sys.argv[1], sys.argv[3])"),
}


@pytest.mark.parametrize("caller", ENDINGS)
def test_a_refusal_ends_cleanly_while_the_reference_still_runs(tmp_path, caller):
    onnx.save(make_model("y = Mul(x, huge)", {"x": [1, 2]}, huge=2**40), model := tmp_path / "m.onnx")
    seconds, ending = ENDINGS[caller]
    code = BUSY_REFERENCE.format(seconds=seconds) + ending
    done = subprocess.run([sys.executable, "-c", code, model, "-o", tmp_path / "m.bin"], capture_output=True, text=True)
    assert done.returncode == 1
    assert "32 bits" in done.stderr
    assert ("finished" in done.stdout) == (caller == "api")
