"""The size of an input's values, where its type or the constants that meet it tell."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from qnnconv.graph import Array, Kind, Tensor, Trait
from qnnconv.graph.interpret import evaluate
from qnnconv.graph.types import FP16_MAX
from qnnconv.samples.uses import ORDERINGS, is_mask_or_ids, keeps_values, uses

SPREADS = 3.0  # standard deviations to either side of a mean, which hold all but 0.3% of normal values
_ORDINARY = 16.0  # smaller thresholds and means meet values of unit size too, as in Softplus and Relu6
_MAX_FEATURES = 2**16  # a larger input is an image or a sound, whose values share one range
_MAX_STEPS = 12  # ops between an input and a constant that tells its size

# What is divided by to bring samples to unit size, and the samples' range.
_FULL_SCALES = {127.5: (0, 255), 255.0: (0, 255), 2.0**16: (0, 2**16 - 1)}
_FULL_SCALES |= {2.0**bits: (-(2**bits), 2**bits - 1) for bits in (15, 23, 31)}


class Span(NamedTuple):
    """The least and the greatest value, each one number or an array of the input's shape."""

    low: Array | float
    high: Array | float

    @property
    def overall(self) -> tuple[float, float]:
        return float(np.min(self.low)), float(np.max(self.high))


class _Path(NamedTuple):
    """Ops that only move and scale an input, so that `end` = scale * input + offset."""

    steps: tuple[Tensor, ...]
    scale: Array
    offset: Array

    @property
    def end(self) -> Tensor:
        return self.steps[-1]


