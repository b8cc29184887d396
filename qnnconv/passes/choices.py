"""The decisions whose best value differs from model to model, and that `--tune` searches."""

from typing import NamedTuple


class Choices(NamedTuple):
    level: int | None = None  # the SDK's optimisation level; None picks one from the graph's structure
    split_heads: bool = True
    token_width: int = 64  # the widest image that tokens are folded into
    widest_output: int = 2048  # the most channels that one product writes
