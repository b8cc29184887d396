"""A binary's inputs and outputs: their names, types and ranks."""

import numpy as np
import pytest
from support import assert_like_cpu, check_on_htp, htp_values, make_model, normal

from qnnconv import QnnconvError


def test_one_int64_tensor_feeds_many_nodes():
    nodes = """
        a = Cast<to=1>(ids)  b = Cast<to=6>(ids)  c = Gather(table, ids)  d = Gather<axis=1>(table, ids)
        e = GatherND(table, ids)  f = GatherND(other, ids)  g = Expand(ids, shape)  h = Expand(ids, shape)
    """
    inputs = {"ids": [[1, -2], [0, 3]], "table": normal(5, 4), "other": normal(4, 5)}
    check_on_htp(nodes, inputs, "a b c d e f g h", shape=[3, 2, 2])


def test_names_that_look_like_ours_or_like_each_other():
    names = ["t_1", "op_2", "op_3_perm", "t_4", "a/b", "a.b", "a_b", "a:b", "a b", "A_B", "é", "è", "x_out_1"]
    nodes = "t = Transpose(x) " + " ".join(f"y{at} = Add(t, c{at})" for at in range(len(names)))
    constants = {f"c{at}": at + 1 for at in range(len(names))}
    model = make_model(
        nodes, inputs := {"x": [[1, 2], [3, 4]]}, " ".join(constants).replace("c", "y") + " x", **constants
    )
    for node, output, name in zip(model.graph.node[1:], model.graph.output, names):
        node.output[0] = node.name = output.name = name
    got = htp_values(model, inputs)
    assert list(got)[:-1] == names
    assert_like_cpu(got, model, inputs)


@pytest.mark.parametrize("nodes", ["y = Shape(x)", "y = EyeLike(x)", "y = Identity(c)", "y = Greater(c, c)"])
def test_all_outputs_are_constant(nodes):
    check_on_htp(nodes, {"x": normal(3, 4)}, c=[0.25, -7.5])


def test_inputs_and_constants_pass_through_unchanged():
    inputs = {"real": np.float32([1e-9, 50257.5]), "byte": np.int8([-128, 127]), "flag": np.array([True, False])}
    got = htp_values(make_model("", inputs, "real byte flag c", c=[1e-9, 50257.5]), inputs)
    for have, want in zip(got.values(), [*inputs.values(), np.float32([1e-9, 50257.5])], strict=True):
        np.testing.assert_array_equal(have, want, strict=True)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint32, np.int32, np.float16, bool])
def test_rank_5(dtype):
    x = (abs(normal(2, 3, 9, 4, 5)) * 3).astype(np.uint8).astype(dtype)
    check_on_htp("y = Transpose<perm=[0, 2, 1, 4, 3]>(x)  real = Cast<to=1>(x)", {"x": x}, "y real")


@pytest.mark.parametrize("dtype", [np.int8, np.int64])
def test_rank_5_types_that_the_chip_lacks(dtype):
    inputs = {"x": np.ones((2, 1, 2, 1, 2), dtype)}
    with pytest.raises(QnnconvError, match="input of rank 5"):
        htp_values(make_model("y = Abs(x)", inputs), inputs)
