"""ONNX's stored tensors as constants that are read only when they are needed."""

import functools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from qnnconv.errors import QnnconvError, Refusal
from qnnconv.files.staging import real_path
from qnnconv.frontend.limits import MAX_RANK
from qnnconv.frontend.proto import pb
from qnnconv.frontend.reader import Model
from qnnconv.graph import Array, DType, Graph, Shape, Tensor

Dims = list[int | str]  # an open dimension is its name, or "" if it has none

_NUMPY_TYPES = {
    1: "float32", 2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64", 8: "object", 9: "bool",
    10: "float16", 11: "float64", 12: "uint32", 13: "uint64", 14: "complex64", 15: "complex128",
}  # fmt: skip
_NUMBERS_AND_TEXT = {1, 2, 3, 6, 7, 8}  # of AttributeProto's types
_WORTH_MAPPING = 2**20  # bytes
_TYPE_CODES = {name: code for code, name in _NUMPY_TYPES.items()}
_LIST_FIELDS = {"float32": "float_data", "float64": "double_data", "int64": "int64_data"}
_IN_INT32_FIELD = ("int32", "int16", "uint16", "int8", "uint8", "bool", "float16")  # float16 is stored as its bits


def element_type(code: int) -> DType:
    """The numpy type for one of TensorProto's. Strings are `object`."""
    if code in _NUMPY_TYPES:
        return np.dtype(_NUMPY_TYPES[code])
    from onnx.helper import tensor_dtype_to_np_dtype

    try:
        return tensor_dtype_to_np_dtype(code)
    except KeyError:
        raise Refusal(f"element type {code} is unknown") from None


def type_code(dtype: DType) -> int:
    if dtype.name in _TYPE_CODES:
        return _TYPE_CODES[dtype.name]
    from onnx.helper import np_dtype_to_tensor_dtype

    return np_dtype_to_tensor_dtype(dtype)


def tensor_type(shape: Shape, dtype: DType) -> "pb.TypeProto":
    dims = pb.TensorShapeProto(dim=[pb.TensorShapeProto.Dimension(dim_value=size) for size in shape])
    return pb.TypeProto(tensor_type=pb.TypeProto.Tensor(elem_type=type_code(dtype), shape=dims))


def declared_dims(type_: "pb.TypeProto") -> Dims | None:
    """None if not even the rank is known."""
    if not type_.tensor_type.HasField("shape"):
        return None
    dims = type_.tensor_type.shape.dim
    return [d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param.strip("?") for d in dims]


def stored_constant(graph: Graph, model: Model, stored: "pb.TensorProto | pb.SparseTensorProto") -> Tensor:
    shape = tuple(stored.dims)
    if len(shape) > MAX_RANK:
        raise Refusal(f"a stored tensor has rank {len(shape)}, and the limit is {MAX_RANK}")
    if isinstance(stored, pb.SparseTensorProto):
        values, indices = (stored_constant(graph, model, part) for part in (stored.values, stored.indices))
        return graph.lazy_constant(shape, values.dtype, lambda: _dense(stored, values.value, indices.value))
    dtype = element_type(stored.data_type)
    place = external_place(model, stored) if stored.data_location == pb.TensorProto.EXTERNAL else None
    # No element takes less than a bit, so a shorter message is damaged. That shows before any memory is set aside.
    if place is None and not stored.HasField("raw_data") and stored.ByteSize() < math.prod(shape) // 8:
        raise QnnconvError(f"the stored tensor {stored.name!r} is damaged: it lacks the values for {list(shape)}")
    constant = graph.lazy_constant(shape, dtype, functools.partial(_read, stored, dtype, place))
    return constant if callable(constant.content) else graph.constant(constant.value, dtype)


