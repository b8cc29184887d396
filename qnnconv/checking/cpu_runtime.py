"""ONNX Runtime's CPU provider, with no telemetry.

Its one switch for that holds for a whole process, for good. So in a program that has not set the switch, whose own
use of ONNX Runtime is not ours to change, our sessions run in a child process.
"""

import contextlib
import os
import pickle
import queue
import subprocess
import sys
import threading
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from qnnconv.errors import how_it_ended
from qnnconv.sdk.children import own_environment, start_child, watch_forks


def open_session(model: bytes, data_files: Mapping[str, Path]) -> "_Session | _ChildSession":
    """`data_files` gives the file for each location of external data that the model names."""
    kind = _Session if os.environ.get("ORT_DISABLE_TELEMETRY") == "1" else _ChildSession
    return kind(model, data_files)


class _Session:
    def __init__(self, model: bytes, data_files: Mapping[str, Path]) -> None:
        import onnxruntime as ort

        settings = ort.SessionOptions()
        settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        settings.log_severity_level = 4
        settings.add_session_config_entry("session.intra_op.allow_spinning", "0")  # the emulator runs beside it
        # It runs once, so it need keep neither packed weights nor the memory of tensors that it is done with.
        settings.enable_cpu_mem_arena = settings.enable_mem_pattern = settings.enable_mem_reuse = False
        settings.add_session_config_entry("session.disable_prepacking", "1")
        self._contents = [np.memmap(file, mode="r") for file in data_files.values()]
        if data_files:
            sizes = [each.size for each in self._contents]
            settings.add_external_initializers_from_files_in_memory(list(data_files), self._contents, sizes)
        self._session = ort.InferenceSession(model, settings, ["CPUExecutionProvider"])

    def run(self, outputs: Sequence[str], feeds: Mapping[str, Any]) -> list[Any]:
        return self._session.run(outputs, feeds)


class _ChildSession:
    def __init__(self, model: bytes, data_files: Mapping[str, Path]) -> None:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._child = start_child([sys.executable, "-P", "-m", __name__], env=own_environment(), **pipes)
        self._stop = weakref.finalize(self, _stop, self._child)
        self._lock = threading.Lock()
        watch_forks(self)
        self._call(model, data_files)

    def after_fork(self) -> None:
        self._stop.detach()

    def run(self, outputs: Sequence[str], feeds: Mapping[str, Any]) -> list[Any]:
        return self._call(outputs, feeds)

    def _call(self, *arguments: object) -> Any:
        assert self._child.stdin and self._child.stdout
        with self._lock:
            try:
                pickle.dump(arguments, self._child.stdin, pickle.HIGHEST_PROTOCOL)
                self._child.stdin.flush()
                failure, result = pickle.load(self._child.stdout)  # which our own child wrote
            except (EOFError, OSError, pickle.UnpicklingError):
                self._stop()
                raise RuntimeError(f"it crashed with {how_it_ended(self._child.wait())}") from None
            except BaseException:
                self._stop()  # or the next call would get the reply to this one
                raise
        if failure:
            raise RuntimeError(failure)
        return result


def _stop(child: "subprocess.Popen[bytes]") -> None:
    with contextlib.suppress(OSError), child:
        child.kill()


def _serve() -> None:
    """The first request opens the session, and each later one runs it."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    requests: queue.Queue[Any] = queue.Queue()

    def listen() -> None:  # on a thread, so that the parent's end is noticed during a long run
        try:
            while True:
                requests.put(pickle.load(sys.stdin.buffer))
        finally:
            os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    session = None
    while True:
        failure = result = None
        try:
            if session is None:
                session = _Session(*requests.get())
            else:
                result = session.run(*requests.get())
        except Exception as error:  # its errors share no base class
            failure = str(error) or repr(error)
        pickle.dump((failure, result), replies, pickle.HIGHEST_PROTOCOL)
        replies.flush()


if __name__ == "__main__":
    _serve()
