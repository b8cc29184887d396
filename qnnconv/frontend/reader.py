"""Opening a model, and saying what a file is when it is not one."""

import mmap
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from google.protobuf.message import DecodeError

from qnnconv.errors import QnnconvError
from qnnconv.frontend.proto import pb
from qnnconv.frontend.text import with_text_names
from qnnconv.frontend.topology import standard_domain
from qnnconv.frontend.wire import MAX_SUBGRAPH_DEPTH, nests_too_deeply, parse_without_weights
from qnnconv.options import ModelSource

OLDEST_OPSET, NEWEST_OPSET = 7, 29

_EXPORT = "Export the model to ONNX first"
_TEXT = "text, not a binary ONNX file. If it is a model, load it with onnx.load and save it as .onnx"
_TEXT_START = rb"(\xef\xbb\xbf)?\s*"  # a byte order mark and blank lines
# How other files start, and what to say of each. The first pattern that matches counts.
_SIGNATURES = {
    _TEXT_START + rb"version https://git-lfs": "a Git LFS pointer, not the model itself. Run `git lfs pull`",
    _TEXT_START + rb"<(!doctype )?html": "an HTML web page, probably saved by a failed download",
    rb"PK\x03\x04": f"a zip archive, such as a PyTorch or Keras checkpoint. {_EXPORT}",
    rb"\x80\x02": f"a Python pickle, such as an old PyTorch checkpoint. {_EXPORT}",
    rb"\x1f\x8b": "a gzip archive. Unpack it first",
    rb"GGUF": f"a GGUF file. {_EXPORT}",
    rb"\x89HDF": f"an HDF5 file, such as a Keras checkpoint. {_EXPORT}",
    rb".{4}TFL3": f"a TensorFlow Lite model. {_EXPORT}",
    rb".{4}ORTM": "in ONNX Runtime's .ort format. Convert the .onnx file that it was made from",
    rb'.{8}\{"': f"a safetensors file, which holds weights but no graph. {_EXPORT}",
    _TEXT_START + rb"(ir_version|<|\{)": _TEXT,
    rb"\x08": "a truncated or damaged ONNX file. Download or export it again",  # ONNX files start with the IR version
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
    proto = with_text_names(proto)
    for imports in (proto.opset_import, *(function.opset_import for function in proto.functions)):
        _require_known_opset(opsets_of(imports).get("", OLDEST_OPSET))
    if not all(info.name for info in (*proto.graph.input, *proto.graph.output)):
        raise QnnconvError(f"{path or 'the model'} is damaged: one of its inputs or outputs has no name")
    return Model(proto, path)


def opsets_of(imports: Iterable["pb.OperatorSetIdProto"]) -> dict[str, int]:
    return {standard_domain(each.domain): min(each.version, 2**31 - 1) for each in imports}


def _require_known_opset(opset: int) -> None:
    if opset > NEWEST_OPSET:
        raise QnnconvError(f"the model uses opset {opset}, but the newest known is {NEWEST_OPSET}. Export for that one")
    if opset < OLDEST_OPSET:  # broadcasting, and some 50 ops, meant something else then
        raise QnnconvError(
            f"the model uses opset {opset}, but the oldest supported is {OLDEST_OPSET}. "
            "Upgrade it with onnx.version_converter.convert_version(model, 13)"
        )


def _parse(path: Path) -> "pb.ModelProto":
    if not path.is_file():
        raise QnnconvError(f"{path} is not a file" if path.exists() else f"{path} does not exist")
    if not path.stat().st_size:
        raise QnnconvError(f"{path} is empty")
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        try:
            return parse_without_weights(content, path.name)
        except UnicodeError:
            raise QnnconvError(f"{path.name!r} has a name that is not valid Unicode. Rename the file") from None
        except DecodeError:
            raise QnnconvError(f"{path} is {_diagnose(content)}") from None


def _diagnose(content: mmap.mmap) -> str:
    if nests_too_deeply(content):
        return f"nested too deeply for protobuf, which stops at about {MAX_SUBGRAPH_DEPTH} levels of subgraphs"
    found = (meaning for pattern, meaning in _SIGNATURES.items() if re.match(pattern, content[:256], re.I | re.S))
    return next(found, "not an ONNX model")
