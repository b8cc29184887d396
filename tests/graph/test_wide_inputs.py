import numpy as np
import pytest

from qnnconv import pipeline
from qnnconv.checking.emulation import Trial
from qnnconv.graph import Graph
from qnnconv.graph.interpret import interpret
from qnnconv.graph.simulation import Arithmetic, simulate
from qnnconv.graph.types import FLOAT32, INT32
from qnnconv.graph.wide_inputs import finest_bits, fixed_point
from qnnconv.passes.plan import Plan
from qnnconv.samples.samples import Samples
from qnnconv.sdk.toolchain import Toolchain


@pytest.mark.parametrize(
    ("low", "high", "windows", "shape"),
    [
        (-1, 1, 1, (300,)),
        (40.5, 41, 1, (2, 3, 50)),
        (0, 4000, 8, (1, 3, 10, 10)),
        (-3e6, -1e6, 2, (2, 3, 2, 5, 5)),
        (-1e-3, 1e-3, 1, ()),
    ],
)
def test_fixed_point_has_every_bit_in_numpy_and_on_the_htp(low, high, windows, shape):
    graph = Graph()
    x = graph.add_input("x", shape, FLOAT32).apply("CastIn", dtype=FLOAT32)
    bits = finest_bits(low, high, windows)
    graph.add_output("y", fixed_point(x, low, high, bits), INT32)
    feeds = {"x": np.random.default_rng(0).uniform(low, high, shape).astype(np.float32)}
    want = feeds["x"].astype(np.float64) * 2.0**bits
    assert (high - low) * 2.0**bits > windows * 2**14
    assert np.abs(interpret(graph, feeds)["y"] - want).max() <= 0.5

    pipeline.run_stages(graph, Plan(), Samples(graph, feeds))
    assert np.abs(simulate(graph, feeds, Arithmetic.CHIP).outputs(graph)[0] - want).max() <= 1
    with Toolchain() as toolchain:
        assert np.abs(Trial.of(graph, feeds, Plan()).emulate(toolchain)[0] - want).max() <= 1