def external_place(model: Model, stored: "pb.TensorProto") -> tuple[Path, int, int]:
    """The file, offset and length of a tensor's external data, once they are known to be sound."""
    entries = {entry.key: entry.value for entry in stored.external_data}
    location = entries.get("location", "")
    subject = f"the external data of {stored.name!r}"
    if model.path is None:
        raise QnnconvError(f"{subject} is in {location!r}, which only the model's path can locate. Pass the path")
    file = model.path.parent / location
    # Model caches keep a model and its data as links into one other folder.
    homes = (real_path(model.path.parent), real_path(model.path).parent)
    if "\0" in location or not any(real_path(file).is_relative_to(home) for home in homes):
        raise QnnconvError(f"{subject} is in {location!r}, outside the model's folder. Move it beside the model")
    if not file.is_file():
        raise QnnconvError(f"{subject} is in {location!r}, which is missing. Copy that file beside the model")
    if not all(entries.get(key, "0").isdecimal() for key in ("offset", "length")):
        raise QnnconvError(f"{subject} has a damaged offset or length")
    size, offset = file.stat().st_size, int(entries.get("offset", 0))
    unpacked = stored.data_type in _NUMPY_TYPES
    needed = math.prod(stored.dims) * element_type(stored.data_type).itemsize if unpacked else None
    length = int(entries.get("length", size - offset if needed is None else needed))
    if offset + length > size:
        raise QnnconvError(
            f"{location!r} is truncated: it has only {size} bytes, and {subject} ends at {offset + length}"
        )
    if needed not in (None, length):
        raise QnnconvError(f"{subject} is damaged: it has {length} bytes where its shape needs {needed}")
    return file, offset, length


def external_tensors(message: Any) -> "Iterator[pb.TensorProto]":
    """The tensors whose data is in a file, anywhere in a model or in a part of one."""
    if isinstance(message, pb.TensorProto):
        if message.data_location == pb.TensorProto.EXTERNAL:
            yield message
    elif isinstance(message, pb.NodeProto):  # there are many, so only the attributes that can hold one are searched
        yield from (x for a in message.attribute if a.type not in _NUMBERS_AND_TEXT for x in external_tensors(a))
    else:
        for field, value in message.ListFields():
            if field.message_type and field.name != "value_info":
                for each in value if hasattr(value, "extend") else [value]:
                    yield from external_tensors(each)


def inline_external_data(model: Model, part: Any) -> None:
    """Read external data into the tensors of `part`, which was copied from the model."""
    for tensor in external_tensors(part):
        tensor.raw_data = _mapped(*external_place(model, tensor)).tobytes()
        tensor.data_location = pb.TensorProto.DEFAULT
        del tensor.external_data[:]


def _read(stored: "pb.TensorProto", dtype: DType, place: tuple[Path, int, int] | None) -> Array:
    raw = _mapped(*place) if place else stored.raw_data
    try:
        if len(raw) and stored.data_type in _NUMPY_TYPES:
            return np.frombuffer(raw, dtype).reshape(tuple(stored.dims))
        if dtype.name in _LIST_FIELDS:
            return np.array(getattr(stored, _LIST_FIELDS[dtype.name]), dtype).reshape(tuple(stored.dims))
        if dtype.name in _IN_INT32_FIELD:
            numbers = np.array(stored.int32_data, np.int32).reshape(tuple(stored.dims))
            return numbers.astype(np.uint16).view(dtype) if dtype.kind == "f" else numbers.astype(dtype)
        from onnx.numpy_helper import to_array

        return to_array(
            pb.TensorProto(dims=stored.dims, data_type=stored.data_type, raw_data=bytes(raw)) if place else stored
        )
    except (ValueError, TypeError) as error:
        raise QnnconvError(f"the stored tensor {stored.name!r} is damaged: {error}") from None


def _mapped(file: Path, offset: int, length: int) -> Array:
    """Only the pages that are touched are read, so a slice or a few rows of a large tensor cost little."""
    if length < _WORTH_MAPPING:  # each mapping holds a file open, and small constants are kept
        return np.fromfile(file, np.uint8, length, offset=offset)
    return np.memmap(file, np.uint8, "r", offset, length)


def _dense(stored: "pb.SparseTensorProto", values: Array, indices: Array) -> Array:
    dense = np.zeros(tuple(stored.dims), values.dtype)
    try:
        dense.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)] = values
    except (ValueError, IndexError, TypeError) as error:
        raise QnnconvError(f"the sparse tensor {stored.values.name!r} is damaged: {error}") from None
    return dense
