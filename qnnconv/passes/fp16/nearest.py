"""The search for the nearest centroid, whose squared distances are far larger than the gaps that decide it."""

import math

import numpy as np

from qnnconv.graph import Kind, Tensor, Trait
from qnnconv.graph import functions as fn
from qnnconv.graph.rewrite import Rules
from qnnconv.graph.simulation import to_fp16

_PEAK_EXPONENT = 8  # of the largest constant, which leaves room for inputs far larger than the centroids
_MAX_DEPTH = 6  # ops between the product and the search

rules = Rules()


@rules("ArgMin", "ArgMax")
def search_relative_to_the_best(y: Tensor) -> Tensor | None:
    """ArgMin(|x|² + x @ w + b) -> ArgMin(x @ w + b - best), for an input x. A first product finds about the best
    value, and a second takes it away before it rounds, so that near ties keep their digits. |x|² changes nothing."""
    terms = _terms(y.inputs[0].before("Sqrt"), 1, _MAX_DEPTH)
    varying = [(x, factor) for x, factor in terms if x.shape[-1] > 1]
    products = [(x, factor) for x, factor in varying if not x.is_constant]
    if y.params["axis"] != y.rank - 1 or len(products) != 1 or all(x.is_constant for x, _ in {*terms} - {*varying}):
        return None
    (product, factor), offsets = products[0], [(x, factor) for x, factor in varying if x.is_constant]
    if not _is_product_of_input(product) or product.shape != y.inputs[0].shape:
        return None
    if any(x.size != x.shape[-1] for x, _ in offsets):
        return None
    x, w = product.inputs
    offset = sum((each.value.ravel() * np.float64(times) for each, times in offsets), np.zeros(product.shape[-1]))
    table = np.vstack([w.value * np.float64(factor), offset])
    table -= table.mean(1, keepdims=True)
    if not 0 < (peak := np.abs(table).max()) < math.inf:
        return None
    table *= 2.0 ** (_PEAK_EXPONENT - math.ceil(math.log2(peak)))
    high, rows = to_fp16(table), fn.pad_axis(x, -1, 0, 1, 1)
    best = fn.reduce(y.op.replace("Arg", "Reduce"), fn.matmul(rows, y.graph.constant(high, x.dtype)), [-1])
    weights = y.graph.constant(np.vstack([high, table - high, -np.ones_like(offset)]), x.dtype)
    return y.with_inputs(fn.matmul(fn.concat([rows, rows, best], -1), weights))


def _terms(x: Tensor, factor: float, depth: int) -> list[tuple[Tensor, float]]:
    """The tensors, each with a factor, that `x` is the sum of."""
    match x if depth else None:
        case Tensor("Add" | "Sub", [a, b]):
            return _terms(a, factor, depth - 1) + _terms(b, factor if x.op == "Add" else -factor, depth - 1)
        case Tensor("Mul", [a, b]) if b.scalar is not None:
            return _terms(a, factor * b.scalar, depth - 1)
        case Tensor("Neg", [a]):
            return _terms(a, -factor, depth - 1)
    return [(x, factor)]


def _is_product_of_input(y: Tensor) -> bool:
    if y.op != "MatMul" or not y.is_float or y.params.get("transpose_in1"):
        return False
    x, w = y.inputs
    return w.is_constant and w.rank == 2 and not w.encoding and x.before(Kind.MOVEMENT, Trait.CAST).op == "Input"
