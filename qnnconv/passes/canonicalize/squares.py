"""Pattern matching for norms: means of squares and their roots, in the many ways in which models spell them."""

import math
from typing import NamedTuple

from qnnconv.graph import Shape, Tensor
from qnnconv.graph.ops import OPS

# A floor or an offset below this, in the units of the values that are squared, can pass for an epsilon under the
# root: they differ by under 1% for all values that fp16 holds with full precision.
_SLIGHT_FLOOR, _SLIGHT_OFFSET = 1e-5, 1.01e-6
_MAX_OPS = 12  # in one spelling; a longer one is left as it is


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

    def raised(self, offset: float) -> "Squares":
        return self._replace(epsilon=self.epsilon + offset / self.of.scale)


def unspread(x: Tensor) -> Tensor:
    """The tensor before it was broadcast by Tile."""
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


def average(y: Tensor, depth: int = _MAX_OPS) -> Average | None:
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
    y = unspread(y)
    if (found := average(y)) is None or y.shape != found.shape:
        return False
    return found[:2] == (x, axes) and math.isclose(found.scale, 1, rel_tol=1e-6)


def squares(y: Tensor, depth: int = _MAX_OPS) -> Squares | None:
    """The mean of squares that `y` is."""
    if (found := average(y)) and found.scale > 0:
        match found.x:
            case Tensor("Mul", [a, b]) if a is b:
                return Squares(found._replace(x=a.inputs[0] if a.op == "Abs" else a))
    inner = squares(y.inputs[0], depth - 1) if depth and y.inputs else None
    return inner and _adjusted(inner, y, power=1)


def root(y: Tensor, depth: int = _MAX_OPS) -> Squares | None:
    """The mean of squares of which `y` is the root."""
    if y.op == "Sqrt":
        return squares(y.inputs[0])
    inner = root(y.inputs[0], depth - 1) if depth and y.inputs else None
    return inner and _adjusted(inner, y, power=2)


def _adjusted(inner: Squares, y: Tensor, power: int) -> Squares | None:
    """Takes in an op `y` that scales, offsets or floors the squares (power 1) or their root (power 2)."""
    if y.inputs[0].size != y.size:
        return None
    number = y.inputs[-1].scalar or 0
    if y.op == "Reshape":
        return inner
    if y.op == "Mul" and number > 0:
        return inner.times(number**power)
    if y.op == "Add" and number > 0 and (power == 1 or number <= _SLIGHT_OFFSET * math.sqrt(inner.of.scale)):
        return inner.raised(number**power)
    if (floor := floor_of(y)) and (least := max(floor[1], 0) ** power) <= _SLIGHT_FLOOR**2 * inner.of.scale:
        return inner.raised(least)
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
