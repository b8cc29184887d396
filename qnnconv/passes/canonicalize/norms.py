"""Fusing decomposed norms. Their squares overflow fp16, while LayerNorm and RmsNorm work in float32 inside."""

import functools
import math
import operator
from collections.abc import Iterable, Iterator

from qnnconv.graph import Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.rewrite import Rules, either_order
from qnnconv.passes.canonicalize import squares
from qnnconv.passes.canonicalize.squares import Squares, average, is_mean_of, unspread

NEGLIGIBLE_EPSILON = 1e-24  # only keeps a row of zeros from dividing by zero

rules = Rules()
roots = Rules()  # run after `rules`, as they take apart the roots that whole norms are recognised by


def normalise_over(op: str, x: Tensor, axes: Iterable[int], epsilon: float) -> Tensor:
    chosen = sorted({fn.axis_of(x, axis) for axis in axes})
    order = [*(axis for axis in range(x.rank) if axis not in chosen), *chosen]
    moved = x.transpose(order)
    rows = moved.reshape((*moved.shape[: x.rank - len(chosen)], -1))
    return fn.normalise(op, rows, epsilon).reshape(moved.shape).transpose(fn.inverse(order))


@rules("Sub")
def centre_before_squaring(y: Tensor) -> Tensor | None:
    """mean(x²) - mean(x)² -> mean((x - mean(x))²). In fp16 the first loses its digits when the mean is large."""
    match y.inputs:
        case [first, Tensor("Mul", [mean, same])] if mean is same and first.shape == mean.shape:
            found, averaged = squares.squares(first), average(mean)
            if found and averaged and not found.epsilon and found.of[:2] == averaged[:2]:
                x, axes, scale = found.of
                if math.isclose(scale, averaged.scale**2, rel_tol=1e-6):
                    centred = x - fn.reduce("ReduceMean", x, axes)
                    return _times(fn.reduce("ReduceMean", centred * centred, axes), scale).reshape(y.shape)
    return None


@rules("Add")
def centre_before_scaling(y: Tensor) -> Tensor | None:
    """x * scale + (bias - mean(x) * scale) -> (x - mean(x)) * scale + bias. TensorFlow writes the first."""
    for product, rest in either_order(y):
        match product, rest:
            case Tensor("Mul"), Tensor("Sub", [bias, Tensor("Mul") as shift]):
                pass
            case Tensor("Mul"), Tensor("Add", [Tensor("Neg", [Tensor("Mul") as shift]), bias]):
                pass
            case _:
                continue
        for x, scale in either_order(product):
            for mean, same in either_order(shift):
                if same is scale and (found := average(mean)) and is_mean_of(mean, x, found.axes):
                    return (x - mean) * scale + bias
    return None


@rules("Div", "Mul")
def recognise_norm(y: Tensor) -> Tensor | None:
    """x / Sqrt(mean(x²) + epsilon) -> RmsNorm(x), or LayerNorm(z) if x = z - mean(z). Gains stay outside."""
    for top, divisor, found, gains in _quotients(y):
        x, axes, _ = found.of
        if divisor.shape != found.of.shape:
            continue
        source = _centred(x, axes)
        for part, *more in [(top,), *(either_order(top) if top.op == "Mul" else ())]:
            if part is x or (source is not None and source is _centred(part, axes)):
                return fn.broadcast_to(functools.reduce(operator.mul, gains + more, _normalised(found)), y.shape)
    return None


@rules("Div")
def recognise_cosine(y: Tensor) -> Tensor | None:
    """sum(a * b) / (|a| * |b|) -> mean(RmsNorm(a) * RmsNorm(b))."""
    dot, lengths = average(y.inputs[0]), y.inputs[1]
    if dot is None or dot.x.op != "Mul" or not y.inputs[0].shape == lengths.shape == y.shape:
        return None
    floor, rooted = 0.0, False
    for _ in range(2):  # a floor may come before the root or after it
        if not rooted and lengths.op == "Sqrt":
            lengths, rooted = lengths.inputs[0], True
        if found := squares.floor_of(lengths):
            lengths, floor = found[0], max(found[1], 0) ** (0.5 if rooted else 1)
    if lengths.op != "Mul" or any(x.shape != y.shape for x in lengths.inputs):
        return None
    a, b = (squares.squares(x) if rooted else squares.root(x) for x in lengths.inputs)
    if not (a and b and {a.of.x, b.of.x} == set(dot.x.inputs) and a.of.axes == b.of.axes == dot.axes):
        return None
    if floor > 1e-8 * math.sqrt(a.of.scale * b.of.scale):  # PyTorch's epsilon; a higher floor could show
        return None
    products = _normalised(a) * _normalised(b)
    return _times(fn.reduce("ReduceSum", products, dot.axes), dot.scale / dot.length).reshape(y.shape)


@roots("Sqrt", "Rsqrt")
def take_root_without_squares(y: Tensor) -> Tensor | None:
    """Sqrt(sum(x²)) -> sum(x * RmsNorm(x)) / sqrt(n). A vector's length is its product with its own direction."""
    if (found := squares.squares(y.inputs[0])) is None:
        return None
    x, axes, scale = found.of
    count = found.of.length
    rows = x.transpose([*(axis for axis in range(x.rank) if axis not in axes), *axes]).reshape((-1, count))
    if found.epsilon:
        rows = fn.pad_axis(rows, 1, 0, 1, math.sqrt(found.epsilon * count))
    direction = fn.normalise("RmsNorm", rows, NEGLIGIBLE_EPSILON) * rows.shape[1] ** -0.5
    root = _times(fn.reduce("ReduceSum", rows * direction, [1]), math.sqrt(scale / count)).reshape(y.shape)
    return root if y.op == "Sqrt" else 1 / root


def _quotients(y: Tensor) -> Iterator[tuple[Tensor, Tensor, Squares, list[Tensor]]]:
    """Each way to read `y` as top / root * gains: the top, the tensor that holds the root, its squares, the gains."""
    if y.op == "Div":
        if found := squares.root(divisor := unspread(y.inputs[1])):
            yield y.inputs[0], divisor, found, []
        return
    for top, factor in either_order(y):
        ways = [(factor, list[Tensor]())]
        if factor.op == "Mul":
            ways += [(inverse, [gain]) for inverse, gain in either_order(factor)]
        for inverse, gains in ways:
            if found := squares.inverse_root(inverse := unspread(inverse)):
                yield top, inverse, found, gains
        if factor.op == "Div" and (found := squares.root(divisor := unspread(factor.inputs[1]))):
            yield top, divisor, found, [factor.inputs[0]]


def _centred(x: Tensor, axes: tuple[int, ...]) -> Tensor | None:
    """For x = source - ReduceMean(source, axes), the source."""
    return x.inputs[0] if x.op == "Sub" and is_mean_of(x.inputs[1], x.inputs[0], axes) else None


def _normalised(found: Squares) -> Tensor:
    x, axes, scale = found.of
    source = _centred(x, axes)
    op, x = ("RmsNorm", x) if source is None else ("LayerNorm", source)
    return _times(normalise_over(op, x, axes, max(found.epsilon, NEGLIGIBLE_EPSILON)), scale**-0.5)


def _times(x: Tensor, factor: float) -> Tensor:
    return x if math.isclose(factor, 1, rel_tol=1e-6) else x * factor
