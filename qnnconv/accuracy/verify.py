"""Running a binary on the emulator against ONNX Runtime's CPU values."""

import math
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from qnnconv.accuracy.cpu import CpuSession
from qnnconv.accuracy.samples import sample_inputs
from qnnconv.accuracy.snr import output_snr_db
from qnnconv.errors import QnnconvError
from qnnconv.frontend.reader import Model
from qnnconv.frontend.signature import fix_inputs
from qnnconv.frontend.translate import output_names, translate
from qnnconv.graph import Array
from qnnconv.options import DEFAULT_MIN_SNR, Options
from qnnconv.passes import simplify
from qnnconv.passes.speed.edges import from_binary, to_binary
from qnnconv.sdk.runtime import Session

MADE_UP = "the SNR was measured on made-up inputs. Real ones, given with --inputs, say more"


def least_snr(options: Options) -> float:
    return DEFAULT_MIN_SNR if options.min_snr is None else options.min_snr


def trial_inputs(model: Model, options: Options) -> dict[str, Array]:
    """The user's inputs or made-up ones, as a binary takes them."""
    graph = translate(model, options)
    if options.inputs is None:
        simplify(graph)
    return sample_inputs(graph, options)


def cpu_values(model: Model, options: Options, feeds: Mapping[str, Array], names: Sequence[str]) -> dict[str, Array]:
    """The named tensors. `feeds` are as a binary takes them, which may not be in the model's own shapes and types."""
    kept = {info.name for info in model.proto.graph.input}
    ports, constants = fix_inputs(model.proto.graph, options, set(feeds) if options.outputs else kept)
    own = {
        port.name: (feeds[port.name] if math.prod(port.shape) else np.zeros(0)).astype(port.dtype).reshape(port.shape)
        for port in ports
    }
    return CpuSession(model, names).run(own | constants)


def reference_case(model: Model, options: Options) -> tuple[dict[str, Array], dict[str, Array]]:
    """Inputs for a binary, and the outputs that it should give."""
    feeds = trial_inputs(model, options)
    return feeds, cpu_values(model, options, feeds, output_names(model, options))


def run_both(
    model: Model, binary: Path, options: Options, feeds: Mapping[str, Array], names: Sequence[str]
) -> tuple[dict[str, Array], dict[str, Array]]:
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


def verify(model: Model, binary: Path, options: Options, notes: list[str] | None = None) -> dict[str, float]:
    """Each output's SNR. Raises if one is below the least allowed."""
    expected, got = run_both(model, binary, options, trial_inputs(model, options), output_names(model, options))
    return judge_outputs(expected, got, options, notes)


def judge_outputs(
    expected: Mapping[str, Array], got: Mapping[str, Array], options: Options, notes: list[str] | None = None
) -> dict[str, float]:
    ratios = {name: output_snr_db(want, have) for (name, want), have in zip(expected.items(), got.values())}
    if low := {name: ratio for name, ratio in ratios.items() if ratio < least_snr(options)}:
        listed = ", ".join(f"{name!r} {ratio} dB" for name, ratio in low.items())
        on = " on made-up inputs (give real ones with --inputs)" if options.inputs is None else ""
        raise QnnconvError(
            f"the binary's SNR is below {least_snr(options):g} dB{on}: {listed}. "
            "`qnnconv compare` finds where it is lost"
        )
    if options.inputs is None and notes is not None:
        notes.append(MADE_UP)
    return ratios
