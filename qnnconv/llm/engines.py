"""Tokens in, logits out: on the HTP from a bundle, and on the CPU from the model that it was made from."""

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from qnnconv.errors import QnnconvError
from qnnconv.files import PathLike
from qnnconv.graph import Array
from qnnconv.llm import export, ports
from qnnconv.llm.manifest import Manifest
from qnnconv.sdk.runtime import Session


class HtpEngine:
    """The cache lives in the memory that both graphs read, so a step copies only the new keys and values."""

    def __init__(self, folder: Path, manifest: Manifest, sdk: PathLike | None, verbose: int) -> None:
        self._manifest = manifest
        self._tables = {name: _read_table(folder / file) for name, file in manifest.tables.items()}
        with contextlib.ExitStack() as stack:
            self._sessions = [stack.enter_context(Session(folder / p.file, sdk, verbose)) for p in manifest.parts]
            self._check(folder)
            self.close = stack.pop_all().close
        self._pasts = {
            port.name: (session, port)
            for session in self._sessions
            for port in session.info.graph(ports.DECODE).inputs
            if port.name.startswith(ports.PAST)
        }
        self.vocabulary = self._sessions[-1].info.graph(ports.DECODE).outputs[-1].shape[-1]

    def warmup(self, decode: bool) -> None:
        self.prefill([0])
        if decode:
            self.decode(0, 1)

    def prefill(self, tokens: Sequence[int]) -> Array:
        """Start anew with these tokens. Returns the logits for the one that follows."""
        for session, port in self._pasts.values():
            session.input_buffer(port).fill(-port.offset)
        chunk = self._manifest.chunk
        for start in range(0, len(tokens), chunk):
            logits = self._step(ports.PREFILL, tokens[start : start + chunk], start, start + chunk >= len(tokens))
        return logits

    def decode(self, token: int, position: int) -> Array:
        return self._step(ports.DECODE, [token], position, wants_logits=True)

    def cache(self, layer: int, kind: str, length: int) -> Array:
        """Real values, laid out as the ONNX model has them."""
        session, port = self._pasts[ports.PAST + ports.cache_name(layer, kind)]
        stored = ports.by_token(port.name, session.input_buffer(port))[:, :, :length].astype(np.float32)
        return (stored + port.offset) * (port.scale or 1)

    def _step(self, graph: str, tokens: Sequence[int], start: int, wants_logits: bool) -> Array:
        width = self._manifest.chunk if graph == ports.PREFILL else 1
        values = ports.step_inputs(self._tables, tokens, start, width, self._manifest.context)
        for session, part in zip(self._sessions, self._manifest.parts):
            if not (part.layers or wants_logits):
                return np.empty(0)
            inputs = session.info.graph(graph).inputs
            caches = {port.name: session.input_buffer(port) for port in inputs if port.name in self._pasts}
            feeds = {port.name: values[port.name].reshape(port.shape) for port in inputs if port.name not in caches}
            values |= session.run(feeds | caches, graph, range_check=False)
            for name, cache in caches.items():
                ports.append(name, cache, values[name.removeprefix(ports.PAST)], start, len(tokens))
        return values[ports.LOGITS].ravel()

    def _check(self, folder: Path) -> None:
        """Raises unless the files belong together."""
        context, chunk = self._manifest.context, self._manifest.chunk
        if any(len(table) != context for name, table in self._tables.items() if name != ports.EMBEDDING):
            raise QnnconvError(f"{folder} is damaged: its tables are not for a context of {context}")
        sizes = {name: each.size for name, each in ports.step_inputs(self._tables, [0], 0, chunk, context).items()}
        for session, part in zip(self._sessions, self._manifest.parts):
            graph = session.info.graph(ports.PREFILL)
            needed = {p.name: np.prod(p.shape) for p in graph.inputs if not p.name.startswith(ports.PAST)}
            if session.info.size_bytes != part.size_bytes or not needed.items() <= sizes.items():
                raise QnnconvError(f"{folder} is damaged: {part.file} does not fit the other files. Convert again")
            sizes |= {port.name: int(np.prod(port.shape)) for port in graph.outputs}
        if ports.LOGITS not in sizes:
            raise QnnconvError(f"{folder} is damaged: its last part is missing. Convert again")


class CpuEngine:
    """Decodes with ONNX Runtime, from a cache that the HTP has filled."""

    def __init__(self, source: export.Export) -> None:
        from qnnconv.checking.reference import CpuSession

        self._source = source
        self._session = CpuSession(source.model, [export.LOGITS, *source.cache_names.values()])
        self._caches: Mapping[str, Array] = {}

    def take_over(self, htp: HtpEngine, length: int) -> None:
        self._caches = {
            (name := export.past_name(layer, kind)): self._source.typed(name, htp.cache(layer, kind, length))
            for layer in range(self._source.layers)
            for kind in export.KINDS
        }

    def decode(self, token: int, position: int) -> Array:
        outputs = self._session.run({**self._source.feeds([token], position), **self._caches})
        self._caches = {past: outputs[present] for past, present in self._source.cache_names.items()}
        return outputs[export.LOGITS].ravel().astype(np.float32)


def _read_table(path: Path) -> Array:
    try:
        return np.load(path, mmap_mode="r", allow_pickle=False)
    except (ValueError, EOFError) as error:
        raise QnnconvError(f"{path} is damaged: {error}") from None
