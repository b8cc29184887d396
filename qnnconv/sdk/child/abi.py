"""The structures and function tables of QNN's public C API."""

import ctypes as c
from enum import IntEnum
from typing import Any

u32, u64, ptr = c.c_uint32, c.c_uint64, c.c_void_p
_API_VERSION_AT, _TABLE_AT, _SYSTEM_TABLE_AT = 16, 40, 32  # byte offsets in QnnInterface_t and QnnSystemInterface_t
_ERROR_CODE_MASK = 0xFFFF
_OPTION_CUSTOM = 0  # in each Qnn*_Config_t: the setting is the backend's own
_CONFIG_BYTES = 128  # more than any config structure takes, so that the fields that we do not set are zero


class Call(IntEnum):
    """Places in a backend's function table."""

    BACKEND_CREATE = 1
    BACKEND_GET_BUILD_ID = 4
    BACKEND_VALIDATE_OP = 7
    CONTEXT_CREATE = 9
    CONTEXT_GET_BINARY_SIZE = 11
    CONTEXT_GET_BINARY = 12
    CONTEXT_CREATE_FROM_BINARY = 13
    CONTEXT_FREE = 14
    GRAPH_CREATE = 15
    GRAPH_ADD_NODE = 18
    GRAPH_FINALIZE = 19
    GRAPH_RETRIEVE = 20
    GRAPH_EXECUTE = 21
    TENSOR_CREATE = 24
    LOG_CREATE = 25
    PROFILE_CREATE = 28
    PROFILE_GET_EVENTS = 30
    PROFILE_GET_SUB_EVENTS = 31
    PROFILE_GET_EVENT_DATA = 32
    DEVICE_GET_PLATFORM_INFO = 37
    DEVICE_GET_INFRASTRUCTURE = 39
    DEVICE_CREATE = 40


class SystemCall(IntEnum):
    CONTEXT_CREATE = 0
    GET_BINARY_INFO = 1


class Quantization(c.Structure):
    _fields_ = (("defined", u32), ("encoding", u32), ("details", u64 * 4))


class Tensor(c.Structure):
    _fields_ = (
        ("version", u64), ("id", u32), ("name", c.c_char_p), ("role", u32), ("format", u32), ("type", u32),
        ("quantization", Quantization), ("rank", u32), ("dims", c.POINTER(u32)), ("memory", u32),
        ("data", ptr), ("size", u32), ("_dynamic_dims", ptr), ("sparse_layout", u32), ("_version_2", u32 * 3),
    )  # fmt: skip


class Scalar(c.Structure):
    _fields_ = (("type", u32), ("bits", u64))


class ParamValue(c.Union):
    _fields_ = (("scalar", Scalar), ("tensor", Tensor))


class Param(c.Structure):
    _fields_ = (("is_tensor", u32), ("name", c.c_char_p), ("value", ParamValue))


class OpConfig(c.Structure):
    _fields_ = (
        ("version", u64), ("name", c.c_char_p), ("package", c.c_char_p), ("type", c.c_char_p),
        ("param_count", u32), ("params", c.POINTER(Param)), ("input_count", u32), ("inputs", c.POINTER(Tensor)),
        ("output_count", u32), ("outputs", c.POINTER(Tensor)),
    )  # fmt: skip


class Event(c.Structure):
    _fields_ = (("type", u32), ("unit", u32), ("value", u64), ("identifier", c.c_char_p))


class GraphInfo(c.Structure):
    """The fields that all three versions share, then those of version 3."""

    _fields_ = (
        ("version", u32), ("name", c.c_char_p), ("input_count", u32), ("inputs", c.POINTER(Tensor)),
        ("output_count", u32), ("outputs", c.POINTER(Tensor)), ("_updateable", u64 * 2),
        ("blob_size", u32), ("blob", ptr), ("_op_indices", u32 * 2),
    )  # fmt: skip


class GraphBlob(c.Structure):
    """How QnnHtpSystemContext_GraphBlobInfo_t begins."""

    _fields_ = (("version", u32), ("spill_fill_bytes", u64))


class ContextBlob(c.Structure):
    _fields_ = (("version", u32), ("arch", u32))


