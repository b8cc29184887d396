"""A tensor, which is also the op that computes it: every op has one output."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from qnnconv.errors import Origin, Refusal
from qnnconv.graph.ops import Kind, Trait, ops_with
from qnnconv.graph.types import Array, DType, Shape, is_float

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

    from qnnconv.graph.encoding import Encoding
    from qnnconv.graph.graph import Graph

# A number or an array takes the element type of the tensor beside it.
Operand: TypeAlias = "Tensor | Array | np.generic | float"


def _operator(op: str, swapped: bool = False) -> Callable[[Tensor, Operand], Tensor]:
    def apply(self: Tensor, other: Operand) -> Tensor:
        return self.graph.emit(op, other, self) if swapped else self.graph.emit(op, self, other)

    return apply


class Tensor:
    """Has the model's own type and rank until it is legalized. Matches as `Tensor("Add", [x, y])`."""

    __match_args__ = ("op", "inputs")
    __array_ufunc__ = None  # so that `array * tensor` reaches __rmul__

    def __init__(
        self, graph: Graph, op: str, inputs: tuple[Tensor, ...], params: dict[str, Any], shape: Shape, dtype: DType
    ) -> None:
        self.graph, self.op, self.inputs, self.params = graph, op, inputs, params
        self.shape, self.dtype = shape, dtype
        self.readers: dict[Tensor, None] = {}  # an ordered set, so that conversions are repeatable
        self.origin: Origin | None = graph.origin or (inputs[0].origin if inputs else None)
        self.name: str | None = None  # only the graph's inputs and outputs have one
        self.encoding: Encoding | None = None
        self.content: Array | Callable[[], Array] | None = None
        self.recipe_steps = 0  # how many folded ops `value` has to redo
        self.successor: Tensor | None = None  # what a rewrite put in its place
        self.detached = False

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_float(self) -> bool:
        return is_float(self.dtype)

    @property
    def is_real(self) -> bool:
        """Whether it holds floats, or in a final graph codes that stand for floats."""
        return self.is_float or self.encoding is not None

    @property
    def is_constant(self) -> bool:
        return self.op == "Constant"

    @property
    def value(self) -> Array:
        """A constant's values. Large ones are read and computed anew each time, so that none stays in memory."""
        if self.content is None:
            raise Refusal("an input that must be constant is only known at run time", "Fix it with --constant")
        return self.content() if callable(self.content) else self.content

    @property
    def scalar(self) -> float | None:
        """The one number that a small constant holds throughout, else None."""
        if not isinstance(self.content, np.ndarray) or not self.size:
            return None
        first = self.content.flat[0]
        return first.item() if self.size == 1 or (self.content == first).all() else None

    @property
    def has_one_reader(self) -> bool:
        return len(self.readers) == 1

    def is_a(self, *wanted: str | Kind | Trait) -> bool:
        """Whether its op has any of these names, kinds or traits."""
        return self.op in ops_with(*wanted) or self.op in wanted

    def before(self, *skipped: str | Kind | Trait) -> Tensor:
        """The nearest tensor that is none of these ops, going back along first inputs. It may be this one."""
        x = self
        while x.is_a(*skipped):
            x = x.inputs[0]
        return x

    def apply(self, op: str, *others: Operand, **params: Any) -> Tensor:
        return self.graph.emit(op, self, *others, **params)

    def with_inputs(self, *inputs: Operand, **changes: Any) -> Tensor:
        """The same op over other inputs. A layer stays its own node's, whatever is folded into it."""
        with self.graph.at(self.origin if self.is_a(Trait.PRODUCT) else self.graph.origin):
            return self.graph.emit(self.op, *inputs, **self.params | changes)

    def reshape(self, shape: Sequence[int]) -> Tensor:
        sizes = tuple(map(int, shape))
        if sizes.count(-1) == 1 and (known := -math.prod(sizes)) > 0:
            sizes = tuple(self.size // known if size == -1 else size for size in sizes)
        if sizes == self.shape:
            return self
        return self.inputs[0].reshape(sizes) if self.op == "Reshape" else self.apply("Reshape", shape=sizes)

    def transpose(self, perm: Sequence[int]) -> Tensor:
        axes = tuple(map(int, perm))
        if axes == tuple(range(self.rank)):
            return self
        if self.op == "Transpose" and len(axes) == self.rank:
            return self.inputs[0].transpose([self.params["perm"][axis] for axis in axes])
        return self.apply("Transpose", perm=axes)

    def cast(self, dtype: DTypeLike) -> Tensor:
        return self if self.dtype == dtype else self.apply("Cast", dtype=np.dtype(dtype))

    __add__, __radd__ = _operator("Add"), _operator("Add")
    __mul__, __rmul__ = _operator("Mul"), _operator("Mul")
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", swapped=True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", swapped=True)  # integers truncate, as in ONNX
    __lt__, __le__ = _operator("Less"), _operator("LessEqual")
    __gt__, __ge__ = _operator("Greater"), _operator("GreaterEqual")
    __and__, __or__, __xor__ = _operator("And"), _operator("Or"), _operator("Xor")

    def __neg__(self) -> Tensor:
        return self.apply("Neg")

    def __invert__(self) -> Tensor:
        return self.apply("Not")

    def __bool__(self) -> bool:
        raise TypeError("a tensor has no truth value")

    def __repr__(self) -> str:
        return f"<{self.op} {self.dtype}{list(self.shape)}>"
