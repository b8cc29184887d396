"""Parsing a model file while leaving its large weights on disk, as if they were external data in that file."""

import mmap
from collections.abc import Iterator
from typing import Any

from google.protobuf.message import DecodeError

from qnnconv.frontend.proto import pb

LARGE = 2**16  # bytes
MAX_SUBGRAPH_DEPTH = 30  # protobuf stops at 100 messages, and each level takes three
_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9  # field numbers in ModelProto, GraphProto and TensorProto
_TO_SUBGRAPH = (1, 5, 6)  # a graph's nodes, their attributes, and the graphs in those
_VARINT, _FIXED64, _SIZED, _FIXED32 = 0, 1, 2, 5


def parse_without_weights(content: mmap.mmap, file_name: str) -> "pb.ModelProto":
    model = pb.ModelProto()
    for graph in _large_fields(model, content, range(len(content)), _GRAPH):
        for initializer in _large_fields(model.graph, content, graph, _INITIALIZER):
            tensor = model.graph.initializer.add()
            # Listed first: `onnx.load` leaves a data_location after the data, which would undo ours.
            for data in list(_large_fields(tensor, content, initializer, _RAW_DATA)):
                tensor.data_location = pb.TensorProto.EXTERNAL
                for key, value in {"location": file_name, "offset": data.start, "length": len(data)}.items():
                    tensor.external_data.add(key=key, value=str(value))
    return model


def nests_too_deeply(content: mmap.mmap) -> bool:
    """Protobuf gives the same error for this as for a damaged file."""
    try:
        stack = [(body, 0) for number, _, body in _sized_fields(content, range(len(content))) if number == _GRAPH]
        while stack:
            span, depth = stack.pop()
            if depth >= MAX_SUBGRAPH_DEPTH * len(_TO_SUBGRAPH):
                return True
            wanted = _TO_SUBGRAPH[depth % len(_TO_SUBGRAPH)]
            stack += ((body, depth + 1) for number, _, body in _sized_fields(content, span) if number == wanted)
    except DecodeError:
        pass
    return False


def _large_fields(message: Any, content: mmap.mmap, span: range, wanted: int) -> Iterator[range]:
    """Where the large fields with this number lie. Protobuf parses everything between them into `message`."""
    parsed = span.start
    for number, start, body in _sized_fields(content, span, LARGE):
        if number == wanted and len(body) > LARGE:
            message.MergeFromString(content[parsed:start])
            parsed = body.stop
            yield body
    message.MergeFromString(content[parsed : span.stop])


def _sized_fields(content: mmap.mmap, span: range, unread: int = 0) -> Iterator[tuple[int, int, range]]:
    """The number, start and body of each field that has a length, until only `unread` bytes are left."""
    at = span.start
    while span.stop - at > unread:
        start = at
        tag, at = _varint(content, at)
        kind = tag & 7
        if tag < 8 or kind not in (_VARINT, _FIXED64, _SIZED, _FIXED32):
            raise DecodeError
        size, at = _varint(content, at) if kind in (_VARINT, _SIZED) else (0, at + (8 if kind == _FIXED64 else 4))
        if kind == _SIZED:
            if at + size > span.stop:
                raise DecodeError
            yield tag >> 3, start, range(at, at + size)
            at += size


def _varint(content: mmap.mmap, at: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(content[at : at + 10]):
        value |= (byte & 127) << 7 * count
        if byte < 128:
            return value, at + count + 1
    raise DecodeError
