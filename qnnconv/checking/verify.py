"""Running a binary on the emulator against ONNX Runtime's CPU values."""

import math
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from qnnconv import pipeline
from qnnconv.checking.reference import CpuSession
from qnnconv.errors import QnnconvError
from qnnconv.frontend.reader import Model
from qnnconv.frontend.signature import fix_inputs
from qnnconv.frontend.translate import output_names
from qnnconv.graph import Array, Graph
from qnnconv.options import Options
from qnnconv.passes.canonicalize import canonicalize
from qnnconv.passes.legalize.io_format import from_binary, to_binary
from qnnconv.passes.plan import Plan
from qnnconv.samples.arrays import Sample
from qnnconv.samples.samples import Samples
from qnnconv.samples.snr import output_snr_db
from qnnconv.sdk.runtime import Session

MADE_UP = "the SNR was measured on made-up inputs. Real ones, given with --inputs, say more"
RUINED_DB = 6.0  # the noise is then half as large as the signal


def cpu_values(model: Model, options: Options, feeds: Mapping[str, Array], names: Sequence[str]) -> Sample:
    """The named tensors. `feeds` are as a binary takes them, which may not be in the model's own shapes and types."""
    kept = {info.name for info in model.proto.graph.input}
    ports, constants = fix_inputs(model.proto.graph, options, set(feeds) if options.outputs else kept)
    own = {
        port.name: (feeds[port.name] if math.prod(port.shape) else np.zeros(0)).astype(port.dtype).reshape(port.shape)
        for port in ports
    }
    return CpuSession(model, names).run(own | constants)


def reference_case(model: Model, options: Options) -> tuple[Sample, Sample]:
    """Inputs for a binary, and the outputs that it should give."""
    graph, samples = pipeline.load(model, options)
    pipeline.run_stages(graph, Plan(), samples, until=canonicalize)
    feeds = samples.example(graph)
    return feeds, cpu_values(model, options, feeds, output_names(model, options))


def run_both(
    model: Model, binary: Path, options: Options, feeds: Mapping[str, Array], names: Sequence[str]
) -> tuple[Sample, Sample]:
    """The named tensors from the CPU, and meanwhile the binary's outputs from the emulator."""
    with ThreadPoolExecutor(1) as pool, Session(binary, options.sdk, options.verbose) as session:
        expected = pool.submit(cpu_values, model, options, feeds, names)
        try:
            got = session.run(to_binary(feeds, session.info.graph().inputs, options))
        except QnnconvError:
            expected.result()  # if the inputs are at fault, the CPU says how
            raise
        ports = session.info.graph().outputs
        return expected.result(), {port.name: from_binary(got[port.name], port, options) for port in ports}


def measure(model: Model, options: Options, binary: Path, graph: Graph, samples: Samples) -> dict[str, float]:
    """Each output's SNR on the emulator, over samples that calibration did not see."""
    names = output_names(model, options)
    runs = [run_both(model, binary, options, feeds, names) for feeds in samples.held_out(graph)]
    expected, got = (zip(*(run[side].values() for run in runs)) for side in (0, 1))
    return {name: output_snr_db(np.stack(want), np.stack(have)) for name, want, have in zip(names, expected, got)}


def require_accuracy(ratios: Mapping[str, float], options: Options) -> list[str]:
    """Raises if an output's SNR is below the least allowed. Returns notes on how far the figures can be trusted."""
    made_up = options.inputs is None and options.calibration is None
    least = RUINED_DB if options.quantizes and options.min_snr is None else Plan.from_options(options).min_snr
    if not (low := ", ".join(f"{name!r} {ratio} dB" for name, ratio in ratios.items() if ratio < least)):
        return [MADE_UP] if made_up else []
    if not options.quantizes:
        on = " on made-up inputs (give real ones with --inputs)" if made_up else ""
        raise QnnconvError(
            f"the binary's SNR is below {least:g} dB{on}: {low}. `qnnconv compare` finds where it is lost"
        )
    verdict = "ruins the outputs" if options.min_snr is None else f"leaves less than {least:g} dB"
    cure = "These inputs were made up: give real ones with --inputs" if made_up else "Try w8a16, or --precision auto"
    raise QnnconvError(f"quantizing {verdict}: {low}. {cure}. `qnnconv compare` finds where accuracy is lost")


def verify(model: Model, options: Options, binary: Path, graph: Graph, samples: Samples) -> dict[str, float]:
    """Each output's SNR, which has been found high enough."""
    options.progress("Verifying")
    ratios = measure(model, options, binary, graph, samples)
    graph.notes += require_accuracy(ratios, options)
    if not samples.has_inputs and len(samples.calibration) == 1:
        graph.notes.append("the SNR was measured on the one calibration sample, so it flatters")
    return ratios
