"""ONNX's protobuf classes without `import onnx`, which takes longer than converting a small model does."""

import importlib.util
import sys
from pathlib import Path
from typing import TYPE_CHECKING

__all__ = ["pb"]

_file = Path(importlib.util.find_spec("onnx").origin).with_name("onnx_ml_pb2.py")  # type: ignore[arg-type, union-attr]
if TYPE_CHECKING or "onnx" in sys.modules or not _file.is_file():
    from onnx import onnx_ml_pb2 as pb
else:
    _spec = importlib.util.spec_from_file_location("onnx.onnx_ml_pb2", _file)
    pb = importlib.util.module_from_spec(_spec)
    _spec.loader.exec_module(pb)  # protobuf gives a later `import onnx` these same classes
