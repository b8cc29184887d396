"""Layout rules on random chains of movement, checked in numpy."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_close, term_sizes

from qnnconv.graph import Graph
from qnnconv.graph import functions as fn
from qnnconv.graph.interpret import interpret
from qnnconv.graph.types import FLOAT32
from qnnconv.passes.canonicalize import canonicalize
from qnnconv.passes.optimize import optimize
from qnnconv.passes.plan import Plan
from qnnconv.samples.samples import Samples

RNG = np.random.default_rng(0)


def factors(draw, size):
    shape = []
    for _ in range(draw(st.integers(0, 3))):
        shape.append(draw(st.sampled_from([n for n in range(1, size + 1) if size % n == 0])))
        size //= shape[-1]
    return [*shape, size]


def step(draw, x, earlier):
    def constant(*shape):
        return x.graph.constant(RNG.standard_normal(shape), FLOAT32)

    axis = draw(st.integers(0, x.rank - 1))
    match draw(st.integers(0, 11)):
        case 0 | 1:
            return x.transpose(draw(st.permutations(range(x.rank))))
        case 2 | 3:
            return x.reshape(factors(draw, x.size))
        case 4:
            return x.apply(
                draw(st.sampled_from(["Add", "Mul"])), constant(*(n if draw(st.booleans()) else 1 for n in x.shape))
            )
        case 5:
            return x + draw(st.sampled_from([y for y in earlier if y.size == x.size])).reshape(x.shape)
        case 6:
            start = draw(st.integers(0, x.shape[axis] - 1))
            return fn.slice_axis(x, axis, start, None, draw(st.sampled_from([1, 1, 2, -1])))
        case 7:
            return fn.concat([x, x.apply("Abs")], axis) if draw(st.booleans()) else fn.pad_axis(x, axis, 1, 2)
        case 8:
            return x - fn.reduce("ReduceMean", x, [axis])
        case 9:
            return x.apply("Softmax")
        case 10 if x.rank == 4:
            taps, stride = (
                draw(st.sampled_from([(1, 1), (1, 3), (3, 3), (2, 2)])),
                draw(st.sampled_from([(1, 1), (1, 2), (2, 2)])),
            )
            pads = [(n // 2, n // 2) for n in taps]
            return fn.conv(x, constant(*taps, x.shape[3], 4), constant(4), stride=stride, pads=pads)
    return fn.matmul(x, constant(x.shape[-1], 6)) if x.rank > 1 else x


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(st.data(), st.sampled_from([(1, 6, 4, 12), (1, 1, 72, 4), (2, 18, 8), (1, 20, 18, 3)]))
def test_optimising_keeps_the_values(data, shape):
    graph = Graph()
    chain = [graph.add_input("x", shape, FLOAT32).apply("CastIn", dtype=FLOAT32)]
    for _ in range(data.draw(st.integers(2, 12))):
        chain.append(step(data.draw, chain[-1], chain))
    graph.add_output("y", chain[-1], FLOAT32)
    feeds = {"x": RNG.standard_normal(shape).astype(np.float32)}
    expected = interpret(graph, feeds)
    terms = term_sizes(lambda nudged: interpret(graph, nudged), feeds)
    for stage in (canonicalize, optimize):
        stage(graph, Plan(), Samples(graph))
    assert_close(interpret(graph, feeds), expected, terms=terms)
