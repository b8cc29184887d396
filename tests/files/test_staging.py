"""Outputs never cost the user a file: not an input, not an earlier output, and not its privacy."""

import errno
import os
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from support import make_model, normal

import qnnconv
from qnnconv.files.staging import StagedFiles

posix = pytest.mark.skipif(sys.platform == "win32", reason="POSIX modes, links and signals")


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    inputs = {"x": normal(2, 8), "b": normal(8)}
    onnx.save(make_model("y = Add(x, b)", inputs), "m.onnx")
    np.save("b.npy", inputs["b"])
    np.savez("in.npz", **inputs)
    (tmp_path / "jobs.toml").write_text('[[job]]\nmodel = "m.onnx"\nconstants = { b = "b.npy" }')
    return tmp_path


def contents(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    "command",
    [
        "m.onnx -o m.bin --constant b=b.npy --dump-graph b.npy",
        "m.onnx -o m.bin --constant b=b.npy --report ./b.npy",
        "combine m.onnx -o link.bin --constant b=b.npy",
        "batch jobs.toml -o . --junit b.npy",
    ],
)
def test_no_output_replaces_the_file_of_a_constant(here, cli, command):
    os.link("b.npy", "link.bin")
    before = contents(here)
    assert "would overwrite" in cli(*command.split()).output
    assert contents(here) == before


def test_a_job_whose_model_is_missing_still_guards_its_other_files(here, cli):
    (here / "m.onnx").unlink()
    assert "would overwrite" in cli("batch", "jobs.toml", "-o", "out", "--junit", "b.npy").output


@posix
def test_a_replaced_output_keeps_its_mode_and_shares_it_with_its_companions(here):
    for name in ("out.onnx", "report.json"):
        (here / name).touch(0o600)
    qnnconv.convert("m.onnx", "out.onnx", embed=False, report="report.json", verify=False)
    assert {(here / name).stat().st_mode & 0o777 for name in ("out.onnx", "out_qnn.bin", "report.json")} == {0o600}


WRITERS = [
    "m.onnx -o {}",
    "m.onnx -o m.bin --report {}",
    "combine m.onnx -o {}",
    "run m.bin --inputs in.npz -o {}",
    "batch jobs.toml -o out --junit {}",
]


@pytest.mark.parametrize("command", WRITERS)
def test_the_name_of_a_folder_is_not_taken_for_a_file(here, cli, command):
    assert "names a folder" in cli(*command.format("newdir/").split()).output
    assert not (here / "newdir").exists()


@posix
@pytest.mark.parametrize("name", ["loop", "loop/inside.bin"])
@pytest.mark.parametrize("command", [*WRITERS, "batch jobs.toml -o {}", "{} -o m.bin", "m.onnx -o m.bin --inputs {}"])
def test_a_loop_of_links_gets_a_plain_error(here, cli, command, name):
    (here / "loop").symlink_to("loop")
    result = cli(*command.format(name).split())
    assert result.exit_code == 1
    assert "Error: " in result.output and "loop" in result.output


@posix
def test_external_data_in_a_loop_of_links_gets_a_plain_error(here, cli):
    model = make_model("y = MatMul(x, w)", {"x": normal(1, 32)}, w=normal(32, 32))
    onnx.save(model, "m.onnx", save_as_external_data=True, location="loop")
    (here / "loop").unlink()
    (here / "loop").symlink_to("loop")
    assert "loop of symbolic links" in cli("m.onnx", "-o", "m.bin").output


@pytest.fixture
def earlier(tmp_path):
    for name in ("first", ".second", "obsolete"):
        (tmp_path / name).write_text("earlier")
    return contents(tmp_path)


@pytest.mark.parametrize("error", [OSError(errno.EIO, "a bad disk"), KeyboardInterrupt()], ids=repr)
@pytest.mark.parametrize("failing", ["first", "new", ".second"])
def test_earlier_files_come_back_if_a_move_fails(tmp_path, earlier, monkeypatch, failing, error):
    def move(draft, place):
        if place.name == failing:
            raise error
        os.rename(draft, place)  # noqa: PTH104

    monkeypatch.setattr(shutil, "move", move)
    with pytest.raises(type(error)), StagedFiles() as staged:
        for name in ("first", "new", ".second"):
            staged.add(tmp_path / name).write_text("later")
        staged.remove([tmp_path / "obsolete"])
    assert contents(tmp_path) == earlier


@posix
def test_earlier_files_come_back_if_the_process_is_killed_midway(tmp_path, earlier, eventually):
    script = """
import os, pathlib, shutil
from qnnconv.files.staging import StagedFiles
shutil.move = lambda draft, place: os.rename(draft, place) if place.name == "first" else os.kill(os.getpid(), 9)
with StagedFiles() as staged:
    staged.add("first").write_text("later")
    staged.add(".second").write_text("later")
    staged.remove([pathlib.Path("obsolete")])
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode == -9
    eventually(lambda: contents(tmp_path) == earlier)
