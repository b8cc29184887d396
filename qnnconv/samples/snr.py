"""Signal-to-noise ratios."""

import math

import numpy as np

from qnnconv.graph import Array
from qnnconv.graph.types import FP16_MAX

EXACT = 300.0  # the SNR that stands for no error at all, as JSON has no infinity
_BLOCK = 2**20
_SILENCE = 1e-3  # what the error in a tensor of zeros is held against


def snr_db(expected: Array, got: Array) -> float:
    """The HTP has no NaN, so any value passes for one, and its largest values stand for infinities."""
    signal = noise = 0.0
    expected, got = expected.ravel(), got.ravel()
    with np.errstate(all="ignore"):
        for start in range(0, expected.size, _BLOCK):
            want, have = (x[start : start + _BLOCK].astype(np.float64) for x in (expected, got))
            settled = np.isnan(want) | (np.isinf(want) & (have * np.sign(want) >= FP16_MAX / 2))
            signal += np.square(want[np.isfinite(want)]).sum()
            noise += np.square(np.fmin(np.abs(have - want)[~settled], 1e40)).sum()
    return _decibels(signal or expected.size * _SILENCE**2, noise)


def output_snr_db(expected: Array, got: Array) -> float:
    """Bools, ids and indices are right or wrong, so for them 30 dB means that one in a thousand differs."""
    if expected.dtype.kind == "b" or (expected.dtype.kind in "iu" and expected.itemsize >= 4):
        return _decibels(expected.size, int(np.count_nonzero(expected.ravel() != got.ravel())))
    return snr_db(expected, got)


def _decibels(signal: float, noise: float) -> float:
    return round(min(10 * (math.log10(signal) - math.log10(noise)), EXACT), 1) if noise else EXACT