def span_of(x: Tensor) -> Span | None:
    """None if nothing tells."""
    if is_mask_or_ids(x):
        return None
    if not x.is_float and x.dtype.itemsize <= 2:
        return Span(np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    if not x.is_float and not any(y.is_float for y, _ in uses(x, keeps_values)):
        return None
    with np.errstate(all="ignore"):
        paths = list(_paths(_Path((x,), np.ones(()), np.zeros(()))))
        for hint in (_full_scale, _standardised, _compared):
            if found := [(path, span) for path in paths for span in hint(path) if np.isfinite(span[0] + span[1]).all()]:
                return _at_input(x, found)
    return None


def _paths(path: _Path) -> Iterator[_Path]:
    yield path
    for y in path.end.readers if len(path.steps) < _MAX_STEPS else ():
        steps, constant = (*path.steps, y), y.inputs[-1]
        if y.inputs[0] is not path.end:
            continue
        if y.is_a("CastIn", "Cast") and (y.is_float or not path.end.is_float):
            yield from _paths(path._replace(steps=steps))
        elif _picks(y) and path.scale.size == path.offset.size == 1:
            yield from _paths(_Path(steps, path.scale.reshape(()), path.offset.reshape(())))
        elif y.op in ("Add", "Sub", "Mul", "Div") and y.shape == path.end.shape and _is_per_feature(constant):
            scale = evaluate(y, [path.scale, constant.value]) if y.op in ("Mul", "Div") else path.scale
            yield from _paths(_Path(steps, scale, evaluate(y, [path.offset, constant.value])))


def _picks(y: Tensor) -> bool:
    """Whether each result is a value of the first input, at a fixed place. Trees pick features by a product."""
    if not all(x.is_constant for x in y.inputs[1:]):
        return False
    if y.op == "MatMul" and y.inputs[1].size <= _MAX_FEATURES and not y.params.get("transpose_in1"):
        weights = y.inputs[1].value
        return bool(np.isin(weights, (0, 1)).all() and (weights.sum(-2) <= 1).all())
    return y.is_a(Trait.RESHUFFLE, "Gather")


def _is_per_feature(x: Tensor) -> bool:
    return x.is_constant and x.is_float and x.size == max(x.shape, default=1)


def _full_scale(path: _Path) -> Iterator[Span]:
    """x / 255 and x / 32768 take samples, and x * 255 and x * 32768 give them."""
    if path.scale.size == 1 and path.end.op in ("Mul", "Div") and not path.offset.any():
        for full, (low, high) in _FULL_SCALES.items():
            if math.isclose(path.scale.item() * full, 1, rel_tol=5e-3):
                yield Span(low, high)
            elif math.isclose(path.scale.item(), full, rel_tol=1e-3) and high < 2**16 and path.steps[0].is_float:
                yield Span(-1.0 if low or full < 255 else 0.0, 1.0)


def _standardised(path: _Path) -> Iterator[Span]:
    """(x - mean) / spread, at the end of a run of such ops."""
    goes_on = any(y.op in ("Add", "Sub", "Mul", "Div") and _is_per_feature(y.inputs[1]) for y in path.end.readers)
    if not path.end.is_a(Kind.ELEMENTWISE) or not path.offset.any() or (goes_on and path.end.has_one_reader):
        return
    if any(y.is_a("Log", "Sqrt", "Rsqrt") for y in path.end.readers):  # half of all standardised values are negative
        return
    mean, spread = np.broadcast_arrays(-path.offset / path.scale, 1 / np.abs(path.scale))
    if (path.scale == 1).all():  # only a mean is subtracted
        if np.abs(mean).max() > _ORDINARY:
            yield Span(mean - np.abs(mean) - (mean <= 0), mean + np.abs(mean) + (mean <= 0))
    elif np.allclose(mean, spread, 0.02):  # from 0 to twice the mean, onto -1 to 1
        yield Span(0 * mean, 2 * mean)
    elif mean.size <= 4 and ((mean > spread) & (mean < 5 * spread)).all():  # colours, which are never negative
        yield Span(0 * mean, mean + 2.5 * spread)
    elif np.ptp(spread) > 0 or (spread.max() >= 1 and np.abs(mean).max() > _ORDINARY):
        yield Span(mean - SPREADS * spread, mean + SPREADS * spread)


def _compared(path: _Path) -> Iterator[Span]:
    """Thresholds that the values are held against, and centroids that their distance is taken from."""
    x = path.end
    for y in x.readers if x.is_float else ():
        constant = next((each for each in y.inputs if each.is_constant), None)
        if constant is None or constant.size > _MAX_FEATURES:
            continue
        if y.op in ORDERINGS and constant.size == 1 and not _ORDINARY * 2 < abs(constant.value.item()) < FP16_MAX / 2:
            continue  # such as a test for a mask or for infinity
        if y.op in ORDERINGS or (y.op in ("Add", "Sub") and y.size > x.size):
            marks = -constant.value if y.op == "Add" else constant.value
            spread_over = tuple(axis for axis in range(y.rank) if x.shape[axis] == 1)
            low, high = marks.min(spread_over, keepdims=True), marks.max(spread_over, keepdims=True)
        elif y.op == "MatMul" and y.inputs[0] is x and constant.rank == 2 and _is_squared_and_summed(x):
            marks = _centroids(y)
            low, high = marks.min(1), marks.max(1)
        else:
            continue
        if _ORDINARY < np.abs(marks).max() < 2**31:
            margin = np.where(high > low, (high - low) / 4, np.abs(high) / 4) if marks.size > 1 else np.abs(high)
            ends = [(end - path.offset) / path.scale for end in (low - margin, high + margin)]
            yield Span(np.minimum(*ends), np.maximum(*ends))


def _is_squared_and_summed(x: Tensor) -> bool:
    squares = [y for y in x.readers if y.inputs == (x, x) or (y.op == "Pow" and y.inputs[1].scalar == 2)]
    return any(z.op == "ReduceSum" for y in squares for z in y.readers)


def _centroids(product: Tensor) -> Array:
    """One in each column, from x^2 - 2 x c + c^2, where the 2 and its sign may be folded into the weights."""
    weights, after = product.inputs[1].value, next(iter(product.readers))
    weights = weights.T if product.params.get("transpose_in1") else weights
    if after.op == "Mul" and after.inputs[1].scalar in (2, -2):
        return weights
    return weights / (2 if after.op == "Sub" else -2)


def _at_input(x: Tensor, found: list[tuple[_Path, Span]]) -> Span:
    """Each span is of the values at its path's end. A feature that none of them speaks of is of unit size."""
    if x.size > _MAX_FEATURES or all(np.size(span.low) == 1 and path.end.size >= x.size for path, span in found):
        lows, highs = zip(*(span.overall for _, span in found))
        return Span(min(lows), max(highs))
    low, high = np.full(x.size + 1, np.inf), np.full(x.size + 1, -np.inf)
    for path, span in found:
        places = np.arange(1, x.size + 1, dtype=np.float32).reshape(x.shape)  # 0 is a product's empty column
        for y in filter(_picks, path.steps[1:]):
            places = evaluate(y, [places, *(each.value for each in y.inputs[1:])])
        np.minimum.at(low, places.astype(int), np.broadcast_to(span.low, places.shape))
        np.maximum.at(high, places.astype(int), np.broadcast_to(span.high, places.shape))
    low, high = np.where(low <= high, low, -SPREADS), np.where(low <= high, high, SPREADS)
    return Span(low[1:].reshape(x.shape), high[1:].reshape(x.shape))
