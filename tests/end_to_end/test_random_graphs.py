"""Random graphs on the emulator against ONNX Runtime. RANDOM_GRAPHS=1000 makes a long run of it."""

import os
from random import Random

from hypothesis import HealthCheck, Phase, given, note, settings
from hypothesis import strategies as st
from onnx import printer
from support import assert_like_cpu, htp_values
from support.random_graphs import RandomGraph


@settings(
    max_examples=int(os.environ.get("RANDOM_GRAPHS", "15")),
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate],  # each step of shrinking would compile a binary
    suppress_health_check=[HealthCheck.too_slow],
)
@given(seed=st.integers(0, 2**32), length=st.integers(10, 40))
def test_random_graphs(seed, length):
    graph = RandomGraph(Random(seed), length)
    model, feeds = graph.model(), graph.feeds()
    note(printer.to_text(model.graph)[-4000:])
    assert_like_cpu(htp_values(model, feeds), model, feeds)
