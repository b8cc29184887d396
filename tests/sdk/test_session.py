import gc
import os
import random
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from click.testing import CliRunner
from support import make_model, normal
from support.forks import forked_map

import qnnconv
from qnnconv.cli import commands
from qnnconv.graph import Graph
from qnnconv.graph.types import FLOAT16, INT32
from qnnconv.sdk.chips import find_soc
from qnnconv.sdk.compiler import compile_graphs
from qnnconv.sdk.toolchain import Toolchain

X = normal(4, 64)


@pytest.fixture(scope="module")
def binary(tmp_path_factory):
    path = tmp_path_factory.mktemp("session") / "model.bin"
    qnnconv.convert(make_model("y = Relu(x)", {"x": X}), path, cache=False)
    return path


def test_threads_get_their_own_results(binary):
    with qnnconv.Session(binary) as session, ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda n: session.run({"x": np.full_like(X, n)})["y"], range(40)))
    np.testing.assert_allclose(results, [np.full_like(X, n) for n in range(40)], 1e-3)


def test_an_input_can_be_written_in_place(binary):
    with qnnconv.Session(binary) as session:
        buffer = session.input_buffer(session.info.graph().inputs[0])
        buffer[...] = X
        np.testing.assert_allclose(session.run({"x": buffer})["y"], X.clip(0), atol=2e-3)


def test_nothing_is_left_behind_even_without_close(binary):
    def held():
        gc.collect()
        return len(psutil.Process().children()), psutil.Process().num_fds()

    before = held()
    qnnconv.Session(binary).run({"x": X})
    with qnnconv.Session(binary) as closed:
        closed.run({"x": X})
    assert held() == before
    with pytest.raises(qnnconv.QnnconvError, match="closed"):
        closed.run({"x": X})


def test_a_session_outlives_an_index_that_aborts_the_run(tmp_path):
    graph = Graph()  # built by hand, as other tools' binaries do not guard their indices
    rows = graph.constant(X, FLOAT16).apply("Gather", graph.add_input("at", (1,), INT32), axis=0)
    rows.name, graph.outputs = "y", [rows]
    compile_graphs([graph], find_soc("SM8550"), None, Toolchain(), tmp_path / "raw.bin")
    with qnnconv.Session(tmp_path / "raw.bin") as session:
        with pytest.raises(qnnconv.SdkError, match="index out of range"):
            session.run({"at": np.array([400000])})
        np.testing.assert_array_equal(session.run({"at": np.array([2])})["y"], X[2:3].astype(np.float16))


@pytest.mark.parametrize("damage", ["empty", "text", "noise", "head", "half", "folder", "missing"])
def test_what_is_no_binary_gets_a_plain_error(binary, tmp_path, damage):
    whole, path = binary.read_bytes(), tmp_path / "bad.bin"
    contents = {"empty": b"", "text": b"hello\n", "noise": random.Random(0).randbytes(9000), "head": whole[:60]}
    if damage == "folder":
        path.mkdir()
    elif damage != "missing":
        path.write_bytes(contents.get(damage, whole[: len(whole) // 2]))
    np.savez(tmp_path / "in.npz", x=X)
    run = ["run", str(path), "--inputs", str(tmp_path / "in.npz"), "-o", str(tmp_path / "out.npz")]
    for arguments in (run, ["inspect", str(path)]):
        result = CliRunner().invoke(commands, arguments)
        assert result.exit_code == 1 and "Error: " in result.output and "bad.bin" in result.output
    assert not (tmp_path / "out.npz").exists()


@pytest.mark.skipif(sys.platform == "win32", reason="it has no fork")
@pytest.mark.parametrize("in_place", [False, True])
def test_forked_processes_get_their_own_results(binary, in_place):
    with qnnconv.Session(binary) as session:
        buffer = session.input_buffer(session.info.graph().inputs[0])
        buffer[...] = X

        def run(number):
            x = buffer if in_place else np.empty_like(X)
            x[...] = number
            return session.run({"x": x})["y"]

        results = forked_map(run, range(64), 3)
        np.testing.assert_allclose(results, [np.full_like(X, n) for n in range(64)], 1e-3)
        np.testing.assert_allclose(session.run({"x": buffer})["y"], X.clip(0), atol=2e-3)


@pytest.mark.skipif(sys.platform == "win32", reason="it has no fork")
def test_a_fork_never_runs_another_binary_than_its_parents(binary, tmp_path):
    with qnnconv.Session(shutil.copy(binary, tmp_path / "a.bin")) as session:
        qnnconv.convert(make_model("y = Neg(x)", {"x": X}), tmp_path / "a.bin", verify=False)
        with pytest.raises(qnnconv.QnnconvError, match="has changed"):
            forked_map(session.run, [{"x": X}], 1)


def test_a_full_temporary_folder_is_named(tmp_path):
    mount = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=64k none "$TMPDIR" && exec "$@"', "sh"]
    (small := tmp_path / "small").mkdir()
    settings = {"cwd": tmp_path, "env": os.environ | {"TMPDIR": str(small)}, "capture_output": True, "text": True}
    if not shutil.which("unshare") or subprocess.run([*mount, "true"], **settings).returncode:
        pytest.skip("needs to mount a small file system")
    np.savez(tmp_path / "in.npz", x=(x := normal(256, 256)))
    qnnconv.convert(make_model("y = Relu(x)", {"x": x}), tmp_path / "a.bin", verify=False)
    command = [sys.executable, "-m", "qnnconv", "run", "a.bin", "--inputs", "in.npz", "-o", "out.npz"]
    result = subprocess.run([*mount, *command], **settings)
    assert result.returncode == 1 and "Set TMPDIR" in result.stderr
