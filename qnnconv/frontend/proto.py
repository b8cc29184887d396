"""ONNX's protobuf classes without `import onnx`, which takes longer than converting a small model does."""

import importlib.util
import sys
from pathlib import Path
from typing import TYPE_CHECKING

__all__ = ["pb"]

if TYPE_CHECKING:
    from onnx import onnx_ml_pb2 as pb
else:
    _file = Path(importlib.util.find_spec("onnx").origin).with_name("onnx_ml_pb2.py")
    _spec = importlib.util.spec_from_file_location("onnx.onnx_ml_pb2", _file)
    if (pb := sys.modules.get(_spec.name)) is None:
        pb = importlib.util.module_from_spec(_spec)
        _spec.loader.exec_module(pb)  # protobuf gives a later `import onnx` these same classes
