"""Our end of the child process."""

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from qnnconv.errors import SdkError, SdkKilled, how_it_ended
from qnnconv.sdk.children import start_child
from qnnconv.sdk.locate import Sdk
from qnnconv.sdk.messages import receive, send

PIPE_BYTES = 2**20  # the most that Linux allows by default
_START = "import sys; sys.path.append(sys.argv[1]); from qnnconv.sdk.child.server import main; main()"


class SdkProcess:
    """Starts at once, so that the SDK loads while we read the model. Use it in a `with` block."""

    def __init__(self, sdk: Sdk, verbose: int = False, backend: str | None = "QnnHtp") -> None:
        self.sdk, self.verbose, self._backend = sdk, verbose, backend
        self._start()

    def _start(self) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._child = start_child(
            [sys.executable, "-I", "-S", "-c", _START, str(Path(__file__).parents[2])],
            env=self.sdk.environment(),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=None if self.verbose else self._log,
            pipesize=PIPE_BYTES if sys.platform == "linux" else -1,
        )
        assert self._child.stdin and self._child.stdout
        self._requests, self._replies = self._child.stdin, self._child.stdout
        if self._backend:
            self.open_backend(self._backend)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        self.close()

    def kill(self) -> None:
        """Safe from another thread: the call in progress then fails."""
        self._child.kill()

    def close(self) -> None:
        self.kill()
        self._child.wait()
        for stream in (self._requests, self._replies, self._log):
            with contextlib.suppress(OSError):
                stream.close()

    def disown(self) -> None:
        """In a forked copy: let go of the parent's child, and drop any half-written request to it."""
        self._child.returncode = 0  # so that it is neither signalled nor waited for
        nothing = os.open(os.devnull, os.O_RDWR)
        for stream in (self._requests, self._replies):
            if not stream.closed:
                os.dup2(nothing, stream.fileno(), inheritable=False)
        os.close(nothing)

    def open_backend(self, name: str) -> None:
        self.tell("open_backend", path=str(self.sdk.library(name)), verbose=self.verbose)
        self._requests.flush()

    def tell(self, call: str, payload: bytes | memoryview = b"", /, **arguments: Any) -> None:
        """Make a request without waiting. If it fails, the next answer says so."""
        with self._watching():
            send(self._requests, {"call": call, "arguments": arguments, "reply": False}, payload)

    def ask(self, call: str, /, **arguments: Any) -> None:
        """Make a request whose result `answer` waits for."""
        with self._watching():
            send(self._requests, {"call": call, "arguments": arguments, "reply": True})
            self._requests.flush()

    def answer(self) -> Any:
        """The result of the oldest unanswered request."""
        with self._watching():
            reply = receive(self._replies)
        if reply["failure"]:
            raise SdkError(reply["failure"])
        return reply["result"]

    def call(self, call: str, /, **arguments: Any) -> Any:
        self.ask(call, **arguments)
        return self.answer()

    def log(self) -> str:
        """What the SDK has printed. Empty when it went to the terminal."""
        self._log.seek(0)
        return self._log.read().decode(errors="replace")

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, OSError):
            status = self._child.wait()
            kind = SdkKilled if status == -9 else SdkError
            raise kind(f"Qualcomm's SDK crashed with {how_it_ended(status)}") from None
