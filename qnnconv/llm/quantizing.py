"""Quantizing a part's two graphs alike: the same weights, the same encodings for the cache, and ranges from prefill."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from qnnconv.graph import Graph, Tensor
from qnnconv.graph.encoding import Encoding
from qnnconv.llm import ports
from qnnconv.llm.rehearsal import Feeds
from qnnconv.quantize.placement import PRECISIONS, assign
from qnnconv.quantize.ranges import HEADROOM, Statistics, observe

ROOM = 1.6  # beside the quantizer's own headroom
MASSIVE = 256.0  # such values come from the first token, which calibration sees, and leave no bits to spare

Seen = Mapping[Tensor, Statistics]


def quantize_part(prefill: Graph, decode: Graph, samples: Sequence[Sequence[Feeds]], name: str) -> None:
    """For optimised graphs. Biases are not corrected and channels not balanced, as the weights would then differ."""
    precision, graphs = PRECISIONS[name], (prefill, decode)
    seen = [observe(graph, feeds) if precision.activations else {} for graph, feeds in zip(graphs, samples)]
    if precision.activations:
        keys = [x.shape[-1] for graph in graphs for x in graph.inputs if x.name == ports.MASK]
        _widen(_alike(seen[1], keys), _alike(seen[0], keys))
        for graph, statistics in zip(graphs, seen):
            _leave_room(graph, statistics)
        for output in [y for y in prefill.outputs if any(x.name == f"{ports.PAST}{y.name}" for x in prefill.inputs)]:
            peak = max(-seen[0][output].low, seen[0][output].high) * HEADROOM
            for graph in graphs:
                _hold_cache(graph, str(output.name), Encoding.symmetric(peak, precision.activations).with_sign(False))
    for graph, statistics in zip(graphs, seen):
        assign(graph, statistics, lambda _: precision)


def _alike(seen: Seen, keys: Sequence[int]) -> dict[object, list[Statistics]]:
    """Statistics by what a tensor has in common with its counterpart in the other graph. Rows of scores differ."""
    groups: dict[object, list[Statistics]] = defaultdict(list)
    for x, statistics in seen.items():
        groups[x.name, x.origin, x.op, "keys" if x.shape[-1] in keys else x.shape[-1]].append(statistics)
    return groups


def _widen(few: Mapping[object, list[Statistics]], many: Mapping[object, list[Statistics]]) -> None:
    """Decoding a token costs as much as prefilling a chunk, so decode sees few and borrows the ranges of the many."""
    for key, own in few.items():
        others = many.get(key, [])
        for at, statistics in enumerate(own):
            for other in others[at : at + 1] if len(others) == len(own) else others:
                statistics.low, statistics.high = min(statistics.low, other.low), max(statistics.high, other.high)
                statistics.least_row_top = min(statistics.least_row_top, other.least_row_top)


def _leave_room(graph: Graph, seen: Seen) -> None:
    """Each head has ranges of its own, and the output layer sees one token a chunk: few values to learn from."""
    for statistics in seen.values():
        if (peak := max(-statistics.low, statistics.high)) < MASSIVE:
            statistics.low, statistics.high = -peak * ROOM if statistics.low else 0, peak * ROOM
    layer = [y for y in graph.outputs if y.name == ports.LOGITS]
    for tensor in layer:
        layer += [x for x in tensor.inputs if x in seen and tensor.op != "Conv2d"]
    for tensor in layer:  # any slice of the vocabulary may hold the best token
        seen[tensor].low, seen[tensor].high = seen[layer[0]].low, seen[layer[0]].high


def _hold_cache(graph: Graph, name: str, encoding: Encoding) -> None:
    """The cache crosses the edge as codes, and keeps them up to the products, so the chip never converts it."""
    past = next(x for x in graph.inputs if x.name == ports.PAST + name)
    new = next(y for y in graph.outputs if y.name == name)
    (cast,), dtype = past.readers, encoding.dtype
    codes = graph.add_input(ports.PAST + name, past.shape, dtype).apply("CastIn", dtype=dtype)
    graph.inputs[graph.inputs.index(past)] = graph.inputs[-1]
    del graph.inputs[-1]
    graph.replace(cast, values := codes.apply("FromCodes", encoding=encoding, dtype=cast.dtype))
    moved = [values]
    for tensor in moved:
        moved += [reader for reader in tensor.readers if reader.op != "MatMul"]
    for joined in [x for x in moved if x.op == "Concat"]:
        computed = joined.inputs[-1]
        while computed.op in ("Reshape", "Transpose"):
            computed = computed.inputs[0]
        for tensor in (computed, joined):
            readers = list(tensor.readers)
            graph.replace(tensor, tensor.apply("Snap", encoding=encoding), readers)
    snapped = new.inputs[0].apply("Snap", encoding=encoding).apply("ToCodes", encoding=encoding, dtype=dtype)
    graph.replace(new.inputs[0], snapped, [new])
    new.dtype, new.params = dtype, {"dtype": dtype}
