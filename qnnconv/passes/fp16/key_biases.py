"""Keeping the keys' bias out of attention scores. Softmax ignores what all keys share, but it takes fp16's digits.

Rotary factors turn the bias with the position. The large parts of a bias lie in channels that hardly turn, so most of
it is still shared.
"""

from typing import NamedTuple

import numpy as np

from qnnconv.graph import Graph, Tensor, Trait
from qnnconv.graph import functions as fn
from qnnconv.graph.attention import attention_at
from qnnconv.graph.broadcasts import moved, narrowed
from qnnconv.graph.interpret import trace
from qnnconv.samples.samples import Samples

LARGE_SCORE = 128.0  # fp16 steps by 1/8 from here, which leaves the attention's weights under 30 dB
_MAX_DEPTH = 16  # ops between a bias and the product of queries and keys
_MAX_BIAS = 2**14  # values


class _Apart(NamedTuple):
    """The values are varying + shared. `shared` is a constant that broadcasts."""

    varying: Tensor
    shared: Tensor


def centre_keys(graph: Graph, samples: Samples) -> None:
    """Softmax(q @ (k + bias)) -> Softmax(q @ k). Where that costs ops, only if the bias makes the scores large."""
    attentions = [found for y in graph.order() if (found := attention_at(y))]
    for scores, steps, softmax in attentions:
        scale = _scale_of(scores, steps)
        queries, keys = scores.inputs
        if scale is None or keys.rank != scores.rank or scores.shape[-1] != softmax.shape[-1]:
            continue
        axis = -2 if scores.params.get("transpose_in1") else -1
        with graph.at(scores.origin):
            is_worthwhile = _only_moves_bias(keys) or _may_be_large(queries, keys, axis, scale)
            if is_worthwhile and (parts := _apart(keys, samples)) and parts.shared.shape[axis] == 1:
                graph.replace(keys, parts.varying, [scores])
                graph.rewrites["centre_keys"] += 1
        graph.prune()


def _scale_of(scores: Tensor, steps: list[Tensor]) -> float | None:
    """The factor between the product and the Softmax. None if a shift of a row's scores could show anywhere."""
    scale = 1.0
    for x, y in zip([scores, *steps], [*steps, None]):
        if not x.has_one_reader or x.shape[-1] != scores.shape[-1]:
            return None
        if y is not None and y.op == "Mul" and y.inputs[1].scalar is not None:
            scale *= abs(y.inputs[1].scalar)
        elif y is not None and not y.is_a("Add", "Reshape"):
            return None
    return scale


def _is_bias(y: Tensor) -> bool:
    return y.op == "Add" and y.inputs[1].is_constant and y.inputs[1].size <= _MAX_BIAS and y.inputs[0].shape == y.shape


def _only_moves_bias(x: Tensor) -> bool:
    """Whether the bias can go without a second copy of any op."""
    while x.has_one_reader and (x.is_a(Trait.RESHUFFLE) or (x.op == "Mul" and x.inputs[1].scalar)):
        x = x.inputs[0]
    return x.has_one_reader and _is_bias(x)


def _may_be_large(queries: Tensor, keys: Tensor, axis: int, scale: float) -> bool:
    """By the scores that the biases alone would give, if no factor turned them and queries varied by about 1."""
    if (of_keys := _apart(keys, None)) is None:
        return False
    of_queries = _apart(queries, None)
    k = np.abs(np.moveaxis(of_keys.shared.value, axis, -2)).max(-2, keepdims=True)
    q = np.abs(of_queries.shared.value).max(-2, keepdims=True) if of_queries else 0
    return bool(((q * k).sum(-1) + np.linalg.norm(k, axis=-1)).max() * scale >= LARGE_SCORE)


def _apart(y: Tensor, samples: Samples | None, depth: int = _MAX_DEPTH) -> _Apart | None:
    """None if it holds no bias. With no samples only `shared` is meant, and only roughly."""
    if _is_bias(y):
        return _Apart(y.inputs[0], narrowed(y.inputs[1]))
    if not depth or not y.is_a(Trait.RESHUFFLE, "Neg", "Add", "Sub", "Mul", "Concat"):
        return None
    parts = [_apart(x, samples, depth - 1) for x in y.inputs]
    found = [part for part in parts if part]
    if not found:
        return None
    x = found[0]
    if y.op == "Mul":
        return _turned(x, y.inputs[parts[0] is x], samples) if len(found) == 1 else None
    if y.is_a(Trait.RESHUFFLE):
        return _Apart(y.with_inputs(x.varying), narrowed(moved(y, x.shared)))
    if y.op == "Concat" and len(found) == 1 and x.shared.shape[y.params["axis"]] == 1:  # a cache of earlier keys
        rest = (part.varying if part else each + -x.shared for each, part in zip(y.inputs, parts))
        return _Apart(y.with_inputs(*rest), x.shared)
    whole = [part or _Apart(each, fn.full(each, (1,) * each.rank, 0)) for each, part in zip(y.inputs, parts)]
    shared = [part.shared for part in whole]
    if y.op == "Concat":
        shape = np.max([each.shape for each in shared], 0)
        lengths = (each.shape[y.params["axis"]] for each in y.inputs)
        sizes = ([length if at == y.params["axis"] else n for at, n in enumerate(shape)] for length in lengths)
        shared = [fn.broadcast_to(each, size) for each, size in zip(shared, sizes)]
    return _Apart(y.with_inputs(*(part.varying for part in whole)), narrowed(y.with_inputs(*shared)))


def _turned(x: _Apart, factor: Tensor, samples: Samples | None) -> _Apart:
    """(v + s) * f = (v * f + s * (f - usual)) + s * usual, which holds whatever the usual value is taken to be."""
    if factor.scalar is not None:
        return _Apart(x.varying * factor, x.shared * factor.scalar)
    if samples is None:
        return _Apart(x.varying * factor, x.shared * 0.5)  # a cosine and a sine add up to about 1
    graph = factor.graph
    value = factor.value if factor.is_constant else dict(trace(graph, samples.example(graph), [factor]))[factor]
    mean = np.nan_to_num(value).mean(
        tuple(axis for axis in range(factor.rank) if x.shared.shape[axis] == 1), keepdims=True
    )
    usual = graph.constant(mean.astype(np.float16), factor.dtype)
    return _Apart(x.varying * factor + (factor + -usual) * x.shared, x.shared * usual)
