"""Comparing a decoder's parts with the model that they were cut from. Each binary is checked against its part."""

from collections.abc import Sequence

import numpy as np

from qnnconv.checking.reference import CpuSession
from qnnconv.errors import QnnconvError
from qnnconv.graph import Array
from qnnconv.llm.export import LOGITS, Export
from qnnconv.samples.snr import snr_db

# A source model that quantizes its activations on the CPU, as 4-bit ones do, is itself only about 25 dB from float32.
MIN_SNR_DB = 15


def require_same_logits(export: Export, tokens: Sequence[int], logits: Array) -> None:
    """`logits` are what the parts, run in float32, give after these tokens."""
    empty = {name: export.typed(name, np.zeros(export.cache_shape(name, 0))) for name in export.cache_names}
    expected = CpuSession(export.model, [LOGITS]).run(export.feeds(list(tokens), 0) | empty)[LOGITS]
    if (ratio := snr_db(expected.reshape(-1, logits.size)[-1], logits)) < MIN_SNR_DB:
        raise QnnconvError(
            f"once its cache has a fixed size, the model's logits have an SNR of only {ratio} dB, so it computes "
            "something by position that is not understood. Try a shorter --context, or `qnnconv convert`"
        )
