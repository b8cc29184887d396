import json

import numpy as np
import pytest
from support import make_model, normal
from support.simulated import float_ops, samples, simulate, small_cnn, small_transformer

import qnnconv
from qnnconv.errors import QnnconvError

X, W = normal(4, 64), normal(64, 3)
CHANNELS = np.array([0.02, 0.03, 0.04])
STEPS = np.array([[16, 9, 12], [10, 16, 16]])  # for each block of 32 inputs, and each output
DENSE = make_model("y = MatMul(x, w)", {"x": X}, w=W)


def version_0(**tensors):
    return {"version": "0.6.1", "activation_encodings": {"x": tensors.pop("x")}, "param_encodings": tensors}


def version_1(**weights):
    x = {"name": "x", "dtype": "INT", "enc_type": "PER_TENSOR", "bw": 8, "is_sym": False, "scale": [0.05]}
    w = {"name": "w", "dtype": "INT", "is_sym": True, **weights}
    return {"version": "1.0.0", "activation_encodings": [x | {"offset": [-20]}], "param_encodings": [w]}


def version_2(version="2.0.0", **weights):
    x = {"name": "x", "output_dtype": "uint8", "y_scale": 0.05, "y_zero_point": 20}
    return {"version": version, "encodings": [x, {"name": "w", **weights}, {"name": "y", "output_dtype": "float16"}]}


def grid(scale, offset, symmetric):
    return {"bitwidth": 8, "dtype": "int", "is_symmetric": symmetric, "scale": scale, "offset": offset}


BY_CHANNEL = {"output_dtype": "int8", "y_scale": CHANNELS, "axis": 1}
BLOCKS = {"output_dtype": "int4", "axis": 0, "block_size": 32}
FILES = {
    "0.6.1": (8, version_0(x=[grid(0.05, -20, "False")], w=[grid(scale, -128, "True") for scale in CHANNELS])),
    "1.0.0": (8, version_1(enc_type="PER_CHANNEL", bw=8, scale=CHANNELS, offset=[-128] * 3)),
    "2.0.0": (8, version_2(**BY_CHANNEL)),
    "1.0.0 blocks": (
        4,
        version_1(enc_type="PER_BLOCK", bw=4, block_size=32, scale=(STEPS * CHANNELS).T.ravel(), offset=[-8] * 6),
    ),
    "1.0.0 LPBQ": (
        4,
        version_1(
            enc_type="LPBQ", bw=8, compressed_bw=4, block_size=32, scale=CHANNELS, per_block_int_scale=STEPS.T.ravel()
        ),
    ),
    "2.0.0 blocks": (4, version_2(**BLOCKS, y_scale=STEPS * CHANNELS)),
    "2.0.0 LPBQ": (4, version_2(**BLOCKS, per_block_int_scale=STEPS, per_channel_float_scale=[CHANNELS])),
    "2.1.0 LPBQ": (4, version_2("2.1.0", **BLOCKS, y_scale={"x": STEPS, "x_scale": CHANNELS, "axis": 1})),
}


def write(folder, stored, encoding="utf-8"):
    text = json.dumps(stored, indent=1, default=np.ndarray.tolist)
    (folder / "model.encodings").write_text(text, encoding, newline="\r\n")
    return folder / "model.encodings"


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_every_version_means_the_same(tmp_path, name, encoding):
    bits, stored = FILES[name]
    scale = CHANNELS if bits == 8 else (STEPS * CHANNELS).repeat(32, 0)
    x = np.rint(X / 0.05).clip(-20, 235) * 0.05
    w = np.rint(W / scale).clip(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) * scale
    got = simulate(DENSE, {"x": X}, encodings=write(tmp_path, stored, encoding))
    np.testing.assert_allclose(got["y"], x @ w, atol=1e-4)


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        (version_2(**BY_CHANNEL, name="weight"), "does not have.*weight"),
        (version_2(**BY_CHANNEL | {"axis": 0}), "3 scales do not fit"),
        (version_2(**BY_CHANNEL | {"y_scale": 0}), "no usable scale"),
        (version_2(output_dtype="int8"), "lacks the key 'y_scale'"),
        (version_2("3.0.0"), "its version is 3.0.0"),
        (version_2(**BY_CHANNEL, y_zero_point=[-0.5] * 3), "between two codes"),
        (version_1(enc_type="PER_TENSOR", bw=2, scale=[1], offset=[-2], zero_point_shift=[0.5]), "between two codes"),
        ([], "not an AIMET encodings file"),
    ],
)
def test_bad_files_are_named(tmp_path, stored, message):
    with pytest.raises(QnnconvError, match=message):
        simulate(DENSE, {"x": X}, encodings=write(tmp_path, stored))


@pytest.mark.parametrize("precision", ["w8a8", "w8a16", "w4a16", "w8f16", "auto"])
@pytest.mark.parametrize(
    ("model", "data"), [(small_cnn(), samples(1, 4, 8, 8)), small_transformer()], ids=["cnn", "bert"]
)
def test_saved_encodings_give_the_same_accuracy(tmp_path, model, data, precision):
    file, common = tmp_path / "saved.json", {"soc": "SA8255", "inputs": data[3], "cache": False}
    budget = {"min_snr": 42} if precision == "auto" else {}
    first = qnnconv.convert(
        model, tmp_path / "a.bin", precision=precision, calibration=data, save_encodings=file, **common, **budget
    )
    second = qnnconv.convert(model, tmp_path / "b.bin", encodings=file, **common)
    assert second.snr_db["y"] == pytest.approx(first.snr_db["y"], abs=3)
    assert second.estimate.cycles < 1.3 * first.estimate.cycles
    if precision in ("w8a8", "w8a16", "w4a16"):
        assert float_ops(model, encodings=file) <= {"Cast"}


def test_the_private_op_is_not_listed():
    import qnnconv.passes.quantize.aimet

    assert not [name for name in qnnconv.ops() if name.endswith(".Encode")]
