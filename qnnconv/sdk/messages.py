"""What passes between us and the child: a line of JSON, then as many raw bytes as its `bytes` key says."""

import json
from typing import IO, Any

Message = dict[str, Any]


def send(stream: IO[bytes], message: Message, payload: bytes | memoryview = b"") -> None:
    stream.write(json.dumps(message | {"bytes": len(payload)}).encode() + b"\n")
    stream.write(payload)


def receive(stream: IO[bytes]) -> Message:
    """The next message. Its payload is left in the stream."""
    line = stream.readline()
    if not line.endswith(b"\n"):
        raise EOFError
    return json.loads(line)
