"""Reading context binaries and running them on the HTP, which on x86 is Qualcomm's emulator."""

import contextlib
import threading
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from qnnconv.errors import QnnconvError, SdkError
from qnnconv.files import PathLike
from qnnconv.graph import Array
from qnnconv.samples.arrays import Arrays, Port, require_within
from qnnconv.samples.reading import GivenSamples
from qnnconv.sdk.buffers import Buffers, Side
from qnnconv.sdk.children import watch_forks
from qnnconv.sdk.chips import SOCS
from qnnconv.sdk.compiler import version_of
from qnnconv.sdk.datatypes import numpy_type
from qnnconv.sdk.emulator import ON_EMULATOR, emulator_binary_path, find_emulator_binary
from qnnconv.sdk.locate import find_sdk
from qnnconv.sdk.messages import HTP_BACKEND
from qnnconv.sdk.process import SdkProcess
from qnnconv.sdk.tensors import LIMIT_UNIT


@dataclass(frozen=True)
class GraphInfo:
    name: str
    inputs: list[Port]
    outputs: list[Port]


@dataclass(frozen=True)
class BinaryInfo:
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
    """An open context binary, to be run any number of times, from any thread or fork. Use it in a `with` block."""

    def __init__(self, path: PathLike, sdk: PathLike | None = None, verbose: int = False) -> None:
        self._path, self._sdk, self._verbose = Path(path).absolute(), find_sdk(sdk), verbose
        if not self._path.is_file():
            raise QnnconvError(f"{path} is not a file" if self._path.exists() else f"{path} does not exist")
        if not (size := self._path.stat().st_size):
            raise QnnconvError(f"{path} is not a QNN context binary: it is empty")
        self._lock = threading.RLock()
        self._resources = contextlib.ExitStack()
        self._release = weakref.finalize(self, self._resources.close)
        self._buffers: Buffers | None = None  # None unless the graphs are loaded
        self._lent: Buffers | None = None  # those that the caller may hold views of
        self._inherited: list[contextlib.ExitStack] = []
        self._child_is_used = False
        self._stamp = _stamp(self._path)
        try:
            found = self._open(self._path)
        except SdkError as error:
            self.close()
            problem = "is damaged, or not a QNN context binary that this SDK reads"
            raise QnnconvError(f"{path} {problem} ({error})") from None
        self._backend = found["backend"]
        graphs = [GraphInfo(g["name"], _ports(g["inputs"]), _ports(g["outputs"])) for g in found["graphs"]]
        self._limits = {info.name: _limits(info.inputs, g["limits"]) for info, g in zip(graphs, found["graphs"])}
        self.info = BinaryInfo(size, version_of(found["build"]), found["soc_model"], graphs)
        watch_forks(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        self.close()

    def close(self) -> None:
        with self._lock:
            self._release()
            self._buffers = self._lent = None

    def after_fork(self) -> None:
        """The copy starts a child of its own when it next runs."""
        self._lock = threading.RLock()
        self._process.disown()
        self._inherited.append(self._resources.pop_all())  # closing a stream would wait for any thread that was in it
        if self._lent:
            self._lent.make_private()
        self._buffers = self._lent = None
        self._child_is_used = True

    def load(self) -> None:
        """Prepare every graph. The first `run` does so otherwise."""
        with self._lock:
            self._load()

    def input_buffer(self, port: Port) -> Array:
        """The memory that the HTP reads this input from, in every graph that has it. `run` need not copy it."""
        with self._lock:
            self._lent = self._load()
            return self._lent.array("inputs", port)

    def run(self, inputs: Arrays, graph: str | None = None, range_check: bool = True) -> dict[str, Array]:
        """If `inputs` holds several samples, each output has one more axis, with a row for each.

        With `range_check`, it refuses values that the binary would misread for being beyond fp16.
        """
        info, results = self.info.graph(graph), []
        for feeds in GivenSamples(inputs, info.inputs, splits_batches=False):
            require_within(self._limits[info.name] if range_check else {}, feeds)
            results.append(self._run(info, feeds))
        if len(results) == 1:
            return results[0]
        return {name: np.stack([each[name] for each in results]) for name in results[0]}

    def _run(self, info: GraphInfo, feeds: Mapping[str, Array]) -> dict[str, Array]:
        with self._lock:
            buffers = self._load()
            for port, feed in zip(info.inputs, feeds.values()):
                buffers.array("inputs", port)[...] = feed  # numpy skips a copy onto itself
            reads, writes = buffers.places("inputs", info.inputs), buffers.places("outputs", info.outputs)
            self._buffers = None  # until it answers: after a failure or an interrupt the child is replaced
            try:
                self._process.call("binary.execute", graph=info.name, inputs=reads, outputs=writes)
            except SdkError as error:
                causes = "An index out of range in the inputs is the usual cause; a damaged binary is another"
                raise SdkError(f"the run failed: {error}. {causes}") from None
            self._buffers = buffers
            return {port.name: buffers.array("outputs", port).copy() for port in info.outputs}

    def _open(self, path: Path) -> Any:
        self._resources.close()
        self._process = self._resources.enter_context(SdkProcess(self._sdk, self._verbose, backend=None))
        library = str(self._sdk.library("QnnSystem"))
        return self._process.call("open_binary", system_library=library, path=str(path))

    def _load(self) -> Buffers:
        if not self._release.alive:
            raise QnnconvError(f"the session for {self._path} is closed")
        if self._backend != HTP_BACKEND:
            raise QnnconvError(f"{self._path} is for QNN backend {self._backend}, not for the HTP")
        if self._buffers is not None:
            return self._buffers
        may_need_emulator_binary = ON_EMULATOR and len(self.info.graphs) > 1
        emulator_binary = find_emulator_binary(self._path) if may_need_emulator_binary else None
        if emulator_binary or self._child_is_used:
            if not self._path.exists() or _stamp(self._path) != self._stamp:
                raise QnnconvError(f"{self._path} has changed since the session was opened. Open a new one")
            self._open(emulator_binary or self._path)
        self._child_is_used = True
        self._process.open_backend("QnnHtp")
        try:
            self._process.call("load_binary")
        except SdkError as error:
            needs = f"it is damaged, or this SDK is older than the {self.info.sdk_version} that built it"
            needs += "" if ON_EMULATOR else ", or it is for another chip than this machine's"
            if may_need_emulator_binary and not emulator_binary:
                needs += (
                    ", or its graphs share weights, which the emulator cannot load. "
                    f"That takes the {emulator_binary_path(self._path).name} that comes without --no-emulator"
                )
            raise SdkError(f"{self._path} does not load ({error}): {needs}") from None
        ports: list[tuple[Side, Port]] = [("inputs", port) for graph in self.info.graphs for port in graph.inputs]
        ports += [("outputs", port) for graph in self.info.graphs for port in graph.outputs]
        self._buffers = Buffers(ports, self._process)
        return self._buffers


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _limits(ports: list[Port], carried: list[Any]) -> dict[str, tuple[float, float]]:
    """Other tools' binaries carry none, and nothing else shows whether they take large values."""
    return {port.name: (ends[0] * LIMIT_UNIT, ends[1] * LIMIT_UNIT) for port, ends in zip(ports, carried) if ends}


def _ports(described: list[Any]) -> list[Port]:
    return [Port(name, tuple(dims), numpy_type(code), *(scaling or ())) for name, dims, code, scaling in described]
