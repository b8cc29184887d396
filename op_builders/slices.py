"""Slice."""

import numpy as np

from op_builders.gather import from_start
from op_builders.shapes import Ints
from qnnconv.frontend.builder import OpBuilder, register
from qnnconv.graph import Tensor
from qnnconv.graph import functions as fn

_MAX_STEPS = 256  # ops followed back from a bound
_Sum = dict[tuple[Tensor, int] | None, float]  # the factor of each run-time element, and under None a constant


def _as_sum(vector: Tensor, at: int) -> _Sum:
    """One element of a tensor, in terms of the run-time values that it was added up from."""
    total: _Sum = {None: 0}
    pending, steps = [(vector, at, 1.0)], 0
    while pending:
        x, at, factor = pending.pop()
        at, steps = at % x.size, steps + 1
        match x if steps < _MAX_STEPS and (x.rank <= 1 or x.size == 1) else None:
            case Tensor("Constant"):
                total[None] += factor * x.value.flat[at].item()
            case Tensor("Add" | "Sub", [a, b]):
                pending += [(a, at, factor), (b, at, factor if x.op == "Add" else -factor)]
            case Tensor("Mul", [a, b]) if b.scalar is not None:
                pending.append((a, at, factor * b.scalar))
            case Tensor("Reshape", [a]):
                pending.append((a, at, factor))
            case Tensor("Cast", [a]) if x.dtype.itemsize >= 4 and not a.is_float:
                pending.append((a, at, factor))
            case Tensor("Slice", [a]) if a.rank == 1:
                pending.append((a, range(*x.params["ranges"][0])[at], factor))
            case Tensor("Concat", parts):
                stops = np.cumsum([part.size for part in parts])
                part = int(np.searchsorted(stops, at, side="right"))
                pending.append((parts[part], at - int(stops[part]), factor))
            case _:
                total[x, at] = total.get((x, at), 0) + factor
    return {key: factor for key, factor in total.items() if factor or key is None}


def constant_distance(starts: Tensor, ends: Tensor, at: int) -> float | None:
    """`ends[at] - starts[at]`, if that is the same in every run."""
    first, last = _as_sum(starts, at), _as_sum(ends, at)
    distance = last.pop(None) - first.pop(None)
    return distance if first == last else None


@register("Slice")
class SliceBuilder(OpBuilder):
    """The bounds must be constant, or each end must be its start plus a constant, and stay inside the input."""

    def build(self, x: Tensor, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None) -> Tensor:
        firsts, stops = (b if isinstance(b, Tensor) else self.model.constant(b, np.int64) for b in (starts, ends))
        self.require(firsts.size == stops.size, f"it has {firsts.size} starts and {stops.size} ends")
        chosen = range(firsts.size) if axes is None else self.ints(axes, "list of axes")
        strides = [1] * firsts.size if steps is None else self.ints(steps, "step")
        ranges, moving = [range(size) for size in x.shape], {}
        for at, axis, step in zip(range(firsts.size), chosen, strides, strict=True):
            size, first, stop = x.shape[fn.axis_of(x, axis)], _fixed(firsts, at), _fixed(stops, at)
            if first is not None and stop is not None:
                ranges[axis] = ranges[axis][max(first, -size) : stop : step]  # ONNX clamps a start to 0 either way
            else:
                moving[axis] = from_start(fn.take(firsts, [at], 0), size) + self._offsets(firsts, stops, at, step, size)
        x = fn.sliced(x, ranges)
        for axis, indices in moving.items():
            x = fn.take(x, indices, axis)
        return x

    def _offsets(self, starts: Tensor, ends: Tensor, at: int, step: int, size: int) -> Tensor:
        distance = constant_distance(starts, ends, at)
        self.require(
            distance is not None and abs(distance) <= size,
            "its bounds are only known at run time, and with them the shape of its result",
            "If they come from a model input, fix that with --constant",
        )
        return self.model.constant(np.arange(0, int(distance or 0), step), starts.dtype)


def _fixed(bounds: Tensor, at: int) -> int | None:
    if bounds.is_constant:
        return int(bounds.value.flat[at])
    terms = _as_sum(bounds, at)
    return int(terms[None]) if len(terms) == 1 else None
