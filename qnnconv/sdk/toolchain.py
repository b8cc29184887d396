"""The SDK as one conversion uses it. Imports no numpy, so that the SDK can load while we do."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import Self

from qnnconv.files import PathLike
from qnnconv.sdk.locate import find_sdk
from qnnconv.sdk.process import SdkProcess

PROGRESS_SECONDS = 15


class Toolchain:
    """Starts the SDK's processes, and knows where progress is reported. Use it in a `with` block."""

    def __init__(
        self, sdk: PathLike | None = None, verbose: int = 0, progress: Callable[[str], None] = lambda stage: None
    ) -> None:
        self.sdk, self.verbose, self.progress = sdk, verbose, progress
        self._preloaded: list[SdkProcess] = []
        self._running: set[SdkProcess] = set()
        self._closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        self.close()

    def quiet(self) -> "Toolchain":
        """One for a search's trials, which reports no progress and can be closed on its own."""
        return Toolchain(self.sdk, min(self.verbose, 1))

    @contextlib.contextmanager
    def step(self, name: str) -> Iterator[None]:
        """Reports a step as it starts, and again at intervals while it lasts."""
        done, started = threading.Event(), time.monotonic()

        def remind() -> None:
            while not done.wait(PROGRESS_SECONDS):
                self.progress(f"{name}, {time.monotonic() - started:.0f} s so far")

        self.progress(name)
        threading.Thread(target=remind, daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def preload(self) -> None:
        """Start the next process now, ahead of the work that will need it."""
        self._preloaded.append(self._start())

    @contextlib.contextmanager
    def process(self) -> Iterator[SdkProcess]:
        with self._preloaded.pop() if self._preloaded else self._start() as process:
            self._running.add(process)
            try:
                if self._closed:
                    process.kill()
                yield process
            finally:
                self._running.discard(process)

    def close(self) -> None:
        """Safe from another thread: the compiles in progress, and any later ones, then fail."""
        self._closed = True
        for process in list(self._running):
            process.kill()
        while self._preloaded:
            self._preloaded.pop().close()

    def _start(self) -> SdkProcess:
        return SdkProcess(find_sdk(self.sdk), self.verbose)
