from support import normal, op_counts, rewritten

from qnnconv.passes.canonicalize import canonicalize
from qnnconv.passes.optimize import optimize


def test_pytorchs_group_norm_becomes_one_op():
    nodes = """
        c = Conv(x, w) g = Reshape(c, groups) n = InstanceNormalization(g, ones, zeros)
        s = Shape(c) r = Reshape(n, s) m = Mul(r, gain) a = Add(m, gain) y = Conv(a, w)
    """
    constants = {"w": normal(12, 12, 1, 1), "groups": [0, 3, -1], "ones": [1.0] * 3, "zeros": [0.0] * 3}
    graph = rewritten([canonicalize, optimize], nodes, {"x": normal(1, 12, 8, 8)}, gain=normal(12, 1, 1), **constants)
    assert op_counts(graph) == {"Transpose": 2, "Conv2d": 2, "GroupNorm": 1}
