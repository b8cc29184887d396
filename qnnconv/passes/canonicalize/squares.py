"""Reading means of squares, and their roots, out of the many ways in which models spell them."""

import math
from typing import NamedTuple

from qnnconv.graph import Shape, Tensor
from qnnconv.graph.ops import OPS

# A floor or an offset below this, in the units of the values that are squared, can pass for an epsilon under the
# root: they differ by under 1% for all values that fp16 holds with full precision.
_SLIGHT_FLOOR, _SLIGHT_OFFSET = 1e-5, 1.01e-6
_LONGEST = 12  # ops in one spelling


class Average(NamedTuple):
    """scale * mean(x), with the axes kept"""

    x: Tensor
    axes: Shape
    scale: float

    @property
    def length(self) -> int:
        return math.prod(self.x.shape[axis] for axis in self.axes)

    @property
    def shape(self) -> Shape:
        return tuple(OPS["ReduceMean"].shape(self.x.shape, axes=self.axes))


class Squares(NamedTuple):
    """scale * (mean(x²) + epsilon), or where said the root of that"""

    of: Average
    epsilon: float = 0

    def times(self, factor: float) -> "Squares":
        return self._replace(of=self.of._replace(scale=self.of.scale * factor))

    def raised(self, epsilon: float) -> "Squares":
        return self._replace(epsilon=self.epsilon + epsilon)


def unspread(x: Tensor) -> Tensor:
    """What an Expand repeats."""
    while x.op == "Tile" and all(1 in pair for pair in zip(x.inputs[0].shape, x.params["multiples"])):
        x = x.inputs[0]
    return x


def floor_of(y: Tensor) -> tuple[Tensor, float] | None:
    """For y = max(x, floor), x and the floor."""
    match y:
        case Tensor("Relu", [x]):
            return x, 0
        case Tensor("Max", [x, floor]) if floor.scalar is not None:
            return x, floor.scalar
        case Tensor("Clip", [x]) if y.params["max_value"] > 1e30:
            return x, y.params["min_value"]
    return None


def average(y: Tensor, depth: int = _LONGEST) -> Average | None:
    """The values of `y` are in the order of the average's, but its shape may be another."""
    match y if depth else None:
        case Tensor("ReduceMean" | "ReduceSum", [x]):
            axes, scale = y.params["axes"], x.size // y.size if y.op == "ReduceSum" else 1
            if x.op in ("ReduceMean", "ReduceSum") and (inner := average(x, depth - 1)):
                return Average(inner.x, tuple(sorted(inner.axes + axes)), inner.scale * scale)
            return Average(x, axes, scale)
        case Tensor("Reshape", [x]):
            return average(x, depth - 1)
        case Tensor("Mul", [x, factor]) if factor.scalar and x.size == y.size and (inner := average(x, depth - 1)):
            return inner._replace(scale=inner.scale * factor.scalar)
    return None


def is_mean_of(y: Tensor, x: Tensor, axes: Shape) -> bool:
    found = average(y := unspread(y))
    return (
        found is not None
        and found[:2] == (x, axes)
        and y.shape == found.shape
        and math.isclose(found.scale, 1, rel_tol=1e-6)
    )


def squares(y: Tensor, depth: int = _LONGEST) -> Squares | None:
    if (found := average(y)) and found.scale > 0:
        match found.x:
            case Tensor("Mul", [a, b]) if a is b:
                return Squares(found._replace(x=a.inputs[0] if a.op == "Abs" else a))
    if not (depth and y.inputs and y.inputs[0].size == y.size and (inner := squares(y.inputs[0], depth - 1))):
        return None
    number = y.inputs[-1].scalar
    if y.op == "Reshape":
        return inner
    if y.op == "Mul" and number and number > 0:
        return inner.times(number)
    if y.op == "Add" and number and number > 0:
        return inner.raised(number / inner.of.scale)
    if (floor := floor_of(y)) and floor[1] <= _SLIGHT_FLOOR**2 * inner.of.scale:
        return inner.raised(max(floor[1], 0) / inner.of.scale)
    return None


def root(y: Tensor, depth: int = _LONGEST) -> Squares | None:
    """The squares of which `y` is the root."""
    if y.op == "Sqrt":
        return squares(y.inputs[0])
    if not (depth and y.inputs and y.inputs[0].size == y.size and (inner := root(y.inputs[0], depth - 1))):
        return None
    number, unit = y.inputs[-1].scalar, math.sqrt(inner.of.scale)
    if y.op == "Reshape":
        return inner
    if y.op == "Mul" and number and number > 0:
        return inner.times(number**2)
    if y.op == "Add" and number and 0 < number <= _SLIGHT_OFFSET * unit:
        return inner.raised((number / unit) ** 2)
    if (floor := floor_of(y)) and floor[1] <= _SLIGHT_FLOOR * unit:
        return inner.raised((max(floor[1], 0) / unit) ** 2)
    return None


def inverse_root(y: Tensor) -> Squares | None:
    """The squares by whose root `y` divides."""
    match y:
        case Tensor("Rsqrt", [x]):
            return squares(x)
        case Tensor("Reshape", [x]):
            return inverse_root(x)
        case Tensor("Pow", [x, exponent]) if exponent.scalar == -1:
            return root(x)
        case Tensor("Div", [top, x]) if top.scalar and top.scalar > 0 and (inner := root(x)):
            return inner.times(top.scalar**-2)
    return None
