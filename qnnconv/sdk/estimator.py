"""Estimates for many small graphs, from one process: starting it takes longer than compiling one of them."""

import contextlib
from typing import Self

from qnnconv.errors import SdkError, SdkKilled, SdkRejection
from qnnconv.graph import Graph
from qnnconv.sdk.chips import Soc
from qnnconv.sdk.compiler import finalize, weight_bytes
from qnnconv.sdk.process import SdkProcess
from qnnconv.sdk.toolchain import Toolchain

# The process keeps what it has compiled, so it is replaced after this many graphs or bytes of weights.
MAX_GRAPHS, MAX_WEIGHT_BYTES = 32, 2**27


class Estimator:
    """Use it in a `with` block."""

    def __init__(self, soc: Soc, level: int, toolchain: Toolchain) -> None:
        self._soc, self._level, self._toolchain = soc, level, toolchain
        self._open = contextlib.ExitStack()
        self._process: SdkProcess | None = None
        self._wear = 0.0  # the share of the process's life that is used up

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        self._open.close()

    def cycles(self, final: Graph) -> int | None:
        """None if the SDK fails on the graph."""
        if self._process is None or self._wear >= 1:
            self._open.close()
            self._process, self._wear = self._open.enter_context(self._toolchain.process()), 0
        self._wear += 1 / MAX_GRAPHS + weight_bytes(final) / MAX_WEIGHT_BYTES
        try:
            self._process.tell("open_context", soc_model=self._soc.model, share_weights=False)
            estimate = finalize(self._process, final, self._soc, self._level)
        except SdkKilled:
            raise
        except (SdkError, SdkRejection):
            self._process = None
            return None
        return estimate.cycles if estimate else 0
