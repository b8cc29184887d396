"""Finding the SDK's libraries."""

import importlib.util
import os
import sys
import sysconfig
from pathlib import Path
from typing import NamedTuple

from qnnconv.errors import SdkError

# Where Qualcomm's own download keeps each platform's libraries, under lib/.
_PLATFORM_FOLDERS = {
    "linux-x86_64": "x86_64-linux-clang",
    "linux-aarch64": "aarch64-*-linux-gcc*",
    "win-amd64": "x86_64-windows-msvc",
    "win-arm64": "aarch64-windows-msvc",
}


class Sdk(NamedTuple):
    folder: Path

    def library(self, name: str) -> Path:
        return self.folder / (f"{name}.dll" if sys.platform == "win32" else f"lib{name}.so")


def find_sdk(chosen: str | os.PathLike[str] | None = None) -> Sdk:
    """The SDK in `chosen`, else in QNN_SDK_ROOT, else in the onnxruntime-qnn wheel."""
    platform = _PLATFORM_FOLDERS.get(sysconfig.get_platform())
    if platform is None:
        raise SdkError(
            f"Qualcomm's SDK has no build for {sysconfig.get_platform()}. "
            "Convert on Linux or Windows, or in a Linux container; `qnnconv check` works anywhere"
        )
    given = chosen or os.environ.get("QNN_SDK_ROOT")
    root = Path(given).absolute() if given else _wheel_folder()
    wheel_places = [root, root / "onnxruntime_qnn", root / "libs" / sysconfig.get_platform().partition("-")[2]]
    for folder in [*wheel_places, *sorted(root.glob(f"lib/{platform}"), reverse=True)]:
        if (sdk := Sdk(folder)).library("QnnHtp").is_file():
            return sdk
    source = "--sdk" if chosen else "QNN_SDK_ROOT" if given else "the onnxruntime-qnn wheel"
    raise SdkError(f"{root} (from {source}) is no QNN SDK: it has no {Sdk(root).library('QnnHtp').name}")


def _wheel_folder() -> Path:
    spec = importlib.util.find_spec("onnxruntime_qnn")
    if spec is None or spec.origin is None:
        raise SdkError("no QNN SDK was found. Run `pip install onnxruntime-qnn`, or name one with --sdk")
    return Path(spec.origin).parent
