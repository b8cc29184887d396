import numpy as np
import pytest
from support import assert_close, htp_values, make_model, normal, rewritten

from qnnconv import QnnconvError

EQUATIONS = [
    ("ij,jk", [(3, 4), (4, 5)]),
    ("Ba,cA", [(2, 3), (4, 5)]),
    ("bhqd, bhkd -> bhqk", [(2, 3, 9, 8), (2, 3, 7, 8)]),
    ("...ij,...jk->...ik", [(2, 1, 3, 4), (5, 4, 6)]),
    ("i...i", [(4, 2, 4)]),
    ("iii,ij->ji", [(3, 3, 3), (3, 2)]),
    ("iijj->", [(2, 2, 3, 3)]),
    ("i,i", [(7,), (7,)]),
    (",ab->b", [(), (3, 4)]),
    ("ij,ij->i", [(3, 1), (3, 4)]),
    ("ab,bc,cd,de,ea->", [(2, 3), (3, 4), (4, 5), (5, 3), (3, 2)]),
    ("a,b,c,d,e,f->fdbace", [(2,), (3,), (2,), (3,), (2,), (2,)]),
    ("abcde,abcef->acbfd", [(2, 3, 2, 4, 5), (2, 3, 2, 5, 3)]),
]


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_equations(dtype):
    nodes, inputs, expected = "", {}, {}
    for case, (equation, shapes) in enumerate(EQUATIONS):
        operands = {f"x{case}_{at}": np.asarray(normal(*s, seed=at) * 2).astype(dtype) for at, s in enumerate(shapes)}
        nodes += f' y{case} = Einsum<equation="{equation}">({", ".join(operands)})'
        inputs |= operands
        expected[f"y{case}"] = np.asarray(np.einsum(equation, *operands.values()))
    assert_close(htp_values(make_model(nodes, inputs, " ".join(expected)), inputs), expected)


def test_the_cheap_product_comes_first():
    inputs = {"a": normal(64, 2), "b": normal(2, 64), "c": normal(64, 3)}
    graph = rewritten([], 'y = Einsum<equation="ij,jk,kl->il">(a, b, c)', inputs)
    assert sorted(x.size for x in graph.order() if x.op == "MatMul") == [2 * 3, 64 * 3]


@pytest.mark.parametrize(
    ("equation", "message"),
    [("i1,jk", "no equation"), ("ij", "1 terms for 2"), ("ijk,jk", "does not fit"), ("ij,ik", "both lengths")],
)
def test_bad_equations(equation, message):
    inputs = {"a": normal(3, 4), "b": normal(4, 5)}
    with pytest.raises(QnnconvError, match=message):
        htp_values(make_model(f'y = Einsum<equation="{equation}">(a, b)', inputs), inputs)
