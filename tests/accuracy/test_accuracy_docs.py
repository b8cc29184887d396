import re
import shlex
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

from qnnconv.cli import commands

ROOT = Path(__file__).parents[2]
EXAMPLES = re.findall(r"```(sh|python)\n(.*?)```", (ROOT / "docs/accuracy.md").read_text("utf-8"), re.DOTALL)


@pytest.mark.parametrize(("language", "code"), EXAMPLES)
def test_example_runs(language, code, tmp_path, monkeypatch, capsys):
    shutil.copytree(ROOT / "models", tmp_path / "models")
    monkeypatch.chdir(tmp_path)
    if language == "python":
        exec(code, {})
        assert capsys.readouterr().out.endswith(" None\n")
    else:
        done = CliRunner().invoke(commands, shlex.split(code)[1:])
        assert done.exit_code == 0, done.output
