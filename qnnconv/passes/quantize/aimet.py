"""Reading AIMET's encodings files, versions 0.6.1 to 2.1.0, and putting them into a model."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from qnnconv.errors import Origin, QnnconvError, UsageError
from qnnconv.files import PathLike
from qnnconv.frontend.builder import OpBuilder, register
from qnnconv.frontend.proto import pb
from qnnconv.frontend.reader import Model
from qnnconv.frontend.topology import initializers, origin_of, reads
from qnnconv.graph import Array, Shape, Tensor
from qnnconv.graph.encoding import Encoding, requantize
from qnnconv.graph.names import NamePool
from qnnconv.graph.ops.definition import resized
from qnnconv.graph.overrides import FLOAT, add_override, layer_of
from qnnconv.passes.quantize.weights import per_channel

PRIVATE_DOMAIN = "_qnnconv"  # the underscore keeps it out of the list of ops
_PRODUCTS = ("Conv", "ConvTranspose", "MatMul", "Gemm")


class Entry(NamedTuple):
    """Before version 2 the file names no axis, and lists blocks output channel first."""

    name: str
    scale: Array
    zero_point: Array
    bits: int
    signed: bool
    axis: int | None = None
    block: int = 0


class Width(NamedTuple):
    """An entry with no range, as Qualcomm's --quantization_overrides allows. `bits` is FLOAT for any float type."""

    name: str
    bits: int


def _width(name: str, dtype: str, bits: Any) -> Width:
    if dtype.lower() not in ("int", "float"):
        raise ValueError(f"{name!r} has the dtype {dtype!r}, which is neither int nor float")
    if dtype.lower() == "int" and not 2 <= int(bits) <= 32:
        raise ValueError(f"{name!r} has no usable bit width")
    return Width(name, int(bits) if dtype.lower() == "int" else FLOAT)


def read_encodings(path: PathLike) -> list[Entry | Width]:
    try:
        stored = json.loads(Path(path).read_bytes())
        version = str(stored.get("version", "0.6.1"))
        reader = {"0": _version_0, "1": _version_1, "2": _version_2}.get(version.partition(".")[0])
        if reader is None:
            raise ValueError(f"its version is {version}, and only 0.6.1 to 2.1.0 are known")
        entries = list(reader(stored))
        for entry in entries:
            if not isinstance(entry.name, str):
                raise ValueError(f"{entry.name!r} is not a tensor's name")
            if isinstance(entry, Width):
                continue
            has_scale = entry.scale.size and (entry.scale > 0).all() and np.isfinite(entry.scale).all()
            if not (has_scale and 2 <= entry.bits <= 32):
                raise ValueError(f"{entry.name!r} has no usable scale or bit width")
        return entries
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
        problem = f"it lacks the key {error}" if isinstance(error, KeyError) else error
        raise QnnconvError(f"{path} is not an AIMET encodings file: {problem}") from None


def _from_offsets(name: str, scale: Any, offset: Any, bits: int, symmetric: bool, block: int = 0) -> Entry:
    """Offsets are those of the unsigned grid."""
    zero_point = -np.rint(np.array(offset, float)).astype(np.int64)
    signed = bool(symmetric and (zero_point == 2 ** (bits - 1)).all())
    return Entry(name, np.array(scale, float), zero_point - signed * 2 ** (bits - 1), bits, signed, None, block)


def _require_whole(name: str, zero_points: Any) -> None:
    if (np.array(zero_points, float) % 1).any():
        raise QnnconvError(
            f"the encoding of {name!r} has a zero point between two codes, which the HTP cannot hold. "
            "Export it with no zero point shift"
        )


def _version_0(stored: dict[str, Any]) -> Iterator[Entry | Width]:
    for name, channels in (stored["activation_encodings"] | stored["param_encodings"]).items():
        first = channels[0]
        dtype = str(first.get("dtype", "int"))
        if dtype.lower() != "int" or not first.keys() & {"scale", "min", "max"}:
            yield _width(name, dtype, first.get("bitwidth"))
            continue
        bits = int(first["bitwidth"])
        scales, offsets = zip(*(_grid(channel, bits) for channel in channels))
        yield _from_offsets(name, scales, offsets, bits, str(first.get("is_symmetric")).lower() == "true")


