"""The samples that ranges are calibrated on."""

from collections.abc import Sequence

import numpy as np

from qnnconv.errors import QnnconvError
from qnnconv.samples.arrays import Arrays, Port, Sample
from qnnconv.samples.reading import GivenSamples


class Calibration(GivenSamples):
    def __init__(self, source: Arrays, ports: Sequence[Port]) -> None:
        super().__init__(source, ports, "the calibration data")

    def _fitted(self, index: int) -> Sample:
        sample = super()._fitted(index)
        if bad := [name for name, array in sample.items() if array.dtype.kind == "f" and np.isnan(array).any()]:
            raise QnnconvError(f"in sample {index + 1} of {self.label}, {bad[0]!r} holds NaN")
        return sample
