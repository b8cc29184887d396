"""Opening a model, and saying what a file is when it is not one."""

import mmap
import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from google.protobuf.message import DecodeError

from qnnconv.errors import QnnconvError
from qnnconv.frontend.proto import pb
from qnnconv.frontend.wire import parse_without_weights
from qnnconv.options import ModelSource

OLDEST_OPSET, NEWEST_OPSET = 7, 29

_EXPORT = "Export the model to ONNX first"
_SIGNATURES = {
    b"version https://git-lfs": "a Git LFS pointer, not the model itself. Run `git lfs pull`",
    b"<!doctype html": "an HTML web page, probably saved by a failed download",
    b"<html": "an HTML web page, probably saved by a failed download",
    b"pk\x03\x04": f"a zip archive, such as a PyTorch or Keras checkpoint. {_EXPORT}",
    b"\x80\x02": f"a Python pickle, such as an old PyTorch checkpoint. {_EXPORT}",
    b"\x1f\x8b": "a gzip archive. Unpack it first",
    b"gguf": f"a GGUF file. {_EXPORT}",
    b"\x89hdf": f"an HDF5 file, such as a Keras checkpoint. {_EXPORT}",
}
_LATER_SIGNATURES = {
    (4, b"TFL3"): f"a TensorFlow Lite model. {_EXPORT}",
    (4, b"ORTM"): "in ONNX Runtime's .ort format. Convert the .onnx file that it was made from",
    (8, b'{"'): f"a safetensors file, which holds weights but no graph. {_EXPORT}",
}


class Model(NamedTuple):
    """An ONNX model whose large weights are still on disk. Nothing changes it."""

    proto: "pb.ModelProto"
    path: Path | None  # None when it was given in memory


def read_model(source: "ModelSource | Model") -> Model:
    if isinstance(source, Model):
        return source
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    proto = source if path is None else _parse(path)
    if not isinstance(proto, pb.ModelProto):
        raise QnnconvError(f"a model is a path or an onnx.ModelProto, not {type(source).__name__}")
    if not proto.graph.output or not proto.opset_import:
        lacks = "no graph outputs" if proto.opset_import else "no opset"
        raise QnnconvError(f"{path or 'the model'} is incomplete, cut off or not ONNX: it has {lacks}")
    opset = opsets_of(proto.opset_import).get("", OLDEST_OPSET)
    if opset > NEWEST_OPSET:
        raise QnnconvError(f"the model uses opset {opset}, but the newest known is {NEWEST_OPSET}. Export for that one")
    return Model(proto, path)


def opsets_of(imports: Iterable["pb.OperatorSetIdProto"]) -> dict[str, int]:
    return {standard_domain(each.domain): each.version for each in imports}


def standard_domain(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


def _parse(path: Path) -> "pb.ModelProto":
    if not path.is_file():
        raise QnnconvError(f"{path} is not a file" if path.exists() else f"{path} does not exist")
    if not path.stat().st_size:
        raise QnnconvError(f"{path} is empty")
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        try:
            return parse_without_weights(content, path.name)
        except DecodeError as error:
            raise QnnconvError(f"{path} is {_diagnose(content[:256], str(error))}") from None


def _diagnose(head: bytes, complaint: str) -> str:
    for signature, meaning in _SIGNATURES.items():
        if head.removeprefix(b"\xef\xbb\xbf").lstrip().lower().startswith(signature):
            return meaning
    for (offset, signature), meaning in _LATER_SIGNATURES.items():
        if head.startswith(signature, offset):
            return meaning
    if "depth" in complaint.lower():
        return "nested too deeply for protobuf, which stops at about 30 levels of subgraphs"
    if head.startswith(b"\x08"):  # the IR version, with which ONNX files begin
        return "a truncated or damaged ONNX file. Download or export it again"
    return "not an ONNX model"
