"""What only the SDK can say about a chip or about this machine, learnt by trying a graph of one op."""

import functools

import numpy as np

from qnnconv.errors import Origin, SdkError, SdkKilled, SdkRejection, UsageError
from qnnconv.files.staging import scratch_folder
from qnnconv.graph import DType, Graph
from qnnconv.graph.types import FLOAT16, INT32
from qnnconv.sdk import emulator
from qnnconv.sdk.chips import OLDEST_ARCH, SOCS, Soc
from qnnconv.sdk.compiler import compile_graphs
from qnnconv.sdk.runtime import Session
from qnnconv.sdk.toolchain import Toolchain


@functools.cache
def unlisted_soc(model: int, sdk: str | None) -> Soc:
    """The chip that has this number in the SDK."""
    soc = Soc(f"SoC {model}", model, 0, False)
    with Toolchain(sdk) as toolchain, scratch_folder() as folder:
        arch = compile_graphs([_doubling(INT32)], soc, None, toolchain, folder / "probe.bin").arch
        if arch < OLDEST_ARCH:
            raise UsageError(f"SoC model {model} has no HTP. `qnnconv socs` lists the chips that have one")
        try:
            compile_graphs([_doubling(FLOAT16)], soc, None, toolchain, None)
        except (SdkError, SdkRejection):
            return soc._replace(arch=arch)
        return soc._replace(arch=arch, fp16=True)


def why_not_run(soc: Soc, toolchain: Toolchain) -> str | None:
    """Why this machine cannot check binaries for the chip. None if it can."""
    return why_not_for_this_npu(soc, toolchain) or why_nothing_runs(soc, toolchain)


def why_not_for_this_npu(soc: Soc, toolchain: Toolchain) -> str | None:
    """The emulator runs any chip's binaries. A real NPU gives sure results only for its own chip's."""
    if emulator.ON_EMULATOR:
        return None
    with toolchain.quiet() as quiet, quiet.process() as process:
        model = process.call("backend.host_soc_model")
    if model == soc.model:
        return None
    name = next((each.name for each in SOCS if each.model == model), f"SoC {model}")
    return f"this machine's NPU is {name}'s, not {soc.name}'s" if model else "the SDK finds no NPU on this machine"


def why_nothing_runs(soc: Soc, toolchain: Toolchain) -> str | None:
    """Tells a machine that runs no binary at all from one bad binary."""
    with toolchain.quiet() as quiet, scratch_folder() as folder:
        compile_graphs([_doubling(INT32)], soc, None, quiet, path := folder / "probe.bin")
        try:
            with Session(path, toolchain.sdk) as session:
                session.run({"x": np.ones(4, INT32)})
        except SdkKilled:
            raise
        except SdkError:
            return f"this machine runs no binary for {soc.name}"
    return None


def _doubling(dtype: DType) -> Graph:
    graph = Graph()
    with graph.at(Origin("probe", "Add")):
        x = graph.add_input("x", (4,), dtype)
        graph.add_output("y", x.apply("Add", x), dtype)
    return graph
