"""Choosing the next token from the logits."""

import math

import numpy as np

from qnnconv.errors import QnnconvError, UsageError
from qnnconv.graph import Array


class Sampler:
    """Greedy at a temperature of 0. Giving only `top_k` or `top_p` samples at a temperature of 1."""

    def __init__(self, temperature: float | None, top_k: int | None, top_p: float | None, seed: int | None) -> None:
        if not 0 <= (temperature or 0) < math.inf or (seed or 0) < 0:
            raise UsageError("--temperature and --seed must be finite and not negative")
        if (top_k is not None and top_k < 1) or (top_p is not None and not 0 < top_p <= 1):
            raise UsageError("--top-k must be at least 1, and --top-p above 0 and at most 1")
        self._temperature = float(bool(top_k or top_p)) if temperature is None else temperature
        self._top_k, self._top_p, self._random = top_k, top_p, np.random.default_rng(seed)

    def __call__(self, logits: Array) -> int:
        if np.isnan(logits).any():
            raise QnnconvError("the model's logits are not numbers")
        if not self._temperature:
            return int(logits.argmax())
        ranked = np.argsort(-logits, kind="stable")[: self._top_k]
        totals = np.exp((logits[ranked].astype(np.float64) - logits.max()) / self._temperature).cumsum()
        last = np.searchsorted(totals, (self._top_p or 1) * totals[-1])
        return int(ranked[np.searchsorted(totals, self._random.random() * totals[last])])