def _grid(channel: dict[str, Any], bits: int) -> tuple[float, float]:
    """The scale and offset. A range always holds zero, and Qualcomm's manual writes offsets with either sign."""
    channel = {key: float(channel[key]) for key in ("scale", "offset", "min", "max") if channel.get(key) is not None}
    scale = channel.get("scale") or (max(channel["max"], 0) - min(channel["min"], 0)) / (2**bits - 1)
    if "offset" not in channel:
        return scale, min(channel["min"], 0) / scale
    return scale, -abs(channel["offset"]) if channel.get("min", 0) < 0 else channel["offset"]


def _version_1(stored: dict[str, Any]) -> Iterator[Entry | Width]:
    for each in (*stored["activation_encodings"], *stored["param_encodings"]):
        if each["dtype"].upper() != "INT" or "scale" not in each:
            yield _width(each["name"], each["dtype"], each.get("bw"))
            continue
        name, block = each["name"], int(each.get("block_size", 0))
        if each["enc_type"].upper() == "LPBQ":
            steps = np.reshape(each["per_block_int_scale"], (len(each["scale"]), -1))
            scale = (np.array(each["scale"], float)[:, None] * steps).ravel()
            yield Entry(name, scale, np.asarray(0), int(each["compressed_bw"]), True, None, block)
        else:
            _require_whole(name, each.get("zero_point_shift", 0))
            yield _from_offsets(name, each["scale"], each["offset"], int(each["bw"]), each["is_sym"], block)


def _version_2(stored: dict[str, Any]) -> Iterator[Entry | Width]:
    for each in stored["encodings"]:
        if not (kind := re.fullmatch(r"(u?)int(\d+)", each["output_dtype"].lower())):
            yield _width(each["name"], "float" if "float" in each["output_dtype"].lower() else each["output_dtype"], 0)
            continue
        if "per_block_int_scale" in each:
            scale = _expanded(each["per_block_int_scale"], each["per_channel_float_scale"], each["axis"])
        elif isinstance(nested := each["y_scale"], dict):
            scale = _expanded(nested["x"], nested["x_scale"], each["axis"])
        else:
            scale = np.array(each["y_scale"], float)
        _require_whole(each["name"], given := each.get("y_zero_point") or 0)
        zero_point = np.array(given, float).astype(np.int64)
        axis, block = int(each.get("axis", 1) or 0), int(each.get("block_size") or 0)
        yield Entry(each["name"], scale, zero_point, int(kind[2]), not kind[1], axis, block)


def _expanded(per_block: Any, per_channel: Any, block_axis: int) -> Array:
    steps = np.array(per_block, float)
    return steps * np.reshape(per_channel, resized(steps.shape, block_axis % steps.ndim, 1))


def output_axis(reader: "pb.NodeProto", rank: int) -> int:
    """The axis of a node's weights that its output channels lie along."""
    transposed = any(each.name == "transB" and each.i for each in reader.attribute)
    return {"ConvTranspose": 1, "MatMul": rank - 1, "Gemm": 0 if transposed else 1}.get(reader.op_type, 0)


def with_encodings(model: Model, path: PathLike, has_calibration: bool) -> Model:
    """A copy of the model in which each tensor that the file names passes through a node that quantizes it."""
    proto = pb.ModelProto()
    proto.CopyFrom(model.proto)
    graph, entries = proto.graph, {entry.name: entry for entry in read_encodings(path)}
    producers = {name: node for node in graph.node for name in node.output}
    known = {*producers, *(each.name for each in graph.input), *(each.name for each in graph.initializer)}
    if unknown := sorted(entries.keys() - known):
        raise QnnconvError(f"{path} names {len(unknown)} tensors that the model does not have: {unknown[:8]}")
    readers = {name: node for node in graph.node for name in node.input}
    pool, renamed, added = NamePool(known), {}, {}
    constants = _constant_names(graph)
    ranged = [name for name, entry in entries.items() if isinstance(entry, Width) and 0 < entry.bits <= 16]
    if not has_calibration and (ranged := [name for name in ranged if name not in constants]):
        raise UsageError(f"{path} gives {ranged[0]!r} a bit width but no range. Give real inputs with --calibration")
    layers = {
        name: _layers_reading(graph, name, constants)
        for name, e in entries.items()
        if isinstance(e, Width) and name in constants
    }
    for name in entries:
        other = pool.get_unique_name(name)
        if name in producers:
            outputs = producers[name].output
            outputs[list(outputs).index(name)] = other
        else:
            renamed[name] = other
        node = pb.NodeProto(op_type="Encode", domain=PRIVATE_DOMAIN, name=name)
        node.input[:], node.output[:] = ([other], [name]) if name in producers else ([name], [other])
        added[name] = node
    for name, entry in entries.items():  # only now has each node the origin that it will be translated under
        node, channel = added[name], output_axis(readers.get(name, added[name]), 0)
        if isinstance(entry, Width):
            node.op_type = "Override"
            is_weights = name in readers and readers[name].op_type in _PRODUCTS and readers[name].input[1] == name
            facts = [entry.bits, channel if is_weights else None, list(map(origin_of, layers.get(name, ())))]
        else:
            facts = [entry.scale.tolist(), entry.zero_point.tolist(), *entry[3:], channel]
        node.attribute.add(name="entry", type=pb.AttributeProto.STRING, s=json.dumps(facts).encode())
    for node in graph.node:
        node.input[:] = [renamed.get(name, name) for name in node.input]
    graph.node.extend(added.values())
    return model._replace(proto=proto)


