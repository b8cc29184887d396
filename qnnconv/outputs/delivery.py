"""One conversion, from a model to its files, by way of the cache."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qnnconv.errors import QnnconvError, UsageError
from qnnconv.files.staging import StagedFiles
from qnnconv.options import WRITTEN, ModelSource, Options, named_paths
from qnnconv.sdk.chips import find_soc
from qnnconv.sdk.toolchain import Toolchain

if TYPE_CHECKING:
    from qnnconv.frontend.reader import Model
    from qnnconv.outputs.result import Result

# Writes a draft of the output, and any files that belong beside it.
Build = Callable[["Model", Options, Path], "Result"]


def toolchain_for(options: Options) -> Toolchain:
    return Toolchain(options.sdk, options.verbose, options.progress)


def convert_with(source: ModelSource, options: Options) -> "Result":
    """Convert an ONNX model, given as a path or a ModelProto, to a QNN context binary."""
    find_soc(options.soc, options.sdk)
    with toolchain_for(options) as toolchain:

        def build(model: "Model", drafted: Options, draft: Path) -> "Result":
            if options.cache:
                toolchain.preload()  # only now is it known that the cache has missed
            return write_draft(model, drafted, toolchain, draft)

        if not options.cache:
            toolchain.preload()  # the SDK loads while we import
        return deliver(source, options, build)


def deliver(
    source: ModelSource,
    options: Options,
    build: Build,
    keep: Collection[Path] = (),
    accept: Callable[["Result"], None] = lambda result: None,
) -> "Result":
    """Put every output in place, calling `build` unless the cache has them.

    No output replaces a source, or a file in `keep`. `accept` may raise to discard the finished drafts.
    """
    from qnnconv.frontend.reader import read_model
    from qnnconv.outputs.sources import source_files

    targets = named_paths(options, WRITTEN)
    if "output" not in targets:
        raise UsageError("name the file to write with -o")
    if targets["output"].suffix.lower() in (".npy", ".npz"):
        raise UsageError(f"{options.output} is named like a file of inputs. End it in .bin, .onnx or .dlc")
    model = read_model(source)
    sources = functools.cache(lambda: source_files(model, options))
    with StagedFiles(lambda: itertools.chain(keep, *sources().values())) as staged:
        places: dict[str, Any] = {name: staged.add(getattr(options, name)) for name in targets}
        draft, report = places.pop("output"), places.pop("report", None)
        drafted = dataclasses.replace(options, **places)
        if options.cache:
            from qnnconv.outputs.cache import through_cache

            result = through_cache(model, drafted, sources(), draft, build)
        else:
            result = build(model, drafted, draft)
        result.output = str(options.output)
        accept(result)
        staged.adopt(sorted(set(draft.parent.iterdir()) - {draft}), targets["output"].parent)
        if report:
            from qnnconv.outputs.report import write_report

            write_report(result, options, report)
    return result


def write_draft(model: "Model", options: Options, toolchain: Toolchain, draft: Path) -> "Result":
    """The work that the cache saves. The output's suffix chooses its form."""
    from qnnconv.outputs.binary import compare_model, write_binary

    if draft.suffix.lower() == ".dlc":
        from qnnconv.outputs.dlc import write_dlc

        result = write_dlc(model, options, toolchain, draft)
    elif draft.suffix.lower() == ".onnx":
        from qnnconv.outputs.ep_context import write_ep_context

        result = write_ep_context(model, options, toolchain, draft)
    else:
        result, _ = write_binary(model, options, toolchain, draft)
    if options.verify and options.reports_html:  # comparing layers takes a second compile, and only HTML shows them
        if options.tune:  # a second search might run out of time elsewhere
            options = dataclasses.replace(options, tune=False, tuning=draft.with_suffix(".tuning.json"))
        try:
            result.layers = compare_model(model, options, toolchain, repaired=True)
        except QnnconvError as error:  # such as for a model that runs partly on the CPU
            result.notes.append(f"the layers could not be compared: {error}")
    return result
