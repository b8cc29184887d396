"""`compare` takes whatever converts, and measures the binary that the options give."""

import dataclasses
import json

import numpy as np
import pytest
from support import make_model, normal

import qnnconv
from qnnconv import pipeline


def test_a_probe_that_needs_floats_is_given_up_on_a_chip_with_none():
    x = normal(1, 4, 32)
    nodes = 'p = Pad<mode = "edge">(x, pads)  t = ConvTranspose<strides = [2], group = 4>(p, w)  y = Tanh(t)'
    model = make_model(nodes, {"x": x}, pads=np.array([0, 0, 2, 0, 0, 2]), w=normal(4, 1, 4, scale=0.3))
    layers = qnnconv.compare(model, soc="QCS6490", precision="w8a16", calibration={"x": x})
    assert [row.name for row in layers.rows][-2:] == ["t", "y"]
    assert min(row.snr_db for row in layers.rows) > 30


@pytest.fixture
def levels(monkeypatch):
    """The level that each binary is compiled at."""
    seen, compile_graphs = [], pipeline.compile_graphs

    def record(graphs, soc, level, *rest, **keywords):
        seen.append(level)
        return compile_graphs(graphs, soc, level, *rest, **keywords)

    monkeypatch.setattr(pipeline, "compile_graphs", record)
    return seen


def test_the_command_follows_a_tuning_file(digits, tmp_path, cli, levels):
    (tmp_path / "tuning.json").write_text(json.dumps({"format": 1, "choices": {"level": 2}}))
    assert cli("compare", digits, "--tuning", tmp_path / "tuning.json").exit_code == 0
    assert set(levels) == {2}


def test_the_layers_of_a_report_follow_the_search(digits, tmp_path, levels, monkeypatch):
    def choose(graph, plan, *_):
        return dataclasses.replace(plan, choices=plan.choices._replace(level=2))

    monkeypatch.setattr("qnnconv.search.tuning.tune", choose)
    assert qnnconv.convert(digits, tmp_path / "a.bin", tune=True, verify=True, report=tmp_path / "a.html").layers
    assert set(levels) == {2}
