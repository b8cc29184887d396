"""The manifest and the CI jobs in docs/guides/ci.md."""

import fnmatch
import itertools
import json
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


def bash(script, folder, variables):
    functions = 'pip() { :; }; qnnconv() { "$0" -m qnnconv "$@"; }\n'
    subprocess.run(
        ["bash", "-ec", functions + script, sys.executable], cwd=folder, env=os.environ | variables, check=True
    )


def write_manifest(folder, model, names):
    (folder / "models").mkdir(parents=True)
    tables = (f"[[job]]\nname = '{name}'\nmodel = '{model}'\nverify = false\n" for name in names)
    (folder / "models/jobs.toml").write_text("".join(tables))


class GitHub:
    """Plays the workflow. As GitHub's manual says, a cache is never overwritten, and a pull request finds its own
    caches before those of main."""

    def __init__(self, home, model):
        self.jobs = pytest.importorskip("yaml").safe_load(blocks("yaml")[0])["jobs"]
        self.folders = (home / str(number) for number in itertools.count())
        self.model = model
        self.caches = {"push": {}, "pull_request": {}}

    def play(self, event, sha, base, names):
        """Gives the summaries of all shards."""
        self.event, self.artifacts, summaries = event, {}, ""
        for job in filter(self.applies, self.jobs.values()):
            for shard in job.get("strategy", {"matrix": {"shard": [0]}})["matrix"]["shard"]:
                write_manifest(folder := next(self.folders), self.model, names)
                (folder / "summary").touch()
                values = {"matrix.shard": str(shard), "github.sha": sha, "!cancelled()": ""}
                values["github.event.pull_request.base.sha || github.event.before"] = base
                self.run(json.loads(re.sub(r"\$\{\{ (.*?) }}", lambda m, v=values: v[m[1]], json.dumps(job))), folder)
                summaries += (folder / "summary").read_text()
        return summaries

    def applies(self, part):
        return part.get("if") != "github.event_name == 'push'" or self.event == "push"

    def run(self, job, folder):
        for step in filter(self.applies, job["steps"]):
            action, given = step.get("uses", "").partition("@")[0].removeprefix("actions/"), step.get("with", {})
            if "run" in step:
                bash(step["run"], folder, job["env"] | {"GITHUB_STEP_SUMMARY": "summary"})
            if action in ("cache", "cache/restore"):
                self.restore(given, folder)
            if action in ("cache", "cache/save"):  # each job has a folder of its own, which is read only later
                self.caches[self.event].setdefault(given["key"], folder / given["path"])
            if action == "upload-artifact":
                self.artifacts[given["name"]] = list(folder.glob(given["path"]))
            if action == "download-artifact":
                (folder / given["path"]).mkdir()
                for name in fnmatch.filter(self.artifacts, given["pattern"]):
                    for file in self.artifacts[name]:
                        shutil.copy(file, folder / given["path"])

    def restore(self, given, folder):
        for scope in (self.event, "push"):
            for prefix in (given["key"], given["restore-keys"]):
                if found := [
                    path for key, path in self.caches[scope].items() if key.startswith(prefix) and path.exists()
                ]:
                    shutil.copytree(found[-1], folder / given["path"])
                    return


@pytest.mark.skipif(sys.platform == "win32", reason="they are bash scripts")
def test_a_pull_request_is_compared_with_the_newest_baseline_in_whichever_shard(digits, tmp_path):
    github = GitHub(tmp_path, digits)
    assert github.play("push", "main1", "none", "ab").count("size +0.0%") == 0
    assert github.play("pull_request", "pr1", "main1", "ba").count("size +0.0%") == 2
    github.play("push", "main2", "main1", "abc")
    assert github.play("pull_request", "pr2", "main2", "abc").count("size +0.0%") == 3


@pytest.mark.skipif(sys.platform == "win32", reason="they are bash scripts")
def test_the_commands_of_the_gitlab_job_run(digits, tmp_path):
    write_manifest(tmp_path, digits, "ab")
    script = pytest.importorskip("yaml").safe_load(blocks("yaml")[1])["convert"]["script"]
    bash("\n".join(script), tmp_path, {"CI_NODE_INDEX": "1", "CI_NODE_TOTAL": "2"})
    assert "1 of 1 jobs passed" in (tmp_path / "build/summary-1of2.md").read_text()
