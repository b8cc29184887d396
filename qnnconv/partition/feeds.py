"""Sample inputs for a model that is split, and what they become at each part's edge."""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping, Sequence

import numpy as np

from qnnconv.accuracy.cpu import CpuSession
from qnnconv.accuracy.samples import made_up_inputs
from qnnconv.arrays import fit_inputs, read_arrays
from qnnconv.errors import QnnconvError, UsageError
from qnnconv.graph import Array
from qnnconv.options import Options
from qnnconv.partition.submodels import Crossing
from qnnconv.partition.survey import Survey


class Feeds:
    def __init__(self, survey: Survey, options: Options) -> None:
        self._survey, self._options = survey, options

    @functools.cached_property
    def sample(self) -> dict[str, Array]:
        """The user's inputs, else made-up ones, in the model's own shapes and types."""
        if self._options.inputs is not None:
            return self._fitted(read_arrays(self._options.inputs))
        made_up, feeds = made_up_inputs(self._survey.scope.model.partial_graph()), {}
        for port in self._survey.inputs:
            if port.name not in made_up and 0 not in port.shape:
                raise QnnconvError(f"values for input {port} cannot be made up. Give some with --inputs")
            feeds[port.name] = np.reshape(made_up.get(port.name, ()), port.shape).astype(port.dtype)
        return feeds

    def on_cpu(self, names: Sequence[str], samples: Sequence[Mapping[str, Array]]) -> list[dict[str, Array]]:
        """What the original model computes for these tensors."""
        inner = [name for name in names if name not in samples[0]]
        session = CpuSession(self._survey.source, inner) if inner else None
        return [{**feeds, **(session.run({**feeds, **self._fixed()}) if session else {})} for feeds in samples]

    def options_for(self, inputs: Sequence[Crossing]) -> Options:
        """For compiling one part. Its range check and its calibration see what the nodes before it would give."""
        options, names = self._options, [each.outer.name for each in inputs]

        def at_edge(samples: Sequence[Mapping[str, Array]]) -> list[dict[str, Array]]:
            return [
                {inner.name: values[outer.name].astype(inner.dtype).reshape(inner.shape) for outer, inner in inputs}
                for values in self.on_cpu(names, samples)
            ]

        sample, calibration = None, options.calibration
        if options.inputs is not None or any(name in self._survey.producer for name in names):
            given = [self.sample] if options.inputs is not None else []
            with contextlib.suppress(QnnconvError):  # ONNX Runtime may lack a custom op; the part then makes some up
                (sample,) = at_edge(given or [self.sample])
        if calibration is not None and [each.inner for each in inputs] != self._survey.inputs:
            raise UsageError(
                "calibration data fit the whole model, and the HTP's part has other inputs. Quantize first"
            )
        whole_model = {"input_shapes": {}, "dims": {}, "constants": {}, "outputs": (), "cpu_nodes": ()}
        return dataclasses.replace(
            options, inputs=sample, calibration=calibration, verify=False, cpu_fallback=False, **whole_model
        )

    def _fitted(self, given: Mapping[str, Array]) -> dict[str, Array]:
        texts = {
            p.name: given[p.name].astype(object) for p in self._survey.inputs if p.dtype.kind == "O" and p.name in given
        }
        ports = [port for port in self._survey.inputs if port.name not in texts]
        names = {port.name for port in ports}
        return texts | fit_inputs(ports, {name: given[name] for name in names} if names <= set(given) else given)

    def _fixed(self) -> dict[str, Array]:
        constants = {name: self._survey.constant(name) for name in self._survey.fixed_inputs}
        return {name: x.value.astype(x.dtype) for name, x in constants.items() if x is not None}
