"""Finding each layer's attention from its cache, and writing it anew over a cache of fixed size."""

from typing import NamedTuple

import numpy as np

from qnnconv.errors import Refusal
from qnnconv.graph import Array, Graph, Tensor, Trait
from qnnconv.graph import functions as fn
from qnnconv.graph.cloning import SubgraphCloner
from qnnconv.graph.interpret import trace
from qnnconv.graph.scaling import push_factor
from qnnconv.graph.types import FLOAT32
from qnnconv.passes.optimize.attention import MAX_CUT_DEPTH, HeadCutter


class CachedAttention(NamedTuple):
    """result = softmax(scale * query · [past keys, key]ᵀ + causal mask) · [past values, value]"""

    query: Tensor  # [heads, tokens, head size] in this order, however the axes are grouped
    key: Tensor  # [1, cache heads, tokens, head size]
    value: Tensor
    scale: float
    result: Tensor  # as the query

    def over(self, copy: SubgraphCloner, past_keys: Tensor, past_values: Tensor, mask: Tensor) -> list[Tensor]:
        """The result, the new keys and the new values, in another graph. Keys are [1, heads, head size, tokens]."""
        query, key, value = map(copy, (self.query, self.key, self.value))
        _, cache_heads, tokens, width = key.shape
        query = query.reshape((1, -1, tokens, width))
        group = query.shape[1] // cache_heads
        past = range(mask.shape[3] - tokens)
        cutter = HeadCutter()
        heads, new_keys, new_values = [], [], []
        for shared in range(cache_heads):
            new_keys.append(cutter.cut(key, 1, shared).transpose((0, 1, 3, 2)))
            new_values.append(cutter.cut(value, 1, shared))
            own = [range(1), range(shared, shared + 1)]
            keys = fn.concat([fn.sliced(past_keys, [*own, range(width), past]), new_keys[-1]], 3)
            values = fn.concat([fn.sliced(past_values, [*own, past, range(value.shape[3])]), new_values[-1]], 2)
            for head in range(shared * group, (shared + 1) * group):
                scores = fn.matmul(_scaled(cutter.cut(query, 1, head), self.scale), keys)
                heads.append(fn.matmul((scores + mask).apply("Softmax"), values))
        joined = fn.concat(heads, 3).reshape((1, tokens, len(heads), -1)).transpose((0, 2, 1, 3))
        return [joined.reshape(self.result.shape), fn.concat(new_keys, 1), fn.concat(new_values, 1)]


def _scaled(x: Tensor, factor: float, reach: int = MAX_CUT_DEPTH) -> Tensor:
    """Moves the factor onto the rotary factors, which all heads share, or back to the projection, which absorbs it."""
    if factor != 1 and reach and x.op == "Mul":
        return x.inputs[0] * (x.inputs[1] * factor)
    passes = factor != 1 and reach and x.is_a(Trait.VIEW, "Concat", "Add", "Sub")
    pushed = push_factor(x, factor, lambda each: _scaled(each, factor, reach - 1)) if passes else None
    return x * factor if pushed is None else pushed


def find_attention(past_keys: Tensor, past_values: Tensor) -> CachedAttention:
    """Follows the cache to the two MatMuls. Any ops may lie between them, since their values are checked."""
    keys, values = _next("Concat", past_keys)[0], _next("Concat", past_values)[0]
    scores, key_scale = _next("MatMul", keys)
    scale = key_scale * _next("Softmax", scores)[1]
    found = CachedAttention(scores.inputs[0], keys.inputs[-1], values.inputs[-1], scale, _next("MatMul", values)[0])
    if not _is_plain(found, keys.inputs[0], values.inputs[0]):
        raise Refusal(
            "its attention is not plain causal attention over the whole context",
            "For a sliding window, give a --context no longer than the window. Score caps and biases are not supported",
        )
    return found


def _next(op: str, start: Tensor) -> tuple[Tensor, float]:
    """The nearest such op that depends on `start`, and the product of the scalar factors on the way."""
    queue, seen = [(start, 1.0)], {start}
    for tensor, factor in queue:
        for reader in [each for each in tensor.readers if each not in seen]:
            if reader.op == op:
                return reader, factor
            number = reader.inputs[-1].scalar if reader.op in ("Mul", "Div") else None
            queue.append((reader, factor * (number or 1) ** (-1 if reader.op == "Div" else 1)))
            seen.add(reader)
    raise Refusal(f"its cache reaches no {op}, so this is not attention of a known kind")


def _is_plain(found: CachedAttention, past_keys: Tensor, past_values: Tensor) -> bool:
    sources = {"query": found.query, "key": found.key, "value": found.value, "keys": past_keys, "values": past_values}
    if found.key.rank != 4 or found.query.size % found.key.size or past_keys.rank != 4:
        return False
    copy = SubgraphCloner(Graph())
    random = np.random.default_rng(0)
    for name, tensor in sources.items():
        copy.feed(tensor, name, FLOAT32)
    feeds = {name: random.random(tensor.shape, np.float32) * 4 - 2 for name, tensor in sources.items()}
    feeds["query"] *= 2 / (found.scale * found.key.shape[-1] ** 0.5)  # scores of a few units, which any cap would bend
    *_, (_, got) = trace(copy.graph, feeds, [copy(found.result)])
    expected = _causal_attention(found.scale, **feeds)
    tolerance = 1e-4 if found.result.dtype.itemsize > 2 else 2e-2
    return got.size == expected.size and np.allclose(got.ravel(), expected.ravel(), 0, tolerance)


def _causal_attention(scale: float, query: Array, key: Array, value: Array, keys: Array, values: Array) -> Array:
    _, heads, tokens, width = key.shape
    keys, values = (np.concatenate(pair, 2)[0, :, None] for pair in ((keys, key), (values, value)))
    visible = np.tri(tokens, keys.shape[2], keys.shape[2] - tokens, bool)
    weights = np.exp(scale * query.reshape(heads, -1, tokens, width) @ keys.mT) * visible
    return weights @ values / weights.sum(-1, keepdims=True)
