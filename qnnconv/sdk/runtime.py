"""Reading context binaries and running them on the HTP, which on x86 is Qualcomm's emulator."""

import io
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from qnnconv.arrays import Port, fit_inputs
from qnnconv.chips import SOCS
from qnnconv.errors import QnnconvError, SdkError
from qnnconv.graph import Array
from qnnconv.sdk.compiler import version_of
from qnnconv.sdk.datatypes import numpy_type
from qnnconv.sdk.locate import find_sdk
from qnnconv.sdk.process import SdkProcess

HTP_BACKEND = 6


class GraphInfo(NamedTuple):
    name: str
    inputs: list[Port]
    outputs: list[Port]


class BinaryInfo(NamedTuple):
    size_bytes: int
    sdk_version: str  # the oldest runtime that loads it
    soc_model: int | None
    graphs: list[GraphInfo]

    @property
    def soc_names(self) -> list[str]:
        return [soc.name for soc in SOCS if soc.model == self.soc_model]

    def graph(self, name: str | None = None) -> GraphInfo:
        """The graph of that name, or the only one."""
        found = [graph for graph in self.graphs if name in (None, graph.name)]
        if len(found) != 1:
            problem = "several graphs" if name is None else f"no graph {name!r}"
            raise QnnconvError(f"the binary has {problem}. Choose with --graph: {[g.name for g in self.graphs]}")
        return found[0]


class Session:
    """An open context binary, to be run any number of times. Use it in a `with` block."""

    def __init__(
        self, path: str | os.PathLike[str], sdk: str | os.PathLike[str] | None = None, verbose: bool = False
    ) -> None:
        self._path, self._loaded = Path(path), False
        size = self._path.stat().st_size
        if not size or not self._path.is_file():
            raise QnnconvError(f"{path} is not a QNN context binary: it is {'a folder' if size else 'empty'}")
        self._process = SdkProcess(find_sdk(sdk), verbose, backend=None)
        try:
            library = str(self._process.sdk.library("QnnSystem"))
            found = self._process.call("open_binary", system_library=library, path=str(path))
        except SdkError as error:
            self.close()
            raise QnnconvError(
                f"{path} is damaged, or not a QNN context binary that this SDK reads ({error})"
            ) from None
        self._backend = found["backend"]
        graphs = [GraphInfo(g["name"], _ports(g["inputs"]), _ports(g["outputs"])) for g in found["graphs"]]
        self.info = BinaryInfo(size, version_of(found["build"]), found["soc_model"], graphs)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        self.close()

    def close(self) -> None:
        self._process.close()

    def load(self) -> None:
        """Prepare every graph. The first `run` does so otherwise."""
        if self._loaded:
            return
        if self._backend != HTP_BACKEND:
            raise QnnconvError(f"{self._path} is for QNN backend {self._backend}, not for the HTP")
        self._process.open_backend("QnnHtp")
        try:
            self._process.call("load_binary")
        except SdkError as error:
            needs = f"it is damaged, or this SDK is older than the {self.info.sdk_version} that built it"
            raise SdkError(f"{self._path} does not load ({error}): {needs}") from None
        self._loaded = True

    def run(self, inputs: Mapping[str, Array], graph: str | None = None) -> dict[str, Array]:
        info = self.info.graph(graph)
        feeds = [np.ascontiguousarray(array).data.cast("B") for array in fit_inputs(info.inputs, inputs).values()]
        sizes = [math.prod(port.shape) * port.dtype.itemsize for port in info.outputs]
        self.load()
        request = {"graph": info.name, "input_sizes": list(map(len, feeds)), "output_sizes": sizes}
        self._process.ask("binary.execute", b"".join(feeds), **request)
        try:
            self._process.answer(results := io.BytesIO())
        except SdkError as error:
            raise SdkError(f"the run failed: {error}. An index out of range in the inputs is the usual cause") from None
        parts = np.split(np.frombuffer(results.getbuffer(), np.uint8), np.cumsum(sizes)[:-1])
        return {port.name: part.view(port.dtype).reshape(port.shape) for port, part in zip(info.outputs, parts)}


def _ports(described: list[Any]) -> list[Port]:
    return [Port(name, tuple(dims), numpy_type(code), *(scaling or ())) for name, dims, code, scaling in described]
