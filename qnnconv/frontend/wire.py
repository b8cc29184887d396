"""Parsing a model file while leaving its large weights on disk, as if they were external data in that file."""

import mmap
from collections.abc import Iterator
from typing import Any

from google.protobuf.message import DecodeError

from qnnconv.frontend.proto import pb

LARGE = 2**16  # bytes
_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9  # field numbers in ModelProto, GraphProto and TensorProto
_VARINT, _FIXED64, _SIZED, _FIXED32 = 0, 1, 2, 5


def parse_without_weights(content: mmap.mmap, file_name: str) -> "pb.ModelProto":
    model = pb.ModelProto()
    for graph in _large_fields(model, content, range(len(content)), _GRAPH):
        for initializer in _large_fields(model.graph, content, graph, _INITIALIZER):
            tensor = model.graph.initializer.add()
            for data in _large_fields(tensor, content, initializer, _RAW_DATA):
                tensor.data_location = pb.TensorProto.EXTERNAL
                for key, value in {"location": file_name, "offset": data.start, "length": len(data)}.items():
                    tensor.external_data.add(key=key, value=str(value))
    return model


def _large_fields(message: Any, content: mmap.mmap, span: range, number: int) -> Iterator[range]:
    """Where the large fields with this number lie. Protobuf parses everything between them into `message`."""
    parsed = at = span.start
    while span.stop - at > LARGE:
        start = at
        tag, at = _varint(content, at)
        kind = tag & 7
        if tag < 8 or kind not in (_VARINT, _FIXED64, _SIZED, _FIXED32):
            raise DecodeError
        size, at = _varint(content, at) if kind in (_VARINT, _SIZED) else (0, at + (8 if kind == _FIXED64 else 4))
        if kind == _SIZED:
            body, at = range(at, at + size), at + size
            if at > span.stop:
                raise DecodeError
            if tag >> 3 == number and size > LARGE:
                message.MergeFromString(content[parsed:start])
                parsed = at
                yield body
    message.MergeFromString(content[parsed : span.stop])


def _varint(content: mmap.mmap, at: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(content[at : at + 10]):
        value |= (byte & 127) << 7 * count
        if byte < 128:
            return value, at + count + 1
    raise DecodeError
