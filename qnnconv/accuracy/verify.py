"""Running a binary on the emulator against ONNX Runtime's CPU values."""

from pathlib import Path

from qnnconv.accuracy.cpu import CpuSession
from qnnconv.accuracy.samples import sample_inputs
from qnnconv.accuracy.snr import snr_db
from qnnconv.errors import QnnconvError
from qnnconv.frontend.reader import Model
from qnnconv.frontend.signature import fix_inputs
from qnnconv.frontend.translate import output_names
from qnnconv.options import DEFAULT_MIN_SNR, Options
from qnnconv.sdk.runtime import Session


def verify(model: Model, binary: Path, options: Options) -> dict[str, float]:
    """Each output's SNR. Raises if one is below the least allowed."""
    ports, constants = fix_inputs(model.proto.graph, options, {info.name for info in model.proto.graph.input})
    feeds = sample_inputs(ports, options)
    expected = CpuSession(model, output_names(model, options)).run(feeds | constants)
    with Session(binary, options.sdk, options.verbose) as session:
        got = session.run({port.name: feeds[port.name] for port in session.info.graph().inputs})
    ratios = {name: snr_db(want, have) for (name, want), have in zip(expected.items(), got.values())}
    least = DEFAULT_MIN_SNR if options.min_snr is None else options.min_snr
    if min(ratios.values()) < least:
        listed = ", ".join(f"{name!r} {ratio} dB" for name, ratio in ratios.items())
        raise QnnconvError(
            f"the binary's SNR is below {least:g} dB: {listed}. `qnnconv compare` finds where it is lost"
        )
    return ratios
