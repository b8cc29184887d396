"""Compiling lowered graphs into one context binary."""

import os
import re
from collections.abc import Mapping
from typing import IO, NamedTuple

from qnnconv.chips import ESTIMATOR_MHZ, Soc
from qnnconv.errors import QnnconvError, SdkError, UnsupportedModel
from qnnconv.graph import Graph, Tensor
from qnnconv.graph.names import NamePool
from qnnconv.graph.rewrite import obstacle_at
from qnnconv.sdk.level import level_for
from qnnconv.sdk.nodes import describe_node, spare_outputs
from qnnconv.sdk.process import SdkProcess
from qnnconv.sdk.tensors import constant_bytes, describe_tensor

MOST_BINARY_BYTES = 3_750_000_000  # what one of the HTP's 32-bit protection domains can map
_CPU_CURE = "Keep it on the CPU with --cpu-nodes"


class Estimate(NamedTuple):
    """Qualcomm's prediction for one run of a graph."""

    soc: str
    cycles: int
    microseconds: int
    uncosted_ops: int  # ops that the estimator has no cost for, and leaves out
    read_bytes: int  # inputs and weights, from DDR
    spill_bytes: int  # intermediate values written to DDR
    fill_bytes: int  # and read back
    written_bytes: int  # outputs


class Settings(NamedTuple):
    """How the SDK optimises a graph."""

    level: int | None = None  # by default, the one that suits the graph
    finalize_keys: Mapping[str, int] = {}
    flags: Mapping[int, bool] = {}  # HTP graph options, by their number


class Compiler:
    """One context. For each graph call `submit` and then `finish`; other work can go between the two."""

    def __init__(self, process: SdkProcess, soc: Soc, share_weights: bool = False) -> None:
        self.process, self.soc = process, soc
        self._nodes: dict[str, Tensor] = {}
        process.tell("open_context", soc_model=soc.model, share_weights=share_weights)

    def submit(self, graph: Graph, settings: Settings | None = None) -> None:
        _require_loadable(_weight_bytes(graph))  # before the time and the memory that compiling it would take
        settings = settings or Settings()
        arguments = settings._replace(level=level_for(graph, settings.level))._asdict()
        self.process.tell("context.begin_graph", name=graph.name, **arguments)
        self._nodes = send_graph(self.process, graph)
        self.process.ask("context.finalize")

    def finish(self) -> Estimate | None:
        events = await_finalize(self.process, self._nodes)
        self._nodes = {}
        return _estimate(self.soc, events)

    def save(self, file: IO[bytes]) -> None:
        """Write the binary to an empty file on disk."""
        size = self.process.call("context.binary_size")
        _require_loadable(size)
        if hasattr(os, "posix_fallocate"):  # a full disk is then an error here, and not a crash in the child
            os.posix_fallocate(file.fileno(), 0, size)
        file.truncate(size)
        file.truncate(self.process.call("context.write_binary", path=str(file.name), size=size))

    def sdk_version(self) -> str:
        return version_of(self.process.call("build_id"))


def _weight_bytes(graph: Graph) -> int:
    constants = (tensor for tensor in graph.order() if tensor.is_constant)
    return sum(x.size * (x.encoding.bits if x.encoding else 8 * x.dtype.itemsize) // 8 for x in constants)


def _require_loadable(size: int) -> None:
    if size > MOST_BINARY_BYTES:
        raise QnnconvError(
            f"the binary would take {size / 1e9:.2f} GB, and a device loads at most {MOST_BINARY_BYTES / 1e9:g} GB. "
            "Quantize it with --precision, cut it with --outputs, or for a language model use `qnnconv llm`"
        )


def version_of(build_id: str) -> str:
    found = re.search(r"\d+\.\d+\.\d+", build_id)
    return found[0] if found else build_id


def send_graph(process: SdkProcess, graph: Graph) -> dict[str, Tensor]:
    """Add a lowered graph to the one begun in the child. Returns its ops, by the names that the SDK knows them by."""
    edges = [*graph.inputs, *graph.outputs]  # created first: the binary lists them in that order
    pool = NamePool(str(tensor.name) for tensor in edges)
    names = {tensor: str(tensor.name) for tensor in edges}
    for tensor, name in names.items():
        process.tell("context.add_tensor", name=name, **describe_tensor(tensor))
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


def await_finalize(process: SdkProcess, nodes: Mapping[str, Tensor]) -> list[tuple[int, int]]:
    """The profile's events. A failure is traced to the ONNX nodes that the SDK's log names."""
    try:
        outcome = process.answer()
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
        raise UnsupportedModel(
            obstacle_at(nodes[name], f"the SDK rejects {_signature(nodes[name])}: {why}", _CPU_CURE)
            for name, why in outcome["rejected"].items()
        )
    return outcome["events"]


def _signature(tensor: Tensor) -> str:
    return f"{tensor.op} of {', '.join(f'{x.dtype}{list(x.shape)}' for x in tensor.inputs)}"


def _estimate(soc: Soc, events: list[tuple[int, int]]) -> Estimate | None:
    def total(event: int) -> int:
        return sum(value for kind, value in events if kind == event)

    if not (soc.has_estimator and (cycles := total(2006))):
        return None
    microseconds = total(2019) or cycles // ESTIMATOR_MHZ[soc.model]  # SDK 2.49 gives only cycles
    return Estimate(soc.name, cycles, microseconds, *map(total, (2017, 2011, 2013, 2012, 2016)))
