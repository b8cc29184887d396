import gc
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from click.testing import CliRunner
from support import make_model, normal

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