class OnChipDevice(c.Structure):
    """How QnnHtpDevice_DeviceInfoExtension_t begins."""

    _fields_ = (("type", u32), ("vtcm_size", c.c_size_t), ("soc_model", u32))


class HardwareDevice(c.Structure):
    _fields_ = (
        ("version", u64), ("_id", u32), ("_type", u32), ("_core_count", u32), ("_cores", ptr),
        ("extension", c.POINTER(OnChipDevice)),
    )  # fmt: skip


class PlatformInfo(c.Structure):
    _fields_ = (("version", u64), ("device_count", u32), ("devices", c.POINTER(HardwareDevice)))


class PerfInfrastructure(c.Structure):
    """How QnnHtpDevice_Infrastructure_t begins."""

    _fields_ = (
        ("type", u32), ("create_power_config_id", c.CFUNCTYPE(u64, u32, u32, ptr)), ("_destroy", ptr),
        ("set_power_config", c.CFUNCTYPE(u64, u32, ptr)),
    )  # fmt: skip


_BINARY_HEAD = (("version", u64), ("backend", u32), ("build", c.c_char_p), ("_apis", u32 * 6), ("_soc", c.c_char_p))
_BINARY_BODY = (
    ("_blob_size", u64), ("_tensor_count", u32), ("_tensors", ptr),
    ("graph_count", u32), ("graphs", c.POINTER(GraphInfo)),
)  # fmt: skip


class BinaryInfoV1(c.Structure):
    """Version 2 only adds to its end."""

    _fields_ = (*_BINARY_HEAD, ("_blob_versions", u32 * 6), ("_hw_size", u32), ("_hw", ptr), *_BINARY_BODY)


class BinaryInfoV3(c.Structure):
    _fields_ = (
        *_BINARY_HEAD, ("_blob_version", u32 * 3), *_BINARY_BODY,
        ("_platform", ptr), ("blob_size", u32), ("blob", ptr), ("soc_model", u32),
    )  # fmt: skip


class Failure(Exception):
    """The SDK refused a call, or is not one that we can drive."""


class Library:
    """One of the SDK's libraries, called through its function table."""

    def __init__(self, path: str, system: bool = False) -> None:
        entry = "QnnSystemInterface_getProviders" if system else "QnnInterface_getProviders"
        providers = c.POINTER(ptr)()
        try:
            getattr(c.CDLL(path), entry)(c.byref(providers), c.byref(u32()))
        except (OSError, AttributeError) as error:
            raise Failure(f"{path} is not a QNN library that this machine can load: {error}") from None
        self.backend_id = c.cast(providers[0], c.POINTER(u32))[0]
        self.api_version = tuple(c.cast(providers[0] + _API_VERSION_AT, c.POINTER(u32))[:2])
        self._table = c.cast(providers[0] + (_SYSTEM_TABLE_AT if system else _TABLE_AT), c.POINTER(ptr))

    def status(self, call: Call | SystemCall, *args: Any) -> int:
        types = [OpConfig if isinstance(arg, OpConfig) else ptr for arg in args]
        return c.CFUNCTYPE(u64, *types)(self._table[call])(*args) & _ERROR_CODE_MASK

    def __call__(self, call: Call | SystemCall, *args: Any) -> None:
        if status := self.status(call, *args):
            raise Failure(f"{call.name.lower().replace('_', ' ')} failed with QNN error {status}")

    def create(self, call: Call | SystemCall, *args: Any) -> c.c_void_p:
        """Make a call whose last argument receives a handle."""
        handle = ptr()
        self(call, *args, c.byref(handle))
        return handle


def custom_configs(*settings: bytes) -> Any:
    """The null-ended list of backend-specific settings that the create calls take."""
    buffers = [c.create_string_buffer(setting, _CONFIG_BYTES) for setting in settings]
    wrappers = [(u64 * (_CONFIG_BYTES // 8))(_OPTION_CUSTOM, c.addressof(buffer)) for buffer in buffers]
    configs: Any = (ptr * (len(settings) + 1))(*map(c.addressof, wrappers))
    configs.keep_alive = buffers, wrappers
    return configs
