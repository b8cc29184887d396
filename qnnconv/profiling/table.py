"""What a profile finds."""

from dataclasses import dataclass


@dataclass(frozen=True)
class LayerCost:
    nodes: list[str]  # the ONNX nodes that the chip computes together, the chief one first
    op: str  # of the chief node
    shape: list[int]  # of its result on the chip, where images are channels-last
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
