"""What a profile finds."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class LayerCost:
    nodes: list[str]  # the ONNX nodes that the chip computes together, the chief one first
    op: str  # of the chief node
    chip_op: str  # the op that does most of the work, which a rewrite may have changed or folded that node into
    shape: list[int]  # of that op's result, where images are channels-last
    cycles: int | None  # what the layer adds to those before it; None if the SDK cannot compile it apart
    floor_cycles: int


@dataclass(frozen=True)
class Profile:
    soc: str  # whose estimator gave the figures
    cycles: int  # of the whole graph
    floor_cycles: int
    uncosted_ops: int
    attributed_cycles: int  # the sum of the rows
    layers: list[LayerCost]  # each after those that it reads

    def costliest(self) -> list[LayerCost]:
        return sorted(self.layers, key=lambda layer: -(layer.cycles or 0))


def joined(profiles: Sequence[Profile | None]) -> Profile | None:
    """Of binaries that run one after another. None unless each has one."""
    if not all(profiles):
        return None
    socs, *figures, layers = zip(*(vars(each).values() for each in profiles))
    cycles, floor, uncosted, attributed = map(sum, figures)
    return Profile(socs[0], cycles, floor, uncosted, attributed, [layer for part in layers for layer in part])
