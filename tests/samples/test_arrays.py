import numpy as np
import pytest

from qnnconv import QnnconvError
from qnnconv.samples.arrays import Port, fit_inputs, write_arrays

IDS = [Port("ids", (1, 2), np.dtype(np.int64))]


def test_any_name_survives_a_file(tmp_path):
    arrays = {"file": np.arange(3), "a/b:0": np.ones((2, 2), np.float32)}
    with (tmp_path / "a.npz").open("wb") as file:
        write_arrays(file, arrays)
    np.testing.assert_equal(dict(np.load(tmp_path / "a.npz")), arrays)


@pytest.mark.parametrize(
    ("given", "complaint"),
    [
        ({"id": np.ones((1, 2), int)}, "those given are 'id'"),
        ({"ids": np.ones((2, 1), int)}, r"given is int64\[2, 1\]"),
        ({"ids": np.ones((1, 2))}, "given is float64"),
        ({"ids": np.full((1, 2), 2**31)}, "takes only"),
    ],
)
def test_inputs_that_do_not_fit_are_described(given, complaint):
    with pytest.raises(QnnconvError, match=complaint):
        fit_inputs(IDS, given)
