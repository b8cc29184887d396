"""Load a DLC through the SDK's public API, as Qualcomm's tools do, and compile it: dlc_to_binary.py IN.dlc OUT.bin"""

import ctypes as c
import os
import sys
from pathlib import Path

from qnnconv.sdk.child import abi
from qnnconv.sdk.child.backend import Backend
from qnnconv.sdk.child.building import Context
from qnnconv.sdk.chips import DEFAULT_SOC, find_soc
from qnnconv.sdk.locate import find_sdk

CREATE_FROM_FILE, COMPOSE_GRAPHS = 8, 10  # places in the system library's function table
KNOWN_WORDS, SPARE_WORDS = 5 + 71, 64  # of QnnInterface_t: its head and the functions of API 2.32, then later ones


class Interface(c.Structure):
    _fields_ = (("words", abi.u64 * (KNOWN_WORDS + SPARE_WORDS)),)


def compose(system, dlc, backend, context):
    """QnnSystemDlc_composeGraphs takes the backend's interface by value, and that grows with each release.

    On x86-64 the two result pointers follow it on the stack. So every word past the part that all releases share
    points to a cell of its own, and the first cell that gets written is the list of graphs.
    """
    interface, cells = Interface(), (abi.u64 * SPARE_WORDS)()
    c.memmove(c.byref(interface), c.addressof(backend.call._table.contents) - 40, 8 * KNOWN_WORDS)
    interface.words[KNOWN_WORDS:] = [c.addressof(cells) + 8 * at for at in range(SPARE_WORDS)]
    call = c.CFUNCTYPE(abi.u64, *[abi.ptr] * 5, Interface, abi.u32, abi.ptr, abi.ptr)(system._table[COMPOSE_GRAPHS])
    assert call(dlc, None, 0, backend.handle, context.handle, interface, 1, cells, c.byref(cells, 8)) == 0
    graphs, count = filter(None, cells)
    assert count == 1
    return c.cast(graphs, c.POINTER(abi.GraphInfo))[0].name


def main(source, target):
    sdk, dlc = find_sdk(), abi.ptr()
    backend = Backend(str(sdk.library("QnnHtp")), verbose=False)
    context = Context(backend, find_soc(DEFAULT_SOC).model, False)
    system = abi.Library(str(sdk.library("QnnSystem")), system=True)
    assert system.status(CREATE_FROM_FILE, None, source.encode(), c.byref(dlc)) == 0
    context.graph = backend.call.create(abi.Call.GRAPH_RETRIEVE, context.handle, compose(system, dlc, backend, context))
    context.finalize()
    Path(target).write_bytes(bytes(size := context.binary_size()))
    os.truncate(target, context.write_binary(target, size))


if __name__ == "__main__":
    main(*sys.argv[1:])
