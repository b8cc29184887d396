"""What the table says about an op."""

import functools
from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from qnnconv.errors import Refusal
from qnnconv.graph.ops.blocks import blockwise
from qnnconv.graph.types import Array, DType, Shape, working_type


class Kind(Enum):
    ELEMENTWISE = auto()  # operands have one rank and broadcast
    ROWWISE = auto()  # works along the last axis alone; further inputs are vectors of that length
    MOVEMENT = auto()  # only copies values
    REDUCTION = auto()  # shrinks `axes` or `axis` to length 1
    OTHER = auto()


class Trait(Enum):
    """What passes need to know of an op. `traits.py` gives each op its own."""

    VIEW = auto()  # gives every value of its one input once, in another shape or order
    RESHUFFLE = auto()  # a view, or picks or repeats values of its one input by places that are fixed
    INDEXED = auto()  # its second input holds indices into its first
    PRODUCT = auto()  # sums of products of its first two inputs: a convolution or a matrix product
    NORM = auto()  # normalises its first input, then applies a gain and a bias
    COMPARISON = auto()  # of two inputs, element by element
    SEARCH = auto()  # gives the places of the largest or smallest values
    SELECTS = auto()  # each result is one of its input values, or a number among its parameters
    AVERAGES = auto()  # each result is a weighted mean of input values
    HOMOGENEOUS = auto()  # f(s * x) = s * f(x) for s > 0, if its numeric parameters are scaled too
    JUMPS = auto()  # a tiny change in an input can change the result altogether
    CAST = auto()  # gives the same values in another type


class OpDef(NamedTuple):
    """`shape` takes the inputs' shapes and `evaluate` their values; both take the op's parameters as keywords."""

    qnn: str | None  # None for an op that legalization decomposes
    kind: Kind
    shape: Callable[..., Sequence[int]]
    evaluate: Callable[..., Any]
    dtype: DType | None = None  # by default the `dtype` parameter, else the type of input `typed_by`
    typed_by: int = 0
    qnn_params: Mapping[str, Any] = {}  # sent to the SDK beside the op's own
    commutative: bool = False
    folds: bool = True
    traits: frozenset[Trait] = frozenset()

    def result_type(self, inputs: Sequence[DType], params: Mapping[str, Any]) -> DType:
        return self.dtype if self.dtype is not None else params.get("dtype", inputs[self.typed_by])

    def run(self, inputs: Sequence[Array], params: Mapping[str, Any], dtype: DType) -> Array:
        with np.errstate(all="ignore"):
            is_rowwise = self.kind is Kind.ROWWISE
            has_temporaries = is_rowwise or (self.kind is Kind.ELEMENTWISE and not isinstance(self.evaluate, np.ufunc))
            if has_temporaries:
                return blockwise(functools.partial(self.evaluate, **params), inputs, working_type(dtype), is_rowwise)
            return np.asarray(self.evaluate(*inputs, **params)).astype(working_type(dtype), copy=False)


OPS: dict[str, OpDef] = {}


@functools.cache
def ops_with(*wanted: str | Kind | Trait) -> frozenset[str]:
    """The ops that have any of these names, kinds or traits."""
    return frozenset(op for op, each in OPS.items() if not {op, each.kind, *each.traits}.isdisjoint(wanted))


def same_shape(first: Shape, *_others: Shape, **_params: Any) -> Shape:
    return first


def broadcast_shape(first: Shape, *others: Shape, **_params: Any) -> Shape:
    if all(other == first for other in others):
        return first
    try:
        return np.broadcast_shapes(first, *others)
    except ValueError:
        raise Refusal(f"shapes {' and '.join(str(list(s)) for s in (first, *others))} do not broadcast") from None


def resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Refusal(reason)
