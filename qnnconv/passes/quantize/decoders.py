"""Calibrating a language model's prefill and decode graphs alike, so that they can share one KV cache."""

import copy
from collections import defaultdict
from collections.abc import Mapping, Sequence

from qnnconv.graph import Graph
from qnnconv.graph.encoding import Encoding
from qnnconv.passes.plan import DecoderPorts, Plan
from qnnconv.passes.quantize.calibrating import Seen, observed
from qnnconv.passes.quantize.statistics import HEADROOM, Statistics
from qnnconv.samples.samples import Samples

ROOM = 1.6  # beside the quantizer's own headroom
MASSIVE = 256.0  # such values come from the first token, which calibration sees, and leave no bits to spare


def calibrate_decoder(graph: Graph, plan: Plan, samples: Samples) -> tuple[Seen, str]:
    """As `calibrate`. Prefill goes first, and sets the cache's encodings. It is the leader of decode's samples."""
    ports, bits = plan.decoder, plan.precision_of(graph).activations
    if not (ports and bits):
        return {}, "minmax"
    seen = observed(graph, samples)
    groups = _alike(seen, [x.shape[-1] for x in graph.inputs if x.name == ports.mask])
    if samples.leader:
        _widen(groups, samples.leader.learnt["ranges"])
    else:
        samples.learnt["ranges"] = copy.deepcopy(groups)
    _leave_room(graph, seen, ports)
    caches = (samples.leader or samples).learnt.setdefault("caches", {})
    for output in [y for y in graph.outputs if any(x.name == f"{ports.past_prefix}{y.name}" for x in graph.inputs)]:
        peak = max(-seen[output].low, seen[output].high) * HEADROOM
        encoding = caches.setdefault(output.name, Encoding.symmetric(peak, bits).with_sign(False))
        _hold_cache(graph, str(output.name), ports, encoding)
    return seen, "minmax"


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


def _leave_room(graph: Graph, seen: Seen, ports: DecoderPorts) -> None:
    """Each head has ranges of its own, and the output layer sees one token a chunk: few values to learn from."""
    for statistics in seen.values():
        if (peak := max(-statistics.low, statistics.high)) < MASSIVE:
            statistics.low, statistics.high = -peak * ROOM if statistics.low else 0, peak * ROOM
    layer = [y for y in graph.outputs if y.name == ports.logits]
    for tensor in layer:
        layer += [x for x in tensor.inputs if x in seen and tensor.op != "Conv2d"]
    for tensor in layer:  # any slice of the vocabulary may hold the best token
        seen[tensor].low, seen[tensor].high = seen[layer[0]].low, seen[layer[0]].high


def _hold_cache(graph: Graph, name: str, ports: DecoderPorts, encoding: Encoding) -> None:
    """The cache crosses the edge as codes, and keeps them up to the products, so the chip never converts it."""
    past = next(x for x in graph.inputs if x.name == ports.past_prefix + name)
    new = next(y for y in graph.outputs if y.name == name)
    (cast,), dtype = past.readers, encoding.dtype
    codes = graph.add_input(ports.past_prefix + name, past.shape, dtype).apply("CastIn", dtype=dtype)
    graph.inputs[graph.inputs.index(past)] = graph.inputs[-1]
    del graph.inputs[-1]
    graph.replace(cast, values := codes.apply("DequantizeLinear", encoding=encoding, dtype=cast.dtype))
    moved = [values]
    for tensor in moved:
        moved += [reader for reader in tensor.readers if reader.op != "MatMul"]
    for joined in [x for x in moved if x.op == "Concat"]:
        computed = joined.inputs[-1]
        while computed.op in ("Reshape", "Transpose"):
            computed = computed.inputs[0]
        for tensor in (computed, joined):
            readers = list(tensor.readers)
            graph.replace(tensor, tensor.apply("FakeQuantize", encoding=encoding), readers)
    snapped = (
        new.inputs[0].apply("FakeQuantize", encoding=encoding).apply("QuantizeLinear", encoding=encoding, dtype=dtype)
    )
    graph.replace(new.inputs[0], snapped, [new])
    new.dtype, new.params = dtype, {"dtype": dtype}
