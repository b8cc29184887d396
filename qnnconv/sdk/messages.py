"""What passes between us and the child: a line of JSON, then as many raw bytes as its `bytes` key says."""

import json
from typing import IO, Any

Message = dict[str, Any]
HTP_BACKEND = 6  # its QNN backend ID
IN_A_CONTAINER = "in a Linux x86-64 container (docker run --platform linux/amd64)"  # advice that both sides give
INPUT, OUTPUT, NATIVE, STATIC = 0, 1, 3, 4  # Qnn_TensorType_t: written by the app, read by it, inner, and constant


def send(stream: IO[bytes], message: Message, payload: bytes | memoryview = b"") -> None:
    stream.write(json.dumps(message | {"bytes": len(payload)}).encode() + b"\n")
    stream.write(payload)


def receive(stream: IO[bytes]) -> Message:
    """The next message, with its raw bytes, if any, among its arguments."""
    line = stream.readline()
    if not line.endswith(b"\n"):
        raise EOFError
    message = json.loads(line)
    if message["bytes"]:
        message["arguments"]["payload"] = stream.read(message["bytes"])
    return message
