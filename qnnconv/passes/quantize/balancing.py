"""Evening out channels before they share one range: cross-layer equalisation and outlier smoothing in one step.

A layer's loud channels are turned down in its own weights and up again in those of the convolutions that read it.
"""

from collections.abc import Mapping

import numpy as np

from qnnconv.graph import Graph, Tensor
from qnnconv.graph.graph import latest
from qnnconv.passes.optimize.affine import by_filter, has_weights
from qnnconv.passes.quantize.statistics import Statistics

STRENGTH = 0.5  # the share of the imbalance that moves into the next weights: SmoothQuant's usual alpha
MAX_GAIN = 16.0  # either way, so that a channel which calibration found almost silent is not blown up


def balance(graph: Graph, seen: Mapping[Tensor, Statistics]) -> bool:
    """Keeps the outputs' values. Returns whether anything changed, in which case the graph needs observing again."""
    changed = False
    for original, statistics in seen.items():
        x, peaks = latest(original), statistics.channel_peaks
        layer = x.inputs[0] if x.op == "Relu" and x.inputs[0].has_one_reader else x
        readers = list(x.readers)
        if x.detached or not (isinstance(peaks, np.ndarray) and peaks.any() and _is_scalable(layer)):
            continue
        if not all(reader.op == "Conv2d" and _is_scalable(reader) for reader in readers):
            continue
        typical = np.median(peaks[peaks > 0])
        gains = graph.constant(np.clip((peaks / typical) ** STRENGTH, 1 / MAX_GAIN, MAX_GAIN), x.dtype)
        source, w, bias = layer.inputs
        with graph.at(layer.origin):
            even = layer.with_inputs(source, w / gains, bias / gains)
            even = even if layer is x else x.with_inputs(even)
        for reader in readers:
            with graph.at(reader.origin):
                louder = reader.inputs[1] * by_filter(gains, reader)
                graph.replace(reader, reader.with_inputs(even, louder, reader.inputs[2]))
        graph.prune()
        changed = True
    return changed


def _is_scalable(layer: Tensor) -> bool:
    return has_weights(layer) and all(x.encoding is None for x in layer.inputs[1:])
