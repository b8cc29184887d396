"""Every kind of op at ranks that the HTP does not have."""

import numpy as np
import pytest
from support import check_on_htp, normal

SHAPE = (2, 3, 2, 3, 2, 5)


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_rank_six(dtype):
    nodes = """
        x = Reshape(flat, shape)  w = Reshape(few, odd)
        alternating = Add(x, w)
        largest = Max(x, w)
        mixed = Transpose<perm=[4, 0, 5, 2, 1, 3]>(x)
        summed = ReduceSum(x, even)
        peak = ReduceMax(x, last_two)
        cut = Slice(x, starts, ends, even, steps)
        joined = Concat<axis=3>(x, alternating)
        tiled = Tile(w, odd)
        picked = Gather<axis=3>(x, indices)
        turned = Transpose<perm=[0, 1, 2, 3, 5, 4]>(w)
        product = MatMul(x, turned)
    """
    check_on_htp(
        nodes,
        {"flat": (normal(360) * 4).astype(dtype), "few": (normal(45) * 4).astype(dtype), "indices": [[2, -1], [0, 1]]},
        "alternating largest mixed summed peak cut joined tiled picked product",
        shape=SHAPE,
        odd=[1, 3, 1, 3, 1, 5],
        even=[0, 2, 4],
        last_two=[4, 5],
        starts=[1, 1, 0],
        ends=[2, -9, 1],
        steps=[1, -1, 1],
    )


def test_scalars():
    nodes = "one = Gather(x, at)  y = Mul(one, s)  row = Gather<axis=1>(m, at)"
    check_on_htp(nodes, {"x": normal(5), "at": 3, "s": 2.5, "m": normal(2, 5)}, "y row")


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_an_outer_product_at_rank_five(dtype):
    nodes = "rows = Reshape(x, across)  columns = Reshape(x, down)  y = Mul(rows, columns)"
    check_on_htp(nodes, {"x": (normal(6, 8) * 4).astype(dtype)}, across=[2, 3, 1, 1, 8], down=[2, 3, 1, 8, 1])


@pytest.mark.parametrize("dtype", [np.float32, np.int32, bool])
def test_joining_the_axes_before_a_last_one_of_length_1(dtype):
    x = (normal(5, 5, 33, 2, 1) * 2).astype(np.int32).astype(dtype)
    check_on_htp("y = Reshape(x, shape)", {"x": x}, shape=[5, 5, 66, 1])
