"""Letting the SDK write a large buffer straight into a file."""

import contextlib
import ctypes as c
import mmap
import threading
from collections.abc import Iterator
from pathlib import Path

RELEASE_SECONDS = 0.002


@contextlib.contextmanager
def file_as_buffer(path: str) -> Iterator[int]:
    """The address of the bytes. The SDK fills them in one call, so a thread hands written pages to the system."""
    with Path(path).open("r+b") as file, mmap.mmap(file.fileno(), 0) as buffer:
        done = threading.Event()

        def release_pages() -> None:
            while not done.wait(RELEASE_SECONDS) and hasattr(mmap, "MADV_DONTNEED"):
                buffer.madvise(mmap.MADV_DONTNEED)  # the mapping is shared, so its contents stay

        releaser = threading.Thread(target=release_pages)
        releaser.start()
        try:
            yield c.addressof(c.c_char.from_buffer(buffer))
        finally:
            done.set()
            releaser.join()
