"""Sample inputs for a model that is split, and what they become at each part's inputs."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from qnnconv.checking.reference import CpuSession
from qnnconv.errors import QnnconvError
from qnnconv.frontend.wrapper import as_binary_port, is_port_type
from qnnconv.graph import Array
from qnnconv.options import Options
from qnnconv.outputs.partition.submodels import Crossing
from qnnconv.outputs.partition.support import SupportAnalysis
from qnnconv.samples.arrays import Sample
from qnnconv.samples.calibration import Calibration
from qnnconv.samples.reading import GivenSamples, LazySamples
from qnnconv.samples.samples import Samples


class Feeds:
    def __init__(self, support: SupportAnalysis, options: Options) -> None:
        self._support, self._options = support, options
        self._ports = [
            as_binary_port(port) for port in support.inputs if is_port_type(port.dtype) and 0 not in port.shape
        ]

    @functools.cached_property
    def sample(self) -> Sample:
        """The user's inputs, else made-up ones."""
        if self._options.inputs is None:
            graph = self._support.scope.model.graph
            samples = Samples(graph, input_ranges=self._options.input_ranges)
            samples.read_hints(graph)
            return self._as_in_model(samples.example(graph))
        others = [port for port in self._support.inputs if not is_port_type(port.dtype) and 0 not in port.shape]
        return self._as_in_model(GivenSamples(self._options.inputs, [*self._ports, *others])[0])

    def on_cpu(self, names: Sequence[str]) -> Callable[[Sample], Sample]:
        """A function from the model's inputs to these tensors, as the original computes them."""
        support = self._support
        if {port.name for port in support.inputs}.issuperset(names):
            return lambda feeds: {name: feeds[name] for name in names}
        constants = {name: support.constant(name) for name in support.fixed_inputs}
        fixed = {name: x.value.astype(x.dtype) for name, x in constants.items() if x is not None}
        session = CpuSession(support.source, names)
        return lambda feeds: session.run(feeds | fixed)

    def options_for(self, inputs: Sequence[Crossing]) -> Options:
        """For compiling one part. Its range check and its calibration see what the nodes before it would give."""
        options = self._options
        names = [each.outer.name for each in inputs]
        compute = functools.cache(lambda: self.on_cpu(names))

        def at_ports(feeds: Sample) -> Sample:
            values = compute()(feeds)
            return {inner.name: values[outer.name].astype(inner.dtype).reshape(inner.shape) for outer, inner in inputs}

        sample, calibration = None, options.calibration
        if calibration is not None:
            samples = Calibration(calibration, self._ports)
            calibration = LazySamples(len(samples), lambda index: at_ports(self._as_in_model(samples[index])))
        if options.inputs is not None or (calibration is None and not self._support.producer.keys().isdisjoint(names)):
            given = None if options.inputs is None else self.sample  # faults in the user's own must show
            with contextlib.suppress(QnnconvError):  # ONNX Runtime may lack a custom op; the part then makes some up
                sample = at_ports(given or self.sample)
        applied: dict[str, Any] = {"input_shapes": {}, "dims": {}, "constants": {}, "outputs": (), "cpu_nodes": ()}
        stated = options.input_ranges
        applied["input_ranges"] = {inner.name: stated[outer.name] for outer, inner in inputs if outer.name in stated}
        return dataclasses.replace(options, inputs=sample, calibration=calibration, cpu_fallback=False, **applied)

    def _as_in_model(self, arrays: Mapping[str, Array]) -> Sample:
        ports = self._support.inputs
        if missing := [port for port in ports if port.name not in arrays and 0 not in port.shape]:
            raise QnnconvError(f"values for input {missing[0]} cannot be made up. Give some with --inputs")
        try:
            return {p.name: np.reshape(arrays.get(p.name, ()), p.shape).astype(p.dtype) for p in ports}
        except ValueError as error:
            raise QnnconvError(f"the inputs needed are {', '.join(map(str, ports))}: {error}") from None
