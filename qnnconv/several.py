"""Several graphs in one binary: several shapes of one model, or several models, with equal weights stored once."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

from qnnconv import pipeline
from qnnconv.chips import DEFAULT_SOC, Soc, find_soc
from qnnconv.errors import UsageError
from qnnconv.files import PathLike
from qnnconv.frontend.reader import read_model
from qnnconv.graph import Array, Graph
from qnnconv.options import ModelSource, Options
from qnnconv.outputs.drafts import Drafts
from qnnconv.sdk.compiler import Compiler, Estimate
from qnnconv.sdk.locate import find_sdk
from qnnconv.sdk.process import SdkProcess
from qnnconv.sdk.runtime import BinaryInfo, Session
from qnnconv.sdk.twins import find_twin, twin_path
from qnnconv.sources import source_files

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from qnnconv.arrays import Arrays

OLDEST_SHARING_ARCH = 73


@dataclass(frozen=True)
class Variant:
    """One graph: a model, and the options of `convert` that may differ from graph to graph."""

    model: ModelSource
    _: KW_ONLY
    input_shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    dims: Mapping[str, int] = field(default_factory=dict)
    constants: Mapping[str, "ArrayLike"] = field(default_factory=dict)
    outputs: Sequence[str] = ()
    inputs: "Arrays | None" = None
    precision: Literal["fp16", "w8a8", "w8a16", "w4a16", "w8f16"] = "fp16"
    calibration: "Arrays | Sequence[Mapping[str, Array]] | None" = None


class Combined(NamedTuple):
    info: BinaryInfo
    estimates: dict[str, Estimate | None]  # by graph
    notes: list[str]


def combine(
    graphs: Mapping[str, "Variant | ModelSource"],
    output: PathLike,
    *,
    soc: str = DEFAULT_SOC,
    emulator: bool = True,
    sdk: PathLike | None = None,
    verbose: bool = False,
    progress: Callable[[str], None] = lambda stage: None,
) -> Combined:
    """Convert each model to a graph of that name, all in one context binary.

    With `emulator`, a twin that the x86 emulator can load is written beside it.
    """
    chip, notes = find_soc(soc), list[str]()
    if not graphs or not all(re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) for name in graphs):
        raise UsageError(f"give one or more graphs, each named like a C identifier, not {list(graphs)}")
    if Path(output).suffix.lower() in (".onnx", ".dlc", ".npz", ".npy"):
        raise UsageError(f"several graphs go only into a context binary. End {output} in .bin")
    if chip.arch < OLDEST_SHARING_ARCH:
        notes.append(f"{chip.name} is older than v{OLDEST_SHARING_ARCH}, so each graph holds its own weights")
    jobs = {}
    for name, given in graphs.items():
        own = dict(vars(given if isinstance(given, Variant) else Variant(given)))
        jobs[name] = read_model(own.pop("model")), Options(soc=soc, sdk=sdk, **own)

    sources = [file for job in jobs.values() for files in source_files(*job).values() for file in files]
    earlier_twin = find_twin(Path(output))
    with Drafts(lambda: sources) as drafts:
        draft, lowered = drafts.add(Path(output)), []
        for name, (model, options) in jobs.items():
            progress(f"Converting graph {name}")
            if quantizer := pipeline.quantizer_for(model, options):
                quantizer.may_change_weights = False  # graphs share only weights that are equal
            lowered.append(graph := pipeline.prepare(model, options, quantizer))
            graph.name = name
            if quantizer:  # it is measured alone, as any quantized model is
                compile_together([graph], draft, chip, False, sdk, verbose)
                ratios = quantizer.confirm(draft, graph.notes)
                graph.notes += [f"{port!r} has an SNR of {ratio} dB" for port, ratio in ratios.items()]
            notes += [f"{name}: {note}" for note in graph.notes]
        progress("Compiling")
        _, estimates = compile_together(lowered, draft, chip, emulator, sdk, verbose)
        if twin := find_twin(draft):
            drafts.adopt({twin}, Path(output).parent)
            notes.append(f"{twin.name} is for the x86 emulator alone, which cannot load shared weights")
        with Session(draft, sdk) as session:
            info = session.info
    if earlier_twin and not (twin and twin.name == earlier_twin.name):
        earlier_twin.unlink(missing_ok=True)
    return Combined(info, estimates, notes)


def compile_together(
    graphs: Sequence[Graph], binary: Path, soc: Soc, emulator: bool, sdk: PathLike | None, verbose: bool
) -> tuple[str, dict[str, Estimate | None]]:
    """Write lowered graphs as one binary, and with `emulator` its twin. Returns the SDK's version and estimates."""

    def write(path: Path, share_weights: bool) -> tuple[str, dict[str, Estimate | None]]:
        estimates = {}
        with SdkProcess(find_sdk(sdk), verbose) as process, path.open("wb") as file:
            compiler = Compiler(process, soc, share_weights)
            for graph in graphs:
                compiler.submit(graph)
                estimates[graph.name] = compiler.finish()
            compiler.save(file)
            return compiler.sdk_version(), estimates

    shares = len(graphs) > 1 and soc.arch >= OLDEST_SHARING_ARCH
    outcome = write(binary, shares)
    if shares and emulator:
        write(twin_path(binary), share_weights=False)
    return outcome
