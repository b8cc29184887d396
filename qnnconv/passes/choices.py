"""The decisions whose best value differs from model to model, and that `--tune` searches."""

from typing import NamedTuple

TOKEN_HEIGHTS = (8, 16, 24, 32)


class Choices(NamedTuple):
    level: int | None = None  # the SDK's optimisation level; None picks one from the graph's structure
    split_heads: bool = True
    token_height: int | None = None  # of the images that tokens are folded into; None picks one for each length
    widest_output: int = 2048  # the most channels that one product writes
