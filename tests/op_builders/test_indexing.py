import numpy as np
import pytest
from support import check_on_htp, htp_values, make_model, normal

from qnnconv import QnnconvError

rng = np.random.default_rng


def data(*shape, dtype=np.float32):
    """Few distinct values, which fp16 holds, so that there are many ties."""
    x = np.round(normal(*shape) * 3)
    return x > 0 if dtype is bool else x.astype(dtype)


def indices(size, *shape):
    return rng([size, *shape]).integers(-size, size, shape)


@pytest.mark.parametrize("dtype", [np.float32, np.int64, bool])
def test_reading_and_repeating(dtype):
    nodes = """
        gathered = Gather<axis=1>(x, rows)  elements = GatherElements<axis=1>(x, each)
        points = GatherND(x, pairs)  batched = GatherND<batch_dims=1>(x, per_batch)
        spread = Expand(column, everywhere)  whole_rows = Expand(row_list, width)
        taken = GatherElements<axis=1>(x, whole_rows)  compressed = Compress<axis=0>(x, keep)
        upper = Trilu(x, k)  lower = Trilu<upper=0>(x, k)
    """
    inputs = {"x": data(3, 45, 70, dtype=dtype), "rows": indices(45, 2, 9), "each": indices(45, 2, 50, 33)}
    inputs |= {"pairs": np.stack([indices(3, 4, 5), indices(45, 4, 5)], -1), "per_batch": indices(45, 3, 6, 2)}
    inputs |= {"column": data(3, 1, 5, 1, dtype=dtype), "row_list": indices(45, 1, 8, 1), "k": -3}
    outputs = "gathered elements points batched spread taken compressed upper lower"
    check_on_htp(nodes, inputs, outputs, everywhere=[9, 1, 35], width=[3, 8, 70], keep=[True, False, True])


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_scatters_with_repeated_indices(dtype):
    kinds = ["none", "add", "mul", "max", "min"]
    nodes = " ".join(
        f'nd_{kind} = ScatterND<reduction="{kind}">(x, rows, updates) '
        f'elements_{kind} = ScatterElements<axis=1, reduction="{kind}">(x, each, values)'
        for kind in kinds
    )
    inputs = {"x": data(50, 21, 37, dtype=dtype), "rows": indices(50, 40, 1), "updates": data(40, 21, 37, dtype=dtype)}
    inputs |= {"each": indices(21, 9, 15, 30), "values": data(9, 15, 30, dtype=dtype)}
    check_on_htp(nodes, inputs, " ".join(f"nd_{kind} elements_{kind}" for kind in kinds))


@pytest.mark.parametrize("dtype", [np.float32, np.int8])
def test_scattered_means(dtype):
    inputs = {"x": dtype([100, -7, 5]), "at": [0, 1, 0], "updates": dtype([100, 4, 101])}
    got = htp_values(make_model('y = ScatterElements<reduction="mean">(x, at, updates)', inputs, opset=29), inputs)
    np.testing.assert_allclose(got["y"], [301 / 3, -1.5, 5] if dtype is np.float32 else [100, -2, 5], 2e-3)


def test_assigning_to_a_slice_and_to_a_cache():
    box = np.stack(np.meshgrid([0, 1], [3, 4, 5], indexing="ij"), -1)
    nodes = 'y = ScatterND(x, box, updates)  cache = TensorScatter<mode="circular">(x, updates, starts)'
    check_on_htp(nodes, {"x": normal(2, 9, 5), "updates": normal(2, 3, 5), "starts": [1, 8]}, "y cache", 24, box=box)


@pytest.mark.parametrize(
    ("shape", "k", "dtype"),
    [
        ((3, 7), 7, np.float32),
        ((4, 30), 25, np.int32),
        ((2, 37, 300), 9, np.float32),
        ((1, 70000), 500, np.float32),
        ((5000,), 20, np.int64),
    ],
)
def test_ties_go_to_the_earliest(shape, k, dtype):
    nodes = """
        top, places = TopK(x, k)  bottom, low_places = TopK<largest=0>(x, k)
        first = ArgMax<axis=-1>(x)  last = ArgMin<axis=-1, select_last_index=1, keepdims=0>(x)
    """
    check_on_htp(nodes, {"x": data(*shape, dtype=dtype)}, "top places bottom low_places first last", k=[k])


def test_padding_in_every_mode():
    modes = ["constant", "reflect", "edge", "wrap"]
    nodes = " ".join(f'{mode} = Pad<mode="{mode}">(x, pads)' for mode in modes)
    nodes += " filled = Pad(x, cropping, value)  dark = Pad(x, pads, low)  hot = OneHot<axis=1>(classes, depth, on_off)"
    inputs = {"x": normal(2, 35, 9, 41), "value": 2.5, "classes": indices(12, 4, 7)}
    constants = {"pads": [0, 2, 3, 7, 0, 1, 8, 0], "cropping": [1, -2, 0, 3, 0, 1, -4, 0], "low": -3.0}
    check_on_htp(nodes, inputs, " ".join(modes) + " filled dark hot", depth=9, on_off=[-1.0, 4.0], **constants)


def test_a_window_that_moves_at_run_time():
    nodes = """
        end = Add(start, length)  starts = Concat<axis=0>(one, start)  ends = Concat<axis=0>(far, end)
        y = Slice(x, starts, ends)
        first = Squeeze(start)  stop = Squeeze(end)  positions = Range(first, stop, step)
    """
    constants = {"length": [4], "one": [1], "far": [2**63 - 1], "step": 1}
    check_on_htp(nodes, {"x": normal(3, 20), "start": [-9]}, "y positions", **constants)
    inputs = {"x": normal(20), "start": [2]}
    with pytest.raises(QnnconvError, match="only known at run time"):
        htp_values(make_model("y = Slice(x, start, length)", inputs, length=[4]), inputs)


@pytest.mark.parametrize(("dtype", "length"), [(np.float32, 32), (np.int32, 16), (bool, 64)])
def test_the_first_quarter_of_short_rows(dtype, length):
    check_on_htp(
        "y = Slice(x, zero, end, one)", {"x": data(7, length, dtype=dtype)}, zero=[0], end=[length // 4], one=[1]
    )


def test_cropping_and_padding_one_axis():
    nodes = "y = Pad(x, shift)  first = Slice(x, zero, one)  z = Pad(first, frame)"
    check_on_htp(nodes, {"x": normal(33, 5)}, "y z", shift=[-15, 0, 2, 0], zero=[0], one=[1], frame=[2, 0, 1, 0])


def test_scatter_of_old_opsets():
    inputs = {"x": normal(3, 5), "at": [[1, 3], [0, 4], [2, 1]], "updates": normal(3, 2)}
    check_on_htp("y = Scatter<axis=1>(x, at, updates)", inputs, opset=10)


def test_a_sequence_made_of_tensors():
    nodes = "both = SequenceConstruct(a, b)  y = ConcatFromSequence<axis=1>(both)  z = SequenceAt(both, last)"
    check_on_htp(nodes, {"a": normal(2, 3), "b": normal(2, 5)}, "y z", last=-1)
