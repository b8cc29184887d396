"""Ops that are evaluated a block at a time give the same values, in little more memory than their result."""

import tracemalloc

import numpy as np
import pytest
from support import cpu_values, final_graph, make_model, normal

from qnnconv import pipeline
from qnnconv.graph.interpret import interpret
from qnnconv.graph.ops import OPS
from qnnconv.graph.simulation import to_fp16
from qnnconv.graph.types import FLOAT32


@pytest.mark.parametrize(
    ("op", "shape", "filters"),
    [
        ("Conv<pads=[1,2,0,1]>", (2, 8, 150, 130), (5, 8, 3, 3)),
        ("Conv<pads=[9,9,9,9], strides=[2,3], dilations=[2,1], group=4>", (1, 8, 300, 300), (12, 2, 3, 2)),
        ("Conv<pads=[2,2,2,2], group=32>", (1, 32, 140, 140), (64, 1, 5, 5)),
        ("Conv<pads=[3,3], strides=[2]>", (1, 2, 200000), (4, 2, 7)),
        ("Conv<pads=[1,1,1,1,1,1]>", (1, 4, 9, 40, 40), (3, 4, 3, 3, 3)),
        ("ConvTranspose<pads=[1,1,1,1], strides=[2,2]>", (1, 40, 130, 130), (40, 3, 5, 5)),
    ],
)
def test_convolutions_are_right_across_blocks(op, shape, filters):
    inputs = {"x": normal(*shape)}
    model = make_model(f"y = {op}(x, w)", inputs, w=normal(*filters))
    got = interpret(final_graph(model, until=pipeline.STAGES[0]), inputs)
    np.testing.assert_allclose(got["y"], cpu_values(model, inputs)["y"], atol=1e-3)


_IMAGE = np.ones((1, 16, 600, 600), np.float32).transpose(0, 2, 3, 1)
_WINDOW = {"group": 1, "stride": (1, 1), "pad_amount": ((1, 1), (1, 1)), "dilation": (1, 1)}


@pytest.mark.parametrize(
    "compute",
    [
        lambda: OPS["Conv2d"].run([_IMAGE, normal(3, 3, 16, 16), normal(16)], _WINDOW, FLOAT32),
        lambda: OPS["Gelu"].run([_IMAGE], {}, FLOAT32),
        lambda: OPS["Prelu"].run([_IMAGE, normal(1, 1, 1, 16)], {}, FLOAT32),
        lambda: OPS["Softmax"].run([_IMAGE], {}, FLOAT32),
        lambda: to_fp16(_IMAGE),
    ],
)
def test_no_temporary_is_as_large_as_the_result(compute):
    tracemalloc.start()
    try:
        result = compute()
        assert tracemalloc.get_traced_memory()[1] < 1.25 * result.nbytes
    finally:
        tracemalloc.stop()
