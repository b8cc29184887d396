"""`run`, `Session.run`, `inputs` and `calibration` read the same forms."""

import numpy as np
import pytest
from support import make_model, normal

import qnnconv
from qnnconv import QnnconvError
from qnnconv.samples.arrays import Port
from qnnconv.samples.reading import GivenSamples

STACK = normal(3, 1, 4, 8)
MODEL = make_model("y = MatMul(x, w)", {"x": STACK[0]}, w=normal(8, 8))


def saved(folder, save, name, *arrays, **named):
    save(folder / name, *arrays, **named)
    return folder / name


def in_folder(folder):
    for at, x in enumerate(STACK):
        np.save(folder / f"{at}.npy", x)
    return folder


def listed(folder):
    for at, x in enumerate(STACK):
        x.tofile(folder / f"{at}.raw")
    (folder / "list.txt").write_text("0.raw\n1.raw\n2.raw\n")
    return folder / "list.txt"


def from_one_buffer(_):
    buffer = np.empty_like(STACK[0])
    for x in STACK:
        buffer[...] = x
        yield {"x": buffer}


FORMS = {
    "Fortran order": lambda folder: saved(folder, np.savez, "a.npz", x=np.asfortranarray(STACK)),
    "extra arrays": lambda folder: saved(folder, np.savez, "a.npz", x=STACK, mean=0.5, labels=[1], notes=[{}]),
    "npy": lambda folder: saved(folder, np.save, "a.npy", STACK.astype(">f8")),
    "folder": in_folder,
    "input list": listed,
    "array": lambda _: STACK,
    "list of arrays": lambda _: list(STACK),
    "list without the batch axis": lambda _: list(STACK[:, 0]),
    "dictionary of lists": lambda _: {"x": list(STACK), "labels": "abc"},
    "generator": from_one_buffer,
    "generator of tuples": lambda _: zip(STACK),
}


@pytest.fixture(scope="module")
def usual(tmp_path_factory):
    path, samples = tmp_path_factory.mktemp("usual") / "a.bin", [{"x": x} for x in STACK]
    result = qnnconv.convert(MODEL, path, precision="w8a8", calibration=samples, inputs=samples, cache=False)
    return path, result.snr_db, np.stack([qnnconv.run(path, sample)["y"] for sample in samples])


@pytest.mark.parametrize("form", FORMS)
def test_every_reader_takes_every_form(tmp_path, usual, form):
    (binary, snr_db, outputs), make = usual, FORMS[form]
    result = qnnconv.convert(
        MODEL, tmp_path / "a.bin", precision="w8a8", calibration=make(tmp_path), inputs=make(tmp_path)
    )
    assert ((tmp_path / "a.bin").read_bytes(), result.snr_db) == (binary.read_bytes(), snr_db)
    with qnnconv.Session(binary) as session:
        np.testing.assert_array_equal(session.run(make(tmp_path))["y"], outputs)


def test_unnamed_arrays_go_to_the_inputs_in_the_models_order(tmp_path):
    b, a = normal(2, 2, 8)
    qnnconv.convert(make_model("n = Neg(a)  y = Add(n, b)", {"b": b, "a": a}), tmp_path / "a.bin", inputs=[b, a])
    np.testing.assert_allclose(qnnconv.run(tmp_path / "a.bin", [b, a])["y"], b - a, atol=5e-3)
    np.testing.assert_allclose(qnnconv.run(tmp_path / "a.bin", [(b, a), (a, b)])["y"], [b - a, a - b], atol=5e-3)


def test_run_does_not_take_a_wrong_batch_size_for_several_samples(usual):
    with pytest.raises(QnnconvError, match=r"given is float32\[3, 4, 8\]"):
        qnnconv.run(usual[0], {"x": STACK[:, 0]})


def test_the_files_of_an_input_list_are_not_overwritten(tmp_path, usual, cli):
    assert "would overwrite" in cli("run", usual[0], "--inputs", listed(tmp_path), "-o", tmp_path / "1.raw").output


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda folder: saved(folder, np.savez, "a.npz", x=[{}]), "Python objects"),
        (lambda folder: saved(folder, np.save, "a.npy", [{}]), "not an .npy file"),
        (lambda folder: saved(folder, lambda path: path.write_text("text"), "a.npz"), "not an .npz file"),
        (lambda _: iter([]), "holds no samples"),
        (lambda _: [STACK[0], STACK[1, :, :2]], "in sample 2"),
        (lambda _: {"x": [STACK[0], STACK[1, :, :2]]}, "not an array"),
        (lambda _: [(STACK[0], STACK[1])], "an array for each of"),
        (lambda _: None, "given is object"),
    ],
)
def test_what_is_no_input_is_named(tmp_path, make, message):
    with pytest.raises(QnnconvError, match=message):
        list(GivenSamples(make(tmp_path), [Port("x", (1, 4, 8), STACK.dtype)]))
