"""Binaries on real devices, through Qualcomm AI Hub, which is sent nothing unless one of these is called."""

import dataclasses
import math

import numpy as np

from qnnconv.api import inspect
from qnnconv.checking.subject import reference_case
from qnnconv.errors import QnnconvError
from qnnconv.files import PathLike
from qnnconv.frontend.reader import read_model
from qnnconv.graph import Array
from qnnconv.hub.service import DeviceRun, OutputComparison, can_upload, measure
from qnnconv.options import ModelSource, Options
from qnnconv.passes.legalize.io_format import from_binary, to_binary
from qnnconv.passes.plan import Plan
from qnnconv.samples.arrays import Arrays, Port, fit_inputs
from qnnconv.samples.reading import GivenSamples
from qnnconv.samples.snr import output_snr_db

DEFAULT_TIMEOUT = 1800  # seconds
_VALUES_SHOWN = 6


def profile(
    binary: PathLike,
    *,
    device: str | None = None,
    graph: str | None = None,
    inputs: Arrays | None = None,
    timeout: int = DEFAULT_TIMEOUT,
    sdk: PathLike | None = None,
) -> DeviceRun:
    """Upload a context binary and time it on a device with its SoC. Without `inputs`, the values are arbitrary."""
    info = inspect(binary, sdk=sdk)
    ports = info.graph(graph).inputs
    feeds = None
    if inputs is not None:
        feeds = GivenSamples(inputs, ports, splits_batches=False)[0]
    elif any(port.dtype.kind in "iu" and not port.scale for port in ports) and all(map(can_upload, ports)):
        # The service would draw random integers, and an index out of range aborts the run. Every table has a row 0.
        feeds = {port.name: np.zeros(port.shape, port.dtype) for port in ports}
    return measure(binary, info, graph, feeds, device, timeout, wants_outputs=False)[0]


def verify(
    binary: PathLike,
    model: ModelSource,
    options: Options | None = None,
    *,
    device: str | None = None,
    graph: str | None = None,
    timeout: int = DEFAULT_TIMEOUT,
) -> DeviceRun:
    """Upload a context binary and one set of inputs, and compare a device's outputs with ONNX Runtime's on the CPU.

    `options` says how the model was converted, and gives the inputs and the least SNR. The model is not uploaded.
    """
    options = options or Options()
    info = inspect(binary, sdk=options.sdk)
    chosen = info.graph(graph)
    feeds, expected = reference_case(read_model(model), options)
    sizes = [math.prod(port.shape) for port in chosen.outputs]
    if sizes != [values.size for values in expected.values()] or {port.name for port in chosen.inputs} - feeds.keys():
        raise QnnconvError(f"{binary} was not made from this model with these options: their inputs or outputs differ")
    inputs = fit_inputs(chosen.inputs, to_binary(feeds, chosen.inputs, Plan.from_options(options)))
    run, got = measure(binary, info, graph, inputs, device, timeout, wants_outputs=True)
    outputs = [_compare(*each, options) for each in zip(chosen.outputs, expected.values(), got)]
    return dataclasses.replace(run, outputs=outputs)


def _compare(port: Port, expected: Array, got: Array, options: Options) -> OutputComparison:
    got = from_binary(got.reshape(port.shape), port, Plan.from_options(options), expected.dtype.kind == "f")
    ratio = output_snr_db(expected, got)
    on_device, on_cpu = (" ".join(f"{x:.4g}" for x in values.ravel()[:_VALUES_SHOWN]) for values in (got, expected))
    return OutputComparison(port.name, ratio, ratio >= Plan.from_options(options).min_snr, on_device, on_cpu)
