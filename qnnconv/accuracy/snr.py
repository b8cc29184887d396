"""Signal-to-noise ratios."""

import numpy as np

from qnnconv.graph import Array

EXACT = 300.0  # stands for no error at all, as JSON has no infinity


def snr_db(expected: Array, got: Array) -> float:
    signal = expected.astype(np.float64).ravel()
    noise = np.square(np.nan_to_num(got.ravel() - signal, nan=1e30, posinf=1e30, neginf=1e30)).sum()
    return round(min(float(10 * np.log10((np.square(signal).sum() + 1e-30) / noise)), EXACT), 1) if noise else EXACT
