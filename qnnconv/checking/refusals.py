"""What users are told when a binary fails its check and nothing repairs it."""

from qnnconv.checking.checker import SOUND_DB, Checker, Fault, Verdict
from qnnconv.checking.locating import Site, find_inaccurate, find_unsound
from qnnconv.errors import SdkRejection, UnsupportedModel
from qnnconv.graph.integers import INT32_MAX
from qnnconv.graph.rewrite import obstacle_at
from qnnconv.graph.types import FP16_MAX

_ON_CPU = "Keep it on the CPU, with -o FILE.onnx and --cpu-fallback"


def refusal(checker: Checker, failure: Verdict, site: Site | None) -> UnsupportedModel:
    """Names the node at which the fault begins."""
    subject, trial = checker.subject, failure.trial
    if isinstance(failure.error, SdkRejection):
        return failure.error
    if failure.error:
        if site is None:
            raise failure.error
        return UnsupportedModel([obstacle_at(site.op, f"the SDK fails on every form of it: {failure.error}", _ON_CPU)])
    output = min(range(len(failure.snr_db)), key=lambda at: failure.snr_db[at] - failure.bars_db[at])
    bar, made_up = failure.bars_db[output], subject.samples.are_made_up
    on = " on made-up inputs (give real ones with --inputs, or their size with --input-range)" if made_up else ""
    low = f"the binary's SNR is below {bar:g} dB{on}: {subject.output_names[output]!r} {failure.snr_db[output]} dB"
    if failure.fault is Fault.MISCOMPILED:
        at = site.op if site else trial.graph.outputs[output]
        reason = (
            f"the SDK miscompiles it in every form that was tried, and leaves an SNR of {failure.snr_db[output]} dB"
        )
        return UnsupportedModel([obstacle_at(at, reason, _ON_CPU)])
    if failure.fault is Fault.UNSOUND:
        found = find_unsound(subject.translated, trial, SOUND_DB)
        at, peak = found or (subject.translated.outputs[output].inputs[0], 0)
        too_wide = f"its values reach {peak:.3g}, and the HTP's integers have 32 bits"
        cause = too_wide if peak > INT32_MAX else "qnnconv computes other values for it than ONNX Runtime does"
        return UnsupportedModel([obstacle_at(at, f"{cause}, so {low}", _ON_CPU)])
    at, peak = find_inaccurate(trial, output, bar)
    if subject.quantizes:
        verdict = "ruins the outputs" if subject.min_snr is None else f"leaves less than {bar:g} dB"
        cure = "Try w8a16, or --precision auto. `qnnconv compare` shows each layer's SNR"
        return UnsupportedModel([obstacle_at(at, f"from here on quantizing {verdict}, and {low}", cure)])
    cause = f"its values reach {peak:.3g}, beyond fp16" if peak > FP16_MAX else "fp16 has too few digits for it"
    cause = "its codes are too coarse" if at.encoding else cause
    return UnsupportedModel([obstacle_at(at, f"{cause}, so {low}", f"{_ON_CPU}, or accept less with --min-snr")])
