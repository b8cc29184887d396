import numpy as np
import pytest
from support import assert_like_cpu, make_model, normal

import qnnconv

X = {"x": normal(1, 3, 10, 12), "shift": normal(5)}
NODES = "n = Mul(x, gain)\nc = Conv<pads=[1,1,1,1]>(n, w)\ny = Relu(c)\nz = Neg(shift)"
MODEL = make_model(NODES, X, "y z", w=normal(4, 3, 3, 3), gain=normal(3, 1, 1))


def test_channels_last_edges_need_no_transpose(tmp_path):
    result = qnnconv.convert(MODEL, binary := tmp_path / "m.bin", io_layout="nhwc", verify=True)
    got = qnnconv.run(binary, X | {"x": X["x"].transpose(0, 2, 3, 1)})
    assert "Transpose" not in result.ops
    assert_like_cpu(got | {"y": got["y"].transpose(0, 3, 1, 2)}, MODEL, X)


def test_half_precision_edges_need_no_cast(tmp_path):
    result = qnnconv.convert(MODEL, binary := tmp_path / "m.bin", io_type="float16", verify=True)
    assert {port.dtype.name for port in (*result.inputs, *result.outputs)} == {"float16"}
    assert not {"CastIn", "CastOut"} & result.ops.keys()
    assert_like_cpu(qnnconv.run(binary, X), MODEL, X)


def test_quantized_edges_carry_their_scales(tmp_path):
    samples = {name: normal(8, *x.shape) for name, x in X.items()}
    options = {"precision": "w8a8", "calibration": samples, "io_type": "quantized", "io_layout": "nhwc"}
    result = qnnconv.convert(MODEL, binary := tmp_path / "m.bin", **options)
    info = qnnconv.inspect(binary).graph()
    assert (info.inputs, info.outputs) == (result.inputs, result.outputs)
    assert all(port.dtype == np.uint8 and port.scale for port in (info.inputs[0], info.outputs[0]))
    assert result.snr_db["y"] > 25


def test_quantized_edges_need_a_quantized_model(tmp_path):
    with pytest.raises(qnnconv.UsageError, match="needs a model that is quantized"):
        qnnconv.convert(MODEL, tmp_path / "m.bin", io_type="quantized")
