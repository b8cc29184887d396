"""Convert ONNX models to QNN context binaries for Qualcomm's Hexagon NPU."""

import importlib

__version__ = "0.1.0"

TYPE_CHECKING = False  # importing typing takes 10 ms, during which the command line could not yet handle Ctrl-C
if TYPE_CHECKING:
    from typing import Any

    from qnnconv.api import check, compare, convert, inspect, ops, profile, run, socs
    from qnnconv.errors import Obstacle, QnnconvError, SdkError, UnsupportedModel, UsageError
    from qnnconv.jobs.running import batch
    from qnnconv.llm.bundle import convert_llm
    from qnnconv.llm.generator import Generator
    from qnnconv.outputs.combine import Variant, combine
    from qnnconv.outputs.result import Result
    from qnnconv.sdk.runtime import Session

__all__ = [
    "Generator", "Obstacle", "QnnconvError", "Result", "SdkError", "Session", "UnsupportedModel", "UsageError",
    "Variant", "__version__",
    "batch", "check", "combine", "compare", "convert", "convert_llm", "inspect", "ops", "profile", "run", "socs",
]  # fmt: skip

# Searched in order on first use, so that importing the package costs nothing.
_HOMES = (
    "errors",
    "api",
    "outputs.result",
    "sdk.runtime",
    "jobs.running",
    "outputs.combine",
    "llm.generator",
    "llm.bundle",
)


def __getattr__(name: str) -> "Any":
    for home in _HOMES if name in __all__ else ():
        if hasattr(module := importlib.import_module(f"qnnconv.{home}"), name):
            return getattr(module, name)
    raise AttributeError(f"module 'qnnconv' has no attribute {name!r}")
