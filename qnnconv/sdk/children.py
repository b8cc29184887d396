"""Starting child processes, and telling objects that own one when a fork has copied them."""

import os
import signal
import subprocess
import sys
import weakref
from collections.abc import Sequence
from typing import Any, Protocol


class Inheritable(Protocol):
    def after_fork(self) -> None:
        """Called in the new process, which must leave its parent's children, pipes and locks alone."""


_INHERITABLE: "weakref.WeakSet[Inheritable]" = weakref.WeakSet()


def watch_forks(owner: Inheritable) -> None:
    _INHERITABLE.add(owner)


def _after_fork() -> None:
    for owner in list(_INHERITABLE):
        owner.after_fork()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_after_fork)


def start_child(command: Sequence[str], **settings: Any) -> "subprocess.Popen[bytes]":
    """Ctrl-C is the parent's to handle. The child inherits it blocked, so it prints no traceback while it starts."""
    if sys.platform == "win32":
        return subprocess.Popen(command, creationflags=subprocess.CREATE_NEW_PROCESS_GROUP, **settings)
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        return subprocess.Popen(command, **settings)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def own_environment() -> dict[str, str]:
    """For a child that imports the code that we do, and in which ONNX Runtime sends no telemetry."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "ORT_DISABLE_TELEMETRY": "1"}
