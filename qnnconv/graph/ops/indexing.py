"""Ops that move values by indices. The HTP aborts on an index that is negative or out of range."""

import numpy as np

from qnnconv.graph.ops.definition import OPS, Kind, OpDef

OPS["Gather"] = OpDef(
    "Gather",
    Kind.MOVEMENT,
    lambda x, indices, axis: (*x[:axis], *indices, *x[axis + 1 :]),
    lambda x, indices, axis: np.take(x, indices, axis),
)
