import tracemalloc

import numpy as np
import pytest
from support import make_model, normal
from support.simulated import samples, simulate, small_cnn

import qnnconv
from qnnconv.errors import QnnconvError, UsageError
from qnnconv.samples.arrays import Port
from qnnconv.samples.calibration import Calibration

DATA = samples(1, 4, 8, 8)
STACK = np.stack([sample["x"] for sample in DATA])
PORTS = [Port("x", (1, 4, 8, 8), np.dtype(np.float32))]


def write_raw_files(folder):
    for at, sample in enumerate(DATA):
        sample["x"].tofile(folder / f"{at}.raw")
    return [f"{at}.raw" for at in range(len(DATA))]


def test_every_form_gives_the_same_binary(tmp_path):
    np.savez(tmp_path / "stack.npz", x=STACK)
    np.savez_compressed(tmp_path / "batch.npz", x=STACK[:, 0])
    (tmp_path / "folder").mkdir()
    for at, sample in enumerate(DATA):
        np.savez(tmp_path / "folder" / f"{at}.npz", **sample)
    (tmp_path / "input_list.txt").write_text("\n".join(write_raw_files(tmp_path)))

    def binary(source):
        qnnconv.convert(small_cnn(), tmp_path / "out.bin", precision="w8a8", calibration=source, cache=False)
        return (tmp_path / "out.bin").read_bytes()

    forms = [tmp_path / name for name in ("stack.npz", "batch.npz", "folder", "input_list.txt")]
    assert set(map(binary, forms)) == {binary(DATA)} != {binary(DATA[:2])}


def test_input_list_as_windows_saves_it(tmp_path):
    lines = ["# from the test set", "", *(f" x:=.\\{name} " for name in write_raw_files(tmp_path)), ""]
    (tmp_path / "LIST.TXT").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    np.testing.assert_array_equal([sample["x"] for sample in Calibration(tmp_path / "LIST.TXT", PORTS)], STACK)


@pytest.mark.parametrize("stored", [np.int64, np.int32, np.float32])
def test_raw_token_ids_in_any_usual_type(tmp_path, stored):
    np.array([0, 7, 30000], stored).tofile(tmp_path / "ids.raw")
    (tmp_path / "list.txt").write_text("ids.raw")
    assert Calibration(tmp_path / "list.txt", [Port("ids", (3,), np.dtype(np.int64))])[0]["ids"].tolist() == [
        0,
        7,
        30000,
    ]


def test_memory_does_not_grow_with_the_samples(tmp_path):
    image = normal(1, 4, 64, 64)
    model = make_model("y = Conv(x, w)", {"x": image}, w=normal(4, 4, 1, 1))

    def peak(count):
        np.savez(tmp_path / "data.npz", x=np.stack([image] * count))
        tracemalloc.start()
        simulate(model, {"x": image}, precision="w8a16", calibration=tmp_path / "data.npz")
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    peak(2)  # imports
    assert peak(400) < peak(10) + 10 * image.nbytes


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": STACK[:0]}, "holds no samples"),
        ({"x": STACK[..., :7]}, "in sample 1 of"),
        ({"image": STACK}, "image"),
        ({"x": np.where(np.arange(9).reshape(-1, 1, 1, 1, 1) == 2, np.nan, STACK)}, "in sample 3 .* NaN"),
        ({"x": np.array([{}], object)}, "Python objects"),
    ],
)
def test_bad_data_is_named(tmp_path, arrays, message):
    np.savez(tmp_path / "data.npz", **arrays)
    with pytest.raises(QnnconvError, match=message):
        list(Calibration(tmp_path / "data.npz", PORTS))


@pytest.mark.parametrize(("line", "message"), [("short.raw", "has 8 bytes"), ("lost.raw", "does not exist")])
def test_bad_raw_files_are_named(tmp_path, line, message):
    (tmp_path / "short.raw").write_bytes(bytes(8))
    (tmp_path / "list.txt").write_text(line)
    with pytest.raises(QnnconvError, match=message):
        list(Calibration(tmp_path / "list.txt", PORTS))


@pytest.mark.parametrize("precision", ["w8a8", "w8a16", "w4a16", "auto"])
def test_no_calibration_is_an_error(precision):
    with pytest.raises(UsageError, match="--calibration"):
        qnnconv.check(small_cnn(), precision=precision, min_snr=20)
