"""An ONNX model for ONNX Runtime: each binary as an EPContext node, among any nodes that stay on the CPU."""

import dataclasses
import re
from collections import Counter
from pathlib import Path

from qnnconv.errors import UsageError
from qnnconv.files.staging import scratch_folder
from qnnconv.frontend.inference import type_of
from qnnconv.frontend.proto import pb
from qnnconv.frontend.reader import Model
from qnnconv.frontend.weights import declared_dims, element_type
from qnnconv.options import Options
from qnnconv.outputs.ep_context_model import MAX_MODEL, ContextModel
from qnnconv.outputs.partition.compiling import Split, compile_parts
from qnnconv.outputs.partition.feeds import Feeds
from qnnconv.outputs.partition.support import SupportAnalysis
from qnnconv.outputs.result import InputRange, Result
from qnnconv.profiling.table import joined
from qnnconv.samples.arrays import Port
from qnnconv.sdk.compiler import Estimate
from qnnconv.sdk.toolchain import Toolchain

MAX_REASONS_SHOWN = 10


def write_ep_context(model: Model, options: Options, toolchain: Toolchain, draft: Path) -> Result:
    """Write `draft`, and beside it the binaries that it does not embed."""
    if (options.io_layout, options.io_type) != ("model", "model"):
        raise UsageError("an EPContext model keeps the original's ports. --io-layout and --io-type need .bin")
    options.require_consistent_quantizing()
    options.progress("Planning")
    support = SupportAnalysis(model, options)
    feeds = Feeds(support, options)
    with scratch_folder(draft.parent) as folder:
        split = compile_parts(support, feeds, options, toolchain, folder / draft.name)
        context = ContextModel(support, split.cpu_nodes)
        size = context.proto.ByteSize() + sum(part.result.size_bytes for part in split.parts)
        embedded = options.embed and size < MAX_MODEL
        for number, part in enumerate(split.parts, 1):
            suffix = f"_{number}" if len(split.parts) > 1 else ""
            stem = re.sub(r"\.{2,}", ".", draft.stem)  # ONNX Runtime refuses a name with two dots in a row
            beside = draft.with_name(f"{stem}_qnn{suffix}.bin")
            context.add_part(part, None if embedded else part.binary.replace(beside))
        for tuning in folder.glob("*/*.json"):
            tuning.replace(draft.with_name(tuning.name))
    # The emulator refuses to load parts that share their scratch memory, so they do only if asked, and after the check.
    if len(split.parts) == 1:
        context.declare_scratch()
    draft.write_bytes(context.finish())
    result = _joint_result(support, split, draft)
    if options.verify:
        from qnnconv.outputs.ep_context_check import CannotRunHere, verify_in_onnx_runtime

        options.progress("Verifying")
        wanted = feeds.on_cpu(support.outputs)(feeds.sample)
        try:
            result.snr_db = verify_in_onnx_runtime(draft, feeds.sample, wanted, options, toolchain)
        except CannotRunHere as reason:
            result.notes.append(f"the model as a whole was not run in ONNX Runtime, since {reason}")
    if len(split.parts) > 1 and options.share_scratch:
        context.declare_scratch()
        result.size_bytes -= draft.stat().st_size
        result.size_bytes += draft.write_bytes(context.finish())
        if result.scratch_bytes:
            result.notes.append("the parts share their scratch memory, so the model loads only on a device")
    elif saved := sum(part.result.scratch_bytes for part in split.parts) - result.scratch_bytes:
        result.notes.append(f"--share-scratch would save {saved / 1e6:.1f} MB of a device's memory")
    return result


def _joint_result(support: SupportAnalysis, split: Split, draft: Path) -> Result:
    results = [part.result for part in split.parts]
    beside = sorted(file.name for file in draft.parent.glob("*.bin"))
    notes = [note for each in results for note in each.notes] + _cpu_notes(support, split)
    notes += [f"keep {', '.join(beside)} beside the model"] if beside else []
    whole = len(results) == 1 and not split.cpu_nodes
    return dataclasses.replace(
        results[0],
        size_bytes=sum(draft.with_name(name).stat().st_size for name in (draft.name, *beside)),
        inputs=support.inputs,
        outputs=[_port(support, name) for name in support.outputs],
        estimate=_total([each.estimate for each in results]),
        nearest_estimate=_total([each.nearest_estimate for each in results]),
        scratch_bytes=max(each.scratch_bytes for each in results),
        floor_cycles=sum(each.floor_cycles or 0 for each in results) or None,
        profile=joined([each.profile for each in results]),
        ops=dict(sum((Counter(each.ops) for each in results), Counter[str]())),
        rewrites=dict(sum((Counter(each.rewrites) for each in results), Counter[str]())),
        notes=list(dict.fromkeys(notes)),
        snr_db=results[0].snr_db if whole else {},
        input_ranges=_input_ranges(support, split),
    )


def _input_ranges(support: SupportAnalysis, split: Split) -> dict[str, InputRange]:
    """Of each input that one part alone reads. A proof covers only its own part, so it counts if there is no other."""
    read = [
        (outer.name, part.result.input_ranges.get(inner.name)) for part in split.parts for outer, inner in part.inputs
    ]
    readers, names = Counter(name for name, _ in read), {port.name for port in support.inputs}
    found = {name: known for name, known in read if known and name in names and readers[name] == 1}
    if len(split.parts) == 1 and not split.cpu_nodes:
        return found
    return {
        name: dataclasses.replace(known, headroom=None, proven=None, proven_integers=None)
        for name, known in found.items()
    }


def _total(estimates: list[Estimate | None]) -> Estimate | None:
    if not all(estimates):
        return None
    socs, *figures = zip(*(dataclasses.astuple(each) for each in estimates if each))
    return Estimate(socs[0], *map(sum, figures))


def _cpu_notes(support: SupportAnalysis, split: Split) -> list[str]:
    if not split.cpu_nodes:
        return []
    ops = Counter(support.nodes[at].op_type for at in split.cpu_nodes)
    listed = ", ".join(f"{count} {op}" for op, count in ops.most_common())
    parts = "1 part runs" if len(split.parts) == 1 else f"{len(split.parts)} parts run"
    reasons = [f"on the CPU: {each._replace(cure='')}" for each in dict.fromkeys(split.obstacles)]
    return [f"{parts} on the HTP. The CPU runs {listed}, which no estimate covers", *reasons[:MAX_REASONS_SHOWN]]


def _port(support: SupportAnalysis, name: str) -> Port:
    """A length that depends on the data is -1."""
    type_ = type_of(support.scope.peek(name))
    type_ = type_.sequence_type.elem_type if type_.HasField("sequence_type") else type_
    dims = declared_dims(type_)
    shape = (-1,) if dims is None else tuple(dim if isinstance(dim, int) else -1 for dim in dims)
    return Port(name, shape, element_type(type_.tensor_type.elem_type or pb.TensorProto.FLOAT))
