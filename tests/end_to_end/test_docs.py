"""The manual's examples run, in order, from a copy of the checkout's models."""

import inspect
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from qnnconv.pipeline import STAGES

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*/*.md"))]
# Their examples need a package, a model or the test helpers, which their own tests set up.
TESTED_ELSEWHERE = ("writing-a-builder.md", "writing-a-rule.md", "llm.md", "cpu-fallback.md")


def examples(page):
    return re.findall(r"```(sh|python)\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if examples(p) and p.name not in TESTED_ELSEWHERE], ids=lambda p: p.name
)
def test_examples_run(page, tmp_path):
    shutil.copytree(ROOT / "models", tmp_path / "models")
    shutil.copy(ROOT / "models/digits.onnx", tmp_path / "model.onnx")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for language, code in examples(page):
        command = ["bash", "-ec", code] if language == "sh" else [sys.executable, "-c", code]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, code + done.stderr
        for promised in re.findall(r"^print\(.*\)  # (\[.*\])$", code, re.MULTILINE):
            assert promised in done.stdout


def test_the_example_rule_passes_its_example_tests():
    names = {}
    for _, code in examples(ROOT / "docs/internals/writing-a-rule.md"):
        exec(code, names)
    fires, near_miss = (value for name, value in names.items() if name.startswith("test_"))
    fires()
    near_miss()


def test_the_readme_shows_what_a_conversion_prints(cli, tmp_path, monkeypatch):
    def without_figures(text):  # They depend on the SDK's version.
        return re.sub(r"\d[\d.,]*", "N", text)

    shutil.copytree(ROOT / "models", tmp_path / "models")
    monkeypatch.chdir(tmp_path)
    command, shown = re.search(r"\$ qnnconv (.*?)\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S).groups()
    assert without_figures(cli(*command.split()).stdout) == without_figures(shown)


def test_the_readme_links_to_every_page():
    linked = set(re.findall(r"\]\((docs/[^)#]*)", (ROOT / "README.md").read_text("utf-8")))
    assert linked == {page.relative_to(ROOT).as_posix() for page in ROOT.glob("docs/**/*.md")}


def test_the_list_of_passes_has_the_stages_in_order_and_names_modules_that_exist():
    _, *sections = (ROOT / "docs/internals/passes.md").read_text("utf-8").split("\n## ")
    for stage, section in zip(STAGES, sections, strict=True):
        assert f"`{stage.__name__}`" in section.splitlines()[0]
        modules = set(re.findall(r"`(\w+\.py)`", section))
        assert modules <= {file.name for file in Path(inspect.getfile(stage)).parent.iterdir()}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], anchor