def _constant_names(graph: "pb.GraphProto") -> set[str]:
    names = set(initializers(graph))
    for node in graph.node:
        if names.issuperset(reads(node)):
            names.update(node.output)
    return names


def _layers_reading(graph: "pb.GraphProto", name: str, constants: set[str]) -> "list[pb.NodeProto]":
    """The nodes that apply a constant to activations, perhaps after it is transposed or cast."""
    names, found = {name}, []
    for node in graph.node:
        if not names.isdisjoint(node.input):
            if constants.issuperset(node.output):
                names.update(node.output)
            else:
                found.append(node)
    return found


@register("Override", domain=PRIVATE_DOMAIN)
class OverrideBuilder(OpBuilder):
    def build(self, x: Tensor, *, entry: str) -> Tensor:
        bits, channel, layers = json.loads(entry)
        if not x.is_float or bits > 16:
            return x
        if not x.is_constant:
            add_override(x.graph.overrides, layer_of(x).origin, FLOAT if bits == FLOAT else 8 if bits <= 8 else 16)
        elif bits == FLOAT:
            x.graph.overrides |= {Origin(*layer): FLOAT for layer in layers}
        elif x.rank > 1 and channel is not None:
            return requantize(x, per_channel(x.value, channel % x.rank, bits))
        elif x.rank > 1:  # a bias or a gain takes the width that its layer needs
            return requantize(x, Encoding.covering(float(x.value.min()), float(x.value.max()), bits))
        return x


@register("Encode", domain=PRIVATE_DOMAIN)
class EncodeBuilder(OpBuilder):
    def build(self, x: Tensor, *, entry: str) -> Tensor:
        scale, zero_point, bits, signed, axis, block, channel = json.loads(entry)
        if not x.is_float or (bits > 16 and not x.is_constant):
            return x
        try:
            scales, zeros = (_arranged(np.array(each), x.shape, axis, block, channel) for each in (scale, zero_point))
            encoding = Encoding(scales, zeros, bits, signed)
        except (ValueError, IndexError):
            self.require(False, f"its {np.size(scale)} scales do not fit its shape {list(x.shape)}")
        self.require(x.is_constant or encoding.per_tensor, "the HTP takes only one scale for a computed tensor")
        return requantize(x, encoding) if x.is_constant else x.apply("FakeQuantize", encoding=encoding)


def _arranged(numbers: Array, shape: Shape, axis: int | None, block: int, channel: int) -> Array:
    """Scales or zero points, shaped to the tensor's rank. Raises ValueError if they do not fit it."""
    if numbers.size == 1:
        return numbers.reshape(())
    rank = len(shape)
    if not block:
        along = (channel if axis is None else axis) % rank
        return numbers.reshape(resized((1,) * rank, along, shape[along]))
    if axis is not None:
        counts = numbers.shape + (1,) * (rank - numbers.ndim)
        if counts[axis] * block != shape[axis] or any(size % count for size, count in zip(shape, counts, strict=True)):
            raise ValueError
        return numbers.reshape(counts)
    output = channel % rank
    by_output = numbers.reshape(shape[output], shape[1 - output] // block)
    matrix = by_output.T if output else by_output
    return matrix.reshape(matrix.shape + (1,) * (rank - 2))
