"""Memory shared with the child process, so that a run sends no arrays through the pipe."""

import ctypes
import math
import mmap
import os
import sys
import tempfile
from collections.abc import Iterable
from typing import Literal

import numpy as np

from qnnconv.errors import QnnconvError
from qnnconv.files.staging import no_temporary_room
from qnnconv.graph import Array
from qnnconv.samples.arrays import Port
from qnnconv.sdk.process import SdkProcess

Side = Literal["inputs", "outputs"]

ALIGNMENT = 128  # the width of an HVX vector
MAX_BYTES = 2**34
_MAP_FIXED = 0x10  # from sys/mman.h; Python's mmap does not name it


class Buffers:
    """One buffer for each input and output. Graphs that have the same port share its buffer."""

    def __init__(self, ports: Iterable[tuple[Side, Port]], process: SdkProcess) -> None:
        self._places: dict[tuple[Side, Port], tuple[int, int]] = {}
        end = 0
        for side, port in dict.fromkeys(ports):
            size = math.prod(port.shape) * port.dtype.itemsize
            self._places[side, port] = end, size
            end += size + -size % ALIGNMENT
        if not 0 < end <= MAX_BYTES:
            raise QnnconvError(f"the binary's inputs and outputs take {end:,} bytes; the limit is {MAX_BYTES:,}")
        with tempfile.NamedTemporaryFile(prefix="qnnconv-") as file:  # the mappings outlive its name
            try:
                file.truncate(end)
                if sys.platform == "linux":  # where the file is sparse, and a page that finds no room is a SIGBUS
                    os.posix_fallocate(file.fileno(), 0, end)
            except OSError as error:
                raise no_temporary_room(error) from None
            self._memory = mmap.mmap(file.fileno(), end)
            process.call("binary.share_memory", path=file.name)

    def make_private(self) -> None:
        """In a forked copy: arrays keep their addresses and values, but writing them no longer reaches the parent."""
        content = bytes(self._memory)
        address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(self._memory)))
        access = mmap.PROT_READ | mmap.PROT_WRITE
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
        ctypes.CDLL(None).mmap(address, ctypes.c_size_t(len(content)), access, flags, -1, ctypes.c_long(0))
        self._memory[:] = content

    def places(self, side: Side, ports: Iterable[Port]) -> list[tuple[int, int]]:
        """The offset and size of each."""
        return [self._places[side, port] for port in ports]

    def array(self, side: Side, port: Port) -> Array:
        return np.ndarray(port.shape, port.dtype, self._memory, self._places[side, port][0])
