"""Reading a context binary and executing its graphs."""

import ctypes as c
import mmap
from pathlib import Path
from typing import Any

from qnnconv.sdk.child import abi
from qnnconv.sdk.child.abi import Call, Library, SystemCall
from qnnconv.sdk.child.backend import Backend
from qnnconv.sdk.child.quantization import read_quantization


class Binary:
    def __init__(self, system_library: str, path: str) -> None:
        with Path(path).open("rb") as file:
            self._content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        self._span = c.addressof(c.c_char.from_buffer(self._content)), len(self._content)
        system, pointer = Library(system_library, system=True), c.POINTER(abi.BinaryInfoV3)()
        handle = system.create(SystemCall.CONTEXT_CREATE)
        system(SystemCall.GET_BINARY_INFO, handle, *self._span, c.byref(pointer), c.byref(abi.u64()))
        is_current = pointer[0].version & 0xFFFFFFFF >= 3
        self._info = pointer[0] if is_current else c.cast(pointer, c.POINTER(abi.BinaryInfoV1))[0]
        self.soc_model: int | None = self._info.soc_model if is_current else None
        self._graphs = {g.name.decode(errors="replace"): g for g in self._info.graphs[: self._info.graph_count]}
        self._handles: dict[str, c.c_void_p] = {}

    def describe(self) -> dict[str, Any]:
        graphs = [
            {"name": name, "inputs": _ports(g.inputs[: g.input_count]), "outputs": _ports(g.outputs[: g.output_count])}
            for name, g in self._graphs.items()
        ]
        build = (self._info.build or b"").decode(errors="replace")
        return {"backend": self._info.backend, "build": build, "soc_model": self.soc_model, "graphs": graphs}

    def load(self, backend: Backend) -> None:
        self.call, context = backend.call, abi.ptr()
        device = backend.device(self.soc_model) if self.soc_model else None
        self.call(Call.CONTEXT_CREATE_FROM_BINARY, backend.handle, device, None, *self._span, c.byref(context), None)
        self._handles = {
            name: self.call.create(Call.GRAPH_RETRIEVE, context, g.name) for name, g in self._graphs.items()
        }

    def execute(self, graph: str, input_sizes: list[int], output_sizes: list[int], payload: bytes) -> memoryview:
        """Inputs arrive, and outputs leave, end to end in the graph's order."""
        info = self._graphs[graph]
        results = [c.create_string_buffer(size) for size in output_sizes]
        feeds, start = [], 0
        for size in input_sizes:
            feeds.append((c.c_char * size).from_buffer_copy(payload, start))
            start += size
        inputs, outputs = (
            _bind(info.inputs[: info.input_count], feeds),
            _bind(info.outputs[: info.output_count], results),
        )
        self.call(Call.GRAPH_EXECUTE, self._handles[graph], inputs, len(inputs), outputs, len(outputs), None, None)
        return memoryview(b"".join(results))


def _ports(tensors: list[abi.Tensor]) -> list[Any]:
    return [
        (t.name.decode(errors="replace"), t.dims[: t.rank], t.type, read_quantization(t.quantization)) for t in tensors
    ]


def _bind(tensors: list[abi.Tensor], buffers: list[Any]) -> Any:
    bound = (abi.Tensor * len(tensors))(*tensors)
    for tensor, buffer in zip(bound, buffers):
        tensor.memory, tensor.data, tensor.size = 0, c.addressof(buffer), len(buffer)
    return bound
