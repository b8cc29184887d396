"""Inputs to try a model on."""

from collections.abc import Sequence

import numpy as np

from qnnconv.arrays import Port, fit_inputs, read_arrays
from qnnconv.graph import Array
from qnnconv.options import Options


def sample_inputs(ports: Sequence[Port], options: Options) -> dict[str, Array]:
    """The user's, else made-up ones."""
    if options.inputs is not None:
        given = read_arrays(options.inputs)
        return fit_inputs(ports, {name: array for name, array in given.items() if name not in options.constants})
    rng = np.random.default_rng(0)
    return {
        p.name: (rng.standard_normal(p.shape) if p.dtype.kind == "f" else np.ones(p.shape)).astype(p.dtype)
        for p in ports
    }
