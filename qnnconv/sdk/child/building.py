"""Building graphs in a context, and getting its binary."""

import ctypes as c
import struct
from typing import Any

from qnnconv.sdk.child import abi
from qnnconv.sdk.child.abi import Call, Failure, custom_configs
from qnnconv.sdk.child.backend import Backend
from qnnconv.sdk.child.quantization import set_limits, set_quantization
from qnnconv.sdk.child.streaming import file_as_buffer
from qnnconv.sdk.messages import STATIC

PROFILE_BASIC = 1
UNDEFINED = 0x7FFFFFFF  # in any of QNN's enums
INT32, FLOAT32 = 0x0032, 0x0232  # Qnn_DataType_t
TENSOR_VERSION, OP_VERSION = 2, 1  # of the structures in abi.py
CONTEXT_WEIGHT_SHARING = 1  # QnnHtpContext_ConfigOption_t
GRAPH_OPTIMIZATION, GRAPH_PRECISION, GRAPH_VTCM_SIZE = 1, 2, 3  # QnnHtpGraph_ConfigOption_t
FINALIZE_OPTIMIZATION_FLAG, PRECISION_FLOAT16, ALL_OF_VTCM = 3, 1, 0  # a value for each of those three
IR_GRAPH_SERIALIZATION, AS_FLAT_BUFFER = 1, 1  # the IR backend's option, and its value for a DLC


class Context:
    def __init__(self, backend: Backend, soc_model: int | None, share_weights: bool) -> None:
        self.backend, self.call = backend, backend.call
        device = None if soc_model is None else backend.device(soc_model)
        config = custom_configs(struct.pack("I4x?", CONTEXT_WEIGHT_SHARING, True)) if share_weights else None
        self.handle = self.call.create(Call.CONTEXT_CREATE, backend.handle, device, config)
        self.tensors: dict[str, abi.Tensor] = {}
        self.rejected: dict[str, str] = {}
        self._keep_alive: list[Any] = []

    def begin_graph(self, name: str, level: int) -> None:
        optimisation = struct.pack("I4xIf", GRAPH_OPTIMIZATION, FINALIZE_OPTIMIZATION_FLAG, level)
        precision = struct.pack("I4xI", GRAPH_PRECISION, PRECISION_FLOAT16)
        vtcm = struct.pack("I4xI", GRAPH_VTCM_SIZE, ALL_OF_VTCM)
        self._begin(name, [optimisation, precision, vtcm])

    def begin_dlc_graph(self, name: str, path: str) -> None:
        self._keep_alive.append(text := c.create_string_buffer(path.encode()))
        self._begin(name, [struct.pack("I4xI4xP", IR_GRAPH_SERIALIZATION, AS_FLAT_BUFFER, c.addressof(text))])

    def add_tensor(
        self,
        name: str,
        role: int,
        type: int,
        dims: list[int],
        quantization: dict[str, Any] | None,
        payload: bytes = b"",
        limits: list[float] | None = None,
    ) -> abi.Tensor:
        tensor = abi.Tensor(version=TENSOR_VERSION, name=name.encode(), role=role, type=type, rank=len(dims))
        tensor.quantization = abi.Quantization(UNDEFINED, UNDEFINED)
        tensor.dims = (abi.u32 * len(dims))(*dims)
        tensor.sparse_layout = UNDEFINED  # 0 is a sparse layout, which a DLC would record
        if quantization:
            self._keep_alive.append(set_quantization(tensor.quantization, quantization))
        if limits:
            set_limits(tensor.quantization, *limits)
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
            OP_VERSION, name.encode(), b"qti.aisw", op.encode(), len(params), entries, len(ins), ins, len(outs), outs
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
        configs = custom_configs(*settings)
        self._keep_alive.append(configs)  # the DLC writer of SDK 2.49 and older reads them only when it finalizes
        self.graph = self.call.create(Call.GRAPH_CREATE, self.handle, name.encode(), configs)

    def _events(self, call: Call, parent: Any) -> list[tuple[int, int]]:
        handles, count, found = c.POINTER(abi.u64)(), abi.u32(), []
        self.call(call, parent, c.byref(handles), c.byref(count))
        for handle in handles[: count.value]:
            event = abi.Event()
            self.call(Call.PROFILE_GET_EVENT_DATA, handle, c.byref(event))
            found += [(event.type, event.value), *self._events(Call.PROFILE_GET_SUB_EVENTS, handle)]
        return found
