"""Evening out channels before they share one range: cross-layer equalisation and outlier smoothing in one step.

A layer's loud channels are turned down in its own weights and up again in those of the convolutions that read it.
"""

from collections.abc import Mapping

import numpy as np

from qnnconv.graph import Graph, Tensor
from qnnconv.passes.optimize.affine import WEIGHTED, by_filter
from qnnconv.passes.quantize.statistics import Statistics

STRENGTH = 0.5  # the share of the imbalance that moves into the next weights
MAX_GAIN = 16.0


def balance(graph: Graph, seen: Mapping[Tensor, Statistics]) -> bool:
    """Keeps the outputs' values. Returns whether anything changed, in which case the graph needs observing again."""
    changed, peaks_of = False, {x: statistics.channel_peaks for x, statistics in seen.items()}
    for x, peaks in peaks_of.items():
        while x.successor is not None:
            x = x.successor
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
                graph.replace(
                    reader, reader.with_inputs(even, reader.inputs[1] * by_filter(gains, reader), reader.inputs[2])
                )
        graph.prune()
        changed = True
    return changed


def _is_scalable(layer: Tensor) -> bool:
    return layer.op in WEIGHTED and all(x.is_constant and x.encoding is None for x in layer.inputs[1:])
