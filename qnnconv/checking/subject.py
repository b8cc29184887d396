"""What a graph is checked against: its inputs, and the outputs of the user's own model."""

import atexit
import contextlib
import dataclasses
import functools
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from qnnconv import pipeline
from qnnconv.checking import REFERENCE_THREAD
from qnnconv.checking.excerpts import emulator_seconds, ops_of
from qnnconv.errors import QnnconvError
from qnnconv.frontend.reader import Model
from qnnconv.frontend.signature import fix_inputs
from qnnconv.frontend.translate import output_names
from qnnconv.graph import Array, Graph
from qnnconv.graph.interpret import output_values
from qnnconv.options import Options
from qnnconv.passes.canonicalize import canonicalize
from qnnconv.passes.plan import Plan
from qnnconv.samples.arrays import Sample
from qnnconv.samples.samples import Samples

Outputs = list[Array]
OnCpu = Callable[[Sequence[Sample], bool], list[Outputs]]  # given True, by ONNX's reference evaluator


class Case(NamedTuple):
    """Inputs and the right outputs, both in the model's own layout and types."""

    feeds: Sample
    expected: Outputs


class Subject:
    """One graph of a binary. `translate` makes it anew for each plan that a repair tries."""

    def __init__(
        self,
        translate: Callable[[], Graph],
        output_names: Sequence[str],
        samples: Samples,
        on_cpu: OnCpu | None = None,
        min_snr: float | None = None,
        quantizes: bool = False,
    ) -> None:
        self.translate, self.samples, self._on_cpu = translate, samples, on_cpu
        self.output_names = output_names  # the model's own
        self.min_snr = min_snr  # if the user gave one
        self.quantizes = quantizes  # whether the conversion rounds to codes what the model does not
        self.notes: list[str] = []

    @classmethod
    def of_model(cls, model: Model, options: Options, samples: Samples, name: str = "main") -> "Subject":
        def translate() -> Graph:
            graph, _ = pipeline.load(model, dataclasses.replace(options, progress=lambda stage: None))
            graph.name = name
            return graph

        # With another rule for ties, the user asks for other weights than ONNX Runtime would compute.
        on_cpu = functools.partial(cpu_values, model, options) if options.rounding == "even" else None
        return cls(translate, output_names(model, options), samples, on_cpu, options.min_snr, options.quantizes)

    @property
    def has_gate(self) -> bool:
        """Whether its accuracy is measured even where nothing is to run on the emulator."""
        return self.quantizes or self.min_snr is not None

    @functools.cached_property
    def translated(self) -> Graph:
        """As it is before any rewrite."""
        return self.translate()

    def cases(self, samples: Sequence[Sample]) -> list[Case]:
        """Raises IndexError if the model cannot run on these inputs."""
        if self._on_cpu:
            try:
                return list(map(Case, samples, self._on_cpu(samples, False)))
            except QnnconvError as error:
                complaint = str(error).partition("\n")[0][:200]
            if all(seconds := list(map(self.second_opinion, samples))):
                return [Case(feeds, second or []) for feeds, second in zip(samples, seconds)]
            self.notes = [f"the binary was checked against qnnconv's own float32 run of the model, since {complaint}"]
        return [Case(feeds, output_values(self.translated, feeds)) for feeds in samples]

    def second_opinion(self, feeds: Sample) -> Outputs | None:
        """From ONNX's reference evaluator, which knows every opset but is too slow for all but small models."""
        if self._on_cpu and emulator_seconds(ops_of(self.translated)) < 0.1:
            with contextlib.suppress(QnnconvError):
                return self._on_cpu([feeds], True)[0]
        return None

    def start_cases(self, samples: Sequence[Sample]) -> "Future[list[Case]]":
        """On a thread that the command line does not wait for, so that the reference runs beside the compiler."""
        future: Future[list[Case]] = Future()

        def run() -> None:
            try:
                future.set_result(self.cases(samples))
            except BaseException as error:
                future.set_exception(error)
            atexit.unregister(thread.join)

        thread = threading.Thread(target=run, name=REFERENCE_THREAD, daemon=True)
        atexit.register(thread.join)  # Python aborts if it shuts down round a thread that is in ONNX Runtime
        thread.start()
        return future


def cpu_values(
    model: Model, options: Options, samples: Sequence[Sample], by_onnx: bool = False, names: Sequence[str] = ()
) -> list[Outputs]:
    """For each sample, the named tensors or else the outputs. The samples are as a translated graph takes them."""
    from qnnconv.checking.reference import CpuSession

    kept = set(samples[0]) if options.outputs else {info.name for info in model.proto.graph.input}
    ports, constants = fix_inputs(model.proto.graph, options, kept)
    session = CpuSession(model, names or output_names(model, options), by_onnx)

    def as_in_model(feeds: Mapping[str, Array]) -> Sample:
        given = {port: feeds[port.name] if math.prod(port.shape) else np.zeros(0) for port in ports}
        return {port.name: array.astype(port.dtype, copy=False).reshape(port.shape) for port, array in given.items()}

    return [list(session.run(as_in_model(feeds) | constants).values()) for feeds in samples]


def reference_case(model: Model, options: Options) -> tuple[Sample, Sample]:
    """Inputs for a binary, and the outputs that it should give."""
    graph, samples = pipeline.load(model, options)
    pipeline.run_stages(graph, Plan(), samples, until=canonicalize)
    feeds = samples.example(graph)
    return feeds, dict(
        zip(output_names(model, options), Subject.of_model(model, options, samples).cases([feeds])[0].expected)
    )
