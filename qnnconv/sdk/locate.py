"""Finding the SDK's libraries."""

import importlib.util
import os
import platform
import sys
import sysconfig
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from qnnconv.errors import SdkError
from qnnconv.sdk.messages import IN_A_CONTAINER

# Where Qualcomm's own download keeps each platform's libraries, under lib/.
_PLATFORM_FOLDERS = {
    "linux-x86_64": "x86_64-linux-clang",
    "linux-aarch64": "aarch64-*-linux-gcc*",
    "win-amd64": "x86_64-windows-msvc",
    "win-arm64ec": "arm64x-windows-msvc",
    "win-arm64": "aarch64-windows-msvc",
}


class Sdk(NamedTuple):
    folder: Path

    def library(self, name: str) -> Path:
        return self.folder / (f"{name}.dll" if sys.platform == "win32" else f"lib{name}.so")

    def environment(self, base: Mapping[str, str] = os.environ) -> dict[str, str]:
        """For a process that loads it. The backend opens more libraries by name, on the CPU and on the NPU."""
        places = [self.folder, *sorted(self.folder.parent.glob("hexagon-v*/unsigned"))]  # the wheel's, the download's
        skeletons = [place for place in places if any(place.glob("libQnnHtpV*Skel.so"))]
        search_path = "PATH" if sys.platform == "win32" else "LD_LIBRARY_PATH"
        variables = dict(base)
        # Ours come first: a board may have another release's libraries, which do not work with these.
        for name, separator, folders in (
            (search_path, os.pathsep, [self.folder]),
            ("ADSP_LIBRARY_PATH", ";", skeletons),
        ):
            if folders:
                variables[name] = separator.join(filter(None, [*map(str, folders), variables.get(name)]))
        return variables


def find_sdk(chosen: str | os.PathLike[str] | None = None) -> Sdk:
    """The SDK in `chosen`, else in QNN_SDK_ROOT, else in the onnxruntime-qnn wheel."""
    host = _host()
    if host not in _PLATFORM_FOLDERS:
        raise SdkError(
            f"Qualcomm's SDK has no build for {host}. "
            f"Convert on Linux or Windows, or {IN_A_CONTAINER}; `qnnconv check` works anywhere"
        )
    given = chosen or os.environ.get("QNN_SDK_ROOT")
    root = Path(given).absolute() if given else _wheel_folder()
    packages = [root, root / "onnxruntime_qnn"]
    wheel_places = [*packages, *(package / "libs" / host.partition("-")[2] for package in packages)]
    for folder in [*wheel_places, *sorted(root.glob(f"lib/{_PLATFORM_FOLDERS[host]}"), reverse=True)]:
        if (sdk := Sdk(folder)).library("QnnHtp").is_file():
            return sdk
    source = "--sdk" if chosen else "QNN_SDK_ROOT" if given else "the onnxruntime-qnn wheel"
    raise SdkError(f"{root} (from {source}) is no QNN SDK: it has no {Sdk(root).library('QnnHtp').name}")


def _host() -> str:
    """Python's platform. An x64 Python on a Snapdragon reaches the NPU only through the ARM64EC libraries."""
    host = sysconfig.get_platform()
    return "win-arm64ec" if host == "win-amd64" and platform.machine().lower() == "arm64" else host


def _wheel_folder() -> Path:
    spec = importlib.util.find_spec("onnxruntime_qnn")
    if spec is None or spec.origin is None:
        raise SdkError("no QNN SDK was found. Run `pip install onnxruntime-qnn`, or name one with --sdk")
    return Path(spec.origin).parent
