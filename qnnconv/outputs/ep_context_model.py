"""Assembling the ONNX model that holds EPContext nodes."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from qnnconv import __version__
from qnnconv.errors import QnnconvError
from qnnconv.frontend.inference import type_of
from qnnconv.frontend.proto import pb
from qnnconv.frontend.topology import initializers, needed_nodes
from qnnconv.frontend.weights import external_place, external_tensors, inline_external_data
from qnnconv.outputs.partition.compiling import CompiledPart
from qnnconv.outputs.partition.submodels import adapt, initializer, value_info
from qnnconv.outputs.partition.support import SupportAnalysis
from qnnconv.samples.arrays import Port

MAX_MODEL = 2**31 - 2**24  # bytes: protobuf's limit, less room for the graph itself
IR_VERSION, OPSET = 10, 17  # every supported ONNX Runtime loads these


class ContextModel:
    """The model under construction. It has the original's inputs, outputs and metadata."""

    def __init__(self, support: SupportAnalysis, cpu_nodes: Sequence[int]) -> None:
        source = support.source.proto
        self._support = support
        self._scratch: list[tuple[pb.NodeProto, int]] = []
        self.proto = pb.ModelProto(ir_version=IR_VERSION, producer_name="qnnconv", producer_version=__version__)
        self.proto.metadata_props.extend(source.metadata_props)
        opsets = {"": OPSET, "com.microsoft": 1} | (dict(support.scope.opsets) if cpu_nodes else {})
        self.proto.opset_import.extend(pb.OperatorSetIdProto(domain=key, version=n) for key, n in opsets.items())
        graph = self.proto.graph
        graph.name = source.graph.name or "main"
        graph.input.extend(map(value_info, support.inputs))
        graph.output.extend(map(self._output, support.outputs))
        graph.node.extend(support.nodes[at] for at in cpu_nodes)
        self.proto.functions.extend(source.functions if cpu_nodes else ())
        self._add_constants([*support.outputs, *(name for at in cpu_nodes for name in support.reads[at])])

    def add_part(self, part: CompiledPart, beside: Path | None) -> None:
        """The binary is embedded, unless it has a place `beside` the model."""
        graph, names = self.proto.graph, self._support.names
        for outer, inner in part.inputs:
            adapt(graph, outer, inner, names)
        node = graph.node.add(op_type="EPContext", domain="com.microsoft", name=names.get_unique_name("htp_part"))
        node.input.extend(each.inner.name for each in part.inputs)
        node.output.extend(each.inner.name for each in part.outputs)
        self._scratch.append((node, part.result.scratch_bytes))
        for name, number in {"main_context": 1, "embed_mode": int(beside is None)}.items():
            node.attribute.add(name=name, type=pb.AttributeProto.INT, i=number)
        texts = {
            "source": b"QNNExecutionProvider",
            "ep_sdk_version": part.result.sdk_version.encode(),
            "partition_name": node.name.encode(),
            "ep_cache_context": part.binary.read_bytes() if beside is None else beside.name.encode(),
        }
        for name, text in texts.items():
            node.attribute.add(name=name, type=pb.AttributeProto.STRING, s=text)
        for outer, inner in part.outputs:
            adapt(graph, inner, outer, names)
        # Nothing can infer types through the node, so they are written down.
        ports = [each.inner for each in (*part.inputs, *part.outputs)]
        declared = {info.name for info in (*graph.input, *graph.output, *graph.value_info)}
        graph.value_info.extend(value_info(port) for port in ports if port.name not in declared)

    def declare_scratch(self) -> None:
        """ONNX Runtime then gives all the parts one spill-fill buffer, of the largest size."""
        for node, size in self._scratch:
            node.attribute.add(name="max_size", type=pb.AttributeProto.INT, i=size)

    def finish(self) -> bytes:
        graph = self.proto.graph
        given = {*initializers(graph), *(info.name for info in graph.input)}
        order = needed_nodes(graph.node, (info.name for info in graph.output), given)
        place = {id(node): at for at, node in enumerate(order)}
        graph.node.sort(key=lambda node: place.get(id(node), len(place)))
        taken = set[str]()
        for node in graph.node:  # ONNX Runtime refuses two nodes of one name
            if node.name and node.name in taken:
                node.name = self._support.names.get_unique_name(node.name)
            taken.add(node.name)
        return self.proto.SerializeToString()

    def _output(self, name: str) -> "pb.ValueInfoProto":
        if (tensor := self._support.tensor(name)) is not None:
            return value_info(Port(name, tensor.shape, tensor.dtype))
        type_ = type_of(self._support.scope.peek(name))
        return pb.ValueInfoProto(name=name, type=type_ if type_.WhichOneof("value") else None)

    def _add_constants(self, names: Iterable[str]) -> None:
        """Everything that the CPU's nodes need is in the file, so it does not depend on the original's data."""
        support = self._support
        inputs = {port.name for port in self._support.inputs}
        constants = {name: x for name in names if name not in inputs and (x := support.constant(name)) is not None}
        size = sum(x.size * x.dtype.itemsize for x in constants.values())
        size += sum(external_place(support.source, each)[2] for each in external_tensors(self.proto))
        if size > MAX_MODEL:
            raise QnnconvError(f"the CPU's nodes have {size:,} bytes of weights, and an ONNX file holds at most 2 GB")
        inline_external_data(support.source, self.proto)
        self.proto.graph.initializer.extend(initializer(name, x) for name, x in constants.items())
