"""The manifest and the CI jobs in docs/guides/ci.md."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import qnnconv

ROOT = Path(__file__).parents[2]


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs/guides/ci.md").read_text(encoding="utf-8"), re.DOTALL)


def test_the_manifest_passes(tmp_path):
    shutil.copytree(
        ROOT / "models", tmp_path / "models", ignore=lambda _, names: [n for n in names if "digits" not in n]
    )
    (tmp_path / "jobs.toml").write_text(*blocks("toml"))
    assert [outcome.problems for outcome in qnnconv.batch(tmp_path / "jobs.toml", tmp_path / "build")] == [[]] * 6


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint")
def test_actionlint_accepts_the_workflow():
    subprocess.run(["actionlint", "-"], input=blocks("yaml")[0], text=True, check=True)


@pytest.mark.skipif(sys.platform == "win32", reason="they are bash scripts")
def test_the_commands_of_both_ci_jobs_run(digits, tmp_path):
    github, gitlab = map(pytest.importorskip("yaml").safe_load, blocks("yaml"))
    steps = [step["run"] for step in github["jobs"]["convert"]["steps"] if "run" in step]
    (tmp_path / "models").mkdir()
    (tmp_path / "models/jobs.toml").write_text('[[job]]\nmodel = "../digits.onnx"')
    variables = {"SHARD": "1", "GITHUB_STEP_SUMMARY": "summary", "CI_NODE_INDEX": "1", "CI_NODE_TOTAL": "2"}
    commands = ['pip() { :; }; qnnconv() { "$0" -m qnnconv "$@"; }', *steps, *steps, *gitlab["convert"]["script"]]
    script = ["bash", "-ec", "\n".join(commands), sys.executable]
    subprocess.run(script, cwd=tmp_path, env=os.environ | variables, check=True)
    first, second = (tmp_path / "summary").read_text().split("###")[1:]
    assert "1 of 1 jobs passed" in first
    assert "size +0.0%" in second
