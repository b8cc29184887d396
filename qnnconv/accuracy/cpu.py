"""The original model on ONNX Runtime's CPU, whose values count as right."""

from collections.abc import Mapping, Sequence

import numpy as np

from qnnconv.errors import QnnconvError
from qnnconv.frontend.proto import pb
from qnnconv.frontend.reader import Model
from qnnconv.frontend.weights import external_place
from qnnconv.graph import Array


class CpuSession:
    """Computes the named tensors, which may be inner ones."""

    def __init__(self, model: Model, outputs: Sequence[str]) -> None:
        import onnxruntime as ort

        proto = pb.ModelProto()
        proto.CopyFrom(model.proto)
        del proto.graph.output[:], proto.graph.value_info[:]
        proto.graph.output.extend(pb.ValueInfoProto(name=name) for name in outputs)
        external = [each for each in proto.graph.initializer if each.data_location == pb.TensorProto.EXTERNAL]
        files = {
            next(entry.value for entry in each.external_data if entry.key == "location"): external_place(model, each)[0]
            for each in external
        }
        contents = [np.memmap(path, mode="r") for path in files.values()]
        settings = ort.SessionOptions()
        settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        settings.log_severity_level = 4
        if files:
            settings.add_external_initializers_from_files_in_memory(list(files), contents, [c.size for c in contents])
        self._outputs, self._contents = list(outputs), contents
        try:
            self._session = ort.InferenceSession(proto.SerializeToString(), settings, ["CPUExecutionProvider"])
        except Exception as error:  # its errors share no base class
            raise QnnconvError(f"ONNX Runtime cannot load the model to compare with: {error}") from None

    def run(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        try:
            return dict(zip(self._outputs, self._session.run(self._outputs, dict(feeds))))
        except Exception as error:
            raise QnnconvError(f"ONNX Runtime cannot run the model on these inputs: {error}") from None
