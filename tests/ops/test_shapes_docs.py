import re
import shlex
import shutil
from pathlib import Path

from click.testing import CliRunner
from support import normal

import qnnconv
from qnnconv.cli import commands

ROOT = Path(__file__).parents[2]
EXAMPLES = dict(re.findall(r"```(sh|python)\n(.*?)```", (ROOT / "docs/shapes-and-types.md").read_text("utf-8"), re.S))


def test_cutting_the_sample(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "models", tmp_path / "models")
    monkeypatch.chdir(tmp_path)
    done = CliRunner().invoke(commands, shlex.split(EXAMPLES["sh"])[1:])
    assert done.exit_code == 0, done.output
    assert list(qnnconv.run("stem.bin", {"image": normal(1, 1, 8, 8)})) == ["/2/Relu_output_0"]


def test_the_moving_window(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(EXAMPLES["python"], {})
    assert capsys.readouterr().out == EXAMPLES["python"].rpartition("# ")[2]
