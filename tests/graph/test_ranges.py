import math

import numpy as np
import pytest
from support import normal

from qnnconv.graph import Graph
from qnnconv.graph import functions as fn
from qnnconv.graph.encoding import Encoding
from qnnconv.graph.interpret import trace
from qnnconv.graph.ranges import Bounds
from qnnconv.graph.types import FLOAT32, INT32, INT64

SHAPE = (2, 4, 4, 6)
UNBOUNDED = (-math.inf, math.inf)
WINDOW = {"filter_size": (2, 2), "stride": (1, 1), "pad_amount": ((1, 1), (1, 1))}


def inputs(dtype=FLOAT32, shape=SHAPE):
    graph = Graph()
    return [graph.add_input(name, shape, np.dtype(dtype)) for name in "ab"]


def weights(like, *shape):
    return like.graph.constant(normal(*shape) * 3, like.dtype)


def unary(op, **params):
    return lambda a, b: a.apply(op, **params)


OF_ANY_TYPE = {
    **{op: lambda a, b, op=op: a.apply(op, b) for op in ("Add", "Sub", "Mul", "Div", "Rem", "Max", "Min")},
    **{op: unary(op) for op in ("Neg", "Abs", "Sign", "Relu")},
    **{op: unary(op, axes=(1, 3)) for op in ("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin")},
    "CumSum": unary("CumSum", axis=3),
    "ArgMax": unary("ArgMax", axis=3),
    "TopK": unary("TopK", k=2),
    "Select": lambda a, b: fn.where(a > 0, a, b * weights(a, 6)),
    "Concat": lambda a, b: fn.concat([a, b], 1),
    "Pad": lambda a, b: fn.pad_axis(b, 1, 1, 1, -9),
    "Gather": lambda a, b: fn.take(a * weights(a, 6), [3, 0, 1], 3),
    "reshuffles": lambda a, b: fn.flip((a * weights(a, 6)).transpose((3, 0, 1, 2)).reshape((2, 3, -1)), 1) + 1,
    "MatMul": lambda a, b: fn.matmul(a * weights(a, 6), b.transpose((0, 1, 3, 2))),
    "transposed MatMul": lambda a, b: a.apply("MatMul", b * weights(a, 6), transpose_in1=True),
    "MatMul by a matrix": lambda a, b: fn.matmul(a * weights(a, 6), weights(a, 6, 5)),
    "MatMul by matrices": lambda a, b: fn.matmul(a * weights(a, 6), weights(a, 4, 6, 5)),
}
OF_FLOATS = {
    **{op: unary(op) for op in ("Floor", "Ceil", "Round", "Exp", "Expm1", "Softplus", "Gelu", "FineGelu", "HardSwish")},
    **{op: unary(op) for op in ("Sigmoid", "Tanh", "Erf", "Sin", "Cos", "Atan", "Softmax")},
    **{op: lambda a, b, op=op: b.apply(op) for op in ("Sqrt", "Rsqrt", "Log")},
    **{op: lambda a, b, op=op: fn.normalise(op, a, 1e-5) for op in ("LayerNorm", "RmsNorm")},
    **{op: lambda a, b, op=op: b.apply(op, **WINDOW) for op in ("PoolMax2d", "PoolAvg2d")},
    "GroupNorm": lambda a, b: a.apply("GroupNorm", weights(a, 6), weights(a, 6), epsilon=1e-5, group=2),
    "Clip": lambda a, b: fn.clip(a, -1, 9),
    "Conv2d": lambda a, b: fn.conv(a, weights(a, 2, 2, 3, 4), weights(a, 4), group=2),
    "layer after a norm": lambda a, b: fn.matmul(fn.normalise("RmsNorm", a, 0) * weights(a, 6) + 1, weights(a, 6, 1)),
    "attention": lambda a, b: fn.matmul(a.apply("Softmax"), (b * weights(a, 6)).transpose((0, 1, 3, 2))),
    "FakeQuantize": unary("FakeQuantize", encoding=Encoding.covering(-1, 2, 8)),
    "Cast to int32": lambda a, b: (a * 1.3).cast(INT32),
    "Cast to fp16": lambda a, b: (a * 1.0007).cast(np.float16),
}
CASES = [
    *(pytest.param(build, FLOAT32, id=name) for name, build in (OF_ANY_TYPE | OF_FLOATS).items()),
    *(pytest.param(build, INT32, id=f"int32 {name}") for name, build in OF_ANY_TYPE.items()),
]


@pytest.mark.parametrize(("build", "dtype"), CASES)
def test_every_value_lies_in_a_finite_interval(build, dtype):
    a, b = inputs(dtype)
    y = build(a, b)
    given = {a: (-5, 3), b: (2, 7)}
    low, high = Bounds(given=given)(y)
    assert math.isfinite(high - low)
    magnitude = Bounds(given=given, by_channel=True).magnitude(y)
    rng = np.random.default_rng(0)
    for trial in range(20):
        # Extremes are reached where the inputs are at their ends, so half of the trials take only those.
        draw = (lambda ends: rng.choice(ends, SHAPE)) if trial % 2 else (lambda ends: rng.uniform(*ends, SHAPE))
        *_, (_, values) = trace(a.graph, {x.name: draw(ends) for x, ends in given.items()}, [y])
        assert low - 1e-4 <= values.min() <= values.max() <= high + 1e-4
        assert abs(values).max() <= magnitude + 1e-4


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda a, b: a - b, (-12, 1)),
        (lambda a, b: a * b, (-35, 21)),
        (lambda a, b: a / b, (-2.5, 1.5)),
        (lambda a, b: b / a, UNBOUNDED),
        (lambda a, b: fn.clip(a, -1, 9).apply("Relu") + b, (2, 10)),
        (lambda a, b: fn.reduce("ReduceSum", b, [3]), (12, 42)),
        (lambda a, b: (a + 6).apply("Sqrt"), (1, 3)),
        (lambda a, b: a.apply("Pow", b), UNBOUNDED),
        (lambda a, b: a.apply("Pow", b) * 0, (0, 0)),
    ],
)
def test_intervals_of_floats(build, expected):
    a, b = inputs()
    assert Bounds(given={a: (-5, 3), b: (2, 7)})(build(a, b)) == expected


def test_inputs_have_their_type_or_the_magnitude_that_is_assumed():
    bounds = Bounds(100)
    found = [bounds(inputs(dtype)[0]) for dtype in ("f4", "i8", "u8", "i1", "u1", "?")]
    assert found == [UNBOUNDED, (-100, 100), (0, 100), (-128, 127), (0, 255), (0, 1)]


def test_narrow_integers_wrap_and_wide_ones_show_their_overflow():
    x, _ = inputs(np.uint8)
    assert Bounds()(x / 2 + 100) == (100, 227.5)
    assert Bounds()(x / 2 + 200) == (0, 255)
    assert Bounds()(x.cast(INT64) * 2**40) == (0, 255 * 2**40)


def test_channels_are_kept_apart_when_asked():
    x, _ = inputs(shape=(1, 2))
    y = x * np.array([100, 1]) * np.array([1, 100])
    assert Bounds(given={x: (-1, 1)}).magnitude(y) == 100 * 100
    assert Bounds(given={x: (-1, 1)}, by_channel=True).magnitude(y) == 100


def test_a_chain_may_be_longer_than_python_can_recurse():
    x, _ = inputs(INT32, (1,))
    for _ in range(2000):
        x = x + 1
    assert Bounds(0)(x) == (2000, 2000)
