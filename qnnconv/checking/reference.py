"""The original model on ONNX Runtime's CPU, whose values count as right."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from qnnconv.checking.cpu_runtime import open_session
from qnnconv.checking.unsigned_weights import make_weights_unsigned
from qnnconv.errors import QnnconvError
from qnnconv.frontend.proto import pb
from qnnconv.frontend.reader import Model
from qnnconv.frontend.topology import all_nodes, initializers, needed_nodes, reads
from qnnconv.frontend.weights import external_place, inline_external_data
from qnnconv.graph import Array

_IR_VERSION = 10  # later ones only add types, and older runtimes refuse a file for the number alone


class CpuSession:
    """Computes the named tensors, which may be inner ones, in ONNX Runtime or else by ONNX's reference evaluator."""

    def __init__(self, model: Model, outputs: Sequence[str], by_onnx: bool = False) -> None:
        self._model = model
        self._outputs = list(outputs)
        self._load = _evaluator if by_onnx else _runtime
        self._sessions: dict[int, Any] = {}  # by process
        self._inputs: set[str] = set()
        self._session()

    def run(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        """Inputs that the outputs do not depend on are ignored."""
        session = self._session()
        try:
            with np.errstate(all="ignore"):
                values = session.run(self._outputs, {name: feeds[name] for name in self._inputs & set(feeds)})
        except KeyboardInterrupt:
            self._sessions.pop(os.getpid(), None)  # an interrupted child is stopped, so the next run needs another
            raise
        except Exception as error:
            raise QnnconvError(f"the model does not run on the CPU with these inputs: {error}") from None
        return dict(zip(self._outputs, map(np.asarray, values)))

    def _session(self) -> Any:
        """A forked process loads its own, and leaves alone the one whose threads or child it has not inherited."""
        if os.getpid() not in self._sessions:
            proto = _cut(self._model, self._outputs)
            self._inputs = {info.name for info in proto.graph.input}
            try:
                self._sessions[os.getpid()] = self._load(self._model, proto)
            except Exception as error:  # their errors share no base class
                raise QnnconvError(f"ONNX Runtime cannot load the model: {error}") from None
        return self._sessions[os.getpid()]


def _runtime(model: Model, proto: "pb.ModelProto") -> Any:
    if any(node.op_type == "MatMulNBits" and len(node.input) > 4 and all(node.input[3:5]) for node in proto.graph.node):
        raise QnnconvError("it misreads the zero points of a MatMulNBits that has g_idx")
    data_files = {
        entry.value: external_place(model, each)[0]
        for each in proto.graph.initializer
        for entry in each.external_data
        if entry.key == "location" and each.data_location == pb.TensorProto.EXTERNAL
    }
    make_weights_unsigned(proto.graph)
    return open_session(proto.SerializeToString(), data_files)


def _evaluator(model: Model, proto: "pb.ModelProto") -> Any:
    from onnx.reference import ReferenceEvaluator

    inline_external_data(model, proto)
    return ReferenceEvaluator(proto)


def nodes_for(model: Model, outputs: Sequence[str]) -> "list[pb.NodeProto]":
    """The nodes that compute the outputs, in order."""
    graph = model.proto.graph
    return needed_nodes(graph.node, outputs, {*initializers(graph), *(info.name for info in graph.input)})


def _cut(model: Model, outputs: Sequence[str]) -> "pb.ModelProto":
    """Only what the outputs need, in order, and without the declared shapes that may be stale."""
    source, nodes = model.proto.graph, nodes_for(model, outputs)
    used = {name for node in nodes for name in reads(node)} | set(outputs)
    graph = pb.GraphProto(
        name="reference",
        node=nodes,
        input=[each for each in source.input if each.name in used],
        initializer=[each for each in source.initializer if each.name in used],
        sparse_initializer=[each for each in source.sparse_initializer if each.values.name in used],
        output=[pb.ValueInfoProto(name=name) for name in outputs],
    )
    for node in all_nodes(graph.node):
        node.name = ""  # ONNX Runtime refuses two that are alike
    for node in graph.node:
        inline_external_data(model, node)
    return pb.ModelProto(
        graph=graph,
        ir_version=min(model.proto.ir_version, _IR_VERSION),
        opset_import=model.proto.opset_import,
        functions=model.proto.functions,
    )
