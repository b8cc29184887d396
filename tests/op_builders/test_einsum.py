import numpy as np
import pytest
from support import assert_close, htp_values, make_model, normal, rewritten, term_sizes
from support.nodes import Node, convert_alike, model_of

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
    def node(equation, shapes):
        operands = [np.asarray(normal(*shape, seed=at) * 2).astype(dtype) for at, shape in enumerate(shapes)]
        return Node("Einsum", *operands, equation=equation)

    def by_numpy(feeds):
        """ONNX Runtime does not take every equation."""
        operands = ([feeds[name] for name in proto.input] for proto in model.graph.node)
        results = (np.einsum(equation, *each) for (equation, _), each in zip(EQUATIONS, operands))
        return {output.name: np.asarray(y) for output, y in zip(model.graph.output, results)}

    nodes = [node(*case) for case in EQUATIONS]
    assert convert_alike(nodes)
    model, feeds = model_of(nodes)
    assert_close(htp_values(model, feeds), by_numpy(feeds), terms=term_sizes(by_numpy, feeds))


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
