"""Calibrating a language model's prefill and decode graphs alike, so that they can share one KV cache."""

import copy
from collections import defaultdict
from collections.abc import Mapping, Sequence

from qnnconv.graph import Graph, Tensor, Trait
from qnnconv.graph.encoding import Encoding
from qnnconv.passes.plan import DecoderPorts, Plan
from qnnconv.passes.quantize.io_codes import expose_input_codes, expose_output_codes
from qnnconv.passes.quantize.statistics import HEADROOM, Seen, Statistics, observe
from qnnconv.samples.samples import Samples

EXTRA_HEADROOM = 1.6  # on top of HEADROOM; a rule of thumb
MASSIVE = 256.0  # larger activations get none: they come from the first token, which calibration always sees


def calibrate_decoder(graph: Graph, plan: Plan, samples: Samples) -> tuple[Seen, str]:
    """As `calibrate`. Prefill comes first and sets the cache's encodings, which decode finds in `samples.leader`."""
    ports = plan.decoder
    bits = plan.precision_of(graph).activations
    if not (ports and bits):
        return {}, "minmax"
    seen = observe(graph, samples)
    groups = _counterparts(seen, [x.shape[-1] for x in graph.inputs if x.name == ports.mask])
    if samples.leader:
        _widen(groups, samples.leader.learnt["ranges"])
    else:
        samples.learnt["ranges"] = copy.deepcopy(groups)
    _add_headroom(graph, seen, ports)
    caches = (samples.leader or samples).learnt.setdefault("caches", {})
    inputs = {x.name: x for x in graph.inputs}
    for new in list(graph.outputs):
        if (past := inputs.get(f"{ports.past_prefix}{new.name}")) is not None:
            peak = max(-seen[new].low, seen[new].high) * HEADROOM
            encoding = caches.setdefault(new.name, Encoding.symmetric(peak, bits).with_sign(False))
            _quantize_cache(graph, past, new, encoding)
    return seen, "minmax"


def _counterparts(seen: Seen, key_counts: Sequence[int]) -> dict[object, list[Statistics]]:
    """Statistics under a key that is the same in both graphs, although their rows of scores differ in length."""
    groups: dict[object, list[Statistics]] = defaultdict(list)
    for x, statistics in seen.items():
        groups[x.name, x.origin, x.op, "keys" if x.shape[-1] in key_counts else x.shape[-1]].append(statistics)
    return groups


def _widen(decode: Mapping[object, list[Statistics]], prefill: Mapping[object, list[Statistics]]) -> None:
    """Widen decode's ranges to cover prefill's. To save time, decode is calibrated on only one token of each chunk."""
    for key, own in decode.items():
        others = prefill.get(key, [])
        for at, statistics in enumerate(own):
            for other in others[at : at + 1] if len(others) == len(own) else others:
                statistics.low, statistics.high = min(statistics.low, other.low), max(statistics.high, other.high)
                statistics.least_row_top = min(statistics.least_row_top, other.least_row_top)


def _add_headroom(graph: Graph, seen: Seen, ports: DecoderPorts) -> None:
    """Ranges rest on few values, since each head has its own and the output layer sees one token of each chunk."""
    for statistics in seen.values():
        if (peak := max(-statistics.low, statistics.high)) < MASSIVE:
            statistics.high = peak * EXTRA_HEADROOM
            statistics.low = -statistics.high if statistics.low else 0
    layer = [y for y in graph.outputs if y.name == ports.logits]
    for tensor in layer:
        layer += [x for x in tensor.inputs if x in seen and tensor.op != "Conv2d"]
    for tensor in layer:  # any slice of the vocabulary may hold the best token
        seen[tensor].low, seen[tensor].high = seen[layer[0]].low, seen[layer[0]].high


def _quantize_cache(graph: Graph, past: Tensor, new: Tensor, encoding: Encoding) -> None:
    """The cache comes in and goes out as codes, and keeps them up to the MatMuls, so the chip never converts it."""
    moved = [expose_input_codes(graph, past, encoding)]
    for tensor in moved:
        moved += [reader for reader in tensor.readers if reader.op != "MatMul"]
    for joined in [x for x in moved if x.op == "Concat"]:
        graph.insert_after(joined.inputs[-1].before(Trait.VIEW), "FakeQuantize", encoding=encoding)
        graph.insert_after(joined, "FakeQuantize", encoding=encoding)
    graph.replace(new.inputs[0], new.inputs[0].apply("FakeQuantize", encoding=encoding), [new])
    expose_output_codes(graph, new, encoding)
