"""Signal-to-noise ratios of whole tensors."""

import math

import numpy as np

from qnnconv.graph import Array
from qnnconv.graph.types import FP16_MAX

EXACT = 300.0  # the SNR that stands for no error at all, as JSON has no infinity
SILENCE = 1e-3  # what the error in a tensor of zeros is held against
_BLOCK = 2**20


def errors_of(expected: Array, got: Array) -> tuple[Array, Array]:
    """The size and the error of each value. The HTP has no NaN, so any value passes for one; nor any infinity."""
    with np.errstate(all="ignore"):
        sizes, errors = np.abs(expected), np.fmin(np.abs(got - expected), 1e40)
        if (odd := ~np.isfinite(expected)).any():
            errors[np.isnan(expected) | (odd & (got * np.sign(expected) >= FP16_MAX / 2))] = 0
            sizes[odd] = 0
    return sizes, errors


def snr_db(expected: Array, got: Array) -> float:
    signal = noise = 0.0
    expected, got = expected.ravel(), got.ravel()
    for start in range(0, expected.size, _BLOCK):
        sizes, errors = errors_of(*(x[start : start + _BLOCK].astype(np.float64) for x in (expected, got)))
        signal += np.square(sizes).sum()
        noise += np.square(errors).sum()
    return decibels(signal or expected.size * SILENCE**2, noise)


def output_snr_db(expected: Array, got: Array) -> float:
    """Bools, ids and indices are right or wrong, so for them 30 dB means that one in a thousand differs."""
    if expected.dtype.kind == "b" or (expected.dtype.kind in "iu" and expected.itemsize >= 4):
        return decibels(expected.size, int(np.count_nonzero(expected.ravel() != got.ravel())))
    return snr_db(expected, got)


def decibels(signal: float, noise: float) -> float:
    return round(min(10 * (math.log10(signal) - math.log10(noise)), EXACT), 1) if noise else EXACT
