"""Reading a context binary and executing its graphs."""

import ctypes as c
import mmap
import os
from pathlib import Path
from typing import Any

from qnnconv.sdk.child import abi
from qnnconv.sdk.child.abi import Call, Library, SystemCall
from qnnconv.sdk.child.backend import Backend
from qnnconv.sdk.child.quantization import read_limits, read_quantization

RAW_MEMORY = 0  # Qnn_TensorMemType_t


class Binary:
    def __init__(self, system_library: str, path: str) -> None:
        with Path(path).open("rb") as file:
            self._content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        self._span = c.addressof(c.c_char.from_buffer(self._content)), len(self._content)
        system = Library(system_library, system=True)
        pointer = c.POINTER(abi.BinaryInfoV3)()
        handle = system.create(SystemCall.CONTEXT_CREATE)
        system(SystemCall.GET_BINARY_INFO, handle, *self._span, c.byref(pointer), c.byref(abi.u64()))
        is_current = abi.u32(pointer[0].version).value >= 3  # the field's upper half is padding
        self._info = pointer[0] if is_current else c.cast(pointer, c.POINTER(abi.BinaryInfoV1))[0]
        self.soc_model: int | None = self._info.soc_model if is_current else None
        self._graphs = {g.name.decode(errors="replace"): g for g in self._info.graphs[: self._info.graph_count]}
        self._handles: dict[str, c.c_void_p] = {}

    def describe(self) -> dict[str, Any]:
        graphs = [_describe_graph(name, graph) for name, graph in self._graphs.items()]
        build = (self._info.build or b"").decode(errors="replace")
        return {"backend": self._info.backend, "build": build, "soc_model": self.soc_model, "graphs": graphs}

    def needs(self) -> dict[str, int]:
        """The Hexagon version that it is for, and the DDR that its most demanding graph spills to. 0 if unrecorded."""
        graphs = [g for g in self._graphs.values() if g.version >= 3 and g.blob_size >= c.sizeof(abi.GraphBlob)]
        spills = [abi.GraphBlob.from_address(g.blob).spill_fill_bytes for g in graphs]
        has_blob = self.soc_model is not None and self._info.blob_size >= c.sizeof(abi.ContextBlob)
        arch = abi.ContextBlob.from_address(self._info.blob).arch if has_blob else 0
        return {"arch": arch, "scratch_bytes": max(spills, default=0)}

    def load(self, backend: Backend) -> None:
        self.call, context = backend.call, abi.ptr()
        device = backend.device(self.soc_model) if self.soc_model else None
        self.call(Call.CONTEXT_CREATE_FROM_BINARY, backend.handle, device, None, *self._span, c.byref(context), None)
        self._handles = {
            name: self.call.create(Call.GRAPH_RETRIEVE, context, g.name) for name, g in self._graphs.items()
        }

    def share_memory(self, path: str) -> None:
        """Map the file that holds inputs and outputs. Windows opens it only with the flag that it was made with."""
        with os.fdopen(os.open(path, os.O_RDWR | getattr(os, "O_TEMPORARY", 0)), "r+b") as file:
            self._shared = mmap.mmap(file.fileno(), 0)

    def execute(self, graph: str, inputs: list[list[int]], outputs: list[list[int]]) -> None:
        """Each input and output is an offset and a size in the shared memory."""
        info = self._graphs[graph]
        base = c.addressof(c.c_char.from_buffer(self._shared))
        reads, writes = _bind(info.inputs, base, inputs), _bind(info.outputs, base, outputs)
        self.call(Call.GRAPH_EXECUTE, self._handles[graph], reads, len(reads), writes, len(writes), None, None)


def _describe_graph(name: str, graph: abi.GraphInfo) -> dict[str, Any]:
    inputs, outputs = graph.inputs[: graph.input_count], graph.outputs[: graph.output_count]
    limits = [read_limits(tensor.quantization) for tensor in inputs]
    return {"name": name, "inputs": _ports(inputs), "outputs": _ports(outputs), "limits": limits}


def _ports(tensors: list[abi.Tensor]) -> list[Any]:
    return [
        (t.name.decode(errors="replace"), t.dims[: t.rank], t.type, read_quantization(t.quantization)) for t in tensors
    ]


def _bind(tensors: Any, base: int, places: list[list[int]]) -> Any:
    bound = (abi.Tensor * len(places))(*tensors[: len(places)])
    for tensor, (offset, size) in zip(bound, places):
        tensor.memory, tensor.data, tensor.size = RAW_MEMORY, base + offset, size
    return bound
