"""Building graphs in a context, and getting its binary."""

import ctypes as c
import struct
from enum import IntEnum
from typing import Any

from qnnconv.sdk.child import abi
from qnnconv.sdk.child.abi import Call, Failure, custom_configs
from qnnconv.sdk.child.backend import Backend
from qnnconv.sdk.child.quantization import set_quantization
from qnnconv.sdk.child.streaming import file_as_buffer

STATIC = 4
PROFILE_BASIC = 1
UNDEFINED = 0x7FFFFFFF
INT32, FLOAT32 = 0x0032, 0x0232


class GraphOption(IntEnum):
    """QnnHtpGraph_ConfigOption_t"""

    OPTIMIZATION = 1
    PRECISION = 2
    VTCM_SIZE = 3


FINALIZE_OPTIMIZATION_FLAG = 3
PRECISION_FLOAT16 = 1
ALL_OF_VTCM = 0


class Context:
    def __init__(self, backend: Backend, soc_model: int | None, share_weights: bool) -> None:
        self.backend, self.call = backend, backend.call
        device = None if soc_model is None else backend.device(soc_model)
        config = custom_configs(struct.pack("I4x?", 1, True)) if share_weights else None
        self.handle = self.call.create(Call.CONTEXT_CREATE, backend.handle, device, config)
        self.tensors: dict[str, abi.Tensor] = {}
        self.rejected: dict[str, str] = {}
        self._keep_alive: list[Any] = []

    def begin_graph(self, name: str, level: int) -> None:
        optimisation = struct.pack("I4xIf", GraphOption.OPTIMIZATION, FINALIZE_OPTIMIZATION_FLAG, level)
        precision = struct.pack("I4xI", GraphOption.PRECISION, PRECISION_FLOAT16)
        vtcm = struct.pack("I4xI", GraphOption.VTCM_SIZE, ALL_OF_VTCM)
        self._begin(name, [optimisation, precision, vtcm])

    def begin_dlc_graph(self, name: str, path: str) -> None:
        self._begin(name, [struct.pack("I4xI4xP", 1, 1, self._text(path))])

    def add_tensor(
        self,
        name: str,
        role: int,
        type: int,
        dims: list[int],
        quantization: dict[str, Any] | None,
        payload: bytes = b"",
    ) -> abi.Tensor:
        tensor = abi.Tensor(2, 0, name.encode(), role, 0, type, abi.Quantization(UNDEFINED, UNDEFINED), len(dims))
        tensor.dims = (abi.u32 * len(dims))(*dims)
        tensor.sparse_layout = UNDEFINED  # 0 is a sparse layout, which a DLC would record
        if quantization:
            self._keep_alive.append(set_quantization(tensor.quantization, quantization))
        if payload:
            tensor.data, tensor.size = c.cast(c.c_char_p(payload), abi.ptr), len(payload)
        self.call(Call.TENSOR_CREATE, self.graph, c.byref(tensor))
        self.tensors[name] = tensor
        return tensor

    def add_node(self, name: str, op: str, inputs: list[str], outputs: list[str], params: dict[str, Any]) -> None:
        """Each parameter is [type, dims, values], with dims None for a scalar."""
        entries, payloads = (abi.Param * len(params))(), []
        for entry, (key, (type, dims, values)) in zip(entries, params.items()):
            code = "f" if type == FLOAT32 else "i" if type == INT32 else "I"
            payloads.append(struct.pack(f"{len(values)}{code}", *values))
            entry.name, entry.is_tensor = key.encode(), dims is not None
            if dims is None:
                entry.value.scalar = abi.Scalar(type, int.from_bytes(payloads[-1], "little"))
            else:
                entry.value.tensor = self.add_tensor(f"{name}_{key}", STATIC, type, dims, None, payloads[-1])
        ins, outs = ((abi.Tensor * len(names))(*(self.tensors[n] for n in names)) for names in (inputs, outputs))
        config = abi.OpConfig(
            1, name.encode(), b"qti.aisw", op.encode(), len(params), entries, len(ins), ins, len(outs), outs
        )
        # Adding alone checks little: it takes Exp of integers, and computes nonsense.
        # The validator in turn refuses Casts of narrow integers that compile and are exact.
        status = op != "Cast" and self.call.status(Call.BACKEND_VALIDATE_OP, self.backend.handle, config)
        if status := status or self.call.status(Call.GRAPH_ADD_NODE, self.graph, config):
            self.rejected[name] = f"QNN error {status}"

    def finalize(self) -> dict[str, Any]:
        """The nodes that the SDK rejected or, if there are none, its estimates by event number."""
        if self.rejected:
            return {"rejected": self.rejected}
        self.tensors.clear()
        profile = self.call.create(Call.PROFILE_CREATE, self.backend.handle, PROFILE_BASIC)
        self.call(Call.GRAPH_FINALIZE, self.graph, profile, None)
        return {"events": self._events(Call.PROFILE_GET_EVENTS, profile)}

    def binary_size(self) -> int:
        size = abi.u64()
        self.call(Call.CONTEXT_GET_BINARY_SIZE, self.handle, c.byref(size))
        return size.value

    def write_binary(self, path: str, size: int) -> int:
        """Into a file that already has that size. Returns how much of it was used."""
        written = abi.u64()
        with file_as_buffer(path) as address:
            self.call(Call.CONTEXT_GET_BINARY, self.handle, address, size, c.byref(written))
        return written.value

    def write_dlc(self) -> None:
        """The IR backend writes its file when the context is freed."""
        if self.rejected:
            raise Failure(f"the DLC writer rejects {len(self.rejected)} ops. Run with -v for its log")
        self.call(Call.GRAPH_FINALIZE, self.graph, None, None)
        self.call(Call.CONTEXT_FREE, self.handle, None)

    def _begin(self, name: str, settings: list[bytes]) -> None:
        self.graph = self.call.create(Call.GRAPH_CREATE, self.handle, name.encode(), custom_configs(*settings))

    def _text(self, text: str) -> int:
        self._keep_alive.append(c.create_string_buffer(text.encode()))
        return c.addressof(self._keep_alive[-1])

    def _events(self, call: Call, parent: Any) -> list[tuple[int, int]]:
        handles, count, found = c.POINTER(abi.u64)(), abi.u32(), []
        self.call(call, parent, c.byref(handles), c.byref(count))
        for handle in handles[: count.value]:
            event = abi.Event()
            self.call(Call.PROFILE_GET_EVENT_DATA, handle, c.byref(event))
            found += [(event.type, event.value), *self._events(Call.PROFILE_GET_SUB_EVENTS, handle)]
        return found
