"""Compiling lowered graphs into one context binary."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple

from qnnconv.errors import QnnconvError, SdkError, SdkKilled, SdkRejection
from qnnconv.graph import Graph, Tensor
from qnnconv.graph.names import NamePool
from qnnconv.graph.rewrite import obstacle_at
from qnnconv.sdk.chips import ESTIMATOR_MHZ, Soc
from qnnconv.sdk.level import level_for
from qnnconv.sdk.nodes import describe_node, spare_outputs
from qnnconv.sdk.process import SdkProcess
from qnnconv.sdk.tensors import constant_bytes, describe_limits, describe_tensor
from qnnconv.sdk.toolchain import Toolchain

MAX_BINARY_BYTES = 3_750_000_000  # what one of the HTP's 32-bit protection domains can map
OLDEST_SHARING_ARCH = 73
_CPU_CURE = "Keep it on the CPU with --cpu-nodes"


class Event(IntEnum):
    """The HTP's profile events that make up an estimate."""

    SIMULATED_CYCLES = 2006
    READ_BYTES = 2011
    FILL_BYTES = 2012
    SPILL_BYTES = 2013
    WRITTEN_BYTES = 2016
    UNCOSTED_OPS = 2017
    SIMULATED_MICROSECONDS = 2019


@dataclass(frozen=True)
class Estimate:
    """Qualcomm's prediction for one run of a graph."""

    soc: str
    cycles: int
    microseconds: int
    uncosted_ops: int  # ops that the estimator has no cost for, and leaves out
    read_bytes: int  # inputs and weights, from DDR
    spill_bytes: int  # intermediate values written to DDR
    fill_bytes: int  # and read back
    written_bytes: int  # outputs


class Binary(NamedTuple):
    graphs: Sequence[Graph]  # as the SDK was given them
    estimates: dict[str, Estimate | None]  # by graph; None where the SDK has no estimator for the chip
    sdk_version: str
    arch: int = 0  # this and the next are read back from the file, if one was written
    scratch_bytes: int = 0  # the spill-fill buffer that a device allocates beside the binary
    nearest_estimates: Mapping[str, Estimate | None] = {}  # another chip's, where they were asked for


def shares_weights(graphs: Sequence[Graph], soc: Soc) -> bool:
    return len(graphs) > 1 and soc.arch >= OLDEST_SHARING_ARCH


def compile_graphs(
    graphs: Sequence[Graph],
    soc: Soc,
    level: int | None,
    toolchain: Toolchain,
    path: Path | None,
    meanwhile: Callable[[], None] = lambda: None,
    share_weights: bool = True,
) -> Binary:
    """Compile final graphs into one binary at `path`. `meanwhile` runs while the SDK works, and may raise."""
    estimates = {}
    with toolchain.step("Compiling"), toolchain.process() as process:
        process.tell("open_context", soc_model=soc.model, share_weights=share_weights and shares_weights(graphs, soc))
        for graph in graphs:
            _require_loadable(weight_bytes(graph))  # before the time and the memory that compiling it would take
            estimates[graph.name] = finalize(process, graph, soc, level_for(graph, level), meanwhile)
        needs = {} if path is None else _save(process, soc, path)
        return Binary(graphs, estimates, version_of(process.call("build_id")), **needs)


def finalize(
    process: SdkProcess, graph: Graph, soc: Soc, level: int, meanwhile: Callable[[], None] = lambda: None
) -> Estimate | None:
    """Compile a graph in the context that the process has open."""
    process.tell("context.begin_graph", name=graph.name, level=level)
    nodes = send_graph(process, graph, graph.input_limits)
    process.ask("context.finalize")
    meanwhile()
    return _estimate(soc, _await_finalize(process, nodes))


def _save(process: SdkProcess, soc: Soc, path: Path) -> dict[str, Any]:
    """Returns what the file says that it needs of a device."""
    size = process.call("context.binary_size")
    _require_loadable(size)
    with path.open("wb") as file:
        if hasattr(os, "posix_fallocate"):  # a full disk is then an error here, and not a crash in the child
            os.posix_fallocate(file.fileno(), 0, size)
        file.truncate(size)
        file.truncate(process.call("context.write_binary", path=str(path), size=size))
    built_for = process.call("open_binary", system_library=str(process.sdk.library("QnnSystem")), path=str(path))
    if built_for["soc_model"] not in (soc.model, None):
        raise QnnconvError(
            f"the SDK built for SoC model {built_for['soc_model']}, not for {soc.name}. Convert on an x86-64 machine"
        )
    needs = process.call("binary.needs")
    _require_loadable(size, needs["scratch_bytes"])
    return needs


