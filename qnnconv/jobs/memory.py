"""Sharing a machine's cores and memory between jobs."""

import contextlib
import os
import threading
from collections.abc import Iterator
from pathlib import Path

import psutil

_FIXED_MB, _PER_MODEL_MB = 300, 3
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def usable_mb() -> float:
    """Most of what is free. In a container the system's own figure is the host's."""
    limits = [psutil.virtual_memory().available]
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return 0.8 * min(limits) / 1e6


def expected_mb(model_bytes: int) -> float:
    return _FIXED_MB + _PER_MODEL_MB * model_bytes / 1e6


class Budget:
    """Lets jobs in while their needs fit. One that needs more than everything runs alone."""

    def __init__(self, total: float) -> None:
        self._total = total
        self._held: list[float] = []
        self._changed = threading.Condition()

    @contextlib.contextmanager
    def holding(self, need: float) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._held or sum(self._held) + need <= self._total)
            self._held.append(need)
        try:
            yield
        finally:
            with self._changed:
                self._held.remove(need)
                self._changed.notify_all()
