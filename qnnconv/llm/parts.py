"""Cutting a decoder between layers into parts, each a graph that runs against a cache of fixed size."""

from collections.abc import Sequence

from qnnconv.graph import Graph, Tensor
from qnnconv.graph import functions as fn
from qnnconv.graph.cloning import SubgraphCloner
from qnnconv.graph.ops.definition import resized
from qnnconv.graph.types import FLOAT16, FLOAT32, INT32, storage_type
from qnnconv.llm import export, ports
from qnnconv.llm.decoder import Decoder, blaming


def plan_parts(decode: Decoder, bytes_per_weight: float, max_bytes: float) -> list[range]:
    """The layers of each part, as many as fit. The output layer counts as one more, after the last."""
    sizes = [
        bytes_per_weight * count_weights(build_part(decode, decode, range(layer, layer + 1)))
        for layer in range(len(decode.layers) + 1)
    ]
    starts = [0]
    for layer in range(1, len(sizes)):
        if sum(sizes[starts[-1] : layer + 1]) > max_bytes:
            starts.append(layer)
    return [range(start, stop) for start, stop in zip(starts, [*starts[1:], len(sizes)])]


def count_weights(graph: Graph) -> int:
    return sum(tensor.size for tensor in graph.order() if tensor.is_constant)


def build_part(step: Decoder, decode: Decoder, layers: range) -> Graph:
    """One part of `step`. The output layer is always taken from `decode`, where it reads one position."""
    graph = Graph(ports.DECODE if step is decode else ports.PREFILL)
    copy = SubgraphCloner(graph)
    head = len(step.layers)  # the number of the output layer
    with blaming(f"layers {layers.start} to {layers.stop - 1}", "decoder"):
        if layers.start < head:
            _add_layers(copy, step, range(layers.start, min(layers.stop, head)))
        if layers.stop < head:
            received = step.carried(layers.start)
            for name, tensor in step.carried(layers.stop).items():
                if name not in received:
                    graph.add_output(name, copy(tensor), storage_type(tensor.dtype))
        elif layers.stop == head:
            graph.add_output(ports.FINAL, _last_position(copy, step), FLOAT16)
        else:
            if layers.start == head:
                final = copy.add_input(ports.FINAL, (1, decode.final.size), FLOAT16, decode.final.dtype)
            else:
                final = _last_position(copy, step)
            copy.mapping[decode.final] = final.reshape(decode.final.shape)
            graph.add_output(ports.LOGITS, copy(decode.logits).reshape((1, -1)), FLOAT32)
    graph.prune()
    graph.inputs = [x for x in graph.inputs if x.readers]
    return graph


def _add_layers(copy: SubgraphCloner, step: Decoder, layers: Sequence[int]) -> None:
    if step.embedding is None:
        copy.feed(step.inputs[export.TOKENS], ports.TOKENS, INT32)
    else:
        copy.feed(step.embedding, ports.EMBEDDING, FLOAT16)
    for name, tensor in step.carried(layers[0]).items():
        copy.feed(tensor, name, storage_type(tensor.dtype))
    for index, tensor in enumerate(step.positional):
        copy.feed(tensor, ports.position_name(index), FLOAT16)
    past = ports.longest_past(step.tokens, step.context)
    mask = copy.add_input(ports.MASK, (1, 1, step.tokens, past + step.tokens), FLOAT16, step.final.dtype)
    mask = fn.clip(mask, ports.HIDDEN, 0)  # shows the passes that it is finite
    for layer in layers:
        attention = step.layers[layer]
        names = [ports.cache_name(layer, kind) for kind in export.KINDS]
        key, value = attention.key, attention.value
        keys = copy.add_input(ports.PAST + names[0], (*key.shape[:2], key.shape[3], step.context), FLOAT16, key.dtype)
        values = copy.add_input(ports.PAST + names[1], resized(value.shape, 2, step.context), FLOAT16, value.dtype)
        with copy.graph.at(attention.result.origin):
            copy.mapping[attention.result], *new = attention.over(copy, keys, values, mask)
        for name, tensor in zip(names, new):
            copy.graph.add_output(name, tensor, FLOAT16)


def _last_position(copy: SubgraphCloner, step: Decoder) -> Tensor:
    rows = copy(step.final).reshape((step.tokens, -1))
    return rows if step.tokens == 1 else fn.take(rows, copy.add_input(ports.LAST, (1,), INT32, INT32), 0)
