"""Several graphs in one binary: several shapes of one model, or several models, with equal weights stored once."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qnnconv import pipeline
from qnnconv.checking.subject import Subject
from qnnconv.errors import UsageError
from qnnconv.files import PathLike
from qnnconv.files.staging import StagedFiles
from qnnconv.frontend.reader import read_model
from qnnconv.options import DEFAULT_MIN_SNR, ModelSource, Options, PrecisionName
from qnnconv.outputs.sources import source_files
from qnnconv.passes.plan import Plan
from qnnconv.sdk.chips import DEFAULT_SOC, find_soc
from qnnconv.sdk.compiler import OLDEST_SHARING_ARCH, Estimate
from qnnconv.sdk.emulator import find_emulator_binary
from qnnconv.sdk.runtime import BinaryInfo, Session
from qnnconv.sdk.toolchain import Toolchain
from qnnconv.search.repair import build_checked

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from qnnconv.samples.arrays import Arrays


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
    input_ranges: Mapping[str, Sequence[float]] = field(default_factory=dict)
    precision: PrecisionName = "fp16"
    calibration: "Arrays | None" = None


@dataclass(frozen=True)
class Combined:
    """It unpacks as `info, estimates, notes`."""

    info: BinaryInfo
    estimates: dict[str, Estimate | None]  # by graph
    notes: list[str]
    nearest_estimates: dict[str, Estimate | None]  # for a chip with no estimator, those on the chip that they name

    def __iter__(self) -> Iterator[Any]:
        return iter((self.info, self.estimates, self.notes))


def combine(
    graphs: Mapping[str, "Variant | ModelSource"],
    output: PathLike,
    *,
    soc: str = DEFAULT_SOC,
    emulator: bool = True,
    verify: bool | None = None,
    min_snr: float | None = None,
    estimate: bool | None = None,
    sdk: PathLike | None = None,
    verbose: int = 0,
    progress: Callable[[str], None] = lambda stage: None,
) -> Combined:
    """Convert each model to a graph of that name, all in one context binary.

    With `emulator`, a second binary that the x86 emulator can load is written beside it.
    """
    chip, notes = find_soc(soc, sdk), list[str]()
    if not graphs or not all(re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) for name in graphs):
        raise UsageError(f"give one or more graphs, each named like a C identifier, not {list(graphs)}")
    if Path(output).suffix.lower() in (".onnx", ".dlc", ".npz", ".npy"):
        raise UsageError(f"several graphs go only into a context binary. End {output} in .bin")
    if chip.arch < OLDEST_SHARING_ARCH:
        notes.append(f"{chip.name} is older than v{OLDEST_SHARING_ARCH}, so each graph holds its own weights")
    jobs = {}
    for name, given in graphs.items():
        own = dict(vars(given if isinstance(given, Variant) else Variant(given)))
        jobs[name] = read_model(own.pop("model")), Options(soc=soc, sdk=sdk, min_snr=min_snr, **own)
        jobs[name][1].require_consistent_quantizing()
    precisions = {name: options.precision for name, (_, options) in jobs.items()}
    # Graphs share only weights that are equal.
    plan = Plan(
        chip,
        min_snr=DEFAULT_MIN_SNR if min_snr is None else min_snr,
        precision_by_graph=precisions,
        keeps_weights=True,
        emulator_binary=emulator,
    )

    sources = [file for job in jobs.values() for files in source_files(*job).values() for file in files]
    with StagedFiles(lambda: sources) as staged, Toolchain(sdk, verbose, progress) as toolchain:
        draft, translated, subjects = staged.add(output), [], []
        for name, (model, options) in jobs.items():
            progress(f"Translating graph {name}")
            graph, samples = pipeline.load(model, options)
            graph.name = name
            translated.append(graph)
            subjects.append(Subject.of_model(model, options, samples, name))
        binary, _, snr_db, _ = build_checked(translated, subjects, plan, toolchain, draft, verify, estimate=estimate)
        for graph, ratios in zip(binary.graphs, snr_db):
            graph.notes += [f"{port!r} has an SNR of {ratio} dB" for port, ratio in ratios.items()]
            notes += [f"{graph.name}: {note}" for note in graph.notes]
        if second := find_emulator_binary(draft):
            staged.adopt([second], Path(output).parent)
            notes.append(f"{second.name} is for the x86 emulator alone, which cannot load shared weights")
        staged.remove(filter(None, [find_emulator_binary(Path(output))]))
        with Session(draft, sdk) as session:
            return Combined(session.info, binary.estimates, notes, dict(binary.nearest_estimates))
