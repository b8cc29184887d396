"""What a layer-by-layer comparison finds."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Layer:
    name: str  # of the ONNX tensor
    node: str
    op: str
    snr_db: float
    input_snr_db: float  # the lowest among the nearest compared tensors that it is computed from
    peak: float  # its largest finite magnitude on the CPU
    is_output: bool


@dataclass(frozen=True)
class Layers:
    rows: list[Layer]  # each after those that it is computed from
    min_snr: float
    made_up: bool  # whether the inputs were made up
    miscompiled: str | None = None  # the node at which the SDK's own result goes wrong

    @property
    def first_loss(self) -> Layer | None:
        return next((row for row in self.rows if row.snr_db < self.min_snr), None)

    @property
    def passed(self) -> bool:
        return all(row.snr_db >= self.min_snr for row in self.rows if row.is_output)
