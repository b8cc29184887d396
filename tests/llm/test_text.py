"""The tokenizer with old and new releases of its library, chat templates, and life without the `llm` extra."""

import json
import os
import subprocess
import sys

import pytest

from qnnconv.llm.text import render_chat

# It prints what a tokenizer makes of a prompt, and of each way of cutting a text into a prompt and an answer.
TOKENIZE = """
import json, pathlib, sys, tokenizers
from qnnconv.llm.text import Tokenizer
found = []
for path in sys.argv[1:]:
    tokenizer = Tokenizer(pathlib.Path(path))
    for prompt, answer in [("Once", " upon"), ("A caf\\u00e9", " in \\u6771\\u4eac \\U0001f600!"), ("", "Hi there")]:
        given, added = tokenizer.encode(prompt), tokenizer.encode(answer, add_special_tokens=False)
        found.append([answer, given, added, list(tokenizer.stream(given, added))])
print(json.dumps([tokenizers.__version__, found]))
"""


def python(script, *arguments, before=None):
    path = os.pathsep.join(map(str, filter(None, [before, os.environ.get("PYTHONPATH")])))
    command = [sys.executable, "-c", script, *arguments]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_tokenizers_0_22_gives_the_same_tokens_and_text(exports, installed, tmp_path):
    files = sorted(exports.rglob("tokenizer.json"))
    cutting = {"truncation": {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}}
    (tmp_path / "cutting.json").write_text(json.dumps(json.loads(files[0].read_text()) | cutting))
    files.append(tmp_path / "cutting.json")
    version, old = json.loads(python(TOKENIZE, *files, before=installed("tokenizers==0.22.0")))
    assert version == "0.22.0"
    assert old == json.loads(python(TOKENIZE, *files))[1]
    assert all("".join(pieces).strip() == answer.strip() for answer, _, _, pieces in old)


def test_without_the_extra_everything_imports_and_the_advice_needs_no_pypi_release_of_ours(exports, tmp_path):
    script = """
import sys
sys.modules["tokenizers"] = sys.modules["jinja2"] = None
from qnnconv import *
try:
    convert_llm(*sys.argv[1:])
except QnnconvError as error:
    print(error)
"""
    assert "Run: pip install jinja2 tokenizers" in python(script, exports / "llama-genai", tmp_path / "out")


@pytest.mark.parametrize(
    "template",
    [
        "{% for m in messages %}{%- generation %}{{ m.content }}{% endgeneration -%}{% endfor %}",
        "{% if tools is not none or documents is not none %}Tools{% endif %}{{ messages[0].content }}",
    ],
)
def test_templates_get_what_transformers_gives_them(template):
    assert render_chat(template, {}, [{"role": "user", "content": "Hi"}]) == "Hi"


def test_a_bundle_has_the_nearest_chips_estimate(cli, exports, tmp_path):
    options = ["--context", 32, "--chunk", 8, "--no-emulator", "--no-verify", "--estimate"]
    shown = cli("llm", exports / "llama-genai", "-o", tmp_path / "out", *options).stdout
    assert shown.count("ops not costed, on SA8255 (the nearest chip to SM8550") == 2
    (part,) = json.loads((tmp_path / "out/manifest.json").read_text())["parts"]
    assert (part["estimates"]["decode"], part["nearest_estimates"]["decode"]["soc"]) == (None, "SA8255")
