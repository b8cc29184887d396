"""The commands as functions."""

from typing import TYPE_CHECKING

from qnnconv.errors import Obstacle
from qnnconv.files import PathLike
from qnnconv.options import ModelSource, Options, with_keywords
from qnnconv.outputs.delivery import convert_with, toolchain_for
from qnnconv.sdk.chips import SOCS, Soc

if TYPE_CHECKING:
    from qnnconv.checking.layer_table import Layers
    from qnnconv.graph import Array
    from qnnconv.profiling.table import Profile
    from qnnconv.samples.arrays import Arrays
    from qnnconv.sdk.runtime import BinaryInfo


def _check(source: ModelSource, options: Options) -> list[Obstacle]:
    """Every node that stands in the way of a conversion, found without compiling."""
    from qnnconv.frontend.reader import read_model
    from qnnconv.outputs.binary import find_obstacles

    return find_obstacles(read_model(source), options)


def _compare(source: ModelSource, options: Options) -> "Layers":
    """Run a conversion on the emulator against ONNX Runtime, and give the SNR of each tensor that it computes."""
    from qnnconv.frontend.reader import read_model
    from qnnconv.outputs.binary import compare_model

    with toolchain_for(options) as toolchain:
        return compare_model(read_model(source), options, toolchain)


def _profile(source: ModelSource, options: Options) -> "Profile":
    """Estimate the cycles of each layer. `report` names a .json or .html file to write them to."""
    from qnnconv.files.staging import StagedFiles
    from qnnconv.frontend.reader import read_model
    from qnnconv.outputs.profile import profile_model
    from qnnconv.outputs.report import write_profile
    from qnnconv.outputs.sources import source_files

    model = read_model(source)
    sources = [file for files in source_files(model, options).values() for file in files]
    with toolchain_for(options) as toolchain, StagedFiles(lambda: sources) as staged:
        draft = staged.add(options.report) if options.report else None
        found = profile_model(model, options, toolchain)
        if draft:
            write_profile(found, model.path.name if model.path else "The model", options, draft)
    return found


profile = with_keywords(_profile, Options)
compare = with_keywords(_compare, Options)
convert = with_keywords(convert_with, Options)
check = with_keywords(_check, Options)


def run(
    binary: PathLike,
    inputs: "Arrays",
    *,
    graph: str | None = None,
    range_check: bool = True,
    sdk: PathLike | None = None,
    verbose: int = False,
) -> "dict[str, Array]":
    """Run a context binary once on the HTP, which on x86 is the emulator. `Session` runs one many times."""
    from qnnconv.sdk.runtime import Session

    with Session(binary, sdk, verbose) as session:
        return session.run(inputs, graph, range_check)


def inspect(binary: PathLike, *, sdk: PathLike | None = None) -> "BinaryInfo":
    """The chip, SDK version, graphs, inputs and outputs of any context binary."""
    from qnnconv.sdk.runtime import Session

    with Session(binary, sdk) as session:
        return session.info


def socs() -> list[Soc]:
    """The chips that can be targeted."""
    return list(SOCS)


def ops() -> dict[str, str]:
    """The ONNX ops that can be converted, each with its limits."""
    from qnnconv.frontend.catalogue import supported_ops

    return supported_ops()
