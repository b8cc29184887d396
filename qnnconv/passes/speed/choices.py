"""The decisions whose best value differs from model to model, and that `--tune` searches."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

TOKEN_HEIGHTS = (8, 16, 24, 32)


class Choices(NamedTuple):
    level: int | None = None  # the SDK's optimisation level; None picks one from the graph's structure
    token_height: int | None = None  # of the images that tokens are folded into; None picks one for each length
    split_heads: bool = True
    widest_output: int = 2048  # the most channels that each part of a very wide product writes


ALTERNATIVES: Mapping[str, Sequence[int]] = {
    "level": (1, 3, 2),
    "token_height": TOKEN_HEIGHTS,
    "split_heads": (True, False),
    "widest_output": (1024, 2048, 4096, 2**30),
}
