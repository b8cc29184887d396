"""The figures in docs/guides/llm.md. Options that are not listed here go to `qnnconv llm`.

    python benchmarks/llm.py agreement EXPORT --context 96 --chunk 16 [--precision w8a16]
    python benchmarks/llm.py speed EXPORT --soc SA8255 --precision w8a16 --no-emulator

`agreement` compares 16 greedy tokens with ONNX Runtime's CPU, and the first choice at each of --steps positions.
`speed` gives the conversion's peak memory, and Qualcomm's estimates beside the time to read the weights and the cache.
"""

import argparse
import contextlib
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # so that ONNX Runtime runs in this process, as in the command line

import qnnconv
from qnnconv.checking.reference import CpuSession
from qnnconv.graph.cost import DDR_BYTES_PER_CYCLE
from qnnconv.llm.decoder import Decoder
from qnnconv.llm.export import Export
from qnnconv.llm.manifest import read_manifest
from qnnconv.llm.parts import build_part, count_weights

CALIBRATION = Path(__file__).with_name("calibration.txt")
PROMPT = (
    "The lighthouse on the northern cape was built in 1871, after two ships were lost in a single winter. "
    "Its first keeper was a retired sailor, who"
)
GREEDY_TOKENS = 16


def convert(export, folder, arguments):
    """Returns the most memory that the conversion's processes held together, mapped files included."""
    command = [sys.executable, "-m", "qnnconv", "llm", export, "-o", folder, "--calibration", CALIBRATION, *arguments]
    process, peak = psutil.Popen(command), 0
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            peak = max(peak, sum(each.memory_info().rss for each in [process, *process.children(recursive=True)]))
        time.sleep(0.1)
    if process.returncode:
        sys.exit(process.returncode)
    return peak


def cpu_logits(export, prompt, steps):
    """ONNX Runtime's logits at each step of its own greedy text."""
    session = CpuSession(export.model, ["logits", *export.cache_names.values()])
    caches = {name: export.typed(name, np.zeros(export.cache_shape(name, 0))) for name in export.cache_names}
    new, past = prompt, 0
    for _ in range(steps):
        outputs = session.run(export.feeds(new, past) | caches)
        caches = {name: outputs[present] for name, present in export.cache_names.items()}
        yield (logits := outputs["logits"][0, -1])
        new, past = [int(logits.argmax())], past + len(new)


def agreement(export, folder, steps):
    """Each step is fed the CPU's tokens, so agreeing on the first 16 means that the greedy texts are the same."""
    expected = None
    for decode in ("htp", "cpu"):
        with qnnconv.Generator(folder, decode=decode) as generator:
            tokens, differing = generator.encode(PROMPT), []
            expected = expected or list(cpu_logits(export, tokens, steps))
            print(f"Decoding on the {decode}, after a prompt of {len(tokens)} tokens")
            for step, want in enumerate(expected):
                got = generator.logits(tokens)
                if (pair := [want.argmax(), got.argmax()])[0] != pair[1]:
                    differing.append(step)
                    print(f"  step {step}: the two choices have logits {want[pair]} on the CPU and {got[pair]} here")
                tokens.append(int(want.argmax()))
        same = min([*differing, GREEDY_TOKENS])
        print(f"  first {same} of {GREEDY_TOKENS} greedy tokens the same; top-1 {steps - len(differing)} of {steps}")


def speed(export, folder):
    manifest = read_manifest(folder)
    decode = Decoder(export, 1, manifest.context)
    weights = count_weights(build_part(decode, decode, range(export.layers + 1)))
    weight_bytes = weights * (16 if manifest.precision == "fp16" else int(manifest.precision[1])) // 8
    inputs = [port for part in manifest.parts for port in qnnconv.inspect(folder / part.file).graph("decode").inputs]
    cache_bytes = sum(np.prod(port.shape) * port.dtype.itemsize for port in inputs if port.name.startswith("past_"))
    floor = (weight_bytes + cache_bytes) / DDR_BYTES_PER_CYCLE
    size = sum(part.size_bytes for part in manifest.parts)
    print(f"Weights {weight_bytes / 1e6:.0f} MB, cache {cache_bytes / 1e6:.0f} MB, binaries {size / 1e6:.0f} MB")
    for graph in ("prefill", "decode"):
        estimates = [part.estimates[graph] for part in manifest.parts]
        cycles, read, spill = (
            sum(getattr(e, key) for e in estimates) for key in ("cycles", "read_bytes", "spill_bytes")
        )
        print(f"{graph}: {cycles:,} cycles, {cycles / floor:.2f} times the time to read weights and cache", end="; ")
        print(f"{read / 1e6:.0f} MB read, {spill / 1e6:.0f} MB spilt")


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("measure", choices=["agreement", "speed"])
    parser.add_argument("export")
    parser.add_argument("--steps", type=int, default=GREEDY_TOKENS)
    chosen, rest = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        print(f"Peak memory {convert(chosen.export, folder, rest) / 1e9:.2f} GB", flush=True)
        if chosen.measure == "speed":
            speed(Export(chosen.export), Path(folder))
        else:
            agreement(Export(chosen.export), folder, max(chosen.steps, GREEDY_TOKENS))


if __name__ == "__main__":
    main()
