"""Ops that move values by indices. The HTP aborts on an index that is negative or out of range."""

import numpy as np

from qnnconv.graph.ops.definition import OPS, Kind, OpDef, same_shape
from qnnconv.graph.types import INT32, Array

SCATTER_SET, SCATTER_ADD, SCATTER_MUL = range(3)

OPS["Gather"] = OpDef(
    "Gather",
    Kind.MOVEMENT,
    lambda x, indices, axis: (*x[:axis], *indices, *x[axis + 1 :]),
    lambda x, indices, axis: np.take(x, indices, axis),
)
# The indices have the shape of the data, but for `axis`.
OPS["GatherElements"] = OpDef(
    "GatherElements",
    Kind.MOVEMENT,
    lambda x, indices, axis: indices,
    lambda x, indices, axis: np.take_along_axis(x, indices, axis),
)
# A Gather of rows of floats, which is the kind whose indices the HTP checks. It has no traits, so rules leave it alone.
OPS["CheckedGather"] = OPS["Gather"]._replace(
    kind=Kind.OTHER, evaluate=lambda x, indices, axis: np.take(x, indices, axis, mode="clip")
)


def _scatter_rows(x: Array, rows: Array, updates: Array, reduction: int) -> Array:
    y = x.copy()
    if reduction:
        (np.add if reduction == SCATTER_ADD else np.multiply).at(y, rows[:, 0], updates)
    else:
        y[rows[:, 0]] = updates
    return y


# Writes updates [count, ...] to the rows [count, 1] of x, in order.
OPS["ScatterRows"] = OpDef("ScatterNd", Kind.OTHER, same_shape, _scatter_rows)

# Where the k largest values along the last axis are, largest first, and among equals the earliest first.
OPS["TopK"] = OpDef(
    "TopK",
    Kind.OTHER,
    lambda x, k: (*x[:-1], k),
    lambda x, k: x.shape[-1] - 1 - np.argsort(x[..., ::-1], kind="stable")[..., : -k - 1 : -1],
    dtype=INT32,
)
