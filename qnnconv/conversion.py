"""One conversion, from a model to its files, by way of the cache."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qnnconv.chips import find_soc
from qnnconv.errors import QnnconvError, UsageError
from qnnconv.option_kinds import WRITTEN, named_paths
from qnnconv.options import ModelSource, Options
from qnnconv.outputs.drafts import Drafts
from qnnconv.report import shows_layers, write_report
from qnnconv.sdk.locate import find_sdk
from qnnconv.sdk.process import SdkProcess

if TYPE_CHECKING:
    from qnnconv.frontend.reader import Model
    from qnnconv.result import Result

# Writes a draft of the output, and any files that belong beside it.
Build = Callable[["Model", Options, Path], "Result"]


def convert_with(source: ModelSource, options: Options) -> "Result":
    """Convert an ONNX model, given as a path or a ModelProto, to a QNN context binary."""
    find_soc(options.soc)
    with contextlib.ExitStack() as stack:

        def start_sdk() -> SdkProcess:
            return stack.enter_context(SdkProcess(find_sdk(options.sdk), options.verbose))

        started = None if options.cache else start_sdk()  # it loads while we import

        def build(model: "Model", options: Options, draft: Path) -> "Result":
            return write_draft(model, options, started or start_sdk(), draft)

        return deliver(source, options, build)


def deliver(
    source: ModelSource,
    options: Options,
    build: Build,
    keep: Sequence[Path] = (),
    accept: Callable[["Result"], None] = lambda result: None,
) -> "Result":
    """Put every output in place, calling `build` unless the cache has them.

    No output replaces a source, or a file in `keep`. `accept` may raise to discard the finished drafts.
    """
    from qnnconv.frontend.reader import read_model
    from qnnconv.sources import source_files

    targets = named_paths(options, WRITTEN)
    if "output" not in targets:
        raise UsageError("name the file to write with -o")
    if targets["output"].suffix.lower() in (".npy", ".npz"):
        raise UsageError(f"{options.output} is named like a file of inputs. End it in .bin, .onnx or .dlc")
    model = read_model(source)
    sources = functools.cache(lambda: source_files(model, options))
    with Drafts(lambda: itertools.chain(keep, *sources().values())) as drafts:
        places: dict[str, Any] = {name: drafts.add(target) for name, target in targets.items()}
        draft, report = places.pop("output"), places.pop("report", None)
        drafted = dataclasses.replace(options, **places)
        if options.cache:
            from qnnconv.cache import through_cache

            result = through_cache(model, drafted, sources(), draft, build)
        else:
            result = build(model, drafted, draft)
        result.output = str(options.output)
        accept(result)
        drafts.adopt(set(draft.parent.iterdir()) - {draft}, targets["output"].parent)
        if report:
            write_report(result, report)
    return result


def write_draft(model: "Model", options: Options, process: SdkProcess, draft: Path) -> "Result":
    """The work that the cache saves. `process` is used up."""
    result = _writer(draft)(model, options, process, draft)
    if shows_layers(options):
        from qnnconv.comparing import compare_layers

        try:
            result.layers = compare_layers(model.path or model.proto, options)
        except QnnconvError as error:  # such as for a model that runs partly on the CPU
            result.notes.append(f"the layers could not be compared: {error}")
    return result


def _writer(output: Path) -> "Callable[[Model, Options, SdkProcess, Path], Result]":
    """The output's suffix chooses its form."""
    if output.suffix.lower() == ".dlc":
        from qnnconv.outputs.dlc import write_dlc

        return write_dlc
    if output.suffix.lower() == ".onnx":
        from qnnconv.outputs.ep_context import write_ep_context

        return write_ep_context
    from qnnconv.compiling import compile_model

    return compile_model
