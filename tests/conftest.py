import contextlib
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # before anything imports ONNX Runtime

import onnx
import psutil
import pytest
from click.testing import CliRunner
from support import make_model, normal

from qnnconv.cli import commands

MODELS = Path(__file__).parents[1] / "models"


@pytest.fixture
def digits(tmp_path):
    """A copy of the sample model, with its inputs beside it."""
    for file in MODELS.glob("digits*"):
        shutil.copy(file, tmp_path)
    return tmp_path / "digits.onnx"


@pytest.fixture
def cli():
    return lambda *arguments: CliRunner().invoke(commands, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def hostile_name():
    return "<img src=x onerror=alert(1)>]]>&amp;`|\n# [a](b) @all \x1b[31m\x07\u202e"


@pytest.fixture
def hostile_model(tmp_path, hostile_name):
    """Saves a model of one op, whose node and output have that name."""

    def save(op):
        model = make_model(f"y = {op}(x)", {"x": normal(1, 8)})
        model.graph.node[0].name = model.graph.node[0].output[0] = model.graph.output[0].name = hostile_name
        onnx.save(model, path := tmp_path / f"{op}.onnx")
        return path

    return save


@pytest.fixture
def installed(request):
    """Gives a folder that holds one release of a package, fetched once."""

    def install(requirement):
        folder = request.config.cache.mkdir("installed") / requirement.replace("==", "-")
        if not folder.exists():
            draft = folder.with_name(f"{folder.name}-{os.getpid()}")  # other workers may be fetching it too
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", draft]
            subprocess.run([*pip, requirement], check=True)
            with contextlib.suppress(OSError):
                draft.rename(folder)
            shutil.rmtree(draft, ignore_errors=True)
        return folder

    return install


@pytest.fixture
def eventually():
    """Waits for a condition, and gives its value."""

    def wait(condition):
        deadline = time.monotonic() + 120
        while time.monotonic() < deadline:
            with contextlib.suppress(psutil.NoSuchProcess, FileNotFoundError):  # gone while it was looked at
                if value := condition():
                    return value
            time.sleep(0.02)
        pytest.fail("it never happened")

    return wait


@pytest.fixture(autouse=True)
def private_environment(tmp_path_factory, monkeypatch):
    """Tests use the wheel's SDK, never use the user's cache, and verify the graph after each stage."""
    monkeypatch.delenv("QNN_SDK_ROOT", raising=False)
    monkeypatch.setenv("QNNCONV_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setenv("QNNCONV_VERIFY_GRAPHS", "1")
