import numpy as np
import pytest
from support import final_graph, htp_values, make_model, normal

from qnnconv.graph.decisions import is_decision
from qnnconv.graph.simulation import CHIP_MAX, Arithmetic, simulate, to_fp16
from qnnconv.samples.snr import snr_db


def test_rounding_is_that_of_fp16_and_saturates():
    values = normal(200_000) * np.float32(2.0) ** np.random.default_rng(0).integers(-28, 14, 200_000).astype("f")
    np.testing.assert_array_equal(to_fp16(values), values.astype(np.float16))
    assert to_fp16(np.float32([1e9, -np.inf, 2049, 2051])).tolist() == [CHIP_MAX, -CHIP_MAX, 2048, 2052]


@pytest.mark.parametrize("options", [{}, {"precision": "w8a8"}, {"precision": "w8a16"}])
def test_the_simulation_is_as_noisy_as_the_emulator(options):
    inputs = {"x": normal(1, 16, 12, 12)}
    nodes = "a = Conv<pads=[1,1,1,1]>(x, w)  r = Relu(a)  b = Conv(r, v)  y = Add(b, x)"
    model = make_model(nodes, inputs, w=normal(32, 16, 3, 3, scale=0.1), v=normal(16, 32, 1, 1, scale=0.2))
    options = options | ({"calibration": [inputs]} if options else {})
    graph = final_graph(model, **options)
    exact, chip = (simulate(graph, inputs, each).outputs(graph)[0] for each in (Arithmetic.EXACT, Arithmetic.CHIP))
    assert abs(snr_db(exact, chip) - snr_db(exact, htp_values(model, inputs, **options)["y"])) < 6


@pytest.mark.parametrize(
    ("nodes", "near", "far"),
    [
        ("y = ArgMax<axis=1>(x)", [2], [0]),
        ("y = Greater(x, half)", [0, 1, 1, 1], [1, 0, 1, 1]),
        ("y = Round(x)", [-3, 1, 3, 3], [-2, 0, 3, 3]),
    ],
)
def test_only_a_near_tie_is_forced_without_regret(nodes, near, far):
    inputs = {"x": np.float32([[-3, 0.499, 3, 3.001]])}
    graph = final_graph(make_model(nodes, inputs, half=0.5))
    (decision,) = filter(is_decision, graph.order())

    def forced(values):
        return simulate(graph, inputs, Arithmetic.EXACT, forced={decision: np.array(values)})

    assert forced(near).regret_db > 50 and forced(far).regret_db < 30
    assert forced(near).outputs(graph)[0].ravel().tolist() == near
