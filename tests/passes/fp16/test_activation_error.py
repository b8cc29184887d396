"""GELU gets a finer form where the samples show that its error would reach the outputs."""

import numpy as np
import pytest
from support import cpu_values, make_model, normal

import qnnconv
from qnnconv.samples.snr import snr_db

X = {"x": normal(1, 32, 32, 32)}
W = normal(32, 32, 1, 1, scale=32**-0.5)


@pytest.mark.parametrize(("loudness", "unfused"), [(1.0, False), (0.01, True)])
def test_gelu_is_unfused_only_where_its_error_would_show(tmp_path, loudness, unfused):
    nodes = "c = Conv(x, w, b)\ng = Gelu(c)\ny = Conv(g, v)"
    offsets = np.full(32, 0 if loudness == 1 else -2.3, np.float32)
    model = make_model(nodes, X, w=W * loudness, b=offsets, v=W)
    result = qnnconv.convert(model, tmp_path / "m.bin", inputs=X, verify=True, min_snr=26)
    assert any("unfused" in note for note in result.notes) == unfused
    assert result.snr_db["y"] > (26 if unfused else 40)


def test_a_sensitive_model_s_gelu_is_finer_than_the_chip_s_own(tmp_path):
    model = make_model("c = Conv(x, w, b)\ng = Gelu(c)\ny = Conv(g, w)", X, w=W * 0.2, b=np.full(32, -2.8, np.float32))
    qnnconv.convert(model, tmp_path / "m.bin")
    assert snr_db(cpu_values(model, X)["y"], qnnconv.run(tmp_path / "m.bin", X)["y"]) > 38  # the chip's own gives 21