def weight_bytes(graph: Graph) -> int:
    constants = (tensor for tensor in graph.order() if tensor.is_constant)
    return sum(x.size * (x.encoding.bits if x.encoding else 8 * x.dtype.itemsize) // 8 for x in constants)


def _require_loadable(size: int, scratch: int = 0) -> None:
    if size + scratch > MAX_BINARY_BYTES:
        taken = f"{size / 1e9:.2f} GB" + (f" and {scratch / 1e9:.2f} GB of scratch memory" if scratch else "")
        raise QnnconvError(
            f"the binary would take {taken}, and a device loads at most {MAX_BINARY_BYTES / 1e9:g} GB. "
            "Quantize it with --precision, cut it with --outputs, or for a language model use `qnnconv llm`"
        )


def version_of(build_id: str) -> str:
    found = re.search(r"\d+\.\d+\.\d+", build_id)
    return found[0] if found else build_id


def send_graph(process: SdkProcess, graph: Graph, limits: Mapping[str, Sequence[float]] = {}) -> dict[str, Tensor]:
    """Add a lowered graph to the one begun in the child. Returns its ops, by the names that the SDK knows them by."""
    edges = [*graph.inputs, *graph.outputs]  # created first: the binary lists them in that order
    pool = NamePool(str(tensor.name) for tensor in edges)
    names = {tensor: str(tensor.name) for tensor in edges}
    for tensor, name in names.items():
        process.tell(
            "context.add_tensor", name=name, limits=describe_limits(limits.get(name)), **describe_tensor(tensor)
        )
    nodes = {}
    for tensor in graph.order():
        if tensor not in names:
            names[tensor] = pool.get_unique_name("t")
            payload = constant_bytes(tensor) if tensor.is_constant else b""
            process.tell("context.add_tensor", payload, name=names[tensor], **describe_tensor(tensor))
        if tensor.inputs:
            spares = {pool.get_unique_name("t"): spare for spare in spare_outputs(tensor)}
            for name, spare in spares.items():
                process.tell("context.add_tensor", name=name, **spare)
            op, params = describe_node(tensor)
            nodes[name := pool.get_unique_name("op")] = tensor
            inputs, outputs = [names[x] for x in tensor.inputs], [*spares, names[tensor]]
            process.tell("context.add_node", name=name, op=op, inputs=inputs, outputs=outputs, params=params)
    return nodes


def _await_finalize(process: SdkProcess, nodes: Mapping[str, Tensor]) -> list[tuple[int, int]]:
    """The profile's events. A failure is traced to the ONNX nodes that the SDK's log names."""
    try:
        outcome = process.answer()
    except SdkKilled:
        raise
    except SdkError as error:
        complaints = [
            line.partition("ERROR")[2].strip(" ]>:") for line in process.log().splitlines() if "ERROR" in line
        ]
        blamed = {
            name: line for line in reversed(complaints) for name in re.findall(r"_*op_\d+", line) if name in nodes
        }
        if not blamed:
            raise SdkError("\n  ".join([str(error), *complaints[:3], "Run with -v for the SDK's own log"])) from None
        outcome = {"rejected": blamed}
    if "rejected" in outcome:
        raise SdkRejection(
            obstacle_at(nodes[name], f"the SDK rejects {_signature(nodes[name])}: {why}", _CPU_CURE)
            for name, why in outcome["rejected"].items()
        )
    return outcome["events"]


def _signature(tensor: Tensor) -> str:
    return f"{tensor.op} of {', '.join(f'{x.dtype}{list(x.shape)}' for x in tensor.inputs)}"


def _estimate(soc: Soc, events: list[tuple[int, int]]) -> Estimate | None:
    def total(event: Event) -> int:
        return sum(value for kind, value in events if kind == event)

    if not (soc.has_estimator and (cycles := total(Event.SIMULATED_CYCLES))):
        return None
    microseconds = (
        total(Event.SIMULATED_MICROSECONDS) or cycles // ESTIMATOR_MHZ[soc.model]
    )  # SDK 2.49 and older give only cycles
    traffic = (Event.READ_BYTES, Event.SPILL_BYTES, Event.FILL_BYTES, Event.WRITTEN_BYTES)
    return Estimate(soc.name, cycles, microseconds, total(Event.UNCOSTED_OPS), *map(total, traffic))
