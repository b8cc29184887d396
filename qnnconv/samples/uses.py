"""What a graph does with an input: which ops read it, and which of those have weights that were learned."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import TypeAlias

import numpy as np

from qnnconv.graph import Kind, Tensor, Trait
from qnnconv.graph.types import BOOL

ORDERINGS = ("Less", "LessEqual", "Greater", "GreaterEqual")
_MAX_USES = 200  # ops that are looked at for one input
_FILTERS_SEEN = 32  # of a layer; so many tell whether its weights follow a formula
_ASYMMETRY = 0.1  # of the weights' power; random weights differ from their mirror image by 0.7 of it

Use: TypeAlias = tuple[Tensor, Tensor]  # a reader, and the tensor that it reads


def uses(x: Tensor, passes: Callable[[Tensor, Tensor], bool]) -> Iterator[Use]:
    """The readers of `x`, and those of the ops that pass it on."""
    queue, seen = deque([x]), {x}
    while queue and len(seen) < _MAX_USES:
        read = queue.popleft()
        for y in read.readers:
            yield y, read
            if y not in seen and passes(y, read):
                seen.add(y)
                queue.append(y)


def indexes(y: Tensor, read: Tensor) -> bool:
    return y.is_a(Trait.INDEXED) and y.inputs[1] is read


def keeps_values(y: Tensor, read: Tensor) -> bool:
    copies = y.is_a(Kind.MOVEMENT, "CastIn", "Cast", "Select", "Max", "Min", "Clip", "FakeQuantize")
    return copies and not indexes(y, read) and (y.dtype == BOOL) == (read.dtype == BOOL)


def is_arithmetic(y: Tensor, read: Tensor) -> bool:
    outer_product = y.op == "MatMul" and y.inputs[0].shape[-1] == 1
    return keeps_values(y, read) or outer_product or y.op in ("Add", "Sub", "Mul", "Div", "Rem", "ReduceSum", "CumSum")


def reads_as_mask(use: Use) -> bool:
    y, read = use
    source = read.before(Trait.RESHUFFLE, Trait.CAST)
    whole = not source.is_float and source.dtype != np.int16  # 16 bits are the type of sound, and never of masks
    return (
        (y.op == "Cast" and y.dtype == BOOL)
        or (y.op in ("Equal", "NotEqual") and y.inputs[1].scalar in (0, 1))
        or (y.op == "Sub" and y.inputs[0].scalar == 1 and not _is_formula(y))
        or (whole and y.op in ("ReduceSum", "CumSum"))
        or (whole and y.op == "Mul" and y.is_float and y.size > read.size and not y.inputs[1].is_constant)
    )


def _is_formula(complement: Tensor) -> bool:
    """1 - x is no mask beside 1 + x, as in Acos and Atanh, or as the divisor of x, as in a logit."""
    x = complement.inputs[1]
    return any(
        (y.op == "Add" and y.inputs[1].scalar == 1) or (y.op == "Div" and y.inputs == (x, complement))
        for y in x.readers
    )


def is_mask_or_ids(x: Tensor) -> bool:
    return x.dtype == BOOL or any(indexes(*use) or reads_as_mask(use) for use in uses(x, keeps_values))


def is_gate(x: Tensor) -> bool:
    """Whether it is an input that weighs a larger tensor's values, as a soft mask does, and at most is summed too."""
    readers = [use for use in uses(x, keeps_values) if not keeps_values(*use)] if x.op == "Input" else []

    def weighs(y: Tensor, read: Tensor) -> bool:
        return y.op == "Mul" and any(not each.is_constant and each.size == y.size > x.size for each in y.inputs)

    return any(weighs(*use) for use in readers) and all(weighs(y, read) or y.op == "ReduceSum" for y, read in readers)


def weights_of(y: Tensor) -> Tensor | None:
    """The constant factor of a convolution or a matrix product."""
    return next((x for x in y.inputs[1::-1] if x.is_constant), None) if y.is_a(Trait.PRODUCT) else None


def is_learned(y: Tensor) -> bool:
    """Filters from a formula (Sobel, DFT, mel, blur) are symmetric, whole numbers or never negative. Others are not."""
    if (weights := weights_of(y)) is None:
        return False
    if weights.encoding is not None:
        return True
    by_rows = y.op == "MatMul" and (weights is y.inputs[0] or y.params.get("transpose_in1"))
    filters = weights.value.mT if by_rows else weights.value
    filters = filters[..., :: max(filters.shape[-1] // _FILTERS_SEEN, 1)]
    filters = filters.reshape(-1, filters.shape[-1])
    if filters.min() >= 0 or (filters == np.rint(filters)).all():
        return False
    taps = np.flatnonzero(filters.any(1))  # a frame may be padded with zeros to a whole number of steps
    sizes = np.abs(filters[taps[0] : taps[-1] + 1], dtype=np.float64)
    # A periodic window is symmetric about a point half a tap further on.
    asymmetry = min(np.square(sizes - np.roll(sizes[::-1], shift, 0)).sum() for shift in range(1 + (len(sizes) > 8)))
    return bool(asymmetry > _ASYMMETRY * np.square(sizes).sum())


def grows(x: Tensor) -> bool:
    """Whether the graph squares, multiplies or sums this input's raw values, so that their size matters to fp16."""
    found = list(uses(x, _stays_raw))
    if is_mask_or_ids(x) or any(y.op == "Add" and _meets_layer(y, read) for y, read in found):
        return False  # what is added to a learned layer's result is of that result's size
    return any(y.is_float and _enlarges(y, read) for y, read in found)


def _stays_raw(y: Tensor, read: Tensor) -> bool:
    if weights_of(y) is not None:
        return not is_learned(y)
    is_scaled = y.op in ("Mul", "Div") and y.inputs[1].is_constant
    is_scaled |= y.op == "Mul" and any(is_gate(x.before(Kind.MOVEMENT, Trait.CAST)) for x in y.inputs)
    return is_scaled or keeps_values(y, read) or (y.is_a(Trait.HOMOGENEOUS) and not indexes(y, read))


def _enlarges(y: Tensor, read: Tensor) -> bool:
    if y.is_a("Mul", Trait.PRODUCT):
        factors = [x.before(Kind.MOVEMENT, Trait.CAST, "Relu") for x in y.inputs[:2]]
        is_bounded = any(map(_is_bounded, factors))
        # The scores of an attention are of the size that its Softmax was trained on.
        return not is_bounded and not (y.op == "MatMul" and any(z.op == "Softmax" for z, _ in uses(y, is_arithmetic)))
    return y.is_a("ReduceSum", "CumSum", Trait.NORM) or (y.op == "Pow" and (y.inputs[1].scalar or 0) > 1)


def _is_bounded(x: Tensor) -> bool:
    return x.is_constant or x.dtype == BOOL or x.is_a("Sigmoid", "Softmax", "Tanh") or is_gate(x)


def _meets_layer(y: Tensor, read: Tensor) -> bool:
    return any(is_learned(x.before(Kind.MOVEMENT, Kind.ELEMENTWISE)) for x in y.inputs if x is not read)
