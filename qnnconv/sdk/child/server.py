"""Serve the parent's requests until it closes the pipe or dies."""

import ctypes
import os
import queue
import sys
import threading
from typing import Any, NoReturn

from qnnconv.sdk.child.abi import Failure
from qnnconv.sdk.child.backend import Backend
from qnnconv.sdk.child.building import Context
from qnnconv.sdk.child.running import Binary
from qnnconv.sdk.messages import Message, receive, send


class Server:
    """A request names a method of this object, or of its backend, context or binary."""

    backend: Backend
    context: Context
    binary: Binary

    def open_backend(self, path: str, verbose: bool) -> None:
        self.backend = Backend(path, verbose)

    def build_id(self) -> str:
        return self.backend.build_id()

    def open_context(self, soc_model: int | None, share_weights: bool) -> None:
        self.context = Context(self.backend, soc_model, share_weights)

    def open_binary(self, system_library: str, path: str) -> dict[str, Any]:
        self.binary = Binary(system_library, path)
        return self.binary.describe()

    def load_binary(self) -> dict[str, bool]:
        self.binary.load(self.backend)
        return {"burst": self.backend.ask_for_burst()}

    def handle(self, request: Message) -> Any:
        owner, _, method = request["call"].rpartition(".")
        return getattr(getattr(self, owner) if owner else self, method)(**request["arguments"])


def _listen(requests: queue.Queue[Message]) -> NoReturn:
    """Runs in a thread, so that the parent's end is noticed even during a long call into the SDK."""
    try:
        while True:
            requests.put(receive(sys.stdin.buffer))
    finally:
        os._exit(0)


def main() -> NoReturn:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # the SDK prints to both
    requests: queue.Queue[Message] = queue.Queue(maxsize=2)
    threading.Thread(target=_listen, args=(requests,), daemon=True).start()
    server, failure = Server(), None
    libc = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)
    while True:
        request, result = requests.get(), None
        try:
            result = None if failure else server.handle(request)
        except Failure as error:
            failure = str(error)
        if request["reply"]:  # it reports the first failure since the last reply; later requests were skipped
            libc.fflush(None)  # so that the parent finds the whole log
            send(replies, {"failure": failure, "result": result})
            replies.flush()
            failure = None
