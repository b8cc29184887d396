"""Made-up inputs to try a model on, each guessed from what the graph does with it."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Literal, TypeAlias, get_args

import numpy as np

from qnnconv.graph import Array, Graph, Kind, Tensor, Trait
from qnnconv.graph.interpret import trace
from qnnconv.graph.types import BOOL

# Nothing in a graph says how large its floats and bytes are, so there is a choice.
Style: TypeAlias = Literal["normal", "positive", "small", "minute"]
STYLES: tuple[Style, ...] = get_args(Style)
_RANGES = {"positive": (0.5, 1.0), "small": (0.005, 0.01), "minute": (1e-4, 2e-4)}
_BYTES = {"positive": (100, 127), "small": (16, 47), "minute": (0, 1)}

_ORDERINGS = ("Less", "LessEqual", "Greater", "GreaterEqual")
_MAX_USES = 200  # ops that are looked at for one input

Use: TypeAlias = tuple[Tensor, Tensor]  # a reader, and the tensor that it reads


def made_up_inputs(graph: Graph, style: Style = "normal", seed: int = 0) -> dict[str, Array]:
    rng = np.random.default_rng(seed)
    feeds = {str(x.name): np.asarray(_made_up(x, rng, style), x.dtype) for x in graph.inputs}
    indexing = {x: [y for y, read in _uses(x, _is_arithmetic) if _indexes(y, read)] for x in graph.inputs}
    for _ in range(32):  # indices that are computed from an input can still be too large; 32 halvings leave 0
        if (y := _first_out_of_range(graph, feeds, [y for found in indexing.values() for y in found])) is None:
            break
        for x in graph.inputs:
            if y in indexing[x] and x.dtype != BOOL:
                feeds[str(x.name)] = (feeds[str(x.name)] // 2).astype(x.dtype)
    return feeds


def _made_up(x: Tensor, rng: np.random.Generator, style: Style) -> Array:
    direct = list(_uses(x, _keeps_values))
    if x.dtype == BOOL:
        return _mask(x, direct)
    if x.dtype.itemsize == 1 and style != "normal":
        return rng.integers(*_BYTES[style], x.shape, endpoint=True)
    if tables := [y.inputs[0].shape[y.params.get("axis", 0)] for y, read in direct if _indexes(y, read)]:
        return _ids(x, min(*tables, np.iinfo(x.dtype).max if x.dtype.kind in "iu" else 2048), rng)
    if x.is_float:
        return _floats(x, direct, rng, style)
    if x.dtype.itemsize == 1 and not any(map(_reads_as_mask, direct)):  # pixels, codes or packed bytes
        return rng.integers(np.iinfo(x.dtype).min, np.iinfo(x.dtype).max, x.shape, endpoint=True)
    steps = np.broadcast_to(np.arange(x.shape[-1]), x.shape)
    nearby = list(_uses(x, _is_arithmetic))
    if counters := [c for y, _ in nearby if y.op in _ORDERINGS for c in y.inputs if c.is_constant and c.size > 1]:
        last = int(min(c.value.max() for c in counters))  # lengths, or positions in a cache
        return np.maximum(last - (steps[..., ::-1] if x.rank > 1 else 0 * steps), 1)
    if x.size == 1 and (settings := [n for y, _ in direct if y.op == "Equal" and (n := y.inputs[1].scalar)]):
        return np.full(x.shape, max(settings))  # such as a sample rate
    if any(y.op in ("Sin", "Cos") for y, _ in nearby):
        return steps
    return _mask(x, direct) if any(map(_reads_as_mask, direct)) else rng.integers(1, 5, x.shape)


def _ids(x: Tensor, count: int, rng: np.random.Generator) -> Array:
    """Special tokens cause the largest activations, and are at the ends of a vocabulary."""
    ids = rng.integers(0, count, x.size)
    special = [0, 1, 2, count - 1][: x.size // 4]
    ids[1 : 1 + len(special)] = np.minimum(special, count - 1)
    return ids.reshape(x.shape)


def _floats(x: Tensor, direct: list[Use], rng: np.random.Generator, style: Style) -> Array:
    if style != "normal":
        return rng.uniform(*_RANGES[style], x.shape)
    if any(map(_reads_as_mask, direct)):
        return _mask(x, direct)
    factors = [y.inputs[1] for y, _ in direct if y.op == "Mul" and y.inputs[1].is_constant and y.inputs[1].size <= 4]
    if any(np.allclose(factor.value, span / 255, 1e-2) for factor in factors for span in (1, 2)):  # raw pixels
        return rng.uniform(0, 255, x.shape)
    shifted = _uses(x, lambda y, read: _keeps_values(y, read) or (y.op in ("Add", "Mul") and y.inputs[1].is_constant))
    if any(y.op in ("Sqrt", "Rsqrt", "Log", "Pow") or (y.op == "Div" and read is y.inputs[1]) for y, read in shifted):
        return rng.uniform(*_RANGES["positive"], x.shape)
    return rng.standard_normal(x.shape, np.float32)


def _mask(x: Tensor, direct: list[Use]) -> Array:
    """Ones, then a quarter of zeros for padding. A model that sums its mask expects a full cache, and gets no zeros."""
    counted = any(y.op == "ReduceSum" and not y.is_float for y, _ in direct)
    return np.broadcast_to(np.arange(x.shape[-1]) < x.shape[-1] - (0 if counted else x.shape[-1] // 4), x.shape)


def _reads_as_mask(use: Use) -> bool:
    y, read = use
    whole = not read.is_float or (read.op == "Cast" and not read.inputs[0].is_float)
    return (
        (y.op == "Cast" and y.dtype == BOOL)
        or (y.op in ("Equal", "NotEqual") and y.inputs[1].scalar in (0, 1))
        or (y.op == "Sub" and y.inputs[0].scalar == 1)
        or (whole and y.op in ("ReduceSum", "CumSum"))
        or (whole and y.op == "Mul" and y.is_float and y.size > read.size and not y.inputs[1].is_constant)
    )


def _uses(x: Tensor, passes: Callable[[Tensor, Tensor], bool]) -> Iterator[Use]:
    """The readers of `x`, and those of the ops that pass it on."""
    queue, seen = deque([x]), {x}
    while queue and len(seen) < _MAX_USES:
        read = queue.popleft()
        for y in read.readers:
            yield y, read
            if y not in seen and passes(y, read):
                seen.add(y)
                queue.append(y)


def _indexes(y: Tensor, read: Tensor) -> bool:
    return y.is_a(Trait.INDEXED) and y.inputs[1] is read


def _keeps_values(y: Tensor, read: Tensor) -> bool:
    copies = y.is_a(Kind.MOVEMENT, "CastIn", "Cast", "Select", "Max", "Min", "Clip", "FakeQuantize")
    return copies and not _indexes(y, read) and (y.dtype == BOOL) == (read.dtype == BOOL)


def _is_arithmetic(y: Tensor, read: Tensor) -> bool:
    outer_product = y.op == "MatMul" and y.inputs[0].shape[-1] == 1
    return _keeps_values(y, read) or outer_product or y.op in ("Add", "Sub", "Mul", "Div", "Rem", "ReduceSum", "CumSum")


def _first_out_of_range(graph: Graph, feeds: dict[str, Array], lookups: list[Tensor]) -> Tensor | None:
    for tensor, value in trace(graph, feeds, [y.inputs[1] for y in lookups]):
        for y in tensor.readers:
            if _indexes(y, tensor) and value.max() >= y.inputs[0].shape[y.params.get("axis", 0)]:
                return y
    return None
