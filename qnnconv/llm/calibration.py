"""Running text through the parts in numpy, one part at a time, to get real inputs for range checks and calibration."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from qnnconv.graph import Array, Graph
from qnnconv.graph.interpret import interpret
from qnnconv.llm import ports
from qnnconv.samples.samples import Samples

Feeds = dict[str, Array]

STOCK_TEXT = (
    "The ferry left at 7:45, in light rain.\n\n“How far is it?” asked Ana. It was 12 km, and nobody minded.\n"
    "def mean(values):\n    return sum(values) / len(values)\n"
)


class _Chunk(NamedTuple):
    tokens: Sequence[int]
    start: int
    carried: Feeds  # what earlier parts gave for it


class CalibrationRunner:
    def __init__(self, tokens: Sequence[int], tables: Mapping[str, Array], chunk: int, context: int) -> None:
        self._tables, self._width, self._context = tables, chunk, context
        windows = [tokens[at : at + context] for at in range(0, len(tokens), context)]
        self._chunks = [_Chunk(w[at : at + chunk], at, {}) for w in windows for at in range(0, len(w), chunk)]

    def samples(self, prefill: Graph, decode: Graph) -> tuple[Samples, Samples]:
        """For the two graphs of the next part. Decode sees one token of each chunk, and borrows prefill's ranges."""
        chunks, tokens = zip(*self._run(prefill, decode))
        leader = Samples(prefill, chunks[0], chunks)
        return leader, Samples(decode, tokens[0], tokens, leader)

    def first_logits(self) -> tuple[Sequence[int], Array]:
        """The first chunk's tokens, and the logits that follow them, once every part has been run."""
        return self._chunks[0].tokens, self._chunks[0].carried[ports.LOGITS]

    def _run(self, prefill: Graph, decode: Graph) -> Iterator[tuple[Feeds, Feeds]]:
        """For each chunk, inputs for the next part's prefill graph, and for its decode graph on the last token."""
        caches: Feeds = {}
        for tokens, start, carried in self._chunks:
            if not start:
                pasts = [x for x in prefill.inputs if str(x.name).startswith(ports.PAST)]
                caches = {str(x.name): np.zeros(x.shape, np.float16) for x in pasts}
            last = len(tokens) - 1
            whole = ports.step_inputs(self._tables, tokens, start, self._width, self._context) | carried
            single = ports.step_inputs(self._tables, tokens[last:], start + last, 1, self._context)
            single |= {k: v if k == ports.FINAL else v.reshape(self._width, -1)[last] for k, v in carried.items()}
            for name, value in interpret(prefill, whole | caches).items():
                if ports.PAST + name in caches:
                    ports.append(name, caches[ports.PAST + name], value, start, len(tokens))
                else:
                    carried[name] = value
            # Later chunks add to the same caches, but the masks hide what they add.
            yield _fitted(prefill, whole | caches), _fitted(decode, single | caches)


def _fitted(graph: Graph, feeds: Feeds) -> Feeds:
    return {str(x.name): feeds[str(x.name)].reshape(x.shape) for x in graph.inputs}
