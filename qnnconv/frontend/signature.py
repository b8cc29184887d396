"""The model's inputs once the user's shapes, dimensions and constants are applied."""

import shlex
from collections.abc import Iterable, Sequence

import numpy as np

from qnnconv.errors import QnnconvError, Refusal, UsageError
from qnnconv.frontend.proto import pb
from qnnconv.frontend.topology import initializers
from qnnconv.frontend.weights import Dims, declared_dims, element_type
from qnnconv.graph import Array, DType
from qnnconv.options import Options
from qnnconv.samples.arrays import Port


def fed_inputs(graph: "pb.GraphProto") -> "dict[str, pb.ValueInfoProto]":
    """The inputs that have no stored value."""
    stored = initializers(graph)
    return {info.name: info for info in graph.input if info.name not in stored}


def fix_inputs(graph: "pb.GraphProto", options: Options, used: set[str]) -> tuple[list[Port], dict[str, Array]]:
    """The run-time inputs, and the values of those made constant. A cut graph keeps only the inputs `used`."""
    inputs = fed_inputs(graph)
    declared = {info.name: info for info in graph.input}
    if twice := [info.name for info in graph.input if info.type != declared[info.name].type]:
        raise QnnconvError(f"the model is invalid: it has two different inputs named {twice[0]!r}")
    _require_known("--input-shape", options.input_shapes, list(inputs))
    _require_known("--input-range", options.input_ranges, list(inputs))
    _require_known("--constant", options.constants, list(declared))
    symbols = [d for info in inputs.values() for d in declared_dims(info.type) or () if isinstance(d, str) and d]
    _require_known("--dim", options.dims, list(dict.fromkeys(symbols)))
    if any(size < 0 for sizes in (options.dims.values(), *options.input_shapes.values()) for size in sizes):
        raise UsageError("a dimension cannot be negative")

    sizes = _symbol_sizes(inputs, options)
    shapes = {name: _shape(declared[name], options, sizes) for name in (*inputs, *options.constants)}
    constants = {name: _constant(declared[name], shapes[name], value) for name, value in options.constants.items()}
    kept = {name: shapes[name] for name in inputs if name not in constants and (name in used or not options.outputs)}
    types = {name: _element_type(inputs[name]) for name in kept}
    _require_fixed(kept)
    return [Port(name, tuple(map(int, dims or ())), types[name]) for name, dims in kept.items()], constants


def _require_known(option: str, given: Iterable[str], known: list[str]) -> None:
    if unknown := sorted(set(given) - set(known)):
        raise UsageError(f"{option} names {unknown[0]!r}, but the model has only {known[:50]}")


def _element_type(info: "pb.ValueInfoProto") -> DType:
    if not info.type.HasField("tensor_type"):
        raise QnnconvError(f"input {info.name!r} is not a tensor, and a binary takes only tensors")
    try:
        return element_type(info.type.tensor_type.elem_type)
    except Refusal as refusal:
        raise QnnconvError(f"the model is invalid: for input {info.name!r}, {refusal}") from None


def _symbol_sizes(inputs: "dict[str, pb.ValueInfoProto]", options: Options) -> dict[str, int]:
    """A shape given for one input also sizes the dimensions that it shares with others, unless two shapes disagree."""
    seen: dict[str, set[int]] = {}
    for name, shape in options.input_shapes.items():
        for dim, size in zip(declared_dims(inputs[name].type) or (), shape):
            if isinstance(dim, str) and dim:
                seen.setdefault(dim, set()).add(size)
    return {dim: min(sizes) for dim, sizes in seen.items() if len(sizes) == 1} | dict(options.dims)


def _shape(info: "pb.ValueInfoProto", options: Options, sizes: dict[str, int]) -> Dims | None:
    dims, given = declared_dims(info.type), options.input_shapes.get(info.name)
    if given is None:
        return dims and [sizes.get(dim, dim) if isinstance(dim, str) else dim for dim in dims]
    if dims is not None and not _fits(given, dims):
        raise UsageError(f"--input-shape gives {info.name!r} the shape {list(given)}, but the model declares {dims}")
    return list(given)


def _fits(shape: Sequence[int], dims: Dims) -> bool:
    return len(shape) == len(dims) and all(isinstance(dim, str) or dim == size for dim, size in zip(dims, shape))


def _constant(info: "pb.ValueInfoProto", dims: Dims | None, given: object) -> Array:
    dtype = _element_type(info)
    try:
        value = np.asarray(given).astype(dtype)
        if dtype.kind in "iub" and (value != np.asarray(given)).any():
            raise ValueError(f"it is not exactly a {dtype}")
        if dims is None or _fits(value.shape, dims):
            return value
        shape = [dim if isinstance(dim, int) else -1 for dim in dims]
        return np.full(shape, value.item(), dtype) if value.size == 1 and -1 not in shape else value.reshape(shape)
    except (ValueError, TypeError, OverflowError) as error:
        raise UsageError(f"--constant for {info.name!r} does not fit {dtype}{dims}: {error}") from None


def _require_fixed(shapes: dict[str, Dims | None]) -> None:
    open_ = {name: dims for name, dims in shapes.items() if dims is None or any(isinstance(d, str) for d in dims)}
    if not open_:
        return
    pastes: list[str] = []
    for name, dims in open_.items():
        symbols = [dim for dim in dims or () if isinstance(dim, str)]
        if dims is not None and all(symbols) and len(set(symbols)) == len(symbols):
            pastes += (f"--dim {shlex.quote(f'{symbol}=1')}" for symbol in symbols)
        else:
            sizes = ",".join("1" if isinstance(dim, str) else str(dim) for dim in dims or [1])
            pastes.append(f"--input-shape {shlex.quote(f'{name}={sizes}')}")
    listed = ", ".join(f"{name!r} {'of any shape' if dims is None else dims}" for name, dims in list(open_.items())[:8])
    raise QnnconvError(
        f"a binary has fixed shapes, but these inputs have open dimensions: {listed}.\n"
        f"Add this, with your sizes in place of the 1s: {' '.join(dict.fromkeys(pastes))}"
    )
