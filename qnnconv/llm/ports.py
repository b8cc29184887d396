"""The names and layouts of a bundle's inputs and outputs, and the inputs that the host computes for each step."""

from collections.abc import Mapping, Sequence

import numpy as np

from qnnconv.graph import Array

PREFILL, DECODE = "prefill", "decode"
TOKENS, EMBEDDING, MASK, LAST, FINAL, LOGITS = "tokens", "embedding", "mask", "last", "final", "logits"
HIDDEN = -10000.0  # what the mask adds to the scores of keys that a token must not see
PAST = "past_"  # before an output's name, it names the input that the output is appended to


def cache_name(layer: int, kind: str) -> str:
    return f"{kind}_{layer}"


def position_name(index: int) -> str:
    return f"position_{index}"


def by_token(name: str, cache: Array) -> Array:
    """A view of keys or values as [1, heads, tokens, head size]. Keys are stored transposed, as the HTP reads them."""
    return cache.mT if name.removeprefix(PAST).startswith("key") else cache


def append(name: str, cache: Array, new: Array, start: int, count: int) -> None:
    by_token(name, cache)[:, :, start : start + count] = by_token(name, new)[:, :, :count]


def longest_past(width: int, context: int) -> int:
    """The cached tokens that a graph reads. Prefill stops at the last chunk; decode reads all, for alignment."""
    return context if width == 1 else (context - 1) // width * width


def step_inputs(
    tables: Mapping[str, Array], tokens: Sequence[int], start: int, width: int, context: int
) -> dict[str, Array]:
    """For tokens that follow `start` others. The last is repeated up to `width`; no real token sees the repeats."""
    rows = np.arange(width).clip(max=len(tokens) - 1)
    ids = np.asarray(tokens, np.int32)[rows]
    past = longest_past(width, context)
    mask = np.full((width, past + width), HIDDEN, np.float16)
    mask[:, :start] = 0
    mask[:, past:] = np.triu(mask[:, past:], 1)
    looked_up = {name: table[ids if name == EMBEDDING else start + rows] for name, table in tables.items()}
    return looked_up | {TOKENS: ids, MASK: mask, LAST: rows[-1:].astype(np.int32)}
