"""What every builder would otherwise repeat: the graph's ports, layouts, constants and names."""

import functools
import math
from typing import TYPE_CHECKING, Any

import numpy as np

from qnnconv.errors import Obstacle, Refusal
from qnnconv.frontend.conditional import ConditionalGraph, aborting_if
from qnnconv.frontend.limits import MAX_RANK, Budget
from qnnconv.frontend.proto import pb
from qnnconv.frontend.reader import Model
from qnnconv.frontend.topology import standard_domain
from qnnconv.frontend.weights import stored_constant
from qnnconv.graph import DType, Graph, Shape, Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.names import NamePool
from qnnconv.graph.types import FLOAT32, INT64
from qnnconv.samples.arrays import MAX_PORT_RANK, Port

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, DTypeLike


class ModelWrapper:
    """The graph under construction. Tensors are objects, so an equal cast or transpose is made only once."""

    def __init__(self, source: Model) -> None:
        self.source, self.graph = source, ConditionalGraph()
        self.functions = {(standard_domain(f.domain), f.name, f.overload): f for f in source.proto.functions}
        self.budget = Budget(self.functions)
        self.obstacles: list[Obstacle] = []
        self.failures = 0  # nodes that gave no tensors, by their own fault or another's
        self.stranded: dict[Tensor, None] = {}  # the tensors that those nodes read, in order
        self._invalid_paths: list[Tensor] = []
        self._input_names = set[str]()
        self._stored: dict[int, tuple[Any, Tensor]] = {}  # by the proto's id, which stays its own while it is held
        self._names = NamePool(info.name for info in (*source.proto.graph.input, *source.proto.graph.output))

    def constant(self, value: "ArrayLike", dtype: "DTypeLike | None" = None) -> Tensor:
        return self.graph.constant(value, dtype)

    def stored(self, proto: "pb.TensorProto | pb.SparseTensorProto") -> Tensor:
        """One tensor however often it is read, so that the steps of a loop share their weights."""
        if id(proto) not in self._stored:
            self._stored[id(proto)] = proto, stored_constant(self.graph, self.source, proto)
        return self._stored[id(proto)][1]

    def if_read(self, proto: object) -> Tensor | None:
        """An initializer's tensor, if a node has read it."""
        return self._stored[id(proto)][1] if id(proto) in self._stored else None

    def channels_last(self, x: Tensor) -> Tensor:
        return fn.move_axis(x, 1, -1)

    def channels_first(self, x: Tensor) -> Tensor:
        """Cancels against the next `channels_last`."""
        return fn.move_axis(x, -1, 1)

    def note(self, text: str) -> None:
        """Tell the user, in the summary and the report."""
        if text not in self.graph.notes:
            self.graph.notes.append(text)

    def fail_run_if(self, condition: Tensor) -> None:
        outer = self.graph.condition
        self._invalid_paths.append(condition if outer is None else outer & condition)

    def add_input(self, port: Port) -> Tensor:
        """The input as builders see it. The cast becomes int64 to int32, or float32 to fp16, on the chip."""
        if len(port.shape) > MAX_RANK:
            raise Refusal(f"it has rank {len(port.shape)}, and the limit is {MAX_RANK}")
        if 0 in port.shape:
            self.graph.notes.append(f"input {port.name!r} is empty, so the binary does without it")
            return self.constant(np.zeros(port.shape), port.dtype)
        self._input_names.add(port.name)
        x = self.graph.add_input(port.name, *self._port_type("input", port))
        return x.apply("CastIn", dtype=port.dtype).reshape(port.shape)

    def add_output(self, name: str, value: Tensor) -> None:
        if not value.size:
            cure = "Leave it out with --outputs, or write an EPContext model with -o FILE.onnx"
            raise Refusal(f"the output is empty, of shape {list(value.shape)}", cure)
        shape, dtype = self._port_type("output", Port(name, value.shape, value.dtype))
        if name in self._input_names:
            original, name = name, self._names.get_unique_name(f"{name}_out")
            self.graph.notes.append(f"output {original!r} is also an input, so the binary calls it {name!r}")
        while self._invalid_paths:
            value = aborting_if(self._invalid_paths.pop(), value)
        self.graph.add_output(name, value.reshape(shape), dtype)

    def placeholder(self, shape: Shape, dtype: DType) -> Tensor:
        return self.add_input(Port(self._names.get_unique_name("unknown"), shape, dtype))

    @functools.cached_property
    def declared_types(self) -> "dict[str, pb.TypeProto]":
        """What the file says of its tensors. It may be stale, so it counts only where nothing else tells."""
        graph = self.source.proto.graph
        return {info.name: info.type for info in (*graph.value_info, *graph.output)}

    def partial_graph(self) -> Graph:
        """After failures: a graph in which every translated node leads to an output."""
        ends = [x for x in self.stranded if not x.is_constant and is_port_type(x.dtype)]
        for x in ends or [self.constant(0, FLOAT32)]:  # a graph has at least one
            self.add_output(self._names.get_unique_name("stranded"), x)
        self.graph.prune()
        return self.graph

    def _port_type(self, side: str, port: Port) -> tuple[Shape, DType]:
        """The shape and type that the binary has for one of the model's inputs or outputs."""
        if "\0" in port.name:
            raise Refusal("its name holds a NUL character, which would end it in the binary", "Rename it")
        if port.dtype.kind in "OSU":
            raise Refusal("it holds strings, which the HTP has no type for", "Use --cpu-fallback, or cut the graph")
        if not is_port_type(port.dtype):
            cure = "Use --cpu-fallback, or put a Cast to a plain type next to it in the model"
            raise Refusal(f"a binary cannot take or give {port.dtype}", cure)
        if (adapted := as_binary_port(port)) != port:
            before, after = (f"{each.dtype}{list(each.shape)}" for each in (port, adapted))
            self.graph.notes.append(f"{side} {port.name!r} is {before} in the model and {after} in the binary")
        return adapted.shape, adapted.dtype


def as_binary_port(port: Port) -> Port:
    """The port as a binary has it: flat if its rank is 0 or too high, and in a type that QNN has."""
    shape = port.shape if 1 <= len(port.shape) <= MAX_PORT_RANK else (math.prod(port.shape),)
    return Port(port.name, shape, {"float64": FLOAT32, "uint64": INT64}.get(port.dtype.name, port.dtype))


def is_port_type(dtype: DType) -> bool:
    return dtype.kind in "biuf" and dtype.type.__module__ == "numpy"
