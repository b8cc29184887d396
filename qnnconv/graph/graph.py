"""The graph and its links. Constant folding and common subexpression elimination happen in `emit`, as ops are made."""

from __future__ import annotations

import contextlib
import copy
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from qnnconv.errors import Origin, Refusal
from qnnconv.graph.encoding import Rounding, carried_encoding
from qnnconv.graph.ops import OPS, Kind
from qnnconv.graph.overrides import pass_on_overrides
from qnnconv.graph.tensor import Operand, Tensor
from qnnconv.graph.types import Array, DType, Shape, working_type

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, DTypeLike

MAX_ELEMENTS = 2**31 - 1  # what an int32 index reaches
SMALL_CONSTANT = 2**14  # elements; larger constants are computed only when they are needed
SHARED_CONSTANT = 2**10  # elements; equal constants up to this size are one tensor
MAX_RECIPE_STEPS = 64  # folded ops that a lazy constant redoes when it is read; beyond them its value is kept


class Graph:
    def __init__(self, name: str = "main") -> None:
        self.name = name
        self.inputs: list[Tensor] = []
        self.outputs: list[Tensor] = []
        self.named: dict[str, Tensor] = {}  # by ONNX name; `current` gives one's value after rewrites
        self.rewrites: Counter[str] = Counter()
        self.notes: list[str] = []  # for the user, in the summary and the report
        self.input_limits: dict[str, tuple[float, float]] = {}  # values beyond these are misread; set by the last stage
        self.domains: dict[str, tuple[int, int]] = {}  # the values of an input that its ops are defined for
        self.rounding: Rounding = "even"  # where ties go, in the constants that are quantized here
        self.stages_done = 0  # how many of the pipeline's stages it has been through
        self.disabled_rules: frozenset[str] = frozenset()  # by name; `rewrite` skips them
        self.overrides: dict[Origin | None, int] = {}  # the bits of a node's activations, where the user gave them
        self.origin: Origin | None = None  # stamped on new tensors; only `at` sets it
        self.fresh: list[Tensor] = []  # tensors linked in since the last `prune`
        self._known: dict[Any, Tensor] = {}  # computed tensors by `_key`, and small constants by their values

    @contextlib.contextmanager
    def at(self, origin: Origin | None) -> Iterator[None]:
        """Tensors made within the block are traced to this ONNX node. Elsewhere they take their first input's."""
        outer, self.origin = self.origin, origin
        try:
            yield
        finally:
            self.origin = outer

    def add_input(self, name: str, shape: Shape, dtype: DType) -> Tensor:
        tensor = self._create("Input", (), {}, shape, dtype)
        tensor.name = name
        tensor.origin = tensor.origin or Origin(name, "input")
        self.inputs.append(tensor)
        return tensor

    def add_output(self, name: str, value: Tensor, dtype: DType) -> Tensor:
        tensor = self._create("CastOut", (self.current(value),), {"dtype": dtype}, value.shape, dtype)
        tensor.name = name
        tensor.origin = tensor.origin or Origin(name, "output")
        self.outputs.append(tensor)
        return tensor

    def constant(self, value: ArrayLike, dtype: DTypeLike | None = None) -> Tensor:
        declared = np.asarray(value).dtype if dtype is None else np.dtype(dtype)
        with np.errstate(all="ignore"):
            array = np.asarray(value).astype(working_type(declared), copy=False)
        key = (declared, array.shape, array.tobytes()) if array.size <= SHARED_CONSTANT else None
        if (known := self._known.get(key)) is not None:
            return known
        tensor = self._create("Constant", (), {}, array.shape, declared)
        tensor.content = array
        if key is not None:
            self._known[key] = tensor
        return tensor

    def lazy_constant(self, shape: Shape, dtype: DType, load: Callable[[], Array]) -> Tensor:
        """A constant of its own, never shared with an equal one, whose values `load` gives on demand."""
        tensor = self._create("Constant", (), {}, shape, dtype)
        tensor.content = lambda: np.asarray(load()).astype(working_type(dtype), copy=False)
        if tensor.size <= SMALL_CONSTANT:
            tensor.content = tensor.value.copy()  # a view would keep a large array, or its mapped file, open
        return tensor

    def emit(self, op: str, *operands: Operand, **params: Any) -> Tensor:
        """Apply an op from the table. An equal op is reused, and one over constants is constant folded."""
        definition = OPS[op]
        inputs = self._tensors(operands)
        if definition.kind is Kind.ELEMENTWISE:
            rank = max(x.rank for x in inputs)
            inputs = tuple(x if x.rank == rank else x.reshape((1,) * (rank - x.rank) + x.shape) for x in inputs)
        if definition.commutative and inputs[0].is_constant:
            inputs = inputs[::-1]
        key = _key(op, inputs, params)
        if (known := self._find(key)) is not None:
            return known
        shape = tuple(definition.shape(*(x.shape for x in inputs), **params))
        dtype = definition.result_type([x.dtype for x in inputs], params)
        if 0 in shape:
            return self.constant(np.zeros(shape), dtype)
        if definition.folds and all(x.is_constant for x in inputs):
            result = self._constant_fold(op, inputs, params, shape, dtype)
        else:
            result = self._create(op, inputs, params, shape, dtype)
        self._known[key] = result
        return result

    def equivalent(self, tensor: Tensor) -> Tensor:
        """What `emit` would give for a tensor whose inputs were replaced: often the tensor itself."""
        definition, constant = OPS[tensor.op], [x.is_constant for x in tensor.inputs]
        if definition.folds and (all(constant) or (definition.commutative and constant[0])):
            return tensor.with_inputs(*tensor.inputs)
        key = _key(tensor.op, tensor.inputs, tensor.params)
        known = self._find(key)
        self._known[key] = tensor if known is None else known
        return self._known[key]

    def order(self, ends: Iterable[Tensor] | None = None) -> list[Tensor]:
        """The tensors that `ends` (by default the outputs) depend on, each after its inputs."""
        done: dict[Tensor, None] = {}
        stack = [(end, False) for end in reversed(list(self.outputs if ends is None else ends))]
        while stack:
            tensor, expanded = stack.pop()
            if expanded:
                done[tensor] = None
            elif tensor not in done:
                stack.append((tensor, True))
                stack.extend((x, False) for x in reversed(tensor.inputs) if x not in done)
        return list(done)

    def replace(self, old: Tensor, new: Tensor, readers: Iterable[Tensor] | None = None) -> None:
        """Make `old`'s readers, or only the given ones, read `new`, which holds the same values."""
        assert old.shape == new.shape, f"{new} cannot stand for {old}"
        if (new := self.current(new)) is old:
            return
        for reader in list(old.readers if readers is None else readers):
            reader.inputs = tuple(new if x is old else x for x in reader.inputs)
            new.readers[reader] = None
            del old.readers[reader]
        if not old.readers and not old.is_constant:  # an equal constant may be asked for again
            old.successor = new
            self._detach([old])
            if self.overrides:
                pass_on_overrides(old, new)

    def insert_after(self, x: Tensor, op: str, **params: Any) -> Tensor:
        """Put an op between `x` and all its readers."""
        new = x.apply(op, **params)
        self.replace(x, new, [reader for reader in x.readers if reader is not new])
        return new

    def rewire(self, tensor: Tensor, inputs: Iterable[Tensor]) -> None:
        """Give an op other inputs in place. The next `prune` unlinks those that nothing reads any more."""
        for x in tensor.inputs:
            x.readers.pop(tensor, None)
        self.fresh += tensor.inputs
        tensor.inputs = tuple(inputs)
        self._attach(tensor)

    def prune(self) -> None:
        """Unlink new tensors that nothing reads, so that reader counts are true."""
        self._detach(self.fresh)
        self.fresh = []

    def current(self, tensor: Tensor) -> Tensor:
        """What stands for `tensor` now. If rewrites dropped it, it is rebuilt from what remains."""
        tensor = latest(tensor)
        stack = [tensor]
        while stack:
            if (dropped := stack.pop()).detached:
                dropped.inputs = tuple(map(latest, dropped.inputs))
                self._attach(dropped)
                stack.extend(dropped.inputs)
        return tensor

    def copy(self) -> tuple[Graph, dict[Tensor, Tensor]]:
        """A graph that can be rewritten apart from this one, and each tensor's clone in it. Weights are shared."""
        other, mapping = Graph(self.name), dict[Tensor, Tensor]()
        for tensor in self.order([*self.inputs, *self.outputs]):
            clone = mapping[tensor] = copy.copy(tensor)
            clone.graph, clone.readers = other, {}
            clone.inputs = tuple(mapping[x] for x in tensor.inputs)
            clone.params = tensor.params.copy()
            other._attach(clone)
            if clone.inputs and clone.name is None:
                other._known[_key(clone.op, clone.inputs, clone.params)] = clone
        for key, x in self._known.items():
            if x in mapping and isinstance(key[0], np.dtype):  # a small constant, filed under its values
                other._known[key] = mapping[x]
        other.rounding, other.stages_done, other.disabled_rules = self.rounding, self.stages_done, self.disabled_rules
        other.inputs, other.outputs = [mapping[x] for x in self.inputs], [mapping[y] for y in self.outputs]
        other.named = {name: mapping[latest(x)] for name, x in self.named.items() if latest(x) in mapping}
        other.rewrites, other.notes, other.fresh = self.rewrites.copy(), self.notes.copy(), []
        other.overrides = self.overrides.copy()
        other.input_limits, other.domains = self.input_limits.copy(), self.domains.copy()
        return other, mapping

    def _find(self, key: tuple[Any, ...]) -> Tensor | None:
        known = self._known.get(key)
        stale = known is None or known.detached or not (known.is_constant or known.inputs == key[1])
        return None if stale else known

    def _tensors(self, operands: tuple[Operand, ...]) -> tuple[Tensor, ...]:
        like = next(x for x in reversed(operands) if isinstance(x, Tensor))
        return tuple(self.current(x) if isinstance(x, Tensor) else self.constant(x, like.dtype) for x in operands)

    def _create(
        self, op: str, inputs: tuple[Tensor, ...], params: dict[str, Any], shape: Shape, dtype: DType
    ) -> Tensor:
        tensor = Tensor(self, op, inputs, params, shape, dtype)
        if min(shape, default=0) < 0:
            raise Refusal(f"its result would have the shape {list(shape)}")
        if tensor.size > MAX_ELEMENTS:
            raise Refusal(f"a tensor of shape {list(shape)} is too large: the limit is {MAX_ELEMENTS:,} elements")
        if inputs:
            self._attach(tensor)
        return tensor

    def _constant_fold(
        self, op: str, inputs: tuple[Tensor, ...], params: dict[str, Any], shape: Shape, dtype: DType
    ) -> Tensor:
        def compute() -> Array:
            return OPS[op].run([x.value for x in inputs], params, dtype)

        encoding = carried_encoding(op, inputs, params)
        result = self.lazy_constant(shape, dtype, compute)
        if callable(result.content):
            result.recipe_steps = 1 + sum(x.recipe_steps for x in inputs)
            if result.recipe_steps > MAX_RECIPE_STEPS:
                result.content, result.recipe_steps = result.value, 0
        elif encoding is None:
            return self.constant(result.value, dtype)
        result.encoding = encoding
        return result

    def _attach(self, tensor: Tensor) -> None:
        tensor.detached = False
        self.fresh.append(tensor)
        for x in tensor.inputs:
            x.readers[tensor] = None

    @staticmethod
    def _detach(candidates: list[Tensor]) -> None:
        stack = list(candidates)
        while stack:
            tensor = stack.pop()
            if tensor.inputs and not tensor.readers and not tensor.detached and tensor.name is None:
                tensor.detached = True
                for x in tensor.inputs:
                    x.readers.pop(tensor, None)
                stack.extend(tensor.inputs)


def _key(op: str, inputs: tuple[Tensor, ...], params: dict[str, Any]) -> tuple[Any, ...]:
    return (op, inputs, *sorted(params.items()))


def latest(tensor: Tensor) -> Tensor:
    """What rewrites have put in a tensor's place, or the tensor itself. Unlike `Graph.current` it changes nothing."""
    while tensor.successor is not None:
        tensor = tensor.successor
    return tensor
